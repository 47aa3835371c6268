"""The plain training loop that the estimators and the samplers share. It needs neither Lightning nor global state."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import torch
from torch import Tensor, nn, optim

from pt_core_plugin.ops.allocator import raise_mmap_threshold

BatchType = TypeVar("BatchType")


def iterate_training_steps(
    compute_loss: Callable[[BatchType], Tensor],
    batches: Iterable[BatchType],
    optimizer: optim.Optimizer,
    scheduler: optim.lr_scheduler.LRScheduler | None = None,
    max_gradient_norm: float | None = None,
) -> Iterator[Tensor]:
    """Takes one optimizer step for each batch, and yields the detached loss after each step.

    Args:
        compute_loss: Returns the scalar loss of a batch.
        batches: The batches, on the device of the parameters.
        optimizer: The optimizer of the parameters.
        scheduler: A learning-rate scheduler, which advances after each step.
        max_gradient_norm: The norm to which the gradients are clipped, or `None` for no clipping.
    """
    raise_mmap_threshold()
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for batch in batches:
        with torch.enable_grad():
            loss = compute_loss(batch)
            loss.backward()
        if max_gradient_norm is not None:
            nn.utils.clip_grad_norm_(parameters, max_gradient_norm, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        if scheduler is not None:
            scheduler.step()
        yield loss.detach()
