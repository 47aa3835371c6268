"""Cross-fitted target encoding of high-cardinality categories. A learner fits it on its own training rows."""

from dataclasses import dataclass, field

import numpy as np

from pt_core_plugin.data.table import HIGH_CARDINALITY
from pt_core_plugin.data.targets import Targets
from pt_core_plugin.ensemble.representations import FeatureSets
from pt_core_plugin.state import stored

_MAX_OUTPUT_DIM = 10
_FOLD_COUNT = 5
_PRIOR_WEIGHT = 2.0


@stored("target_encoding", "tables")
@dataclass
class TargetEncoding:
    """Each category's shrunken mean of the centered target. scikit-learn's `TargetEncoder` takes no sample weights.

    Attributes:
        tables: By column index, the means of shape (cardinality + 1, feature_count). `UNKNOWN` indexes the last row.
    """

    tables: dict[int, np.ndarray] = field(default_factory=dict)

    def fit_transform(self, features: FeatureSets, targets: Targets) -> list[np.ndarray]:
        """Fits `tables`, and returns each column's encoding, in which no row's own label has any effect."""
        centered = targets.matrix - targets.mean
        centered = centered[:, 1:] if targets.is_binary else centered
        folds = np.random.default_rng(0).permutation(len(targets)) % _FOLD_COUNT
        encodings = []
        for column, cardinality in enumerate(features.schema.cardinalities, features.schema.continuous):
            categories = features["ordinal"][:, column].astype(int)
            if cardinality <= HIGH_CARDINALITY or targets.output_dim > _MAX_OUTPUT_DIM or not np.ptp(categories):
                continue
            self.tables[column] = _compute_means(categories, cardinality, centered, targets.weights)
            fold_weights = [targets.weights * (folds != fold) for fold in range(_FOLD_COUNT)]
            fold_means = [_compute_means(categories, cardinality, centered, weights) for weights in fold_weights]
            encodings.append(np.stack(fold_means)[folds, categories])
        return encodings

    def transform(self, features: FeatureSets) -> list[np.ndarray]:
        """Returns each column's encoding, of shape (row_count, feature_count)."""
        return [table[features["ordinal"][:, column].astype(int)] for column, table in self.tables.items()]


def _compute_means(categories: np.ndarray, cardinality: int, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    sums = np.zeros((cardinality + 1, values.shape[1]))
    total_weights = np.full(cardinality + 1, _PRIOR_WEIGHT)
    np.add.at(sums, categories, weights[:, None] * values)
    np.add.at(total_weights, categories, weights)
    return (sums / total_weights[:, None]).astype(np.float32)
