"""`TabularModel`s around the networks that the estimators train in the plain loop."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from omegaconf import OmegaConf
from pytorch_tabular import TabularModel
from pytorch_tabular.config import DataConfig, ModelConfig, OptimizerConfig, TrainerConfig

from pt_core_plugin.config_utils import to_builtin_types
from pt_core_plugin.data.targets import TargetMetadata
from pt_core_plugin.integration.configuration import read_config
from pt_core_plugin.integration.datamodule import Datamodule
from pt_core_plugin.integration.finetuning import make_finetune_config
from pt_core_plugin.methods.pretext import PretextObjective
from pt_core_plugin.nn.fold_ensemble import FoldEnsemble
from pt_core_plugin.preprocessing.preprocessor import TabularPreprocessor

# These apply only if the user trains the `TabularModel` further. Like the estimators, it then writes no files.
_TRAINER_SETTINGS = {"max_epochs": 100, "devices": 1, "checkpoints": None, "load_best": False, "progress_bar": "none"}


def make_flat_config(
    model_config: object, continuous: list[Hashable], categorical: list[Hashable], **trainer_settings: Any
) -> dict[str, Any]:
    """Returns the merged config that a `TabularModel` with this model config and these columns would have."""
    configs = [
        (DataConfig(None, continuous, categorical, validation_split=0), DataConfig),
        (model_config, ModelConfig),
        (TrainerConfig(**_TRAINER_SETTINGS, **trainer_settings), TrainerConfig),
        (OptimizerConfig(), OptimizerConfig),
    ]
    return to_builtin_types(OmegaConf.merge(*(read_config(None, *pair) for pair in configs)))


def wrap_pretext_objective(
    objective: PretextObjective, preprocessor: TabularPreprocessor, history: list[dict[str, float]]
) -> TabularModel:
    """Returns a pretrained model with a copy of the objective's weights, and without training rows."""
    model = _build_model(objective.config, preprocessor, [])
    model.model.objective.load_state_dict(objective.state_dict())
    model.model.history = list(history)
    return model


def wrap_fold_ensemble(
    network: FoldEnsemble,
    pretrained_config: Mapping[str, Any],
    preprocessor: TabularPreprocessor,
    target: TargetMetadata,
) -> TabularModel:
    """Returns a supervised model with a copy of the network's weights, and without training rows."""
    name = target.name
    while name in preprocessor.names:
        name += "_"
    settings = {
        "task": target.task.value,
        "target": name,
        "folds": len(network.members),
        "non_negative": target.has_floor,
    }
    model = _build_model(make_finetune_config(pretrained_config, preprocessor, settings), preprocessor, target.classes)
    model.model.objective.network.load_state_dict(network.state_dict())
    if not target.classes:
        model.model.objective.target_scaler.set_statistics([target])
    return model


def _build_model(
    config: Mapping[str, Any], preprocessor: TabularPreprocessor, classes: Sequence[Hashable]
) -> TabularModel:
    model = TabularModel(config=OmegaConf.create(dict(config)), verbose=False)
    model.datamodule = Datamodule(None, model.config, preprocessor, seed=model.config.seed)
    model.datamodule.classes = [list(classes)] if classes else []
    model.model = model.prepare_model(model.datamodule).eval()
    model._is_fitted = True
    return model
