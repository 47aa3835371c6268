"""The CORE, VIME and consistency objectives: the inputs of their losses, and their gradients."""

import copy
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import are_state_dicts_equal, build_model, copy_state_dict, make_frame, make_mlp_config, pretrain_model
from pytorch_tabular import models

from pt_core_plugin import ConsistencyConfig, COREConfig, SemiSupervisedConfig, VIMEConfig
from pt_core_plugin.data.table import EncodedTable
from pt_core_plugin.losses import cell_errors

STOCHASTIC_BACKBONES = {
    "mlp": make_mlp_config(dropout=0.3, use_batch_norm=True, embedding_dropout=0.2, virtual_batch_size=8),
    "tabnet": models.TabNetModelConfig(task="backbone", virtual_batch_size=8),
    "transformer": models.FTTransformerConfig(task="backbone", num_attn_blocks=1, num_heads=2),
}


def make_generator():
    return torch.Generator().manual_seed(0)


def compute_loss(objective, rows):
    return objective.compute_loss(rows.to_batch(), make_generator())


def pretrain_core(encoder, **settings):
    config = COREConfig(encoder_config=encoder, decoder_config=STOCHASTIC_BACKBONES["mlp"], **settings)
    tabular_model = pretrain_model(config, max_epochs=1)
    tabular_model.model.train().zero_grad()
    return tabular_model.model.objective, tabular_model.datamodule.table[:24]


def compute_consistency_loss(objective, rows):
    """Returns the loss on `rows`, with the generator in its initial state when the corruption starts."""
    consistency = replace(objective.consistency, unlabeled_batch_size=len(rows))
    with patch.object(EncodedTable, "sample_with_replacement", return_value=rows):
        return consistency.compute_loss(objective.network, rows, objective.corruption_source, make_generator())


def test_penalty_gives_the_decoder_no_gradient():
    objective, rows = pretrain_core(make_mlp_config())
    compute_loss(objective, rows).terms["penalty"].backward()
    assert all(p.grad is None for p in objective.decoder.parameters())
    assert all(p.grad.abs().sum() > 0 for p in objective.encoder.backbone.parameters())


@pytest.mark.parametrize("encoder", STOCHASTIC_BACKBONES.values(), ids=STOCHASTIC_BACKBONES)
def test_penalty_is_zero_for_identical_replacements_and_updates_no_running_statistics(encoder, monkeypatch):
    objective, rows = pretrain_core(encoder, columns_per_row=None)
    reference = copy.deepcopy(objective)
    monkeypatch.setattr(objective.corruption_source, "replace", lambda rows, *_: rows.values.t())
    torch.manual_seed(0)
    assert compute_loss(objective, rows).terms["penalty"].item() == pytest.approx(0, abs=1e-9)
    torch.manual_seed(0)
    reference.reconstruct(rows)
    assert are_state_dicts_equal(copy_state_dict(objective), copy_state_dict(reference))
    assert all(module.training for module in objective.modules())


DETERMINISTIC_MLP = make_mlp_config(batch_norm_continuous_input=False)
EXACT_PENALTY_CASES = {
    "perceptron": ({"encoder_config": DETERMINISTIC_MLP, "decoder_config": make_mlp_config("8")}, None),
    "bins and feature gates": ({}, None),
    "narrow decoder": (
        {"encoder_config": DETERMINISTIC_MLP, "decoder_config": make_mlp_config("2", activation="Tanh")},
        None,
    ),
    "smooth encoder": ({"encoder_config": make_mlp_config(activation="GELU", batch_norm_continuous_input=False)}, None),
    "parametric activation": (
        {
            "encoder_config": make_mlp_config(
                activation="PReLU", initialization="random", batch_norm_continuous_input=False
            )
        },
        None,
    ),
    "zero-size embedding": (
        {"encoder_config": make_mlp_config(embedding_dims=[(4, 2), (4, 0)], batch_norm_continuous_input=False)},
        None,
    ),
    "only continuous": ({"encoder_config": DETERMINISTIC_MLP}, {"categorical_cols": []}),
    "only categorical": ({"encoder_config": DETERMINISTIC_MLP}, {"continuous_cols": []}),
    "other backbone": ({"encoder_config": models.GANDALFConfig("backbone", batch_norm_continuous_input=False)}, None),
}
TILING_SETTINGS = {
    "untiled": {},
    "tiled": {
        "methods.penalty.MAX_UNTILED_COPY_COUNT": 1,
        "methods.core.MAX_UNTILED_COPY_COUNT": 1,
        "methods.penalty._TILE_ROW_COUNT": 5,
        "methods.penalty._TILE_COLUMN_COUNT": 2,
    },
}


@pytest.mark.parametrize("tiling_settings", TILING_SETTINGS.values(), ids=TILING_SETTINGS)
@pytest.mark.parametrize(("networks", "data"), EXACT_PENALTY_CASES.values(), ids=EXACT_PENALTY_CASES)
def test_core_objective_matches_one_pass_per_column(networks, data, tiling_settings, monkeypatch):
    for name, value in tiling_settings.items():
        monkeypatch.setattr(f"pt_core_plugin.{name}", value)
    tabular_model = pretrain_model(
        COREConfig(**networks, alpha=0.7, knockoffs="gaussian", columns_per_row=None), data=data
    )
    objective, rows = tabular_model.model.objective.train(), tabular_model.datamodule.table[:24]
    knockoffs = tabular_model.datamodule.table[24:48].values
    monkeypatch.setattr(objective.corruption_source, "replace", lambda *_: knockoffs.t())
    frozen_decoder = copy.deepcopy(objective.decoder).requires_grad_(False)

    def reconstruct_with_frozen_decoder(values):
        sizes = [rows.schema.continuous, *rows.schema.cardinalities]
        continuous, *category_logits = frozen_decoder(objective.encoder(rows.like(values))).split(sizes, dim=1)
        return torch.cat([continuous, *(logits.softmax(1) for logits in category_logits)], dim=1)

    loss = compute_loss(objective, rows).total
    expected_loss = cell_errors(objective.decoder(objective.encoder(rows)), rows).sum(1).mean()
    for j in range(rows.schema.columns):
        replaced = rows.values.clone()
        replaced[:, j] = knockoffs[:, j]
        expected_loss = (
            expected_loss
            + 0.7
            * (reconstruct_with_frozen_decoder(rows.values) - reconstruct_with_frozen_decoder(replaced))
            .square()
            .sum(1)
            .mean()
        )
    torch.testing.assert_close(loss, expected_loss)
    parameters = [p for p in objective.parameters() if p is not objective.encoder.column_scale]
    torch.testing.assert_close(*(torch.autograd.grad(x, parameters, retain_graph=True) for x in (loss, expected_loss)))


def test_exact_penalty_of_a_perceptron_is_exactly_zero_for_identical_replacements(monkeypatch):
    tabular_model = pretrain_model(COREConfig(knockoffs="gaussian", columns_per_row=None), max_epochs=1)
    monkeypatch.setattr(tabular_model.model.corruption_source, "replace", lambda rows, *_: rows.values.t())
    value = compute_loss(tabular_model.model.objective, tabular_model.datamodule.table[:24]).terms["penalty"]
    gradients = torch.autograd.grad(value, list(tabular_model.model.encoder.backbone.parameters()))
    assert value == 0 and not any(gradient.any() for gradient in gradients)


@pytest.mark.parametrize("precision", ["32", "bf16-mixed"])
def test_exact_core_learns_on_the_default_network(precision):
    history = pretrain_model(COREConfig(knockoffs="gaussian", columns_per_row=None), precision=precision).model.history
    assert history[-1]["valid_loss"] < history[0]["valid_loss"]


@pytest.mark.parametrize("label", ["drawn", "changed"])
def test_vime_objective(label):
    tabular_model = pretrain_model(VIMEConfig(encoder_config=make_mlp_config(), alpha=3.0, mask_label=label))
    objective, rows = tabular_model.model.objective.eval(), tabular_model.datamodule.table[:24]
    corrupted, mask = objective.corruption_source.corrupt(rows, 0.3, make_generator())
    assert corrupted.find_changed_values(rows).sum() < mask.sum()
    expected = mask if label == "drawn" else corrupted.find_changed_values(rows)
    probabilities = objective.reconstruct(corrupted)[:, -5:].sigmoid()
    loss, terms, _ = compute_loss(objective, rows)
    torch.testing.assert_close(terms["mask"], -torch.where(expected, probabilities, 1 - probabilities).log().mean())
    torch.testing.assert_close(loss, terms["mask"] + 3 * terms["reconstruction"])


@pytest.mark.parametrize(("task", "target"), [("classification", "tier"), ("regression", "price")])
@pytest.mark.parametrize("method", ["core", "vime"])
def test_consistency_matches_a_loop(method, task, target, monkeypatch):
    consistency = ConsistencyConfig(method, columns_per_row=None, views=3)
    tabular_model = build_model(
        SemiSupervisedConfig(
            task,
            encoder_config=make_mlp_config(batch_norm_continuous_input=False, dropout=0.5),
            consistency=consistency,
            learning_rate=0.05,
        ),
        {"target": [target]},
    )
    tabular_model.fit(make_frame(60), unlabeled=make_frame(100, 1))
    objective, rows = tabular_model.model.objective.train(), tabular_model.datamodule.table[:6]
    member, knockoffs = objective.network.members[0], tabular_model.datamodule.table[6:12].values
    monkeypatch.setattr(objective.corruption_source, "replace", lambda *_: knockoffs.t())
    value = compute_consistency_loss(objective, rows)

    def predict_row(row):
        output = member.eval()(rows.like(row[None]))[0]
        return output.softmax(0) if task == "classification" else output

    if method == "core":
        pairs = [
            (row, torch.where(torch.arange(5) == j, knockoffs[i], row))
            for i, row in enumerate(rows.values)
            for j in range(5)
        ]
    else:
        views, mask = objective.corruption_source.corrupt(rows.like(rows.values.repeat(3, 1)), 0.3, make_generator())
        pairs = [
            (rows.values[i], torch.where(mask[6 * k + i], views.values[6 * k + i], rows.values[i]))
            for i in range(6)
            for k in range(3)
        ]
    expected_loss = sum((predict_row(clean) - predict_row(perturbed)).square().sum() for clean, perturbed in pairs) / (
        6 if method == "core" else 18
    )
    torch.testing.assert_close(value, expected_loss)
    torch.testing.assert_close(*(torch.autograd.grad(x, list(member.parameters())) for x in (value, expected_loss)))


def test_masked_reconstruction_is_divided_by_the_expected_masked_count(pretrained_model):
    objective, rows = pretrained_model.model.objective.eval(), pretrained_model.datamodule.table[:24]
    corrupted, mask = objective.corruption_source.corrupt(rows, 0.3, make_generator())
    errors = cell_errors(objective.reconstruct(corrupted)[:, :-5], rows)
    torch.testing.assert_close(
        compute_loss(objective, rows).terms["reconstruction"], errors[mask].sum() / (24 * 5 * 0.3)
    )


def test_pseudo_labels_match_a_loop_and_the_class_priors():
    frame = make_frame(300).assign(y=lambda frame: frame["a"] > 0.8)
    config = SemiSupervisedConfig(
        "classification",
        encoder_config=make_mlp_config(batch_norm_continuous_input=False),
        consistency=ConsistencyConfig("pseudo_label", 5, warmup_steps=20),
        learning_rate=0.01,
    )
    tabular_model = build_model(config, max_epochs=20)
    tabular_model.fit(frame, unlabeled=make_frame(500, 1))
    objective, rows = tabular_model.model.objective, tabular_model.datamodule.table
    member = objective.network.members[0]
    labels = (3 * member(rows) + member.logit_adjustment).softmax(1).detach()
    assert labels[:, 1].mean().item() == pytest.approx(frame["y"].mean(), abs=0.07)
    view, _ = objective.corruption_source.corrupt(rows[:8], 0.3, make_generator())
    expected_loss = -sum(labels[i] @ member(view[i : i + 1])[0].log_softmax(0) for i in range(8)) / 8
    torch.testing.assert_close(compute_consistency_loss(objective, rows[:8]), expected_loss)


def test_exact_core_needs_no_more_memory_for_a_last_batch_of_one_row():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(80, 300))).add_prefix("x").assign(y=0)
    config = COREConfig(
        encoder_config=make_mlp_config("64-64", batch_norm_continuous_input=False),
        knockoffs="gaussian",
        columns_per_row=None,
    )
    tabular_model = pretrain_model(
        config, frame, {"continuous_cols": list(frame)[:-1], "categorical_cols": []}, max_epochs=1
    )

    def measure_largest_allocation(row_count):
        with torch.profiler.profile(profile_memory=True) as profile:
            compute_loss(tabular_model.model.objective, tabular_model.datamodule.table[:row_count])
        return max(event.self_cpu_memory_usage for event in profile.events())

    assert measure_largest_allocation(1) <= measure_largest_allocation(64)
