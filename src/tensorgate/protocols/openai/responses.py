"""The responses route. A request carries its conversation, or continues that of a stored response."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated, Any

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from tensorgate.config.generative import Count
from tensorgate.config.server import Media
from tensorgate.core.expiring import Store
from tensorgate.core.tasks.generation import Json
from tensorgate.engine import ServerCore
from tensorgate.errors import NotFound, brief
from tensorgate.protocols.endpoints import Request, Response, admitted, sized
from tensorgate.protocols.openai import pictures, stored_responses
from tensorgate.protocols.openai import text_replies as replies
from tensorgate.protocols.openai.calls import DONE, BadField, Fields, read, unsupported
from tensorgate.protocols.openai.response_events import ResponseWriter
from tensorgate.protocols.openai.response_items import Item, messages_of
from tensorgate.protocols.openai.text_requests import (
    MAX_MESSAGES,
    Conversation,
    Shallow,
    picture_urls,
)
from tensorgate.protocols.server_events import event_response

_AT_ONCE = "wait for the answer, or stream it"
_LOGPROBS = "message.output_text.logprobs"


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
    store: bool | None = None
    previous_response_id: Annotated[str, Meta(max_length=256)] | None = None
    top_logprobs: Annotated[int, Meta(ge=0, le=20)] | None = None
    include: list[str] | None = None
    conversation: Any = unsupported("use previous_response_id")
    background: Any = unsupported(_AT_ONCE)
    background_options: Any = unsupported(_AT_ONCE)
    prompt: Any = unsupported("send its text as instructions")
    max_tool_calls: Any = unsupported("for at most one call, set parallel_tool_calls to false", ())
    truncation: Any = unsupported("shorten the input", ("disabled",))
    context_management: Any = unsupported("shorten the input")

    def wanted_logprobs(self) -> int | None:
        """As `GenerateRequest.logprobs`."""
        if others := set(self.include or ()) - {_LOGPROBS}:
            raise BadField(f"include has {brief(min(others))}; only {_LOGPROBS!r} is supported", "include")
        if not self.include and not self.top_logprobs:
            return None
        if self.tools and self.tool_choice != "none":
            raise BadField("a response with tools has no logprobs; use chat completions", "tools")
        return self.top_logprobs or 0


async def create(engine: ServerCore, request: Request, media: Media) -> Response:
    body = await read(request, ResponseRequest)
    if (body.n or 1) > 1:
        raise BadField("a response has one choice; for more, use chat completions", "n")
    text_format, logprobs = body.text.format if body.text else None, body.wanted_logprobs()
    given = [Item(role="user", content=body.input)] if isinstance(body.input, str) else body.input
    given = await stored_responses.resolved(engine.responses, given)
    items, files, size = await _earlier(engine.responses, body.previous_response_id)
    if len(items := items + given) > MAX_MESSAGES:
        raise BadField(f"the conversation has {len(items)} items; the limit is {MAX_MESSAGES}", "input")
    instructions = [Item(role="system", content=body.instructions)] if body.instructions else []
    chat = body.chat(messages_of(instructions + items), body.reasoning.effort if body.reasoning else None)
    files = await pictures.load(picture_urls((item.body for item in given), "input"), media, "input", files)
    size += len(request.body) + sum(map(len, files))
    asked = body.generate_request(
        replace(chat, pictures=files), text_format, max_tokens=body.max_output_tokens, logprobs=logprobs
    )
    updates = replies.generate(engine, body.model, asked, request.call, "Responses")
    writer = ResponseWriter(_unstarted(body, text_format))

    async def events() -> AsyncGenerator[bytes]:
        async with aclosing(updates):
            async for update in updates:
                yield writer.write(update)
        if (response := writer.response)["store"]:
            response["store"] = await stored_responses.save(engine.responses, response, items, files, size)
        yield writer.conclude() + DONE

    if asked.streamed:
        return await event_response(events(), lambda error: writer.fail(error) + DONE)
    async for _ in events():
        pass
    # orjson refuses a schema's integers over 64 bits.
    return Response(msgspec.json.encode(admitted(writer.response)))


async def _earlier(store: Store, key: str | None) -> tuple[list[Item], list[bytes], int]:
    """The conversation so far, without its instructions, as at OpenAI. With its pictures, and its size."""
    if not key:
        return [], [], 0
    try:
        stored, size = await stored_responses.find(store, key)
    except NotFound as error:
        raise BadField(str(error), "previous_response_id", "previous_response_not_found") from None
    return await sized(size, lambda: stored.input() + stored.output()), stored.pictures, size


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
        "store": body.store is not False,
        "previous_response_id": body.previous_response_id,
        "top_logprobs": body.top_logprobs or 0,
        "truncation": "disabled",
        "metadata": body.metadata or {},
        "text": {"format": text_format or {"type": "text"}},
        "tools": [{"parameters": None, "strict": False} | flat(tool) for tool in body.tools or ()],
        "tool_choice": flat(body.tool_choice or "auto"),
        "parallel_tool_calls": body.parallel_tool_calls is not False,
        **{key: getattr(body, key) for key in ("instructions", "temperature", "top_p", "max_output_tokens")},
    }
