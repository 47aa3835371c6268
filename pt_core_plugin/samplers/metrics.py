"""Quality metrics for knockoffs and replacement values. Compute them on rows that the sampler was not fitted on."""

import numpy as np
import torch
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import roc_auc_score
from torch import Generator, Tensor

from pt_core_plugin.corruption import sample_mask
from pt_core_plugin.data.table import EncodedTable


def compute_detection_auc(real: Tensor, altered: Tensor) -> float:
    """Returns the AUC of boosted trees that classify rows as real or altered. 0.5 means indistinguishable.

    The trees are fitted on the first half of the pairs and scored on the second half, so that no pair is split.

    Args:
        real: Rows of shape (row_count, column_count).
        altered: The altered version of each row, in the same shape.
    """
    # Missing values are replaced by a very low one, because the trees cannot bin a column that is entirely missing.
    pairs = torch.stack([real, altered]).nan_to_num(-1e30).cpu()
    train, test = (half.flatten(0, 1).numpy() for half in pairs.tensor_split([len(real) // 2], dim=1))
    classifier = HistGradientBoostingClassifier(
        max_iter=60, learning_rate=0.15, max_bins=127, early_stopping=False, random_state=0
    )
    classifier.fit(train, np.repeat([False, True], len(train) // 2))
    return float(roc_auc_score(np.repeat([False, True], len(test) // 2), classifier.decision_function(test)))


def compute_swap_auc(rows: EncodedTable, knockoffs: EncodedTable, generator: Generator) -> float:
    """The swap test: returns the detection AUC of swapping a random half of the values with their knockoffs."""
    mask = sample_mask(rows, 0.5, generator).repeat(1, 2)
    pairs = torch.cat([rows.values, knockoffs.values], dim=1)
    return compute_detection_auc(pairs, torch.where(mask, pairs.roll(rows.schema.columns, dims=1), pairs))


def compute_replacement_auc(rows: EncodedTable, column: int, replacement: Tensor) -> float:
    """Returns the detection AUC of setting the column with index `column` to `replacement`, of shape (row_count,)."""
    return compute_detection_auc(rows.values, rows.values.select_scatter(replacement, 1, column))


def compute_squared_change(rows: EncodedTable, replaced: EncodedTable) -> Tensor:
    """Returns each column's mean squared change from `rows` to `replaced`, of shape (column_count,).

    Continuous columns are measured in standard deviations. A change of category, or to or from missing, counts as 1.
    """
    variances = (rows.continuous - rows.continuous.nanmean(0)).square().nanmean(0)
    distances = (rows.continuous - replaced.continuous).square() / variances
    changes, continuous = rows.find_changed_values(replaced).float(), slice(rows.schema.continuous)
    changes[:, continuous] = torch.where(distances.isfinite(), distances, changes[:, continuous])
    return changes.mean(0)
