"""The table of out-of-fold scores, with standard errors from the Bayesian bootstrap."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from scipy.special import log_softmax

from pt_core_plugin.data.targets import Targets
from pt_core_plugin.data.weights import compute_effective_sample_size
from pt_core_plugin.ensemble.stacking import LABELS_ONLY

_RESAMPLE_COUNT = 100
_EPSILON = 1e-12


def summarize_predictions(
    predictions: Mapping[str, np.ndarray], targets: Targets, groups: np.ndarray | None, target_std: float
) -> pd.DataFrame:
    """Returns one row of scores and standard errors for each entry of `predictions`.

    Args:
        predictions: Calibrated out-of-fold predictions by name. `gain` is the loss reduction relative to `LABELS_ONLY`.
        targets: Their labels.
        groups: The group index of each row, or `None`. Groups are resampled whole.
        target_std: The factor from z-scores to the target's unit.
    """
    weights = _resample_weights(targets.weights, np.arange(len(targets)) if groups is None else groups)
    scores = {name: _compute_scores(values, targets, weights, target_std) for name, values in predictions.items()}
    loss_name = "log_loss" if targets.is_classification else "rmse"
    baseline_losses = scores[LABELS_ONLY][loss_name]
    rows: dict[str, dict[str, float]] = {name: {} for name in scores}
    for name, metrics in scores.items():
        metrics["gain"] = 1 - (metrics[loss_name] + _EPSILON) / (baseline_losses + _EPSILON)
        for metric, values in metrics.items():
            standard_error = values[1:].reshape(-1, _RESAMPLE_COUNT).std(1).max()
            rows[name] |= {metric: values[0], f"{metric}_se": standard_error}
    return pd.DataFrame.from_dict(rows, orient="index")


def _resample_weights(weights: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Returns normalized row weights: the original ones, followed by sets of `_RESAMPLE_COUNT` bootstrap draws.

    The usual bootstrap underestimates the variance if a few rows hold most of the weight. Unequal weights therefore
    get a second set of draws, with as many observations as their effective sample size. The larger variance counts.
    """
    random = np.random.default_rng(0)
    group_weights = np.bincount(groups, weights)
    shape = (_RESAMPLE_COUNT, len(group_weights))
    factors = [np.ones((1, len(group_weights))), random.exponential(size=shape)]
    if np.ptp(weights) > 0:
        concentrations = compute_effective_sample_size(group_weights) * group_weights / group_weights.sum()
        factors.append(random.gamma(concentrations, size=shape) / group_weights + _EPSILON)
    resampled = np.concatenate(factors)[:, groups] * weights
    return resampled / resampled.sum(1, keepdims=True)


def _compute_scores(
    predictions: np.ndarray, targets: Targets, weights: np.ndarray, target_std: float
) -> dict[str, np.ndarray]:
    """Returns each metric under each row of `weights`."""
    losses = weights @ targets.compute_losses(predictions)
    if not targets.is_classification:
        return {"rmse": np.sqrt(losses) * target_std}
    scores = {"log_loss": losses, "accuracy": weights @ (predictions.argmax(1) == targets.values)}
    if targets.is_binary:
        scores |= _compute_ranking_scores(log_softmax(predictions, axis=1)[:, 0], targets.values == 1, weights)
    return scores


def _compute_ranking_scores(
    negative_scores: np.ndarray, is_positive: np.ndarray, weights: np.ndarray
) -> dict[str, np.ndarray]:
    """Returns the AUC and the average precision. scikit-learn would need one call for each row of `weights`."""
    order = negative_scores.argsort()
    _, threshold_starts = np.unique(negative_scores[order], return_index=True)
    positives = np.add.reduceat((weights * is_positive)[:, order], threshold_starts, axis=1)
    negatives = np.add.reduceat((weights * ~is_positive)[:, order], threshold_starts, axis=1)
    true_positives, false_positives = positives.cumsum(1), negatives.cumsum(1)
    pair_weights = true_positives[:, -1] * false_positives[:, -1]
    precisions = true_positives / (true_positives + false_positives)
    return {
        "auc": (negatives * (true_positives - positives / 2)).sum(1) / pair_weights,
        "average_precision": (positives * precisions).sum(1) / true_positives[:, -1],
    }
