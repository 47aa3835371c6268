"""Migrates the attributes that a release pickled for an estimator or a `Knockoffs` object."""

import math
from typing import Any

from pt_core_plugin.config_utils import to_builtin_types
from pt_core_plugin.data.targets import TargetMetadata, Task
from pt_core_plugin.nn.encoder import EncoderSpec
from pt_core_plugin.preprocessing.extrapolation import Extrapolator
from pt_core_plugin.preprocessing.preprocessor import TabularPreprocessor
from pt_core_plugin.serialization.migrations.legacy_objects import (
    LegacyObject,
    build_stored_object,
    collect_weights,
    get_preprocessor_fields,
    get_sampler_name,
)
from pt_core_plugin.serialization.migrations.legacy_predictors import Format1Placeholder
from pt_core_plugin.serialization.migrations.pickled_ensembles import migrate_committee
from pt_core_plugin.serialization.migrations.preprocessor import migrate_preprocessor
from pt_core_plugin.serialization.migrations.tabular_model import migrate_format_1_features
from pt_core_plugin.serialization.migrations.weights import migrate_sampler_weights
from pt_core_plugin.state import STORED_TYPES, State

# No release stored the statistics that `explain` and `measure_drift` read.
_NO_DIAGNOSTICS = {"background": None, "drift_reference": None, "drift": None}


def is_estimator(instance: object) -> bool:
    """Whether `instance` is one of the estimators, `Knockoffs`, or an instance of a user's subclass of them."""
    return any(cls in STORED_TYPES and STORED_TYPES[cls].name in _MIGRATIONS for cls in type(instance).__mro__)


def migrate_pickled_estimator(estimator: Any, attributes: State) -> None:
    """Initializes the empty instance `estimator` from the attributes that a release pickled."""
    base = next(cls for cls in type(estimator).__mro__ if cls in STORED_TYPES)
    stored_type = STORED_TYPES[base]
    vars(estimator).update(base().get_params(deep=False))
    # A migration removes the attributes that it converts. The rest are parameters, or the user's own attributes.
    attributes = dict(attributes)
    if "n_features_in_" in attributes or "sampler_" in attributes:
        vars(estimator).update(vars(stored_type.from_state(_MIGRATIONS[stored_type.name](attributes))))
    estimator.__setstate__(attributes)


def _migrate_features(features: LegacyObject) -> TabularPreprocessor:
    fields = get_preprocessor_fields(features)
    return migrate_preprocessor(fields if "scaling" in fields else migrate_format_1_features(fields, []))


def _migrate_knockoffs(attributes: State) -> State:
    preprocessor, sampler = _migrate_features(attributes.pop("features_")), attributes.pop("sampler_")
    return {
        "preprocessor": preprocessor,
        "sampler_name": get_sampler_name(sampler),
        "sampler_weights": migrate_sampler_weights(collect_weights(sampler)),
        "column_types": attributes.pop("column_types_", preprocessor.column_types),
        "value_tables": attributes.pop("_cells"),
        "seed_generator": attributes.pop("_seeds"),
    }


def _migrate_input_state(attributes: State, preprocessor: TabularPreprocessor) -> State:
    column_names = attributes.pop("_columns")
    return {
        "feature_count": attributes.pop("n_features_in_"),
        "column_names": column_names,
        "has_named_columns": attributes.pop("_named"),
        "column_types": attributes.pop("column_types_", preprocessor.column_types[column_names]),
    }


def _migrate_encoder(attributes: State) -> State:
    model = attributes.pop("model_")
    del attributes["_n_features_out"]
    return _migrate_input_state(attributes, model.datamodule.preprocessor) | {
        "preprocessor": model.datamodule.preprocessor,
        "objective": model.model.objective,
        "history": model.model.history,
    }


def _migrate_classifier(attributes: State) -> State:
    classes = attributes.pop("classes_")
    state = {"classes": classes, "class_prior": attributes.pop("class_prior_", None)}
    if "_committee" in attributes:
        del attributes["_labelled_shares"]
        return state | _migrate_format_2_predictor(attributes)
    return state | _migrate_format_1_predictor(attributes, TargetMetadata(Task.CLASSIFICATION, "y", classes.tolist()))


def _migrate_regressor(attributes: State) -> State:
    state: State = {
        "extrapolator": Extrapolator.make_empty(),
        "calibrator": Format1Placeholder(),
        "target_decimal": None,
    }
    if "_committee" not in attributes:
        target = TargetMetadata(Task.REGRESSION, "y", mean=attributes.pop("_centre"), std=attributes.pop("_scale"))
        return state | _migrate_format_1_predictor(attributes, target)
    intervals = attributes.pop("_intervals")
    state["calibrator"] = build_stored_object(
        "conformal_calibrator",
        booster=intervals.booster,
        prototypes=None,
        typical_distance=math.inf,
        scores=intervals.scores,
        coverages=intervals.shares,
    )
    return state | _migrate_format_2_predictor(attributes)


def _migrate_format_1_predictor(attributes: State, target: TargetMetadata) -> State:
    models = attributes.pop("models_")
    for model in models.values():
        model.model.custom.pop("loss", None)  # Only training used it, and a saved loss would require trusted=True.
    ensemble = build_stored_object(
        "format_1_ensemble",
        models=models,
        temperatures=attributes.pop("_temperatures"),
        weights=attributes.pop("_weights"),
    )
    return _migrate_input_state(attributes, models["fine-tuned"].datamodule.preprocessor) | {
        "pretrained": Format1Placeholder(),
        "ensemble": ensemble,
        "target": target,
        "labeled_rows": Format1Placeholder(),
        "row_count": 0,
        "summary": attributes.pop("summary_"),
        "oof_predictions": None,
        **_NO_DIAGNOSTICS,
    }


def _migrate_format_2_predictor(attributes: State) -> State:
    start = attributes.pop("_start")
    config, preprocessor = to_builtin_types(start.config), _migrate_features(start.features)
    arguments = {"spec": EncoderSpec.from_config(config, preprocessor.schema), "applies_feature_gates": False}
    encoder = build_stored_object("encoder", arguments=arguments, weights=collect_weights(start.encoder))
    name, classes, mean, std, is_non_negative = attributes.pop("_meaning").constructor_arguments
    task = Task.CLASSIFICATION if classes else Task.REGRESSION
    row_count, digest, positions = attributes.pop("_seen")
    labeled_rows = build_stored_object("format_2_labeled_rows", row_count=row_count, digest=digest, positions=positions)
    del attributes["models_"]  # The ensemble's learners hold the same models.
    return _migrate_input_state(attributes, preprocessor) | {
        "pretrained": build_stored_object(
            "pretrained_encoder", config=config, preprocessor=preprocessor, encoder=encoder
        ),
        "ensemble": migrate_committee(attributes.pop("_committee"), encoder),
        "target": TargetMetadata(task, name, classes, mean, std, 0.0 if is_non_negative else -math.inf),
        "labeled_rows": labeled_rows,
        "row_count": row_count,
        "summary": attributes.pop("summary_"),
        "oof_predictions": attributes.pop("oof_predictions_"),
        **_NO_DIAGNOSTICS,
    }


_MIGRATIONS = {
    "knockoffs": _migrate_knockoffs,
    "self_supervised_encoder": _migrate_encoder,
    "semi_supervised_classifier": _migrate_classifier,
    "semi_supervised_regressor": _migrate_regressor,
}
