"""Predictions of a regression target beyond the range of the labeled rows.

Quantile scores, trees and kernels are constant there. This module continues the linear trends that the outermost
labeled rows confirm, and estimates the error that extrapolation adds.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from sklearn.linear_model import RidgeCV
from torch import Tensor

from pt_core_plugin.data.frames import FrameSubset
from pt_core_plugin.data.table import EncodedTable
from pt_core_plugin.preprocessing.parsing import parse_numbers
from pt_core_plugin.preprocessing.preprocessor import TabularPreprocessor
from pt_core_plugin.state import stored

_MIN_ROW_COUNT, _MAX_ROW_COUNT = 15, 5000
_MAX_COLUMN_COUNT = 50
_MAX_COVARIATE_CATEGORY_COUNT = 300
_RIDGE_PENALTIES = np.geomspace(1e-3, 1e3, 7)
_OUTER_FRACTION, _OUTERMOST_FRACTION = 0.25, 0.1
_MIN_OUTER_ROW_COUNT = 3
_MIN_CONFIRMED_FRACTION = 0.75  # of the slope
_MIN_T_STATISTIC = 3
_MAX_CORRELATION = 0.7
_MAX_SPANS = 3  # A trend continues for this multiple of the labeled range, so an entry error has a bounded effect.
_BIN_COUNT = 8
_CONFIRMED_ERROR_FACTOR = 0.2
_SIDES = (-1, 1)


@stored("extrapolator", "column_indices", "bounds", "encoded_bounds", "slopes", "error_slopes")
@dataclass
class Extrapolator:
    """Linear continuation in the continuous columns that are most related to one target.

    Each tensor has shape (2, len(column_indices)), for the lower and the upper end of the labeled range.

    Attributes:
        column_indices: The indices of those columns among the continuous columns.
        bounds: The ends of the range, in each column's own unit.
        encoded_bounds: The scaled ends at which a trend starts, and infinity where there is no trend.
        slopes: The change of the target for each unit of the column, and 0 where there is no trend.
        error_slopes: The growth of the error's standard deviation for each unit of the column.
    """

    column_indices: list[int]
    bounds: Tensor
    encoded_bounds: Tensor
    slopes: Tensor
    error_slopes: Tensor

    @classmethod
    def make_empty(cls) -> "Extrapolator":
        return cls([], *torch.zeros(4, 2, 0))

    @property
    def has_trend(self) -> bool:
        return bool(self.slopes.any())

    def read_columns(self, subset: FrameSubset, preprocessor: TabularPreprocessor) -> Tensor:
        """Returns the unscaled values of the columns, of shape (row_count, len(column_indices))."""
        return torch.from_numpy(_read_columns(subset, preprocessor, self.column_indices))

    def clip_values(self, values: Tensor) -> Tensor:
        """Clips the encoded columns that have a trend to the labeled range, so that no model adds its own trend."""
        bounds = torch.tensor([[-torch.inf], [torch.inf]]).repeat(1, int(values.shape[1]))
        bounds[:, self.column_indices] = self.encoded_bounds
        return torch.where(values < bounds[0], bounds[0], torch.where(values > bounds[1], bounds[1], values))

    def compute_offsets(self, values: Tensor) -> Tensor:
        """Returns what to add to the predictions for clipped rows, of shape (row_count,)."""
        return self.compute_column_offsets(values).sum(1)

    def compute_column_offsets(self, values: Tensor) -> Tensor:
        """Returns each column's term of `compute_offsets`, in the shape of `values`."""
        return (self._compute_excess(values) * self.slopes).sum(1)

    def compute_error_stds(self, values: Tensor) -> Tensor:
        """Returns the standard deviation of the extrapolation error, of shape (row_count,)."""
        return (self._compute_excess(values) * self.error_slopes).flatten(1).norm(dim=1)

    def _compute_excess(self, values: Tensor) -> Tensor:
        """Returns the signed distances beyond both bounds, of shape (row_count, 2, len(column_indices))."""
        lower, upper = self.bounds
        values = torch.where(values.isnan(), lower, values)
        limit = _MAX_SPANS * (upper - lower)
        below = torch.maximum(torch.minimum(values, lower) - lower, -limit)
        above = torch.minimum(torch.maximum(values, upper) - upper, limit)
        return torch.stack([below, above], dim=1)


def apply_trends(
    extrapolators: Sequence[Extrapolator], values: Tensor, columns: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    """Returns the clipped `values`, and the offsets of the predictions, of shape (row_count, target_count).

    Args:
        extrapolators: One for each target.
        values: Encoded rows, which start with the continuous columns.
        columns: For each extrapolator, the unscaled values of its columns.
    """
    offsets = []
    for extrapolator, unscaled in zip(extrapolators, columns, strict=True):
        values = extrapolator.clip_values(values)
        offsets.append(extrapolator.compute_offsets(unscaled))
    return values, torch.stack(offsets, dim=1).float()


def fit_extrapolator(
    subset: FrameSubset, preprocessor: TabularPreprocessor, rows: EncodedTable, target: np.ndarray
) -> Extrapolator:
    """Fits an extrapolator. It has no columns if there are too few labels.

    Args:
        subset: The labeled rows of the user's frame.
        preprocessor: The fitted preprocessing.
        rows: The same rows, encoded.
        target: Their target values, of shape (row_count,).
    """
    if len(target) < _MIN_ROW_COUNT or np.ptp(target) == 0:
        return Extrapolator.make_empty()
    sample = np.sort(np.random.default_rng(0).permutation(len(target))[:_MAX_ROW_COUNT])
    sampled_rows, target = rows[torch.from_numpy(sample)], target[sample] - target[sample].mean()
    scores = sampled_rows.values[:, : len(preprocessor.continuous)].nan_to_num().numpy()
    effect_stds = _compute_effect_stds(scores, target)
    is_varying = np.fmax.reduce(rows.continuous.numpy()) > np.fmin.reduce(rows.continuous.numpy())
    column_indices = [index for index in np.argsort(-effect_stds).tolist() if is_varying[index]][:_MAX_COLUMN_COUNT]
    if not column_indices:
        return Extrapolator.make_empty()

    values = _read_columns(subset, preprocessor, column_indices)
    bounds = np.stack([np.nanmin(values, 0), np.nanmax(values, 0)])
    means, stds = np.nanmean(values, 0), np.nanstd(values, 0)
    z_scores = (values[sample] - means) / stds
    partial_residuals = _compute_partial_residuals(z_scores, sampled_rows, target)
    pairs = list(zip(z_scores.T, partial_residuals.T, strict=True))
    slopes = np.array([[side * _validate_slope(side * column, effect) for column, effect in pairs] for side in _SIDES])
    slopes = _limit_correlated_slopes(slopes, z_scores, target)
    error_slopes = effect_stds[column_indices] * np.where(slopes == 0, 1, _CONFIRMED_ERROR_FACTOR)
    encoded = rows.values[:, column_indices].numpy()
    encoded_bounds = np.where(slopes == 0, [[-np.inf], [np.inf]], [np.nanmin(encoded, 0), np.nanmax(encoded, 0)])
    arrays = (bounds, encoded_bounds.astype(np.float32), slopes / stds, error_slopes / stds)
    return Extrapolator(column_indices, *map(torch.from_numpy, arrays))


def _read_columns(subset: FrameSubset, preprocessor: TabularPreprocessor, column_indices: list[int]) -> np.ndarray:
    names = [preprocessor.continuous[index] for index in column_indices]
    return np.concatenate(
        [parse_numbers(chunk[names], preprocessor.column_formats) for chunk in subset.iterate_chunks()]
    )


def _compute_effect_stds(scores: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Returns the standard deviation of the centered target's mean over each column's quantile bins, less noise."""
    shuffled = np.random.default_rng(0).permutation(len(target))  # Ties must not follow the order of the rows.
    sorted_targets = target[shuffled][np.argsort(scores[shuffled], axis=0, kind="stable")]
    bin_means = np.stack([each.mean(0) for each in np.array_split(sorted_targets, _BIN_COUNT)])
    noise_variance = sorted_targets.var(0) * _BIN_COUNT / len(target)
    return np.sqrt((np.square(bin_means).mean(0) - noise_variance).clip(min=0))


def _compute_partial_residuals(z_scores: np.ndarray, rows: EncodedTable, target: np.ndarray) -> np.ndarray:
    """Returns, for each column of `z_scores`, the target less the linear effects of all other columns."""
    known_scores = np.nan_to_num(z_scores)
    has_few_categories = sum(rows.schema.cardinalities) <= _MAX_COVARIATE_CATEGORY_COUNT
    covariates = np.hstack([known_scores, rows.one_hot.numpy()]) if has_few_categories else known_scores
    model = RidgeCV(_RIDGE_PENALTIES).fit(covariates, target)
    residuals = target - model.predict(covariates)
    return residuals[:, None] + known_scores * model.coef_[: z_scores.shape[1]]


def _limit_correlated_slopes(slopes: np.ndarray, z_scores: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Clips the slopes of strongly correlated columns to lie between 0 and the target's slope against each alone.

    Such columns leave the labeled range together. Their opposite slopes would no longer cancel if only one continued.
    """
    known_scores = np.nan_to_num(z_scores)
    correlations = known_scores.T @ known_scores / len(target)
    np.fill_diagonal(correlations, 0)
    marginal_slopes = target @ known_scores / len(target)
    clipped = slopes.clip(marginal_slopes.clip(max=0), marginal_slopes.clip(min=0))
    return np.where(np.abs(correlations).max(0) > _MAX_CORRELATION, clipped, slopes)


def _validate_slope(column: np.ndarray, effect: np.ndarray) -> float:
    """Returns the slope of `effect` against `column` if the rows with the highest values confirm it, or else 0."""
    is_known = ~np.isnan(column)
    column, effect = column[is_known], effect[is_known]
    slope, fraction, standard_error = _score_continuation(column, effect, _OUTER_FRACTION)
    if fraction < max(_MIN_CONFIRMED_FRACTION, _MIN_T_STATISTIC * standard_error):
        return 0.0
    _, last_fraction, last_error = _score_continuation(column, effect, _OUTERMOST_FRACTION)
    is_saturating = last_fraction + last_error < _MIN_CONFIRMED_FRACTION
    return 0.0 if is_saturating else slope * min(fraction, 1)


def _score_continuation(column: np.ndarray, effect: np.ndarray, outer_fraction: float) -> tuple[float, float, float]:
    """Fits a line without the outer rows.

    Returns:
        Its slope, the fraction of its continuation that the outer rows show, and that fraction's standard error.
    """
    is_outer = column >= np.quantile(column, 1 - outer_fraction, method="higher") if len(column) else column > 0
    inner = column[~is_outer]
    if is_outer.sum() < _MIN_OUTER_ROW_COUNT or len(np.unique(inner)) < 2:
        return 0.0, 0.0, np.inf
    intercept, slope = np.polynomial.polynomial.polyfit(inner, effect[~is_outer], 1)
    expected = slope * (column[is_outer] - inner.max())
    observed = effect[is_outer] - intercept - slope * inner.max()
    if not expected.any():
        return 0.0, 0.0, np.inf
    fraction = expected @ observed / (expected @ expected)
    return slope, fraction, np.std(observed - fraction * expected, ddof=1) / np.linalg.norm(expected)
