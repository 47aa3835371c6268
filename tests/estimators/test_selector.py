import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from matplotlib import pyplot
from matplotlib.colors import to_rgba
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from synthetic import keep_first_labels, make_gaussian_frame

from pt_core_plugin import Knockoffs, KnockoffSelector, load_estimator, plot_importance

ROW_COUNT, LABEL_COUNT = 500, 300
RELEVANT = ["size", "color", "weight_kg", "weight_lb"]


def make_table():
    """Ten mixed columns. `proxy` is correlated with `size`, but has no information of its own about the target."""
    random = np.random.default_rng(0)
    size, weight, noise, first, second = random.normal(size=(5, ROW_COUNT))
    color = random.choice(["red", "green", "blue"], ROW_COUNT)
    frame = pd.DataFrame(
        {
            "size": size,
            "proxy": size + random.normal(size=ROW_COUNT),
            "color": pd.Categorical(color),
            "weight_kg": weight,
            "weight_lb": (2.2 * weight).round(1),
            "price in $ or $$": np.where(random.random(ROW_COUNT) < 0.2, np.nan, noise),
            "first": first,
            "second": second,
            "total": first + second,
            "constant": 1,
        }
    )
    return frame, size + 2 * (color == "red") + np.abs(2 * weight) + 0.5 * random.normal(size=ROW_COUNT)


X, Y = make_table()


def make_selector(**parameters):
    return KnockoffSelector(**{"random_state": 0, "progress": False} | parameters)


@pytest.fixture(scope="module")
def selector():
    return make_selector().fit(X, keep_first_labels(Y, LABEL_COUNT))


def test_selects_the_informative_columns_and_not_their_proxy(selector):
    summary = selector.summary_
    assert list(selector.get_feature_names_out()) == RELEVANT and selector.task_ == "regression"
    assert selector.get_support(indices=True).tolist() == [0, 2, 3, 4]
    assert list(summary) == ["importance", "standard_error", "p_value", "group", "selected"]
    assert summary.loc["color", "importance"] == pytest.approx(np.var(2 * (X["color"] == "red")) / Y.var(), rel=0.3)
    assert summary.loc["constant", ["importance", "p_value"]].tolist() == [0, 1]


def test_collinear_columns_share_a_group(selector):
    assert selector.summary_["group"].tolist() == [0, 1, 2, 3, 3, 4, 5, 5, 5, 6]


def test_a_total_shares_a_group_with_its_skewed_and_categorical_terms():
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.exponential(size=(400, 3)) ** 2, columns=["rent", "food", "other"])
    frame["plan"] = random.choice(["none", "basic", "full"], 400)
    frame["total"] = frame["rent"] + frame["food"] + frame["plan"].map({"none": 0, "basic": 1, "full": 3})
    summary = make_selector().fit(frame, (frame["plan"] == "full") + random.normal(0, 0.5, 400)).summary_
    assert summary["group"].tolist() == [0, 0, 1, 0, 0] and summary.loc["plan", "selected"]


def test_transform_keeps_values_and_dtypes_and_matches_by_name(selector):
    pd.testing.assert_frame_equal(selector.transform(X.iloc[::-1, ::-1].assign(extra=0)), X[RELEVANT][::-1])
    assert selector.transform(pl.from_pandas(X)).columns == RELEVANT
    with pytest.raises(ValueError, match="proxy"):
        selector.transform(X.drop(columns="proxy"))
    with pytest.raises(NotFittedError):
        clone(selector).transform(X)


def test_a_saved_selector_is_equal_and_holds_no_rows(selector):
    selector.save_model("selector.pt")
    for loaded in (load_estimator("selector.pt"), pickle.loads(pickle.dumps(selector))):
        pd.testing.assert_frame_equal(loaded.summary_, selector.summary_)
        pd.testing.assert_frame_equal(loaded.transform(X), X[RELEVANT])
    assert len(pickle.dumps(selector)) < X.memory_usage().sum() / 2


def test_the_unlabeled_argument_equals_missing_labels_and_no_global_state_changes(selector):
    state = torch.get_rng_state()
    other = make_selector().fit(X[:LABEL_COUNT], Y[:LABEL_COUNT], unlabeled=X.iloc[LABEL_COUNT:, ::-1])
    pd.testing.assert_frame_equal(other.summary_, selector.summary_)
    assert torch.equal(state, torch.get_rng_state())


def test_a_pipeline_selects_for_classes_from_an_array():
    values = make_gaussian_frame(250, 4).to_numpy()
    y = np.array(["low", "middle", "high"])[np.digitize(values[:, 0] + values[:, 2], [-0.5, 0.5])]
    pipeline = make_pipeline(make_selector(fdr=0.01, column_types={3: "ignore"}), LogisticRegression()).fit(values, y)
    np.testing.assert_array_equal(pipeline[0].transform(values), values[:, [0, 2]])
    assert pipeline.score(values, y) > 0.9 and pipeline[0].task_ == "classification"
    assert pipeline[0].column_types_["3"].startswith("ignored")


def test_a_date_is_tested_with_all_its_features():
    random = np.random.default_rng(0)
    days = pd.Series(pd.Timestamp("2020-01-01") + pd.to_timedelta(random.integers(400, size=250), "D"))
    frame = make_gaussian_frame(250, 2).assign(day=days)
    y = (days.dt.weekday >= 5) + random.normal(scale=0.3, size=250)
    assert make_selector(fdr=0.01).fit(frame, y).summary_["selected"].to_dict() == {
        "x0": False,
        "x1": False,
        "day": True,
    }


def test_groups_prevent_discoveries_from_repeated_measurements():
    random, groups = np.random.default_rng(0), np.arange(400) // 8
    frame = make_gaussian_frame(50, 3).take(groups).reset_index(drop=True) + 0.05 * make_gaussian_frame(400, 3, 1)
    y = random.normal(size=50)[groups] + 0.05 * random.normal(size=400)
    assert make_selector().fit(frame, y).get_support().any()
    selector = make_selector().fit(frame, y, groups=groups)
    with pytest.warns(UserWarning, match="No column was selected"):
        assert selector.transform(frame).shape == (400, 0)


def test_the_label_limit_keeps_a_rare_class(monkeypatch):
    monkeypatch.setattr("pt_core_plugin.estimators.selector._MAX_LABEL_COUNT", 60)
    frame = make_gaussian_frame(500, 2)
    assert make_selector(fdr=1e-4).fit(frame, frame["x1"] > 1.6).get_support().tolist() == [False, True]


@pytest.mark.parametrize(
    ("parameters", "arguments", "message"),
    [
        ({}, {"y": keep_first_labels(Y, 99)}, "at least 100 labeled rows .* got 99"),
        ({}, {"y": np.arange(ROW_COUNT) < 9}, "at least 10 labels of the second most frequent class .* got 9"),
        ({}, {"groups": np.arange(ROW_COUNT) % 49}, "at least 50 independent groups .* got 49"),
        ({}, {"X": make_gaussian_frame(ROW_COUNT, 101)}, "at least 505 labeled or unlabeled rows for 101 columns"),
        ({}, {"X": X[["constant"]]}, "no column"),
        ({}, {"y": np.arange(ROW_COUNT) % 3 - 1}, "missing_label"),
        ({}, {"y": np.arange(ROW_COUNT) % 15 - 1}, "missing_label"),
        ({"missing_label": -1}, {"y": np.where(np.arange(ROW_COUNT) < 50, Y > 0, -1)}, "got 50"),
        ({"task": "regression"}, {"y": np.ones(ROW_COUNT)}, "constant"),
        ({"fdr": 10}, {}, "fdr must be"),
        ({"task": "ranking"}, {}, "task must be"),
    ],
)
def test_invalid_input_raises_and_leaves_the_selector_unfitted(parameters, arguments, message):
    selector = make_selector(**parameters)
    with pytest.raises(ValueError, match=message):
        selector.fit(**{"X": X, "y": Y} | arguments)
    with pytest.raises(NotFittedError):
        selector.get_support()


def read_bars(importances):
    figure = plot_importance(importances)
    figure.canvas.draw()  # A label that matplotlib parsed as math would raise here.
    pyplot.close(figure)
    (axes,) = figure.axes
    return dict(zip((label.get_text() for label in axes.get_yticklabels()), axes.patches, strict=True))


def test_plot_of_a_summary(selector):
    bars = read_bars(selector.summary_)
    colored = {name for name, bar in bars.items() if bar.get_facecolor() == to_rgba("C0")}
    assert colored == {"size", "color", "weight_kg (group 3)", "weight_lb (group 3)"}
    assert bars["size"].get_width() == selector.summary_.loc["size", "importance"] and r"price in \$ or \$\$" in bars


def test_plot_of_shapley_values():
    names = ["importance", "standard_error", "group", "selected", *range(36)]
    bars = read_bars(pd.DataFrame(np.outer([1, -3], np.arange(40, 0, -1)), columns=names))
    assert list(bars) == list(map(str, names[:30])) and bars["importance"].get_width() == 80
    with pytest.raises(ValueError, match="color"):
        plot_importance(X)
    with pytest.raises(TypeError, match="summary_"):
        plot_importance(KnockoffSelector())


def test_knockoffs_of_an_array_equal_those_of_a_frame():
    frame = make_gaussian_frame(120).astype(np.float32)
    values = frame.to_numpy()
    expected = Knockoffs(random_state=0).fit(frame).sample(frame).to_numpy()
    for training_table in (values, frame):
        knockoffs = Knockoffs(random_state=0).fit(training_table)
        np.testing.assert_array_equal(knockoffs.sample(values), expected, strict=True)
    assert list(knockoffs.diagnose(values).index) == [*frame, "(whole table)"]
    with pytest.raises(ValueError, match="3 columns, but `fit` saw 4"):
        knockoffs.sample(values[:, :3])
    with pytest.raises(ValueError, match="shape"):
        knockoffs.fit(values[:, 0])
