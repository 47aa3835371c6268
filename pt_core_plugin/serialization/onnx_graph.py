"""The scaling and the network as one module from raw numbers to predictions, using only ONNX operations."""

import datetime

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from pt_core_plugin.preprocessing.derived.category_profiles import CategoryProfiles
from pt_core_plugin.preprocessing.derived.date_cycles import DateCycles
from pt_core_plugin.preprocessing.extrapolation import Extrapolator, apply_trends
from pt_core_plugin.preprocessing.preprocessor import TabularPreprocessor
from pt_core_plugin.preprocessing.scaling import LINEAR_RANGE

_DAY_SECONDS = 86_400
_DATE_RANGE = np.array(["0002", "2262"], "datetime64[s]").astype(float)  # outside it, `is_sentinel_year` is true
_TRANSITION_DAYS = range(-50_000, 106_000)  # since 1970: from before the first time zone to pandas' last year


def _find_utc_offsets(zone: str | datetime.tzinfo) -> np.ndarray:
    """Return the Unix start time and the seconds of each UTC offset of `zone`, of shape (2, count)."""

    def get_offsets(seconds: np.ndarray) -> np.ndarray:
        local_times = pd.to_datetime(seconds, unit="s", utc=True).tz_convert(zone).tz_localize(None)
        return local_times.as_unit("s").asi8 - seconds

    days = np.array(_TRANSITION_DAYS, np.int64) * _DAY_SECONDS
    before = days[:-1][np.diff(get_offsets(days)) != 0]
    for step in 2 ** np.arange(_DAY_SECONDS.bit_length())[::-1]:  # Bisect for the last second of each offset.
        before = before + step * (get_offsets(before + step) == get_offsets(before))
    starts = np.append(days[0], before + 1)
    return np.stack([starts, get_offsets(starts)]).astype(float)


def _search_sorted(points: Tensor, values: Tensor, start: Tensor, depth: int) -> Tensor:
    """Return the last index among the `2**depth` sorted points from `start` that is <= each value, or `start`."""
    index = torch.zeros_like(values, dtype=torch.long) + start
    for step in 2 ** np.arange(depth)[::-1]:
        index = index + int(step) * (points[index + int(step)] <= values).long()
    return index


def _pad_tables(tables: list[np.ndarray]) -> tuple[Tensor, Tensor, Tensor, int]:
    """Concatenate one (2, length) table per column for `_search_sorted`: points, values, starts and depth."""
    depth = max(table.shape[1] for table in tables).bit_length()
    length = 2**depth + 1
    padded = [np.pad(table, [(0, 0), (0, length - table.shape[1])], "edge") for table in tables]
    points, values = torch.from_numpy(np.concatenate(padded, axis=1))
    return points, values, torch.arange(len(tables)) * length, depth


class RawGraph(nn.Module):
    """Applies `Scaling.transform`, the network and, for a classifier, softmax. `continuous` is float64."""

    def __init__(
        self,
        network: nn.Module,
        preprocessor: TabularPreprocessor,
        extrapolators: list[Extrapolator],
        *,
        is_classifier: bool,
    ) -> None:
        super().__init__()
        self.network, self.scaling, self.is_classifier = network, preprocessor.scaling, is_classifier
        self.extrapolators, self.preprocessor = extrapolators, preprocessor
        self.masks_sentinels = [
            getattr(preprocessor.column_formats.get(name), "masks_sentinels", False) for name in preprocessor.continuous
        ]
        zones = [
            getattr(preprocessor.column_formats.get(name), "zone", None) or "UTC" for name in preprocessor.continuous
        ]
        self.utc_offsets = [np.zeros((2, 1)) if zone == "UTC" else _find_utc_offsets(zone) for zone in zones]

    def forward(self, categorical: Tensor, continuous: Tensor) -> tuple[Tensor, ...]:
        if any(self.masks_sentinels):
            first, end = torch.from_numpy(_DATE_RANGE)
            is_sentinel = torch.tensor(self.masks_sentinels) & ((continuous < first) | (continuous >= end))
            continuous = continuous.masked_fill(is_sentinel, torch.nan)
        if any(table[1].any() for table in self.utc_offsets):  # The model reads local time in the training zone.
            times, offsets, starts, depth = _pad_tables(self.utc_offsets)
            continuous = continuous + offsets[_search_sorted(times, continuous, starts, depth)]
        unscaled = continuous
        if continuous.shape[1] and self.scaling.moments is not None:
            mean, scale = torch.from_numpy(self.scaling.moments)
            scores = (continuous - mean) * scale
            excess = (scores.abs() - LINEAR_RANGE).clamp(min=0)
            continuous = self._compute_quantile_scores(scores + scores.sign() * (excess.log1p() - excess))
        derived = self._compute_derived_features(categorical, unscaled)
        batch = {"categorical": categorical, "continuous": torch.cat([continuous.float(), *derived], dim=1)}
        if self.extrapolators:
            columns = [unscaled[:, extrapolator.column_indices] for extrapolator in self.extrapolators]
            batch["continuous"], batch["trend"] = apply_trends(self.extrapolators, batch["continuous"], columns)
        outputs = self.network(batch)["logits"]
        return (outputs.softmax(1), outputs.argmax(1)) if self.is_classifier else (outputs,)

    def _compute_derived_features(self, categorical: Tensor, unscaled: Tensor) -> list[Tensor]:
        blocks = []
        for features in self.preprocessor.derived_features:
            if isinstance(features, DateCycles):
                column_index = self.preprocessor.continuous.index(features.column)
                blocks.append(features.transform_seconds(unscaled[:, column_index]))
            elif isinstance(features, CategoryProfiles):
                column_index = self.preprocessor.categorical.index(features.column)
                blocks.append(features.transform_indices(categorical[:, column_index]))
        return blocks

    def _compute_quantile_scores(self, scores: Tensor) -> Tensor:
        """Apply `np.interp` to each column. Binary search keeps memory independent of the breakpoint count."""
        tables = [
            self.scaling.quantile_breakpoints.get(index, np.zeros((2, 1))) for index in range(int(scores.shape[1]))
        ]
        points, quantile_scores, starts, depth = _pad_tables(tables)
        index = _search_sorted(points, scores, starts, depth)
        width = (points[index + 1] - points[index]).clamp(min=1e-300)
        fraction = ((scores - points[index]) / width).clamp(0, 1)
        interpolated = quantile_scores[index] + fraction * (quantile_scores[index + 1] - quantile_scores[index])
        is_identity = torch.tensor([table.shape[1] == 1 for table in tables])
        return torch.where(is_identity | scores.isnan(), scores, interpolated)
