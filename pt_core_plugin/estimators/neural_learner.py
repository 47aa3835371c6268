"""Fine-tuned networks as base learners. Each has one network for each fold, and predicts their mean."""

import math
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import nn

from pt_core_plugin.data.table import EncodedTable
from pt_core_plugin.ensemble.base import CrossValidationData, Learner, Predictor
from pt_core_plugin.ensemble.representations import FeatureSets, run_network
from pt_core_plugin.estimators.network_training import NetworkTrainer, TrainingJob
from pt_core_plugin.estimators.pretraining import PretrainedEncoder
from pt_core_plugin.methods.consistency import ConsistencyConfig
from pt_core_plugin.methods.supervised import SupervisedObjective
from pt_core_plugin.nn.fold_ensemble import FoldEnsemble
from pt_core_plugin.ops.threads import count_work, select_threads
from pt_core_plugin.state import stored
from pt_core_plugin.training.dataset import Dataset

_BATCH_SIZE, _LEARNING_RATE = 64, 2e-3
_MIN_STEP_COUNT = 2  # The first step has a learning rate near 0.
_PRETRAINED_ENCODER_RATE_FACTOR = 0.2
_WARMUP_FRACTION = 0.3
_COMPARISON_ROW_COUNT = 1000
_MAX_RELATIVE_SQUARED_ERROR = 0.3  # of the weight average, as a fraction of that of a single fold network


@stored("fine_tuning_learner", "network")
class FineTuningLearner(Learner):
    """Fine-tunes with a low learning rate for the encoder, and with feature gates that start at forest importances.

    Args:
        trainer: The estimator's trainer.
        pretrained: The encoder from which the networks start.
        is_pretrained: Whether that encoder has been trained.
    """

    network: FoldEnsemble
    job = TrainingJob("Fine-tuning", 150, _BATCH_SIZE, _LEARNING_RATE)  # at the reference label count

    def __init__(self, trainer: NetworkTrainer, pretrained: PretrainedEncoder, *, is_pretrained: bool) -> None:
        self.trainer, self.pretrained, self.uses_unlabeled = trainer, pretrained, is_pretrained

    def _scale_job(self, data: CrossValidationData) -> TrainingJob:
        return replace(self.job, step_count=self.job.step_count * math.sqrt(data.label_count_ratio))

    def is_applicable(self, data: CrossValidationData) -> bool:
        return self._scale_job(data).step_count * self.trainer.effort >= _MIN_STEP_COUNT

    def _train(self, dataset: Dataset, job: TrainingJob) -> None:
        objective = SupervisedObjective(self.network, self.trainer.seed)
        has_gates = self.network.spec.has_feature_gates
        objective.initialize_from_labels(dataset, self.trainer.seed, fit_feature_gates=has_gates)
        parameters = self.network.scale_learning_rates(_PRETRAINED_ENCODER_RATE_FACTOR if self.uses_unlabeled else 1)
        # A perceptron needs no more than one thread, and the other learners are using the remaining cores.
        with select_threads(count_work(self.network, row_count=1)):
            self.trainer.fit(objective, dataset.rows, dataset, job, parameters)

    def fit_folds(self, data: CrossValidationData) -> list[Predictor]:
        targets, fold_count = data.targets, len(data.validation_masks)
        labels = torch.tensor(targets.values[:, None], dtype=torch.long if targets.is_classification else torch.float32)
        weights = torch.tensor(targets.weights, dtype=torch.float32)
        dataset = Dataset(data.labeled_features.rows, labels, torch.from_numpy(data.folds), weight=weights)
        self.network = self.pretrained.build_network(
            targets.output_dim, targets.is_classification, fold_count, data.seed
        )
        self._train(dataset, self._scale_job(data))
        return [partial(_predict_with_network, member) for member in self.network.members]

    def finalize(self, data: CrossValidationData) -> None:
        """Replaces the fold networks with their weight average (a model soup), if that predicts as their mean does.

        No refit is needed, because the fold networks together have trained on all labels.
        """
        rows, average = data.features.rows[-_COMPARISON_ROW_COUNT:], self.network.average_weights()
        outputs = np.stack([run_network(member, rows) for member in self.network.members])
        squared_error = np.square(run_network(average, rows) - outputs.mean(0)).mean()
        if squared_error <= _MAX_RELATIVE_SQUARED_ERROR * outputs.var(0).mean():
            self.network = average

    def predict(self, features: FeatureSets) -> np.ndarray:
        return _predict_with_network(self.network, features)


@stored("self_training_learner", "network")
class SelfTrainingLearner(FineTuningLearner):
    """Fine-tunes with pseudo-labels: each network also learns its own sharpened predictions for unlabeled rows.

    Args:
        trainer: The estimator's trainer.
        pretrained: The encoder from which the networks start.
        table: The labeled rows, followed by the unlabeled rows. It is released after training.
        knockoffs: The estimator's `knockoffs` parameter.
    """

    job = TrainingJob("Self-training", 1500, _BATCH_SIZE, _LEARNING_RATE)

    def __init__(
        self, trainer: NetworkTrainer, pretrained: PretrainedEncoder, table: EncodedTable, knockoffs: object
    ) -> None:
        super().__init__(trainer, pretrained, is_pretrained=True)
        self.table, self.knockoffs = table, knockoffs

    def _train(self, dataset: Dataset, job: TrainingJob) -> None:
        consistency = ConsistencyConfig(
            "pseudo_label",
            knockoffs=self.knockoffs,
            unlabeled_batch_size=2 * job.batch_size,
            warmup_steps=round(_WARMUP_FRACTION * self.trainer.count_steps(job)),
        )
        objective = SupervisedObjective(self.network, self.trainer.seed, consistency)
        objective.initialize_from_labels(dataset, self.trainer.seed, fit_feature_gates=False)
        self.trainer.fit(objective, self.table, dataset, job)
        del self.table


def _predict_with_network(network: nn.Module, features: FeatureSets) -> np.ndarray:
    return run_network(network, features.rows)
