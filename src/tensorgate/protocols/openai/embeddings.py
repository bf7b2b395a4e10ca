"""`POST embeddings`, with OpenAI's fields and those that clients of vLLM, TEI, Jina and Voyage add."""

from base64 import b64encode
from typing import Annotated, Any, Literal, cast

import orjson
from msgspec import Meta

from tensorgate.config.generative import Count
from tensorgate.core.servable import Call
from tensorgate.core.tasks.encoding import EMBED, Embeddings, EmbedRequest, InputType, Side, TextSettings
from tensorgate.engine import ServerCore
from tensorgate.protocols.endpoints import Request, Response, sized
from tensorgate.protocols.openai.calls import Fields, leased, read, unsupported
from tensorgate.protocols.openai.errors import BadField

MAX_INPUTS = 2048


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
        truncate = agreed(self, "truncate", "truncation")
        side = self.truncation_side or self.truncation_direction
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
    input: str | Annotated[list[str | int | list[int]], Meta(min_length=1)]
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


def agreed(body: Fields, *names: str) -> Any:
    """The value of a setting that has several names."""
    given = {getattr(body, name) for name in names} - {None}
    if len(given) > 1:
        raise BadField(f"{' and '.join(names)} mean the same, and disagree; send one", names[0])
    return next(iter(given), None)


async def create(engine: ServerCore, request: Request) -> Response:
    body = await read(request, EmbeddingBody)
    asked = EmbedRequest(
        inputs=await sized(len(request.body), _inputs, body),
        dimensions=agreed(body, "dimensions", "output_dimension"),
        normalize=agreed(body, "normalize", "normalized", "use_activation"),
        input_type=body.input_type,
        text=body.text_settings(),
    )
    async with leased(engine, body.model, body.prioritized(request.call), "Embeddings") as model:
        found = await model.run(EMBED, asked)
        return Response(await sized(found.vectors.nbytes, _reply, body, found))


def _inputs(body: EmbeddingBody) -> list[str | list[int]]:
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


def _reply(body: EmbeddingBody, found: Embeddings) -> bytes:
    packed = body.encoding_format == "base64"
    data = [
        {"object": "embedding", "index": index, "embedding": b64encode(row.data).decode() if packed else row}
        for index, row in enumerate(found.vectors)
    ]
    usage = {"prompt_tokens": found.tokens, "total_tokens": found.tokens}
    document = {"object": "list", "data": data, "model": body.model, "usage": usage}
    return orjson.dumps(document, option=orjson.OPT_SERIALIZE_NUMPY)
