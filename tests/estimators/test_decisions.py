"""Groups, sample weights, prediction intervals, active learning and distillation."""

import numpy as np
import pandas as pd
import pytest
import sklearn
from helpers import CATEGORICAL, CONTINUOUS, make_frame
from pytorch_tabular import TabularModel
from sklearn.model_selection import TunedThresholdClassifierCV, cross_val_predict, cross_val_score

from pt_core_plugin import SelfSupervisedEncoder, SemiSupervisedClassifier, SemiSupervisedRegressor

SETTINGS = {"effort": 0.02, "folds": 3, "random_state": 0}
FRAME, TEST = make_frame(2000), make_frame(2000, 9)
X, IS_LABELED = FRAME[CONTINUOUS + CATEGORICAL], FRAME.index < 300


def make_customer_data():
    random = np.random.default_rng(0)
    customer_ids = np.arange(1800) // 6
    frame = pd.DataFrame(random.normal(size=(300, 8))[customer_ids] + 0.1 * random.normal(size=(1800, 8)))
    return frame, pd.Series(random.integers(0, 2, 300)[customer_ids]).where(customer_ids < 80), customer_ids


@pytest.mark.parametrize("has_groups", [True, False])
def test_random_group_labels_do_not_inflate_the_summary(has_groups):
    frame, y, customer_ids = make_customer_data()
    rows = slice(480 if has_groups else None)  # Without unlabeled rows, only `groups` identifies the groups.
    estimator = SemiSupervisedClassifier(**SETTINGS).fit(
        frame[rows], y[rows], groups=customer_ids[rows] if has_groups else None
    )
    assert estimator.summary_.loc["blend", "accuracy"] <= 0.65
    assert -np.log(estimator.predict_proba(frame[480:])).mean() < 0.78


def test_independent_rows_are_not_grouped():
    y = FRAME["y"].where(IS_LABELED)
    ungrouped = SemiSupervisedClassifier(**SETTINGS).fit(X, y)
    assert ungrouped.summary_.equals(SemiSupervisedClassifier(**SETTINGS).fit(X, y, groups=X.index).summary_)


def test_class_that_forms_one_tight_cluster_is_learned():
    random = np.random.default_rng(0)
    points = random.normal(size=(1000, 8))
    points[:50] = 1.5 + 0.01 * points[:50]
    y = pd.Series(np.arange(1000) < 50).where(np.arange(1000) < 200)
    probabilities = SemiSupervisedClassifier(**SETTINGS).fit(points, y).predict_proba(points)[:, 1]
    assert probabilities[:50].min() > 0.5 > np.quantile(probabilities[200:], 0.95)


def make_biased_labels():
    """Labels 100 positive and 200 negative rows of a population with 3% positives."""
    frame = make_frame(8000)
    y = frame["price"] + 8e3 * np.random.default_rng(1).normal(size=8000) > 1.405e5
    return frame[CONTINUOUS], y.where(y.groupby(y).cumcount() < np.where(y, 100, 200)), y


@pytest.mark.parametrize("correction", ["prior", "estimate", "sample_weight", "class_weight"])
def test_biased_labels_are_corrected(correction):
    frame, y, all_labels = make_biased_labels()
    unlabeled_rows, factor = y.isna(), 2 * 0.03 / 0.97
    settings = {
        "prior": {"class_prior": {True: 0.03, False: 0.97}},
        "estimate": {"class_prior": "estimate"},
        "class_weight": {"class_weight": {True: factor}},
    }
    weights = np.where(all_labels, factor, 1) if correction == "sample_weight" else None
    estimator = SemiSupervisedClassifier(**settings.get(correction, {}), **SETTINGS).fit(frame, y, weights)
    if correction == "estimate":
        assert 1 / 1.5 < estimator.class_prior_[1] / all_labels[unlabeled_rows].mean() < 1.5
    else:
        assert estimator.predict_proba(frame)[:, 1].mean() == pytest.approx(0.03, rel=0.2)


def test_zero_weight_row_is_unlabeled():
    estimator = SemiSupervisedRegressor(**SETTINGS).fit(X, FRAME["price"].where(IS_LABELED), X.index < 100)
    assert estimator.oof_predictions_.shape == (300,)
    np.testing.assert_allclose(estimator.oof_predictions_[100:], estimator.predict(X[100:300]))
    assert estimator.score(TEST, TEST["price"]) > 0.85


@pytest.mark.parametrize(
    ("settings", "arguments", "name"),
    [
        ({}, {"sample_weight": -np.ones(2000)}, "sample_weight"),
        ({}, {"sample_weight": np.full(2000, np.nan)}, "sample_weight"),
        ({}, {"sample_weight": np.ones(5)}, "sample_weight"),
        ({}, {"sample_weight": np.full(2000, np.inf)}, "sample_weight must be a number"),
        ({}, {"sample_weight": FRAME["colour"]}, "sample_weight must be a number"),
        ({}, {"sample_weight": FRAME["y"] == "yes"}, "sample_weight is zero for all but one"),
        ({}, {"groups": "colour"}, "groups should be a 1d array"),
        ({}, {"groups": FRAME["y"]}, "groups puts all labeled rows of a class"),
        ({}, {"unlabeled": X.drop(columns="a")}, "unlabeled is missing"),
        ({}, {"groups": np.zeros(2000)}, "groups"),
        ({}, {"groups": FRAME["grade"]}, "groups"),
        ({"class_weight": {"maybe": 2}}, {}, "class_weight"),
        ({"class_prior": [0.5, 0.2]}, {}, "class_prior"),
        ({"class_prior": {"yes": 1.0}}, {}, "class_prior"),
        ({"class_prior": "estimate"}, {}, "class_prior"),
    ],
)
def test_invalid_argument_is_named_in_the_error(settings, arguments, name):
    with pytest.raises(ValueError, match=name):
        SemiSupervisedClassifier(**settings).fit(X, FRAME["y"], **arguments)


def test_scikit_learn_model_selection_forwards_unlabeled_rows():
    labeled, y, unlabeled_rows = X[:90], FRAME["y"][:90], X[90:400]
    model = SemiSupervisedClassifier(**SETTINGS)
    cv_arguments = {"params": {"unlabeled": unlabeled_rows}, "cv": 2}
    assert cross_val_predict(model, labeled, y, method="predict_proba", **cv_arguments).shape == (90, 2)
    assert cross_val_score(model, labeled, y, scoring="roc_auc", **cv_arguments).min() > 0.9
    with sklearn.config_context(enable_metadata_routing=True):
        tuner = TunedThresholdClassifierCV(model.set_fit_request(unlabeled=True), cv=2).fit(
            labeled, y, unlabeled=unlabeled_rows
        )
    assert tuner.estimator_.summary_.equals(model.fit(X[:400], y.reindex(X.index[:400])).summary_)


def sample_costs(frame, seed):
    return pd.Series(np.random.default_rng(seed).exponential(np.exp(frame["a"]))).round(1)


@pytest.fixture(scope="module")
def regressor():
    return SemiSupervisedRegressor(**SETTINGS | {"effort": 0.1}).fit(
        X, sample_costs(X, 0).where(X.index < 600).rename("cost")
    )


def test_intervals_have_nominal_coverage_adaptive_width_and_a_floor(regressor):
    lower, upper = regressor.predict_interval(TEST).T
    assert 0.87 < sample_costs(TEST, 1).between(lower, upper).mean() < 0.94
    assert (upper - lower)[TEST["a"] > 1].mean() > 2 * (upper - lower)[TEST["a"] < -1].mean()
    assert lower.min() == 0 and (lower <= regressor.predict(TEST)).all()
    for coverage in (0, 90, 0.9999):
        with pytest.raises(ValueError, match="coverage"):
            regressor.predict_interval(TEST, coverage)


def test_rows_to_label_are_unlabeled_distinct_and_uncertain(regressor):
    indices = regressor.rows_to_label(X, 50)
    assert len(set(indices)) == 50 and indices.min() >= 600 and X["a"][indices].mean() > 0.1
    assert sorted(regressor.rows_to_label(pd.concat([TEST[:1]] * 5), 5)) == [0, 1, 2, 3, 4]
    with pytest.raises(ValueError, match="n must"):
        regressor.rows_to_label(X, 1401)


def test_encoder_selects_a_row_of_each_cluster():
    cluster = np.repeat(np.arange(4), [300, 50, 30, 20])
    frame = np.eye(4)[cluster] + 0.01 * np.random.default_rng(0).normal(size=(400, 4))
    indices = SelfSupervisedEncoder(effort=0.2, random_state=0).fit(frame).rows_to_label(frame, 8)
    assert set(cluster[indices]) == {0, 1, 2, 3}


def test_distilled_regressor_keeps_the_unit_and_the_floor_when_saved(regressor):
    regressor.distill(X).save_model("student")
    predicted = TabularModel.load_model("student").predict(TEST)["cost_prediction"]
    assert predicted.min() >= 0 and np.abs(predicted - regressor.predict(TEST)).mean() < 0.15 * predicted.std()


def test_distilled_classifier_keeps_the_classes():
    estimator = SemiSupervisedClassifier(**SETTINGS | {"effort": 0.1}).fit(
        X, FRAME["colour"].rename("y").where(IS_LABELED)
    )
    predicted = estimator.distill(X).predict(TEST)
    probabilities = predicted[[f"y_{label}_probability" for label in estimator.classes_]]
    assert np.abs(probabilities - estimator.predict_proba(TEST)).mean(axis=None) < 0.03


def test_distill_with_too_few_rows_raises_value_error(regressor):
    with pytest.raises(ValueError, match="at least 100 rows"):
        regressor.distill(X[:10])


def test_predict_warns_of_an_empty_column(regressor):
    with pytest.warns(UserWarning, match="'a' is empty"):
        regressor.predict(TEST.assign(a=np.nan))


@pytest.mark.parametrize("smoker_period", [2, 5, 8])
def test_category_without_labels_gets_an_intermediate_prediction_from_ensemble_and_student(smoker_period):
    X = pd.DataFrame({"smoker": np.where(np.arange(400) % smoker_period, "no", "yes"), "age": make_frame(400)["a"]})
    y = (X["smoker"] == "yes").where(X.index < 100)
    X.loc[390:, "smoker"] = "unlabeled"
    model = SemiSupervisedClassifier(effort=0.1, folds=2, random_state=0).fit(X, y)
    test_frame = pd.DataFrame({"smoker": ["no", "yes", "unseen", None, "unlabeled"], "age": 0.0})
    for probabilities in (
        model.predict_proba(test_frame)[:, 1],
        model.distill(X).predict(test_frame).iloc[:, 1].to_numpy(),
    ):
        no, yes, *others = probabilities
        assert all(no + 0.02 < other < yes - 0.02 for other in others)
