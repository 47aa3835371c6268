"""How the estimators train a network: AdamW with a one-cycle schedule, in the plain training loop."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Generator, Tensor, nn
from tqdm.auto import tqdm

from pt_core_plugin.data.table import Batch, EncodedTable
from pt_core_plugin.methods.pretext import PretextObjective
from pt_core_plugin.methods.supervised import SupervisedObjective
from pt_core_plugin.ops.global_state import seed_global_generators
from pt_core_plugin.ops.threads import count_work, select_threads
from pt_core_plugin.samplers.base import check_device
from pt_core_plugin.samplers.corruption_source import TrainingDataCache
from pt_core_plugin.training.dataset import Dataset, shuffle_indices
from pt_core_plugin.training.loop import iterate_training_steps
from pt_core_plugin.training.objective import LossAccumulator, check_finite_loss
from pt_core_plugin.training.optimizers import ScaledParameters, make_one_cycle_adamw

_OPTIMIZER_SETTINGS = {"beta2": 0.98, "weight_decay": 0.02}
History = list[dict[str, float]]


@dataclass(frozen=True)
class TrainingJob:
    """The hyperparameters of one training run.

    Attributes:
        description: The label of the progress bar.
        step_count: The number of steps at `effort=1`.
        batch_size: The number of rows in a batch, for each member of a fold ensemble.
        learning_rate: The peak learning rate.
    """

    description: str
    step_count: float
    batch_size: int
    learning_rate: float


@dataclass(frozen=True)
class NetworkTrainer:
    """Trains networks with an estimator's seed, `effort`, `accelerator` and `progress`."""

    seed: int
    effort: float
    accelerator: str
    progress: bool

    @property
    def device(self) -> torch.device:
        """The training device. `"auto"` never selects Apple's MPS, on which small networks gain little."""
        device_type = self.accelerator
        if device_type == "auto":
            device_type = "cuda" if torch.cuda.is_available() else "cpu"
        elif device_type == "gpu":
            device_type = "mps" if torch.backends.mps.is_available() else "cuda"
        try:
            return torch.empty(0, device=device_type).device  # This adds the index of the current device.
        except (RuntimeError, AssertionError) as error:
            raise ValueError(f"accelerator={self.accelerator!r} is not available: {error}") from None

    def count_steps(self, job: TrainingJob) -> int:
        return max(round(job.step_count * self.effort), 1)

    def fit(
        self,
        objective: PretextObjective | SupervisedObjective,
        table: EncodedTable,
        dataset: Dataset,
        job: TrainingJob,
        parameters: ScaledParameters | None = None,
    ) -> History:
        """Minimizes the objective's loss, and returns each epoch's mean losses.

        Args:
            objective: The objective. Afterwards it is on the CPU in evaluation mode, and references no rows.
            table: The rows of `dataset`, followed by any unlabeled rows.
            dataset: The rows from which batches are taken.
            job: The hyperparameters.
            parameters: The parameters with their learning-rate factors. The default is all of them, with factor 1.
        """
        source, history = objective.corruption_source, History()
        for spec in source.specs:
            check_device(self.accelerator, "accelerator", spec.sampler)
        member_indices = dataset.get_training_indices()
        row_count, step_count = max(map(len, member_indices)), self.count_steps(job)
        steps_per_epoch = math.ceil(row_count / job.batch_size)
        source.data_cache = TrainingDataCache(table)

        def compute_loss(indexed_batch: tuple[int, Batch]) -> Tensor:
            step, batch = indexed_batch
            loss = objective.compute_loss(batch, generator, step)
            accumulator.add(loss, len(batch["continuous"]))
            return loss.total

        with self.start_run(objective, job, parameters) as (run_steps, generator):
            source.fit(self.device, progress=self.progress)
            rows = source.data_cache.get_rows(self.device)
            for epoch, first_step in enumerate(range(0, step_count, steps_per_epoch)):
                accumulator, order = LossAccumulator(), shuffle_indices(member_indices, self.seed, epoch, row_count)
                batches = islice(dataset.iterate_batches(rows, order, job.batch_size), step_count - first_step)
                run_steps(compute_loss, enumerate(batches, first_step))
                means = zip(accumulator.names, accumulator.compute_means().tolist(), strict=True)
                history.append({"epoch": epoch} | {f"train_{name}": mean for name, mean in means})
                check_finite_loss(history[-1]["train_loss"], "train_loss", epoch, job.learning_rate)
        source.release_device_memory()
        source.data_cache = None
        return history

    @contextmanager
    def start_run(
        self, module: nn.Module, job: TrainingJob, parameters: ScaledParameters | None = None
    ) -> Iterator[tuple[Callable[..., None], Generator]]:
        """Puts `module` on the device in training mode. Yields `run_steps(compute_loss, batches)` and a generator."""
        step_count = self.count_steps(job)
        with ExitStack() as stack:
            stack.callback(lambda: module.cpu().eval())
            module.to(self.device).train()
            stack.enter_context(select_threads(count_work(module, job.batch_size * getattr(module, "pass_count", 1))))
            if any(getattr(each, "has_train_mode_layers", False) for each in module.modules()):
                stack.enter_context(seed_global_generators(self.seed, self.device))
            parameters = parameters or ((parameter, 1.0) for parameter in module.parameters())
            optimizer, scheduler = make_one_cycle_adamw(
                parameters, job.learning_rate, step_count, **_OPTIMIZER_SETTINGS
            )
            bar = tqdm(desc=job.description, total=step_count, unit="step", disable=None if self.progress else True)
            stack.enter_context(bar)

            def run_steps(compute_loss: Callable[..., Tensor], batches: Iterable[object]) -> None:
                for _ in iterate_training_steps(compute_loss, batches, optimizer, scheduler):
                    bar.update()

            yield run_steps, Generator(self.device).manual_seed(self.seed)
