import pickle
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import CATEGORICAL, CONTINUOUS, finetune_model, make_frame, make_mlp_config
from pytorch_tabular import TabularModel
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import average_precision_score, log_loss, roc_auc_score
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC
from sklearn.utils.estimator_checks import parametrize_with_checks

from pt_core_plugin import (
    COREConfig,
    SelfSupervisedEncoder,
    SemiSupervisedClassifier,
    SemiSupervisedRegressor,
    VIMEConfig,
)
from pt_core_plugin.data.frames import FrameSubset
from pt_core_plugin.ensemble.base import RefitLearner
from pt_core_plugin.ensemble.registry import LEARNERS, register_learner

SETTINGS = {"effort": 0.05, "random_state": 0, "progress": False, "accelerator": "cpu"}
SMALL_ENCODER_SETTINGS = SETTINGS | {"pretraining": VIMEConfig(encoder_config=make_mlp_config("16"))}
TRAIN, TEST = make_frame(300), make_frame(200, 9)
X, IS_LABELED = TRAIN[CONTINUOUS + CATEGORICAL], TRAIN.index < 80


@pytest.fixture(scope="module")
def classifier():
    return SemiSupervisedClassifier(**SETTINGS).fit(X, TRAIN["y"].where(IS_LABELED))


def test_classifier(classifier):
    assert classifier.score(TEST, TEST["y"]) > 0.85 and list(classifier.classes_) == ["no", "yes"]
    assert {"constant", "labels only", "fine-tuned", "blend"} <= set(classifier.summary_.index)
    assert classifier.summary_["weight"].iloc[:-1].sum() == pytest.approx(1)


def test_regressor_with_a_large_offset():
    regressor = SemiSupervisedRegressor(**SETTINGS).fit(X, (TRAIN["price"] + 1e13).where(IS_LABELED))
    assert regressor.score(TEST, TEST["price"] + 1e13) > 0.75


def test_input_types_give_the_same_model_without_side_effects(classifier, tmp_path, capfd):
    state, y = (
        torch.get_rng_state(),
        [label if is_labeled else None for label, is_labeled in zip(TRAIN["y"], IS_LABELED, strict=True)],
    )
    inputs = [(X.convert_dtypes().set_axis(np.zeros(300)), pd.array(y, "string")), (X.to_numpy(), y)]
    for features, labels in inputs:
        estimator = SemiSupervisedClassifier(**SETTINGS).fit(features, labels)
        np.testing.assert_array_equal(estimator.predict_proba(features), classifier.predict_proba(X.iloc[:, ::-1]))
    assert torch.equal(state, torch.get_rng_state())
    assert not list(tmp_path.iterdir())
    assert not "".join(capfd.readouterr())


def test_pickle_preserves_predictions_and_contains_no_rows(classifier):
    saved = pickle.dumps(classifier)
    np.testing.assert_array_equal(pickle.loads(saved).predict_proba(TEST), classifier.predict_proba(TEST))
    model = classifier.models_["fine-tuned"]
    assert model.model.head.layers[-1].weight.detach().numpy().tobytes() in saved  # Arrays are stored uncompressed.
    rows = model.datamodule.prepare_inference_dataloader(X).dataset.rows
    for values in rows.continuous[rows.observed.all(1)].numpy():
        assert values.tobytes() not in saved and values.astype(float).tobytes() not in saved


def test_prediction_is_independent_of_the_batch(classifier):
    single_row_predictions = np.concatenate([classifier.predict_proba(TEST.iloc[[index]]) for index in range(5)])
    np.testing.assert_allclose(single_row_predictions, classifier.predict_proba(TEST)[:5], atol=1e-5)


def test_progress_is_shown_on_a_terminal(capfd, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    SelfSupervisedEncoder(**SETTINGS | {"progress": True}).fit(X)
    assert "Pretraining" in capfd.readouterr().err


def test_pipeline_and_grid_search_with_missing_labels():
    pipeline = make_pipeline(
        SelfSupervisedEncoder(COREConfig(knockoffs="gaussian"), **SETTINGS), LogisticRegression()
    ).set_output(transform="pandas")
    assert pipeline.fit(X, TRAIN["y"]).score(TEST, TEST["y"]) > 0.85
    grid = {"pretraining": [None, COREConfig(encoder_config=make_mlp_config(), knockoffs="gaussian")]}
    for cv, y in ((2, TRAIN["y"]), (KFold(2), TRAIN["y"].where(TRAIN.index % 4 == 0))):
        search = GridSearchCV(SemiSupervisedClassifier(folds=2, **SETTINGS), grid, cv=cv, error_score="raise")
        assert search.fit(X, y).best_score_ > 0.75


def test_pretrained_encoder_is_reused(classifier):
    encoder = SelfSupervisedEncoder(**SETTINGS).fit(X).model_
    estimator = SemiSupervisedClassifier(pretraining=encoder, **SETTINGS).fit(X, TRAIN["y"].where(IS_LABELED))
    np.testing.assert_array_equal(estimator.predict_proba(TEST), classifier.predict_proba(TEST))
    small_encoder = SelfSupervisedEncoder(**SMALL_ENCODER_SETTINGS).fit(X).model_
    estimator.set_params(pretraining=small_encoder).fit(X, TRAIN["y"].where(IS_LABELED))
    assert not np.allclose(estimator.predict_proba(TEST), classifier.predict_proba(TEST))


def test_column_types_are_inferred_and_malformed_numbers_are_reported():
    frame = X.assign(
        a=X["a"].astype(str), b=X["b"].astype(object).fillna(""), count=X["count"].astype(str), flag=X["a"] > 0
    )
    preprocessor = SelfSupervisedEncoder(**SMALL_ENCODER_SETTINGS).fit(frame).model_.datamodule.preprocessor
    assert preprocessor.continuous == ["a", "b", "grade"]
    assert preprocessor.categorical == ["count", "colour", "flag"]
    for column in (X["a"].astype(object), X["a"].astype(str)):
        with pytest.raises(ValueError, match=r"'a'.*'pending'"):
            SelfSupervisedEncoder(**SETTINGS).fit(X.assign(a=column.mask(X.index == 3, "pending")))


def test_missing_labels_never_become_a_class():
    masked = np.ma.masked_array(TRAIN["tier"].where(IS_LABELED, -1), ~IS_LABELED)
    assert list(SemiSupervisedClassifier(folds=2, **SMALL_ENCODER_SETTINGS).fit(X, masked).classes_) == [0, 1, 2]
    with pytest.raises(ValueError, match="'nan'"):
        SemiSupervisedClassifier(**SETTINGS).fit(X, np.array([*TRAIN["y"][1:], np.nan]))


def test_pretrained_model_must_have_the_same_columns(pretrained_model):
    with pytest.raises(ValueError, match="'extra'"):
        SemiSupervisedClassifier(pretraining=pretrained_model, **SETTINGS).fit(X.assign(extra=1), TRAIN["y"])


def test_twenty_labels_with_a_singleton_class():
    y = TRAIN["y"].where(TRAIN.index < 20).mask(TRAIN.index == 0, "rare")
    estimator = SemiSupervisedClassifier(**SMALL_ENCODER_SETTINGS).fit(X, y)
    assert estimator.predict_proba(TEST.head(1)).shape == (1, 3)
    assert estimator.score(TEST, TEST["y"]) > 0.75


def test_file_parsed_as_one_column_raises_value_error():
    with pytest.raises(ValueError, match="no column"):
        SemiSupervisedClassifier(**SETTINGS).fit(X.astype(str).agg(";".join, axis=1).to_frame("a;b"), TRAIN["y"])


def test_summary_scores_the_out_of_fold_predictions(classifier):
    labels, probabilities = TRAIN["y"][IS_LABELED] == "yes", classifier.oof_predictions_[:, 1]
    blend, summary = classifier.summary_.loc["blend"], classifier.summary_
    assert blend["auc"] == pytest.approx(roc_auc_score(labels, probabilities))
    assert blend["average_precision"] == pytest.approx(average_precision_score(labels, probabilities))
    assert blend["log_loss"] == pytest.approx(log_loss(labels, probabilities))
    assert blend["gain"] == pytest.approx(1 - blend["log_loss"] / summary.loc["labels only", "log_loss"])
    assert summary.loc["constant", ["auc", "accuracy_se"]].tolist() == pytest.approx([0.5, 0.5 / 80**0.5], rel=0.2)


@pytest.mark.parametrize(
    ("class_distance", "pseudo_labels", "expected"), [(8, True, True), (8, False, False), (1, True, False)]
)
def test_classifier_self_trains_only_on_well_separated_classes(class_distance, pseudo_labels, expected):
    labels = pd.Series(np.arange(300) % 2)
    points = np.random.default_rng(0).normal(size=(300, 2))
    points[:, 0] += class_distance * labels
    settings = (
        SMALL_ENCODER_SETTINGS | {"folds": 2, "effort": 0.02} | ({} if pseudo_labels else {"pseudo_labels": False})
    )
    summary = SemiSupervisedClassifier(**settings).fit(points, labels.where(IS_LABELED)).summary_
    assert ("self-trained" in summary.index) == expected


class NearestMeanLearner(RefitLearner):
    def fit(self, features, targets):
        self.means = np.stack([features["pca"][targets.values == index].mean(0) for index in range(2)])

    def predict(self, features):
        return -np.square(features["pca"][:, None] - self.means).sum(2)


def test_registered_learner_is_in_the_summary(classifier):
    with patch.dict(LEARNERS):
        assert register_learner("nearest mean")(NearestMeanLearner) is NearestMeanLearner
        summary = (
            SemiSupervisedClassifier(folds=2, **SMALL_ENCODER_SETTINGS).fit(X, TRAIN["y"].where(IS_LABELED)).summary_
        )
    assert summary.loc["nearest mean", "accuracy"] > 0.8
    assert "nearest mean" not in classifier.summary_.index


@pytest.mark.parametrize("corrupt", [lambda scores: scores * np.nan, lambda scores: scores[:, :1], np.ravel])
def test_learner_with_invalid_outputs_is_named(corrupt):
    class FaultyLearner(NearestMeanLearner):
        def predict(self, features):
            return corrupt(super().predict(features))

    with patch.dict(LEARNERS), pytest.raises(ValueError, match=r"FaultyLearner.predict must return finite values"):
        register_learner("faulty")(FaultyLearner)
        SemiSupervisedClassifier(folds=2, pretraining=None, **SETTINGS).fit(X, TRAIN["y"].where(IS_LABELED))


def predict_with_finetuned_network(estimator, frame):
    """Returns the logits or z-scores of the estimator's own network, without the regressor's extrapolation."""
    rows = estimator._pretrained.preprocessor.transform([FrameSubset.from_frame(frame)])
    return estimator._ensemble.learners["fine-tuned"].network(rows).detach().numpy()


def test_classifier_models_match_its_networks(classifier):
    classifier.models_["fine-tuned"].save_model("model")
    expected = softmax(predict_with_finetuned_network(classifier, TEST), axis=1)
    for model in (classifier.models_["fine-tuned"], TabularModel.load_model("model")):
        np.testing.assert_allclose(model.predict(TEST)[["y_0_probability", "y_1_probability"]], expected, atol=1e-5)


def test_regressor_models_match_its_networks():
    regressor = SemiSupervisedRegressor(folds=2, **SETTINGS).fit(X, TRAIN["price"].where(TRAIN.index < 40))
    rows = TRAIN[:40]  # Outside the labeled range, the model adds the extrapolated trend.
    predictions = regressor.models_["fine-tuned"].predict(rows[list(X)])
    np.testing.assert_allclose(predictions, predict_with_finetuned_network(regressor, rows), atol=1e-5)


def test_encoder_model_is_a_copy_that_matches_transform_and_can_be_finetuned():
    encoder = SelfSupervisedEncoder(**SMALL_ENCODER_SETTINGS).fit(X)
    model, expected = encoder.model_, encoder.transform(TEST)
    np.testing.assert_allclose(model.embed(TEST), expected, atol=1e-5)
    finetuned_model = finetune_model(model, TRAIN, target="y", learning_rate=0.02)
    assert (finetuned_model.predict(TEST)["y_prediction"] == TEST["y"]).mean() > 0.8
    model.model.encoder.backbone.linear_layers[0].weight.detach().zero_()
    np.testing.assert_array_equal(encoder.transform(TEST), expected)


class OracleClassifier(ClassifierMixin, BaseEstimator):
    """Predicts with the true labeling function, and asserts that no fold predicts one of its training rows."""

    def fit(self, X, y):
        self.classes_, self.seen_ = np.unique(y), {row.tobytes() for row in X}
        return self

    def predict_proba(self, X):
        assert len(self.seen_) == 400 or not self.seen_ & {row.tobytes() for row in X}
        return np.eye(2)[(np.sin(40 * X[:, 0]) > 0).astype(int)]


def test_extra_estimator_is_cross_validated_and_uninformative_learners_are_dropped():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(400, 3)))
    encoder = SelfSupervisedEncoder(**SMALL_ENCODER_SETTINGS).fit(frame).model_
    scaled = encoder.datamodule.preprocess_data(frame.rename(columns=str))[0]
    expected = np.sin(40 * scaled["0"]) > 0
    y = expected ^ (frame.index % 10 == 0)  # Without label noise, uninformative learners barely increase the loss.
    extra_estimators = {"oracle": OracleClassifier(), "svm": SVC()}
    estimator = SemiSupervisedClassifier(pretraining=encoder, extra_estimators=extra_estimators, **SETTINGS).fit(
        frame, y
    )
    assert estimator.summary_.loc["oracle", "weight"] > 0.5 and estimator.score(frame, expected) == 1
    assert estimator.summary_.loc[["svm", "fine-tuned"], "weight"].tolist() == [0, 0]
    assert list(estimator._ensemble.learners) == ["oracle"]
    assert estimator.models_ == {}


@pytest.mark.parametrize("extra_estimators", [[SVC()], {"trees": SVC()}, {"ridge": Ridge()}])
def test_invalid_extra_estimators_raise_an_error(extra_estimators):
    with pytest.raises((TypeError, ValueError), match="extra_estimators"):
        SemiSupervisedClassifier(extra_estimators=extra_estimators).fit(X, TRAIN["y"])


@parametrize_with_checks(
    [
        SemiSupervisedClassifier(folds=2, **SMALL_ENCODER_SETTINGS),
        SemiSupervisedRegressor(folds=2, **SMALL_ENCODER_SETTINGS),
        SelfSupervisedEncoder(**SMALL_ENCODER_SETTINGS),
    ],
    expected_failed_checks=lambda estimator: {
        f"check_sample_weight_equivalence_on_{kind}_data": "Repeating a row changes the folds and the pretraining."
        for kind in ("dense", "sparse")
    },
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)
