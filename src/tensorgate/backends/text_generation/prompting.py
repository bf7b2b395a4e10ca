"""Turns a request into what any engine needs: its prompts, its grammar and the parser of its answers."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from tensorgate.backends.huggingface.chat_template import ChatTemplate
from tensorgate.backends.text_generation import grammars
from tensorgate.backends.text_generation.grammars import Grammar
from tensorgate.backends.text_generation.parsing import THINK, Parser, Thinking, choose_parsers
from tensorgate.backends.text_generation.tools import FORMATS, ToolFormat
from tensorgate.config.generative import TextOptions
from tensorgate.core.tasks.generation import Chat, GenerateRequest, Json, Prompt
from tensorgate.errors import InvalidArgument


class Prompted(NamedTuple):
    prompts: list[Prompt]
    add_special_tokens: bool
    """False for a chat, whose template has written them."""
    grammar: Grammar | None
    new_parser: Callable[[], Parser]
    """For each choice."""


class Prompter:
    """A model's chat template, with the formats in which the model reasons and calls tools."""

    def __init__(self, template: ChatTemplate, options: TextOptions) -> None:
        self._template = template
        self._options = options
        self._parsers = choose_parsers(options, template.source)

    def notes(self) -> dict[str, str]:
        if (tools := self._parsers.tools) and tools not in FORMATS:
            tools = f"none ({tools} is not supported)"
        return {"tool parser": tools or "none", "reasoning parser": self._parsers.reasoning or "none"}

    async def prompt(self, request: GenerateRequest) -> Prompted:
        given = request.prompts
        chat, prompts = (given, [self._template.render(given)]) if isinstance(given, Chat) else (None, given)
        tools = self._tool_format(chat) if chat and chat.tools else None
        grammar = await self._grammar(request, chat, tools)
        parser = self._parser(request, chat, str(prompts[0]) if chat else "", tools)
        return Prompted(list(prompts), not chat, grammar, parser)

    def _tool_format(self, chat: Chat) -> ToolFormat | None:
        name = self._parsers.tools
        if name and name not in FORMATS:
            raise InvalidArgument(f"this model calls tools in the {name} format, which is not supported")
        if not name and (_holds_calls(chat) or self._options.tool_parser != "none"):
            raise InvalidArgument("this model has no tool parser, so it cannot call tools; set tool_parser")
        return FORMATS[name] if name else None

    async def _grammar(
        self, request: GenerateRequest, chat: Chat | None, tools: ToolFormat | None
    ) -> Grammar | None:
        answer, calls, schemas = request.grammar, None, {}
        if chat and tools and (answer or _holds_calls(chat) or self._options.enable_tool_guided_generation):
            schemas = _schemas(chat)
            calls = tools.grammar(schemas, chat.must_call or bool(answer), chat.many_calls)
            answer = None if chat.must_call else answer
        if not answer and not calls:
            return None
        await asyncio.to_thread(grammars.check, answer, schemas)
        return Grammar(answer, calls)

    def _parser(
        self, request: GenerateRequest, chat: Chat | None, prompt: str, tools: ToolFormat | None
    ) -> Callable[[], Parser]:
        """A grammar that holds from the first token leaves no room for reasoning."""
        if not chat or request.keep_special_tokens:
            return Parser
        thinking: Thinking = "never"
        if self._parsers.reasoning and not (request.grammar or chat.must_call):
            thinking = "begun" if prompt.rstrip().endswith(THINK) else "maybe"
        return partial(Parser, thinking, tools, _schemas(chat))


def _holds_calls(chat: Chat) -> bool:
    """Whether it asks for something of the tool calls that only a grammar can promise."""
    return chat.must_call or not chat.many_calls or any(tool.get("strict") for tool in chat.tools)


def _schemas(chat: Chat) -> dict[str, Json]:
    return {tool["name"]: tool.get("parameters") or {"type": "object"} for tool in chat.tools}
