"""The base class of the estimators: validation of `X` and of the shared parameters."""

import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, check_array, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from pt_core_plugin.config_utils import check_number
from pt_core_plugin.data.batching import concatenate_batches
from pt_core_plugin.data.frames import Source, is_source, reject_source, to_pandas, validate_frame
from pt_core_plugin.data.sources import SourceTable
from pt_core_plugin.estimators.network_training import NetworkTrainer
from pt_core_plugin.serialization.estimator_files import SerializableMixin

# A pandas, Polars or Arrow frame, a NumPy array, a SciPy sparse matrix or a list of rows.
TableLike = Any
# A Series, an array or a list with one value for each row.
ColumnLike = Any
RandomState = int | np.random.RandomState | None
MAX_SPARSE_VALUE_COUNT = 250_000_000
# The stored attributes that every fitted estimator has, by key.
INPUT_STATE = {
    "feature_count": "n_features_in_",
    "column_names": "_column_names",
    "has_named_columns": "_has_named_columns",
    "column_types": "column_types_",
}


class TableEstimator(SerializableMixin, BaseEstimator):
    """An estimator that accepts tables with any column types and with missing values."""

    column_types: Mapping[Hashable, str] | None
    effort: float
    random_state: RandomState
    accelerator: str
    progress: bool

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags

    def _validate_table(self, X: TableLike, *, is_fitting: bool = False, name: str = "X") -> pd.DataFrame:
        """Returns `X` as a frame with string column names. If `fit` received a frame, columns are matched by name."""
        if not is_fitting:
            check_is_fitted(self)
        reject_source(X, name)
        X = _densify(to_pandas(X))
        is_frame = isinstance(X, pd.DataFrame)
        if not is_frame:
            X = np.array(X, dtype=object) if isinstance(X, list) else X
            X = check_array(X, dtype=None, ensure_all_finite=False, estimator=self)
        frame = pd.DataFrame(X).rename(columns=str, copy=False)
        if is_frame and not is_fitting and self._has_named_columns:
            return validate_frame(frame, self._column_names, name)
        has_string_names = is_frame and any(isinstance(column, str) for column in X)
        validate_data(self, frame if has_string_names else X, reset=is_fitting, skip_check_array=True)
        if is_fitting:
            self._column_names: list[str] = list(validate_frame(frame, list(frame), "X"))
            self._has_named_columns: bool = is_frame
        return frame.set_axis(self._column_names, axis=1, copy=False)

    def _open_source(self, source: Source, name: str) -> SourceTable:
        """Opens the columns of `fit` in a Parquet path or a pyarrow dataset."""
        check_is_fitted(self)
        return SourceTable(source, self._column_names if self._has_named_columns else None, name)

    def _read_unlabeled(self, unlabeled: TableLike | Source | None) -> pd.DataFrame | None:
        """Returns the `unlabeled` argument as a frame with the columns of `X`. A source gives a random sample."""
        if unlabeled is None:
            return None
        if is_source(unlabeled):
            unlabeled = self._open_source(unlabeled, "unlabeled").sample(self._draw_seed())
        return self._validate_table(unlabeled, name="unlabeled")[self._column_names]

    def _map_table(self, X: TableLike | Source, function: Callable[[pd.DataFrame], np.ndarray]) -> np.ndarray:
        """Validates `X`, and applies `function` to it. A source is read batch by batch."""
        if not is_source(X):
            return function(self._validate_table(X))
        source = self._open_source(X, "X")
        return concatenate_batches((self._map_table(frame, function) for frame in source.iterate_frames()), len(source))

    def _draw_seed(self) -> int:
        return int(check_random_state(self.random_state).randint(2**31))

    def _make_trainer(self) -> NetworkTrainer:
        check_number("effort", self.effort, exclude_min=True)
        return NetworkTrainer(self._draw_seed(), self.effort, self.accelerator, self.progress)


def _densify(X: TableLike) -> TableLike:
    if not sparse.issparse(X):
        return X
    if math.prod(X.shape) > MAX_SPARSE_VALUE_COUNT:
        raise ValueError(
            f"X is a sparse matrix of shape {X.shape}. It is converted to a dense one, so the limit is "
            f"{MAX_SPARSE_VALUE_COUNT:,} cells. Pass fewer rows, or reduce the columns, as TruncatedSVD does."
        )
    return X.toarray()
