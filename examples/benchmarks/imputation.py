"""Compares `impute_missing` with missForest on mixed tables: the error, and the time to fill new rows."""

import argparse
import time
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit
from scipy.stats import gmean
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor

from examples.common import ResultCache
from examples.datasets import load_table
from pt_core_plugin import SelfSupervisedEncoder

TABLES = [
    *("adult", "california_housing", "covertype", "lending_club"),
    *("hotel_rates", "wa_churn", "crashes", "work_hours"),
]
MECHANISMS = ["random", "dependent"]
TRAINING_ROW_COUNT, NEW_ROW_COUNT = 3000, 4000
MISSING_FRACTION = 0.2
DRIVER_FRACTION = 0.3  # of the columns. They stay complete, and determine where the others are missing.
TREE_COUNT, MAX_ROUND_COUNT = 50, 5
Imputer = Callable[[pd.DataFrame], pd.DataFrame]


class MissForest:
    """Stekhoven and Buehlmann's method: `IterativeImputer` with random forests, and classifiers for the categories.

    `IterativeImputer` itself has one kind of estimator for all columns. As it does, `transform` repeats every round.
    """

    def fit_transform(self, frame: pd.DataFrame) -> pd.DataFrame:
        self.numbers = list(frame.select_dtypes("number"))
        self.initial_values = frame.mode().iloc[0].to_dict() | frame[self.numbers].mean().to_dict()
        self.forests: list[tuple[str, RandomForestClassifier | RandomForestRegressor]] = []
        is_missing, filled = frame.isna(), frame.fillna(self.initial_values)
        names = [name for name in is_missing.sum().sort_values().index if is_missing[name].any()]
        settings = {"n_estimators": TREE_COUNT, "max_features": frame.shape[1] ** -0.5, "random_state": 0}
        previous_changes = np.full(2, np.inf)
        for _ in range(MAX_ROUND_COUNT):
            previous, forests = filled.copy(), []
            for name in names:
                is_number = name in self.numbers
                forest = RandomForestRegressor(min_samples_split=5) if is_number else RandomForestClassifier()
                observed = filled[~is_missing[name]]
                forests.append((name, forest.set_params(**settings).fit(encode_inputs(observed, name), observed[name])))
                fill_column(filled, is_missing[name], name, forest)
            changes = np.array(compute_errors(previous, filled, is_missing)[1:])
            if not (changes < previous_changes).any():  # The paper's stopping rule discards the last round.
                return previous
            previous_changes = changes
            self.forests += forests
        return filled

    def transform(self, frame: pd.DataFrame) -> pd.DataFrame:
        is_missing, filled = frame.isna(), frame.fillna(self.initial_values)
        for name, forest in self.forests:
            fill_column(filled, is_missing[name], name, forest)
        return filled


def encode_inputs(frame: pd.DataFrame, target_name: str) -> np.ndarray:
    """Returns the columns other than `target_name` as a matrix, with one-hot categories."""
    blocks = [
        np.eye(len(column.cat.categories))[column.cat.codes] if column.dtype == "category" else column.to_numpy()
        for name, column in frame.items()
        if name != target_name
    ]
    return np.column_stack(blocks)


def fill_column(
    frame: pd.DataFrame, is_missing: pd.Series, name: str, forest: RandomForestClassifier | RandomForestRegressor
) -> None:
    if is_missing.any():
        frame.loc[is_missing, name] = forest.predict(encode_inputs(frame[is_missing], name))


def compute_errors(filled: pd.DataFrame, truth: pd.DataFrame, is_removed: pd.DataFrame) -> tuple[float, float, float]:
    """Returns the mean error of all columns, of the numbers, and of the categories.

    A number's error is the RMSE in standard deviations, and a category's is the fraction of wrong values.
    """
    number_errors, category_errors = [], []
    for name in truth.columns[is_removed.any()]:
        actual, expected = filled.loc[is_removed[name], name], truth.loc[is_removed[name], name]
        if expected.dtype == "category":
            category_errors.append((actual != expected).mean())
        else:
            number_errors.append(np.sqrt(np.square(actual - expected).mean()) / truth[name].std())
    return np.mean(number_errors + category_errors), np.mean(number_errors), np.mean(category_errors)


def load_features(name: str, data_directory: Path | None, seed: int) -> tuple[pd.DataFrame, pd.Series]:
    """Returns a table's shuffled, distinct rows, as float and category columns, and their targets."""
    frame = load_table(name, data_directory).drop_duplicates().sample(frac=1, random_state=seed, ignore_index=True)
    features = frame.drop(columns="target")
    numbers = features.select_dtypes("number").columns
    return features.astype({name: float if name in numbers else "category" for name in features}), frame["target"]


def sample_missing_mask(frame: pd.DataFrame, mechanism: str, generator: np.random.Generator) -> pd.DataFrame:
    """Returns the cells to remove: uniformly, or with a logistic model of the ranks of some complete columns."""
    probabilities = np.full(frame.shape, MISSING_FRACTION)
    if mechanism == "dependent":
        drivers = generator.permutation(frame.shape[1])[: round(DRIVER_FRACTION * frame.shape[1])]
        ranks = frame.iloc[:, drivers].apply(lambda column: pd.factorize(column, sort=True)[0]).rank().to_numpy()
        logits = (ranks / ranks.std(0).clip(min=1)) @ generator.normal(size=(len(drivers), frame.shape[1]))
        weights = expit(2 * (logits - logits.mean(0)) / logits.std(0) - 1)
        probabilities *= weights / weights.mean(0)
        probabilities[:, drivers] = 0
    return frame.notna() & (generator.random(frame.shape) < probabilities)


def make_problem(table: str, mechanism: str, seed: int, data_directory: Path | None) -> tuple[pd.DataFrame, ...]:
    """Returns the training rows followed by the new rows, and the mask of the cells to remove."""
    truth = load_features(table, data_directory, seed)[0].head(TRAINING_ROW_COUNT + NEW_ROW_COUNT)
    truth = truth.loc[:, truth.nunique() > 1]
    return truth, sample_missing_mask(truth, mechanism, np.random.default_rng(seed))


def fit_missforest(frame: pd.DataFrame, seed: int) -> tuple[pd.DataFrame, Imputer]:
    imputer = MissForest()
    return imputer.fit_transform(frame), imputer.transform


def fit_encoder(frame: pd.DataFrame, seed: int) -> tuple[pd.DataFrame, Imputer]:
    encoder = SelfSupervisedEncoder(random_state=seed, accelerator="cpu", progress=False).fit(frame)
    return encoder.impute_missing(frame), encoder.impute_missing


METHODS = {"missForest": fit_missforest, "impute_missing": fit_encoder}


def evaluate_method(
    data_directory: Path | None, method: str, table: str, mechanism: str, seed: int
) -> dict[str, float]:
    """Returns the errors on the training rows and on the new rows, and the CPU seconds to fit and to fill."""
    truth, is_removed = make_problem(table, mechanism, seed, data_directory)
    incomplete, training, new = truth.mask(is_removed), slice(TRAINING_ROW_COUNT), slice(TRAINING_ROW_COUNT, None)
    start_time = time.process_time()
    filled_training, impute = METHODS[method](incomplete[training], seed)
    fitted_time = time.process_time()
    filled_new = impute(incomplete[new])
    seconds = {"fit_seconds": fitted_time - start_time, "fill_seconds": time.process_time() - fitted_time}
    errors = compute_errors(filled_new, truth[new], is_removed[new])
    training_error = compute_errors(filled_training, truth[training], is_removed[training])[0]
    names = ["error", "number_error", "category_error", "training_error"]
    return dict(zip(names, [*errors, training_error], strict=True)) | seconds


def run(arguments: argparse.Namespace) -> None:
    """Prints each figure of `impute_missing` over that of missForest."""
    cache = ResultCache(arguments.out / "imputation.jsonl")
    tables, seed = arguments.tables or TABLES, arguments.seed
    records = []
    for mechanism, table, method in product(MECHANISMS, tables, METHODS):
        key = {"method": method, "table": table, "mechanism": mechanism, "seed": seed}
        records.append(cache.get_or_compute(partial(evaluate_method, arguments.data, **key), **key))
    results = pd.DataFrame(records).drop(columns="seed").set_index(["method", "mechanism", "table"])
    ratios = results.loc["impute_missing"] / results.loc["missForest"]
    means = ratios.groupby("mechanism").agg(partial(gmean, nan_policy="omit"))
    print("impute_missing over missForest:", ratios.round(3).to_string(), sep="\n")
    print("Geometric means:", means.round(3).to_string(), sep="\n")
