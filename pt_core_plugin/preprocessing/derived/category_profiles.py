"""What unlabeled rows show about a high-cardinality category: the other columns' means within it, and its count."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from sklearn.utils.extmath import randomized_svd
from torch import Tensor

from pt_core_plugin.data.table import HIGH_CARDINALITY, UNKNOWN, EncodedTable
from pt_core_plugin.preprocessing.base import DerivedFeatures
from pt_core_plugin.state import stored

_COMPONENT_COUNT = 8
_MIN_OBSERVED_FRACTION = 0.5
_MIN_ROW_COUNT = 4  # A mean of fewer rows is noisy, and would reveal those rows.
_PRIOR_ROW_COUNT = 1
_MAX_SAMPLE_ROW_COUNT, _MAX_SAMPLE_VALUE_COUNT = 100_000, 20_000_000
_MAX_PROFILED_COLUMN_COUNT = 16
_FREQUENCY_SCALE = 0.5


@stored("category_profiles", "column", "table")
@dataclass
class CategoryProfiles(DerivedFeatures):
    """A lookup table that is fitted without labels.

    Attributes:
        table: The features of each category, of shape (cardinality + 1, feature_count). `UNKNOWN` indexes the last row.
    """

    column: Hashable
    table: np.ndarray

    @property
    def component_count(self) -> int:
        return self.table.shape[1] - 1

    @property
    def part_names(self) -> list[str]:
        return [*(f"profile_{index}" for index in range(self.component_count)), "frequency"]

    def transform(self, values: pd.Series, encoded: np.ndarray) -> np.ndarray:
        return self.transform_indices(torch.from_numpy(encoded)).numpy()

    def transform_indices(self, category_indices: Tensor) -> Tensor:
        """Maps category indices of shape (row_count,) to features of shape (row_count, len(names))."""
        return torch.from_numpy(self.table)[category_indices.long()]


def fit_category_profiles(rows: EncodedTable, column_indices: Mapping[Hashable, int]) -> list[CategoryProfiles]:
    """Fits the profiles of the columns that have the most categories.

    Args:
        rows: The encoded training rows.
        column_indices: The index in `rows` of each candidate categorical column, by name.
    """
    schema = rows.schema
    cardinalities = {name: schema.cardinalities[index - schema.continuous] for name, index in column_indices.items()}
    names = [name for name, cardinality in cardinalities.items() if cardinality > HIGH_CARDINALITY]
    if not names:
        return []
    feature_to_column = schema.get_layout().source_indices.numpy()[schema.map_bounded_one_hot_to_columns()]
    row_count = min(_MAX_SAMPLE_ROW_COUNT, _MAX_SAMPLE_VALUE_COUNT // len(feature_to_column))
    sample = rows.subsample(row_count, torch.Generator().manual_seed(0))
    features, observed_fractions = sample.bounded_one_hot, sample.observed.float().mean(0)
    features -= features.mean(0)
    names = [name for name in names if observed_fractions[column_indices[name]] >= _MIN_OBSERVED_FRACTION]
    profiles = []
    for name in sorted(names, key=cardinalities.__getitem__, reverse=True)[:_MAX_PROFILED_COLUMN_COUNT]:
        category_indices = sample.values[:, column_indices[name]].long().numpy()
        other_features = features[:, feature_to_column != column_indices[name]]
        profiles.append(CategoryProfiles(name, _fit_table(category_indices, cardinalities[name], other_features)))
    return profiles


def _fit_table(category_indices: np.ndarray, cardinality: int, other_features: np.ndarray) -> np.ndarray:
    """Returns the principal components of each category's means of the centered `other_features`, and its log count."""
    row_indices = np.flatnonzero(category_indices != UNKNOWN)
    entries = np.ones(len(row_indices), np.float32), (category_indices[row_indices], row_indices)
    membership = sparse.csr_matrix(entries, (cardinality + 1, len(category_indices)))
    row_counts = membership.getnnz(axis=1)[:, None]
    is_frequent = row_counts[:, 0] >= _MIN_ROW_COUNT
    means = (membership[is_frequent] @ other_features) / (row_counts[is_frequent] + _PRIOR_ROW_COUNT)
    components = np.zeros((cardinality + 1, min(_COMPONENT_COUNT, *means.shape)))
    if components.size:
        weighted_means = means * np.sqrt(row_counts[is_frequent])
        _, singular_values, axes = randomized_svd(weighted_means, components.shape[1], random_state=0)
        # The total variance is at most 1. Means that barely differ are noise, so they are not scaled up.
        total_variance = np.square(singular_values).sum() / len(category_indices)
        components[is_frequent] = means @ axes.T / np.sqrt(max(total_variance, 1))
    log_counts = np.log(row_counts.clip(min=1))
    row_log_counts = log_counts[category_indices]
    frequencies = _FREQUENCY_SCALE * (log_counts - row_log_counts.mean()) / max(row_log_counts.std(), 1)
    return np.hstack([components, frequencies], dtype=np.float32)
