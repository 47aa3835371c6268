"""Opens the pickle and joblib files of formats 1 and 2, which name the internal classes of their release."""

import pickle
from pathlib import Path
from typing import IO, Any, ClassVar

from joblib.numpy_pickle import NumpyUnpickler
from joblib.numpy_pickle_utils import _validate_fileobject_and_memmap
from pytorch_tabular import TabularModel

from pt_core_plugin.serialization.migrations.legacy_objects import LegacyObject
from pt_core_plugin.serialization.migrations.pickled_estimators import is_estimator, migrate_pickled_estimator
from pt_core_plugin.serialization.migrations.pickled_models import migrate_pickled_model

_PACKAGE = "pt_core_plugin"
_UNCHANGED_MODULES = {f"{_PACKAGE}.losses", f"{_PACKAGE}.corruption"}  # A user's object may reference their functions.


def load_pickle(path: Path) -> Any:
    """Loads a pickle or joblib file of any release, which can run arbitrary code."""
    with path.open("rb") as file, _validate_fileobject_and_memmap(file, str(path)) as (decompressed_file, _):
        return _MigratingUnpickler(path, decompressed_file).load()


class _MigratingUnpickler(NumpyUnpickler):
    """Resolves public names to the current classes, and internal names to subclasses of `LegacyObject`.

    An estimator or a `TabularModel` is migrated in place when the pickle sets its state, so any container can hold it.
    """

    dispatch: ClassVar[dict[int, Any]] = NumpyUnpickler.dispatch.copy()

    def __init__(self, path: Path, file: IO[bytes]) -> None:
        super().__init__(str(path), file, ensure_native_byte_order=True)
        self.is_current_format = False
        self.legacy_model_ids: set[int] = set()

    def find_class(self, module: str, name: str) -> Any:
        self.is_current_format |= (module, name) == (_PACKAGE, "restore_pickle")
        if name == "getattr" and module in ("builtins", "__builtin__"):
            return _get_attribute
        if self.is_current_format or not module.startswith(f"{_PACKAGE}."):
            return super().find_class(module, name)
        if (module, name) == (f"{_PACKAGE}.host.tabular_model", "_blank"):
            return self._make_empty_model
        try:
            return super().find_class(module if module in _UNCHANGED_MODULES else _PACKAGE, name)
        except AttributeError:
            return type(name, (LegacyObject,), {})

    def _make_empty_model(self, cls: type[TabularModel]) -> TabularModel:
        model = object.__new__(cls)
        self.legacy_model_ids.add(id(model))
        return model

    def load_build(self) -> None:
        instance = self.stack[-2]
        if id(instance) in self.legacy_model_ids:
            migrate_pickled_model(instance, self.stack.pop())
        elif is_estimator(instance) and not self.is_current_format:
            migrate_pickled_estimator(instance, self.stack.pop())
        else:
            super().load_build()

    dispatch[pickle.BUILD[0]] = load_build


def _get_attribute(owner: object, name: str) -> object:
    """A pickle stores a bound method as a call of `getattr`. The methods of a `LegacyObject` are never needed."""
    return None if isinstance(owner, LegacyObject) else getattr(owner, name)
