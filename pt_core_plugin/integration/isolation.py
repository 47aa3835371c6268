"""Restoration of the process-wide state that pytorch-tabular and Lightning modify."""

import logging
import os
import signal
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from pytorch_lightning.utilities.exceptions import SIGTERMException
from torch import distributed

from pt_core_plugin.config_utils import patch_attribute
from pt_core_plugin.ops.busy_waiting import limit_busy_waiting
from pt_core_plugin.ops.global_state import preserve_global_generators

_SIGTERM_STATUS = 128 + signal.SIGTERM
# These warnings do not apply to an in-memory table, or to metrics that are logged once per epoch.
_IGNORED_WARNINGS = (
    r"The number of training batches|.*does not have many workers|.*LeafSpec|Checkpoint directory|The `srun` command"
    r"|GPU available but not used|You're resuming from a checkpoint that ended before|Data-aware initialization"
)


class _SigtermHandler:
    """Records a SIGTERM that Lightning's handler forwards. Outside Lightning's loops it takes the default action."""

    received = False

    def __call__(self, signal_number: int, frame: object) -> None:
        self.received = True
        if signal.getsignal(signal_number) is self:
            signal.signal(signal_number, signal.SIG_DFL)
            signal.raise_signal(signal_number)


@contextmanager
def _exit_on_sigterm() -> Iterator[None]:
    """Exits with status 143 on SIGTERM. Lightning exits with 0, and ignores a SIGTERM at the end of a loop."""
    with ExitStack() as stack:
        handler = signal.getsignal(signal.SIGTERM)
        if handler is signal.SIG_DFL and threading.current_thread() is threading.main_thread():
            handler = _SigtermHandler()
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, handler))
        try:
            yield
        except SIGTERMException as error:
            error.code = _SIGTERM_STATUS
            raise
        if isinstance(handler, _SigtermHandler) and handler.received:
            raise SIGTERMException(_SIGTERM_STATUS)


@contextmanager
def preserve_global_state() -> Iterator[None]:
    """Restores the random states, environment variables, torch flags, warning filters and signal handlers.

    The random states are shared by all threads, so a lock serializes the blocks. They also limit busy-waiting.
    """
    with preserve_global_generators(), _exit_on_sigterm(), warnings.catch_warnings(), ExitStack() as stack:
        stack.enter_context(limit_busy_waiting())
        warnings.filterwarnings("ignore", _IGNORED_WARNINGS)
        stack.callback(_restore_environment, dict(os.environ))
        stack.callback(
            torch.use_deterministic_algorithms,
            torch.are_deterministic_algorithms_enabled(),
            warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        stack.enter_context(patch_attribute(torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark))
        # `torch.manual_seed` also seeds every GPU. A run seeds only its own device.
        stack.enter_context(patch_attribute(torch.cuda, "manual_seed_all", lambda seed: None))
        if not torch.cuda.is_initialized():
            # Lightning reads the random state of every GPU even in a CPU run, which would initialize CUDA.
            stack.enter_context(patch_attribute(torch.cuda, "get_rng_state_all", list))
        if torch.backends.cuda.is_built() and not torch.cuda.is_initialized():
            # torch's optimizers query the accelerator's stream at every step, which would also initialize CUDA.
            stack.enter_context(patch_attribute(torch.accelerator, "is_available", torch.cuda.is_initialized))
        if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGINT) is not None:
            stack.callback(signal.signal, signal.SIGINT, signal.getsignal(signal.SIGINT))
        try:
            yield
        except SystemExit as error:
            # Lightning converts KeyboardInterrupt to SystemExit.
            if isinstance(error.__context__, KeyboardInterrupt):
                raise error.__context__ from None
            raise


def _restore_environment(environment: dict[str, str]) -> None:
    """Restores `os.environ`, except under DDP, where it tells the next run that the workers have been started."""
    if not (distributed.is_available() and distributed.is_initialized()):
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment.items() - os.environ.items())


@contextmanager
def silence_lightning() -> Iterator[None]:
    """Raises the level of Lightning's loggers to `ERROR` for the duration of the block."""
    with ExitStack() as stack:
        for logger in map(logging.getLogger, ["pytorch_lightning", "lightning_fabric"]):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield
