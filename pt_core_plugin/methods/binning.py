"""Binning as a pretext task (Lee and others, 2024)."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Generator, Tensor, nn

from pt_core_plugin.config_utils import check_choice, check_number
from pt_core_plugin.data.table import UNKNOWN, EncodedTable, Schema
from pt_core_plugin.losses import cell_errors, compute_baseline_reconstruction, compute_reconstruction_loss
from pt_core_plugin.methods.pretext import PretextConfig, PretextObjective


def compute_bin_indices(values: Tensor, edges: Tensor) -> Tensor:
    """Returns each value's bin index, or NaN if it is missing. `edges` has shape (bin_count - 1, column_count)."""
    return (values[:, None] > edges).sum(1).where(~values.isnan(), torch.nan)


class QuantileBins(nn.Module):
    """The edges of each column's quantile bins, and the mean and standard deviation of the bin indices."""

    edges: Tensor
    moments: Tensor

    def __init__(self, bin_count: int, column_count: int) -> None:
        super().__init__()
        self.register_buffer("edges", torch.zeros(bin_count - 1, column_count))
        self.register_buffer("moments", torch.zeros(2, column_count))

    def fit(self, values: Tensor) -> None:
        quantiles = torch.linspace(0, 1, len(self.edges) + 2, dtype=values.dtype)[1:-1]
        self.edges.copy_(values.nanquantile(quantiles, dim=0) if values.numel() else self.edges)
        indices = compute_bin_indices(values, self.edges)
        mean = indices.nanmean(0)
        std = (indices - mean).square().nanmean(0).sqrt()
        self.moments.copy_(torch.stack([mean.nan_to_num(), std.where(std > 0, 1)]))


@dataclass
class BinningConfig(PretextConfig):
    """An autoencoder that predicts the quantile bin of each continuous value, and each category.

    Args:
        bins: The number of bins of each continuous column.
        predict: `"index"` regresses the standardized bin index, and `"class"` classifies the bin.
        mask_probability: The probability that a value of the input is corrupted.
        knockoffs: The source of replacement values. The default is each column's marginal distribution.
    """

    bins: int = 10
    predict: str = "index"
    mask_probability: float = 0.3
    knockoffs: Any = None
    is_row_wise = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("bins", self.bins, 2, 100, integer=True)
        check_choice("predict", self.predict, ["index", "class"])
        check_number("mask_probability", self.mask_probability, 0, 1)

    def decoder_size(self, schema: Schema) -> int:
        return self._make_target_schema(schema).width

    def build_heads(self, code_size: int, schema: Schema) -> dict[str, nn.Module]:
        return {"bins": QuantileBins(self.bins, schema.continuous)}

    def start_from(self, model: PretextObjective, rows: EncodedTable) -> None:
        model.heads["bins"].fit(rows.continuous)

    def losses(self, model: PretextObjective, rows: EncodedTable, generator: Generator) -> dict[str, Tensor]:
        corrupted, _ = model.corrupt(rows, self.mask_probability, generator)
        return {
            "reconstruction": compute_reconstruction_loss(model.reconstruct(corrupted), self._make_targets(model, rows))
        }

    def constant_output(self, model: PretextObjective, rows: EncodedTable) -> Tensor:
        return compute_baseline_reconstruction(self._make_targets(model, rows))

    def column_errors(self, model: PretextObjective, rows: EncodedTable) -> Tensor:
        return cell_errors(model.reconstruct(rows), self._make_targets(model, rows))

    def _make_target_schema(self, schema: Schema) -> Schema:
        if self.predict == "index":
            return schema
        columns_with_missing = tuple(column for column in schema.columns_with_missing if column >= schema.continuous)
        return Schema(0, (self.bins,) * schema.continuous + schema.cardinalities, columns_with_missing)

    def _make_targets(self, model: PretextObjective, rows: EncodedTable) -> EncodedTable:
        """Returns the reconstruction target: the rows with bins in place of the continuous values."""
        indices = compute_bin_indices(rows.continuous, model.heads["bins"].edges)
        mean, std = model.heads["bins"].moments
        values = (indices - mean) / std if self.predict == "index" else indices.nan_to_num(UNKNOWN)
        return EncodedTable(torch.cat([values, rows.categorical], dim=1), self._make_target_schema(rows.schema))
