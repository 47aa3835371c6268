"""The encoder of numbers, durations and linear time, which processes all its columns as one matrix."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import pandas as pd

from pt_core_plugin.data.frames import FrameSubset, get_distinct_frames
from pt_core_plugin.preprocessing.base import CONSTANT, EMPTY, ColumnEncoder, make_missing_value_error
from pt_core_plugin.preprocessing.parsing import ColumnFormat, ParseError, parse_column, parse_numbers
from pt_core_plugin.preprocessing.scaling import Scaling
from pt_core_plugin.preprocessing.separators import infer_separator_from_table
from pt_core_plugin.state import stored

_MAX_SAMPLE_ROW_COUNT = 100_000
_MAX_SAMPLE_ELEMENT_COUNT = 8_000_000


@stored("numeric_encoder", "columns", "continuous_names", "scaling", "allow_missing", "column_formats", "ignored")
class NumericEncoder(ColumnEncoder):
    """Parses and scales each column into one continuous feature. Dates and durations are measured in seconds.

    Attributes:
        column_formats: The format of each column or regression target, unless it held plain numbers in training.
    """

    def __init__(self, columns: list[Hashable], scaling: Scaling, *, allow_missing: bool) -> None:
        self.columns = self.continuous_names = columns
        self.scaling = scaling
        self.allow_missing = allow_missing
        self.column_formats: dict[Hashable, ColumnFormat] = {}
        self.ignored = {}

    def fit(self, subsets: Sequence[FrameSubset], category_subsets: Sequence[FrameSubset]) -> None:
        self._fit_columns(subsets, list(range(len(self.columns))))

    def refit_ignored_columns(self, subsets: Sequence[FrameSubset]) -> None:
        indices = [
            index for index, name in enumerate(self.columns) if name in self.ignored or self.scaling.is_constant(index)
        ]
        self.ignored = {}
        self._fit_columns(subsets, indices)

    def transform(
        self, subset: FrameSubset, continuous: np.ndarray, categorical: np.ndarray, *, is_training: bool
    ) -> None:
        start = 0
        for chunk in subset.iterate_chunks():
            continuous[start : start + len(chunk)] = self.scaling.transform(self._parse_columns(chunk))
            start += len(chunk)

    def fit_column_formats(self, subsets: Sequence[FrameSubset], names: Sequence[Hashable]) -> None:
        """Infer the formats of the columns `names` from entire frames, since any row may resolve an ambiguity."""
        for frame in get_distinct_frames(subsets):
            dtypes = frame.dtypes.to_dict()
            for name in names:
                if dtypes[name].kind not in "biuf" or name in self.column_formats:
                    with self._suggest_category_type():
                        parse_column(frame[name], self.column_formats.setdefault(name, ColumnFormat()), is_fitting=True)
                    infer_separator_from_table(frame, self.column_formats[name])

    @contextmanager
    def _suggest_category_type(self) -> Iterator[None]:
        """Add the `column_types` override to the parse errors of feature columns. A target has no override."""
        try:
            yield
        except ParseError as error:
            name, cause = error.args
            if name in self.columns:
                override = f"column_types={{{name!r}: 'category'}} (in a DataConfig, list it in categorical_cols)"
                error.args = name, f"{cause.removesuffix('.')}, or pass {override}."
            raise

    def _parse_columns(self, frame: pd.DataFrame) -> np.ndarray:
        """Return the unscaled values. An ignored column is NaN or 0, as it was after scaling in training."""
        names = [name for name in self.columns if name not in self.ignored]
        with self._suggest_category_type():
            values = parse_numbers(frame[names], self.column_formats)
        if not self.allow_missing and np.isnan(values).any():
            raise make_missing_value_error(names[np.isnan(values).any(0).argmax()])
        if not self.ignored:
            return values
        fill_values = [np.nan if self.ignored.get(name) == EMPTY else 0.0 for name in self.columns]
        all_values = np.tile(fill_values, (len(frame), 1))
        all_values[:, [name not in self.ignored for name in self.columns]] = values
        return all_values

    def _fit_columns(self, subsets: Sequence[FrameSubset], indices: list[int]) -> None:
        """Fit the formats and the scaling of the columns at `indices`."""
        if not indices:
            return
        self.fit_column_formats(subsets, [self.columns[index] for index in indices])
        sample = self._sample_rows(subsets)
        is_varying = np.fmin.reduce(sample) < np.fmax.reduce(sample)
        if constant_indices := [index for index in indices if not is_varying[index]]:
            # The true extremes enter the sample, so that a rare value still gives its column a scale.
            sample[0, constant_indices], sample[-1, constant_indices] = self._scan_columns(subsets, constant_indices)
        self.scaling.fit(sample, indices, self.columns)

    def _sample_rows(self, subsets: Sequence[FrameSubset]) -> np.ndarray:
        """Return the unscaled values of a bounded random sample of rows, in column-major order."""
        max_row_count = min(_MAX_SAMPLE_ROW_COUNT, _MAX_SAMPLE_ELEMENT_COUNT // len(self.columns))
        fraction = min(1, max_row_count / sum(len(subset.positions) for subset in subsets))
        generator = np.random.default_rng(0)
        samples = []
        for frame, positions in subsets:
            sample_positions = generator.choice(positions, round(fraction * len(positions)), replace=False)
            samples.append(self._parse_columns(frame.take(np.sort(sample_positions))))
        return np.asfortranarray(np.concatenate(samples))

    def _scan_columns(self, subsets: Sequence[FrameSubset], indices: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """Return the columns' minima and maxima over all rows, and ignore those that are empty or constant."""
        names = [self.columns[index] for index in indices]
        minima = maxima = np.full(len(names), np.nan)
        has_missing = np.zeros(len(names), bool)
        for chunk in (chunk for subset in subsets for chunk in subset.iterate_chunks()):
            values = parse_numbers(chunk[names], self.column_formats)
            minima, maxima = np.fmin(minima, np.fmin.reduce(values)), np.fmax(maxima, np.fmax.reduce(values))
            has_missing |= np.isnan(values).any(0)
        is_constant = (minima == maxima) & ~has_missing & self.scaling.normalize
        for index in np.flatnonzero(is_constant | np.isnan(minima)):
            self.ignored[names[index]] = CONSTANT if is_constant[index] else EMPTY
        return minima, maxima
