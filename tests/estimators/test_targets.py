import tracemalloc

import numpy as np
import pandas as pd
import pytest
from helpers import CONTINUOUS, make_frame, make_mlp_config
from scipy import sparse
from sklearn.metrics import roc_auc_score

from pt_core_plugin import SelfSupervisedEncoder, SemiSupervisedClassifier, SemiSupervisedRegressor, VIMEConfig

SETTINGS = {"effort": 0.02, "folds": 2, "random_state": 0, "pretraining": VIMEConfig(make_mlp_config())}
FRAME = make_frame()
X, IS_LABELED = FRAME[CONTINUOUS], FRAME.index < 60


def test_ambiguous_minus_one_label_requires_missing_label():
    labels_with_sentinel = FRAME["tier"].where(IS_LABELED, -1)
    with pytest.raises(ValueError, match=r"-1.*missing_label"):
        SemiSupervisedClassifier(**SETTINGS).fit(X, labels_with_sentinel)
    with_sentinel = SemiSupervisedClassifier(missing_label=-1, **SETTINGS).fit(X, labels_with_sentinel)
    with_nan = SemiSupervisedClassifier(**SETTINGS).fit(X, FRAME["tier"].where(IS_LABELED))
    np.testing.assert_array_equal(with_sentinel.predict_proba(X), with_nan.predict_proba(X))
    assert with_sentinel.score(X, labels_with_sentinel) == with_nan.score(
        X[IS_LABELED], labels_with_sentinel[IS_LABELED]
    )
    with pytest.raises(ValueError, match="missing_label"):
        with_nan.score(X, labels_with_sentinel)


@pytest.mark.parametrize(
    ("y", "settings"),
    [
        (FRAME["tier"] - 1, {"missing_label": None}),
        ((FRAME["tier"] - 1).where(IS_LABELED), {}),
        (np.where(FRAME["a"] > 0, 1, -1), {}),
    ],
)
def test_unambiguous_minus_one_label_is_a_class(y, settings):
    assert SemiSupervisedClassifier(**settings, **SETTINGS).fit(X, y).classes_[0] == -1


def test_misaligned_index_or_wrong_label_type_raises_value_error():
    estimator = SemiSupervisedClassifier(**SETTINGS).fit(X, FRAME["tier"])
    for method in (estimator.fit, estimator.score, SemiSupervisedRegressor(**SETTINGS).fit):
        with pytest.raises(ValueError, match="index"):
            method(X, FRAME["tier"].sort_values())
    with pytest.raises(ValueError, match="'y' holds"):
        estimator.score(X, FRAME["colour"])
    assert estimator.score(X, FRAME["tier"].astype(str)) == estimator.score(X, FRAME["tier"])
    assert estimator.score(X.set_axis(X.index + 1000), FRAME["tier"]) == estimator.score(X, FRAME["tier"])


def test_constant_target_is_predicted():
    predicted = SemiSupervisedRegressor(**SETTINGS).fit(X, np.where(IS_LABELED, 0.1, np.nan)).predict(X)
    np.testing.assert_allclose(predicted, 0.1, rtol=1e-9)


@pytest.mark.parametrize("seed", range(3))
def test_rare_class_is_ranked_at_low_effort(seed):
    frame = make_frame(3000, seed)
    y = frame["price"] > frame["price"].quantile(0.97)
    estimator = SemiSupervisedClassifier(effort=0.05, random_state=0).fit(frame[CONTINUOUS], y.where(y.index < 300))
    assert roc_auc_score(y[300:], estimator.predict_proba(frame[300:])[:, 1]) > 0.95


def test_encoder_uses_the_configured_learning_rate():
    low_rate_history, high_rate_history = (
        SelfSupervisedEncoder(VIMEConfig(learning_rate=learning_rate), effort=0.05, random_state=0)
        .fit(X)
        .model_.model.history
        for learning_rate in (1e-7, 3e-3)
    )
    assert high_rate_history[-1]["train_loss"] < 0.95 * low_rate_history[-1]["train_loss"]


def test_sparse_matrices_are_accepted_up_to_the_size_limit():
    dense = X.fillna(0).to_numpy()
    estimator = SemiSupervisedClassifier(**SETTINGS).fit(sparse.csr_matrix(dense), FRAME["y"])
    np.testing.assert_array_equal(estimator.predict_proba(sparse.coo_array(dense)), estimator.predict_proba(dense))
    with pytest.raises(ValueError, match="250,000,000 cells"):
        estimator.fit(sparse.csr_matrix((100_000, 100_000)), np.zeros(100_000))


def test_predict_allocates_no_row_by_class_matrix():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(60_000, 2)))
    estimator = SemiSupervisedClassifier(**SETTINGS | {"effort": 0.002}).fit(frame[:1000], np.arange(1000) % 250)
    tracemalloc.start()
    estimator.predict(frame)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 60_000 * 250 * 8 / 2


def test_trend_of_a_correlated_column_does_not_continue_alone():
    random = np.random.default_rng(0)
    cost = random.choice([0, 10], 400)  # Two values cannot confirm a trend.
    profit = random.normal(size=400)
    model = SemiSupervisedRegressor(**SETTINGS).fit(pd.DataFrame({"income": cost + profit, "cost": cost}), profit)
    (prediction,) = model.predict(pd.DataFrame({"income": [30], "cost": [30]}))
    assert abs(prediction) < 2 * profit.max()
