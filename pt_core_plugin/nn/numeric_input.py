"""The encoding of continuous values as the inputs of a backbone."""

import torch
from torch import Tensor, nn

from pt_core_plugin.data.table import Schema

_MAX_BIN_INPUT_COUNT = 1024
_MIN_BIN_COUNT = 4
_BIN_RANGE = 2.0


class NumericInput(nn.Module):
    """Concatenates the values with 0 for missing, their piecewise-linear encoding, and the missing indicators.

    Args:
        schema: The columns of the input.
        bin_count: The number of equal bins from -2 to 2, which suits z-scores and quantile scores. A wide table gets
            fewer bins, or none.
    """

    bin_offsets: Tensor
    missing_indicator_columns: Tensor

    def __init__(self, schema: Schema, bin_count: int) -> None:
        super().__init__()
        bin_count = min(bin_count, _MAX_BIN_INPUT_COUNT // max(schema.continuous, 1))
        is_too_coarse = bin_count < _MIN_BIN_COUNT and bin_count * schema.continuous >= _MAX_BIN_INPUT_COUNT // 2
        self.bin_count = 0 if is_too_coarse else bin_count
        indicator_columns = schema.get_layout().missing_indicator_columns
        self.output_dim = (self.bin_count + 1) * schema.continuous + len(indicator_columns)
        bin_offsets = (self.bin_count - 1) / 2 - torch.arange(self.bin_count)[:, None]
        self.register_buffer("bin_offsets", bin_offsets, persistent=False)
        self.register_buffer("missing_indicator_columns", indicator_columns.clone(), persistent=False)

    def forward(self, values: Tensor) -> Tensor:
        """Maps values of shape (row_count, schema.continuous) to inputs of shape (row_count, output_dim)."""
        imputed = values.nan_to_num()
        parts = [imputed]
        if self.bin_count:
            bin_positions = imputed[:, None] * (self.bin_count / (2 * _BIN_RANGE)) + self.bin_offsets
            parts.append(bin_positions.clamp(-0.5, 0.5).flatten(1))
        if len(self.missing_indicator_columns):
            parts.append(values.index_select(1, self.missing_indicator_columns).isnan().to(values.dtype))
        return (torch.cat(parts, dim=1) if len(parts) > 1 else imputed).to(self.bin_offsets.dtype)
