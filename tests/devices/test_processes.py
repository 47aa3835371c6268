"""Distributed data-parallel training in two processes."""

import os
import subprocess
import sys
from pathlib import Path

import torch
from helpers import are_state_dicts_equal, make_frame
from pytorch_tabular import TabularModel

SCRIPT = """
import pytorch_lightning as pl, torch
from helpers import *
from pt_core_plugin import *

class BatchRecorder(pl.Callback):
    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        self.seed, self.rows = torch.initial_seed(), batch["continuous"][:, 0].clone()

ddp = dict(devices=2, checkpoints="valid_loss", load_best=True, trainer_kwargs={"strategy": "ddp"})
encoder = models.FTTransformerConfig("backbone", num_attn_blocks=1, num_heads=2)
results = {}

def save_result(name, model, recorder):
    model.save_model(name)
    path = model.trainer.checkpoint_callback.best_model_path
    results[name] = copy_state_dict(model.model), recorder.seed, recorder.rows, path, model.embed(make_frame())

core, recorder = build_model(COREConfig(encoder_config=encoder, knockoffs="conditional"), **ddp), BatchRecorder()
core.pretrain(make_frame(), callbacks=[recorder])
save_result("core", core, recorder)
finetuned = core.create_finetune_model(
    "classification", train=make_frame(81, 1), unlabeled=make_frame(), consistency="core", few_label_defaults=False
)
finetuned.finetune(callbacks=[recorder])
save_result("finetuned", finetuned, recorder)
config = SemiSupervisedConfig("classification", encoder_config=make_mlp_config(use_batch_norm=True), folds=2)
semi = build_model(config, **ddp | {"load_best": False})
semi.fit(make_frame(81, 1), unlabeled=make_frame(), callbacks=[recorder])
save_result("semi", semi, recorder)
for method in PRETEXTS:
    model = build_model(method(make_mlp_config()), **ddp, max_epochs=1)
    model.pretrain(make_frame(), callbacks=[recorder])
    save_result(method.__name__, model, recorder)
torch.save(results, f"rank{semi.trainer.global_rank}.pt")
semi.trainer.strategy.barrier()
"""


def test_ranks_have_equal_weights_and_different_batches():
    Path("train.py").write_text(SCRIPT)
    loopback = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    environment = os.environ | loopback | {"PYTHONPATH": os.pathsep.join(map(str, Path(__file__).parents[1:3]))}
    subprocess.run([sys.executable, "train.py"], check=True, env=environment, timeout=300)
    first, second = (torch.load(f"rank{rank}.pt", weights_only=False) for rank in (0, 1))
    for name, (state, seed, rows, checkpoint, embeddings) in first.items():
        assert name.endswith("Config") or any("corruption_source" in key for key in state)
        assert are_state_dicts_equal(state, second[name][0])
        assert seed != second[name][1] and not torch.equal(rows, second[name][2]) and checkpoint == second[name][3]
        assert TabularModel.load_model(name).embed(make_frame()).equals(embeddings)
