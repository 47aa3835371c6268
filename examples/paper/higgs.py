"""The CORE paper's Tables 2 and 4: accuracy on HIGGS."""

from pathlib import Path

from examples import datasets
from examples.paper.study import Study
from examples.paper.tables import ResultTable, add_core_paper_rows, make_paper_parser


def make_study(data_directory: Path | None, seed: int) -> Study:
    """10,000 test rows, the same for every seed. Then 5,000 training and 2,500 validation labels, and the rest."""
    frame = datasets.load_table("higgs", data_directory).sample(frac=1, random_state=0)
    remaining = frame.iloc[10_000:].sample(frac=1, random_state=seed)
    return Study(
        remaining.iloc[7500:].drop(columns="target"),
        remaining.iloc[:5000],
        remaining.iloc[5000:7500],
        frame.iloc[:10_000],
        seed,
    )


def main() -> None:
    args = make_paper_parser(__doc__).parse_args()
    table = ResultTable("higgs", lambda seed: make_study(args.data, seed), args)
    selected = add_core_paper_rows(table, ["ddlk", "conditional"], alphas=(0.01, 0.1))
    # Table 4 counts validation and test rows as labels, so its 10,000 are the rows above.
    for label_count in (1000, 5000):
        for name, settings in selected.items():
            table.add_row(f"Table 4, {label_count} labels, {name}", settings | {"label_fraction": label_count / 10_000})
    print(table)


if __name__ == "__main__":
    main()
