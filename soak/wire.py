"""HTTP/1.1 with as little work as possible, since the load shares its cores with the server."""

import asyncio
import re
import socket
import struct
from time import monotonic
from typing import Self, cast

from soak.ledger import PATIENCE_S, Refused

HOST = "127.0.0.1"

_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.IGNORECASE)


def head(path: str, *headers: str) -> bytes:
    """The start of a POST, with `%d` for the length of its body."""
    return "\r\n".join(
        [f"POST {path} HTTP/1.1", f"host: {HOST}", *headers, "content-length: %d\r\n\r\n"]
    ).encode()


class Connection(asyncio.Protocol):
    """One request at a time."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._reply: asyncio.Future[bytes] | None = None
        self._received = b""
        self._asked = 0.0

    @classmethod
    async def open(cls, port: int) -> Self:
        return (await asyncio.get_running_loop().create_connection(cls, HOST, port))[1]

    def ask(self, request: bytes) -> "asyncio.Future[bytes]":
        """The body of a 200 reply. What `request` lacks may follow through `transport`."""
        self._reply, self._asked = self._loop.create_future(), monotonic()
        if self.transport.is_closing():
            self._reply.set_exception(ConnectionError("the server had closed the connection"))
        else:
            self.transport.write(request)
        return self._reply

    def close(self) -> None:
        self.transport.abort()

    def reset(self) -> None:
        """End with a TCP reset, as when a client's host goes down."""
        linger = struct.pack("ii", 1, 0)
        self.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
        self.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast("asyncio.Transport", transport)
        self._check_patience()

    def connection_lost(self, error: Exception | None) -> None:
        self._timer.cancel()
        self._settle(ConnectionError(f"the connection ended ({error})"))

    def data_received(self, data: bytes) -> None:
        self._received = data = self._received + data
        if (end := data.find(b"\r\n\r\n")) < 0:
            return
        length = _LENGTH.search(data, 0, end)
        body = data[end + 4 :]
        if length and len(body) < int(length[1]):
            return
        self._received = b""
        if not length or len(body) > int(length[1]):
            self._settle(ValueError(f"not one whole reply: {data[:200]!r}"))
        else:
            status = int(data[9:12])
            self._settle(body if status == 200 else Refused(status, body[:300].decode(errors="replace")))

    def _settle(self, outcome: bytes | Exception) -> None:
        reply, self._reply = self._reply, None
        if reply is None or reply.done():
            return
        if isinstance(outcome, bytes):
            reply.set_result(outcome)
        else:
            reply.set_exception(outcome)

    def _check_patience(self) -> None:
        """One slow timer for each connection costs less than one for each request."""
        self._timer = self._loop.call_later(PATIENCE_S / 4, self._check_patience)
        if self._reply and monotonic() - self._asked > PATIENCE_S:
            self._settle(TimeoutError(f"nothing came within {PATIENCE_S:g} s"))
            self.close()
