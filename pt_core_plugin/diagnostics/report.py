"""A report on whether a pretrained model has learned its pretext task."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import torch
from pytorch_tabular import TabularModel
from scipy.stats import entropy
from sklearn.decomposition import PCA
from torch import Tensor

from pt_core_plugin.data.frames import validate_frame
from pt_core_plugin.data.table import EncodedTable
from pt_core_plugin.diagnostics import plots
from pt_core_plugin.integration.pretext_model import PretextModel
from pt_core_plugin.methods.pretext import PretextObjective
from pt_core_plugin.ops.busy_waiting import limit_busy_waiting

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MIN_ROWS, _MAX_ROWS = 10, 2000
_MAX_COMPONENTS = 256
_MIN_SPREAD = 1e-3
_MAX_RECOVERED_ERROR_RATIO = 0.95


@dataclass(repr=False)
class PretrainingReport:
    """The evaluation of a pretrained model on a DataFrame. Print it, or call `plot`.

    Attributes:
        losses: For each loss term, the `model`'s value, the `trivial` baseline's, and their `ratio`, which should be
            well below 1. The method defines the baseline, which usually predicts a constant.
        columns: Each column's reconstruction error on uncorrupted rows, divided by that of a constant prediction.
            Empty for a method without a decoder.
        effective_rank: The exponential of the entropy of the embeddings' normalized singular values.
        spread: The embeddings' standard deviation divided by their root mean square.
        history: The losses of every epoch.
        projection: The first two principal components of the embeddings, indexed by row position in the frame.
    """

    losses: pd.DataFrame
    columns: pd.Series
    effective_rank: float
    spread: float
    history: pd.DataFrame
    projection: pd.DataFrame
    _color_values: pd.Series | None

    @property
    def collapsed(self) -> bool:
        """Whether the embeddings are nearly constant, or no column can be reconstructed from them."""
        return bool(self.spread < _MIN_SPREAD or self.columns.min() >= _MAX_RECOVERED_ERROR_RATIO)

    def __repr__(self) -> str:
        status = (
            "have collapsed: lower alpha or learning_rate, or train longer" if self.collapsed else "have not collapsed"
        )
        statistics = f"Effective rank {self.effective_rank:.1f}, spread {self.spread:.2g}."
        return f"{self.losses.round(3)}\nThe embeddings {status}. {statistics}"

    def plot(self) -> "Figure":
        """Plots the loss curves, the column errors and the projected embeddings. Requires the `plot` extra."""
        return plots.plot_pretraining(
            self.history, self.losses["trivial"], self.columns, self.projection.to_numpy(), self._color_values
        )


@limit_busy_waiting()
def pretraining_report(model: TabularModel, frame: pd.DataFrame, *, color_by: Hashable = None) -> PretrainingReport:
    """Evaluates a pretrained model on up to 2,000 rows.

    Args:
        model: A model on which `pretrain` has run.
        frame: At least 10 rows, preferably ones that the model was not trained on.
        color_by: A column of `frame`, such as a label, that colors the plotted embeddings.

    Returns:
        The losses, reconstruction errors and embedding statistics.
    """
    if not isinstance(getattr(model, "model", None), PretextModel):
        raise ValueError("pretraining_report needs a model on which `pretrain` has run, not a fine-tuned one.")
    frame = validate_frame(frame, [] if color_by is None else [color_by], "The frame")
    if len(frame) < _MIN_ROWS:
        raise ValueError(f"pretraining_report needs at least {_MIN_ROWS} rows, got {len(frame)}.")
    row_indices = np.sort(np.random.default_rng(0).choice(len(frame), min(len(frame), _MAX_ROWS), replace=False))
    frame, network = frame.take(row_indices), model.model.eval().objective
    rows = model.datamodule.prepare_inference_dataloader(frame).dataset.rows.to(model.model.device)
    batches = rows.split(model.config.batch_size)
    baseline = network.make_baseline_model(rows)
    losses = _compute_mean_losses(network.method.losses, network, batches)
    baseline_losses = _compute_mean_losses(network.method.trivial_losses, baseline, batches)
    errors, baseline_errors = _compute_column_errors(network, batches), _compute_column_errors(baseline, batches)
    error_ratios = torch.where(baseline_errors > 1e-6, errors / baseline_errors, torch.nan).tolist()
    network.corruption_source.release_device_memory()

    embeddings = model.embed(frame).to_numpy(float)
    spread = float(np.sqrt(embeddings.var(0).sum() / max(np.mean(embeddings**2, axis=0).sum(), 1e-30)))
    effective_rank, projection = _analyze_spectrum(embeddings) if spread > 1e-9 else (0.0, np.zeros((len(frame), 2)))
    return PretrainingReport(
        losses=pd.DataFrame({"model": losses, "trivial": baseline_losses, "ratio": losses / baseline_losses}),
        columns=pd.Series(
            error_ratios, model.datamodule.preprocessor.names[: len(error_ratios)], float, "error over a constant's"
        ),
        effective_rank=effective_rank,
        spread=spread,
        history=pd.DataFrame(model.model.history),
        projection=pd.DataFrame(projection, row_indices),
        _color_values=None if color_by is None else frame[color_by],
    )


@torch.no_grad()
def _compute_mean_losses(
    compute_losses: Callable[..., dict[str, Tensor]], network: PretextObjective, batches: list[EncodedTable]
) -> pd.Series:
    generator = torch.Generator(batches[0].device).manual_seed(0)
    batch_losses = pd.DataFrame([compute_losses(network, rows, generator) for rows in batches], dtype=object).map(float)
    return batch_losses.apply(np.average, weights=list(map(len, batches)))


@torch.no_grad()
def _compute_column_errors(network: PretextObjective, batches: list[EncodedTable]) -> Tensor:
    """Returns each column's mean reconstruction error, or an empty tensor for a method without a decoder."""
    batch_errors = [errors for rows in batches if (errors := network.method.column_errors(network, rows)) is not None]
    return torch.cat(batch_errors).mean(0) if batch_errors else torch.zeros(0)


def _analyze_spectrum(embeddings: np.ndarray) -> tuple[float, np.ndarray]:
    """Returns the effective rank, and the projection on the first two principal components."""
    pca = PCA(min(*embeddings.shape, _MAX_COMPONENTS), random_state=0).set_output(transform="default")
    components = np.pad(pca.fit_transform(embeddings), [(0, 0), (0, 1)])
    return float(np.exp(entropy(pca.singular_values_))), components[:, :2]
