"""Completions of plain text."""

from collections import Counter
from functools import partial
from typing import Annotated, cast

from msgspec import Meta

from tensorgate.core.tasks.generation import Json, Piece, Prompt
from tensorgate.engine import ServerCore
from tensorgate.protocols.endpoints import Request, Response
from tensorgate.protocols.openai import text_replies as replies
from tensorgate.protocols.openai.calls import BadField, read
from tensorgate.protocols.openai.text_requests import TextRequest


class CompletionRequest(TextRequest, frozen=True, kw_only=True):
    prompt: str | Annotated[list[str | int | list[int]], Meta(min_length=1)]
    max_tokens: Annotated[int, Meta(ge=0, lt=2**31)] | None = None
    logprobs: Annotated[int, Meta(ge=0, le=20)] | None = None
    echo: bool | None = None


async def create(engine: ServerCore, request: Request) -> Response:
    body = await read(request, CompletionRequest)
    if body.max_tokens == 0 and not body.echo:
        raise BadField("max_tokens may be 0 only with echo", "max_tokens")
    asked = body.generate_request(
        _prompts(body), max_tokens=body.max_tokens, logprobs=body.logprobs, echo=bool(body.echo)
    )
    updates = replies.generate(engine, body.model, asked, request.call, "Completions")
    head = replies.heading("cmpl-", "text_completion", body.model)
    choice = partial(_choice, None if body.logprobs is None else Counter())
    if asked.streamed:
        return await replies.chunked(updates, head, body, (), lambda piece: [choice(piece)])
    return await replies.whole(updates, head, choice)


def _prompts(body: CompletionRequest) -> list[Prompt]:
    if isinstance(body.prompt, str):
        return [body.prompt]
    kinds = set(map(type, body.prompt))
    if len(kinds) > 1:
        raise BadField("prompt must be text, tokens, or a list of only one of those", "prompt")
    return cast(list[Prompt], [body.prompt] if kinds == {int} else body.prompt)


def _choice(offsets: Counter[int] | None, piece: Piece) -> Json:
    """`offsets` holds the characters of each choice so far, if logprobs are wanted."""
    logprobs: Json | None = None
    if offsets is not None:
        logprobs = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for data, logprob, likeliest in piece.tokens:
            logprobs["tokens"].append(token := data.decode(errors="replace"))
            logprobs["token_logprobs"].append(logprob)
            top = {each.data.decode(errors="replace"): each.logprob for each in likeliest}
            logprobs["top_logprobs"].append(None if logprob is None else top | {token: logprob})
            logprobs["text_offset"].append(offsets[piece.choice])
            offsets[piece.choice] += sum(byte & 0xC0 != 0x80 for byte in data)  # those that begin a character
    text = "".join(part[1] for part in piece.parts)
    return {"index": piece.choice, "text": text, "logprobs": logprobs, "finish_reason": piece.finish}
