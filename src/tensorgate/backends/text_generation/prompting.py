"""Turns a request into what any engine needs: its prompts, its grammar and the parser of its answers."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from tensorgate.backends.huggingface.chat_template import ChatTemplate
from tensorgate.backends.text_generation import grammars, tool_prompts
from tensorgate.backends.text_generation.grammars import Calls, Grammar, Schemas
from tensorgate.backends.text_generation.parsing import REASONING, Parser, Thinking, choose_parsers
from tensorgate.backends.text_generation.tool_prompts import Places
from tensorgate.backends.text_generation.tools import FORMATS, GENERIC, ToolFormat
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
    """A model's chat template, with the formats in which the model reasons and calls tools.

    Tools go through the template, and are called in the model's own format, where that can keep what the
    request asks. Otherwise they are described in the messages, and a grammar holds the calls to a format.
    """

    def __init__(self, template: ChatTemplate, options: TextOptions) -> None:
        self._template = template
        self._options = options
        self._places = {with_tools: Places.of(template, with_tools) for with_tools in (False, True)}
        tools, self._reasoning = choose_parsers(options, template.source)
        if tools and not options.tool_parser and tool_prompts.writes_otherwise(template, FORMATS[tools]):
            tools = None
        self._own_format = tools

    def notes(self) -> dict[str, str]:
        tools = "none" if self._options.tool_parser == "none" else self._own_format or "generic"
        if tools != "none" and not (self._own_format and self._places[True].tools):
            tools += ", with the tools described in the prompt"
        return {"tool parser": tools, "reasoning parser": self._reasoning or "none"}

    async def prompt(self, request: GenerateRequest) -> Prompted:
        if not isinstance(chat := request.prompts, Chat):
            return Prompted(chat, True, await _checked(request.grammar, None, {}), Parser)
        schemas = {tool["name"]: _parameters(tool) for tool in chat.tools}
        held = bool(chat.tools and (request.grammar or _holds_calls(chat)))
        tools, described = self._format(chat, held)
        options, calls = self._options, None
        # A model that speculates follows no grammar, so its calls are only read.
        helps = options.enable_tool_guided_generation or (described and not options.speculates)
        if tools and tools.syntax and chat.tools and (held or helps):
            # Left to go on, a small model repeats its call, or copies the next one from the description.
            many = not described if chat.many_calls is None else chat.many_calls
            calls = tools.grammar(schemas, chat.must_call or bool(request.grammar), many)
        answer = None if chat.must_call else request.grammar
        grammar = await _checked(answer, calls, schemas if calls else {})

        prompt = self._template.render(self._for_template(chat, tools, described))
        reasoning = REASONING[self._reasoning or "qwen3"]
        thinking: Thinking = reasoning.state_after(prompt) if self._reasoning else "never"
        # A grammar that holds from the first token leaves no room for reasoning.
        if answer or chat.must_call or (reasoning.channels and described and chat.tools):
            prompt, thinking = prompt + reasoning.to_answer * (thinking == "begun"), "never"
        parser = partial(Parser, thinking, tools if chat.tools else None, schemas, reasoning)
        return Prompted([prompt], False, grammar, Parser if request.keep_special_tokens else parser)

    def _format(self, chat: Chat, held: bool) -> tuple[ToolFormat | None, bool]:
        """The format of its calls, and whether we must describe that. With `held`, it needs a grammar."""
        places = self._places[bool(chat.tools)]
        unshown = bool(chat.tools) and not places.tools
        if self._options.tool_parser == "none":
            if held or unshown:
                raise InvalidArgument(
                    "this model's tool_parser is none, so it cannot call tools; remove that"
                )
            return None, False
        if not self._own_format:
            return GENERIC, bool(chat.tools)
        own = FORMATS[self._own_format]
        if (held and not own.syntax) or (not own.is_json and (unshown or not places.calls)):
            return GENERIC, True
        return own, unshown

    def _for_template(self, chat: Chat, tools: ToolFormat | None, described: bool) -> Chat:
        places, messages = self._places[bool(chat.tools) and not described], chat.messages
        if any("tool_calls" in each or each["role"] == "tool" for each in messages):
            if described or not places.calls:
                messages = tool_prompts.with_calls_as_text(messages, tools or GENERIC)
            elif not places.many_calls:
                messages = tool_prompts.with_single_calls(messages)
        if described and tools and chat.tools:
            messages = tool_prompts.with_description(chat, messages, tools, places.system)
        return replace(chat, messages=messages, tools=[] if described else chat.tools)


async def _checked(answer: Json | None, calls: Calls | None, schemas: Schemas) -> Grammar | None:
    if not answer and not calls:
        return None
    await asyncio.to_thread(grammars.check, answer, schemas)
    return Grammar(answer, calls)


def _parameters(tool: Json) -> Json:
    """Arguments are an object, whether or not the schema says so. A tool without a schema takes none."""
    none = {"properties": {}, "additionalProperties": False}
    return {"type": "object", **tool.get("parameters", none)}


def _holds_calls(chat: Chat) -> bool:
    """Whether it asks for something of the tool calls that only a grammar can promise."""
    return chat.must_call or chat.many_calls is False or any(tool.get("strict") for tool in chat.tools)
