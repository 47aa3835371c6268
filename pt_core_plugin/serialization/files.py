"""Path expansion, atomic writes and the format version."""

import os
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import IO

FORMAT_VERSION = 3


def check_format_version(version: int) -> None:
    """Raises `ValueError` if a later release wrote the format `version`."""
    if version > FORMAT_VERSION:
        raise ValueError(
            f"The saved model has format {version}, but this version of pt_core_plugin reads formats up to "
            f"{FORMAT_VERSION}. Upgrade pt_core_plugin."
        )


def expand_local_path(path: str | Path) -> Path:
    """Returns `path` with `~` expanded. Raises `ValueError` for a URL, which `Path` would read as a relative path."""
    if "://" in str(path):
        raise ValueError(f"Expected a local path, got the URL {path!r}. Save locally, then copy the result.")
    return Path(path).expanduser()


def write_atomically(path: Path, write: Callable[[IO[bytes]], object]) -> None:
    """Replaces the file `path` with the output of `write`. A failed write raises `OSError` and keeps the old file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with temporary_path.open("wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except RuntimeError as error:
        if isinstance(error.__context__, OSError):  # torch.save masks the OSError while it closes its archive.
            raise error.__context__ from None
        raise
    finally:
        temporary_path.unlink(missing_ok=True)
