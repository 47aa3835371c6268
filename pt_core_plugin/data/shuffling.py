"""The order in which an epoch reads a table that is larger than memory.

An epoch is a sequence of windows: sets of rows that are loaded together and shuffled in memory. Parquet has no random
access within a row group, so a window draws on row groups from all parts of the table. If only a few row groups would
fit in a window, the epoch makes several passes, and each pass takes a random fraction of every row group.
"""

import math
from collections.abc import Iterator

import numpy as np

_MIN_GROUPS_PER_WINDOW = 32
_MIN_GROUPS_PER_SHARD = 2
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


def iterate_windows(
    group_bounds: np.ndarray, window_size: int, seed: int, epoch: int, rank: int, process_count: int
) -> Iterator[np.ndarray]:
    """Yields the ascending row indices of each window of one process's shard.

    The shards have `ceil(row_count / process_count)` rows each, so they overlap in fewer than `process_count` rows.

    Args:
        group_bounds: The index of each row group's first row, followed by the number of rows.
        window_size: The approximate maximum number of rows of a window.
        seed, epoch: They determine the order.
        rank, process_count: The index of this process, and the number of processes.
    """
    random = np.random.default_rng([seed, epoch])
    row_count = int(group_bounds[-1])
    shard_size = math.ceil(row_count / process_count)
    if np.diff(group_bounds).max() * _MIN_GROUPS_PER_SHARD <= shard_size:
        first_index = min(rank * shard_size, row_count - shard_size)
        starts, sizes = _select_shard(group_bounds, first_index, shard_size, random)
        yield from _split_into_windows(starts, sizes, window_size, random)
    else:  # A process would see only one part of a sorted table, so it takes every n-th row of all row groups.
        bounds = np.append(-((rank - group_bounds[:-1]) // process_count), shard_size)
        for indices in _split_into_windows(bounds[:-1], np.diff(bounds), window_size, random):
            yield np.minimum(indices * process_count + rank, row_count - 1)


def _spread_indices(count: int, random: np.random.Generator) -> np.ndarray:
    """Returns a low-discrepancy permutation: any consecutive entries are spread evenly over `range(count)`."""
    return np.argsort((random.random() + _GOLDEN_RATIO * np.arange(count)) % 1)


def _select_shard(
    group_bounds: np.ndarray, first_index: int, shard_size: int, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Permutes the row groups, and returns the start and size of each one's overlap with a range of that order."""
    sizes = np.diff(group_bounds)
    order = _spread_indices(len(sizes), random)
    permuted_starts = (sizes[order].cumsum() - sizes[order])[np.argsort(order)]
    start_offsets = np.clip(first_index - permuted_starts, 0, sizes)
    stop_offsets = np.clip(first_index + shard_size - permuted_starts, 0, sizes)
    return group_bounds[:-1] + start_offsets, stop_offsets - start_offsets


def _split_into_windows(
    starts: np.ndarray, sizes: np.ndarray, window_size: int, random: np.random.Generator
) -> Iterator[np.ndarray]:
    """Partitions the rows of the ascending ranges with the given `starts` and `sizes`."""
    starts, sizes, row_count = starts[sizes > 0], sizes[sizes > 0], sizes.sum()
    pass_count = math.ceil(min(_MIN_GROUPS_PER_WINDOW * sizes.max(), row_count) / window_size)
    windows_per_pass = math.ceil(row_count / (pass_count * window_size))
    group_seeds = random.integers(2**63, size=len(sizes)).tolist()
    for pass_index in range(pass_count):
        order = _spread_indices(len(sizes), random)
        window_indices = (sizes[order].cumsum() - sizes[order]) * windows_per_pass // row_count
        for window_index in np.unique(window_indices):
            yield np.concatenate(
                [
                    starts[group] + _select_offsets(sizes[group], pass_index, pass_count, group_seeds[group])
                    for group in np.sort(order[window_indices == window_index])
                ]
            )


def _select_offsets(row_count: int, pass_index: int, pass_count: int, seed: int) -> np.ndarray:
    """Returns a random one of every `pass_count` consecutive rows. With one seed, the passes partition the rows."""
    block_starts = np.arange(0, row_count, pass_count)
    shifts = np.random.default_rng(seed).integers(pass_count, size=len(block_starts))
    offsets = block_starts + (shifts + pass_index) % pass_count
    return offsets[offsets < row_count]
