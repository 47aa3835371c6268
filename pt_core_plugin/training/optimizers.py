"""Optimizers whose parameter groups have different learning rates."""

from collections.abc import Iterable
from typing import Any

from torch import nn, optim

# Each parameter, with the factor on its learning rate.
ScaledParameters = Iterable[tuple[nn.Parameter, float]]
_CYCLE_RATE_KEYS = ("lr", "initial_lr", "max_lr", "min_lr")
_WARMUP_FRACTION = 0.1
_MIN_CYCLE_LENGTH = 20


def make_parameter_groups(parameters: ScaledParameters, learning_rate: float) -> list[dict[str, Any]]:
    """Returns one group of trainable parameters for each learning-rate factor."""
    groups: dict[float, dict[str, Any]] = {}
    for parameter, factor in parameters:
        if parameter.requires_grad:
            group = groups.setdefault(factor, {"params": [], "lr": learning_rate * factor, "lr_factor": factor})
            group["params"].append(parameter)
    return list(groups.values())


def restore_learning_rate_factors(optimizer: optim.Optimizer) -> None:
    """Applies the groups' factors again, after a cyclic scheduler has overwritten every group's learning rate."""
    for group in optimizer.param_groups:
        if "max_lr" in group:
            group.update({key: group[key] * group["lr_factor"] for key in _CYCLE_RATE_KEYS if key in group})


class _AdamW(optim.AdamW):
    def _accelerator_graph_capture_health_check(self) -> None:
        """torch's check queries the accelerator's stream at every step, which would initialize CUDA in a CPU run."""


def make_one_cycle_adamw(
    parameters: ScaledParameters, learning_rate: float, step_count: int, *, beta2: float, weight_decay: float
) -> tuple[optim.Optimizer, optim.lr_scheduler.LRScheduler]:
    """Returns fused AdamW, and a one-cycle schedule of `step_count` steps that peaks at `learning_rate`."""
    groups = make_parameter_groups(parameters, learning_rate)
    optimizer = _AdamW(groups, learning_rate, betas=(0.9, beta2), weight_decay=weight_decay, fused=True)
    scheduler = optim.lr_scheduler.OneCycleLR(
        optimizer,
        max_lr=[group["lr"] for group in groups],
        total_steps=max(step_count, _MIN_CYCLE_LENGTH),
        pct_start=_WARMUP_FRACTION,
        cycle_momentum=False,
    )
    return optimizer, scheduler
