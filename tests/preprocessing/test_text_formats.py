"""Parsing of formatted numbers, dates and categories."""

import pickle
import warnings

import numpy as np
import pandas as pd
import polars
import pyarrow
import pytest
from helpers import (
    CATEGORICAL,
    CONTINUOUS,
    build_model,
    finetune_model,
    make_frame,
    make_mlp_config,
    make_trainer_config,
    pretrain_model,
)
from pytorch_tabular import TabularModel, models
from synthetic import fit_regressor

from pt_core_plugin import Knockoffs, SelfSupervisedEncoder, SemiSupervisedConfig, VIMEConfig

AMOUNTS = pd.Series(np.random.default_rng(0).uniform(-3000, 200_000, 200).round(2))
TIMES = pd.Series(pd.date_range("2021-11-03 07:30", periods=200, freq="53h"))
DAYS = TIMES.dt.normalize()
THOUSANDS = pd.Series(np.random.default_rng(1).integers(1001, 9000, 200))
WITH_COMMA = THOUSANDS.map("{:,}".format)
WITH_POINT = WITH_COMMA.str.replace(",", ".")
SWAP_SEPARATORS = str.maketrans(",.", ".,")
NUMBER_FORMATS = {
    "decimal comma": lambda x: f"{x:.2f}".replace(".", ","),
    "thousands": lambda x: f"{x:,.2f}",
    "german": lambda x: f"{x:,.2f} €".translate(SWAP_SEPARATORS),
    "french": lambda x: f"{x:,.2f}".replace(",", "\N{NARROW NO-BREAK SPACE}").replace(".", ","),
    "swiss": lambda x: f"CHF {x:,.2f}".replace(",", "'"),
    "dollars": lambda x: f"{'-' * (x < 0)}${abs(x):,.2f}",
    "accountants": lambda x: f"(${-x:,.2f})" if x < 0 else f" ${x:,.2f} ",
    "trailing minus": lambda x: f"{abs(x)}{'-' * (x < 0)}",
    "minus sign": lambda x: str(x).replace("-", "\N{MINUS SIGN}"),
    "en dash": lambda x: str(x).replace("-", "\N{EN DASH}"),
    "sign outside": lambda x: f"$({-x:,.2f})" if x < 0 else f"${x:,.2f}",
    "exponent": lambda x: f"{x:.7E}",
    "percent": lambda x: f"{x}%",
    "unit": lambda x: f"{x} km/h",
}
DATE_FORMATS = ["%m/%d/%Y", "%d/%m/%Y", "%d.%m.%Y", "%Y/%m/%d", "%d %b %Y", "%B %d, %Y", "%m/%d/%y", "%d-%b-%y"]
TIMESTAMP_FORMATS = ["%m/%d/%Y %I:%M %p", "%d.%m.%Y %H:%M:%S", "%Y-%m-%d %H:%M:%S UTC", "%Y-%m-%dT%H:%M:%SZ"]


def fit_encoder(column):
    return SelfSupervisedEncoder(VIMEConfig(make_mlp_config()), effort=0.001, random_state=0).fit(
        pd.DataFrame({"x": column})
    )


def embed(fitted, column):
    return fitted.transform(pd.DataFrame({"x": column}))


def assert_parsed_as(clean, formatted, column_type):
    expected, fitted = fit_encoder(clean), fit_encoder(formatted)
    assert fitted.column_types_.to_dict() == {"x": column_type}
    np.testing.assert_array_equal(embed(fitted, formatted), embed(expected, clean))
    for row in range(0, 200, 23):
        np.testing.assert_array_equal(embed(fitted, formatted[[row]]), embed(expected, clean[[row]]))
    return expected, fitted


@pytest.mark.parametrize("format_number", NUMBER_FORMATS.values(), ids=NUMBER_FORMATS)
def test_numbers(format_number):
    assert_parsed_as(AMOUNTS, AMOUNTS.map(format_number), "number")


def test_integers_and_indian_digit_grouping():
    assert_parsed_as(AMOUNTS.round() // 50, (AMOUNTS.round() // 50).map("{:,.0f}".format), "number")
    assert_parsed_as(AMOUNTS.round(), AMOUNTS.map("{:.0f}".format), "number")
    fitted = fit_encoder(AMOUNTS)
    np.testing.assert_array_equal(embed(fitted, ["₹1,23,456.50"]), embed(fitted, [123456.5]))


@pytest.mark.parametrize("date_format", DATE_FORMATS + TIMESTAMP_FORMATS)
def test_dates(date_format):
    clean = DAYS if date_format in DATE_FORMATS else TIMES
    expected, fitted = assert_parsed_as(clean, clean.dt.strftime(date_format), "date")
    np.testing.assert_array_equal(embed(fitted, clean), embed(expected, clean.dt.strftime(date_format)))


def test_offsets_and_times_of_day():
    zoned = TIMES.dt.tz_localize("UTC")
    assert_parsed_as(zoned, zoned.dt.tz_convert("Europe/Berlin").astype(str), "date")
    assert_parsed_as(TIMES - DAYS, TIMES.dt.strftime("%H:%M"), "duration")
    assert_parsed_as(TIMES - DAYS, TIMES.dt.strftime("%I:%M %p"), "duration")
    months = pd.Series(pd.date_range("2003-01", periods=200, freq="MS"))
    assert_parsed_as(months, months.dt.strftime("%m/%Y"), "date")


def test_batch_cannot_override_the_training_decimal_separator():
    with pytest.raises(ValueError, match=r"'x'.*'1,5'"):
        embed(fit_encoder(AMOUNTS.map(NUMBER_FORMATS["thousands"])), ["50,000", "1,5"])


def test_guessed_separator_accepts_consistent_batches_and_is_kept_by_imputation():
    with_comma, with_point = fit_encoder(WITH_COMMA), fit_encoder(WITH_POINT)
    np.testing.assert_array_equal(
        embed(with_comma, ["987", "2,500", "2,500.5"]), embed(with_comma, [987, 2500, 2500.5])
    )
    np.testing.assert_array_equal(embed(with_point, ["0", "2.000", "2.5"]), embed(with_point, [0, 2, 2.5]))
    for fitted, column in [(with_comma, WITH_COMMA), (with_point, WITH_POINT)]:
        filled = fitted.impute_missing(pd.DataFrame({"x": [column[0], None]}))["x"]
        assert filled.str.fullmatch(rf"\d[{column[0][1]}]\d{{3}}").all()


@pytest.mark.parametrize(
    ("target", "other_column", "scale"),
    [
        (WITH_COMMA, AMOUNTS, 1),
        ("$" + WITH_COMMA, AMOUNTS.round(), 1),
        (WITH_COMMA, AMOUNTS.map(NUMBER_FORMATS["german"]), 0.001),
        (WITH_POINT + " €", AMOUNTS.map(NUMBER_FORMATS["german"]), 1),
    ],
)
def test_ambiguous_target_takes_the_notation_of_the_table(target, other_column, scale):
    X = pd.DataFrame({"x": THOUSANDS, "other": other_column})[:40]
    regressor = fit_regressor(X, target[:40])
    assert regressor.predict(X).mean() == pytest.approx(scale * X["x"].mean(), rel=0.05)
    assert regressor.score(X[:5], target[:5]) > 0.8


def test_guessed_separator_raises_where_unscaled_numbers_reach_the_user(pretrained_model):
    with pytest.raises(ValueError, match=r"'y'.*'1,234'"):
        fit_regressor(THOUSANDS.to_frame("x"), WITH_COMMA)
    with pytest.raises(ValueError, match=r"'y'.*'1\.234'"):
        finetune_model(pretrained_model, make_frame(200).assign(y=WITH_POINT), "regression")
    frame = make_frame(200).assign(a=WITH_POINT)
    with pytest.raises(ValueError, match=r"'a'.*'1\.234'"):
        finetune_model(pretrain_model(frame=frame), frame).save_model_for_inference("model.onnx", "onnx", raw=True)


def test_calendar_fields_reject_an_offset_after_training_without_a_time_zone():
    frame = make_frame(200).assign(t=TIMES)
    model = pretrain_model(frame=frame, data={"date_columns": [("t", "h", "ISO8601")]})
    assert model.embed(frame.assign(t=TIMES.dt.tz_localize("UTC"))).equals(model.embed(frame))
    with pytest.raises(ValueError, match=r"'t'.*time zone"):
        model.embed(frame.assign(t=TIMES.dt.tz_localize("Asia/Tokyo")))


def test_string_target_is_parsed_with_the_training_format(pretrained_model):
    frame = make_frame(80, 1).assign(y=["1,250"] * 79 + ["7,5"])
    finetuned_model = finetune_model(pretrained_model, frame, "regression")
    assert finetuned_model.evaluate(frame[:5], verbose=False)[0]["test_mean_squared_error"] < 1


@pytest.mark.parametrize(
    "column",
    [
        [f"{index % 40:05}" for index in range(200)],
        [f"{index % 30}{'ABCDEF'[index % 6]}" for index in range(200)],
        [f"{index % 30}{'ABC'[index % 7 % 3]}" for index in range(200)],
        [f"SKU {index % 50}" for index in range(200)],
        ["3G", "4G", "5G"] * 50,
        [f"A{index % 50}" for index in range(200)],
        ["1 year", "2 years", "10+ years", "< 1 year"] * 50,
        ["May", "June", "Monday", "1.2.3"] * 50,
    ],
)
def test_identifiers_are_categorical(column):
    assert fit_encoder(column).column_types_["x"] == "category"


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (AMOUNTS.map(NUMBER_FORMATS["german"]).mask(AMOUNTS.index == 90, "on request"), "on request"),
        (AMOUNTS.map(NUMBER_FORMATS["dollars"]).mask(AMOUNTS.index == 0, "€5.00"), "€5.00"),
        (AMOUNTS.map(NUMBER_FORMATS["thousands"]).mask(AMOUNTS.index == 0, "7,5"), "7,5"),
        (DAYS.dt.strftime("%d/%m/%Y").mask(DAYS.index == 0, "soon"), "dates.*soon"),
        (DAYS.astype(str).mask(DAYS.index == 9, "2022-02-30"), "2022-02-30"),
        (AMOUNTS.astype(str) + np.where(AMOUNTS.index == 7, " mW", " MW"), "mW"),
        (DAYS.dt.strftime("%y-%m-%d"), "two digits"),
        (pd.date_range("1940", periods=200, freq="97D").strftime("%m/%d/%y"), "two digits"),
        (TIMES.astype(str) + " PST", "PST"),
        ([f"0{day}/0{month}/2022" for day in range(1, 9) for month in range(1, 9)], "ambiguous.*day"),
        (["1.234", "987", "12.500"] * 9, "ambiguous.*1.234"),
        (["1.234", "12,500"] * 9, "ambiguous.*1.234"),
    ],
)
def test_error_names_the_malformed_value(column, message):
    for fit in (fit_encoder, lambda column: Knockoffs().fit(pd.DataFrame({"x": column}))):
        with pytest.raises(ValueError, match=f"'x'.*{message}"):
            fit(column)


@pytest.mark.parametrize(
    ("training_values", "inference_values"),
    [
        (DAYS, [20220321]),
        (DAYS, ["44641"]),
        (DAYS, ["01/02/2022"]),
        (DAYS.dt.strftime("%m/%d/%Y"), ["21/03/2022"]),
        (AMOUNTS, DAYS),
        (AMOUNTS, ["1,234"]),
        (AMOUNTS, ["12%"]),
        (WITH_POINT, ["987"]),
        (WITH_POINT, ["1,234"]),
        (WITH_POINT, [987]),
        (WITH_POINT, [1234.0]),
        (WITH_COMMA, ["1.234"]),
        (WITH_COMMA, [1.234]),
        ((THOUSANDS // 10).map("{} €".format), ["1.234 €"]),
        (TIMES, TIMES.dt.tz_localize("Asia/Tokyo")),
        (TIMES, ["2022-03-21 10:00+09:00"]),
        (AMOUNTS.map(NUMBER_FORMATS["percent"]), [0.12]),
        (["yes", "no"] * 9, [True]),
        (["yes", "no"] * 9, ["yes", 1]),
        ([True, False] * 9, ["yes"]),
    ],
)
def test_values_of_another_type_or_unit_raise(training_values, inference_values):
    with pytest.raises(ValueError, match="'x'"):
        embed(fit_encoder(training_values), inference_values)


def test_formats_of_declared_columns_and_targets_are_saved():
    def formatted(frame):
        return frame.assign(b=frame["b"].map("{:.3f}".format, "ignore").str.replace(".", ","), price=dollars(frame))

    def dollars(frame):
        return frame["price"].map(NUMBER_FORMATS["dollars"])

    frame = make_frame().round({"price": 2}).assign(b=lambda frame: frame["b"].mask(frame.index == 0, 0.5))
    clean, messy = (
        finetune_model(pretrain_model(frame=f), f, "regression", target="price") for f in (frame, formatted(frame))
    )
    messy.save_model("model")
    assert TabularModel.load_model("model").predict(formatted(frame)[1:2]).equals(clean.predict(frame[1:2]))


@pytest.mark.parametrize("as_text", [False, True])
def test_calendar_fields_use_the_training_time_zone(as_text):
    times = TIMES.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")
    frame = make_frame(200).assign(t=times.astype(str) if as_text else times)
    model = pretrain_model(frame=frame, data={"date_columns": [("t", "h", "ISO8601")]})
    elsewhere = times.dt.tz_convert("America/New_York")
    for same in (elsewhere, elsewhere.astype(str), times.dt.tz_localize(None)):
        assert model.embed(frame.assign(t=same)).equals(model.embed(frame))
    with pytest.raises(ValueError, match=r"'t'.*20220321"):
        model.embed(frame.assign(t=20220321))


def test_case_and_whitespace_variants_are_merged_except_in_category_dtype(pretrained_model, finetuned_model):
    def sloppy(frame):
        rows = frame.index % 3 == 0
        return frame.assign(**{name: frame[name].mask(rows, " " + frame[name].str.upper()) for name in ("colour", "y")})

    other = finetune_model(pretrain_model(frame=sloppy(make_frame())), sloppy(make_frame(80, 1)), learning_rate=0.02)
    assert other.predict(sloppy(make_frame())).equals(finetuned_model.predict(make_frame()))
    exact = fit_encoder(pd.Categorical(["a", "A", "b"] * 9))
    assert len(np.unique(embed(exact, ["a", "A", "b", "B "]), axis=0)) == 3


@pytest.mark.parametrize("backbone", [None, models.FTTransformerConfig("backbone", num_attn_blocks=1, num_heads=2)])
def test_unseen_or_missing_category_is_encoded_as_unknown(backbone):
    frame = make_frame(200).assign(colour=["red"] * 170 + ["blue"] * 30, y=lambda frame: frame["colour"] == "blue")
    model = build_model(
        SemiSupervisedConfig(
            "classification", encoder_config=backbone, consistency=None, few_label_defaults=backbone is None
        ),
        max_epochs=15,
    )
    model.fit(frame)
    outputs = [
        model.predict(make_frame(19, 1).assign(colour=level), ret_logits=True)
        for level in ("red", "mauve", None, "blue")
    ]
    red, mauve, missing, blue = ((output["logits_1"] - output["logits_0"]).mean() for output in outputs)
    assert mauve == pytest.approx(missing) and 0.1 < (mauve - red) / (blue - red) < 0.9


def test_batch_of_mostly_unseen_categories_warns(pretrained_model):
    with pytest.warns(UserWarning, match="'colour'.*'rouge'"):
        pretrained_model.embed(make_frame(50).assign(colour="rouge"))
    with warnings.catch_warnings(action="error"):
        pretrained_model.embed(make_frame(3).assign(colour="rouge"))


def test_unique_values_are_not_stored_and_id_columns_are_ignored():
    frame = make_frame(3000).assign(id=[f"secret{row}" for row in range(3000)])
    frame["colour"] = frame["colour"].mask(frame.index == 7, "secret").astype("category")
    data = {"categorical_cols": [*CATEGORICAL, "id"]}
    model = build_model(
        SemiSupervisedConfig("classification", encoder_config=make_mlp_config(), consistency="vime"), data, max_epochs=1
    )
    model.fit(frame.head(100), unlabeled=frame)
    model.save_model("model", inference_only=True)
    X = frame[["a", "colour", "id"]]
    fitted, knockoffs = SelfSupervisedEncoder(effort=0.001).fit(X), Knockoffs("gaussian").fit(X)
    assert b"secret" not in pickle.dumps((TabularModel.load_model("model"), fitted, knockoffs))
    assert fitted.column_types_["id"] == "ignored: each row has its own value"
    assert model.predict(frame.assign(id="new")).equals(model.predict(frame))
    assert knockoffs.sample(X)["id"].equals(X["id"])


def test_rare_value_outside_the_scaling_sample_affects_the_output(monkeypatch):
    monkeypatch.setattr("pt_core_plugin.preprocessing.numeric._MAX_SAMPLE_ROW_COUNT", 20)
    for background in (0, np.nan):
        fitted = fit_encoder([background] * 998 + [1, 2])
        assert len(np.unique(embed(fitted, [background, 1, 2]), axis=0)) == 3


@pytest.mark.parametrize("blank", [{"a": np.nan}, {"a": 0.0}, {"colour": None}, {"colour": "red"}])
def test_column_present_only_in_labeled_rows_is_refitted(blank):
    frame = make_frame(400, 1).assign(b=1.0, count=1)
    frame["y"] = frame["a"] > 0 if "a" in blank else frame["colour"] == "green"
    frame["colour" if "a" in blank else "a"] = (
        frame["colour" if "a" in blank else "a"].sample(frac=1, random_state=0).array
    )
    model = pretrain_model(VIMEConfig(), make_frame().assign(**blank))
    finetune_model(model, frame.head(200), trainer_config=make_trainer_config(max_epochs=20)).save_model("model")
    assert TabularModel.load_model("model").evaluate(frame.tail(200), verbose=False)[0]["test_accuracy"] > 0.9
    assert model.embed(frame).equals(model.embed(frame.assign(**blank)))


def test_column_that_was_empty_in_training_accepts_any_value():
    fitted = fit_encoder([np.nan] * 20)
    assert fitted.column_types_["x"] == "ignored: empty"
    assert len(np.unique(embed(fitted, [None, "call back", 3, pd.Timestamp(0)]), axis=0)) == 1


@pytest.mark.parametrize("convert", [polars.from_pandas, pyarrow.Table.from_pandas], ids=["polars", "arrow"])
def test_polars_and_arrow_columns_are_matched_by_name(convert, finetuned_model):
    frame = make_frame()[CONTINUOUS + CATEGORICAL]
    backwards = convert(frame.iloc[:, ::-1])
    other = finetune_model(pretrain_model(frame=convert(make_frame())), convert(make_frame(80, 1)), learning_rate=0.02)
    assert other.predict(backwards).equals(finetuned_model.predict(frame))
    fitted = SelfSupervisedEncoder(effort=0.001).fit(convert(frame))
    np.testing.assert_array_equal(fitted.transform(backwards), fitted.transform(frame))
    drawn = [Knockoffs(random_state=0).fit(each).sample(backwards) for each in (frame, convert(frame))]
    assert drawn[0].equals(drawn[1])


def test_placeholder_in_a_regression_target_marks_an_unlabeled_row(pretrained_model):
    frame = make_frame(200).assign(y=WITH_COMMA.mask(WITH_COMMA.index < 150, "?"), notes=[["unused"]] * 200)
    model = pretrained_model.create_finetune_model("regression", train=frame, folds=2)
    assert model.datamodule.train_dataset.target[:, 0].tolist() == THOUSANDS[150:].tolist()
