"""Knowledge distillation: a network learns a stacked ensemble's predictions on rows that need no labels."""

import copy

import numpy as np
import torch
from torch import Generator, Tensor, nn

from pt_core_plugin.corruption import corrupt_from_marginals
from pt_core_plugin.data.table import EncodedTable
from pt_core_plugin.data.targets import Targets, Task
from pt_core_plugin.ensemble.registry import make_base_learners
from pt_core_plugin.ensemble.representations import run_network
from pt_core_plugin.ensemble.ridge import fit_ridge
from pt_core_plugin.ensemble.stacking import DEFAULT_FOLD_COUNT, StackedEnsemble
from pt_core_plugin.nn.fold_ensemble import FoldEnsemble
from pt_core_plugin.nn.layers import disable_stochastic_layers
from pt_core_plugin.training.dataset import Dataset, DistillationTargets

_TRANSFER_SET_SIZE = 4096
MIN_BATCH_SIZE, _MAX_BATCH_SIZE = 64, 256
_CORRUPTION_PROBABILITY = 0.15
_MIN_SAMPLE_WEIGHT = 1e-6
# An unregularized head has such large weights that the first step, or an unusual row, ruins its predictions.
_HEAD_PENALTY_PER_ROW = 0.004


def sample_transfer_set(rows: EncodedTable, row_count: int, generator: Generator) -> EncodedTable:
    """Returns `row_count` of the rows. If there are fewer, corrupted copies make up the difference."""
    sample = rows.subsample(row_count, generator)
    copies = rows.sample_with_replacement(row_count - len(sample), generator)
    corrupted, _ = corrupt_from_marginals(copies, _CORRUPTION_PROBABILITY, rows, generator)
    return rows.like(torch.cat([sample.values, corrupted.values]))


def fit_teacher(
    network: FoldEnsemble, dataset: Dataset, labels: Tensor, table: EncodedTable, seed: int
) -> DistillationTargets:
    """Fits a stacked ensemble to the labels, and returns its predictions on a transfer set.

    Each member of `network` gets the predictions of learners that did not train on that member's validation fold.

    Args:
        network: The student. The ensemble uses the embeddings of its encoder.
        dataset: The labeled rows, with any folds, groups and weights.
        labels: Their class indices or z-scores, of shape (label_count, 1).
        table: The labeled rows, followed by the unlabeled rows.
        seed: The random seed.
    """
    if labels.shape[1] > 1 or len(dataset) < 2:
        raise ValueError("teacher=True needs one target, and at least two labeled rows.")
    weights = np.ones(len(dataset)) if dataset.weight is None else dataset.weight.double().numpy()
    task = Task.CLASSIFICATION if network.class_counts else Task.REGRESSION
    targets = Targets(task, labels[:, 0].numpy(), weights.clip(min=_MIN_SAMPLE_WEIGHT), network.output_dim)
    groups = None if dataset.group is None or not dataset.group.any() else dataset.group.numpy()
    folds = DEFAULT_FOLD_COUNT if dataset.fold is None else dataset.fold.numpy()
    encoder = copy.deepcopy(network.members[0].encoder).eval()
    encoder.applies_feature_gates = False  # The gates were fitted to labels, so they would leak across folds.

    ensemble = StackedEnsemble(table, targets, encoder, seed, groups, folds)
    ensemble.cross_validate_learners(make_base_learners())
    rows = sample_transfer_set(table, _TRANSFER_SET_SIZE, Generator().manual_seed(seed))
    outputs = torch.tensor(ensemble.predict_by_fold(rows), dtype=torch.float32)
    return DistillationTargets(rows, outputs.mean(0, keepdim=True) if dataset.fold is None else outputs)


@torch.no_grad()
def initialize_heads(network: FoldEnsemble, targets: DistillationTargets) -> None:
    """Sets each member's output layer to a ridge fit of the teacher's predictions. A short run would not reach it."""
    row_count = len(targets.rows)
    for member, outputs in zip(network.members, targets.outputs, strict=True):
        *hidden_layers, output_layer = member.head.layers
        with disable_stochastic_layers(member):
            inputs = run_network(nn.Sequential(member.encoder, *hidden_layers), targets.rows).astype(float)
        if member.bounds is not None:
            outputs = member.invert_bounds(outputs)
        penalties = np.array([_HEAD_PENALTY_PER_ROW * row_count])
        model = fit_ridge(inputs, outputs.numpy(), np.ones(row_count), penalties).model
        output_layer.weight.copy_(torch.from_numpy(model.coefficients.T))
        output_layer.bias.copy_(torch.from_numpy(model.intercept))


def choose_batch_size(network: FoldEnsemble, label_batch_size: int) -> int:
    """Returns the number of transfer rows for each member and step. Only in a perceptron do more rows cost little."""
    if network.members[0].encoder.capabilities.is_perceptron:
        return _MAX_BATCH_SIZE
    return min(max(label_batch_size, MIN_BATCH_SIZE), _MAX_BATCH_SIZE)


def sample_teacher_batch(targets: DistillationTargets, generator: Generator, size: int) -> tuple[EncodedTable, Tensor]:
    """Returns the concatenation of `size` random transfer rows for each member, and the teacher's outputs for them."""
    shape = (len(targets.outputs), size)
    indices = torch.randint(len(targets.rows), shape, generator=generator, device=targets.rows.device)
    return targets.rows[indices.flatten()], targets.outputs.take_along_dim(indices[..., None], dim=1).flatten(0, 1)


def compute_distillation_loss(output: Tensor, expected: Tensor, *, is_classification: bool) -> Tensor:
    """Returns the mean squared difference from the teacher's outputs. Logits are compared after centering."""
    errors = output - expected
    if is_classification:
        errors = errors - errors.mean(1, keepdim=True)
    return errors.square().mean()
