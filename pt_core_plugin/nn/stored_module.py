"""The base class of the modules that an estimator saves."""

from typing import Self

from torch import nn

from pt_core_plugin.ops.global_state import seed_global_generators
from pt_core_plugin.state import State


class StoredModule(nn.Module):
    """A module whose state is its constructor's arguments and its weights. It loads in evaluation mode."""

    def get_arguments(self) -> State:
        """Returns the keyword arguments that build a module with this architecture."""
        raise NotImplementedError

    def get_state(self) -> State:
        return {"arguments": self.get_arguments(), "weights": dict(self.state_dict())}

    @classmethod
    def from_state(cls, state: State) -> Self:
        with seed_global_generators(0):
            module = cls(**state["arguments"])
        module.load_state_dict(state["weights"])
        return module.eval()
