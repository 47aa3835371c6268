"""Construction of the Lightning trainer with pytorch-tabular's builder methods."""

import math
import os
import sys
from collections.abc import Sequence

import pytorch_lightning as pl
import torch
from omegaconf import DictConfig
from pytorch_lightning.accelerators import MPSAccelerator
from pytorch_lightning.loggers.logger import DummyLogger
from pytorch_tabular import TabularModel

from pt_core_plugin.integration import checkpoints
from pt_core_plugin.integration.arguments import copy_with_new_config
from pt_core_plugin.integration.datamodule import Datamodule
from pt_core_plugin.integration.lightning_module import ObjectiveModule
from pt_core_plugin.samplers.base import check_device


class _RunLifecycleCallback(pl.Callback):
    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        """Broadcasts the checkpoint file name from rank 0, because each process generates its own run name."""
        for callback in trainer.checkpoint_callbacks:
            if isinstance(callback, pl.callbacks.ModelCheckpoint):
                callback.filename = trainer.strategy.broadcast(callback.filename)

    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException) -> None:
        pl_module.teardown("fit")


def _uses_one_device(config: DictConfig) -> bool:
    settings = {"num_nodes": 1, **config, **config.trainer_kwargs}
    has_one_candidate = settings["accelerator"] == "cpu" or torch.cuda.device_count() <= 1
    is_automatic = settings["devices"] in (-1, "auto")
    has_one_device = settings["devices"] == 1 or (is_automatic and has_one_candidate)
    return has_one_device and settings["num_nodes"] == 1 and settings.get("strategy", "auto") == "auto"


def prepare_for_training(
    model: TabularModel,
    network: ObjectiveModule,
    datamodule: Datamodule,
    callbacks: Sequence[pl.Callback] | None = None,
    max_epochs: int | None = None,
    min_epochs: int | None = None,
) -> None:
    """Sets the `trainer`, `callbacks`, `model` and `datamodule` attributes of `model`.

    pytorch-tabular appends to the caller's `callbacks`, keeps `max_epochs` for later calls, and writes to the working
    directory.
    """
    if datamodule.table is None:
        raise ValueError("This model was saved with inference_only=True, so it has no rows to train on.")
    for sampler_spec in network.corruption_source.specs:
        check_device(model.config.accelerator, "accelerator", sampler_spec.sampler)
    network.fingerprint = checkpoints.compute_fingerprint(model.config, datamodule)
    network.corruption_source.data_cache = datamodule.data_cache
    builder, callbacks = copy_with_new_config(model), [_RunLifecycleCallback(), *(callbacks or [])]
    builder.logger, config = model.logger or DummyLogger(), builder.config
    config.default_root_dir = checkpoints.get_root_directory(config, network.fingerprint)
    config.checkpoints_path = checkpoints.get_writable_directory(config) if config.checkpoints else None
    config.deterministic = config.deterministic or None  # False would disable the caller's global setting.
    overfit_batches = config.overfit_batches  # Lightning rejects a fraction that rounds to zero batches.
    config.overfit_batches = math.ceil(
        overfit_batches * len(datamodule.train_dataloader()) if overfit_batches < 1 else overfit_batches
    )
    if config.accelerator == "auto" and MPSAccelerator.is_available():
        config.accelerator = "cpu"  # Samplers cannot run on MPS, and small networks gain little there.
    if not (sys.stdout.isatty() or "ipykernel" in sys.modules):
        config.progress_bar = "none"
    if seconds := config.pop("max_time"):  # pytorch-tabular passes an integer, which Lightning rejects.
        callbacks.append(pl.callbacks.Timer({"seconds": seconds}))

    if "SLURM_NTASKS" in os.environ and _uses_one_device(config):
        # Lightning rejects `srun --ntasks` without this, even on one device. The caller restores the environment.
        os.environ.setdefault("SLURM_NTASKS_PER_NODE", "1")

    model.callbacks = builder._prepare_callbacks(callbacks)
    config.enable_checkpointing = any(isinstance(callback, pl.callbacks.Checkpoint) for callback in model.callbacks)
    model.trainer = builder._prepare_trainer(model.callbacks, max_epochs, min_epochs)
    model.trainer.datamodule = datamodule
    model.model, model.datamodule = network, datamodule
