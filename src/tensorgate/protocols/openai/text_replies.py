"""What chat completions and completions answer in the same way: a list of choices, whole or in chunks."""

import secrets
import time
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
from contextlib import aclosing
from itertools import groupby

from tensorgate.core.servable import Call
from tensorgate.core.tasks.generation import (
    GENERATE,
    ContextExceeded,
    GenerateRequest,
    Json,
    Part,
    Piece,
    Text,
    Token,
    Update,
)
from tensorgate.engine import ServerCore
from tensorgate.protocols.endpoints import Response, json_response
from tensorgate.protocols.openai.calls import DONE, BadField, error_event, event, leased
from tensorgate.protocols.openai.text_requests import TextRequest
from tensorgate.protocols.server_events import event_response


async def generate(
    engine: ServerCore, model: str, asked: GenerateRequest, call: Call, method: str
) -> AsyncGenerator[Update]:
    """Unless the request is streamed there is one update, with one piece for each choice."""
    async with leased(engine, model, call, method + "Stream" * asked.streamed) as lease:
        try:
            async with aclosing(lease.stream(GENERATE, asked)) as updates:
                async for update in updates:
                    yield update
        except ContextExceeded as error:
            raise BadField(str(error), None, "context_length_exceeded") from None


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(16)


def new_call_id() -> str:
    """Mistral's templates refuse a history whose ids are not nine letters or digits."""
    return secrets.token_hex(5)[:9]


def joined(parts: Iterable[Part]) -> Iterator[Part]:
    """With each run of text of one kind as one part."""
    for kind, run in groupby(parts, lambda part: part.kind if isinstance(part, Text) else None):
        same = list(run)
        yield from [Text(kind, "".join(part[1] for part in same))] if kind else same


def logprobs(tokens: Iterable[Token]) -> list[Json]:
    """As chat completions and responses spell them."""
    return [_scored(token) | {"top_logprobs": list(map(_scored, token.likeliest))} for token in tokens]


def _scored(token: Token) -> Json:
    return {"token": token.data.decode(errors="replace"), "logprob": token.logprob, "bytes": list(token.data)}


async def whole(updates: AsyncGenerator[Update], head: Json, choice: Callable[[Piece], Json]) -> Response:
    [update] = [each async for each in updates]
    return json_response(head | {"choices": list(map(choice, update.pieces)), "usage": _usage(update)})


async def chunked(
    updates: AsyncGenerator[Update],
    head: Json,
    body: TextRequest,
    opening: Iterable[Json],
    choices: Callable[[Piece], Iterable[Json]],
) -> Response:
    """`opening` and `choices` give the one choice of each chunk."""
    with_usage = bool(body.stream_options and body.stream_options.include_usage)
    head = head | {"usage": None} if with_usage else head

    async def events() -> AsyncGenerator[bytes]:
        async with aclosing(updates):
            async for update in updates:
                made = (
                    [each for piece in update.pieces for each in choices(piece)] if update.pieces else opening
                )
                yield b"".join(event(head | {"choices": [choice]}) for choice in made)
        yield event(head | {"choices": [], "usage": _usage(update)}) + DONE if with_usage else DONE

    return await event_response(events(), error_event)


def heading(prefix: str, kind: str, model: str) -> Json:
    return {"id": new_id(prefix), "object": kind, "created": int(time.time()), "model": model}


def _usage(update: Update) -> Json:
    prompt, generated = update.prompt_tokens, update.generated_tokens
    return {
        "prompt_tokens": prompt,
        "completion_tokens": generated,
        "total_tokens": prompt + generated,
        "prompt_tokens_details": {"cached_tokens": update.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": update.reasoning_tokens},
    }
