"""The CPU threads of a call. Their number depends on the size of the work, and never on the load of the machine."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from multiprocessing.pool import ThreadPool
from typing import TypeVar

import torch
from torch import nn

from pt_core_plugin.ops.busy_waiting import limit_busy_waiting

Item = TypeVar("Item")
Result = TypeVar("Result")
# Below this many multiply-adds in a forward pass, a second thread saves less time than its synchronization takes.
_MIN_PARALLEL_WORK = 8_000_000


@contextmanager
def _use_one_thread() -> Iterator[None]:
    """Limits torch in the calling thread. That also sets the default of new threads, which another thread resets."""
    with ExitStack() as stack:
        if (thread_count := torch.get_num_threads()) > 1:
            stack.callback(torch.set_num_threads, thread_count)
            torch.set_num_threads(1)
            thread = threading.Thread(target=torch.set_num_threads, args=[thread_count])
            thread.start()
            thread.join()
        yield


def count_work(module: nn.Module, row_count: int) -> float:
    """Estimates the multiply-adds of a forward pass. Other networks than plain perceptrons always count as large."""
    if any(getattr(each, "has_train_mode_layers", False) for each in module.modules()):
        return math.inf
    return row_count * sum(parameter.numel() for parameter in module.parameters())


def select_threads(work: float) -> AbstractContextManager[None]:
    """Returns a context in which small `work` runs on one thread, and large `work` on all of the caller's threads."""
    return _use_one_thread() if work < _MIN_PARALLEL_WORK else limit_busy_waiting()


@contextmanager
def start_tasks(function: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Iterator[Result]]:
    """Yields the results of `function`, in order. Each task has one thread, out of as many as torch has."""

    def run_task(item: Item) -> Result:
        with _use_one_thread():
            return function(item)

    thread_count = min(torch.get_num_threads(), len(items))
    if thread_count <= 1:
        yield map(run_task, items)
        return
    with limit_busy_waiting(), ExitStack() as stack:
        pool = ThreadPool(thread_count)
        stack.callback(pool.join)
        yield stack.enter_context(pool).imap(run_task, items)


def map_tasks(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Waits for the results of `start_tasks`."""
    with start_tasks(function, items) as results:
        return list(results)
