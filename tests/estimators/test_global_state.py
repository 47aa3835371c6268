"""The estimators train their networks without Lightning, a lock or changes to process-wide state."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from helpers import CATEGORICAL, CONTINUOUS, make_frame, make_mlp_config
from torch.optim.optimizer import register_optimizer_step_post_hook

from pt_core_plugin import SelfSupervisedEncoder, SemiSupervisedRegressor, VIMEConfig
from pt_core_plugin.ops.global_state import GLOBAL_STATE_LOCK

FRAME = make_frame()
X, Y = FRAME[CONTINUOUS + CATEGORICAL], FRAME["price"].where(FRAME.index < 60)
BARRIER_TIMEOUT_SECONDS = 60


def fit_and_predict(seed=0, **settings):
    """Runs pretraining, fine-tuning and self-training."""
    regressor = SemiSupervisedRegressor(effort=0.04, folds=2, pseudo_labels=True, random_state=seed, **settings)
    assert {"fine-tuned", "self-trained"} <= set(regressor.fit(X, Y).summary_.index)
    return regressor.predict(X)


def get_random_states():
    _, numpy_key, numpy_position, *_ = np.random.get_state()
    return random.getstate(), numpy_key.tolist(), numpy_position, torch.get_rng_state().tolist()


def get_cuda_functions():
    return {name: value for name, value in vars(torch.cuda).items() if callable(value)}


def is_lock_available():
    is_acquired = GLOBAL_STATE_LOCK.acquire(blocking=False)
    if is_acquired:
        GLOBAL_STATE_LOCK.release()
    return is_acquired


def test_training_steps_hold_no_lock_and_change_no_global_state(monkeypatch):
    monkeypatch.setattr(pl.Trainer, "__init__", lambda *_, **__: pytest.fail("fit created a Lightning Trainer."))
    random_states, cuda_functions, checked_optimizers = get_random_states(), get_cuda_functions(), set()

    def check_step(optimizer, *_):
        assert executor.submit(is_lock_available).result()  # The lock is reentrant, so this needs another thread.
        assert get_random_states() == random_states
        assert get_cuda_functions() == cuda_functions
        checked_optimizers.add(optimizer)

    with ThreadPoolExecutor(1) as executor, register_optimizer_step_post_hook(check_step):
        fit_and_predict()
    assert len(checked_optimizers) == 3
    assert get_random_states() == random_states


def test_two_threads_train_concurrently():
    barrier = threading.Barrier(2, timeout=BARRIER_TIMEOUT_SECONDS)

    def fit_and_transform(seed):
        return SelfSupervisedEncoder(effort=0.1, random_state=seed).fit_transform(X)

    expected = [fit_and_transform(seed) for seed in (0, 1)]
    with register_optimizer_step_post_hook(lambda *_: barrier.wait()), ThreadPoolExecutor(2) as executor:
        np.testing.assert_array_equal(list(executor.map(fit_and_transform, (0, 1))), expected)
    assert not np.allclose(*expected)


def test_threads_with_dropout_give_the_sequential_results():
    pretraining, random_states = VIMEConfig(make_mlp_config(dropout=0.2)), get_random_states()
    expected = [fit_and_predict(seed, pretraining=pretraining) for seed in (0, 1)]
    with ThreadPoolExecutor(2) as executor:
        actual = list(executor.map(lambda seed: fit_and_predict(seed, pretraining=pretraining), (0, 1)))
    np.testing.assert_array_equal(actual, expected)
    assert get_random_states() == random_states
