"""The contract of every registered pretext method, including custom methods."""

import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from helpers import PRETEXTS, build_model, finetune_model, make_frame, make_mixed_rows, make_mlp_config, pretrain_model
from pytorch_tabular import TabularModel
from torch.nn import functional as F

from pt_core_plugin import (
    COREConfig,
    PretextConfig,
    SelfSupervisedEncoder,
    SemiSupervisedConfig,
    VIMEConfig,
    pretraining_report,
)
from pt_core_plugin.integration.conversion import make_flat_config
from pt_core_plugin.methods.pretext import PretextObjective
from pt_core_plugin.methods.supervised import SupervisedObjective
from pt_core_plugin.nn.fold_ensemble import FoldEnsemble


@dataclass
class MatchConfig(PretextConfig):
    """A custom method without a decoder, whose loss increases with the batch size."""

    mask_probability: float = 0.2

    def decoder_size(self, schema):
        return 0

    def losses(self, model, rows, generator):
        view, _ = model.corrupt(rows, self.mask_probability, generator)
        similarity = F.normalize(model.encoder(rows)) @ F.normalize(model.encoder(view)).t()
        return {"match": F.cross_entropy(5 * similarity, torch.arange(len(rows), device=rows.device))}


for_each_method = pytest.mark.parametrize("config", [*PRETEXTS, MatchConfig])


@for_each_method
def test_method_reduces_a_reproducible_validation_loss(config):
    model = pretrain_model(config(), make_frame(400), max_epochs=5)
    history = model.model.history
    assert history[-1]["valid_loss"] < history[0]["valid_loss"]
    validation_results = model.trainer.validate(model.model, model.datamodule.val_dataloader(), verbose=False)
    assert validation_results[0]["valid_loss"] == pytest.approx(history[-1]["valid_loss"])


@for_each_method
def test_method_from_a_dict_saves_loads_and_finetunes(config):
    model = pretrain_model(
        {"_config_name": config.__name__, "encoder_config": {"layers": "8"}, "few_label_defaults": False}
    )
    model.save_model("model")
    loaded = TabularModel.load_model("model")
    assert loaded.embed(make_frame()).equals(model.embed(make_frame()))
    assert finetune_model(loaded).predict(make_frame()).equals(finetune_model(model).predict(make_frame()))
    assert SelfSupervisedEncoder(config(make_mlp_config()), effort=0.01).fit_transform(
        make_frame()[["a", "colour"]]
    ).shape == (160, 8)


@pytest.mark.parametrize(
    "config",
    [
        *(config() for config in PRETEXTS),
        VIMEConfig(knockoffs="conditional"),
        COREConfig(knockoffs="ddlk"),
        COREConfig(knockoffs="conditional", columns_per_row=None),
        SemiSupervisedConfig("classification", augmentation="gaussian", consistency="core", folds=2),
    ],
    ids=lambda config: type(config).__name__,
)
@pytest.mark.filterwarnings("ignore:There are no unlabeled rows")
def test_training_step_accepts_any_batch_size_without_device_synchronization(config):
    tabular_model = build_model(config)
    datamodule = tabular_model.prepare_dataloader(make_frame(40))
    model = tabular_model.prepare_model(datamodule)
    loader_batch_loss = model.training_step(next(iter(datamodule.train_dataloader())), 0)
    batch = datamodule.train_dataset[:16]
    with torch.profiler.profile() as profile:
        small_batch_loss = model.training_step(batch, 0)
        small_batch_loss.backward()
    assert loader_batch_loss.isfinite() and small_batch_loss.isfinite()
    assert not {"aten::item", "aten::nonzero"} & {event.name for event in profile.events()}


def build_pretext_objective(config, schema):
    torch.manual_seed(0)
    return PretextObjective(make_flat_config(config, ["a", "b"], ["c", "d"]), schema)


def train_in_torch_loop(objective, batch):
    """Returns the loss of each step. All steps have the same noise, so only the weights change the loss."""
    optimizer, losses = torch.optim.Adam(objective.parameters(), lr=0.02), []
    for _ in range(30):
        loss = objective.compute_loss(batch, torch.Generator().manual_seed(0)).total
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def test_pretext_objective_trains_in_a_plain_torch_loop():
    rows = make_mixed_rows(64)
    objective = build_pretext_objective(VIMEConfig(make_mlp_config()), rows.schema)
    losses = train_in_torch_loop(objective, rows.to_batch())
    assert losses[-1] < 0.8 * losses[0]


def test_supervised_objective_trains_in_a_plain_torch_loop():
    rows = make_mixed_rows(64)
    labels = (rows.values[:, :1] > 0).long()
    spec = build_pretext_objective(VIMEConfig(make_mlp_config()), rows.schema).encoder.spec
    network = FoldEnsemble(spec, output_dim=2, class_counts=[2])
    train_in_torch_loop(SupervisedObjective(network, seed=0), rows.to_batch() | {"target": labels})
    assert (network.eval()(rows).argmax(1) == labels[:, 0]).float().mean() > 0.9


def test_batch_dependent_loss_is_validated_at_the_training_batch_size():
    model = pretrain_model(MatchConfig(make_mlp_config(), learning_rate=1e-9), make_frame(800), max_epochs=1)
    assert model.model.history[0]["valid_loss"] == pytest.approx(model.model.history[0]["train_loss"], abs=0.1)


def test_report_supports_a_method_without_a_decoder():
    report = pretraining_report(pretrain_model(MatchConfig(), max_epochs=5), make_frame(320, 1))
    assert report.losses.loc["match", "trivial"] == pytest.approx(np.log(32))
    assert report.losses.loc["match", "ratio"] < 0.8 and not report.collapsed and report.plot().axes
    with pytest.raises(ValueError, match="decoder_config"):
        pretrain_model(MatchConfig(decoder_config=make_mlp_config()))


def test_loading_names_the_missing_custom_method():
    pretrain_model(MatchConfig(make_mlp_config())).save_model("model")
    code = "import pt_core_plugin, pytorch_tabular; pytorch_tabular.TabularModel.load_model('model')"
    assert "needs MatchConfig" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr


def test_field_name_of_a_pytorch_tabular_config_raises_value_error():
    @dataclass
    class ClashingConfig(MatchConfig):
        strategy: str = "hard"

    with pytest.raises(ValueError, match="strategy"):
        build_model(ClashingConfig())


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"weights": lambda self: {"mach": 2}}, "mach"),
        ({"losses": lambda self, model, rows, generator: model.encoder(rows).mean()}, "dict of scalar"),
        ({"__annotations__": {"strength": float}, "strength": 1.0}, "@dataclass"),
        ({"decoder_size": lambda self, schema: 2}, "constant_output"),
    ],
)
def test_invalid_custom_method_raises_a_specific_error(members, message):
    invalid_config_class = type("InvalidConfig", (MatchConfig,), members | {"__module__": __name__})
    with pytest.raises((TypeError, ValueError), match=message):
        pretraining_report(pretrain_model(invalid_config_class(make_mlp_config())), make_frame())


def test_duplicate_method_name_raises_type_error():
    with pytest.raises(TypeError, match="VIMEConfig"):
        type("VIMEConfig", (MatchConfig,), {"__module__": __name__})
