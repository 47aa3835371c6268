"""Self-supervised VIME (Yoon, Zhang, Jordon and van der Schaar, 2020)."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Generator, Tensor

from pt_core_plugin.config_utils import check_choice, check_number
from pt_core_plugin.data.table import EncodedTable, Schema
from pt_core_plugin.losses import (
    compute_masked_reconstruction_loss,
    compute_vime_mask_loss,
    compute_vime_reconstruction_loss,
)
from pt_core_plugin.methods.pretext import PretextConfig, PretextObjective


@dataclass
class VIMEConfig(PretextConfig):
    """An autoencoder that detects the corrupted values of a row and reconstructs the original values.

    Args:
        alpha: The weight of the reconstruction loss. The mask loss has weight 1.
        mask_probability: The probability that a value is corrupted.
        knockoffs: The source of replacement values. `None` uses the marginal distributions, as in the paper.
        mask_label: `"drawn"` predicts the sampled mask, as in the paper. `"changed"` predicts where the value
            changed, as its authors' code does.
        reconstruct: `"all"` scores all values, as in the paper. `"masked"` scores only the corrupted values, which
            cannot be copied from the input.
    """

    alpha: float = 2.0
    mask_probability: float = 0.3
    knockoffs: Any = None
    mask_label: str = "changed"
    reconstruct: str = "masked"
    is_row_wise = True
    is_denoising = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("alpha", self.alpha)
        check_number("mask_probability", self.mask_probability, 0, 1, exclude_min=True)
        check_choice("mask_label", self.mask_label, ["drawn", "changed"])
        check_choice("reconstruct", self.reconstruct, ["all", "masked"])

    def weights(self) -> dict[str, float]:
        return {"reconstruction": self.alpha}

    def decoder_size(self, schema: Schema) -> int:
        return schema.width + schema.columns

    def losses(self, model: PretextObjective, rows: EncodedTable, generator: Generator) -> dict[str, Tensor]:
        corrupted, mask = model.corrupt(rows, self.mask_probability, generator)
        output, mask_logits = model.reconstruct(corrupted).split([rows.schema.width, rows.schema.columns], dim=1)
        if self.reconstruct == "masked":
            reconstruction = compute_masked_reconstruction_loss(output, rows, mask) / (
                self.mask_probability * rows.schema.columns
            )
        else:
            reconstruction = compute_vime_reconstruction_loss(output, rows)
        mask_loss = compute_vime_mask_loss(mask_logits, self._get_mask_target(rows, corrupted, mask))
        return {"reconstruction": reconstruction, "mask": mask_loss}

    def constant_output(self, model: PretextObjective, rows: EncodedTable) -> Tensor:
        corrupted, mask = model.corrupt(rows, self.mask_probability, Generator(rows.device).manual_seed(0))
        mask_frequencies = self._get_mask_target(rows, corrupted, mask).float().mean(0)
        return torch.cat([super().constant_output(model, rows), mask_frequencies.logit(1e-6)])

    def _get_mask_target(self, rows: EncodedTable, corrupted: EncodedTable, mask: Tensor) -> Tensor:
        return corrupted.find_changed_values(rows) if self.mask_label == "changed" else mask
