"""The Lightning module of every model that trains on labels."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from omegaconf import DictConfig
from pytorch_tabular import TabularDatamodule
from pytorch_tabular.models import BaseModel
from torch import Tensor, nn

from pt_core_plugin.config_utils import build_optional_config, to_builtin_types
from pt_core_plugin.data.table import Batch
from pt_core_plugin.data.targets import TargetMetadata
from pt_core_plugin.integration.lightning_module import ObjectiveModule, get_schema
from pt_core_plugin.methods.configs import KnockoffConfig
from pt_core_plugin.methods.consistency import ConsistencyConfig
from pt_core_plugin.methods.supervised import SupervisedObjective
from pt_core_plugin.nn.encoder import Encoder, EncoderSpec
from pt_core_plugin.nn.fold_ensemble import FoldEnsemble
from pt_core_plugin.nn.target_scaler import TargetScaler
from pt_core_plugin.training.dataset import get_target_dtype
from pt_core_plugin.training.metrics import Metric, build_metrics, compute_metrics
from pt_core_plugin.training.objective import Loss
from pt_core_plugin.training.optimizers import ScaledParameters


class PredictorModel(ObjectiveModule, BaseModel):
    """Adapts a `SupervisedObjective` to pytorch-tabular's interface for supervised models."""

    objective: SupervisedObjective
    loss: Any

    def __init__(self, config: DictConfig, *, inferred_config: DictConfig, **custom_arguments: Any) -> None:
        loss = _instantiate_loss(custom_arguments.get("custom_loss"))
        super().__init__(config, custom_loss=loss, inferred_config=inferred_config)
        self.objective.label_loss.function = self.loss
        self.metric_functions = _build_metrics(config, custom_arguments)
        self.epoch_outputs: dict[str, list[tuple[Tensor | None, Tensor]]] = {}
        self.do_log_logits = False
        self.initialize_training_state(custom_arguments)

    def _build_network(self) -> None:
        config = self.hparams
        network = FoldEnsemble(
            EncoderSpec.from_config(config, get_schema(config)),
            config.output_dim,
            class_counts=list(config.output_cardinality or []),
            fold_count=config.folds,
            head_settings=to_builtin_types(config.head_config),
            is_bounded=config.target_range is not None,
        )
        consistency = build_optional_config(ConsistencyConfig, "consistency", config.consistency)
        if consistency is not None and consistency.unlabeled_batch_size is None:
            consistency = replace(consistency, unlabeled_batch_size=config.batch_size)
        augmentation = build_optional_config(KnockoffConfig, "augmentation", config.augmentation)
        scaler = TargetScaler(config.output_dim, get_target_dtype(config.accelerator), config.non_negative)
        self.objective = SupervisedObjective(network, config.seed, consistency, augmentation, scaler)

    def _setup_metrics(self) -> None:
        """Does nothing, because `__init__` builds the metrics."""

    def data_aware_initialization(self, datamodule: TabularDatamodule) -> None:
        super().data_aware_initialization(datamodule)
        if self.hparams.task != "regression" or datamodule.table is None:
            return
        columns = datamodule.train_dataset.target.double().numpy().T
        targets = [TargetMetadata.from_regression_values(column, has_floor=True) for column in columns]
        if datamodule.do_target_transform:  # The transform moves 0, but the smallest label is a floor in any unit.
            targets = [replace(target, floor=column.min()) for target, column in zip(targets, columns, strict=True)]
        scaler = self.objective.target_scaler
        scaler.set_statistics(targets)
        if self.hparams.target_range is not None:
            bounds = scaler.standardize(torch.from_numpy(np.array(self.hparams.target_range, float).T))
            for member in self.members:
                member.bounds.copy_(bounds)

    def scale_learning_rates(self) -> ScaledParameters:
        rate, backbone_rate = self.hparams.learning_rate, self.hparams.backbone_learning_rate
        return self.objective.network.scale_learning_rates(1.0 if backbone_rate is None else backbone_rate / rate)

    def on_fit_start(self) -> None:
        super().on_fit_start()
        self.objective.move_distillation_targets(self.device)

    def teardown(self, stage: str) -> None:
        super().teardown(stage)
        self.objective.move_distillation_targets("cpu")
        self.epoch_outputs.clear()

    def record_batch(self, loss: Loss, batch: Batch, stage: str) -> None:
        super().record_batch(loss, batch, stage)
        assert loss.output is not None
        self.epoch_outputs.setdefault(stage, []).append((loss.output.detach(), batch["target"]))

    def compute_epoch_metrics(self, stage: str) -> dict[str, float]:
        output, target = (torch.cat(tensors) for tensors in zip(*self.epoch_outputs.pop(stage), strict=True))
        predictions = self.objective.convert_to_prediction(output.float())
        return compute_metrics(self.metric_functions, predictions, target, self.objective.network.class_counts)

    # The remaining members are the interface that pytorch-tabular's tools call.

    def forward(self, x: Batch) -> dict[str, Tensor]:
        return self.compute_head([member.encoder.encode(member.encoder.embed(x)) for member in self.members], x)

    def featurize(self, x: Batch) -> Tensor:
        return self(x)["backbone_features"]

    def compute_head(self, embeddings: list[Tensor], batch: Batch | None = None) -> dict[str, Tensor]:
        pairs = zip(self.members, embeddings, strict=True)
        output = torch.stack([member.apply_head(embedding) for member, embedding in pairs]).mean(0)
        return {
            "logits": self.objective.convert_to_prediction(self.objective.add_trend(output, batch or {})),
            "backbone_features": torch.cat(embeddings, dim=1) if len(embeddings) > 1 else embeddings[0],
        }

    def embed_input(self, x: Batch) -> Tensor:
        inputs = [member.encoder.embed(x).unflatten(0, (-1, self.hparams.subsets)) for member in self.members]
        return torch.cat(inputs, dim=1)

    def compute_backbone(self, x: Tensor) -> list[Tensor]:
        pairs = zip(self.members, x.chunk(len(self.members), dim=1), strict=True)
        return [member.encoder.encode(inputs.flatten(0, 1)) for member, inputs in pairs]

    @property
    def members(self) -> Any:
        """The `FoldNetwork` of each fold."""
        return self.objective.network.members

    @property
    def backbone(self) -> Encoder:
        return self.members[0].encoder

    @property
    def embedding_layer(self) -> nn.Module:
        return self.backbone.embedding_layer

    @property
    def head(self) -> nn.Module:
        return self.members[0].head


def _instantiate_loss(loss: object) -> object:
    """Instantiates a loss that is given as a class, or as the name of a class in `torch.nn`."""
    loss = getattr(nn, loss, loss) if isinstance(loss, str) else loss
    if not (loss is None or callable(loss)):
        raise TypeError(f"loss must be a function, a module, or a class or its name in torch.nn, got {loss!r}.")
    if not isinstance(loss, type):
        return loss
    try:
        return loss()
    except TypeError as error:
        raise TypeError(f"loss is the class {loss.__name__}, which needs arguments. Pass an instance.") from error


def _build_metrics(config: DictConfig, custom_arguments: Mapping[str, Any]) -> list[Metric]:
    """Builds the metric functions that were passed to `fit`, or else the metrics that the config names."""
    names, parameters = to_builtin_types(config.metrics), to_builtin_types(config.metrics_params)
    if functions := custom_arguments.get("custom_metrics"):
        takes_probabilities = custom_arguments.get("custom_metrics_prob_inputs")
        return build_metrics(functions, parameters if len(functions) == len(names) else None, takes_probabilities)
    return build_metrics(names, parameters, to_builtin_types(config.metrics_prob_input))
