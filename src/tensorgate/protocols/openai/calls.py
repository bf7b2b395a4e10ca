"""The steps that every handler takes: read the body, lease the model and, for some, stream the answer.

async def create(engine: ServerCore, request: Request) -> Response:
    body = await read(request, EmbeddingRequest)
    async with leased(engine, body.model, request.call, "Embeddings") as model:
        return json_response(await model.run(EMBED, ...))
"""

import re
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import cache
from time import monotonic
from typing import Any, TypeVar

import msgspec

from tensorgate.core.metrics.stats import OPEN_RUNS, Stats
from tensorgate.core.servable import Call, Via
from tensorgate.core.tasks import TENSORS
from tensorgate.engine import ServerCore
from tensorgate.engine.lease import Lease, wrong_task
from tensorgate.errors import Error, InvalidArgument, NotFound, encodable
from tensorgate.protocols.bodies import read_json
from tensorgate.protocols.endpoints import Request, Response, admitted, json_response
from tensorgate.protocols.failures import http_status

_TYPE_BY_STATUS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}

T = TypeVar("T")

DONE = b"data: [DONE]\n\n"

_PLACE = re.compile(r"(?: - at `(?:key` in `)?\$\.?(?P<path>.*)`)$")
_NAMED = re.compile(r"^(?:Object missing required field|the field) `(\w+)`")


class BadField(InvalidArgument):
    """A refusal that can point at one field of the request."""

    def __init__(self, message: str, param: str | None = None, label: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.label = label
        """OpenAI's `code`, where it has one that clients act on."""


class Missing(NotFound):
    """Something other than a model that is not there."""


def error_object(error: Error) -> dict[str, Any]:
    status = http_status(error)
    param, label = (error.param, error.label) if isinstance(error, BadField) else (None, None)
    return {
        "message": encodable(error),
        "type": _TYPE_BY_STATUS.get(status, "server_error" if status >= 500 else "invalid_request_error"),
        "param": param,
        "code": "model_not_found"
        if isinstance(error, NotFound) and not isinstance(error, Missing)
        else label,
    }


def error_response(error: Error) -> Response:
    return json_response({"error": error_object(error)}, http_status(error))


class Fields(msgspec.Struct, frozen=True):
    """The base of a request's body, and of each object inside it, that has fields to refuse.

    A published field that can change the answer is obeyed, or else declared as
    `name: Any = unsupported("what to do instead")`. A body that asks for something with such a field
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
    return await read_json(request.body, kind, refusal)


@asynccontextmanager
async def leased(engine: ServerCore, name: str, call: Call, method: str) -> AsyncIterator[Lease]:
    """Pins the model, and counts the block's outcome under `method`, which ends in Stream for a stream."""
    call.via = Via("OpenAI", "REST", method)
    with await engine.lease_when_loaded(name, None, call) as lease:
        if lease.description.tasks[0] is TENSORS:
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
    return b"data: %b\n\n" % msgspec.json.encode(admitted(document))


def error_event(error: Error) -> bytes:
    return event({"error": error_object(error)})


def refusal(error: Exception) -> Error:
    """msgspec's complaint about a request, with the field that it names."""
    if isinstance(error, RecursionError):
        return InvalidArgument("the body is nested too deeply")
    if not isinstance(error, msgspec.ValidationError):
        return InvalidArgument(f"the body is not valid JSON: {error}")
    place = _PLACE.search(message := str(error))
    path, problem = (place["path"][:200], message[: place.start()]) if place else ("", message)
    param = ".".join(filter(None, [path, *_NAMED.findall(problem)]))
    return BadField(f"{path}: " * bool(path) + problem[:300], param or None)
