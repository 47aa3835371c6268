import copy
import resource
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import build_model, finetune_model, make_configs, make_frame, make_mlp_config, pretrain_model
from pytorch_tabular import TabularModel

from pt_core_plugin import COREConfig, SemiSupervisedConfig, SemiSupervisedRegressor, load_estimator

TEST_FRAME = make_frame(30, 9)


def run_python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


def test_new_process_requires_the_import_and_then_gives_identical_outputs(pretrained_model):
    semi = build_model(
        SemiSupervisedConfig("regression", augmentation="gaussian", folds=2),
        {"target": ["price"], "continuous_feature_transform": "yeo-johnson"},
    )
    semi.fit(make_frame(), target_transform=(np.log, np.exp))
    weighted = finetune_model(
        pretrained_model, loss=torch.nn.CrossEntropyLoss(torch.tensor([1.0, 3.0])), metrics=["auroc"]
    )
    pretrained_model.save_model("base")
    semi.save_model("semi", inference_only=True)
    weighted.save_model("weighted")
    outputs = [
        pretrained_model.embed(TEST_FRAME),
        semi.predict(TEST_FRAME),
        weighted.predict(TEST_FRAME),
        weighted.evaluate(TEST_FRAME, verbose=False),
    ]
    pd.to_pickle((TEST_FRAME, outputs), "expected.pkl")
    result = run_python(
        """
import pandas as pd
from pytorch_tabular import TabularModel
try:
    TabularModel.load_model("base")
except ImportError as error:
    print(error)
import pt_core_plugin
test, expected = pd.read_pickle("expected.pkl")
base, semi, weighted = map(TabularModel.load_model, ["base", "semi", "weighted"])
assert base.embed(test).equals(expected[0]) and semi.predict(test).equals(expected[1])
assert weighted.predict(test).equals(expected[2]) and weighted.evaluate(test) == expected[3]
"""
    )
    assert result.returncode == 0, result.stderr
    assert "import pt_core_plugin" in result.stdout


def test_loaded_model_overwrites_its_directory_and_continues_training(pretrained_model, finetuned_model):
    finetuned_model.save_model("model")
    TabularModel.load_model("model").save_model("model")
    loaded = TabularModel.load_model("model")
    assert loaded.predict(TEST_FRAME).equals(finetuned_model.predict(TEST_FRAME))
    loaded.finetune()
    assert not loaded.predict(TEST_FRAME).equals(finetuned_model.predict(TEST_FRAME))
    pretrained_model.save_model("model")
    assert (
        finetune_model(TabularModel.load_model("model"))
        .predict(TEST_FRAME)
        .equals(finetune_model(pretrained_model).predict(TEST_FRAME))
    )


def test_other_files_in_the_directory_are_kept(finetuned_model):
    Path("model/notes").mkdir(parents=True)
    files = [Path("model/notes/a.txt"), Path("model/config.yml"), Path("model/model.ckpt")]
    for file in files:
        file.write_text("mine")
    finetuned_model.save_model("model")
    assert all(file.read_text() == "mine" for file in files)
    assert TabularModel.load_model("model").predict(TEST_FRAME).equals(finetuned_model.predict(TEST_FRAME))


def test_directory_of_a_pytorch_tabular_model_is_rejected(finetuned_model):
    Path("datamodule.sav").touch()
    with pytest.raises(FileExistsError):
        finetuned_model.save_model(".")


def test_failed_or_killed_save_keeps_the_previous_model(pretrained_model, finetuned_model):
    finetuned_model.save_model("model")
    files = sorted(Path("model").iterdir())
    unpicklable = finetune_model(
        pretrained_model, task="regression", target="price", target_transform=(lambda y: y, lambda y: y)
    )
    with pytest.raises(Exception, match="lambda"):
        unpicklable.save_model("model")
    assert sorted(Path("model").iterdir()) == files
    killed = run_python(
        """
import os, signal, torch, pt_core_plugin
from pytorch_tabular import TabularModel
def write_and_kill(state, file):
    file.write(b"half a model")
    file.flush()
    os.kill(os.getpid(), signal.SIGKILL)
model, torch.save = TabularModel.load_model("model"), write_and_kill
model.save_model("model")
"""
    )
    assert killed.returncode == -signal.SIGKILL
    assert TabularModel.load_model("model").predict(TEST_FRAME).equals(finetuned_model.predict(TEST_FRAME))


def test_model_file_is_versioned_and_holds_no_pickled_class():
    finetune_model(pretrain_model(COREConfig()), consistency="core").save_model("model")
    path = "model/pt_core_plugin.pt"
    assert b"pt_core_plugin." not in Path(path).read_bytes()
    state = torch.load(path, weights_only=True)
    assert state["format_version"] == 3
    torch.save(state | {"format_version": 4}, path)
    with pytest.raises(ValueError, match="format 4"):
        TabularModel.load_model("model")


def test_inference_only_saves_no_rows():
    model = pretrain_model(
        COREConfig(encoder_config=make_mlp_config()), checkpoints="valid_loss", early_stopping="valid_loss"
    )
    finetuned_model = finetune_model(model, make_frame(), unlabeled=make_frame(), consistency="vime")

    def contains_rows(directory, rows):
        saved = b"".join(path.read_bytes() for path in Path(directory).iterdir())
        return rows.values[3].numpy().tobytes() in saved or rows.values[:6, 0].numpy().tobytes() in saved

    for saved_model in (model, finetuned_model):
        saved_model.save_model("model")
        assert contains_rows("model", saved_model.datamodule.table)
        saved_model.save_model("model", inference_only=True)
        saved_model.save_model_for_inference("model/network.pt")
        assert not contains_rows("model", saved_model.datamodule.table) and not contains_rows(
            "saved_models", saved_model.datamodule.table
        )
    with pytest.raises(ValueError, match="inference_only"):
        TabularModel.load_model("model").finetune()


def test_paths_expand_the_home_directory_and_reject_urls(finetuned_model, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    finetuned_model.save_model("~/model")
    finetuned_model.save_weights("~/weights.pt")
    finetuned_model.save_model_for_inference("~/network.pt")
    loaded = TabularModel.load_model("~/model")
    loaded.load_weights("~/weights.pt")
    assert loaded.predict(TEST_FRAME).equals(finetuned_model.predict(TEST_FRAME))
    with pytest.raises(ValueError, match="local path"):
        finetuned_model.save_model("memory://model")
    assert [path.name for path in tmp_path.iterdir()] == ["home"] and Path("home/network.pt").exists()


@pytest.mark.parametrize("method", ["save_model", "save_weights", "save_model_for_inference"])
def test_write_that_fails_at_any_offset_raises_os_error(finetuned_model, method):
    getattr(finetuned_model, method)("complete")
    size = Path("complete/pt_core_plugin.pt" if method == "save_model" else "complete").stat().st_size
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for limit in [*range(0, size, size // 20), size - 1]:
        with pytest.raises(OSError, match="too large"):
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limits[1]))
            try:
                getattr(finetuned_model, method)("truncated")
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_column_arguments_are_saved(pretrained_model):
    model = finetune_model(pretrained_model, make_frame().assign(weight=2.0), sample_weight="weight")
    model.save_model("model")
    assert TabularModel.load_model("model").column_arguments == {"sample_weight": "weight"}


class AnnotatedModel(TabularModel):
    def __init__(self, note):
        super().__init__(**make_configs(COREConfig(make_mlp_config())), verbose=False)
        self.note = note


@pytest.mark.parametrize("is_fitted", [False, True])
def test_model_in_an_estimator_keeps_its_subclass_and_attributes(is_fitted):
    model = AnnotatedModel("mine")
    if is_fitted:
        model.pretrain(make_frame())
    estimator = SemiSupervisedRegressor(pretraining=model)
    estimator.save_model("estimator")
    for loaded in (load_estimator("estimator", trusted=True).pretraining, copy.deepcopy(estimator).pretraining):
        assert isinstance(loaded, AnnotatedModel) and loaded.note == "mine"
        assert loaded.config == model.config and loaded.is_fitted == is_fitted
        assert not is_fitted or loaded.embed(TEST_FRAME).equals(model.embed(TEST_FRAME))
