"""Made-up requests that fit a model, for a person to start from."""

from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np

from tensorgate.core.servable import Description
from tensorgate.core.tasks import Task
from tensorgate.core.tensors import TensorSpec, nearest_size

PICTURE_SIDE = 224
MAX_DEPTH = 8
"""A schema may refer to itself."""
MAX_VALUES = 64
"""In one example array."""

_BY_TYPE = {"string": "Hello", "boolean": True, "null": None}
_BY_FORMAT = {
    "date": "2025-01-31",
    "time": "12:00:00",
    "date-time": "2025-01-31T12:00:00Z",
    "uuid": "00000000-0000-4000-8000-000000000000",
    "decimal": "1.5",
}


def example_shape(spec: TensorSpec, length: int = 1) -> list[int]:
    """One row, with `length` for each size that may vary, unless it looks like a picture.

    A picture of one pixel would fit the signature, and then not the model's filters.
    """
    if (dims := spec.shape) is None:
        return [1]
    usual = [1, *[length] * len(dims)]
    if len(dims) == 4:
        sides = PICTURE_SIDE, PICTURE_SIDE
        usual = [1, *sides, 3] if dims[3] in (1, 3, 4) else [1, 3, *sides]
    return list(map(nearest_size, dims, usual))


def example_request(description: Description, task: Task[Any, Any]) -> Any:
    """The JSON for a backend's own task, or for a Python model's `predict`."""
    if task.route is None:
        try:
            return example_value(msgspec.json.schema(task.request))
        except TypeError:  # a type that JSON Schema cannot describe
            return {}
    if schema := description.schemas.get("request"):
        return example_value(schema)
    inputs = description.main_signature.inputs.items()
    return {name: _example_array(spec) for name, spec in inputs if spec.default is None and not spec.optional}


def example_value(schema: Mapping[str, Any]) -> Any:
    """A value of a JSON Schema's types. It keeps to bounds on numbers, but not to patterns."""

    def value(part: Any, depth: int) -> Any:
        if not isinstance(part, Mapping) or depth > MAX_DEPTH:
            return None
        if given := part.get("examples") or part.get("enum"):
            return given[0]
        if stated := [part[key] for key in ("const", "default") if key in part]:
            return stated[0]
        if "$ref" in part:
            return value(schema.get("$defs", {}).get(part["$ref"].rpartition("/")[2]), depth + 1)
        if choices := part.get("anyOf") or part.get("oneOf") or part.get("allOf"):
            return value(choices[0], depth)
        kind = part.get("type")
        match kind[0] if isinstance(kind, list) else kind:
            case "object":
                fields = part.get("properties", {})
                return {name: value(fields.get(name), depth + 1) for name in part.get("required", ())}
            case "array":
                count = min(max(1, part.get("minItems", 1)), MAX_VALUES)
                items = part.get("prefixItems") or [part.get("items", {})] * count
                return [value(item, depth + 1) for item in items]
            case "integer" | "number" | None:
                return _number_within(part)
            case other:
                return _BY_FORMAT.get(part.get("format", ""), _BY_TYPE.get(other))

    return value(schema, 0)


def _number_within(schema: Mapping[str, Any]) -> float:
    low = schema.get("minimum", schema.get("exclusiveMinimum", -np.inf))
    high = schema.get("maximum", schema.get("exclusiveMaximum", np.inf))
    if low < 1 < high:
        return 1
    inside: float = low + 1 if high == np.inf else high - 1 if low == -np.inf else (low + high) / 2
    return int(inside) if schema.get("type") == "integer" else inside


def _example_array(spec: TensorSpec) -> Any:
    """A model takes `[1]` for a plain value."""
    value = "Hello" if spec.dtype.hasobject else True if spec.dtype == np.bool_ else 1
    if spec.shape == (1,):
        return value
    shape = example_shape(spec)
    return np.full(shape, value).tolist() if np.prod(shape) <= MAX_VALUES else []
