"""The side effects of a run on the process, the model and the file system."""

import logging
import os
import random
import signal
import subprocess
import sys
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import numpy as np
import pandas as pd
import pytest
import pytorch_lightning as pl
import torch
from helpers import (
    CONTINUOUS,
    are_state_dicts_equal,
    build_model,
    copy_state_dict,
    finetune_model,
    make_frame,
    make_mlp_config,
    make_trainer_config,
    pretrain_model,
)
from pytorch_lightning.utilities import rank_zero_only
from pytorch_tabular import TabularModel
from torch.optim.optimizer import register_optimizer_step_post_hook

from pt_core_plugin import COREConfig, Knockoffs, SemiSupervisedClassifier, SemiSupervisedConfig, VIMEConfig

FRAME = make_frame()
LOAD_BEST = {"checkpoints": "valid_loss", "load_best": True}
SLURM_VARIABLES = {"NTASKS": "1", "JOB_NAME": "job", "JOB_ID": "7", "PROCID": "0", "LOCALID": "0", "NODEID": "0"}


def make_classifier():
    return SemiSupervisedClassifier(effort=0.02, folds=2, random_state=0)


def make_failing_callback(error, step=7):
    def raise_at_step(trainer, *_):
        if trainer.global_step == step:
            raise error

    return pl.callbacks.LambdaCallback(on_train_batch_end=raise_at_step)


def get_process_state():
    levels = [logging.getLogger(name).level for name in ("", "pytorch_lightning", "lightning_fabric")]
    flags = torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.benchmark, torch.get_num_threads()
    random_states = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    return (
        random_states,
        flags,
        levels,
        dict(os.environ),
        list(warnings.filters),
        [*map(signal.getsignal, (signal.SIGINT, signal.SIGTERM))],
    )


@pytest.mark.parametrize("deterministic", [False, True])
def test_process_state_is_restored(deterministic, request):
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(not deterministic)
    before = get_process_state()
    finetuned_model = finetune_model(
        pretrain_model(COREConfig(make_mlp_config(dropout=0.1)), deterministic=deterministic)
    )
    finetuned_model.cross_validate(2, FRAME, verbose=False)
    finetuned_model.predict(FRAME, test_time_augmentation=True)
    finetuned_model.save_model("model")
    TabularModel.load_model("model").evaluate(FRAME, verbose=False)
    make_classifier().fit(FRAME[CONTINUOUS], FRAME["y"])
    Knockoffs("conditional", 0).fit(FRAME.head(20))
    assert get_process_state() == before


def test_threads_give_the_serial_result():
    def fit_and_predict(seed):
        model = pretrain_model(VIMEConfig(make_mlp_config(dropout=0.2), seed=seed))
        return model.embed(FRAME).to_numpy(), make_classifier().fit(FRAME[CONTINUOUS], FRAME["y"]).predict_proba(FRAME)

    with ThreadPoolExecutor(2) as pool:
        parallel_results = list(pool.map(fit_and_predict, [1, 2]))
    np.testing.assert_equal(parallel_results, [fit_and_predict(1), fit_and_predict(2)])


TWO_THREAD_SCRIPT = """
import numpy as np, torch
from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from pt_core_plugin import SelfSupervisedEncoder, SemiSupervisedClassifier

torch.set_num_threads(2)
X, y = load_iris(return_X_y=True)
nested = {"nested": make_pipeline(SelfSupervisedEncoder(effort=0.02), LogisticRegression())}
model = SemiSupervisedClassifier(effort=0.05, folds=2, extra_estimators=nested, random_state=0)
first, second = (model.fit(X, np.where(np.arange(150) % 3, np.nan, y)).predict_proba(X) for _ in range(2))
assert {"nested", "fine-tuned"} <= set(model.summary_.index)
assert (first == second).all() and (first.argmax(1) == y).mean() > 0.85
assert torch.from_numpy(np.full(200_000, -720.0)).exp().mul(1.0).numpy().all(), "a thread flushes subnormals to zero"
"""


def test_multithreaded_fit_terminates_and_is_reproducible():
    subprocess.run([sys.executable, "-c", TWO_THREAD_SCRIPT], check=True, timeout=300)


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
def test_failed_refit_restores_the_previous_model(error, monkeypatch):
    model = pretrain_model()
    finetuned_model, estimator = finetune_model(model, FRAME), make_classifier().fit(FRAME[CONTINUOUS], FRAME["y"])

    def get_outputs():
        return (
            model.embed(FRAME).to_numpy(),
            finetuned_model.predict(FRAME).to_numpy(),
            estimator.predict(FRAME),
            model.config.seed,
        )

    before, state, callbacks = get_outputs(), get_process_state(), [make_failing_callback(error)]
    for refit in (
        lambda: model.pretrain(make_frame(seed=1), seed=5, callbacks=callbacks),
        lambda: finetuned_model.finetune(max_epochs=5, callbacks=callbacks),
        lambda: finetuned_model.fit(FRAME.assign(y=FRAME["tier"]), max_epochs=5, callbacks=callbacks),
    ):
        with pytest.raises(error):
            refit()
    monkeypatch.setattr(torch.Tensor, "backward", lambda *_, **__: (_ for _ in ()).throw(error))
    with pytest.raises(error):
        estimator.fit(FRAME[["a"]], FRAME["tier"])
    np.testing.assert_equal(get_outputs(), before)
    assert get_process_state() == state


def test_default_fit_writes_no_warning_or_progress_bar_to_a_log(capfd):
    with warnings.catch_warnings(action="error"):
        model = pretrain_model(COREConfig(knockoffs="conditional"), make_frame(40), progress_bar="simple", **LOAD_BEST)
        finetune_model(model, trainer_config=make_trainer_config(progress_bar="rich")).predict(FRAME)
        make_classifier().fit(FRAME[CONTINUOUS], FRAME["y"]).predict(FRAME)
    output = "".join(capfd.readouterr())
    assert not any(marker in output for marker in ("it/s", "step/s", "\r", "━", "WARNING"))


def test_resuming_in_mid_epoch_gives_the_uninterrupted_model():
    every_step = pl.callbacks.ModelCheckpoint("steps", "{step}", every_n_train_steps=1, save_top_k=-1)
    uninterrupted = build_model(VIMEConfig(make_mlp_config(dropout=0.2)))
    resumed = build_model(VIMEConfig(make_mlp_config(dropout=0.2)))
    uninterrupted.pretrain(FRAME, callbacks=[every_step])
    for step in (2, 4, 6):
        resumed.pretrain(FRAME, ckpt_path=f"steps/step={step}.ckpt", callbacks=[every_step])
        assert resumed.trainer.global_step == uninterrupted.trainer.global_step
        assert are_state_dicts_equal(copy_state_dict(resumed.model), copy_state_dict(uninterrupted.model))


@pytest.mark.parametrize(
    ("config", "frame"),
    [
        (VIMEConfig(make_mlp_config()), make_frame(seed=1)),
        (VIMEConfig(make_mlp_config(), alpha=1), FRAME),
        (VIMEConfig(make_mlp_config("4")), FRAME),
        (VIMEConfig(make_mlp_config(), seed=1), FRAME),
    ],
    ids=["rows", "setting", "network", "seed"],
)
def test_checkpoint_of_another_run_raises_value_error(config, frame):
    path = pretrain_model(**LOAD_BEST).trainer.checkpoint_callback.best_model_path
    with pytest.raises(ValueError, match=r"checkpoint.*another run"):
        build_model(config).pretrain(frame, max_epochs=3, ckpt_path=path)


def test_slurm_job_resumes_only_from_its_own_requeue_checkpoint(tmp_path, monkeypatch):
    def simulate_requeue(trainer, module):
        if trainer.current_epoch == 1:
            trainer.save_checkpoint(Path(trainer.default_root_dir, "hpc_ckpt_1.ckpt"))
            raise RuntimeError("requeued")

    def get_trained_epochs(frame):
        epochs = []
        recorder = pl.callbacks.LambdaCallback(
            on_train_epoch_end=lambda trainer, _: epochs.append(trainer.current_epoch)
        )
        build_model(VIMEConfig(make_mlp_config())).pretrain(frame, callbacks=[recorder])
        return epochs

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    unrelated_model, expected = pretrain_model(frame=make_frame(seed=1)), copy_state_dict(pretrain_model().model)
    unrelated_model.trainer.save_checkpoint("hpc_ckpt_1.ckpt")
    for name, value in SLURM_VARIABLES.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert are_state_dicts_equal(copy_state_dict(pretrain_model().model), expected)
    with pytest.raises(RuntimeError, match="requeued"):
        build_model(VIMEConfig(make_mlp_config())).pretrain(
            FRAME, callbacks=[pl.callbacks.LambdaCallback(on_train_epoch_start=simulate_requeue)]
        )
    assert get_trained_epochs(make_frame(seed=2)) == [0, 1]
    assert get_trained_epochs(FRAME) == [1] and get_trained_epochs(FRAME) == [0, 1]


def test_estimator_result_is_unchanged_under_slurm(monkeypatch, tmp_path):
    expected = make_classifier().fit(FRAME[CONTINUOUS], FRAME["y"]).predict_proba(FRAME)
    for name, value in (SLURM_VARIABLES | {"NTASKS": "4", "PROCID": "3"}).items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    np.testing.assert_array_equal(make_classifier().fit(FRAME[CONTINUOUS], FRAME["y"]).predict_proba(FRAME), expected)
    assert os.environ["SLURM_NTASKS"] == "4" and not list(tmp_path.iterdir())


def test_only_stale_default_checkpoints_are_removed():
    pretrain_model(**LOAD_BEST, checkpoints_name="custom")
    with pytest.raises(RuntimeError):
        build_model(VIMEConfig(make_mlp_config()), **LOAD_BEST).pretrain(
            FRAME, callbacks=[make_failing_callback(RuntimeError)]
        )
    preserved_paths = set(Path("saved_models").iterdir())
    for seed in range(3):
        model = pretrain_model(seed=seed, **LOAD_BEST)
        finetuned_model = finetune_model(model)
    latest_paths = {
        Path(trained_model.trainer.checkpoint_callback.best_model_path) for trained_model in (model, finetuned_model)
    }
    assert len(preserved_paths) == 2 and set(Path("saved_models").resolve().iterdir()) == {
        p.resolve() for p in preserved_paths | latest_paths
    }


@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_validation_end", "on_train_end"])
def test_sigterm_exits_with_status_143(pretrained_model, hook):
    callbacks = [pl.callbacks.LambdaCallback(**{hook: lambda *_: signal.raise_signal(signal.SIGTERM)})]
    model = pretrained_model.create_finetune_model("classification", train=FRAME, teacher=False)
    for train in (
        build_model(VIMEConfig(make_mlp_config())).pretrain,
        model.fit,
        lambda _, **kwargs: model.finetune(**kwargs),
    ):
        with pytest.raises(SystemExit) as raised:
            train(FRAME, callbacks=callbacks)
        assert raised.value.code == 143


def test_sigterm_stops_an_evaluation(finetuned_model, monkeypatch):
    monkeypatch.setattr(pl.LightningModule, "on_test_end", lambda _: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit) as raised:
        finetuned_model.evaluate(FRAME)
    assert raised.value.code == 143


def test_sigterm_stops_an_estimator(request):
    """The process's own handler stays installed during training, so the default one would terminate the process."""
    active_handlers = []

    def exit_process(signal_number, _):
        active_handlers.append(signal.getsignal(signal_number))
        sys.exit(128 + signal_number)

    original_handler = signal.signal(signal.SIGTERM, exit_process)
    request.addfinalizer(lambda: signal.signal(signal.SIGTERM, original_handler))
    hook = register_optimizer_step_post_hook(lambda *_: signal.raise_signal(signal.SIGTERM))
    with hook, pytest.raises(SystemExit) as raised:
        make_classifier().fit(FRAME[CONTINUOUS], FRAME["y"])
    assert raised.value.code == 143
    assert active_handlers == [exit_process]


@pytest.mark.parametrize("rank", [0, 1])
def test_loaded_model_evaluates_in_a_slurm_job_with_two_tasks(finetuned_model, rank, monkeypatch):
    finetuned_model.save_model("model")
    expected = finetuned_model.evaluate(FRAME, verbose=False)
    for name, value in (SLURM_VARIABLES | {"NTASKS": "2", "PROCID": str(rank)}).items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    monkeypatch.setattr(rank_zero_only, "rank", rank)
    assert TabularModel.load_model("model").evaluate(FRAME, verbose=False) == expected
    assert rank_zero_only.rank == rank


@pytest.mark.parametrize(
    ("task", "target", "expected"),
    [
        ("ssl", "y", "2dc7ff4eb1afbeaa"),
        ("classification", "y", "05d131d816c33824"),
        ("regression", "price", "55500894bc6c8c55"),
    ],
)
@pytest.mark.parametrize("new_fields", [{}, {"new_option": None, "new_list": []}], ids=["current", "new_empty_fields"])
def test_checkpoint_fingerprint_equals_that_of_release_0_2(task, target, expected, new_fields):
    index = np.arange(40)
    frame = pd.DataFrame({"a": index % 7 * 1.0, "c": np.array(list("uvw"))[index % 3], "y": index % 2})
    config = VIMEConfig() if task == "ssl" else SemiSupervisedConfig(task)
    data_settings = {"target": [target], "continuous_cols": ["a"], "categorical_cols": ["c"]}
    model = build_model(config, data_settings, max_epochs=1, **LOAD_BEST)
    model.config.update(new_fields)
    train = model.pretrain if task == "ssl" else model.fit
    trainer = train(frame.assign(price=index * 7 % 11 + 0.1))
    assert torch.load(trainer.checkpoint_callback.best_model_path)["run"] == expected


@pytest.mark.parametrize(
    "environment",
    [
        {f"SLURM_{name}": value for name, value in (SLURM_VARIABLES | {"NTASKS": "2", "PROCID": "1"}).items()},
        {"TORCHELASTIC_RUN_ID": "run", "RANK": "1", "LOCAL_RANK": "1", "GROUP_RANK": "0", "WORLD_SIZE": "2"},
    ],
    ids=["slurm", "torchrun"],
)
def test_a_single_device_fit_loads_the_best_checkpoint_at_any_cluster_rank(environment, monkeypatch):
    settings = LOAD_BEST | {"checkpoints_mode": "max", "devices": 1}
    expected = copy_state_dict(pretrain_model(**settings).model)
    assert not are_state_dicts_equal(copy_state_dict(pretrain_model().model), expected)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(rank_zero_only, "rank", 1)  # Lightning reads it from the environment on import.
    assert are_state_dicts_equal(copy_state_dict(pretrain_model(**settings).model), expected)
    assert rank_zero_only.rank == 1


@pytest.mark.parametrize("path", ["~/runs", "memory://runs", "file://{home}/runs"])
def test_checkpoints_path_takes_the_home_directory_and_urls(path, tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
    for name, value in SLURM_VARIABLES.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    path = path.format(home=Path.home())
    model = pretrain_model(**LOAD_BEST, checkpoints_path=path)
    filesystem, directory = fsspec.url_to_fs(path)
    (checkpoint,) = filesystem.ls(directory, detail=False)
    model.pretrain(FRAME, max_epochs=3, ckpt_path=f"{path}/{Path(checkpoint).name}")
    assert model.trainer.current_epoch == 3 and not list(tmp_path.iterdir())
