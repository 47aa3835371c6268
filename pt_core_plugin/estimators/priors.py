"""Class weights and class priors."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import softmax

from pt_core_plugin.config_utils import check_choice, check_number

# A mapping from classes to numbers, or the numbers in the order of the sorted classes.
ValuesByClass = Mapping[object, float] | ArrayLike
_SUM_TOLERANCE = 0.01
_EM_ITERATION_COUNT = 300


def _parse_values_by_class(name: str, argument: object, classes: np.ndarray, default: float | None) -> np.ndarray:
    """Returns `argument` as one positive float per class, in the order of `classes`.

    Args:
        name: The parameter's name, for error messages.
        argument: A mapping or `pd.Series` from classes to numbers, or a sequence in the order of `classes`.
        classes: The sorted classes.
        default: The value of a class that a mapping omits, or `None` to make the omission an error.
    """
    labels = classes.tolist()
    argument = argument.to_dict() if isinstance(argument, pd.Series) else argument
    if isinstance(argument, Mapping):
        if unknown_labels := [label for label in argument if label not in labels]:
            raise ValueError(f"{name} names {unknown_labels}, but the classes are {labels}.")
        argument = [argument.get(label, default) for label in labels]
    values = np.array(argument, object)
    if values.shape != classes.shape:
        raise ValueError(f"{name} must have a number for each of the classes {labels}, got {argument!r}.")
    for label, value in zip(labels, values, strict=True):
        check_number(f"{name} of {label!r}", value, exclude_min=True)
    return values.astype(float)


def parse_class_weight(argument: ValuesByClass | None, classes: np.ndarray, frequencies: np.ndarray) -> np.ndarray:
    """Returns the unnormalized weight of each class: 1 by default, or `1 / frequencies` for `"balanced"`."""
    if isinstance(argument, str):
        check_choice("class_weight", argument, ["balanced"])
        return 1 / frequencies
    return _parse_values_by_class("class_weight", {} if argument is None else argument, classes, 1)


def parse_class_prior(argument: ValuesByClass, classes: np.ndarray) -> np.ndarray:
    """Returns the probability of each class. `argument` must cover all classes and sum to 1 within the tolerance."""
    prior = _parse_values_by_class("class_prior", argument, classes, None)
    if abs(prior.sum() - 1) > _SUM_TOLERANCE:
        raise ValueError(f"class_prior must add up to 1, got {argument!r}.")
    return prior / prior.sum()


def estimate_prior(log_likelihoods: np.ndarray) -> np.ndarray:
    """Estimates the class prior of unlabeled rows by expectation maximization, with add-one smoothing.

    Args:
        log_likelihoods: log p(row | class) up to a constant for each row, of shape (row_count, class_count).
    """
    row_count, class_count = log_likelihoods.shape
    likelihoods, prior = softmax(log_likelihoods, axis=1), np.full(class_count, 1 / class_count)
    for _ in range(_EM_ITERATION_COUNT):
        # The column sums of the posterior p(class | row), computed without allocating that matrix.
        expected_counts = prior * ((1 / (likelihoods @ prior)) @ likelihoods)
        prior = (expected_counts + 1) / (row_count + class_count)
    return prior
