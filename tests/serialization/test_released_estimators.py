"""Estimators that earlier releases saved. `saves/write_estimators.py` wrote them."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from saves.write_estimators import LABEL_COUNT, TARGETS, compute_outputs
from sklearn.linear_model import Ridge

from pt_core_plugin import load_estimator

SAVES = Path(__file__).parents[1] / "saves"
PATHS = sorted(path for path in SAVES.glob("*/estimators/*") if path.suffix != ".csv")
PREDICTOR_PATHS = [path for path in PATHS if path.with_suffix(".summary.csv").exists()]
FORMAT_1_PREDICTOR_PATHS = [path for path in PREDICTOR_PATHS if "format-1" in path.parts]


def parametrize_paths(paths):
    return pytest.mark.parametrize("path", paths, ids=lambda path: f"{path.parents[1].name}-{path.stem}")


def read_features(path):
    return pd.read_csv(path.parents[1] / "table.csv").drop(columns=TARGETS)


@parametrize_paths(PATHS)
def test_outputs_match_the_release_before_and_after_saving_again(path):
    estimator = load_estimator(path, trusted=True)
    estimator.save_model("again")
    for loaded in (estimator, load_estimator("again", trusted="user-objects" in path.name)):
        if path in FORMAT_1_PREDICTOR_PATHS and path.stem == "regressor":  # It has no intervals.
            outputs = pd.DataFrame({"output_0": loaded.predict(read_features(path))})
        else:
            outputs = compute_outputs(loaded, read_features(path))
        pd.testing.assert_frame_equal(outputs, pd.read_csv(path.with_suffix(".csv")), check_dtype=False, atol=1e-5)
        if path in PREDICTOR_PATHS:
            pd.testing.assert_frame_equal(loaded.summary_, pd.read_csv(path.with_suffix(".summary.csv"), index_col=0))


@parametrize_paths([path for path in PREDICTOR_PATHS if path not in FORMAT_1_PREDICTOR_PATHS])
def test_predictor_keeps_its_other_methods_and_attributes(path):
    estimator, X = load_estimator(path, trusted=True), read_features(path)
    assert len(estimator.oof_predictions_) == LABEL_COUNT
    assert estimator.rows_to_label(X, len(X) - LABEL_COUNT).min() == LABEL_COUNT
    assert all(len(model.predict(X)) == len(X) for model in estimator.models_.values())
    distilled = estimator.set_params(effort=0.2).distill(X).predict(X).select_dtypes("number").iloc[:, 0]
    assert np.corrcoef(distilled, compute_outputs(estimator, X)["output_0"])[0, 1] > 0.9


@parametrize_paths(FORMAT_1_PREDICTOR_PATHS)
def test_format_1_predictor_needs_a_refit_for_newer_methods(path):
    estimator, X = load_estimator(path, trusted=True), read_features(path)
    target = pd.read_csv(path.parents[1] / "table.csv")["y" if path.stem == "classifier" else "price"]
    assert estimator.score(X, target) > 0.5
    assert list(estimator.models_) == list(estimator.summary_.index[:-1])
    calls = [lambda: estimator.rows_to_label(X, 3), lambda: estimator.distill(X)]
    for call in calls + [lambda: estimator.predict_interval(X)] * (path.stem == "regressor"):
        with pytest.raises(ValueError, match=r"format 1.*fit"):
            call()
    estimator.set_params(effort=0.05).fit(X, target.where(target.index < LABEL_COUNT))
    estimator.save_model("refitted")
    assert len(load_estimator("refitted").rows_to_label(X, 3)) == 3


@parametrize_paths(PREDICTOR_PATHS)
def test_predictor_has_no_statistics_of_its_training_rows(path):
    estimator, X = load_estimator(path, trusted=True), read_features(path)
    assert estimator.drift_ is None
    for method in (estimator.measure_drift, estimator.explain):
        with pytest.raises(ValueError, match=r"earlier release.*it again"):
            method(X)
    if path not in FORMAT_1_PREDICTOR_PATHS:
        predictions = getattr(estimator, "predict_proba", estimator.predict)(X).reshape(len(X), -1)[:, -1]
        totals = estimator.explain(X[:3], background=X).sum(axis=1)
        np.testing.assert_allclose(totals, predictions[:3] - predictions.mean(), atol=1e-4 * predictions.std())


def test_user_objects_survive():
    path = SAVES / "format-2/estimators/regressor-with-user-objects.pickle"
    regressor = load_estimator(path, trusted=True)
    assert isinstance(regressor.extra_estimators["ridge"], Ridge)
    expected = pd.read_csv(path.with_name("encoder.csv"))
    np.testing.assert_allclose(regressor.pretraining.embed(read_features(path)), expected, atol=1e-5)


def test_estimator_inside_a_container_is_migrated():
    path = SAVES / "format-2/estimators/encoder.pickle"
    # These opcodes wrap the released pickle's object in a tuple: TUPLE1, then STOP.
    Path("container").write_bytes(path.read_bytes()[:-1] + b"\x85.")
    (encoder,) = load_estimator("container", trusted=True)
    np.testing.assert_allclose(encoder.transform(read_features(path)), pd.read_csv(path.with_suffix(".csv")), atol=1e-5)


def test_released_pickle_requires_trust():
    with pytest.raises(ValueError, match="trusted=True"):
        load_estimator(PATHS[0])


def test_format_1_converts_dates_to_utc():
    path = SAVES / "format-1/estimators/encoder.pickle"
    X = read_features(path)
    X["day"] = pd.to_datetime(X["day"], utc=True).dt.tz_convert("Asia/Tokyo")
    expected = pd.read_csv(path.with_suffix(".csv"))
    np.testing.assert_allclose(load_estimator(path, trusted=True).transform(X), expected, atol=1e-5)


def test_format_2_predictor_never_selects_a_labeled_row_of_a_modified_table():
    path = SAVES / "format-2/estimators/classifier.pickle"
    estimator, X = load_estimator(path, trusted=True), read_features(path)
    extended = pd.concat([X, X.tail(5)])
    assert estimator.rows_to_label(extended, len(extended) - LABEL_COUNT).min() == LABEL_COUNT
    assert len(estimator.rows_to_label(X[LABEL_COUNT:], 3)) == 3
    with pytest.raises(ValueError, match=r"format 2.*fit again"):
        estimator.rows_to_label(X[::-1], 3)
