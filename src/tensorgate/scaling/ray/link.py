"""The channel between a front and a replica, over TCP, and how the two come to trust each other.

A front listens, and sends an `Invitation` to its replicas through Ray. Each then connects twice. One
connection carries the frames. The other stays idle, so that the kernels' keepalive probes tell when the other
host is gone, however busy either process is, and however much waits to be sent.
"""

import asyncio
import logging
import os
import secrets
import socket
import ssl
import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np

from tensorgate.errors import ConfigError
from tensorgate.isolation.channel import LARGE_BYTES
from tensorgate.isolation.frames import Frame
from tensorgate.isolation.link import FramedChannel

log = logging.getLogger(__name__)

SILENCE_S = 10
"""A host that answers no probe for this long has been cut off."""
GREETING_S = 30.0
"""For a new connection to show its key."""
MAX_STRANGERS = 256
"""Connections that have yet to show a key. One more ends the oldest."""
KEY_BYTES = 32
_PAIR_BYTES = 16
_CHUNK_BYTES = 2**20
_PROBE_S = 2
_HEADER = struct.Struct("!BQQI")
"""The kind, the number, the size of the first part, and how many more parts follow, each after its size."""
_SIZE = struct.Struct("!Q")

_Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class Invitation(NamedTuple):
    """Where a front listens. Frames are pickles, so each end checks the other's key first."""

    host: str
    port: int
    replica_key: bytes
    front_key: bytes


class TcpLink(FramedChannel):
    """A channel to another host. Make it on the loop that is to `run` it.

    Frames that are sent while that loop is busy leave together, in one write.
    """

    def __init__(self, side: int, idle: _Connection, busy: _Connection) -> None:
        super().__init__(side, asyncio.get_running_loop())
        self.peer: str = busy[1].get_extra_info("peername")[0]
        self._idle, (self._reader, self._writer) = idle, busy
        self._outbox: list[Frame] = []
        self._outbox_lock = threading.Lock()
        self._filled = asyncio.Event()
        self._backlog = 0
        _keep_alive(idle[1])

    @property
    def backlog(self) -> int:
        return self._backlog

    async def run(self, on_note: Callable[[Any], None]) -> None:
        """Carry frames until either connection ends. Then all calls fail, in both directions."""
        jobs = self._read_frames(on_note), self._write_frames(), self._idle[0].read(1)
        tasks: list[asyncio.Task[Any]] = [asyncio.create_task(job) for job in jobs]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self.close()
            for task in tasks:
                task.cancel()
            for outcome in await asyncio.gather(*tasks, return_exceptions=True):
                if isinstance(outcome, Exception) and not isinstance(outcome, OSError | EOFError):
                    log.error("the connection with %s failed", self.peer, exc_info=outcome)

    def close(self) -> None:
        """Call it on its loop."""
        self.fail(f"the connection with {self.peer} has ended")
        self._outbox = []
        self._writer.transport.abort()
        self._idle[1].transport.abort()

    def _write(self, frame: Frame) -> None:
        with self._outbox_lock:
            if self.broken:
                return
            self._outbox.append(frame)
            self._backlog += frame.size
            first = len(self._outbox) == 1
        if first:
            self.loop.call_soon_threadsafe(self._filled.set)

    async def _write_frames(self) -> None:
        while True:
            await self._filled.wait()
            self._filled.clear()
            await self._empty_outbox()

    async def _empty_outbox(self) -> None:
        with self._outbox_lock:
            frames, self._outbox = self._outbox, []
        for chunk in _chunks(frames):
            if self._writer.is_closing():
                raise ConnectionResetError
            self._writer.write(chunk)
            await self._writer.drain()
        with self._outbox_lock:
            self._backlog -= sum(frame.size for frame in frames)

    async def _read_frames(self, on_note: Callable[[Any], None]) -> None:
        while True:
            self._receive(await self._read_frame(), on_note)

    async def _read_frame(self) -> Frame:
        kind, number, size, more = _HEADER.unpack(await self._reader.readexactly(_HEADER.size))
        parts = [await self._read_part(size)]
        for _ in range(more):
            parts.append(await self._read_part(*_SIZE.unpack(await self._reader.readexactly(_SIZE.size))))
        return Frame(kind, number, parts)

    async def _read_part(self, size: int) -> memoryview:
        """A large part becomes an array's memory, so it is aligned and writable."""
        if size < LARGE_BYTES:
            return memoryview(await self._reader.readexactly(size))
        part, filled = np.empty(size, np.uint8).data, 0
        while filled < size:
            if not (chunk := await self._reader.read(size - filled)):
                raise EOFError
            part[filled : filled + len(chunk)] = chunk
            filled += len(chunk)
        return part


class Listener:
    """A front's port for its replicas. Use it on one loop."""

    def __init__(self, host: str, port: int = 0) -> None:
        self._tls = _tls(ssl.PROTOCOL_TLS_SERVER)
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            self._socket = socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)
        except OSError as error:
            raise ConfigError(f"cannot listen for replicas on {host}, port {port}: {error}") from None
        self._socket.setblocking(False)
        self._invited: dict[bytes, tuple[bytes, Callable[[TcpLink], None]]] = {}
        self._greetings: dict[asyncio.Task[None], None] = {}
        self._halves: dict[bytes, _Connection] = {}

    async def run(self) -> None:
        """Take connections until it is cancelled, and then close the port."""
        with self._socket:
            while True:
                try:
                    connection, _ = await asyncio.get_running_loop().sock_accept(self._socket)
                except OSError as error:  # such as too many open files
                    log.warning("cannot take a replica's connection: %s", error)
                    await asyncio.sleep(1)
                    continue
                if len(self._greetings) >= MAX_STRANGERS:
                    del self._greetings[oldest := next(iter(self._greetings))]
                    oldest.cancel()
                self._greetings[greeting := asyncio.create_task(self._greet(connection))] = None
                greeting.add_done_callback(lambda done: self._greetings.pop(done, None))

    @contextmanager
    def inviting(self, on_link: Callable[[TcpLink], None]) -> Iterator[Invitation]:
        """An invitation that any number of replicas may take up, for as long as the block lasts."""
        host, port, *_ = self._socket.getsockname()
        invitation = Invitation(host, port, secrets.token_bytes(KEY_BYTES), secrets.token_bytes(KEY_BYTES))
        self._invited[invitation.replica_key] = invitation.front_key, on_link
        try:
            yield invitation
        finally:
            del self._invited[invitation.replica_key]

    async def _greet(self, connection: socket.socket) -> None:
        loop, reader = asyncio.get_running_loop(), asyncio.StreamReader(_CHUNK_BYTES)
        protocol = asyncio.StreamReaderProtocol(reader)
        with ExitStack() as unlinked, suppress(OSError, EOFError):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            async with asyncio.timeout(GREETING_S):
                transport, _ = await loop.connect_accepted_socket(lambda: protocol, connection, ssl=self._tls)
                unlinked.callback(transport.abort)
                key, pair = await reader.readexactly(KEY_BYTES), await reader.readexactly(_PAIR_BYTES)
            if key not in self._invited:
                return
            front_key, on_link = self._invited[key]
            writer = asyncio.StreamWriter(transport, protocol, reader, loop)
            writer.write(front_key)
            if idle := self._halves.pop(pair, None):
                on_link(TcpLink(0, idle, (reader, writer)))
            else:
                self._halves[pair] = reader, writer
                loop.call_later(GREETING_S, self._drop_half, pair)
            unlinked.pop_all()

    def _drop_half(self, pair: bytes) -> None:
        if half := self._halves.pop(pair, None):
            half[1].transport.abort()


async def dial(invitation: Invitation) -> TcpLink:
    """Take up an invitation, or raise `OSError`."""
    pair, tls, connections = secrets.token_bytes(_PAIR_BYTES), _tls(ssl.PROTOCOL_TLS_CLIENT), []
    with ExitStack() as on_failure:
        async with asyncio.timeout(GREETING_S):
            for _ in range(2):
                reader, writer = await asyncio.open_connection(
                    invitation.host, invitation.port, ssl=tls, limit=_CHUNK_BYTES
                )
                on_failure.callback(writer.transport.abort)
                writer.write(invitation.replica_key + pair)
                try:
                    key = await reader.readexactly(KEY_BYTES)
                except EOFError:
                    raise ConnectionError("the front refused the connection") from None
                if not secrets.compare_digest(key, invitation.front_key):
                    raise ConnectionError("another program has the front's port")
                connections.append((reader, writer))
        link = TcpLink(1, *connections)
        on_failure.pop_all()
    return link


def _chunks(frames: list[Frame]) -> Iterator[bytearray | memoryview]:
    """The frames' bytes, with small parts joined and large ones cut up."""
    joined = bytearray()
    for kind, number, parts in frames:
        joined += _HEADER.pack(kind, number, parts[0].nbytes, len(parts) - 1)
        for place, part in enumerate(parts):
            if place:
                joined += _SIZE.pack(part.nbytes)
            if len(joined) + part.nbytes <= _CHUNK_BYTES:
                joined += part
                continue
            yield joined
            joined = bytearray()
            yield from (part[start : start + _CHUNK_BYTES] for start in range(0, part.nbytes, _CHUNK_BYTES))
    if joined:
        yield joined


def _keep_alive(writer: asyncio.StreamWriter) -> None:
    connection = writer.get_extra_info("socket")
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    idle = getattr(socket, "TCP_KEEPIDLE", None) or vars(socket)["TCP_KEEPALIVE"]  # macOS has the latter
    options = {idle: _PROBE_S, socket.TCP_KEEPINTVL: 1, socket.TCP_KEEPCNT: SILENCE_S - _PROBE_S}
    for option, value in options.items():
        connection.setsockopt(socket.IPPROTO_TCP, option, value)


def _tls(side: int) -> ssl.SSLContext | None:
    """Where Ray's own connections have TLS, these do too, with the same certificates at both ends."""
    if os.environ.get("RAY_USE_TLS", "0").lower() not in ("1", "true"):
        return None
    context = ssl.SSLContext(side)
    context.check_hostname = False  # the keys say which of the cluster's members it is
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_cert_chain(os.environ["RAY_TLS_SERVER_CERT"], os.environ["RAY_TLS_SERVER_KEY"])
    context.load_verify_locations(os.environ["RAY_TLS_CA_CERT"])
    return context
