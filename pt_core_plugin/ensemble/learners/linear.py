"""A linear model that needs no calibration, for label sets that are too small for cross-validation."""

import numpy as np
from sklearn.linear_model import LogisticRegression

from pt_core_plugin.data.targets import BINARY_LOGIT_FACTORS, Targets
from pt_core_plugin.ensemble.base import RefitLearner
from pt_core_plugin.ensemble.representations import FeatureSets
from pt_core_plugin.ensemble.ridge import MAX_SOLVER_ITERATION_COUNT, LinearModel, fit_ridge
from pt_core_plugin.state import stored


@stored("linear_learner", "model")
class LinearLearner(RefitLearner):
    """Logistic regression with scikit-learn's default penalty, or Bayesian ridge regression."""

    def fit(self, features: FeatureSets, targets: Targets) -> None:
        inputs = features["pca"]
        if not targets.is_classification:
            self.model = fit_ridge(inputs, targets.matrix, targets.weights).model
            return
        # A class that is absent from a fold keeps its smoothed prior.
        coefficients, intercept = np.zeros((inputs.shape[1], targets.output_dim)), targets.baseline_prediction
        if np.ptp(targets.values):
            model = LogisticRegression(max_iter=MAX_SOLVER_ITERATION_COUNT)
            model.fit(inputs, targets.values, sample_weight=targets.weights)
            factors = BINARY_LOGIT_FACTORS if len(model.classes_) == 2 else 1
            coefficients[:, model.classes_] = model.coef_.T * factors
            intercept[model.classes_] = model.intercept_ * factors
        self.model = LinearModel(coefficients, intercept)

    def predict(self, features: FeatureSets) -> np.ndarray:
        return self.model.predict(features["pca"])
