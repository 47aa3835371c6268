"""The result of an objective's `compute_loss`, and its mean over an epoch."""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Loss(NamedTuple):
    """The loss of one batch.

    Attributes:
        total: The scalar that is minimized.
        terms: Its unweighted terms by name, for logging.
        output: The network's logits or z-scores, if the objective is supervised.
    """

    total: Tensor
    terms: dict[str, Tensor]
    output: Tensor | None = None


class LossAccumulator:
    """Sums the losses of an epoch on the device. Lightning's `log` would cost as much as a small layer at each step."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self.sums = torch.zeros(())
        self.row_count = 0

    def add(self, loss: Loss, row_count: int) -> None:
        values = torch.stack([loss.total, *loss.terms.values()]).detach().float()
        self.names = self.names or ["loss", *(f"{name}_loss" for name in loss.terms)]
        self.sums = torch.add(self.sums, values, alpha=row_count) if self.row_count else row_count * values
        self.row_count += row_count

    def compute_means(self) -> Tensor:
        """Returns the mean of each loss in `names`."""
        return self.sums / self.row_count


def check_finite_loss(loss: float, name: str, epoch: int, learning_rate: float, checkpoint_path: str = "") -> None:
    """Raises `FloatingPointError` if training has diverged."""
    if not math.isfinite(loss):
        raise FloatingPointError(
            f"{name} became {loss} in epoch {epoch}. The likely cause is a learning rate (now {learning_rate}), alpha "
            "or beta that is too high, 16-bit precision, or large values with normalize_continuous_features=False."
            + (f" The last good checkpoint is {checkpoint_path}." if checkpoint_path else "")
        )
