import datetime
import json
import subprocess
import sys
import unicodedata
from decimal import Decimal

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
from helpers import CONTINUOUS, build_model, finetune_model, make_frame, pretrain_model
from pytorch_tabular import models

from pt_core_plugin import SemiSupervisedClassifier, SemiSupervisedConfig, VIMEConfig


def make_edge_case_frame():
    frame = make_frame(200, 9).assign(empty="anything", flat=3.0)
    frame.loc[:3, "a"] = [np.nan, 1e9, -40, 0]
    frame.loc[:4, "colour"] = ["violet", None, "RED", "Blue", ""]
    return frame


def run_raw_export(model, frame):
    model.save_model_for_inference("model.onnx", kind="onnx", raw=True)
    session = onnxruntime.InferenceSession("model.onnx")
    input_types = {
        graph_input.name: float if "double" in graph_input.type else str for graph_input in session.get_inputs()
    }
    return session, session.run(
        None, {name: frame[name].astype(input_type).to_numpy() for name, input_type in input_types.items()}
    )


@pytest.mark.parametrize(
    ("encoder", "data"),
    [
        (None, {"continuous_cols": [*CONTINUOUS, "empty", "flat"]}),
        (None, {"continuous_cols": []}),
        (None, {"categorical_cols": [], "normalize_continuous_features": False}),
        (models.FTTransformerConfig("backbone", num_attn_blocks=1, num_heads=2), {}),
    ],
)
def test_raw_columns_give_the_probabilities_and_the_class(encoder, data):
    train = make_frame().assign(empty=np.nan, flat=1.0)
    finetuned_model = finetune_model(
        pretrain_model(VIMEConfig(encoder), train, data), train, teacher=False, folds=2, learning_rate=0.01
    )
    session, (probabilities, labels) = run_raw_export(finetuned_model, make_edge_case_frame())
    expected = finetuned_model.predict(make_edge_case_frame())
    np.testing.assert_allclose(probabilities, expected.filter(like="_probability"), atol=1e-4)
    assert labels.tolist() == expected["y_prediction"].tolist()
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == ["no", "yes"]


def test_regression_output_is_in_the_target_unit(pretrained_model):
    finetuned_model = finetune_model(pretrained_model, task="regression", target="price", learning_rate=0.02)
    np.testing.assert_allclose(
        run_raw_export(finetuned_model, make_edge_case_frame()[1:2])[1][0],
        finetuned_model.predict(make_edge_case_frame()[1:2]),
        rtol=1e-5,
    )


def test_time_input_has_a_seconds_suffix():
    frame = make_frame()
    frame["day"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(frame["a"] * 100, "D")
    frame.loc[0, "day"] = pd.NaT
    finetuned_model = finetune_model(
        pretrain_model(VIMEConfig(), frame, {"continuous_cols": ["day"]}), frame, teacher=False, folds=2
    )
    _, (probabilities, _) = run_raw_export(
        finetuned_model, frame.assign(day_seconds=(frame["day"] - pd.Timestamp(0)).dt.total_seconds())
    )
    np.testing.assert_allclose(probabilities, finetuned_model.predict(frame).filter(like="_probability"), atol=1e-4)


def test_a_distilled_model_runs_with_onnxruntime_alone():
    frame = make_frame()
    distilled_model = SemiSupervisedClassifier(effort=0.02).fit(frame[["a", "colour"]], frame["tier"]).distill(frame)
    distilled_model.save_model_for_inference("model.onnx", kind="onnx", raw=True)
    code = """import sys, numpy, onnxruntime
row = {"a": numpy.array([2.0]), "colour": numpy.array(["blue"])}
print(onnxruntime.InferenceSession("model.onnx").run(["label"], row)[0][0], "torch" in sys.modules)"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "2 False\n"


def test_error_names_the_unsupported_setting():
    finetuned_model = finetune_model(pretrain_model(data={"continuous_feature_transform": "yeo-johnson"}))
    with pytest.raises(NotImplementedError, match="continuous_feature_transform"):
        finetuned_model.save_model_for_inference("model.onnx", kind="onnx", raw=True)


def make_category_pools():
    """The distinct values of one categorical column per dtype."""
    days = pd.Series(pd.date_range("2024-03-29", periods=4))
    times = days + pd.to_timedelta([0, 1.5, 60, 3600], "s")
    fractions = pd.Series([0.1, 2.0, 1e-7, 3e10])
    words = ["no", "Stra\u00dfe", "caf\u00e9 au lait", "office (a.m.)", "\u039f\u0394\u039f\u03a3", "X\u2122", "none"]
    variants = [
        *words,
        *(f" {word.upper()}\t" for word in words),
        *(unicodedata.normalize("NFKD", word.swapcase()) + "\u00a0" for word in words),
        *["\uff2e\uff4f", "\U0001d40do", "o\ufb03ce (A.M.)", "  "],
    ]
    return {
        "text": pd.Series(variants),
        "string": pd.Series(variants, dtype="string"),
        "arrow_string": pd.Series(variants, dtype="string[pyarrow]"),
        "categorical": pd.Series(["no", "No", "no ", "yes"], dtype="category"),
        "bytes": pd.Series([b"a", b"b"]),
        "bool": pd.Series([True, False]),
        "boolean": pd.Series([True, False], dtype="boolean"),
        "bool_and_int": pd.Series([True, 1, 0.0, False, 2], dtype=object),
        "number_and_string": pd.Series([3, "3", 4.0, "04", 0.1, "0.10", "X"], dtype=object),
        "distant_day": pd.Series(np.array(["2024-01-01", "9999-12-31"], "datetime64[s]")),
        "int": pd.Series([-1, 0, 10**17]),
        "nullable_int": pd.Series([1, 2, 3], dtype="Int8"),
        **{dtype: fractions.astype(dtype) for dtype in ("float32", "float64", "Float32", "float32[pyarrow]")},
        "decimal": pd.Series(map(Decimal, ["1.5", "1.50", "0.1", "2"])),
        "day": days,
        "date_object": days.dt.date,
        "timestamp": times,
        "zoned_day": days.dt.tz_localize("Europe/Berlin"),
        "zoned_timestamp": times.dt.tz_localize("America/New_York"),
        "arrow_timestamp": times.astype("timestamp[us][pyarrow]"),
        "categorical_day": days.astype("category"),
        "time_of_day": times.dt.time,
        "whole_days": days - days[0],
        "duration": times - days[1],
        "duration_object": pd.Series([datetime.timedelta(1), datetime.timedelta(hours=2)], dtype=object),
        "period": days.dt.to_period("D"),
        "interval": pd.Series(pd.interval_range(0, 3)),
        "bins": pd.cut(pd.Series([1, 5, 9]), [0, 3, 6, 9]),
        "date_interval": pd.Series(pd.interval_range(days[0], periods=3)),
    }


def make_continuous_pools(random):
    """The distinct values of one continuous column per dtype. The hours span a change to daylight saving time."""
    numbers = pd.Series(random.normal(size=50))
    hours = pd.Series(pd.date_range("2024-03-30 18:00", periods=40, freq="30min", tz="UTC"))
    return {
        "number": numbers,
        "number32": numbers.astype("float32"),
        "count": (10 * numbers).round().astype("Int64"),
        "flag": pd.Series([True, False], dtype="boolean"),
        "elapsed": hours - hours[0],
        "naive": hours.dt.tz_localize(None),
        "expiry": pd.Series(np.array(["2024-01-01", "2025-06-01", "9999-12-31"], "datetime64[s]")),
        "berlin": hours.dt.tz_convert("Europe/Berlin"),
        "kolkata": hours.dt.tz_convert("Asia/Kolkata"),
        "offset": hours.dt.tz_convert(datetime.timezone(datetime.timedelta(hours=-3))),
    }


def convert_to_inputs(frame, categorical):
    inputs = {}
    for name, column in frame.items():
        if name in categorical:
            inputs[name] = column.astype(str).to_numpy(object)
        elif column.dtype.kind in "mM":
            durations = column if column.dtype.kind == "m" else column - pd.Timestamp(0, tz=column.dt.tz).as_unit("s")
            inputs[f"{name}_seconds"] = durations.dt.total_seconds().to_numpy()
        else:
            inputs[name] = column.to_numpy(float, na_value=np.nan)
    return inputs


def fit_model(frame, task, continuous, categorical):
    config = SemiSupervisedConfig(task, consistency=None, learning_rate=0.01)
    model = build_model(config, {"continuous_cols": list(continuous), "categorical_cols": list(categorical)})
    model.fit(frame)
    return model


def export_session(model, raw=True, **settings):
    model.save_model_for_inference("model.onnx", "onnx", settings, raw=raw)
    onnx.checker.check_model("model.onnx", full_check=True)
    return onnxruntime.InferenceSession("model.onnx")


@pytest.mark.parametrize(("seed", "missing_fraction"), [(0, 0), (1, 0.1)])
def test_raw_file_matches_predict_for_every_dtype(seed, missing_fraction):
    random, row_count = np.random.default_rng(seed), 300
    categorical, continuous = make_category_pools(), make_continuous_pools(random)
    frame = pd.DataFrame()
    for name, pool in (categorical | continuous).items():
        column = pool.sample(row_count, replace=True, random_state=random, ignore_index=True)
        frame[name] = column.mask(random.random(row_count) < missing_fraction)
    model = fit_model(frame.assign(y=random.normal(size=row_count)), "regression", continuous, categorical)
    session = export_session(model)
    assert model.predict(frame)["y_prediction"].std() > 0.01 and not model.datamodule.preprocessor.ignored

    unseen = frame.assign(text=np.resize(["nO  ", "STRASSE", "n o", "not", "xtm"], row_count), categorical="YES")
    for batch in (frame, unseen, frame.head(1)):
        (actual,) = session.run(None, convert_to_inputs(batch, categorical))
        np.testing.assert_allclose(actual, model.predict(batch), atol=1e-5)


def test_raw_file_normalizes_many_categories():
    names = pd.Series([f"Store {index}" for index in range(700)] * 2)
    frame = pd.DataFrame({"store": names, "y": np.arange(1400.0) % 700})
    model = fit_model(frame, "regression", [], ["store"])
    (actual,) = export_session(model).run(None, {"store": (names.str.upper() + " ").to_numpy()})
    np.testing.assert_allclose(actual, model.predict(frame), atol=1e-3)


def test_raw_file_with_thousands_of_categories_is_small():
    names = pd.Series([f"Caf\u00e9 and Store {index}" for index in range(3000)] * 2)
    frame = pd.DataFrame({"store": names, "y": np.arange(6000.0) % 3000})
    model = fit_model(frame, "regression", [], ["store"])
    session = export_session(model)
    assert onnx.load("model.onnx").ByteSize() < 3_000_000
    variants = (names.str.upper().str.normalize("NFD") + " ")[::10]
    (actual,) = session.run(None, {"store": variants.to_numpy()})
    np.testing.assert_allclose(actual, model.predict(frame[::10]), atol=1e-2)


@pytest.mark.parametrize("dtype", ["bins", "bool", "bytes", "decimal", "float32", "int", "period", "zoned_day"])
def test_raw_file_returns_labels_of_every_class_type(dtype):
    frame = make_frame(60).assign(y=make_category_pools()[dtype].sample(60, replace=True, random_state=0).array)
    model = fit_model(frame, "classification", ["a"], [])
    session = export_session(model)
    probabilities, labels = session.run(None, {"a": frame["a"].to_numpy()})
    classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    assert labels.tolist() == [classes[index] for index in probabilities.argmax(1)]
    convert = str if labels.dtype == object else float
    assert list(map(convert, labels)) == list(map(convert, model.predict(frame)["y_prediction"]))


@pytest.mark.parametrize("raw", [False, True])
def test_every_opset_gives_a_valid_graph_or_an_early_error(raw):
    frame = make_frame()
    model = fit_model(frame, "classification", CONTINUOUS, ["grade"])
    batch = next(iter(model.datamodule.prepare_inference_dataloader(frame)))
    inputs = {name: batch[name].numpy() for name in ("categorical", "continuous")}
    inputs = convert_to_inputs(frame[[*CONTINUOUS, "grade"]], ["grade"]) if raw else inputs
    expected = model.predict(frame).filter(like="_probability") if raw else model.predict_logits(frame)
    for opset in range(7, 24):
        if (13 if raw else 11) <= opset <= 20:
            actual = export_session(model, raw, opset_version=opset).run(None, inputs)[0]
            np.testing.assert_allclose(actual, expected, atol=1e-5)
        else:
            with pytest.raises(ValueError, match="opset_version"):
                export_session(model, raw, opset_version=opset)


def test_string_categories_need_opset_20(finetuned_model):
    with pytest.raises(ValueError, match=r"opset_version=20.*'colour'"):
        export_session(finetuned_model, opset_version=19)
