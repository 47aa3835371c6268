"""Compare accuracy with few labels against baselines. docs/accuracy.md describes the protocol."""

import tempfile
from contextlib import chdir
from functools import partial
from itertools import product
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure
from scipy.stats import gmean

from examples import datasets
from examples.benchmarks.protocol import BACKBONES, evaluate_method
from examples.benchmarks.splits import make_split
from examples.common import ResultCache, make_parser
from pt_core_plugin.methods.pretext import METHODS

BASELINES = ["LightGBM", "extra trees", "linear"]
ALL_CASES = list(product(datasets.NAMES, [500]))
ABLATION_TABLES = ["adult", "magic", "letter", "california_housing", "hotel_rates", "wa_churn"]
BACKBONE_TABLES = ["wa_churn", "hpc_jobs", "ames", "lending_club", "magic", "hotel_rates"]
BACKBONE_METHODS = [f"{name} {variant}" for name in BACKBONES for variant in ("alone", "with VIME")]
# Each study's methods, and its pairs of table and label count. Ratios are relative to the first method.
STUDIES = {
    "main": ([*BASELINES, "self-training", "quick blend", "labels only", "ours"], ALL_CASES),
    "autogluon": (["LightGBM", "AutoGluon", "ours"], ALL_CASES),
    "effort": (["LightGBM", "quick blend", "effort 0.1", "ours"], ALL_CASES),
    "pretraining": (["ours", "with CORE", "with knockoffs"], list(product(ABLATION_TABLES, [500]))),
    "flow": (["LightGBM", "no pretraining", "COREConfig", "VIMEConfig"], ALL_CASES),
    "trainer": (["LightGBM", "COREConfig, default trainer", "VIMEConfig, default trainer"], ALL_CASES),
    "methods": (["LightGBM", "no pretraining", *METHODS], ALL_CASES),
    "curve": ([*BASELINES, "ours"], list(product(ABLATION_TABLES, [50, 100, 500, 5000]))),
    "papers": (["LightGBM", "ours"], [("higgs", 7500), ("mnist", 1000)]),
    "raw": (["skrub", "labels only", "ours"], list(product(datasets.RAW, [500]))),
    "backbones": (["LightGBM", *BACKBONE_METHODS], list(product(BACKBONE_TABLES, [500]))),
}


def plot_curve(errors: pd.DataFrame, path: Path) -> None:
    figure, tables = Figure(figsize=(10, 5.6), layout="constrained"), errors.index.unique("table")
    for axes, table in zip(figure.subplots(2, 3).flat, tables, strict=False):
        for method, curve in errors.loc[table].items():
            axes.plot(curve, "o-", label=method, linewidth=2.5 if method == "ours" else 1)
        axes.set(title=table, xscale="log", xlabel="labels", ylabel="error")
        axes.minorticks_off()
        axes.set_xticks(curve.index, map(str, curve.index))
    axes.legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("study", nargs="?", default="main", choices=list(STUDIES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--tables", nargs="+", default=[*datasets.NAMES, *datasets.RAW])
    parser.add_argument("--methods", nargs="+", help="the methods to run instead of the study's")
    args = parser.parse_args()
    output_directory, data_directory, (methods, cases) = (
        args.out.resolve(),
        args.data and args.data.resolve(),
        STUDIES[args.study],
    )
    methods = args.methods or methods

    def evaluate_case(method: str, table: str, seed: int, labels: int) -> dict[str, float]:
        return evaluate_method(method, make_split(table, seed, data_directory), labels, seed, output_directory)

    results, runs = ResultCache(output_directory / "few_labels.jsonl"), []
    with tempfile.TemporaryDirectory() as working_directory, chdir(working_directory):
        for seed, (table, labels), method in product(args.seeds, cases, methods):
            if table in args.tables:
                key = {"method": method, "table": table, "seed": seed, "labels": labels}
                runs.append(results.get_or_compute(partial(evaluate_case, **key), **key))
    means = pd.DataFrame(runs).drop(columns="seed").groupby(["table", "labels", "method"], sort=False).mean()
    for score in means:
        table = means[score].unstack(sort=False).dropna(axis=1, how="all").dropna()
        print(f"\n{score}\n{table.round(4).to_string()}")
        if "seconds" in score:
            print(f"median: {table.median().round(1).to_dict()}")
        if score in ("error", "log loss"):
            ratios = table.div(table[methods[0]], axis=0)
            print(f"\n{score} over that of {methods[0]}\n{ratios.round(3).to_string()}")
            tables = ratios.index.get_level_values("table")
            subsets = {
                "all": ratios,
                "business": ratios[tables.isin(datasets.BUSINESS)],
                "without mnist": ratios[tables != "mnist"],
            }
            for name, subset in subsets.items():
                if name == "all" or 0 < len(subset) < len(ratios):
                    print(f"geometric mean, {name}\n{subset.groupby('labels').agg(gmean).round(3).to_string()}")
    if args.study == "curve":
        plot_curve(means["error"].unstack(sort=False), output_directory / "labels.png")


if __name__ == "__main__":
    main()
