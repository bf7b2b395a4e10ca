"""A connection of the real server with no socket, on an event loop that turns only when told to."""

import asyncio

from tensorgate.server.port import Greeting


class Wire(asyncio.Transport):
    def __init__(self, service) -> None:
        super().__init__()
        self.written = bytearray()
        self.reading, self.closed, self.ended = True, False, False
        self.set_protocol(Greeting(service))
        self.protocol.connection_made(self)

    def deliver(self, data: bytes) -> None:
        self.protocol.get_buffer(-1)[: len(data)] = data
        self.protocol.buffer_updated(len(data))

    def set_protocol(self, protocol) -> None:
        self.protocol = protocol

    def write(self, data) -> None:
        assert (self.closed, self.ended) == (False, False)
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
        self.ended = True

    def is_closing(self) -> bool:
        return self.closed

    def close(self) -> None:
        self.closed = True

    abort = close
