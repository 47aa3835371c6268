"""Overrides of the `TabularModel` methods that prepare the data, build the network and train it."""

import copy
import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import pandas as pd
import pytorch_lightning as pl
import torch
from pytorch_lightning.tuner import Tuner
from pytorch_lightning.utilities import rank_zero_only
from pytorch_lightning.utilities.exceptions import SIGTERMException
from pytorch_tabular import TabularModel
from pytorch_tabular.utils import OOMException, OutOfMemoryHandler
from torch import distributed, nn

from pt_core_plugin.config_utils import check_number, patch_attribute, rollback_on_error
from pt_core_plugin.data.frames import Source
from pt_core_plugin.data.table import EncodedTable
from pt_core_plugin.integration import checkpoints, datamodule_cache
from pt_core_plugin.integration.arguments import bind_arguments
from pt_core_plugin.integration.datamodule import Datamodule
from pt_core_plugin.integration.isolation import preserve_global_state
from pt_core_plugin.integration.lightning_module import ObjectiveModule
from pt_core_plugin.ops.busy_waiting import limit_busy_waiting
from pt_core_plugin.ops.threads import count_work, select_threads


def set_seed(model: TabularModel, seed: int | None) -> None:
    """Sets `config.seed` unless `seed` is `None`. pytorch-tabular ignores both the config's seed and `seed=0`."""
    check_number("seed", seed, 0, 2**32 - 1, integer=True, optional=True)
    model.config.seed = model.config.seed if seed is None else int(seed)


@limit_busy_waiting()
def prepare_dataloader(
    model: TabularModel,
    train: pd.DataFrame | Source,
    validation: pd.DataFrame | Source | None = None,
    train_sampler: torch.utils.data.Sampler | None = None,
    target_transform: object = None,
    seed: int | None = None,
    cache_data: str = "memory",
    unlabeled: pd.DataFrame | Source | EncodedTable | None = None,
    groups: object = None,
    sample_weight: object = None,
) -> Datamodule:
    """Returns a `Datamodule`. pytorch-tabular hard-codes its own data module class.

    Args:
        train, validation, train_sampler, target_transform, seed: As in pytorch-tabular. In pretraining, `train` and
            `validation` may be a Parquet file or directory, or a pyarrow dataset.
        cache_data: Ignored, because a frame's encoded rows are always in memory.
        unlabeled: Additional rows without labels. Of a Parquet path or a pyarrow dataset, a random sample is used.
        groups, sample_weight: The name of a column of `train`, or one value per row.
    """
    if train is None:
        raise TypeError("train must be a DataFrame, got None.")
    if any(isinstance(table, list) for table in (train, validation, unlabeled)):
        raise TypeError("A table cannot be a list. Pass a DataFrame, or pyarrow.dataset.dataset(paths) for files.")
    if sample_weight is not None and model.config.task == "ssl":
        raise ValueError("sample_weight applies to labeled rows, so pretraining does not accept it.")
    if model.finetuning and model.has_datamodule:  # The arguments of `create_finetune_model` are the defaults.
        target_transform = target_transform or model.datamodule.target_transform_template
        unlabeled = model.datamodule.unlabeled if unlabeled is None else unlabeled
    settings = {
        "validation": validation,
        "train_sampler": train_sampler,
        "target_transform": model._check_and_set_target_transform(target_transform),
        "groups": model.column_arguments.get("groups") if groups is None else groups,
        "sample_weight": model.column_arguments.get("sample_weight") if sample_weight is None else sample_weight,
        "seed": model.config.seed if seed is None else seed,
    }
    preprocessor = model.finetuning and model.finetuning.preprocessor
    datamodule = Datamodule(train, copy.deepcopy(model.config), preprocessor, unlabeled, **settings)
    datamodule.setup()
    datamodule_cache.register_datamodule(datamodule, {"train": train, "unlabeled": unlabeled, **settings})
    if model.config.get("consistency") and len(datamodule.table or ()) == len(datamodule.train_dataset):
        warnings.warn("There are no unlabeled rows, so the consistency loss uses only the labeled rows.", stacklevel=2)
    return datamodule


@preserve_global_state()
def prepare_model(
    model: TabularModel,
    datamodule: Datamodule,
    loss: nn.Module | None = None,
    metrics: Sequence[Callable[..., torch.Tensor]] | None = None,
    metrics_prob_inputs: Sequence[bool] | None = None,
    optimizer: type[torch.optim.Optimizer] | None = None,
    optimizer_params: Mapping[str, Any] | None = None,
) -> ObjectiveModule:
    """Returns a new network. pytorch-tabular does not seed it, and discards a fine-tune model's pretrained weights."""
    datamodule = datamodule_cache.get_compatible_datamodule(model, datamodule)
    if not isinstance(datamodule, Datamodule):
        raise TypeError("datamodule must come from `prepare_dataloader` of a model with a pt_core_plugin config.")
    arguments = {"loss": loss, "metrics": metrics, "metrics_prob_inputs": metrics_prob_inputs, "optimizer": optimizer}
    custom = {name: value for name, value in (arguments | {"optimizer_params": optimizer_params}).items() if value}
    pl.seed_everything(model.config.seed, verbose=False)
    network = TabularModel.prepare_model(
        model, datamodule, **(model.finetuning.custom if model.finetuning else {}) | custom
    )
    if model.model_state_dict_path is None and model.finetuning:
        model.finetuning.load_into(network)
    if model.model_state_dict_path is None and datamodule.target and datamodule.table is not None:
        objective, dataset, seed = network.objective, datamodule.train_dataset, model.config.seed
        objective.initialize_from_labels(dataset, seed, fit_feature_gates=model.config.weigh_columns)
        if model.config.teacher:
            objective.initialize_from_teacher(dataset, datamodule.table, seed)
    return network


@contextmanager
def _isolate_run(model: TabularModel, network: ObjectiveModule | None = None) -> Iterator[None]:
    """Preserves the global state, and restores a fitted `model` and the weights of its `network` on an error."""
    with preserve_global_state(), ExitStack() as stack, ExitStack() as on_failure:
        if model.is_fitted:
            stack.enter_context(rollback_on_error(model))
            model.config = copy.deepcopy(model.config)
        if model.is_fitted and network is not None and network is model.model:
            on_failure.callback(network.load_state_dict, copy.deepcopy(network.state_dict()))
            on_failure.callback(setattr, network, "history", list(network.history))
        yield
        on_failure.pop_all()


def _use_trainer_rank(trainer: pl.Trainer) -> AbstractContextManager[None]:
    """Sets rank 0 for a single-device trainer. `rank_zero_only` reads the cluster's environment variables."""
    return patch_attribute(rank_zero_only, "rank", 0) if trainer.world_size == 1 else nullcontext()


def load_best_model(model: TabularModel) -> None:
    """Loads the best checkpoint. pytorch-tabular skips this for a single-device fit at a cluster rank above 0."""
    with _use_trainer_rank(model.trainer):
        TabularModel.load_best_model(model)


def train(
    self: TabularModel,
    model: ObjectiveModule,
    datamodule: Datamodule,
    callbacks: Sequence[pl.Callback] | None = None,
    max_epochs: int | None = None,
    min_epochs: int | None = None,
    handle_oom: bool = True,
    ckpt_path: str | Path | None = None,
    freeze_backbone: bool = False,
) -> pl.Trainer:
    """Trains `model`, and returns the trainer.

    pytorch-tabular cannot resume from a checkpoint, and resets the pretrained weights after `auto_lr_find`.

    Args:
        model, datamodule, callbacks, max_epochs, min_epochs, handle_oom: As in pytorch-tabular.
        ckpt_path: A checkpoint of the same run, from which training resumes.
        freeze_backbone: Whether only the head is trained.
    """
    datamodule = datamodule_cache.get_compatible_datamodule(self, datamodule)
    with _isolate_run(self, model), ExitStack() as stack:
        self._prepare_for_training(model, datamodule, callbacks, max_epochs, min_epochs)
        trainer = self.trainer
        stack.enter_context(_use_trainer_rank(trainer))
        stack.enter_context(select_threads(count_work(model, self.config.batch_size * model.objective.pass_count)))
        if trainer.strategy.root_device.type == "cuda":
            stack.enter_context(torch.random.fork_rng([trainer.strategy.root_device]))
        if freeze_backbone:
            stack.enter_context(self.model.objective.network.freeze_encoders())
        pl.seed_everything(self.config.seed, verbose=False)
        with OutOfMemoryHandler(handle_oom) as oom_handler:
            if self.config.auto_lr_find and not self.config.fast_dev_run and ckpt_path is None:
                Tuner(trainer).lr_find(model.train(), datamodule=datamodule)
            if not trainer.received_sigterm:
                trainer.fit(model.train(), datamodule=datamodule, ckpt_path=ckpt_path)
        if trainer.received_sigterm:
            raise SIGTERMException
        if oom_handler.oom_triggered:
            raise OOMException(
                f"Training ran out of memory. Lower batch_size or the model's size. {oom_handler.oom_msg}"
            )
        if self.config.get("log_target") == "wandb":
            self.logger.experiment.unwatch(model)
        if self.config.load_best and trainer.checkpoint_callback is not None:
            self.load_best_model()
        if trainer.world_size > 1 and distributed.is_initialized():
            # pytorch-tabular loads the best checkpoint on rank 0 only.
            model.load_state_dict(trainer.strategy.broadcast(model.state_dict()))
        checkpoints.remove_stale_checkpoints(self.config, trainer)
        self._is_fitted = True
    return trainer


def _pop_arguments(function: Callable[..., object], arguments: dict[str, Any]) -> dict[str, Any]:
    """Removes and returns the `arguments` that are parameters of `function`."""
    return {name: arguments.pop(name) for name in inspect.signature(function).parameters if name in arguments}


def _prepare_and_train(
    model: TabularModel, seed: int | None = None, datamodule: Datamodule | None = None, **kwargs: Any
) -> pl.Trainer:
    data_kwargs = _pop_arguments(prepare_dataloader, kwargs)
    model_kwargs = _pop_arguments(prepare_model, kwargs)
    if datamodule is not None and data_kwargs.get("train") is not None:
        warnings.warn("Both train and datamodule were passed, so train is not used.", stacklevel=3)
    with _isolate_run(model):
        set_seed(model, seed)
        datamodule = datamodule or model.prepare_dataloader(**data_kwargs)
        return model.train(model.prepare_model(datamodule, **model_kwargs), datamodule, **kwargs)


def pretrain(model: TabularModel, *args: Any, **kwargs: Any) -> pl.Trainer:
    """Trains a self-supervised model. pytorch-tabular ignores `optimizer`. `ckpt_path` resumes an interrupted run.

    `train` is a frame, or a Parquet file or directory or a pyarrow dataset, which is streamed.
    """
    if model.config.task != "ssl":
        raise ValueError("This model trains on labels. Call `fit`, or `finetune` on a fine-tune model.")
    return _prepare_and_train(model, **bind_arguments(TabularModel.pretrain, args, kwargs))


def fit(model: TabularModel, *args: Any, **kwargs: Any) -> pl.Trainer:
    """Trains on labels. pytorch-tabular treats a missing label as a class, and discards pretrained weights.

    The unlabeled rows are those of the `unlabeled` argument and those of `train` with a missing target. `groups` and
    `sample_weight` are the name of a column of `train`, or one value per row.
    """
    if model.config.task == "ssl":
        raise ValueError("A self-supervised model has no labels to fit. Call `pretrain`, then `create_finetune_model`.")
    return _prepare_and_train(model, **bind_arguments(TabularModel.fit, args, kwargs))
