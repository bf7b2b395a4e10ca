"""The real server's side of one connection, with toy handlers and no socket."""

import asyncio
import logging
from collections.abc import Iterable, Iterator
from itertools import cycle

from tensorgate.config.server import ConnectionLimits
from tensorgate.server.port import VersionDetector
from tests.support.toy_port import Toy

LIMITS = ConnectionLimits(streams=4, head_bytes=256, idle_s=3, trickle_s=1)

_loop = asyncio.new_event_loop()


class Wire(asyncio.Transport):
    def __init__(self, protocol: asyncio.BufferedProtocol) -> None:
        super().__init__()
        self.written = b""
        self.reading, self.is_open, self.is_writable = True, True, True
        self.set_protocol(protocol)
        protocol.connection_made(self)

    def deliver(self, data: bytes) -> None:
        self.protocol.get_buffer(-1)[: len(data)] = data
        self.protocol.buffer_updated(len(data))

    def set_protocol(self, protocol) -> None:
        self.protocol = protocol

    def write(self, data) -> None:
        assert self.is_writable
        self.written += data

    def get_write_buffer_size(self) -> int:
        return 0

    def pause_reading(self) -> None:
        self.reading = False

    def resume_reading(self) -> None:
        self.reading = True

    def can_write_eof(self) -> bool:
        return True

    def write_eof(self) -> None:
        self.is_writable = False

    def is_closing(self) -> bool:
        return not self.is_open

    def close(self) -> None:
        self.is_open = self.is_writable = False

    abort = close


class _Faults(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.ERROR)
        self.seen: list[object] = []

    def emit(self, record: logging.LogRecord) -> None:
        if "on purpose" not in str(record.exc_info):
            self.seen.append(self.format(record))


def cut(data: bytes, sizes: bytes) -> Iterator[bytes]:
    """Into pieces of these sizes in turn. A 0 stands for all the rest."""
    for size in cycle(sizes or b"\0"):
        if not data:
            return
        yield data[: size or None]
        data = data[size:] if size else b""


def converse(pieces: Iterable[bytes], ages: bool = False) -> bytes:
    """What the server writes. Raises if it fails, or keeps anything once the client has left.

    If it `ages`, a second passes after each piece.
    """

    async def settle(turns: int) -> None:
        for _ in range(turns):
            await asyncio.sleep(0)

    async def main() -> bytes:
        toy = Toy(LIMITS, received_bytes=2000, heavy=False)
        wire = Wire(VersionDetector(service := toy.service))
        for piece in pieces:
            if piece and wire.is_open and wire.reading:
                wire.deliver(piece)
            written = None
            while written != wire.written:
                written = wire.written
                await settle(5)
            if ages and wire.is_open:
                wire.protocol.sweep(1)
        wire.close()
        wire.protocol.connection_lost(None)
        toy.released.set()
        await settle(5)
        left = service.connections, wire.protocol.working, wire.protocol.waiting, len(asyncio.all_tasks()) - 1
        assert not any([*left, service.received.held, service.unread.held]), left
        return wire.written

    logging.root.addHandler(faults := _Faults())
    try:
        written = _loop.run_until_complete(main())
    finally:
        logging.root.removeHandler(faults)
    assert not faults.seen, faults.seen
    return written
