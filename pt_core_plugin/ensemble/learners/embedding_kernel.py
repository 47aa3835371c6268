"""A Gaussian process on the pretrained encoder's embeddings."""

import numpy as np

from pt_core_plugin.data.targets import Targets
from pt_core_plugin.ensemble.base import CrossValidationData, RefitLearner
from pt_core_plugin.ensemble.nystroem import (
    NystroemBasis,
    get_selection_points,
    predict_with_kernel,
    select_inducing_points,
)
from pt_core_plugin.ensemble.representations import FeatureSets
from pt_core_plugin.state import stored

_RELATIVE_LENGTH_SCALES = (0.5, 1.5, 4.5)


@stored("embedding_kernel_learner", "inducing_points", "length_scale", "model")
class EmbeddingKernelLearner(RefitLearner):
    """Regression of the target, or of one-hot classes. The marginal likelihood selects the length scale and noise."""

    uses_unlabeled = True

    def is_applicable(self, data: CrossValidationData) -> bool:
        return "embedding" in data.features

    def prepare(self, data: CrossValidationData) -> None:
        self.inducing_points = select_inducing_points(data.features["embedding"], data)
        selection_points = get_selection_points(self.inducing_points)
        self.bases = {scale: NystroemBasis(selection_points, scale) for scale in _RELATIVE_LENGTH_SCALES}

    def fit(self, features: FeatureSets, targets: Targets) -> None:
        points = features["embedding"]
        results = {scale: basis.fit(points, targets, is_selection=True) for scale, basis in self.bases.items()}
        best_scale = max(results, key=lambda scale: results[scale].log_evidence)
        basis, result = self.bases[best_scale], results[best_scale]
        if len(basis.inducing_points) < max(len(self.inducing_points), len(targets)):  # The selection omitted some.
            basis = NystroemBasis(self.inducing_points, best_scale)
            result = basis.fit(points, targets)
        self.model, self.length_scale = result.model, basis.length_scale
        del self.bases

    def predict(self, features: FeatureSets) -> np.ndarray:
        scale = np.array([1 / self.length_scale])  # A float64 array promotes the points, unlike a scalar.
        return predict_with_kernel(self.model, features["embedding"] * scale, self.inducing_points * scale)
