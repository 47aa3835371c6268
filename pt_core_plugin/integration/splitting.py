"""Splitting of the user's frames into training, validation and unlabeled rows."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from omegaconf import DictConfig

from pt_core_plugin.data.folds import assign_folds, check_groups, make_validation_mask
from pt_core_plugin.data.frames import FrameSubset, validate_frame
from pt_core_plugin.data.targets import Task
from pt_core_plugin.preprocessing import labels
from pt_core_plugin.preprocessing.duplicates import drop_placeholder_rows, group_duplicate_rows
from pt_core_plugin.preprocessing.parsing import parse_numbers
from pt_core_plugin.preprocessing.validation import parse_groups, parse_weights, validate_row_values


class Split(NamedTuple):
    """The result of `split_rows`. `fold` and `group` are indices of shape (train_row_count,)."""

    train: FrameSubset
    validation: FrameSubset | None
    unlabeled: list[FrameSubset]
    fold: torch.Tensor | None
    group: torch.Tensor | None


def split_rows(
    config: DictConfig,
    seed: int,
    columns: Sequence[Hashable],
    train: pd.DataFrame,
    validation: pd.DataFrame | None = None,
    unlabeled: pd.DataFrame | None = None,
    groups: object = None,
) -> Split:
    """Splits rows by position, stratified by class.

    pytorch-tabular splits by index label, which is wrong for a duplicate index, and can omit a class from training.

    Args:
        config: The merged config, which has the targets, `folds` and `validation_split`.
        seed: The seed of the split.
        columns: The feature columns, by which placeholder rows and duplicate rows are detected.
        train: The training frame. Rows with a missing target are unlabeled.
        validation: The validation frame. By default, validation rows are taken from `train`.
        unlabeled: Additional unlabeled rows.
        groups: The name of a column of `train`, or one value per row. A group is never split.
    """
    target_names = [] if config.task == "ssl" else list(config.target)
    fold_count = config.get("folds", 1)
    labeled = select_labeled_rows(train, config, "train")
    unlabeled_subsets = _collect_unlabeled_rows(labeled, unlabeled)
    if not target_names:
        labeled = drop_placeholder_rows(labeled, columns)
    unlabeled_subsets = [drop_placeholder_rows(subset, columns, labeled) for subset in unlabeled_subsets]
    held_out = None if validation is None else select_labeled_rows(validation, config, "validation")
    group_indices = None
    if groups is not None:
        group_values = get_row_values(train, "groups", groups).take(labeled.positions)
        group_indices = parse_groups(group_values, max(fold_count, 2))

    class_indices = folds = None
    if target_names:
        task = Task(config.task)
        target = _parse_stratification_target(labeled, target_names[0], task)
        class_indices = target if task is Task.CLASSIFICATION else None
        group_indices = resolve_groups(labeled, unlabeled_subsets, columns, target, task, group_indices, fold_count)

    row_count = len(labeled.positions)
    if fold_count > row_count:
        raise ValueError(f"folds is {fold_count}, but train has only {row_count} labeled rows.")
    if fold_count > 1:
        folds = torch.from_numpy(assign_folds(target, task, fold_count, seed, group_indices))
    elif validation is None and config.validation_split:
        mask = make_validation_mask(row_count, config.validation_split, seed, class_indices, group_indices)
        if mask.any():
            held_out = FrameSubset(train, labeled.positions[mask])
            labeled = FrameSubset(train, labeled.positions[~mask])
            group_indices = None if group_indices is None else pd.factorize(group_indices[~mask])[0]
    group = None if group_indices is None else torch.from_numpy(group_indices)
    return Split(labeled, held_out, unlabeled_subsets, folds, group)


def select_labeled_rows(frame: pd.DataFrame, config: DictConfig, name: str) -> FrameSubset:
    """Returns the rows of `frame` that have every target. `name` identifies the frame in error messages."""
    target_names = [] if config.task == "ssl" else list(config.target)
    is_labeled = labels.find_labeled_rows(frame, target_names, name, is_regression=config.task == "regression")
    return FrameSubset(frame, np.flatnonzero(is_labeled))


def _collect_unlabeled_rows(labeled: FrameSubset, unlabeled: pd.DataFrame | None) -> list[FrameSubset]:
    """Returns the other rows of the frame of `labeled`, followed by the rows of `unlabeled`."""
    positions = np.delete(np.arange(len(labeled.frame)), labeled.positions)
    subsets = [FrameSubset(labeled.frame, positions)] if len(positions) else []
    return subsets if unlabeled is None else [*subsets, FrameSubset.from_frame(unlabeled)]


def resolve_groups(
    labeled: FrameSubset,
    unlabeled: list[FrameSubset],
    columns: Sequence[Hashable],
    target: np.ndarray,
    task: Task,
    groups: np.ndarray | None,
    min_group_count: int = 1,
) -> np.ndarray | None:
    """Validates the user's groups, and merges them with the groups of duplicate rows.

    Args:
        labeled: The labeled rows.
        unlabeled: The unlabeled rows.
        columns: The feature columns, by which rows are compared.
        target: Class indices or regression values, of shape (labeled_row_count,).
        task: The type of the target.
        groups: The user's group indices, of shape (labeled_row_count,).
        min_group_count: If merging does not leave more groups than this, `groups` is returned unchanged.

    Returns:
        Group indices of shape (labeled_row_count,), or `None` if the rows are independent.
    """
    if task is Task.CLASSIFICATION and groups is not None:
        check_groups(target, groups)
    merged_groups = group_duplicate_rows(labeled, unlabeled, columns, target, task, groups)
    return merged_groups if merged_groups is None or merged_groups.max() >= min_group_count else groups


def _parse_stratification_target(subset: FrameSubset, name: str, task: Task) -> np.ndarray:
    if task is Task.REGRESSION:
        return parse_numbers(subset.frame[[name]])[subset.positions, 0]
    column = subset.get_column(name)
    return pd.factorize(labels.encode_classes(column, labels.find_classes(column)))[0]


def get_row_values(train: pd.DataFrame, name: str, values: object) -> pd.Series:
    """Resolves the argument `name`, whose `values` are the name of a column of `train` or one value per row."""
    if isinstance(values, str):
        values = validate_frame(train, [values], f"train, in which {name} names a column,")[values]
    return validate_row_values(values, name, len(train), train.index)


def select_weights(subset: FrameSubset, sample_weight: object) -> torch.Tensor:
    """Returns the weights of the rows of `subset`, of shape (row_count,), normalized to a mean of 1."""
    weights = parse_weights(get_row_values(subset.frame, "sample_weight", sample_weight).take(subset.positions))
    return torch.tensor(weights / weights.mean(), dtype=torch.float32)
