"""The quality and cost of every sampler, on rows that it was not fitted on."""

import resource
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

from examples import datasets
from examples.benchmarks.peers import time_plain_vime
from examples.common import ResultCache, make_parser
from pt_core_plugin import Knockoffs
from pt_core_plugin.corruption import sample_columns
from pt_core_plugin.data.frames import FrameSubset
from pt_core_plugin.data.table import EncodedTable, Schema
from pt_core_plugin.samplers import SAMPLERS
from pt_core_plugin.samplers.metrics import compute_squared_change

TABLES = ["gaussian", "mixture", "higgs", "magic", "letter", "adult", "physionet2012"]


def make_autoregressive_covariance(column_count: int, correlation: float) -> np.ndarray:
    return correlation ** np.abs(np.subtract.outer(np.arange(column_count), np.arange(column_count)))


def split_table(name: str, data_directory: Path | None) -> tuple[pd.DataFrame, pd.DataFrame]:
    rng = np.random.default_rng(0)
    if name == "gaussian":
        frame = pd.DataFrame(rng.multivariate_normal(np.zeros(28), make_autoregressive_covariance(28, 0.6), 20_000))
    elif name == "mixture":
        modes = [(0, 0.6), (20, 0.4), (40, 0.2)]
        frame = pd.DataFrame(
            np.vstack(
                [rng.multivariate_normal([mean] * 10, make_autoregressive_covariance(10, r), 7000) for mean, r in modes]
            )
        )
    else:
        frame = datasets.load_table(name, data_directory).drop(columns="target")
    frame = frame.drop_duplicates().sample(frac=1, random_state=0)
    test_row_count = min(4000, len(frame) // 4)
    return frame.iloc[test_row_count:], frame.iloc[:test_row_count]


def estimate_independent_change(train: EncodedTable, test: EncodedTable) -> list[float]:
    """Returns each column's expected squared change under an independent conditional sample, by boosted trees."""
    changes, settings = [], {"max_iter": 100, "max_bins": 127, "early_stopping": False, "random_state": 0}
    for column in range(train.schema.columns):
        (x, y), (x_test, y_test) = (
            (np.delete(rows.values.nan_to_num(-99).numpy(), column, 1), rows.values[:, column].numpy())
            for rows in (train, test)
        )

        def estimate_mismatch_rate(
            labels: np.ndarray, test_labels: np.ndarray, x: np.ndarray = x, x_test: np.ndarray = x_test
        ) -> tuple[float, np.ndarray]:
            """Returns the rate at which a sampled class is wrong, and each row's true-class probability."""
            trees = HistGradientBoostingClassifier(**settings | {"max_iter": 40, "l2_regularization": 5.0}).fit(
                x, labels
            )
            match_probabilities = (trees.predict_proba(x_test) * (trees.classes_ == test_labels[:, None])).sum(1)
            return float(1 - match_probabilities.mean()), match_probabilities

        if column >= train.schema.continuous:
            changes.append(estimate_mismatch_rate(y, y_test)[0])
            continue
        is_observed, is_test_observed = ~np.isnan(y), ~np.isnan(y_test)
        missingness_change, match_probabilities = (
            estimate_mismatch_rate(is_observed, is_test_observed)
            if not is_observed.all()
            else (0.0, np.ones(len(is_test_observed)))
        )
        errors = HistGradientBoostingRegressor(**settings).fit(x[is_observed], y[is_observed]).predict(x_test) - y_test
        squared_change = 2 * np.nansum(match_probabilities * errors**2) / len(y_test)
        changes.append(missingness_change + float(squared_change / max(np.nanvar(y_test), 1e-12)))
    return changes


def evaluate_sampler(name: str, sampler: str, data_directory: Path | None, results: ResultCache) -> dict[str, Any]:
    train, test = split_table(name, data_directory)
    start = time.perf_counter()
    knockoffs = Knockoffs(sampler, random_state=0, progress=False).fit(train)
    result = {"picked": knockoffs.sampler_.name, "fit seconds": time.perf_counter() - start}
    if sampler == "auto":
        return result
    report, generator = knockoffs.diagnose(test), torch.Generator().manual_seed(0)
    rows, test_rows = (
        knockoffs.features_.transform([FrameSubset.from_frame(frame)]) for frame in (train.head(10_000), test)
    )
    reference = np.mean(
        results.get_or_compute(lambda: {"change": estimate_independent_change(rows, test_rows)}, table=name)["change"]
    )
    replaced = test_rows.like(
        knockoffs.sampler_.replace(test_rows, sample_columns(test_rows, None, generator), generator).t()
    )
    result |= {
        "one-column AUC": report["auc"].iloc[:-1].mean(),
        "swap AUC": report["auc"].iloc[-1],
        "closeness": report["closeness"].iloc[-1],
        "change, one": float(compute_squared_change(test_rows, replaced).mean()) / reference,
        "change, whole": float(
            compute_squared_change(test_rows, knockoffs.sampler_.sample(test_rows, generator)).mean()
        )
        / reference,
    }
    if name == "gaussian":
        result["correlation"] = test.corrwith(knockoffs.sample(test)).abs().mean()
    return result


def measure_knockpy_correlation() -> dict[str, float]:
    from knockpy.knockoffs import GaussianSampler

    _, test = split_table("gaussian", None)
    knockoffs = GaussianSampler(
        test.to_numpy(), Sigma=make_autoregressive_covariance(28, 0.6), method="mvr"
    ).sample_knockoffs()
    return {"correlation": test.corrwith(pd.DataFrame(knockoffs, test.index)).abs().mean()}


def _measure_median_seconds(call: Callable[[], Any]) -> float:
    timestamps = [time.perf_counter()]
    for _ in range(30):
        call()
        timestamps.append(time.perf_counter())
    return float(np.median(np.diff(timestamps)))


def measure_ddlk_cost() -> dict[str, float]:
    """Returns DDLK's times as multiples of a plain VIME training step, on 500 rows of 28 columns."""
    frame, generator = split_table("gaussian", None)[0], torch.Generator().manual_seed(0)
    rows = EncodedTable(torch.tensor(frame.head(500).to_numpy("float32")), Schema(28))
    sampler = SAMPLERS["ddlk"](rows.schema).fit(rows, generator)
    vime_step_seconds = 500 / time_plain_vime(frame, 500, 5)
    sampling_seconds = _measure_median_seconds(lambda: sampler.sample(rows, generator))
    parameters = [p.requires_grad_() for p in (*sampler.knockoffs.parameters(), sampler.swap_logits)]
    optimizer, batch = torch.optim.AdamW(parameters, 1e-4, fused=True), sampler.transform_rows(rows, generator).t()

    def train_generator_step() -> None:
        optimizer.zero_grad()
        sampler.compute_generator_loss(batch, generator).backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        optimizer.step()

    return {
        "generator step": _measure_median_seconds(train_generator_step) / vime_step_seconds,
        "sampling": sampling_seconds / vime_step_seconds,
    }


def measure_wide_table(data_directory: Path | None) -> dict[str, Any]:
    frame, start = datasets.load_table("mnist", data_directory).drop(columns="target"), time.perf_counter()
    knockoffs = Knockoffs(random_state=0, progress=False).fit(frame.iloc[:60_000])
    seconds = time.perf_counter() - start
    knockoffs.sample(frame.iloc[60_000:])
    return {
        "picked": knockoffs.sampler_.name,
        "fit seconds": seconds,
        "process peak GB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6,
    }


def main() -> None:
    args = make_parser(__doc__).parse_args()
    results = ResultCache(args.out / "knockoffs.jsonl")
    # This case runs first, so that the process's peak memory is its own.
    other_records = [results.get_or_compute(lambda: measure_wide_table(args.data), case="auto on mnist")]
    records = [
        results.get_or_compute(lambda: evaluate_sampler(name, sampler, args.data, results), table=name, sampler=sampler)  # noqa: B023
        for name in TABLES
        for sampler in (*SAMPLERS, "auto")
    ]
    other_records += [
        results.get_or_compute(measure_knockpy_correlation, case="knockpy MVR"),
        results.get_or_compute(measure_ddlk_cost, case="DDLK in bare VIME steps"),
    ]
    print(pd.DataFrame(records).round(3).to_string(index=False, na_rep=""), *other_records, sep="\n")


if __name__ == "__main__":
    main()
