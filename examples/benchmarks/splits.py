"""The data splits and the metrics of the few-label protocol."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.metrics import roc_auc_score

from examples import datasets

MAX_TEST_ROWS, MAX_TRAINING_ROWS = 10_000, 50_500


@dataclass
class Split:
    """Shuffled training rows `X` and `y`, and test rows. A method may use only the first `label_count` labels."""

    X: pd.DataFrame
    y: pd.Series
    X_test: pd.DataFrame
    y_test: np.ndarray
    is_regression: bool
    table: str = ""

    def mask_labels(self, label_count: int) -> pd.Series:
        """Returns `y` with missing values after the first `label_count` rows."""
        return self.y.where(np.arange(len(self.y)) < label_count)

    def score_predictions(self, predictions: np.ndarray, classes: ArrayLike | None = None) -> dict[str, float]:
        """Returns the test metrics. `error` is the RMSE, 1 - AUC for two classes, or the error rate for more.

        Args:
            predictions: Values of shape (test_row_count,), or probabilities of shape (test_row_count, class_count).
            classes: The class of each column of probabilities.
        """
        if self.is_regression:
            return {"error": float(np.sqrt(np.mean((predictions - self.y_test) ** 2)))}
        one_hot = self.y_test[:, None] == np.asarray(classes)
        accuracy = float(one_hot[np.arange(len(one_hot)), predictions.argmax(1)].mean())
        score = roc_auc_score(one_hot[:, 1], predictions[:, 1]) if one_hot.shape[1] == 2 else accuracy
        log_loss = float(-np.log(np.maximum((predictions * one_hot).sum(1), 1e-15)).mean())
        return {"error": 1 - float(score), "accuracy": accuracy, "log loss": log_loss}

    def score_estimator(self, model: BaseEstimator) -> dict[str, float]:
        """Returns the test metrics of a fitted scikit-learn estimator."""
        if self.is_regression:
            return self.score_predictions(np.asarray(model.predict(self.X_test)))
        return self.score_predictions(np.asarray(model.predict_proba(self.X_test)), model.classes_)


@lru_cache(1)
def make_split(table: str, seed: int, data_directory: Path | None) -> Split:
    """Deduplicates, shuffles and splits a table. Non-numeric columns become `category`, except in the raw tables."""
    X = datasets.load_table(table, data_directory).drop_duplicates().sample(frac=1, random_state=seed)
    y = X.pop("target")
    y = np.log1p(y) if table == "blog_feedback" else y
    if table not in datasets.RAW:
        X = X.astype(dict.fromkeys(X.select_dtypes(exclude="number"), "category"))
    test_row_count = min(MAX_TEST_ROWS, len(X) // 4)
    test, train = slice(test_row_count), slice(test_row_count, test_row_count + MAX_TRAINING_ROWS)
    is_regression = table in (*datasets.REGRESSION, *datasets.RAW_REGRESSION)
    return Split(X.iloc[train], y.iloc[train], X.iloc[test], y.iloc[test].to_numpy(), is_regression, table)
