"""A mixed-type frame with missing values, and small models that train on it."""

import copy

import numpy as np
import pandas as pd
import torch
from pytorch_tabular import TabularModel, models
from pytorch_tabular.config import DataConfig, OptimizerConfig, TrainerConfig

from pt_core_plugin import VIMEConfig
from pt_core_plugin.data.table import EncodedTable, Schema
from pt_core_plugin.methods.pretext import METHODS

CONTINUOUS, CATEGORICAL = ["a", "b", "count"], ["colour", "grade"]
PRETEXTS = [config for config in METHODS.values() if config.__module__.startswith("pt_core_plugin")]


def make_frame(rows=160, seed=0):
    """Returns correlated features, with missing values in `b` and `grade`, and three targets."""
    random = np.random.default_rng(seed)
    signal = random.normal(size=rows)
    frame = pd.DataFrame(
        {
            "a": (signal + 0.3 * random.normal(size=rows)).round(2),
            "b": (50 - 10 * signal + 3 * random.normal(size=rows)).round(),
            "count": random.poisson(np.exp(signal / 2)),
            "colour": np.array(["red", "green", "blue"])[np.digitize(signal + random.normal(size=rows), [-0.5, 0.5])],
            "grade": random.integers(0, 3, rows).astype(float),
            "y": np.where(signal > 0, "yes", "no"),
            "tier": np.digitize(signal, [-0.5, 0.5]),
            "price": 1e5 + 2e4 * signal,
        }
    )
    frame.loc[random.random(rows) < 0.1, "b"] = np.nan
    frame.loc[random.random(rows) < 0.1, "grade"] = np.nan
    return frame


def make_mixed_rows(count=6, seed=0):
    """Returns two continuous and two categorical columns. The second of each type has a missing value."""
    generator = torch.Generator().manual_seed(seed)
    category_indices = [torch.randint(size, (count, 1), generator=generator) for size in (3, 4)]
    values = torch.cat([torch.randn(count, 2, generator=generator), *category_indices], dim=1)
    values[1, 1], values[2, 3] = torch.nan, 0
    return EncodedTable(values, Schema(2, (3, 4), (1, 3)))


def make_mlp_config(layers="16-8", **settings):
    return models.CategoryEmbeddingModelConfig(task="backbone", head=None, layers=layers, **settings)


def make_trainer_config(**settings):
    output_settings = {"progress_bar": "none", "accelerator": "cpu", "trainer_kwargs": {"enable_model_summary": False}}
    training_settings = {
        "batch_size": 32,
        "max_epochs": 2,
        "checkpoints": None,
        "load_best": False,
        "early_stopping": None,
    }
    return TrainerConfig(**output_settings | training_settings | settings)


def make_configs(config, data=None, optimizer=None, **settings):
    """An encoder from `make_mlp_config` trains plainly, which is faster, unless `few_label_defaults` is set."""
    has_mlp_encoder = isinstance(getattr(config, "encoder_config", None), models.CategoryEmbeddingModelConfig)
    if has_mlp_encoder and getattr(config, "few_label_defaults", False) is None:
        config = copy.copy(config)
        config.few_label_defaults = False
    columns = {"continuous_cols": CONTINUOUS, "categorical_cols": CATEGORICAL, "target": ["y"]}
    return {
        "data_config": DataConfig(**columns | (data or {})),
        "model_config": config,
        "optimizer_config": optimizer or OptimizerConfig(),
        "trainer_config": make_trainer_config(**settings),
    }


def build_model(config, data=None, optimizer=None, **settings):
    return TabularModel(**make_configs(config, data, optimizer, **settings), verbose=False)


def pretrain_model(config=None, frame=None, data=None, **settings):
    model = build_model(config or VIMEConfig(encoder_config=make_mlp_config()), data, **settings)
    model.pretrain(make_frame() if frame is None else frame)
    return model


def finetune_model(model, frame=None, task="classification", freeze=False, **settings):
    finetuned_model = model.create_finetune_model(
        task, "LinearHead", {}, make_frame(80, 1) if frame is None else frame, **settings
    )
    finetuned_model.finetune(freeze_backbone=freeze)
    return finetuned_model


def copy_state_dict(module):
    return {name: value.clone() for name, value in module.state_dict().items()}


def are_state_dicts_equal(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)
