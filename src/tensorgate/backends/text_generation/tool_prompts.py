"""Shows tools, calls and results to a model whose chat template has no place for them, as plain messages."""

import json
import re
from itertools import groupby
from typing import Any, NamedTuple, Self

import msgspec

from tensorgate.backends.huggingface.chat_template import ChatTemplate
from tensorgate.backends.text_generation.parsing import Parser
from tensorgate.backends.text_generation.tools import ToolFormat
from tensorgate.core.tasks.generation import Chat, Json, ToolCall
from tensorgate.errors import InvalidArgument

_AFTER_RESULTS = "Tell me the answer in plain words, or call another tool if you need one."

_ARGUMENT = {"type": "string", "description": "Any text."}
_TOOL = {
    "name": "probe",
    "description": "probe_tool",
    "parameters": {"type": "object", "properties": {"text": _ARGUMENT}, "required": ["text"]},
}
_QUESTION = {"role": "user", "content": "probe_question"}


class Places(NamedTuple):
    """What a template shows the model. It is found by rendering a small chat, and looking for its words."""

    system: bool
    tools: bool
    calls: bool
    """With their results."""
    many_calls: bool

    @classmethod
    def of(cls, template: ChatTemplate, with_tools: bool) -> Self:
        """A folder may have another template for requests with tools."""
        system = _probe(template, [{"role": "system", "content": "probe_system"}, _QUESTION], with_tools)
        one, two = (_probe(template, _exchange(count), with_tools) for count in (1, 2))
        return cls(
            "probe_system" in system,
            "probe_tool" in _probe(template, [_QUESTION], with_tools),
            "probe_call0" in one and "probe_result0" in one,
            "probe_call1" in two and "probe_result1" in two,
        )


def writes_otherwise(template: ChatTemplate, tools: ToolFormat) -> bool:
    """Whether the template begins a call with this format's marker, and goes on in some other format."""
    answer = _probe(template, _exchange(1), True).rpartition("probe_question")[2]
    before = answer.rpartition("probe_call0")[0]
    starts = [found.start() for found in re.finditer(re.escape(tools.marker), before)]
    call = ToolCall("probe", '{"text":"probe_call0"}')
    schemas = {"probe": {"properties": {"text": _ARGUMENT}}}
    read = (Parser("never", tools, schemas).feed(answer[start:], last=True) for start in starts)
    return bool(starts) and not any(call in parts for parts in read)


def _exchange(count: int) -> list[Json]:
    calls, results = [], []
    for number in range(count):
        function = {"name": "probe", "arguments": f'{{"text": "probe_call{number}"}}'}
        calls.append({"id": (key := f"call{number:05}"), "type": "function", "function": function})
        results.append({"role": "tool", "tool_call_id": key, "content": f"probe_result{number}"})
    return [_QUESTION, {"role": "assistant", "content": "", "tool_calls": calls}, *results]


def _probe(template: ChatTemplate, messages: list[Json], with_tools: bool) -> str:
    try:
        return template.render(Chat(messages=messages, tools=[_TOOL] * with_tools))
    except InvalidArgument:
        return ""


def with_description(chat: Chat, messages: list[Json], tools: ToolFormat, as_system: bool) -> list[Json]:
    """The tools, and how to call them, follow the system's message, or else begin the user's first."""
    listed = (_json({key: value for key, value in tool.items() if key != "strict"}) for tool in chat.tools)
    calls = (tools.written([(tool["name"], _blanks(tool))]) for tool in chat.tools)
    condition = "You" if chat.must_call else "If a tool fits the request, you"
    text = "\n".join(
        [
            "You are an assistant that calls tools. These are the tools:",
            *listed,
            f"\n{condition} must reply with only its call, in JSON:",
            *calls,
            *(() if chat.must_call else ["Otherwise reply in plain text."]),
        ]
    )
    first, *rest = messages
    if first["role"] in ("system", "developer"):
        return [first | {"content": _joined([first["content"], text])}, *rest]
    if first["role"] == "user" and not as_system:
        return [first | {"content": _joined([text, first["content"]])}, *rest]
    return [{"role": "system" if as_system else "user", "content": text}, *messages]


def _blanks(tool: Json) -> str:
    schema = tool.get("parameters", {})
    names = properties if isinstance(properties := schema.get("properties"), dict) else ()
    return "{" + ", ".join(f"{_json(name)}: ..." for name in names) + "}"


def with_calls_as_text(messages: list[Json], tools: ToolFormat) -> list[Json]:
    """A call becomes the assistant's words. Results join the user's next turn, or make one."""
    names: dict[str, str] = {}
    plain: list[Json] = []
    for from_user, run in groupby(messages, lambda message: message["role"] in ("tool", "user")):
        same = list(run)
        if from_user and any(message["role"] == "tool" for message in same):
            contents = [_result(each, names) if each["role"] == "tool" else each["content"] for each in same]
            contents += [_AFTER_RESULTS] * (same[-1]["role"] == "tool")
            plain.append({"role": "user", "content": _joined(contents)})
            continue
        for message in same:
            if calls := message.get("tool_calls"):
                names |= {call["id"]: call["function"]["name"] for call in calls}
                text = tools.written([(call["function"]["name"], _arguments(call)) for call in calls])
                message = {key: value for key, value in message.items() if key != "tool_calls"}
                message["content"] = _joined([message["content"], text])
            plain.append(message)
    return plain


def with_single_calls(messages: list[Json]) -> list[Json]:
    """For a template that takes one call in a message: each gets its own, followed by its result."""
    single: list[Json] = []
    waiting: dict[str, list[Json]] = {}
    for message in messages:
        if message["role"] != "tool":
            single += (each for calls in waiting.values() for each in calls)
            waiting = {}
        if len(calls := message.get("tool_calls", ())) > 1:
            for call in calls:
                waiting.setdefault(call["id"], []).append(message | {"tool_calls": [call]})
                message = {"role": message["role"], "content": ""}
        else:
            asked = waiting.get(message.get("tool_call_id", ""))
            single += [asked.pop(0), message] if asked else [message]
    return single + [each for calls in waiting.values() for each in calls]


def _result(message: Json, names: dict[str, str]) -> str | list[Json]:
    name = message.get("name") or names.get(message.get("tool_call_id", ""), "that you called")
    return _joined([f"The tool {name} returned:", message["content"]], "\n")


def _arguments(call: Json) -> str:
    """Spaced as in the description, since the model copies what it sees."""
    arguments = call["function"]["arguments"]
    try:
        return _json(msgspec.json.decode(arguments) if isinstance(arguments, str) else arguments)
    except (msgspec.DecodeError, RecursionError):
        return str(arguments or "{}")


def _joined(contents: list[str | list[Json]], between: str = "\n\n") -> str | list[Json]:
    """A content is a text or, if it has pictures, parts."""
    given = [content for content in contents if content]
    if all(isinstance(content, str) for content in given):
        return between.join(map(str, given))
    parts: list[Json] = []
    for content in given:
        parts += [{"type": "text", "text": between}] * bool(parts)
        parts += [{"type": "text", "text": content}] if isinstance(content, str) else content
    return parts


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
