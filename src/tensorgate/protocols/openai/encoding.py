"""The routes that read texts and write none: `embeddings`, `rerank` and OVMS's `tokenize`.

Embeddings take OpenAI's fields and those that clients of vLLM, TEI, Jina and Voyage add. Reranking takes
those of Cohere's two APIs, which the others follow.
"""

from base64 import b64encode
from typing import Annotated, Any, Literal, cast
from uuid import uuid4

import msgspec
import orjson
from msgspec import Meta

from tensorgate.config.generative import Count
from tensorgate.core.headroom import headroom
from tensorgate.core.servable import Call
from tensorgate.core.tasks.encoding import (
    EMBED,
    RERANK,
    TOKENIZE,
    Embeddings,
    EmbedRequest,
    InputType,
    RerankRequest,
    Side,
    TextSettings,
    TokenizeRequest,
)
from tensorgate.engine import ServerCore
from tensorgate.errors import brief
from tensorgate.protocols.endpoints import Request, Response, json_response, sized
from tensorgate.protocols.openai.calls import BadField, Fields, leased, read, unsupported

MAX_INPUTS = 2048
MAX_DOCUMENTS = 100_000
"""A model's `max_allowed_chunks` is usually reached first."""
MAX_RANK_FIELDS = 32
MAX_PADDED_TOKENS = 2**22

Inputs = str | Annotated[list[str | int | list[int]], Meta(min_length=1)]


class EncoderBody(Fields, frozen=True, kw_only=True):
    """The fields that embedding and reranking share. Some have two names, since the servers disagree."""

    model: str
    truncate: bool | None = None
    truncation: bool | None = None
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1, lt=2**31)] | None = None
    """-1 is the model's own limit."""
    truncation_side: Side | None = None
    truncation_direction: Literal["left", "right", "Left", "Right"] | None = None
    prompt_name: str | None = None
    instruction: str | None = None
    priority: Annotated[int, Meta(ge=-(2**31), lt=2**31)] | None = None
    """Lower is sooner, and the default is 0."""
    add_special_tokens: Any = unsupported("send token ids to choose the special tokens", passing=(True,))
    chat_template: Any = unsupported("the model's own is used")
    chat_template_kwargs: Any = unsupported("set them in the model's sentence_bert_config.json")
    mm_processor_kwargs: Any = unsupported("only text is read")

    def text_settings(self) -> TextSettings:
        if self.truncate_prompt_tokens == 0:
            raise BadField("truncate_prompt_tokens is 0; send a length, or -1", "truncate_prompt_tokens")
        truncate = _agreed(self, "truncate", "truncation")
        side = self.truncation_side or self.truncation_direction
        if side and side.lower() != (self.truncation_direction or side).lower():
            raise _disagreement("truncation_side", "truncation_direction")
        return TextSettings(
            truncate=True if truncate is None and self.truncate_prompt_tokens else truncate,
            max_tokens=max(0, self.truncate_prompt_tokens or 0) or None,
            truncation_side=cast(Side, side.lower()) if side else None,
            prompt_name=self.prompt_name,
            prompt=self.instruction,
        )

    def prioritized(self, call: Call) -> Call:
        """A call's own 0 means last, so it is skipped."""
        call.priority = (priority := self.priority or 0) + (priority >= 0)
        return call


class EmbeddingBody(EncoderBody, frozen=True, kw_only=True):
    input: Inputs
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Count | None = None
    output_dimension: Count | None = None
    normalize: bool | None = None
    normalized: bool | None = None
    use_activation: bool | None = None
    input_type: InputType | None = None
    task: Any = unsupported("send input_type or prompt_name")
    late_chunking: Any = unsupported()
    return_multivector: Any = unsupported()
    embedding_type: Any = unsupported("send encoding_format", passing=("float", ["float"]))
    embedding_types: Any = unsupported("send encoding_format", passing=(["float"],))
    output_dtype: Any = unsupported("vectors are float32", passing=("float",))
    embed_dtype: Any = unsupported("vectors are float32", passing=("float32",))
    endianness: Any = unsupported("base64 is little-endian", passing=("native", "little"))
    modality: Any = unsupported("only text is read", passing=("text",))


def _agreed(body: Fields, *names: str) -> Any:
    """The value of a setting that has several names."""
    given = {getattr(body, name) for name in names} - {None}
    if len(given) > 1:
        raise _disagreement(*names)
    return next(iter(given), None)


def _disagreement(*names: str) -> BadField:
    return BadField(f"{' and '.join(names)} mean the same, and disagree; send one", names[0])


async def embed(engine: ServerCore, request: Request) -> Response:
    body = await read(request, EmbeddingBody)
    asked = EmbedRequest(
        inputs=await sized(len(request.body), inputs_of, body.input, "input"),
        dimensions=_agreed(body, "dimensions", "output_dimension"),
        normalize=_agreed(body, "normalize", "normalized", "use_activation"),
        input_type=body.input_type,
        text=body.text_settings(),
    )
    async with leased(engine, body.model, body.prioritized(request.call), "Embeddings") as model:
        found = await model.run(EMBED, asked)
        return Response(await sized(found.vectors.nbytes, _reply, body, found))


def inputs_of(given: Inputs, field: str) -> list[str | list[int]]:
    """They are all texts, or all lists of token ids."""
    if isinstance(given, str):
        return [given]
    kinds = set(map(type, given))
    if len(kinds) > 1:
        raise BadField(f"{field} mixes texts, token ids and lists of them; send one kind", field)
    if kinds == {int}:
        return [cast(list[int], given)]
    if len(given) > MAX_INPUTS:
        raise BadField(f"{field} has {len(given)} items; the limit is {MAX_INPUTS}", field)
    return cast(list[str | list[int]], given)


def _reply(body: EmbeddingBody, found: Embeddings) -> bytes:
    headroom.take(16 * found.vectors.size, 64 * found.vectors.size)
    packed = body.encoding_format == "base64"
    data = [
        {"object": "embedding", "index": index, "embedding": b64encode(row.data).decode() if packed else row}
        for index, row in enumerate(found.vectors)
    ]
    usage = {"prompt_tokens": found.tokens, "total_tokens": found.tokens}
    document = {"object": "list", "data": data, "model": body.model, "usage": usage}
    return orjson.dumps(document, option=orjson.OPT_SERIALIZE_NUMPY)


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


async def rerank(engine: ServerCore, request: Request) -> Response:
    body = await read(request, RerankBody)
    texts = await sized(len(request.body), _texts, body)
    top_n, with_documents = _agreed(body, "top_n", "top_k"), _agreed(body, "return_documents", "return_text")
    if body.use_activation is not None and body.use_activation is body.raw_scores:
        raise BadField(
            "use_activation is the opposite of raw_scores, and they disagree; send one", "raw_scores"
        )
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
        headroom.take(8 * len(request.body) * bool(with_documents) + 128 * len(results))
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


class TokenizeBody(Fields, frozen=True):
    model: str
    text: str | Annotated[list[str], Meta(min_length=1, max_length=MAX_INPUTS)]
    max_length: Annotated[int, Meta(ge=1)] | None = None
    pad_to_max_length: bool | None = None
    padding_side: Side | None = None
    add_special_tokens: bool | None = None
    messages: Any = unsupported("send text")
    prompt_name: Any = unsupported("put the prompt before the text")
    return_token_strs: Any = unsupported()
    truncation_side: Any = unsupported("the tokenizer's own is used")


async def tokenize(engine: ServerCore, request: Request) -> Response:
    body = await read(request, TokenizeBody)
    texts = [body.text] if isinstance(body.text, str) else body.text
    async with leased(engine, body.model, request.call, "Tokenize") as model:
        special = body.add_special_tokens
        if special is None:  # a reranker's special tokens belong to a pair
            special = RERANK not in model.description.tasks
        asked = TokenizeRequest(texts, special, body.max_length)
        found = await model.run(TOKENIZE, asked)
        rows = [row[: body.max_length] for row in found.rows]
        if body.pad_to_max_length:
            length = body.max_length or max(map(len, rows))
            if length * len(rows) > MAX_PADDED_TOKENS:
                raise BadField(f"padding would make over {MAX_PADDED_TOKENS} tokens; lower it", "max_length")
            for row in rows:
                place = 0 if (body.padding_side or found.padding_side) == "left" else len(row)
                row[place:place] = [found.pad_token] * (length - len(row))
        return json_response({"tokens": rows[0] if len(rows) == 1 else rows})
