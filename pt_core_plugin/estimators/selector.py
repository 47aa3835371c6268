"""The scikit-learn feature selector that controls the false discovery rate."""

import warnings
from collections.abc import Hashable, Mapping
from typing import Self

import numpy as np
import pandas as pd
import torch
from scipy.stats import false_discovery_control
from sklearn.feature_selection import SelectorMixin
from sklearn.utils import Tags, _safe_indexing
from sklearn.utils.validation import check_is_fitted
from tqdm.auto import tqdm

from pt_core_plugin.config_utils import check_choice, check_number, rollback_on_error
from pt_core_plugin.data.folds import check_groups
from pt_core_plugin.data.frames import FrameSubset, to_pandas
from pt_core_plugin.data.outliers import clip_target_outliers
from pt_core_plugin.data.table import EncodedTable
from pt_core_plugin.data.targets import TargetMetadata, Targets, Task
from pt_core_plugin.diagnostics.conditional_tests import (
    ConditionalTestResult,
    GroupSampler,
    group_collinear_columns,
    run_conditional_test,
    run_global_test,
)
from pt_core_plugin.ensemble.registry import LEARNERS
from pt_core_plugin.ensemble.stacking import StackedEnsemble
from pt_core_plugin.estimators.base import INPUT_STATE, ColumnLike, RandomState, TableEstimator, TableLike
from pt_core_plugin.estimators.fit_arguments import Labels, collect_unlabeled_rows
from pt_core_plugin.estimators.network_training import NetworkTrainer
from pt_core_plugin.estimators.pretraining import get_used_columns, prepare_pretraining
from pt_core_plugin.ops.busy_waiting import limit_busy_waiting
from pt_core_plugin.preprocessing.column_types import split_columns_by_type, validate_column_types
from pt_core_plugin.preprocessing.duplicates import drop_placeholder_rows, group_duplicate_rows
from pt_core_plugin.preprocessing.labels import encode_classes, find_classes
from pt_core_plugin.preprocessing.parsing import parse_numbers
from pt_core_plugin.preprocessing.preprocessor import TabularPreprocessor
from pt_core_plugin.state import stored

_MIN_LABEL_COUNT, _MIN_CLASS_SIZE, _MIN_ROW_GROUP_COUNT, _MIN_ROWS_PER_COLUMN = 100, 10, 50, 5
_MAX_LABEL_COUNT, _MAX_UNLABELED_ROW_COUNT, _MAX_GROUPING_ROW_COUNT = 10_000, 40_000, 10_000
_MAX_INFERRED_CLASS_COUNT = 10
_MAX_KERNEL_LABEL_COUNT = 2000  # With more labels, the kernel is slow, and trees find the interactions.


@stored("knockoff_selector", **INPUT_STATE, summary="summary_", task="task_")
class KnockoffSelector(SelectorMixin, TableEstimator):
    """Selects the columns that carry information about the target that the other columns do not.

    Each column is resampled from its distribution given the other columns, the effect on out-of-fold predictions is
    tested, and the Benjamini-Hochberg procedure selects. Nearly collinear columns are tested and selected as one
    group. The control of the false discovery rate is approximate, because the distributions are estimated.

    Args:
        fdr: The false discovery rate: the expected fraction of the selected groups that carry no information.
        task: `"classification"`, `"regression"` or `"auto"`, which reads `y` as classes unless it has more than 10
            distinct numbers.
        missing_label: The label that marks an unlabeled row, such as -1, or `None` if no label does. By default, a -1
            that could be a class or such a marker raises an error.
        column_types: The types of columns by name, which override the inferred types.
        random_state: The seed of all randomness.
        progress: Whether progress bars are shown on a terminal or in a notebook.

    Attributes:
        summary_: One row for each input column, with its group's `importance`, `standard_error` and `p_value`, the
            index of that `group`, and whether it is `selected`. The importance estimates the increase in the loss
            without the group: in the log loss, or in the squared error as a fraction of the variance of `y`.
        task_: `"classification"` or `"regression"`.
        column_types_: The type of each column, or the reason why it is ignored.
    """

    def __init__(
        self,
        fdr: float = 0.1,
        *,
        task: str = "auto",
        missing_label: Hashable = "auto",
        column_types: Mapping[Hashable, str] | None = None,
        random_state: RandomState = None,
        progress: bool = True,
    ) -> None:
        self.fdr = fdr
        self.task = task
        self.missing_label = missing_label
        self.column_types = column_types
        self.random_state = random_state
        self.progress = progress

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags

    @limit_busy_waiting()
    def fit(self, X: TableLike, y: ColumnLike, groups: ColumnLike = None, unlabeled: TableLike = None) -> Self:
        """Tests the columns on up to 10,000 labeled rows. Up to 40,000 other rows improve the sampler.

        Args:
            X: The features, of shape (row_count, column_count).
            y: The label of each row, or a missing value if the row is unlabeled.
            groups: The group of each row, such as its customer. A group stays in one fold, and counts as one
                observation in the standard errors.
            unlabeled: Further unlabeled rows, for scikit-learn's tools that do not accept missing values in `y`. It
                may be a Parquet file or directory, or a pyarrow dataset.

        Returns:
            The selector.

        Raises:
            ValueError: There are fewer than 100 labels, 2 classes with 10 labels each, 50 groups of rows, or 5 rows
                for each column.
        """
        with rollback_on_error(self):
            check_number("fdr", self.fdr, 0, 1, exclude_min=True)
            check_choice("task", self.task, ["auto", *(task.value for task in Task)])
            seed = self._draw_seed()
            frame = self._validate_table(X, is_fitting=True)
            labels, task = self._read_labels(X, frame, y, groups)
            labels, targets = _sample_labels(labels, _encode_targets(labels.values, task), seed)
            unlabeled = self._read_unlabeled(unlabeled)
            self._test_columns(collect_unlabeled_rows(frame, labels, unlabeled), labels, targets, seed)
            self.task_ = task.value
        return self

    def _read_labels(self, X: TableLike, frame: pd.DataFrame, y: ColumnLike, groups: ColumnLike) -> tuple[Labels, Task]:
        sentinel = None if self.missing_label == "auto" else self.missing_label
        labels = Labels.from_arguments(X, frame, y, sentinel, groups=groups, is_regression=self.task == Task.REGRESSION)
        _check_count(len(labels.values), _MIN_LABEL_COUNT, "labeled rows")
        task = _infer_task(labels.values) if self.task == "auto" else Task(self.task)
        # If whole numbers start at -1, they may also be many classes and scikit-learn's marker of unlabeled rows.
        if task is Task.CLASSIFICATION or (self.task == "auto" and _are_indices(labels.values)):
            return Labels.from_arguments(X, frame, y, self.missing_label, groups=groups), task
        return labels, task

    def _encode_rows(
        self, labeled: FrameSubset, unlabeled: FrameSubset, seed: int
    ) -> tuple[TabularPreprocessor, EncodedTable, np.ndarray]:
        """Returns the fitted preprocessor, a sample of the rows in their order, and a mask of its labeled rows."""
        column_types = validate_column_types(self.column_types, self._column_names)
        columns = get_used_columns(self._column_names, column_types)
        positions = np.union1d(labeled.positions, drop_placeholder_rows(unlabeled, columns, labeled).positions)
        frame = labeled.frame.take(positions)
        preprocessor, *_ = prepare_pretraining(frame, None, column_types, NetworkTrainer(seed, 1, "cpu", False))
        rows = preprocessor.transform([FrameSubset.from_frame(frame)], is_training=True)
        return preprocessor, rows, np.isin(positions, labeled.positions)

    def _test_columns(self, unlabeled: FrameSubset, labels: Labels, targets: Targets, seed: int) -> None:
        """Sets `column_types_` and `summary_`."""
        labeled = FrameSubset(unlabeled.frame, labels.positions)
        sample = np.random.default_rng(seed).permutation(unlabeled.positions)[:_MAX_UNLABELED_ROW_COUNT]
        unlabeled = FrameSubset(unlabeled.frame, np.sort(sample))
        preprocessor, rows, is_labeled = self._encode_rows(labeled, unlabeled, seed)
        self.column_types_ = preprocessor.column_types[self._column_names]
        names = self.column_types_.index
        is_tested = ~names.isin(list(preprocessor.ignored))
        columns = list(names[is_tested])
        if not columns:
            raise ValueError(f"X has no column that can be tested: {preprocessor.ignored}.")
        min_row_count = _MIN_ROWS_PER_COLUMN * len(columns)
        _check_count(len(rows), min_row_count, f"labeled or unlabeled rows for {len(columns)} columns")

        row_groups = labels.get_group_indices()
        row_groups = group_duplicate_rows(labeled, [unlabeled], columns, targets.values, targets.task, row_groups)
        labeled_first = torch.from_numpy(np.argsort(~is_labeled, kind="stable"))
        ensemble = _cross_validate_ensemble(rows[labeled_first], targets, row_groups, seed)
        sampler = self._fit_sampler(rows, seed)

        generator = torch.Generator().manual_seed(seed)
        feature_to_column = names.get_indexer(list(preprocessor.feature_to_input_column.values()))
        grouping_rows = rows.subsample(_MAX_GROUPING_ROW_COUNT, generator)
        column_groups = group_collinear_columns(grouping_rows, preprocessor.scaling, feature_to_column)
        results = {}
        tested_groups = np.unique(column_groups[is_tested])
        for group in tqdm(tested_groups, "Testing columns", disable=None if self.progress else True, leave=False):
            features = np.flatnonzero(column_groups[feature_to_column] == group)
            results[group] = run_conditional_test(ensemble, sampler, features, generator)
        self.summary_ = self._summarize_results(results, column_groups)
        # The blend favors the learner that fits the labels best, so the level has a Bonferroni correction.
        self.summary_["selected"] &= run_global_test(ensemble) <= self.fdr / len(ensemble.learners)

    def _summarize_results(self, results: dict[int, ConditionalTestResult], column_groups: np.ndarray) -> pd.DataFrame:
        """Applies the Benjamini-Hochberg procedure to the tested groups, and returns one row for each column."""
        adjusted_p_values = false_discovery_control([result.p_value for result in results.values()])
        selected_groups = np.extract(adjusted_p_values <= self.fdr, list(results))
        column_results = [results.get(group, ConditionalTestResult()) for group in column_groups]
        summary = pd.DataFrame(column_results, self._column_names)
        return summary.assign(group=column_groups, selected=np.isin(column_groups, selected_groups))

    def _fit_sampler(self, rows: EncodedTable, seed: int) -> GroupSampler:
        return GroupSampler(rows, torch.Generator().manual_seed(seed), progress=self.progress)

    def _get_support_mask(self) -> np.ndarray:
        check_is_fitted(self)
        return self.summary_["selected"].to_numpy(copy=True)

    def transform(self, X: TableLike) -> TableLike:
        """Returns the selected columns of `X` unchanged: as a frame of the same library, or else as an array."""
        frame = self._validate_table(X)
        indices = frame.columns.get_indexer_for(self.summary_.index[self.get_support()])
        if len(indices) == 0:
            warnings.warn(f"No column was selected at fdr={self.fdr}, so the result has no columns.", stacklevel=2)
        if isinstance(to_pandas(X), pd.DataFrame):
            return _safe_indexing(X, indices, axis=1)
        return frame.to_numpy()[:, indices]


def _check_count(count: int, min_count: int, description: str) -> None:
    if count < min_count:
        raise ValueError(
            f"KnockoffSelector needs at least {min_count} {description} to control the false discovery rate, "
            f"but got {count}."
        )


def _infer_task(y: pd.Series) -> Task:
    continuous, _ = split_columns_by_type(y.to_frame())
    return Task.REGRESSION if continuous and y.nunique() > _MAX_INFERRED_CLASS_COUNT else Task.CLASSIFICATION


def _are_indices(y: pd.Series) -> bool:
    return y.dtype.kind in "if" and bool(((y >= -1) & (y % 1 == 0)).all())


def _encode_targets(y: pd.Series, task: Task) -> Targets:
    if task is Task.REGRESSION:
        values = clip_target_outliers(parse_numbers(y.to_frame())[:, 0], y.name, y.index)
        if np.ptp(values) == 0:
            raise ValueError(f"y is constant: every label is {values[0]}.")
        return Targets(task, TargetMetadata.from_regression_values(values).standardize(values), np.ones(len(y)))
    classes = find_classes(y)
    indices = encode_classes(y, classes)
    _check_count(np.sort(np.bincount(indices))[-2], _MIN_CLASS_SIZE, "labels of the second most frequent class")
    return Targets(task, indices, np.ones(len(y)), len(classes))


def _sample_labels(labels: Labels, targets: Targets, seed: int) -> tuple[Labels, Targets]:
    """Keeps at most `_MAX_LABEL_COUNT` labels. Those of frequent classes are dropped first, which keeps the power."""
    indices = np.random.default_rng(seed).permutation(len(targets))
    if targets.is_classification:
        classes = pd.Series(targets.values[indices])
        indices = indices[np.argsort(classes.groupby(classes).cumcount(), kind="stable")]
    indices = np.sort(indices[:_MAX_LABEL_COUNT])
    groups = None if labels.groups is None else labels.groups.iloc[indices]
    sampled_labels = Labels(labels.positions[indices], labels.values.iloc[indices], labels.weights[indices], groups)
    return sampled_labels, targets[indices]


def _cross_validate_ensemble(
    rows: EncodedTable, targets: Targets, row_groups: np.ndarray | None, seed: int
) -> StackedEnsemble:
    if targets.is_classification and row_groups is not None:
        check_groups(targets.values, row_groups)
    ensemble = StackedEnsemble(rows, targets, None, seed, row_groups)
    if ensemble.data.groups is not None:
        _check_count(ensemble.data.groups.max() + 1, _MIN_ROW_GROUP_COUNT, "independent groups of labeled rows")
    names = ["small trees", "additive", *(["focused kernel"] if len(targets) <= _MAX_KERNEL_LABEL_COUNT else [])]
    ensemble.cross_validate_learners({name: LEARNERS[name]() for name in names})
    return ensemble
