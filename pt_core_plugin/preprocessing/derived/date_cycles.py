"""The daily, weekly, monthly and yearly cycles of a date column, from operations that ONNX supports."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pt_core_plugin.preprocessing.base import DerivedFeatures
from pt_core_plugin.preprocessing.parsing import ColumnFormat, parse_numbers
from pt_core_plugin.state import stored

_SECONDS_PER_DAY, _DAYS_PER_WEEK, _DAYS_PER_YEAR, _MAX_DAYS_PER_MONTH = 86_400, 7, 365.2425, 31
_EPOCH_WEEKDAY = 3  # 1970-01-01 was a Thursday, and Monday is 0.
_DAYS_BEFORE_EPOCH = 719_468  # since 0000-03-01
_DAYS_PER_400_YEARS, _DAYS_PER_4_YEARS, _DAYS_PER_5_MONTHS = 146_097, 1461, 153
# Each cycle's period, and the spacing of values from which the cycle is not resolved, both in days.
_CYCLES = {
    "time_of_day": (1, math.inf),
    "weekday": (_DAYS_PER_WEEK, 28),
    "day_of_month": (_DAYS_PER_YEAR / 12, 28),
    "time_of_year": (_DAYS_PER_YEAR, 365),
}
_SINUSOIDAL_CYCLES = ("time_of_day", "weekday", "time_of_year")
_MIN_PERIOD_COUNT = 1.5
_MAX_MODE_FRACTION = 0.99
_RANGE_QUANTILES = (0.005, 0.995)


@stored("date_cycles", "column", "column_format", "cycles")
@dataclass
class DateCycles(DerivedFeatures):
    """The phase of each cycle in local time, and its sine and cosine. A missing date gives zeros."""

    column: Hashable
    column_format: ColumnFormat
    cycles: list[str]

    @classmethod
    def fit(cls, columns: Sequence[pd.Series], column_format: ColumnFormat) -> "DateCycles":
        """Selects the cycles that repeat within the column's range, and within which its values vary."""
        features = cls(columns[0].name, column_format, [])
        seconds = torch.cat([features._parse_seconds(values) for values in columns])
        seconds = seconds[~seconds.isnan()]
        distinct_seconds = seconds.unique()
        if len(distinct_seconds) < 2:
            return features
        range_days = np.ptp(np.quantile(seconds.numpy(), _RANGE_QUANTILES)) / _SECONDS_PER_DAY
        spacing_days = distinct_seconds.diff().min() / _SECONDS_PER_DAY
        for cycle, (period_days, max_spacing_days) in _CYCLES.items():
            _, phase_counts = _compute_phase(seconds, cycle).unique(return_counts=True)
            is_varying = phase_counts.max() < _MAX_MODE_FRACTION * len(seconds)
            if is_varying and spacing_days < max_spacing_days and range_days >= _MIN_PERIOD_COUNT * period_days:
                features.cycles.append(cycle)
        return features

    @property
    def part_names(self) -> list[str]:
        sinusoidal_cycles = [cycle for cycle in self.cycles if cycle in _SINUSOIDAL_CYCLES]
        return [*self.cycles, *(f"{cycle}_{function}" for cycle in sinusoidal_cycles for function in ("sin", "cos"))]

    def transform(self, values: pd.Series, encoded: np.ndarray) -> np.ndarray:
        return self.transform_seconds(self._parse_seconds(values)).numpy()

    def transform_seconds(self, seconds: Tensor) -> Tensor:
        """Maps float64 seconds since 1970, of shape (row_count,), to features of shape (row_count, len(names))."""
        phases = {cycle: _compute_phase(seconds, cycle).float() for cycle in self.cycles}
        features = [(phase - 0.5) * math.sqrt(12) for phase in phases.values()]  # A uniform phase gets variance 1.
        for cycle, phase in phases.items():
            if cycle in _SINUSOIDAL_CYCLES:
                features += [torch.sin(math.tau * phase), torch.cos(math.tau * phase)]
        return torch.stack(features, dim=1).masked_fill(seconds.isnan()[:, None], 0)

    def _parse_seconds(self, values: pd.Series) -> Tensor:
        return torch.from_numpy(parse_numbers(values.to_frame(), {self.column: self.column_format})[:, 0])


def _compute_phase(seconds: Tensor, cycle: str) -> Tensor:
    """Returns the elapsed fraction of the cycle, from 0 to 1."""
    if cycle == "time_of_day":
        return _compute_remainder(seconds, _SECONDS_PER_DAY) / _SECONDS_PER_DAY
    days = torch.floor(seconds / _SECONDS_PER_DAY)
    if cycle == "weekday":
        return (_compute_remainder(days + _EPOCH_WEEKDAY, _DAYS_PER_WEEK) + 0.5) / _DAYS_PER_WEEK
    if cycle == "day_of_month":
        return (_count_days_since_month_start(days) + 0.5) / _MAX_DAYS_PER_MONTH
    return _compute_remainder(days + 0.5, _DAYS_PER_YEAR) / _DAYS_PER_YEAR


def _count_days_since_month_start(days: Tensor) -> Tensor:
    """Uses Gregorian years that start in March, in which the leap day is last and month lengths repeat every 5."""
    day_of_century = torch.floor(_compute_remainder(4 * (days + _DAYS_BEFORE_EPOCH) + 3, _DAYS_PER_400_YEARS) / 4)
    day_of_year = torch.floor(_compute_remainder(4 * day_of_century + 3, _DAYS_PER_4_YEARS) / 4)
    return torch.floor(_compute_remainder(5 * day_of_year + 2, _DAYS_PER_5_MONTHS) / 5)


def _compute_remainder(values: Tensor, divisor: float) -> Tensor:
    """ONNX's floating-point `Mod` has the sign of the dividend, which is wrong for dates before 1970."""
    divisor_tensor = torch.tensor(divisor, dtype=torch.float64)  # The exporter would round a float to float32.
    return values - divisor_tensor * torch.floor(values / divisor_tensor)
