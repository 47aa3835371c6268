"""The peak memory of imputation, anomaly scores, drift tests, feature selection and explanations. It needs Linux."""

import argparse
import ctypes
import re
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from pt_core_plugin import KnockoffSelector, SelfSupervisedEncoder, SemiSupervisedClassifier

ROW_COUNTS, EXPLAINED_ROW_COUNTS = [250_000, 1_000_000], [2500, 10_000]
TRAINING_ROW_COUNT, LABEL_COUNT, EFFORT = 5000, 500, 0.1
NUMBER_COUNT, CATEGORY_COUNT, MISSING_FRACTION = 15, 5, 0.1
RESET_PEAK_MEMORY = "5"  # a command of /proc/self/clear_refs


def make_table(row_count: int) -> tuple[pd.DataFrame, np.ndarray]:
    """Returns correlated numeric and categorical columns with missing values, and a binary target."""
    random = np.random.default_rng(0)
    factor, columns = random.normal(size=row_count), {}
    for index in range(NUMBER_COUNT + CATEGORY_COUNT):
        values = pd.Series(factor + random.normal(size=row_count)).mask(random.random(row_count) < MISSING_FRACTION)
        columns[f"x{index}"] = values if index < NUMBER_COUNT else pd.qcut(values, 5, list("abcde"))
    return pd.DataFrame(columns), factor > 0


def read_megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def measure_call(function: Callable[[], object]) -> dict[str, float]:
    """Returns the peak resident memory above that before the call, which includes the result, and the CPU time."""
    ctypes.CDLL(None).malloc_trim(0)  # Otherwise the call would reuse freed memory, which is already resident.
    Path("/proc/self/clear_refs").write_text(RESET_PEAK_MEMORY)
    initial_megabytes, start = read_megabytes("VmRSS"), time.process_time()
    result = function()
    return {
        "peak MB": read_megabytes("VmHWM") - initial_megabytes,
        "result MB": pd.DataFrame(result).memory_usage().sum() / 1e6,
        "CPU seconds": time.process_time() - start,
    }


def run(arguments: argparse.Namespace) -> None:
    """Prints each method's figures for two numbers of rows."""
    X, y = make_table(max(ROW_COUNTS))
    training = X[:TRAINING_ROW_COUNT]
    encoder = SelfSupervisedEncoder(effort=EFFORT, random_state=0).fit(training)
    classifier = SemiSupervisedClassifier(effort=EFFORT, random_state=0)
    classifier.fit(training[:LABEL_COUNT], y[:LABEL_COUNT], unlabeled=training[LABEL_COUNT:])
    classifier.explain(X[:1], permutation_count=1)  # The first call imports captum.
    selector = KnockoffSelector(random_state=0)
    calls: dict[str, Callable[[pd.DataFrame], object]] = {
        "impute_missing": encoder.impute_missing,
        "score_cells": encoder.score_cells,
        "score_samples": encoder.score_samples,
        "measure_drift": classifier.measure_drift,
        "explain": partial(classifier.explain, permutation_count=1),
        "KnockoffSelector.fit": lambda rows: selector.fit(rows, y[: len(rows)]).summary_,
        "KnockoffSelector.transform": selector.transform,
    }
    records = [
        {"method": name, "rows": row_count} | measure_call(partial(call, X[:row_count]))
        for name, call in calls.items()
        for row_count in (EXPLAINED_ROW_COUNTS if name == "explain" else ROW_COUNTS)
    ]
    print(pd.DataFrame(records).round(1).to_string(index=False))
