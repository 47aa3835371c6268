"""The data loaders of the plugin's data module."""

import math
from collections.abc import Iterator
from itertools import islice

import numpy as np
import pandas as pd
import torch
from pytorch_tabular import TabularDatamodule

from pt_core_plugin.data.table import Batch
from pt_core_plugin.training.dataset import Dataset, shuffle_indices


class Batches:
    """A dataset in order, for validation and prediction. Under DDP, every process reads all of it."""

    def __init__(self, dataset: Dataset, batch_size: int) -> None:
        self.dataset, self.batch_size = dataset, batch_size

    def __len__(self) -> int:
        return math.ceil(len(self.dataset) / self.batch_size)

    def __iter__(self) -> Iterator[Batch]:
        for start in range(0, len(self.dataset), self.batch_size):
            yield self.dataset[start : start + self.batch_size]


class ShuffledBatches:
    """The training rows in an order that depends only on the seed and the epoch. Under DDP, each process has a shard.

    With folds, a batch concatenates one batch for each member, which has no row of that member's fold.
    """

    def __init__(self, datamodule: TabularDatamodule, batch_size: int) -> None:
        self.datamodule, self.batch_size = datamodule, batch_size
        self.dataset: Dataset = datamodule.train_dataset
        self.member_indices = self.dataset.get_training_indices()
        self.iteration_count = 0

    def _get_shard(self) -> tuple[int, int, int]:
        """Returns this process's rank, the number of processes, and the number of rows for each process."""
        trainer = self.datamodule.trainer
        rank, process_count = (0, 1) if trainer is None else (trainer.global_rank, trainer.world_size)
        return rank, process_count, math.ceil(self._count_rows() / process_count)

    def _count_rows(self) -> int:
        sampler = self.datamodule.train_sampler
        return max(map(len, self.member_indices)) if sampler is None else len(sampler)

    def __len__(self) -> int:
        return math.ceil(self._get_shard()[2] / self.batch_size)

    def _get_progress(self) -> tuple[int, int, torch.device]:
        """Returns the epoch, its completed batch count, and the device. Without a trainer, each pass is an epoch."""
        trainer = self.datamodule.trainer
        self.iteration_count += 1
        if trainer is None or not trainer.training:
            return self.iteration_count - 1, 0, torch.device("cpu")
        epoch = 0 if trainer.overfit_batches else trainer.current_epoch
        return epoch, trainer.fit_loop.epoch_loop.batch_idx + 1, trainer.strategy.root_device

    def _sample_indices(self) -> np.ndarray:
        """Maps the positions from `train_sampler` to training rows. pytorch-tabular ignores the validation split."""
        positions = np.fromiter(self.datamodule.train_sampler, int)
        indices = pd.Index(self.datamodule.train_positions).get_indexer(positions)
        if (indices < 0).all():
            raise ValueError("train_sampler drew no labeled training row. Its indices are positions in `train`.")
        return indices[indices >= 0]

    def __iter__(self) -> Iterator[Batch]:
        epoch, completed_count, device = self._get_progress()
        rank, process_count, shard_size = self._get_shard()
        if self.datamodule.train_sampler is None:
            order = shuffle_indices(self.member_indices, self.datamodule.seed, epoch, shard_size * process_count)
        else:
            order = np.resize(self._sample_indices(), (1, shard_size * process_count))
        rows = self.datamodule.data_cache.get_rows(device)
        batches = self.dataset.iterate_batches(rows, order[:, rank::process_count], self.batch_size)
        yield from islice(batches, completed_count, None)


class StreamedBatches(ShuffledBatches):
    """The rows of the data module's `stream`. `dataset` is only the sample on which the preprocessor was fitted."""

    def _count_rows(self) -> int:
        return len(self.datamodule.stream)

    def __iter__(self) -> Iterator[Batch]:
        epoch, completed_count, device = self._get_progress()
        rank, process_count, _ = self._get_shard()
        stream, seed = self.datamodule.stream, self.datamodule.seed
        for rows in stream.iterate_batches(self.batch_size, completed_count, seed, epoch, rank, process_count):
            yield rows.to(device).to_batch()
