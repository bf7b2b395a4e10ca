"""Each worker listens on a socket of its own, and the kernel deals connections among those by a hash.

One socket for all would favour whichever worker wakes first.
"""

import asyncio
import socket
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace

from tensorgate.config.server import Listener
from tensorgate.errors import ConfigError

_MAX_DESCRIPTORS = 64
_CHUNK_BYTES = 2**16


def reserve(listener: Listener | None, until: ExitStack) -> Listener | None:
    """The listener with a real number for each port 0. Its ports stay ours while no worker listens."""
    return listener and replace(
        listener, addresses=tuple(_reserve(each, until) for each in listener.addresses)
    )


def _reserve(address: str, until: ExitStack) -> str:
    host, _, port = address.rpartition(":")
    try:
        family, kind, _, _, place = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)[0]
        reservation = until.enter_context(socket.socket(family, kind))
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        # Bound before it is shared, so that a port which has a listener is refused, not silently joined.
        reservation.bind(place)
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        ip, number = reservation.getsockname()[:2]
        # That misses a server like this one whose workers do not listen yet. This name does not.
        until.enter_context(socket.socket(socket.AF_UNIX)).bind(f"\0tensorgate {ip} {number}")
    except OSError as error:
        raise ConfigError(f"cannot listen on {address}: {error}") from None
    return f"{host}:{number}"


def deposit_listeners(descriptor: int, listening: Sequence[int]) -> None:
    """In a worker: put the sockets that it listens on in its `SpareSockets`."""
    with socket.socket(fileno=descriptor) as slot, suppress(ConnectionError):  # the parent is stopping
        socket.send_fds(slot, [b"\0"], listening)


class SpareSockets:
    """Keeps a worker's listening sockets open past its death, which would reset every connection in them."""

    def __init__(self) -> None:
        self._ours, self.slot = socket.socketpair()
        self._ours.setblocking(False)

    def rescue(self) -> list[socket.socket]:
        """Accept what waits in a dead worker's sockets, and close them, so that the others get the rest."""
        descriptors: list[int] = []
        with suppress(OSError):
            descriptors = socket.recv_fds(self._ours, 1, _MAX_DESCRIPTORS)[1]
        self.close()
        waiting = []
        for descriptor in descriptors:
            with socket.socket(fileno=descriptor) as listener, suppress(OSError):
                listener.setblocking(False)
                while True:
                    waiting.append(listener.accept()[0])
        return waiting

    def close(self) -> None:
        self._ours.close()
        self.slot.close()


async def relay(connection: socket.socket) -> None:
    """Join a rescued connection to a new one to the same port."""
    with suppress(OSError), ExitStack() as opened:
        place = opened.enter_context(connection).getsockname()[:2]
        from_worker, to_worker = await asyncio.open_connection(*place)
        opened.enter_context(closing(to_worker))
        from_client, to_client = await asyncio.open_connection(sock=connection.dup())
        opened.enter_context(closing(to_client))
        opened.callback(asyncio.create_task(_pump(from_client, to_worker)).cancel)
        await _pump(from_worker, to_client)


async def _pump(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
    with suppress(OSError):
        while (data := await source.read(_CHUNK_BYTES)) and not sink.is_closing():
            sink.write(data)
            await sink.drain()
    if not sink.is_closing():
        sink.write_eof()
