"""Tests of whether a group of columns carries information about the target that the other columns do not."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from scipy import stats
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.linalg import block_diag
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import squareform
from scipy.special import softmax
from torch import Generator, Tensor

from pt_core_plugin.data.table import EncodedTable
from pt_core_plugin.ensemble.ridge import fit_ridge
from pt_core_plugin.ensemble.stacking import StackedEnsemble
from pt_core_plugin.preprocessing.scaling import LINEAR_RANGE, Scaling
from pt_core_plugin.samplers import ConditionalSampler

_MIN_COLLINEAR_CORRELATION = 0.9
_MIN_EIGENVALUE = 1e-6
_PRECISION_RIDGE = 1e-3
_MAX_SAMPLING_STEP_COUNT = 8
_MAX_CATEGORY_COUNT = 32  # The sampler's time is proportional to the largest number of categories of any feature.
_BATCH_VALUE_COUNT, _MIN_BATCH_SIZE = 2560, 64  # These bound the sampler's training time on a wide table.
_MIN_COPY_COUNT, _MAX_COPY_COUNT, _RESAMPLED_ROW_COUNT = 2, 8, 8000
_MIN_STANDARD_ERROR = 1e-9  # A smaller one is rounding error: the model does not use the features.


class ConditionalTestResult(NamedTuple):
    """The estimated increase in the loss without the tested features, and the one-sided test that it is positive."""

    importance: float = 0.0
    standard_error: float = 0.0
    p_value: float = 1.0


class GroupSampler:
    """Resamples a group of features given the others. It models the rare categories of a feature as one category.

    Args:
        rows: The training rows.
        generator: The source of randomness.
        progress: Whether to show a progress bar.
    """

    def __init__(self, rows: EncodedTable, generator: Generator, *, progress: bool) -> None:
        cardinalities = tuple(min(count, _MAX_CATEGORY_COUNT) for count in rows.schema.cardinalities)
        self.schema = replace(rows.schema, cardinalities=cardinalities)
        self.sampler = ConditionalSampler(self.schema)
        defaults = self.sampler.hyperparameters
        batch_size = min(max(_BATCH_VALUE_COUNT // self.schema.columns, _MIN_BATCH_SIZE), defaults.batch_size)
        self.sampler.hyperparameters = defaults._replace(batch_size=batch_size)
        self.sampler.fit(self._merge_rare_categories(rows), generator, progress=progress)
        columns = enumerate(rows.categorical.t(), self.schema.continuous)
        self.rare_categories = {feature: column[column >= _MAX_CATEGORY_COUNT - 1] for feature, column in columns}

    def _merge_rare_categories(self, rows: EncodedTable) -> EncodedTable:
        categories = rows.categorical.clamp(max=_MAX_CATEGORY_COUNT - 1)  # They are ordered by decreasing frequency.
        return EncodedTable(torch.cat([rows.continuous, categories], dim=1), self.schema)

    def resample(self, rows: EncodedTable, features: Tensor, generator: Generator) -> EncodedTable:
        """Returns `rows` with new values at the indices `features`."""
        values = rows.values.clone()
        values[:, features] = self._sample_jointly(self._merge_rare_categories(rows), features, generator)
        for feature in features[features >= self.schema.continuous].tolist():
            is_rare, candidates = values[:, feature] == _MAX_CATEGORY_COUNT - 1, self.rare_categories[feature]
            if is_rare.any():
                indices = torch.randint(len(candidates), (int(is_rare.sum()),), generator=generator)
                values[is_rare, feature] = candidates[indices].float()
        return rows.like(values)

    def _sample_jointly(self, rows: EncodedTable, features: Tensor, generator: Generator) -> Tensor:
        """Follows the chain rule: it overwrites each block of `features`, given the earlier blocks and the rest."""
        if len(features) == 1:  # `swap` would compute the distributions of all features.
            return self.sampler.replace(rows, features[:, None], generator).t()
        mask = torch.zeros_like(rows.values, dtype=torch.bool).index_fill_(1, features, True)
        for block in features.chunk(_MAX_SAMPLING_STEP_COUNT):
            rows.values[:, block] = self.sampler.swap(rows, mask, generator).values[:, block]
            mask[:, block] = False
        return rows.values[:, features]


def group_collinear_columns(rows: EncodedTable, scaling: Scaling, feature_to_column: np.ndarray) -> np.ndarray:
    """Groups the columns whose correlation or partial correlation exceeds 0.9.

    Correlations are clustered by average linkage, because they form long chains. A high partial correlation marks a
    nearly exact dependency, such as a total and its terms, so it always joins two columns. That dependency may be
    linear in the quantile scores or in the numbers' own units, so both are checked.

    Args:
        rows: A sample of the rows.
        scaling: The scaling of the numbers, which are the first features of `rows`.
        feature_to_column: The index of the input column of each feature of `rows`.

    Returns:
        The group index of each input column. Groups are numbered from 0 in order of their first column.
    """
    if feature_to_column.max() == 0:
        return np.zeros(1, int)
    correlations, partial_correlations = _compute_correlations(rows, feature_to_column)
    _, linear_partial_correlations = _compute_correlations(_convert_to_z_scores(rows, scaling), feature_to_column)
    distances = (1 - np.square(correlations)).clip(min=0)
    tree = linkage(squareform(distances, checks=False), "average")
    clusters = fcluster(tree, 1 - _MIN_COLLINEAR_CORRELATION**2, "distance")
    is_dependent = np.maximum(partial_correlations, linear_partial_correlations) > _MIN_COLLINEAR_CORRELATION
    return connected_components(is_dependent | (clusters[:, None] == clusters), directed=False)[1]


def _convert_to_z_scores(rows: EncodedTable, scaling: Scaling) -> EncodedTable:
    """Undoes the quantile scores. Up to half the rows are dropped, if a missing or extreme number breaks linearity."""
    values = rows.values.numpy().copy()
    for index, (z_scores, quantile_scores) in scaling.quantile_breakpoints.items():
        values[:, index] = np.interp(values[:, index], quantile_scores, z_scores)
    numbers = np.nan_to_num(values[:, list(scaling.quantile_breakpoints)], nan=np.inf)
    magnitudes = np.abs(numbers).max(1, initial=0)
    is_kept = magnitudes <= max(LINEAR_RANGE, np.median(magnitudes))
    return rows.like(torch.from_numpy(values[is_kept]))


def _compute_correlations(rows: EncodedTable, feature_to_column: np.ndarray) -> list[np.ndarray]:
    """Returns the absolute correlations and partial correlations, each of shape (column_count, column_count).

    For columns with several features or categories, they are the root mean square of the canonical correlations.
    """
    columns = feature_to_column[rows.schema.map_bounded_one_hot_to_columns()]
    order = np.argsort(columns)
    correlation, columns = _whiten_blocks(np.cov(rows.bounded_one_hot[:, order], rowvar=False), columns[order])
    precision = np.linalg.inv(correlation + _PRECISION_RIDGE * np.eye(len(correlation)))
    partial_correlation, _ = _whiten_blocks(precision, columns)
    membership = np.eye(feature_to_column.max() + 1)[columns]
    ranks = membership.sum(0).clip(min=1)
    block_sums = [membership.T @ np.square(matrix) @ membership for matrix in (correlation, partial_correlation)]
    return [np.sqrt(each / np.minimum.outer(ranks, ranks)) for each in block_sums]


def _whiten_blocks(matrix: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns `matrix` in a basis in which each column's diagonal block is the identity, and each axis's column.

    `columns` has the sorted column index of each axis of `matrix`. Directions without variance are dropped.
    """
    bases = []
    for column in np.unique(columns):
        eigenvalues, eigenvectors = np.linalg.eigh(matrix[np.ix_(columns == column, columns == column)])
        has_variance = eigenvalues > _MIN_EIGENVALUE
        bases.append(eigenvectors[:, has_variance] / np.sqrt(eigenvalues[has_variance]))
    basis = block_diag(*bases)
    return basis.T @ matrix @ basis, np.unique(columns).repeat([each.shape[1] for each in bases])


def run_conditional_test(
    ensemble: StackedEnsemble, sampler: GroupSampler, features: np.ndarray, generator: Generator
) -> ConditionalTestResult:
    """Tests whether the target is independent of `features`, given the other features.

    The mean out-of-fold prediction over resampled copies of a row is the prediction without `features`. The statistic
    is the covariance between that prediction's residual, and the change in the prediction that the true values cause.
    Under the null hypothesis, its bias is a product of two errors, whereas a difference of losses is biased by any
    sampler whose distribution is too wide.

    Args:
        ensemble: A cross-validated ensemble that is not finalized.
        sampler: A fitted sampler of the conditional distributions.
        features: The indices of the tested features.
        generator: The source of randomness.
    """
    targets, labeled = ensemble.data.targets, ensemble.data.labeled_features
    outputs = _predict_resampled(ensemble, sampler, torch.from_numpy(features), generator)
    estimates = softmax(outputs, axis=2) if targets.is_classification else outputs
    mean_outputs, mean_estimates = outputs.mean(0), estimates.mean(0)

    # The sampler's error adds the same function of the other features to both factors. Its linear part is removed.
    is_other = ~np.isin(labeled.schema.map_bounded_one_hot_to_columns(), features)
    controls = labeled["one_hot"][:, is_other]
    residuals = _remove_linear_effects(targets.matrix - mean_estimates, controls)
    changes = _remove_linear_effects(ensemble.predict_out_of_fold() - mean_outputs, controls)
    # Both factors also contain the Monte Carlo error of the means, whose covariance is subtracted.
    copy_count = len(outputs)
    sampling_covariances = ((outputs - mean_outputs) * (estimates - mean_estimates)).sum(0) / (copy_count - 1)
    scores = (residuals * changes - sampling_covariances / copy_count).sum(1)
    # To second order, the log loss increases by half the covariance, and the squared error by all of it.
    return _run_t_test(scores / 2 if targets.is_classification else scores, ensemble.data.groups)


def run_global_test(ensemble: StackedEnsemble) -> float:
    """Returns the p-value of the hypothesis that the target is independent of all features.

    Under it, two folds learn the same noise from each other. That doubles the variance of an out-of-fold statistic,
    which makes the p-values of `run_conditional_test` too small.
    """
    targets, outputs = ensemble.data.targets, ensemble.predict_out_of_fold()
    scores = ((targets.matrix - targets.mean) * (outputs - outputs.mean(0))).sum(1)
    return _run_t_test(scores, ensemble.data.groups, variance_factor=2).p_value


def _predict_resampled(
    ensemble: StackedEnsemble, sampler: GroupSampler, features: Tensor, generator: Generator
) -> np.ndarray:
    """Returns out-of-fold logits or z-scores with `features` resampled, of shape (copy_count, label_count, dim)."""
    data, label_count = ensemble.data, len(ensemble.data.targets)
    copy_count = np.clip(_RESAMPLED_ROW_COUNT // label_count, _MIN_COPY_COUNT, _MAX_COPY_COUNT)
    indices = np.tile(np.arange(label_count), copy_count)
    rows = sampler.resample(data.features.rows[torch.from_numpy(indices)], features, generator)
    copies = replace(
        data, features=ensemble.transformer.transform(rows), targets=data.targets[indices], folds=data.folds[indices]
    )
    outputs = {name: copies.predict_out_of_fold(ensemble.fold_predictors[name]) for name in ensemble.combiner.weights}
    return ensemble.combiner.combine(outputs).reshape(copy_count, label_count, -1)


def _remove_linear_effects(values: np.ndarray, controls: np.ndarray) -> np.ndarray:
    """Returns the residuals of a ridge regression of `values` on `controls`, which may have no varying column."""
    if not np.ptp(controls, axis=0).any():
        return values - values.mean(0)
    return values - fit_ridge(controls, values, np.ones(len(values))).model.predict(controls)


def _run_t_test(scores: np.ndarray, row_groups: np.ndarray | None, variance_factor: float = 1) -> ConditionalTestResult:
    """Tests that the mean of `scores` is positive, with a standard error that is clustered by `row_groups`."""
    deviations = scores - scores.mean()
    sums = deviations if row_groups is None else np.bincount(row_groups, deviations)
    standard_error = sums.std(ddof=1) * np.sqrt(variance_factor * len(sums)) / len(scores)
    if standard_error < _MIN_STANDARD_ERROR:
        return ConditionalTestResult()
    p_value = stats.t.sf(scores.mean() / standard_error, len(sums) - 1)
    return ConditionalTestResult(scores.mean(), standard_error, p_value)
