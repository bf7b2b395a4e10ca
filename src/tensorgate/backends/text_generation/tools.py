"""The ways in which models write tool calls: how to read each, and how to hold a model to it."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec

from tensorgate.backends.text_generation.grammars import Calls, CallSyntax, Schemas
from tensorgate.backends.text_generation.scanner import Scan, Scanner
from tensorgate.core.tasks.generation import Json, ToolCall

_PARAMETER = re.compile(r"<parameter=([^<>\n]+)>")


@dataclass(frozen=True)
class ToolFormat:
    clues: tuple[str, ...]
    """A chat template that has all of these uses this format."""
    marker: str
    read: Callable[[Scanner, Schemas], Scan[list[ToolCall]]]
    """Reads what follows the marker. It finds no calls in malformed text."""
    syntax: Callable[[str, Json], CallSyntax]
    """Of one tool's call, given its name and parameters."""
    bare: str | None = None
    """What a call starts with when the model leaves out the marker."""
    separator: str = "\n"
    in_array: bool = False
    """All calls share one marker and one JSON array."""
    trigger: str | None = None
    """What every call starts with, where that is not the marker."""

    def grammar(self, schemas: Schemas, must_call: bool, many: bool) -> Calls:
        """Only calls or, without `must_call`, any text in which the calls are well formed."""
        tools = [self.syntax(name, schema) for name, schema in schemas.items()]
        before, after = (f"{self.marker}[", "]") if self.in_array else ("", "")
        trigger = None if must_call else self.trigger or self.marker
        return Calls(tools, many, self.separator, before, after, trigger)


def _json_call(
    name: str, schema: Json, key: str = "arguments", before: str = "", after: str = ""
) -> CallSyntax:
    return CallSyntax(f'{before}{{"name": {_dumped(name)}, "{key}": ', schema, f"}}{after}")


def _xml_call(name: str, schema: Json) -> CallSyntax:
    return CallSyntax(f"<tool_call>\n<function={name}>\n", schema, "\n</function>\n</tool_call>", "xml")


def _read_json(scanner: Scanner, schemas: Schemas, opening: str, closing: str = "") -> Scan[list[ToolCall]]:
    yield from scanner.spaces()
    if not (yield from scanner.sees(opening)):
        return []
    value = _loaded((yield from scanner.bracketed()))
    calls = [_call(each) for each in (value if isinstance(value, list) else [value])]
    if None in calls:
        return []
    if calls and closing:
        yield from scanner.spaces()
        yield from scanner.skip(closing)
    return [call for call in calls if call]


def _call(value: Any) -> ToolCall | None:
    if not isinstance(value, dict) or not isinstance(name := value.get("name"), str):
        return None
    arguments = value.get("arguments", value.get("parameters", {}))
    if isinstance(arguments, str):
        arguments = _loaded(arguments)
    return ToolCall(name, _dumped(arguments)) if name and isinstance(arguments, dict) else None


def _read_xml(scanner: Scanner, schemas: Schemas) -> Scan[list[ToolCall]]:
    found: list[str] = []
    yield from scanner.spaces()
    opened = yield from scanner.skip("<function=")
    if not (opened and (yield from scanner.until(["</function>"], found.append))):
        return []
    name, _, body = "".join(found).partition(">")
    yield from scanner.skip("</function>")
    yield from scanner.spaces()
    yield from scanner.skip("</tool_call>")
    if not isinstance(properties := schemas.get(name, {}).get("properties"), dict):
        properties = {}
    _, *fields = _PARAMETER.split(body)
    arguments = {
        key: _typed(text.rstrip().removesuffix("</parameter>"), properties.get(key))
        for key, text in zip(fields[::2], fields[1::2], strict=True)
    }
    return [ToolCall(name, _dumped(arguments))] if name else []


def _typed(text: str, schema: Any) -> Any:
    """A parameter is written as bare text, so only its schema tells 42 from "42"."""
    text = text.removeprefix("\n").removesuffix("\n")
    kinds = _kinds(schema)
    value = _loaded({"True": "true", "False": "false", "None": "null"}.get(text.strip(), text), text)
    return text if "string" in kinds and not (value is None and "null" in kinds) else value


def _kinds(schema: Any) -> set[str]:
    """The types that it allows. A schema that is not enforced is not checked, so it may be anything."""
    kinds, pending = set(), [schema]
    while pending:  # it may nest deeper than Python recurses
        if isinstance(each := pending.pop(), dict):
            pending += map(each.get, ("type", "anyOf", "oneOf"))
        elif isinstance(each, list):
            pending += each
        elif isinstance(each, str):
            kinds.add(each)
    return kinds


def _loaded(text: str, otherwise: Any = None) -> Any:
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return otherwise


def _dumped(value: Any) -> str:
    return msgspec.json.encode(value).decode()


def _array_format(marker: str, bare: str | None = None) -> ToolFormat:
    return ToolFormat(
        (marker,), marker, partial(_read_json, opening="["), _json_call, bare, ", ", in_array=True
    )


FORMATS = {
    "qwen3coder": ToolFormat(
        ("<function=", "<parameter="), "<tool_call>", _read_xml, _xml_call, "<function="
    ),
    "phi4": _array_format("functools"),
    "mistral": _array_format("[TOOL_CALLS]", bare="["),
    "llama3": ToolFormat(
        ("<|python_tag|>",),
        "<|python_tag|>",
        partial(_read_json, opening="{", closing=";"),
        partial(_json_call, key="parameters"),
        bare="{",
        separator="; ",
        trigger='{"name":',
    ),
    "hermes3": ToolFormat(
        ("<tool_call>",),
        "<tool_call>",
        partial(_read_json, opening="{", closing="</tool_call>"),
        partial(_json_call, before="<tool_call>\n", after="\n</tool_call>"),
    ),
}
"""Of those whose clues a template has, the first is chosen."""

FOREIGN_CLUES = {
    "gptoss": ("<|channel|>",),
    "onyx": ("<|start|>", "<|message|>", "<|eom|>", "<|eot|>"),
    "gemma4": ("<|tool_call>call:",),
    "minicpm5": ('<param name="',),
    "lfm2": ("<|tool_call_start|>",),
    "devstral": ("[TOOL_CALLS]", "[ARGS]"),
}
"""Formats that OVMS reads and we do not. They are recognised so as not to be taken for one of ours."""
