"""VIME, supervised, self-supervised, semi-supervised and both, with its authors' networks."""

from pathlib import Path

import numpy as np

from examples import datasets
from examples.paper.study import Study
from examples.paper.tables import ResultTable, make_finetuning_grid, make_paper_parser


def make_study(name: str, data_directory: Path | None, seed: int) -> Study:
    """The official test rows. 1,000 labels on mnist and a tenth elsewhere, of which a tenth validate."""
    frame, official_row_count = datasets.load_table(name, data_directory), datasets.OFFICIAL_TRAINING_ROWS[name]
    if name == "mnist":
        frame = (frame.drop(columns="target").astype("float32") / 255).assign(target=frame["target"])
    if name == "blog_feedback":
        frame = frame.assign(target=np.log1p(frame["target"]))
    training_rows, label_count = (
        frame.iloc[:official_row_count].sample(frac=1, random_state=seed),
        1000 if name == "mnist" else official_row_count // 10,
    )
    return Study(
        training_rows.iloc[label_count:].drop(columns="target"),
        training_rows.iloc[label_count // 10 : label_count],
        training_rows.iloc[: label_count // 10],
        frame.iloc[official_row_count:],
        seed,
        metric="mean_squared_error" if name in datasets.REGRESSION else "accuracy",
        encoder=str(108 if name == "adult" else frame.shape[1] - 1),  # as wide as the one-hot input
        decoder=None,
        head="100-100",
        normalize=name != "mnist",
        pretraining={"batch_size": 128, "max_epochs": 10},
        pretraining_learning_rate=0.001,
        # mnist's 100 validation labels are too few for early stopping, so it trains for the authors' 1,000 steps.
        training={"batch_size": 128, "max_epochs": 125, "early_stopping": None, "checkpoints": None, "load_best": False}
        if name == "mnist"
        else {"batch_size": 128, "max_epochs": 50, "early_stopping_patience": 8},
    )


def main() -> None:
    parser = make_paper_parser(__doc__)
    parser.add_argument("table", choices=list(datasets.OFFICIAL_TRAINING_ROWS))
    args = parser.parse_args()
    name = args.table
    table = ResultTable(
        f"vime-{name}",
        lambda seed: make_study(name, args.data, seed),
        args,
        lower_is_better=name in datasets.REGRESSION,
    )
    terms = [{"method": "vime", "beta": beta} for beta in (1.0, 10.0)]
    table.add_row("Supervised", {"network": ["100-100", ""]})
    selected = table.add_row("Self-supervised", *make_finetuning_grid({"method": "vime", "mask_label": "changed"}))
    table.add_row("Semi-supervised", *({"network": ["100-100", ""], "consistency": term} for term in terms))
    table.add_row("Self + semi-supervised", *(selected | {"consistency": term} for term in terms))
    print(table)


if __name__ == "__main__":
    main()
