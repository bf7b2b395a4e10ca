"""`POST rerank`, with the fields of Cohere's two APIs, which OVMS, vLLM, Jina and Voyage follow."""

from typing import Annotated, Any
from uuid import uuid4

import msgspec
from msgspec import Meta

from tensorgate.config.generative import Count
from tensorgate.core.tasks.encoding import RERANK, RerankRequest
from tensorgate.engine import ServerCore
from tensorgate.errors import brief
from tensorgate.protocols.endpoints import Request, Response, sized
from tensorgate.protocols.openai.calls import leased, read, unsupported
from tensorgate.protocols.openai.embeddings import EncoderBody, agreed
from tensorgate.protocols.openai.errors import BadField

MAX_DOCUMENTS = 100_000
"""A model's `max_allowed_chunks` is usually reached first."""
MAX_RANK_FIELDS = 32


class RerankBody(EncoderBody, frozen=True, kw_only=True):
    query: str
    documents: Annotated[list[str | dict[str, Any]], Meta(min_length=1, max_length=MAX_DOCUMENTS)]
    top_n: Count | None = None
    top_k: Count | None = None
    return_documents: bool | None = None
    return_text: bool | None = None
    rank_fields: Annotated[list[str], Meta(max_length=MAX_RANK_FIELDS)] | None = None
    max_chunks_per_doc: Count | None = None
    max_tokens_per_doc: Annotated[int, Meta(ge=0, lt=2**31)] | None = None
    """0 is no limit, as for `max_tokens_per_query`."""
    max_tokens_per_query: Annotated[int, Meta(ge=0, lt=2**31)] | None = None
    raw_scores: bool | None = None
    use_activation: bool | None = None
    max_doc_length: Any = unsupported("send max_tokens_per_doc")
    relevant_spans: Any = unsupported("send the parts of a text as documents")
    return_embeddings: Any = unsupported("a cross-encoder has none")
    activation: Any = unsupported("send raw_scores", passing=(True,))


async def create(engine: ServerCore, request: Request) -> Response:
    body = await read(request, RerankBody)
    texts = await sized(len(request.body), _texts, body)
    top_n, with_documents = agreed(body, "top_n", "top_k"), agreed(body, "return_documents", "return_text")
    asked = RerankRequest(
        body.query,
        texts,
        max_query_tokens=body.max_tokens_per_query or None,
        max_document_tokens=body.max_tokens_per_doc or None,
        max_chunks=body.max_chunks_per_doc,
        raw_scores=True if body.use_activation is False else body.raw_scores,
        text=body.text_settings(),
    )
    async with leased(engine, body.model, body.prioritized(request.call), "Rerank") as model:
        relevance, tokens = await model.run(RERANK, asked)
        results: list[dict[str, Any]] = []
        for index in sorted(range(len(texts)), key=lambda index: -relevance[index])[:top_n]:
            results.append({"index": index, "relevance_score": relevance[index]})
            if with_documents:
                given = body.documents[index]
                results[-1]["document"] = {"text": texts[index]} | (given if isinstance(given, dict) else {})
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        meta = {"tokens": {"input_tokens": tokens}}
        return Response(
            msgspec.json.encode(
                {"id": str(uuid4()), "model": body.model, "results": results, "usage": usage, "meta": meta}
            )
        )


def _texts(body: RerankBody) -> list[str]:
    """An object is read as one line for each of its ranked fields."""
    fields = list(dict.fromkeys(body.rank_fields or ("title", "text")))
    texts = []
    for place, document in enumerate(body.documents):
        given = {"text": document} if isinstance(document, str) else document
        values = [given[name] for name in fields if given.get(name) is not None]
        if not values or not (body.rank_fields or isinstance(given.get("text"), str)):
            wanted = brief(", ".join(body.rank_fields or ["text"]))
            raise BadField(f"document {place} has nothing under {wanted}; see rank_fields", "documents")
        lines = [each if isinstance(each, str) else msgspec.json.encode(each).decode() for each in values]
        texts.append("\n".join(filter(None, lines)))
    return texts
