"""The adapter with which any of pytorch-tabular's backbones maps encoded rows to embeddings."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from pt_core_plugin.config_utils import to_builtin_types
from pt_core_plugin.data.table import UNKNOWN, Batch, EncodedTable, Schema
from pt_core_plugin.nn.backbones import BackboneCapabilities, build_backbone_model, get_backbone_capabilities
from pt_core_plugin.nn.fused_embeddings import FusedEmbeddings
from pt_core_plugin.nn.layers import contains_train_mode_layers, replace_layers
from pt_core_plugin.nn.numeric_input import NumericInput
from pt_core_plugin.nn.stored_module import StoredModule
from pt_core_plugin.ops.global_state import seed_global_generators
from pt_core_plugin.state import State, stored

_GATE_LEARNING_RATE_FACTOR = 10
_MAX_CATEGORY_EMBEDDING_DIM = 50
_MIN_FUSED_COLUMN_COUNT = 3
_MAX_INEXPENSIVE_FLOP_COUNT = 1_000_000  # per row; the default encoder has about 300,000


@stored("encoder_spec", "backbone_settings", "schema", "bin_count", "has_feature_gates", "subset_count", "overlap")
@dataclass(frozen=True)
class EncoderSpec:
    """The architecture of an encoder.

    Attributes:
        backbone_settings: The fields of the backbone's config.
        schema: The columns of the input.
        bin_count: The number of pieces in each continuous column's piecewise-linear encoding.
        has_feature_gates: Whether each column has a learned scale.
        subset_count: The number of column subsets. With several, the embedding is the mean of the subsets' embeddings.
        overlap: The overlap of adjacent subsets, as a fraction of their length.
    """

    backbone_settings: dict[str, Any]
    schema: Schema
    bin_count: int = 0
    has_feature_gates: bool = False
    subset_count: int = 1
    overlap: float = 0.0

    @classmethod
    def from_config(cls, config: Mapping[str, Any], schema: Schema) -> "EncoderSpec":
        """Reads a flat config, in which pytorch-tabular's data, model and trainer configs are merged."""
        settings = to_builtin_types(config["encoder_config"]) | {"batch_size": config["batch_size"]}
        if settings.get("grouped_features"):  # TabNet looks its groups up by column name.
            settings |= {name: to_builtin_types(config[name]) for name in ("categorical_cols", "continuous_cols")}
        return cls(
            settings, schema, config["numeric_bins"], config["column_scale"], config["subsets"], config["overlap"]
        )

    def is_expensive(self) -> bool:
        """Whether a forward pass takes many times as long as the default encoder's. A perceptron's never counts."""
        capabilities = get_backbone_capabilities(self.backbone_settings["_model_name"])
        if capabilities.is_perceptron or capabilities.is_slow:
            return capabilities.is_slow
        with seed_global_generators(0):
            encoder = Encoder(self).eval()
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            encoder(EncodedTable(torch.zeros(1, self.schema.columns), self.schema))
        return counter.get_total_flops() > _MAX_INEXPENSIVE_FLOP_COUNT


@stored("encoder")
class Encoder(StoredModule):
    """The embedding layer and the backbone of a pytorch-tabular model.

    Args:
        spec: The architecture.
        applies_feature_gates: Whether the feature gates are used. Pretraining leaves them unused, because only labels
            show which columns are relevant.

    Attributes:
        output_dim: The size of an embedding.
        column_scale: The parameter of the feature gates, or `None`.
        input_to_column_index: The column of each embedded input or token, or `None` if the embedding mixes columns.
    """

    column_scale: Any
    input_to_column_index: Tensor | None
    gate_indices: Tensor
    subset_masks: Tensor | None

    def __init__(self, spec: EncoderSpec, applies_feature_gates: bool = True) -> None:
        super().__init__()
        self.spec, schema, settings = spec, spec.schema, spec.backbone_settings
        if (spec.bin_count or spec.has_feature_gates) and not self.capabilities.takes_bins_and_gates:
            raise ValueError(f"{settings['_model_name']} supports neither numeric_bins nor column_scale.")
        subset_masks = make_column_subsets(schema.columns, spec.subset_count, spec.overlap)
        self.register_buffer("subset_masks", subset_masks if spec.subset_count > 1 else None, persistent=False)
        self.numeric = NumericInput(schema, spec.bin_count)
        embedding_dims = _get_embedding_dims(spec)
        model = build_backbone_model(settings, self.numeric.output_dim, embedding_dims)
        self.embedding_layer, self.backbone = model.embedding_layer, model.backbone
        self.sums_bin_tokens = self.capabilities.has_numeric_tokens and self.numeric.bin_count * schema.continuous > 0
        if self.sums_bin_tokens:  # The backbone then receives fewer tokens than the embedding layer returns.
            token_count = self.numeric.output_dim - self.numeric.bin_count * schema.continuous
            self.backbone = build_backbone_model(settings, token_count, embedding_dims).backbone
        self.output_dim: int = self.backbone.output_dim * settings.get(self.capabilities.output_count_field or "", 1)

        category_widths = [size if self.capabilities.is_flat else 1 for _, size in embedding_dims]
        continuous_repeats = 1 if self.sums_bin_tokens else self.numeric.bin_count + 1
        column_indices = schema.map_inputs_to_columns(continuous_repeats, category_widths)
        self.max_inputs_per_column = int(column_indices.bincount().max())
        self.register_buffer(
            "input_to_column_index", column_indices if self.capabilities.keeps_columns_apart else None, persistent=False
        )
        self.register_buffer("gate_indices", column_indices, persistent=False)
        self.column_scale = nn.Parameter(torch.zeros(schema.columns)) if spec.has_feature_gates else None
        self.applies_feature_gates = spec.has_feature_gates and applies_feature_gates
        if spec.has_feature_gates and self.capabilities.is_flat:
            self._initialize_unit_embeddings()
        replace_layers(self)
        is_plain_perceptron = self.capabilities.is_perceptron and spec.subset_count == 1
        self.has_train_mode_layers = not is_plain_perceptron or contains_train_mode_layers(self)
        self.fused_embeddings = None
        if not self.has_train_mode_layers and len(embedding_dims) >= _MIN_FUSED_COLUMN_COUNT:
            self.fused_embeddings = FusedEmbeddings(embedding_dims)

    def get_arguments(self) -> State:
        return {"spec": self.spec, "applies_feature_gates": self.applies_feature_gates}

    def _initialize_unit_embeddings(self) -> None:
        """Starts the category embeddings one-hot, or at unit length, so that all columns start at the same scale."""
        for embedding in self.embedding_layer.cat_embedding_layers:
            cardinality, size = embedding.weight.shape
            if cardinality <= size:
                nn.init.eye_(embedding.weight)
            else:
                nn.init.normal_(embedding.weight, std=size**-0.5)

    @property
    def capabilities(self) -> BackboneCapabilities:
        return get_backbone_capabilities(self.spec.backbone_settings["_model_name"])

    def embed(self, batch: Batch) -> Any:
        """Returns the backbone's input. It is a tensor for most backbones, and a tuple, list or dict for the others."""
        continuous, categorical = batch["continuous"], batch["categorical"]
        if self.subset_masks is not None:
            continuous_masks, categorical_masks = self.subset_masks.tensor_split([self.spec.schema.continuous], dim=1)
            continuous = continuous[:, None].where(continuous_masks, torch.nan).flatten(0, 1)
            categorical = categorical[:, None].where(categorical_masks, UNKNOWN).flatten(0, 1)
        continuous = self.numeric(continuous)
        if not self.capabilities.embeds_numbers:
            tokens = self.embedding_layer({"categorical": categorical}) if categorical.shape[1] else None
            if tokens is not None:
                tokens = self._apply_feature_gates(tokens, self.gate_indices[continuous.shape[1] :])
            return tokens, self._apply_feature_gates(continuous, self.gate_indices[: continuous.shape[1]])
        if self.training and self.fused_embeddings is not None:  # Inference needs the layer's hooks and ONNX graph.
            embeddings = self.fused_embeddings(categorical, self.embedding_layer.cat_embedding_layers)
            inputs = torch.cat([continuous, embeddings], dim=1)
        else:
            inputs = self.embedding_layer({"continuous": continuous, "categorical": categorical})
        if self.sums_bin_tokens:
            inputs = self._sum_bin_tokens(inputs)
        return self._apply_feature_gates(inputs, self.gate_indices)

    def _sum_bin_tokens(self, tokens: Tensor) -> Tensor:
        """Sums the tokens of each continuous column's value and bins, so that bins add nothing to attention's cost."""
        column_count, block_count = self.spec.schema.continuous, self.numeric.bin_count + 1
        blocks = tokens[:, : block_count * column_count].reshape(-1, block_count, column_count, tokens.shape[2])
        return torch.cat([blocks.sum(1), tokens[:, block_count * column_count :]], dim=1)

    def _apply_feature_gates(self, inputs: Tensor, column_indices: Tensor) -> Tensor:
        """Scales each input or token along dimension 1 by the gate of its column in `column_indices`."""
        if not self.applies_feature_gates:
            return inputs
        gates = (1 + _GATE_LEARNING_RATE_FACTOR * self.column_scale)[column_indices]
        return inputs * (gates[:, None] if inputs.ndim == 3 else gates)

    def encode_subsets(self, inputs: Any) -> Tensor:
        """Maps the result of `embed` to embeddings of shape (row_count * subset_count, output_dim), row by row."""
        output = self.backbone(inputs) if self.capabilities.embeds_numbers else self.backbone(*inputs)
        return self.capabilities.pool_output(output) if self.capabilities.pool_output else output.flatten(1)

    def encode(self, inputs: Any) -> Tensor:
        """Maps the result of `embed` to embeddings of shape (row_count, output_dim)."""
        embeddings = self.encode_subsets(inputs)
        if self.subset_masks is None:
            return embeddings
        return embeddings.view(-1, self.spec.subset_count, self.output_dim).mean(1)

    def forward(self, rows: EncodedTable) -> Tensor:
        return self.encode(self.embed(rows.to_batch()))

    @torch.no_grad()
    def set_feature_gates(self, scales: Tensor) -> None:
        """Sets each column's scale. `scales` has shape (column_count,)."""
        self.column_scale.copy_((scales - 1) / _GATE_LEARNING_RATE_FACTOR)


def make_column_subsets(column_count: int, subset_count: int, overlap: float) -> Tensor:
    """Returns masks of equally long, contiguous column ranges, of shape (subset_count, column_count).

    Each range extends into the previous one by `overlap` of its length. The first extends into the second.
    """
    length = column_count / subset_count
    ends = (torch.arange(1, subset_count + 1)[:, None] * length).clamp(min=(1 + overlap) * length)
    starts = ends - (1 + overlap) * length
    indices = torch.arange(column_count)
    return (indices >= starts.floor()) & (indices < ends.ceil())


def _get_embedding_dims(spec: EncoderSpec) -> list[tuple[int, int]]:
    """Returns the cardinality and the embedding size of each categorical column."""
    cardinalities, configured = spec.schema.cardinalities, spec.backbone_settings.get("embedding_dims")
    if not configured:
        sizes = cardinalities if spec.has_feature_gates else [count // 2 + 1 for count in cardinalities]
        configured = [(None, min(size, _MAX_CATEGORY_EMBEDDING_DIM)) for size in sizes]
    if len(configured) != len(cardinalities):
        raise ValueError(
            f"embedding_dims has {len(configured)} entries, but there are {len(cardinalities)} categorical columns."
        )
    return [(cardinality, size) for cardinality, (_, size) in zip(cardinalities, configured, strict=True)]
