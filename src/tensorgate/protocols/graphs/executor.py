"""Hands an HTTP request to the graph that it names, and sends back what the graph emits."""

from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from functools import cached_property
from typing import Any, Self

import numpy as np
import orjson

from tensorgate.core.servable import Call, Message, Via
from tensorgate.core.tensors import BYTES, Buffer
from tensorgate.engine import ServerCore
from tensorgate.engine.lease import wrong_task
from tensorgate.errors import Error, InvalidArgument, NotFound, TooLarge, brief
from tensorgate.graphs.pyovms import Tensor
from tensorgate.protocols.bodies import admit_json, as_utf8, read_form
from tensorgate.protocols.endpoints import Request, Response, no_route, sized
from tensorgate.protocols.server_events import event, event_response

MAX_JSON_BYTES = 64 * 2**20
"""Parsed JSON takes many times the memory of its text."""

UNARY = Via("V3", "REST", "Unary")
STREAM = Via("V3", "REST", "Stream")

_INPUT = "input"
_EVENT_STARTS = (b"data:", b"event:", b"id:", b"retry:", b":")


class HttpRequest(Tensor):
    """The body as UINT8, which is how a Python node gets it, with the rest of the request beside it."""

    path: str
    headers: Mapping[str, str]
    """Names are in lower case."""

    def __new__(cls, name: str, body: Buffer, path: str, headers: Mapping[str, str]) -> Self:
        self = super().__new__(cls, name, np.frombuffer(body, np.uint8))
        self.path, self.headers = path, headers
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return HttpRequest, (self.name, bytes(self), self.path, self.headers)

    def addressed_to(self, stream: str) -> Self:
        self._name = stream
        return self

    @cached_property
    def json(self) -> dict[str, Any] | None:
        """The parsed body, if it is sent as JSON."""
        if "application/json" not in self.headers.get("content-type", "").lower():
            return None
        if self.nbytes > MAX_JSON_BYTES:
            raise TooLarge(f"the JSON has {self.nbytes} bytes; the limit is {MAX_JSON_BYTES}, so send a form")
        admit_json(self.data)
        try:
            document = orjson.loads(as_utf8(self.data))
        except ValueError as error:
            raise InvalidArgument(f"the body is not valid JSON: {error}") from None
        if not isinstance(document, dict):
            raise InvalidArgument("the body must be a JSON object")
        return document

    @cached_property
    def form(self) -> dict[str, bytes] | None:
        """The fields and files of a multipart body. Of two with one name, the last counts."""
        parts = read_form(self.headers.get("content-type", ""), self.data)
        return None if parts is None else dict(parts)

    def field(self, name: str) -> Any:
        """A value of the JSON, or the text in a form."""
        if self.json is not None:
            return self.json.get(name, "")
        return (self.form or {}).get(name, b"").decode(errors="replace")


async def execute(engine: ServerCore, request: Request, path: str) -> Response:
    headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in request.headers.items()}
    headers.pop("authorization", None)  # the key is the server's business, and a handler might log it
    payload = HttpRequest(_INPUT, request.body, path, headers)
    name, streams = await sized(len(request.body), _envelope, payload)
    request.call.via = STREAM if streams else UNARY
    outputs = _outputs(engine, name, payload, request.call, streams)
    if streams:
        return await event_response(outputs)
    first = None
    async with aclosing(outputs):
        async for output in outputs:
            first = output if first is None else first
    return Response(first or b"")


def _envelope(payload: HttpRequest) -> tuple[str, bool]:
    """The graph's name, and whether to stream. With no `model`, the path after /v3/ is the name."""
    name = payload.field("model")
    streams = payload.field("stream") == "true" if payload.json is None else payload.json.get("stream")
    if not isinstance(name, str):
        raise InvalidArgument(f"'model' is {brief(name)}; expected the name of a graph")
    if not isinstance(streams, bool | None):
        raise InvalidArgument(f"'stream' is {brief(streams)}; expected true or false")
    if not (name := name or payload.path[len("/v3/") :]):
        raise InvalidArgument("the request names no graph; give 'model', or put the name in the path")
    return name, bool(streams)


async def _outputs(
    engine: ServerCore, name: str, payload: HttpRequest, call: Call, streams: bool
) -> AsyncGenerator[bytes]:
    try:
        graph = await engine.lease_when_loaded(name, None, call)
    except NotFound as error:
        if name in engine.catalog.entries:
            raise
        raise no_route("POST", payload.path, f", and no graph takes it: {error}") from None
    with graph:
        if not graph.description.sessions:
            raise no_route("POST", payload.path, f"; {wrong_task(name, graph.description)}")
        inputs = list(graph.description.signature().inputs)
        if len(inputs) != 1 and _INPUT not in inputs:
            raise InvalidArgument(
                f"graph {name!r} takes no HTTP requests; send tensors to /v2/models/NAME/infer"
            )
        stream = _INPUT if _INPUT in inputs else inputs[0]

        async def messages() -> AsyncGenerator[Message]:
            yield Message({stream: payload.addressed_to(stream)}, 0)

        answered = streams
        async with aclosing(graph.session(messages())) as answers:
            async for answer in answers:
                if isinstance(answer, Error):
                    raise answer
                [array] = answer.tensors.values()
                data = b"".join(array.flat) if array.dtype == BYTES else array.tobytes()
                answered = True
                yield _framed(data) if streams else data
        if not answered:
            raise InvalidArgument("the graph ended without producing an output")


def _framed(data: bytes) -> bytes:
    """A node may frame its own events, as OVMS's do."""
    return data if data.startswith(_EVENT_STARTS) and data.endswith((b"\n\n", b"\r\n\r\n")) else event(data)
