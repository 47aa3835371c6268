"""The context encoder of the CORE paper's appendix B.1."""

from dataclasses import dataclass

from torch import Generator, Tensor

from pt_core_plugin.config_utils import check_number
from pt_core_plugin.corruption import sample_mask
from pt_core_plugin.data.table import EncodedTable
from pt_core_plugin.losses import compute_masked_reconstruction_loss
from pt_core_plugin.methods.pretext import PretextConfig, PretextObjective


@dataclass
class ContextEncoderConfig(PretextConfig):
    """An autoencoder that reconstructs values which were set to 0: a scaled column's center, or its first category.

    Args:
        mask_probability: The probability that a value is masked.
    """

    mask_probability: float = 0.3
    is_row_wise = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("mask_probability", self.mask_probability, 0, 1, exclude_min=True)

    def losses(self, model: PretextObjective, rows: EncodedTable, generator: Generator) -> dict[str, Tensor]:
        mask = sample_mask(rows, self.mask_probability, generator)
        output = model.reconstruct(rows.like(rows.values.masked_fill(mask, 0)))
        return {"reconstruction": compute_masked_reconstruction_loss(output, rows, mask)}
