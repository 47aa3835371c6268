"""Suspension of the native thread pools' busy-waiting, which does not change torch's results.

The workers of OpenMP and BLAS busy-wait for each other after every operation. On an idle machine that saves a fifth of
a training step. If another process has taken a worker's core, each operation instead lasts a whole time slice, and
training is up to 60 times slower than on one thread.
"""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

import torch
from threadpoolctl import ThreadpoolController

_PARALLEL_TENSOR_SIZE = 2**16  # above the size from which torch parallelizes an elementwise operation
_POLLING_SECONDS, _MAX_BACKOFF_SECONDS = 0.04, 2.0
_BACKOFF_FACTOR = 5
_MAX_IDLE_PREEMPTION_COUNT = 2  # in one polling interval
_MAX_IDLE_CORE_DEFICIT = 0.35  # A worker that shares its core with another process loses at least half of it.


@cache
def _get_native_pools(api: str) -> ThreadpoolController:
    return ThreadpoolController().select(user_api=api)


def _hold_oversized_team(stop: threading.Event, seconds: float) -> None:
    """Makes the workers of GNU OpenMP sleep when they wait, until this thread exits.

    It reads its wait policy only when it is loaded, but it also stops busy-waiting while it has more threads than
    there are cores.
    """
    torch.get_num_threads()  # The first call in a thread resets its OpenMP limit.
    with _get_native_pools("openmp").limit(limits=(os.cpu_count() or 1) + 1):
        torch.ones(_PARALLEL_TENSOR_SIZE, device="cpu")
    stop.wait(seconds)


def _detect_contention(stop: threading.Event, thread_count: int) -> bool:
    """Returns whether the process is preempted, and so lacks CPU time for its threads, during one polling interval."""
    import resource  # Windows lacks this module.

    start_time, start_cpu_time = time.perf_counter(), time.process_time()
    initial_count = resource.getrusage(resource.RUSAGE_SELF).ru_nivcsw
    stop.wait(_POLLING_SECONDS)
    preemption_count = resource.getrusage(resource.RUSAGE_SELF).ru_nivcsw - initial_count
    used_core_count = (time.process_time() - start_cpu_time) / (time.perf_counter() - start_time)
    return preemption_count > _MAX_IDLE_PREEMPTION_COUNT and used_core_count < thread_count - _MAX_IDLE_CORE_DEFICIT


def _monitor_contention(stop: threading.Event, thread_count: int) -> None:
    """Makes OpenMP's workers sleep at first, which protects a short call, and again whenever the cores are busy."""
    seconds = _POLLING_SECONDS
    while not stop.is_set():
        holder = threading.Thread(target=_hold_oversized_team, args=[stop, seconds])
        holder.start()
        holder.join()
        while not stop.is_set() and not _detect_contention(stop, thread_count):
            seconds = _POLLING_SECONDS
        seconds = min(_BACKOFF_FACTOR * seconds, _MAX_BACKOFF_SECONDS)


class _SharedLimit:
    """The process-wide state of `limit_busy_waiting`. The first thread to enter sets it, and the last resets it."""

    def __init__(self) -> None:
        self.lock, self.entry_count, self.stack = threading.Lock(), 0, ExitStack()

    def acquire(self) -> None:
        with self.lock:
            if not self.entry_count:
                self.stack.enter_context(_get_native_pools("blas").limit(limits=1))
            if not self.entry_count and sys.platform == "linux" and torch.get_num_threads() > 1:
                stop = threading.Event()
                monitor = threading.Thread(
                    target=_monitor_contention, args=[stop, torch.get_num_threads()], daemon=True
                )
                monitor.start()
                self.stack.callback(monitor.join)
                self.stack.callback(stop.set)
            self.entry_count += 1

    def release(self) -> None:
        with self.lock:
            self.entry_count -= 1
            if not self.entry_count:
                self.stack.close()


_SHARED_LIMIT = _SharedLimit()


@contextmanager
def limit_busy_waiting() -> Iterator[None]:
    """In this context or decorated function, BLAS has one thread, and OpenMP busy-waits only while cores are free."""
    _SHARED_LIMIT.acquire()
    try:
        yield
    finally:
        _SHARED_LIMIT.release()
