"""Two-sample tests of each column of a table against binned statistics of the labeled rows.

A test compares the fraction of the rows that have an *event*: a value up to a bin's edge, or one category.
"""

import warnings
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import special, stats

from pt_core_plugin.data.table import UNKNOWN, EncodedTable
from pt_core_plugin.data.weights import compute_effective_sample_size
from pt_core_plugin.preprocessing.preprocessor import TabularPreprocessor
from pt_core_plugin.state import stored

SIGNIFICANCE_LEVEL = 0.005  # for all columns together
MIN_DISTANCE = 0.1  # With many labels, a negligible difference is significant too.
# Text features and category profiles are fitted to the training rows, so they differ slightly for any new rows.
_MIN_FITTED_FEATURE_DISTANCE = 0.3
_QUANTILE_COUNT = 16
_EDGE_COUNT = 2 * _QUANTILE_COUNT  # An edge on either side of each quantile gives tied values their own bin.
_BIN_COUNT = _EDGE_COUNT + 2  # The last bin holds the missing values.
_TIE_TOLERANCE = 1e-5
_MIN_CATEGORY_ROW_COUNT = 10
_MIN_SAMPLE_ROW_COUNT, _MAX_SAMPLE_ROW_COUNT, _MAX_SAMPLE_VALUE_COUNT = 1000, 10_000, 2_000_000
_MAX_REPORTED_COLUMN_COUNT = 5
_EPSILON = 1e-9


@stored("drift_reference", "edges", "fractions", "sample_sizes", "label_count", "group_count")
@dataclass
class DriftReference:
    """The distribution of each feature in the labeled rows, without and with their weights.

    Attributes:
        edges: The upper edges of the bins, of shape (feature_count, edge_count).
        fractions: The fraction of the rows with each event, of shape (2, feature_count, bin_count).
        sample_sizes: The effective sample size of each of those fractions.
        label_count: The number of labeled rows that were counted.
        group_count: The effective number of independent groups among them.
    """

    edges: np.ndarray
    fractions: np.ndarray
    sample_sizes: np.ndarray
    label_count: int
    group_count: float

    @classmethod
    def from_rows(cls, rows: EncodedTable, weights: np.ndarray, groups: np.ndarray | None) -> "DriftReference":
        """Summarizes the labeled rows.

        Args:
            rows: The labeled rows, followed by the unlabeled rows.
            weights: The weight of each labeled row in the population.
            groups: The group index of each labeled row, or `None` if the rows are independent.
        """
        indices = sample_row_indices(len(weights), rows.schema.columns)
        groups = np.arange(len(indices)) if groups is None else pd.factorize(groups[indices])[0]
        weightings = [np.ones(len(indices)), weights[indices]]
        edges, estimates = [], []
        for feature, column in enumerate(rows.values.numpy().T):
            is_continuous = feature < rows.schema.continuous
            edges.append(_fit_quantile_edges(column[indices]) if is_continuous else _fit_category_edges(column))
            bins = _assign_bins(column[indices], edges[-1], is_continuous)
            estimates.append([_estimate_fractions(bins, each, groups, is_continuous) for each in weightings])
        fractions, sample_sizes = np.transpose(estimates, (2, 1, 0, 3))
        group_count = compute_effective_sample_size(np.bincount(groups))
        return cls(np.stack(edges), fractions, sample_sizes, len(indices), group_count)

    def compare_rows(self, rows: EncodedTable, preprocessor: TabularPreprocessor, columns: list[str]) -> pd.DataFrame:
        """Returns `distance`, `p_value` and `drifted` for each of the input `columns`. An ignored one has NaN."""
        is_continuous = np.arange(rows.schema.columns) < rows.schema.continuous
        features = zip(rows.values.numpy().T, self.edges, is_continuous, strict=True)
        histograms = np.stack([np.bincount(_assign_bins(*each), minlength=_BIN_COUNT) for each in features])
        fractions = np.where(is_continuous[:, None], histograms.cumsum(1), histograms) / len(rows)
        differences = np.abs(fractions - self.fractions)
        distances = np.where(is_continuous, differences.max(2), differences.sum(2) / 2)

        # The new rows are assumed to be as dependent within groups as the labeled rows are.
        sample_sizes = len(rows) * self.sample_sizes[0] / self.label_count
        statistics = _compute_g_statistics(self.fractions, self.sample_sizes, fractions, sample_sizes).max(2)
        p_values = stats.f.sf(statistics, 1, max(self.group_count - 1, 1))
        # Weights may correct a biased sample or only express costs, so a feature must differ with and without them.
        results = pd.DataFrame({"distance": distances.min(0), "p_value": p_values.max(0)}, index=preprocessor.names)
        is_fitted = is_continuous & (rows.schema.get_layout().source_indices.numpy() >= rows.schema.continuous)
        results.loc[is_fitted & (results["distance"] < _MIN_FITTED_FEATURE_DISTANCE)] = 0.0, 1.0
        results = results.drop(index=list(preprocessor.ignored), errors="ignore")

        by_column = results.groupby(results.index.map(preprocessor.feature_to_input_column), sort=False)
        test_counts = _BIN_COUNT * by_column.size() * by_column.ngroups  # Bonferroni's correction
        p_values = (by_column["p_value"].min() * test_counts).clip(upper=1)
        report = pd.DataFrame({"distance": by_column["distance"].max(), "p_value": p_values}).reindex(columns)
        return report.assign(drifted=(report["p_value"] < SIGNIFICANCE_LEVEL) & (report["distance"] >= MIN_DISTANCE))


def sample_row_indices(row_count: int, feature_count: int) -> np.ndarray:
    """Returns the ascending indices of a random sample, which bounds the time and the memory."""
    sample_size = np.clip(_MAX_SAMPLE_VALUE_COUNT // feature_count, _MIN_SAMPLE_ROW_COUNT, _MAX_SAMPLE_ROW_COUNT)
    return np.sort(np.random.default_rng(0).choice(row_count, min(row_count, sample_size), replace=False))


def warn_of_drift(report: pd.DataFrame) -> None:
    """Warns if `report`, the comparison with the unlabeled rows, has drifted columns. The farthest are named."""
    names = report[report["drifted"]].sort_values("distance", ascending=False).index.tolist()
    if names:
        unnamed_count = len(names) - _MAX_REPORTED_COLUMN_COUNT
        suffix = f" and {unnamed_count} more" if unnamed_count > 0 else ""
        warnings.warn(
            f"The unlabeled rows differ from the labeled rows in the columns {names[:_MAX_REPORTED_COLUMN_COUNT]}"
            f"{suffix}, so the scores in summary_ may not apply to them. drift_ has each column's distance.",
            stacklevel=4,
        )


def _fit_quantile_edges(values: np.ndarray) -> np.ndarray:
    values = values[~np.isnan(values)].astype(float)
    quantiles = np.quantile(values if len(values) else [0], np.linspace(0, 1, _QUANTILE_COUNT))
    tolerance = _TIE_TOLERANCE * (np.abs(quantiles).max() or 1)
    return np.sort(np.concatenate([quantiles - tolerance, quantiles + tolerance]))


def _fit_category_edges(category_indices: np.ndarray) -> np.ndarray:
    """Gives each frequent category a bin. The indices are ordered by frequency, so the rare ones share the next bin."""
    counts = np.bincount(category_indices[category_indices != UNKNOWN].astype(int))
    last_index = np.flatnonzero(counts >= _MIN_CATEGORY_ROW_COUNT).max(initial=UNKNOWN)
    return np.minimum(np.arange(_EDGE_COUNT), last_index).astype(float)


def _assign_bins(values: np.ndarray, edges: np.ndarray, is_continuous: bool) -> np.ndarray:
    if is_continuous:
        return np.where(np.isnan(values), _BIN_COUNT - 1, edges.searchsorted(values))
    return edges.searchsorted(np.where(values == UNKNOWN, np.inf, values))


def _estimate_fractions(
    bins: np.ndarray, weights: np.ndarray, groups: np.ndarray, is_cumulative: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the fraction of the rows with each event, and its effective sample size.

    That size is the binomial variance over the cluster-robust variance, for the event with the smallest ratio. An
    event that does not vary gives no estimate, so its size is the number of groups.
    """
    weights = weights / weights.sum()
    group_weights = np.bincount(groups, weights)
    totals = np.bincount(groups * _BIN_COUNT + bins, weights, len(group_weights) * _BIN_COUNT).reshape(-1, _BIN_COUNT)
    totals = totals.cumsum(1) if is_cumulative else totals
    fractions = totals.sum(0).clip(0, 1)
    binomial_variances = fractions * (1 - fractions)
    is_varying = binomial_variances > _EPSILON
    robust_variances = np.square(totals - np.outer(group_weights, fractions)).sum(0)
    variance_ratios = robust_variances[is_varying] / binomial_variances[is_varying]
    sample_size = 1 / variance_ratios.max(initial=np.square(weights).sum())
    return fractions, np.where(is_varying, sample_size, compute_effective_sample_size(group_weights))


def _compute_g_statistics(
    fractions: np.ndarray, sample_sizes: np.ndarray, other_fractions: np.ndarray, other_sample_sizes: np.ndarray
) -> np.ndarray:
    """Returns the likelihood-ratio statistics for equal proportions, which suit rare events better than z-scores."""
    pooled = (fractions * sample_sizes + other_fractions * other_sample_sizes) / (sample_sizes + other_sample_sizes)
    pooled = pooled.clip(_EPSILON, 1 - _EPSILON)

    def compute_divergence(observed: np.ndarray) -> np.ndarray:
        return special.rel_entr(observed, pooled) + special.rel_entr(1 - observed, 1 - pooled)

    return 2 * (sample_sizes * compute_divergence(fractions) + other_sample_sizes * compute_divergence(other_fractions))
