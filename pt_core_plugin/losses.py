"""The papers' losses, as pure functions.

An `output` is a reconstruction of shape (row_count, schema.width): the continuous columns, followed by the logits of
all categories.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from pt_core_plugin.data.table import EncodedTable, Schema

Network = Callable[[EncodedTable], Tensor]
INVERSE_TEMPERATURE = 3  # the factor that sharpens pseudo-labels


def _compute_category_log_probabilities(output: Tensor, schema: Schema) -> Tensor:
    """Applies a log-softmax within each categorical column. The logits are transposed so that the sums vectorize."""
    logits = output[:, schema.continuous :].float().t()
    column_indices = schema.get_layout(output.device).category_to_column_index
    zeros = logits.new_zeros(len(schema.cardinalities), len(output))
    scatter_indices = column_indices[:, None].expand_as(logits)
    maxima = zeros.scatter_reduce(0, scatter_indices, logits.detach(), "amax", include_self=False)
    logits = logits - maxima.index_select(0, column_indices)
    partition_sums = zeros.index_add(0, column_indices, logits.exp())
    return (logits - partition_sums.log().index_select(0, column_indices)).t()


def convert_to_probabilities(output: Tensor, schema: Schema) -> Tensor:
    """Returns `output` with each categorical column's logits replaced by probabilities."""
    if not schema.cardinalities:
        return output
    probabilities = _compute_category_log_probabilities(output, schema).exp()
    return torch.cat([output[:, : schema.continuous], probabilities], dim=1)


def cell_errors(output: Tensor, rows: EncodedTable) -> Tensor:
    """Computes the elementwise reconstruction loss.

    Args:
        output: A reconstruction, of shape (row_count, schema.width).
        rows: The rows to be reconstructed.

    Returns:
        The squared error of each continuous value and the cross-entropy of each categorical value, with 0 for a
        missing value. The shape is (row_count, schema.columns).
    """
    schema = rows.schema
    errors = F.mse_loss(output[:, : schema.continuous], rows.continuous.nan_to_num(), reduction="none")
    if schema.cardinalities:
        log_probabilities = _compute_category_log_probabilities(output, schema)
        errors = torch.cat([errors, -log_probabilities.gather(1, rows.global_category_indices)], dim=1)
    return errors * rows.observed


def compute_baseline_reconstruction(rows: EncodedTable) -> Tensor:
    """Returns the best constant output: the column means, and the log frequencies of the categories."""
    column_indices = rows.schema.continuous + rows.schema.get_layout(rows.device).category_to_column_index
    counts = (rows.one_hot * rows.observed[:, column_indices]).sum(0)
    return torch.cat([rows.continuous.nanmean(0).nan_to_num(), (counts + 1e-6).log()])


def compute_reconstruction_loss(output: Tensor, rows: EncodedTable) -> Tensor:
    """Returns CORE's E ||dec(enc(X)) - X||^2, summed over columns and averaged over rows."""
    return cell_errors(output, rows).sum() / len(rows)


def compute_core_penalty(network: Network, rows: EncodedTable, columns: Tensor, replacements: Tensor) -> Tensor:
    """Returns CORE's penalty, sum_j E ||network(X) - network(X with column j replaced)||^2.

    With all columns, this is the paper's exact sum. With k uniformly sampled columns for each row, it is scaled by
    column_count / k, which makes it unbiased.

    Args:
        network: ng(dec)(enc(.)) in self-supervised CORE, and the predictor in semi-supervised CORE. It receives the
            clean rows and their copies in one batch.
        rows: The clean rows.
        columns: The column index that each copy replaces, of shape (k, row_count), or (k, 1) if all rows share it.
        replacements: The new values, of shape (k, row_count). If the schema has derived columns, they are the entire
            copies, of shape (k, row_count, column_count).
    """
    outputs = network(append_perturbed_copies(rows, columns, replacements))
    return rows.schema.primary_column_count * compute_mean_squared_distance(outputs, len(rows))


def append_perturbed_copies(rows: EncodedTable, columns: Tensor, replacements: Tensor) -> EncodedTable:
    """Returns the rows, followed by k copies of them in which one input column of each row is replaced."""
    if rows.schema.derived_sources:
        return rows.like(torch.cat([rows.values, replacements.flatten(0, 1)]))
    copies = rows.values.repeat(len(columns) + 1, 1, 1)
    indices = columns.expand_as(replacements)[..., None]
    copies[1:].scatter_(2, indices, replacements[..., None].to(copies.dtype))
    return rows.like(copies.flatten(0, 1))


def compute_vime_mask_loss(logits: Tensor, mask: Tensor) -> Tensor:
    """Returns VIME's l_m: the binary cross-entropy of the predicted mask, averaged over columns and rows."""
    return F.binary_cross_entropy_with_logits(logits, mask.to(logits.dtype))


def compute_vime_reconstruction_loss(output: Tensor, rows: EncodedTable) -> Tensor:
    """Returns VIME's l_r: the reconstruction loss, averaged over columns and rows."""
    return cell_errors(output, rows).mean()


def compute_vime_consistency(network: Network, rows: EncodedTable, views: Tensor) -> Tensor:
    """Returns VIME's L_u = 1 / (N K) sum_i sum_k ||network(view k of row i) - network(row i)||^2.

    Args:
        network: The predictor.
        rows: The N clean rows.
        views: Their corrupted values, of shape (K, N, column_count).
    """
    rows_and_views = rows.like(torch.cat([rows.values, views.flatten(0, 1)]))
    return compute_mean_squared_distance(network(rows_and_views), len(rows))


def compute_pseudo_label_loss(
    logits: Tensor, clean_logits: Tensor, logit_adjustment: Tensor, inverse_temperature: float = INVERSE_TEMPERATURE
) -> tuple[Tensor, Tensor]:
    """Returns the cross-entropy against soft pseudo-labels, and those labels. No gradient passes through them."""
    pseudo_labels = (inverse_temperature * clean_logits.detach().float() + logit_adjustment).softmax(1)
    return F.cross_entropy(logits, pseudo_labels), pseudo_labels


def compute_masked_reconstruction_loss(output: Tensor, rows: EncodedTable, mask: Tensor) -> Tensor:
    """Returns the context encoder's loss, summed over the masked values and averaged over rows."""
    return (cell_errors(output, rows) * mask).sum() / len(rows)


def compute_info_nce(anchors: Tensor, views: Tensor, temperature: float, *, symmetric: bool = False) -> Tensor:
    """Returns the InfoNCE loss on cosine similarities. Row i of `views` is the positive for row i of `anchors`."""
    similarities = F.linear(F.normalize(anchors) / temperature, F.normalize(views))
    positive_indices = torch.arange(len(anchors), device=anchors.device)
    loss = F.cross_entropy(similarities, positive_indices)
    return (loss + F.cross_entropy(similarities.t(), positive_indices)) / 2 if symmetric else loss


def compute_mean_squared_distance(outputs: Tensor, row_count: int) -> Tensor:
    """Returns the mean of ||copy's output - clean row's output||^2. `outputs` starts with those of the clean rows."""
    stacked = outputs.unflatten(0, (-1, row_count))
    clean, perturbed = stacked.split([1, len(stacked) - 1])
    return F.mse_loss(perturbed, clean.expand_as(perturbed)) * outputs.shape[1]
