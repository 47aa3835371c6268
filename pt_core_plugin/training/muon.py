"""The Muon optimizer (Jordan and others, 2024). `torch.optim.Muon` needs torch 2.9, and computes in bfloat16."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn, optim

_MOMENTUM = 0.9
_NEWTON_SCHULZ_COEFFICIENTS, _NEWTON_SCHULZ_STEP_COUNT = (3.4445, -4.775, 2.0315), 4


class Muon(optim.Optimizer):
    """Gradient descent with orthogonalized momentum, for matrices. A short run converges further than with AdamW."""

    def __init__(self, parameters: Iterable[nn.Parameter], learning_rate: float) -> None:
        super().__init__(parameters, {"lr": learning_rate})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                momentum = self.state[parameter].setdefault("momentum", torch.zeros_like(parameter))
                momentum.lerp_(parameter.grad, 1 - _MOMENTUM)
                parameter.sub_(_orthogonalize(momentum), alpha=group["lr"])


def _orthogonalize(matrix: Tensor) -> Tensor:
    """Returns a matrix with the singular vectors of `matrix`, and with singular values near 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalize(matrix.T).T
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    matrix = matrix / matrix.norm().clamp(min=1e-12)
    for _ in range(_NEWTON_SCHULZ_STEP_COUNT):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), matrix, beta=linear)
    return matrix
