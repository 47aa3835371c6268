"""Text, date cycles and category profiles, through the interfaces that use them."""

import io
import uuid
import zipfile

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from helpers import PRETEXTS, build_model, finetune_model, make_mlp_config, pretrain_model
from sklearn.metrics import r2_score

from pt_core_plugin import (
    COREConfig,
    Knockoffs,
    SelfSupervisedEncoder,
    SemiSupervisedClassifier,
    SemiSupervisedConfig,
    SemiSupervisedRegressor,
    VIMEConfig,
    load_estimator,
)
from pt_core_plugin.corruption import sample_columns
from pt_core_plugin.samplers.corruption_source import SamplerSpec

QUICK = {"effort": 0.02, "folds": 2, "random_state": 0, "progress": False}
ENGLISH = [["awful", "broken", "late"], ["great", "sturdy", "prompt"], ["the", "box", "was", "item", "and", "very"]]
RUSSIAN = [["ужасно", "сломан"], ["отлично", "прочный"], ["товар", "был", "коробка", "очень", "заказ"]]
CHINESE = [["很差", "破损"], ["完美", "结实"], ["这个", "商品", "包装", "非常", "订单"]]
COLUMNS = {"continuous_cols": ["size", "time"], "categorical_cols": ["store"]}
FEATURES = ["size", "time", "store", "review"]


def make_raw_frame(row_count=300, seed=0, words=ENGLISH, separator=" "):
    random = np.random.default_rng(seed)
    labels, stores = random.integers(2, size=row_count), random.integers(40, size=row_count)
    word_lists = [random.permutation([random.choice(words[label]), *random.choice(words[2], 5)]) for label in labels]
    return pd.DataFrame(
        {
            "size": stores % 4 + random.normal(size=row_count),
            "time": pd.to_datetime(random.integers(-2e9, 2e9, row_count), unit="s"),
            "store": [f"s{store}" for store in stores],
            "review": [separator.join(word_list) for word_list in word_lists],
            "y": labels,
        }
    )


def pretrain_on_raw_frame(config_class=VIMEConfig, **settings):
    config = config_class(encoder_config=make_mlp_config(), text_cols=["review"], **settings)
    return pretrain_model(config, make_raw_frame(), COLUMNS, max_epochs=1, batch_size=128)


def encode_frame(frame, **column_types):
    encoder = SelfSupervisedEncoder(column_types=column_types, effort=0.001, random_state=0, progress=False).fit(frame)
    return encoder.column_types_, encoder.model_.datamodule.preprocess_data(frame)[0]


@pytest.fixture(scope="module")
def classifier():
    frame = make_raw_frame()
    frame.loc[:1, "review"] = "qzxqzx wrote this once"
    return SemiSupervisedClassifier(**QUICK).fit(frame[FEATURES], frame["y"].where(frame.index < 100))


@pytest.mark.parametrize(("words", "separator"), [(ENGLISH, " "), (RUSSIAN, " "), (CHINESE, "")])
def test_table_with_only_text_is_learned(words, separator):
    train, test = (make_raw_frame(200, seed, words, separator) for seed in (0, 1))
    model = SemiSupervisedClassifier(**QUICK).fit(train[["review"]], train["y"].where(train.index < 60))
    assert model.column_types_["review"] == "text"
    assert model.score(test[["review"]], test["y"]) > 0.95


def test_identifiers_are_not_text():
    random = np.random.default_rng(0)
    frame = make_raw_frame()[["size"]].assign(
        uuid=[str(uuid.UUID(bytes=random.bytes(16))) for _ in range(300)],
        email=[f"user{index}@example.com" for index in range(300)],
        order=[f"Order no. {index}x" for index in range(300)],
    )
    assert encode_frame(frame)[1].filter(like="[").empty


@pytest.mark.parametrize("texts", [["a", "b"], ["", "only"], [None, "same"], [1, "two words"]])
def test_declared_text_without_shared_terms_is_accepted(texts):
    types, encoded = encode_frame(pd.DataFrame({"size": range(20), "note": texts * 10}), note="text")
    assert types["note"] == "text"
    assert np.isfinite(encoded).all(axis=None)


def test_empty_long_and_unseen_texts_have_finite_predictions(classifier):
    frame = make_raw_frame(6, 1)[FEATURES].assign(review=[None, "", "  ", "great " * 200_000, "🙂", "awful"])
    probabilities = classifier.predict_proba(frame.assign(size=0, time=pd.NaT, store="s1"))
    assert np.isfinite(probabilities).all()
    np.testing.assert_allclose(probabilities[1:3], probabilities[[0, 0]], atol=1e-5)
    assert probabilities[3, 1] > 0.5 > probabilities[5, 1]


def test_prediction_is_independent_of_the_batch_and_the_dtypes(classifier):
    frame = make_raw_frame(30, 1)[FEATURES]
    expected = classifier.predict_proba(frame)
    cast = frame.astype({"review": "category", "time": str, "store": "string"})
    np.testing.assert_allclose(classifier.predict_proba(cast), expected, atol=1e-5)
    np.testing.assert_allclose(classifier.predict_proba(frame[3:4]), expected[3:4], atol=1e-4)


def test_saved_estimator_keeps_its_predictions(classifier):
    classifier.save_model("model.zip")
    frame = make_raw_frame(30, 1)[FEATURES]
    np.testing.assert_array_equal(load_estimator("model.zip").predict_proba(frame), classifier.predict_proba(frame))


def test_term_of_a_single_text_is_not_stored():
    frame = make_raw_frame()[["review"]]
    frame.loc[:1, "review"] = ["qzxqzx was great", "QZXQZX  was great"]
    encoder = SelfSupervisedEncoder(effort=0.001, progress=False).fit(frame)
    pickled = io.BytesIO()
    torch.save(encoder, pickled)
    contents = b"".join(map(zipfile.ZipFile(pickled).read, zipfile.ZipFile(pickled).namelist()))
    assert b"sturdy" in contents
    assert b"qzxq" not in contents.lower()


def test_rows_to_label_recognizes_labeled_texts():
    frame = make_raw_frame(120).drop_duplicates("review", ignore_index=True)
    model = SemiSupervisedClassifier(**QUICK).fit(frame[["review"]], frame["y"].where(frame.index < 60))
    reversed_frame = frame[::-1].reset_index()
    assert (reversed_frame["index"][model.rows_to_label(reversed_frame[["review"]], 20)] >= 60).all()


def test_distilled_model_reads_text_and_raw_export_refuses_it(classifier):
    frame = make_raw_frame(100, 1)
    model = classifier.distill(frame[FEATURES])
    assert len(model.predict(frame)) == len(frame)
    with pytest.raises(NotImplementedError, match=r"text columns \['review'\]"):
        model.save_model_for_inference("model.onnx", kind="onnx", raw=True)


def test_date_phases_match_the_calendar():
    times = make_raw_frame(2000)["time"]
    encoded = encode_frame(times.to_frame())[1] / np.sqrt(12) + 0.5
    np.testing.assert_allclose(encoded["time[weekday]"] * 7 - 0.5, times.dt.weekday, atol=1e-4)
    np.testing.assert_allclose(encoded["time[day_of_month]"] * 31 + 0.5, times.dt.day, atol=1e-4)
    np.testing.assert_array_equal(np.floor(encoded["time[time_of_day]"] * 24 + 1e-5), times.dt.hour)


@pytest.mark.parametrize(
    ("frequency", "period_count", "expected"),
    [
        ("h", 100, {"time_of_day"}),
        ("D", 30, {"weekday"}),
        ("MS", 60, {"time_of_year"}),
        ("YS", 60, set()),
        ("D", 800, {"weekday", "day_of_month", "time_of_year"}),
    ],
)
def test_cycles_depend_on_range_and_resolution(frequency, period_count, expected):
    encoded = encode_frame(pd.DataFrame({"time": pd.date_range("2001", periods=period_count, freq=frequency)}))[1]
    parts = {name[len("time[") : -1].removesuffix("_sin").removesuffix("_cos") for name in encoded.columns[1:]}
    assert parts == expected


def test_weekday_effect_is_learned():
    frame = make_raw_frame(600)
    target = 1.0 * (frame["time"].dt.weekday >= 5)
    model = SemiSupervisedRegressor(**QUICK).fit(frame[["time"]][:200], target[:200])
    assert r2_score(target[200:], model.predict(frame[["time"]][200:])) > 0.9


def test_categories_with_similar_rows_have_similar_profiles():
    frame = make_raw_frame(2000)
    encoded = encode_frame(frame[["size", "store"]])[1]
    assert abs(encoded["store[profile_0]"].corr(frame["store"].str[1:].astype(int) % 4)) > 0.97
    assert encoded["store[frequency]"].corr(frame.groupby("store")["size"].transform("size")) > 0.97


def test_target_encoding_does_not_leak_into_out_of_fold_scores():
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"store": random.integers(150, size=400).astype(str), "size": random.normal(size=400)})
    target = random.normal(size=400)
    model = SemiSupervisedRegressor(**QUICK).fit(frame.astype({"store": "category"}), target)
    assert r2_score(target, model.oof_predictions_) < 0.05


def test_raw_export_takes_dates_and_profiles():
    frame, test = make_raw_frame(), make_raw_frame(200, 1)
    test.loc[0, ["time", "store"]] = [pd.NaT, "unseen"]
    model = build_model(SemiSupervisedConfig("classification", consistency=None), COLUMNS)
    model.fit(frame)
    model.save_model_for_inference("model.onnx", kind="onnx", raw=True)
    inputs = {
        "size": test["size"].to_numpy(),
        "time_seconds": (test["time"] - pd.Timestamp(0)).dt.total_seconds().to_numpy(),
        "store": test["store"].to_numpy(),
    }
    probabilities, _ = onnxruntime.InferenceSession("model.onnx").run(None, inputs)
    np.testing.assert_allclose(probabilities, model.predict(test).filter(like="_probability"), atol=1e-5)


@pytest.mark.parametrize("config_class", PRETEXTS)
def test_every_pretext_task_embeds_text(config_class):
    model = pretrain_on_raw_frame(config_class, **({"knockoffs": "gaussian"} if config_class is COREConfig else {}))
    frame = make_raw_frame(1).loc[[0, 0]].assign(review=["great box", "awful box"])
    first, second = model.embed(frame).to_numpy()
    assert np.isfinite(first).all()
    assert not np.allclose(first, second)


def test_fine_tuned_model_explains_input_columns_and_loads():
    model = finetune_model(pretrain_on_raw_frame(), make_raw_frame(80, 1), consistency="core")
    frame = make_raw_frame(5, 2)
    assert list(model.explain(frame)) == FEATURES
    model.save_model("model")
    pd.testing.assert_frame_equal(type(model).load_model("model").predict(frame), model.predict(frame))


def test_corruption_replaces_the_features_of_a_column_together():
    model = pretrain_on_raw_frame()
    rows, source, generator = model.datamodule.table, model.model.corruption_source, torch.Generator().manual_seed(0)
    input_columns = pd.Series(list(model.datamodule.preprocessor.feature_to_input_column.values()))
    source_indices, spec = rows.schema.get_layout().source_indices, SamplerSpec("gaussian", multi_column=True)
    corrupted, marginal_mask = source.corrupt(rows, 0.5, generator)
    for indices in input_columns.groupby(input_columns).indices.values():
        for mask in (marginal_mask, source.corrupt(rows, 0.5, generator, spec)[1]):
            assert (mask[:, indices] == mask[:, indices[:1]]).all()
        original_values = set(map(tuple, rows.values[:, indices].tolist()))
        assert set(map(tuple, corrupted.values[:, indices].tolist())) <= original_values

    columns = sample_columns(rows, None, generator)
    assert len(columns) == len(FEATURES)
    for column, copy in zip(columns, source.replace(rows, columns, generator, spec), strict=True):
        is_changed = (copy != rows.values).any(0)
        assert is_changed.sum() >= (source_indices == column).sum() / 2
        assert (source_indices[is_changed] == column).all()


def test_estimator_explains_and_measures_drift_by_input_column(classifier):
    frame = make_raw_frame(100, 1)[FEATURES]
    shapley_values = classifier.explain(frame[:5])
    assert list(shapley_values) == FEATURES
    assert shapley_values.abs().mean().idxmax() == "review"
    assert set(classifier.measure_drift(frame).index) == set(FEATURES)


def test_imputation_and_cell_scores_have_the_input_columns():
    frame = make_raw_frame()[FEATURES]
    encoder = SelfSupervisedEncoder(effort=0.02, random_state=0, progress=False).fit(frame)
    incomplete = frame.mask(np.eye(*frame.shape, dtype=bool))
    imputed = encoder.impute_missing(incomplete)
    assert imputed[["size", "store"]].notna().all(axis=None)
    pd.testing.assert_frame_equal(imputed[4:], frame[4:])
    assert list(encoder.score_cells(frame)) == FEATURES


def test_knockoffs_keep_unique_texts():
    frame = make_raw_frame()[["size", "review"]].drop_duplicates("review")
    knockoffs = Knockoffs("gaussian", column_types={"review": "text"}, progress=False).fit(frame)
    pd.testing.assert_series_equal(knockoffs.sample(frame)["review"], frame["review"])
