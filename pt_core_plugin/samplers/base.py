"""The base class and the registry of the samplers."""

from abc import ABC, abstractmethod
from typing import ClassVar

import torch
from torch import Generator, Tensor, nn

from pt_core_plugin.data.table import EncodedTable, Schema
from pt_core_plugin.ops.allocator import raise_mmap_threshold
from pt_core_plugin.ops.busy_waiting import limit_busy_waiting
from pt_core_plugin.samplers.marginals import EmpiricalMarginals

SAMPLERS: dict[str, type["Sampler"]] = {}

_MAX_TRAINING_ROWS, _MAX_TRAINING_VALUES = 50_000, 16_000_000


def check_device(device: str, setting: str, sampler: str) -> None:
    """Raises `ValueError` if `device`, the value of the parameter called `setting`, resolves to Apple's MPS."""
    if device.startswith("mps") or (device == "gpu" and torch.backends.mps.is_available()):
        raise ValueError(
            f"{setting}={device!r} is Apple's MPS, which lacks operators that sampler={sampler!r} needs. Use 'cpu'."
        )


class Sampler(nn.Module, ABC):
    """A source of replacement values. A subclass that sets `name` is registered in `SAMPLERS`.

    The schema determines the shapes in the state dict, so `SAMPLERS[name](schema)` can load a fitted sampler's.
    A sampler uses only the generator that is passed in, never the global random state, and runs on the rows' device.
    """

    name: ClassVar[str]
    max_columns: ClassVar[float] = torch.inf

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            SAMPLERS[cls.name] = cls

    def __init__(self, schema: Schema) -> None:
        super().__init__()
        self.check_column_count(schema.columns)
        self.schema = schema
        self.marginals = EmpiricalMarginals(schema.columns)

    @classmethod
    def check_column_count(cls, column_count: int) -> None:
        """Raises `ValueError`, naming the alternatives, if `column_count` exceeds `max_columns`."""
        if column_count > cls.max_columns:
            alternatives = [repr(name) for name, sampler in SAMPLERS.items() if column_count <= sampler.max_columns]
            raise ValueError(
                f"sampler={cls.name!r} supports at most {cls.max_columns} columns, and the table has {column_count}. "
                f"Use {' or '.join(alternatives)}."
            )

    @limit_busy_waiting()
    def fit(self, rows: EncodedTable, generator: Generator, *, progress: bool = False) -> "Sampler":
        """Fits on a random subset of `rows`, of at most 50,000 rows and 16 million values, and returns the sampler."""
        rows = rows.subsample(min(_MAX_TRAINING_ROWS, _MAX_TRAINING_VALUES // self.schema.columns), generator)
        rows = rows.like(rows.values.float())
        self.to(rows.device).requires_grad_(True)
        raise_mmap_threshold()
        self.marginals.fit(rows.values)
        self._fit(rows, generator, progress)
        return self.requires_grad_(False)

    @abstractmethod
    def _fit(self, rows: EncodedTable, generator: Generator, progress: bool) -> None:
        """Fits on shuffled `rows`. The marginal distributions are already fitted."""

    @abstractmethod
    def sample(self, rows: EncodedTable, generator: Generator) -> EncodedTable:
        """Returns a knockoff of each row."""

    def swap(self, rows: EncodedTable, mask: Tensor, generator: Generator) -> EncodedTable:
        """Returns `rows` with replacement values where `mask`, of shape (row_count, column_count), is true."""
        return rows.like(torch.where(mask, self.sample(rows, generator).values, rows.values))

    def replace(self, rows: EncodedTable, columns: Tensor, generator: Generator) -> Tensor:
        """Samples values that each replace a single column of a row.

        Args:
            rows: The rows to condition on.
            columns: Column indices of shape (copy_count, row_count), or (copy_count, 1) if all rows share them.
            generator: The source of randomness.

        Returns:
            The replacement values, of shape (copy_count, row_count).
        """
        return self.sample(rows, generator).values.t().gather(0, columns.expand(-1, len(rows)))
