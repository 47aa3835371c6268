"""The conversion between a network's z-scores and the units of regression targets."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from pt_core_plugin.data.targets import TargetMetadata


class TargetScaler(nn.Module):
    """Holds the statistics of `TargetMetadata` as buffers, so that they are saved and exported with a network.

    Args:
        target_count: The number of targets.
        dtype: The dtype of values in the targets' units. z-scores are float32.
        has_floor: Whether predictions are clipped to `floor`.
    """

    mean: Tensor
    std: Tensor
    floor: Tensor

    def __init__(self, target_count: int, dtype: torch.dtype = torch.float32, has_floor: bool = False) -> None:
        super().__init__()
        self.has_floor = has_floor
        for name, value in {"mean": 0, "std": 1, "floor": 0}.items():
            self.register_buffer(name, torch.full((target_count,), value, dtype=dtype))

    def set_statistics(self, targets: Sequence[TargetMetadata]) -> None:
        for name, buffer in self.named_buffers():
            buffer.copy_(torch.tensor([getattr(target, name) for target in targets], dtype=buffer.dtype))

    def standardize(self, values: Tensor) -> Tensor:
        return ((values - self.mean) / self.std).float()

    def unstandardize(self, z_scores: Tensor) -> Tensor:
        return self.mean + self.std * z_scores.to(self.mean.dtype)

    def forward(self, z_scores: Tensor) -> Tensor:
        """Converts z-scores to predictions."""
        values = self.unstandardize(z_scores)
        return torch.maximum(values, self.floor) if self.has_floor else values
