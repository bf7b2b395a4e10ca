"""What the two HTTP clients share: a socket that opens on demand, and a pool that never makes a call wait."""

import asyncio
import ssl
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, cast

from tensorgate.cli.measuring.load import Done, Failure

MAX_REPLY_BYTES = 2**31
MAX_HEAD_BYTES = 2**18


@dataclass(frozen=True, slots=True)
class Address:
    host: str
    port: int
    tls: ssl.SSLContext | None


class Request(NamedTuple):
    """Encoded once, and sent many times."""

    head: bytes
    body: bytes


class Reply(NamedTuple):
    body: bytes
    json_length: int | None = None
    """Where binary tensors begin, in a REST reply that has them."""


class Connection(asyncio.Protocol):
    seats: ClassVar[int]
    """Calls that it carries at once."""

    def __init__(self, pool: "Pool") -> None:
        self._pool = pool
        self._transport: asyncio.Transport | None = None
        self.usable = True
        self._opening = asyncio.create_task(self._open(pool.address))

    def send(self, request: Request, done: Done) -> None:
        raise NotImplementedError

    def _opened(self) -> None:
        raise NotImplementedError

    def _read(self, data: bytes) -> None:
        """Raises ValueError for what breaks the protocol."""
        raise NotImplementedError

    def _take_calls(self) -> list[Done]:
        """Forget the calls that have not ended, and return them."""
        raise NotImplementedError

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._opened()

    def data_received(self, data: bytes) -> None:
        try:
            self._read(data)
        except ValueError as error:
            self.close(Failure("bad reply", str(error)))

    def connection_lost(self, error: Exception | None) -> None:
        self.close(Failure("connection lost", str(error or "the server closed it")))

    def close(self, why: Failure) -> None:
        self.usable = False
        self._pool.connections.discard(self)
        if self._transport:
            self._transport.abort()
        elif self._opening is not asyncio.current_task():
            self._opening.cancel()
        for done in self._take_calls():
            done(why)

    async def _open(self, address: Address) -> None:
        try:
            await asyncio.get_running_loop().create_connection(
                lambda: self, address.host, address.port, ssl=address.tls
            )
        except (OSError, UnicodeError) as error:
            self.close(Failure("cannot connect", str(error) or "the server hung up; does it speak TLS?"))


class Pool:
    def __init__(self, address: Address, connect: Callable[["Pool"], Connection]) -> None:
        self.address = address
        self.connections: set[Connection] = set()
        self.free: list[Connection] = []
        """A connection is here once for each call that it has room for."""
        self._connect = connect
        self._closed = False

    def send(self, request: Request, done: Done) -> None:
        while not self._closed:
            if not self.free:
                self.connections.add(fresh := self._connect(self))
                self.free += [fresh] * fresh.seats
            if (connection := self.free.pop()).usable:
                connection.send(request, done)
                return

    def close(self) -> None:
        self._closed = True
        for connection in list(self.connections):
            connection.close(Failure("cancelled", "the client closed the connection"))
