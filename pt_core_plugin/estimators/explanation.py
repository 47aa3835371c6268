"""Shapley values of a predictor's input columns, estimated by Captum from random permutations of the columns."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from tqdm.auto import tqdm

from pt_core_plugin.data.batching import concatenate_batches
from pt_core_plugin.data.frames import FrameSubset
from pt_core_plugin.data.table import EncodedTable
from pt_core_plugin.data.targets import TargetMetadata
from pt_core_plugin.ensemble.stacking import StackedEnsemble
from pt_core_plugin.preprocessing.extrapolation import Extrapolator
from pt_core_plugin.preprocessing.labels import encode_classes
from pt_core_plugin.preprocessing.preprocessor import TabularPreprocessor
from pt_core_plugin.state import stored

_QUANTILE_COUNT = 128
_MAX_BACKGROUND_ROW_COUNT = 2000
_BATCH_SIZE = 4096


@stored("explanation_background", "quantiles", "mean_predictions")
@dataclass
class Background:
    """The marginal distributions of the training rows. Each input column is sorted separately, so no row remains.

    Attributes:
        quantiles: Evenly spaced quantiles of each encoded input column, of shape (feature_count, quantile_count).
        mean_predictions: The mean prediction for the training rows, of shape (output_dim,).
    """

    quantiles: np.ndarray
    mean_predictions: np.ndarray


@dataclass
class Explainer:
    """A predictor as a function of a feature matrix, in which input columns are replaced without parsing them again.

    The matrix has the preprocessor's features, followed by the unscaled columns that the extrapolator reads.
    """

    preprocessor: TabularPreprocessor
    ensemble: StackedEnsemble
    extrapolator: Extrapolator
    target: TargetMetadata
    postprocess: Callable[[np.ndarray], np.ndarray]
    progress: bool

    def __post_init__(self) -> None:
        self.extrapolator = self.extrapolator if self.extrapolator.has_trend else Extrapolator.make_empty()
        self.schema = self.preprocessor.schema
        names = self.preprocessor.names
        names = names + [names[index] for index in self.extrapolator.column_indices]
        input_columns = pd.Series(names).map(self.preprocessor.feature_to_input_column)
        self.feature_to_column_index, self.columns = pd.factorize(input_columns)

    def fit_background(self, frame: pd.DataFrame) -> Background:
        """Summarizes a random sample of the training rows."""
        positions = np.random.default_rng(0).permutation(len(frame))[:_MAX_BACKGROUND_ROW_COUNT]
        values = self._encode_rows(FrameSubset(frame, np.sort(positions)), is_training=True)
        quantiles = np.empty((values.shape[1], _QUANTILE_COUNT))
        for features in self._list_feature_blocks():
            order = np.lexsort(values[:, features[::-1]].T)
            quantiles[features] = values[np.ix_(_select_evenly(order, _QUANTILE_COUNT), features)].T
        return Background(quantiles, self._predict_values(values).mean(0))

    def explain_rows(
        self, frame: pd.DataFrame, target: object, background: Background | pd.DataFrame, permutation_count: int
    ) -> pd.DataFrame:
        """Returns the Shapley values of the rows of `frame`. The predictors' `explain` documents the arguments."""
        output_indices = self._find_output_indices(target, len(frame))
        random = np.random.default_rng(0)
        if isinstance(background, Background):
            baselines, means = self._draw_baselines(background, permutation_count, random), background.mean_predictions
        else:
            most_common_index = int(np.bincount(output_indices).argmax())
            baselines, means = self._select_baselines(background, permutation_count, most_common_index)
        ranks = random.permuted(np.tile(np.arange(len(self.columns)), (permutation_count, 1)), axis=1)

        def explain_batches() -> Iterator[np.ndarray]:
            batch_size, start = max(1, _BATCH_SIZE // permutation_count), 0
            for values in self._encode_chunks(frame, "Explaining", batch_size):
                indices = output_indices[start : start + len(values)]
                totals = self._predict_values(values)[np.arange(len(values)), indices] - means[indices]
                yield _average_contributions(self._sample_contributions(values, indices, baselines, ranks), totals)
                start += len(values)

        result = pd.DataFrame(concatenate_batches(explain_batches(), len(frame)), frame.index, self.columns)
        self._describe_outputs(result, np.unique(output_indices), means)
        return result

    def _list_feature_blocks(self) -> list[np.ndarray]:
        """Returns the indices of each input column's features. A text's are separate, or they would identify it."""
        blocks = []
        for index, column in enumerate(self.columns):
            features = np.flatnonzero(self.feature_to_column_index == index)
            blocks += list(features[:, None]) if column in self.preprocessor.text_columns else [features]
        return blocks

    def _encode_rows(self, subset: FrameSubset, *, is_training: bool = False) -> np.ndarray:
        features = self.preprocessor.transform([subset], is_training=is_training).values
        return np.hstack([features, self.extrapolator.read_columns(subset, self.preprocessor)], dtype=float)

    def _encode_chunks(self, frame: pd.DataFrame, description: str, batch_size: int) -> Iterator[np.ndarray]:
        """Yields the feature matrix of `frame` in batches, and shows the progress."""
        with tqdm(desc=description, total=len(frame), unit="row", disable=None if self.progress else True) as bar:
            for start in range(0, len(frame), _BATCH_SIZE):
                values = self._encode_rows(FrameSubset.from_frame(frame.iloc[start : start + _BATCH_SIZE]))
                for batch in np.split(values, range(batch_size, len(values), batch_size)):
                    yield batch
                    bar.update(len(batch))

    def _predict_values(self, values: np.ndarray) -> np.ndarray:
        """Returns probabilities or values in the target's unit, of shape (row_count, output_dim)."""
        features, unscaled = torch.from_numpy(values).tensor_split([self.schema.columns], dim=1)
        rows = EncodedTable(self.extrapolator.clip_values(features.float()), self.schema)
        outputs = self.ensemble.predict_raw(self.ensemble.transformer.transform(rows))
        offsets = self.extrapolator.compute_offsets(unscaled).numpy() / self.target.std
        return self.postprocess(outputs + offsets[:, None]).reshape(len(values), -1)

    def _find_output_indices(self, target: object, row_count: int) -> np.ndarray:
        classes = self.target.classes
        if target is None:
            return np.full(row_count, max(len(classes) - 1, 0))
        if not classes:
            raise ValueError(f"target={target!r} selects a class, but this is a regressor.")
        labels = pd.Series(target if pd.api.types.is_list_like(target) else [target] * row_count, name="target")
        if len(labels) != row_count:
            raise ValueError(f"target has {len(labels)} labels, but X has {row_count} rows.")
        return encode_classes(labels, classes)

    def _draw_baselines(self, background: Background, count: int, random: np.random.Generator) -> np.ndarray:
        """Returns a Latin hypercube sample of the marginal distributions."""
        baselines = _select_evenly(background.quantiles.T, count)
        for features in self._list_feature_blocks():
            baselines[:, features] = random.permutation(baselines[:, features])
        return baselines

    def _select_baselines(self, frame: pd.DataFrame, count: int, output_index: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns `count` rows of `frame`, stratified by one predicted output, and the mean predictions of all rows."""
        batches = map(self._predict_values, self._encode_chunks(frame, "Background", _BATCH_SIZE))
        predictions = concatenate_batches(batches, len(frame))
        selected = frame.take(_select_evenly(predictions[:, output_index].argsort(kind="stable"), count))
        return self._encode_rows(FrameSubset.from_frame(selected), is_training=True), predictions.mean(0)

    def _sample_contributions(
        self, values: np.ndarray, output_indices: np.ndarray, baselines: np.ndarray, ranks: np.ndarray
    ) -> np.ndarray:
        """Returns the marginal contributions, of shape (row_count, permutation_count, column_count).

        Args:
            values: The feature matrix of the rows.
            output_indices: The output to explain for each row.
            baselines: The row from which each permutation starts, of shape (permutation_count, feature_count).
            ranks: Each column's rank in each permutation, of shape (permutation_count, column_count).
        """
        from captum.attr import ShapleyValueSampling  # an optional dependency

        inputs = torch.from_numpy(values).repeat_interleave(len(baselines), dim=0)
        starts = torch.from_numpy(baselines).repeat(len(values), 1)
        is_different = (inputs != starts) & ~(inputs.isnan() & starts.isnan())
        outputs = torch.from_numpy(self._predict_values(baselines)).repeat(len(values), 1)
        was_present = torch.zeros_like(is_different)

        def predict_coalitions(mask: torch.Tensor) -> torch.Tensor:
            """Predicts the rows that changed since the last call. Captum's arithmetic on values would spread NaN."""
            is_present = mask > 0
            is_changed = ((is_present != was_present) & is_different).any(1)
            was_present.copy_(is_present)
            if is_changed.any():
                coalitions = torch.where(is_present, inputs, starts)[is_changed]
                outputs[is_changed] = torch.from_numpy(self._predict_values(coalitions.numpy()))
            return outputs.clone()

        sampler = ShapleyValueSampling(predict_coalitions)
        # Captum would draw one permutation for the whole batch. The feature mask gives each baseline its own.
        sampler.permutation_generator = lambda column_count, _: [list(range(column_count))]
        contributions = sampler.attribute(
            torch.ones(inputs.shape),
            target=torch.from_numpy(output_indices).repeat_interleave(len(baselines)).tolist(),
            feature_mask=torch.from_numpy(ranks[:, self.feature_to_column_index]).repeat(len(values), 1),
        )
        first_features = np.unique(self.feature_to_column_index, return_index=True)[1]
        return contributions.double().numpy()[:, first_features].reshape(len(values), len(baselines), -1)

    def _describe_outputs(self, result: pd.DataFrame, output_indices: np.ndarray, means: np.ndarray) -> None:
        """Records the explained class and the mean prediction in `result`."""
        classes = self.target.classes
        if len(output_indices) > 1:
            result.attrs["mean_prediction"] = dict(zip(classes, means.tolist(), strict=True))
            return
        result.attrs["mean_prediction"] = float(means[output_indices[0]])
        if classes:
            label = classes[output_indices[0]]
            result.attrs["target"] = label
            result.columns.name = f"{self.target.name}={label}" if len(classes) > 2 else None


def _select_evenly(values: np.ndarray, count: int) -> np.ndarray:
    """Returns the middle item of each of `count` equal parts of `values`."""
    return values[((np.arange(count) + 0.5) * len(values) / count).astype(int)]


def _average_contributions(contributions: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """Averages over the permutations, and makes each row add up to its total.

    The mean prediction of the baselines only approximates the background's. The columns share the remainder in
    proportion to their mean squared contributions, so a column without an effect keeps the value 0.
    """
    means, squares = contributions.mean(1), np.square(contributions).mean(1)
    squares[~squares.any(1)] = 1
    return means + (totals - means.sum(1))[:, None] * squares / squares.sum(1, keepdims=True)
