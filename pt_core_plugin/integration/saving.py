"""Saves, loads, pickles and copies a `TabularModel`."""

import copy
import pickle
from pathlib import Path
from typing import Any, NoReturn

import torch
from omegaconf import OmegaConf
from pytorch_tabular import TabularModel

from pt_core_plugin.integration.arguments import require_model
from pt_core_plugin.integration.model_state import get_constructor_arguments, get_model_state, set_model_state
from pt_core_plugin.serialization.codec import decode, encode
from pt_core_plugin.serialization.estimator_files import restore_pickle
from pt_core_plugin.serialization.files import FORMAT_VERSION, check_format_version, expand_local_path, write_atomically
from pt_core_plugin.serialization.migrations import migrate_model_state

MODEL_FILE = "pt_core_plugin.pt"
_CONFIG_HEADER = f"# Written by pt_core_plugin for reading only. The model is in {MODEL_FILE}.\n".encode()


def raise_import_error() -> NoReturn:
    """`datamodule.sav` references this function as `pt_core_plugin.raise_import_error`."""
    raise ImportError("This model needs its plugin: run `import pt_core_plugin` before `TabularModel.load_model`.")


raise_import_error.__module__ = "pt_core_plugin"


class _ImportErrorStub:
    """What pytorch-tabular unpickles first if it loads a model directory before the plugin is imported."""

    def __reduce__(self) -> tuple[Any, ...]:
        return raise_import_error, ()


def save_model(model: TabularModel, dir: str | Path, inference_only: bool = False) -> None:
    """Saves the model atomically, and keeps the other files in the directory.

    pytorch-tabular empties the directory first, cannot load a fine-tuned model, and leaks rows through its callbacks.

    Args:
        dir: The output directory. It is created if necessary.
        inference_only: Whether to omit the training, validation and unlabeled rows.
    """
    require_model(model, "save_model")
    directory = expand_local_path(dir)
    model_path, config_path, stub_path = directory / MODEL_FILE, directory / "config.yml", directory / "datamodule.sav"
    if stub_path.exists() and not model_path.exists():
        raise FileExistsError(f"{directory} holds one of pytorch-tabular's own models. Save to another directory.")
    tree = encode(get_model_state(model, inference_only=inference_only))
    write_atomically(model_path, lambda file: torch.save({"format_version": FORMAT_VERSION, "model": tree}, file))
    if not config_path.exists() or config_path.read_bytes().startswith(_CONFIG_HEADER):
        write_atomically(
            config_path, lambda file: file.write(_CONFIG_HEADER + OmegaConf.to_yaml(model.config).encode())
        )
    write_atomically(stub_path, lambda file: pickle.dump(_ImportErrorStub(), file))


def save_weights(model: TabularModel, path: str | Path) -> None:
    """As in pytorch-tabular, but the write is atomic and `~` is expanded."""
    require_model(model, "save_weights")
    write_atomically(expand_local_path(path), lambda file: torch.save(model.model.state_dict(), file))


def load_model(
    cls: type[TabularModel], dir: str | Path, map_location: object = None, strict: bool = True
) -> TabularModel:
    """Loads a model directory of any format. As in pytorch-tabular, this unpickles, so it can run arbitrary code.

    Args:
        dir: The directory that `save_model` wrote.
        map_location: The device of the network. The default is the CPU.
        strict: Whether the keys of the saved weights must match those of the network.
    """
    contents = torch.load(expand_local_path(dir) / MODEL_FILE, map_location="cpu", weights_only=False)
    check_format_version(contents["format_version"])
    is_current = contents["format_version"] == FORMAT_VERSION
    state = decode(contents["model"], trusted=True) if is_current else migrate_model_state(contents)
    model = cls(**get_constructor_arguments(state))
    set_model_state(model, state, strict=strict)
    model.model.to(map_location if isinstance(map_location, str | torch.device) else "cpu")
    return model


def reduce_model(model: TabularModel) -> tuple[Any, ...]:
    """Makes a pickle hold the versioned state."""
    return restore_pickle, (FORMAT_VERSION, encode(model, pickle_user_objects=False))


def copy_model(model: TabularModel) -> TabularModel:
    """Returns a shallow copy without the trainer, which references the training rows and open files."""
    clone = object.__new__(type(model))
    vars(clone).update({name: value for name, value in vars(model).items() if name not in ("trainer", "callbacks")})
    return clone


def deep_copy_model(model: TabularModel, memo: dict[int, Any]) -> TabularModel:
    """Returns a deep copy without the trainer."""
    clone = memo[id(model)] = copy_model(model)
    clone.__dict__ = copy.deepcopy(vars(clone), memo)
    return clone


def inference_only_copy(model: TabularModel) -> TabularModel:
    """Returns a copy without the training rows, the pretrained weights and the distillation targets."""
    require_model(model, "inference_only_copy")
    clone = copy.copy(model)
    clone.datamodule, clone.finetuning = model.datamodule.inference_only_copy(), None
    clone = copy.deepcopy(clone)
    clone.model.objective.distillation_targets = None
    return clone
