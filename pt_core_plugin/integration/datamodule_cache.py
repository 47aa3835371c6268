"""A cache of data modules by the config fields that affect them.

pytorch-tabular's sweep and tuner prepare one data module for all models, although some configs need a different one.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary, ref

from omegaconf import DictConfig
from pytorch_tabular import TabularDatamodule, TabularModel

from pt_core_plugin.data.frames import is_source
from pt_core_plugin.integration.configuration import trains_on_unlabeled

_FRAME_ARGUMENTS = ("train", "validation", "unlabeled")
_DATA_ARGUMENTS = (*_FRAME_ARGUMENTS, "train_sampler", "target_transform", "seed", "groups", "sample_weight")


@dataclass
class _CacheEntry:
    """The arguments of a data module, with weak references to its frames, and its variants for other configs."""

    cache_key: Hashable
    frames: dict[str, ref[object]]
    settings: dict[str, object]
    variants: dict[Hashable, TabularDatamodule] = field(default_factory=dict)


_CACHE: WeakKeyDictionary[TabularDatamodule, _CacheEntry] = WeakKeyDictionary()


def _get_cache_key(config: DictConfig) -> Hashable:
    """Returns the config values that affect the data module. pytorch-tabular's configs have none of these fields."""
    text_columns = tuple(config.get("text_cols") or ())
    return config.get("quantile_scores"), config.get("folds"), trains_on_unlabeled(config), text_columns


def register_datamodule(datamodule: TabularDatamodule, arguments: dict[str, object]) -> None:
    """Records the constructor `arguments` of `datamodule` that `prepare_dataloader` accepts."""
    kwargs = {name: value for name, value in arguments.items() if name in _DATA_ARGUMENTS and value is not None}
    frames = {name: ref(value) for name, value in kwargs.items() if name in _FRAME_ARGUMENTS and not is_source(value)}
    settings = {name: value for name, value in kwargs.items() if name not in frames}
    _CACHE[datamodule] = _CacheEntry(_get_cache_key(datamodule.config), frames, settings)


def get_compatible_datamodule(model: TabularModel, datamodule: TabularDatamodule) -> TabularDatamodule:
    """Returns `datamodule`, or a variant from the same frames if the config of `model` requires one."""
    entry = _CACHE.get(datamodule) if isinstance(datamodule, TabularDatamodule) else None
    if entry is None or entry.cache_key == (cache_key := _get_cache_key(model.config)):
        return datamodule
    if cache_key not in entry.variants:
        frames = {name: frame() for name, frame in entry.frames.items()}
        if any(frame is None for frame in frames.values()):
            raise TypeError(
                "datamodule was prepared for an incompatible config. Call `prepare_dataloader` of this model."
            )
        entry.variants[cache_key] = model.prepare_dataloader(**frames, **entry.settings)
    return entry.variants[cache_key]


class DatamoduleDescriptor:
    """`TabularModel.datamodule`. The sweep and the tuner assign their shared data module to the best model."""

    def __set__(self, model: TabularModel, datamodule: TabularDatamodule) -> None:
        vars(model)["datamodule"] = get_compatible_datamodule(model, datamodule)

    def __get__(self, model: TabularModel | None, owner: type) -> TabularDatamodule:
        if model is None or "datamodule" not in vars(model):
            raise AttributeError("datamodule")
        return vars(model)["datamodule"]
