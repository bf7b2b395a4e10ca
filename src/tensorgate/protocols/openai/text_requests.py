"""What the three text routes read in the same way: sampling options, messages, tools and formats."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import astuple

from tensorgate.core.tasks.generation import Chat, Job, Json, Prompt, Sampling, json_shape
from tensorgate.errors import brief
from tensorgate.protocols.openai.errors import BadField

MAX_MESSAGES = 10_000
MAX_TOOLS = 512
MAX_DEPTH = 200
"""Of a field that may hold any JSON. It must be pickled for the model's process, and may be echoed."""

Count = Annotated[int, Meta(ge=1, lt=2**31)]
_Stop = Annotated[str, Meta(max_length=1024)]
_ToolName = Annotated[str, Meta(pattern=r"\A[^\s<>\x00-\x1f]{1,128}\Z")]
_TEXT_PARTS = ("text", "input_text", "output_text", "summary_text", "reasoning_text", "refusal")


class Shallow(Struct, frozen=True):
    """The base of whatever has a `Json` field."""

    def __post_init__(self) -> None:
        level: list[Any] = [value for value in astuple(self) if isinstance(value, dict)]
        for _ in range(MAX_DEPTH):
            children = (
                child for each in level for child in (each.values() if isinstance(each, dict) else each)
            )
            if not (level := [child for child in children if isinstance(child, dict | list)]):
                return
        raise ValueError(f"a field is nested more than {MAX_DEPTH} deep")


class StreamOptions(Struct, frozen=True):
    include_usage: bool | None = None


class TextRequest(Sampling, Shallow, frozen=True, kw_only=True):
    """Null means absent, and unknown fields are ignored."""

    model: str
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: Count | None = None
    best_of: Count | None = None
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=16)] | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    response_format: Json | None = None
    logit_bias: Json | None = None

    def job(self, prompts: Chat | list[Prompt], response_format: Json | None = None, **more: Any) -> Job:
        n, beams = self.n or 1, self.best_of or 1
        if self.logit_bias:
            raise BadField(
                "logit_bias is not supported; to restrict the answer, use response_format", "logit_bias"
            )
        if self.best_of and n > beams:
            raise BadField(f"best_of is {beams}; it must be at least n, which is {n}", "best_of")
        if beams > 1 and self.stream:
            raise BadField("best_of cannot be streamed, since the best is known only at the end", "best_of")
        return Job(
            prompts=prompts,
            sampling=Sampling(**{name: getattr(self, name) for name in Sampling.__struct_fields__}),
            n=n,
            beams=beams,
            stop=tuple(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop or ())),
            keep_stop=bool(self.include_stop_str_in_output),
            keep_special_tokens=self.skip_special_tokens is False,
            streamed=bool(self.stream),
            shape=_shape(response_format or self.response_format),
            **more,
        )


class Function(Shallow, frozen=True, omit_defaults=True):
    name: _ToolName | None = None
    description: str | None = None
    parameters: Json | None = None


class Tool(Function, frozen=True, omit_defaults=True):
    """Chat completions nest the function, and responses do not. Either route takes either form."""

    type: str = "function"
    function: Function | None = None
    strict: bool | None = None


class Conversation(TextRequest, frozen=True, kw_only=True):
    tools: Annotated[list[Tool], Meta(max_length=MAX_TOOLS)] | None = None
    tool_choice: Literal["auto", "none", "required"] | Tool | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: Json | None = None

    def chat(self, messages: list[Json], effort: str | None) -> Chat:
        choice = self.tool_choice or "auto"
        tools = [] if choice == "none" else [_function(tool, "tools") for tool in self.tools or ()]
        if isinstance(choice, Tool):
            name = _function(choice, "tool_choice")["name"]
            tools = [tool for tool in tools if tool["name"] == name]
        must_call = choice not in ("auto", "none")
        if must_call and not tools:
            raise BadField("tool_choice demands a tool that is not among the tools", "tool_choice")
        thinking = {"enable_thinking": effort != "none", "reasoning_effort": effort} if effort else {}
        return Chat(
            messages=messages,
            tools=tools,
            must_call=must_call,
            many_calls=self.parallel_tool_calls is not False and not isinstance(choice, Tool),
            variables=thinking | (self.chat_template_kwargs or {}),
        )


class ContentPart(Struct, frozen=True):
    type: str
    text: str | None = None
    refusal: str | None = None


Content = str | list[ContentPart] | None


def text_of(content: Content | Sequence[ContentPart], field: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    for part in content:
        if part.type not in _TEXT_PARTS:
            raise BadField(f"a part has the type {brief(part.type)}; models here read only text", field)
        if part.text is None and part.refusal is None:
            raise BadField(f"a part of the type {part.type!r} has no `text`", field)
    return "\n".join(part.text or part.refusal or "" for part in content)


def _function(tool: Tool, field: str) -> Json:
    if tool.type != "function":
        raise BadField(f"a tool has the type {brief(tool.type)}; only 'function' is supported", field)
    function = tool.function or tool
    if not function.name:
        raise BadField("a function has no name", field)
    return {key: value for key in Function.__struct_fields__ if (value := getattr(function, key)) is not None}


def _shape(response_format: Json | None) -> Json | None:
    match response_format:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return json_shape({"type": "object"})
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}} | {
            "type": "json_schema",
            "schema": dict(schema),
        }:
            return json_shape(schema)
        case {"type": "json_schema"}:
            raise BadField("a json_schema format needs an object at json_schema.schema", "response_format")
        case {"type": "structural_tag", "format": dict(shape)}:
            return shape
    return response_format  # like OVMS, we pass on XGrammar's other formats, such as `regex`
