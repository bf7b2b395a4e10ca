"""Chat completions."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from tensorgate.config.generative import Count
from tensorgate.core.tasks.generation import Json, Piece, Text, Token, ToolCall
from tensorgate.engine import ServerCore
from tensorgate.protocols.endpoints import Request, Response
from tensorgate.protocols.openai import text_replies as replies
from tensorgate.protocols.openai.calls import BadField, Fields, read, unsupported
from tensorgate.protocols.openai.text_requests import MAX_MESSAGES, Content, Conversation, Shallow, text_of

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
    reasoning_content: str | None = None
    refusal: str | None = None
    reasoning: Any = unsupported("use reasoning_content")
    function_call: Any = unsupported("use tool_calls")
    audio: Any = unsupported("models here read only text")


class ChatRequest(Conversation, frozen=True, kw_only=True):
    messages: Annotated[list[ChatMessage], Meta(min_length=1, max_length=MAX_MESSAGES)]
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    logprobs: bool | None = None
    reasoning_effort: str | None = None
    top_logprobs: Annotated[int, Meta(ge=0, le=20)] | None = None


async def create(engine: ServerCore, request: Request) -> Response:
    body = await read(request, ChatRequest)
    if body.top_logprobs and not body.logprobs:
        raise BadField("top_logprobs needs logprobs: true", "top_logprobs")
    asked = body.generate_request(
        body.chat([_for_template(message) for message in body.messages], body.reasoning_effort),
        max_tokens=body.max_completion_tokens or body.max_tokens,
        logprobs=(body.top_logprobs or 0) if body.logprobs else None,
    )
    updates = replies.generate(engine, body.model, asked, request.call, "ChatCompletions")
    if not asked.streamed:
        head = replies.heading("chatcmpl-", "chat.completion", body.model)
        return await replies.whole(updates, head, partial(_choice, bool(body.logprobs)))
    head = replies.heading("chatcmpl-", "chat.completion.chunk", body.model)
    opening = (_chunk(index, {"role": "assistant", "content": ""}) for index in range(asked.n))
    return await replies.chunked(updates, head, body, opening, partial(_chunks, Counter()))


def _for_template(message: ChatMessage) -> Json:
    if message.role == "function":
        raise BadField("the role 'function' is not supported; use 'tool'", "messages")
    plain = {"role": message.role, "content": text_of(message.content or message.refusal, "messages")}
    others = ("name", "tool_call_id", "tool_calls", "reasoning_content")
    return plain | {key: msgspec.to_builtins(value) for key in others if (value := getattr(message, key))}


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
    content = [_scored(token) | {"top_logprobs": list(map(_scored, token.likeliest))} for token in tokens]
    return {"content": content, "refusal": None}


def _scored(token: Token) -> Json:
    return {"token": token.data.decode(errors="replace"), "logprob": token.logprob, "bytes": list(token.data)}
