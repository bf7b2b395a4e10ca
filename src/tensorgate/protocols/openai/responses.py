"""The responses route, without state: each request carries its whole conversation."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from tensorgate.config.generative import Count
from tensorgate.core.tasks.generation import Json
from tensorgate.engine import ServerCore
from tensorgate.errors import brief
from tensorgate.protocols.endpoints import Request, Response, admitted
from tensorgate.protocols.openai import text_replies as replies
from tensorgate.protocols.openai.calls import DONE, BadField, Fields, read, unsupported
from tensorgate.protocols.openai.response_events import ResponseWriter
from tensorgate.protocols.openai.text_requests import (
    MAX_MESSAGES,
    Content,
    Conversation,
    Shallow,
    text_of,
)
from tensorgate.protocols.server_events import event_response

_STATELESS = "no response is stored, so send the whole input and wait for the answer"


class Item(Fields, frozen=True):
    """One entry of a request's input. Which fields count depends on its type."""

    type: str = "message"
    role: str | None = None
    content: Content = None
    call_id: str = ""
    name: str = ""
    arguments: str = "{}"
    output: Content = None
    summary: Content = None
    namespace: Any = unsupported()
    encrypted_content: Any = unsupported("send reasoning as text")


class OutputText(Shallow, frozen=True):
    format: Json | None = None
    verbosity: Any = unsupported("ask in the prompt", ("medium",))


class Reasoning(Fields, frozen=True):
    effort: str | None = None
    summary: Any = unsupported("the summary is the whole reasoning", ("auto", "detailed"))
    generate_summary: Any = unsupported("the summary is the whole reasoning", ("auto", "detailed"))
    context: Any = unsupported("the chat template decides", ("auto",))
    mode: Any = unsupported(passing=("standard",))
    experimental: Any = unsupported()


class CacheOptions(Fields, frozen=True):
    prewarm: Any = unsupported("ask for one token instead")


class ResponseRequest(Conversation, frozen=True, kw_only=True):
    input: (
        Annotated[str, Meta(min_length=1)]
        | Annotated[list[Item], Meta(min_length=1, max_length=MAX_MESSAGES)]
    )
    instructions: str | None = None
    max_output_tokens: Count | None = None
    text: OutputText | None = None
    reasoning: Reasoning | None = None
    metadata: dict[str, str] | None = None
    prompt_cache_options: CacheOptions | None = None
    previous_response_id: Any = unsupported(_STATELESS)
    conversation: Any = unsupported(_STATELESS)
    background: Any = unsupported(_STATELESS)
    background_options: Any = unsupported(_STATELESS)
    prompt: Any = unsupported("send its text as instructions")
    include: Any = unsupported("for logprobs, use chat completions")
    max_tool_calls: Any = unsupported("for at most one call, set parallel_tool_calls to false", ())
    truncation: Any = unsupported("shorten the input", ("disabled",))
    context_management: Any = unsupported("shorten the input")


async def create(engine: ServerCore, request: Request) -> Response:
    body = await read(request, ResponseRequest)
    if (body.n or 1) > 1:
        raise BadField("a response has one choice; for more, use chat completions", "n")
    text_format = body.text.format if body.text else None
    chat = body.chat(_messages(body), body.reasoning.effort if body.reasoning else None)
    asked = body.generate_request(chat, text_format, max_tokens=body.max_output_tokens)
    updates = replies.generate(engine, body.model, asked, request.call, "Responses")
    writer = ResponseWriter(_unstarted(body, text_format))

    async def events() -> AsyncGenerator[bytes]:
        async with aclosing(updates):
            async for update in updates:
                yield writer.write(update)
        yield DONE

    if asked.streamed:
        return await event_response(events(), lambda error: writer.fail(error) + DONE)
    async for _ in events():
        pass
    # orjson refuses a schema's integers over 64 bits.
    return Response(msgspec.json.encode(admitted(writer.response)))


def _messages(body: ResponseRequest) -> list[Json]:
    """An assistant's reasoning, text and calls are separate items here, and one message to a template."""
    messages: list[Json] = [{"role": "system", "content": body.instructions}] if body.instructions else []

    def assistant_turn() -> Json:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for item in [Item(role="user", content=body.input)] if isinstance(body.input, str) else body.input:
        match item.type:
            case "message" if item.role == "assistant":
                turn = assistant_turn()
                turn["content"] = "\n".join(filter(None, [turn["content"], text_of(item.content, "input")]))
            case "message" if item.role:
                messages.append({"role": item.role, "content": text_of(item.content, "input")})
            case "reasoning":
                assistant_turn()["reasoning_content"] = text_of(item.content or item.summary, "input")
            case "function_call":
                function = {"name": item.name, "arguments": item.arguments}
                call = {"id": item.call_id, "type": "function", "function": function}
                assistant_turn().setdefault("tool_calls", []).append(call)
            case "function_call_output":
                output = text_of(item.output, "input")
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": output})
            case _:
                raise BadField(
                    f"an item has the type {brief(item.type)}; expected a message with a role, "
                    "reasoning, a function_call or a function_call_output",
                    "input",
                )
    return messages


def _unstarted(body: ResponseRequest, text_format: Json | None) -> Json:
    def flat(tool: Any) -> Any:
        if isinstance(tool, str):
            return tool
        return {"type": "function", **msgspec.to_builtins(tool.function or tool)}

    return {
        "id": replies.new_id("resp_"),
        "object": "response",
        "created_at": int(time.time()),
        "model": body.model,
        "status": "in_progress",
        "error": None,
        "incomplete_details": None,
        "output": [],
        "usage": None,
        "store": False,
        "truncation": "disabled",
        "metadata": body.metadata or {},
        "text": {"format": text_format or {"type": "text"}},
        "tools": [{"parameters": None, "strict": False} | flat(tool) for tool in body.tools or ()],
        "tool_choice": flat(body.tool_choice or "auto"),
        "parallel_tool_calls": body.parallel_tool_calls is not False,
        **{key: getattr(body, key) for key in ("instructions", "temperature", "top_p", "max_output_tokens")},
    }
