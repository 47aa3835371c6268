"""Every documented workflow, on the accelerator that `DEVICE` names. `test_accelerators.py` runs this file."""

import os
import pickle
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import pytorch_lightning as pl
import torch
from helpers import (
    CATEGORICAL,
    CONTINUOUS,
    PRETEXTS,
    build_model,
    finetune_model,
    make_configs,
    make_frame,
    make_mlp_config,
    make_trainer_config,
    pretrain_model,
)
from pytorch_tabular import DeepFeatureExtractor, TabularModel, TabularModelTuner, models
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

import pt_core_plugin as plugin
from pt_core_plugin import COREConfig, SemiSupervisedConfig, VIMEConfig

DEVICE = os.environ["DEVICE"]
DEVICE_SETTINGS = {"accelerator": "gpu" if DEVICE == "cuda" else DEVICE, "devices": 1, "max_epochs": 1}
FRAME, TEST = make_frame(40), make_frame(20, 9)


def has_no_device_tensors(serialized):
    return b"rebuild_device_tensor" not in serialized and b"cuda:0" not in serialized


def is_portable(model):
    model.save_model("model")
    model.save_model_for_inference("model/network.pt")
    return all(map(has_no_device_tensors, [pickle.dumps(model), *map(Path.read_bytes, Path("model").iterdir())]))


@pytest.fixture(scope="module")
def core_model():
    return pretrain_model(COREConfig(encoder_config=make_mlp_config(), knockoffs="gaussian"), FRAME, **DEVICE_SETTINGS)


@pytest.mark.parametrize(
    "config",
    [
        *(config() for config in PRETEXTS),
        COREConfig(knockoffs="conditional", columns_per_row=None),
        VIMEConfig(make_mlp_config(use_batch_norm=True), knockoffs="conditional"),
        COREConfig(models.FTTransformerConfig("backbone", num_attn_blocks=1, num_heads=2), knockoffs="gaussian"),
    ],
    ids=lambda config: type(config).__name__,
)
def test_pretraining_report_and_continued_training(config):
    device_types, model = set(), build_model(config, **DEVICE_SETTINGS)
    callback = pl.callbacks.LambdaCallback(
        on_train_batch_start=lambda _, module, *__: device_types.add(module.device.type)
    )
    model.pretrain(FRAME, callbacks=[callback])
    assert device_types == {DEVICE} and np.isfinite(plugin.pretraining_report(model, TEST).losses).all(axis=None)
    model.train(model.model, model.datamodule)
    assert np.isfinite(model.evaluate(TEST, verbose=False)[0]["test_loss"]) and is_portable(model)


@pytest.mark.parametrize("consistency", [None, "core", "vime", "pseudo_label"])
def test_finetuning_inference_and_saving(core_model, consistency):
    settings = {"unlabeled": FRAME, "augmentation": "gaussian", "consistency": consistency, "folds": 2}
    trainer_config = make_trainer_config(**DEVICE_SETTINGS, checkpoints="valid_loss", load_best=True)
    finetuned_model = finetune_model(core_model, FRAME, trainer_config=trainer_config, **settings)
    finetuned_model.finetune(freeze_backbone=True)
    predictions = finetuned_model.predict(TEST)
    assert finetuned_model.evaluate(TEST, verbose=False) and len(finetuned_model.predict_out_of_fold()) == len(FRAME)
    assert finetuned_model.explain(TEST, baselines="b|10").shape == (len(TEST), 5) and is_portable(finetuned_model)
    assert TabularModel.load_model("model").predict(TEST).equals(predictions)
    device_model = TabularModel.load_model("model", map_location=DEVICE)
    np.testing.assert_allclose(device_model.predict(TEST).iloc[:, 0], predictions.iloc[:, 0], atol=1e-4)
    assert device_model.explain(TEST, baselines="b|10").shape == (len(TEST), 5)


def test_fine_tuning_with_a_teacher():
    finetuned_model = finetune_model(pretrain_model(VIMEConfig(), FRAME, **DEVICE_SETTINGS), FRAME)
    assert np.isfinite(finetuned_model.model.history[-1]["train_teacher_loss"]) and is_portable(finetuned_model)


def test_regression_with_bounds_and_mixed_precision():
    config = SemiSupervisedConfig("regression", encoder_config=make_mlp_config(), target_range=[(0, 2e5)])
    model = build_model(config, {"target": ["price"]}, **DEVICE_SETTINGS, precision="bf16-mixed")
    model.fit(FRAME, unlabeled=TEST)
    assert model.predict(TEST)["price_prediction"].between(0, 2e5).all()
    with _disable_current_modes():  # The tracer cannot run under the simulation.
        model.save_model_for_inference("model.onnx", kind="onnx")
    assert onnxruntime.InferenceSession("model.onnx").get_outputs()


def test_finding_a_learning_rate(core_model):
    finetuned_model = finetune_model(
        core_model, FRAME, consistency="core", trainer_config=make_trainer_config(**DEVICE_SETTINGS, auto_lr_find=True)
    )
    learning_rate, _ = finetuned_model.find_learning_rate(
        finetuned_model.model, finetuned_model.datamodule, num_training=25, plot=False
    )
    assert learning_rate > 0 and is_portable(finetuned_model)


def test_tuning_cross_validation_and_bagging(core_model):
    configs = make_configs(COREConfig(encoder_config=make_mlp_config()), **DEVICE_SETTINGS)
    result = TabularModelTuner(**configs).tune(FRAME, {"model_config__seed": [1, 2]}, "loss", "min", "grid_search")
    assert len(result.trials_df) == 2 and is_portable(result.best_model)
    finetuned_model = finetune_model(core_model, FRAME)
    assert len(finetuned_model.cross_validate(2, FRAME, verbose=False)[0]) == 2
    assert len(finetuned_model.bagging_predict(2, FRAME, TEST)) == len(
        DeepFeatureExtractor(finetuned_model).fit_transform(TEST)
    )
    search = {"search_space": {"model_config__alpha": [0.1]}, "finetune": {"task": "classification"}, "cv": 2}
    assert plugin.tune_pretraining(**configs, unlabeled=FRAME, train=FRAME, **search).best_score > 0


def test_resuming_and_a_failed_run():
    def raise_error(*_):
        raise RuntimeError("simulated failure")

    model = build_model(
        VIMEConfig(make_mlp_config()),
        **DEVICE_SETTINGS,
        checkpoints="valid_loss",
        checkpoints_kwargs={"save_last": True},
    )
    model.pretrain(FRAME)
    model.pretrain(FRAME, max_epochs=2, ckpt_path="saved_models/last.ckpt")
    with pytest.raises(RuntimeError, match="simulated failure"):
        model.train(model.model, model.datamodule, [pl.callbacks.LambdaCallback(on_train_batch_end=raise_error)])
    assert len(model.model.history) == 2 and is_portable(model)


def test_augmenting_a_batch_on_the_device(core_model):
    batch = {name: values.to(DEVICE) for name, values in core_model.datamodule.train_dataset[:8].items()}
    assert core_model.knockoff_augmentation("gaussian")(batch)["continuous"].device.type == DEVICE and is_portable(
        core_model
    )


def test_estimators():
    settings = {"effort": 0.1, "accelerator": DEVICE_SETTINGS["accelerator"], "progress": False}
    X, y = FRAME[CONTINUOUS + CATEGORICAL], FRAME["y"].where(FRAME.index < 20)
    classifier = plugin.SemiSupervisedClassifier(folds=2, **settings).fit(X, y)
    encoder = plugin.SelfSupervisedEncoder(**settings).fit(X)
    assert len(classifier.predict(X)) == len(encoder.transform(X))
    assert "fine-tuned" in classifier.summary_.index
    assert has_no_device_tensors(pickle.dumps((classifier, encoder, classifier.distill(X))))


@pytest.mark.parametrize("sampler", ["gaussian", "conditional", "ddlk"])
def test_knockoffs(sampler):
    frame = make_frame(100)[["a", "colour"]]
    knockoffs = plugin.Knockoffs(sampler, 0, device=DEVICE).fit(frame)
    assert knockoffs.sample(frame)["a"].isin(frame["a"]).all() and len(knockoffs.diagnose(frame)) == 3
    assert has_no_device_tensors(pickle.dumps(knockoffs))


class StepRecorder(TorchDispatchMode):
    """Records the operators on the device with their shapes, and those that make the host wait, for each step."""

    def __init__(self):
        super().__init__()
        self.steps = [[]]

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        tensors = [leaf for leaf in tree_leaves((args, kwargs, result)) if torch.is_tensor(leaf)]
        if any(tensor.device.type == DEVICE for tensor in tensors):
            is_transfer = any(tensor.is_cpu and (tensor.ndim or tensor is result) for tensor in tensors)
            is_mask_index = "index" in str(operator) and any(tensor.dtype == torch.bool for tensor in tensors)
            has_dynamic_shape = torch.Tag.dynamic_output_shape in operator.tags and "index" not in str(operator)
            reads_values = torch.Tag.data_dependent_output in operator.tags
            is_synchronizing = is_transfer or is_mask_index or has_dynamic_shape or reads_values
            self.steps[-1].append((str(operator), [tensor.shape for tensor in tensors], is_synchronizing))
        return result


def assert_static_steps(train):
    """Compares the third and fourth steps, which belong to one epoch and have full batches."""
    with StepRecorder() as recorder, register_optimizer_step_post_hook(lambda *_: recorder.steps.append([])):
        train()
    third, fourth = recorder.steps[2:4]
    assert len(third) > 50 and third == fourth
    assert not [name for name, _, is_synchronizing in third if is_synchronizing]


def test_the_step_check_detects_synchronization():
    parameter = torch.nn.Parameter(torch.ones(3).to(DEVICE))
    for synchronize in (lambda x: x.sum().item(), torch.Tensor.cpu, torch.nonzero, lambda x: x[x > 0]):
        with StepRecorder() as recorder:
            synchronize(parameter)
        assert any(is_synchronizing for *_, is_synchronizing in recorder.steps[0])


WIDE_FRAME = make_frame(80).assign(kind=list("abcd") * 20)
STEP_SETTINGS = DEVICE_SETTINGS | {"data": {"categorical_cols": [*CATEGORICAL, "kind"]}, "batch_size": 8}


@pytest.mark.parametrize("config_class", PRETEXTS)
def test_pretraining_steps_are_static_and_never_synchronize(config_class):
    assert_static_steps(lambda: build_model(config_class(), **STEP_SETTINGS).pretrain(WIDE_FRAME[:44]))


@pytest.mark.parametrize("consistency", [None, "core", "vime", "pseudo_label"])
def test_finetuning_steps_are_static_and_never_synchronize(consistency):
    model = pretrain_model(VIMEConfig(), WIDE_FRAME[:10], **STEP_SETTINGS)
    settings = {
        "consistency": consistency,
        "teacher": consistency is None,
        "unlabeled": WIDE_FRAME if consistency else None,
    }
    assert_static_steps(model.create_finetune_model("classification", train=WIDE_FRAME[:42], **settings).finetune)


def test_steps_of_the_plain_loop_are_static_and_never_synchronize():
    encoder = plugin.SelfSupervisedEncoder(effort=0.015, accelerator=DEVICE_SETTINGS["accelerator"])
    assert_static_steps(lambda: encoder.fit(make_frame(1300)[CONTINUOUS + CATEGORICAL]))
