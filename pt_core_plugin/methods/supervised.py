"""The objective of every network that trains on labels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Generator, Tensor, nn

from pt_core_plugin.config_utils import patch_attribute
from pt_core_plugin.corruption import mask_categories
from pt_core_plugin.data.table import Batch, EncodedTable
from pt_core_plugin.methods.configs import KnockoffConfig
from pt_core_plugin.methods.consistency import ConsistencyConfig
from pt_core_plugin.methods.distillation import (
    choose_batch_size,
    compute_distillation_loss,
    fit_teacher,
    initialize_heads,
    sample_teacher_batch,
)
from pt_core_plugin.nn.fold_ensemble import FoldEnsemble
from pt_core_plugin.nn.layers import disable_stochastic_layers
from pt_core_plugin.nn.target_scaler import TargetScaler
from pt_core_plugin.samplers.corruption_source import CorruptionSource, SamplerSpec
from pt_core_plugin.training.dataset import Dataset, DistillationTargets
from pt_core_plugin.training.objective import Loss

_CATEGORY_MASK_PROBABILITY = 0.03  # Masking teaches the network what an unseen category means.
_LABEL_WEIGHT_WITH_TEACHER = 0.1


@dataclass
class LabelLoss:
    """A loss function of predictions and labels, summed over the targets as in pytorch-tabular.

    The squared error is computed on z-scores, so a target's unit has no effect. Other regression losses receive values
    in the target's unit.
    """

    function: Callable[[Tensor, Tensor], Tensor]
    class_counts: Sequence[int]
    scaler: TargetScaler

    def compute(self, output: Tensor, target: Tensor, weight: Tensor | None) -> Tensor:
        if self.class_counts:
            predictions = output.split(list(self.class_counts), dim=1)
        elif type(self.function) is nn.MSELoss:
            predictions, target = output.unbind(1), self.scaler.standardize(target)
        else:
            predictions, target = self.scaler.unstandardize(output).unbind(1), target.to(self.scaler.mean.dtype)
        pairs = zip(predictions, target.unbind(1), strict=True)
        return torch.stack([self._compute_weighted(*pair, weight) for pair in pairs]).sum().float()

    def _compute_weighted(self, prediction: Tensor, target: Tensor, weight: Tensor | None) -> Tensor:
        if weight is None:
            return self.function(prediction, target)
        if not hasattr(self.function, "reduction"):
            raise ValueError("sample_weight needs a loss with a `reduction` attribute, as those of torch.nn have.")
        with patch_attribute(self.function, "reduction", "none"):
            return (weight * self.function(prediction, target)).mean()


class SupervisedObjective(nn.Module):
    """The label loss of a fold ensemble, with optional augmentation, consistency loss and distillation loss.

    Args:
        network: The fold ensemble, which outputs logits or z-scores.
        seed: The seed with which samplers are fitted.
        consistency: The loss on unlabeled rows, with its `unlabeled_batch_size` set.
        augmentation: The knockoffs that are swapped into the labeled rows.
        target_scaler: The map from z-scores to the targets' units. The default is the identity.

    Attributes:
        label_loss: The cross-entropy or the squared error, unless its `function` is replaced.
        distillation_targets: A teacher's predictions that the network also learns, or `None`.
    """

    def __init__(
        self,
        network: FoldEnsemble,
        seed: int,
        consistency: ConsistencyConfig | None = None,
        augmentation: KnockoffConfig | None = None,
        target_scaler: TargetScaler | None = None,
    ) -> None:
        super().__init__()
        self.network, self.schema = network, network.spec.schema
        self.consistency, self.augmentation = consistency, augmentation
        self.target_scaler = target_scaler or TargetScaler(network.output_dim)
        loss_function = nn.CrossEntropyLoss() if network.class_counts else nn.MSELoss()
        self.label_loss = LabelLoss(loss_function, network.class_counts, self.target_scaler)
        self.distillation_targets: DistillationTargets | None = None
        self.augmentation_spec = SamplerSpec(augmentation.sampler, multi_column=True) if augmentation else None
        sampler_specs = [consistency and consistency.get_sampler_spec(), self.augmentation_spec]
        self.corruption_source = CorruptionSource(self.schema, [spec for spec in sampler_specs if spec], seed)

    @property
    def pass_count(self) -> int:
        """The approximate number of forward passes for each labeled row of a step."""
        copy_count = 0 if self.consistency is None else self.consistency.columns_per_row or self.schema.columns
        return 1 + copy_count + (self.distillation_targets is not None)

    @torch.no_grad()
    def initialize_from_data(self, rows: EncodedTable) -> None:
        """Sets the weights that depend on the data, given a sample of the training rows."""
        if self.network.members[0].encoder.capabilities.needs_first_pass:
            self.network(rows)

    def initialize_from_labels(self, dataset: Dataset, seed: int, *, fit_feature_gates: bool) -> None:
        """Initializes each member's output bias, and optionally its feature gates, from its own training labels."""
        targets = self._get_labels(dataset)
        order = torch.randperm(len(dataset), generator=Generator().manual_seed(seed))
        for fold, member in enumerate(self.network.members):
            indices = order if dataset.fold is None else order[dataset.fold[order] != fold]
            weights = None if dataset.weight is None else dataset.weight[indices]
            member.initialize_output_bias(targets[indices], weights)
            if fit_feature_gates:
                member.initialize_feature_gates(dataset.rows[indices], targets[indices], weights, seed)

    def initialize_from_teacher(self, dataset: Dataset, table: EncodedTable, seed: int) -> None:
        """Fits a teacher to the labels, and initializes the heads from it. `table` starts with the labeled rows."""
        self.distillation_targets = fit_teacher(self.network, dataset, self._get_labels(dataset), table, seed)
        initialize_heads(self.network, self.distillation_targets)

    def _get_labels(self, dataset: Dataset) -> Tensor:
        """Returns class indices or z-scores."""
        assert dataset.target is not None
        return dataset.target if self.network.class_counts else self.target_scaler.standardize(dataset.target)

    def move_distillation_targets(self, device: torch.device | str) -> None:
        self.distillation_targets = self.distillation_targets and self.distillation_targets.to(device)

    def compute_loss(self, batch: Batch, generator: Generator, step: int = 0) -> Loss:
        """Returns the training loss of a batch that concatenates one batch for each member."""
        rows = EncodedTable.from_batch(batch, self.schema)
        augmented_rows, terms = self._augment(rows, generator), {}
        if self.distillation_targets is None:
            output = self.network.predict_training_batch(augmented_rows)
        else:
            output, terms["teacher"] = self._predict_and_distill(augmented_rows, self.distillation_targets, generator)
        total = supervised = self.label_loss.compute(output, batch["target"], batch.get("weight"))
        if terms:
            total = _LABEL_WEIGHT_WITH_TEACHER * supervised + terms["teacher"]
        if self.consistency is not None:
            terms["consistency"] = self.consistency.compute_loss(self.network, rows, self.corruption_source, generator)
            total = total + self.consistency.get_weight(step) * terms["consistency"]
        return Loss(total, terms and {"supervised": supervised, **terms}, output)

    def _predict_and_distill(
        self, rows: EncodedTable, targets: DistillationTargets, generator: Generator
    ) -> tuple[Tensor, Tensor]:
        """Returns the outputs for a training batch, and the distillation loss on a batch of the transfer set."""
        network, member_count = self.network, len(self.network.members)
        sizes = [len(rows) // member_count, choose_batch_size(network, len(rows) // member_count)]
        transfer_rows, expected = sample_teacher_batch(targets, generator, sizes[1])
        if network.has_train_mode_layers:
            output = network.predict_training_batch(rows)
            # Dropout would make the network underfit the teacher, whose predictions need no regularization.
            with disable_stochastic_layers(network):
                transfer_output = network.predict_training_batch(transfer_rows)
        else:  # One pass serves both batches.
            values = torch.cat([each.values.unflatten(0, (member_count, -1)) for each in (rows, transfer_rows)], dim=1)
            outputs = network.predict_training_batch(rows.like(values.flatten(0, 1))).unflatten(0, (member_count, -1))
            output, transfer_output = (part.flatten(0, 1) for part in outputs.split(sizes, dim=1))
        is_classification = bool(network.class_counts)
        return output, compute_distillation_loss(transfer_output, expected, is_classification=is_classification)

    def _augment(self, rows: EncodedTable, generator: Generator) -> EncodedTable:
        if self.schema.cardinalities:
            rows = mask_categories(rows, _CATEGORY_MASK_PROBABILITY, generator)
        if self.augmentation is not None:
            probability = self.augmentation.swap_probability
            rows, _ = self.corruption_source.corrupt(rows, probability, generator, self.augmentation_spec)
        return rows

    def compute_validation_loss(self, batch: Batch, generator: Generator, step: int = 0) -> Loss:
        """Returns the label loss alone, without augmentation."""
        output = self.predict_held_out(batch)
        return Loss(self.label_loss.compute(output, batch["target"], batch.get("weight")), {}, output)

    def predict_held_out(self, batch: Batch) -> Tensor:
        """Returns the ensemble's outputs, or the out-of-fold outputs if the batch has training rows with a `fold`."""
        rows = EncodedTable.from_batch(batch, self.schema)
        if "fold" in batch:
            return self.network.predict_out_of_fold(rows, batch["fold"])
        return self.add_trend(self.network(rows), batch)

    def add_trend(self, output: Tensor, batch: Batch) -> Tensor:
        return output + (batch["trend"] / self.target_scaler.std).float() if "trend" in batch else output

    def convert_to_prediction(self, output: Tensor) -> Tensor:
        """Converts z-scores to the targets' units. Logits are returned unchanged."""
        return output if self.network.class_counts else self.target_scaler(output)
