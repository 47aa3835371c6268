"""The size of the work selects the threads, and the caller's settings stay as they are."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from helpers import CATEGORICAL, CONTINUOUS, make_frame, pretrain_model
from threadpoolctl import threadpool_info, threadpool_limits
from torch.optim.optimizer import register_optimizer_step_post_hook

from pt_core_plugin import SemiSupervisedClassifier, VIMEConfig
from pt_core_plugin.ops.busy_waiting import limit_busy_waiting

FRAME = make_frame(600)
X, Y = FRAME[CONTINUOUS + CATEGORICAL], FRAME["y"].where(FRAME.index < 60)
# Prints the voluntary context switches of 200 parallel operations, which are separated by short serial work.
SLEEP_COUNT_SCRIPT = """
import resource, threading, time, torch
from pt_core_plugin.ops.busy_waiting import _hold_oversized_team
torch.set_num_threads(2)
values, stop = torch.ones(2**17), threading.Event()
threading.Thread(target=_hold_oversized_team, args=[stop, 60]).start()
time.sleep(0.5)
initial_count = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
for _ in range(200):
    values.add_(1)
    sum(range(5000))
print(resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw - initial_count)
stop.set()
"""


@pytest.fixture(autouse=True)
def _two_threads():
    with threadpool_limits(2):
        torch.set_num_threads(2)
        yield
        torch.set_num_threads(1)


def get_settings():
    with ThreadPoolExecutor(1) as executor:
        new_thread_default = executor.submit(torch.get_num_threads).result()
    pool_sizes = {pool["filepath"]: pool["num_threads"] for pool in threadpool_info()}
    return torch.get_num_threads(), new_thread_default, pool_sizes, threading.active_count()


@pytest.mark.parametrize(("batch_size", "expected_count"), [(32, 1), (256, 2)])
def test_only_large_steps_use_several_threads(batch_size, expected_count):
    counts = set()
    with register_optimizer_step_post_hook(lambda *_: counts.add(get_settings()[:2])):
        pretrain_model(VIMEConfig(), FRAME, batch_size=batch_size, max_epochs=1)
    assert counts == {(expected_count, 2)}
    assert torch.get_num_threads() == 2


def test_a_seed_gives_one_model_and_the_settings_are_restored():
    def fit_and_predict():
        classifier = SemiSupervisedClassifier(effort=0.05, random_state=0, progress=False)
        return classifier.fit(X, Y).predict_proba(X)

    expected, settings = fit_and_predict(), get_settings()
    assert settings[:2] == (2, 2) and set(settings[2].values()) == {2}
    np.testing.assert_array_equal(fit_and_predict(), expected)
    with pytest.raises(ValueError, match="folds"):
        SemiSupervisedClassifier(folds=0).fit(X, Y)
    assert get_settings() == settings


def test_the_last_of_two_overlapping_calls_restores_the_settings():
    settings, first, second = get_settings(), limit_busy_waiting(), limit_busy_waiting()
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"} == {1}
    second.__exit__(None, None, None)
    assert get_settings() == settings


@pytest.mark.skipif(sys.platform != "linux", reason="torch uses GNU OpenMP only on Linux")
def test_an_oversized_team_makes_openmp_workers_sleep():
    result = subprocess.run([sys.executable, "-c", SLEEP_COUNT_SCRIPT], capture_output=True, text=True, check=True)
    assert int(result.stdout) > 100
