"""Migrates the state of a saved `TabularModel`, one format at a time."""

from pt_core_plugin.data.table import EncodedTable
from pt_core_plugin.serialization.migrations.preprocessor import migrate_preprocessor
from pt_core_plugin.serialization.migrations.weights import migrate_sampler_weights
from pt_core_plugin.state import State


def migrate_model_state(state: State) -> State:
    """Converts the contents of a model file of format 1 or 2 to the current state."""
    for migrate in [_migrate_format_1, _migrate_format_2][state["format_version"] - 1 :]:
        state = migrate(state)
    return state


def _migrate_format_2(state: State) -> State:
    preprocessor, pretrained = migrate_preprocessor(state["features"]), state["pretrained"]
    if pretrained:
        migrate_sampler_weights(pretrained["samplers"])
    return {
        "config": state["config"],
        "model_callable": state["model_callable"],
        "column_arguments": {},
        "preprocessor": preprocessor,
        "classes": state["classes"],
        "extrapolators": [],
        "target_transform": state["target_transform"],
        "fitted_target_transforms": state["target_transforms"],
        "custom_arguments": state["custom"],
        "weights": state["weights"],  # The Lightning modules apply `migrate_weights` when they load them.
        "pretrained_weights": pretrained,
        "history": state["history"],
        "is_fitted": state["fitted"],
        "training_data": state.get("data")
        and _migrate_training_data(state["data"], EncodedTable(state["data"]["table"], preprocessor.schema)),
    }


def _migrate_training_data(state: State, table: EncodedTable) -> State:
    train_row_count, target, fold = state["train"]
    train_weight, validation_weight = state["weights"]
    validation, distillation = state["validation"], state["lessons"]
    return {
        "seed": state["seed"],
        "train_sampler": state["sampler"][0],
        "train_positions": state["sampler"][1],
        "table": table,
        "train_row_count": train_row_count,
        "unlabeled_row_count": state["unlabeled_rows"],
        "train": {"target": target, "fold": fold, "weight": train_weight},
        "validation": validation
        and {"rows": table.like(validation[0]), "target": validation[1], "weight": validation_weight},
        "distillation_targets": distillation and {"rows": table.like(distillation[0]), "outputs": distillation[1]},
    }


def _migrate_format_1(state: State) -> State:
    config = migrate_format_1_config(state["config"])
    return state | {
        "config": config,
        "features": migrate_format_1_features(state["features"], config["target"] or []),
        "data": state.get("data") and state["data"] | {"weights": (None, None), "lessons": None},
    }


def migrate_format_1_config(config: State) -> State:
    """Returns the merged config in format 2."""
    config = config | {"subsets": 1, "overlap": 0.75, "teacher": False, "non_negative": False}
    if config["task"] == "ssl":
        config["_model_name"] = "PretextModel"  # In format 1, each method had its own network class.
    return config


def migrate_format_1_features(fields: State, targets: list[str]) -> State:
    """Returns the preprocessor's fields in format 2. Format 1 stored no column formats, so any value is parsed."""
    names, moments = fields["continuous"], fields["moments"]
    scaling = {name: fields[name] for name in ("normalize", "quantiles", "transformer", "moments")}
    scaling["transformed"] = {index: names[index] for index in fields["transformed"]}
    scaling["knots"] = dict(enumerate(fields["knots"] or []))
    date_columns = [name for name, _, _ in fields["dates"]]
    constant_indices = [] if moments is None else [index for index, scale in enumerate(moments[1]) if scale == 0]
    ignored = {names[index]: "constant" for index in constant_indices if index not in fields["flagged"]}
    for name, categories in zip(fields["categorical"], fields["levels"], strict=False):
        if len(categories) == 1:
            ignored[name] = "empty" if categories == [None] else "constant"
    # Format 1 converted a continuous date to UTC, and took calendar fields from the local time.
    readings: State = {name: {"zone": "UTC"} for name in [*names, *targets]} | {
        name: {} for name in date_columns if name not in names
    }
    return fields | {"scaling": scaling, "readings": readings, "ignored": ignored}
