"""Checks the JSON schemas of a request, and makes one grammar of them."""

from typing import Any

import msgspec
from jsonschema import Draft202012Validator, SchemaError, validators

from tensorgate.backends.text_generation.tools import Schemas
from tensorgate.core.tasks.generation import Json
from tensorgate.errors import InvalidArgument, brief

MAX_GRAMMAR_BYTES = 2**18
MAX_DEPTH = 64
MAX_LENGTH = 100_000
"""For a string's `minLength` and `maxLength`, with which the time to compile grows."""


def structural_tag(shape: Json | None, calls: Json | None, tools: Schemas) -> str:
    """Text that has `shape`, or else is `calls` to `tools`."""
    either = {"type": "or", "elements": [shape, calls]} if shape and calls else shape or calls
    _check_limits(either, 0)
    text = msgspec.json.encode({"type": "structural_tag", "format": either})
    if len(text) > MAX_GRAMMAR_BYTES:
        raise InvalidArgument(f"the schemas have {len(text)} bytes; the limit is {MAX_GRAMMAR_BYTES}")
    if shape and isinstance(schema := shape.get("json_schema"), dict):
        _check_schema(schema, "the response format")
    for name, parameters in tools.items():
        _check_schema(parameters, f"the `parameters` of tool {name!r}")
    return text.decode()


def _check_schema(schema: Json, owner: str) -> None:
    try:
        # Formats stay unchecked, since a `pattern` need not be one that Python can compile.
        dialect: Any = validators.validator_for(schema, Draft202012Validator)
        dialect.check_schema(schema, format_checker=None)
    except SchemaError as error:
        raise InvalidArgument(
            f"{owner} is not a valid JSON schema: {error.json_path}: {error.message[:200]}"
        ) from None
    except (TypeError, AttributeError):
        raise InvalidArgument(f"{owner} is not a valid JSON schema: its $schema must be a URL") from None


def _check_limits(value: Any, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise InvalidArgument(f"a schema is nested more than {MAX_DEPTH} deep")
    if isinstance(value, dict):
        # XGrammar would let such a reference match anything.
        if isinstance(target := value.get("$ref"), str) and target != "#" and not target.startswith("#/"):
            raise InvalidArgument(
                f"a schema refers to {brief(target)}; put that under $defs, and use '#/$defs/NAME'"
            )
        for key in ("minLength", "maxLength"):
            if isinstance(length := value.get(key), int | float) and length > MAX_LENGTH:
                raise InvalidArgument(f"a schema has a {key} of {length}; the limit is {MAX_LENGTH}")
    if isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            _check_limits(child, depth + 1)
