"""Saves and loads the scikit-learn estimators and `Knockoffs`, as files and as pickles."""

import pickle
from pathlib import Path
from typing import Any, Self

import torch

from pt_core_plugin.serialization.codec import decode, encode
from pt_core_plugin.serialization.converters import BASE_CLASS_CONVERTERS
from pt_core_plugin.serialization.files import FORMAT_VERSION, check_format_version, expand_local_path, write_atomically
from pt_core_plugin.serialization.migrations import load_pickle
from pt_core_plugin.state import STORED_TYPES, Converter, State, build_instance

_ZIP_SIGNATURE = b"PK\x03\x04"


class SerializableMixin:
    """Adds `save_model`, and makes `pickle`, `joblib` and `copy.deepcopy` use the same versioned state.

    List it before `BaseEstimator`, and declare the fitted attributes with `@stored`. The constructor's parameters, and
    attributes that users or their subclasses add, are saved without a declaration.
    """

    def save_model(self, path: str | Path) -> None:
        """Saves the estimator as one file, which `load_estimator` reads. An existing file is replaced atomically.

        Args:
            path: The path of the file. Missing parent directories are created.
        """
        contents = {"format_version": FORMAT_VERSION, "estimator": encode(self)}
        write_atomically(expand_local_path(path), lambda file: torch.save(contents, file))

    def __reduce__(self) -> tuple[Any, ...]:
        state = _get_estimator_state(self)
        # The pickler restores the user's attributes in a second step, so they may reference the estimator.
        tree = encode(state | {"attributes": None}, pickle_user_objects=False)
        return restore_pickle, (FORMAT_VERSION, ("estimator", tree)), state["attributes"]

    def __copy__(self) -> Self:
        return build_instance(type(self), vars(self))


def restore_pickle(format_version: int, tree: Any) -> Any:
    """Rebuilds a pickled object. Pickles reference this function as `pt_core_plugin.restore_pickle`."""
    check_format_version(format_version)
    return decode(tree, trusted=True)


restore_pickle.__module__ = "pt_core_plugin"


def load_estimator(path: str | Path, trusted: bool = False) -> Any:
    """Loads an estimator or a `Knockoffs` object onto the CPU.

    Args:
        path: A file that `save_model` wrote. With `trusted=True`, also a pickle or joblib file of any release.
        trusted: Whether to unpickle, which can run arbitrary code. A file that holds your own objects, such as a
            subclass or an extra learner, requires it.

    Returns:
        The saved object.

    Raises:
        ValueError: The file is damaged, is not a saved estimator, has a newer format, or requires `trusted=True`.
    """
    path = expand_local_path(path)
    if path.is_dir():
        raise ValueError(f"{path} is a directory, not an estimator file. Use TabularModel.load_model for a directory.")
    with path.open("rb") as file:
        if file.read(len(_ZIP_SIGNATURE)) != _ZIP_SIGNATURE:
            if trusted:
                return _load_pickled_estimator(path)
            raise ValueError(
                f"{path} was not written by save_model. If it is a pickle or joblib file from a source that you trust, "
                "pass trusted=True."
            )
        file.seek(0)
        try:
            contents = torch.load(file, map_location="cpu", weights_only=True)
        except (RuntimeError, OSError, pickle.UnpicklingError) as error:
            raise ValueError(
                f"{path} is truncated or damaged, or an estimator's save_model did not write it."
            ) from error
    if not isinstance(contents, dict) or not {"format_version", "estimator"} <= contents.keys():
        raise ValueError(f"{path} holds no estimator. To load a TabularModel, pass its directory to its load_model.")
    check_format_version(contents["format_version"])
    return decode(contents["estimator"], trusted=trusted)


def _load_pickled_estimator(path: Path) -> Any:
    try:
        return load_pickle(path)
    except (pickle.UnpicklingError, EOFError, KeyError) as error:  # KeyError means an unknown pickle opcode.
        raise ValueError(f"{path} is truncated or damaged, or is neither a saved estimator nor a pickle.") from error


def _get_estimator_state(estimator: Any) -> State:
    base = next(cls for cls in type(estimator).__mro__ if cls in STORED_TYPES)
    stored_type = STORED_TYPES[base]
    try:
        fitted_state = stored_type.get_state(estimator)
    except AttributeError:  # The estimator is not fitted.
        fitted_state = None
    attributes = dict(estimator.__getstate__())
    parameters = {name: attributes.pop(name) for name in base().get_params(deep=False) if name in attributes}
    declared_names = {} if fitted_state is None else vars(stored_type.from_state(dict(fitted_state)))
    return {
        "type": stored_type.name,
        "subclass": None if type(estimator) is base else type(estimator),
        "parameters": parameters,
        "fitted": fitted_state,
        "attributes": {name: value for name, value in attributes.items() if name not in declared_names},
    }


def _build_estimator(state: State) -> Any:
    base = {stored_type.name: cls for cls, stored_type in STORED_TYPES.items()}[state["type"]]
    defaults = base().get_params(deep=False)  # for parameters that a later release added
    fitted = {} if state["fitted"] is None else vars(STORED_TYPES[base].from_state(state["fitted"]))
    estimator = build_instance(state["subclass"] or base, defaults | fitted | state["parameters"])
    if state["attributes"] is not None:
        estimator.__setstate__(state["attributes"])
    return estimator


BASE_CLASS_CONVERTERS[SerializableMixin] = Converter("estimator", _get_estimator_state, _build_estimator)
