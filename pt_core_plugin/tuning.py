"""A grid search over pretraining and fine-tuning settings, which compares each trial with a control."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pytorch_tabular import TabularModel, TabularModelTuner
from pytorch_tabular.config import OptimizerConfig
from sklearn.model_selection import ParameterGrid
from tqdm.auto import tqdm

from pt_core_plugin.config_utils import build_config, check_choice
from pt_core_plugin.integration.configuration import get_config_class
from pt_core_plugin.integration.tuner import apply_settings
from pt_core_plugin.methods.pretext import PretextConfig
from pt_core_plugin.methods.semi_supervised import SemiSupervisedConfig
from pt_core_plugin.ops.global_state import seed_global_generators
from pt_core_plugin.preprocessing.labels import find_labeled_rows

_FINETUNE_PREFIX = "finetune__"
# Trials whose fine-tune models agree in these fields share a control.
_CONTROL_FIELDS = [field.name for cls in (SemiSupervisedConfig, OptimizerConfig) for field in fields(cls)]


class _Pretraining(NamedTuple):
    """One pretraining run, and the trials that fine-tune its result."""

    name: str
    configs: dict[str, Any]
    trials: list[dict[str, Any]]


@dataclass
class _FoldScores:
    """The score of each fold, and the mean ratio of a fold's held-out labels to its training labels."""

    values: np.ndarray
    held_out_ratio: float

    def subtract(self, other: "_FoldScores", name: str) -> dict[str, float]:
        """Returns the mean paired difference, and its standard error with Nadeau and Bengio's correction.

        The folds share training rows, so the variance of their mean is larger than that of independent scores.
        """
        differences = pd.Series(self.values - other.values)
        variance = differences.var() * (1 / len(differences) + self.held_out_ratio)
        return {name: differences.mean(), f"{name}_se": np.sqrt(variance)}


def tune_pretraining(
    *,
    data_config: object,
    model_config: object,
    optimizer_config: object,
    trainer_config: object,
    unlabeled: pd.DataFrame,
    train: pd.DataFrame,
    finetune: Mapping[str, Any],
    search_space: Mapping[str, Sequence[Any]] | None = None,
    metric: str | Callable[..., float] = "loss",
    mode: str = "min",
    cv: Any = 5,
    freeze_backbone: bool = False,
    progress: bool = True,
) -> Any:
    """Scores each point of a grid by cross-validated fine-tuning, and compares it with a control.

    A trial's control is the same fine-tuning of the same encoder without pretraining, on the same folds.

    Args:
        data_config: As for `TabularModel`.
        optimizer_config: As for `TabularModel`.
        trainer_config: As for `TabularModel`.
        model_config: A self-supervised config, or a list of them. The grid is searched for each.
        unlabeled: The rows for pretraining, and for a teacher, a consistency loss or a sampler in fine-tuning.
        train: The labeled rows for cross-validation.
        finetune: The arguments of `create_finetune_model` except `train`, such as `task` and `target`.
        search_space: Lists of values, with keys as for `TabularModelTuner`, such as `"model_config__alpha"`. A key
            such as `"finetune__augmentation"` sets an argument of `create_finetune_model`.
        metric: As for `TabularModel.cross_validate`.
        cv: As for `TabularModel.cross_validate`.
        freeze_backbone: As for `TabularModel.cross_validate`.
        mode: Whether the metric's `"min"` or `"max"` is best.
        progress: Whether a progress bar of the trials is shown on a terminal or in a notebook.

    Returns:
        The tuner's result: `trials_df`, and the best trial's `best_params`, `best_score` and pretrained `best_model`.
        `trials_df` has each trial's settings, `score`, `control_score`, their `difference`, and its standard error
        `difference_se`. If the grid has fine-tuning settings, `finetune_difference` and `finetune_difference_se`
        compare a trial with the first one that has the same pretrained model.
    """
    check_choice("mode", mode, ["min", "max"])
    pretrainings = _plan_pretrainings(model_config, optimizer_config, search_space or {})
    cv = list(cv) if isinstance(cv, Iterator) else cv
    control_scores: dict[str, _FoldScores] = {}

    def create_model(pretraining: _Pretraining) -> TabularModel:
        configs = pretraining.configs | {"data_config": data_config, "trainer_config": trainer_config}
        return TabularModel(**configs, verbose=False)

    def create_finetune_model(model: TabularModel, settings: dict[str, Any]) -> TabularModel:
        arguments = {**finetune, **settings}
        if arguments.get("augmentation") or arguments.get("consistency"):  # A control has no fitted sampler to reuse.
            arguments.setdefault("unlabeled", unlabeled)
        return model.create_finetune_model(train=train, **arguments)

    def cross_validate(model: TabularModel) -> _FoldScores:
        with seed_global_generators(0):  # An unseeded splitter must give the same folds in each call.
            scores, predictions = model.cross_validate(
                copy.deepcopy(cv), train, metric, return_oof=True, verbose=False, freeze_backbone=freeze_backbone
            )
        label_count = find_labeled_rows(train, list(model.config.target), "train").sum()
        held_out_count = np.mean([len(fold_predictions) for fold_predictions in predictions])
        return _FoldScores(np.array(scores, float), held_out_count / (label_count - held_out_count))

    def score_control(untrained_model: TabularModel, settings: dict[str, Any]) -> _FoldScores:
        model = create_finetune_model(untrained_model, settings)
        key = repr((settings, [model.config.get(name) for name in _CONTROL_FIELDS]))
        if key not in control_scores:
            control_scores[key] = cross_validate(model)
        return control_scores[key]

    sign = 1 if mode == "min" else -1
    rows, best = [], None
    for pretraining in tqdm(pretrainings, "Tuning", unit="model", disable=None if progress else True):
        finetune_settings = [_get_finetune_settings(trial) for trial in pretraining.trials]
        # The controls run first, so that an invalid fine-tuning setting raises its error before pretraining.
        model = create_model(pretraining)
        model.datamodule = model.prepare_dataloader(unlabeled)
        model.model = model.prepare_model(model.datamodule)
        controls = [score_control(model, settings) for settings in finetune_settings]
        model = create_model(pretraining)
        model.pretrain(unlabeled)
        results = [cross_validate(create_finetune_model(model, settings)) for settings in finetune_settings]

        for trial, scores, control in zip(pretraining.trials, results, controls, strict=True):
            score = float(scores.values.mean())
            row = trial | ({"model_config": pretraining.name} if "model_config" in trial else {})
            row |= {"score": score, "control_score": control.values.mean()} | scores.subtract(control, "difference")
            rows.append(row | (scores.subtract(results[0], "finetune_difference") if any(finetune_settings) else {}))
            if best is None or sign * score < sign * best[1]:
                best = (trial, score, model)
    assert best is not None
    return TabularModelTuner.OUTPUT(pd.DataFrame(rows), *best)


def _plan_pretrainings(
    model_config: object, optimizer_config: object, search_space: Mapping[str, Sequence[Any]]
) -> list[_Pretraining]:
    """Validates every trial's configs, and groups the trials that differ only in fine-tuning settings."""
    is_list = isinstance(model_config, list | tuple)
    model_configs = list(model_config) if isinstance(model_config, list | tuple) else [model_config]
    if not model_configs:
        raise ValueError("model_config is an empty list. Pass at least one self-supervised config.")
    pretrainings: dict[str, _Pretraining] = {}
    for index, config in enumerate(model_configs):
        config_class = get_config_class(config)
        if config_class is None or not issubclass(config_class, PretextConfig):
            raise TypeError(f"model_config must be a self-supervised config of pt_core_plugin, got {config!r}.")
        for trial in ParameterGrid(search_space):
            settings = {key: value for key, value in trial.items() if not key.startswith(_FINETUNE_PREFIX)}
            configs = {
                "model_config": build_config(config_class, "model_config", config),
                "optimizer_config": build_config(OptimizerConfig, "optimizer_config", optimizer_config or {}),
            }
            apply_settings(configs, settings)
            pretraining = _Pretraining(f"{index}: {config_class.__name__}", configs, [])
            pretraining = pretrainings.setdefault(repr((index, settings)), pretraining)
            pretraining.trials.append({"model_config": config} | trial if is_list else trial)
    return list(pretrainings.values())


def _get_finetune_settings(trial: Mapping[str, Any]) -> dict[str, Any]:
    keys = [key for key in trial if key.startswith(_FINETUNE_PREFIX)]
    return {key.removeprefix(_FINETUNE_PREFIX): trial[key] for key in keys}
