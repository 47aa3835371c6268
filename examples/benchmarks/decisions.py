"""Evaluate prediction intervals, distillation, active learning and class priors, under the few-label protocol."""

from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import gmean
from sklearn.model_selection import cross_val_predict

from examples import datasets
from examples.benchmarks.baselines import fit_tuned_lightgbm
from examples.benchmarks.protocol import get_default_estimator, make_estimator, score_tabular_model
from examples.benchmarks.splits import Split, make_split
from examples.common import ResultCache, make_parser

LABEL_COUNT, COVERAGE, POSITIVE_FRACTION = 500, 0.9, 0.03
ACTIVE_LEARNING_TABLES = [
    "adult",
    "covertype",
    "magic",
    "letter",
    "california_housing",
    "hotel_rates",
    "crashes",
    "ames",
]


def evaluate_intervals(data: Split, seed: int, output_directory: Path) -> dict[str, float]:
    """The baseline is LightGBM with five-fold conformal intervals, clipped at 0 for a non-negative target."""
    model, _ = get_default_estimator(data, LABEL_COUNT, seed, output_directory)
    low, high = model.predict_interval(data.X_test, COVERAGE).T
    X, y = data.X.iloc[:LABEL_COUNT], data.y.iloc[:LABEL_COUNT]
    trees = fit_tuned_lightgbm(data, LABEL_COUNT, seed).best_estimator_
    radius = np.quantile(np.abs(y - cross_val_predict(trees, X, y)), COVERAGE * (1 + 1 / LABEL_COUNT), method="higher")
    floor = 0 if y.min() >= 0 else -np.inf
    baseline_intervals = np.add.outer(trees.predict(data.X_test), [-radius, radius]).clip(min=floor)
    return {
        "coverage": float(((low <= data.y_test) & (data.y_test <= high)).mean()),
        "width over LightGBM's": float((high - low).mean() / np.diff(baseline_intervals).mean()),
    }


def evaluate_distillation(data: Split, seed: int, output_directory: Path) -> dict[str, float]:
    ensemble, _ = get_default_estimator(data, LABEL_COUNT, seed, output_directory)
    distilled_error = score_tabular_model(data, ensemble.distill(data.X))["error"]
    return {"error over the blend's": distilled_error / data.score_estimator(ensemble)["error"]}


def evaluate_active_learning(data: Split, seed: int, output_directory: Path) -> dict[str, float]:
    batch_size = LABEL_COUNT // 2
    is_labeled = np.arange(len(data.X)) < batch_size
    initial_model, _ = get_default_estimator(data, batch_size, seed, output_directory)
    is_labeled[initial_model.rows_to_label(data.X, batch_size)] = True
    active_model = make_estimator(data, seed).fit(data.X, data.y.where(is_labeled))
    random_model, _ = get_default_estimator(data, LABEL_COUNT, seed, output_directory)
    active_error, random_error = (data.score_estimator(model)["error"] for model in (active_model, random_model))
    return {"error over random labels'": active_error / random_error}


def evaluate_class_priors(data: Split, seed: int, output_directory: Path) -> dict[str, float]:
    """Labels 100 positives and 200 negatives, and subsamples the unlabeled and test rows to 3% positives."""
    rare_class = data.y.value_counts().idxmin()
    y = data.y == rare_class
    is_labeled = y.groupby(y).cumcount() < np.where(y, 100, 200)

    def make_subsample_mask(is_rare: np.ndarray) -> np.ndarray:
        return ~is_rare | (is_rare.cumsum() <= (~is_rare).sum() * POSITIVE_FRACTION / (1 - POSITIVE_FRACTION))

    X, unlabeled = data.X[is_labeled], data.X[~is_labeled][make_subsample_mask(y[~is_labeled].to_numpy())]
    X_test, ratios = data.X_test[make_subsample_mask(data.y_test == rare_class)], {}
    for name, prior in {"given": [1 - POSITIVE_FRACTION, POSITIVE_FRACTION], "estimated": "estimate"}.items():
        model = make_estimator(data, seed, class_prior=prior).fit(X, y[is_labeled], unlabeled=unlabeled)
        ratios[f"mean risk over the truth, {name}"] = float(
            model.predict_proba(X_test)[:, 1].mean() / POSITIVE_FRACTION
        )
    return ratios


# Each study's evaluation function and tables.
STUDIES: dict[str, tuple[Callable[[Split, int, Path], dict[str, float]], list[str]]] = {
    "intervals": (evaluate_intervals, list(datasets.REGRESSION)),
    "distilling": (evaluate_distillation, datasets.NAMES),
    "picking": (evaluate_active_learning, ACTIVE_LEARNING_TABLES),
    "priors": (evaluate_class_priors, ["adult", "magic"]),
}


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("study", choices=list(STUDIES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    args = parser.parse_args()
    results = ResultCache(args.out / "decisions.jsonl")
    evaluate, tables = STUDIES[args.study]

    def evaluate_case(table: str, seed: int) -> dict[str, float]:
        return evaluate(make_split(table, seed, args.data), seed, args.out)

    cases = product(args.seeds, tables)
    runs = [
        results.get_or_compute(partial(evaluate_case, table, seed), study=args.study, table=table, seed=seed)
        for seed, table in cases
    ]
    means = pd.DataFrame(runs).drop(columns=["study", "seed"]).groupby("table", sort=False).mean()
    print(means.round(3).to_string(), f"geometric mean\n{means.apply(gmean).round(3).to_string()}", sep="\n")


if __name__ == "__main__":
    main()
