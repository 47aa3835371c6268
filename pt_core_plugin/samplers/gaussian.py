"""Second-order knockoffs on normal scores: a Gaussian copula."""

import torch
from sklearn.covariance import ledoit_wolf_shrinkage
from torch import Generator, Tensor
from torch.nn import functional as F

from pt_core_plugin.data.table import EncodedTable, Schema
from pt_core_plugin.samplers.base import Sampler
from pt_core_plugin.samplers.marginals import QUANTILE_COUNT


def estimate_shrunk_covariance(scores: Tensor) -> Tensor:
    """Returns the Ledoit-Wolf covariance of standardized `scores`, of shape (row_count, column_count).

    The result is on the CPU, and is positive definite whatever the rank of `scores`.
    """
    scores = scores.cpu()
    estimate = ledoit_wolf_shrinkage(scores.numpy(), assume_centered=True) if len(scores) > 2 else 1.0
    shrinkage = min(max(float(estimate), 1e-4), 1.0)
    covariance = (scores.t() @ scores).double() / len(scores)
    return (1 - shrinkage) * covariance + shrinkage * torch.eye(len(covariance))


def solve_maximum_entropy_s(covariance: Tensor) -> Tensor:
    """Returns the vector s that maximizes log det(2 covariance - diag(s)) + sum(log s), by Newton's method."""

    def compute_entropy(s: Tensor) -> float:
        """Returns the objective, or -inf if `s` is infeasible."""
        factor, failed = torch.linalg.cholesky_ex(2 * covariance - s.diag())
        return -torch.inf if failed or s.min() <= 0 else float(2 * factor.diag().log().sum() + s.log().sum())

    # A feasible initial value: the largest multiple of the residual variances with diag(s) <= covariance.
    residual_variances = 1 / covariance.inverse().diag()
    s = residual_variances * torch.linalg.eigvalsh(covariance / residual_variances.outer(residual_variances).sqrt())[0]
    for _ in range(100):
        inverse = (2 * covariance - s.diag()).inverse()
        gradient = 1 / s - inverse.diag()
        step = torch.linalg.solve(inverse.square() + s.pow(-2).diag(), gradient)
        if gradient @ step < 1e-6 * len(s):  # The squared Newton decrement.
            break
        current_entropy = compute_entropy(s)
        while compute_entropy(s + step) < current_entropy:  # Backtracking line search.
            step /= 2
        s = s + step
    return s


def compute_knockoff_distribution(covariance: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the matrix A and the covariance C for which N(A x, C) is a knockoff of x ~ N(0, `covariance`)."""
    s_matrix = solve_maximum_entropy_s(covariance).diag()
    scaled_precision = s_matrix @ covariance.inverse()
    return torch.eye(len(s_matrix)) - scaled_precision, 2 * s_matrix - scaled_precision @ s_matrix


class GaussianSampler(Sampler):
    """Gaussian copula knockoffs. They are exact for Gaussian dependence, and model no other kind.

    Attributes:
        mean_map: The matrix that maps a row's normal scores to the conditional mean of its knockoff's scores.
        noise_map: The Cholesky factor of their conditional covariance.
    """

    name = "gaussian"
    max_columns = 2048
    mean_map: Tensor
    noise_map: Tensor

    def __init__(self, schema: Schema) -> None:
        super().__init__(schema)
        self.register_buffer("mean_map", torch.zeros(schema.columns, schema.columns))
        self.register_buffer("noise_map", torch.zeros(schema.columns, schema.columns))

    def _sample_normal_scores(self, values: Tensor, generator: Generator) -> Tensor:
        """Maps each column of `values` to standard normal scores by rank, and breaks ties at random."""
        indices = self.marginals.sample_quantile_index(values, generator)
        return torch.special.ndtri(self.marginals.compute_quantile_levels())[indices].t()

    def _fit(self, rows: EncodedTable, generator: Generator, progress: bool) -> None:
        scores = torch.cat([self._sample_normal_scores(chunk, generator) for chunk in rows.values.split(2048)])
        mean_map, covariance = compute_knockoff_distribution(estimate_shrunk_covariance(scores))
        self.mean_map.copy_(mean_map)
        self.noise_map.copy_(torch.linalg.cholesky(covariance))

    def sample(self, rows: EncodedTable, generator: Generator) -> EncodedTable:
        noise = torch.randn(rows.values.shape, generator=generator, device=rows.device)
        scores = self._sample_normal_scores(rows.values, generator)
        scores = F.linear(scores, self.mean_map) + F.linear(noise, self.noise_map)
        quantile_indices = (torch.special.ndtr(scores.t()) * QUANTILE_COUNT).long().clamp_(max=QUANTILE_COUNT - 1)
        return rows.like(self.marginals.get_quantiles(quantile_indices).t())
