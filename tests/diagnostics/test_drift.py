"""`measure_drift`, and the comparison that `fit` makes."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import ks_2samp
from synthetic import SETTINGS, fit_regressor, keep_first_labels, make_gaussian_frame

from pt_core_plugin import SemiSupervisedClassifier, SemiSupervisedRegressor, load_estimator
from pt_core_plugin.data.frames import FrameSubset
from pt_core_plugin.diagnostics.drift import DriftReference

pytestmark = pytest.mark.filterwarnings("error:The unlabeled rows differ")


def make_table(row_count, seed):
    random = np.random.default_rng(seed)
    return make_gaussian_frame(row_count, 2, seed).assign(
        count=2 * random.integers(0, 3, row_count), city=random.choice(list("abcdefghijkl"), row_count), constant=1
    )


TABLE, NEW_ROWS = make_table(800, 0), make_table(1000, 1)


def list_drifted_columns(report):
    return report.index[report["drifted"]].tolist()


@pytest.fixture(scope="module")
def model():
    return fit_regressor(TABLE, keep_first_labels(TABLE.x0, 300))


def test_random_labels_have_no_drift(model):
    assert list(model.drift_.index) == list(TABLE) and not model.drift_["drifted"].any()
    assert model.drift_.loc["constant", ["distance", "p_value"]].isna().all()
    pd.testing.assert_frame_equal(model.measure_drift(TABLE[300:]), model.drift_)
    for rows in (NEW_ROWS, NEW_ROWS[:1]):
        assert not model.measure_drift(rows)["drifted"].any()


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("x1", NEW_ROWS.x1 + 0.6),
        ("x1", NEW_ROWS.x1 * 3),
        ("x1", NEW_ROWS.x1.mask(NEW_ROWS.index < 200)),
        ("x1", np.nan),
        ("count", NEW_ROWS["count"].replace(2, 1)),
        ("city", NEW_ROWS.city.mask(NEW_ROWS.index < 200, "unseen")),
        ("city", NEW_ROWS.city.replace({"a": "b", "c": "d", "e": "f"})),
    ],
)
def test_only_the_changed_column_has_drifted(model, name, values):
    assert list_drifted_columns(model.measure_drift(NEW_ROWS.assign(**{name: values}))) == [name]


def test_distances_match_their_definitions(model):
    rows = NEW_ROWS.assign(x1=NEW_ROWS.x1 + 1, city=NEW_ROWS.city.replace("a", "b"))
    distances = model.measure_drift(rows)["distance"]
    assert distances["x1"] == pytest.approx(ks_2samp(TABLE.x1[:300], rows.x1).statistic, abs=0.03)
    labeled, new = (frame.city.value_counts(normalize=True) for frame in (TABLE[:300], rows))
    assert distances["city"] == pytest.approx(labeled.sub(new, fill_value=0).abs().sum() / 2)


def test_fit_warns_of_labels_from_one_region_and_saving_keeps_the_result():
    X = TABLE[["x0", "x1"]]
    with pytest.warns(UserWarning, match=r"differ from the labeled rows in the columns \['x1'\]") as records:
        model = fit_regressor(X, X.x0.where(X.x1 < -0.7))
    assert records[-1].filename.endswith("synthetic.py")
    model.save_model("model")
    loaded = load_estimator("model")
    pd.testing.assert_frame_equal(loaded.drift_, model.drift_)
    assert list_drifted_columns(loaded.measure_drift(NEW_ROWS)) == ["x1"]
    assert model.fit(X[:100], X.x0[:100]).drift_ is None


def test_weights_or_a_prior_that_correct_the_labels_give_no_warning():
    X = make_gaussian_frame(1500, 2)
    y = X.x0 > 1
    is_labeled = y.groupby(y).cumcount() < 100
    arguments = {"X": X[is_labeled], "y": y[is_labeled], "unlabeled": make_gaussian_frame(1000, 2, seed=1)}
    with pytest.warns(UserWarning, match=r"columns \['x0'\]"):
        SemiSupervisedClassifier(**SETTINGS).fit(**arguments)
    with_prior = SemiSupervisedClassifier(class_prior=[0.84, 0.16], **SETTINGS).fit(**arguments)
    weights = np.where(y[is_labeled], 0.16, 0.84)
    with_weights = SemiSupervisedClassifier(**SETTINGS).fit(**arguments, sample_weight=weights)
    assert not with_prior.drift_["drifted"].any() and not with_weights.drift_["drifted"].any()


@pytest.mark.parametrize("has_groups", [True, False])
def test_copies_and_groups_count_as_one_observation(has_groups):
    groups = np.arange(900) // 15
    X = make_gaussian_frame(60).take(groups).reset_index(drop=True) + 0.1 * has_groups * make_gaussian_frame(900)
    model = fit_regressor(X, keep_first_labels(X.x0, 300), groups=groups if has_groups else None)
    assert model.drift_["distance"].max() > 0.2 and not model.drift_["drifted"].any()


@pytest.mark.parametrize(("label_count", "group_size"), [(20, 1), (300, 1), (300, 10), (300, 60)])
def test_at_most_one_percent_of_random_splits_have_drift(model, label_count, group_size):
    preprocessor, random = model._pretrained.preprocessor, np.random.default_rng(0)
    rows = preprocessor.transform([FrameSubset.from_frame(NEW_ROWS)])
    groups, alarm_count = np.arange(len(rows)) // group_size, 0
    for _ in range(100):
        sample = rows[torch.from_numpy(random.permutation(len(rows))[groups])]
        weights = sample.values[:label_count, 0].exp().numpy() ** random.integers(2)
        reference = DriftReference.from_rows(sample, weights, groups[:label_count])
        alarm_count += reference.compare_rows(sample[label_count:], preprocessor, list(TABLE))["drifted"].any()
    assert alarm_count <= 1


def test_text_drifts_with_its_topic_but_not_with_new_rows():
    random = np.random.default_rng(0)
    vocabulary = np.array(["".join(letters) for letters in random.choice(list("abcdefghijklmnop"), (400, 5))])

    def make_texts(topics):
        indices = 200 * random.choice(topics, (250, 1)) + random.integers(0, 200, (250, 12))
        return pd.DataFrame({"note": [" ".join(words) for words in vocabulary[indices]]})

    model = SemiSupervisedRegressor(column_types={"note": "text"}, **SETTINGS)
    model.fit(make_texts([0, 1]), random.normal(size=250))
    assert list_drifted_columns(model.measure_drift(make_texts([0, 1]))) == []
    assert list_drifted_columns(model.measure_drift(make_texts([1]))) == ["note"]
