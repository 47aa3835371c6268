"""The false discovery rate and the power of feature selection, on real features with synthetic targets.

Every method receives the selector's groups of collinear columns, which depend on no label, and selects groups. A
selected group is a false discovery if it has no relevant column. The power is the fraction of the relevant columns
whose group is selected. The baselines need `pip install knockpy hidimstat`.
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
from lightgbm import LGBMRegressor
from scipy.stats import false_discovery_control, norm, zscore
from sklearn.covariance import shrunk_covariance
from sklearn.linear_model import LassoCV
from sklearn.model_selection import KFold

from examples import datasets
from examples.common import ResultCache
from pt_core_plugin import KnockoffSelector
from pt_core_plugin.data.table import EncodedTable
from pt_core_plugin.diagnostics.conditional_tests import GroupSampler

TABLES = ["magic", "letter", "adult", "california_housing", "wa_churn", "hotel_rates"]
TARGET_KINDS = ["linear number", "nonlinear number", "linear class", "nonlinear class", "noise"]
NOISE_STDS = [0.5, 1.0]  # The signal has a standard deviation of 1.
FDR, LABEL_COUNT, RELEVANT_COUNT = 0.1, 500, 5
MAX_MODE_FRACTION = 0.9  # A nearly constant column is never relevant.
MAX_BASELINE_CATEGORY_COUNT = 10
KNOCKPY_SHRINKAGE = 0.001


class CachedSamplerSelector(KnockoffSelector):
    """Fits the sampler once for each table, since it depends only on the features and the seed."""

    samplers: dict[tuple[int, int], GroupSampler] = {}  # noqa: RUF012

    def _fit_sampler(self, rows: EncodedTable, seed: int) -> GroupSampler:
        key = hash(rows.values.numpy().tobytes()), seed
        if key not in self.samplers:
            self.samplers[key] = super()._fit_sampler(rows, seed)
        return self.samplers[key]


def compute_normal_scores(column: pd.Series) -> np.ndarray:
    return np.nan_to_num(norm.ppf((column.rank() - 0.5) / column.count()))


def compute_effect(column: pd.Series, random: np.random.Generator) -> np.ndarray:
    """Returns the standardized normal scores of a numeric column, or a random effect of each category."""
    if column.dtype.kind in "iuf":
        return zscore(compute_normal_scores(column))
    indices, categories = pd.factorize(column, use_na_sentinel=False)
    return zscore(random.normal(size=len(categories))[indices])


def make_target(frame: pd.DataFrame, index: int) -> tuple[pd.Series, list[str]]:
    """Returns target number `index`, with `LABEL_COUNT` random rows labeled, and the names of its relevant columns."""
    random = np.random.default_rng([index, *frame.shape])
    repetition, kind_index = divmod(index, len(TARGET_KINDS))
    kind = TARGET_KINDS[kind_index]
    values = random.normal(scale=NOISE_STDS[repetition % len(NOISE_STDS)], size=len(frame))
    relevant = []
    if kind != "noise":
        is_varied = frame.apply(lambda column: column.value_counts(True, dropna=False).max() <= MAX_MODE_FRACTION)
        relevant = random.choice(frame.columns[is_varied], RELEVANT_COUNT, replace=False).tolist()
        terms = [compute_effect(frame[name], random) for name in relevant]
        if kind.startswith("nonlinear"):
            a, b, c, d, e = terms
            terms = [np.sin(2 * a), np.abs(b - 0.5), np.tanh(2 * c), d * (c > 0), np.exp(e.clip(-2, 2) / 2)]
        values += zscore(sum(random.choice([-1, 1]) * zscore(term) for term in terms))
    if kind.endswith("class") or (kind == "noise" and repetition % 2):
        values = (values > np.median(values)).astype(float)
    return pd.Series(values).where(random.permutation(len(frame)) < LABEL_COUNT), relevant


@dataclass
class BaselineInputs:
    """A table's normal scores and category indicators, and the group of each. The baselines accept only numbers."""

    frame: pd.DataFrame
    column_groups: pd.Series

    @cached_property
    def features(self) -> pd.DataFrame:
        """The standardized features. The first level of the column index is the group."""
        blocks = {}
        for name, column in self.frame.items():
            if column.dtype.kind in "iuf":
                block = np.column_stack([compute_normal_scores(column), column.isna()])
            else:
                frequent_categories = column.value_counts().index[1:MAX_BASELINE_CATEGORY_COUNT]
                block = np.column_stack([column.isin([category]) for category in frequent_categories])
            blocks[self.column_groups[name], name] = pd.DataFrame(block.astype(float))
        features = pd.concat(blocks, axis=1)
        return features.loc[:, features.std() > 0].apply(zscore)

    @property
    def feature_groups(self) -> np.ndarray:
        return self.features.columns.get_level_values(0).to_numpy()

    @cached_property
    def knockpy_arguments(self) -> dict[str, np.ndarray]:
        """The Gaussian model, estimated from all rows, and its minimum-variance (MVR) group knockoff matrix."""
        from knockpy.smatrix import compute_smatrix
        from knockpy.utilities import estimate_covariance

        covariance, _ = estimate_covariance(self.features.to_numpy(), tol=1e-2)
        groups = np.unique(self.feature_groups, return_inverse=True)[1] + 1
        np.random.seed(0)  # The solver visits the coordinates in random order.
        try:
            s_matrix = compute_smatrix(covariance, groups, method="mvr")
        except RuntimeError:  # It can fail on a nearly singular matrix.
            covariance = shrunk_covariance(covariance, KNOCKPY_SHRINKAGE)
            s_matrix = compute_smatrix(covariance, groups, method="mvr")
        return {"mu": np.zeros(len(groups)), "Sigma": covariance, "groups": groups, "S": s_matrix}


def select_with_knockpy(inputs: BaselineInputs, X: np.ndarray, y: np.ndarray, offset: int) -> np.ndarray:
    """The lasso knockoff filter. Its default, `offset=1`, cannot select fewer than 1 / `FDR` groups."""
    from knockpy.knockoff_stats import LassoStatistic, data_dependent_threshhold
    from knockpy.knockoffs import GaussianSampler

    arguments = inputs.knockpy_arguments
    np.random.seed(0)
    knockoffs = GaussianSampler(X, **arguments).sample_knockoffs()
    statistics = LassoStatistic().fit(X, knockoffs, y, groups=arguments["groups"], y_dist="gaussian")
    return np.unique(inputs.feature_groups)[statistics >= data_dependent_threshhold(statistics, FDR, offset)]


def select_with_cfi(inputs: BaselineInputs, X: np.ndarray, y: np.ndarray) -> np.ndarray:
    """hidimstat's cross-validated conditional feature importance, of boosted trees with the squared error."""
    from hidimstat import CFICV

    groups = np.unique(inputs.feature_groups)
    cfi = CFICV(
        LGBMRegressor(num_leaves=4, min_child_samples=8, colsample_bytree=0.5, n_jobs=1, verbose=-1),
        KFold(5, shuffle=True, random_state=0),
        n_permutations=8,
        features_groups={group: np.flatnonzero(inputs.feature_groups == group).tolist() for group in groups},
        feature_types="continuous",
        random_state=0,
    )
    cfi.fit_importance(X, y)
    return groups[false_discovery_control(np.nan_to_num(cfi.pvalues_, nan=1)) <= FDR]


def select_with_dcrt(inputs: BaselineInputs, X: np.ndarray, y: np.ndarray) -> np.ndarray:
    """hidimstat's distilled conditional randomization test. It has no groups, so they get Bonferroni p-values."""
    from hidimstat import D0CRT

    dcrt = D0CRT(LassoCV(alphas=10, random_state=0), screening_threshold=100, random_state=0)
    dcrt.fit_importance(X, y)
    by_group = pd.Series(np.nan_to_num(dcrt.pvalues_, nan=1)).groupby(inputs.feature_groups)
    p_values = (by_group.min() * by_group.size()).clip(upper=1)
    return p_values.index[false_discovery_control(p_values) <= FDR].to_numpy()


BASELINES: dict[str, Callable[[BaselineInputs, np.ndarray, np.ndarray], np.ndarray]] = {
    "knockpy": partial(select_with_knockpy, offset=1),
    "knockpy_offset_0": partial(select_with_knockpy, offset=0),
    "hidimstat_cfi": select_with_cfi,
    "hidimstat_dcrt": select_with_dcrt,
}


def score_selection(selected_groups: np.ndarray, relevant_groups: pd.Series) -> dict[str, Any]:
    return {
        "fdr": len(np.setdiff1d(selected_groups, relevant_groups)) / max(len(selected_groups), 1),
        "power": float(relevant_groups.isin(selected_groups).mean()) if len(relevant_groups) else None,
    }


def evaluate_selector(frame: pd.DataFrame, index: int) -> dict[str, Any]:
    y, relevant = make_target(frame, index)
    summary = CachedSamplerSelector(FDR, random_state=0, progress=False).fit(frame, y).summary_
    groups = summary["group"]
    return score_selection(groups[summary["selected"]].unique(), groups[relevant]) | {"groups": groups.tolist()}


def evaluate_baseline(method: str, inputs: BaselineInputs, index: int) -> dict[str, Any]:
    y, relevant = make_target(inputs.frame, index)
    selected_groups = BASELINES[method](inputs, inputs.features[y.notna()].to_numpy(), y.dropna().to_numpy())
    return score_selection(selected_groups, inputs.column_groups[relevant])


def measure_fit_time() -> dict[str, float]:
    """Times a default fit on 20,000 labeled rows of 30 correlated columns."""
    random = np.random.default_rng(0)
    X = random.normal(size=(20_000, 30)) + random.normal(size=(20_000, 1))
    y = X[:, :5].sum(1) + random.normal(size=len(X)) > 0
    start, cpu_start = time.perf_counter(), time.process_time()
    KnockoffSelector(random_state=0).fit(X, y)
    return {"seconds": time.perf_counter() - start, "cpu_seconds": time.process_time() - cpu_start}


def add_arguments(parser: argparse._ArgumentGroup) -> None:
    parser.add_argument("--baselines", nargs="*", default=list(BASELINES), choices=list(BASELINES))
    parser.add_argument("--targets", type=int, default=20, help="the number of targets for each table")
    parser.add_argument("--rows", type=int, default=10_000, help=f"the number of rows, {LABEL_COUNT} of them labeled")
    parser.add_argument("--skip-timing", action="store_true", help="omit the timed fit")


def run(arguments: argparse.Namespace) -> None:
    """Prints the false discovery rate and the power of each method."""
    results, records = ResultCache(arguments.out / "selection.jsonl"), []
    for table in arguments.tables or TABLES:
        frame = datasets.load_table(table, arguments.data).drop(columns="target").drop_duplicates()
        frame = frame.sample(frac=1, random_state=0).head(arguments.rows).reset_index(drop=True)
        get_result = partial(results.get_or_compute, table=table, rows=len(frame))
        for index in range(arguments.targets):
            records.append(get_result(partial(evaluate_selector, frame, index), method="ours", target=index))
        inputs = BaselineInputs(frame, pd.Series(records[-1]["groups"], frame.columns))
        for method in arguments.baselines:
            for index in range(arguments.targets):
                compute = partial(evaluate_baseline, method, inputs, index)
                records.append(get_result(compute, method=method, target=index))

    scores = pd.DataFrame(records).astype({"power": float})
    scores["kind"] = np.take(TARGET_KINDS, scores["target"], mode="wrap")
    scores["noise_std"] = np.take(NOISE_STDS, scores["target"] // len(TARGET_KINDS), mode="wrap")
    print(scores.groupby("method", sort=False)[["fdr", "power"]].agg(["mean", "sem"]).round(3).to_string())
    for index_name in ("table", "kind", "noise_std"):
        print(scores.pivot_table(["fdr", "power"], index_name, "method", sort=False).round(2).to_string())
    if not arguments.skip_timing:
        print(results.get_or_compute(measure_fit_time, case="fit time"))
