"""Assignment of labeled rows to folds or to a validation set. A group is never split."""

import numpy as np

from pt_core_plugin.data.targets import Task


def assign_folds(values: np.ndarray, task: Task, fold_count: int, seed: int, groups: np.ndarray | None) -> np.ndarray:
    """Returns a fold index for each row, stratified by the target.

    Unlike scikit-learn's stratified splitters, this accepts regression targets and classes with one row.

    Args:
        values: Class indices or regression targets, of shape (row_count,).
        task: The type of the target.
        fold_count: The number of folds. It must not exceed the number of rows or groups.
        seed: The random seed.
        groups: Consecutive group indices from 0, which are stratified by their mean target, or `None`.
    """
    if groups is not None:
        group_means = np.bincount(groups, values) / np.bincount(groups)
        return assign_folds(group_means, task, fold_count, seed, None)[groups]
    generator = np.random.default_rng(seed)
    order = np.lexsort((generator.random(len(values)), values))
    # Each block of `fold_count` consecutive rows in `order` contributes one row to every fold.
    block_count = -(-len(values) // fold_count)  # Ceiling division.
    blocks = np.tile(np.arange(fold_count), (block_count, 1))
    if task is Task.REGRESSION:  # Otherwise fold 0 would receive the smallest target of every block.
        blocks = generator.permuted(blocks, axis=1)
    folds = np.empty(len(values), np.int64)
    folds[order] = blocks.ravel()[: len(values)]
    return folds


def count_groups_by_class(class_indices: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Returns the number of groups or folds in which each class occurs."""
    class_group_pairs = np.unique(np.column_stack([class_indices, groups]), axis=0)
    return np.bincount(class_group_pairs[:, 0])


def can_validate_classes(class_indices: np.ndarray, groups: np.ndarray) -> bool:
    """Returns whether at least two classes occur in more than one group, which cross-validation requires."""
    return bool((count_groups_by_class(class_indices, groups) > 1).sum() > 1)


def check_groups(class_indices: np.ndarray, groups: np.ndarray) -> None:
    """Raises `ValueError` unless at least two classes occur in more than one group."""
    if not can_validate_classes(class_indices, groups):
        raise ValueError(
            "groups puts all labeled rows of a class in one group, so none can be held out. Use finer groups."
        )


def make_validation_mask(
    row_count: int, fraction: float, seed: int, class_indices: np.ndarray | None, groups: np.ndarray | None
) -> np.ndarray:
    """Returns a mask that selects about `fraction` of the rows, or of the groups, for validation.

    With `class_indices`, the selection is stratified and keeps each class in the training set. With `groups`, a
    group has the class of its first row. If that selects no group, one is selected at random, whatever its class.
    """
    generator = np.random.default_rng(seed)
    if groups is not None:
        first_row_indices = np.unique(groups, return_index=True)[1]
        group_classes = None if class_indices is None else class_indices[first_row_indices]
        group_mask = make_validation_mask(len(first_row_indices), fraction, seed, group_classes, None)
        if not group_mask.any():
            group_mask[generator.integers(len(first_row_indices))] = True
        return group_mask[groups]
    if class_indices is None:
        mask = np.arange(row_count) < int(fraction * row_count)
        generator.shuffle(mask)
        return mask
    order = np.lexsort((generator.random(row_count), class_indices))
    # Select every (1 / fraction)-th row in class order, except the first row of each class.
    sorted_mask = np.diff((np.arange(row_count + 1) * fraction + 1e-9).astype(int)) > 0
    sorted_mask[np.unique(class_indices[order], return_index=True)[1]] = False
    mask = np.empty(row_count, bool)
    mask[order] = sorted_mask
    return mask
