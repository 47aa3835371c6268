"""Shared by the examples: command-line options, model configs, and a cache of results."""

import argparse
import json
import logging
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd
from pytorch_tabular import TabularModel
from pytorch_tabular.config import DataConfig, OptimizerConfig, TrainerConfig
from pytorch_tabular.models import CategoryEmbeddingModelConfig
from pytorch_tabular.utils import suppress_lightning_logs

_CHECKPOINT_DIRECTORY = tempfile.TemporaryDirectory()


def silence_logs() -> None:
    suppress_lightning_logs()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")


def make_parser(description: str) -> argparse.ArgumentParser:
    """Silences the logs, and returns a parser with the options `--data` and `--out`."""
    silence_logs()
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, help="a directory of <name>.parquet files to read instead of downloading")
    parser.add_argument(
        "--out", type=Path, default=Path("results"), help="the output directory; finished runs are reused"
    )
    return parser


class ResultCache:
    """A JSON-lines file of finished runs. Several processes may share one."""

    def __init__(self, path: Path) -> None:
        self.path = path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()

    def get_or_compute(self, compute: Callable[[], dict[str, Any]], **key: Any) -> dict[str, Any]:
        """Returns `key` merged with its result. Calls `compute` only if the file has no result for `key`."""
        for line in self.path.read_text().splitlines():
            if (record := json.loads(line))["key"] == key:
                return key | record["result"]
        result = compute()
        with self.path.open("a") as file:
            file.write(json.dumps({"key": key, "result": result}) + "\n")
        print(key, result, flush=True)
        return key | result


def make_data_config(frame: pd.DataFrame, **settings: Any) -> DataConfig:
    features = frame.drop(columns="target", errors="ignore")
    continuous = list(features.select_dtypes("number"))
    return DataConfig(["target"], continuous, [name for name in features if name not in continuous], **settings)


def make_mlp_config(layers: str, **settings: Any) -> CategoryEmbeddingModelConfig:
    return CategoryEmbeddingModelConfig(
        **{"task": "backbone", "head": None, "layers": layers, "batch_norm_continuous_input": False} | settings
    )


def make_trainer_config(**settings: Any) -> TrainerConfig:
    trainer_kwargs = {"enable_model_summary": False, "num_sanity_val_steps": 0} | settings.pop("trainer_kwargs", {})
    defaults = {
        "progress_bar": "none",
        "devices": 1,
        "checkpoints_path": tempfile.mkdtemp(dir=_CHECKPOINT_DIRECTORY.name),
    }
    return TrainerConfig(trainer_kwargs=trainer_kwargs, **defaults | settings)


def build_model(config: Any, data: DataConfig, **settings: Any) -> TabularModel:
    return TabularModel(None, data, config, OptimizerConfig(), make_trainer_config(**settings), verbose=False)
