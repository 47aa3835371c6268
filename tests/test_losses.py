"""Compares loss values and gradients with reference loops that implement the papers' formulas."""

import pytest
import torch
from helpers import make_mixed_rows
from torch import nn

from pt_core_plugin import losses
from pt_core_plugin.corruption import corrupt_from_marginals, sample_columns, sample_mask
from pt_core_plugin.data.table import EncodedTable, Schema

LOGIT_SLICES = {2: slice(2, 5), 3: slice(5, 9)}


@pytest.fixture
def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 9))


def compute_element_loss(output, row, column):
    if row[column].isnan() or (column == 3 and row[column] == 0):
        return 0
    if column < 2:
        return (output[column] - row[column]) ** 2
    return -output[LOGIT_SLICES[column]].softmax(0)[int(row[column])].log()


def convert_to_probabilities(output):
    return torch.cat([output[:2], output[2:5].softmax(0), output[5:].softmax(0)])


def assert_same_value_and_gradients(actual, expected, mlp):
    torch.testing.assert_close(actual, expected)
    parameters = list(mlp.parameters())
    gradients = [torch.autograd.grad(loss, parameters, retain_graph=True) for loss in (actual, expected)]
    torch.testing.assert_close(*gradients)


def test_reconstruction_losses(mlp):
    rows = make_mixed_rows()
    output = mlp(rows.values.nan_to_num())
    total = sum(compute_element_loss(output[i], rows.values[i], j) for i in range(6) for j in range(4))
    assert_same_value_and_gradients(losses.compute_reconstruction_loss(output, rows), total / 6, mlp)
    assert_same_value_and_gradients(losses.compute_vime_reconstruction_loss(output, rows), total / 24, mlp)
    mask = sample_mask(rows, 0.5, torch.Generator().manual_seed(0))
    total = sum(compute_element_loss(output[i], rows.values[i], j) for i, j in mask.nonzero().tolist())
    assert_same_value_and_gradients(losses.compute_masked_reconstruction_loss(output, rows, mask), total / 6, mlp)


def test_mask_loss(mlp):
    rows = make_mixed_rows()
    logits, mask = mlp(rows.values.nan_to_num())[:, :4], sample_mask(rows, 0.5, torch.Generator().manual_seed(0))
    probabilities = logits.sigmoid()
    total = sum(
        -(probabilities[i, j] if mask[i, j] else 1 - probabilities[i, j]).log() for i in range(6) for j in range(4)
    )
    assert_same_value_and_gradients(losses.compute_vime_mask_loss(logits, mask), total / 24, mlp)


def test_exact_penalty(mlp):
    rows, knockoffs = make_mixed_rows(), make_mixed_rows(seed=1).values
    total = 0
    for i, row in enumerate(rows.values):
        for j in range(4):
            replaced = row.clone()
            replaced[j] = knockoffs[i, j]
            total += (
                (convert_to_probabilities(mlp(row.nan_to_num())) - convert_to_probabilities(mlp(replaced.nan_to_num())))
                .square()
                .sum()
            )

    def predict(rows):
        return losses.convert_to_probabilities(mlp(rows.values.nan_to_num()), rows.schema)

    columns = sample_columns(rows, None, torch.Generator())
    assert_same_value_and_gradients(losses.compute_core_penalty(predict, rows, columns, knockoffs.t()), total / 6, mlp)


@pytest.mark.parametrize("columns_per_row", [1, 3])
def test_sampled_penalty_is_unbiased(mlp, columns_per_row):
    rows, knockoffs, generator = make_mixed_rows(), make_mixed_rows(seed=1).values.t(), torch.Generator().manual_seed(0)

    def predict(rows):
        return mlp(rows.values.nan_to_num())

    exact = losses.compute_core_penalty(predict, rows, sample_columns(rows, None, generator), knockoffs)
    repeated_rows = rows.like(rows.values.repeat(10_000, 1))
    columns = sample_columns(repeated_rows, columns_per_row, generator)
    sampled = losses.compute_core_penalty(
        predict, repeated_rows, columns, knockoffs.repeat(1, 10_000).gather(0, columns)
    )
    torch.testing.assert_close(sampled, exact, rtol=0.02, atol=0)


def test_vime_consistency_aligns_views_with_their_rows(mlp):
    rows, views = make_mixed_rows(), torch.stack([make_mixed_rows(seed=k).values for k in (1, 2, 3)])
    total = sum(
        (mlp(views[k, i].nan_to_num()) - mlp(rows.values[i].nan_to_num())).square().sum()
        for i in range(6)
        for k in range(3)
    )
    assert_same_value_and_gradients(
        losses.compute_vime_consistency(lambda rows: mlp(rows.values.nan_to_num()), rows, views), total / 18, mlp
    )


def test_masked_values_come_from_independent_source_rows():
    table = EncodedTable(torch.arange(1000.0)[:, None] + torch.tensor([0.0, 1000.0]), Schema(2))
    rows, generator = table.like(-torch.ones(4000, 2)), torch.Generator().manual_seed(0)
    corrupted, mask = corrupt_from_marginals(rows, 0.3, table, generator)
    values = corrupted.values
    assert torch.equal(values >= 0, mask)
    assert mask.float().mean() == pytest.approx(0.3, abs=0.02)
    fully_masked_rows = values[mask.all(1)]
    assert (fully_masked_rows[:, 0] < 1000).all() and (fully_masked_rows[:, 1] >= 1000).all()
    assert abs(torch.corrcoef(fully_masked_rows.t())[0, 1]) < 0.15


@pytest.mark.parametrize("probability", [0, 0.01, 0.3, 0.9, 1])
def test_mask_elements_are_independent_bernoulli_samples(probability):
    rows, generator = EncodedTable(torch.zeros(2, 3), Schema(3)), torch.Generator().manual_seed(0)
    masks = torch.stack(
        [corrupt_from_marginals(rows, probability, rows, generator)[1].flatten() for _ in range(4000)]
    ).float()
    expected = torch.full((6, 6), float(probability**2)).fill_diagonal_(probability)
    standard_error = (expected * (1 - expected) / 4000).sqrt()
    assert ((masks.t() @ masks / 4000 - expected).abs() <= 4 * standard_error).all()
