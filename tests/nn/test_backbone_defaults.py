import logging

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import make_frame, make_mlp_config, pretrain_model
from pytorch_tabular import TabularModel, models

from pt_core_plugin import VIMEConfig
from pt_core_plugin.config_utils import to_builtin_types
from pt_core_plugin.data.table import EncodedTable, Schema
from pt_core_plugin.integration import finetuning
from pt_core_plugin.nn.encoder import Encoder, EncoderSpec

ATTENTION = {"num_attn_blocks": 1, "num_heads": 2}
TRANSFORMER = models.FTTransformerConfig("backbone", **ATTENTION)
GATED_BACKBONES = [
    make_mlp_config(),
    TRANSFORMER,
    models.AutoIntConfig("backbone", **ATTENTION),
    models.DANetConfig("backbone", n_layers=2, abstlay_dim_1=4, k=2),
    models.GANDALFConfig("backbone", gflu_stages=2),
    models.GatedAdditiveTreeEnsembleConfig("backbone", gflu_stages=1, num_trees=2, tree_depth=2),
    models.NodeConfig("backbone", num_trees=8, depth=2),
    models.TabTransformerConfig("backbone", **ATTENTION),
]
UNGATED_BACKBONES = [
    models.TabNetModelConfig("backbone"),
    models.StackingModelConfig("backbone", model_configs=[make_mlp_config(), TRANSFORMER]),
]
SCHEMA = Schema(2, (3, 4), (1,))
LABELED = make_frame(40, 1)


def get_class_name(config):
    return type(config).__name__


def resolve_config(backbone, **settings):
    config = VIMEConfig(backbone, **settings)
    config.resolve_defaults()
    return config


def make_encoder_spec(backbone):
    return EncoderSpec.from_config(to_builtin_types(resolve_config(backbone)) | {"batch_size": 256}, SCHEMA)


def get_finetune_settings(model, task="classification", **arguments):
    """Returns the resolved `teacher`, `weigh_columns` and `folds`."""
    config = model.create_finetune_model(task, train=LABELED, **arguments).config
    return config.teacher, config.weigh_columns, config.folds


@pytest.fixture(scope="module")
def transformer_model():
    return pretrain_model(VIMEConfig(TRANSFORMER, few_label_defaults=True), batch_size=128, max_epochs=1)


@pytest.fixture
def skip_teacher(monkeypatch):
    monkeypatch.setattr("pt_core_plugin.methods.supervised.SupervisedObjective.initialize_from_teacher", lambda *_: 0)


@pytest.mark.parametrize("backbone", GATED_BACKBONES + UNGATED_BACKBONES, ids=get_class_name)
def test_input_defaults_are_on_where_supported_and_one_switch_disables_them(backbone):
    config, plain = resolve_config(backbone), resolve_config(backbone, few_label_defaults=False)
    is_gated = backbone in GATED_BACKBONES
    assert (config.quantile_scores, config.numeric_bins, config.column_scale) == (True, 8 * is_gated, is_gated)
    assert (plain.quantile_scores, plain.numeric_bins, plain.column_scale) == (False, 0, False)
    backbone_configs = [config.encoder_config, *getattr(config.encoder_config, "model_configs", [])]
    assert not any(each.batch_norm_continuous_input for each in backbone_configs)
    assert plain.encoder_config.batch_norm_continuous_input and backbone.batch_norm_continuous_input


def test_explicit_settings_override_the_defaults():
    assert resolve_config(TRANSFORMER, few_label_defaults=False, numeric_bins=4).numeric_bins == 4
    assert resolve_config(TRANSFORMER, batch_norm_continuous_input=True).encoder_config.batch_norm_continuous_input
    with pytest.raises(ValueError, match="few_label_defaults"):
        VIMEConfig(few_label_defaults="off")


@pytest.mark.parametrize("backbone", GATED_BACKBONES, ids=get_class_name)
def test_a_zero_feature_gate_removes_only_its_column(backbone):
    torch.manual_seed(0)
    encoder = Encoder(make_encoder_spec(backbone)).eval()
    values = torch.cat([torch.randn(64, 2), torch.randint(3, (64, 2))], dim=1)
    values[::5, 1] = torch.nan
    for gated_index in range(SCHEMA.columns):
        encoder.set_feature_gates((torch.arange(SCHEMA.columns) != gated_index).float())
        expected = encoder(EncodedTable(values, SCHEMA))
        for index in range(SCHEMA.columns):
            shuffled = values.clone()
            shuffled[:, index] = values[:, index].roll(1)
            assert torch.allclose(encoder(EncodedTable(shuffled, SCHEMA)), expected, atol=1e-6) == (
                index == gated_index
            )


def test_bins_add_no_tokens():
    tokens = Encoder(make_encoder_spec(TRANSFORMER)).embed(EncodedTable(torch.zeros(3, 4), SCHEMA).to_batch())
    assert tokens.shape[1] == SCHEMA.columns + 1  # One column has a missing indicator.


@pytest.mark.usefixtures("skip_teacher")
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({}, (True, True, 5)),
        ({"consistency": "vime"}, (True, True, 5)),
        ({"augmentation": "gaussian"}, (True, True, 5)),
        ({"loss": torch.nn.CrossEntropyLoss(torch.tensor([1.0, 9.0]))}, (False, True, 5)),
        ({"train_sampler": torch.utils.data.SequentialSampler(range(40))}, (False, True, 1)),
        ({"groups": np.arange(40) % 4}, (True, True, 1)),
        ({"few_label_defaults": False}, (False, False, 1)),
        ({"few_label_defaults": False, "folds": 2}, (False, False, 2)),
    ],
)
def test_an_argument_disables_only_the_defaults_that_conflict_with_it(transformer_model, arguments, expected):
    assert get_finetune_settings(transformer_model, **arguments) == expected


@pytest.mark.usefixtures("skip_teacher")
def test_fine_tuning_inherits_the_switch():
    model = pretrain_model(VIMEConfig(make_mlp_config(), few_label_defaults=False), max_epochs=1)
    assert get_finetune_settings(model) == (False, False, 1)
    assert get_finetune_settings(model, few_label_defaults=True) == (True, False, 5)


@pytest.mark.usefixtures("skip_teacher")
def test_an_expensive_backbone_gets_fewer_folds():
    backbone = models.FTTransformerConfig("backbone")
    model = pretrain_model(VIMEConfig(backbone, few_label_defaults=True), LABELED, max_epochs=1)
    assert get_finetune_settings(model) == (True, True, 3)


@pytest.mark.usefixtures("skip_teacher")
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [({}, (64, 0.003)), ({"teacher": False}, (128, 0.001)), ({"batch_size": 100, "learning_rate": 0.01}, (100, 0.01))],
)
def test_a_teacher_sets_the_step_defaults_of_a_deep_backbone(transformer_model, arguments, expected):
    config = transformer_model.create_finetune_model("classification", train=LABELED, **arguments).config
    assert (config.batch_size, config.learning_rate) == expected


@pytest.mark.usefixtures("skip_teacher")
@pytest.mark.parametrize("verbose", [True, False])
def test_a_verbose_model_logs_the_resolved_settings(transformer_model, verbose, monkeypatch, caplog):
    monkeypatch.setattr(transformer_model, "verbose", verbose)
    monkeypatch.setattr(finetuning.logger, "handlers", [caplog.handler])
    with caplog.at_level(logging.INFO):
        get_finetune_settings(transformer_model, folds=2)
    assert ("FTTransformerModel with teacher=True, weigh_columns=True, folds=2" in caplog.text) == verbose


def test_a_bounded_transformer_starts_from_its_teacher_and_saves_and_explains(transformer_model):
    model = transformer_model.create_finetune_model(
        "regression", train=make_frame(60, 1), target="price", target_range=[(0, 2e5)], folds=2
    )
    test = make_frame(30, 2)
    assert (model.predict(test)["price_prediction"] - test["price"]).std() < 0.7 * test["price"].std()
    model.finetune(max_epochs=1)
    model.save_model("finetuned")
    pd.testing.assert_frame_equal(TabularModel.load_model("finetuned").predict(test), model.predict(test))
    attributions = model.explain(test).abs().mean()
    assert attributions["a"] > attributions["grade"]
