"""Stored classes that replace the parts of a predictor which cannot be converted from an earlier format."""

import hashlib
from typing import NoReturn, Self, TypeVar

import numpy as np
import pandas as pd
import torch
from pytorch_tabular import TabularModel
from scipy.special import log_softmax, logsumexp

from pt_core_plugin.data.frames import FrameSubset
from pt_core_plugin.preprocessing.preprocessor import TabularPreprocessor
from pt_core_plugin.serialization.migrations.legacy_objects import build_stored_object
from pt_core_plugin.state import State, stored

T = TypeVar("T")
_DIGEST_ROW_COUNT = 1000


@stored("format_2_labeled_rows", "row_count", "digest", "positions")
class Format2LabeledRows:
    """Replaces `LabeledRows`. Format 2 stored positions in the table of `fit`, and a digest of some of its rows."""

    row_count: int
    digest: str
    positions: np.ndarray

    def find_candidates(self, frame: pd.DataFrame, preprocessor: TabularPreprocessor, min_count: int) -> np.ndarray:
        if len(frame) <= self.row_count - len(self.positions):  # Format 2 defined such a table as candidates only.
            return np.arange(len(frame))
        sample = FrameSubset.from_frame(frame.iloc[: self.row_count : self.row_count // _DIGEST_ROW_COUNT + 1])
        values = preprocessor.transform([sample], is_training=True).values.nan_to_num()
        if hashlib.sha256(values.numpy().tobytes()).hexdigest() != self.digest:
            raise ValueError(
                "This estimator was saved in format 2, so rows_to_label finds the labeled rows only if X starts with "
                "the unchanged table of fit. Pass such a table, or call fit again."
            )
        return np.setdiff1d(np.arange(len(frame)), self.positions)


@stored("format_1_placeholder")
class Format1Placeholder:
    """Replaces the components that format 1 lacks. Prediction passes through it, and any other use raises an error."""

    def get_state(self) -> State:
        return {}

    @classmethod
    def from_state(cls, state: State) -> Self:
        return cls()

    @property
    def preprocessor(self) -> Self:
        return self

    def transform(self, subsets: T) -> T:
        """Returns the raw rows, because each model of a `Format1Ensemble` has its own preprocessor."""
        return subsets

    def wrap_network(self, model: TabularModel, target: object) -> TabularModel:
        return model

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise ValueError(
            "This estimator was saved in format 1, which lacks the data for predict_interval, rows_to_label and "
            "distill. Call fit again to use them."
        )


@stored("format_1_ensemble", "models", "temperatures", "weights")
class Format1Ensemble:
    """Replaces `StackedEnsemble`. It averages the probabilities or z-scores of several models.

    Attributes:
        models: The models by name.
        temperatures: The softmax temperature of each model by name. It is `None` in regression.
        weights: The weight of each model, of shape (model_count,).
    """

    models: dict[str, TabularModel]
    temperatures: dict[str, float | None]
    weights: np.ndarray
    transformer = Format1Placeholder()

    @property
    def learners(self) -> dict[str, object]:
        """The learners from which the estimator builds `models_`."""
        return {name: build_stored_object("fine_tuning_learner", network=model) for name, model in self.models.items()}

    def predict_raw(self, subsets: list[FrameSubset]) -> np.ndarray:
        """Returns log-probabilities or z-scores, of shape (row_count, output_dim)."""
        frame = pd.concat([subset.frame.take(subset.positions) for subset in subsets])
        outputs = np.stack([_predict_outputs(model, frame) for model in self.models.values()])
        if None in self.temperatures.values():
            return np.tensordot(self.weights, outputs, 1)
        temperatures = np.array([self.temperatures[name] for name in self.models])
        log_probabilities = log_softmax(outputs / temperatures[:, None, None], axis=2)
        return logsumexp(log_probabilities, axis=0, b=self.weights[:, None, None])


@torch.no_grad()
def _predict_outputs(model: TabularModel, frame: pd.DataFrame) -> np.ndarray:
    outputs = []
    for batch in model.datamodule.prepare_inference_dataloader(frame):
        category_indices = batch["categorical"].clamp(min=0)  # Format 1 encoded an unseen category as the first one.
        outputs.append(model.model.eval()(batch | {"categorical": category_indices})["logits"])
    return torch.cat(outputs).double().numpy()
