"""Converts objects to a tree that `torch.load(weights_only=True)` accepts, and back.

A tree consists of scalars, tensors, lists, dictionaries with string keys, and `(type_name, state)` tuples for all other
values. An object that is referenced twice is stored once. Reference cycles are not supported.
"""

import pickle
import sys
from dataclasses import is_dataclass
from enum import StrEnum
from typing import Any

import torch

from pt_core_plugin.serialization.converters import BASE_CLASS_CONVERTERS, EXACT_TYPE_CONVERTERS
from pt_core_plugin.state import STORED_TYPES, Converter, build_instance

_SCALAR_TYPES = (type(None), bool, int, float, str, torch.dtype, torch.device)
_TRUSTED_MODULE_PREFIXES = ("pt_core_plugin.", "pytorch_tabular.")


def encode(value: object, *, pickle_user_objects: bool = True) -> Any:
    """Returns the tree of `value`.

    Args:
        value: Any object. A user object is one that has no `@stored` declaration and no converter, and is not a
            config or string enumeration of this package or of pytorch-tabular.
        pickle_user_objects: Whether user objects become pickled bytes. Otherwise the tree references them, which lets
            `copy.deepcopy` or an enclosing pickler handle them, lambdas included.
    """
    memo: dict[int, tuple[object, Any]] = {}  # It holds each object, so that no other object can reuse its id.

    def encode_memoized(item: object) -> Any:
        if type(item) in _SCALAR_TYPES:
            return item
        if id(item) not in memo:
            memo[id(item)] = item, encode_item(item)
        return memo[id(item)][1]

    def encode_item(item: Any) -> Any:
        if isinstance(item, torch.Tensor):  # torch would save the whole storage of a view, including other rows.
            return item.detach().clone() if item.untyped_storage().nbytes() > item.nbytes else item.detach()
        if type(item) is list:
            return [encode_memoized(element) for element in item]
        if type(item) is dict and all(type(key) is str for key in item):
            return {key: encode_memoized(element) for key, element in item.items()}
        if converter := _find_converter(type(item)):
            return converter.name, encode_memoized(converter.get_state(item))
        if pickle_user_objects:
            description = getattr(item, "__qualname__", type(item).__qualname__)
            return "pickle", encode_memoized({"type": description, "data": pickle.dumps(item)})
        return "object", item

    return encode_memoized(value)


def decode(tree: Any, *, trusted: bool = False) -> Any:
    """Returns the object that `tree` encodes.

    Args:
        tree: The result of `encode`.
        trusted: Whether user objects are unpickled, which can run arbitrary code.

    Raises:
        ValueError: The tree holds a pickled user object and `trusted` is false, or it names an unknown type, such as
            a `@stored` class whose module has not been imported.
    """
    converters = [*EXACT_TYPE_CONVERTERS.values(), *BASE_CLASS_CONVERTERS.values(), _CONFIG_CONVERTER, _ENUM_CONVERTER]
    builders = {converter.name: converter.from_state for converter in (*converters, *STORED_TYPES.values())}
    builders["pickle"] = (lambda state: pickle.loads(state["data"])) if trusted else _reject_pickle
    memo: dict[int, Any] = {}

    def decode_memoized(node: Any) -> Any:
        if id(node) not in memo:
            memo[id(node)] = decode_node(node)
        return memo[id(node)]

    def decode_node(node: Any) -> Any:
        match node:
            case list():
                return [decode_memoized(element) for element in node]
            case dict():
                return {key: decode_memoized(element) for key, element in node.items()}
            case ("object", user_object):
                return user_object
            case (type_name, state) if type_name in builders:
                return builders[type_name](decode_memoized(state))
            case (type_name, _):
                raise ValueError(
                    f"The saved model holds the unknown type {type_name!r}. Import the module that declares it, "
                    "or upgrade pt_core_plugin."
                )
        return node

    return decode_memoized(tree)


def _reject_pickle(state: dict[str, Any]) -> None:
    raise ValueError(
        f"The saved model holds a pickled {state['type']}, and unpickling can run arbitrary code. "
        "Pass trusted=True if you trust the source of the file."
    )


def _find_converter(cls: type) -> Converter | None:
    if cls in EXACT_TYPE_CONVERTERS:
        return EXACT_TYPE_CONVERTERS[cls]
    for base in cls.__mro__:
        if base in BASE_CLASS_CONVERTERS:
            return BASE_CLASS_CONVERTERS[base]
    if cls not in STORED_TYPES and _find_class(cls.__name__) is cls:
        return _ENUM_CONVERTER if issubclass(cls, StrEnum) else _CONFIG_CONVERTER
    return STORED_TYPES.get(cls)


def _find_class(name: str) -> type | None:
    """Returns the config dataclass or string enumeration `name` that this package or pytorch-tabular defines.

    It searches their imported modules, so that a class can move to another module.
    """
    for module_name, module in list(sys.modules.items()):
        cls: Any = vars(module).get(name) if module_name.startswith(_TRUSTED_MODULE_PREFIXES) else None
        is_defined_here = isinstance(cls, type) and cls.__module__ == module_name
        if is_defined_here and (issubclass(cls, StrEnum) or (is_dataclass(cls) and name.endswith("Config"))):
            return cls
    return None


def _require_class(name: str) -> Any:
    if (cls := _find_class(name)) is None:
        raise ValueError(f"The saved model holds the unknown class {name!r}. Upgrade pt_core_plugin.")
    return cls


_CONFIG_CONVERTER = Converter(
    "config",
    lambda config: {"class": type(config).__name__, "fields": vars(config)},
    lambda state: build_instance(_require_class(state["class"]), state["fields"]),
)
_ENUM_CONVERTER = Converter(
    "enum",
    lambda member: {"class": type(member).__name__, "member": member.name},
    lambda state: _require_class(state["class"])[state["member"]],
)
