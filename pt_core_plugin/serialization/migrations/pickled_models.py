"""Migrates a `TabularModel` that a release pickled, through the state that the same release wrote to a model file."""

from pytorch_tabular import TabularModel

from pt_core_plugin.config_utils import to_builtin_types
from pt_core_plugin.serialization.converters import BASE_CLASS_CONVERTERS
from pt_core_plugin.serialization.migrations.legacy_objects import (
    LegacyObject,
    collect_weights,
    get_preprocessor_fields,
)
from pt_core_plugin.serialization.migrations.tabular_model import migrate_format_1_config, migrate_model_state
from pt_core_plugin.state import State

# The attributes that the releases and pytorch-tabular set. Any other attribute is the user's.
_LIBRARY_ATTRIBUTES = {
    *("config", "inferred_config", "_is_config_updated_with_data", "_is_fitted"),
    *("exp_manager", "track_experiment", "run_name", "uid", "logger"),
    *("model", "model_callable", "custom_model", "model_state_dict_path", "datamodule"),
    *("finetuning", "_pretrained", "_custom", "_unlabeled", "_resume_from"),
}


def migrate_pickled_model(model: TabularModel, attributes: State) -> None:
    """Initializes the empty instance `model` from the attributes that a release pickled."""
    if "model" in attributes:
        state = migrate_model_state(_get_file_state(attributes))
    else:
        state = _get_settings(attributes) | {"column_arguments": {}}
    converter = next(each for each in BASE_CLASS_CONVERTERS.values() if each.name == "tabular_model")
    user_attributes = {name: value for name, value in attributes.items() if name not in _LIBRARY_ATTRIBUTES}
    migrated = converter.from_state({"model": state, "subclass": type(model), "attributes": user_attributes})
    model.__class__, model.__dict__ = type(migrated), vars(migrated)


def _get_settings(attributes: State) -> State:
    format_version = 1 if type(attributes["exp_manager"]).__name__ == "RunNames" else 2
    config = to_builtin_types(attributes["config"])
    return {
        "format_version": format_version,
        "config": migrate_format_1_config(config) if format_version == 1 else config,
        "model_callable": attributes["model_callable"] if attributes["custom_model"] else None,
    }


def _get_file_state(attributes: State) -> State:
    datamodule, network = attributes["datamodule"], attributes["model"]
    pretrained = attributes.get("finetuning") or attributes.get("_pretrained")
    return _get_settings(attributes) | {
        "features": get_preprocessor_fields(datamodule.features),
        "classes": datamodule.classes,
        "weights": collect_weights(network),
        "history": network.history,
        "fitted": attributes["_is_fitted"],
        "pretrained": pretrained and {"encoder": dict(pretrained.encoder), "samplers": dict(pretrained.samplers)},
        "custom": vars(network).get("custom", attributes.get("_custom", {})),
        "target_transform": datamodule.target_transform_template,
        "target_transforms": datamodule._target_transforms,
        "data": datamodule._train_dataset and _get_training_data(datamodule, network),
    }


def _get_training_data(datamodule: LegacyObject, network: LegacyObject) -> State:
    train, validation, lessons = datamodule._train_dataset, datamodule.held_out, vars(network).get("lessons")
    if hasattr(datamodule, "pool"):  # format 2
        table, unlabeled_row_count = (
            datamodule.pool.rows,
            len(datamodule.unlabeled.values) if datamodule.unlabeled else 0,
        )
    else:
        table, unlabeled_row_count = datamodule.table, datamodule.unlabeled_rows
    return {
        "seed": datamodule.seed,
        "sampler": (datamodule.train_sampler, datamodule.train_positions),
        "table": table.values,
        "unlabeled_rows": unlabeled_row_count,
        "train": (len(train.rows.values), train.target, train.fold),
        "validation": validation and (validation.rows.values, validation.target),
        "weights": (getattr(train, "weight", None), getattr(validation, "weight", None)),
        "lessons": lessons and (lessons.constructor_arguments[0].values, lessons.constructor_arguments[1]),
    }
