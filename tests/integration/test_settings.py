"""Each field of pytorch-tabular's configs works, raises an error that names it, or is documented as ignored."""

import re
from dataclasses import fields
from pathlib import Path

import pytest
import torch
from helpers import (
    are_state_dicts_equal,
    build_model,
    copy_state_dict,
    finetune_model,
    make_configs,
    make_frame,
    make_mlp_config,
    pretrain_model,
)
from pytorch_lightning.callbacks import LambdaCallback, Timer
from pytorch_tabular import TabularModelTuner, model_sweep
from pytorch_tabular.config import DataConfig, ExperimentConfig, OptimizerConfig, TrainerConfig
from pytorch_tabular.models import CategoryEmbeddingModelConfig
from sklearn import config_context

from pt_core_plugin import COREConfig, SemiSupervisedConfig, VIMEConfig, pretraining_report, tune_pretraining


@pytest.mark.parametrize("config", [DataConfig, TrainerConfig, OptimizerConfig, ExperimentConfig])
def test_docs_mention_every_config_field(config):
    page = (Path(__file__).parents[2] / "docs/configs.md").read_text()
    assert {field.name for field in fields(config)} <= set(re.findall(r"`(\w+)`", page))


@pytest.mark.parametrize(
    ("settings", "expected_step_count"),
    [
        ({}, 8),
        ({"fast_dev_run": True}, 1),
        ({"overfit_batches": 0.5}, 4),
        ({"overfit_batches": 0.01}, 2),
        ({"overfit_batches": 1}, 2),
        ({"overfit_batches": 3}, 6),
        ({"accumulate_grad_batches": 2}, 4),
        ({"max_time": 600, "deterministic": True, "gradient_clip_val": 0.1, "profiler": "simple"}, 8),
        ({"check_val_every_n_epoch": 2, "early_stopping": "valid_loss", "checkpoints": "valid_loss"}, 8),
        (
            {
                "max_epochs": 9,
                "min_epochs": 3,
                "early_stopping": "valid_loss",
                "early_stopping_mode": "max",
                "early_stopping_patience": 1,
            },
            12,
        ),
    ],
    ids=str,
)
def test_trainer_settings(settings, expected_step_count):
    model = pretrain_model(**settings)
    assert (
        model.trainer.global_step == expected_step_count and finetune_model(model, make_frame()).trainer.global_step > 0
    )


def test_max_time_is_in_seconds():
    (timer,) = (callback for callback in pretrain_model(max_time=600).trainer.callbacks if isinstance(callback, Timer))
    assert timer.time_remaining() + timer.time_elapsed() == pytest.approx(600)


def test_gradient_clip_val_limits_the_gradient_norm():
    norms = []

    def record_norm(trainer, module, *_):
        gradients = [parameter.grad.flatten() for parameter in module.parameters() if parameter.grad is not None]
        norms.append(torch.cat(gradients).norm().item())

    model = build_model(VIMEConfig(make_mlp_config()), gradient_clip_val=0.01)
    model.pretrain(make_frame(), callbacks=[LambdaCallback(on_train_batch_end=record_norm)])
    assert max(norms) == pytest.approx(0.01, rel=1e-3)


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda: build_model(VIMEConfig(), track_grad_norm=2), "track_grad_norm"),
        (lambda: pretrain_model(devices_list=[0]), "devices"),
        (lambda: pretrain_model(early_stopping="valid_accuracy"), "valid_accuracy"),
        (lambda: SemiSupervisedConfig("classification", target_range=[(0, 1)]), "target_range"),
    ],
)
def test_unsupported_setting_raises_error_naming_it(call, name):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=name):
        call()


def test_lr_in_optimizer_params_sets_the_learning_rate(pretrained_model):
    expected = copy_state_dict(pretrain_model(VIMEConfig(make_mlp_config(), learning_rate=0.05)).model)
    model_with_config = build_model(VIMEConfig(make_mlp_config()), None, OptimizerConfig("Adam", {"lr": 0.05}))
    model_with_argument = build_model(VIMEConfig(make_mlp_config()))
    model_with_config.pretrain(make_frame())
    model_with_argument.pretrain(make_frame(), optimizer_params={"lr": 0.05})
    assert are_state_dicts_equal(copy_state_dict(model_with_config.model), expected)
    assert are_state_dicts_equal(copy_state_dict(model_with_argument.model), expected)
    finetuned_model = finetune_model(pretrained_model, optimizer_params={"lr": 0.05}, backbone_learning_rate=0.01)
    assert [group["lr"] for group in finetuned_model.trainer.optimizers[0].param_groups] == pytest.approx([0.05, 0.01])


@pytest.mark.parametrize("config", [VIMEConfig(), COREConfig(columns_per_row=None)])
def test_lbfgs(config):
    lbfgs = OptimizerConfig("LBFGS", {"lr": 0.5, "max_iter": 3, "line_search_fn": "strong_wolfe"})
    model = build_model(config, None, lbfgs, batch_size=200, max_epochs=3)
    model.pretrain(make_frame())
    finetuned_model = finetune_model(model, consistency="vime", unlabeled=make_frame(), few_label_defaults=False)
    for trained_model in (model, finetuned_model):
        assert isinstance(trained_model.trainer.optimizers[0], torch.optim.LBFGS)
        assert trained_model.model.history[-1]["train_loss"] < trained_model.model.history[0]["train_loss"]
    with pytest.raises(ValueError, match="backbone_learning_rate"):
        finetune_model(model, backbone_learning_rate=1e-3)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("rank", ["lower_is_better", "higher_is_better"])
def test_sweep_results_match_standalone_fits(order, rank):
    plugin_configs = [
        SemiSupervisedConfig(
            "classification", encoder_config=make_mlp_config(), consistency=None, folds=folds, few_label_defaults=True
        )
        for folds in (1, 2)
    ]
    model_configs = [*plugin_configs, CategoryEmbeddingModelConfig("classification")][::order]
    frame, test = make_frame().dropna(), make_frame(seed=1).dropna()
    configs = make_configs(None)
    del configs["model_config"]
    settings = {"model_list": model_configs, "rank_metric": ("loss", rank), "progress_bar": False, "verbose": False}
    results, best_model = model_sweep("classification", frame, test, **configs, **settings)
    assert len(results) == 3
    assert best_model.evaluate(test, verbose=False)[0]["test_loss"] == pytest.approx(results["test_loss"].iloc[0])
    standalone_model = build_model(plugin_configs[1])
    standalone_model.fit(frame)
    assert results["test_loss"][1] == pytest.approx(standalone_model.evaluate(test, verbose=False)[0]["test_loss"])


def test_tuner_varies_datamodule_fields_and_requires_validation_rows():
    tuner = TabularModelTuner(
        **make_configs(SemiSupervisedConfig("classification", encoder_config=make_mlp_config(), consistency=None))
    )
    search_space = {"model_config__folds": [1, 2], "model_config__quantile_scores": [False, True]}
    result = tuner.tune(
        make_frame(), search_space, "loss", "min", "grid_search", validation=make_frame(seed=1), progress_bar=False
    )
    assert result.trials_df["loss"].nunique() == 4
    tuner = TabularModelTuner(
        **make_configs(
            SemiSupervisedConfig("classification", encoder_config=make_mlp_config(), consistency=None, folds=2)
        )
    )
    with pytest.raises(ValueError, match="validation"):
        tuner.tune(make_frame(), {"model_config__seed": [1]}, "loss", "min", "grid_search", progress_bar=False)


@pytest.mark.parametrize("as_yaml", [False, True])
def test_tune_pretraining_takes_dicts_and_yaml(as_yaml):
    configs = {"model_config": {"_config_name": "VIMEConfig"}, "optimizer_config": {"optimizer": "AdamW"}}
    for name in configs if as_yaml else ():
        Path(f"{name}.yml").write_text(str(configs[name]))
        configs[name] = f"{name}.yml"
    search_space = {
        "model_config.encoder_config__layers": ["4"],
        "optimizer_config.optimizer_params__weight_decay": [0, 9],
    }
    result = tune_pretraining(
        **make_configs(None) | configs,
        unlabeled=make_frame(),
        train=make_frame(60),
        search_space=search_space,
        finetune={"task": "classification", "folds": 2},
        cv=2,
    )
    assert result.trials_df["score"].nunique() == 2


def test_sklearn_pandas_output_does_not_change_results():
    def compute_projection():
        model = pretrain_model(data={"continuous_feature_transform": "yeo-johnson"})
        return pretraining_report(model, make_frame()).projection

    with config_context(transform_output="pandas"):
        projection = compute_projection()
    assert projection.equals(compute_projection())
