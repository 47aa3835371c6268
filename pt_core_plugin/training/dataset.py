"""Encoded rows with their labels, and the order in which training reads them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pt_core_plugin.data.frames import FrameSubset
from pt_core_plugin.data.table import Batch, EncodedTable


@dataclass
class Dataset:
    """Indexing returns a whole batch. pytorch-tabular's dataset reads row by row, which takes 15 times as long.

    Attributes:
        rows: The encoded features.
        target: Class indices or regression targets, of shape (row_count, target_count).
        fold: The fold index of each row.
        source: The rows of the user's frame from which these were encoded. It is not pickled.
        weight: The sample weight of each row.
        group: The group index of each row.
        trend: The offset that an `Extrapolator` adds to each prediction, in the shape of `target`.
    """

    rows: EncodedTable
    target: Tensor | None = None
    fold: Tensor | None = None
    source: FrameSubset | None = None
    weight: Tensor | None = None
    group: Tensor | None = None
    trend: Tensor | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Tensor | slice) -> dict[str, Tensor]:
        entries = {"target": self.target, "fold": self.fold, "weight": self.weight, "trend": self.trend}
        selected = {name: values[index] for name, values in entries.items() if values is not None}
        return self.rows[index].to_batch() | selected

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"source": None}

    @property
    def data(self) -> pd.DataFrame:
        """The rows as the user gave them. pytorch-tabular's tuner reads this, and would scale scaled rows again."""
        assert self.source is not None
        return self.source.frame.take(self.source.positions)

    def get_training_indices(self) -> list[np.ndarray]:
        """Returns, for each member of a fold ensemble, the indices of the rows outside its fold."""
        indices = np.arange(len(self))
        return [indices] if self.fold is None else [indices[self.fold != fold] for fold in self.fold.unique()]

    def iterate_batches(self, rows: EncodedTable, order: np.ndarray, batch_size: int) -> Iterator[Batch]:
        """Yields training batches on the device of `rows`. Each is the concatenation of one batch for each member.

        Args:
            rows: A table that starts with this dataset's rows, on the training device.
            order: Each member's row indices, of shape (member_count, row_count).
            batch_size: The number of rows for each member.
        """
        target, weight = (None if each is None else each.to(rows.device) for each in (self.target, self.weight))
        dataset = Dataset(rows, target, weight=weight)
        for indices in torch.as_tensor(order, dtype=torch.long, device=rows.device).split(batch_size, dim=1):
            yield dataset[indices.flatten()]


def shuffle_indices(member_indices: Sequence[np.ndarray], seed: int, epoch: int, row_count: int) -> np.ndarray:
    """Returns each member's shuffled indices, repeated to the shape (member_count, row_count)."""
    random = np.random.default_rng([seed, epoch])
    return np.stack([np.resize(random.permutation(indices), row_count) for indices in member_indices])


class DistillationTargets(NamedTuple):
    """A transfer set, and the teacher's logits or z-scores for it, of shape (member_count, row_count, output_dim)."""

    rows: EncodedTable
    outputs: Tensor

    def to(self, device: torch.device | str) -> "DistillationTargets":
        return DistillationTargets(self.rows.to(device), self.outputs.to(device))


def get_target_dtype(accelerator: str) -> torch.dtype:
    """Returns the dtype of regression targets. float32 would ruin a large offset, but Apple's MPS has no float64."""
    is_mps = accelerator == "mps" or (accelerator == "gpu" and torch.backends.mps.is_available())
    return torch.float32 if is_mps else torch.float64
