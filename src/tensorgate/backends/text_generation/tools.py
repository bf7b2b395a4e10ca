"""The ways in which models write tool calls: how to read each, and how to hold a model to it."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec

from tensorgate.backends.text_generation.grammars import Calls, CallSyntax, Schemas
from tensorgate.backends.text_generation.literals import GEMMA_QUOTE, Reader
from tensorgate.backends.text_generation.scanner import Scan, Scanner
from tensorgate.core.tasks.generation import Json, ToolCall

_PARAMETER = re.compile(r"<parameter=([^<>\n]+)>")
_PARAM = re.compile(r'<param name="([^<>"\n]+)">')
_ATEM_PARAMETER = re.compile(r'<atem:parameter name="([^<>"\n]+)">')
_NAME = re.compile(r"\s*([^\s<>\[]+)(?:[\s<\[].{0,100})?", re.DOTALL)
"""A call's id, or its channel, may follow the name."""


@dataclass(frozen=True)
class ToolFormat:
    clues: tuple[str, ...]
    """A chat template that has all of these uses this format."""
    marker: str
    read: Callable[[Scanner, Schemas], Scan[list[ToolCall]]]
    """Reads what follows the marker. It finds no calls in malformed text."""
    syntax: Callable[[str, Json], CallSyntax] | None = None
    """Of one tool's call, given its name and parameters. None if no grammar can spell it."""
    bare: str | None = None
    """What a call starts with when the model leaves out the marker."""
    separator: str = "\n"
    in_array: bool = False
    """All calls share one marker and one JSON array."""
    trigger: str | None = None
    """What every call starts with, where that is not the marker."""
    tokens: tuple[str, ...] = ()
    """Beside the marker, the special tokens that a call may have."""
    other_clues: tuple[str, ...] = ()
    """A chat template that has all of these uses it too."""

    @property
    def is_json(self) -> bool:
        return bool(self.syntax and self.syntax("", {}).arguments == "json")

    def written(self, calls: Iterable[tuple[str, str]]) -> str:
        """Calls as the model should write them, from their names and arguments. Only for JSON formats."""
        assert self.syntax
        spelled = ((self.syntax(name, {}), arguments) for name, arguments in calls)
        text = self.separator.join(each.begin + arguments + each.end for each, arguments in spelled)
        return f"{self.marker}[{text}]" if self.in_array else text

    def grammar(self, schemas: Schemas, must_call: bool, many: bool) -> Calls:
        """Only calls or, without `must_call`, any text in which the calls are well formed."""
        assert self.syntax
        tools = [self.syntax(name, schema) for name, schema in schemas.items()]
        before, after = (f"{self.marker}[", "]") if self.in_array else ("", "")
        trigger = None if must_call else self.trigger or self.marker
        return Calls(tools, many, self.separator, before, after, trigger)


def _json_call(
    name: str, schema: Json, key: str = "arguments", before: str = "", after: str = ""
) -> CallSyntax:
    return CallSyntax(f'{before}{{"name": {_dumped(name)}, "{key}": ', schema, f"}}{after}")


def _generic_call(name: str, schema: Json) -> CallSyntax:
    return CallSyntax(f'{{"tool_call": {_dumped(name)}, "arguments": ', schema, "}")


def _devstral_call(name: str, schema: Json) -> CallSyntax:
    return CallSyntax(f"[TOOL_CALLS]{name}[ARGS]", schema, "")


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


def _read_generic(scanner: Scanner, schemas: Schemas) -> Scan[list[ToolCall]]:
    scanner.give_back()  # the marker opens the object
    call = _call(_loaded((yield from scanner.bracketed())), "tool_call")
    return [call] if call else []


def _read_named(scanner: Scanner, schemas: Schemas, between: str) -> Scan[list[ToolCall]]:
    """A name, `between`, and the arguments in JSON."""
    name = _NAME.fullmatch((yield from _enclosed(scanner, between)))
    yield from scanner.spaces()
    if not name or not (yield from scanner.sees("{")):
        return []
    call = _call({"name": name[1], "arguments": (yield from scanner.bracketed())})
    return [call] if call else []


def _enclosed(scanner: Scanner, closing: str) -> Scan[str]:
    """The text before `closing`, which is read too. Empty if that never comes."""
    found: list[str] = []
    yield from scanner.until([closing], found.append)
    return "".join(found) if (yield from scanner.skip(closing)) else ""


def _call(value: Any, key: str = "name") -> ToolCall | None:
    if not isinstance(value, dict) or not isinstance(name := value.get(key), str):
        return None
    arguments = value.get("arguments", value.get("parameters", {}))
    if isinstance(arguments, str):
        arguments = _loaded(arguments)
    return ToolCall(name, _dumped(arguments)) if name and isinstance(arguments, dict) else None


def _read_python(scanner: Scanner, schemas: Schemas) -> Scan[list[ToolCall]]:
    reader, calls = Reader((yield from _enclosed(scanner, "<|tool_call_end|>"))), []
    try:
        reader.expect("[")
        while not reader.takes("]"):
            calls.append(ToolCall(reader.name("("), _dumped(reader.pairs("=", ")"))))
            reader.takes(",")
        reader.expect_end()
    except ValueError:
        return []
    return calls


def _read_gemma(scanner: Scanner, schemas: Schemas) -> Scan[list[ToolCall]]:
    reader = Reader((yield from _enclosed(scanner, "<tool_call|>")))
    try:
        reader.expect("call:")
        call = ToolCall(reader.name("{"), _dumped(reader.pairs(":", "}")))
        reader.expect_end()
    except ValueError:
        return []
    return [call]


def _read_xml(scanner: Scanner, schemas: Schemas) -> Scan[list[ToolCall]]:
    yield from scanner.spaces()
    if not (yield from scanner.skip("<function=")):
        return []
    name, _, body = (yield from _enclosed(scanner, "</function>")).partition(">")
    yield from scanner.spaces()
    yield from scanner.skip("</tool_call>")
    fields = _fields(body, _PARAMETER, "</parameter>")
    bare = {key: text.removeprefix("\n").removesuffix("\n") for key, text in fields.items()}
    return _typed_call(name, bare, schemas)


def _read_minicpm(scanner: Scanner, schemas: Schemas) -> Scan[list[ToolCall]]:
    name, opened, body = (yield from _enclosed(scanner, "</function>")).partition('">')
    fields = _fields(body, _PARAM, "</param>")
    for key, text in fields.items():
        if text.startswith("<![CDATA[") and text.endswith("]]>"):
            fields[key] = text.removeprefix("<![CDATA[").removesuffix("]]>")
    return _typed_call(name, fields, schemas) if opened else []


def _read_atem(scanner: Scanner, schemas: Schemas) -> Scan[list[ToolCall]]:
    calls = []
    for invoke in (yield from _enclosed(scanner, "</atem:function_calls>")).split('<atem:invoke name="')[1:]:
        name, _, body = invoke.rpartition("</atem:invoke>")[0].partition('">')
        if not name:
            return []
        calls += _typed_call(name, _fields(body, _ATEM_PARAMETER, "</atem:parameter>"), schemas)
    return calls


def _fields(body: str, opening: re.Pattern[str], closing: str) -> dict[str, str]:
    _, *fields = opening.split(body)
    pairs = zip(fields[::2], fields[1::2], strict=True)
    return {key: text.rstrip().removesuffix(closing) for key, text in pairs}


def _typed_call(name: str, fields: dict[str, str], schemas: Schemas) -> list[ToolCall]:
    if not isinstance(properties := schemas.get(name, {}).get("properties"), dict):
        properties = {}
    arguments = {key: _typed(text, properties.get(key)) for key, text in fields.items()}
    return [ToolCall(name, _dumped(arguments))] if name else []


def _typed(text: str, schema: Any) -> Any:
    """A parameter is written as bare text, so only its schema tells 42 from "42"."""
    kinds = _kinds(schema)
    if (value := _loaded(text, text)) is text:
        with suppress(ValueError):
            literal = (reader := Reader(text)).value()
            reader.expect_end()
            value = literal if not text.lstrip().startswith(("'", "(")) else text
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


GENERIC = ToolFormat((), '{"tool_call":', _read_generic, _generic_call)
"""For a model that has no format of its own. Small ones copy plain JSON more surely than tags."""

FORMATS = {
    "gptoss": ToolFormat(("<|channel|>",), "to=functions.", partial(_read_named, between="<|message|>")),
    "onyx": ToolFormat(
        ("<|start|>", "<|message|>", "<|eom|>", "<|eot|>"), "<atem:function_calls>", _read_atem
    ),
    "gemma4": ToolFormat(
        ("<|tool_call>call:",), "<|tool_call>", _read_gemma, tokens=("<tool_call|>", GEMMA_QUOTE)
    ),
    "qwen3coder": ToolFormat(
        ("<function=", "<parameter="),
        "<tool_call>",
        _read_xml,
        _xml_call,
        "<function=",
        tokens=("</tool_call>",),
    ),
    "minicpm5": ToolFormat(
        ('<param name="',),
        '<function name="',
        _read_minicpm,
        tokens=("<function", "</function>", "<param", "</param>"),
    ),
    "lfm2": ToolFormat(
        ("<|tool_call_start|>",), "<|tool_call_start|>", _read_python, tokens=("<|tool_call_end|>",)
    ),
    "devstral": ToolFormat(
        ("[TOOL_CALLS]", "[ARGS]"),
        "[TOOL_CALLS]",
        partial(_read_named, between="[ARGS]"),
        _devstral_call,
        separator="",
        tokens=("[ARGS]", "[CALL_ID]"),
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
        other_clues=("<|start_header_id|>", "ipython"),
    ),
    "hermes3": ToolFormat(
        ("<tool_call>",),
        "<tool_call>",
        partial(_read_json, opening="{", closing="</tool_call>"),
        partial(_json_call, before="<tool_call>\n", after="\n</tool_call>"),
        tokens=("</tool_call>",),
    ),
}
"""Of those whose clues a template has, the first is chosen."""
