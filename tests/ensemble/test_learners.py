import numpy as np
import pytest
import torch
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from sklearn.linear_model import Ridge

from pt_core_plugin.data.table import EncodedTable, Schema
from pt_core_plugin.data.targets import Targets, Task
from pt_core_plugin.ensemble.base import CrossValidationData
from pt_core_plugin.ensemble.combiner import fit_combiner
from pt_core_plugin.ensemble.learners.linear import LinearLearner
from pt_core_plugin.ensemble.neighbors import compute_distances
from pt_core_plugin.ensemble.nystroem import NystroemBasis, compute_matern_kernel
from pt_core_plugin.ensemble.registry import make_base_learners
from pt_core_plugin.ensemble.representations import FeatureSetTransformer
from pt_core_plugin.ensemble.ridge import fit_ridge

RANDOM = np.random.default_rng(0)
POINTS = RANDOM.normal(size=(400, 2))
ROWS = EncodedTable(torch.tensor(POINTS, dtype=torch.float32), Schema(2))
FEATURES = FeatureSetTransformer(ROWS, lambda rows: rows.values).transform(ROWS)
LABELS, FOLDS = (POINTS[:120, 0] > 0).astype(int), np.arange(120) % 3


def make_learners():
    return make_base_learners() | {"linear": LinearLearner()}


for_each_learner = pytest.mark.parametrize("name", make_learners())


def predict_out_of_fold(name, labels, weights=None):
    targets = Targets(Task.CLASSIFICATION, labels, np.ones(120) if weights is None else weights, 2)
    data = CrossValidationData(FEATURES, targets, FOLDS, 0)
    return data.predict_out_of_fold(make_learners()[name].fit_folds(data))


@for_each_learner
def test_learner_is_accurate_and_ignores_the_labels_of_the_validation_fold(name):
    predictions = predict_out_of_fold(name, LABELS)
    after_flip = predict_out_of_fold(name, np.where(FOLDS == 0, 1 - LABELS, LABELS))
    assert (predictions.argmax(1) == LABELS).mean() > 0.85
    assert np.array_equal(predictions[FOLDS == 0], after_flip[FOLDS == 0]) and not np.allclose(predictions, after_flip)


@for_each_learner
def test_learner_respects_sample_weights(name):
    is_wrong = np.arange(120) % 5 < 3
    predictions = predict_out_of_fold(name, np.where(is_wrong, 1 - LABELS, LABELS), np.where(is_wrong, 0.001, 2.5))
    assert (predictions.argmax(1) == LABELS).mean() > 0.75


def test_column_screening_keeps_linear_nonlinear_and_categorical_effects():
    values = np.random.default_rng(1).normal(size=(400, 1500)).astype(np.float32)
    values[:, -1] = np.arange(400) % 4
    y = values[:, 700] + 2 * np.abs(values[:, 900]) + 2 * (values[:, -1] == 2)
    rows = EncodedTable(torch.from_numpy(values), Schema(1499, (4,)))
    targets = Targets(Task.REGRESSION, (y - y.mean()) / y.std(), np.ones(400))
    data = CrossValidationData(FeatureSetTransformer(rows, None).transform(rows), targets, np.arange(400) % 3, 0)
    predictions = data.predict_out_of_fold(make_base_learners()["trees"].fit_folds(data))
    assert targets.compute_losses(predictions).mean() < 0.25


@pytest.mark.parametrize("feature_count", [5, 80])
def test_ridge_matches_weighted_ridge_regression(feature_count):
    features, weights = RANDOM.normal(size=(40, feature_count)), RANDOM.uniform(0.5, 1.5, 40)
    targets = features[:, :2] + 0.5 * RANDOM.normal(size=(40, 2))
    result = fit_ridge(features, targets, weights)
    expected = Ridge(result.penalty).fit(features, targets, weights).predict(2 * features)
    np.testing.assert_allclose(result.model.predict(2 * features), expected, atol=1e-6)


def test_nystroem_with_all_rows_as_inducing_points_matches_a_gaussian_process():
    points, values = POINTS[:50], np.sin(2 * POINTS[:50, 0]) + 0.2 * RANDOM.normal(size=50)
    basis = NystroemBasis(points, 0.5)
    result = basis.fit(points, Targets(Task.REGRESSION, values, np.ones(50)))
    kernel = kernels.Matern(3**0.5 * basis.length_scale, nu=1.5) + kernels.ConstantKernel(1e5)
    process = GaussianProcessRegressor(kernel, alpha=result.penalty, optimizer=None).fit(points, values)
    actual = result.model.predict(compute_matern_kernel(compute_distances(POINTS, points) / basis.length_scale))
    np.testing.assert_allclose(actual[:, 0], process.predict(POINTS), atol=5e-3)


def test_combiner_weights_follow_many_labels_and_are_regularized_with_few():
    truth = RANDOM.normal(size=2000)
    noise_scales = {"good": 0.3, "bad": 5}
    predictions = {
        name: 7 * (truth + scale * RANDOM.normal(size=2000))[:, None] for name, scale in noise_scales.items()
    }
    targets = Targets(Task.REGRESSION, truth, np.ones(2000))
    combiner = fit_combiner(predictions, targets)
    assert targets.compute_losses(combiner.combine(predictions)).mean() < 0.09 and combiner.weights["good"] > 0.9
    with_few_labels = fit_combiner({name: values[:4] for name, values in predictions.items()}, targets[np.arange(4)])
    assert with_few_labels.weights["bad"] > 0.1 > combiner.weights.get("bad", 0)


def make_regression_data(row_count, effort=1.0):
    values = np.random.default_rng(2).normal(size=(row_count, 2)).astype(np.float32)
    rows = EncodedTable(torch.from_numpy(values), Schema(2))
    targets = Targets(Task.REGRESSION, np.sin(2 * values[:, 0].astype(float)), np.ones(row_count))
    features = FeatureSetTransformer(rows[:100], None).transform(rows)
    return CrossValidationData(features, targets, np.arange(row_count) % 5, 0, effort=effort)


def test_effort_scales_the_trees_and_the_inducing_points():
    sizes = []
    for effort in (1, 0.25):
        data, learners = make_regression_data(500, effort), make_base_learners()
        trees, kernel = learners["trees"], learners["focused kernel"]
        for learner in (trees, kernel):
            learner.prepare(data)
            learner.finalize(data)
            assert data.targets.compute_losses(learner.predict(data.features)).mean() < 0.05
        sizes.append((trees.booster.num_trees(), len(kernel.inducing_points)))
    assert sizes == [(150, 500), (75, 250)]


@pytest.mark.parametrize("fold", [0, 3, 4])
def test_folds_that_share_a_fit_ignore_their_own_labels(fold):
    data = make_regression_data(10_500)
    predictions = data.predict_out_of_fold(make_base_learners()["additive"].fit_folds(data))
    assert data.targets.compute_losses(predictions).mean() < 0.05
    data.targets.values[data.folds == fold] *= -1
    after_flip = data.predict_out_of_fold(make_base_learners()["additive"].fit_folds(data))
    assert np.array_equal(predictions[data.folds == fold], after_flip[data.folds == fold])
    assert not np.allclose(predictions, after_flip)
