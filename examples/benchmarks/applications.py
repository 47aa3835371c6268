"""Run the benchmarks of feature selection, explanations, drift, imputation and anomaly scores."""

from examples.benchmarks import anomalies, explanations, imputation, memory, selection
from examples.common import make_parser

BENCHMARKS = {
    "selection": selection.run,
    "explanations": explanations.run,
    "imputation": imputation.run,
    "anomalies": anomalies.run,
    "memory": memory.run,
}


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--only", nargs="+", default=list(BENCHMARKS), choices=list(BENCHMARKS))
    parser.add_argument("--tables", nargs="+", help="the tables, in place of each benchmark's own")
    parser.add_argument("--seed", type=int, default=0, help="the seed of imputation and anomalies")
    selection.add_arguments(parser.add_argument_group("selection"))
    arguments = parser.parse_args()
    for name in arguments.only:
        BENCHMARKS[name](arguments)


if __name__ == "__main__":
    main()
