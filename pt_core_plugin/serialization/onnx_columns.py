"""Adds one input per column, category lookup and class labels to an exported graph. It requires `onnx`."""

import json
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from onnx import ModelProto, NodeProto, TensorProto, compose, helper, numpy_helper

from pt_core_plugin.data.table import UNKNOWN
from pt_core_plugin.preprocessing.base import EMPTY
from pt_core_plugin.preprocessing.preprocessor import TabularPreprocessor
from pt_core_plugin.serialization.onnx_categories import build_patterns, build_string_table, join_patterns

_ML_DOMAIN, _ML_VERSION = "ai.onnx.ml", 2
_INTERNAL_PREFIX = "network/"  # It prevents collisions between internal names and column names.
_MAX_PATTERN_LENGTH = 100_000  # RE2 limits the size of a compiled pattern.


class _GraphBuilder:
    """Adds inputs, constants and nodes to a graph. Each method returns the name of the new value."""

    def __init__(self, model: ModelProto) -> None:
        self.graph = model.graph
        self.nodes: list[NodeProto] = []

    def add_input(self, name: Hashable, element_type: int) -> str:
        self.graph.input.append(helper.make_tensor_value_info(str(name), element_type, ["rows"]))
        return str(name)

    def add_constant(self, values: ArrayLike, dtype: type | None = None) -> str:
        name = f"{_INTERNAL_PREFIX}constant{len(self.graph.initializer)}"
        self.graph.initializer.append(numpy_helper.from_array(np.array(values, dtype), name))
        return name

    def add_node(self, operation: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        output = output or f"{_INTERNAL_PREFIX}raw{len(self.nodes)}"
        self.nodes.append(helper.make_node(operation, inputs, [output], **attributes))
        return output


def add_column_inputs(model: ModelProto, preprocessor: TabularPreprocessor, classes: Sequence[Hashable]) -> None:
    """Replace the matrix inputs of an exported `RawGraph` with one input per column, in place.

    Args:
        model: The exported graph.
        preprocessor: The fitted preprocessor.
        classes: The class labels, or an empty sequence for regression.
    """
    compose.add_prefix(model, _INTERNAL_PREFIX, inplace=True)
    model.opset_import.append(helper.make_opsetid(_ML_DOMAIN, _ML_VERSION))
    builder, graph = _GraphBuilder(model), model.graph
    matrix_names = [value.name for value in graph.input]  # The exporter omits an unused input.
    del graph.input[:]
    _add_inputs(builder, preprocessor, matrix_names)
    builder.nodes.extend(graph.node)
    _name_outputs(builder, classes)
    del graph.node[:]
    graph.node.extend(builder.nodes)
    helper.set_model_props(model, {"classes": json.dumps(_convert_classes(classes).tolist())})


def _add_inputs(builder: _GraphBuilder, preprocessor: TabularPreprocessor, matrix_names: list[str]) -> None:
    column_values: dict[Hashable, str] = {}
    types = preprocessor.column_types.to_dict()
    for name in preprocessor.continuous:
        if name not in preprocessor.ignored:
            # A time that is cast to a float is in nanoseconds, so the input name states the unit.
            is_time = types[name] in ("date", "duration")
            input_name = f"{name}_seconds" if is_time else name
            while is_time and input_name in preprocessor.input_columns:
                input_name = f"{input_name}_"
            column_values[name] = builder.add_input(input_name, TensorProto.DOUBLE)
    for name, categories in zip(preprocessor.categorical, preprocessor.categories, strict=True):
        if name not in preprocessor.ignored:
            column_values[name] = _encode_categories(builder, builder.add_input(name, TensorProto.STRING), categories)
    row_count, axis = builder.add_node("Shape", next(iter(column_values.values()))), builder.add_constant([1], np.int64)
    for name, reason in preprocessor.ignored.items():
        number = np.nan if reason == EMPTY else 0.0
        fill_value = (
            builder.add_constant(number) if name in preprocessor.continuous else builder.add_constant(0, np.int64)
        )
        column_values[name] = builder.add_node("Expand", fill_value, row_count)

    matrices = {
        "continuous": (preprocessor.continuous, np.float64),
        "categorical": (preprocessor.categorical, np.int64),
    }
    for output in matrix_names:
        names, dtype = matrices[output.removeprefix(_INTERNAL_PREFIX)]
        if names:
            builder.add_node(
                "Concat",
                *(builder.add_node("Unsqueeze", column_values[name], axis) for name in names),
                output=output,
                axis=1,
            )
        else:
            shape = builder.add_node("Concat", row_count, axis, axis=0)
            builder.add_node("Expand", builder.add_constant(np.zeros((1, 0)), dtype), shape, output=output)


def _name_outputs(builder: _GraphBuilder, classes: Sequence[Hashable]) -> None:
    """Name the outputs. A classifier's second output, the predicted class index, is mapped to its label."""
    input_names = {value.name for value in builder.graph.input}
    first, *others = builder.graph.output
    names = [name + "_" * (name in input_names) for name in (["probabilities", "label"] if classes else ["prediction"])]
    first.name = builder.add_node("Identity", first.name, output=names[0])
    if classes:
        labels = builder.add_constant(_convert_classes(classes))
        builder.add_node("Gather", labels, others[0].name, output=names[1])
        others[0].CopyFrom(helper.make_tensor_value_info(names[1], builder.graph.initializer[-1].data_type, ["rows"]))


def _convert_classes(classes: Sequence[Hashable]) -> np.ndarray:
    """Booleans and numbers keep their type. Any other class, such as an interval or a date, becomes its `str`."""
    if all(isinstance(label, int | float) for label in classes) and np.array(classes).dtype != object:
        return np.array(classes)
    return np.array([str(label) for label in classes], object)


def _encode_categories(builder: _GraphBuilder, strings: str, categories: Sequence[Hashable]) -> str:
    """Add the nodes of `encode_categories`. An exact match takes precedence over a match after normalization."""
    table = build_string_table(categories)
    exact_indices = builder.add_node(
        "LabelEncoder",
        strings,
        domain=_ML_DOMAIN,
        keys_strings=list(table),
        values_int64s=list(table.values()),
        default_int64=UNKNOWN,
    )
    if not any(isinstance(category, str) for category in categories):
        return exact_indices
    # Regular expressions are slower, so they run only on the rows without an exact match.
    is_unknown = builder.add_node("Equal", exact_indices, builder.add_constant(UNKNOWN, np.int64))
    row_indices = builder.add_node("Transpose", builder.add_node("NonZero", is_unknown))
    strings, normalized_indices = (builder.add_node("GatherND", name, row_indices) for name in (strings, exact_indices))
    for increment, pattern in _group_patterns(build_patterns(categories)):
        is_match = builder.add_node("RegexFullMatch", strings, pattern=pattern)
        incremented = builder.add_node("Add", normalized_indices, builder.add_constant(increment, np.int64))
        normalized_indices = builder.add_node("Where", is_match, incremented, normalized_indices)
    return builder.add_node("ScatterND", exact_indices, row_indices, normalized_indices)


def _group_patterns(patterns: dict[int, str]) -> Iterator[tuple[int, str]]:
    """Yield (increment, pattern) pairs. The increments that a string matches sum to its index minus `UNKNOWN`.

    Each index is split into two digits, so that many categories share one node.
    """
    base = math.isqrt(max(patterns, default=0)) + 1
    groups = defaultdict(list)
    for index, pattern in patterns.items():
        high_digit, low_digit = divmod(index - UNKNOWN, base)
        for increment in {high_digit * base, low_digit} - {0}:
            groups[increment].append(pattern)
    for increment, group in groups.items():
        batch_size = _MAX_PATTERN_LENGTH // (max(map(len, group)) + 1) or 1
        for start in range(0, len(group), batch_size):
            yield increment, join_patterns(group[start : start + batch_size])
