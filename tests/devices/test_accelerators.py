import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import (
    CONTINUOUS,
    are_state_dicts_equal,
    build_model,
    copy_state_dict,
    finetune_model,
    make_frame,
    make_mlp_config,
    pretrain_model,
)
from pytorch_lightning.accelerators import MPSAccelerator
from pytorch_tabular import TabularModel
from torch.utils import backend_registration

from pt_core_plugin import COREConfig, Knockoffs, SelfSupervisedEncoder

CAN_SIMULATE = hasattr(backend_registration, "_setup_privateuseone_for_python_backend")


@pytest.mark.parametrize(
    "device",
    [
        pytest.param("sim", marks=pytest.mark.skipif(not CAN_SIMULATE, reason="needs a later torch")),
        pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")),
    ],
)
def test_documented_workflows(device):
    directory, plugins = Path(__file__).parent, ["-p", "simulated"] if device == "sim" else []
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", *plugins, "flows.py"]
    result = subprocess.run(command, cwd=directory, env=os.environ | {"DEVICE": device}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def test_auto_skips_mps_and_samplers_reject_it(monkeypatch):
    monkeypatch.setattr(MPSAccelerator, "is_available", staticmethod(lambda: True))
    monkeypatch.setattr("lightning_fabric.accelerators.mps.MPSAccelerator.is_available", staticmethod(lambda: True))
    monkeypatch.setattr("pytorch_lightning.accelerators.mps._get_all_available_mps_gpus", lambda: [0], raising=False)
    assert pretrain_model(COREConfig(make_mlp_config()), accelerator="auto").trainer.strategy.root_device.type == "cpu"
    with pytest.raises(ValueError, match=r"accelerator='mps'.*Use 'cpu'"):
        build_model(COREConfig(make_mlp_config()), accelerator="mps").pretrain(make_frame())
    with pytest.raises(ValueError, match=r"device='mps'.*Use 'cpu'"):
        Knockoffs(device="mps").fit(make_frame())


def test_work_on_the_cpu_never_initializes_cuda(monkeypatch):
    init_calls = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    for module in (torch.cuda, torch.cuda.random):
        monkeypatch.setattr(module, "_lazy_init", lambda: init_calls.append(True))
    finetune_model(pretrain_model(COREConfig(make_mlp_config(), knockoffs="conditional"), make_frame(40))).save_model(
        "model"
    )
    TabularModel.load_model("model").evaluate(make_frame(), verbose=False)
    SelfSupervisedEncoder(effort=0.01, accelerator="cpu").fit(make_frame()[CONTINUOUS])
    assert not init_calls


def test_core_penalty_treats_sync_batch_norm_as_batch_norm():
    tabular_model = pretrain_model(COREConfig(make_mlp_config(use_batch_norm=True), knockoffs="gaussian"), max_epochs=1)
    model, rows = tabular_model.model.objective.train(), tabular_model.datamodule.table[:24]

    def compute_penalty():
        return model.method.losses(model, rows, torch.Generator().manual_seed(0))["penalty"]

    initial_state = copy_state_dict(model)
    expected, expected_state = compute_penalty(), copy_state_dict(model)
    model.load_state_dict(initial_state)
    torch.nn.SyncBatchNorm.convert_sync_batchnorm(model)
    torch.testing.assert_close(compute_penalty(), expected)
    assert are_state_dicts_equal(copy_state_dict(model), expected_state)
