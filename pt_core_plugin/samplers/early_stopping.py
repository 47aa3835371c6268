"""Weight averaging and early stopping for the samplers' networks, around the plain training loop."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Generator, Tensor, nn, optim
from tqdm.auto import tqdm

from pt_core_plugin.training.loop import iterate_training_steps
from pt_core_plugin.training.optimizers import make_one_cycle_adamw

_VALIDATION_COUNT = 20
_MAX_VALIDATIONS_WITHOUT_IMPROVEMENT = 4
_MAX_VALIDATION_ROWS = 2048


def train_with_early_stopping(
    compute_loss: Callable[[Tensor, Generator], Tensor],
    parameters: Sequence[nn.Parameter],
    data: Tensor,
    generator: Generator,
    *,
    max_steps: int,
    max_epochs: int,
    learning_rate: float,
    description: str,
    progress: bool,
    compute_validation_loss: Callable[[Tensor, Generator], Tensor] | None = None,
    batch_size: int = 256,
    weight_decay: float = 0.02,
) -> None:
    """Trains `parameters` until the validation loss stops improving, and sets them to their best moving average.

    Args:
        compute_loss: Returns the scalar loss of a batch of `data`.
        parameters: The parameters to train.
        data: Shuffled rows. The first tenth, up to 2,048 rows, is the validation set.
        generator: The source of randomness in training. Validation uses the same noise every time.
        max_steps: The maximum number of steps of the learning-rate schedule.
        max_epochs: The same limit in epochs. The lower of the two applies.
        learning_rate: The peak learning rate.
        description: The label of the progress bar.
        progress: Whether to show the progress bar.
        compute_validation_loss: The loss to validate with, by default `compute_loss`.
        batch_size: The number of rows in a batch.
        weight_decay: AdamW's weight decay.
    """
    validation_data = data[: min(max(len(data) // 10, 1), _MAX_VALIDATION_ROWS)]
    training_data = data[len(validation_data) :] if len(data) > 1 else data
    row_count = len(training_data)
    interval = math.ceil(min(max_steps, max_epochs * math.ceil(row_count / batch_size)) / _VALIDATION_COUNT)
    optimizer, scheduler = make_one_cycle_adamw(
        [(parameter, 1.0) for parameter in parameters],
        learning_rate,
        interval * _VALIDATION_COUNT,
        beta2=0.99,
        weight_decay=weight_decay,
    )
    weights = [parameter.detach() for parameter in parameters]  # These share the parameters' memory.
    average = _clone_tensors(weights)

    def train_interval(averaging_rates: list[float], scheduler: optim.lr_scheduler.LRScheduler | None) -> None:
        """Takes one step for each rate, and moves `average` toward the new weights by that rate."""
        batches = (
            training_data[
                torch.randint(row_count, (min(batch_size, row_count),), generator=generator, device=data.device)
            ]
            for _ in averaging_rates
        )
        steps = iterate_training_steps(
            lambda batch: compute_loss(batch, generator), batches, optimizer, scheduler, max_gradient_norm=1.0
        )
        for rate, _ in zip(averaging_rates, steps, strict=True):
            torch._foreach_lerp_(average, weights, rate)

    @torch.no_grad()
    def validate_average() -> float:
        current_weights = _clone_tensors(weights)
        torch._foreach_copy_(weights, average)
        loss = (compute_validation_loss or compute_loss)(validation_data, Generator(data.device).manual_seed(0))
        torch._foreach_copy_(weights, current_weights)
        return float(loss)

    best_loss, best_index, best_weights = validate_average(), -1, _clone_tensors(average)
    with tqdm(range(_VALIDATION_COUNT), desc=description, disable=None if progress else True, leave=False) as bar:
        for index in bar:
            # At a rate of 4 / step, the average spans about the last quarter of the steps.
            train_interval([min(4 / (index * interval + step + 1), 1) for step in range(interval)], scheduler)
            loss = validate_average()
            bar.set_postfix(validation_loss=loss)
            if loss < best_loss:
                best_loss, best_index, best_weights = loss, index, _clone_tensors(average)
            elif index - best_index >= _MAX_VALIDATIONS_WITHOUT_IMPROVEMENT:
                break
    torch._foreach_copy_(weights, best_weights)
    if 0 <= best_index < index:
        # Weights averaged at a high learning rate give too flat a distribution, so anneal them at a low one.
        optimizer.param_groups[0]["lr"] = learning_rate / 20
        train_interval([2 / (step + 2) for step in range(interval)], None)
        torch._foreach_copy_(weights, average if validate_average() < best_loss else best_weights)


def _clone_tensors(tensors: list[Tensor]) -> list[Tensor]:
    return [tensor.clone() for tensor in tensors]
