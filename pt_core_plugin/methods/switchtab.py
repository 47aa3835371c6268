"""SwitchTab (Wu and others, 2024)."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Generator, Tensor, nn

from pt_core_plugin.config_utils import check_number
from pt_core_plugin.data.table import EncodedTable, Schema
from pt_core_plugin.losses import compute_reconstruction_loss
from pt_core_plugin.methods.pretext import PretextConfig, PretextObjective


def switch_mutual_parts(projections: Tensor) -> Tensor:
    """Replaces each row's mutual part, the first half of its projection, with that of the previous row."""
    mutual, salient = projections.tensor_split(2, dim=1)
    return torch.cat([mutual.roll(1, dims=0), salient], dim=1)


@dataclass
class SwitchTabConfig(PretextConfig):
    """An autoencoder that splits an embedding into a mutual part and a salient part.

    A row is reconstructed from its salient part, once with its own mutual part and once with another row's.

    Args:
        mask_probability: The probability that a value is corrupted.
        knockoffs: The source of replacement values. `None` uses the marginal distributions, as in the paper.
    """

    mask_probability: float = 0.3
    knockoffs: Any = None
    is_denoising = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("mask_probability", self.mask_probability, 0, 1)

    def build_heads(self, code_size: int, schema: Schema) -> dict[str, nn.Module]:
        """The two projections are the halves of one layer."""
        return {"projections": nn.Sequential(nn.Linear(code_size, code_size), nn.Sigmoid())}

    def losses(self, model: PretextObjective, rows: EncodedTable, generator: Generator) -> dict[str, Tensor]:
        corrupted, _ = model.corrupt(rows, self.mask_probability, generator)
        projections = model.heads["projections"](model.encoder(corrupted))
        recovered, switched = model.decoder(torch.cat([projections, switch_mutual_parts(projections)])).chunk(2)
        return {
            "recovered": compute_reconstruction_loss(recovered, rows),
            "switched": compute_reconstruction_loss(switched, rows),
        }

    def denoise(self, model: PretextObjective, rows: EncodedTable) -> Tensor:
        return model.decoder(model.heads["projections"](model.encoder(rows)))
