"""OVMS's tokenize route, for any model that reads text."""

from typing import Annotated, Any

from msgspec import Meta

from tensorgate.core.tasks.encoding import RERANK, TOKENIZE, Side, TokenizeRequest
from tensorgate.engine import ServerCore
from tensorgate.protocols.endpoints import Request, Response, json_response
from tensorgate.protocols.openai.calls import Fields, leased, read, unsupported
from tensorgate.protocols.openai.errors import BadField

MAX_TEXTS = 2048
MAX_PADDED_TOKENS = 2**22


class TokenizeBody(Fields, frozen=True):
    model: str
    text: str | Annotated[list[str], Meta(min_length=1, max_length=MAX_TEXTS)]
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
