"""The evaluation of one method on one split, under the few-label protocol."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import joblib
import pandas as pd
from pytorch_tabular import TabularModel
from pytorch_tabular.config import ModelConfig
from pytorch_tabular.models import FTTransformerConfig, GANDALFConfig

from examples.benchmarks import baselines
from examples.benchmarks.quick_blend import evaluate_quick_blend
from examples.benchmarks.splits import Split
from examples.common import build_model, make_data_config
from pt_core_plugin import (
    COREConfig,
    PretextConfig,
    SemiSupervisedClassifier,
    SemiSupervisedConfig,
    SemiSupervisedRegressor,
    VIMEConfig,
)
from pt_core_plugin.methods.pretext import METHODS

Estimator = SemiSupervisedClassifier | SemiSupervisedRegressor
# The default FTTransformer has 6 blocks of 8 heads, and takes six times as long on a CPU.
BACKBONES = {"GANDALF": GANDALFConfig, "FTTransformer": partial(FTTransformerConfig, num_attn_blocks=2, num_heads=2)}
README_TRAINER = {"batch_size": 256, "max_epochs": 200, "early_stopping_patience": 10}


def make_estimator(data: Split, seed: int, **settings: Any) -> Estimator:
    cls = SemiSupervisedRegressor if data.is_regression else SemiSupervisedClassifier
    return cls(random_state=seed, progress=False, **settings)


def get_default_estimator(data: Split, label_count: int, seed: int, output_directory: Path) -> tuple[Estimator, float]:
    """Returns a fitted estimator and its fitting time in seconds. The studies share them through a cache."""
    path = output_directory / "fits" / f"{data.table}-{seed}-{label_count}"
    if not path.exists():
        start = time.perf_counter()
        model = make_estimator(data, seed).fit(data.X, data.mask_labels(label_count))
        path.parent.mkdir(parents=True, exist_ok=True)
        joblib.dump((model, time.perf_counter() - start), path)
    return joblib.load(path)


def _evaluate_estimator(data: Split, label_count: int, seed: int, **settings: Any) -> dict[str, float]:
    return data.score_estimator(make_estimator(data, seed, **settings).fit(data.X, data.mask_labels(label_count)))


def _evaluate_labels_only(data: Split, label_count: int, seed: int) -> dict[str, float]:
    return data.score_estimator(make_estimator(data, seed).fit(data.X.iloc[:label_count], data.y.iloc[:label_count]))


def score_tabular_model(data: Split, model: TabularModel) -> dict[str, float]:
    predictions = model.predict(data.X_test)
    if data.is_regression:
        return data.score_predictions(predictions["target_prediction"].to_numpy())
    return data.score_predictions(
        predictions.filter(like="_probability").to_numpy(), model.datamodule.label_encoder[0].classes_
    )


def _evaluate_workflow(
    make_config: Callable[[], PretextConfig] | None,
    trainer_settings: dict[str, int],
    data: Split,
    label_count: int,
    seed: int,
) -> dict[str, float]:
    """The README's workflow. With `make_config=None`, it trains in the same way without pretraining."""
    labeled = data.X.assign(target=data.y).iloc[:label_count]
    task = "regression" if data.is_regression else "classification"
    settings = {"data": make_data_config(data.X), "seed": seed, **trainer_settings}
    if make_config is None:
        model = build_model(
            SemiSupervisedConfig(task, consistency=None, teacher=True, weigh_columns=True, folds=5), **settings
        )
        model.fit(labeled)
        return score_tabular_model(data, model)
    pretrained, start = build_model(make_config(), **settings), time.perf_counter()
    pretrained.pretrain(data.X, max_epochs=10)
    seconds = time.perf_counter() - start
    model = pretrained.create_finetune_model(task, train=labeled)
    model.finetune()
    return score_tabular_model(data, model) | {"pretraining seconds": seconds}


def _evaluate_pretrained_backbone(
    backbone: Callable[..., ModelConfig], data: Split, label_count: int, seed: int
) -> dict[str, float]:
    make_config = partial(VIMEConfig, encoder_config=backbone(task="backbone"))
    return _evaluate_workflow(make_config, README_TRAINER, data, label_count, seed)


def _evaluate_supervised_backbone(
    backbone: Callable[..., ModelConfig], data: Split, label_count: int, seed: int
) -> dict[str, float]:
    """Trains a backbone on the labeled rows with pytorch-tabular alone.

    pytorch-tabular neither imputes continuous values nor scales a target, so both use the labeled rows' statistics.
    """
    X, y = data.X.iloc[:label_count], data.y.iloc[:label_count]

    def prepare_features(frame: pd.DataFrame) -> pd.DataFrame:
        return frame.fillna(X.median(numeric_only=True)).astype(dict.fromkeys(X.select_dtypes("category"), object))

    config = backbone(task="regression" if data.is_regression else "classification", seed=seed)
    model = build_model(config, make_data_config(X), seed=seed, **README_TRAINER)
    model.fit(prepare_features(X).assign(target=(y - y.mean()) / y.std() if data.is_regression else y), seed=seed)
    X_test = prepare_features(data.X_test)
    if data.is_regression:
        return data.score_predictions(y.mean() + y.std() * model.predict(X_test)["target_prediction"].to_numpy())
    return score_tabular_model(replace(data, X_test=X_test), model)


EVALUATORS: dict[str, Callable[[Split, int, int], dict[str, float]]] = {
    "LightGBM": baselines.evaluate_lightgbm,
    "extra trees": baselines.evaluate_extra_trees,
    "linear": baselines.evaluate_linear,
    "self-training": baselines.evaluate_self_training,
    "AutoGluon": baselines.evaluate_autogluon,
    "skrub": baselines.evaluate_skrub,
    "quick blend": evaluate_quick_blend,
    "labels only": _evaluate_labels_only,
    "effort 0.1": partial(_evaluate_estimator, effort=0.1),
    "with CORE": partial(_evaluate_estimator, pretraining=COREConfig(learning_rate=3e-3)),
    "with knockoffs": partial(_evaluate_estimator, knockoffs="gaussian"),
    "no pretraining": partial(_evaluate_workflow, None, README_TRAINER),
    **{name: partial(_evaluate_workflow, method, README_TRAINER) for name, method in METHODS.items()},
    **{
        f"{method.__name__}, default trainer": partial(_evaluate_workflow, method, {})
        for method in (COREConfig, VIMEConfig)
    },
    **{f"{name} alone": partial(_evaluate_supervised_backbone, config) for name, config in BACKBONES.items()},
    **{f"{name} with VIME": partial(_evaluate_pretrained_backbone, config) for name, config in BACKBONES.items()},
}


def evaluate_method(method: str, data: Split, label_count: int, seed: int, output_directory: Path) -> dict[str, float]:
    if method == "ours":
        model, seconds = get_default_estimator(data, label_count, seed, output_directory)
        return data.score_estimator(model) | {"seconds": seconds}
    start = time.perf_counter()
    return EVALUATORS[method](data, label_count, seed) | {"seconds": time.perf_counter() - start}
