import copy
import datetime
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from helpers import PRETEXTS, are_state_dicts_equal, build_model, make_frame, make_mlp_config, pretrain_model
from pytorch_tabular import TabularModel
from sklearn.exceptions import NotFittedError
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import PowerTransformer

from pt_core_plugin import SelfSupervisedEncoder, VIMEConfig, load_estimator
from pt_core_plugin.preprocessing.scaling import Scaling

pytestmark = pytest.mark.filterwarnings("ignore:Column .id. is not filled")
METHOD_NAMES = ["impute_missing", "score_cells", "score_samples"]
NUMBERS = ["size", "weight", "price"]
SETTINGS = {"random_state": 0, "accelerator": "cpu", "progress": False}


def make_related_frame(row_count, seed):
    generator = np.random.default_rng(seed)
    signal, noise = generator.normal(size=row_count), 0.1 * generator.normal(size=(4, row_count))
    return pd.DataFrame(
        {
            "size": 10 + signal + noise[0],
            "weight": 50 - 5 * (signal + noise[1]),
            "price": np.exp(3 + (signal + noise[2]) / 2),
            "tier": np.array(["low", "middle", "high"])[np.digitize(signal + noise[3], [-0.5, 0.5])],
        }
    )


def remove_one_value_per_row(frame):
    return frame.mask(np.arange(len(frame))[:, None] % frame.shape[1] == np.arange(frame.shape[1]))


def make_typed_frame(row_count=120):
    generator = np.random.default_rng(0)
    count = pd.Series(generator.integers(1, 900, row_count))
    dates = pd.Timestamp("2020-01-01") + pd.to_timedelta(count, "D")
    times = dates + pd.to_timedelta(generator.integers(0, 86_400, row_count), "s")
    words = np.array(["late", "parcel", "broken", "great", "service", "refund", "never", "again", "quick", "box"])
    columns = {
        "float32": (count / 7).astype("float32"),
        "nullable_integer": count.astype("UInt16"),
        "nullable_float": (count / 7).astype("Float64"),
        "arrow_integer": count.astype("int64[pyarrow]"),
        "object_number": (count / 7).astype(object),
        "boolean": (count > 400).astype("boolean"),
        "object_boolean": (count > 400).astype(object),
        "ordered": pd.cut(count, [0, 300, 600, 900], labels=["S", "M", "L"]),
        "integer_category": (count // 300).astype("category"),
        "string": (count // 300).map({0: "x", 1: "y", 2: "z"}).astype("string"),
        "dollars": count.map(lambda value: f"${value * 11.5:,.2f}"),
        "percent": count.map(lambda value: f"{value / 10}%").astype("string"),
        "kilograms": count.map(lambda value: f"{value / 10} kg".replace(".", ",")),
        "date": dates,
        "zoned_time": times.dt.tz_localize("UTC").dt.tz_convert("Europe/Paris"),
        "date_object": dates.dt.date,
        "day_first_date": dates.dt.strftime("%d/%m/%Y"),
        "zoned_text": times.dt.strftime("%Y-%m-%dT%H:%M:%S+02:00"),
        "compact_date": dates.dt.strftime("%Y%m%d").astype(int).astype("Int64"),
        "month": dates.dt.to_period("M"),
        "duration": pd.to_timedelta(count, "s"),
        "duration_text": count.map(lambda value: f"{value // 60}:{value % 60:02}:00"),
        "id": [f"user-{index}" for index in range(row_count)],
        "note": [" ".join(generator.choice(words, 9)) for _ in range(row_count)],
        "skipped": count / 3,
    }
    frame = pd.DataFrame(columns)
    return frame.mask(generator.random(frame.shape) < 0.15).assign(integer=count).set_axis([7, 3] * (row_count // 2))


@pytest.fixture(scope="module")
def encoder():
    return SelfSupervisedEncoder(VIMEConfig(learning_rate=0.01), **SETTINGS).fit(make_related_frame(760, 0))


@pytest.fixture(scope="module")
def typed_encoder():
    column_types = {"skipped": "ignore", "compact_date": "date", "note": "text"}
    return SelfSupervisedEncoder(column_types=column_types, effort=0.1, **SETTINGS).fit(make_typed_frame())


def test_imputation_uses_the_other_columns(encoder):
    truth = make_related_frame(400, 1)
    incomplete = remove_one_value_per_row(truth)
    filled = encoder.impute_missing(incomplete)
    errors = (filled[NUMBERS] - truth[NUMBERS]).where(incomplete.isna()) / truth[NUMBERS].std()
    assert (np.sqrt(errors.pow(2).mean()) < 0.3).all()
    assert (filled["tier"] == truth["tier"])[incomplete["tier"].isna()].mean() > 0.8


def test_imputation_keeps_the_index_the_dtypes_and_the_observed_values(typed_encoder):
    frame = make_typed_frame().assign(extra=np.nan).iloc[:, ::-1]
    original = frame.copy()
    filled = typed_encoder.impute_missing(frame)
    pd.testing.assert_frame_equal(frame, original)
    pd.testing.assert_series_equal(filled.dtypes, frame.dtypes)
    for name in frame:
        is_observed = frame[name].notna().to_numpy()
        pd.testing.assert_series_equal(filled[name][is_observed], frame[name][is_observed], check_exact=True)
    assert set(filled.columns[filled.isna().any()]) == {"id", "note", "skipped", "extra"}


def test_the_result_shares_no_memory_with_the_input(encoder):
    frame = make_related_frame(8, 1).assign(size=np.nan, extra=1.0)
    filled = encoder.impute_missing(frame)
    assert not any(np.shares_memory(filled[name].to_numpy(), frame[name].to_numpy()) for name in frame)
    assert frame["size"].isna().all()


def test_filled_values_have_the_format_of_their_column(typed_encoder):
    frame = make_typed_frame()
    filled = typed_encoder.impute_missing(frame)
    patterns = {
        "dollars": r"\$[\d,]+\.\d+",
        "percent": r"\d+\.\d+%",
        "kilograms": r"\d+,\d+ kg",
        "day_first_date": r"\d\d/\d\d/202\d",
        "duration_text": r"\d+:\d\d:\d\d",
    }
    for name, pattern in patterns.items():
        assert filled[name].str.fullmatch(pattern).all(), name
    assert filled["date"].equals(filled["date"].dt.normalize())
    assert filled["date"].between(frame["date"].min(), frame["date"].max()).all()
    assert set(map(type, filled["date_object"])) == {datetime.date}
    assert set(map(type, filled["object_boolean"])) == {bool}
    assert np.isfinite(typed_encoder.transform(filled)).all()
    pd.testing.assert_frame_equal(typed_encoder.impute_missing(filled), filled)


def test_placeholders_are_filled_and_unseen_categories_and_sentinel_dates_are_kept(typed_encoder):
    frame = make_typed_frame().head(2).assign(dollars="n/a", string="new", day_first_date="31/12/9999")
    filled = typed_encoder.impute_missing(frame)
    assert filled["dollars"].str.startswith("$").all()
    pd.testing.assert_frame_equal(filled[["string", "day_first_date"]], frame[["string", "day_first_date"]])


@pytest.mark.parametrize("dtype", [float, object, "category"])
def test_an_empty_column_is_filled(encoder, dtype):
    frame = make_related_frame(30, 1)
    filled = encoder.impute_missing(frame.assign(tier=pd.Series(np.nan, frame.index).astype(dtype)))
    assert (filled["tier"].astype(object) == frame["tier"]).mean() > 0.7


def test_a_filled_category_is_spelled_as_in_its_column(encoder):
    frame = remove_one_value_per_row(make_related_frame(60, 1))
    filled = encoder.impute_missing(frame.assign(tier=frame["tier"].str.upper()))
    assert filled["tier"].equals(encoder.impute_missing(frame)["tier"].str.upper())


def test_a_column_with_one_number_is_reported_and_not_filled():
    frame = make_related_frame(40, 0).assign(flag=[5.0, np.nan] * 20)
    with pytest.warns(UserWarning, match="'flag' is not filled"):
        filled = SelfSupervisedEncoder(effort=0.05, **SETTINGS).fit(frame).impute_missing(frame)
    pd.testing.assert_frame_equal(filled, frame)


def test_arrays_and_integer_column_names():
    array = remove_one_value_per_row(make_related_frame(60, 0)[NUMBERS]).to_numpy(np.float32)
    fitted = SelfSupervisedEncoder(effort=0.05, **SETTINGS).fit(array)
    filled = fitted.impute_missing(array)
    assert filled.dtype == np.float32
    assert np.isfinite(filled).all()
    np.testing.assert_array_equal(filled[~np.isnan(array)], array[~np.isnan(array)])
    pd.testing.assert_frame_equal(fitted.impute_missing(pd.DataFrame(array)), pd.DataFrame(filled))
    assert list(fitted.score_cells(array)) == [0, 1, 2]


def test_a_table_of_categories_alone():
    frame = remove_one_value_per_row(make_related_frame(60, 0).assign(sign=["p", "q", "r"] * 20)[["tier", "sign"]])
    fitted = SelfSupervisedEncoder(effort=0.05, **SETTINGS).fit(frame)
    assert fitted.impute_missing(frame).notna().all(axis=None)
    assert np.isfinite(fitted.score_samples(frame)).all()


def test_a_polars_frame_gives_the_same_values(encoder):
    frame = remove_one_value_per_row(make_related_frame(12, 1))
    pd.testing.assert_frame_equal(encoder.impute_missing(pl.from_pandas(frame)), encoder.impute_missing(frame))


@pytest.mark.parametrize("name", [*NUMBERS, "tier"])
def test_swapped_values_are_found(encoder, name):
    clean = make_related_frame(400, 1).sort_values("size")
    swapped = clean.assign(**{name: np.roll(clean[name], len(clean) // 2)})
    scores = encoder.score_samples(pd.concat([clean, swapped]))
    assert roc_auc_score([1] * len(clean) + [0] * len(swapped), scores) > 0.85
    assert (encoder.score_cells(swapped).idxmax(axis=1) == name).mean() > 0.7


@pytest.mark.parametrize("factor", [0.01, 100])
def test_a_unit_error_is_found_even_in_the_row_with_the_extreme_value(encoder, factor):
    clean = make_related_frame(400, 1)
    wrong = clean.assign(weight=clean["weight"] * factor)
    assert encoder.score_samples(wrong).max() < encoder.score_samples(clean).min()
    assert (encoder.score_cells(wrong).idxmax(axis=1) == "weight").all()


def test_errors_among_the_training_rows_are_found():
    frame = make_related_frame(700, 0)
    frame.loc[[1, 2], "price"] *= 1000
    frame.loc[3, "tier"] = "hihg"
    fitted = SelfSupervisedEncoder(effort=0.5, **SETTINGS).fit(frame)
    assert set(fitted.score_samples(frame).argsort()[:2]) == {1, 2}
    assert fitted.score_cells(frame)["tier"].idxmax() == 3


def test_there_is_one_score_for_each_input_column(typed_encoder):
    frame = make_typed_frame()
    scores = typed_encoder.score_cells(frame.assign(extra=1))
    pd.testing.assert_index_equal(scores.columns, frame.columns)
    pd.testing.assert_index_equal(scores.index, frame.index)
    assert (scores.to_numpy()[frame.isna()] == 0).all()
    assert (scores["skipped"] == 0).all()
    assert scores["id"].max() < scores["date"].mean()
    assert (scores.drop(columns=["id", "skipped"]).gt(0) | frame.drop(columns=["id", "skipped"]).isna()).all(axis=None)


@pytest.mark.parametrize("method", METHOD_NAMES)
def test_a_row_has_the_same_result_in_any_batch(encoder, method, monkeypatch):
    frame, compute = remove_one_value_per_row(make_related_frame(2100, 1)), getattr(encoder, method)
    expected = pd.DataFrame(compute(frame))
    monkeypatch.setattr("pt_core_plugin.data.frames._CHUNK_ELEMENT_COUNT", 1)
    pd.testing.assert_frame_equal(pd.DataFrame(compute(frame)), expected, atol=1e-4)
    for index in range(4):
        alone = pd.DataFrame(compute(frame.iloc[[index]])).set_axis([index])
        pd.testing.assert_frame_equal(alone, expected.iloc[[index]], atol=1e-4)


def assert_same_results(first, second, frame):
    for method in METHOD_NAMES:
        actual, expected = (pd.DataFrame(getattr(model, method)(frame)) for model in (first, second))
        pd.testing.assert_frame_equal(actual, expected)


def test_a_saved_encoder_and_its_tabular_model_give_the_same_results(encoder):
    encoder.save_model("encoder.pt")
    for restored in (load_estimator("encoder.pt"), pickle.loads(pickle.dumps(encoder)), encoder.model_):
        assert_same_results(restored, encoder, remove_one_value_per_row(make_related_frame(20, 1)))


@pytest.mark.parametrize("inference_only", [False, True])
def test_a_tabular_model_that_was_saved_before_any_use_gives_the_same_results(pretrained_model, inference_only):
    copy.deepcopy(pretrained_model).save_model("model", inference_only=inference_only)
    reference = copy.deepcopy(pretrained_model)
    assert_same_results(TabularModel.load_model("model"), reference, make_frame(30, 1))
    assert_same_results(copy.deepcopy(pretrained_model).inference_only_copy(), reference, make_frame(30, 1))


def test_fitting_the_head_changes_no_pretrained_weight_and_no_global_random_state(pretrained_model):
    model, random_state = copy.deepcopy(pretrained_model), torch.get_rng_state()
    model.score_samples(make_frame())
    assert are_state_dicts_equal(model.model.encoder.state_dict(), pretrained_model.model.encoder.state_dict())
    assert torch.equal(torch.get_rng_state(), random_state)


def test_further_training_discards_the_head():
    model = pretrain_model(max_epochs=1)
    model.score_samples(make_frame())
    model.train(model.model, model.datamodule)
    assert model.model.objective.cell_head is None


@pytest.mark.parametrize(
    "data", [{"continuous_feature_transform": "yeo-johnson"}, {"normalize_continuous_features": False}]
)
def test_other_scalings_fill_values_in_the_unit_of_the_column(data):
    frame = make_frame()
    filled = pretrain_model(data=data, max_epochs=1).impute_missing(frame)
    assert filled["b"][frame["b"].isna()].mean() == pytest.approx(frame["b"].mean(), abs=10)
    assert set(filled["grade"]) == {0, 1, 2}


@pytest.mark.parametrize(
    "settings", [{}, {"quantiles": True}, {"normalize": False}, {"transformer": PowerTransformer()}]
)
def test_inverse_transform_restores_the_training_values(settings):
    values, scaling = np.random.default_rng(0).lognormal(0, 2, (500, 2)), Scaling(**settings)
    scaling.fit(values.copy(), [0, 1], ["a", "b"])
    np.testing.assert_allclose(scaling.inverse_transform(scaling.transform(values.copy())), values, rtol=1e-6)


@pytest.mark.parametrize("config", PRETEXTS)
def test_each_pretext_task_imputes_and_scores_or_raises_with_its_name(config):
    frame = remove_one_value_per_row(make_related_frame(40, 0))
    settings = {"alpha": 0} if config.__name__ == "COREConfig" else {}
    fitted = SelfSupervisedEncoder(config(make_mlp_config(), **settings), effort=0.02, **SETTINGS).fit(frame)
    for method in METHOD_NAMES:
        if config.__name__ in ("VIMEConfig", "SubTabConfig", "SwitchTabConfig"):
            assert pd.DataFrame(getattr(fitted, method)(frame)).notna().all(axis=None)
        else:
            with pytest.raises(ValueError, match=f"{method} needs .* which {config.__name__} does not"):
                getattr(fitted, method)(frame)


@pytest.mark.parametrize("method", METHOD_NAMES)
def test_a_model_that_is_not_pretrained_raises(method, finetuned_model):
    with pytest.raises(NotFittedError):
        getattr(SelfSupervisedEncoder(), method)(make_frame())
    with pytest.raises(ValueError, match="Call `pretrain` first"):
        getattr(build_model(VIMEConfig()), method)(make_frame())
    with pytest.raises(ValueError, match=f"{method} needs a pretrained model"):
        getattr(finetuned_model, method)(make_frame())
