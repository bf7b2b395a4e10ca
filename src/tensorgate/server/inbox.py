"""Gathers the bytes of a request into a body or into gRPC messages, copying each byte once."""

import asyncio
import struct
import sys
from collections import deque
from collections.abc import Callable
from time import monotonic

import numpy as np

from tensorgate.core.headroom import headroom
from tensorgate.core.tensors import Buffer
from tensorgate.errors import Aborted, Error, InvalidArgument, Overloaded, TooLarge

PREFIX = struct.Struct(">BI")
"""Whether a gRPC message is compressed, and its size."""
SMALL_BYTES = 16 * 1024

_ALIGNMENT = 16
_ALWAYS_ADMITTED_BYTES = 1024
"""So that health checks pass."""
_READ_BYTES = 2**18
_TRUST = 64
"""Room is reserved for an announced size only up to this multiple of what has really come."""
_MESSAGE_COST = 128
"""What a message takes beyond its bytes, which matters if there is a flood of empty ones."""


class Budget:
    """A limit on the bytes that all of a server's clients hold together."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.held = 0

    def check_reply(self, size: int) -> None:
        if size > SMALL_BYTES and self.held >= self.limit:
            raise Overloaded(
                f"the call ran, but replies that clients have not read hold the limit of {self.limit} bytes"
            )


class Inbox:
    """What has arrived of one request. A connection calls `feed` and `end`, and one reader waits for them.

    Its bytes count against the budget until `close`. What follows a failure is dropped.
    """

    waited_until = 0.0
    """When its reader last stopped waiting for the client."""

    def __init__(self, budget: Budget, on_wait: Callable[[], None], size: int | None = None) -> None:
        """`on_wait` is called when the reader needs more bytes. `size` is the one announced, if any."""
        self._budget = budget
        self._on_wait = on_wait
        self._size = size
        self._limit = sys.maxsize
        self._buffer: Buffer = b""
        self._filled = self._held = 0
        self.ended = self._closed = False
        self._error: Exception | None = None
        self._waiter: asyncio.Future[None] | None = None

    @property
    def is_awaited(self) -> bool:
        """Whether the reader waits for the rest of something that the client has begun."""
        return self._waiter is not None

    def feed(self, data: Buffer) -> bool:
        """Returns whether the client should go on sending."""
        if self.admit(len(data)):
            try:
                self._append(data)
            except (Error, MemoryError) as error:
                self._fail(error)
        return True

    def end(self) -> None:
        self.ended = True
        if self._waiter:
            self._wake()

    async def read(self, limit: int) -> Buffer:
        """The whole body."""
        while not self.ended or self._error or self._filled > limit:
            await self._wait(limit, "body")
        return self._take()

    def hold(self, size: int) -> None:
        budget = self._budget
        if self._held + size > _ALWAYS_ADMITTED_BYTES and size > 0:
            if budget.held + size > budget.limit:
                raise Overloaded(f"requests in progress hold the limit of {budget.limit} bytes; retry later")
            if self._filled + size > len(self._buffer):
                headroom.take(min(size, _READ_BYTES))  # more than one read is in memory already
            elif self._filled % _READ_BYTES + size >= _READ_BYTES:
                headroom.fill(_READ_BYTES)
        budget.held += size
        self._held += size

    def admit(self, size: int) -> bool:
        """Like `hold`, but a refusal goes to the reader."""
        try:
            if not self._closed:
                self.hold(size)
        except Error as error:
            self._fail(error)
        return not self._closed

    def close(self) -> None:
        """Free everything, and drop whatever else arrives."""
        self._budget.held -= self._held
        self._held, self._buffer, self._error, self._closed = 0, b"", None, True
        del self._on_wait  # it refers back to us
        if self._waiter:
            self._wake()

    def _append(self, data: Buffer) -> None:
        start, size = self._filled, self._size
        self._filled = end = start + len(data)
        if (size or end) > self._limit:
            self._closed = True
            self._wake()
        elif not start and end <= SMALL_BYTES and (size is None or size == end):
            self._buffer = bytes(data)
        elif data:
            if end > len(self._buffer):
                room = min(size, _TRUST * end) if size else 2 * end
                if room > SMALL_BYTES:
                    headroom.take(size or room)  # all that is announced, so that a refusal comes at once
                padding = -room % _ALIGNMENT  # tensors come last, and an aligned one needs no second copy
                grown = np.empty(padding + room, np.uint8).data[padding:]
                grown[:start] = self._buffer[:start]
                self._buffer = grown
            self._buffer[start:end] = data  # type: ignore[index]

    def _take(self) -> Buffer:
        whole, size = self._buffer, self._filled
        self._buffer, self._filled, self._size = b"", 0, None
        return whole if isinstance(whole, bytes) else whole[:size].toreadonly()

    async def _wait(self, limit: int, noun: str) -> None:
        """Wait for news, unless there is a reason to stop reading."""
        self._limit = limit
        if (size := self._size or self._filled) > limit:
            raise TooLarge(
                f"the {noun} has {size} bytes{'' if self._size else ' or more'}; the limit is {limit}"
            )
        if self._closed:
            raise self._error or Aborted("the call has ended")
        self._waiter = asyncio.get_running_loop().create_future()
        try:
            self._on_wait()
            await self._waiter
        finally:
            self._waiter, self.waited_until = None, monotonic()

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def _fail(self, error: Exception) -> None:
        self._error, self._closed = error.with_traceback(None), True
        self._buffer = b""  # at once, or the other requests of this turn would be refused too
        self._wake()


class Messages(Inbox):
    """The messages of a gRPC call, each with whether it is compressed."""

    def __init__(self, budget: Budget, on_wait: Callable[[], None]) -> None:
        Inbox.__init__(self, budget, on_wait)
        self._prefix = b""
        self._compressed = self._unary = False
        self._whole: deque[tuple[bool, Buffer]] = deque()

    @property
    def is_awaited(self) -> bool:
        return self._waiter is not None and bool(self._unary or self._prefix or self._size)

    def feed(self, data: Buffer) -> bool:
        size, start = len(data), self._filled
        if self._closed:
            return True
        try:
            self.hold(size)
            if start + size < len(self._buffer):  # the middle of a large message
                self._buffer[start : start + size] = data  # type: ignore[index]
                self._filled += size
            elif (
                self._size is None
                and not self._prefix
                and PREFIX.size <= size <= SMALL_BYTES
                and PREFIX.unpack_from(data) == (0, size - PREFIX.size)
            ):
                self._add(b"" + data[PREFIX.size :], False)  # quicker than `bytes`
            else:
                self._cut(data)
        except (Error, MemoryError) as error:
            self._fail(error)
        return not self._whole

    async def next(self, limit: int) -> tuple[bool, Buffer] | None:
        """None after the last. A stream's message leaves the budget here, for its handler's own window."""
        while not self._whole:
            if self.ended and not self._error and (self._size or 0) <= limit:
                if self._prefix or self._size:
                    got, expected = len(self._prefix) or self._filled, self._size or PREFIX.size
                    raise InvalidArgument(
                        f"the request ends inside a gRPC frame, after {got} of {expected} bytes"
                    )
                return None
            await self._wait(limit, "message")
        found = self._whole.popleft()
        if (size := len(found[1])) > limit:
            raise TooLarge(f"the message has {size} bytes; the limit is {limit}")
        if not self._unary:
            self.hold(-size - PREFIX.size - _MESSAGE_COST)
        return found

    async def only(self, limit: int) -> tuple[bool, Buffer]:
        """The message of a unary call."""
        whole = self._whole
        is_clean = self.ended and not (self._error or self._prefix or self._size)
        if is_clean and len(whole) == 1 and len(whole[0][1]) <= limit:
            return whole.pop()
        self._unary = True
        if (found := await self.next(limit)) is None:
            raise InvalidArgument("a unary call takes one message, and none came")
        if await self.next(limit):
            raise InvalidArgument("a unary call takes one message, and more came")
        return found

    def close(self) -> None:
        self._whole.clear()
        Inbox.close(self)

    def _cut(self, data: Buffer) -> None:
        while data and not self._closed:
            if self._size is None:
                missing = PREFIX.size - len(self._prefix)
                self._prefix, data = self._prefix + data[:missing], data[missing:]
                if len(self._prefix) < PREFIX.size:
                    return
                (flag, size), self._prefix = PREFIX.unpack(self._prefix), b""
                if flag > 1:
                    raise InvalidArgument(f"a gRPC frame begins with the flag {flag}; expected 0 or 1")
                self._compressed, self._size = flag == 1, size
            missing = self._size - self._filled
            self._append(data[:missing])
            if len(data) >= missing and not self._closed:
                self._add(self._take(), self._compressed)
            data = data[missing:]

    def _add(self, message: Buffer, compressed: bool) -> None:
        self._held += _MESSAGE_COST
        self._budget.held += _MESSAGE_COST
        self._whole.append((compressed, message))
        if self._waiter:
            self._wake()
