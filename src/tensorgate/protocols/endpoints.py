"""What a protocol offers the server: REST routes and gRPC methods, with bytes in and bytes out."""

import asyncio
import io
import sys
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from enum import Enum, auto
from typing import Any, NamedTuple, TypeVar

import msgspec
import numpy as np
import orjson
from google.protobuf.message import DecodeError

from tensorgate.config.server import Api
from tensorgate.core import footprint
from tensorgate.core.headroom import headroom
from tensorgate.core.protos import wire
from tensorgate.core.servable import Call
from tensorgate.core.tensors import Buffer
from tensorgate.errors import Error, InvalidArgument, NotFound, brief, encodable
from tensorgate.protocols.failures import http_status

T = TypeVar("T")

LARGE_BYTES = 256 * 1024
"""Work on more data than this leaves the event loop, unless it only takes views."""
OPEN_BYTES = 64 * 1024
"""The most that a call which needs no key may send."""
_SMALL_MESSAGE_BYTES = 4096
NEEDS_ADMIN_KEY = (
    "other hosts can reach this server, so this call needs an admin key; start it with --admin-key-file"
)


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
    """The named groups of the route's pattern that matched, percent-decoded, and any "query" as it came."""
    headers: Mapping[bytes, bytes]
    """Names are in lower case."""
    body: Buffer
    """Already decompressed."""
    call: Call

    @property
    def content_type(self) -> str:
        """With its parameters, such as a form's boundary. Empty if there is none."""
        return self.headers.get(b"content-type", b"").decode("latin-1")


class Response(NamedTuple):
    body: bytes | AsyncGenerator[bytes] = b""
    """A generator's pieces are sent as they come. It is closed when the client leaves."""
    status: int = 200
    headers: Sequence[tuple[bytes, bytes]] = ((b"content-type", b"application/json"),)


def json_response(document: Any, status: int = 200) -> Response:
    return Response(orjson.dumps(admitted(document)), status)


def admitted(document: T) -> T:
    """The document, once it is known that orjson or msgspec will get the memory to write it.

    They write less than the document already holds, but reserve far more, which matters under `ulimit`.
    """
    if footprint.addressable_bytes() == sys.maxsize:
        return document
    values, text_size, pending = 0, 0, list[Any]([document])
    while pending:
        values += 1
        if isinstance(value := pending.pop(), str | bytes):
            text_size += len(value)
        elif isinstance(value, dict):
            pending += (*value, *value.values())
        elif isinstance(value, list | tuple):
            pending += value
        elif isinstance(value, np.ndarray):
            text_size += 4 * value.size
        elif isinstance(value, msgspec.Struct):
            pending += msgspec.structs.astuple(value)
        elif is_dataclass(value):
            pending += (getattr(value, field.name) for field in fields(value))
    if (size := json_reservation(values, text_size)) > LARGE_BYTES:  # a probe is answered whatever is left
        headroom.take(0, size)
    return document


def json_reservation(values: int, text_size: int) -> int:
    """orjson sets aside 256 bytes for each item of a list and 8 for each of a string, and may double that."""
    return 512 * values + 16 * text_size


def error_response(error: Error) -> Response:
    status = http_status(error)
    return Response(status=status) if status == 204 else json_response({"error": encodable(error)}, status)


def no_route(method: str, path: str, more: str = "") -> NotFound:
    return NotFound(f"there is no route {method[:20]} {brief(path)}{more or '; /openapi.json lists them'}")


@dataclass(frozen=True, slots=True)
class Route:
    method: str
    pattern: str
    """A regular expression for the whole path, before percent-decoding. The first that matches wins."""
    handler: Callable[[Request], Coroutine[Any, Any, Response]]
    access: Access = Access.USE
    on_error: Callable[[Error], Response] = error_response
    api: Api | None = None
    """Its group. A call with none is restricted with every group, or if it is open, with `health`."""
    catch_all: bool = False
    """It takes whatever paths are left, so that its pattern matches is no sign that a path exists."""


MODEL_NAME = r"(?P<name>[^/]+(?:/[^/]+)??)"
"""A hub model is named `org/name`, and not every client escapes the slash."""

Parts = Sequence[Buffer]
"""A message in pieces, so that large tensors are copied only once, into the frame."""
StreamHandler = Callable[[AsyncIterator[Buffer], Call], AsyncGenerator[Parts]]


@dataclass(frozen=True, slots=True)
class UnaryMethod:
    path: str
    """`/package.Service/Method`."""
    handler: Callable[[Buffer, Call], Coroutine[Any, Any, Parts]]
    access: Access = Access.USE
    api: Api | None = None


@dataclass(frozen=True, slots=True)
class StreamMethod:
    """Any method with a stream on either side."""

    path: str
    handler: StreamHandler
    access: Access = Access.USE
    api: Api | None = None
    variants: Sequence[tuple[bytes, StreamHandler]] = ()
    """The name of a header, and the handler for calls in which that is `true`."""

    def handler_for(self, headers: Mapping[bytes, bytes]) -> StreamHandler:
        return next((each for name, each in self.variants if headers.get(name) == b"true"), self.handler)


Method = UnaryMethod | StreamMethod


class Endpoints(NamedTuple):
    routes: Sequence[Route] = ()
    methods: Sequence[Method] = ()
    schemas: Sequence[str] = ()
    """The compiled `.proto` files that describe the methods, for reflection."""


def parse_message(kind: Any, data: Buffer) -> Any:
    try:
        if len(data) <= _SMALL_MESSAGE_BYTES:
            return kind.FromString(data)
        most = wire.MAX_GROWTH * len(data)
        with headroom.claim(most if headroom.is_ample(most) else wire.parsed_size(kind.DESCRIPTOR, data)):
            return kind.FromString(data)
    except DecodeError:
        raise InvalidArgument(f"the message is not a valid {kind.DESCRIPTOR.full_name}") from None


async def sized(size: int, work: Callable[..., T], *arguments: Any) -> T:
    """Do `work` here if `size` bytes is little, and on a thread if not."""
    if size <= LARGE_BYTES:
        return work(*arguments)
    return await asyncio.to_thread(claiming, work, *arguments)


def claiming(work: Callable[..., T], *arguments: Any) -> T:
    """Do `work`, and meanwhile keep others from the memory that it asks the headroom for."""
    with headroom.claim():
        return work(*arguments)


def joined(parts: Parts) -> bytes:
    if (size := sum(map(len, parts))) <= LARGE_BYTES:
        return b"".join(parts)
    with headroom.claim(size):
        return b"".join(parts)


def gathered(pieces: Iterable[Buffer]) -> bytes:
    """Like `joined`, for pieces that are made one at a time, and so need not all be held beside the whole."""
    text = io.BytesIO()
    for piece in pieces:
        headroom.take(len(piece), text.tell() // 8)  # it grows by an eighth
        text.write(piece)
    return text.getvalue()
