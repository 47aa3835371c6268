"""The estimators' self-supervised pretraining."""

import copy
import math
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd
from omegaconf import OmegaConf
from pytorch_tabular import TabularModel
from torch import Generator

from pt_core_plugin.config_utils import load_config_dict, to_builtin_types
from pt_core_plugin.data.frames import FrameSubset
from pt_core_plugin.data.table import EncodedTable
from pt_core_plugin.data.targets import TargetMetadata
from pt_core_plugin.estimators.network_training import NetworkTrainer, TrainingJob
from pt_core_plugin.integration.arguments import require_model
from pt_core_plugin.integration.configuration import make_preprocessor
from pt_core_plugin.integration.conversion import make_flat_config, wrap_fold_ensemble
from pt_core_plugin.methods.pretext import METHODS, PretextObjective
from pt_core_plugin.methods.vime import VIMEConfig
from pt_core_plugin.nn.encoder import Encoder
from pt_core_plugin.nn.fold_ensemble import FoldEnsemble
from pt_core_plugin.ops.global_state import seed_global_generators
from pt_core_plugin.preprocessing.base import UNIQUE
from pt_core_plugin.preprocessing.column_types import find_text_columns, split_columns_by_type, validate_column_types
from pt_core_plugin.preprocessing.duplicates import drop_placeholder_rows
from pt_core_plugin.preprocessing.preprocessor import TabularPreprocessor
from pt_core_plugin.state import stored

_MAX_STEP_COUNT, _MAX_EPOCH_COUNT, _BATCH_SIZE = 2000, 60, 256
_WIDE_COLUMN_COUNT = 400  # A table with this many columns gets twice the steps.
# Each category and each derived feature adds to the cost of a step. Beyond this cost, the steps become fewer.
_MAX_FULL_STEP_COST, _DERIVED_FEATURE_COST = 700, 5  # A category costs 1.
_MIN_STEP_COUNT, _ENSEMBLE_STEPS_PER_COLUMN = 200, 35
_LEARNING_RATE = 3e-3


@stored("pretrained_encoder", "config", "preprocessor", "encoder")
@dataclass
class PretrainedEncoder:
    """The part of pretraining from which a predictor's networks start. `config` is the flat config of pretraining."""

    config: dict[str, Any]
    preprocessor: TabularPreprocessor
    encoder: Encoder

    @classmethod
    def from_model(
        cls, model: TabularModel, columns: list[str], column_types: Mapping[Hashable, str]
    ) -> "PretrainedEncoder":
        """Copies the encoder of a pretrained model, whose columns and column types must match those of `X`."""
        require_model(model, "pretraining")
        if model.config.task != "ssl":
            raise ValueError("pretraining must be a pretrained model, not one that has a head.")
        preprocessor = model.datamodule.preprocessor
        if unmatched := sorted(set(preprocessor.input_columns) ^ set(columns), key=str):
            raise ValueError(f"X and the pretrained model must have the same columns, but one lacks {unmatched}.")
        for name, column_type in column_types.items():
            if preprocessor.get_type(name) != column_type:
                raise ValueError(
                    f"column_types[{name!r}] is {column_type!r}, but the model passed as pretraining reads that column "
                    f"as {preprocessor.get_type(name)!r}. Pretrain it with the same column types."
                )
        return cls(to_builtin_types(model.config), preprocessor, copy.deepcopy(model.model.encoder).cpu().eval())

    def build_network(self, output_dim: int, is_classification: bool, fold_count: int, seed: int) -> FoldEnsemble:
        """Returns a fold ensemble whose members start from this encoder."""
        with seed_global_generators(seed):
            network = FoldEnsemble(self.encoder.spec, output_dim, [output_dim] if is_classification else [], fold_count)
        network.load_encoder_weights(self.encoder.state_dict())
        return network

    def wrap_network(self, network: FoldEnsemble, target: TargetMetadata) -> TabularModel:
        return wrap_fold_ensemble(network, self.config, self.preprocessor, target)


def prepare_pretraining(
    frame: pd.DataFrame,
    method: object,
    column_types: Mapping[Hashable, str],
    trainer: NetworkTrainer,
    *,
    is_for_ensemble: bool = False,
) -> tuple[TabularPreprocessor, EncodedTable, PretextObjective, TrainingJob]:
    """Fits the preprocessor, and returns it with the encoded rows, the untrained objective and its training job.

    Args:
        frame: All rows, labeled or not.
        method: A self-supervised config, as a dataclass, a dict or a YAML path. `None` stands for `VIMEConfig()`.
        column_types: The validated `column_types` parameter.
        trainer: The source of the seed.
        is_for_ensemble: Whether the encoder serves only as one input of a predictor's ensemble.
    """
    settings = load_config_dict("pretraining", method or VIMEConfig())
    if settings.get("_config_name") not in METHODS:
        raise TypeError(f"pretraining must be one of the self-supervised configs {list(METHODS)}, got {method!r}.")
    trainer_settings: dict[str, Any] = {
        "batch_size": _BATCH_SIZE,
        "seed": trainer.seed,
        "accelerator": trainer.accelerator,
    }
    declared_text = validate_column_types(dict.fromkeys(settings.get("text_cols") or (), "text"), frame.columns)
    column_types = {**declared_text, **column_types}
    continuous, categorical = split_columns_by_type(frame, column_types)
    settings["text_cols"] = find_text_columns(frame, categorical, column_types) or None
    config = make_flat_config(settings, continuous, categorical, **trainer_settings)
    preprocessor = make_preprocessor(OmegaConf.create(config), trainer.seed)
    preprocessor.declare_types(column_types)
    subset = drop_placeholder_rows(FrameSubset.from_frame(frame), get_used_columns(frame, column_types))
    rows = preprocessor.fit_transform([subset], derives_features=True)
    if len(preprocessor.ignored) == len(preprocessor.names) and UNIQUE in preprocessor.ignored.values():
        raise ValueError(
            f"X has no column that can be learned from: {preprocessor.ignored}. "
            "Check that the file was read with the right separator."
        )
    job = _plan_job(rows, settings.get("learning_rate"), is_for_ensemble)
    config["learning_rate"] = job.learning_rate
    with seed_global_generators(trainer.seed):
        objective = PretextObjective(config, rows.schema)
        generator = Generator().manual_seed(trainer.seed)
        objective.initialize_from_data(rows.sample_with_replacement(config["data_aware_init_batch_size"], generator))
    return preprocessor, rows, objective.eval(), job


def _plan_job(rows: EncodedTable, learning_rate: float | None, is_for_ensemble: bool) -> TrainingJob:
    """An ensemble gets as few as half of the steps on a narrow table. The default learning rate is then higher."""
    step_cost = sum(rows.schema.cardinalities) + _DERIVED_FEATURE_COST * len(rows.schema.derived_sources)
    max_step_count = _MAX_STEP_COUNT * _MAX_FULL_STEP_COST // max(step_cost, _MAX_FULL_STEP_COST)
    step_count = min(max(max_step_count, _MIN_STEP_COUNT), _MAX_EPOCH_COUNT * math.ceil(len(rows) / _BATCH_SIZE))
    ensemble_step_count = max(_ENSEMBLE_STEPS_PER_COLUMN * rows.schema.columns, _MAX_STEP_COUNT // 2)
    fraction = min(ensemble_step_count / step_count, 1) if is_for_ensemble else 1
    step_count *= 2 if rows.schema.primary_column_count >= _WIDE_COLUMN_COUNT else 1
    return TrainingJob("Pretraining", fraction * step_count, _BATCH_SIZE, learning_rate or _LEARNING_RATE / fraction)


def get_used_columns(columns: Iterable[Hashable], column_types: Mapping[Hashable, str]) -> list[Hashable]:
    return [name for name in columns if column_types.get(name) != "ignore"]
