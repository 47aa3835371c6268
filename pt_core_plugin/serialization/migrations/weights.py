"""Renames the `state_dict` keys of formats 1 and 2."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor

_SAMPLER_RENAMES = {r"(^|\.)margins\.": r"\1marginals."}
_MODULE_RENAMES = {
    r"^(encoder|decoder|heads)\.": r"objective.\1.",
    r"^replacements\.": "objective.corruption_source.",
    r"^(members\.\d+)\.class_shares$": r"\1.class_priors",
    r"^(members\.\d+)\.class_shift$": r"\1.logit_adjustment",
    r"^members\.": "objective.network.members.",
}


def migrate_weights(state_dict: dict[str, Tensor], prefix: str = "") -> dict[str, Tensor]:
    """Migrates the `state_dict` of a `PretextModel` or a `PredictorModel` in place. Current keys do not change.

    Args:
        state_dict: The weights, in any format.
        prefix: The prefix of the module's keys, as a `load_state_dict` pre-hook receives it.

    Returns:
        The same dictionary.
    """
    _rename_keys(state_dict, prefix, _MODULE_RENAMES | _SAMPLER_RENAMES)
    if f"{prefix}target_moments" in state_dict:
        mean, std = state_dict.pop(f"{prefix}target_moments")
        for name, value in {"mean": mean, "std": std, "floor": torch.zeros_like(mean)}.items():
            state_dict[f"{prefix}objective.target_scaler.{name}"] = value
    return state_dict


def migrate_sampler_weights(state_dict: dict[str, Tensor], prefix: str = "") -> dict[str, Tensor]:
    """Like `migrate_weights`, for the `state_dict` of a sampler or of a container of samplers."""
    _rename_keys(state_dict, prefix, _SAMPLER_RENAMES)
    return state_dict


def _rename_keys(state_dict: dict[str, Tensor], prefix: str, renames: Mapping[str, str]) -> None:
    for key in [key for key in state_dict if key.startswith(prefix)]:
        name = key.removeprefix(prefix)
        for pattern, replacement in renames.items():
            name = re.sub(pattern, replacement, name)
        state_dict[prefix + name] = state_dict.pop(key)
