"""What a protocol offers the server: REST routes and gRPC methods, with bytes in and bytes out."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple, TypeVar

import orjson
from google.protobuf.message import DecodeError

from tensorgate.core.servable import Call
from tensorgate.core.tensors import Buffer
from tensorgate.errors import Error, InvalidArgument
from tensorgate.protocols.failures import http_status

T = TypeVar("T")

LARGE_BYTES = 256 * 1024
"""Work on more data than this leaves the event loop, unless it only takes views."""
OPEN_BYTES = 64 * 1024
"""The most that a call which needs no key may send."""


class Access(Enum):
    """Which key a call needs."""

    OPEN = auto()
    USE = auto()
    GENERATE = auto()
    RELOAD = auto()
    """Needs the admin key once there is one. Until then any client may, as on the server that we replace."""
    ADMIN = auto()


class Request(NamedTuple):
    params: Mapping[str, str]
    """The named groups of the route's pattern that matched, percent-decoded."""
    headers: Mapping[bytes, bytes]
    """Names are in lower case."""
    body: Buffer
    """Already decompressed."""
    call: Call


class Response(NamedTuple):
    body: bytes | AsyncGenerator[bytes] = b""
    """A generator's pieces are sent as they come. It is closed when the client leaves."""
    status: int = 200
    headers: Sequence[tuple[bytes, bytes]] = ((b"content-type", b"application/json"),)


def json_response(document: Any, status: int = 200) -> Response:
    return Response(orjson.dumps(document), status)


def error_response(error: Error) -> Response:
    status = http_status(error)
    message = str(error).encode(errors="replace").decode()  # a file's name may not be Unicode
    return Response(status=status) if status == 204 else json_response({"error": message}, status)


@dataclass(frozen=True, slots=True)
class Route:
    method: str
    pattern: str
    """A regular expression for the whole path, before percent-decoding. The first that matches wins."""
    handler: Callable[[Request], Coroutine[Any, Any, Response]]
    access: Access = Access.USE
    on_error: Callable[[Error], Response] = error_response


MODEL_NAME = r"(?P<name>[^/]+(?:/[^/]+)??)"
"""A hub model is named `org/name`, and not every client escapes the slash."""

Parts = Sequence[Buffer]
"""A message in pieces, so that large tensors are copied only once, into the frame."""


@dataclass(frozen=True, slots=True)
class UnaryMethod:
    path: str
    """`/package.Service/Method`."""
    handler: Callable[[Buffer, Call], Coroutine[Any, Any, Parts]]
    access: Access = Access.USE


@dataclass(frozen=True, slots=True)
class StreamMethod:
    """Any method with a stream on either side."""

    path: str
    handler: Callable[[AsyncIterator[Buffer], Call], AsyncGenerator[Parts]]
    access: Access = Access.USE


Method = UnaryMethod | StreamMethod


class Endpoints(NamedTuple):
    routes: Sequence[Route] = ()
    methods: Sequence[Method] = ()
    schemas: Sequence[str] = ()
    """The compiled `.proto` files that describe the methods, for reflection."""


def parse_message(kind: Any, data: Buffer) -> Any:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise InvalidArgument(f"the message is not a valid {kind.DESCRIPTOR.full_name}") from None


async def sized(size: int, work: Callable[..., T], *arguments: Any) -> T:
    """Do `work` here if `size` bytes is little, and on a thread if not."""
    if size <= LARGE_BYTES:
        return work(*arguments)
    return await asyncio.to_thread(work, *arguments)
