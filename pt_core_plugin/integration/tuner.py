"""Assignment of the config fields of a hyperparameter search trial."""

import copy
import warnings
from collections.abc import Mapping
from dataclasses import is_dataclass
from typing import Any

from pt_core_plugin.config_utils import check_choice

_LOSS_SCALING_FIELDS = ("alpha", "mask_probability", "noise_scale")


def apply_settings(configs: Mapping[str, Any], settings: Mapping[str, Any]) -> None:
    """Sets fields of `configs` by keys like `model_config__alpha` or `model_config.encoder_config__layers`."""
    paths = {key: key.replace("__", ".").split(".") for key in settings}
    for key in sorted(settings, key=lambda key: len(paths[key])):  # A nested field is set after its parent.
        (root, *path), value = paths[key], copy.deepcopy(settings[key])
        check_choice(f"The prefix of {key!r}", root, list(configs))
        owner = configs[root]
        if root == "model_config" and len(path) > 1:
            owner.resolve_defaults()
        for depth, name in enumerate(path or [""], start=1):
            fields = vars(owner) if is_dataclass(owner) else owner
            if not isinstance(fields, dict) or (is_dataclass(owner) and name not in fields):
                raise ValueError(f"{key!r} names no field: {owner!r} has no {name!r}.")
            if depth == len(path):
                fields[name] = value
            owner = fields.get(name)


def apply_trial(optimizer_config: Any, model_config: Any, params: Mapping[str, Any]) -> tuple[Any, Any]:
    """Applies `params`. pytorch-tabular's tuner ignores nested fields, and all fields of a self-supervised config."""
    settings = {key: value for key, value in params.items() if key != "model"}
    for key in settings:
        if key.startswith("model_config") and key.endswith(_LOSS_SCALING_FIELDS) and model_config.task == "ssl":
            message = (
                f"{key} changes the scale of the pretext loss, so trials are not comparable. Use `tune_pretraining`."
            )
            warnings.warn(message, stacklevel=2)
    apply_settings({"optimizer_config": optimizer_config, "model_config": model_config}, settings)
    return optimizer_config, model_config
