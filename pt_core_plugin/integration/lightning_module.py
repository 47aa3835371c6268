"""The base class of the Lightning modules: it runs an objective in pytorch-tabular's trainer."""

import random
from collections.abc import Mapping
from typing import Any

import pytorch_lightning as pl
import torch
from omegaconf import DictConfig
from pytorch_tabular import TabularDatamodule
from pytorch_tabular.models.base_model import _create_optimizer
from torch import Generator, Tensor, nn

from pt_core_plugin.config_utils import to_builtin_types
from pt_core_plugin.data.table import Batch, Schema
from pt_core_plugin.ops.allocator import raise_mmap_threshold
from pt_core_plugin.samplers.corruption_source import CorruptionSource
from pt_core_plugin.serialization.migrations import migrate_weights
from pt_core_plugin.training.objective import Loss, LossAccumulator, check_finite_loss
from pt_core_plugin.training.optimizers import ScaledParameters, make_parameter_groups, restore_learning_rate_factors


def get_schema(inferred_config: DictConfig) -> Schema:
    return Schema(
        inferred_config.continuous_dim,
        cardinalities=tuple(inferred_config.categorical_cardinality),
        columns_with_missing=tuple(inferred_config.incomplete_columns),
        derived_sources=tuple(inferred_config.get("derived_sources", ())),
        component_ranges=tuple((start, stop) for start, stop in inferred_config.get("component_ranges", ())),
    )


def _migrate_released_weights(module: nn.Module, state_dict: dict[str, Tensor], prefix: str, *_: object) -> None:
    migrate_weights(state_dict, prefix)


class ObjectiveModule(pl.LightningModule):
    """A mixin that precedes one of pytorch-tabular's base models, and replaces its steps with those of `objective`.

    Attributes:
        objective: A `PretextObjective` or a `SupervisedObjective`.
        history: For each epoch, the mean of every training and validation loss.
        custom: The user's loss, metrics and optimizer, by their parameter names in `prepare_model`.
        fingerprint: The hash of the latest run's config and data, which its checkpoints store.
    """

    hparams: Any
    objective: Any
    fingerprint: str | None = None

    def initialize_training_state(self, custom_arguments: Mapping[str, Any]) -> None:
        """Call this after pytorch-tabular's constructor, with the `custom_*` arguments that it passed."""
        self.history: list[dict[str, float]] = []
        self.loss_accumulators: dict[str, LossAccumulator] = {}
        self.recorded_batch_indices: dict[str, int] = {}
        self.validation_results: dict[str, float] = {}
        given_arguments = {name: value for name, value in custom_arguments.items() if value not in (None, {})}
        self.custom = {name.removeprefix("custom_"): value for name, value in given_arguments.items()}
        configured_settings = {} if "optimizer" in self.custom else to_builtin_types(self.hparams.optimizer_params)
        self.optimizer_settings = configured_settings | self.custom.get("optimizer_params", {})
        self.hparams.learning_rate = self.optimizer_settings.pop("lr", self.hparams.learning_rate)
        self.custom_optimizer = self._build_optimizer  # pytorch-tabular calls this, and then adds its scheduler.
        self.register_load_state_dict_pre_hook(_migrate_released_weights)

    @property
    def schema(self) -> Schema:
        return self.objective.schema

    @property
    def corruption_source(self) -> CorruptionSource:
        return self.objective.corruption_source

    @property
    def is_running(self) -> bool:
        """Whether a trainer calls the steps. Otherwise the user's own loop does."""
        return self._trainer is not None and self._trainer.state.stage is not None

    def scale_learning_rates(self) -> ScaledParameters:
        return ((parameter, 1.0) for parameter in self.parameters())

    def record_batch(self, loss: Loss, batch: Batch, stage: str) -> None:
        self.loss_accumulators.setdefault(stage, LossAccumulator()).add(loss, len(batch["continuous"]))

    def compute_epoch_metrics(self, stage: str) -> dict[str, float]:
        return {}

    def data_aware_initialization(self, datamodule: TabularDatamodule) -> None:
        self.corruption_source.data_cache = datamodule.data_cache
        if datamodule.table is not None:
            row_count, generator = self.hparams.data_aware_init_batch_size, Generator().manual_seed(self.hparams.seed)
            self.objective.initialize_from_data(datamodule.table.sample_with_replacement(row_count, generator))

    def on_fit_start(self) -> None:
        if datamodule := getattr(self.trainer, "datamodule", None):  # A copy of this module has no training rows.
            self.corruption_source.data_cache = datamodule.data_cache
        raise_mmap_threshold()
        self.corruption_source.fit(self.device, progress=self.trainer.progress_bar_callback is not None)

    def teardown(self, stage: str) -> None:
        """Frees the device. Lightning moves only the parameters and buffers back to the CPU."""
        self.corruption_source.release_device_memory()
        self.loss_accumulators.clear()
        self.recorded_batch_indices.clear()

    def _make_generator(self, stage: str, batch_index: int) -> Generator:
        """Seeds a step by its position in the run, so that a resumed run continues exactly.

        Validation has the same noise in every epoch, so that early stopping responds only to the model.
        """
        if not self.is_running:
            return Generator(self.device).manual_seed(random.getrandbits(32))
        position = (batch_index, self.current_epoch, self.global_rank) if stage == "train" else (batch_index,)
        torch.default_generator.manual_seed(hash((self.corruption_source.seed, *position)))  # for dropout
        if self.device.type == "cuda":
            torch.cuda.manual_seed(torch.initial_seed())
        return Generator(self.device).manual_seed(hash((*position, self.corruption_source.seed, 1)))

    def _run_step(self, batch: Batch, stage: str, batch_index: int) -> Tensor:
        compute_loss = self.objective.compute_loss if stage == "train" else self.objective.compute_validation_loss
        loss = compute_loss(batch, self._make_generator(stage, batch_index), self.global_step)
        # LBFGS evaluates a batch again at trial points, whose losses are not the model's.
        if self.is_running and self.recorded_batch_indices.get(stage) != batch_index:
            self.recorded_batch_indices[stage] = batch_index
            self.record_batch(loss, batch, stage)
        return loss.total

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        loss = self._run_step(batch, "train", batch_idx)
        if self.is_running and self.trainer.world_size > 1:
            # DDP rejects a parameter without a gradient, and several backbones have layers that they never use.
            trainable = (parameter for parameter in self.parameters() if parameter.requires_grad)
            loss = loss + 0 * sum(parameter.flatten()[:1].sum() for parameter in trainable)
        return loss

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self._run_step(batch, "valid", batch_idx)

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self._run_step(batch, "test", batch_idx)

    def _log_epoch(self, stage: str) -> dict[str, float]:
        """Logs the losses and metrics. This precedes the epoch's checkpoint, so a diverged model is never saved."""
        self.recorded_batch_indices.pop(stage, None)
        if (accumulator := self.loss_accumulators.pop(stage, None)) is None:
            return {}
        means = self.trainer.strategy.reduce(accumulator.compute_means()).tolist()
        if self.trainer.state.fn == "fit":
            checkpoint_path = getattr(self.trainer.checkpoint_callback, "best_model_path", "")
            check_finite_loss(
                means[0], f"{stage}_loss", self.current_epoch, self.hparams.learning_rate, checkpoint_path
            )
        values = dict(zip(accumulator.names, means, strict=True)) | self.compute_epoch_metrics(stage)
        for name, value in values.items():
            self.log(f"{stage}_{name}", value, prog_bar="_loss" not in name, sync_dist=True)
        return {f"{stage}_{name}": value for name, value in values.items()}

    def on_validation_epoch_end(self) -> None:
        values = self._log_epoch("valid")
        self.validation_results = values if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking else {}

    def on_train_epoch_end(self) -> None:
        self.history.append({"epoch": self.current_epoch, **self._log_epoch("train"), **self.validation_results})
        self.validation_results = {}

    def on_test_epoch_end(self) -> None:
        self._log_epoch("test")

    def _build_optimizer(self, _: object, lr: float) -> torch.optim.Optimizer:
        optimizer_class = _create_optimizer(self.custom.get("optimizer", self.hparams.optimizer))
        groups, settings = make_parameter_groups(self.scale_learning_rates(), lr), self.optimizer_settings
        if optimizer_class is torch.optim.LBFGS and len(groups) > 1:
            raise ValueError("LBFGS has one learning rate, so it cannot be used with backbone_learning_rate.")
        # Lightning cannot clip the gradients of a fused optimizer under mixed precision.
        clips_scaled_gradients = self.trainer.gradient_clip_val and "mixed" in self.trainer.precision
        is_adam = optimizer_class in (torch.optim.Adam, torch.optim.AdamW)
        if is_adam and not clips_scaled_gradients and "foreach" not in settings:
            settings = {"fused": True, **settings}
        return optimizer_class(groups, lr=lr, **settings)

    def configure_optimizers(self) -> Any:
        configured: Any = super().configure_optimizers()
        restore_learning_rate_factors(configured["optimizer"] if isinstance(configured, dict) else configured)
        return configured

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # Lightning loads checkpoints with `weights_only`, which rejects pytorch-tabular's DictConfig.
        checkpoint.pop(self.CHECKPOINT_HYPER_PARAMS_KEY, None)
        checkpoint.pop(self.CHECKPOINT_HYPER_PARAMS_TYPE, None)
        checkpoint.update(history=self.history, run=self.fingerprint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self.trainer.state.fn != "fit":
            return
        if checkpoint.get("run") != self.fingerprint:
            raise ValueError(
                f"The checkpoint {self.trainer.ckpt_path} belongs to another run: its rows, labels, seed or model "
                "config differ from this one's."
            )
        self.history = checkpoint["history"]
