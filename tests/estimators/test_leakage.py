"""Leakage between folds, and of training rows into a fitted estimator."""

import numpy as np
import pandas as pd
import pytest
from helpers import make_frame
from pytorch_lightning.callbacks import LambdaCallback
from scipy.spatial.distance import cdist
from sklearn.metrics import log_loss
from synthetic import (
    finetune_default_encoder,
    fit_classifier,
    fit_regressor,
    keep_first_labels,
    make_gaussian_frame,
    pretrain_default_encoder,
)

from pt_core_plugin.data.frames import FrameSubset

NEW_ROWS = make_gaussian_frame(800, 5, seed=1)
NEW_LABELS = np.random.default_rng(2).integers(0, 2, 800)


def make_grouped_frame(noise_scale):
    """Returns 50 groups of four rows. Each group has a random label."""
    random, groups = np.random.default_rng(0), np.arange(200) // 4
    frame = pd.DataFrame(random.normal(size=(50, 5))[groups] + noise_scale * random.normal(size=(200, 5)))
    return frame.add_prefix("x").assign(y=random.integers(0, 2, 50)[groups], shop=groups)


@pytest.mark.parametrize(
    ("noise_scale", "settings"),
    [
        (0.2, {"groups": "shop", "folds": 1}),
        (0.2, {"groups": "shop", "validation": NEW_ROWS.assign(y=NEW_LABELS)}),
        (0, {}),
        (0, {"folds": 1}),
    ],
)
def test_teacher_is_not_overconfident_on_new_groups(noise_scale, settings):
    model = finetune_default_encoder(NEW_ROWS, "classification", make_grouped_frame(noise_scale), **settings)
    assert log_loss(NEW_LABELS, model.predict(NEW_ROWS)["y_1_probability"]) < 0.8


@pytest.mark.parametrize("is_given_to_cross_validate", [True, False])
def test_cross_validate_keeps_groups_together(is_given_to_cross_validate):
    train, groups = make_grouped_frame(0.05).sample(frac=1, random_state=0), {"groups": "shop"}
    model = pretrain_default_encoder(NEW_ROWS).create_finetune_model(
        "classification", train=train, folds=2, **({} if is_given_to_cross_validate else groups)
    )
    losses, _ = model.cross_validate(2, train, "loss", verbose=False, **(groups if is_given_to_cross_validate else {}))
    assert 0.6 < np.mean(losses) < 0.9


@pytest.mark.parametrize("arguments", [{}, {"groups": np.arange(200)}])
def test_duplicate_rows_do_not_inflate_the_summary(arguments):
    X = make_grouped_frame(0).astype({"shop": "category"})
    y = X.pop("y")
    assert fit_classifier(X, y, **arguments).summary_.loc["blend", "accuracy"] < 0.7
    summary = fit_regressor(X, y, **arguments).summary_
    assert summary.loc["blend", "rmse"] > 0.9 * summary.loc["constant", "rmse"]


@pytest.mark.parametrize("label_count", [200, 400])
@pytest.mark.parametrize("noise", [0, 0.1])
def test_equal_rows_of_a_discrete_table_are_not_treated_as_copies(label_count, noise):
    random = np.random.default_rng(0)
    cities = random.integers(0, 15, 400)
    X = pd.DataFrame({"city": pd.Categorical(cities), "is_member": random.random(400) < 0.5})
    y = (cities % 2 == 1) ^ (random.random(400) < noise)
    assert fit_classifier(X, keep_first_labels(y, label_count)).score(X, cities % 2 == 1) > 0.95


@pytest.mark.parametrize(("row_count", "copy_count"), [(60, 4), (30, 10), (20, 1), (3, 20)])
def test_no_stored_point_is_a_training_row(row_count, copy_count):
    X = pd.concat([make_gaussian_frame(row_count, 6)] * copy_count, ignore_index=True)
    label_count = max(len(X) // 3, 15)
    for model in (fit_classifier(X, keep_first_labels(X.x0 > 0, label_count)), fit_regressor(X, X.x0)):
        features, _ = model._predict_outputs(FrameSubset.from_frame(X))
        row_arrays = [*features.arrays.values(), np.hstack([features["pca"], 0.7 * features["residuals"]])]
        components = [*model._ensemble.learners.values(), getattr(model, "_calibrator", model)]
        stored = [value for component in components for value in vars(component).values() if np.ndim(value) == 2]
        pairs = [(points, rows) for points in stored for rows in row_arrays if points.shape[1] == rows.shape[1]]
        assert pairs and all(cdist(points, rows).min() > 0.01 * rows.std() for points, rows in pairs)


@pytest.mark.parametrize("folds", [1, 2])
def test_cross_validate_does_not_validate_on_the_scored_fold(pretrained_model, folds):
    train = make_frame(80, 1).assign(shop=np.arange(80) // 4)
    train.loc[0, "y"] = "rare"
    splits = []
    recorder = LambdaCallback(on_train_end=lambda trainer, _: splits.append(trainer.datamodule))
    model = pretrained_model.create_finetune_model("classification", train=train, groups="shop", folds=folds)
    _, predictions = model.cross_validate(2, train, return_oof=True, verbose=False, callbacks=[recorder])
    for datamodule, scored in zip(splits, predictions, strict=True):
        training_shops = set(datamodule.train_dataset.data["shop"])
        validation_shops = set(datamodule.validation_dataset.data["shop"])
        assert (training_shops | validation_shops).isdisjoint(train["shop"][scored.index])
        assert folds > 1 or training_shops.isdisjoint(validation_shops)
        assert "y_rare_probability" in scored


def test_cross_validate_keeps_duplicate_rows_together():
    train = make_grouped_frame(0).sample(frac=1, random_state=0)
    model = pretrain_default_encoder(NEW_ROWS).create_finetune_model("classification", train=train, teacher=False)
    _, predictions = model.cross_validate(2, train, return_oof=True, verbose=False)
    first_shops, second_shops = (set(train["shop"][scored.index]) for scored in predictions)
    assert first_shops.isdisjoint(second_shops)
