from dataclasses import replace

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from helpers import PRETEXTS, build_model, finetune_model, make_frame, make_mlp_config, pretrain_model
from pytorch_tabular import TabularModel, available_models, models

from pt_core_plugin import COREConfig, SemiSupervisedConfig, VIMEConfig
from pt_core_plugin.nn.encoder import Encoder

ATTENTION = {"num_attn_blocks": 1, "num_heads": 2}
BACKBONES = [
    make_mlp_config(use_batch_norm=True),
    models.AutoIntConfig("backbone", **ATTENTION),
    models.DANetConfig("backbone", n_layers=2, abstlay_dim_1=4, k=2, virtual_batch_size=2),
    models.FTTransformerConfig("backbone", **ATTENTION),
    models.GANDALFConfig("backbone", gflu_stages=2),
    models.GatedAdditiveTreeEnsembleConfig("backbone", gflu_stages=1, num_trees=2, tree_depth=2),
    models.NodeConfig("backbone", num_trees=8, depth=2),
    models.TabNetModelConfig("backbone", virtual_batch_size=16),
    models.TabTransformerConfig("backbone", **ATTENTION),
    models.StackingModelConfig(
        "backbone", model_configs=[make_mlp_config(), models.FTTransformerConfig("backbone", **ATTENTION)]
    ),
]
for_each_backbone = pytest.mark.parametrize("backbone", BACKBONES, ids=lambda config: type(config).__name__)


def test_backbone_list_covers_all_available_models():
    assert {type(config).__name__ for config in BACKBONES} == set(available_models()) - {"MDNConfig"}


@for_each_backbone
@pytest.mark.parametrize("method", [COREConfig, VIMEConfig])
def test_pretrain_finetune_save_load_predict(method, backbone):
    # 65 training rows leave a last batch of one.
    model = pretrain_model(
        method(encoder_config=backbone, decoder_config=make_mlp_config("8"), few_label_defaults=True),
        make_frame(81),
        max_epochs=1,
    )
    finetuned_model, test = finetune_model(model, teacher=False, folds=1), make_frame(20, 2)
    model.save_model("pretrained")
    finetuned_model.save_model("finetuned")
    embeddings, predictions = model.embed(test), finetuned_model.predict(test)
    assert np.isfinite(embeddings).all(axis=None) and embeddings.std().max() > 0
    assert predictions["y_yes_probability"].between(0, 1).all() and predictions["y_yes_probability"].std() > 0
    pd.testing.assert_frame_equal(TabularModel.load_model("pretrained").embed(test), embeddings, check_exact=True)
    pd.testing.assert_frame_equal(TabularModel.load_model("finetuned").predict(test), predictions, check_exact=True)


@for_each_backbone
@pytest.mark.parametrize("data", [{"categorical_cols": []}, {"continuous_cols": []}], ids=["continuous", "categorical"])
def test_semi_supervised_training_with_one_column_type(backbone, data):
    config = SemiSupervisedConfig("classification", encoder_config=backbone, few_label_defaults=True)
    model = build_model(config, data, max_epochs=1)
    model.fit(make_frame(50), unlabeled=make_frame(50, 1))
    assert np.isfinite(model.evaluate(make_frame(20, 2), verbose=False)[0]["test_loss"])


@for_each_backbone
def test_onnx_runs_at_any_batch_size(backbone):
    model = pretrain_model(VIMEConfig(encoder_config=backbone, few_label_defaults=True), make_frame(50), max_epochs=1)
    if isinstance(backbone, models.NodeConfig):
        with pytest.raises(NotImplementedError, match="pytorch"):
            model.save_model_for_inference("model.onnx", "onnx")
        return
    model.save_model_for_inference("model.onnx", "onnx")
    batch = model.datamodule.prepare_inference_dataloader(make_frame(7)).dataset[:]
    (embeddings,) = onnxruntime.InferenceSession("model.onnx").run(None, {name: x.numpy() for name, x in batch.items()})
    np.testing.assert_allclose(embeddings, model.embed(make_frame(7)), atol=1e-4)


@for_each_backbone
def test_backbone_works_as_a_decoder(backbone):
    model = pretrain_model(
        COREConfig(encoder_config=make_mlp_config(), decoder_config=backbone), make_frame(50), max_epochs=1
    )
    assert np.isfinite(model.model.history[0]["valid_loss"])


@for_each_backbone
@pytest.mark.parametrize("method", [config for config in PRETEXTS if config not in (COREConfig, VIMEConfig)])
def test_backbone_works_with_the_other_pretext_methods(method, backbone):
    model = pretrain_model(method(encoder_config=backbone), make_frame(41), max_epochs=1)
    assert np.isfinite(model.model.history[0]["valid_loss"]) and model.embed(make_frame(9)).std().max() > 0


@pytest.mark.parametrize("field", ["_model_name", "_backbone_name"])
@pytest.mark.parametrize("is_stacking_member", [False, True])
def test_saved_spec_that_names_a_function_raises_value_error(pretrained_model, field, is_stacking_member, monkeypatch):
    calls = []
    monkeypatch.setattr(models.category_embedding, "record_call", lambda *args, **_: calls.append(args), raising=False)
    state = pretrained_model.model.encoder.get_state()
    spec = state["arguments"]["spec"]
    settings = spec.backbone_settings | {field: "record_call"}
    if is_stacking_member:
        settings = spec.backbone_settings | {"model_configs": [settings]}
    state["arguments"]["spec"] = replace(spec, backbone_settings=settings)
    with pytest.raises(ValueError, match=f"{field}='record_call'.*is not a torch module"):
        Encoder.from_state(state)
    assert not calls
