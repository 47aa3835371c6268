"""Training and inference on Parquet paths and pyarrow datasets."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.dataset as ds
import pytest
import pytorch_lightning as pl
import torch
from helpers import PRETEXTS, are_state_dicts_equal, build_model, make_frame, make_mlp_config, pretrain_model
from pytorch_tabular import TabularModel

from pt_core_plugin import (
    KnockoffSelector,
    SelfSupervisedEncoder,
    SemiSupervisedClassifier,
    SemiSupervisedConfig,
    SemiSupervisedRegressor,
    VIMEConfig,
)
from pt_core_plugin.integration import datamodule, streaming

FEATURES = ["a", "b", "count", "colour", "grade"]
UNSCALED = {"normalize_continuous_features": False}


@pytest.fixture(autouse=True)
def _small_memory(monkeypatch):
    monkeypatch.setattr(datamodule, "_MAX_PRETRAINING_SAMPLE_ROW_COUNT", 200)
    monkeypatch.setattr(streaming, "_MAX_WINDOW_ROW_COUNT", 300)


def write_parts(frame, stops=(), **settings):
    Path("rows").mkdir()
    for index, (start, stop) in enumerate(zip((0, *stops), (*stops, len(frame)), strict=True)):
        frame[start:stop].to_parquet(f"rows/{index:03}.parquet", **settings)
    return "rows"


def make_numbered_frame(row_count=1500):
    return make_frame(row_count).assign(a=range(row_count))


def build_vime(data=None, **settings):
    return build_model(VIMEConfig(make_mlp_config()), data, **{"batch_size": 128} | settings)


@pytest.mark.parametrize(("stops", "group_size"), [((), None), ((10, 1200), 400), (range(25, 1500, 25), None)])
def test_epoch_has_each_training_row_once_and_is_shuffled(stops, group_size):
    path = write_parts(make_numbered_frame(), stops, row_group_size=group_size)
    module = build_vime(UNSCALED).prepare_dataloader(path)
    loader = module.train_dataloader()
    first, second = ([batch["continuous"][:, 0] for batch in loader] for _ in range(2))
    validation = module.validation_dataset.rows.values[:, 0]
    assert len(first) == len(loader) and {len(batch) for batch in first[:-1]} == {128} and len(validation) == 40
    assert torch.cat([*first, validation]).sort().values.tolist() == list(range(1500))
    assert all(0.3 < (batch < 750).float().mean() < 0.7 for batch in first[:-1])
    assert not torch.equal(first[0], second[0])


def test_preprocessing_is_fitted_on_all_files():
    frame = make_numbered_frame().sort_values("colour")
    frame.to_parquet("rows", partition_cols=["colour"])
    preprocessor = build_vime().prepare_dataloader(Path("rows")).preprocessor
    assert set(preprocessor.categories[0]) == {"red", "green", "blue"}
    assert preprocessor.scaling.moments[0, 0] == pytest.approx(750, abs=100)


def test_small_source_gives_the_model_of_its_frame(pretrained_model):
    model = pretrain_model(frame=ds.dataset(write_parts(make_frame(), [50])))
    assert are_state_dicts_equal(model.model.state_dict(), pretrained_model.model.state_dict())


@pytest.mark.parametrize("method", PRETEXTS)
def test_values_that_the_sample_lacks_are_trained_on(method):
    frame = make_frame(1000)
    frame.loc[1, ["a", "colour"]], frame.loc[2, "colour"] = None, "rare"
    model = pretrain_model(method(make_mlp_config()), write_parts(frame), batch_size=500, max_epochs=1)
    assert 0 not in model.datamodule.preprocessor.missing_indicator_columns
    assert np.isfinite(model.model.history[0]["train_loss"])


def test_placeholder_rows_are_not_streamed():
    frame = make_numbered_frame()
    frame.loc[:699, FEATURES] = [-1, 0, 0, "red", 0]
    loader = build_vime(UNSCALED).prepare_dataloader(write_parts(frame)).train_dataloader()
    values = [batch["continuous"][:, 0] for batch in loader]
    assert len(values) == len(loader) and torch.cat(values).min() >= 700


@pytest.mark.parametrize("step", [7, 12, 15])
def test_resumed_run_equals_the_uninterrupted_run(step):
    path = write_parts(make_frame(1500), [600])
    checkpoint = pl.callbacks.ModelCheckpoint("steps", "{step}", every_n_train_steps=step, save_top_k=-1)
    expected, resumed = build_vime(), build_vime()
    expected.pretrain(path, callbacks=[checkpoint])
    resumed.pretrain(path, ckpt_path=f"steps/step={step}.ckpt")
    assert are_state_dicts_equal(resumed.model.state_dict(), expected.model.state_dict())
    make_frame(5).to_parquet("rows/new.parquet")
    with pytest.raises(ValueError, match="another run"):
        build_vime().pretrain(path, ckpt_path=f"steps/step={step}.ckpt")


def test_corrupt_page_is_named_before_training():
    path = Path(write_parts(make_frame(1500), [100, 200, 201, *range(250, 1500, 50)]), "002.parquet")
    path.write_bytes(b"PAR1" + bytes(20) + path.read_bytes()[24:])
    with pytest.raises(ValueError, match=path.name):
        build_vime().prepare_dataloader("rows")


def test_unsupported_arguments_raise(finetuned_model):
    path = write_parts(make_frame())
    with pytest.raises(ValueError, match="train_sampler and groups"):
        build_vime().pretrain(path, groups="tier")
    with pytest.raises(TypeError, match="cannot be a list"):
        build_vime().pretrain([path])
    with pytest.raises(TypeError, match="read_batches"):
        finetuned_model.evaluate(path)
    with pytest.raises(TypeError, match="read_batches"):
        SemiSupervisedClassifier().fit(path, make_frame()["y"])


def test_model_is_saved_loaded_and_finetuned_without_the_files():
    model = build_model(VIMEConfig(make_mlp_config(), knockoffs="gaussian"), batch_size=500)
    model.pretrain(write_parts(make_frame(1000)), validation="rows/000.parquet")
    assert len(model.datamodule.stream) == 1000
    shutil.rmtree("rows")
    model.save_model("model")
    loaded = TabularModel.load_model("model")
    assert loaded.embed(make_frame()).equals(model.embed(make_frame()))
    finetuned = loaded.create_finetune_model("classification", train=make_frame(), consistency="vime")
    finetuned.finetune()
    assert len(finetuned.predict(make_frame())) == 160


def test_inference_on_a_source_equals_that_on_its_frame(finetuned_model, monkeypatch):
    monkeypatch.setattr("pt_core_plugin.data.sources._MAX_BATCH_ROW_COUNT", 64)
    frame = make_frame()
    path = write_parts(frame, [30])
    for method in (finetuned_model.embed, finetuned_model.predict):
        pd.testing.assert_frame_equal(method(path), method(frame), atol=1e-5)
        pd.testing.assert_frame_equal(method(next(ds.dataset(path).to_batches())), method(frame[:30]))


def test_unlabeled_source_equals_its_frame_in_a_tabular_model():
    models = [build_model(SemiSupervisedConfig("classification", encoder_config=make_mlp_config())) for _ in range(2)]
    for model, unlabeled in zip(models, (make_frame(), write_parts(make_frame(), [30])), strict=True):
        model.fit(make_frame(60, 1), unlabeled=unlabeled)
    assert are_state_dicts_equal(*(model.model.state_dict() for model in models))


@pytest.mark.parametrize(("estimator", "target"), [(SemiSupervisedClassifier, "y"), (SemiSupervisedRegressor, "price")])
def test_unlabeled_source_equals_its_frame_in_a_predictor(estimator, target):
    labeled, frame = make_frame(40, 1), make_frame()
    predictions = [
        estimator(effort=0.02, folds=2, random_state=0)
        .fit(labeled[FEATURES], labeled[target], unlabeled=rows)
        .predict(rows)
        for rows in (frame, write_parts(frame, [30]))
    ]
    np.testing.assert_array_equal(*predictions)


def test_selector_reads_an_unlabeled_source():
    labeled, frame = make_frame(100, 1), make_frame()
    with pytest.raises(ValueError, match=r"unlabeled is missing the columns \['z'\]"):
        KnockoffSelector().fit(labeled[FEATURES].assign(z=0), labeled["y"], unlabeled=write_parts(frame))
    assert (
        KnockoffSelector(random_state=0).fit(labeled[["a", "grade"]], labeled["y"], unlabeled="rows").get_support()[0]
    )


def test_encoder_on_a_source_equals_that_on_its_frame():
    frame = make_frame()[FEATURES]
    encoder = SelfSupervisedEncoder(effort=0.02, random_state=0)
    np.testing.assert_array_equal(encoder.fit_transform(write_parts(frame, [30])), encoder.fit_transform(frame))


DDP_SCRIPT = """
import pytorch_lightning as pl, torch
from helpers import *
from pt_core_plugin.integration import datamodule, streaming

class RowRecorder(pl.Callback):
    rows = []
    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        self.rows += batch["continuous"][:, 0].tolist()

datamodule._MAX_PRETRAINING_SAMPLE_ROW_COUNT, streaming._MAX_WINDOW_ROW_COUNT = 200, 300
data = {"normalize_continuous_features": False, "validation_split": 0}
model = build_model(VIMEConfig(make_mlp_config()), data, max_epochs=1, devices=2, trainer_kwargs={"strategy": "ddp"})
trainer = model.pretrain("rows", callbacks=[RowRecorder()])
torch.save((RowRecorder.rows, model.model.state_dict()), f"rank{trainer.global_rank}.pt")
trainer.strategy.barrier()
"""


def test_two_processes_share_uneven_files():
    write_parts(make_numbered_frame(1025), [3, 250, 300, 520, 770])
    Path("train.py").write_text(DDP_SCRIPT)
    loopback = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    environment = os.environ | loopback | {"PYTHONPATH": os.pathsep.join(map(str, Path(__file__).parents[1:3]))}
    subprocess.run([sys.executable, "train.py"], check=True, env=environment, timeout=300)
    (first_rows, first_state), (second_rows, second_state) = (torch.load(f"rank{rank}.pt") for rank in (0, 1))
    assert len(first_rows) == len(second_rows) == 513 and {*first_rows, *second_rows} == set(range(1025))
    assert are_state_dicts_equal(first_state, second_state)
