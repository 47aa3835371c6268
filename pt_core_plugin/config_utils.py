"""Parameter validation, config parsing, and context managers that restore attributes."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from numbers import Integral, Real
from pathlib import Path
from typing import Any, TypeVar

from omegaconf import DictConfig, ListConfig, OmegaConf

T = TypeVar("T")


def check_number(
    name: str,
    value: Any,
    low: float = 0,
    high: float = math.inf,
    *,
    integer: bool = False,
    optional: bool = False,
    exclude_min: bool = False,
) -> None:
    """Raises `ValueError` unless `value` is a finite number in the range.

    Args:
        name: The parameter name for the error message.
        value: The value to check.
        low, high: The inclusive bounds.
        integer: Whether `value` must be an integer.
        optional: Whether `None` is valid.
        exclude_min: Whether `low` itself is invalid.
    """
    if value is None and optional:
        return
    is_number = isinstance(value, Integral if integer else Real) and not isinstance(value, bool)
    if not (is_number and math.isfinite(value) and low <= value <= high) or (exclude_min and value == low):
        lower_bound = f"above {low}" if exclude_min else f"of at least {low}"
        bounds = f"{lower_bound} and at most {high}" if high < math.inf else lower_bound
        raise ValueError(f"{name} must be {'an integer' if integer else 'a number'} {bounds}, got {value!r}.")


def check_choice(name: str, value: object, choices: Sequence[object]) -> None:
    """Raises `ValueError` unless the `value` of the parameter `name` is in `choices`."""
    if value not in choices:
        raise ValueError(f"{name} must be one of {list(choices)}, got {value!r}.")


def to_builtin_types(value: Any) -> Any:
    """Returns a copy that has only dicts, lists and scalars, which OmegaConf and `weights_only` loading accept."""
    if isinstance(value, DictConfig | ListConfig):
        return OmegaConf.to_container(value, resolve=True)
    if is_dataclass(value):
        return {field.name: to_builtin_types(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, Mapping):
        return {key: to_builtin_types(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_builtin_types(item) for item in value]
    if isinstance(value, Path):
        return str(value)
    return to_builtin_types(value.tolist()) if hasattr(value, "tolist") else value


def _is_yaml(value: object) -> bool:
    return isinstance(value, Path) or (isinstance(value, str) and value.endswith((".yml", ".yaml")))


def load_config_dict(name: str, value: Any) -> dict[str, Any]:
    """Converts the `value` of the parameter `name`, a dataclass, mapping or YAML path, to a dict."""
    value = OmegaConf.load(value) if _is_yaml(value) else value
    if not (isinstance(value, Mapping) or is_dataclass(value)):
        raise TypeError(f"{name} must be a config, a dict or the path of a YAML file, got {value!r}.")
    return to_builtin_types(value)


def build_config(cls: Callable[..., T], name: str, value: object) -> T:
    """Returns a new `cls` from a dataclass, mapping or YAML path. An unknown key raises `ValueError`."""
    settings = load_config_dict(name, value)
    is_init_field = {field.name: field.init for field in fields(cls)}  # type: ignore[arg-type]
    if unknown_keys := [key for key in settings if key not in is_init_field]:
        public_fields = [key for key in is_init_field if not key.startswith("_")]
        raise ValueError(f"{name} has no field {unknown_keys[0]!r}. {cls.__name__} takes {public_fields}.")
    return cls(**{key: item for key, item in settings.items() if is_init_field[key]})


def build_optional_config(cls: Callable[..., T], name: str, value: object) -> T | None:
    """Like `build_config`, but returns `None` for `None`, and uses a non-path string as the first field's value."""
    if isinstance(value, str) and not _is_yaml(value):
        return cls(value)
    return None if value is None else build_config(cls, name, value)


@contextmanager
def patch_attribute(owner: object, name: str, value: object) -> Iterator[None]:
    """Sets the attribute `name` of `owner` to `value` for the duration of the block."""
    original_value = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original_value)


@contextmanager
def rollback_on_error(owner: object) -> Iterator[None]:
    """Restores the attributes of `owner` if the block raises. Changes inside an attribute's value are not undone."""
    attributes = dict(vars(owner))
    try:
        yield
    except BaseException:
        owner.__dict__ = attributes
        raise
