"""The patches that the import applies to pytorch-tabular's classes. They do not affect its own models."""

import copy
import inspect
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pandas as pd
import torch
from pytorch_tabular import DeepFeatureExtractor, TabularDatamodule, TabularModel, TabularModelTuner, ssl_models

from pt_core_plugin.integration import datamodule_cache, saving
from pt_core_plugin.integration.arguments import bind_arguments
from pt_core_plugin.integration.configuration import get_config_class
from pt_core_plugin.integration.predictor_model import PredictorModel
from pt_core_plugin.integration.pretext_model import PretextModel
from pt_core_plugin.integration.tabular_model import PluginTabularModel, make_plugin_subclass
from pt_core_plugin.integration.tuner import apply_trial
from pt_core_plugin.methods.configs import MODULE_SRC
from pt_core_plugin.methods.pretext import METHODS

Method = Callable[..., Any]


def install_patches() -> None:
    # pytorch-tabular resolves `_module_src` by attribute, and lists the configs in `ssl_models`.
    """Registers the plugin's models with pytorch-tabular, and applies the patches."""
    networks = SimpleNamespace(PretextModel=PretextModel, PredictorModel=PredictorModel)
    vars(ssl_models).update({MODULE_SRC.split(".")[-1]: networks, **METHODS})
    TabularModel.datamodule = datamodule_cache.DatamoduleDescriptor()
    TabularModel.load_model = classmethod(_wrap_method(TabularModel.load_model.__func__, _load_model))
    for owner, name, hook in [
        (TabularModel, "__init__", _initialize_model),
        (TabularModel, "prepare_model", _prepare_model),
        (TabularModel, "_split_kwargs", _split_kwargs),
        (TabularDatamodule, "__init__", _initialize_datamodule),
        (TabularModelTuner, "__init__", _initialize_tuner),
        (TabularModelTuner, "tune", _run_tuner),
        (TabularModelTuner, "_update_configs", _update_configs),
        (DeepFeatureExtractor, "transform", _extract_features),
    ]:
        setattr(owner, name, _wrap_method(getattr(owner, name), hook))


def _wrap_method(method: Method, hook: Any) -> Method:
    """Returns a method that calls `hook` with the original method, the instance and the arguments by name."""
    return wraps(method)(lambda self, /, *args, **kwargs: hook(method, self, **bind_arguments(method, args, kwargs)))


def _initialize_model(initialize: Method, model: TabularModel, **kwargs: Any) -> None:
    """Switches to the plugin subclass. `__new__` cannot, because a subclass may build its config in `__init__`."""
    if not isinstance(model, PluginTabularModel) and get_config_class(
        kwargs.get("config") or kwargs.get("model_config")
    ):
        model.__class__, initialize = make_plugin_subclass(model.__class__), PluginTabularModel.__init__
    initialize(model, **kwargs)


def _load_model(load: Method, cls: type[TabularModel], **kwargs: Any) -> TabularModel:
    is_plugin_model = Path(kwargs["dir"], saving.MODEL_FILE).expanduser().exists()
    return (saving.load_model if is_plugin_model else load)(cls, **kwargs)


def _prepare_model(prepare: Method, model: TabularModel, datamodule: TabularDatamodule, **kwargs: Any) -> Any:
    return prepare(model, datamodule_cache.get_compatible_datamodule(model, datamodule), **kwargs)


def _split_kwargs(split: Method, model: TabularModel, kwargs: dict[str, Any]) -> Any:
    """Unwraps the methods, because pytorch-tabular reads their parameter names from `__code__`."""
    names = ("prepare_dataloader", "prepare_model", "train")
    return split(SimpleNamespace(**{name: inspect.unwrap(getattr(model, name)) for name in names}), kwargs)


def _initialize_datamodule(initialize: Method, datamodule: TabularDatamodule, **kwargs: Any) -> None:
    initialize(datamodule, **kwargs)
    datamodule_cache.register_datamodule(datamodule, kwargs)


def _initialize_tuner(initialize: Method, tuner: TabularModelTuner, **kwargs: Any) -> None:
    """Copies `trainer_config`, because pytorch-tabular's tuner modifies the caller's object."""
    configs = kwargs.get("model_config")
    if any(map(get_config_class, configs if isinstance(configs, list) else [configs])):
        kwargs["trainer_config"] = copy.deepcopy(kwargs.get("trainer_config"))
    initialize(tuner, **kwargs)


def _run_tuner(tune: Method, tuner: TabularModelTuner, **kwargs: Any) -> Any:
    """With `cv`, pytorch-tabular's tuner does not pass `unlabeled` to the folds. It is added to `cv_kwargs`."""
    if "unlabeled" in kwargs:  # Only the plugin's models accept this argument.
        kwargs["cv_kwargs"] = {"unlabeled": kwargs["unlabeled"], **(kwargs.get("cv_kwargs") or {})}
    has_folds = any(getattr(config, "folds", 1) > 1 for config in tuner.model_config)
    has_folds |= "model_config__folds" in str(kwargs.get("search_space")).replace(".", "__")
    if has_folds and kwargs.get("validation") is None and kwargs.get("cv") is None:
        raise ValueError("With folds above 1 every row is a training row, so the tuner needs validation= or cv=.")
    return tune(tuner, **kwargs)


def _update_configs(update: Method, tuner: TabularModelTuner, **kwargs: Any) -> Any:
    return apply_trial(**kwargs) if get_config_class(kwargs["model_config"]) else update(tuner, **kwargs)


def _extract_features(
    transform: Method, extractor: DeepFeatureExtractor, X: pd.DataFrame, **kwargs: Any
) -> pd.DataFrame:
    """Resets the index, because pytorch-tabular's extractor misaligns the rows of a non-default index."""
    if not isinstance(extractor.tabular_model, PluginTabularModel):
        return transform(extractor, X, **kwargs)
    with torch.no_grad():
        return transform(extractor, X.reset_index(drop=True), **kwargs).set_axis(X.index)
