"""A sampler that draws each column from p(x_j | the other columns), learned by one masked network."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Generator, Tensor, nn
from torch.nn import functional as F

from pt_core_plugin.data.table import EncodedTable, Schema
from pt_core_plugin.ops.rank_one import apply_linear_to_copies
from pt_core_plugin.samplers.base import Sampler
from pt_core_plugin.samplers.bins import BinLayer, assign_bins
from pt_core_plugin.samplers.early_stopping import train_with_early_stopping

_FIRST_HIDDEN_DIM, _HIDDEN_DIM = 256, 128
_MAX_SKIP_INPUTS = 320
_MAX_GIBBS_BLOCKS = 32
_MAX_ROWS_PER_PASS = 4096
_MAX_NARROW_COLUMNS = 32
_MIN_BINS, _MAX_BINS, _MAX_CATEGORY_BINS = 8, 32, 256
_TOTAL_BINS, _TOTAL_CATEGORY_BINS = 4096, 8192
_MAX_MASK_FRACTION = 0.6


class _Hyperparameters(NamedTuple):
    learning_rate: float
    weight_decay: float
    batch_size: int
    mask_exponent: int  # A higher exponent masks fewer values of a training row.
    basis_lr_factor: float
    hidden_gain: float  # multiplies the hidden units if there is a skip connection


_NARROW = _Hyperparameters(1e-2, weight_decay=0.1, batch_size=512, mask_exponent=2, basis_lr_factor=1, hidden_gain=1)
# On a wide table, the hidden units overfit before the linear dependencies are learned, so their gain is lower.
_WIDE = _Hyperparameters(
    6e-3, weight_decay=0.02, batch_size=256, mask_exponent=5, basis_lr_factor=10 / 3, hidden_gain=0.25
)


class ConditionalSampler(Sampler):
    """Predicts the quantile bin or category of masked values, and samples from the marginal distribution in that bin.

    `replace` samples the conditional distribution that CORE's penalty requires. Replacing several columns gives
    plausible rows but no valid knockoffs: `sample` resamples the columns in sequence, and `swap` samples all masked
    values in one pass.
    """

    name = "conditional"
    network: Any  # an nn.Sequential, whose slices and layers mypy cannot type
    scores: Tensor  # (column_count, QUANTILE_COUNT): the normal score of each quantile
    bin_start: Tensor  # (column_count, bin_count): the index of each bin's first quantile
    bin_size: Tensor  # (column_count, bin_count): the number of quantiles in each bin
    weight: Tensor  # (column_count, context_dim, bin_count)
    bias: Tensor  # (column_count, bin_count)
    input_to_column_index: Tensor
    masked_inputs: Tensor  # the value of each input when its column is masked

    def __init__(self, schema: Schema) -> None:
        super().__init__(schema)
        column_count = schema.columns
        self.hyperparameters = _NARROW if column_count <= _MAX_NARROW_COLUMNS else _WIDE
        max_cardinality = max(schema.cardinalities, default=0)
        category_bin_count = min(max_cardinality, _TOTAL_CATEGORY_BINS // column_count, _MAX_CATEGORY_BINS)
        bin_count = max(min(_MAX_BINS, _TOTAL_BINS // column_count), category_bin_count, _MIN_BINS)
        # The inputs are the encoded values, followed by one mask indicator for each column.
        input_columns = torch.cat([schema.map_inputs_to_columns(), torch.arange(column_count)])
        input_dim, value_dim = len(input_columns), len(input_columns) - column_count
        self.register_buffer("input_to_column_index", input_columns, persistent=False)
        self.register_buffer("masked_inputs", F.pad(torch.ones(column_count), (value_dim, 0)), persistent=False)
        self.max_inputs_per_column = int(input_columns.bincount().max())
        # A skip connection from the values to the output models linear dependencies and joint missingness.
        # On a wide table, it includes the mask indicators.
        skip_dim = value_dim if self.hyperparameters is _NARROW else input_dim
        self.skip_dim = skip_dim if value_dim <= _MAX_SKIP_INPUTS else 0
        # The default initialization would use the global random state. `_fit` initializes the weights.
        self.network = nn.Sequential(
            *(nn.utils.skip_init(nn.Linear, input_dim, _FIRST_HIDDEN_DIM), nn.ReLU()),
            *(nn.utils.skip_init(nn.Linear, _FIRST_HIDDEN_DIM, _HIDDEN_DIM), nn.ReLU()),
            *(nn.utils.skip_init(nn.Linear, _HIDDEN_DIM, _HIDDEN_DIM), nn.ReLU()),
        )
        self.register_buffer("scores", torch.zeros_like(self.marginals.table))
        self.register_buffer("bin_start", torch.zeros(column_count, bin_count, dtype=torch.long))
        self.register_buffer("bin_size", torch.zeros(column_count, bin_count))
        self.register_buffer("weight", torch.zeros(column_count, _HIDDEN_DIM + self.skip_dim, bin_count))
        self.register_buffer("bias", torch.zeros(column_count, bin_count))

    def _fit(self, rows: EncodedTable, generator: Generator, progress: bool) -> None:
        self.scores = torch.special.ndtri(self.marginals.compute_midranks())
        bin_indices = torch.stack([assign_bins(column, self.bias.shape[1]) for column in self.marginals.table])
        output_layer = BinLayer(
            self.marginals,
            bin_indices,
            self.schema.continuous,
            self.weight.shape,
            _HIDDEN_DIM,
            self.hyperparameters.basis_lr_factor,
        )
        self.bin_size = output_layer.bin_size
        self.bin_start = (self.bin_size.cumsum(1) - self.bin_size).long()
        for linear_layer in self.network[::2]:
            nn.init.kaiming_uniform_(linear_layer.weight, a=1, generator=generator)
            nn.init.zeros_(linear_layer.bias)

        def encode_with_targets(values: Tensor) -> Tensor:
            targets = bin_indices.gather(1, self.marginals.find_quantile_index(values)).t()
            return torch.cat([self._encode_values(values), targets], dim=1)

        train_with_early_stopping(
            partial(self._compute_loss, output_layer),
            [*self.parameters(), *output_layer.parameters()],
            torch.cat([encode_with_targets(chunk) for chunk in rows.values.split(2048)]),
            generator,
            max_steps=3000 if self.schema.columns <= 128 else 1000,
            max_epochs=200,
            batch_size=self.hyperparameters.batch_size,
            learning_rate=self.hyperparameters.learning_rate,
            weight_decay=self.hyperparameters.weight_decay,
            description="Fitting the conditional sampler",
            progress=progress,
        )
        self.weight, self.bias = (tensor.detach().contiguous() for tensor in output_layer())

    def _encode_values(self, values: Tensor) -> Tensor:
        """Converts the continuous values to normal scores. A missing value gets its column's lowest score."""
        scores = self.scores.gather(1, self.marginals.find_quantile_index(values))
        return torch.cat([scores[: self.schema.continuous].t(), values[:, self.schema.continuous :]], dim=1)

    def _build_inputs(self, encoded: Tensor) -> Tensor:
        """Concatenates the normal scores, missing indicators of +1 or -1, one-hot categories and an all-zero mask."""
        rows, continuous_count = EncodedTable(encoded, self.schema), self.schema.continuous
        indicator_columns = self.schema.get_layout(encoded.device).missing_indicator_columns
        blocks = [rows.continuous]
        if len(indicator_columns):
            has_missing = self.marginals.table[:continuous_count, 0].isinf()
            is_missing = (rows.continuous == self.scores[:continuous_count, 0]) & has_missing
            blocks = [rows.continuous * ~is_missing, 2.0 * is_missing.index_select(1, indicator_columns) - 1]
        return torch.cat([*blocks, rows.one_hot, torch.zeros_like(encoded)], dim=1)

    def _compute_context(self, inputs: Tensor, input_mask: Tensor) -> Tensor:
        """Returns the output layer's input for the masked `inputs`. `input_mask` may have a leading axis of copies."""
        inputs = inputs.lerp(self.masked_inputs, input_mask.to(inputs.dtype)).flatten(0, -2)
        hidden = self.network(inputs)
        gain = self.hyperparameters.hidden_gain
        return torch.cat([hidden * gain, inputs[:, : self.skip_dim]], dim=1) if self.skip_dim else hidden

    def _compute_logits(self, encoded: Tensor, mask: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        """Returns logits of shape (row_count, bin_count, column_count): a softmax over a short last axis is slow."""
        context = self._compute_context(self._build_inputs(encoded), mask.index_select(1, self.input_to_column_index))
        logits = F.linear(context, weight.permute(2, 0, 1).flatten(0, 1), bias.t().flatten())
        return logits.view(len(context), *bias.shape[::-1])

    def _compute_loss(self, output_layer: BinLayer, batch: Tensor, generator: Generator) -> Tensor:
        encoded, targets = batch.chunk(2, dim=1)
        noise = torch.rand(len(batch), encoded.shape[1] + 1, generator=generator, device=batch.device)
        # Each row masks at least one column, and a random fraction of the others that is small in most rows.
        mask_fraction = _MAX_MASK_FRACTION * noise[:, :1].pow(self.hyperparameters.mask_exponent)
        mask = noise[:, 1:] <= torch.maximum(mask_fraction, noise[:, 1:].amin(1, keepdim=True))
        losses = F.cross_entropy(self._compute_logits(encoded, mask, *output_layer()), targets.long(), reduction="none")
        # Values in rows with few masked columns get more weight, because CORE uses those conditionals.
        weights = mask / mask.sum(1, keepdim=True).sqrt()
        return (losses * weights).sum() / weights.sum()

    def _sample_from_logits(self, logits: Tensor, columns: Tensor, generator: Generator) -> Tensor:
        """Samples a bin along axis 1 of `logits`, and then one of that bin's quantiles."""
        cdf = logits.softmax(1).cumsum(1)
        bin_noise, offset_noise = torch.rand(2, *cdf[:, 0].shape, generator=generator, device=cdf.device)
        flat_bins = cdf.lt_(((1 - bin_noise) * cdf[:, -1])[:, None]).sum(1).long() + columns * logits.shape[1]
        quantile_indices = self.bin_start.take(flat_bins) + (offset_noise * self.bin_size.take(flat_bins)).long()
        return self.marginals.get_quantiles(quantile_indices, columns)

    def replace(self, rows: EncodedTable, columns: Tensor, generator: Generator) -> Tensor:
        inputs = self._build_inputs(self._encode_values(rows.values))
        chunks = columns.split(max(1, _MAX_ROWS_PER_PASS // len(rows)))
        return torch.cat([self._sample_replacements(inputs, chunk, generator) for chunk in chunks])

    def _sample_replacements(self, inputs: Tensor, columns: Tensor, generator: Generator) -> Tensor:
        input_mask = columns[..., None] == self.input_to_column_index
        if columns.shape[1] == 1 and not self.skip_dim:
            first_hidden = apply_linear_to_copies(
                self.network[0], inputs, self.masked_inputs - inputs, input_mask[:, 0], self.max_inputs_per_column
            )
            context = self.network[1:](first_hidden[1:].flatten(0, 1))
        else:
            context = self._compute_context(inputs, input_mask)
        flat_columns, context_dim = columns.expand(-1, len(inputs)).flatten(), self.weight.shape[1]
        # `embedding_bag` multiplies each context by its own column's weights without copying those weights.
        offsets = torch.arange(context_dim, dtype=torch.int32, device=columns.device)
        weight_indices = context_dim * flat_columns[:, None].int() + offsets
        logits = F.embedding_bag(weight_indices, self.weight.flatten(0, 1), mode="sum", per_sample_weights=context)
        logits = logits + self.bias.index_select(0, flat_columns)
        return self._sample_from_logits(logits, flat_columns, generator).view(len(columns), -1)

    def _resample_columns(self, values: Tensor, mask: Tensor, columns: Tensor, generator: Generator) -> Tensor:
        logits = self._compute_logits(self._encode_values(values), mask, self.weight[columns], self.bias[columns])
        return self._sample_from_logits(logits, columns, generator)

    def swap(self, rows: EncodedTable, mask: Tensor, generator: Generator) -> EncodedTable:
        columns = torch.arange(self.schema.columns, device=rows.device)
        return rows.like(torch.where(mask, self._resample_columns(rows.values, mask, columns, generator), rows.values))

    def sample(self, rows: EncodedTable, generator: Generator) -> EncodedTable:
        values = rows.values.clone()
        column_order = torch.randperm(self.schema.columns, generator=generator, device=rows.device)
        for block in column_order.chunk(_MAX_GIBBS_BLOCKS):
            mask = torch.zeros_like(values, dtype=torch.bool).index_fill_(1, block, True)
            values[:, block] = self._resample_columns(values, mask, block, generator)
        return rows.like(values)
