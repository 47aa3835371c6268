import os

import pytest
import torch
from helpers import finetune_model, pretrain_model
from threadpoolctl import threadpool_limits

# The networks are tiny, so more threads only contend, here and in the processes that tests start.
os.environ |= {"OMP_NUM_THREADS": "1", "MPLBACKEND": "Agg"}
torch.set_num_threads(1)
threadpool_limits(1)


@pytest.fixture(autouse=True)
def _own_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def pretrained_model():
    """A pretrained model. Tests must leave it unchanged."""
    return pretrain_model()


@pytest.fixture(scope="session")
def finetuned_model(pretrained_model):
    return finetune_model(pretrained_model, learning_rate=0.02)
