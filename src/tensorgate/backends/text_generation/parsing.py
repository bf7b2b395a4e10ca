"""Divides a model's text into reasoning, content and tool calls, as it arrives."""

from functools import partial
from typing import Literal, NamedTuple

from tensorgate.backends.text_generation.grammars import Schemas
from tensorgate.backends.text_generation.scanner import Scan, Scanner
from tensorgate.backends.text_generation.tools import FOREIGN_CLUES, FORMATS, ToolFormat
from tensorgate.config.generative import TextOptions
from tensorgate.core.servable import NOTHING
from tensorgate.core.tasks.generation import Part, Text, ToolCall
from tensorgate.errors import ConfigError, brief

THINK, END_THINK = "<think>", "</think>"
_STEP = 4096
"""The scanner copies what is unread at each step, so a long text given at once would take quadratic time."""

Thinking = Literal["never", "maybe", "begun"]


class Parsers(NamedTuple):
    tools: str | None
    """A key of `FORMATS` or, if only the template chose it, of `FOREIGN_CLUES`."""
    reasoning: str | None


def choose_parsers(options: TextOptions, template: str) -> Parsers:
    clues = FOREIGN_CLUES | {name: each.clues for name, each in FORMATS.items()}
    tools = next((name for name, needed in clues.items() if all(clue in template for clue in needed)), None)
    reasoning = "qwen3" if THINK in template or END_THINK in template else None
    return Parsers(
        _chosen("tool_parser", options.tool_parser, sorted(FORMATS), tools),
        _chosen("reasoning_parser", options.reasoning_parser, ["qwen3"], reasoning),
    )


def _chosen(option: str, name: str | None, known: list[str], detected: str | None) -> str | None:
    if name and name != "none" and name not in known:
        raise ConfigError(f"{option} {brief(name)} is not supported; expected {', '.join(known)} or none")
    return None if name == "none" else name or detected


class Parser:
    """The parser of one answer, which gives out reasoning, content and tool calls as text is fed in.

    A call is given out once it is whole and well formed. Anything else is content, so no text is lost.
    """

    def __init__(
        self, thinking: Thinking = "never", tools: ToolFormat | None = None, schemas: Schemas = NOTHING
    ) -> None:
        self.markers = (THINK, END_THINK) * (thinking != "never") + ((tools.marker,) if tools else ())
        """Special tokens that it must be shown."""
        self.calls = 0
        self.reasoning = thinking == "begun"
        """Whether the text so far ends inside a thought."""
        self._scanner = Scanner()
        self._parts: list[Part] = []
        self._content = partial(self._emit, "content")
        self._scan = self._read(thinking, tools, schemas)

    def feed(self, text: str, last: bool = False) -> list[Part]:
        for start in range(0, len(text) or 1, _STEP):
            self._scanner.unread += text[start : start + _STEP]
            self._scanner.ended = last and start + _STEP >= len(text)
            next(self._scan, None)
        parts, self._parts = self._parts, []
        return parts

    def _read(self, thinking: Thinking, tools: ToolFormat | None, schemas: Schemas) -> Scan[None]:
        scanner = self._scanner
        space = (yield from scanner.spaces()) if self.markers else ""
        if thinking == "begun":
            self._emit("reasoning", space)
        if thinking == "begun" or (thinking == "maybe" and (yield from scanner.skip(THINK))):
            self.reasoning = True
            yield from scanner.until([END_THINK], partial(self._emit, "reasoning"))
            self.reasoning = False
            yield from scanner.skip(END_THINK)
            yield from scanner.spaces()
            space = ""
        if tools:
            yield from self._read_calls(tools, schemas, space)
        else:
            self._content(space)
            yield from scanner.until((), self._content)

    def _read_calls(self, tools: ToolFormat, schemas: Schemas, space: str) -> Scan[None]:
        """White space that only leads up to a call, or follows one, is dropped."""
        scanner, may_be_bare = self._scanner, True
        while True:
            bare = bool(may_be_bare and tools.bare and (yield from scanner.sees(tools.bare)))
            marked = yield from scanner.sees(tools.marker)
            if not marked and not bare:
                self._content(space)
                space = ""
                if not (marked := bool((yield from scanner.until([tools.marker], self._content)))):
                    return
            scanner.taken.clear()
            yield from scanner.skip(tools.marker)
            calls: list[ToolCall] = yield from tools.read(scanner, schemas)
            # Without a marker, only the name tells a call from an answer in JSON.
            if may_be_bare := bool(calls) and (marked or all(call.name in schemas for call in calls)):
                self._parts += calls
                self.calls += len(calls)
                yield from scanner.spaces()
            else:
                self._content(space + "".join(scanner.taken))
            space = ""

    def _emit(self, kind: Literal["content", "reasoning"], text: str) -> None:
        if text:
            self._parts.append(Text(kind, text))
