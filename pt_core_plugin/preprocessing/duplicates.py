"""Repeated rows: copies among the labeled rows, and placeholders among the unlabeled rows."""

import warnings
from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from pt_core_plugin.data.folds import can_validate_classes
from pt_core_plugin.data.frames import FrameSubset
from pt_core_plugin.data.targets import Task
from pt_core_plugin.preprocessing.categories import factorize_column

_SAMPLE_ROW_COUNT, _SAMPLE_VALUE_COUNT = 5000, 2_000_000
_MIN_DISTINCT_ROW_COUNT = 10
_MIN_UNLABELED_ROW_COUNT = 30
_MIN_EXCESS_OVER_CHANCE = 2
_MAX_LABEL_VARIANCE_RATIO = 0.2
_MAX_GROUP_FRACTION = 0.5
_MIN_PLACEHOLDER_COUNT, _MIN_PLACEHOLDER_FRACTION = 20, 0.01
_MAX_MEDIAN_COUNT = 5
_MIN_MEASUREMENT_COLUMN_COUNT = 3
_MIN_PLACEHOLDER_EXCESS = 4  # the frequency among unlabeled rows, over that among labeled rows
_KEPT_PLACEHOLDER_COUNT = 2  # A category that one row holds would be dropped.


def group_duplicate_rows(
    labeled: FrameSubset,
    unlabeled: Sequence[FrameSubset],
    columns: Sequence[Hashable],
    target: np.ndarray,
    task: Task,
    groups: np.ndarray | None,
) -> np.ndarray | None:
    """Returns `groups`, merged so that copies of one labeled row are in one group.

    Equal rows are not copies if they are independent observations, as in a table of a few categorical columns. That is
    the case if chance explains them, if their labels differ, or if unlabeled rows equal labeled rows about as often.

    Args:
        labeled: The labeled rows.
        unlabeled: The unlabeled rows.
        columns: The names of the feature columns.
        target: The class index or regression target of each labeled row.
        task: The type of the target.
        groups: The user's group index for each labeled row, or `None`.
    """
    row_count = len(target)
    frame = _join_rows([labeled, *(_sample_rows(subset) for subset in unlabeled)], columns)
    hashes, unlabeled_hashes = np.split(_hash_rows(frame), [row_count])
    row_ids = pd.factorize(hashes)[0]
    is_repeated = np.bincount(row_ids)[row_ids] > 1
    if not is_repeated.any() or row_ids.max() + 1 < _MIN_DISTINCT_ROW_COUNT:
        return groups
    is_population_repeated = (
        len(unlabeled_hashes) >= _MIN_UNLABELED_ROW_COUNT
        and np.isin(unlabeled_hashes, hashes).mean() > is_repeated.mean() / 2
    )
    if is_population_repeated or _is_chance(frame[:row_count], row_ids) or _have_own_labels(row_ids, target, task):
        return groups
    merged = row_ids if groups is None else _merge_groups(row_ids, groups)
    is_too_coarse = np.bincount(merged).max() > _MAX_GROUP_FRACTION * row_count
    if is_too_coarse or (task is Task.CLASSIFICATION and not can_validate_classes(target, merged)):
        return groups
    return merged


def _is_chance(frame: pd.DataFrame, row_ids: np.ndarray) -> bool:
    """Returns whether independent columns would give about as many pairs of equal rows."""
    column_probabilities = [_compute_match_probability(pd.factorize(column)[0] + 1) for _, column in frame.items()]
    return _compute_match_probability(row_ids) < _MIN_EXCESS_OVER_CHANCE * np.prod(column_probabilities)


def _compute_match_probability(ids: np.ndarray) -> float:
    counts = np.bincount(ids)
    return float(counts @ (counts - 1) / (len(ids) * (len(ids) - 1)))


def _have_own_labels(row_ids: np.ndarray, target: np.ndarray, task: Task) -> bool:
    """Returns whether the labels of equal rows differ by a substantial fraction of what those of any two rows do."""
    order = np.argsort(row_ids, kind="stable")
    is_equal_pair = np.diff(row_ids[order]) == 0
    differences = np.diff(target[order])[is_equal_pair]
    if task is Task.CLASSIFICATION:
        return np.mean(differences != 0) > _MAX_LABEL_VARIANCE_RATIO * (1 - _compute_match_probability(target))
    return np.mean(differences != 0) > _MAX_LABEL_VARIANCE_RATIO


def _merge_groups(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns the finest grouping that splits no group of either argument."""
    incidence = sparse.csr_matrix((np.ones(len(first)), (first, second)))
    graph = sparse.bmat([[None, incidence], [incidence.T, None]])
    return connected_components(graph, directed=False)[1][first]


def drop_placeholder_rows(
    unlabeled: FrameSubset, columns: Sequence[Hashable], labeled: FrameSubset | None = None
) -> FrameSubset:
    """Returns `unlabeled` without the excess copies of its placeholders, such as rows of zeros.

    A placeholder is a very frequent row in a table whose other rows are rare. It would dominate the scaling and the
    pretraining. A row that is also frequent in `labeled` is no placeholder.
    """
    if len(unlabeled.positions) < _MIN_PLACEHOLDER_COUNT:
        return unlabeled
    sample = _join_rows([_sample_rows(unlabeled)], columns)
    is_float = [dtype.kind == "f" for dtype in sample.dtypes]
    if sum(is_float) >= _MIN_MEASUREMENT_COLUMN_COUNT:  # Placeholders may still have their own ids or timestamps.
        columns = [name for name, keep in zip(columns, is_float, strict=True) if keep or not sample[name].is_unique]
    if len(_find_frequent_rows(_hash_rows(sample[list(columns)]))) == 0:
        return unlabeled
    all_hashes = _hash_rows(_join_rows([unlabeled] if labeled is None else [unlabeled, labeled], columns))
    _, counts = np.unique(all_hashes, return_counts=True)
    if len(counts) < _MIN_DISTINCT_ROW_COUNT or np.median(counts) > _MAX_MEDIAN_COUNT:
        return unlabeled
    hashes, labeled_hashes = np.split(all_hashes, [len(unlabeled.positions)])
    is_kept = np.ones(len(hashes), bool)
    for row_hash in _find_frequent_rows(hashes):
        is_copy = hashes == row_hash
        labeled_fraction = np.mean(labeled_hashes == row_hash) if len(labeled_hashes) else 0
        if is_copy.mean() > _MIN_PLACEHOLDER_EXCESS * labeled_fraction:
            is_kept[np.flatnonzero(is_copy)[_KEPT_PLACEHOLDER_COUNT:]] = False
    return FrameSubset(unlabeled.frame, unlabeled.positions[is_kept])


def _find_frequent_rows(hashes: np.ndarray) -> np.ndarray:
    distinct_hashes, counts = np.unique(hashes, return_counts=True)
    return distinct_hashes[counts >= max(_MIN_PLACEHOLDER_COUNT, _MIN_PLACEHOLDER_FRACTION * len(hashes))]


def _sample_rows(subset: FrameSubset) -> FrameSubset:
    row_count = min(_SAMPLE_ROW_COUNT, _SAMPLE_VALUE_COUNT // subset.frame.shape[1], len(subset.positions))
    return FrameSubset(
        subset.frame, np.sort(np.random.default_rng(0).choice(subset.positions, row_count, replace=False))
    )


def _join_rows(subsets: Sequence[FrameSubset], columns: Sequence[Hashable]) -> pd.DataFrame:
    """Concatenates the rows, with category indices in place of the values of non-numeric columns."""
    frames = [subset.frame.take(subset.positions)[list(columns)] for subset in subsets if len(subset.positions)]
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # about the dtype of an empty column
        frame = pd.concat(frames, ignore_index=True)
    non_numeric_columns = [name for name, dtype in frame.dtypes.items() if dtype.kind not in "biufmM"]
    for name in non_numeric_columns:
        frame[name] = factorize_column(frame[name])[0]
    return frame


def _hash_rows(frame: pd.DataFrame) -> np.ndarray:
    float_columns = frame.select_dtypes("floating")
    other_columns = frame.drop(columns=float_columns.columns)
    values = np.nan_to_num(float_columns.to_numpy(float, na_value=np.nan), nan=np.inf) + 0.0  # -0 + 0 is 0.
    normalized = pd.concat([pd.DataFrame(values), other_columns], axis=1, ignore_index=True)
    return pd.util.hash_pandas_object(normalized, index=False).to_numpy()
