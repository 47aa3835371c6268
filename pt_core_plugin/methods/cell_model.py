"""Predicts each cell from the rest of its row, with a denoising pretext task and a small head that corrects it.

The pretext task expects corrupted values, not missing ones, and predicts scaled values, whose mean is not the mean in
a column's own unit. The head is trained on masked values to correct both.
"""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Generator, Tensor, nn, optim
from tqdm.auto import tqdm

from pt_core_plugin.corruption import sample_mask
from pt_core_plugin.data.frames import FrameSubset
from pt_core_plugin.data.table import UNKNOWN, EncodedTable
from pt_core_plugin.losses import cell_errors, compute_masked_reconstruction_loss, convert_to_probabilities
from pt_core_plugin.methods.pretext import METHODS, PretextObjective
from pt_core_plugin.nn.cell_head import CellHead, initialize_weights
from pt_core_plugin.ops.busy_waiting import limit_busy_waiting
from pt_core_plugin.preprocessing.filling import SECONDS_PER_DAY
from pt_core_plugin.preprocessing.preprocessor import TabularPreprocessor
from pt_core_plugin.preprocessing.scaling import Scaling
from pt_core_plugin.training.loop import iterate_training_steps
from pt_core_plugin.training.muon import Muon
from pt_core_plugin.training.optimizers import make_one_cycle_adamw

# The minimum, two lower tail quantiles, two upper tail quantiles, and the maximum.
QUANTILE_LEVELS = (0, 0.005, 0.05, 0.95, 0.995, 1)
_MAX_STEP_COUNT, _MAX_EPOCH_COUNT, _BATCH_SIZE = 500, 25, 256
_MAX_FULL_STEP_WIDTH = 500  # A wider reconstruction gets fewer steps.
_HIDDEN_LEARNING_RATE, _OUTPUT_LEARNING_RATE = 0.04, 3e-3
_MASK_PROBABILITY = 0.2
_MAX_STATISTICS_ROW_COUNT = 10_000
_PERCEPTRON_BATCH_SIZE, _MAX_BATCH_VALUE_COUNT = 4096, 2_000_000
_EXCLUDED_LOGIT = -1e4
_DAY_TOLERANCE_SECONDS = 600  # Encoded values have single precision.
_PROGRESS_DELAY_SECONDS = 2


class _Examples(NamedTuple):
    """The head's inputs for masked rows, the outputs that it corrects, the original rows, and the scored values."""

    inputs: Tensor
    outputs: Tensor
    targets: EncodedTable
    mask: Tensor


def require_denoising(objective: PretextObjective, action: str) -> None:
    """Raises `ValueError` unless the pretext task reconstructs corrupted values. `action` is the calling method."""
    if not objective.method.is_denoising:
        supported = [name for name, method in METHODS.items() if method.is_denoising]
        raise ValueError(
            f"{action} needs a pretext task that reconstructs swapped values, which {type(objective.method).__name__} "
            f"does not. Pretrain with one of {supported}."
        )


class CellModel:
    """A pretrained objective with its preprocessor. All tensors that its methods take and return are on the CPU.

    Args:
        objective: The objective of a denoising task, in evaluation mode. `fit_head` sets its `cell_head`.
        preprocessor: The preprocessor of its training rows.
        progress: Whether a long run shows a progress bar on a terminal or in a notebook.

    Attributes:
        number_count: The number of numbers, dates and durations, which are the first features.
    """

    def __init__(self, objective: PretextObjective, preprocessor: TabularPreprocessor, progress: bool) -> None:
        self.objective, self.preprocessor, self.progress = objective, preprocessor, progress
        self.schema, self.number_count = objective.schema, len(preprocessor.continuous)
        is_excluded = [category is None for categories in preprocessor.categories for category in categories]
        self._is_excluded = torch.tensor([False] * self.schema.continuous + is_excluded)
        is_perceptron = objective.encoder.capabilities.is_perceptron and objective.decoder.body is None
        max_batch_size = _PERCEPTRON_BATCH_SIZE if is_perceptron else objective.config["batch_size"]
        self.batch_size = min(max_batch_size, math.ceil(_MAX_BATCH_VALUE_COUNT / self.schema.width))

    @property
    def head(self) -> CellHead:
        if self.objective.cell_head is None:
            raise ValueError(
                "This model has neither a fitted head for imputation and scoring nor training rows to fit one on, as "
                "is the case if an earlier release saved it. Pretrain it again."
            )
        return self.objective.cell_head

    @cached_property
    def z_scaling(self) -> Scaling:
        """The map from the numbers' own units to z-scores, which clips no value."""
        return Scaling(moments=self.head.moments.numpy())

    def encode_chunks(self, frame: pd.DataFrame, description: str) -> Iterator[tuple[pd.DataFrame, EncodedTable]]:
        """Yields consecutive parts of `frame` with their encoded rows, and shows the progress."""
        with self._make_progress_bar(description, len(frame), "row") as bar:
            for chunk in FrameSubset.from_frame(frame).iterate_chunks():
                # Empty columns and unseen categories are expected here, as in training, so they cause no warning.
                yield chunk, self.preprocessor.transform([FrameSubset.from_frame(chunk)], is_training=True)
                bar.update(len(chunk))

    @torch.no_grad()
    def reconstruct(self, rows: EncodedTable) -> Tensor:
        """Returns the pretext task's reconstruction, in which no probability goes to a missing or reserved category."""
        output = self.objective.method.denoise(self.objective, rows.to(self.objective.decoder.output.weight.device))
        return output.float().cpu().masked_fill(self._is_excluded, _EXCLUDED_LOGIT)

    def predict_missing(self, rows: EncodedTable) -> np.ndarray:
        """Returns a prediction for each feature: a number in its own unit and training range, or a category's index."""
        inputs, output = self._build_head_inputs(rows)
        corrected = output + self.head.compute_correction(inputs)
        continuous, *logits = corrected.split([self.schema.continuous, *self.schema.cardinalities], dim=1)
        values = np.column_stack([continuous.double(), *(each.numpy().argmax(1) for each in logits)])
        minima, *_, maxima = self.head.quantiles.numpy()
        z_scores = values[:, : self.number_count].clip(minima, maxima)
        values[:, : self.number_count] = self.z_scaling.inverse_transform(z_scores)
        return values

    @torch.inference_mode(False)
    @limit_busy_waiting()
    def fit_head(self, rows: EncodedTable, effort: float = 1.0) -> None:
        """Fits `objective.cell_head` on the training `rows`. `effort` is a factor on the number of steps."""
        generator = Generator().manual_seed(self.objective.config["seed"])
        max_step_count = _MAX_STEP_COUNT * min(1, _MAX_FULL_STEP_WIDTH / self.schema.width)
        step_count = math.ceil(effort * min(max_step_count, _MAX_EPOCH_COUNT * math.ceil(len(rows) / _BATCH_SIZE)))
        sample = rows.subsample(_MAX_STATISTICS_ROW_COUNT, generator)
        numbers = self._unscale_numbers(sample.values)
        self.z_scaling = Scaling()
        self.z_scaling.fit(numbers.copy(), list(range(self.number_count)), self.preprocessor.continuous)
        z_scores = self._compute_z_scores(sample.values)
        errors = torch.cat([cell_errors(self.reconstruct(batch), batch) for batch in sample.split(self.batch_size)])
        statistics = {
            "moments": torch.tensor(self.z_scaling.moments),
            "quantiles": torch.tensor(pd.DataFrame(z_scores.numpy()).quantile(list(QUANTILE_LEVELS)).to_numpy(float)),
            "is_daily": torch.from_numpy(_find_daily_columns(numbers)),
            "mean_errors": errors.sum(0) / sample.observed.sum(0).clamp(min=1),
            "unknown_fractions": ((sample.categorical == UNKNOWN).sum(0) + 1) / (len(sample) + 1),
        }
        self.objective.cell_head = self._train_head(rows, statistics, step_count, generator)

    def _train_head(
        self, rows: EncodedTable, statistics: dict[str, Tensor], step_count: int, generator: Generator
    ) -> CellHead:
        """Trains the head to predict masked values of `rows` from the frozen network's reconstruction."""
        inputs, outputs, targets, mask = self._sample_examples(rows, max(_BATCH_SIZE, self.batch_size), generator)
        numbers = slice(self.number_count)
        residuals = targets.values[:, numbers] - outputs[:, numbers]
        weights = initialize_weights(inputs.shape[1], self.schema.width, generator)
        weights[-1][numbers, -1] = residuals.where(mask[:, numbers], torch.nan).nanmean(0).nan_to_num()  # the bias
        first, second, last = map(nn.Parameter, weights)
        head = CellHead(
            **statistics, input_mean=inputs.mean(0), first_weight=first, second_weight=second, output_weight=last
        )

        def compute_loss(examples: _Examples) -> Tensor:
            corrected = examples.outputs + head.compute_correction(examples.inputs)
            return compute_masked_reconstruction_loss(corrected, examples.targets, examples.mask)

        optimizer = Muon([first, second], _HIDDEN_LEARNING_RATE)
        scheduler = optim.lr_scheduler.LinearLR(optimizer, 1, 0, step_count)
        output_optimizer, output_scheduler = make_one_cycle_adamw(
            [(last, 1.0)], _OUTPUT_LEARNING_RATE, step_count, beta2=0.98, weight_decay=0.05
        )
        batches = (self._sample_examples(rows, _BATCH_SIZE, generator) for _ in range(step_count))
        with self._make_progress_bar("Fitting the imputation head", step_count, "step") as bar:
            for _ in iterate_training_steps(compute_loss, batches, optimizer, scheduler):
                output_optimizer.step()
                output_optimizer.zero_grad()
                output_scheduler.step()
                bar.update()
        return head._replace(first_weight=first.detach(), second_weight=second.detach(), output_weight=last.detach())

    def _sample_examples(self, rows: EncodedTable, count: int, generator: Generator) -> _Examples:
        rows = rows.sample_with_replacement(count, generator)
        mask = sample_mask(rows, _MASK_PROBABILITY, generator)
        masked_rows = rows.like(torch.where(mask, self._make_missing_row(), rows.values))
        parts = [self._build_head_inputs(batch) for batch in masked_rows.split(self.batch_size)]
        inputs, outputs = map(torch.cat, zip(*parts, strict=True))
        z_scores = self._compute_z_scores(rows.values)
        targets = rows.like(torch.cat([z_scores, rows.values[:, self.number_count :]], dim=1))
        mask[:, list(self.schema.derived_indices)] = False
        return _Examples(inputs, outputs, targets, mask)

    def _build_head_inputs(self, rows: EncodedTable) -> tuple[Tensor, Tensor]:
        """Returns the head's inputs, and the reconstruction that it corrects, with z-scores for the numbers."""
        output, observed = self.reconstruct(rows), rows.observed
        category_columns = self.schema.continuous + self.schema.get_layout().category_to_column_index
        is_observed = observed[:, torch.cat([torch.arange(self.schema.continuous), category_columns])]
        filled = rows.dense.where(is_observed, convert_to_probabilities(output, self.schema))
        z_scores = self._compute_z_scores(filled).nan_to_num()
        inputs = torch.cat([filled, z_scores, ~observed], dim=1)
        return inputs, torch.cat([z_scores, output[:, self.number_count :]], dim=1)

    def _make_missing_row(self) -> Tensor:
        """Returns the encoding of a row whose values are all missing, of shape (feature_count,)."""
        numbers, derived = torch.full([self.number_count], torch.nan), torch.zeros(len(self.schema.derived_sources))
        return torch.cat([numbers, derived, torch.where(self.schema.get_layout().has_missing_category, 0, UNKNOWN)])

    def _unscale_numbers(self, values: Tensor) -> np.ndarray:
        return self.preprocessor.scaling.inverse_transform(values[:, : self.number_count].numpy())

    def _compute_z_scores(self, values: Tensor) -> Tensor:
        return torch.from_numpy(self.z_scaling.transform(self._unscale_numbers(values))).float()

    def _make_progress_bar(self, description: str, total: int, unit: str) -> tqdm:
        disable = None if self.progress else True
        return tqdm(desc=description, total=total, unit=unit, disable=disable, delay=_PROGRESS_DELAY_SECONDS)


def _find_daily_columns(seconds: np.ndarray) -> np.ndarray:
    """Returns whether each column has only multiples of a day, and more than one of them."""
    days = np.round(seconds / SECONDS_PER_DAY)
    has_time_of_day = (np.abs(seconds - days * SECONDS_PER_DAY) > _DAY_TOLERANCE_SECONDS).any(0)
    return ~has_time_of_day & (np.fmin.reduce(days) < np.fmax.reduce(days))
