"""Multi-output Bayesian ridge regression, with the penalty that maximizes the marginal likelihood."""

from dataclasses import dataclass

import numpy as np

from pt_core_plugin.ops.matmul import matmul
from pt_core_plugin.state import stored

MAX_SOLVER_ITERATION_COUNT = 2000  # for logistic regression, which warns if it has not converged
_RELATIVE_PENALTIES = np.geomspace(1e-3, 1e3, 25)
_EPSILON = 1e-9


@stored("linear_model", "coefficients", "intercept")
@dataclass(frozen=True)
class LinearModel:
    """Coefficients of shape (feature_count, output_dim), and an intercept of shape (output_dim,)."""

    coefficients: np.ndarray
    intercept: np.ndarray

    def predict(self, features: np.ndarray) -> np.ndarray:
        return matmul(features, self.coefficients) + self.intercept


@dataclass(frozen=True)
class RidgeResult:
    """A fitted model, the penalty that was selected, and the log marginal likelihood at that penalty."""

    model: LinearModel
    penalty: float
    log_evidence: float


def fit_ridge(
    features: np.ndarray, targets: np.ndarray, weights: np.ndarray, relative_penalties: np.ndarray = _RELATIVE_PENALTIES
) -> RidgeResult:
    """Fits all penalties and outputs with one eigendecomposition. scikit-learn's `BayesianRidge` has one output.

    Args:
        features: An array of shape (row_count, feature_count).
        targets: An array of shape (row_count, output_dim).
        weights: Sample weights, of shape (row_count,).
        relative_penalties: The candidate penalties, as multiples of the features' total variance.
    """
    root_weights = np.sqrt(weights)[:, None]
    feature_means = np.average(features, axis=0, weights=weights)
    target_means = np.average(targets, axis=0, weights=weights)
    inputs = (features - feature_means) * root_weights
    outputs = (targets - target_means) * root_weights
    is_wide = inputs.shape[1] > len(inputs)
    eigenvalues, eigenvectors = np.linalg.eigh(inputs @ inputs.T if is_wide else inputs.T @ inputs)
    eigenvalues = eigenvalues.clip(min=_EPSILON)
    if is_wide:
        eigenvectors = inputs.T @ eigenvectors / np.sqrt(eigenvalues)
    projections = eigenvectors.T @ (inputs.T @ outputs)

    penalties = relative_penalties * eigenvalues.sum() / len(inputs)
    explained = (np.square(projections).sum(1) / (eigenvalues + penalties[:, None])).sum(1)
    unexplained = np.maximum(np.square(outputs).sum() - explained, _EPSILON)
    log_determinants = np.log1p(eigenvalues / penalties[:, None]).sum(1)
    log_evidence = -((len(inputs) - 1) * np.log(unexplained) + log_determinants) / 2

    best = log_evidence.argmax()
    coefficients = eigenvectors @ (projections / (eigenvalues + penalties[best])[:, None])
    model = LinearModel(coefficients, target_means - feature_means @ coefficients)
    return RidgeResult(model, penalties[best], log_evidence[best])
