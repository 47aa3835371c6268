"""Argument binding and precondition checks for the overrides of `TabularModel` methods."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pytorch_tabular import TabularModel


def bind_arguments(method: Callable[..., object], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the arguments of a call of `method` by name, so that an override need not repeat the signature."""
    names = list(inspect.signature(method).parameters)[1 : len(args) + 1]
    return dict(zip(names, args, strict=True), **kwargs)


def copy_with_new_config(model: TabularModel) -> TabularModel:
    """Returns a shallow copy of `model` with a deep copy of its config, which pytorch-tabular may modify."""
    clone = copy.copy(model)
    clone.config = copy.deepcopy(model.config)
    return clone


def require_model(model: TabularModel, action: str) -> None:
    """Raises `ValueError` if `model` has no network. `action` is the name of the calling method."""
    if not model.has_model:
        call = "pretrain" if model.config.task == "ssl" else "fit"
        raise ValueError(f"{action} needs a trained model. Call `{call}` first.")


def require_head(model: TabularModel, action: str) -> None:
    """Raises `ValueError` if `model` is self-supervised. `action` is the name of the calling method."""
    if model.config.task == "ssl":
        raise ValueError(
            f"{action} needs a model that predicts labels, and this one is self-supervised. Call it on the result "
            "of `create_finetune_model`, or use `embed` for the embeddings."
        )
