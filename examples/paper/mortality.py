"""The CORE paper's Table 3 and Figure 2: AUC for in-hospital mortality, with physionet2012 in place of MIMIC-III."""

from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from examples import datasets
from examples.paper.study import Study
from examples.paper.tables import ResultTable, add_core_paper_rows, make_paper_parser


def make_study(frame: pd.DataFrame, seed: int) -> Study:
    """Uses the paper's 10% training and 5% validation labels. 15% are test rows, the same for every seed."""
    frame, unit_row_count = frame.sample(frac=1, random_state=0), len(frame) // 20
    test, remaining = (
        frame.iloc[: 3 * unit_row_count],
        frame.iloc[3 * unit_row_count :].sample(frac=1, random_state=seed),
    )
    train, validation, unlabeled = (
        remaining.iloc[: 2 * unit_row_count],
        remaining.iloc[2 * unit_row_count : 3 * unit_row_count],
        remaining.iloc[3 * unit_row_count :],
    )
    return Study(unlabeled.drop(columns="target"), train, validation, test, seed, metric="auroc")


def main() -> None:
    parser = make_paper_parser(__doc__)
    parser.add_argument(
        "--table", type=Path, help="your own parquet file, such as MIMIC-III, with the label in `target`"
    )
    args = parser.parse_args()
    frame = pd.read_parquet(args.table) if args.table else datasets.load_table("physionet2012", args.data)
    name = f"mortality-{args.table.stem}" if args.table else "mortality"
    table, method = (
        ResultTable(name, lambda seed: make_study(frame, seed), args),
        {"method": "core", "knockoffs": "conditional"},
    )
    alphas, betas = (0.01, 0.1, 1.0, 10.0, 100.0, 1000.0), (0.01, 0.1, 1.0, 10.0)
    add_core_paper_rows(table, ["conditional"], alphas)
    curves = {
        "alpha": {alpha: {"pretext": method | {"alpha": alpha}, "freeze": True} for alpha in alphas},
        "beta": {beta: {"consistency": method | {"beta": beta}} for beta in betas},
    }
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    for axes, (weight, runs) in zip(figure.subplots(1, 2, sharey=True), curves.items(), strict=True):
        scores = np.array([table.get_test_scores(settings) for settings in runs.values()])
        label = "self-supervised CORE, frozen" if weight == "alpha" else "semi-supervised CORE"
        axes.errorbar(list(runs), scores.mean(1), scores.std(1, ddof=1), marker="o", capsize=3, label=label)
        axes.axhline(
            np.mean(table.get_test_scores(table.selected["4-layer perceptron"])),
            color="gray",
            ls="--",
            label="4-layer perceptron",
        )
        axes.set(xscale="log", xlabel=weight, ylabel="test AUC")
        axes.legend()
    figure.savefig(args.out / f"{name}.png", dpi=110)
    print(table)


if __name__ == "__main__":
    main()
