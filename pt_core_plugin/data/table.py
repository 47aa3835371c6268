"""An encoded table, and the schema that describes its columns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pt_core_plugin.state import stored

Batch = Mapping[str, Tensor]  # pytorch-tabular's format: `continuous`, `categorical` and optionally `target`
UNKNOWN = -1  # the index of a category that training did not keep, or of a missing value if training had none
HIGH_CARDINALITY = 30  # A column with more categories gets profiles and target encoding.
MAX_ONE_HOT_CATEGORY_COUNT = 100
_MISSING_INDICATOR_SCALE = 0.5


class Layout(NamedTuple):
    """The index tensors of a schema, with which one tensor operation processes all columns.

    Attributes:
        category_to_column_index: For each category of all categorical columns, its categorical column's index.
        category_offsets: For each categorical column, the index of its first category among all categories.
        missing_indicator_columns: The indices of the continuous columns that had missing values in training.
        has_missing_category: For each categorical column, whether category 0 stands for a missing value.
        source_indices: For each column, the index of the column from which it is derived, or else its own index.
        primary_indices: The indices of the columns that are not derived.
    """

    category_to_column_index: Tensor
    category_offsets: Tensor
    missing_indicator_columns: Tensor
    has_missing_category: Tensor
    source_indices: Tensor
    primary_indices: Tensor


@stored("schema", "continuous", "cardinalities", "columns_with_missing", "derived_sources", "component_ranges")
@dataclass(frozen=True)
class Schema:
    """The columns of an encoded table. The continuous columns come first, followed by the categorical columns.

    Attributes:
        continuous: The number of continuous columns.
        cardinalities: The number of categories of each categorical column.
        columns_with_missing: The indices of the columns that had missing values in training. A missing continuous
            value is NaN. In such a categorical column, category 0 stands for a missing value.
        derived_sources: The last continuous columns are derived from a text, a date or a category. For each of them,
            this is the index of that input column's own, primary feature.
        component_ranges: The start and stop index of each group of derived columns that are principal components.
    """

    continuous: int
    cardinalities: tuple[int, ...] = ()
    columns_with_missing: tuple[int, ...] = ()
    derived_sources: tuple[int, ...] = ()
    component_ranges: tuple[tuple[int, int], ...] = ()

    @property
    def columns(self) -> int:
        """The number of columns."""
        return self.continuous + len(self.cardinalities)

    @property
    def primary_column_count(self) -> int:
        return self.columns - len(self.derived_sources)

    @property
    def derived_indices(self) -> range:
        return range(self.continuous - len(self.derived_sources), self.continuous)

    @property
    def bounded_cardinalities(self) -> list[int]:
        return [min(cardinality, MAX_ONE_HOT_CATEGORY_COUNT) for cardinality in self.cardinalities]

    def get_component_indices(self, skipped_count: int = 0) -> list[int]:
        """Returns the indices of the principal components, without the first `skipped_count` of each group."""
        return [index for start, stop in self.component_ranges for index in range(start + skipped_count, stop)]

    def map_bounded_one_hot_to_columns(self) -> np.ndarray:
        """Returns the column index of each feature of `EncodedTable.bounded_one_hot`."""
        return self.map_inputs_to_columns(category_widths=self.bounded_cardinalities).numpy()

    @property
    def width(self) -> int:
        """The size of a reconstruction: one value for each continuous column, and one logit for each category."""
        return self.continuous + sum(self.cardinalities)

    def get_layout(self, device: torch.device | str = "cpu") -> Layout:
        return _build_layout(self, torch.device(device))

    def map_inputs_to_columns(
        self, continuous_repeats: int = 1, category_widths: Sequence[int] | None = None
    ) -> Tensor:
        """Returns the column index of each input of a model.

        The inputs are `continuous_repeats` blocks of the continuous columns, the missing indicators, and a block for
        each categorical column. `category_widths` has the sizes of those blocks, by default the cardinalities.
        """
        widths = torch.tensor(self.cardinalities if category_widths is None else category_widths, dtype=torch.long)
        continuous = torch.arange(self.continuous).repeat(continuous_repeats)
        categorical = self.continuous + torch.repeat_interleave(widths)
        return torch.cat([continuous, self.get_layout().missing_indicator_columns, categorical])


@lru_cache(maxsize=64)
@torch.inference_mode(False)  # A tensor that is first cached during validation must be usable in training.
def _build_layout(schema: Schema, device: torch.device) -> Layout:
    cardinalities = torch.tensor(schema.cardinalities, dtype=torch.long)
    has_missing = torch.zeros(schema.columns, dtype=torch.bool)
    has_missing[list(schema.columns_with_missing)] = True
    indices = torch.arange(schema.columns)
    source_indices = indices.clone()
    source_indices[list(schema.derived_indices)] = torch.tensor(schema.derived_sources, dtype=torch.long)
    return Layout(
        category_to_column_index=torch.repeat_interleave(cardinalities).to(device),
        category_offsets=(cardinalities.cumsum(0) - cardinalities).to(device),
        missing_indicator_columns=has_missing[: schema.continuous].nonzero().flatten().to(device),
        has_missing_category=has_missing[schema.continuous :].to(device),
        source_indices=source_indices.to(device),
        primary_indices=indices[source_indices == indices].to(device),
    )


@stored("encoded_table", "values", "schema")
@dataclass(frozen=True, eq=False)
class EncodedTable:
    """Rows as one float matrix of shape (row_count, column_count). Category indices are stored as floats.

    Examples:
        >>> rows = EncodedTable(torch.tensor([[0.5, 2.0], [1.5, 0.0]]), Schema(continuous=1, cardinalities=(3,)))
        >>> rows.categorical.tolist()
        [[2], [0]]
    """

    values: Tensor
    schema: Schema

    @classmethod
    def from_batch(cls, batch: Batch, schema: Schema) -> "EncodedTable":
        """Joins the `continuous` and `categorical` entries of a pytorch-tabular batch."""
        if not schema.cardinalities:
            return cls(batch["continuous"], schema)
        return cls(torch.cat([batch["continuous"], batch["categorical"].float()], dim=1), schema)

    def to_batch(self) -> dict[str, Tensor]:
        return {"continuous": self.continuous, "categorical": self.categorical}

    def __len__(self) -> int:
        return self.values.shape[0]

    def __getitem__(self, index: Tensor | slice) -> "EncodedTable":
        return self.like(self.values[index] if isinstance(index, slice) else self.values.index_select(0, index))

    def split(self, batch_size: int) -> list["EncodedTable"]:
        return [self.like(values) for values in self.values.split(batch_size)]

    def like(self, values: Tensor) -> "EncodedTable":
        """Returns a table with the same schema and other `values`."""
        return EncodedTable(values, self.schema)

    def to(self, device: torch.device | str) -> "EncodedTable":
        return self.like(self.values.to(device))

    @property
    def device(self) -> torch.device:
        return self.values.device

    @property
    def continuous(self) -> Tensor:
        """The scaled continuous values, with NaN for missing."""
        return self.values[:, : self.schema.continuous]

    @property
    def categorical(self) -> Tensor:
        """The category indices, with `UNKNOWN` for unseen categories."""
        return self.values[:, self.schema.continuous :].long()

    @property
    def one_hot(self) -> Tensor:
        """The categorical columns, with one indicator for each category."""
        indicators = self.values.new_zeros(len(self), sum(self.schema.cardinalities))
        return indicators.scatter_(1, self.global_category_indices, (self.categorical != UNKNOWN).to(indicators.dtype))

    @property
    def dense(self) -> Tensor:
        """The continuous values with 0 for missing, followed by `one_hot`."""
        return torch.cat([self.continuous.nan_to_num(), self.one_hot], dim=1)

    @property
    def bounded_one_hot(self) -> np.ndarray:
        """The continuous values with 0 for missing, missing indicators, and indicators of the frequent categories."""
        continuous = self.continuous.numpy()
        is_missing = np.isnan(continuous[:, self.schema.get_layout().missing_indicator_columns.numpy()])
        columns = zip(self.categorical.numpy().T, self.schema.bounded_cardinalities, strict=True)
        indicators = [category_indices[:, None] == np.arange(width) for category_indices, width in columns]
        parts = [np.nan_to_num(continuous), _MISSING_INDICATOR_SCALE * is_missing, *indicators]
        return np.concatenate(parts, axis=1, dtype=np.float32)

    @property
    def global_category_indices(self) -> Tensor:
        """Each category's index among the categories of all columns. An unknown one gets its column's first index."""
        return self.categorical.clamp(min=0) + self.schema.get_layout(self.device).category_offsets

    @property
    def observed(self) -> Tensor:
        """A mask of the values that are neither missing nor unknown, of shape (row_count, column_count)."""
        if not self.schema.cardinalities:
            return ~self.values.isnan()
        is_missing_or_unknown = self.categorical < self.schema.get_layout(self.device).has_missing_category
        return ~torch.cat([self.continuous.isnan(), is_missing_or_unknown], dim=1)

    def find_changed_values(self, other: "EncodedTable") -> Tensor:
        """Returns a mask of the values that differ from those of `other`. Two missing values are equal."""
        return self.values.nan_to_num(torch.inf) != other.values.nan_to_num(torch.inf)

    def subsample(self, max_row_count: int, generator: torch.Generator) -> "EncodedTable":
        """Returns at most `max_row_count` distinct rows, in random order."""
        return self[torch.randperm(len(self), generator=generator, device=self.device)[:max_row_count]]

    def sample_with_replacement(self, row_count: int, generator: torch.Generator) -> "EncodedTable":
        return self[torch.randint(len(self), (row_count,), generator=generator, device=self.device)]
