"""The steps that every handler takes: read the body, lease the model and, for some, stream the answer.

async def create(engine: ServerCore, request: Request) -> Response:
    body = await read(request, EmbeddingRequest)
    async with leased(engine, body.model, request.call, "Embeddings") as model:
        return json_response(await model.run(EMBED, ...))
"""

import json
import re
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import cache
from time import monotonic
from typing import Any, TypeVar

import msgspec

from tensorgate.core.metrics.stats import OPEN_RUNS, Stats
from tensorgate.core.servable import Call, Via
from tensorgate.core.tasks import TENSORS
from tensorgate.core.tensors import Buffer
from tensorgate.engine import ServerCore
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
_NAMED = re.compile(r"^(?:Object missing required field|the field) `(\w+)`")


class Fields(msgspec.Struct, frozen=True):
    """The base of a request's body, and of each object inside it, that has fields to refuse.

    A published field that can change the answer is obeyed, or else declared as
    `name: Any = unsupported("what to do instead")`. Scan a body that asks for something with such a field
    fails with a 400 that names it. Fields that are not declared are passed over.
    """

    def __post_init__(self) -> None:
        for name, rule in _rules(type(self)):
            if (value := getattr(self, name)) is not rule and value is not None and value not in rule.passing:
                advice = f"; {rule.advice}" if rule.advice else ""
                raise ValueError(f"the field `{name}` is not supported{advice}")


@dataclass(frozen=True, eq=False)
class _Unsupported:
    advice: str
    passing: tuple[Any, ...]


def unsupported(advice: str = "", passing: tuple[Any, ...] = (0, "", [], {})) -> Any:
    """The default of a field in `Fields` that is refused. Null and `passing` values ask for nothing."""
    return _Unsupported(advice, passing)


@cache
def _rules(kind: type[Fields]) -> list[tuple[str, _Unsupported]]:
    fields = msgspec.structs.fields(kind)
    return [(field.name, field.default) for field in fields if isinstance(field.default, _Unsupported)]


async def read(request: Request, kind: type[T]) -> T:
    """The JSON body as a msgspec Struct, whose annotations hold the ranges."""
    if (size := len(request.body)) > MAX_JSON_BYTES:
        raise TooLarge(f"the body has {size} bytes; the limit on this route is {MAX_JSON_BYTES}")
    return await sized(size, _decode, request.body, kind)


@asynccontextmanager
async def leased(engine: ServerCore, name: str, call: Call, method: str) -> AsyncIterator[Lease]:
    """Pins the model, and counts the block's outcome under `method`, which ends in Stream for a stream."""
    call.via = Via(API, "REST", method)
    with await engine.lease_when_loaded(name, None, call) as lease:
        if lease.description.tasks == (TENSORS,):
            raise BadField(str(wrong_task(name, lease.description)), "model")
        with _counted_as_a_graph(engine.catalog.entry(name).stats[lease.version], method.endswith("Stream")):
            yield lease


@contextmanager
def _counted_as_a_graph(stats: Stats, streamed: bool) -> Iterator[None]:
    """To OVMS a generative model is a graph, so its calls feed those metrics. A stream is one response."""
    via, began = Via("V3", "REST", "Stream" if streamed else "Unary"), monotonic()
    with stats.lock:
        stats.counts["accepted", via] += 1
        stats.counts[OPEN_RUNS] += 1
    try:
        yield
    except Exception:
        with stats.lock:
            stats.counts["graph_error", via] += 1
        raise
    else:
        with stats.lock:
            stats.counts["responses", via] += 1
            stats.histograms["graph_processing", via].add(monotonic() - began)
    finally:
        with stats.lock:
            stats.counts[OPEN_RUNS] -= 1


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


@contextmanager
def naming_the_field() -> Iterator[None]:
    """Turns msgspec's complaint about a request into a `BadField`."""
    try:
        yield
    except msgspec.ValidationError as error:
        place = _PLACE.search(message := str(error))
        path, problem = (place["path"][:200], message[: place.start()]) if place else ("", message)
        param = ".".join(filter(None, [path, *_NAMED.findall(problem)]))
        raise BadField(f"{path}: " * bool(path) + problem[:300], param or None) from None


def _decode(body: Buffer, kind: type[T]) -> T:
    try:
        with naming_the_field():
            encoding = json.detect_encoding(bytes(body[:4]))
            return msgspec.json.decode(body if encoding == "utf-8" else str(body, encoding), type=kind)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InvalidArgument(f"the body is not valid JSON: {error}") from None
    except RecursionError:
        raise InvalidArgument("the body is nested too deeply") from None
