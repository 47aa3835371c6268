"""The Shapley values of `explain`."""

from itertools import permutations

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import CATEGORICAL, CONTINUOUS, make_frame
from scipy.spatial.distance import cdist
from sklearn.exceptions import NotFittedError
from synthetic import SETTINGS, fit_classifier, fit_regressor, keep_first_labels, make_gaussian_frame

from pt_core_plugin import SemiSupervisedRegressor, load_estimator, plot_importance
from pt_core_plugin.data.frames import FrameSubset

FRAME = make_frame(300)
FEATURES = FRAME[[*CATEGORICAL, *CONTINUOUS]].assign(constant=1)
NEW_ROWS = make_frame(6, 1).assign(constant=1).set_axis(list("uuwxyz"))


@pytest.fixture(scope="module")
def classifier():
    return fit_classifier(FEATURES, keep_first_labels(FRAME["tier"].map({0: "low", 1: "mid", 2: "top"}), 150))


@pytest.fixture(scope="module")
def regressor():
    return fit_regressor(FEATURES, keep_first_labels(FRAME["price"], 150))


def test_values_add_up_to_the_prediction_minus_the_training_mean(regressor):
    values, mean = regressor.explain(NEW_ROWS), regressor.predict(FEATURES).mean()
    assert values.index.equals(NEW_ROWS.index) and list(values) == list(FEATURES)
    assert values.attrs == {"mean_prediction": pytest.approx(mean)}
    np.testing.assert_allclose(values.sum(axis=1), regressor.predict(NEW_ROWS) - mean, atol=0.1)
    assert (values["constant"] == 0).all() and values.abs().mean().idxmax() in ("a", "b")


@pytest.mark.parametrize(
    ("target", "class_indices"), [(None, [2] * 6), ("low", [0] * 6), (["low", "mid", "top"] * 2, [0, 1, 2] * 2)]
)
def test_classifier_explains_the_probability_of_the_target(classifier, target, class_indices):
    values, means = classifier.explain(NEW_ROWS, target=target), classifier.predict_proba(FEATURES).mean(0)
    expected = (classifier.predict_proba(NEW_ROWS) - means)[np.arange(6), class_indices]
    np.testing.assert_allclose(values.sum(axis=1), expected, atol=1e-5)
    if isinstance(target, list):
        assert values.attrs["mean_prediction"] == pytest.approx(dict(zip(classifier.classes_, means, strict=True)))
    else:
        assert values.attrs["target"] == (target or "top") and values.columns.name == f"tier={target or 'top'}"


def test_values_match_the_definition_for_a_target_with_an_interaction():
    X = make_gaussian_frame(300, 3)
    model, background, row = fit_regressor(X, X.x0 * X.x1 + X.x2), X[:8], X.iloc[20]
    expected = pd.Series(0.0, X.columns)
    for order in permutations(X.columns):
        means = [model.predict(background.assign(**row[list(order[:count])])).mean() for count in range(4)]
        expected[list(order)] += np.diff(means) / 6
    values = model.explain(X[20:21], background=background, permutation_count=2048)
    np.testing.assert_allclose(values.iloc[0], expected, atol=0.03)


def test_linear_effects_are_recovered_beyond_the_labeled_range():
    X, coefficients = make_gaussian_frame(300, 3), np.array([3, -1, 0])
    model, rows = fit_regressor(X, X @ coefficients), pd.DataFrame([[8, 1, 1], [-1, -1, 1]], columns=X.columns)
    np.testing.assert_allclose(model.explain(rows), (rows - X.mean()) * coefficients, rtol=0.05, atol=0.2)


def test_a_row_has_the_same_values_alone_and_after_saving(regressor):
    regressor.save_model("model")
    random_state = torch.get_rng_state()
    values = regressor.explain(pd.concat([FEATURES[:40], NEW_ROWS]))
    assert torch.equal(random_state, torch.get_rng_state())
    pd.testing.assert_frame_equal(load_estimator("model").explain(NEW_ROWS[-1:]), values[-1:], atol=0.1)


def test_background_sets_the_mean_prediction(regressor):
    background = FEATURES[FEATURES["a"] > 1]
    expected = regressor.predict(NEW_ROWS) - regressor.predict(background).mean()
    np.testing.assert_allclose(regressor.explain(NEW_ROWS, background=background).sum(axis=1), expected, atol=0.1)
    np.testing.assert_allclose(regressor.explain(NEW_ROWS[:1], background=NEW_ROWS[:1]), 0, atol=0.1)


def test_text_and_date_features_count_for_their_column_and_no_text_is_stored():
    random = np.random.default_rng(0)
    words = random.choice([f"word{letter}" for letter in "abcdefghijklmnop"], (200, 6))
    is_positive = random.random(200) < 0.5
    texts = [
        " ".join([*row, "excellent" if flag else "terrible"]) for row, flag in zip(words, is_positive, strict=True)
    ]
    X = pd.DataFrame({"day": pd.date_range("2020", periods=200, freq="29h"), "review": texts})
    model = SemiSupervisedRegressor(column_types={"review": "text"}, **SETTINGS).fit(X, is_positive * 1.0)
    values = model.explain(X[:10])
    assert list(values) == ["day", "review"]
    np.testing.assert_allclose(values["review"], is_positive[:10] - is_positive.mean(), atol=0.1)

    is_text = [name.startswith("review[text") for name in model._pretrained.preprocessor.names]
    rows = model._encode_rows(FrameSubset.from_frame(X)).values.numpy()
    assert cdist(model._background.quantiles[np.flatnonzero(is_text)].T, rows[:, is_text]).min() > 0.1


def test_plot_importance_draws_one_bar_for_each_column(classifier):
    (axes,) = plot_importance(classifier.explain(NEW_ROWS)).axes
    assert len(axes.patches) == FEATURES.shape[1]


def test_arrays_are_explained_by_position():
    X = make_gaussian_frame(100, 2).to_numpy()
    values = fit_classifier(X, X[:, 1] > 0).explain(X[:5])
    assert values.attrs["target"] is True and values.abs().mean().argmax() == 1


def test_invalid_arguments_raise(classifier, regressor):
    for model, arguments, message in [
        (regressor, {"target": 1}, "regressor"),
        (classifier, {"target": "other"}, "not among the classes"),
        (classifier, {"target": ["low"]}, "1 labels, but X has 6 rows"),
        (classifier, {"permutation_count": 0}, "permutation_count"),
        (classifier, {"background": FEATURES.drop(columns="a")}, r"background is missing the columns \['a'\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.explain(NEW_ROWS, **arguments)
    with pytest.raises(NotFittedError):
        SemiSupervisedRegressor().explain(NEW_ROWS)
