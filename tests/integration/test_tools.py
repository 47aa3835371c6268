import copy
import json
import re
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import pytorch_lightning as pl
import torch
from helpers import (
    are_state_dicts_equal,
    build_model,
    copy_state_dict,
    finetune_model,
    make_configs,
    make_frame,
    make_mlp_config,
    make_trainer_config,
    pretrain_model,
)
from omegaconf import OmegaConf
from pytorch_tabular import (
    CategoricalEmbeddingTransformer,
    DeepFeatureExtractor,
    TabularModel,
    TabularModelTuner,
    models,
)
from pytorch_tabular.config import ExperimentConfig
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from pt_core_plugin import COREConfig, SemiSupervisedConfig, VIMEConfig, tune_pretraining

TEST_FRAME = make_frame(40, 9).set_axis([7, 7, *range(100, 62, -1)])


class InitialWeightsRecorder(pl.Callback):
    def __init__(self):
        self.state_dicts = []

    def on_train_start(self, trainer, module):
        self.state_dicts.append(copy_state_dict(module.backbone))


def test_tuner_sets_nested_fields_and_scales_validation_once():
    configs = make_configs(COREConfig(encoder_config=make_mlp_config()))
    before = copy.deepcopy(configs)
    search_space = {
        "model_config.encoder_config__layers": ["4", "12"],
        "model_config__knockoffs__sampler": ["gaussian"],
        "model_config__alpha": [0.5],
    }
    with pytest.warns(UserWarning, match="tune_pretraining"):
        result = TabularModelTuner(**configs).tune(
            make_frame(), search_space, "loss", "min", "grid_search", progress_bar=False
        )
    best_model = result.best_model
    assert result.trials_df["loss"].nunique() == 2 and configs == before
    assert best_model.embed(TEST_FRAME).shape[1] == int(result.best_params["model_config.encoder_config__layers"])
    assert best_model.config.alpha == 0.5 and best_model.config.knockoffs.sampler == "gaussian"
    assert result.best_score == pytest.approx(best_model.model.history[-1]["valid_loss"])
    with pytest.raises(ValueError, match="alpah"):
        TabularModelTuner(**configs).tune(make_frame(), {"model_config__alpah": [1]}, "loss", "min", "grid_search")


def test_tuner_on_a_semi_supervised_model():
    tuner = TabularModelTuner(
        **make_configs(SemiSupervisedConfig("classification", encoder_config=make_mlp_config(), learning_rate=0.05))
    )
    search_space = {"model_config.consistency__beta": [0.0, 100.0]}
    result = tuner.tune(
        make_frame(), search_space, "loss", "min", "grid_search", progress_bar=False, unlabeled=make_frame(seed=1)
    )
    assert result.trials_df["loss"].nunique() == 2
    assert result.best_params["model_config.consistency__beta"] == 0


def test_tuner_configures_the_default_encoder_and_passes_unlabeled_rows_to_folds():
    search_space = {"model_config__embedding_dropout": [0.0, 0.5], "model_config.encoder_config__layers": ["4", "8"]}
    result = TabularModelTuner(**make_configs(VIMEConfig())).tune(
        make_frame(), search_space, "loss", "min", "grid_search"
    )
    assert result.trials_df["loss"].nunique() == 4
    row_counts = []
    recorder = pl.callbacks.LambdaCallback(
        on_train_end=lambda trainer, _: row_counts.append(
            len(trainer.datamodule.table) + len(trainer.datamodule.held_out_dataset)
        )
    )
    tuner = TabularModelTuner(**make_configs(SemiSupervisedConfig("classification", encoder_config=make_mlp_config())))
    settings = {"cv": 2, "cv_kwargs": {"callbacks": [recorder]}, "unlabeled": make_frame(100)}
    tuner.tune(make_frame(60), {"model_config__learning_rate": [0.01]}, "loss", "min", "grid_search", **settings)
    assert row_counts == [130, 130]


def test_test_time_augmentation_applies_to_every_member_and_leaks_no_hook(pretrained_model):
    finetuned_model = finetune_model(pretrained_model, folds=2)
    finetuned_model.model.members[0].head.layers[-1].weight.data.zero_()
    unaugmented = finetuned_model.predict(TEST_FRAME)["y_yes_probability"]
    assert not np.allclose(
        finetuned_model.predict(TEST_FRAME, test_time_augmentation=True, alpha_tta=5)["yes_probability"],
        unaugmented,
        atol=1e-5,
    )
    multi_target_model = finetune_model(pretrained_model, target=["y", "tier"])
    before = multi_target_model.predict(TEST_FRAME)
    with pytest.raises(ValueError, match="several"):
        multi_target_model.predict(TEST_FRAME, test_time_augmentation=True)
    assert multi_target_model.predict(TEST_FRAME).equals(before)


def test_cross_validating_a_frozen_encoder(pretrained_model, finetuned_model):
    final_state_dicts = []
    recorder = pl.callbacks.LambdaCallback(
        on_train_end=lambda _, module: final_state_dicts.append(copy_state_dict(module.backbone))
    )
    finetuned_model.cross_validate(
        2, make_frame(60), None, False, None, False, freeze_backbone=True, seed=1, callbacks=[recorder]
    )
    assert len(final_state_dicts) == 2 and all(
        are_state_dicts_equal(state_dict, copy_state_dict(pretrained_model.model.encoder))
        for state_dict in final_state_dicts
    )


def test_tuning_pretraining_on_labels():
    result = tune_pretraining(
        **make_configs(COREConfig(encoder_config=make_mlp_config(), learning_rate=0.02)),
        unlabeled=make_frame(),
        train=make_frame(60, 1),
        search_space={"model_config__alpha": [0.0, 100.0]},
        finetune={"task": "classification"},
        cv=2,
    )
    assert result.trials_df["score"].nunique() == 2 and result.best_score == result.trials_df["score"].min()
    assert result.best_model.config.alpha == result.best_params["model_config__alpha"]


def test_feature_extractor_keeps_rows_aligned(pretrained_model, finetuned_model):
    for model in (pretrained_model, finetuned_model):
        features = DeepFeatureExtractor(model).fit_transform(TEST_FRAME)
        assert features.index.equals(TEST_FRAME.index)
        np.testing.assert_array_equal(features, model.embed(TEST_FRAME))


def test_categorical_embedding_transformer(finetuned_model):
    encoded = CategoricalEmbeddingTransformer(finetuned_model).transform(
        pd.DataFrame({"colour": ["red"], "grade": [1]})
    )
    category_index = finetuned_model.datamodule.preprocessor.categories[0].index("red")
    assert (
        encoded["colour_embed_dim_0"][0]
        == finetuned_model.model.embedding_layer.cat_embedding_layers[0].weight[category_index, 0]
    )


def test_folds_and_fit_start_from_the_pretrained_weights(pretrained_model):
    finetuned_model = finetune_model(pretrained_model, unlabeled=make_frame(50, 2), consistency="vime")
    recorder = InitialWeightsRecorder()
    before = finetuned_model.predict(TEST_FRAME)
    train = make_frame(60, 1).assign(y=lambda frame: frame["y"].mask(frame.index < 10))
    scores, oof_predictions = finetuned_model.cross_validate(2, train, return_oof=True, callbacks=[recorder])
    bagged = finetuned_model.bagging_predict(2, train, TEST_FRAME, callbacks=[recorder])
    assert len(scores) == 2 and sum(map(len, oof_predictions)) == 50
    assert bagged.index.equals(TEST_FRAME.index) and np.allclose(
        bagged["no_probability"] + bagged["yes_probability"], 1
    )
    assert finetuned_model.predict(TEST_FRAME).equals(before)
    finetuned_model.fit(train, callbacks=[recorder])
    assert len(recorder.state_dicts) == 5 and all(
        are_state_dicts_equal(state_dict, copy_state_dict(pretrained_model.model.encoder))
        for state_dict in recorder.state_dicts
    )


def test_find_learning_rate():
    model = build_model(COREConfig(encoder_config=make_mlp_config()))
    datamodule = model.prepare_dataloader(make_frame())
    learning_rate, curve = model.find_learning_rate(
        model.prepare_model(datamodule), datamodule, num_training=30, plot=False
    )
    assert 0 < learning_rate <= 1 and len(curve) > 10


def test_auto_lr_find_keeps_the_pretrained_weights(pretrained_model):
    finetuned_model = pretrained_model.create_finetune_model(
        "classification", train=make_frame(), trainer_config=make_trainer_config(auto_lr_find=True)
    )
    recorder = InitialWeightsRecorder()
    finetuned_model.finetune(callbacks=[recorder])
    assert are_state_dicts_equal(recorder.state_dicts[-1], copy_state_dict(pretrained_model.model.encoder))
    assert len(finetuned_model.model.history) == 2


def test_evaluate_from_a_checkpoint(pretrained_model):
    finetuned_model = finetune_model(
        pretrained_model,
        trainer_config=make_trainer_config(checkpoints="valid_loss", load_best=True, checkpoints_name="first"),
    )
    expected, path = finetuned_model.evaluate(TEST_FRAME), finetuned_model.trainer.checkpoint_callback.best_model_path
    finetuned_model.finetune()
    assert finetuned_model.evaluate(TEST_FRAME) != expected == finetuned_model.evaluate(TEST_FRAME, ckpt_path=path)


@pytest.mark.parametrize(
    "encoder", [None, models.FTTransformerConfig("backbone", num_attn_blocks=1)], ids=["flat", "tokens"]
)
def test_explain_attributes_to_the_informative_column(encoder):
    frame = make_frame(300).assign(y=lambda frame: frame["grade"] == 2)
    labeled = frame[frame["colour"] != "red"]
    finetuned_model = finetune_model(
        pretrain_model(VIMEConfig(encoder_config=encoder)),
        labeled,
        trainer_config=make_trainer_config(max_epochs=12),
        learning_rate=0.003,
        folds=2,
    )
    data = labeled[labeled["y"]].drop(columns="y")
    attributions = finetuned_model.explain(data, method="IntegratedGradients", baselines="b|50")
    assert attributions.index.equals(data.index) and attributions.mean().idxmax() == "grade"
    assert finetuned_model.explain(data, baselines="b|50").shape == (len(data), 5)


@pytest.mark.parametrize(("task", "target"), [("classification", "y"), ("regression", "price")])
def test_default_attributions_sum_to_the_output_and_need_no_training_rows(pretrained_model, task, target):
    model = finetune_model(pretrained_model, task=task, target=target, learning_rate=0.02)
    attributions, outputs = model.explain(TEST_FRAME), model.predict_logits(TEST_FRAME)
    expected = outputs[:, 0] if task == "regression" else outputs[:, 1] - outputs[:, 0]
    assert (attributions.sum(axis=1) - expected).std() < 0.02 * expected.std()
    model.save_model("model", inference_only=True)
    loaded = TabularModel.load_model("model")
    assert loaded.explain(TEST_FRAME).equals(attributions)
    with pytest.raises(ValueError, match="needs training rows"):
        loaded.explain(TEST_FRAME, baselines="b|10")
    with pytest.raises(ValueError, match=r"regression model|not among the classes"):
        model.explain(TEST_FRAME, target="maybe")


def test_explain_uses_one_class_unless_target_has_one_per_row(pretrained_model, finetuned_model):
    np.testing.assert_allclose(
        finetuned_model.explain(TEST_FRAME, target="no"), -finetuned_model.explain(TEST_FRAME), atol=1e-5
    )
    model = finetune_model(pretrained_model, target="tier", learning_rate=0.02)
    by_class = [model.explain(TEST_FRAME, target=label) for label in range(3)]
    default = model.explain(TEST_FRAME)
    assert default.equals(by_class[2]) and default.attrs["target"] == 2 and default.columns.name == "tier=2"
    assert by_class[0]["a"].corr(TEST_FRAME["a"]) < 0 < by_class[2]["a"].corr(TEST_FRAME["a"])
    expected = [by_class[label].iloc[row] for row, label in enumerate(TEST_FRAME["tier"])]
    np.testing.assert_allclose(model.explain(TEST_FRAME, target=TEST_FRAME["tier"]), expected, atol=1e-5)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("method", ["GradientShap", "DeepLift", "DeepLiftShap", "FeatureAblation", "InputXGradient"])
def test_explain_methods_need_no_baselines(finetuned_model, method):
    assert finetuned_model.explain(TEST_FRAME, method)["a"].corr(TEST_FRAME["a"]) > 0.5


def test_feature_importance_has_one_row_per_column():
    config = VIMEConfig(encoder_config=models.GANDALFConfig("backbone", gflu_stages=1))
    importances = finetune_model(pretrain_model(config)).feature_importance()
    assert list(importances.columns) == ["Features", "importance"]
    assert list(importances.dropna()["Features"]) == ["a", "b", "count", "colour", "grade"]


def test_summary_and_repr(pretrained_model, finetuned_model):
    for model in (pretrained_model, finetuned_model):
        parameter_count = sum(parameter.numel() for parameter in model.model.parameters())
        assert int(re.search(r"(\d+) +Total params", model.ret_summary())[1]) == parameter_count
        assert sum(map(int, re.findall(r"<td>(\d+)</td>", model._repr_html_()))) == parameter_count
        assert json.loads(repr(model).split("config=", 1)[1].rstrip(",\n")) == OmegaConf.to_container(model.config)


def test_tensorboard_logging():
    model = TabularModel(
        **make_configs(COREConfig(encoder_config=make_mlp_config())), experiment_config=ExperimentConfig("logs")
    )
    model.pretrain(make_frame())
    finetune_model(model)
    tags = [set(EventAccumulator(str(path)).Reload().Tags()["scalars"]) for path in Path("logs").rglob("events*")]
    assert any({"train_penalty_loss", "valid_loss"} <= item for item in tags) and any(
        "valid_accuracy" in item for item in tags
    )


@pytest.mark.parametrize("data", [{}, {"categorical_cols": []}], ids=["mixed", "continuous"])
def test_exports_match_the_model(data):
    pretrained_model = pretrain_model(COREConfig(), data=data)
    finetuned_model = finetune_model(pretrained_model)
    batch = next(iter(pretrained_model.datamodule.prepare_inference_dataloader(TEST_FRAME)))
    for model, expected in [
        (pretrained_model, pretrained_model.embed(TEST_FRAME)),
        (finetuned_model, finetuned_model.predict(TEST_FRAME, ret_logits=True).filter(like="logits")),
    ]:
        model.save_model_for_inference("model.pt")
        output = torch.load("model.pt", weights_only=False)(batch)
        np.testing.assert_allclose(
            (output if model is pretrained_model else output["logits"]).detach(), expected, atol=1e-5
        )
        model.save_model_for_inference("model.onnx", kind="onnx")
        session = onnxruntime.InferenceSession("model.onnx")
        inputs = {item.name: batch[item.name].numpy() for item in session.get_inputs()}
        np.testing.assert_allclose(session.run(None, inputs)[0], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda pretrained_model, finetuned_model: pretrained_model.predict(TEST_FRAME), "embed"),
        (lambda pretrained_model, finetuned_model: pretrained_model.explain(TEST_FRAME), "create_finetune_model"),
        (
            lambda pretrained_model, finetuned_model: pretrained_model.cross_validate(2, TEST_FRAME),
            "create_finetune_model",
        ),
        (
            lambda pretrained_model, finetuned_model: pretrained_model.bagging_predict(2, TEST_FRAME, TEST_FRAME),
            "create_finetune_model",
        ),
        (lambda pretrained_model, finetuned_model: pretrained_model.fit(TEST_FRAME), "pretrain"),
        (lambda pretrained_model, finetuned_model: pretrained_model.finetune(), "create_finetune_model"),
        (lambda pretrained_model, finetuned_model: finetuned_model.pretrain(TEST_FRAME), "finetune"),
        (lambda pretrained_model, finetuned_model: finetuned_model.feature_importance(), "explain"),
        (lambda pretrained_model, finetuned_model: build_model(COREConfig()).embed(TEST_FRAME), "pretrain"),
    ],
)
def test_inapplicable_method_raises_error_naming_the_alternative(pretrained_model, finetuned_model, call, message):
    with pytest.raises(ValueError, match=message):
        call(pretrained_model, finetuned_model)
