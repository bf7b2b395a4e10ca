"""Hands an HTTP request to the graph that it names, and sends back what the graph emits."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from tensorgate.core.servable import Call, Message, Via
from tensorgate.core.tensors import BYTES
from tensorgate.engine import ServerCore
from tensorgate.errors import Error, InvalidArgument, brief
from tensorgate.protocols.endpoints import Request, Response, sized
from tensorgate.protocols.graphs.payload import HttpRequest
from tensorgate.protocols.server_events import event, event_response

UNARY = Via("V3", "REST", "Unary")
STREAM = Via("V3", "REST", "Stream")

_INPUT = "input"
_EVENT_STARTS = (b"data:", b"event:", b"id:", b"retry:", b":")


async def execute(engine: ServerCore, request: Request, path: str) -> Response:
    # The key is the server's business, and a handler might log what it is given.
    headers = {
        name.decode("latin-1"): value.decode("latin-1")
        for name, value in request.headers.items()
        if name != b"authorization"
    }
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
    if (document := payload.json) is not None:
        name, streams = document.get("model", ""), document.get("stream")
        if not isinstance(name, str):
            raise InvalidArgument(f"'model' is {brief(name)}; expected the name of a graph")
        if not isinstance(streams, bool | None):
            raise InvalidArgument(f"'stream' is {brief(streams)}; expected true or false")
    else:
        form = payload.form or {}
        name, streams = form.get("model", b"").decode(errors="replace"), form.get("stream") == b"true"
    if not (name := name or payload.path[len("/v3/") :]):
        raise InvalidArgument("the request names no graph; give 'model', or put the name in the path")
    return name, bool(streams)


async def _outputs(
    engine: ServerCore, name: str, payload: HttpRequest, call: Call, streams: bool
) -> AsyncGenerator[bytes]:
    with await engine.lease_when_loaded(name, None, call) as graph:
        inputs = list(graph.description.signature().inputs) if graph.description.sessions else []
        if len(inputs) != 1 and _INPUT not in inputs:
            raise InvalidArgument(
                f"{name!r} is not a graph that takes HTTP requests; send tensors to /v2/models/NAME/infer"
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
