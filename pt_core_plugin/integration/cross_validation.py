"""Overrides of pytorch-tabular's cross-validation, bagging and learning rate search."""

import copy
from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np
import pandas as pd
from omegaconf import DictConfig
from pytorch_tabular import TabularModel
from sklearn.model_selection import BaseCrossValidator, GroupKFold, StratifiedGroupKFold, check_cv

from pt_core_plugin.data.frames import FrameSubset, validate_frame
from pt_core_plugin.integration.arguments import bind_arguments, copy_with_new_config, require_head
from pt_core_plugin.integration.configuration import make_preprocessor
from pt_core_plugin.integration.datamodule import Datamodule
from pt_core_plugin.integration.fitting import set_seed
from pt_core_plugin.integration.isolation import preserve_global_state
from pt_core_plugin.integration.lightning_module import ObjectiveModule
from pt_core_plugin.integration.splitting import get_row_values, split_rows
from pt_core_plugin.preprocessing import labels
from pt_core_plugin.preprocessing.categories import factorize_column


@preserve_global_state()
def _run_on_folds(
    model: TabularModel, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Calls `method` on a copy of `model`, with the unlabeled rows in the training set of every fold."""
    require_head(model, method.__name__)
    arguments = bind_arguments(method, args, kwargs)
    train, cv = validate_frame(arguments["train"], [], "train"), model._check_cv(arguments["cv"])
    clone = copy_with_new_config(model)
    is_labeled = labels.find_labeled_rows(
        train, list(model.config.target), "train", is_regression=model.config.task == "regression"
    )
    # As columns, these arguments are split with the rows, and also apply to the inner folds and the teacher.
    clone.column_arguments = dict(model.column_arguments)
    for name in ("groups", "sample_weight"):
        if (values := arguments.pop(name, None)) is not None:
            clone.column_arguments[name] = f"__{name}__"
            train = train.assign(**{f"__{name}__": get_row_values(train, name, values).to_numpy()})
    groups = train[clone.column_arguments["groups"]][is_labeled] if "groups" in clone.column_arguments else None
    if arguments["cv"] is None or isinstance(arguments["cv"], int):
        groups = _find_groups(clone, train, cv.get_n_splits())
        if groups is not None:
            cv = (StratifiedGroupKFold if model.config.task == "classification" else GroupKFold)(cv.get_n_splits())
    if isinstance(cv, BaseCrossValidator):
        indices, classes = np.flatnonzero(is_labeled), factorize_column(train[model.config.target[0]])[0][is_labeled]
        labeled_splits = cv.split(indices, classes, groups)
        splits = [
            (np.append(indices[training], np.flatnonzero(~is_labeled)), indices[validation])
            for training, validation in labeled_splits
        ]
    else:
        splits = [(np.asarray(training), np.asarray(validation)[is_labeled[validation]]) for training, validation in cv]
    splitter = check_cv(splits)
    splitter.n_splits = len(splits)
    set_seed(clone, arguments.pop("seed", None))
    if method is TabularModel.cross_validate:
        clone.prepare_dataloader = _exclude_scored_fold(clone.prepare_dataloader)
    # Without a reset, pytorch-tabular reuses the rows of the first fold.
    return method(clone, **arguments | {"train": train, "cv": splitter, "reset_datamodule": True})


def _find_groups(model: TabularModel, train: pd.DataFrame, fold_count: int) -> np.ndarray | None:
    """Returns the labeled rows' group indices, in which duplicate rows are merged, or `None` for independent rows."""
    columns = make_preprocessor(model.config, model.config.seed).input_columns
    config = DictConfig({**model.config, "folds": fold_count})
    train = validate_frame(train, columns, "train")
    groups = split_rows(config, model.config.seed, columns, train, groups=model.column_arguments.get("groups")).group
    return None if groups is None else groups.numpy()


def _exclude_scored_fold(prepare_dataloader: Callable[..., Datamodule]) -> Callable[..., Datamodule]:
    """Returns a function that splits a fold's training rows as `fit` does, instead of validating on the scored rows."""

    @wraps(prepare_dataloader)
    def prepare_fold(train: pd.DataFrame, validation: pd.DataFrame, seed: int, **kwargs: Any) -> Datamodule:
        datamodule = prepare_dataloader(train, **kwargs)
        datamodule.add_classes(FrameSubset.from_frame(validation))
        return datamodule

    return prepare_fold


def cross_validate(model: TabularModel, *args: Any, **kwargs: Any) -> tuple[list[float], list[pd.DataFrame]]:
    """Cross-validates as pytorch-tabular does, but a fine-tune model starts every fold from the pretrained weights.

    pytorch-tabular trains a new self-supervised model instead, resets the caller's model, and scores missing labels.
    It also stops early and selects the best checkpoint on the fold that it scores.
    """
    return _run_on_folds(model, TabularModel.cross_validate, args, kwargs)


def bagging_predict(model: TabularModel, *args: Any, **kwargs: Any) -> pd.DataFrame:
    """Averages the predictions of one model per fold, which starts from the pretrained weights of a fine-tune model.

    No fold is scored, so each model uses its held-out fold for early stopping.
    """
    return _run_on_folds(model, TabularModel.bagging_predict, args, kwargs)


def combine_predictions(model: TabularModel, predictions: list[np.ndarray], *args: Any) -> pd.DataFrame:
    """Casts to float. pytorch-tabular returns object arrays, and uses the first target's classes for all targets."""
    if len(model.datamodule.classes) > 1:
        raise ValueError(
            "pytorch-tabular cannot combine predictions for several classification targets. Use folds= instead."
        )
    return TabularModel._combine_predictions(model, [values.astype(float) for values in predictions], *args)


@preserve_global_state()
def find_learning_rate(
    self: TabularModel, model: ObjectiveModule, *args: Any, **kwargs: Any
) -> tuple[float, pd.DataFrame]:
    """Searches on a copy. pytorch-tabular deletes the caller's model, and stops the search at `max_epochs`."""
    clone = copy_with_new_config(self)
    clone.config.max_epochs = -1
    return TabularModel.find_learning_rate(clone, copy.deepcopy(model), *args, **kwargs)
