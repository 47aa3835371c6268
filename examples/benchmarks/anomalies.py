"""Compares the anomaly scores of rows with IsolationForest and LocalOutlierFactor, and checks those of cells."""

import argparse
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import IsolationForest
from sklearn.impute import SimpleImputer
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import LocalOutlierFactor
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from examples.benchmarks.imputation import load_features
from examples.common import ResultCache
from pt_core_plugin import SelfSupervisedEncoder

TABLES = ["adult", "covertype", "magic", "letter", "lending_club", "wa_churn", "crashes", "hpc_jobs"]
METHODS = ["IsolationForest", "LocalOutlierFactor", "score_samples"]
TRAINING_ROW_COUNT, TEST_ROW_COUNT = 3000, 1000
UNIT_FACTORS = [0.001, 0.01, 0.1, 10, 100, 1000]
FALSE_ALARM_RATE = 0.05


def swap_values(frame: pd.DataFrame, generator: np.random.Generator) -> tuple[pd.DataFrame, pd.Series]:
    """Replaces one cell of each row with another row's value. Returns the rows that changed, and their columns."""
    columns = pd.Series(generator.choice(frame.columns, len(frame)), frame.index)
    source = frame.sample(frac=1, random_state=generator).set_axis(frame.index)
    return replace_cells(frame, source, columns)


def change_units(frame: pd.DataFrame, generator: np.random.Generator) -> tuple[pd.DataFrame, pd.Series]:
    """Multiplies one number of each row by a power of ten. Returns the rows that changed, and their columns."""
    numbers = frame.select_dtypes("number")
    columns = pd.Series(generator.choice(numbers.columns, len(frame)), frame.index)
    return replace_cells(frame, numbers.mul(generator.choice(UNIT_FACTORS, len(frame)), axis=0), columns)


def replace_cells(frame: pd.DataFrame, source: pd.DataFrame, columns: pd.Series) -> tuple[pd.DataFrame, pd.Series]:
    corrupted = frame.assign(**{name: frame[name].mask(columns == name, source[name]) for name in source})
    is_changed = (corrupted.ne(frame) & corrupted.notna() & frame.notna()).any(axis=1)
    return corrupted[is_changed], columns[is_changed]


def make_problem(
    table: str, seed: int, data_directory: Path | None
) -> tuple[pd.DataFrame, pd.DataFrame, dict[str, tuple[pd.DataFrame, pd.Series | None]]]:
    """Returns training rows, clean test rows, and by kind the abnormal rows with their corrupted columns.

    One class, other than the most frequent, is withheld from the training rows and the clean rows.
    """
    features, target = load_features(table, data_directory, seed)
    generator = np.random.default_rng(seed)
    is_withheld = target == generator.choice(sorted(set(target) - {target.mode()[0]}))
    normal = features[~is_withheld]
    clean, training = normal[:TEST_ROW_COUNT], normal[TEST_ROW_COUNT:][:TRAINING_ROW_COUNT]
    anomalies = {
        "swapped value": swap_values(clean, generator),
        "unit error": change_units(clean, generator),
        "withheld class": (features[is_withheld][:TEST_ROW_COUNT], None),
    }
    return training, clean, anomalies


def make_detector(method: str, seed: int) -> Pipeline | SelfSupervisedEncoder:
    """Returns an unfitted detector. The baselines get z-scores and one-hot categories."""
    if method == "score_samples":
        return SelfSupervisedEncoder(random_state=seed, accelerator="cpu", progress=False)
    columns = make_column_transformer(
        (make_pipeline(SimpleImputer(), StandardScaler()), make_column_selector(dtype_include="number")),
        remainder=OneHotEncoder(handle_unknown="ignore", sparse_output=False),
    )
    is_forest = method == "IsolationForest"
    return make_pipeline(columns, IsolationForest(random_state=seed) if is_forest else LocalOutlierFactor(novelty=True))


def evaluate_method(data_directory: Path | None, method: str, table: str, seed: int) -> dict[str, float]:
    """Returns the AUC of each kind, and the fraction of the flagged rows whose corrupted cell has the highest score."""
    training, clean, anomalies = make_problem(table, seed, data_directory)
    detector = make_detector(method, seed).fit(training)
    clean_scores, result = detector.score_samples(clean), {}
    for kind, (rows, columns) in anomalies.items():
        scores = detector.score_samples(rows)
        result[kind] = roc_auc_score([1] * len(clean) + [0] * len(rows), np.concatenate([clean_scores, scores]))
        if columns is not None and isinstance(detector, SelfSupervisedEncoder):
            is_flagged = scores < np.quantile(clean_scores, FALSE_ALARM_RATE)
            is_first = detector.score_cells(rows).idxmax(axis=1) == columns
            result[f"{kind}: cell first"] = is_first[is_flagged].mean()
    return result


def run(arguments: argparse.Namespace) -> None:
    """Prints each method's figures by table."""
    cache = ResultCache(arguments.out / "anomalies.jsonl")
    tables, seed = arguments.tables or TABLES, arguments.seed
    keys = [{"method": method, "table": table, "seed": seed} for table, method in product(tables, METHODS)]
    records = [cache.get_or_compute(partial(evaluate_method, arguments.data, **key), **key) for key in keys]
    results = pd.DataFrame(records).drop(columns="seed").set_index(["table", "method"])
    print(results.round(3).to_string(na_rep=""))
    print("Means:", results.groupby("method").mean().round(3).to_string(na_rep=""), sep="\n")
