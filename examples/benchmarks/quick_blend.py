"""A fast supervised baseline: four standard learners, weighted by their out-of-fold predictions."""

import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier, LGBMRegressor
from scipy.special import softmax
from sklearn.base import BaseEstimator, clone, is_classifier
from sklearn.ensemble import ExtraTreesClassifier, ExtraTreesRegressor
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from sklearn.linear_model import RidgeCV
from sklearn.model_selection import KFold
from sklearn.preprocessing import QuantileTransformer, StandardScaler

from examples.benchmarks.baselines import make_numeric_transformer
from examples.benchmarks.splits import Split
from pt_core_plugin.data.targets import Targets, Task
from pt_core_plugin.ensemble.combiner import fit_combiner


def _make_learners(X: np.ndarray, targets: Targets, seed: int) -> dict[str, BaseEstimator]:
    feature_norm = np.sqrt(X.var(0).sum())
    kernel = kernels.ConstantKernel() * kernels.Matern(2 * feature_norm) + feature_norm**-2 * kernels.DotProduct(
        1, "fixed"
    )
    gaussian_process = GaussianProcessRegressor(kernel + kernels.WhiteKernel(0.3), normalize_y=True).fit(
        X, targets.matrix
    )
    boosting_parameters = {
        "num_leaves": 6,
        "learning_rate": 0.05,
        "min_child_samples": 10,
        "colsample_bytree": min(0.5, 80 / X.shape[1]),
    }
    forest = ExtraTreesClassifier if targets.is_classification else ExtraTreesRegressor
    return {
        "extra trees": forest(100, min_samples_leaf=2, max_features=0.3, random_state=seed),
        "LightGBM": (LGBMClassifier if targets.is_classification else LGBMRegressor)(
            **boosting_parameters, n_jobs=1, verbose=-1
        ),
        "linear": RidgeCV(np.geomspace(0.1, 1e4, 11)),
        "process": GaussianProcessRegressor(gaussian_process.kernel_, optimizer=None, normalize_y=True),
    }


def _fit_and_predict(learner: BaseEstimator, X: np.ndarray, targets: Targets, X_test: np.ndarray) -> np.ndarray:
    if not is_classifier(learner):
        return clone(learner).fit(X, targets.matrix.squeeze()).predict(X_test).reshape(len(X_test), -1)
    model, probabilities = clone(learner).fit(X, targets.values), np.zeros((len(X_test), targets.output_dim))
    probabilities[:, model.classes_] = model.predict_proba(X_test)
    return np.log(probabilities + 0.02 / targets.output_dim)


def evaluate_quick_blend(data: Split, label_count: int, seed: int) -> dict[str, float]:
    transformer = make_numeric_transformer(data.X, QuantileTransformer(n_quantiles=100), StandardScaler()).fit(
        data.X.iloc[:label_count]
    )
    X, X_test, y = (
        transformer.transform(data.X.iloc[:label_count]),
        transformer.transform(data.X_test),
        data.y.iloc[:label_count],
    )
    values, classes = (((y - y.mean()) / y.std()).to_numpy(), []) if data.is_regression else pd.factorize(y, sort=True)
    task = Task.REGRESSION if data.is_regression else Task.CLASSIFICATION
    targets = Targets(task, values, np.ones(label_count), output_dim=max(len(classes), 1))
    learners, folds = _make_learners(X, targets, seed), list(KFold(5).split(X))
    oof_predictions = {
        name: np.concatenate(
            [
                _fit_and_predict(learner, X[train_indices], targets[train_indices], X[validation_indices])
                for train_indices, validation_indices in folds
            ]
        )
        for name, learner in learners.items()
    }
    combiner = fit_combiner(oof_predictions, targets)
    outputs = combiner.combine(
        {name: _fit_and_predict(learners[name], X, targets, X_test) for name in combiner.weights}
    )
    return data.score_predictions(
        y.mean() + y.std() * outputs[:, 0] if data.is_regression else softmax(outputs, axis=1), classes
    )
