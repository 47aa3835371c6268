"""SCARF, SubTab, SwitchTab and binning: loss values and gradients against reference implementations."""

from itertools import combinations

import numpy as np
import pytest
import torch
from helpers import finetune_model, make_frame, make_mlp_config, pretrain_model

from pt_core_plugin import BinningConfig, SCARFConfig, SubTabConfig, SwitchTabConfig
from pt_core_plugin.losses import cell_errors
from pt_core_plugin.nn.encoder import make_column_subsets

DETERMINISTIC_MLP = make_mlp_config(batch_norm_continuous_input=False, activation="Tanh")
for_each_corruption_source = pytest.mark.parametrize("knockoffs", [None, "gaussian"])


def prepare_objective(config):
    """Returns a trained objective, a batch of rows, and the corrupted rows that its loss uses with seed 0."""
    tabular_model = pretrain_model(config)
    model, rows = tabular_model.model.objective, tabular_model.datamodule.table[:12]
    corrupted, _ = model.corrupt(rows, config.mask_probability, torch.Generator().manual_seed(0))
    assert corrupted.find_changed_values(rows).any()
    assert bool(model.corruption_source.samplers) == bool(config.knockoffs)
    return model, rows, corrupted


def assert_same_loss_and_gradients(model, rows, expected):
    loss = model.compute_loss(rows.to_batch(), torch.Generator().manual_seed(0)).total
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each, list(model.parameters())) for each in (loss, expected)))


def compute_reference_info_nce(anchors, views, temperature):
    def compute_affinity(a, b):
        return (a @ b / a.norm() / b.norm() / temperature).exp()

    probabilities = [
        compute_affinity(a, positive) / sum(compute_affinity(a, view) for view in views)
        for a, positive in zip(anchors, views, strict=True)
    ]
    return -torch.stack(probabilities).log().mean()


@for_each_corruption_source
def test_scarf(knockoffs):
    model, rows, views = prepare_objective(SCARFConfig(DETERMINISTIC_MLP, temperature=0.5, knockoffs=knockoffs))
    anchors, view_projections = (model.heads["projection"](model.encoder(each)) for each in (rows, views))
    assert_same_loss_and_gradients(model, rows, compute_reference_info_nce(anchors, view_projections, 0.5))


def encode_subsets(model, rows):
    embeddings, missing_row = [], torch.tensor([torch.nan] * 3 + [-1, -1])
    for columns in ([0, 1, 2], [0, 1, 2, 3], [2, 3, 4]):
        subset_rows = rows.like(
            torch.where(torch.isin(torch.arange(5), torch.tensor(columns)), rows.values, missing_row)
        )
        batch = {"continuous": model.numeric(subset_rows.continuous), "categorical": subset_rows.categorical}
        embeddings.append(model.backbone(model.embedding_layer(batch)))
    return embeddings


@for_each_corruption_source
def test_subtab(knockoffs):
    config = SubTabConfig(DETERMINISTIC_MLP, subsets=3, overlap=0.5, contrast=0.7, distance=0.4, knockoffs=knockoffs)
    model, rows, corrupted = prepare_objective(config)
    embeddings = encode_subsets(model.encoder, corrupted)
    expected = sum(cell_errors(model.decoder(embedding), rows).sum(1).mean() for embedding in embeddings) / 3
    for a, b in combinations(map(model.heads["projection"], embeddings), 2):
        distance = (a / a.norm(dim=1, keepdim=True) - b / b.norm(dim=1, keepdim=True)).square().sum(1).mean()
        expected = (
            expected
            + (
                0.7 * (compute_reference_info_nce(a, b, 0.1) + compute_reference_info_nce(b, a, 0.1)) / 2
                + 0.4 * distance
            )
            / 3
        )
    assert_same_loss_and_gradients(model, rows, expected)


def test_subtab_embedding_is_the_mean_over_subsets_before_and_after_finetuning():
    pretrained_model = pretrain_model(SubTabConfig(DETERMINISTIC_MLP, subsets=3, overlap=0.5))
    finetuned_model = finetune_model(pretrained_model, folds=1)
    for tabular_model, encoder in (
        (pretrained_model, pretrained_model.model.encoder),
        (finetuned_model, finetuned_model.model.backbone),
    ):
        rows = tabular_model.datamodule.prepare_inference_dataloader(make_frame()).dataset.rows
        np.testing.assert_allclose(
            tabular_model.embed(make_frame()), sum(encode_subsets(encoder, rows)).detach() / 3, atol=1e-6
        )
    assert finetuned_model.explain(make_frame(9), baselines="b|10").shape == (9, 5)


@pytest.mark.parametrize("column_count", [1, 3, 28, 785])
def test_every_column_is_in_a_subset_and_no_subset_is_empty(column_count):
    subsets = make_column_subsets(column_count, 4, 0.75)
    assert subsets.any(0).all() and subsets.any(1).all()
    assert (subsets.sum(1) - 1.75 * column_count / 4).abs().max() < 2


@for_each_corruption_source
def test_switchtab(knockoffs):
    model, rows, corrupted = prepare_objective(SwitchTabConfig(DETERMINISTIC_MLP, knockoffs=knockoffs))
    layer, embeddings, expected = model.heads["projections"][0], model.encoder(corrupted), 0
    mutual, salient = (
        (embeddings @ layer.weight[half].t() + layer.bias[half]).sigmoid() for half in (slice(4), slice(4, 8))
    )
    for row in range(12):
        for mutual_row in (row, row - 1):
            output = model.decoder(torch.cat([mutual[mutual_row], salient[row]])[None])
            expected = expected + cell_errors(output, rows[row : row + 1]).sum() / 12
    assert_same_loss_and_gradients(model, rows, expected)


@for_each_corruption_source
@pytest.mark.parametrize("predict", ["index", "class"])
def test_binning(predict, knockoffs):
    model, rows, corrupted = prepare_objective(
        BinningConfig(DETERMINISTIC_MLP, bins=4, predict=predict, knockoffs=knockoffs)
    )
    bins, output_dim, expected = model.heads["bins"], 1 if predict == "index" else 4, 0
    *continuous_outputs, category_logits = model.reconstruct(corrupted).tensor_split(
        [output_dim, 2 * output_dim, 3 * output_dim], dim=1
    )
    for column, output in enumerate(continuous_outputs):
        for row, value in enumerate(rows.values[:, column]):
            index = sum(value > edge for edge in bins.edges[:, column])
            z_score = (index - bins.moments[0, column]) / bins.moments[1, column]
            error = (output[row, 0] - z_score) ** 2 if predict == "index" else -output[row].log_softmax(0)[index]
            expected = expected + (0 if value.isnan() else error)
    expected = expected + cell_errors(torch.cat([torch.zeros(12, 3), category_logits], dim=1), rows)[:, 3:].sum()
    assert_same_loss_and_gradients(model, rows, expected / 12)
    indices = torch.bucketize(
        model.corruption_source.data_cache.rows.values[:, 0].contiguous(), bins.edges[:, 0].contiguous()
    )
    assert indices.bincount().tolist() == pytest.approx([32] * 4, abs=5)
    assert bins.moments[:, 0].tolist() == pytest.approx([1.5, 1.25**0.5], abs=0.1)
