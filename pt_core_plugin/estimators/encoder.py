"""The scikit-learn transformer that maps rows to pretrained embeddings."""

from collections.abc import Hashable, Mapping
from typing import Any, Self

import numpy as np
import pandas as pd
from pytorch_tabular import TabularModel
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from pt_core_plugin.config_utils import rollback_on_error
from pt_core_plugin.data.frames import FrameSubset, Source, is_source, to_pandas
from pt_core_plugin.data.sources import SourceTable
from pt_core_plugin.ensemble.representations import run_network
from pt_core_plugin.estimators.active_learning import sample_candidates, select_informative_rows
from pt_core_plugin.estimators.base import INPUT_STATE, RandomState, TableEstimator, TableLike
from pt_core_plugin.estimators.pretraining import prepare_pretraining
from pt_core_plugin.integration.conversion import wrap_pretext_objective
from pt_core_plugin.methods.anomalies import compute_cell_scores, compute_row_scores
from pt_core_plugin.methods.cell_model import CellModel, require_denoising
from pt_core_plugin.methods.imputation import impute_frame
from pt_core_plugin.ops.busy_waiting import limit_busy_waiting
from pt_core_plugin.ops.threads import count_work, select_threads
from pt_core_plugin.preprocessing.column_types import validate_column_types
from pt_core_plugin.state import stored
from pt_core_plugin.training.dataset import Dataset


@stored(
    "self_supervised_encoder", **INPUT_STATE, preprocessor="_preprocessor", objective="_objective", history="_history"
)
class SelfSupervisedEncoder(ClassNamePrefixFeaturesOutMixin, TransformerMixin, TableEstimator):
    """Pretrains an encoder without labels, and transforms rows to its embeddings.

    It also fills missing values, and scores suspect cells and rows.

    Args:
        pretraining: A self-supervised config. The default is `VIMEConfig()`.
        column_types: The types of columns by name, which override the inferred types.
        effort: A factor on the number of training steps.
        random_state: The seed of all randomness.
        accelerator: The training device: `"auto"`, `"cpu"` or `"gpu"`.
        progress: Whether progress bars are shown on a terminal or in a notebook.

    Attributes:
        column_types_: The type of each column, or the reason why it is ignored.
    """

    def __init__(
        self,
        pretraining: Any = None,
        *,
        column_types: Mapping[Hashable, str] | None = None,
        effort: float = 1.0,
        random_state: RandomState = None,
        accelerator: str = "auto",
        progress: bool = True,
    ) -> None:
        self.pretraining = pretraining
        self.column_types = column_types
        self.effort = effort
        self.random_state = random_state
        self.accelerator = accelerator
        self.progress = progress

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags

    @limit_busy_waiting()
    def fit(self, X: TableLike | Source, y: object = None) -> Self:
        """Pretrains the encoder on the rows of `X`, and returns the estimator. `y` is ignored.

        Of a Parquet file or directory, or a pyarrow dataset, it uses a random sample of up to 500,000 rows.
        """
        with rollback_on_error(self):
            if is_source(X):
                X = SourceTable(X, name="X").sample(self._draw_seed())
            frame, trainer = self._validate_table(X, is_fitting=True), self._make_trainer()
            column_types = validate_column_types(self.column_types, self._column_names)
            self._preprocessor, rows, self._objective, job = prepare_pretraining(
                frame, self.pretraining, column_types, trainer
            )
            self._history = trainer.fit(self._objective, rows, Dataset(rows), job)
            if self._objective.method.is_denoising:
                CellModel(self._objective, self._preprocessor, self.progress).fit_head(rows, self.effort)
            self.column_types_ = self._preprocessor.column_types[self._column_names]
        return self

    @property
    def model_(self) -> TabularModel:
        """A new pretrained `TabularModel` with this encoder's weights."""
        check_is_fitted(self)
        return wrap_pretext_objective(self._objective, self._preprocessor, self._history)

    @property
    def _n_features_out(self) -> int:
        return self._objective.encoder.output_dim

    def _embed(self, frame: pd.DataFrame) -> np.ndarray:
        encoder = self._objective.encoder
        with select_threads(count_work(encoder, len(frame))):
            return run_network(encoder, self._preprocessor.transform([FrameSubset.from_frame(frame)]))

    def transform(self, X: TableLike | Source) -> np.ndarray:
        """Returns the float32 embeddings of the rows of `X`, of shape (row_count, embedding_dim)."""
        return self._map_table(X, self._embed)

    def rows_to_label(self, X: TableLike, n: int) -> np.ndarray:
        """Returns the positions of `n` representative and diverse rows of `X`, which are good ones to label first."""
        frame = self._validate_table(X)
        positions = sample_candidates(np.arange(len(frame)), n)
        return positions[select_informative_rows(self._embed(frame.take(positions)), np.ones(len(positions)), n)]

    def impute_missing(self, X: TableLike) -> pd.DataFrame | np.ndarray:
        """Fills the missing numbers, dates, durations and categories. Free text and ignored columns stay as they are.

        Args:
            X: Rows with the columns of `fit`.

        Returns:
            A pandas copy of a frame, with its index, dtypes and observed values. An array gives an array.
        """
        table = to_pandas(X)
        filled = impute_frame(self._make_cell_model("impute_missing"), self._validate_table(table))
        return (
            filled.set_axis(table.columns, axis=1, copy=False) if isinstance(table, pd.DataFrame) else filled.to_numpy()
        )

    def score_cells(self, X: TableLike) -> pd.DataFrame:
        """Scores how unlikely each value is, given the rest of its row.

        Args:
            X: Rows with the columns of `fit`.

        Returns:
            A frame with the index of `X` and one score for each input column. Higher is more suspect. A missing value
            and an ignored column have 0.
        """
        table = to_pandas(X)
        model, frame = self._make_cell_model("score_cells"), self._validate_table(table)
        labels = table.columns if isinstance(table, pd.DataFrame) else range(frame.shape[1])
        return compute_cell_scores(model, frame).rename(columns=dict(zip(frame, labels, strict=True)), copy=False)

    def score_samples(self, X: TableLike) -> np.ndarray:
        """Returns a score for each row of `X`, of shape (row_count,). Lower is more abnormal, as in scikit-learn."""
        return compute_row_scores(self._make_cell_model("score_samples"), self._validate_table(X))

    def _make_cell_model(self, action: str) -> CellModel:
        check_is_fitted(self)
        require_denoising(self._objective, action)
        return CellModel(self._objective, self._preprocessor, self.progress)
