"""What HTTP/1.1 and HTTP/2 share: running a connection's calls, writing, time limits and closing."""

import asyncio
import fcntl
import logging
import sys
import termios
from collections import OrderedDict, deque
from collections.abc import Coroutine, Mapping
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, cast

from tensorgate.config.server import ConnectionLimits
from tensorgate.core.tensors import Buffer
from tensorgate.protocols.endpoints import Response
from tensorgate.server.grpc import GrpcBinding
from tensorgate.server.inbox import SMALL_BYTES, Budget, Inbox
from tensorgate.server.rest import RestBinding

log = logging.getLogger(__name__)

PROGRESS_BYTES = 16 * 1024
"""A client that moves less than this in the time allowed counts as stalled."""

_BURST_BYTES = 64 * 1024
_READ_BYTES = 2**18
_CALLS_AT_ONCE = 256
_DEADLINE_GRACE_S = 0.01
"""A handler that watches the deadline itself can say more about what was late."""


@dataclass(slots=True)
class Service:
    """What the connections of one port share."""

    rest: RestBinding
    grpc: GrpcBinding
    limits: ConnectionLimits
    received: Budget
    unread: Budget
    only_grpc: bool = False
    connections: set["Connection"] = field(default_factory=set)
    buffer: memoryview = field(default_factory=lambda: memoryview(bytearray(_READ_BYTES)))
    """Each read is dealt with before the next, so one is enough."""
    date: bytes = b""
    draining: bool = False
    to_flush: list["Connection"] = field(default_factory=list)

    def flush(self) -> None:
        """Write the small replies of one turn of the loop."""
        due, self.to_flush = self.to_flush, []
        for connection in due:
            connection.flush()

    def must_drop(self, stalled_s: float) -> bool:
        """Whether a reply that has not been read for so long must make room for others."""
        return stalled_s > self.limits.stall_s and self.unread.held > self.unread.limit / 2


class Exchange:
    """One request and its reply. It waits in its connection's line, and then `answer` runs in a task."""

    inbox: Inbox

    def __init__(self, connection: "Connection") -> None:
        self.connection = connection
        self._timer: asyncio.TimerHandle | None = None
        self._burst = 0
        self._begun = self._cancelled = self._invited = False

    def answer(self) -> Coroutine[Any, Any, None]:
        raise NotImplementedError

    def send_piece(self, piece: bytes | None) -> None:
        """Continue a streamed response, or with None end it."""
        raise NotImplementedError

    def abort(self) -> None:
        """Show the client that no whole reply will come."""
        raise NotImplementedError

    async def run(self) -> None:
        try:
            if not self._cancelled:
                self._begun = True
                await self.answer()
        except BaseException as error:
            if not isinstance(error, asyncio.CancelledError | GeneratorExit):
                log.exception("a reply was cut short")
            self._cancelled = True
            self.abort()
        finally:
            if self._timer:
                self._timer.cancel()
            self.inbox.close()
            self.connection.finished(self)

    def cancel_at(self, deadline: float) -> None:
        delay = min(deadline - monotonic(), 10**8) + _DEADLINE_GRACE_S
        self._timer = asyncio.get_running_loop().call_later(delay, self.cancel)

    def expects_continue(self, headers: Mapping[bytes, bytes]) -> bool:
        """True once, if the client waits to be asked for the body."""
        invited, self._invited = self._invited, True
        return not invited and headers.get(b"expect", b"").lower() == b"100-continue"

    def cancel(self) -> None:
        """A call that has begun keeps its place in the connection's limit until it has really ended."""
        if self.connection.waiting.pop(self, False):
            self.inbox.close()
        elif self._begun and not self._cancelled and (task := self.connection.working.get(self)):
            task.cancel()  # before its first step, that would skip the clean-up in `run`
        self._cancelled = True

    async def stream(self, response: Response, has_body: bool) -> None:
        """Send the pieces of a response whose head has gone."""
        if not isinstance(response.body, bytes):
            async with aclosing(response.body) as pieces:
                while has_body and (piece := await anext(pieces, None)) is not None:
                    self.send_piece(piece)
                    await self.drain(len(piece))
            if has_body:
                self.send_piece(None)

    async def drain(self, size: int) -> None:
        """After sending `size` bytes of a stream, wait until the client can take more."""
        self._burst += size + 256
        if self._burst > _BURST_BYTES:  # a source that never waits would keep the loop to itself
            self._burst = 0
            await asyncio.sleep(0)
        await self.connection.writable.wait()


class StallTimer:
    """Counts how long something has been waited for with too little progress."""

    _seconds, _mark = 0.0, 0

    def spent(self, step: float, waiting: bool, progress: int, least: int = PROGRESS_BYTES) -> float:
        if waiting and abs(progress - self._mark) < least:
            self._seconds += step
        else:
            self._seconds, self._mark = 0.0, progress
        return self._seconds


class Connection(asyncio.BufferedProtocol):
    """One client's socket. A subclass parses what arrives into `waiting`, and puts its replies in `output`.

    While the client does not read, nothing is read from it and none of its calls is started. Time is counted
    in the port's sweeps, so a spell in which the event loop was blocked is not held against a client.
    """

    def __init__(self, service: Service, max_calls: int = 1) -> None:
        self.service = service
        self._max_calls = max_calls
        self.output: list[Buffer] = []
        self.waiting: OrderedDict[Exchange, bool] = OrderedDict()
        self.working: dict[Exchange, asyncio.Task[None]] = {}
        self.writable = asyncio.Event()
        self.writable.set()
        self.closing = False
        self.received = 0
        self._loop = asyncio.get_running_loop()
        self._unsent: deque[Buffer] = deque()
        self._batches: deque[tuple[int, int]] = deque()
        """For each flush that has not all gone, where it ends in the output, and the memory that it holds."""
        self._queued = self._written = self._answered = 0
        self._unread = self._in_batches = self._backlog = 0
        self._paused = self._due = self._lingers = self._shut = False
        self._reading = True
        self._idle, self._trickle, self._stall, self._linger = (StallTimer() for _ in range(4))

    def receive(self, data: memoryview) -> None:
        raise NotImplementedError

    def retire(self) -> None:
        """Finish the calls that have been accepted, and then close."""
        raise NotImplementedError

    def is_awaiting(self) -> bool:
        """Whether the client owes the rest of a request."""
        return any(exchange.inbox.is_awaited for exchange in self.working)

    def time_out(self) -> None:
        """End the requests that the client owes."""
        for exchange in self.working:
            if exchange.inbox.is_awaited:
                exchange.abort()

    def backlog_bytes(self) -> int:
        """Of replies that are not yet in `output`."""
        return 0

    def settle(self) -> bool:
        """Called after each round of work. Returns whether to go on reading."""
        return True

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.service.connections.add(self)
        # TLS would encrypt a write of any size in one go, and hide it in a buffer that we cannot count.
        self._write_bytes = _BURST_BYTES if transport.get_extra_info("ssl_object") else 2**20

    def get_buffer(self, sizehint: int) -> memoryview:
        return self.service.buffer

    def buffer_updated(self, nbytes: int) -> None:
        self.take(self.service.buffer[:nbytes])
        if nbytes == _READ_BYTES and self._reading and not (self._shut or self.transport.is_closing()):
            self._reading = False  # or the loop would read on, up to 32 times, before anyone else's turn
            self.transport.pause_reading()
            self.wake()

    def take(self, data: memoryview) -> None:
        self.received += len(data)
        if not self.closing:
            self._due = True
            self.receive(data)
            self._advance()

    def pause_writing(self) -> None:
        self._paused = True
        self.writable.clear()
        self.wake()

    def resume_writing(self) -> None:
        self._paused = False
        self.wake()

    def eof_received(self) -> None:
        self.flush()
        self._shut = True
        self.abandon()

    def connection_lost(self, exc: Exception | None) -> None:
        self.service.connections.discard(self)
        self.abandon()
        self._forget_output()

    def finished(self, exchange: Exchange) -> None:
        del self.working[exchange]
        self._answered += 1
        if self.waiting:
            self.wake()

    def wake(self) -> None:
        """Have everything that this turn of the loop produces leave in one write."""
        if not self._due:
            self._due = True
            self._loop.call_soon(self._advance)

    def abandon(self) -> None:
        """Cancel every call, and take no more."""
        self.closing = True
        for exchange in [*self.waiting, *self.working]:
            exchange.cancel()

    def close(self, linger: bool) -> None:
        """Close after the output. With `linger`, discard input for a while, or TCP would reset it all."""
        self.closing, self._lingers = True, linger
        for exchange in list(self.waiting):
            exchange.cancel()
        self.wake()

    def abort(self) -> None:
        self.transport.abort()
        self.abandon()
        self._forget_output()

    def flush(self) -> None:
        output, transport = self.output, self.transport
        if self._shut or transport.is_closing():
            output.clear()
            return
        size, backlog = sum(map(len, output)), self.backlog_bytes()
        if size <= _BURST_BYTES and not (backlog or self._unread or self._paused):
            transport.write(b"".join(output))
            output.clear()
            self._queued = self._written = self._written + size
            if not transport.get_write_buffer_size():  # as is usual, so there is nothing to count
                return
            self._batches.append((self._queued, size))
            self._in_batches, size = size, 0
        if size:  # views of a reply keep all of it alive, also those that have just left a backlog
            self._queued += size
            self._batches.append((self._queued, weight := max(size, self._backlog - backlog)))
            self._in_batches += weight
        if self._paused or self._unsent or size > self._write_bytes:
            self._unsent += output
            self._write_unsent()
        elif size:
            self._write(output, size)
        output.clear()
        sent, self._backlog = self._written - transport.get_write_buffer_size(), backlog
        while self._batches and self._batches[0][0] <= sent:
            self._in_batches -= self._batches.popleft()[1]
        self.service.unread.held += backlog + self._in_batches - self._unread
        self._unread = backlog + self._in_batches

    def flush_reply(self, size: int) -> None:
        """A large reply must be counted now. Small ones cost less written together, after their burst."""
        if size > SMALL_BYTES:
            self.flush()
        else:
            if not (due := self.service.to_flush):
                self._loop.call_soon(self.service.flush)
            due.append(self)

    def sweep(self, step: float) -> None:
        """Apply the time limits. `step` seconds have passed since the last call."""
        limits = self.service.limits
        if self._unread:
            self.flush()
        undelivered = self._undelivered() if self._unread or self._shut else 0
        sent, answered = self._written - undelivered, self._answered * PROGRESS_BYTES
        is_owed = self._reading and self.is_awaiting()
        stalled_s = self._stall.spent(step, self._in_batches > _BURST_BYTES, sent)
        idle_s = self._idle.spent(step, not self.working, sent + answered)
        if self.service.must_drop(stalled_s) or idle_s > limits.idle_s + limits.trickle_s:
            self.abort()
        elif self._shut:
            if self._linger.spent(step, not undelivered, self.received, 1) > step:
                self.abort()
        elif idle_s > limits.idle_s:
            self.retire()
        elif self._trickle.spent(step, is_owed, self.received + answered) > limits.trickle_s:
            self.time_out()

    def _advance(self) -> None:
        if self._unsent:
            self.flush()
        waiting, working, room = self.waiting, self.working, _CALLS_AT_ONCE
        while waiting and room and len(working) < self._max_calls and not self._paused:
            exchange, room = waiting.popitem(last=False)[0], room - 1
            working[exchange] = self._loop.create_task(exchange.run())
        wants_input = self.settle()
        self._due = False
        if self.output or self._unread:
            self.flush()
        if self._shut or self.transport.is_closing():
            return
        if not room:
            self.wake()
        if not (self._paused or self.writable.is_set()):
            self.writable.set()
        if self._reading != (self.closing or (wants_input and not self._paused)):
            self._reading = not self._reading
            (self.transport.resume_reading if self._reading else self.transport.pause_reading)()
        if self.closing and not self._unsent:
            self._shut = True
            if not self._lingers:
                self.transport.close()
            elif self.transport.can_write_eof():
                self.transport.write_eof()

    def _write_unsent(self) -> None:
        unsent = self._unsent
        while unsent and not (self._paused or self.transport.is_closing()):
            parts, room = [], self._write_bytes
            while unsent and room:
                if len(part := unsent.popleft()) > room:
                    unsent.appendleft(memoryview(part)[room:])
                    part = memoryview(part)[:room]
                parts.append(part)
                room -= len(part)
            self._write(parts, self._write_bytes - room)

    def _write(self, parts: list[Buffer], size: int) -> None:
        self._written += size
        if size <= _BURST_BYTES:
            self.transport.write(b"".join(parts))
        else:
            self.transport.writelines(parts)

    def _undelivered(self) -> int:
        """What was written and has not reached the client. Only Linux tells how much of that it holds."""
        size = self.transport.get_write_buffer_size()
        with suppress(OSError, TypeError, ValueError):
            queue = fcntl.ioctl(self.transport.get_extra_info("socket"), termios.TIOCOUTQ, bytes(4))
            size += int.from_bytes(queue, sys.byteorder)
        return size

    def _forget_output(self) -> None:
        self._shut = True
        self._unsent.clear()
        self.service.unread.held -= self._unread
        self._unread = 0
