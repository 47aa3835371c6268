"""A test of whether the cycles of a date are related to the target. Irrelevant ones would mislead trees and kernels."""

import numpy as np
import torch
from scipy import stats

from pt_core_plugin.data.table import EncodedTable
from pt_core_plugin.data.targets import Targets
from pt_core_plugin.ensemble.ridge import fit_ridge

_MAX_ROW_COUNT = 2000
_BIN_WIDTH = 12**-0.5  # A phase spans 12 bins.
_SIGNIFICANCE_LEVEL = 0.05


def find_irrelevant_cycles(rows: EncodedTable, targets: Targets) -> list[int]:
    """Returns the indices of the derived features of each date column whose cycles have no significant effect.

    The test is an analysis of variance, between the bins of each feature, of the residuals of a ridge regression on
    all other columns.

    Args:
        rows: The labeled rows.
        targets: Their labels.
    """
    schema = rows.schema
    sources = dict(zip(schema.derived_indices, schema.derived_sources, strict=True))
    cycle_indices = [index for index, source in sources.items() if source < schema.continuous]
    if not cycle_indices:
        return []
    subset = targets.sample_indices(_MAX_ROW_COUNT)
    features, targets = rows[torch.from_numpy(subset)].bounded_one_hot, targets[subset]
    other_features = np.delete(features, cycle_indices, axis=1)
    model = fit_ridge(other_features, targets.matrix, targets.weights).model
    residuals = targets.matrix - model.predict(other_features)
    residuals = residuals[:, 1:] if targets.is_binary else residuals
    irrelevant_indices = []
    for source in sorted({sources[index] for index in cycle_indices}):
        indices = [index for index in cycle_indices if sources[index] == source]
        max_p_value = _SIGNIFICANCE_LEVEL / (len(indices) * residuals.shape[1])
        if not any(_has_effect(features[:, index], residuals, max_p_value) for index in indices):
            irrelevant_indices += indices
    return irrelevant_indices


def _has_effect(feature: np.ndarray, residuals: np.ndarray, max_p_value: float) -> bool:
    bins = np.floor(feature / _BIN_WIDTH)
    samples = [residuals[bins == index] for index in np.unique(bins)]
    if not 1 < len(samples) < len(residuals) or not np.ptp(residuals, axis=0).all():
        return False
    return bool((stats.f_oneway(*samples).pvalue < max_p_value).any())
