"""The distillation of a stacked ensemble into one network."""

from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from pytorch_tabular import TabularModel

from pt_core_plugin.data.frames import FrameSubset
from pt_core_plugin.data.table import EncodedTable
from pt_core_plugin.data.targets import TargetMetadata
from pt_core_plugin.ensemble.stacking import StackedEnsemble
from pt_core_plugin.estimators.network_training import NetworkTrainer, TrainingJob
from pt_core_plugin.estimators.pretraining import PretrainedEncoder
from pt_core_plugin.methods.distillation import (
    compute_distillation_loss,
    initialize_heads,
    sample_teacher_batch,
    sample_transfer_set,
)
from pt_core_plugin.preprocessing.duplicates import drop_placeholder_rows
from pt_core_plugin.training.dataset import DistillationTargets

_MAX_ROW_COUNT, _MAX_VALUE_COUNT = 30_000, 20_000_000
_MAX_COPY_COUNT = 10  # of each row, including the corrupted copies
_PREDICTION_BATCH_SIZE = 2048
_JOB = TrainingJob("Distilling", step_count=1500, batch_size=256, learning_rate=3e-3)


def distill_ensemble(
    ensemble: StackedEnsemble,
    pretrained: PretrainedEncoder,
    target: TargetMetadata,
    frame: pd.DataFrame,
    trainer: NetworkTrainer,
) -> TabularModel:
    """Trains one network, which starts from `pretrained`, on the ensemble's predictions for the rows of `frame`."""
    preprocessor = pretrained.preprocessor
    columns = [name for name in preprocessor.input_columns if name not in preprocessor.ignored]
    positions = drop_placeholder_rows(FrameSubset.from_frame(frame), columns or list(frame)).positions
    row_count = min(_MAX_ROW_COUNT, _MAX_VALUE_COUNT // frame.shape[1], _MAX_COPY_COUNT * len(positions))
    subset = FrameSubset(frame, np.sort(np.random.default_rng(trainer.seed).permutation(positions)[:row_count]))
    rows = sample_transfer_set(preprocessor.transform([subset]), row_count, torch.Generator().manual_seed(trainer.seed))
    batches = (ensemble.transformer.transform(batch) for batch in rows.split(_PREDICTION_BATCH_SIZE))
    outputs = np.concatenate([ensemble.predict_raw(features) for features in batches])
    if not target.classes:  # The student standardizes the teacher's predictions, whose variance can be small.
        values = target.unstandardize(outputs)
        target = replace(TargetMetadata.from_regression_values(values), name=target.name, floor=target.floor)
        outputs = target.standardize(values)
    targets = DistillationTargets(rows, torch.tensor(outputs[None], dtype=torch.float32))

    network = pretrained.build_network(outputs.shape[1], bool(target.classes), 1, trainer.seed)
    initialize_heads(network, targets)
    targets = targets.to(trainer.device)

    def compute_loss(batch: tuple[EncodedTable, torch.Tensor]) -> torch.Tensor:
        rows, expected = batch
        return compute_distillation_loss(network.members[0](rows), expected, is_classification=bool(target.classes))

    with trainer.start_run(network, _JOB) as (run_steps, generator):
        steps = range(trainer.count_steps(_JOB))
        run_steps(compute_loss, (sample_teacher_batch(targets, generator, _JOB.batch_size) for _ in steps))
    return pretrained.wrap_network(network, target)
