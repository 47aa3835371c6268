"""Knockoffs of the rows of a DataFrame or a NumPy array."""

from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import pandas as pd
import torch
from pandas.api.extensions import ExtensionArray, ExtensionDtype
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from pt_core_plugin.corruption import sample_columns
from pt_core_plugin.data.frames import FrameSubset, validate_frame
from pt_core_plugin.data.table import UNKNOWN, EncodedTable
from pt_core_plugin.methods.configs import KnockoffConfig
from pt_core_plugin.ops.busy_waiting import limit_busy_waiting
from pt_core_plugin.preprocessing.column_types import split_columns_by_type, validate_column_types
from pt_core_plugin.preprocessing.preprocessor import TabularPreprocessor
from pt_core_plugin.samplers import SAMPLERS, fit_sampler
from pt_core_plugin.samplers.base import check_device
from pt_core_plugin.samplers.metrics import compute_replacement_auc, compute_squared_change, compute_swap_auc
from pt_core_plugin.serialization.estimator_files import SerializableMixin
from pt_core_plugin.state import State, stored

_BATCH_SIZE = 2048
_MAX_DIAGNOSIS_ROW_COUNT = 10_000
_MIN_DIAGNOSIS_ROW_COUNT = 100
WHOLE_TABLE = "(whole table)"

# A column's sorted encoded values, and the original value of each, which has the exact dtype of the training frame.
ValueTable = tuple[np.ndarray, ExtensionArray]


@stored("knockoffs")
class Knockoffs(SerializableMixin, BaseEstimator):
    """Samples knockoff rows, whose columns have the same distributions and dependencies as the original rows.

    Numbers and times are continuous. Strings, booleans and the `category` dtype are categorical. Every sampled value
    occurred in its column during `fit`. A category that occurred in only one row is not stored. Where such a category
    is sampled, and in a column that `column_types_` lists as ignored, a row keeps its original value.

    Args:
        sampler: `"auto"`, `"conditional"`, `"gaussian"` or `"ddlk"`. `"auto"` selects one with the swap test.
        random_state: Seeds `fit` and the sequence of samples after it. A loaded object continues that sequence.
        column_types: Overrides inference, by column name: `"number"`, `"date"`, `"duration"`, `"category"` or
            `"ignore"`.
        device: The device on which the sampler is fitted and run.
        progress: Whether `fit` shows a progress bar.

    Attributes:
        sampler_: The fitted sampler. Its `name` is the one that `"auto"` selected.
        column_types_: The type of each column, or the reason why it is ignored.

    Examples:
        >>> frame = pd.DataFrame({"size": [1, 2, 3, 4], "kind": list("aabb")})
        >>> Knockoffs(random_state=0).fit(frame).sample(frame).dtypes.equals(frame.dtypes)
        True
    """

    def __init__(
        self,
        sampler: str = "auto",
        random_state: int | np.random.RandomState | None = None,
        *,
        column_types: Mapping[Hashable, str] | None = None,
        device: str = "cpu",
        progress: bool = True,
    ) -> None:
        self.sampler = sampler
        self.random_state = random_state
        self.column_types = column_types
        self.device = device
        self.progress = progress

    @limit_busy_waiting()
    def fit(self, frame: pd.DataFrame | np.ndarray, y: object = None) -> "Knockoffs":
        """Fit the sampler. If an error is raised, an earlier fit is kept.

        Args:
            frame: A pandas, Polars or Arrow frame, or a NumPy array, of shape (row_count, column_count).
            y: Ignored.

        Returns:
            This object.
        """
        KnockoffConfig(self.sampler)  # Its constructor validates the sampler's name.
        check_device(str(self.device), "device", self.sampler)
        frame = _to_frame(frame)
        validate_frame(frame, list(frame), "The frame")
        if frame.shape[1] == 0:
            raise ValueError("The frame is empty: it has no columns.")
        if self.sampler != "auto":
            SAMPLERS[self.sampler].check_column_count(frame.shape[1])
        column_types = validate_column_types(self.column_types, frame.columns)
        preprocessor = TabularPreprocessor(*split_columns_by_type(frame, column_types))
        preprocessor.declare_types(column_types)
        rows = preprocessor.fit_transform([FrameSubset.from_frame(frame)])
        seed_generator = np.random.default_rng(check_random_state(self.random_state).randint(2**31))
        generator = self._make_generator(seed_generator)
        sampler = fit_sampler(self.sampler, rows.to(self.device), generator, multi_column=True, progress=self.progress)
        self._value_tables = _build_value_tables(frame, preprocessor, rows, sampler.cpu().marginals.table.numpy())
        self.features_, self.sampler_, self._seed_generator = preprocessor, sampler, seed_generator
        self.column_types_ = preprocessor.column_types.reindex(frame.columns)
        return self

    @limit_busy_waiting()
    def sample(self, frame: pd.DataFrame | np.ndarray) -> pd.DataFrame | np.ndarray:
        """Sample a new knockoff of every row.

        Args:
            frame: A frame or an array with the columns of `fit`, of shape (row_count, column_count).

        Returns:
            A frame with the same index, columns and dtypes. A column keeps its dtype from `fit` where the dtype in
            `frame` cannot represent the sampled values. For an array, the result is an array.
        """
        check_is_fitted(self)
        is_array = isinstance(frame, np.ndarray)
        frame = _to_frame(frame, self.column_types_.index)
        with self._move_sampler_to_device():
            rows = self._sample_batches(self._encode(frame), self._make_generator(self._seed_generator))
        keys = dict(zip(self.features_.names, _to_lookup_keys(rows).T, strict=True))
        columns = [_decode_column(keys[name], self._value_tables[name], column) for name, column in frame.items()]
        samples = pd.concat(columns, axis=1).set_axis(frame.index).set_axis(frame.columns, axis=1)
        return samples.to_numpy() if is_array else samples

    @limit_busy_waiting()
    def diagnose(self, frame: pd.DataFrame | np.ndarray) -> pd.DataFrame:
        """Measure the quality of the knockoffs on up to 10,000 rows.

        Args:
            frame: At least 100 rows that `fit` did not see, with the same columns.

        Returns:
            One row per column and a last row, `"(whole table)"`. `plot_knockoffs` plots it.

            - `auc`: how well boosted trees detect that this column alone was replaced or, in the last row, that
              random values were swapped with their knockoffs. 0.5 is optimal.
            - `closeness`: 1 for a copy and 0 for a sample that is independent of the row. For a continuous column,
              this is the correlation with the original. The last row has the mean.
        """
        check_is_fitted(self)
        frame, generator = _to_frame(frame, self.column_types_.index), self._make_generator(self._seed_generator)
        rows = self._encode(frame).subsample(_MAX_DIAGNOSIS_ROW_COUNT, generator)
        if len(rows) < _MIN_DIAGNOSIS_ROW_COUNT:
            raise ValueError(f"diagnose needs at least {_MIN_DIAGNOSIS_ROW_COUNT} rows, got {len(rows)}.")
        with self._move_sampler_to_device():
            replacements = self.sampler_.replace(rows, sample_columns(rows, None, generator), generator)
            knockoffs = self._sample_batches(rows, generator)
        baseline_change = compute_squared_change(rows, rows.like(rows.values.roll(1, dims=0)))
        closeness = 1 - compute_squared_change(rows, rows.like(replacements.t())) / baseline_change
        aucs = [compute_replacement_auc(rows, index, values) for index, values in enumerate(replacements)]
        scores = {"auc": aucs, "closeness": closeness.nan_to_num(1, neginf=0).tolist()}
        report = pd.DataFrame(scores, self.features_.names).reindex(list(frame.columns))
        summary = [compute_swap_auc(rows, knockoffs, generator), report["closeness"].mean()]
        return pd.concat([report, pd.DataFrame([summary], [WHOLE_TABLE], report.columns)])

    def get_state(self) -> State:
        """Return the fitted state. `SerializableMixin` stores the constructor's parameters."""
        return {
            "preprocessor": self.features_,
            "sampler_name": self.sampler_.name,
            "sampler_weights": dict(self.sampler_.state_dict()),
            "column_types": self.column_types_,
            "value_tables": self._value_tables,
            "seed_generator": self._seed_generator,
        }

    @classmethod
    def from_state(cls, state: State) -> "Knockoffs":
        """Return an object with the result of `get_state`, and without the constructor's parameters."""
        knockoffs = object.__new__(cls)
        knockoffs.features_, knockoffs.column_types_ = state["preprocessor"], state["column_types"]
        knockoffs._value_tables, knockoffs._seed_generator = state["value_tables"], state["seed_generator"]
        knockoffs.sampler_ = SAMPLERS[state["sampler_name"]](knockoffs.features_.schema).requires_grad_(False)
        knockoffs.sampler_.load_state_dict(state["sampler_weights"])
        return knockoffs

    @contextmanager
    def _move_sampler_to_device(self) -> Iterator[None]:
        """Between calls the sampler is on the CPU, so that a pickle loads on any machine."""
        self.sampler_.to(self.device)
        try:
            yield
        finally:
            self.sampler_.cpu()

    def _make_generator(self, seed_generator: np.random.Generator) -> torch.Generator:
        return torch.Generator(self.device).manual_seed(int(seed_generator.integers(2**63)))

    def _encode(self, frame: pd.DataFrame) -> EncodedTable:
        validate_frame(frame, self.features_.names, "The frame")
        if extra_columns := [name for name in frame.columns if name not in self._value_tables]:
            raise ValueError(f"The frame has the columns {extra_columns}, which `fit` did not see. Drop them.")
        return self.features_.transform([FrameSubset.from_frame(frame)]).to(self.device)

    def _sample_batches(self, rows: EncodedTable, generator: torch.Generator) -> EncodedTable:
        batches = [self.sampler_.sample(batch, generator).values for batch in rows.split(_BATCH_SIZE)]
        return rows.like(torch.cat(batches))


def _to_frame(table: object, fitted_columns: pd.Index | None = None) -> pd.DataFrame:
    """Return `table` as a pandas frame. The columns of an array are matched to `fitted_columns` by position."""
    if isinstance(table, np.ndarray):
        if table.ndim != 2:
            raise ValueError(f"The array must have shape (row_count, column_count), got {table.shape}.")
        if fitted_columns is not None and table.shape[1] != len(fitted_columns):
            raise ValueError(f"The array has {table.shape[1]} columns, but `fit` saw {len(fitted_columns)}.")
        table = pd.DataFrame(table, columns=fitted_columns)
    return validate_frame(table, [], "The frame")


def _to_lookup_keys(rows: EncodedTable) -> np.ndarray:
    """Return the encoded values, with -inf for missing values as in the sampler's marginal distributions."""
    return rows.values.nan_to_num(-torch.inf).cpu().numpy()


def _build_value_tables(
    frame: pd.DataFrame, preprocessor: TabularPreprocessor, rows: EncodedTable, supports: np.ndarray
) -> dict[Hashable, ValueTable]:
    """Return each column's table of the values that can be sampled, which `supports` lists in encoded form."""
    value_tables = {}
    for name, column, support in zip(preprocessor.names, _to_lookup_keys(rows).T, supports, strict=True):
        keys, row_indices = np.unique(column, return_index=True)
        is_unknown = (keys == UNKNOWN) & (name in preprocessor.categorical)
        is_stored = np.isin(keys, support) & ~is_unknown & (name not in preprocessor.ignored)
        values = frame[name].array.take(row_indices[is_stored])
        values = values.remove_unused_categories() if values.dtype == "category" else values
        value_tables[name] = keys[is_stored], values
    return value_tables


def _decode_column(sampled_keys: np.ndarray, value_table: ValueTable, original: pd.Series) -> pd.Series:
    """Look up the value of each key. A row whose key is not in `value_table` keeps its `original` value."""
    keys, values = value_table
    is_stored = np.isin(sampled_keys, keys)
    sampled_values = values.take(keys.searchsorted(sampled_keys[is_stored]))
    sampled = _cast_losslessly(pd.Series(sampled_values, np.flatnonzero(is_stored), name=original.name), original.dtype)
    unchanged = original.reset_index(drop=True)[~is_stored]
    return pd.concat([part for part in (sampled, unchanged) if len(part)]).sort_index()


def _cast_losslessly(column: pd.Series, dtype: np.dtype | ExtensionDtype) -> pd.Series:
    """Return `column` with `dtype`, or unchanged if the cast fails or alters its values."""
    if column.dtype == dtype:
        return column
    try:
        cast = column.astype(object).astype(dtype) if column.dtype == "category" else column.astype(dtype)
    except (TypeError, ValueError):
        return column
    if column.dtype.kind in "iuf" and cast.dtype.kind in "iuf":
        actual, expected = (each.to_numpy(float, na_value=np.nan) for each in (cast, column))
        return cast if np.allclose(actual, expected, rtol=1e-6, atol=0, equal_nan=True) else column
    return cast if cast.isna().equals(column.isna()) else column
