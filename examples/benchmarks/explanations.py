"""Measure the time and the accuracy of `explain`, and the cost, the power and the false alarms of `measure_drift`."""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd
import torch
from sklearn.cluster import MiniBatchKMeans

from examples.benchmarks.protocol import make_estimator
from examples.benchmarks.splits import Split, make_split
from examples.common import ResultCache
from pt_core_plugin import SelfSupervisedEncoder
from pt_core_plugin.data.frames import FrameSubset
from pt_core_plugin.diagnostics.drift import DriftReference
from pt_core_plugin.estimators.explanation import Explainer

EXPLANATION_TABLES = ["higgs", "hotel_rates", "california_housing", "covertype"]
DRIFT_TABLES = ["higgs", "adult", "california_housing", "reviews", "artworks"]
SCENARIOS = ["rows", "new rows", "weights", "duplicates", "groups"]
LABEL_COUNT, EXPLAINED_ROW_COUNT = 500, 100
REFERENCE_ROW_COUNT, REFERENCE_PERMUTATION_COUNT = 10, 512
SPLIT_COUNT, MAX_ROW_COUNT, CLUSTER_COUNT, MAX_COPY_COUNT = 100, 4000, 150, 8
MAX_SOUTHERN_LATITUDE = 35


def measure_call(function: Callable[[], Any]) -> tuple[Any, float, float]:
    """Returns the result of `function`, its CPU seconds and its wall seconds."""
    cpu_start, wall_start = time.process_time(), time.perf_counter()
    result = function()
    return result, time.process_time() - cpu_start, time.perf_counter() - wall_start


def measure_fit(model: Any, data: Split) -> dict[str, float]:
    """Fits `model`, and returns the percentages of the CPU time that the statistics for both methods add."""
    seconds = {}

    def record_time(owner: type, name: str) -> Any:
        method = getattr(owner, name)

        def call(*args: Any) -> Any:
            result, seconds[name], _ = measure_call(partial(method, *args))
            return result

        return mock.patch.object(owner, name, call)

    with record_time(type(model), "_fit_diagnostics"), record_time(Explainer, "fit_background"):
        _, fit_seconds, _ = measure_call(partial(model.fit, data.X, data.mask_labels(LABEL_COUNT)))
    percent = (fit_seconds - seconds["_fit_diagnostics"]) / 100
    return {
        "fit CPU seconds": fit_seconds,
        "drift, % of fit": (seconds["_fit_diagnostics"] - seconds["fit_background"]) / percent,
        "background, % of fit": seconds["fit_background"] / percent,
    }


def evaluate_explanations(table: str, data_directory: Path | None) -> dict[str, float]:
    """`relative error` is the distance from the values with many permutations and with the real training rows."""
    data = make_split(table, 0, data_directory)
    model = make_estimator(data, 0)
    fit_figures = measure_fit(model, data)
    model.explain(data.X_test[:1], permutation_count=1)  # The first call imports captum.
    values, cpu_seconds, wall_seconds = measure_call(partial(model.explain, data.X_test[:EXPLAINED_ROW_COUNT]))
    rows = data.X_test[:REFERENCE_ROW_COUNT]
    expected = model.explain(rows, background=data.X, permutation_count=REFERENCE_PERMUTATION_COUNT)
    return {
        "columns": data.X.shape[1],
        "CPU seconds": cpu_seconds,
        "wall seconds": wall_seconds,
        "relative error": float(np.linalg.norm(values[:REFERENCE_ROW_COUNT] - expected) / np.linalg.norm(expected)),
    } | fit_figures


def evaluate_southern_labels(data_directory: Path | None) -> dict[str, Any]:
    """Labels only districts of southern California."""
    data = make_split("california_housing", 0, data_directory)
    is_southern = data.X["latitude"] < MAX_SOUTHERN_LATITUDE
    is_labeled = is_southern & (is_southern.cumsum() <= LABEL_COUNT)
    model = make_estimator(data, 0).fit(data.X, data.y.where(is_labeled))
    errors = model.predict(data.X[~is_labeled]) - data.y[~is_labeled]
    return {
        "drifted": model.drift_.query("drifted")["distance"].round(2).to_dict(),
        "RMSE in summary_": model.summary_.loc["blend", "rmse"],
        "RMSE of the unlabeled rows": float(np.sqrt(np.mean(errors**2))),
    }


def draw_split(scenario: str, clusters: np.ndarray, random: np.random.Generator) -> tuple[np.ndarray, Any]:
    """Returns row indices that start with the labeled rows, and the labeled rows' groups or `None`.

    With duplicates or groups, all copies of a row or all rows of a cluster are on one side of the split.
    """
    indices, groups = random.permutation(len(clusters)), None
    if scenario == "duplicates":
        indices = groups = indices.repeat(random.integers(1, MAX_COPY_COUNT + 1, len(indices)))[: len(indices)]
    if scenario == "groups":
        indices = np.argsort(random.permutation(CLUSTER_COUNT)[clusters], kind="stable")
        groups = clusters[indices]
    return indices, None if groups is None else groups[:LABEL_COUNT]


def evaluate_false_alarms(table: str, data_directory: Path | None) -> dict[str, float]:
    """Returns the percentage of random splits with a drifted column. It runs the test of `fit` without the learners."""
    data = make_split(table, 0, data_directory)
    frame, columns = data.X[:MAX_ROW_COUNT], list(data.X)
    preprocessor = SelfSupervisedEncoder(effort=0.001, progress=False).fit(frame).model_.datamodule.preprocessor
    rows, new_rows = (preprocessor.transform([FrameSubset.from_frame(each)]) for each in (frame, data.X_test))
    clusters = MiniBatchKMeans(CLUSTER_COUNT, random_state=0).fit_predict(rows.bounded_one_hot)
    costs = np.exp(rows.values[:, 0].nan_to_num().numpy().clip(-3, 3))

    def has_drift(scenario: str, seed: int) -> bool:
        random = np.random.default_rng(seed)
        indices, groups = draw_split(scenario, clusters, random)
        shuffled = rows[torch.from_numpy(indices)]
        weights = costs[indices[:LABEL_COUNT]] if scenario == "weights" else np.ones(LABEL_COUNT)
        reference = DriftReference.from_rows(shuffled, weights, groups)
        compared = new_rows if scenario == "new rows" else shuffled[LABEL_COUNT:]
        return reference.compare_rows(compared, preprocessor, columns)["drifted"].any()

    return {name: 100 * float(np.mean([has_drift(name, seed) for seed in range(SPLIT_COUNT)])) for name in SCENARIOS}


def run(arguments: argparse.Namespace) -> None:
    """Prints the figures of each study."""
    cache = ResultCache(arguments.out / "explanations.jsonl")
    studies = {
        f"explain, {EXPLAINED_ROW_COUNT} rows": (evaluate_explanations, EXPLANATION_TABLES),
        "false alarms in %": (evaluate_false_alarms, DRIFT_TABLES),
    }
    for study, (evaluate, default_tables) in studies.items():
        tables = arguments.tables or default_tables
        records = [
            cache.get_or_compute(partial(evaluate, table, arguments.data), study=study, table=table) for table in tables
        ]
        print(study, pd.DataFrame(records).drop(columns="study").round(2).to_string(index=False), sep="\n")
    if "california_housing" in tables:
        print(cache.get_or_compute(partial(evaluate_southern_labels, arguments.data), study="southern labels"))
