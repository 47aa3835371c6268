"""Models that earlier releases saved. `saves/write.py` wrote them."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pytorch_tabular import TabularModel

DIRECTORIES = sorted(path.parent for path in Path(__file__).parents[1].glob("saves/*/*/outputs.csv"))
parametrize_directories = pytest.mark.parametrize(
    "directory", DIRECTORIES, ids=lambda path: f"{path.parent.name}-{path.name}"
)


def compute_outputs(model, frame):
    return model.embed(frame) if model.config.task == "ssl" else model.predict(frame).select_dtypes("number")


@parametrize_directories
def test_outputs_match_the_release_before_and_after_saving_again(directory):
    frame, expected = pd.read_csv(directory.parent / "table.csv"), pd.read_csv(directory / "outputs.csv")
    model = TabularModel.load_model(directory)
    model.save_model("again")
    for loaded in (model, TabularModel.load_model("again")):
        pd.testing.assert_frame_equal(compute_outputs(loaded, frame), expected, check_dtype=False, atol=1e-5)


@parametrize_directories
def test_training_continues(directory):
    frame = pd.read_csv(directory.parent / "table.csv")
    model = TabularModel.load_model(directory)
    if model.config.task == "ssl":
        model.train(model.model, model.datamodule, max_epochs=1)
        model = model.create_finetune_model("classification", train=frame, learning_rate=0.02, consistency="core")
    before = compute_outputs(model, frame)
    if directory.name == "inference-only":
        model.fit(frame, max_epochs=5)
    else:
        model.finetune(max_epochs=5)
    after = compute_outputs(model, frame)
    assert np.isfinite(after).all(axis=None) and not np.allclose(after, before)
    assert model.model.history[-1]["train_loss"] < model.model.history[-5]["train_loss"]


def test_saving_over_a_released_directory_repairs_its_stub():
    shutil.copytree(DIRECTORIES[0], "model")
    TabularModel.load_model("model").save_model("model")
    with pytest.raises(ImportError, match="run `import pt_core_plugin`"):
        pd.read_pickle("model/datamodule.sav")
