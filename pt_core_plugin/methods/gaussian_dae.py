"""The denoising autoencoder of the CORE paper's appendix B.1."""

from dataclasses import dataclass

import torch
from torch import Generator, Tensor

from pt_core_plugin.config_utils import check_number
from pt_core_plugin.data.table import EncodedTable
from pt_core_plugin.losses import compute_reconstruction_loss
from pt_core_plugin.methods.pretext import PretextConfig, PretextObjective


@dataclass
class GaussianDAEConfig(PretextConfig):
    """An autoencoder that removes Gaussian noise from the continuous columns.

    Args:
        noise_scale: The standard deviation of the noise, which is added to the scaled columns.
    """

    noise_scale: float = 0.3
    is_row_wise = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("noise_scale", self.noise_scale)

    def losses(self, model: PretextObjective, rows: EncodedTable, generator: Generator) -> dict[str, Tensor]:
        noise = torch.randn(rows.continuous.shape, generator=generator, device=rows.device)
        noisy = rows.like(rows.values.clone())
        noisy.continuous.add_(noise, alpha=self.noise_scale)
        return {"reconstruction": compute_reconstruction_loss(model.reconstruct(noisy), rows)}
