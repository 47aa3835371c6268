"""Writes small saved models and their outputs. Run it with a release installed: `python write.py format-N`."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from pytorch_tabular import TabularModel
from pytorch_tabular.config import DataConfig, OptimizerConfig, TrainerConfig

from pt_core_plugin import COREConfig, SemiSupervisedConfig, VIMEConfig

ROW_COUNT = 120
SMALL_ENCODER = {"layers": "8", "batch_norm_continuous_input": False}
BINNED_ENCODER = {"encoder_config": SMALL_ENCODER, "quantile_scores": True, "numeric_bins": 4, "column_scale": True}
TOKEN_ENCODER = {"_config_name": "FTTransformerConfig", "num_attn_blocks": 1, "num_heads": 1, "input_embed_dim": 4}


def make_frame():
    """Returns a frame with missing values, a constant, categories that differ only in case, and a singleton one."""
    random = np.random.default_rng(0)
    signal = random.normal(size=ROW_COUNT)
    return pd.DataFrame(
        {
            "a": (signal + 0.3 * random.normal(size=ROW_COUNT)).round(2),
            "b": pd.Series(50 - 10 * signal).round().mask(random.random(ROW_COUNT) < 0.1),
            "constant": 1.0,
            "colour": [*random.choice(["red", "Red", "green", "blue"], ROW_COUNT - 1), "mauve"],
            "grade": pd.Series(random.integers(0, 3, ROW_COUNT)).mask(random.random(ROW_COUNT) < 0.1),
            "day": pd.date_range("2024-01-01", periods=ROW_COUNT, freq="5D").strftime("%Y-%m-%d"),
            "y": np.where(signal > 0, "yes", "no"),
            "price": (1000 + 200 * signal).round(),
        }
    )


def build_model(config, target="y"):
    dates = [("day", "ME", "ISO8601")]
    data = DataConfig([target], ["a", "b", "constant"], ["colour", "grade"], dates, validation_split=0)
    trainer = TrainerConfig(batch_size=32, max_epochs=3, checkpoints=None, load_best=False, progress_bar="none")
    return TabularModel(None, data, config, OptimizerConfig(), trainer, verbose=False)


def main(output_directory):
    frame = make_frame()
    output_directory.mkdir(exist_ok=True)
    frame.to_csv(output_directory / "table.csv", index=False)
    models = {
        name: build_model(COREConfig(**BINNED_ENCODER, knockoffs=name)) for name in ("gaussian", "conditional", "ddlk")
    }
    models["tokens"] = build_model(VIMEConfig(TOKEN_ENCODER))
    for model in models.values():
        model.pretrain(frame)
    models["folds"] = models["gaussian"].create_finetune_model(
        "classification", train=frame.head(60), unlabeled=frame, consistency="pseudo_label", folds=3, learning_rate=0.02
    )
    models["folds"].finetune()
    models["inference-only"] = build_model(
        SemiSupervisedConfig("regression", **BINNED_ENCODER, consistency=None), "price"
    )
    models["inference-only"].fit(frame)
    for name, model in models.items():
        model.save_model(output_directory / name, inference_only=name == "inference-only")
        outputs = model.embed(frame) if model.config.task == "ssl" else model.predict(frame).select_dtypes("number")
        outputs.to_csv(output_directory / name / "outputs.csv", index=False)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
