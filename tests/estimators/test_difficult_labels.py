"""Very few labels, unequal weights, outliers, trends and placeholder rows."""

import warnings

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from helpers import finetune_model, make_frame, pretrain_model
from pytorch_tabular import TabularModel
from sklearn.datasets import load_wine
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, root_mean_squared_error
from sklearn.preprocessing import StandardScaler, scale
from synthetic import (
    SETTINGS,
    finetune_default_encoder,
    fit_classifier,
    fit_regressor,
    keep_first_labels,
    make_gaussian_frame,
    pretrain_default_encoder,
)

from pt_core_plugin import SemiSupervisedClassifier, SemiSupervisedRegressor, VIMEConfig
from pt_core_plugin.data.outliers import clip_target_outliers
from pt_core_plugin.data.weights import truncate_weights

X = make_gaussian_frame(1200)
NOISE = np.random.default_rng(1).normal(size=1200)


def run_raw_onnx(model, frame):
    model.save_model_for_inference("model.onnx", kind="onnx", raw=True)
    session = onnxruntime.InferenceSession("model.onnx")
    return session.run(None, {each.name: frame[each.name].to_numpy(float) for each in session.get_inputs()})[0].ravel()


def predict_in_all_forms(regressor, finetuned_model, train, test):
    """Returns the predictions of the estimator, and of both networks before and after saving and export."""
    predictions = [regressor.predict(test)]
    for model in (regressor.distill(train), finetuned_model):
        model.save_model("model")
        predictions += [each.predict(test).to_numpy().ravel() for each in (model, TabularModel.load_model("model"))]
        predictions.append(run_raw_onnx(model, test))
    return predictions


@pytest.mark.parametrize("label_counts", [(1, 1, 1), (2, 1, 1), (2, 2, 2), (8, 1, 1), (7, 7, 1)])
def test_very_few_labels_match_logistic_regression(label_counts):
    features, classes = load_wine(return_X_y=True)
    is_labeled = pd.Series(classes).groupby(classes).cumcount() < np.array(label_counts)[classes]
    expected = (
        LogisticRegression().fit(scale(features)[is_labeled], classes[is_labeled]).score(scale(features), classes)
    )
    model = fit_classifier(features, pd.Series(classes).where(is_labeled))
    assert model.score(features, classes) > expected - 0.05


def test_regression_on_a_few_labels_is_not_constant():
    assert fit_regressor(X[["x0"]], keep_first_labels(X.x0, 4)).score(X, X.x0) > 0.7


@pytest.mark.filterwarnings("ignore:sample_weight gives")
def test_intervals_cover_with_unequal_weights():
    """Conformal coverage holds on average over label samples. With 300 labels, its standard deviation is about 0.02."""
    coverages = []
    for seed in range(1, 5):
        random = np.random.default_rng(seed)
        y, weights = X.x0 + 0.3 * random.normal(size=1200), random.lognormal(0, 1.5, 1200)
        model = fit_regressor(X, keep_first_labels(y, 300), sample_weight=weights)
        coverages.append(y[300:].between(*model.predict_interval(X[300:], 0.9).T).mean())
    assert np.mean(coverages) > 0.86


@pytest.mark.filterwarnings("ignore:sample_weight gives")
def test_coverage_above_the_effective_sample_size_limit_raises_value_error():
    y = X.x0 + 0.3 * NOISE
    model = fit_regressor(X[:300], y[:300], sample_weight=np.where(X.index[:300] == 0, 300, 1))
    with pytest.raises(ValueError, match=r"sample_weight \(effective sample size 4.0\)"):
        model.predict_interval(X, 0.9)


def test_one_large_weight_does_not_cause_overconfidence():
    y = X.x0 + 0.5 * NOISE > 0
    with pytest.warns(UserWarning, match="effective sample size of 1.7"):
        model = fit_classifier(X, keep_first_labels(y, 300), sample_weight=np.where(X.index == 3, 1000, 1))
    unweighted_loss = log_loss(y[300:], fit_classifier(X, keep_first_labels(y, 300)).predict_proba(X[300:]))
    assert log_loss(y[300:], model.predict_proba(X[300:])) < 1.15 * unweighted_loss
    summary = model.summary_.loc["blend"]
    assert summary["log_loss"] + 2 * summary["log_loss_se"] > unweighted_loss


def test_weight_truncation_solves_its_equation_and_keeps_class_balancing():
    weights = np.random.default_rng(0).lognormal(0, 3, 300)
    truncated = truncate_weights(weights)
    assert truncated.max() == pytest.approx(truncated.sum() / 300**0.5)
    classes = (np.arange(300) < 4).astype(int)
    np.testing.assert_allclose(truncate_weights(1 + 70.0 * classes, classes), 1 + 70.0 * classes)


@pytest.mark.parametrize("errors", [{7: 999_999}, {7: -9999, 20: 10_000}, dict.fromkeys(range(7, 15), 99_999)])
def test_target_outliers_are_reported_and_clipped(errors):
    expected = 100 + 10 * X.x0
    y = keep_first_labels(expected, 200)
    y[list(errors)] = list(errors.values())
    with pytest.warns(UserWarning, match=f"{errors[7]} at index 7"):
        assert np.abs(fit_regressor(X, y).predict(X) - expected).mean() < 3
    with pytest.warns(UserWarning, match=f"{errors[7]} at index 7"):
        model = finetune_default_encoder(X, "regression", X.assign(y=y)[:200], folds=2)
    assert np.abs(model.predict(X)["y_prediction"] - expected).mean() < 4


@pytest.mark.parametrize(
    "sample_targets",
    [
        lambda random: random.lognormal(0, 2, 300),
        lambda random: random.pareto(1.2, 300),
        lambda random: random.lognormal(6, 1.5, 300) * (random.random(300) < 0.1),
        lambda random: random.lognormal(6, 1.5, 300) * (random.random(300) < 0.02),
        lambda random: random.normal(size=300) + 1000 * (np.arange(300) < 10),
        lambda random: random.poisson(0.1, 300).astype(float),
    ],
    ids=["lognormal", "pareto", "zero_inflated", "mostly_zero", "rare_mode", "counts"],
)
def test_heavy_tailed_and_zero_inflated_targets_are_not_clipped(sample_targets):
    samples = [sample_targets(np.random.default_rng(seed)) for seed in range(200)]
    with warnings.catch_warnings(action="ignore"):
        is_clipped = [(clip_target_outliers(y, "y", pd.RangeIndex(300)) != y).any() for y in samples]
    assert np.mean(is_clipped) <= 0.02


def test_strictly_positive_target_is_predicted_as_positive():
    y = np.exp(1.5 * X.x0 + X.x1 + 0.5 * NOISE)
    model = finetune_default_encoder(X, "regression", X.assign(y=y)[:200], non_negative=True, folds=2)
    for predictions in predict_in_all_forms(fit_regressor(X, keep_first_labels(y, 200)), model, X, X):
        assert predictions.min() > 0


def test_non_negative_applies_to_the_untransformed_target():
    y = 100 + 10 * X.x0
    settings = {"non_negative": True, "target_transform": StandardScaler(), "folds": 2}
    model = finetune_default_encoder(X, "regression", X.assign(y=y)[:200], **settings)
    assert root_mean_squared_error(y, model.predict(X)) < 3


def test_large_target_offset_keeps_its_precision():
    y = 1.7e12 + 60 * X.x0
    model = finetune_default_encoder(X, "regression", X.assign(y=y)[:150], folds=2)
    for predictions in predict_in_all_forms(fit_regressor(X, keep_first_labels(y, 150)), model, X, X):
        assert root_mean_squared_error(y, predictions) < 15


@pytest.mark.parametrize("slope", [3, -3])
def test_linear_trend_continues_in_both_directions(slope):
    frame = X.assign(time=np.linspace(-10, 10, 1200))
    y = slope * frame["time"] + frame.x0 + 0.3 * NOISE
    train, test = frame[300:900], frame.iloc[[0, -1]]
    model = finetune_default_encoder(train, "regression", train.assign(y=y)[::3], folds=2)
    for predictions in predict_in_all_forms(
        fit_regressor(train, y[train.index].where(train.index % 3 == 0)), model, train, test
    ):
        np.testing.assert_allclose(predictions, y[test.index], rtol=0.12)


@pytest.mark.parametrize("non_negative", [False, True])
def test_exports_and_attributions_include_the_trend(non_negative):
    frame = X.assign(time=np.linspace(-10, 10, 1200))
    train, test = frame[300:900], frame.iloc[[0, 600, -1]]
    labeled = train.assign(y=20 + 3 * train["time"] + train.x0)[::3]
    model = finetune_default_encoder(train, "regression", labeled, folds=1, teacher=False, non_negative=non_negative)
    expected, (batch,) = model.predict(test).to_numpy(), model.datamodule.prepare_inference_dataloader(test)
    model.save_model_for_inference("model.onnx", kind="onnx")
    session = onnxruntime.InferenceSession("model.onnx")
    (outputs,) = session.run(None, {each.name: batch[each.name].numpy() for each in session.get_inputs()})
    np.testing.assert_allclose(outputs, expected, atol=1e-3)
    model.save_model_for_inference("model.pt")
    network = torch.load("model.pt", weights_only=False)
    np.testing.assert_allclose(network(batch)["logits"].detach(), expected, atol=1e-3)
    with pytest.raises(ValueError, match="'trend'"):
        network({name: batch[name] for name in ("continuous", "categorical")})
    attributions = model.explain(test)
    assert np.ptp(attributions.sum(axis=1) - expected[:, 0]) < 0.1 and attributions["time"].iloc[-1] > 12


def test_regressor_models_include_the_trend(monkeypatch):
    monkeypatch.setattr("pt_core_plugin.estimators.semi_supervised.make_base_learners", dict)
    frame = X[:300].assign(time=np.linspace(-5, 5, 300))
    y = 3 * frame["time"] + frame.x0
    regressor = SemiSupervisedRegressor(**SETTINGS, pretraining=None).fit(frame, y)
    test = frame.iloc[[0, 0]].assign(time=[5, 15])
    z_scores = regressor.models_["fine-tuned"].predict(test).to_numpy()[:, 0]
    assert np.diff(z_scores) * y.std(ddof=0) == pytest.approx(np.diff(regressor.predict(test)), rel=1e-3)
    assert np.diff(regressor.predict(test)) > 20


def test_summary_has_no_scores_without_enough_labels():
    summary = fit_classifier(X[:100], keep_first_labels(np.arange(100), 3)).summary_
    assert summary.loc["linear", "weight"] == 1 and summary.drop(columns="weight").isna().all(axis=None)


def test_saturating_effect_is_not_continued_and_intervals_widen_with_distance():
    model = fit_regressor(X, keep_first_labels(np.tanh(2 * X.x0) + 0.05 * NOISE, 300))
    test = pd.DataFrame({"x0": [2, 4, 8], "x1": 0, "x2": 0, "x3": 0})
    np.testing.assert_allclose(model.predict(test), 1, atol=0.2)
    widths = np.ptp(model.predict_interval(test), axis=1)
    assert 1.5 * widths[0] < widths[1] < widths[2] / 1.5


@pytest.mark.parametrize("placeholder", [0, -999, np.nan])
def test_placeholder_rows_do_not_increase_the_error(placeholder):
    y = 3 * X.x0 + np.sin(2 * X.x1) + X.x2 * X.x3
    placeholders = placeholder * np.sign(make_gaussian_frame(2000)) ** (placeholder == 0)  # Zeros have both signs.
    models = [fit_regressor(X[:200], y[:200]), fit_regressor(X[:200], y[:200], unlabeled=placeholders)]
    plain_error, padded_error = (root_mean_squared_error(y, model.predict(X)) for model in models)
    assert padded_error < 1.15 * plain_error
    model = finetune_default_encoder(pd.concat([X[:200], placeholders]), "regression", X.assign(y=y)[:200], folds=2)
    assert len(model.datamodule.table) < 450


@pytest.mark.parametrize(
    "transform_frame",
    [
        lambda frame: pd.concat([frame, make_gaussian_frame(5, seed=3).set_axis(range(400, 405))]),
        lambda frame: frame.sort_values("x1"),
        lambda frame: frame.astype(np.float32).iloc[::-1, ::-1],
        lambda frame: frame.astype(str),
    ],
)
def test_rows_to_label_recognizes_labeled_rows_in_a_changed_table(transform_frame):
    model, changed = fit_classifier(X[:400], keep_first_labels(X.x0[:400] > NOISE[:400], 200)), transform_frame(X[:400])
    assert changed.index[model.rows_to_label(changed.reset_index(drop=True), 150)].min() >= 200


def test_rows_to_label_distinguishes_equal_rows_by_index():
    frame = X[:300] > 0
    model, shuffled = fit_classifier(frame, keep_first_labels(frame.x0, 100)), frame.sample(frac=1, random_state=0)
    assert shuffled.index[model.rows_to_label(shuffled, 50)].min() >= 100


def test_placeholder_rows_with_their_own_ids_are_dropped():
    frame = pd.concat([X[:200], 0 * X], ignore_index=True).assign(id=range(1400))
    assert len(pretrain_default_encoder(frame).datamodule.table) < 210


def test_regressor_self_trains_only_with_pseudo_labels():
    y = keep_first_labels(X.x0, 100)
    assert "self-trained" not in fit_regressor(X, y).summary_.index
    assert "self-trained" in SemiSupervisedRegressor(pseudo_labels=True, **SETTINGS).fit(X, y).summary_.index


def test_knockoffs_parameter_reaches_a_pretraining_config_or_warns():
    y = keep_first_labels(X.x0 > NOISE, 100)
    models = [
        SemiSupervisedClassifier(pretraining=each, knockoffs="gaussian", **SETTINGS)
        for each in ("default", VIMEConfig())
    ]
    expected, actual = (model.fit(X, y).predict_proba(X) for model in models)
    np.testing.assert_array_equal(actual, expected)
    assert not np.allclose(fit_classifier(X, y).predict_proba(X), expected)
    with pytest.warns(UserWarning, match="knockoffs had no effect"):
        SemiSupervisedClassifier(pretraining=None, knockoffs="gaussian", **SETTINGS).fit(X, y)


def test_loss_class_is_instantiated_or_raises_type_error():
    model, losses = pretrain_model(), [torch.nn.L1Loss(), torch.nn.L1Loss, "L1Loss"]
    expected, *others = (
        finetune_model(model, task="regression", target="price", loss=loss).predict(make_frame()) for loss in losses
    )
    assert all(other.equals(expected) for other in others)
    assert not finetune_model(model, task="regression", target="price").predict(make_frame()).equals(expected)
    with pytest.raises(TypeError, match="loss is the class AdaptiveLogSoftmaxWithLoss"):
        finetune_model(model, loss=torch.nn.AdaptiveLogSoftmaxWithLoss)
