"""The empirical marginal distributions, which convert between values and quantile indices."""

import torch
from torch import Generator, Tensor, nn

QUANTILE_COUNT = 2048
_MIN_KEYS_FOR_BRANCHLESS_SEARCH = 4096


def search_quantiles(table: Tensor, keys: Tensor) -> Tensor:
    """Returns `torch.searchsorted(table, keys)`, clamped to `QUANTILE_COUNT - 1`. Both have one row per column.

    For many keys on the CPU, a branchless binary search saves a sixth of `Knockoffs.sample` with `gaussian`.
    """
    if not keys.is_cpu or keys.numel() < _MIN_KEYS_FOR_BRANCHLESS_SEARCH:
        return torch.searchsorted(table, keys.contiguous()).clamp_(max=QUANTILE_COUNT - 1)
    offsets = table.shape[1] * torch.arange(len(table), dtype=torch.int32, device=table.device)[:, None]
    flat_table, flat_keys, indices = table.flatten(), keys.flatten(), offsets.repeat(1, keys.shape[1]).flatten()
    for step in (QUANTILE_COUNT >> shift for shift in range(1, QUANTILE_COUNT.bit_length())):
        indices.add_(flat_table[step - 1 :].index_select(0, indices).lt_(flat_keys).int(), alpha=step)
    return (indices.view_as(keys) - offsets).long()


class EmpiricalMarginals(nn.Module):
    """Evenly spaced order statistics of each column. Missing values are sorted first, as minus infinity.

    Samplers draw indices into this table, so they return only values that the column had in training. Each column is
    sorted separately, so the table contains no training row. Values have shape (row_count, column_count), and
    quantile indices have shape (column_count, row_count).
    """

    table: Tensor  # (column_count, QUANTILE_COUNT)
    tie_ends: Tensor  # for each quantile, the index of the first larger one

    def __init__(self, column_count: int) -> None:
        super().__init__()
        self.register_buffer("table", torch.zeros(column_count, QUANTILE_COUNT))
        self.register_buffer("tie_ends", torch.zeros(column_count, QUANTILE_COUNT, dtype=torch.int16))

    def fit(self, values: Tensor) -> None:
        """Stores the quantiles of each column of `values`."""
        ranks = (self.compute_quantile_levels().double() * len(values)).long()
        self.table = _to_sort_keys(values).sort(dim=1).values[:, ranks]
        self.tie_ends = torch.searchsorted(self.table, self.table, right=True).short()

    def compute_quantile_levels(self) -> Tensor:
        """Returns the cumulative probability of each quantile index, of shape (QUANTILE_COUNT,)."""
        return (torch.arange(QUANTILE_COUNT, device=self.table.device) + 0.5) / QUANTILE_COUNT

    def find_quantile_index(self, values: Tensor) -> Tensor:
        """Returns the index of the first quantile that is at least each value, or else the last index."""
        return search_quantiles(self.table, _to_sort_keys(values))

    def sample_quantile_index(self, values: Tensor, generator: Generator) -> Tensor:
        """Like `find_quantile_index`, but breaks ties at random, so that each column's indices are uniform."""
        keys = _to_sort_keys(values)
        first = search_quantiles(self.table, keys)
        tie_counts = self.table.gather(1, first).le_(keys) * (self.tie_ends.gather(1, first) - first)
        return first + (torch.rand(first.shape, generator=generator, device=first.device) * tie_counts).long()

    def compute_midranks(self) -> Tensor:
        """Returns the cumulative probability of each entry of `table`. Tied entries get the mean of theirs."""
        return (torch.searchsorted(self.table, self.table) + self.tie_ends) / (2 * QUANTILE_COUNT)

    def get_quantiles(self, indices: Tensor, columns: Tensor | None = None) -> Tensor:
        """Returns the values at the quantile `indices`, in the same shape, with NaN for missing.

        Args:
            indices: Quantile indices.
            columns: The column of each index, broadcastable to `indices`. By default, axis 0 is the column.
        """
        values = (
            self.table.gather(1, indices) if columns is None else self.table.take(columns * QUANTILE_COUNT + indices)
        )
        return values.nan_to_num(neginf=torch.nan)


def _to_sort_keys(values: Tensor) -> Tensor:
    return values.t().float().contiguous().nan_to_num(-torch.inf)
