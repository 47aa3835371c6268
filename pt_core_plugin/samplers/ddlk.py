"""Deep Direct Likelihood Knockoffs (Sudarshan, Tansey and Ranganath, 2020), the CORE paper's sampler."""

import torch
from torch import Generator, Tensor, nn

from pt_core_plugin.data.table import EncodedTable, Schema
from pt_core_plugin.samplers.base import Sampler
from pt_core_plugin.samplers.early_stopping import train_with_early_stopping
from pt_core_plugin.samplers.gaussian import compute_knockoff_distribution, estimate_shrunk_covariance
from pt_core_plugin.samplers.marginals import QUANTILE_COUNT, search_quantiles
from pt_core_plugin.samplers.mixtures import AutoregressiveMixture

ENTROPY_WEIGHT = 0.1
_TEMPERATURE = 0.5
# Near a sharp peak of the density, one value's gradient would dominate the batch's. Divided by the batch size.
_MAX_VALUE_GRADIENT = 4.0


class DDLKSampler(Sampler):
    """Fits a density p(x), then a generator q(k | x) whose pairs (x, k) stay as likely under an adversarial swap.

    The mixtures need continuous data, so each column is transformed by a strictly increasing map, with ties broken at
    random. Swapping commutes with that map, so knockoffs of the transformed columns are knockoffs of the originals.
    """

    name = "ddlk"
    max_columns = 128
    scale: Tensor  # (column_count, QUANTILE_COUNT): the transformed value of each quantile
    cuts: Tensor  # (column_count, QUANTILE_COUNT - 1): the quantiles of the generator's samples

    def __init__(self, schema: Schema) -> None:
        super().__init__(schema)
        self.density = AutoregressiveMixture(schema.columns, context_dim=0)
        self.knockoffs = AutoregressiveMixture(schema.columns, context_dim=schema.columns)
        self.swap_logits = nn.Parameter(torch.zeros(schema.columns, 1))
        self.register_buffer("scale", torch.zeros_like(self.marginals.table))
        self.register_buffer("cuts", torch.zeros_like(self.marginals.table[:, 1:]))

    def _fit(self, rows: EncodedTable, generator: Generator, progress: bool) -> None:
        self.scale = self._build_scale()
        data = self.transform_rows(rows, generator).t().contiguous()
        covariance = estimate_shrunk_covariance(data)
        self.density.initialize_from_gaussian(covariance[:, :0], covariance, generator)
        self.knockoffs.initialize_from_gaussian(*compute_knockoff_distribution(covariance), generator)
        train_with_early_stopping(
            lambda x, _: -self.density.compute_log_density(x.t(), x.t()[:0]).mean(),
            list(self.density.parameters()),
            data,
            generator,
            max_steps=2000,
            max_epochs=80,
            learning_rate=5e-3,
            description="Fitting DDLK's density",
            progress=progress,
        )
        self.density.requires_grad_(False)
        train_with_early_stopping(
            self.compute_generator_loss,
            [*self.knockoffs.parameters(), self.swap_logits],
            data,
            generator,
            max_steps=1000,
            max_epochs=40,
            learning_rate=6e-3,
            description="Fitting DDLK's generator",
            progress=progress,
            compute_validation_loss=self._compute_uniform_swap_loss,
        )
        # Mapping samples back through their own quantiles preserves the marginal distributions even if the fit is poor.
        row_indices = torch.arange(16 * QUANTILE_COUNT, device=data.device) % len(data)
        samples = torch.cat(
            [self.knockoffs.sample(data[chunk].t(), generator) for chunk in row_indices.split(QUANTILE_COUNT)], dim=1
        )
        self.cuts = samples.sort(dim=1).values[:, 16::16].contiguous()

    def _build_scale(self) -> Tensor:
        """Adds normal scores, which shorten tails and separate ties, to z-scores, which keep modes apart."""
        table = self.marginals.table.nan_to_num(neginf=torch.nan)
        centered = table - table.nanmean(1, keepdim=True)
        values = (centered / centered.square().nanmean(1, keepdim=True).sqrt().clamp(min=1e-20)).clamp(-4, 4)
        minimum = values.nan_to_num(0).amin(1, keepdim=True)
        scale = (
            torch.where(values.isnan(), minimum - 1, values)
            + torch.special.ndtri(self.marginals.compute_quantile_levels()) / 2
        )
        return (scale - scale.mean(1, keepdim=True)) / scale.std(1, keepdim=True)

    def transform_rows(self, rows: EncodedTable, generator: Generator) -> Tensor:
        """Returns the transformed values that the networks model, of shape (column_count, row_count)."""
        return self.scale.gather(1, self.marginals.sample_quantile_index(rows.values, generator))

    def compute_objective(self, x: Tensor, k: Tensor, log_q: Tensor, swap_mask: Tensor) -> Tensor:
        """E[(1 + lambda) log q(k | x) - log p(u) - log q(v | u)], where (u, v) is (x, k) after the swap.

        The paper's term log p(x) is left out, because neither the generator nor the swap can change it. `x`, its
        knockoff `k` and `swap_mask` have shape (column_count, row_count), and `log_q` has shape (row_count,).
        """
        u, v = torch.lerp(x, k, swap_mask), torch.lerp(k, x, swap_mask)
        log_p = self.density.compute_log_density(u, u[:0])
        return ((1 + ENTROPY_WEIGHT) * log_q - log_p - self.knockoffs.compute_log_density(v, u)).mean()

    def compute_generator_loss(self, batch: Tensor, generator: Generator) -> Tensor:
        """Returns the objective of a (row_count, column_count) batch, with a reversed gradient for `swap_logits`."""
        x = batch.t()
        noise = torch.rand(x.shape, generator=generator, device=x.device).logit(1e-6)
        # Bounded logits keep every swap possible, so the generator continues to train on all of them.
        soft_mask = torch.sigmoid((2 * self.swap_logits.tanh() + noise) / _TEMPERATURE)
        swap_mask = (soft_mask > 0.5) + (soft_mask.detach() - soft_mask)
        k, log_q = self.knockoffs.rsample(x, generator, max_gradient=_MAX_VALUE_GRADIENT / len(batch))
        return self.compute_objective(x, k, log_q, swap_mask)

    def _compute_uniform_swap_loss(self, batch: Tensor, generator: Generator) -> Tensor:
        x = batch.t()
        k = self.knockoffs.sample(x, generator)
        swap_mask = torch.rand(x.shape, generator=generator, device=x.device).round()
        return self.compute_objective(x, k, self.knockoffs.compute_log_density(k, x), swap_mask)

    def sample(self, rows: EncodedTable, generator: Generator) -> EncodedTable:
        samples = self.knockoffs.sample(self.transform_rows(rows, generator), generator)
        return rows.like(self.marginals.get_quantiles(search_quantiles(self.cuts, samples)).t())
