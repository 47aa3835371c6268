"""Result tables: each row's settings are selected on validation data, and its scores averaged over three seeds."""

import argparse
import json
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from examples.common import ResultCache, make_parser

SEEDS = (0, 1, 2)
SETTINGS_DIRECTORY = Path(__file__).with_name("settings")
Settings = dict[str, Any]


def make_paper_parser(description: str) -> argparse.ArgumentParser:
    parser = make_parser(description)
    parser.add_argument("--search", action="store_true", help="choose the settings again, and rewrite their file")
    return parser


class ResultTable:
    """The rows of one result. Settings are chosen on the first seed's validation rows, which no seed tests on.

    Args:
        study: For a seed, an object whose `run(**settings)` returns a `validation` and a `test` score.
    """

    def __init__(
        self, name: str, study: Callable[[int], Any], args: argparse.Namespace, *, lower_is_better: bool = False
    ) -> None:
        self.study, self.search, self.select_best = cache(study), args.search, min if lower_is_better else max
        self.results, self.path = ResultCache(args.out / f"{name}.jsonl"), SETTINGS_DIRECTORY / f"{name}.json"
        self.selected = json.loads(self.path.read_text()) if self.path.exists() else {}
        self.lines = [f"\n{name}"]

    def get_scores(self, settings: Settings, seed: int) -> dict[str, Any]:
        return self.results.get_or_compute(lambda: self.study(seed).run(**settings), seed=seed, **settings)

    def get_test_scores(self, settings: Settings) -> list[float]:
        return [self.get_scores(settings, seed)["test"] for seed in SEEDS]

    def add_row(self, label: str, *grid: Settings) -> Settings:
        """Adds a row with the best settings of `grid`, and returns those settings."""
        if self.search or label not in self.selected:
            self.selected[label] = self.select_best(
                grid, key=lambda settings: self.get_scores(settings, SEEDS[0])["validation"]
            )
            rows = [f"  {json.dumps(name)}: {json.dumps(settings)}" for name, settings in self.selected.items()]
            self.path.write_text("{\n" + ",\n".join(rows) + "\n}\n")
        scores = self.get_test_scores(self.selected[label])
        self.lines.append(f"{label:44} {np.mean(scores):.4f} ± {np.std(scores, ddof=1):.4f}")
        return self.selected[label]

    def __str__(self) -> str:
        return "\n".join(self.lines)


def make_finetuning_grid(*pretexts: Settings) -> list[Settings]:
    """Returns each pretext setting with a frozen encoder and with a fine-tuned one."""
    return [{"pretext": pretext, "freeze": freeze} for pretext in pretexts for freeze in (True, False)]


def add_core_paper_rows(table: ResultTable, samplers: list[str], alphas: tuple[float, ...]) -> dict[str, Settings]:
    """The rows of the CORE paper's Tables 2 and 3. Returns the self-supervised settings of CORE and VIME."""
    table.add_row("4-layer perceptron", *({"learning_rate": rate} for rate in (0.0004, 0.001, 0.004)))
    table.add_row("2-layer perceptron", *({"network": ["300", ""], "learning_rate": rate} for rate in (0.001, 0.004)))
    table.add_row(
        "Denoising auto-encoder",
        *make_finetuning_grid(*({"method": "dae", "noise_scale": scale} for scale in (0.1, 0.5))),
    )
    table.add_row("Context encoder", *make_finetuning_grid({"method": "context"}))
    methods = {"VIME": ({"method": "vime"}, (0.1, 1.0))}
    methods |= {f"CORE ({sampler})": ({"method": "core", "knockoffs": sampler}, alphas) for sampler in samplers}
    selected = {}
    for name, (method, weights) in methods.items():
        # With the paper's sampler, pretraining also takes the paper's exact sum.
        pretext = method | ({"columns_per_row": None} if method.get("knockoffs") == "ddlk" else {})
        selected[name] = table.add_row(
            f"Self-supervised {name}", *make_finetuning_grid(*(pretext | {"alpha": alpha} for alpha in weights))
        )
        terms = [method | {"beta": beta} for beta in (0.1, 1.0, 10.0)]
        table.add_row(f"Semi-supervised {name}", *({"consistency": term} for term in terms))
        table.add_row(f"Self + semi-supervised {name}", *(selected[name] | {"consistency": term} for term in terms))
    return selected
