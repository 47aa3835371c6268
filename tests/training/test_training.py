import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import pytorch_lightning as pl
import torch
from helpers import (
    are_state_dicts_equal,
    build_model,
    copy_state_dict,
    finetune_model,
    make_frame,
    make_mlp_config,
    make_trainer_config,
    pretrain_model,
)
from pytorch_tabular import TabularModel
from pytorch_tabular.config import OptimizerConfig
from sklearn.metrics import f1_score, precision_score, recall_score, roc_auc_score

from pt_core_plugin import ConsistencyConfig, COREConfig, KnockoffConfig, SemiSupervisedConfig, VIMEConfig

TEST = make_frame(200, 9)
LONG_TRAINING = {"trainer_config": make_trainer_config(max_epochs=15), "learning_rate": 0.02}


@pytest.mark.parametrize("target", ["y", ["tier"], ["y", "tier"]])
def test_classification(pretrained_model, target):
    predictions = finetune_model(pretrained_model, target=target, **LONG_TRAINING).predict(TEST)
    for name in [target] if isinstance(target, str) else target:
        assert (predictions[f"{name}_prediction"] == TEST[name]).mean() > 0.7


@pytest.mark.parametrize(
    "settings",
    [
        {"target": ["price"]},
        {"target": ["price", "tier"]},
        {"target": ["price"], "target_transform": (np.log, np.exp)},
        {"target": ["price"], "target_range": (0, 2e5)},
        {"target": ["price"], "loss": torch.nn.L1Loss()},
    ],
)
def test_regression_predicts_in_the_target_unit(pretrained_model, settings):
    predictions = finetune_model(pretrained_model, task="regression", **settings, **LONG_TRAINING).predict(
        TEST, include_input_features=True
    )
    assert predictions["price"].equals(TEST["price"])
    assert (predictions["price_prediction"] - TEST["price"]).pow(2).mean() < 0.25 * TEST["price"].var()


def test_finetuned_models_are_independent(pretrained_model):
    embeddings, config = pretrained_model.embed(TEST), pretrained_model.config.copy()
    first = finetune_model(pretrained_model)
    before = first.predict(TEST)
    finetune_model(pretrained_model, task="regression", target=["price"], **LONG_TRAINING)
    assert first.predict(TEST).equals(before) and finetune_model(pretrained_model).predict(TEST).equals(before)
    assert pretrained_model.embed(TEST).equals(embeddings) and pretrained_model.config == config


def test_frozen_backbone_is_unchanged_and_trains_in_the_next_run():
    model = pretrain_model(VIMEConfig(encoder_config=make_mlp_config(use_batch_norm=True, dropout=0.5)))
    finetuned_model, modes = model.create_finetune_model("classification", train=make_frame(), consistency="vime"), []
    finetuned_model.model.backbone.register_forward_hook(lambda module, *_: modes.append(module.backbone.training))
    finetuned_model.finetune(freeze_backbone=True)
    assert modes and not any(modes)
    assert are_state_dicts_equal(copy_state_dict(finetuned_model.model.backbone), copy_state_dict(model.model.encoder))
    modes.clear()
    finetuned_model.finetune()
    assert any(modes)
    assert not are_state_dicts_equal(
        copy_state_dict(finetuned_model.model.backbone), copy_state_dict(model.model.encoder)
    )


@pytest.mark.parametrize(
    "schedule", [{}, {"lr_scheduler": "OneCycleLR", "lr_scheduler_params": {"max_lr": 0.01, "total_steps": 9}}]
)
def test_backbone_learning_rate_and_optimizer_settings(pretrained_model, schedule):
    optimizer = OptimizerConfig("AdamW", {"weight_decay": 0.123}, **schedule)
    finetuned_model = finetune_model(
        pretrained_model, learning_rate=0.01, backbone_learning_rate=1e-4, optimizer_config=optimizer
    )
    head, backbone = finetuned_model.trainer.optimizers[0].param_groups
    assert backbone["lr"] == pytest.approx(head["lr"] / 100) and backbone["weight_decay"] == 0.123
    assert {id(p) for p in backbone["params"]} == {id(p) for p in finetuned_model.model.backbone.parameters()}


def test_pretrain_accepts_an_optimizer_and_its_max_epochs_does_not_persist():
    model = build_model(VIMEConfig(encoder_config=make_mlp_config()))
    optimizer = model.pretrain(
        make_frame(), optimizer=torch.optim.SGD, optimizer_params={"momentum": 0.5}, max_epochs=1
    ).optimizers[0]
    assert type(optimizer) is torch.optim.SGD and optimizer.defaults["momentum"] == 0.5
    assert len(model.model.history) == 1 and len(finetune_model(model).model.history) == 2


def test_each_seed_parameter_determines_the_weights():
    def train_model(config_seed=42, trainer_seed=42, seed=None):
        torch.rand(1)
        model = build_model(
            COREConfig(encoder_config=make_mlp_config(dropout=0.2), seed=config_seed), seed=trainer_seed
        )
        model.pretrain(make_frame(), seed=seed)
        return copy_state_dict(model.model)

    expected = train_model(seed=0)
    for name in ("seed", "config_seed", "trainer_seed"):
        assert are_state_dicts_equal(expected, train_model(**{name: 0})), name
    assert not are_state_dicts_equal(expected, train_model())


def test_finetuning_seed_determines_the_head_weights(pretrained_model):
    heads = [
        copy_state_dict(
            pretrained_model.create_finetune_model(
                "classification", "LinearHead", {"layers": "4"}, make_frame(), seed=s
            ).model
        )
        for s in (0, 0, 1)
    ]
    assert are_state_dicts_equal(heads[0], heads[1]) and not are_state_dicts_equal(heads[0], heads[2])


def test_metrics_are_computed_over_all_batches(pretrained_model):
    finetuned_model = finetune_model(
        pretrained_model, metrics=["auroc", "f1_score"], metrics_params=[{}, {"average": "macro"}]
    )
    loader = finetuned_model.datamodule.prepare_inference_dataloader(TEST, batch_size=7)
    result, predictions = finetuned_model.evaluate(test_loader=loader, verbose=False)[0], finetuned_model.predict(TEST)
    assert result["test_auroc"] == pytest.approx(roc_auc_score(TEST["y"], predictions["y_yes_probability"]), abs=1e-4)
    assert result["test_f1_score"] == pytest.approx(f1_score(TEST["y"], predictions["y_prediction"], average="macro"))
    assert "test_auroc" in finetune_model(pretrained_model, metrics=["auroc"]).evaluate(TEST.head(1), verbose=False)[0]


@pytest.mark.parametrize(("target", "average"), [("y", "binary"), ("tier", "macro")])
def test_classification_metrics_match_scikit_learn(pretrained_model, target, average):
    frame = TEST.assign(y=TEST["a"] > 0.6)
    scores = {"f1_score": f1_score, "precision": precision_score, "recall": recall_score}
    finetuned_model = finetune_model(
        pretrained_model, frame, target=target, metrics=[*scores, "accuracy"], **LONG_TRAINING
    )
    result, predicted = (
        finetuned_model.evaluate(frame, verbose=False)[0],
        finetuned_model.predict(frame)[f"{target}_prediction"],
    )
    assert result["test_accuracy"] == pytest.approx((predicted == frame[target]).mean())
    for name, score in scores.items():
        assert result[f"test_{name}"] == pytest.approx(score(frame[target], predicted, average=average))


def test_head_is_initialized_to_the_baseline_prediction(pretrained_model):
    rare = pretrained_model.create_finetune_model(
        "classification", train=make_frame(400).assign(y=np.arange(400) % 20 == 0)
    )
    np.testing.assert_allclose(rare.predict(TEST)["y_True_probability"], 0.05, atol=0.003)
    bounded = pretrained_model.create_finetune_model(
        "regression", train=make_frame(), target="price", target_range=(0, 1e6)
    )
    np.testing.assert_allclose(bounded.predict(TEST)["price_prediction"], make_frame()["price"].mean(), rtol=0.02)
    constant = finetune_model(pretrained_model, make_frame().assign(price=7.3), "regression", target="price")
    np.testing.assert_allclose(constant.predict(TEST)["price_prediction"], 7.3, rtol=1e-6)


def test_custom_metric_receives_its_parameters(pretrained_model):
    def return_constant(predicted, labels, value):
        return torch.tensor(value)

    finetuned_model = finetune_model(pretrained_model, metrics=[return_constant], metrics_params=[{"value": 0.25}])
    assert finetuned_model.evaluate(TEST, verbose=False)[0]["test_return_constant"] == 0.25


@pytest.mark.parametrize("method", ["core", "vime"])
def test_beta_reduces_the_consistency_loss(pretrained_model, method):
    def train_model(beta):
        finetuned_model = finetune_model(
            pretrained_model, unlabeled=make_frame(300, 3), consistency=ConsistencyConfig(method, beta), **LONG_TRAINING
        )
        return finetuned_model.model.history[-1]["train_consistency_loss"]

    assert train_model(10) < train_model(0) / 2


def test_rows_with_missing_targets_are_unlabeled_and_fit_the_preprocessor():
    labeled, unlabeled = make_frame(60), make_frame(100, 1).assign(a=lambda frame: frame["a"] + 5)
    separate_model, combined_model = (
        build_model(SemiSupervisedConfig("classification", encoder_config=make_mlp_config()), {"validation_split": 0})
        for _ in range(2)
    )
    separate_model.fit(labeled, unlabeled=unlabeled.drop(columns="y"))
    combined_model.fit(pd.concat([labeled, unlabeled.assign(y=None)]))
    assert separate_model.predict(TEST).equals(combined_model.predict(TEST))
    assert list(separate_model.predict(TEST)) == ["y_no_probability", "y_yes_probability", "y_prediction"]
    assert separate_model.datamodule.table.values[:, 0].mean() == pytest.approx(0, abs=1e-5)


def test_augmentation_alone_changes_the_training_rows():
    def train_model(probability):
        model = build_model(
            SemiSupervisedConfig(
                "classification",
                encoder_config=make_mlp_config(),
                augmentation=KnockoffConfig(swap_probability=probability),
            )
        )
        model.fit(make_frame())
        assert model.config.consistency is None
        return copy_state_dict(model.model.members)

    baseline_model = build_model(
        SemiSupervisedConfig("classification", encoder_config=make_mlp_config(), consistency=None)
    )
    baseline_model.fit(make_frame())
    expected = copy_state_dict(baseline_model.model.members)
    assert are_state_dicts_equal(train_model(0), expected)
    assert not are_state_dicts_equal(train_model(0.5), expected)


def test_finetuning_reuses_the_fitted_sampler():
    model = pretrain_model(COREConfig(encoder_config=make_mlp_config(), knockoffs="conditional"))
    model.save_model("core", inference_only=True)
    finetuned_model = finetune_model(TabularModel.load_model("core"), augmentation="conditional")
    expected = copy_state_dict(model.model.corruption_source)
    assert expected and are_state_dicts_equal(copy_state_dict(finetuned_model.model.corruption_source), expected)


def test_augmentation_as_a_batch_function():
    model = pretrain_model()
    batch = model.datamodule.train_dataset[:100] | {"target": torch.arange(100)}
    before = batch["continuous"].clone()
    augmented = model.knockoff_augmentation(KnockoffConfig(swap_probability=0.5))(batch)
    assert {key: (v.shape, v.dtype) for key, v in augmented.items()} == {
        key: (v.shape, v.dtype) for key, v in batch.items()
    }
    assert 0.3 < (augmented["continuous"][:, 0] != before[:, 0]).float().mean() < 0.7
    assert torch.equal(batch["continuous"][:, 0], before[:, 0]) and augmented["target"] is batch["target"]


def test_no_member_trains_on_its_own_fold():
    frame = make_frame(90).assign(y=np.random.default_rng(0).integers(0, 2, 90))
    model = build_model(
        SemiSupervisedConfig("classification", consistency=None, folds=3, learning_rate=0.003), max_epochs=40
    )
    model.fit(frame)
    oof_predictions = model.predict_out_of_fold()
    assert oof_predictions.index.equals(frame.index)
    assert (
        (oof_predictions["y_prediction"] == frame["y"]).mean()
        < 0.65
        < 0.85
        < (model.predict(frame)["y_prediction"] == frame["y"]).mean()
    )
    assert model.model.history[-1]["valid_accuracy"] == pytest.approx(
        (oof_predictions["y_prediction"] == frame["y"]).mean()
    )


class InterruptingCallback(pl.Callback):
    def on_train_batch_start(self, trainer, module, batch, index):
        if (trainer.current_epoch, index) == (2, 1):
            raise RuntimeError("simulated failure")


def test_resuming_gives_the_uninterrupted_model():
    def build_core_model():
        config = COREConfig(encoder_config=make_mlp_config(dropout=0.2))
        return build_model(config, max_epochs=4, checkpoints="valid_loss", checkpoints_kwargs={"save_last": True})

    interrupted, resumed, uninterrupted = build_core_model(), build_core_model(), build_core_model()
    with pytest.raises(RuntimeError, match="simulated failure"):
        interrupted.pretrain(make_frame(), callbacks=[InterruptingCallback()])
    resumed.pretrain(make_frame(), ckpt_path="saved_models/last.ckpt")
    uninterrupted.pretrain(make_frame())
    assert are_state_dicts_equal(copy_state_dict(resumed.model), copy_state_dict(uninterrupted.model))
    assert resumed.model.history == uninterrupted.model.history


class DivergingCallback(pl.Callback):
    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 1:
            trainer.optimizers[0].param_groups[0]["lr"] = 1e30


def test_divergence_raises_and_keeps_the_last_finite_checkpoint():
    model = build_model(
        VIMEConfig(encoder_config=make_mlp_config()),
        max_epochs=5,
        checkpoints="valid_loss",
        checkpoints_kwargs={"save_last": True},
    )
    with pytest.raises(FloatingPointError, match=r"epoch 1.*learning rate.*last good checkpoint"):
        model.pretrain(make_frame(), callbacks=[DivergingCallback()])
    saved = [torch.load(path) for path in Path("saved_models").iterdir()]
    assert saved and all(value.isfinite().all() for each in saved for value in each["state_dict"].values())


def test_only_checkpoints_are_written_and_a_read_only_directory_works(tmp_path):
    finetune_model(pretrain_model()).evaluate(TEST, verbose=False)
    assert not list(tmp_path.iterdir())
    (tmp_path / "file").touch()  # Creating a directory below a file fails even for root.
    with pytest.warns(UserWarning, match="read-only"):
        model = pretrain_model(checkpoints="valid_loss", load_best=True, checkpoints_path="file/saved_models")
    assert os.path.exists(model.trainer.checkpoint_callback.best_model_path)


def test_mixed_precision():
    model = pretrain_model(COREConfig(knockoffs="conditional"), precision="bf16-mixed", gradient_clip_val=1.0)
    assert (
        finetune_model(model, consistency="vime", augmentation="gaussian")
        .predict(TEST)["y_yes_probability"]
        .between(0, 1)
        .all()
    )


def test_train_sampler_indexes_rows_of_the_input_frame(pretrained_model):
    frame = make_frame().assign(y=lambda frame: frame["y"].mask(frame.index % 7 == 0))
    sampler = np.flatnonzero(frame["a"] > 0).tolist()
    data = pretrained_model.create_finetune_model("classification", train=frame, train_sampler=sampler).datamodule
    sampled_values = torch.cat([batch["continuous"][:, 0] for batch in data.train_dataloader()])
    allowed = data.prepare_inference_dataloader(frame.iloc[sampler]).dataset.rows.values[:, 0]
    assert len(sampled_values) == len(sampler) and torch.isin(sampled_values, allowed).all()
