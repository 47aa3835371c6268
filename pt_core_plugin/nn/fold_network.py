"""The supervised network of one cross-validation fold: an encoder and a head."""

from collections.abc import Sequence

import numpy as np
import torch
from pytorch_tabular.models.common.heads import LinearHead
from sklearn.ensemble import ExtraTreesClassifier, ExtraTreesRegressor
from torch import Tensor, nn

from pt_core_plugin.data.table import EncodedTable
from pt_core_plugin.losses import INVERSE_TEMPERATURE
from pt_core_plugin.nn.encoder import Encoder
from pt_core_plugin.nn.layers import contains_train_mode_layers, disable_stochastic_layers, replace_layers

_MAX_FOREST_ROW_COUNT = 5000
_FOREST_SETTINGS = {"n_estimators": 40, "min_samples_leaf": 5}
_SPLIT_FEATURE_FRACTION, _MAX_SPLIT_FEATURE_COUNT = 0.3, 250
_MIN_RELATIVE_IMPORTANCE = 0.02
_MAX_FEATURE_GATE = 1.5
_BOUND_MARGIN = 1e-3  # as a fraction of the range


class FoldNetwork(nn.Module):
    """Maps rows to logits, or to z-scores in regression.

    Args:
        encoder: The encoder.
        head: The head, which maps embeddings to outputs.
        class_counts: The number of classes of each target. It is empty in regression.
        is_bounded: Whether regression outputs are limited to `bounds`.

    Attributes:
        bounds: The lowest and highest z-score of each target, of shape (2, target_count), or `None`.
        class_priors: The frequency of each class, which pseudo-labels must match.
        logit_adjustment: The offset of the pseudo-labels' logits that makes them match `class_priors`.
    """

    bounds: Tensor | None
    class_priors: Tensor
    logit_adjustment: Tensor

    def __init__(self, encoder: Encoder, head: LinearHead, class_counts: Sequence[int], is_bounded: bool) -> None:
        super().__init__()
        self.encoder, self.head, self.class_counts = encoder, head, list(class_counts)
        self.register_buffer("bounds", torch.zeros(2, head.layers[-1].out_features) if is_bounded else None)
        self.register_buffer("class_priors", torch.ones(sum(class_counts)))
        self.register_buffer("logit_adjustment", torch.zeros(sum(class_counts)))
        replace_layers(head)
        # A random output layer would send noisy gradients into a pretrained encoder during the first steps.
        nn.init.zeros_(head.layers[-1].weight)
        self.has_train_mode_layers = encoder.has_train_mode_layers or contains_train_mode_layers(head)

    def forward(self, rows: EncodedTable) -> Tensor:
        return self.apply_head(self.encoder(rows))

    def apply_head(self, embeddings: Tensor) -> Tensor:
        output = self.head(embeddings)
        return output if self.bounds is None else self.bounds[0].lerp(self.bounds[1], output.sigmoid().float())

    def invert_bounds(self, z_scores: Tensor) -> Tensor:
        """Returns the head outputs that give these z-scores. They are first clipped to the interior of `bounds`."""
        assert self.bounds is not None
        lower, upper = self.bounds
        return ((z_scores - lower) / (upper - lower)).nan_to_num().logit(_BOUND_MARGIN)

    def predict_deterministic(self, rows: EncodedTable) -> Tensor:
        """Returns the probabilities or z-scores that a consistency loss compares, with dropout disabled."""
        with disable_stochastic_layers(self):
            output = self(rows)
        if not self.class_counts:
            return output
        return torch.cat([logits.softmax(1) for logits in output.split(self.class_counts, dim=1)], dim=1)

    @torch.no_grad()
    def initialize_output_bias(self, targets: Tensor, weights: Tensor | None) -> None:
        """Starts at the best constant prediction. Otherwise early stopping may end training once it has found that."""
        bias = self.head.layers[-1].bias.zero_()
        if self.bounds is not None:
            bias.copy_(self.invert_bounds(torch.zeros_like(bias)))
        if self.class_counts:
            pairs = zip(targets.t(), self.class_counts, strict=True)
            smoothed_counts = [labels.bincount(weights, class_count) + 0.5 for labels, class_count in pairs]
            bias.copy_(torch.cat([(counts / counts.sum()).log() for counts in smoothed_counts]))
            self.class_priors.copy_(torch.cat([_shrink_class_frequencies(counts) for counts in smoothed_counts]))
            # Without the adjustment, sharpening would give all pseudo-labels to the most frequent class.
            self.logit_adjustment.copy_(self.class_priors.log() - INVERSE_TEMPERATURE * bias)

    def initialize_feature_gates(self, rows: EncodedTable, targets: Tensor, weights: Tensor | None, seed: int) -> None:
        """Sets each column's scale to its importance in a small forest, which suppresses irrelevant columns."""
        forest_class = ExtraTreesClassifier if self.class_counts else ExtraTreesRegressor
        feature_fraction = min(_SPLIT_FEATURE_FRACTION, _MAX_SPLIT_FEATURE_COUNT / rows.schema.columns)
        forest = forest_class(**_FOREST_SETTINGS, max_features=feature_fraction, random_state=seed)
        subset = slice(_MAX_FOREST_ROW_COUNT)
        sample_weight = None if weights is None else weights[subset]
        forest.fit(rows.values[subset].nan_to_num(), targets[subset].squeeze(1), sample_weight=sample_weight)
        with np.errstate(invalid="ignore"):  # If no split reduces the impurity, the importances are 0 / 0.
            importances = torch.tensor(forest.feature_importances_).nan_to_num()
        importances += _MIN_RELATIVE_IMPORTANCE / rows.schema.columns
        normalizer = importances.square().mean().sqrt().clamp(min=importances.max() / _MAX_FEATURE_GATE)
        self.encoder.set_feature_gates(importances / normalizer)


def _shrink_class_frequencies(counts: Tensor) -> Tensor:
    """Shrinks the frequencies toward uniform, by the fraction of their chi-squared statistic that chance explains."""
    chi_squared = (counts - counts.mean()).square().sum() / counts.mean()
    shrinkage = ((len(counts) - 1) / chi_squared).clamp(max=1)
    return (1 - shrinkage) * counts / counts.sum() + shrinkage / len(counts)
