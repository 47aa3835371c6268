"""Type inference, `column_types`, and the matching of categories across dtypes."""

import datetime
import pickle
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from helpers import make_mlp_config

from pt_core_plugin import (
    Knockoffs,
    SelfSupervisedEncoder,
    SemiSupervisedClassifier,
    SemiSupervisedRegressor,
    VIMEConfig,
)
from pt_core_plugin.estimators import network_training

SETTINGS = {"effort": 0.001, "random_state": 0, "progress": False}
AMOUNTS = [index * 1.25 for index in range(40)]
AMOUNT_TEXTS = [f"{amount:.2f}" for amount in AMOUNTS]
INTEGER_TEXTS = [str(index * 37) for index in range(40)]
DAYS = list(pd.date_range("2020-01-01", periods=40))
DAY_TEXTS = [f"{day:%Y-%m-%d}" for day in DAYS]
QUARTERS = pd.period_range("2010Q1", periods=40, freq="Q")


def fit_encoder(values, column_type=None):
    column_types = column_type and {"x": column_type}
    encoder = SelfSupervisedEncoder(VIMEConfig(make_mlp_config()), column_types=column_types, **SETTINGS)
    return encoder.fit(pd.DataFrame({"x": values}))


def embed(encoder, values):
    return encoder.transform(pd.DataFrame({"x": values}))


def assert_parsed_as(values, expected, column_type=None):
    actual_encoder, expected_encoder = fit_encoder(values, column_type), fit_encoder(expected)
    assert actual_encoder.column_types_.equals(expected_encoder.column_types_)
    for rows in (slice(None), slice(-1, None)):
        np.testing.assert_array_equal(embed(actual_encoder, values[rows]), embed(expected_encoder, expected[rows]))


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["1.5K", "2 bn", "3m"], [1500, 2e9, 3e6]),
        (["$56.5M", "($537K)"], [56.5e6, -537e3]),
        (["5.00 CR"], [-5]),
        (["5.00 Dr"], [-5]),
        (["5 kg"], [5]),
        (["?", "-", "n/a", "NULL", "#DIV/0!"], [np.nan] * 5),
    ],
)
def test_suffixes_and_placeholders_among_numbers(texts, expected):
    assert_parsed_as(AMOUNT_TEXTS + texts, AMOUNTS + expected)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["1", "2", "3", "?"] * 9, [1, 2, 3, np.nan] * 9),
        ([f"{text} DR" for text in AMOUNT_TEXTS] + ["5.00 CR"], [*AMOUNTS, -5]),
        ([*DAY_TEXTS, "0000-00-00", "?", "12/31/9999"], DAYS + [pd.NaT] * 3),
        ([day.date() for day in DAYS] + [datetime.date.max], [*DAYS, pd.NaT]),
        (np.array([*DAY_TEXTS, "9999-12-31"], "datetime64[s]"), [*DAYS, pd.NaT]),
        ([*DAY_TEXTS, "1500-03-01"], np.array([*DAY_TEXTS, "1500-03-01"], "datetime64[s]")),
        (QUARTERS.astype(str), QUARTERS),
        (QUARTERS.strftime("Q%q %Y"), QUARTERS),
        (
            [f"{minutes}:15" for minutes in range(60)] + ["1:02:15"],
            pd.to_timedelta([*range(60), 62], "min") + pd.Timedelta(seconds=15),
        ),
    ],
)
def test_column_equals_its_clean_form(values, expected):
    assert_parsed_as(values, expected)


def test_every_notation_of_an_offset_is_equal():
    encoder = fit_encoder([f"{day} 10:00+09:00" for day in DAY_TEXTS])
    times = [f"2020-01-09 10:00{offset}" for offset in ("+09:00", "+09", "+0900", " GMT+9")] + ["2020-01-08 22:00-03"]
    embeddings = embed(encoder, times)
    np.testing.assert_allclose(embeddings, embeddings[[0] * len(times)], atol=1e-6)


@pytest.mark.parametrize(
    "values",
    [
        [*INTEGER_TEXTS, "C700"],
        [*INTEGER_TEXTS, "INV 12"],
        [*INTEGER_TEXTS, "221B"],
        [*AMOUNT_TEXTS, "V27.0", "E849"],
        [f"{year}-{(year + 1) % 100:02}" for year in range(1995, 2020)],
        [f"{year}P{period}" for year in range(2010, 2020) for period in (1, 2, 3)],
    ],
)
def test_codes_are_categories(values):
    assert fit_encoder(values * 2).column_types_["x"] == "category"


@pytest.mark.parametrize(
    "values",
    [
        [*DAY_TEXTS, "today"],
        [*DAY_TEXTS, "now"],
        [*AMOUNT_TEXTS, "1.2 lakh"],
        [*AMOUNT_TEXTS, "1.2G"],
        [*INTEGER_TEXTS, "1.2 kg"],
        [*AMOUNT_TEXTS, "5.00 CR", "6.00 DR"],
        ["5:30", "6:30", "1:02:30"],
    ],
)
def test_parse_error_names_an_override_that_works(values):
    with pytest.raises(ValueError, match=r"column_types=\{'x': 'category'\}.*categorical_cols"):
        fit_encoder(values * 2)
    assert fit_encoder(values * 2, "category").column_types_["x"] == "category"


@pytest.mark.parametrize(
    ("strings", "parsed"),
    [
        (["1", "2", "3+"], [1, 2]),
        (["01", "02", "A"], [1.0, 2.0]),
        (["0.5", "1.50", "other"], [0.5, 1.5]),
        (["TRUE", "false", "maybe"], [True, False]),
        (DAY_TEXTS[:3], DAYS[:2]),
    ],
)
def test_string_and_parsed_forms_of_a_category_are_equal(strings, parsed):
    for training_values in (strings, parsed, strings + parsed):
        encoder = fit_encoder(training_values * 5, "category")
        embeddings = embed(encoder, parsed)
        np.testing.assert_array_equal(embed(encoder, strings[:2]), embeddings)
        assert not np.allclose(*embeddings)


def test_number_that_matches_two_categories_raises():
    with pytest.raises(ValueError, match=r"'x'.*'1\.1', '1\.10'"):
        embed(fit_encoder(["1.1", "1.10", "beta"] * 5), [1.1])


def test_string_and_integer_forms_of_classes_and_groups_are_equal():
    X, y = pd.DataFrame({"x": [0.0, 1.0] * 20}), [1, 2, "1", "2"] * 10
    classifier = SemiSupervisedClassifier(pretraining=None, **SETTINGS)
    with pytest.raises(ValueError, match="groups has 1"):
        classifier.fit(X, y, groups=[7, "7"] * 20)
    assert classifier.fit(X, y).classes_.tolist() == ["1", "2"]
    assert classifier.score(X, [1, 2] * 20) == 1


def test_placeholder_in_a_numeric_target_is_unlabeled():
    regressor = SemiSupervisedRegressor(pretraining=None, **SETTINGS)
    regressor.fit(pd.DataFrame({"x": [*AMOUNTS, 3.0]}), [*AMOUNT_TEXTS, "?"])
    assert len(regressor.oof_predictions_) == len(AMOUNTS)


def test_repeated_categories_survive_a_long_tail():
    merchants = [f"shop{index}" for index in range(110)]
    encoder = fit_encoder(merchants * 5 + [f"secret{index}" for index in range(2000)] + ["secret0"])
    assert len(np.unique(embed(encoder, merchants), axis=0)) == len(merchants)
    assert b"secret" not in pickle.dumps(encoder)


def test_only_the_most_frequent_categories_are_kept(monkeypatch):
    monkeypatch.setattr("pt_core_plugin.preprocessing.categories.MAX_CATEGORY_COUNT", 2)
    encoder = fit_encoder(list("aabbbcccdd"))
    np.testing.assert_array_equal(embed(encoder, ["a", "d"]), embed(encoder, ["unseen"] * 2))
    assert len(np.unique(embed(encoder, ["a", "b", "c"]), axis=0)) == 3


def test_declared_types_override_inference():
    assert_parsed_as([int(f"{day:%Y%m%d}") for day in DAYS], DAYS, "date")
    assert_parsed_as(["01", "02", "03"] * 9, [1, 2, 3] * 9, "number")


def test_ignored_column_is_never_read():
    X = pd.DataFrame({"x": AMOUNTS, "leak": [0, 1] * 20, "tags": [["a"]] * 40})
    column_types = {"leak": "ignore", "tags": "ignore"}
    classifier = SemiSupervisedClassifier(column_types=column_types, **SETTINGS).fit(X, X["leak"])
    np.testing.assert_array_equal(classifier.predict_proba(X.assign(leak="other")), classifier.predict_proba(X))
    assert classifier.column_types_["leak"] == "ignored: set in column_types"
    knockoffs = Knockoffs("gaussian", column_types=column_types).fit(X).sample(X)
    assert knockoffs[["leak", "tags"]].equals(X[["leak", "tags"]])


def test_column_types_are_validated():
    X = np.column_stack([AMOUNTS, [1, 2] * 20])
    encoder = SelfSupervisedEncoder(column_types={1: "category"}, **SETTINGS).fit(X)
    assert encoder.column_types_.tolist() == ["number", "category"]
    for column_types, message in [({2: "number"}, r"names \[2\]"), ({0: "float"}, "one of.*'float'")]:
        for estimator in (SelfSupervisedEncoder(column_types=column_types), Knockoffs(column_types=column_types)):
            with pytest.raises(ValueError, match=message):
                estimator.fit(pd.DataFrame(X))
    regressor = SemiSupervisedRegressor(pretraining=encoder.model_, column_types={1: "number"}, **SETTINGS)
    with pytest.raises(ValueError, match=r"column_types.*pretraining"):
        regressor.fit(X, AMOUNTS)


@pytest.mark.parametrize(
    ("pretraining", "expected"),
    [
        (None, 0.003),
        (VIMEConfig(), 0.003),
        ({"_config_name": "VIMEConfig"}, 0.003),
        (VIMEConfig(learning_rate=0.001), 0.001),
    ],
)
def test_pretraining_learning_rate(pretraining, expected):
    with patch.object(network_training, "make_one_cycle_adamw", wraps=network_training.make_one_cycle_adamw) as spy:
        config = SelfSupervisedEncoder(pretraining, **SETTINGS).fit(pd.DataFrame({"x": AMOUNTS})).model_.config
    assert config.learning_rate == spy.call_args_list[0].args[1] == expected
