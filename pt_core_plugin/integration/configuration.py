"""Parsing and validation of the configs of a `TabularModel`."""

import copy
import inspect
import os
import time
import uuid
from collections import Counter
from collections.abc import Mapping
from typing import Any

import pytorch_lightning as pl
from omegaconf import DictConfig, OmegaConf
from pytorch_tabular import TabularDatamodule, TabularModel, tabular_model
from pytorch_tabular.config import DataConfig, ModelConfig, OptimizerConfig, TrainerConfig

from pt_core_plugin.config_utils import build_config, check_choice, check_number, patch_attribute, to_builtin_types
from pt_core_plugin.integration.isolation import preserve_global_state
from pt_core_plugin.methods.pretext import METHODS, PretextConfig
from pt_core_plugin.methods.semi_supervised import SemiSupervisedConfig
from pt_core_plugin.preprocessing.preprocessor import TabularPreprocessor
from pt_core_plugin.preprocessing.scaling import Scaling

DEFAULT_SEED = TrainerConfig.seed
_RESERVED_CATEGORY_COUNT = 32  # embedding rows for categories that first occur in fine-tuning
_MERGED_CLASSES = (DataConfig, OptimizerConfig, TrainerConfig, pl.Trainer)
_RESERVED_FIELD_NAMES = {name for cls in _MERGED_CLASSES for name in inspect.signature(cls).parameters} - {"seed"}


def get_config_class(config: object) -> type[PretextConfig | SemiSupervisedConfig] | None:
    """Returns the plugin's config class for a dataclass, YAML path or mapping, or `None` for any other config."""
    if isinstance(config, PretextConfig | SemiSupervisedConfig):
        return type(config)
    if isinstance(config, str | os.PathLike) and os.path.isfile(config):
        config = OmegaConf.load(os.fspath(config))
    name = config.get("_config_name", "") if isinstance(config, Mapping) else ""
    return SemiSupervisedConfig if name == SemiSupervisedConfig.__name__ else METHODS.get(name)


class _RunNameGenerator:
    """Replaces pytorch-tabular's `ExperimentRunManager`, which requires a writable working directory."""

    def update_versions(self, name: str) -> str:
        return f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}"


def initialize_model(
    model: TabularModel,
    config: DictConfig | None = None,
    data_config: object = None,
    model_config: object = None,
    optimizer_config: object = None,
    trainer_config: object = None,
    *args: Any,
    **kwargs: Any,
) -> None:
    """Overrides `__init__`, which modifies the caller's `config` and overwrites the model seed with the trainer's."""
    if config is None and data_config is None:
        raise ValueError("data_config is required: it names the table's columns.")
    configs = (data_config, model_config, optimizer_config or OptimizerConfig(), trainer_config or TrainerConfig())
    with preserve_global_state(), patch_attribute(tabular_model, "ExperimentRunManager", _RunNameGenerator):
        TabularModel.__init__(model, copy.deepcopy(config), *configs, *args, **kwargs)
    if config is None and model.config.seed == DEFAULT_SEED:
        model.config.seed = read_config(model, model_config, ModelConfig).seed
    check_number("batch_size", model.config.batch_size, 1, integer=True)
    check_number("validation_split", model.config.validation_split, 0, 0.99, optional=True)
    # The encoded table, including its category indices, and the samplers are float32.
    check_choice("precision", model.config.precision, ["32", "32-true", "16", "16-mixed", "bf16", "bf16-mixed"])
    if model.config.track_grad_norm != TrainerConfig.track_grad_norm:
        raise ValueError("Lightning no longer has track_grad_norm. Log `pytorch_lightning.utilities.grad_norm`.")


def read_config(model: TabularModel | None, config: object, cls: type) -> DictConfig:
    """Validates `config` as an instance of `cls`, and converts it to a `DictConfig`.

    pytorch-tabular rejects NumPy scalars and `devices_list`, ignores unknown YAML keys, and applies no defaults to
    nested YAML configs.
    """
    if cls is ModelConfig:
        config = build_config(get_config_class(config) or cls, "model_config", config)
        config.resolve_defaults()
        if conflicts := sorted(_RESERVED_FIELD_NAMES & vars(config).keys()):
            raise ValueError(
                f"The fields {conflicts} of {type(config).__name__} are pytorch-tabular's or Lightning's. Rename them."
            )
    elif not isinstance(config, cls):
        config = build_config(cls, cls.__name__, config)
    settings = to_builtin_types(config)
    if cls is TrainerConfig:
        settings["precision"] = str(settings["precision"])
    return DictConfig(settings)


def trains_on_unlabeled(config: DictConfig) -> bool:
    """Returns whether a supervised model uses unlabeled rows, for consistency or for a teacher."""
    return bool(config.get("consistency") or config.get("teacher"))


def make_preprocessor(config: DictConfig, seed: int) -> TabularPreprocessor:
    """Returns the unfitted preprocessor that the `DataConfig` fields of `config` describe."""
    transformer = None
    if config.continuous_feature_transform is not None:
        transform = TabularDatamodule.CONTINUOUS_TRANSFORMS[config.continuous_feature_transform]
        seed_kwargs = {"random_state": seed} if "random_state" in transform["params"] else {}
        transformer = transform["callable"](**transform["params"] | seed_kwargs)
    date_columns = [
        (name, formats[0] if formats else "ISO8601", TabularDatamodule.time_features_from_frequency_str(frequency))
        for name, frequency, *formats in (to_builtin_types(config.date_columns) if config.encode_date_columns else [])
    ]
    categorical = to_builtin_types(config.categorical_cols)
    text_columns = list(dict.fromkeys(config.get("text_cols") or ()))
    preprocessor = TabularPreprocessor(
        to_builtin_types(config.continuous_cols),
        categorical + [name for name in text_columns if name not in categorical],
        date_columns,
        Scaling(config.normalize_continuous_features, config.quantile_scores, transformer),
        allow_missing=config.handle_missing_values,
        allow_unseen=config.handle_unknown_categories,
        reserved_category_count=_RESERVED_CATEGORY_COUNT if config.task == "ssl" else 1,
        text_columns=text_columns,
    )
    if duplicates := [
        name for name, count in Counter([*preprocessor.names, *(config.target or [])]).items() if count > 1
    ]:
        raise ValueError(f"{duplicates} are declared twice among the features and targets.")
    if not preprocessor.names:
        raise ValueError(
            "The DataConfig yields no feature: its date columns are not encoded, or yield no date features."
        )
    return preprocessor
