"""Fills the missing values of a frame with a pretrained model's predictions."""

import warnings
from collections import defaultdict
from collections.abc import Hashable

import numpy as np
import pandas as pd

from pt_core_plugin.data.table import EncodedTable
from pt_core_plugin.methods.cell_model import CellModel
from pt_core_plugin.ops.busy_waiting import limit_busy_waiting
from pt_core_plugin.preprocessing.categories import factorize_column
from pt_core_plugin.preprocessing.filling import fill_categories, fill_numbers, find_missing_numbers


@limit_busy_waiting()
def impute_frame(model: CellModel, frame: pd.DataFrame) -> pd.DataFrame:
    """Returns a copy of `frame` in which the missing numbers, dates, durations and categories are filled."""
    preprocessor = model.preprocessor
    features = [*enumerate(preprocessor.continuous), *enumerate(preprocessor.categorical, model.schema.continuous)]
    skipped_names = {*preprocessor.ignored, *preprocessor.text_columns}
    feature_indices = {name: index for index, name in features if name not in skipped_names}
    masks: dict[Hashable, list[np.ndarray]] = defaultdict(list)
    predictions: dict[Hashable, list[np.ndarray]] = defaultdict(list)
    for chunk, rows in model.encode_chunks(frame, "Imputing"):
        values = _predict_incomplete_rows(model, rows, list(feature_indices.values()))
        is_nan = np.isnan(rows.values.numpy())
        for name, index in feature_indices.items():
            if index < model.number_count:
                is_missing = find_missing_numbers(chunk[name], is_nan[:, index], preprocessor.get_type(name))
            else:
                is_missing = factorize_column(chunk[name])[0] < 0
            masks[name].append(is_missing)
            predictions[name].append(values[is_missing, index])

    result = frame.copy(deep=False)  # Every column is replaced, so a deep copy would double the peak memory.
    for position, (name, column) in enumerate(frame.items()):
        if name in feature_indices:
            is_missing, values = np.concatenate(masks.pop(name)), np.concatenate(predictions.pop(name))
            result.isetitem(position, _fill_column(model, column, feature_indices[name], is_missing, values))
        else:
            result.isetitem(position, column.copy())
    return result


def _fill_column(
    model: CellModel, column: pd.Series, index: int, is_missing: np.ndarray, values: np.ndarray
) -> pd.Series:
    """Returns a copy of `column`, which is the feature at `index`, with the predicted `values` at `is_missing`."""
    if not is_missing.any():
        return column.copy()
    is_number, name = index < model.number_count, column.name
    categories = [] if is_number else model.preprocessor.categories[index - model.schema.continuous]
    if np.isnan(values).any() or set(categories) == {None}:
        warnings.warn(f"Column {name!r} is not filled, because the model stores none of its values.", stacklevel=4)
        return column.copy()
    if is_number:
        column_format, is_daily = model.preprocessor.column_formats.get(name), bool(model.head.is_daily[index])
        return fill_numbers(column, is_missing, values, column_format, is_daily=is_daily)
    return fill_categories(column, is_missing, values.astype(int), categories)


def _predict_incomplete_rows(model: CellModel, rows: EncodedTable, feature_indices: list[int]) -> np.ndarray:
    """Returns `predict_missing`, with NaN for the rows in which all features at `feature_indices` are observed."""
    values = np.full(rows.values.shape, np.nan)
    incomplete_indices = (~rows.observed[:, feature_indices]).any(1).nonzero().flatten()
    for start in range(0, len(incomplete_indices), model.batch_size):
        indices = incomplete_indices[start : start + model.batch_size]
        values[indices.numpy()] = model.predict_missing(rows[indices])
    return values
