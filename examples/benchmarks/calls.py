"""Time complete calls of the public interface, each case in a new process."""

import multiprocessing
import os
import pickle
import subprocess
import sys
import timeit
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import numpy as np
import pandas as pd

from examples.benchmarks.protocol import README_TRAINER
from examples.common import ResultCache, build_model, make_data_config, make_parser, silence_logs
from pt_core_plugin import Knockoffs, SemiSupervisedClassifier, VIMEConfig
from pt_core_plugin.methods.pretext import METHODS

Measurements = dict[str, float]


def _make_table(row_count: int, column_count: int, label_count: int) -> tuple[pd.DataFrame, pd.Series]:
    """Returns columns generated from five latent factors, and a noisy label that depends on two of the factors."""
    rng = np.random.default_rng(0)
    factors = rng.standard_normal((row_count, 5))
    values = np.tanh(factors @ rng.standard_normal((5, column_count)))
    values += 0.3 * rng.standard_normal((row_count, column_count))
    y = pd.Series(factors[:, 0] * factors[:, 1] + factors[:, 0] + rng.standard_normal(row_count) > 0)
    return pd.DataFrame(values.astype(np.float32)).add_prefix("x"), y.where(y.index < label_count)


def _time_call(function: Callable[..., object], *args: object) -> float:
    return timeit.timeit(partial(function, *args), setup="gc.enable()", number=1)


def time_estimator() -> Measurements:
    X, y = _make_table(20_000, 28, 500)
    model, million_rows = SemiSupervisedClassifier(random_state=0), pd.concat([X] * 50)
    return {
        "fit": _time_call(model.fit, X, y),
        "predict one row": min(timeit.repeat(partial(model.predict, X[:1]), number=1, repeat=20)),
        "predict a million": _time_call(model.predict, million_rows),
        "fit at effort 0.1": _time_call(SemiSupervisedClassifier(effort=0.1).fit, X, y),
        "predict a million, distilled": _time_call(model.distill(X).predict, million_rows),
    }


def time_many_labels() -> Measurements:
    cases = {"5,000 labels": (5000, 1), "5,000 labels at effort 0.1": (5000, 0.1), "30,000 labels": (30_000, 1)}
    measurements = {}
    for name, (label_count, effort) in cases.items():
        X, y = _make_table(max(20_000, label_count + 10_000), 28, label_count)
        measurements[name] = _time_call(SemiSupervisedClassifier(effort=effort, random_state=0).fit, X, y)
    return measurements


def time_workflows() -> Measurements:
    """Times each call of the README's two examples."""
    X, y = _make_table(20_000, 28, 500)
    model = build_model(VIMEConfig(), make_data_config(X), **README_TRAINER)
    create_model = partial(model.create_finetune_model, "classification", train=X.assign(target=y).dropna())
    classifier = SemiSupervisedClassifier(random_state=0)
    return {
        "pretrain": _time_call(partial(model.pretrain, X, max_epochs=10)),
        "create_finetune_model": _time_call(create_model),
        "finetune": _time_call(create_model().finetune),
        "fit": _time_call(classifier.fit, X, y),
        "predict": _time_call(classifier.predict, X),
    }


def measure_busy_slowdown() -> Measurements:
    """Returns each call's time while other programs occupy half of the cores, divided by its idle time."""
    idle_times = time_workflows()
    with ExitStack() as stack:
        for _ in range(os.cpu_count() // 2):
            process = subprocess.Popen([sys.executable, "-c", "while True: pass"], start_new_session=True)
            stack.callback(process.kill)
        return {name: seconds / idle_times[name] for name, seconds in time_workflows().items()}


def time_wide_estimator(column_count: int) -> Measurements:
    model = SemiSupervisedClassifier(effort=0.01, random_state=0)
    return {
        "fit": _time_call(model.fit, *_make_table(1000, column_count, 500)),
        "pickle, MB": len(pickle.dumps(model)) / 1e6,
    }


def time_pretraining() -> Measurements:
    """Times each pretext method, after one warm-up call."""
    X, _ = _make_table(20_000, 28, 0)
    make_model = partial(build_model, data=make_data_config(X), batch_size=256, max_epochs=10, early_stopping=None)
    make_model(VIMEConfig()).pretrain(X.head(500))
    return {name.removesuffix("Config"): _time_call(make_model(cls()).pretrain, X) for name, cls in METHODS.items()}


def time_knockoffs() -> Measurements:
    X, _ = _make_table(20_000, 28, 0)
    return {"fit": _time_call(Knockoffs(random_state=0).fit, X)}


CASES: dict[str, Callable[[], Measurements]] = {
    "estimator": time_estimator,
    "many labels": time_many_labels,
    "workflows": time_workflows,
    "busy": measure_busy_slowdown,
    "5,000 columns": partial(time_wide_estimator, 5000),
    "20,000 columns": partial(time_wide_estimator, 20_000),
    "pretrain": time_pretraining,
    "knockoffs": time_knockoffs,
}


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=list(CASES))
    args = parser.parse_args()
    results = ResultCache(args.out / "calls.jsonl")
    with multiprocessing.get_context("spawn").Pool(1, silence_logs, maxtasksperchild=1) as pool:
        records = [results.get_or_compute(partial(pool.apply, CASES[case]), case=case) for case in args.cases]
    print(pd.DataFrame(records).set_index("case").stack().dropna().round(4).to_string())


if __name__ == "__main__":
    main()
