"""Imputation and anomaly scores as methods of a pretrained `TabularModel`.

Their head is fitted on first use, or before the model loses its training rows, so pretraining does not pay for it.
"""

from functools import wraps
from pathlib import Path

import numpy as np
import pandas as pd
from pytorch_tabular import TabularModel

from pt_core_plugin.data.frames import validate_frame
from pt_core_plugin.integration import saving
from pt_core_plugin.integration.arguments import require_model
from pt_core_plugin.methods.anomalies import compute_cell_scores, compute_row_scores
from pt_core_plugin.methods.cell_model import CellModel, require_denoising
from pt_core_plugin.methods.imputation import impute_frame


def impute_missing(model: TabularModel, X: pd.DataFrame) -> pd.DataFrame:
    """Returns a copy of `X` with its index, dtypes and observed values, and with the missing values filled.

    Free text, ignored columns and columns that are no features stay as they are.
    """
    return impute_frame(*_prepare_call(model, X, "impute_missing"))


def score_cells(model: TabularModel, X: pd.DataFrame) -> pd.DataFrame:
    """Returns a score for each row and feature column of `X`. Higher is more suspect, and a missing value has 0."""
    return compute_cell_scores(*_prepare_call(model, X, "score_cells"))


def score_samples(model: TabularModel, X: pd.DataFrame) -> np.ndarray:
    """Returns a score for each row of `X`, of shape (row_count,). Lower is more abnormal, as in scikit-learn."""
    return compute_row_scores(*_prepare_call(model, X, "score_samples"))


@wraps(saving.save_model)
def save_model(model: TabularModel, dir: str | Path, inference_only: bool = False) -> None:
    if inference_only:
        _fit_head_if_supported(model)
    saving.save_model(model, dir, inference_only)


@wraps(saving.inference_only_copy)
def inference_only_copy(model: TabularModel) -> TabularModel:
    _fit_head_if_supported(model)
    return saving.inference_only_copy(model)


def _prepare_call(model: TabularModel, X: pd.DataFrame, action: str) -> tuple[CellModel, pd.DataFrame]:
    if model.config.task != "ssl":
        raise ValueError(f"{action} needs a pretrained model. One that predicts labels has no decoder.")
    require_model(model, action)
    require_denoising(model.model.objective, action)
    frame = validate_frame(X, model.datamodule.preprocessor.input_columns, "X")
    return _make_cell_model(model), frame


def _fit_head_if_supported(model: TabularModel) -> None:
    if model.has_model and model.config.task == "ssl" and model.model.objective.method.is_denoising:
        _make_cell_model(model)


def _make_cell_model(model: TabularModel) -> CellModel:
    objective, datamodule = model.model.eval().objective, model.datamodule
    cell_model = CellModel(objective, datamodule.preprocessor, progress=model.config.progress_bar != "none")
    if objective.cell_head is None and datamodule.table is not None:
        cell_model.fit_head(datamodule.table)
    return cell_model
