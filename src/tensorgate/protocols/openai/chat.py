"""Chat completions."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Annotated, Any, Literal, Self

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from tensorgate.config.generative import Count
from tensorgate.config.server import Media
from tensorgate.core.tasks.generation import Json, Piece, Text, Token, ToolCall
from tensorgate.engine import ServerCore
from tensorgate.protocols.endpoints import Request, Response
from tensorgate.protocols.openai import pictures
from tensorgate.protocols.openai import text_replies as replies
from tensorgate.protocols.openai.calls import BadField, Fields, read, unsupported
from tensorgate.protocols.openai.text_requests import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Content,
    Conversation,
    Shallow,
    Tool,
    content_of,
    picture_urls,
)

_KEY_BY_KIND = {"content": "content", "reasoning": "reasoning_content"}


class CalledFunction(Shallow, frozen=True):
    name: str
    arguments: str | Json = "{}"


class PastCall(Struct, frozen=True):
    function: CalledFunction
    id: str = ""
    type: str = "function"


class ChatMessage(Fields, frozen=True):
    role: str
    content: Content = None
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[PastCall] | None = None
    function_call: CalledFunction | None = None
    reasoning_content: str | None = None
    refusal: str | None = None
    reasoning: Any = unsupported("use reasoning_content")
    audio: Any = unsupported("models here read no sound")


class ChatRequest(Conversation, frozen=True, kw_only=True):
    messages: Annotated[list[ChatMessage], Meta(min_length=1, max_length=MAX_MESSAGES)]
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    logprobs: bool | None = None
    reasoning_effort: str | None = None
    top_logprobs: Annotated[int, Meta(ge=0, le=20)] | None = None
    functions: Annotated[list[Tool], Meta(max_length=MAX_TOOLS)] | None = None
    function_call: Literal["auto", "none"] | Tool | None = None

    def with_functions_as_tools(self) -> Self:
        """The older `functions` allow one call in an answer."""
        if self.functions and (self.tools or self.tool_choice):
            raise BadField("functions cannot be used with tools or tool_choice; send one kind", "functions")
        if isinstance(self.function_call, Tool) and self.function_call.name not in (
            each.name for each in self.functions or ()
        ):
            raise BadField("function_call names a function that is not among the functions", "function_call")
        if not self.functions:
            return self
        return replace(self, tools=self.functions, tool_choice=self.function_call, parallel_tool_calls=False)


async def create(engine: ServerCore, request: Request, media: Media) -> Response:
    body = (await read(request, ChatRequest)).with_functions_as_tools()
    if body.top_logprobs and not body.logprobs:
        raise BadField("top_logprobs needs logprobs: true", "top_logprobs")
    chat = body.chat(list(_for_template(body.messages)), body.reasoning_effort)
    urls = picture_urls((message.content for message in body.messages), "messages")
    asked = body.generate_request(
        replace(chat, pictures=await pictures.load(urls, media, "messages")),
        max_tokens=body.max_completion_tokens or body.max_tokens,
        logprobs=(body.top_logprobs or 0) if body.logprobs else None,
    )
    updates = replies.generate(engine, body.model, asked, request.call, "ChatCompletions")
    spelled: Callable[[Json], Json] = _with_function_call if body.functions else dict
    if not asked.streamed:
        head = replies.heading("chatcmpl-", "chat.completion", body.model)
        return await replies.whole(updates, head, lambda piece: spelled(_choice(bool(body.logprobs), piece)))
    head, calls = replies.heading("chatcmpl-", "chat.completion.chunk", body.model), Counter[int]()
    opening = (_chunk(index, {"role": "assistant", "content": ""}) for index in range(asked.n))
    return await replies.chunked(
        updates, head, body, opening, lambda piece: map(spelled, _chunks(calls, piece))
    )


def _for_template(messages: list[ChatMessage]) -> Iterator[Json]:
    """Templates know only tools, so an older function's call gets an id, which its result repeats."""
    latest = "call00000"
    for place, message in enumerate(messages):
        if message.function_call:
            latest = f"call{place:05}"
            calls = [*(message.tool_calls or ()), PastCall(message.function_call, latest)]
            message = replace(message, tool_calls=calls)
        elif message.role == "function":
            message = replace(message, role="tool", tool_call_id=latest)
        plain = {"role": message.role, "content": content_of(message.content or message.refusal, "messages")}
        others = ("name", "tool_call_id", "tool_calls", "reasoning_content")
        yield plain | {key: msgspec.to_builtins(value) for key in others if (value := getattr(message, key))}


def _with_function_call(choice: Json) -> Json:
    """A choice, or a chunk's, as it is spelled for a request with `functions`."""
    message = choice.get("message") or choice["delta"]
    if calls := message.pop("tool_calls", None):
        message["function_call"] = calls[0]["function"]
    return choice | {"finish_reason": "function_call"} if choice["finish_reason"] == "tool_calls" else choice


def _choice(with_logprobs: bool, piece: Piece) -> Json:
    message: Json = {"role": "assistant", "content": "", "refusal": None}
    for part in replies.joined(piece.parts):
        if isinstance(part, Text):
            key = _KEY_BY_KIND[part.kind]
            message[key] = message.get(key, "") + part.text
        else:
            message.setdefault("tool_calls", []).append(_call(part))
    if "tool_calls" in message:
        message["content"] = message["content"] or None
    logprobs = _logprobs(piece.tokens) if with_logprobs else None
    return {"index": piece.choice, "message": message, "logprobs": logprobs, "finish_reason": piece.finish}


def _chunks(calls: Counter[int], piece: Piece) -> Iterator[Json]:
    """`calls` counts those that each choice has made so far."""
    deltas: list[Json] = []
    for part in replies.joined(piece.parts):
        if isinstance(part, Text):
            deltas.append({_KEY_BY_KIND[part.kind]: part.text})
        else:
            index = {"index": calls[piece.choice]}
            deltas.append({"tool_calls": [index | _call(part._replace(arguments=""))]})
            deltas.append({"tool_calls": [index | {"function": {"arguments": part.arguments}}]})
            calls[piece.choice] += 1
    logprobs = _logprobs(piece.tokens) if piece.tokens else None
    for delta in deltas or ([{}] if logprobs else []):
        yield _chunk(piece.choice, delta, logprobs)
        logprobs = None
    if piece.finish:
        yield _chunk(piece.choice, {}) | {"finish_reason": piece.finish}


def _chunk(index: int, delta: Json, logprobs: Json | None = None) -> Json:
    return {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": None}


def _call(call: ToolCall) -> Json:
    return {"id": replies.new_call_id(), "type": "function", "function": call._asdict()}


def _logprobs(tokens: list[Token]) -> Json:
    return {"content": replies.logprobs(tokens), "refusal": None}
