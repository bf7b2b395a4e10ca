"""Divides a model's text into reasoning, content and tool calls, as it arrives."""

import re
from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple

from tensorgate.backends.text_generation.grammars import Schemas
from tensorgate.backends.text_generation.scanner import Scan, Scanner
from tensorgate.backends.text_generation.tools import FORMATS, ToolFormat
from tensorgate.config.generative import TextOptions
from tensorgate.core.servable import NOTHING
from tensorgate.core.tasks.generation import Part, Text, ToolCall
from tensorgate.errors import ConfigError, brief

THINK, END_THINK = "<think>", "</think>"
_MESSAGE = "<|message|>"
_RECIPIENT = re.compile(r"\bto=([^\s<]+)")
_STEP = 4096
"""The scanner copies what is unread at each step, so a long text given at once would take quadratic time."""

Thinking = Literal["never", "maybe", "begun"]


class Reasoning(NamedTuple):
    """How a model sets its thoughts apart."""

    opening: str
    closing: str
    to_answer: str
    """What leads from a prompt that has begun a thought straight to the answer."""
    tokens: tuple[str, ...]
    """The special tokens among these."""
    channels: tuple[str, ...] = ()
    """If given, an answer is messages, whose headers tell what each is for. These end a message."""

    def state_after(self, prompt: str) -> Thinking:
        if prompt.rstrip().endswith(self.opening):
            return "begun"
        return "never" if self.channels else "maybe"


def _channels(to_answer: str, *ends: str) -> Reasoning:
    tokens = ("<|start|>", "<|channel|>", "<|constrain|>", _MESSAGE, *ends)
    return Reasoning("<|start|>assistant", "", to_answer + _MESSAGE, tokens, ends)


_TAGS = Reasoning(THINK, END_THINK, f"{END_THINK}\n\n", (THINK, END_THINK))
REASONING = {
    "gemma4": Reasoning("<|channel>thought", "<channel|>", "<channel|>", ("<|channel>", "<channel|>")),
    "gptoss": _channels("<|channel|>final", "<|end|>", "<|call|>", "<|return|>"),
    "lfm2": _TAGS,
    "minicpm5": _TAGS,
    "mistral": Reasoning("[THINK]", "[/THINK]", "[/THINK]", ("[THINK]", "[/THINK]")),
    "onyx": _channels(" to=user", "<|eom|>", "<|eot|>"),
    "qwen3": _TAGS,
}


class Parsers(NamedTuple):
    tools: str | None
    """A key of `FORMATS`."""
    reasoning: str | None
    """A key of `REASONING`."""


def choose_parsers(options: TextOptions, template: str) -> Parsers:
    def has(clues: tuple[str, ...]) -> bool:
        return bool(clues) and all(clue in template for clue in clues)

    found = next((name for name, each in FORMATS.items() if has(each.clues) or has(each.other_clues)), None)
    tools = _chosen("tool_parser", options.tool_parser, sorted(FORMATS), found)
    if (reasoning := tools or found) not in ("gptoss", "onyx"):
        reasoning = next((name for name in ("qwen3", "gemma4", "mistral") if _marks(name, template)), None)
    return Parsers(tools, _chosen("reasoning_parser", options.reasoning_parser, sorted(REASONING), reasoning))


def _marks(name: str, template: str) -> bool:
    return REASONING[name].opening in template or REASONING[name].closing in template


def _chosen(option: str, name: str | None, known: list[str], detected: str | None) -> str | None:
    if name and name != "none" and name not in known:
        raise ConfigError(f"{option} {brief(name)} is not supported; expected {', '.join(known)} or none")
    return None if name == "none" else name or detected


class Parser:
    """The parser of one answer, which gives out reasoning, content and tool calls as text is fed in.

    A call is given out once it is whole and well formed. Anything else is content, so no text is lost.
    """

    def __init__(
        self,
        thinking: Thinking = "never",
        tools: ToolFormat | None = None,
        schemas: Schemas = NOTHING,
        thoughts: Reasoning = _TAGS,
    ) -> None:
        self.markers = thoughts.tokens * (thinking != "never") + (
            (tools.marker, *tools.tokens) if tools else ()
        )
        """Special tokens that it must be shown."""
        self.calls = 0
        self.reasoning = thinking == "begun"
        """Whether the text so far ends inside a thought."""
        self._scanner = Scanner()
        self._parts: list[Part] = []
        self._content = partial(self._emit, "content")
        if thoughts.channels and thinking != "never":
            self._scan = self._read_channels(thoughts.channels, tools, schemas)
        else:
            self._scan = self._read(thinking, thoughts, tools, schemas)

    def feed(self, text: str, last: bool = False) -> list[Part]:
        for start in range(0, len(text) or 1, _STEP):
            self._scanner.unread += text[start : start + _STEP]
            self._scanner.ended = last and start + _STEP >= len(text)
            next(self._scan, None)
        parts, self._parts = self._parts, []
        return parts

    def _read(
        self, thinking: Thinking, thoughts: Reasoning, tools: ToolFormat | None, schemas: Schemas
    ) -> Scan[None]:
        scanner = self._scanner
        space = (yield from scanner.spaces()) if self.markers else ""
        if thinking == "begun":
            self._emit("reasoning", space)
        if thinking == "begun" or (thinking == "maybe" and (yield from scanner.skip(thoughts.opening))):
            self.reasoning = True
            yield from scanner.until([thoughts.closing], partial(self._emit, "reasoning"))
            self.reasoning = False
            yield from scanner.skip(thoughts.closing)
            yield from scanner.spaces()
            space = ""
        if tools:
            yield from self._read_calls(tools, schemas, space)
        else:
            self._content(space)
            yield from scanner.until((), self._content)

    def _read_channels(self, ends: tuple[str, ...], tools: ToolFormat | None, schemas: Schemas) -> Scan[None]:
        """A message to a tool is read as a text of its own, with the header that names the tool."""
        scanner = self._scanner
        while True:
            found: list[str] = []
            self.reasoning = False
            if not (yield from scanner.until([_MESSAGE], found.append)):
                text = "".join(found)  # a header that was cut short, or an answer without one
                self._content("" if text.startswith(("<|", " to=")) else text)
                return
            yield from scanner.skip(_MESSAGE)
            header, body = "".join(found), list[str]()
            recipient = to[1] if (to := _RECIPIENT.search(header)) else "user"
            self.reasoning = recipient == "self" or (not to and "<|channel|>analysis" in header)
            emit: Callable[[str], object] = partial(self._emit, "reasoning" if self.reasoning else "content")
            end = yield from scanner.until(ends, emit if recipient in ("self", "user") else body.append)
            yield from scanner.skip(end or "")
            if text := "".join(body):
                parts = Parser("never", tools, schemas).feed(header + _MESSAGE + text, last=True)
                calls = [part for part in parts if isinstance(part, ToolCall)]
                self._parts += calls or [Text("content", text)]
                self.calls += len(calls)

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
