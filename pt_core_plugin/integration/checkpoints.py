"""Run fingerprints, checkpoint directories and the removal of stale checkpoints."""

import hashlib
import json
import os
import tempfile
import uuid
import warnings
from contextlib import suppress
from dataclasses import fields
from pathlib import Path

import pytorch_lightning as pl
from fsspec import url_to_fs
from fsspec.implementations.local import LocalFileSystem
from omegaconf import DictConfig
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_tabular.config import ExperimentConfig, OptimizerConfig, TrainerConfig

from pt_core_plugin.config_utils import to_builtin_types
from pt_core_plugin.integration.configuration import get_config_class
from pt_core_plugin.integration.datamodule import Datamodule

_MAX_HASHED_ROW_COUNT = 4096
_UNHASHED_FIELDS = {
    *(field.name for config in (TrainerConfig, OptimizerConfig, ExperimentConfig) for field in fields(config)),
    "learning_rate",
    "few_label_defaults",  # The fields that it determines are hashed.
} - {"seed"}
# Any other field of the plugin's configs is hashed only if it is set, so a new optional field keeps checkpoints valid.
_FIELDS_HASHED_IF_EMPTY = {
    *("target", "continuous_cols", "categorical_cols", "date_columns", "continuous_feature_transform"),
    *("validation_split", "dataloader_kwargs", "num_workers", "embedding_dims", "virtual_batch_size"),
    *("encoder_config", "decoder_config", "knockoffs", "columns_per_row", "numeric_bins", "head", "head_config"),
    *("loss", "metrics", "metrics_params", "metrics_prob_input", "target_range", "backbone_learning_rate"),
    *("consistency", "augmentation"),
}


def compute_fingerprint(config: DictConfig, datamodule: Datamodule) -> str:
    """Returns a hash of the model config, seed, rows and labels. A run resumes only from a checkpoint with its hash.

    Checkpoints store the hash, so it must not change between releases.
    """
    assert datamodule.table is not None
    config_class = get_config_class(config)
    is_user_class = not config_class.__module__.startswith("pt_core_plugin.")
    hashed_if_empty = _FIELDS_HASHED_IF_EMPTY.union(config_class.__annotations__ if is_user_class else ())
    settings = {
        name: value
        for name, value in to_builtin_types(config).items()
        if name not in _UNHASHED_FIELDS and (name in hashed_if_empty or value not in (None, [], {}))
    }
    digest = hashlib.sha256(json.dumps([settings, len(datamodule.table)], sort_keys=True, default=str).encode())
    for values in (datamodule.table.values, datamodule.train_dataset.target):
        if values is not None:
            sample = values[:: len(values) // _MAX_HASHED_ROW_COUNT + 1]
            sample = sample.float() if sample.is_floating_point() else sample
            digest.update(sample.nan_to_num().numpy().tobytes())
    if datamodule.stream is not None:
        digest.update(datamodule.stream.group_bounds.tobytes())
    return digest.hexdigest()[:16]


def _resolve_directory(config: DictConfig) -> str:
    """Returns `checkpoints_path` as an absolute path, with `~` and `file://` resolved, or as an fsspec URL."""
    filesystem, path = url_to_fs(str(config.checkpoints_path))
    return path if isinstance(filesystem, LocalFileSystem) else config.checkpoints_path


def get_writable_directory(config: DictConfig) -> str:
    """Returns `checkpoints_path`, or a temporary directory if that is a read-only local path.

    pytorch-tabular fails after the first epoch if it cannot write checkpoints. An unwritable URL raises `OSError`.
    """
    filesystem, path = url_to_fs(str(config.checkpoints_path))
    probe_path = f"{path}/.{uuid.uuid4().hex}"
    try:
        filesystem.makedirs(path, exist_ok=True)
        filesystem.touch(probe_path)
        filesystem.rm_file(probe_path)
    except OSError:
        if not isinstance(filesystem, LocalFileSystem):
            raise
        directory = tempfile.mkdtemp(prefix="checkpoints-")
        warnings.warn(f"checkpoints_path {config.checkpoints_path!r} is read-only. Using {directory}.", stacklevel=2)
        return directory
    return _resolve_directory(config)


def get_root_directory(config: DictConfig, run_id: str) -> str:
    """Returns `default_root_dir`. Under SLURM it is unique per run, because Lightning resumes from any file in it."""
    if "SLURM_NTASKS" not in os.environ:
        return tempfile.gettempdir()
    return f"{_resolve_directory(config).removesuffix('/')}/requeue-{os.environ.get('SLURM_JOB_ID')}-{run_id}"


def remove_stale_checkpoints(config: DictConfig, trainer: pl.Trainer) -> None:
    """Removes the requeue checkpoints of a finished run, and the default checkpoint of the task's previous run.

    The previous run has loaded its checkpoint already. Active and interrupted runs use other file names.
    """
    (filesystem, root), callback = url_to_fs(trainer.default_root_dir), trainer.checkpoint_callback
    if Path(root).name.startswith("requeue-") and trainer.is_global_zero:
        with suppress(OSError):
            filesystem.rm(root, recursive=True)
    defaults = TrainerConfig()
    settings = ("load_best", "checkpoints_path", "checkpoints_name", "checkpoints_save_top_k", "checkpoints_kwargs")
    is_default = config.checkpoints and all(config[name] == getattr(defaults, name) for name in settings)
    is_default = is_default and len(trainer.checkpoint_callbacks) == 1
    if not (is_default and isinstance(callback, ModelCheckpoint) and callback.best_model_path):
        return
    best_path, prefix = Path(callback.best_model_path), f"latest-{config.task}-"
    callback.best_model_path = str(best_path.with_name(prefix + best_path.name.removeprefix(f"{config.task}-")))
    if trainer.is_global_zero:
        for stale_path in best_path.parent.glob(f"{prefix}*.ckpt"):
            stale_path.unlink(missing_ok=True)
        best_path.rename(callback.best_model_path)
