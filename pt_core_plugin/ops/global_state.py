"""Temporary changes to the state that all threads of the process share."""

import random
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch

# It is held only while process-wide state, such as a global random generator, is changed.
GLOBAL_STATE_LOCK = threading.RLock()


@contextmanager
def preserve_global_generators() -> Iterator[None]:
    """Restores the global random generators of Python, NumPy and torch's CPU backend on exit."""
    with GLOBAL_STATE_LOCK, ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        yield


@contextmanager
def seed_global_generators(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seeds the global generators for code that takes no generator: weight initialization and dropout."""
    cuda_devices = [device] if device is not None and device.type == "cuda" else []
    with preserve_global_generators(), torch.random.fork_rng(cuda_devices):
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        if cuda_devices:
            torch.cuda.manual_seed(seed)
        yield
