import copy
import inspect
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import build_model, finetune_model, make_configs, make_frame, make_mlp_config, pretrain_model
from omegaconf import OmegaConf
from pytorch_tabular import TabularModel, available_ssl_models, models
from pytorch_tabular.ssl_models import SSLBaseModel

from pt_core_plugin import ConsistencyConfig, COREConfig, KnockoffConfig, SemiSupervisedConfig, VIMEConfig


def test_configs_are_registered_with_pytorch_tabular(pretrained_model):
    assert {"COREConfig", "VIMEConfig", "GaussianDAEConfig", "ContextEncoderConfig"} <= set(available_ssl_models())
    assert isinstance(pretrained_model, TabularModel) and isinstance(pretrained_model.model, SSLBaseModel)
    assert "model_config" in inspect.signature(TabularModel).parameters


def test_dataclass_dict_and_yaml_agree():
    Path("core.yml").write_text(
        "_config_name: COREConfig\nalpha: 1e-2\nknockoffs: gaussian\n"
        "encoder_config: {_config_name: GANDALFConfig, gflu_stages: 2}\ndecoder_config: {layers: 16-8}\n"
    )
    encoder = models.GANDALFConfig("backbone", gflu_stages=2)
    nested = {"_config_name": "GANDALFConfig", "gflu_stages": np.int64(2)}
    expected = build_model(
        COREConfig(encoder, make_mlp_config(), alpha=0.01, knockoffs=KnockoffConfig("gaussian"))
    ).config
    assert build_model("core.yml").config == build_model(Path("core.yml")).config == expected
    assert (
        build_model(
            COREConfig(nested, {"layers": "16-8"}, alpha=np.float64(0.01), knockoffs={"sampler": "gaussian"}),
            batch_size=np.int64(32),
        ).config
        == expected
    )
    assert hasattr(TabularModel(config=expected), "embed")


@pytest.mark.parametrize(
    ("construct", "message"),
    [
        (lambda: COREConfig(alpha=-1), "alpha.*-1"),
        (lambda: COREConfig(alpha="high"), "alpha.*'high'"),
        (lambda: COREConfig(alpha=float("nan")), "alpha.*nan"),
        (lambda: COREConfig(columns_per_row=1.5), "columns_per_row.*1.5"),
        (lambda: COREConfig(learning_rate=0), "learning_rate.*0"),
        (lambda: COREConfig(knockoffs=None), "knockoffs.*None"),
        (lambda: COREConfig(knockoffs={"samplr": "ddlk"}), "knockoffs.*'samplr'"),
        (lambda: COREConfig(encoder_config={"_config_name": "MDNConfig"}), "encoder_config.*MDNConfig"),
        (lambda: VIMEConfig(mask_probability=1.2), "mask_probability.*1.2"),
        (lambda: VIMEConfig(mask_label="drwn"), "mask_label.*'drwn'"),
        (lambda: KnockoffConfig("gausian"), "sampler.*'gausian'"),
        (lambda: ConsistencyConfig("mixup"), "method.*'mixup'"),
        (lambda: SemiSupervisedConfig("ssl"), "task.*'ssl'"),
        (lambda: SemiSupervisedConfig("regression", metrics=["rsme"]), "metrics.*'rsme'"),
        (lambda: SemiSupervisedConfig("regression", head_config={"layer": "8"}), "head_config.*'layer'"),
        (lambda: build_model(COREConfig(), precision="64"), "precision.*'64'"),
        (lambda: build_model(COREConfig(), batch_size=0), "batch_size.*0"),
        (lambda: build_model(COREConfig(), {"validation_split": 1.0}), "validation_split.*1.0"),
        (lambda: build_model({"_config_name": "COREConfig", "alpah": 1}), "'alpah'"),
    ],
)
def test_invalid_value_raises_error_naming_the_field(construct, message):
    with pytest.raises((ValueError, TypeError), match=message):
        construct()


def test_callers_frames_configs_and_callbacks_are_unchanged():
    configs = make_configs(COREConfig(encoder_config=make_mlp_config()), early_stopping="valid_loss")
    frame, callbacks = make_frame(), []
    original_configs = copy.deepcopy(configs)
    model = TabularModel(**configs)
    merged_config = OmegaConf.create(OmegaConf.to_container(model.config))
    original_merged_config = copy.deepcopy(merged_config)
    for candidate in (model, TabularModel(config=merged_config)):
        candidate.pretrain(frame, callbacks=callbacks, max_epochs=1, seed=3)
        finetune_model(candidate, frame).predict(frame)
    assert (
        configs == original_configs
        and merged_config == original_merged_config
        and callbacks == []
        and frame.equals(make_frame())
    )


class UserModel(TabularModel):
    def __init__(self):
        super().__init__(**make_configs(VIMEConfig(encoder_config=make_mlp_config())))

    def pretrain(self, *args):
        self.called = True
        return super().pretrain(*args)


def test_user_subclass_gets_the_overrides_and_can_be_pickled():
    model = UserModel()
    model.pretrain(make_frame())
    clone = pickle.loads(pickle.dumps(model))
    assert clone.called and isinstance(clone, UserModel)
    assert clone.embed(make_frame()).equals(pretrain_model().embed(make_frame()))


PYTORCH_TABULAR_SCRIPT = """
import numpy as np, pandas as pd
from pytorch_tabular import TabularModel
from pytorch_tabular.config import *
from pytorch_tabular.models import CategoryEmbeddingModelConfig as MLP
from pytorch_tabular.ssl_models import DenoisingAutoEncoderConfig as DAE

frame = pd.DataFrame(np.random.default_rng(0).normal(size=(100, 3)), columns=list("aby"))

def run_models():
    shared = dict(
        data_config=DataConfig(["y"], ["a", "b"]), optimizer_config=OptimizerConfig(),
        trainer_config=TrainerConfig(max_epochs=2, accelerator="cpu", progress_bar="none"),
    )
    supervised = TabularModel(model_config=MLP("regression"), **shared)
    dae = TabularModel(model_config=DAE(MLP("backbone")), **shared)
    supervised.fit(frame)
    supervised.save_model("saved_model")
    dae.pretrain(frame)
    finetuned = dae.create_finetune_model("regression", "LinearHead", {}, frame)
    finetuned.finetune()
    results = [supervised, TabularModel.load_model("saved_model"), finetuned]
    assert all(type(model) is TabularModel for model in results)
    return pd.concat([model.predict(frame) for model in results])

before = run_models()
import pt_core_plugin
assert before.equals(run_models())
"""


def test_import_does_not_change_results_of_pytorch_tabular_models():
    subprocess.run([sys.executable, "-c", PYTORCH_TABULAR_SCRIPT], check=True)
