"""Migrates the preprocessor, which format 2 stored as the fields of one dataclass."""

from collections.abc import Hashable, Sequence
from typing import TypeVar

from pt_core_plugin.preprocessing.base import ColumnType
from pt_core_plugin.preprocessing.categorical import CategoricalEncoder
from pt_core_plugin.preprocessing.datetime import DatetimeEncoder
from pt_core_plugin.preprocessing.numeric import NumericEncoder
from pt_core_plugin.preprocessing.parsing import ColumnFormat
from pt_core_plugin.preprocessing.preprocessor import TabularPreprocessor
from pt_core_plugin.preprocessing.scaling import Scaling
from pt_core_plugin.state import STORED_TYPES, State

T = TypeVar("T")
_FORMAT_1_DEFAULTS: State = {"spare_levels": 1, "open_ended": [], "ignored": {}, "readings": {}}


def migrate_preprocessor(fields: State) -> TabularPreprocessor:
    """Build a preprocessor from its format 2 fields.

    Args:
        fields: The field dictionary, in which `scaling` and the values of `readings` are dictionaries too.
            The keys that format 1 lacked may be absent.

    Returns:
        A preprocessor with the same outputs.
    """
    fields = _FORMAT_1_DEFAULTS | fields
    numeric_encoder = _build(
        NumericEncoder,
        columns=fields["continuous"],
        continuous_names=fields["continuous"],
        scaling=_migrate_scaling(fields["scaling"]),
        allow_missing=fields["allow_missing"],
        column_formats={name: _migrate_column_format(reading) for name, reading in fields["readings"].items()},
        ignored={name: fields["ignored"][name] for name in fields["continuous"] if name in fields["ignored"]},
    )
    # `levels` lists the categories of the categorical columns, and then those of the calendar fields.
    column_count = len(fields["categorical"])
    field_names = [f"{name}_{field}" for name, _, calendar_fields in fields["dates"] for field in calendar_fields]
    field_encoder = _migrate_categories(fields | {"spare_levels": 1}, field_names, fields["levels"][column_count:])
    datetime_encoder = _build(
        DatetimeEncoder,
        columns=[name for name, *_ in fields["dates"]],
        categorical_names=field_names,
        categories=field_encoder.categories,
        ignored=field_encoder.ignored,
        date_columns=fields["dates"],
        column_formats={name: _migrate_column_format(fields["readings"].get(name, {})) for name, *_ in fields["dates"]},
        field_encoder=field_encoder,
    )
    return _build(
        TabularPreprocessor,
        numeric_encoder=numeric_encoder,
        categorical_encoder=_migrate_categories(fields, fields["categorical"], fields["levels"][:column_count]),
        other_encoders=[datetime_encoder] if fields["dates"] else [],
        missing_indicator_columns=fields["flagged"],
        text_columns=[],
        derived_features=[],
    )


def _build(cls: type[T], **state: object) -> T:
    return STORED_TYPES[cls].from_state(state)


def _migrate_categories(
    fields: State, columns: Sequence[Hashable], categories: list[list[Hashable]]
) -> CategoricalEncoder:
    return _build(
        CategoricalEncoder,
        columns=columns,
        categorical_names=columns,
        allow_missing=fields["allow_missing"],
        allow_unseen=fields["allow_unseen"],
        reserved_category_count=fields["spare_levels"],
        categories=categories,
        ignored={name: fields["ignored"][name] for name in columns if name in fields["ignored"]},
        high_cardinality_columns=[name for name in columns if name in fields["open_ended"]],
    )


def _migrate_scaling(fields: State) -> Scaling:
    return _build(
        Scaling,
        normalize=fields["normalize"],
        quantiles=fields["quantiles"],
        transformer=fields["transformer"],
        transformed_columns=fields["transformed"],
        moments=fields["moments"],
        quantile_breakpoints=fields["knots"],
    )


def _migrate_column_format(fields: State) -> ColumnFormat:
    return _build(
        ColumnFormat,
        column_type=ColumnType(fields["kind"]) if fields.get("kind") else None,
        **{key: fields.get(key) for key in ("decimal", "unit", "day_first", "zone")},
        has_magnitudes=False,
        negative_marker=None,
        time_format=None,
        masks_sentinels=False,
        guessed_separator=None,
        rejects_offsets=False,
    )
