"""The base learners that the estimators and the fine-tuning teacher use."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from pt_core_plugin.ensemble.base import Learner
from pt_core_plugin.ensemble.learners.ard_kernel import ARDKernelLearner
from pt_core_plugin.ensemble.learners.boosting import LightGBMLearner
from pt_core_plugin.ensemble.learners.embedding_kernel import EmbeddingKernelLearner
from pt_core_plugin.ensemble.learners.gam import GAMLearner
from pt_core_plugin.ensemble.learners.label_spreading import LabelSpreadingLearner

LearnerFactory = TypeVar("LearnerFactory", bound=Callable[[], Learner])

# A function that returns a new learner, for each row name in `summary_`.
LEARNERS: dict[str, Callable[[], Learner]] = {
    "focused kernel": ARDKernelLearner,
    "kernel on codes": EmbeddingKernelLearner,
    "graph": partial(LabelSpreadingLearner, "whitened"),
    "graph on codes": partial(LabelSpreadingLearner, "embedding"),
    "trees": partial(LightGBMLearner, round_count=150, leaf_count=7, uses_residuals=True),
    "small trees": partial(LightGBMLearner, round_count=100, leaf_count=4, uses_residuals=False),
    "additive": GAMLearner,
}


def register_learner(name: str) -> Callable[[LearnerFactory], LearnerFactory]:
    """Returns a class decorator that adds a learner, whose constructor takes no arguments, to every later ensemble."""

    def register(factory: LearnerFactory) -> LearnerFactory:
        LEARNERS[name] = factory
        return factory

    return register


def make_base_learners() -> dict[str, Learner]:
    """Returns a new, unfitted instance of each registered learner, by name."""
    return {name: factory() for name, factory in LEARNERS.items()}
