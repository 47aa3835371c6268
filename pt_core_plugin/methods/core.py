"""Self-supervised CORE (Han and Ranganath), section 2.2."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Generator, Tensor

from pt_core_plugin.config_utils import check_number
from pt_core_plugin.corruption import sample_columns
from pt_core_plugin.data.table import EncodedTable
from pt_core_plugin.losses import (
    append_perturbed_copies,
    compute_core_penalty,
    compute_mean_squared_distance,
    compute_reconstruction_loss,
    convert_to_probabilities,
)
from pt_core_plugin.methods.penalty import MAX_UNTILED_COPY_COUNT, compute_tiled_penalty
from pt_core_plugin.methods.pretext import PretextConfig, PretextObjective
from pt_core_plugin.nn.encoder import Encoder
from pt_core_plugin.nn.layers import disable_stochastic_layers, freeze_parameters
from pt_core_plugin.ops.rank_one import apply_linear_to_copies
from pt_core_plugin.samplers.corruption_source import SamplerSpec


@dataclass
class COREConfig(PretextConfig):
    """An autoencoder that is penalized for encoding information which only one column has.

    Args:
        alpha: The weight of the conditional penalty.
        knockoffs: The sampler of a column's replacement values.
        columns_per_row: The number of columns that are sampled for each row's estimate of the penalty. `None` gives
            the paper's exact sum, which costs one more forward pass for each column.
    """

    alpha: float = 0.3
    knockoffs: Any = "auto"
    columns_per_row: int | None = 2
    is_row_wise = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("alpha", self.alpha)
        check_number("columns_per_row", self.columns_per_row, 1, integer=True, optional=True)
        if self.knockoffs is None:
            raise ValueError("CORE needs a sampler, so knockoffs cannot be None.")

    def weights(self) -> dict[str, float]:
        return {"penalty": self.alpha}

    def sampler_use(self) -> SamplerSpec | None:
        return SamplerSpec(self.knockoffs.sampler, multi_column=False) if self.alpha else None

    def losses(self, model: PretextObjective, rows: EncodedTable, generator: Generator) -> dict[str, Tensor]:
        if model.sampler_spec is None:
            return {"reconstruction": compute_reconstruction_loss(model.reconstruct(rows), rows)}
        columns = sample_columns(rows, self.columns_per_row, generator)
        replacements = model.corruption_source.replace(rows, columns, generator, model.sampler_spec)
        if model.encoder.has_train_mode_layers or len(columns) * len(rows) > MAX_UNTILED_COPY_COUNT:
            compute_tile = partial(_compute_penalty_from_rows, model)
            penalty = compute_tiled_penalty(compute_tile, model.encoder.parameters(), rows, columns, replacements)
            output = model.reconstruct(rows)
        else:  # One encoder pass serves both terms.
            embeddings = _encode_with_copies(model.encoder, rows, columns, replacements)
            penalty = _compute_penalty(model, embeddings, len(rows))
            output = model.decoder(embeddings[: len(rows)])
        return {"reconstruction": compute_reconstruction_loss(output, rows), "penalty": penalty}

    def trivial_losses(self, trivial: PretextObjective, rows: EncodedTable, generator: Generator) -> dict[str, Tensor]:
        """A constant output has penalty 0, so the penalty's baseline is that of the identity function."""
        losses = {"reconstruction": compute_reconstruction_loss(trivial.reconstruct(rows), rows)}
        if trivial.sampler_spec is not None:
            columns = sample_columns(rows, self.columns_per_row, generator)
            replacements = trivial.corruption_source.replace(rows, columns, generator, trivial.sampler_spec)
            identity_penalty = partial(compute_core_penalty, lambda rows: rows.dense)
            losses["penalty"] = compute_tiled_penalty(identity_penalty, [], rows, columns, replacements)
        return losses


def _compute_penalty(model: PretextObjective, embeddings: Tensor, row_count: int) -> Tensor:
    """Computes the penalty of ng(dec)(enc(.)): gradients pass through the decoder, but do not update it."""
    with disable_stochastic_layers(model.decoder), freeze_parameters(model.decoder.parameters()):
        outputs = convert_to_probabilities(model.decoder(embeddings), model.schema)
    return model.schema.primary_column_count * compute_mean_squared_distance(outputs, row_count)


def _compute_penalty_from_rows(
    model: PretextObjective, rows: EncodedTable, columns: Tensor, replacements: Tensor
) -> Tensor:
    return _compute_penalty(model, _encode_with_copies(model.encoder, rows, columns, replacements), len(rows))


def _encode_with_copies(encoder: Encoder, rows: EncodedTable, columns: Tensor, replacements: Tensor) -> Tensor:
    """Returns the embeddings of `append_perturbed_copies`.

    In the exact sum, a perceptron's first layer computes only what each copy changes.
    """
    column_indices = encoder.input_to_column_index
    is_exact_sum = columns.shape[1] == 1 and len(rows) > 1
    if encoder.has_train_mode_layers or column_indices is None or rows.schema.derived_sources or not is_exact_sum:
        with disable_stochastic_layers(encoder):
            return encoder(append_perturbed_copies(rows, columns, replacements))
    all_replaced = rows.like(rows.values.index_copy(1, columns[:, 0], replacements.t()))
    inputs, layers = encoder.embed(rows.to_batch()), encoder.backbone.linear_layers
    differences = encoder.embed(all_replaced.to_batch()) - inputs
    input_masks = columns.eq(column_indices)
    hidden = apply_linear_to_copies(layers[0], inputs, differences, input_masks, encoder.max_inputs_per_column)
    return layers[1:](hidden.flatten(0, 1))
