"""The steps that every handler takes: read the body, lease the model and, for some, stream the answer.

async def create(engine: Engine, request: Request) -> Response:
    body = await read(request, EmbeddingRequest)
    async with leased(engine, body.model, request.call, "Embeddings") as model:
        return json_response(await model.run(EMBED, ...))
"""

import re
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from typing import Any, TypeVar

import msgspec

from tensorgate.core.metrics.graph_runs import counted_as_a_graph
from tensorgate.core.servable import Call, Via
from tensorgate.core.tasks import TENSORS
from tensorgate.core.tensors import Buffer
from tensorgate.engine import Engine
from tensorgate.engine.lease import Lease, wrong_task
from tensorgate.errors import Error, InvalidArgument, TooLarge
from tensorgate.protocols.endpoints import Request, Response, sized
from tensorgate.protocols.failures import disclose
from tensorgate.protocols.openai.errors import BadField, error_object
from tensorgate.protocols.server_events import event_response

T = TypeVar("T")

API = "OpenAI"
MAX_JSON_BYTES = 32 * 2**20
DONE = b"data: [DONE]\n\n"

_UNBUFFERED = (b"x-accel-buffering", b"no")  # or nginx holds the events back
_PLACE = re.compile(r"(?: - at `(?:key` in `)?\$\.?(?P<path>.*)`)$")
_MISSING = re.compile(r"missing required field `(\w+)`")


async def read(request: Request, kind: type[T]) -> T:
    """The JSON body as a msgspec Struct, whose annotations hold the ranges."""
    if (size := len(request.body)) > MAX_JSON_BYTES:
        raise TooLarge(f"the body has {size} bytes; the limit on this route is {MAX_JSON_BYTES}")
    return await sized(size, _decode, request.body, kind)


@asynccontextmanager
async def leased(engine: Engine, name: str, call: Call, method: str) -> AsyncIterator[Lease]:
    """Pins the model, and counts the block's outcome under `method`, which ends in Stream for a stream."""
    call.via = Via(API, "REST", method)
    with await engine.lease_when_loaded(name, None, call) as lease:
        if lease.description.tasks == (TENSORS,):
            raise BadField(str(wrong_task(name, lease.description)), "model")
        with counted_as_a_graph(engine.catalog.entry(name).stats[lease.version], method.endswith("Stream")):
            yield lease


def event(document: Any) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(document)


def error_event(error: Error) -> bytes:
    return event({"error": error_object(error)})


async def event_stream(
    events: AsyncGenerator[bytes], on_error: Callable[[Error], bytes] = error_event
) -> Response:
    """A failure before the first event gets its HTTP status. A later one becomes the last event."""

    async def pieces() -> AsyncGenerator[bytes]:
        async with aclosing(events):
            yield await anext(events)
            try:
                async for piece in events:
                    yield piece
            except Exception as error:
                yield on_error(disclose(error))

    response = await event_response(pieces())
    return response._replace(headers=[*response.headers, _UNBUFFERED])


def _decode(body: Buffer, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(body, type=kind)
    except msgspec.ValidationError as error:
        message, missing = str(error), _MISSING.search(str(error))
        if (place := _PLACE.search(message)) and place["path"]:
            raise BadField(
                f"{place['path'][:200]}: {message[: place.start()][:200]}", place["path"]
            ) from None
        raise BadField(message[:200], missing[1] if missing else None) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InvalidArgument(f"the body is not valid JSON: {error}") from None
    except RecursionError:
        raise InvalidArgument("the body is nested too deeply") from None
