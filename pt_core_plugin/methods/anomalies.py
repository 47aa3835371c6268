"""Anomaly scores of cells and rows: how unlikely a pretrained model finds each value, given the rest of its row."""

from collections import defaultdict
from collections.abc import Hashable, Iterator

import numpy as np
import pandas as pd
import torch
from scipy.special import logsumexp
from torch import Tensor

from pt_core_plugin.data.batching import concatenate_batches
from pt_core_plugin.data.table import UNKNOWN, EncodedTable
from pt_core_plugin.losses import cell_errors
from pt_core_plugin.methods.cell_model import CellModel
from pt_core_plugin.ops.busy_waiting import limit_busy_waiting
from pt_core_plugin.preprocessing.categories import factorize_column
from pt_core_plugin.preprocessing.parsing import parse_numbers

_DEGREES_OF_FREEDOM = 5  # of Student's t-distribution of a number's residual
_MIN_ERROR_VARIANCE = 1e-3
_TAIL_EXPONENT = 5  # of the Pareto density beyond a column's outer quantiles
_MIN_TAIL_SCALE = 0.05  # in standard deviations
_ROW_TEMPERATURE = 2  # At 0, a row's score would be that of its most suspect cell.


@limit_busy_waiting()
def compute_cell_scores(model: CellModel, frame: pd.DataFrame) -> pd.DataFrame:
    """Returns a non-negative score for each row and input column, in the order of `frame`. Higher is more suspect."""
    scores = concatenate_batches(_score_chunks(model, frame), len(frame))
    return pd.DataFrame(scores, frame.index, _get_input_columns(model, frame), copy=False)


@limit_busy_waiting()
def compute_row_scores(model: CellModel, frame: pd.DataFrame) -> np.ndarray:
    """Returns the negated soft maximum of each row's cell scores, of shape (row_count,). Lower is more abnormal."""
    soft_maxima = (
        _ROW_TEMPERATURE * logsumexp(scores.astype(float) / _ROW_TEMPERATURE, axis=1, b=1 / scores.shape[1])
        for scores in _score_chunks(model, frame)
    )
    return -concatenate_batches(soft_maxima, len(frame)).astype(np.float32)  # the precision of the cell scores


def _get_input_columns(model: CellModel, frame: pd.DataFrame) -> pd.Index:
    return frame.columns[frame.columns.isin(model.preprocessor.input_columns)]


def _score_chunks(model: CellModel, frame: pd.DataFrame) -> Iterator[np.ndarray]:
    """Yields cell scores. A column with several features gets their mean score, or its own feature's if higher."""
    preprocessor, columns = model.preprocessor, _get_input_columns(model, frame)
    sources = preprocessor.feature_to_input_column
    feature_indices: dict[Hashable, list[int]] = defaultdict(list)
    for index, source in enumerate(sources.values()):
        if source not in preprocessor.ignored:
            feature_indices[source].append(index)
    own_indices = {name: index for index, name in enumerate(sources)}
    for chunk, rows in model.encode_chunks(frame, "Scoring"):
        feature_scores = torch.cat([_score_features(model, batch) for batch in rows.split(model.batch_size)]).numpy()
        feature_scores[:, : model.number_count] += _score_tails(model, chunk)
        scores = np.zeros((len(chunk), len(columns)), np.float32)
        for name, indices in feature_indices.items():
            own_index = own_indices.get(name)
            column_scores = feature_scores[:, indices].mean(1)
            if own_index is not None:
                column_scores = np.maximum(column_scores, feature_scores[:, own_index])
            if own_index is not None and own_index < model.number_count:
                is_present = ~np.isnan(rows.values[:, own_index].numpy())
            else:
                is_present = factorize_column(chunk[name])[0] >= 0
            scores[:, columns.get_loc(name)] = column_scores * is_present
        yield scores


def _score_features(model: CellModel, rows: EncodedTable) -> Tensor:
    """Returns each feature's negative log-likelihood, up to a constant. All unknown categories count as one."""
    errors, continuous_count = cell_errors(model.reconstruct(rows), rows), model.schema.continuous
    variances = model.head.mean_errors[:continuous_count].clamp(min=_MIN_ERROR_VARIANCE)
    squared_t = errors[:, :continuous_count] / variances / (_DEGREES_OF_FREEDOM - 2)
    continuous = (_DEGREES_OF_FREEDOM + 1) / 2 * squared_t.log1p()
    categorical = errors[:, continuous_count:].where(rows.categorical != UNKNOWN, -model.head.unknown_fractions.log())
    return torch.cat([continuous, categorical], dim=1)


def _score_tails(model: CellModel, chunk: pd.DataFrame) -> np.ndarray:
    """Returns a score for each number beyond its column's outer quantiles, where the network's input saturates."""
    preprocessor = model.preprocessor
    is_used = [name not in preprocessor.ignored for name in preprocessor.continuous]
    numbers = np.full((len(chunk), model.number_count), np.nan)
    used_names = [name for name in preprocessor.continuous if name not in preprocessor.ignored]
    numbers[:, is_used] = parse_numbers(chunk[used_names], preprocessor.column_formats)
    z_scores = model.z_scaling.transform(numbers)
    _, outer_low, inner_low, inner_high, outer_high, _ = model.head.quantiles.numpy()
    below = (outer_low - z_scores) / np.maximum(inner_low - outer_low, _MIN_TAIL_SCALE)
    above = (z_scores - outer_high) / np.maximum(outer_high - inner_high, _MIN_TAIL_SCALE)
    return _TAIL_EXPONENT * np.log1p(np.fmax(np.maximum(below, above), 0))
