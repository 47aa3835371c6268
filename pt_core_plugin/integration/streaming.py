"""The encoded and shuffled training rows of a table that is larger than memory."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import torch

from pt_core_plugin.data.batching import concatenate_batches
from pt_core_plugin.data.frames import FrameSubset
from pt_core_plugin.data.shuffling import iterate_windows
from pt_core_plugin.data.sources import SourceTable
from pt_core_plugin.data.table import EncodedTable
from pt_core_plugin.integration.splitting import Split
from pt_core_plugin.preprocessing.preprocessor import TabularPreprocessor

_MAX_WINDOW_VALUE_COUNT, _MAX_WINDOW_ROW_COUNT = 80_000_000, 3_000_000
_MIN_COPIES_PER_PLACEHOLDER = 10


class RowStream:
    """All rows of a source except the validation rows.

    Args:
        source: The table.
        split: The split of a sample of `source`, whose index holds the rows' positions.
        preprocessor: The preprocessor that was fitted on that sample.
    """

    def __init__(self, source: SourceTable, split: Split, preprocessor: TabularPreprocessor) -> None:
        self.source, self.preprocessor = source, preprocessor
        sample, held_out = split.train.frame, np.empty(0, int)
        if split.validation is not None and split.validation.frame is sample:
            held_out = split.validation.positions
        validation_positions = sample.index.to_numpy()[held_out]
        # A training row's index is its position minus the number of validation rows before it.
        self.group_bounds = source.group_bounds - validation_positions.searchsorted(source.group_bounds)
        self.skipped_indices = validation_positions - np.arange(len(validation_positions))

        dropped = np.delete(np.arange(len(sample)), np.append(split.train.positions, held_out))
        placeholders = pd.DataFrame(self._encode_rows(sample.take(dropped)) if len(dropped) else None)
        # The copies of a placeholder may differ in an id or a timestamp.
        is_repeated = placeholders.nunique() * _MIN_COPIES_PER_PLACEHOLDER <= len(placeholders)
        self.compared_columns = np.flatnonzero(is_repeated)
        self.placeholder_hashes = np.unique(self._hash_rows(placeholders.to_numpy())) if is_repeated.any() else None

    def __len__(self) -> int:
        return int(self.group_bounds[-1])

    def _encode_rows(self, frame: pd.DataFrame) -> np.ndarray:
        try:
            return self.preprocessor.transform([FrameSubset.from_frame(frame)], is_training=True).values.numpy()
        except ValueError as error:
            error.add_note(f"The row is in one of the files {self.source.get_paths(frame.index.to_numpy())}.")
            raise

    def _hash_rows(self, values: np.ndarray) -> np.ndarray:
        compared = pd.DataFrame(np.nan_to_num(values[:, self.compared_columns], nan=np.inf))
        return pd.util.hash_pandas_object(compared, index=False).to_numpy()

    def _shuffle_rows(self, values: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """Returns an order of the same length as `values`, in which other rows are repeated for the placeholders."""
        order = random.permutation(len(values))
        if self.placeholder_hashes is None:
            return order
        chunks = np.split(values, range(self.source.batch_size, len(values), self.source.batch_size))
        is_kept = ~np.isin(concatenate_batches(map(self._hash_rows, chunks), len(values)), self.placeholder_hashes)
        return np.resize(order[is_kept[order]], len(order)) if is_kept.any() else order

    def iterate_batches(
        self, batch_size: int, completed_count: int, seed: int, epoch: int, rank: int, process_count: int
    ) -> Iterator[EncodedTable]:
        """Yields one process's batches of an epoch, after the first `completed_count`, whose windows are not read."""
        schema = self.preprocessor.schema
        window_size = min(_MAX_WINDOW_ROW_COUNT, _MAX_WINDOW_VALUE_COUNT // schema.columns)
        skipped_count = completed_count * batch_size
        remainder = torch.empty(0, schema.columns)
        windows = iterate_windows(self.group_bounds, window_size, seed, epoch, rank, process_count)
        for window_index, indices in enumerate(windows):
            if skipped_count >= len(indices):
                skipped_count -= len(indices)
                continue
            frames = self.source.iterate_frames(indices + self.skipped_indices.searchsorted(indices, "right"))
            values = concatenate_batches(map(self._encode_rows, frames), len(indices))
            random = np.random.default_rng([seed, epoch, rank, window_index + 1])
            order, skipped_count = self._shuffle_rows(values, random)[skipped_count:], 0
            for batch_indices in np.split(order, range(batch_size - len(remainder), len(order), batch_size)):
                remainder = torch.cat([remainder, torch.from_numpy(values[batch_indices])])
                if len(remainder) == batch_size:
                    yield EncodedTable(remainder, schema)
                    remainder = torch.empty(0, schema.columns)
            del values  # Otherwise two windows are in memory while the next one is read.
        if len(remainder):
            yield EncodedTable(remainder, schema)
