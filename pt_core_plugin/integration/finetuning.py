"""The creation of a supervised model from a pretrained one."""

import copy
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import numpy as np
import pytorch_lightning as pl
from omegaconf import OmegaConf
from pytorch_tabular import TabularModel
from pytorch_tabular.config import ExperimentConfig, OptimizerConfig, SSLModelConfig, TrainerConfig
from pytorch_tabular.utils import get_logger
from torch import Generator, Tensor

from pt_core_plugin.config_utils import to_builtin_types
from pt_core_plugin.data.frames import validate_frame
from pt_core_plugin.ensemble.stacking import DEFAULT_FOLD_COUNT
from pt_core_plugin.integration.arguments import bind_arguments, require_model
from pt_core_plugin.integration.configuration import DEFAULT_SEED, read_config
from pt_core_plugin.integration.predictor_model import PredictorModel
from pt_core_plugin.integration.splitting import get_row_values
from pt_core_plugin.methods.configs import EncoderSettings
from pt_core_plugin.methods.distillation import MIN_BATCH_SIZE
from pt_core_plugin.methods.semi_supervised import SemiSupervisedConfig
from pt_core_plugin.preprocessing.labels import find_labeled_rows
from pt_core_plugin.preprocessing.preprocessor import TabularPreprocessor
from pt_core_plugin.training.metrics import get_metric_name

_COLUMN_ARGUMENTS = ("groups", "sample_weight")
_DATA_ARGUMENTS = ("train", "validation", "train_sampler", "target_transform", "unlabeled", *_COLUMN_ARGUMENTS)
_NETWORK_ARGUMENTS = ("loss", "optimizer", "optimizer_params")
_CONFIG_CLASSES = {
    "optimizer_config": OptimizerConfig,
    "trainer_config": TrainerConfig,
    "experiment_config": ExperimentConfig,
}
_FEW_LABEL_COUNTS = range(20, 10_001)
_MAX_TEACHER_ROW_COUNT = 10_000
_EXPENSIVE_BACKBONE_FOLD_COUNT = 3
_STUDENT_LEARNING_RATE, _STUDENT_STEPS_PER_EPOCH = 3e-3, 8
_LOGGED_FIELDS = (
    *("teacher", "weigh_columns", "folds", "batch_size", "learning_rate"),
    *("quantile_scores", "numeric_bins", "column_scale"),
)

logger = get_logger(__name__)


@dataclass
class PretrainedState:
    """What a fine-tune model starts from each time that it is fitted.

    Attributes:
        preprocessor: The preprocessor that pretraining fitted.
        encoder: The state dict of the pretrained encoder.
        samplers: The state dict of the samplers that pretraining fitted.
        custom: The user's loss, metrics and optimizer, by their parameter names in `prepare_model`.
    """

    preprocessor: TabularPreprocessor
    encoder: dict[str, Tensor]
    samplers: dict[str, Tensor]
    custom: dict[str, Any] = field(default_factory=dict)

    def load_into(self, module: PredictorModel) -> None:
        module.objective.network.load_encoder_weights(self.encoder)
        module.corruption_source.load_state_dict(self.samplers)


def create_finetune_model(model: TabularModel, *args: Any, **kwargs: Any) -> TabularModel:
    """Returns a supervised model that starts from a copy of this model's encoder.

    pytorch-tabular's method shares the weights and the config between the two models.

    Args:
        model: The pretrained model.
        *args: pytorch-tabular's arguments, of which only `task` and `train` are required.
        **kwargs: Those arguments by name; `groups` and `sample_weight`, as in `fit`; `unlabeled`, the rows for a
            consistency loss, a teacher and any new sampler; `batch_size`; and the fields of `SemiSupervisedConfig`
            that do not change the encoder, such as `folds`. `few_label_defaults=False` gives plain fine-tuning.

    Returns:
        The new model. Call its `finetune` method to train it.
    """
    if model.config.task != "ssl":
        raise ValueError("This model already has a head. Call `create_finetune_model` on the pretrained one.")
    require_model(model, "create_finetune_model")
    arguments = bind_arguments(TabularModel.create_finetune_model, args, kwargs)
    arguments = {name: value for name, value in arguments.items() if value is not None}
    arguments = _get_few_label_defaults(model, arguments) | arguments
    data_arguments = {name: arguments.pop(name, None) for name in _DATA_ARGUMENTS}
    custom = {name: arguments.pop(name) for name in _NETWORK_ARGUMENTS if name in arguments}
    if not all(isinstance(metric, str) for metric in arguments.get("metrics", ())):
        custom.update(metrics=arguments.pop("metrics"), metrics_prob_inputs=arguments.pop("metrics_prob_input", None))
    preprocessor, table = model.datamodule.preprocessor, model.datamodule.table
    config = make_finetune_config(model.config, preprocessor, arguments, custom.get("metrics"))
    uses_unlabeled = config["consistency"] or config["augmentation"] or config["teacher"]
    if data_arguments["unlabeled"] is not None and not uses_unlabeled:
        warnings.warn("unlabeled is not used without consistency=, augmentation= or teacher=.", stacklevel=2)
    if data_arguments["unlabeled"] is None and config["teacher"] and table is not None:
        data_arguments["unlabeled"] = table.subsample(_MAX_TEACHER_ROW_COUNT, Generator().manual_seed(config["seed"]))

    if model.verbose:
        settings = ", ".join(f"{name}={config[name]}" for name in _LOGGED_FIELDS)
        logger.info("Fine-tuning %s with %s", config["encoder_config"]["_model_name"], settings)

    result = TabularModel(config=OmegaConf.create(config), verbose=model.verbose)
    weights = copy.deepcopy((model.model.encoder.state_dict(), model.model.corruption_source.state_dict()))
    result.finetuning = PretrainedState(preprocessor, *weights, custom=custom)
    column_arguments = {name: data_arguments[name] for name in _COLUMN_ARGUMENTS}
    result.column_arguments = {name: value for name, value in column_arguments.items() if isinstance(value, str)}
    result.datamodule = result.prepare_dataloader(**data_arguments)
    result.model = result.prepare_model(result.datamodule)
    return result


def _get_target_names(config: Mapping[str, Any], arguments: Mapping[str, Any]) -> list[str]:
    target = arguments.get("target", config["target"]) or []
    return [target] if isinstance(target, str) else to_builtin_types(target)


def _get_few_label_defaults(model: TabularModel, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the default teacher, feature gates and folds. Each is on unless it conflicts with the `arguments`."""
    target_names = _get_target_names(model.config, arguments)
    is_enabled = arguments.get("few_label_defaults", model.config.get("few_label_defaults")) in (None, True)
    if not (is_enabled and target_names):
        return {}
    train = validate_frame(arguments.get("train"), [], "train")
    is_labeled = find_labeled_rows(train, target_names, "train")
    if is_labeled.sum() not in _FEW_LABEL_COUNTS:
        return {}
    # The teacher would override a custom loss or a sampler's class balance, because it is fitted without them.
    has_teacher = len(target_names) == 1 and not arguments.keys() & {"loss", "train_sampler"}
    defaults = {
        "teacher": has_teacher,
        "weigh_columns": model.config.column_scale,
        "folds": _choose_fold_count(model, is_labeled, arguments),
    }
    if arguments.get("teacher", has_teacher) and not model.model.encoder.capabilities.is_perceptron:
        defaults |= _get_student_defaults(model.config, int(is_labeled.sum()), arguments)
    return defaults


def _get_student_defaults(config: Mapping[str, Any], label_count: int, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Returns more and larger steps. Without them, early stopping ends before a deep backbone has fitted a teacher."""
    defaults: dict[str, Any] = {}
    if config["learning_rate"] == SSLModelConfig.learning_rate:
        defaults["learning_rate"] = _STUDENT_LEARNING_RATE
    if "trainer_config" not in arguments:
        defaults["batch_size"] = min(config["batch_size"], max(label_count // _STUDENT_STEPS_PER_EPOCH, MIN_BATCH_SIZE))
    return defaults


def _choose_fold_count(model: TabularModel, is_labeled: np.ndarray, arguments: Mapping[str, Any]) -> int:
    """Returns the default number of members. Folds replace only the default validation split."""
    if arguments.keys() & {"validation", "train_sampler"} or model.config.validation_split != 1 / DEFAULT_FOLD_COUNT:
        return 1
    fold_count = _EXPENSIVE_BACKBONE_FOLD_COUNT if model.model.encoder.spec.is_expensive() else DEFAULT_FOLD_COUNT
    if "groups" not in arguments:
        return fold_count
    groups = get_row_values(arguments["train"], "groups", arguments["groups"])
    return fold_count if groups[is_labeled].nunique() >= fold_count else 1


def make_finetune_config(
    pretrained_config: Mapping[str, Any],
    preprocessor: TabularPreprocessor,
    arguments: Mapping[str, Any],
    metric_functions: Sequence[Callable[..., Tensor]] | None = None,
) -> dict[str, Any]:
    """Returns the pretrained model's flat config, updated with a `SemiSupervisedConfig` of the `arguments`."""
    config, target_names = to_builtin_types(pretrained_config), _get_target_names(pretrained_config, arguments)
    settings = {name: value for name, value in arguments.items() if name != "target"}
    if not target_names:
        raise ValueError("target is needed here, because the DataConfig names none.")
    if feature_names := [name for name in target_names if name in preprocessor.input_columns]:
        raise ValueError(f"target {feature_names} is among the feature columns.")
    if config.get("run_name"):
        config["run_name"] += "_finetuned"
    for name in _CONFIG_CLASSES.keys() & settings.keys():
        config |= to_builtin_types(read_config(None, settings.pop(name), _CONFIG_CLASSES[name]))
    config["batch_size"] = to_builtin_types(settings.pop("batch_size", config["batch_size"]))
    if "target_range" in settings:
        settings["target_range"] = np.reshape(settings["target_range"], (-1, 2)).tolist()
    overrides: dict[str, Any] = {"target": target_names}
    if metric_functions:
        overrides["metrics"] = [get_metric_name(function) for function in metric_functions]
        overrides["metrics_params"] = to_builtin_types(settings.pop("metrics_params", [{} for _ in metric_functions]))

    seed = pretrained_config["seed"] if config["seed"] == DEFAULT_SEED else config["seed"]
    defaults = {"consistency": None, "learning_rate": config["learning_rate"], "seed": seed}
    encoder_settings = {field.name: config[field.name] for field in fields(EncoderSettings) if field.name in config}
    defaults["few_label_defaults"] = encoder_settings.pop("few_label_defaults", None)
    supervised_config = SemiSupervisedConfig(**encoder_settings, **defaults | settings)
    supervised_config.resolve_defaults()
    return config | to_builtin_types(supervised_config) | overrides


def finetune(
    model: TabularModel,
    max_epochs: int | None = None,
    min_epochs: int | None = None,
    callbacks: Sequence[pl.Callback] | None = None,
    freeze_backbone: bool = False,
    ckpt_path: str | Path | None = None,
) -> pl.Trainer:
    """Trains a model that `create_finetune_model` returned.

    Args:
        model: The model.
        max_epochs: Overrides the trainer config's value for this call.
        min_epochs: Overrides the trainer config's value for this call.
        callbacks: Further Lightning callbacks.
        freeze_backbone: Whether only the head trains in this call. Unlike in pytorch-tabular, this also disables the
            encoder's dropout and BatchNorm updates.
        ckpt_path: A checkpoint of an interrupted run, from which training resumes.

    Returns:
        The Lightning trainer.
    """
    if model.finetuning is None:
        raise ValueError("`finetune` is for the model that `create_finetune_model` returns.")
    options = {"ckpt_path": ckpt_path, "freeze_backbone": freeze_backbone}
    return model.train(model.model, model.datamodule, callbacks, max_epochs, min_epochs, **options)
