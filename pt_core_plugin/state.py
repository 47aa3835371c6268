"""Declarations of what each stored class saves. `serialization/` encodes and decodes the declared state."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")
State = dict[str, Any]


class Converter(NamedTuple):
    """How the instances of a class are saved.

    Attributes:
        name: The name that identifies the class in a file. It is independent of the class's name and module.
        get_state: Returns an instance's state, which consists of builtins, arrays, tensors, frames or stored objects.
        from_state: Builds an instance from such a state.
    """

    name: str
    get_state: Callable[[Any], Any]
    from_state: Callable[[Any], Any]


STORED_TYPES: dict[type, Converter] = {}


def build_instance(cls: type[T], attributes: Mapping[str, Any]) -> T:
    """Returns an instance of `cls` with these `attributes`, without calling `__init__`."""
    instance = object.__new__(cls)
    vars(instance).update(attributes)
    return instance


def stored(name: str, /, *keys: str, **renamed_keys: str) -> Callable[[type[T]], type[T]]:
    """Declares the state of a class. `name` and the keys are the file format, so a change needs a migration.

    Args:
        name: The name that identifies the class in a file.
        keys: The keys whose values are the attributes of the same name. Loading does not call `__init__`.
        renamed_keys: Further keys, each with the name of its attribute. Use this form to rename an attribute.

    Without any key, the class must define the method `get_state` and the class method `from_state`.
    """
    attribute_names: Mapping[str, str] = {key: key for key in keys} | renamed_keys

    def register(cls: Any) -> Any:
        def get_attributes(instance: object) -> State:
            return {key: getattr(instance, attribute) for key, attribute in attribute_names.items()}

        def set_attributes(state: State) -> object:
            return build_instance(cls, {attribute: state[key] for key, attribute in attribute_names.items()})

        functions = (get_attributes, set_attributes) if attribute_names else (cls.get_state, cls.from_state)
        STORED_TYPES[cls] = Converter(name, *functions)
        return cls

    return register
