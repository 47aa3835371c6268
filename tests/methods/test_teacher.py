"""Fine-tuning's defaults for few labels, and weights and groups in `TabularModel`."""

import pickle

import numpy as np
import pytest
import torch
from helpers import build_model, finetune_model, make_frame, make_mlp_config, pretrain_model
from pytorch_tabular import TabularModel

from pt_core_plugin import SemiSupervisedConfig, VIMEConfig

TEST = make_frame(300, 9)


@pytest.fixture(scope="module")
def default_model():
    return pretrain_model(VIMEConfig(), make_frame(400))


def test_default_finetuning_distills_a_teacher_in_folds_and_continues_after_loading(default_model):
    finetuned_model = finetune_model(default_model, task="regression", target="price", frame=make_frame(60, 1))
    assert finetuned_model.config.folds == 5 and "train_teacher_loss" in finetuned_model.model.history[0]
    assert np.corrcoef(finetuned_model.predict(TEST)["price_prediction"], TEST["price"])[0, 1] > 0.9
    finetuned_model.save_model("model")
    loaded = TabularModel.load_model("model")
    for model in (finetuned_model, loaded):
        model.finetune(max_epochs=1)
    assert loaded.predict(TEST).equals(finetuned_model.predict(TEST))
    transfer_row = finetuned_model.model.objective.distillation_targets.rows.values[0]
    assert transfer_row.numpy().tobytes() not in pickle.dumps(finetuned_model.inference_only_copy())


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"validation": TEST}, (True, 1)),
        ({"loss": torch.nn.CrossEntropyLoss()}, (False, 5)),
        ({"target": ["y", "tier"]}, (False, 5)),
        ({"teacher": False}, (False, 5)),
    ],
)
def test_explicit_arguments_override_the_teacher_and_fold_defaults(default_model, settings, expected):
    config = default_model.create_finetune_model("classification", train=make_frame(40, 1), **settings).config
    assert (config.teacher, config.folds) == expected


@pytest.mark.parametrize("folds", [1, 4])
def test_group_is_never_split_between_training_and_validation(folds):
    frame = make_frame().assign(shop=np.arange(160) % 8)
    model = build_model(
        SemiSupervisedConfig("classification", encoder_config=make_mlp_config(), consistency=None, folds=folds)
    )
    model.fit(frame, groups="shop")
    train = model.datamodule.train_dataset
    if folds > 1:
        assert (frame.assign(fold=train.fold).groupby("shop")["fold"].nunique() == 1).all()
    else:
        assert set(train.data["shop"]).isdisjoint(model.datamodule.validation_dataset.data["shop"])


def test_sample_weights_resolve_conflicting_labels(pretrained_model):
    frame, is_wrong = make_frame(200, 1), np.arange(200) % 3 > 0
    frame["price"] = frame["price"].mask(is_wrong, 2e5 - frame["price"])
    finetuned_model = finetune_model(
        pretrained_model, frame, "regression", target="price", sample_weight=~is_wrong, learning_rate=0.02
    )
    assert np.corrcoef(finetuned_model.predict(TEST)["price_prediction"], TEST["price"])[0, 1] > 0.7


def test_first_epoch_preserves_the_teacher_initialization(default_model):
    finetuned_model = default_model.create_finetune_model(
        "regression", train=make_frame(100, 1), target="price", learning_rate=1e-3
    )

    def compute_relative_error():
        return (finetuned_model.predict(TEST)["price_prediction"] - TEST["price"]).std() / TEST["price"].std()

    initial_error = compute_relative_error()
    finetuned_model.finetune(max_epochs=1)
    assert compute_relative_error() < min(1.1 * initial_error, 0.6)
    assert all(member.head.layers[-1].weight.norm() < 10 for member in finetuned_model.model.members)


def test_feature_gates_are_valid_if_no_split_reduces_impurity():
    frame = make_frame(40)[["a", "b", "y"]].assign(
        a=[0.0, 1.0] * 20, b=[0.0, 1.0] * 20, y=["no", "no", "yes", "yes"] * 10
    )
    config = SemiSupervisedConfig("classification", consistency=None, weigh_columns=True)
    model = build_model(config, {"continuous_cols": ["a", "b"], "categorical_cols": [], "validation_split": 0})
    model.fit(frame)
    np.testing.assert_allclose(model.predict(frame)["y_yes_probability"], 0.5, atol=0.1)
