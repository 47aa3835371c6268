"""The bins that the conditional sampler predicts, and the layer that learns their logits."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pt_core_plugin.samplers.marginals import EmpiricalMarginals


def assign_bins(column: Tensor, bin_count: int) -> Tensor:
    """Returns the bin index of each value of a sorted `column`, for at most `bin_count` bins of about equal mass.

    Frequent values and the missing value get bins of their own.
    """
    values, value_indices, counts = column.unique_consecutive(return_inverse=True, return_counts=True)
    if len(values) <= bin_count:
        return value_indices
    mass = counts.masked_fill(values.isinf(), len(column)).double()
    for _ in range(20):
        mass = mass.clamp(max=2 * mass.sum() / bin_count)
    return ((mass.cumsum(0) - mass / 2) / mass.sum() * bin_count).long()[value_indices]


class BinLayer(nn.Module):
    """A linear layer from a context vector to the bin logits of all columns, parameterized to learn from few rows.

    The logits are initialized to the marginal distributions. The bins of a continuous column share three basis
    functions, which control its location, its scale and its probability of being missing. Each bin also has weights
    of its own, multiplied by a learned scale that starts small.

    Args:
        marginals: The fitted marginal distributions.
        bin_indices: The bin of each quantile, of shape (column_count, QUANTILE_COUNT).
        continuous_count: The number of continuous columns.
        shape: The shape of the effective weight, (column_count, input_dim, bin_count).
        per_bin_input_dim: The number of leading inputs that the per-bin weights apply to.
        basis_lr_factor: The learning-rate multiplier of the basis functions' scales.
    """

    def __init__(
        self,
        marginals: EmpiricalMarginals,
        bin_indices: Tensor,
        continuous_count: int,
        shape: torch.Size,
        per_bin_input_dim: int,
        basis_lr_factor: float,
    ) -> None:
        super().__init__()
        column_count, input_dim, bin_count = shape
        midranks = marginals.compute_midranks()
        self.basis_lr_factor = basis_lr_factor
        zeros = midranks.new_zeros(column_count, bin_count)
        self.bin_size = zeros.scatter_add(1, bin_indices, torch.ones_like(midranks))

        def average_by_bin(values: Tensor) -> Tensor:
            return zeros.scatter_add(1, bin_indices, values) / self.bin_size.clamp(min=1)

        is_missing = average_by_bin(marginals.table.isinf().to(zeros.dtype))
        centers = average_by_bin(torch.special.ndtri(midranks)) * (1 - is_missing)
        self.basis = torch.stack([centers, centers.square() / 2, is_missing], dim=2)
        self.basis[continuous_count:] = 0
        self.marginal_logits = self.bin_size.log().clamp(min=-1e9)
        self.weight = nn.Parameter(zeros.new_zeros(column_count, bin_count, per_bin_input_dim))
        self.bias = nn.Parameter(zeros.clone())
        self.log_weight_scale = nn.Parameter(zeros.new_zeros(column_count, 1, 1))
        self.log_weight_scale.data[:continuous_count] = -2
        self.basis_weight = nn.Parameter(zeros.new_zeros(column_count, 3, input_dim))
        self.basis_bias = nn.Parameter(zeros.new_zeros(column_count, 3, 1))
        self.log_basis_scale = nn.Parameter(zeros.new_zeros(column_count, 1, 3))

    def forward(self) -> tuple[Tensor, Tensor]:
        """Returns the effective weight, of shape (column_count, input_dim, bin_count), and the effective bias."""
        basis = self.basis * (self.basis_lr_factor * self.log_basis_scale).exp()
        padding = (0, self.basis_weight.shape[2] - self.weight.shape[2])
        per_bin_weight = F.pad(self.weight * self.log_weight_scale.exp(), padding)
        bias = self.marginal_logits + self.bias + (basis @ self.basis_bias)[..., 0]
        return torch.baddbmm(per_bin_weight, basis, self.basis_weight).mT, bias
