"""The feature sets that learners read. Labels decide only which date cycles they exclude."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
from sklearn.covariance import shrunk_covariance
from sklearn.utils.extmath import randomized_svd
from torch import nn

from pt_core_plugin.data.batching import concatenate_batches
from pt_core_plugin.data.table import EncodedTable, Schema
from pt_core_plugin.ensemble.neighbors import find_nearest_neighbors
from pt_core_plugin.ops.matmul import matmul
from pt_core_plugin.state import stored

FeatureSetName = Literal["ordinal", "one_hot", "pca", "whitened", "residuals", "embedding"]
MAX_UNLABELED_ROW_COUNT = 8000
_MAX_COMPONENT_COUNT = 128
_MAX_RESIDUAL_COLUMN_COUNT = 100
_WHITENING_NEIGHBOR_COUNT = 5
_SAMPLE_ROW_COUNT = 2000
_NETWORK_BATCH_SIZE = 2048
_WHITENING_SHRINKAGE = 0.2
_RESIDUAL_SHRINKAGE = 0.01


@dataclass
class FeatureSets:
    """The same rows in several representations. Each is a float32 array of shape (row_count, feature_count).

    | name | features |
    |---|---|
    | `ordinal` | the scaled continuous values with NaN for missing, and the category indices |
    | `one_hot` | the continuous values with 0 for missing, missing indicators, and the most frequent categories |
    | `pca` | `one_hot`, or its principal components if it is wide |
    | `whitened` | `pca`, shrunk along the directions in which neighboring rows differ |
    | `residuals` | each numeric input column's residual in a linear regression on the other columns |
    | `embedding` | the principal components of the pretrained encoder's embeddings, if there is an encoder |

    The columns at `excluded_indices` are 0 in `one_hot`, and trees do not read them.
    """

    arrays: dict[FeatureSetName, np.ndarray]
    schema: Schema
    excluded_indices: Sequence[int] = ()

    def __len__(self) -> int:
        return len(self.arrays["ordinal"])

    def __getitem__(self, name: FeatureSetName) -> np.ndarray:
        return self.arrays[name]

    def __contains__(self, name: FeatureSetName) -> bool:
        return name in self.arrays

    def select_rows(self, index: np.ndarray | slice) -> "FeatureSets":
        return replace(self, arrays={name: values[index] for name, values in self.arrays.items()})

    @property
    def rows(self) -> EncodedTable:
        return EncodedTable(torch.from_numpy(self["ordinal"]), self.schema)


@stored(
    "feature_set_transformer",
    "pca_projection",
    "whitening_projection",
    "residual_projection",
    "encoder",
    "embedding_projection",
    "excluded_indices",
)
class FeatureSetTransformer:
    """The linear projections that give the feature sets.

    Args:
        rows: The rows to fit on, labeled or not.
        encoder: A pretrained encoder in evaluation mode, or `None` to omit the `embedding` feature set.
        excluded_indices: The continuous columns that only networks read.
    """

    def __init__(self, rows: EncodedTable, encoder: nn.Module | None, excluded_indices: Sequence[int] = ()) -> None:
        self.excluded_indices = list(excluded_indices)
        sample = rows.subsample(MAX_UNLABELED_ROW_COUNT, torch.Generator().manual_seed(0))
        one_hot = self._encode_one_hot(sample)
        is_wide = one_hot.shape[1] > 2 * _MAX_COMPONENT_COUNT
        self.pca_projection = _fit_principal_axes(one_hot) if is_wide else None
        components = self._project(one_hot)
        first_whitening = _fit_whitening(components)
        # The second pass finds better neighbors, because it searches in the whitened space.
        self.whitening_projection = first_whitening @ _fit_whitening(components @ first_whitening)
        self.residual_projection = _fit_residual_projection(one_hot, sample.schema)
        self.encoder = encoder
        self.embedding_projection = None if encoder is None else _fit_principal_axes(run_network(encoder, sample))

    def _encode_one_hot(self, rows: EncodedTable) -> np.ndarray:
        one_hot = rows.bounded_one_hot
        one_hot[:, self.excluded_indices] = 0
        return one_hot

    def _project(self, one_hot: np.ndarray) -> np.ndarray:
        return one_hot if self.pca_projection is None else matmul(one_hot, self.pca_projection)

    def transform(self, rows: EncodedTable) -> FeatureSets:
        one_hot = self._encode_one_hot(rows)
        components = self._project(one_hot)
        arrays: dict[FeatureSetName, np.ndarray] = {
            "ordinal": rows.values.numpy(),
            "one_hot": one_hot,
            "pca": components,
            "whitened": matmul(components, self.whitening_projection),
            "residuals": matmul(one_hot, self.residual_projection),
        }
        if self.encoder is not None and self.embedding_projection is not None:
            arrays["embedding"] = matmul(run_network(self.encoder, rows), self.embedding_projection)
        return FeatureSets(arrays, rows.schema, self.excluded_indices)


@torch.no_grad()
def run_network(network: nn.Module, rows: EncodedTable) -> np.ndarray:
    """Returns the network's outputs for the rows, which it computes in batches."""
    return concatenate_batches((network(batch).numpy() for batch in rows.split(_NETWORK_BATCH_SIZE)), len(rows))


def _fit_principal_axes(values: np.ndarray) -> np.ndarray:
    sample = values[:_SAMPLE_ROW_COUNT]
    _, _, axes = randomized_svd(sample - sample.mean(0), _MAX_COMPONENT_COUNT, n_iter=2, random_state=0)
    return axes.T


def _compute_second_moments(values: np.ndarray, shrinkage: float) -> np.ndarray:
    moments = values.T.astype(float) @ values / len(values)
    return shrunk_covariance(moments, shrinkage) + 1e-9 * np.eye(len(moments))


def _fit_whitening(points: np.ndarray) -> np.ndarray:
    """Whitens the differences between neighbors. Neighbors mostly share a label, so those differences are noise."""
    queries = points[:_SAMPLE_ROW_COUNT]
    _, indices = find_nearest_neighbors(queries, points, _WHITENING_NEIGHBOR_COUNT + 1)
    differences = (points[indices] - queries[:, None]).reshape(-1, points.shape[1])
    variances, axes = np.linalg.eigh(_compute_second_moments(differences, _WHITENING_SHRINKAGE))
    return (axes * np.sqrt(variances.mean() / variances)).astype(np.float32)


def _fit_residual_projection(one_hot: np.ndarray, schema: Schema) -> np.ndarray:
    """A row of the precision matrix gives a column's residual in the regression on the other columns.

    Derived features are omitted, because standardized residuals would give each the weight of an input column.
    """
    indices = np.setdiff1d(np.arange(one_hot.shape[1]), schema.derived_indices)
    residual_count = schema.derived_indices.start
    if not 0 < residual_count <= _MAX_RESIDUAL_COLUMN_COUNT or len(indices) > 10 * _MAX_RESIDUAL_COLUMN_COUNT:
        return np.zeros((one_hot.shape[1], 0), np.float32)
    inputs = one_hot[:, indices]
    precision = np.linalg.inv(_compute_second_moments(inputs - inputs.mean(0), _RESIDUAL_SHRINKAGE))
    projection = np.zeros((one_hot.shape[1], residual_count), np.float32)
    projection[indices] = (precision / np.sqrt(precision.diagonal()))[:, :residual_count]
    return projection
