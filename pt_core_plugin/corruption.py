"""Random masks, and corruption with values from the columns' marginal distributions."""

import torch
from torch import Generator, Tensor

from pt_core_plugin.data.table import UNKNOWN, EncodedTable


def _sample_uniform(rows: EncodedTable, generator: Generator) -> Tensor:
    """Returns uniform samples with the shape of `rows.values`. The features of one input column share a sample."""
    uniform = torch.rand(rows.values.shape, generator=generator, device=rows.device)
    return uniform[:, rows.schema.get_layout(rows.device).source_indices] if rows.schema.derived_sources else uniform


def sample_mask(rows: EncodedTable, probability: float, generator: Generator) -> Tensor:
    """Returns a Bernoulli mask with the shape of `rows.values`."""
    return _sample_uniform(rows, generator) < probability


def mask_categories(rows: EncodedTable, probability: float, generator: Generator) -> EncodedTable:
    """Returns the rows with each categorical value set to `UNKNOWN` with that `probability`."""
    mask = sample_mask(rows, probability, generator)
    mask[:, : rows.schema.continuous] = False
    return rows.like(rows.values.masked_fill(mask, UNKNOWN))


def sample_columns(rows: EncodedTable, count_per_row: int | None, generator: Generator) -> Tensor:
    """Returns the indices of the primary columns that CORE replaces.

    They are uniform samples of shape (count_per_row, row_count), or all indices in the shape (column_count, 1).
    """
    indices = rows.schema.get_layout(rows.device).primary_indices
    if count_per_row is None or count_per_row >= len(indices):
        return indices[:, None]
    return indices[torch.randint(len(indices), (count_per_row, len(rows)), generator=generator, device=rows.device)]


def corrupt_from_marginals(
    rows: EncodedTable, probability: float, source_rows: EncodedTable, generator: Generator
) -> tuple[EncodedTable, Tensor]:
    """Applies VIME's pretext generator: each masked value comes from an independently sampled row of `source_rows`.

    Returns:
        The corrupted rows, and the mask.
    """
    uniform = _sample_uniform(rows, generator)
    mask = uniform < probability
    # A sample below `probability` is uniform on that interval, so it can also select the source row.
    source_indices = uniform.mul_(len(source_rows) / (probability or 1)).long().clamp_(max=len(source_rows) - 1)
    return rows.like(torch.where(mask, source_rows.values.gather(0, source_indices), rows.values)), mask
