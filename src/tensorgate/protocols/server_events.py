"""Server-sent events, with failures in a form that a client can parse."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

import orjson

from tensorgate.errors import Error
from tensorgate.protocols.endpoints import Response, joined
from tensorgate.protocols.failures import disclose

_HEADERS = (
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
)


def event(data: bytes) -> bytes:
    """Any line ending inside `data` reaches the client as a newline, and cannot end the event."""
    lines = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return joined((b"data: ", lines.replace(b"\n", b"\ndata: "), b"\n\n"))


async def event_response(
    events: AsyncGenerator[bytes],
    on_error: Callable[[Error], bytes] = lambda error: event(orjson.dumps({"error": str(error)})),
) -> Response:
    """A failure before the first event gets its HTTP status. `on_error` makes a later one the last event."""
    body = _body(events, on_error)
    await anext(body)
    return Response(body, 200, _HEADERS)


async def _body(events: AsyncGenerator[bytes], on_error: Callable[[Error], bytes]) -> AsyncGenerator[bytes]:
    async with aclosing(events):
        piece = await anext(events, None)
        yield b""  # from here on, closing this generator closes the other
        try:
            while piece is not None:
                yield piece
                piece = await anext(events, None)
        except Exception as error:
            yield on_error(disclose(error))
