"""`POST embeddings`."""

from base64 import b64encode
from typing import Annotated, Literal, cast

import orjson
from msgspec import Meta, Struct

from tensorgate.core.tasks.encoding import (
    EMBED,
    Embeddings,
    EmbedRequest,
)
from tensorgate.engine import ServerCore
from tensorgate.protocols.endpoints import Request, Response, sized
from tensorgate.protocols.openai.calls import leased, read
from tensorgate.protocols.openai.errors import BadField

MAX_INPUTS = 2048


class EmbeddingRequest(Struct, frozen=True):
    model: str
    input: str | Annotated[list[str | int | list[int]], Meta(min_length=1)]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int, Meta(ge=1)] | None = None
    truncate: bool | None = None
    """Not one of OpenAI's."""


async def create(engine: ServerCore, request: Request) -> Response:
    body = await read(request, EmbeddingRequest)
    inputs = await sized(len(request.body), _inputs, body)
    async with leased(engine, body.model, request.call, "Embeddings") as model:
        found = await model.run(EMBED, EmbedRequest(inputs, body.dimensions, body.truncate))
        return Response(await sized(found.vectors.nbytes, _reply, body, found))


def _inputs(body: EmbeddingRequest) -> list[str | list[int]]:
    if isinstance(body.input, str):
        return [body.input]
    kinds = set(map(type, body.input))
    if len(kinds) > 1:
        raise BadField("input mixes texts, token ids and lists of them; send one kind", "input")
    if kinds == {int}:
        return [cast(list[int], body.input)]
    if len(body.input) > MAX_INPUTS:
        raise BadField(f"input has {len(body.input)} items; the limit is {MAX_INPUTS}", "input")
    return cast(list[str | list[int]], body.input)


def _reply(body: EmbeddingRequest, found: Embeddings) -> bytes:
    packed = body.encoding_format == "base64"
    data = [
        {"object": "embedding", "index": index, "embedding": b64encode(row.data).decode() if packed else row}
        for index, row in enumerate(found.vectors)
    ]
    usage = {"prompt_tokens": found.tokens, "total_tokens": found.tokens}
    document = {"object": "list", "data": data, "model": body.model, "usage": usage}
    return orjson.dumps(document, option=orjson.OPT_SERIALIZE_NUMPY)
