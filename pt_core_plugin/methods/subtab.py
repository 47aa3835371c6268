"""SubTab (Ucar, Hajiramezanali and Edwards, 2021). A subset is the row with all other columns set to missing."""

from dataclasses import dataclass
from itertools import combinations
from typing import Any

import torch
from torch import Generator, Tensor, nn
from torch.nn import functional as F

from pt_core_plugin.config_utils import check_number
from pt_core_plugin.data.table import EncodedTable, Schema
from pt_core_plugin.losses import compute_info_nce, compute_reconstruction_loss
from pt_core_plugin.methods.pretext import PretextConfig, PretextObjective
from pt_core_plugin.nn.decoder import build_projection_head


def compute_subset_contrastive_loss(projections: Tensor, temperature: float) -> Tensor:
    """Returns the mean symmetric InfoNCE loss of all subset pairs. The shape is (row_count, subset_count, dim)."""
    pairs = combinations(projections.unbind(1), 2)
    return torch.stack([compute_info_nce(first, second, temperature, symmetric=True) for first, second in pairs]).mean()


def compute_subset_distance_loss(projections: Tensor) -> Tensor:
    """Returns the squared distance between the normalized projections of a row's subsets, averaged over pairs."""
    # The mean squared distance of two of k points is twice their unbiased variance.
    return 2 * F.normalize(projections, dim=2).var(1).sum(1).mean()


@dataclass
class SubTabConfig(PretextConfig):
    """An autoencoder that reconstructs the whole row from each of several overlapping subsets of its columns.

    Args:
        mask_probability: The probability that a value is corrupted before the subsets are taken.
        contrast: The weight of the contrastive loss between a row's subsets.
        distance: The weight of the distance loss between a row's subsets.
        temperature: The temperature of the contrastive loss.
        knockoffs: The source of replacement values. The default is each column's marginal distribution.
    """

    subsets: int = 4
    mask_probability: float = 0.15
    contrast: float = 0.0
    distance: float = 0.0
    temperature: float = 0.1
    knockoffs: Any = None
    is_denoising = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("subsets", self.subsets, 2, integer=True)
        check_number("mask_probability", self.mask_probability, 0, 1)
        check_number("contrast", self.contrast)
        check_number("distance", self.distance)
        check_number("temperature", self.temperature, exclude_min=True)

    def weights(self) -> dict[str, float]:
        return {"contrast": self.contrast, "distance": self.distance}

    def build_heads(self, code_size: int, schema: Schema) -> dict[str, nn.Module]:
        return {"projection": build_projection_head(code_size)} if self.contrast or self.distance else {}

    def losses(self, model: PretextObjective, rows: EncodedTable, generator: Generator) -> dict[str, Tensor]:
        corrupted, _ = model.corrupt(rows, self.mask_probability, generator)
        embeddings = model.encoder.encode_subsets(model.encoder.embed(corrupted.to_batch()))
        targets = rows.like(rows.values.repeat_interleave(self.subsets, dim=0))
        losses = {"reconstruction": compute_reconstruction_loss(model.decoder(embeddings), targets)}
        if model.heads:
            projections = model.heads["projection"](embeddings).view(len(rows), self.subsets, -1)
            losses["distance"] = compute_subset_distance_loss(projections)
            if self.contrast:
                losses["contrast"] = compute_subset_contrastive_loss(projections, self.temperature)
        return losses

    def trivial_losses(self, trivial: PretextObjective, rows: EncodedTable, generator: Generator) -> dict[str, Tensor]:
        """Constant embeddings have distance 0, so the baseline is the distance of orthogonal unit vectors."""
        losses = super().trivial_losses(trivial, rows, generator)
        return losses | {"distance": torch.tensor(2.0)} if "distance" in losses else losses
