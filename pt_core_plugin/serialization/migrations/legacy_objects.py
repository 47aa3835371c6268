"""State holders for the instances of released classes that no longer exist, and functions that read them."""

from typing import Any, Self

from torch import Tensor

from pt_core_plugin.state import STORED_TYPES, State


class LegacyObject:
    """Holds what a pickle stored for an instance. Each released class gets an empty subclass with the same name.

    Attributes:
        constructor_arguments: The arguments that the pickle passed to the class, such as the fields of a named tuple.
    """

    constructor_arguments: tuple[Any, ...]

    def __new__(cls, *arguments: object) -> Self:
        instance = super().__new__(cls)
        instance.constructor_arguments = arguments
        return instance

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"The {type(self).__name__} of an earlier release has no attribute {name!r}.")


def build_stored_object(type_name: str, /, **state: object) -> Any:
    """Builds an instance of the class that `@stored(type_name)` declares."""
    stored_type = next(candidate for candidate in STORED_TYPES.values() if candidate.name == type_name)
    return stored_type.from_state(state)


def get_sampler_name(sampler: LegacyObject) -> str:
    """Returns `"gaussian"` for a `GaussianSampler`, and likewise for the other samplers."""
    return type(sampler).__name__.removesuffix("Sampler").lower()


def collect_weights(module: object, prefix: str = "") -> dict[str, Tensor]:
    """Returns the `state_dict` of a module in which any level may be a `LegacyObject`."""
    attributes = vars(module)
    weights = {
        prefix + name: tensor.detach()
        for name, tensor in (attributes["_parameters"] | attributes["_buffers"]).items()
        if tensor is not None and name not in attributes["_non_persistent_buffers_set"]
    }
    children = dict(attributes["_modules"])
    if type(module).__name__ == "Replacements":
        children |= {f"{key}.{get_sampler_name(sampler)}": sampler for key, sampler in attributes["samplers"].items()}
    for name, child in children.items():
        if child is not None:
            weights |= collect_weights(child, f"{prefix}{name}.")
    return weights


def get_preprocessor_fields(features: LegacyObject) -> State:
    """Returns the fields of a pickled `Features` object as a model file of the same release stored them."""
    fields = dict(vars(features))
    if "scaling" in fields:  # format 2
        fields["scaling"] = vars(features.scaling)
        fields["readings"] = {name: vars(reading) for name, reading in features.readings.items()}
    return fields
