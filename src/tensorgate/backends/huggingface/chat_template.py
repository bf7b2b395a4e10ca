"""A model's chat template, which is someone else's code and so runs in Jinja's sandbox."""

import json
import re
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import msgspec
from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tensorgate.backends.huggingface import read_object
from tensorgate.config.files import read_text
from tensorgate.core.tasks.generation import Chat, Json
from tensorgate.errors import ConfigError, InvalidArgument


class ChatTemplate:
    """A model's template. It renders a chat as Transformers does."""

    def __init__(self, folder: Path, embedded: str | list[Json], special_tokens: dict[str, str]) -> None:
        """`embedded` is the tokenizer's own template or named templates, which any in the folder override."""

        def text_of(name: str) -> str:
            return read_text(folder / name) if (folder / name).is_file() else ""

        named = _by_name(read_object(folder / "tokenizer_config.json").get("chat_template") or embedded)
        plain = text_of("chat_template.jinja") or named.get("default", "")
        for_tools = text_of("additional_chat_templates/tool_use.jinja") or named.get("tool_use", "")
        self.source = plain + for_tools
        self._plain = _compiled(plain)
        self._for_tools = _compiled(for_tools) or self._plain
        self._variables = {"add_generation_prompt": True, "documents": None} | special_tokens

    def render(self, chat: Chat) -> str:
        if (template := self._for_tools if chat.tools else self._plain) is None:
            raise InvalidArgument(
                "this model has no chat template; call /v1/completions, or add a chat_template.jinja"
            )
        tools = [{"type": "function", "function": tool} for tool in chat.tools] or None
        reasoning = self._reasoning(chat.reasoning_effort)
        variables = self._variables | reasoning | chat.variables | {"tools": tools}
        messages = [self._with_known_role(message) for message in chat.messages]
        if self._reads_only_parts:
            messages = [_in_parts(message) for message in messages]
        try:
            return _render(template, variables, messages)
        except Exception as error:
            raise InvalidArgument(
                f"the model's chat template refused the messages: {str(error)[:500]}"
            ) from None

    @cached_property
    def _reads_only_parts(self) -> bool:
        """Some templates of models that see pass over a content that is a plain text."""

        def shows(content: Any) -> bool:
            try:
                messages = [{"role": "user", "content": content}]
                return bool(self._plain and "probe_text" in _render(self._plain, self._variables, messages))
            except Exception:
                return False

        return not shows("probe_text") and shows([{"type": "text", "text": "probe_text"}])

    def _reasoning(self, effort: str | None) -> Json:
        usual = ("medium",) if "<think>" in self.source else ("medium", "none")
        if effort and effort not in usual and not re.search("enable_thinking|reasoning_effort", self.source):
            raise InvalidArgument("this model's chat template takes no reasoning_effort; leave it out")
        return {"enable_thinking": effort != "none", "reasoning_effort": effort} if effort else {}

    def _with_known_role(self, message: Json) -> Json:
        unknown = message["role"] == "developer" and "developer" not in self.source
        return message | {"role": "system"} if unknown else message


def _in_parts(message: Json) -> Json:
    text = message.get("content")
    return message | {"content": [{"type": "text", "text": text}]} if isinstance(text, str) else message


def _render(template: Template, variables: Json, messages: list[Json]) -> str:
    try:
        return template.render(variables, messages=[_with_parsed_calls(each) for each in messages])
    except TypeError:  # some templates join the arguments to other text
        return template.render(variables, messages=messages)


class _Named(msgspec.Struct):
    name: str
    template: str


def _by_name(listed: Any) -> dict[str, str]:
    if isinstance(listed, str):
        return {"default": listed}
    try:
        return {each.name: each.template for each in msgspec.convert(listed, list[_Named])}
    except msgspec.ValidationError as error:
        raise ConfigError(f"the chat_template in tokenizer_config.json cannot be read: {error}") from None


def _with_parsed_calls(message: Json) -> Json:
    """Requests carry a call's arguments as JSON text, and most templates want the object."""
    if "tool_calls" not in message:
        return message
    calls = []
    for call in message["tool_calls"]:
        try:
            arguments = _from_json(call["function"]["arguments"])
        except (TypeError, msgspec.DecodeError):
            arguments = call["function"]["arguments"]
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return message | {"tool_calls": calls}


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing here."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _compiled(source: str) -> Template | None:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
    )
    environment.filters.update(tojson=_to_json, from_json=_from_json)
    environment.globals.update(raise_exception=_refuse, strftime_now=_now, from_json=_from_json)
    try:
        return environment.from_string(source) if source else None
    except TemplateError as error:
        raise ConfigError(f"the chat template, line {getattr(error, 'lineno', 1)}: {error.message}") from None


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes for HTML, and models were not trained on that."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _from_json(text: str) -> Any:
    """The standard library would let half of a surrogate pair into the prompt, which no tokenizer takes."""
    return msgspec.json.decode(text)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
