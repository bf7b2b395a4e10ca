"""What an answer is held to, as plain data that each engine translates, and the checks of its schemas."""

import json
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import msgspec
from jsonschema import Draft202012Validator, SchemaError, ValidationError, validators

from tensorgate.core.tasks.generation import Chat, GenerateRequest, Json, Piece, ToolCall
from tensorgate.errors import InvalidArgument, brief

MAX_GRAMMAR_BYTES = 2**18
MAX_DEPTH = 64
MAX_LENGTH = 100_000
"""For a string's `minLength` and `maxLength`, with which the time to compile grows."""

_NOT_CHECKED = ("pattern", "$schema", "$id", "$dynamicRef")
"""A client's pattern could hold up Python for ever, and the others could lead to other documents."""

Schemas = Mapping[str, Json]
"""The parameters of each tool, by its name."""


class CallSyntax(NamedTuple):
    """A call of one tool: `begin`, arguments that fit `schema`, and `end`."""

    begin: str
    schema: Json
    end: str
    arguments: Literal["json", "xml"] = "json"
    """In "xml", each is `<parameter=NAME>`, its value, and `</parameter>`, on lines of their own."""


class Calls(NamedTuple):
    """A run of tool calls: `before`, one call or `many` with `separator` between them, and `after`."""

    tools: list[CallSyntax]
    many: bool
    separator: str
    before: str = ""
    after: str = ""
    trigger: str | None = None
    """What every run begins with. If it is given, the answer is free text until that appears, if ever."""


class Grammar(NamedTuple):
    """An answer that fits `answer`, or else is `calls`. At least one of them is given."""

    answer: Json | None
    """As `GenerateRequest.grammar`. Most are of the type `json_schema`, with the schema under that key."""
    calls: Calls | None


def check(answer: Json | None, tools: Schemas) -> None:
    """Refuse schemas that are invalid, or would take too long to compile. Blocks."""
    _check_limits([answer, *tools.values()], 0)
    if (size := len(msgspec.json.encode([answer, tools]))) > MAX_GRAMMAR_BYTES:
        raise InvalidArgument(f"the schemas have {size} bytes; the limit is {MAX_GRAMMAR_BYTES}")
    if answer and isinstance(schema := answer.get("json_schema"), dict):
        _check_schema(schema, "the response format")
    for name, parameters in tools.items():
        _check_schema(parameters, f"the `parameters` of tool {name!r}")


class StrictCheck:
    """Validates what was written under `strict: true`, since XGrammar enforces only a part of JSON Schema.

    `see` is given a request's pieces before they are sent, and raises at an answer or call that does not fit.
    """

    def __init__(self, request: GenerateRequest) -> None:
        self._answer = request.grammar.get("json_schema") if request.strict and request.grammar else None
        tools = request.prompts.tools if isinstance(request.prompts, Chat) else []
        self._tools = {tool["name"]: tool.get("parameters", {}) for tool in tools if tool.get("strict")}
        self._texts: defaultdict[int, list[str]] = defaultdict(list)
        self.wanted = bool(self._answer or self._tools)
        if self.wanted and (request.echo or request.keep_special_tokens):
            raise InvalidArgument("strict: true cannot be used with echo or skip_special_tokens: false")
        if self.wanted and b'"patternProperties":{"' in msgspec.json.encode([self._answer, self._tools]):
            raise InvalidArgument("strict: true cannot be used with patternProperties")

    def see(self, pieces: list[Piece]) -> None:
        for piece in pieces:
            for part in piece.parts:
                if isinstance(part, ToolCall):
                    _validate(part.arguments, self._tools.get(part.name, {}))
                else:
                    self._texts[piece.choice].append(part.text)
            if self._answer and piece.finish == "stop":
                _validate("".join(self._texts[piece.choice]), self._answer)


def _validate(text: str, schema: Json) -> None:
    def checked(value: Json) -> Json:
        return {
            key: each for key, each in value.items() if not (key in _NOT_CHECKED and isinstance(each, str))
        }

    try:
        Draft202012Validator(json.loads(json.dumps(schema), object_hook=checked)).validate(json.loads(text))
    except Exception as error:
        reason = f"{error.json_path}: {error.message}" if isinstance(error, ValidationError) else str(error)
        raise InvalidArgument(
            f"strict: true could not be kept: the answer breaks its schema ({reason[:200]}); "
            "state the rule in the prompt, or remove it from the schema"
        ) from None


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
