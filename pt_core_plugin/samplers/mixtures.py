"""Autoregressive Gaussian mixtures, the networks of DDLK."""

import math

import torch
from torch import Generator, Tensor, nn
from torch.nn import functional as F

COMPONENT_COUNT = 5
_HIDDEN_DIM = 32
_LOG_SCALE_RANGE = (-5, 2)


def _compute_mixture_log_density(parameters: Tensor, values: Tensor) -> Tensor:
    """`parameters` has shape (..., 3 * COMPONENT_COUNT, row_count), and `values` has shape (..., row_count)."""
    logits, means, log_scales = parameters.chunk(3, dim=-2)
    log_scales = log_scales.clamp(*_LOG_SCALE_RANGE)
    z_scores = (values.unsqueeze(-2) - means) * (-log_scales).exp()
    terms = logits.log_softmax(-2) - log_scales - z_scores.square() / 2
    return terms.logsumexp(-2) - math.log(2 * math.pi) / 2


def _sample_mixture(logits: Tensor, means: Tensor, log_scales: Tensor, uniform: Tensor, normal: Tensor) -> Tensor:
    """Returns samples of shape (1, row_count). Overwrites the parameters, of shape (COMPONENT_COUNT, row_count)."""
    component = logits.softmax(0)[:-1].cumsum_(0).lt_(uniform).sum(0, keepdim=True).long()
    return means.addcmul_(log_scales.clamp_(*_LOG_SCALE_RANGE).exp_(), normal).gather(0, component)


def _compute_sample_gradient(parameters: Tensor, values: Tensor) -> Tensor:
    """Returns d value / d parameters by implicit reparameterization: -(d CDF / d parameters) / density."""
    logits, means, log_scales = parameters.chunk(3, dim=-2)
    weights, scales = logits.softmax(-2), log_scales.clamp(*_LOG_SCALE_RANGE).exp()
    z_scores = ((values.unsqueeze(-2) - means) / scales).clamp(-8, 8)
    component_densities = weights * (-z_scores.square() / 2).exp() / (scales * math.sqrt(2 * math.pi))
    density = component_densities.sum(-2, keepdim=True) + 1e-12
    cdfs = torch.special.ndtr(z_scores)
    logit_gradient = (weights * ((weights * cdfs).sum(-2, keepdim=True) - cdfs) / density).clamp(-10, 10)
    mean_gradient = component_densities / density
    is_unclamped = log_scales == log_scales.clamp(*_LOG_SCALE_RANGE)
    return torch.cat([logit_gradient, mean_gradient, mean_gradient * z_scores * scales * is_unclamped], dim=-2)


class AutoregressiveMixture(nn.Module):
    """A density of `column_count` values given `context_dim` others, with one mixture density network per column.

    The networks are stacked in masked weights, so one pass evaluates all columns. Each mean also has a linear term,
    initialized from a Gaussian fit. Values have shape (column_count, row_count), and contexts (context_dim, row_count).
    """

    input_mask: Tensor

    def __init__(self, column_count: int, context_dim: int) -> None:
        super().__init__()
        self.context_dim = context_dim
        input_dim = context_dim + column_count
        self.register_buffer("input_mask", torch.ones(column_count, input_dim).tril(context_dim - 1), persistent=False)
        self.slope = nn.Parameter(torch.zeros(column_count, input_dim))
        self.weights = nn.ParameterList(
            torch.zeros(column_count, size, fan_in)
            for size, fan_in in [
                (_HIDDEN_DIM, input_dim),
                (_HIDDEN_DIM, _HIDDEN_DIM),
                (3 * COMPONENT_COUNT, _HIDDEN_DIM),
            ]
        )
        self.biases = nn.ParameterList(
            torch.zeros(column_count, size, 1) for size in [_HIDDEN_DIM, _HIDDEN_DIM, 3 * COMPONENT_COUNT]
        )

    @torch.no_grad()
    def initialize_from_gaussian(self, mean_map: Tensor, covariance: Tensor, generator: Generator) -> None:
        """Initializes the density close to N(`mean_map` @ context, `covariance`)."""
        factor = torch.linalg.cholesky(covariance)
        whitening = factor.diag()[:, None] * factor.inverse()
        self.slope.copy_(torch.cat([whitening @ mean_map, torch.eye(len(factor)) - whitening], dim=1))
        self.weights[0].normal_(generator=generator).div_(self.input_mask.sum(1).clamp(min=1).sqrt()[:, None, None])
        self.weights[1].normal_(std=_HIDDEN_DIM**-0.5, generator=generator)
        self.biases[0].normal_(std=0.5, generator=generator)
        _, means, log_scales = self.biases[2][..., 0].chunk(3, dim=1)
        means.copy_(factor.diag().outer(torch.linspace(-0.8, 0.8, COMPONENT_COUNT).double()))
        log_scales.copy_((0.82 * factor.diag()).log()[:, None])

    def _compute_activations(self, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the two hidden layers and the mixture parameters of every column."""
        weight = (self.weights[0] * self.input_mask[:, None]).flatten(0, 1)
        # `unflatten` comes last, because autograd would copy the whole layer for each in-place operation on a view.
        first_hidden = (
            F.linear(weight, inputs.t()).add_(self.biases[0].flatten(0, 1)).relu_().unflatten(0, (-1, _HIDDEN_DIM))
        )
        second_hidden = torch.baddbmm(self.biases[1], self.weights[1], first_hidden).relu_()
        return first_hidden, second_hidden, torch.baddbmm(self.biases[2], self.weights[2], second_hidden)

    def compute_log_density(self, values: Tensor, context: Tensor) -> Tensor:
        """Returns the log density of `values` given `context`, of shape (row_count,)."""
        inputs = torch.cat([context, values])
        return _compute_mixture_log_density(
            self._compute_activations(inputs)[2], values - (self.slope * self.input_mask) @ inputs
        ).sum(0)

    def sample(self, context: Tensor, generator: Generator) -> Tensor:
        """Returns one sample for each row of `context`, without gradients."""
        return self._sample_sequentially(context, generator).clone()  # Autograd cannot save an inference tensor.

    @torch.inference_mode()
    def _sample_sequentially(self, context: Tensor, generator: Generator) -> Tensor:
        """Samples the columns in order. Operator dispatch dominates the time, so the loop makes few calls.

        All columns reuse the same buffers, and each layer's input starts with a row of ones that applies its bias.
        """
        column_count, row_count = len(self.slope), context.shape[1]
        uniform = torch.rand(column_count, row_count, generator=generator, device=context.device)
        normal = torch.randn(column_count, row_count, generator=generator, device=context.device)
        inputs = F.pad(context, (0, 0, 1, column_count), value=1)
        first_hidden, second_hidden = inputs.new_ones(2, 1 + _HIDDEN_DIM, row_count)
        first_units, second_units, parameters = (
            first_hidden[1:],
            second_hidden[1:],
            inputs.new_empty(3 * COMPONENT_COUNT, row_count),
        )
        values, (logits, means, log_scales) = inputs[-column_count:], parameters.chunk(3)
        weights = (torch.cat(layer, dim=2) for layer in zip(self.biases, self.weights, strict=True))
        steps = zip(values[:, None], F.pad(self.slope, (1, 0))[:, None], *weights, uniform, normal, strict=True)
        for input_count, (value, slope, weight1, weight2, weight3, *noise) in enumerate(
            steps, start=1 + self.context_dim
        ):
            preceding = inputs[:input_count]
            torch.mm(weight1[:, :input_count], preceding, out=first_units).relu_()
            torch.mm(weight2, first_hidden, out=second_units).relu_()
            torch.mm(weight3, second_hidden, out=parameters)
            torch.addmm(
                _sample_mixture(logits, means, log_scales, *noise), slope[:, :input_count], preceding, out=value
            )
        return values

    def rsample(self, context: Tensor, generator: Generator, max_gradient: float = math.inf) -> tuple[Tensor, Tensor]:
        """Returns a differentiable sample for each row of `context`, and its log density.

        Each value depends on the weights directly, and through the preceding values. The direct effect takes one pass
        over all columns. The total effect solves a triangular system per row, so autograd skips the sampling loop.

        Args:
            context: The values to condition on, of shape (context_dim, row_count).
            generator: The source of randomness.
            max_gradient: The bound on the absolute gradient that any one value propagates to the weights.
        """
        samples = self.sample(context, generator)
        inputs = torch.cat([context, samples])
        first_hidden, second_hidden, parameters = self._compute_activations(inputs)
        linear_term = (self.slope * self.input_mask) @ inputs
        with torch.no_grad():
            sample_gradient = _compute_sample_gradient(parameters, samples - linear_term)
            hidden_gradient = torch.ops.aten.threshold_backward(self.weights[2].mT @ sample_gradient, second_hidden, 0)
            hidden_gradient = torch.ops.aten.threshold_backward(self.weights[1].mT @ hidden_gradient, first_hidden, 0)
            preceding = slice(self.context_dim, None)
            jacobian = self.weights[0][..., preceding].mT @ hidden_gradient + self.slope[:, preceding, None]
        direct_effect = (parameters * sample_gradient).sum(1) + linear_term
        direct_effect.register_hook(lambda gradient: gradient.clamp(-max_gradient, max_gradient))
        total_effect = torch.linalg.solve_triangular(
            -jacobian.permute(2, 0, 1),
            (direct_effect - direct_effect.detach()).t()[..., None],
            upper=False,
            unitriangular=True,
        )
        values = samples + total_effect[..., 0].t()
        return values, self.compute_log_density(values, context)
