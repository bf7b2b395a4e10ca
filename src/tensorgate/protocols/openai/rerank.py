"""`POST rerank`, in the shape of Cohere's API, which OVMS also uses."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from tensorgate.core.tasks.encoding import (
    RERANK,
    RerankRequest,
)
from tensorgate.engine import ServerCore
from tensorgate.protocols.endpoints import Request, Response, json_response
from tensorgate.protocols.openai.calls import leased, read

MAX_DOCUMENTS = 100_000
"""A model's `max_allowed_chunks` is usually reached first."""


class Document(Struct, frozen=True):
    text: str
    title: str | None = None


class RerankBody(Struct, frozen=True):
    model: str
    query: str
    documents: Annotated[list[str | Document], Meta(min_length=1, max_length=MAX_DOCUMENTS)]
    top_n: Annotated[int, Meta(ge=1)] | None = None
    return_documents: bool | None = None


async def create(engine: ServerCore, request: Request) -> Response:
    body = await read(request, RerankBody)
    documents = [Document(each) if isinstance(each, str) else each for each in body.documents]
    texts = [f"{each.title}\n{each.text}" if each.title else each.text for each in documents]
    async with leased(engine, body.model, request.call, "Rerank") as model:
        relevance, tokens = await model.run(RERANK, RerankRequest(body.query, texts))
        results: list[dict[str, Any]] = []
        for index in sorted(range(len(texts)), key=lambda index: -relevance[index])[: body.top_n]:
            results.append({"index": index, "relevance_score": relevance[index]})
            if body.return_documents:
                results[-1]["document"] = {"text": documents[index].text}
        return json_response({"model": body.model, "results": results, "usage": {"total_tokens": tokens}})
