"""SCARF (Bahri, Jiang, Tay and Metzler, 2022)."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Generator, Tensor, nn

from pt_core_plugin.config_utils import check_number
from pt_core_plugin.data.table import EncodedTable, Schema
from pt_core_plugin.losses import compute_info_nce
from pt_core_plugin.methods.pretext import PretextConfig, PretextObjective
from pt_core_plugin.nn.decoder import build_projection_head


@dataclass
class SCARFConfig(PretextConfig):
    """A contrastive task: each row must identify its own corrupted view among those of the batch.

    Args:
        mask_probability: The probability that a value of a view is corrupted.
        temperature: The temperature of the InfoNCE loss.
        knockoffs: The source of replacement values. `None` uses the marginal distributions, as in the paper.
    """

    mask_probability: float = 0.6
    temperature: float = 1.0
    knockoffs: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("mask_probability", self.mask_probability, 0, 1, exclude_min=True)
        check_number("temperature", self.temperature, exclude_min=True)

    def decoder_size(self, schema: Schema) -> int:
        return 0

    def build_heads(self, code_size: int, schema: Schema) -> dict[str, nn.Module]:
        return {"projection": build_projection_head(code_size)}

    def losses(self, model: PretextObjective, rows: EncodedTable, generator: Generator) -> dict[str, Tensor]:
        views, _ = model.corrupt(rows, self.mask_probability, generator)
        embeddings = model.encoder(rows.like(torch.cat([rows.values, views.values])))
        row_projections, view_projections = model.heads["projection"](embeddings).chunk(2)
        return {"contrast": compute_info_nce(row_projections, view_projections, self.temperature)}
