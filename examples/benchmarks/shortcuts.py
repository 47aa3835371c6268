"""Compare the accuracy of CORE's sampled penalty with that of the exact sum."""

from functools import lru_cache
from itertools import product

import pandas as pd

from examples import datasets
from examples.common import ResultCache, make_parser
from examples.paper.study import Study

NETWORKS = {
    "default": {"encoder": None, "decoder": None, "head": "", "pretraining_learning_rate": 0.001},
    "paper's": {},
}
RUNS = {"sampled": {"method": "core"}, "exact": {"method": "core", "columns_per_row": None}}


def main() -> None:
    args = make_parser(__doc__).parse_args()
    results = ResultCache(args.out / "shortcuts.jsonl")

    @lru_cache(1)
    def make_study(table: str, network: str, seed: int) -> Study:
        """4,000 test rows, 2,000 and 1,000 labels, and 12,000 unlabeled rows."""
        frame = datasets.load_table(table, args.data).sample(19_000, random_state=seed)
        subsets = (frame[7000:], frame[4000:6000], frame[6000:7000], frame[:4000])
        pretraining = {"batch_size": 250, "max_epochs": 10}
        return Study(*subsets, seed, pretraining=pretraining, **NETWORKS[network])

    def evaluate_case(table: str, network: str, seed: int, name: str) -> dict[str, float]:
        return make_study(table, network, seed).run(
            RUNS[name], freeze=True
        )  # Fine-tuning the encoder would mask a difference.

    cases = product(["higgs", "magic"], NETWORKS, range(3), RUNS)
    keys = [dict(zip(("table", "network", "seed", "name"), case, strict=True)) for case in cases]
    runs = pd.DataFrame([results.get_or_compute(lambda key=key: evaluate_case(**key), **key) for key in keys])
    print(runs.groupby(["table", "network", "name"])["test"].agg(["mean", "std"]).round(4))


if __name__ == "__main__":
    main()
