"""Outlier-robust scaling of continuous columns."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np
from sklearn.preprocessing import PowerTransformer, QuantileTransformer

from pt_core_plugin.state import stored

LINEAR_RANGE = 5  # Beyond this many standard deviations, z-scores grow logarithmically.
_OUTLIER_MARGIN = 20  # in widths of the central 90% range
_SOFT_CLIP_LIMIT = 3
_BREAKPOINT_COUNT = 256


@stored("scaling", "normalize", "quantiles", "transformer", "transformed_columns", "moments", "quantile_breakpoints")
@dataclass
class Scaling:
    """Applies pytorch-tabular's optional `transformer`, then z-scores, then optional quantile scores.

    Attributes:
        normalize: Whether z-scores are computed.
        quantiles: Whether z-scores are mapped to quantile scores. This has no effect with a `transformer`.
        transformed_columns: The names of the transformer's input columns, by index.
        moments: Each column's mean and inverse standard deviation, of shape (2, column_count).
        quantile_breakpoints: By column index, z-scores and their quantile scores, of shape (2, breakpoint_count).
    """

    normalize: bool = True
    quantiles: bool = False
    transformer: PowerTransformer | QuantileTransformer | None = None
    transformed_columns: dict[int, Hashable] = field(default_factory=dict)
    moments: np.ndarray | None = None
    quantile_breakpoints: dict[int, np.ndarray] = field(default_factory=dict)

    def fit(self, sample: np.ndarray, indices: list[int], names: Sequence[Hashable]) -> None:
        """Fit the columns at `indices`. The transformer is fitted only if these are all the columns.

        Args:
            sample: Unscaled values of shape (row_count, column_count). They are overwritten.
            indices: The indices of the columns to fit.
            names: The names of all columns.
        """
        if self.transformer is not None and len(indices) == len(names):
            self.transformed_columns = {index: names[index] for index in indices if _fit_moments(sample[:, index])[1]}
            if self.transformed_columns:
                self.transformer.fit(self._select_transformer_input(sample))
                self._apply_transformer(sample)
        if not self.normalize:
            return
        self.moments = np.zeros((2, len(names))) if self.moments is None else self.moments
        for index in indices:
            self.moments[:, index] = _fit_moments(sample[:, index])
            if self.quantiles and self.transformer is None:
                z_scores = _standardize(sample[:, index], self.moments[:, index])
                self.quantile_breakpoints[index] = _fit_quantile_breakpoints(z_scores)

    def transform(self, values: np.ndarray) -> np.ndarray:
        """Scale `values`, of shape (row_count, column_count), in place and return them."""
        self._apply_transformer(values)
        if self.moments is not None:
            _standardize(values, self.moments)
        for index, (z_scores, quantile_scores) in self.quantile_breakpoints.items():
            if len(z_scores) > 1:
                values[:, index] = np.interp(values[:, index], z_scores, quantile_scores)
        return values

    def inverse_transform(self, scaled: np.ndarray) -> np.ndarray:
        """Return the unscaled values as a new float64 array, with NaN for a column that is scaled to a constant.

        A value that quantile scores or a quantile transformer clipped returns as the end of the training range.
        """
        values = scaled.astype(np.float64)
        for index, (z_scores, quantile_scores) in self.quantile_breakpoints.items():
            if len(z_scores) > 1:
                values[:, index] = np.interp(values[:, index], quantile_scores, z_scores)
        if self.moments is not None:
            values += np.sign(values) * _expand_tail(np.abs(values) - LINEAR_RANGE)
            values = values / np.where(self.moments[1] == 0, np.nan, self.moments[1]) + self.moments[0]
        if self.transformer is not None and self.transformed_columns:
            indices = list(self.transformed_columns)
            values[:, indices] = self.transformer.inverse_transform(values[:, indices])
        return values

    def is_constant(self, index: int) -> bool:
        """Return whether every value of the column at `index` is scaled to 0."""
        return self.moments is not None and self.moments[1, index] == 0

    def _apply_transformer(self, values: np.ndarray) -> None:
        if self.transformer is not None and self.transformed_columns:
            indices = list(self.transformed_columns)
            values[:, indices] = self.transformer.transform(self._select_transformer_input(values))

    def _select_transformer_input(self, values: np.ndarray) -> np.ndarray:
        values = values[:, list(self.transformed_columns)]
        if getattr(self.transformer, "method", None) == "box-cox" and (values <= 0).any():
            row, column = np.argwhere(values <= 0)[0]
            name = list(self.transformed_columns.values())[column]
            raise ValueError(f"Column {name!r} holds {values[row, column]}, but 'box-cox' needs positive values.")
        return values


def _find_central_range(sorted_values: np.ndarray) -> tuple[float, float]:
    """Return the bounds of the central 90% of the values."""
    trim_count = max(len(sorted_values) // 20, int(len(sorted_values) >= 10))
    return sorted_values[trim_count], sorted_values[-1 - trim_count]


def _fit_moments(column: np.ndarray) -> tuple[float, float]:
    """Return the mean and inverse standard deviation without extreme outliers, or zeros for a constant column."""
    column = np.sort(column[~np.isnan(column)])
    if len(column) == 0 or column[0] == column[-1]:
        return 0, 0
    low, high = _find_central_range(column)
    if high == low:  # Nearly all values are equal, so the remaining ones define the range.
        remaining_low, remaining_high = _find_central_range(column[column != low])
        low, high = min(low, remaining_low), max(high, remaining_high)
    margin = _OUTLIER_MARGIN * (high - low)
    column = column[(column >= low - margin) & (column <= high + margin)]
    return column.mean(), 1 / column.std()


def _standardize(values: np.ndarray, moments: np.ndarray) -> np.ndarray:
    """Convert `values` in place to z-scores, which grow logarithmically beyond `LINEAR_RANGE`."""
    values -= moments[0]
    values *= moments[1]
    is_extreme = np.abs(values) > LINEAR_RANGE
    if is_extreme.any():
        z_scores = values[is_extreme]
        values[is_extreme] = np.sign(z_scores) * (LINEAR_RANGE + np.log1p(np.abs(z_scores) - LINEAR_RANGE))
    return values


def _expand_tail(excess: np.ndarray) -> np.ndarray:
    """Return the distance that `_standardize` removed from z-scores which now exceed `LINEAR_RANGE` by `excess`."""
    excess = excess.clip(min=0)
    return np.expm1(excess) - excess


def _fit_quantile_breakpoints(z_scores: np.ndarray) -> np.ndarray:
    """Return the piecewise linear map from z-scores to quantile scores, of shape (2, breakpoint_count).

    A quantile score is the mean of the standardized rank, which spreads dense values, and the softly clipped z-score,
    which preserves distances.
    """
    z_scores = np.sort(z_scores[~np.isnan(z_scores)])
    z_scores = z_scores if len(z_scores) else np.zeros(1)
    breakpoints = np.unique(z_scores[np.linspace(0, len(z_scores) - 1, _BREAKPOINT_COUNT).astype(int)])
    ranks = (z_scores.searchsorted(breakpoints) + z_scores.searchsorted(breakpoints, "right")) / (2 * len(z_scores))
    standardized_ranks = (ranks - 0.5) * np.sqrt(12)
    clipped_scores = breakpoints / np.hypot(1, breakpoints / _SOFT_CLIP_LIMIT)
    return np.stack([breakpoints, (standardized_ranks + clipped_scores) / 2])
