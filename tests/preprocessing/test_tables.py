"""Preprocessing of tables with missing values, outliers and unusual dtypes."""

import numpy as np
import pandas as pd
import pytest
from helpers import CATEGORICAL, PRETEXTS, build_model, finetune_model, make_frame, make_mlp_config, pretrain_model

from pt_core_plugin import COREConfig, SemiSupervisedConfig, VIMEConfig

TEST = make_frame(30, 9)
FRAME_VARIANTS = {
    "nullable": lambda frame: frame.convert_dtypes(),
    "arrow": lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
    "category": lambda frame: frame.astype(dict.fromkeys([*CATEGORICAL, "y", "count"], "category")),
    "object": lambda frame: frame.astype(object).where(frame.notna(), None),
    "text numbers": lambda frame: frame.assign(b=frame["b"].astype(str).replace("nan", " ")),
    "repeated index": lambda frame: frame.set_axis(np.arange(len(frame)) % 7),
    "multi-index": lambda frame: frame.set_index([frame["tier"].rename("i"), frame["colour"].rename("j")]),
    "reordered and extra": lambda frame: frame.iloc[:, ::-1].assign(note=[[1]] * len(frame)),
}


@pytest.mark.parametrize("variant", FRAME_VARIANTS.values(), ids=FRAME_VARIANTS)
def test_every_frame_variant_gives_the_same_result(finetuned_model, variant):
    other = finetune_model(pretrain_model(frame=variant(make_frame())), variant(make_frame(80, 1)), learning_rate=0.02)
    predictions = other.predict(variant(TEST))
    assert predictions.index.equals(variant(TEST).index)
    pd.testing.assert_frame_equal(predictions.reset_index(drop=True), finetuned_model.predict(TEST), check_exact=True)


def test_booleans_and_integral_floats_as_labels_and_columns(pretrained_model):
    frame = make_frame(80, 1)
    clean = finetune_model(pretrained_model, frame.iloc[5:], target="tier").predict(TEST)
    assert (
        finetune_model(pretrained_model, frame.assign(tier=frame["tier"].mask(frame.index < 5)), target="tier")
        .predict(TEST)
        .equals(clean)
    )
    flags = frame.assign(a=frame["a"] > 0, colour=frame["b"] > 50, y=frame["y"] == "yes")
    results = [
        finetune_model(pretrain_model(frame=each), each).predict(each) for each in (flags, flags.convert_dtypes())
    ]
    assert results[0].equals(results[1]) and results[0]["y_prediction"].dtype == bool


@pytest.mark.parametrize("frequency", ["ME", "W", "D", "h"])
def test_dates_at_every_stage(frequency):
    def dated(frame):
        days = pd.Series(pd.date_range("2024-01-01", periods=len(frame), freq="53h"))
        return frame.assign(day=days.mask(days.index % 9 == 0))

    data = {"date_columns": [("day", frequency, "ISO8601")]}
    finetuned_model = finetune_model(pretrain_model(frame=dated(make_frame()), data=data), dated(make_frame(80, 1)))
    test = dated(TEST)
    expected = finetuned_model.predict(test)
    for day in (
        test["day"].dt.strftime("%Y-%m-%d %H:%M"),
        test["day"].dt.tz_localize("UTC"),
        test["day"].astype("timestamp[s][pyarrow]"),
    ):
        assert finetuned_model.predict(test.assign(day=day)).equals(expected)
    assert not finetuned_model.predict(test.assign(day=test["day"] + pd.Timedelta(days=90))).equals(expected)
    assert finetuned_model.predict(test.head(1)).notna().all(axis=None)
    with pytest.raises(ValueError, match="'day'"):
        finetuned_model.predict(test.assign(day="soon"))


def test_times_as_continuous_columns():
    frame = make_frame()
    seconds = frame["b"] * 86400
    days = pd.to_datetime(seconds, unit="s")

    def pretrain_and_embed(column):
        model = pretrain_model(frame=frame.assign(b=column))
        return model.datamodule.preprocess_data(frame.assign(b=column))[0]["b"], model.embed(frame.assign(b=column))

    expected_feature, duration_embeddings = pretrain_and_embed(seconds)
    durations = [(days - pd.Timestamp(0)).astype(object), pd.to_timedelta(seconds, unit="s")]
    for column in durations:
        assert pretrain_and_embed(column)[1].equals(duration_embeddings)
    feature, date_embeddings = pretrain_and_embed(days)  # A date also has cyclic features.
    assert feature.equals(expected_feature)
    dates = [days.dt.date, days.dt.strftime("%Y-%m-%d"), days.dt.to_period("D"), days.astype("timestamp[ms][pyarrow]")]
    for column in dates:
        assert pretrain_and_embed(column)[1].equals(date_embeddings)


def test_missing_zero_and_unseen_categories(pretrained_model):
    def code(**cells):
        return pretrained_model.embed(TEST.head(1).assign(**cells))

    assert not code(grade=0).equals(code(grade=np.nan)) and not code(b=np.nan).equals(code(b=make_frame()["b"].mean()))
    assert code(colour="mauve").equals(code(colour=None))
    assert not any(code(grade=17).equals(code(grade=level)) for level in (0, 1, 2, np.nan))
    unseen = make_frame(80, 1).assign(colour=lambda frame: frame["colour"].replace("red", "mauve"))
    assert (
        finetune_model(pretrained_model, unseen, validation=TEST.assign(colour="teal"))
        .predict(TEST)
        .notna()
        .all(axis=None)
    )


@pytest.mark.parametrize("config", PRETEXTS)
def test_missing_values_in_columns_that_were_complete_in_training(config):
    model = build_model(config())
    model.pretrain(make_frame().dropna(), validation=TEST.assign(a=np.nan, colour=None))
    assert np.isfinite(model.model.history[-1]["valid_loss"])
    finetuned_model = finetune_model(model, make_frame().assign(a=np.nan), unlabeled=make_frame(), consistency="core")
    assert finetuned_model.predict(TEST).notna().all(axis=None)


def test_empty_and_constant_columns_are_ignored():
    model = pretrain_model(COREConfig(), make_frame().assign(a=np.nan, count=0.1, colour=None, grade="same"))
    assert np.isfinite(model.model.history[-1]["valid_loss"])
    assert model.embed(TEST.assign(count=1e6, colour="x", grade="y")).equals(
        model.embed(TEST.assign(count=0.1, colour=None, grade="same"))
    )


def test_outlier_does_not_dominate_the_scale():
    clean, wild = make_frame(), make_frame()
    wild.loc[[3, 50], "a"] = 1000 * clean["a"].std(), -1e9
    scaled = [pretrain_model(frame=frame, max_epochs=1).datamodule.table.values[:, 0] for frame in (clean, wild)]
    assert scaled[1].abs().max() < 30 and (scaled[0] - scaled[1]).abs().median() < 0.05


def test_outlier_does_not_dominate_the_scale_of_a_sparse_column():
    frame = make_frame(1000).assign(a=[*range(1, 41), 1e9, *[0] * 959])
    data = build_model(VIMEConfig(encoder_config=make_mlp_config()), {"validation_split": 0}).prepare_dataloader(frame)
    assert data.table.values[39, 0] - data.table.values[-1, 0] > 3


def test_the_split_is_by_position_and_keeps_every_class_in_training(pretrained_model):
    frame = pd.concat([make_frame(50), make_frame(50, 1)])
    assert len(pretrain_model(frame=frame).datamodule.validation_dataset) == 20
    twenty = make_frame(20).assign(y=["rare", *["yes", "no"] * 9, "scarce"])
    for seed in range(8):
        data = pretrained_model.create_finetune_model("classification", train=twenty, seed=seed).datamodule
        assert data.train_dataset.target.unique().tolist() == [0, 1, 2, 3]
    assert finetune_model(pretrained_model, twenty).predict(TEST.head(1)).shape == (1, 5)


@pytest.mark.parametrize("split", [0, None])
def test_no_validation_split_and_one_row_batches(split):
    settings = {"early_stopping": "valid_loss", "checkpoints": "valid_loss", "load_best": True, "batch_size": 1}
    model = pretrain_model(
        COREConfig(encoder_config=make_mlp_config(use_batch_norm=True)),
        make_frame(12),
        {"validation_split": split},
        **settings,
    )
    finetuned_model = finetune_model(model, make_frame(12))
    assert len(finetuned_model.datamodule.train_dataset) == 12
    assert np.isfinite(finetuned_model.evaluate(TEST.head(1), verbose=False)[0]["test_loss"])


def test_targets_are_read_only_where_they_are_needed(finetuned_model):
    assert finetuned_model.predict(TEST.assign(y=np.nan)).equals(finetuned_model.predict(TEST.drop(columns="y")))
    assert pretrain_model(frame=make_frame().drop(columns="y")).embed(TEST).equals(pretrain_model().embed(TEST))
    assert finetuned_model.evaluate(TEST.assign(y=TEST["y"].mask(TEST.index < 5))) == finetuned_model.evaluate(
        TEST.iloc[5:]
    )
    with pytest.raises(ValueError, match=r"missing.*'y'"):
        finetuned_model.evaluate(TEST.drop(columns="y"))
    with pytest.raises(ValueError, match=r"'y'.*'maybe'"):
        finetuned_model.evaluate(TEST.assign(y="maybe"))


@pytest.mark.parametrize(
    ("corrupt_frame", "message"),
    [
        (lambda frame: frame.assign(a=frame["a"].mask(frame.index == 4, -np.inf)), "'a'.*-inf.*index 4"),
        (lambda frame: frame.assign(a=frame["a"].mask(frame.index == 4, "1,5")), "'a'.*'1,5'"),
        (lambda frame: frame.drop(columns="colour"), "missing.*'colour'"),
        (lambda frame: frame.head(0), "empty"),
        (lambda frame: pd.concat([frame, frame["a"]], axis=1), "more than one.*'a'"),
        (lambda frame: frame.to_numpy(), "DataFrame.*ndarray"),
    ],
)
def test_invalid_frames_raise_at_every_stage(pretrained_model, finetuned_model, corrupt_frame, message):
    for call in (
        build_model(VIMEConfig()).pretrain,
        pretrained_model.embed,
        finetuned_model.predict,
        lambda frame: finetune_model(pretrained_model, frame),
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            call(corrupt_frame(make_frame()))


def test_invalid_columns_and_targets_raise(pretrained_model):
    cases = {
        "'colour' holds True": lambda: pretrained_model.embed(TEST.assign(colour=True)),
        "only one class": lambda: finetune_model(pretrained_model, make_frame().assign(y="yes")),
        "no labeled rows": lambda: finetune_model(pretrained_model, make_frame().assign(y=None)),
        "'y' should hold numbers": lambda: finetune_model(pretrained_model, task="regression"),
        "among the feature": lambda: finetune_model(pretrained_model, target="a"),
        "declared twice": lambda: pretrain_model(data={"categorical_cols": ["a"]}),
        "'b' has missing": lambda: pretrain_model(data={"handle_missing_values": False}),
        "unseen category 'x'": lambda: pretrain_model(data={"handle_unknown_categories": False}).embed(
            TEST.assign(colour="x")
        ),
        "'a'.*box-cox": lambda: pretrain_model(data={"continuous_feature_transform": "box-cox"}),
    }
    for message, call in cases.items():
        with pytest.raises(ValueError, match=message):
            call()


def make_random_table(random):
    """Return a random table, its DataConfig arguments, and the name of its invalid column, if any."""
    rows = int(random.choice([4, 20, 33, 90]))
    numbers = [
        lambda: random.normal(size=rows) * 10.0 ** random.integers(-12, 12),
        lambda: random.poisson(0.2, rows),
        lambda: np.append(random.normal(size=rows - 1), 1e9),
        lambda: 1e15 + random.integers(0, 9, rows),
        lambda: np.full(rows, random.choice([np.nan, 3.3])),
        lambda: random.random(rows) < 0.5,
    ]
    categories = [
        lambda: random.choice(["x", "y", "", "nan"], rows),
        lambda: np.arange(rows),
        lambda: [None] * rows,
        numbers[-1],
    ]
    continuous = {f"n{i}": random.choice(numbers)() for i in range(random.integers(0, 6))}
    categorical = {f"c{i}": random.choice(categories)() for i in range(random.integers(not continuous, 4))}
    frame = pd.DataFrame(continuous | categorical)
    frame = frame.mask(random.random(frame.shape) < random.choice([0, 0.3]))
    frame = frame.assign(y=np.arange(rows) % 3).set_axis(random.integers(0, 9, rows))
    frame = random.choice([lambda f: f, pd.DataFrame.convert_dtypes, lambda f: f.astype(object)])(frame)
    invalid_column = "n0" if continuous and random.random() < 0.15 else None
    if invalid_column:
        frame[invalid_column] = [[np.inf, "many"][random.integers(2)], *frame[invalid_column].iloc[1:]]
    transform = random.choice([None, None, "quantile_normal", "yeo-johnson"])
    return (
        frame,
        {
            "continuous_cols": list(continuous),
            "categorical_cols": list(categorical),
            "continuous_feature_transform": transform,
        },
        invalid_column,
    )


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("method", [*PRETEXTS, SemiSupervisedConfig])
def test_generated_tables_give_finite_outputs_or_a_named_error(method, seed):
    random = np.random.default_rng([seed, len(method.__name__), ord(method.__name__[0])])
    frame, data, invalid_column = make_random_table(random)
    task, encoder = (
        str(random.choice(["classification", "regression"])),
        [None, make_mlp_config(use_batch_norm=True)][seed % 2],
    )
    extras = {
        "consistency": str(random.choice(["core", "vime"])),
        "augmentation": [None, "gaussian", "conditional", "ddlk"][seed % 4],
    }

    def run():
        if method is not SemiSupervisedConfig:
            return finetune_model(
                pretrain_model(method(encoder_config=encoder), frame, data), frame, task, unlabeled=frame, **extras
            )
        model = build_model(method(task=task, encoder_config=encoder, **extras), data)
        model.fit(frame, unlabeled=frame)
        return model

    if invalid_column:
        with pytest.raises(ValueError, match=repr(invalid_column)):
            run()
    else:
        model = run()
        assert np.isfinite(model.predict(frame).astype(float)).all(axis=None) and np.isfinite(model.embed(frame)).all(
            axis=None
        )
