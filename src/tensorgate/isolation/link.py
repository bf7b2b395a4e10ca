"""Calls and streams as frames on one connection, and the channel that does so within a host."""

import asyncio
import itertools
import socket
import threading
from abc import abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator
from contextlib import aclosing, contextmanager, suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from tensorgate.errors import Overloaded, ProcessLost, Unavailable
from tensorgate.isolation.channel import A, Channel, Dispatcher, dump, load, name_of
from tensorgate.isolation.frames import Frame, FrameSocket

WINDOW = 8
"""How many items a stream's producer may be ahead of its reader."""
SMALL_ITEM_BYTES = 4096
SMALL_ITEMS_AS_ONE = 8
"""So many count as one item in a two-way stream, which would otherwise mostly wait for its window."""
MAX_BACKLOG_BYTES = 2**30
"""New calls are refused while this much waits to be sent."""

_CALL, _ITEM, _RESULT, _FAILURE, _CREDIT, _CANCEL, _NOTE, _UNCOUNTED_ITEM = range(8)
_NOTHING = dump(None)

_Reply = tuple[int, Any]


class _Handler:
    """A call that this end is answering, or a stream that it is producing."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.credit = asyncio.Semaphore(0)
        self.task: asyncio.Task[None] | None = None

    def add_credit(self) -> None:
        for _ in range(WINDOW // 2):
            self.credit.release()

    def cancel(self) -> None:
        if self.task:
            self.task.cancel()


class FramedChannel(Channel, Dispatcher):
    """A channel in both directions: each end may call the objects that the other serves.

    The methods of this end's objects run on `loop`. Each call has frames of its own, so none waits for
    another's answer, or shares its fate. A subclass carries the frames, and gives `_receive` what arrives.
    """

    def __init__(self, side: int, loop: asyncio.AbstractEventLoop) -> None:
        """`side` is 0 at one end and 1 at the other, so that they number their calls differently."""
        super().__init__()
        self.loop = loop
        self._numbers = itertools.count(side, 2)
        self._lock = threading.Lock()
        self._callers: dict[int, Callable[[_Reply], object]] = {}
        self._handlers: dict[int, _Handler] = {}

    @property
    @abstractmethod
    def backlog(self) -> int:
        """The bytes that wait to be sent."""

    @abstractmethod
    def _write(self, frame: Frame) -> None:
        """Send it in order, from any thread, without blocking."""

    def _write_soon(self, frame: Frame) -> None:
        """Likewise from an event loop that is about to get a turn, so it may wait for others of this one."""
        self._write(frame)

    @property
    def open_calls(self) -> int:
        """The calls and streams of this end that the other has yet to finish."""
        return len(self._callers)

    def post(self, method: Callable[[Any, *A], Awaitable[object]], *arguments: *A) -> None:
        """Like `call`, for when nobody waits for the outcome."""
        self._send(_CALL, next(self._numbers), (name_of(method), arguments, None))

    def note(self, value: Any) -> None:
        """Pass a value to the other end's `on_note`. It is dropped if that end has long stopped reading."""
        if self.backlog < MAX_BACKLOG_BYTES:
            self._send(_NOTE, 0, value)

    def fail(self, reason: str) -> None:
        """Fail every open call, and every later one, and stop working for the other end."""
        with self._lock:
            self.broken = reason
            callers, self._callers = self._callers, {}
        for deliver in callers.values():
            deliver((_FAILURE, ProcessLost(reason)))
        for handler in list(self._handlers.values()):
            _soon(handler.loop, handler.cancel)

    async def _call(self, method: str, arguments: tuple[Any, ...]) -> Any:
        loop = asyncio.get_running_loop()
        reply: asyncio.Future[_Reply] = loop.create_future()
        with self._expecting(number := next(self._numbers), partial(_soon, loop, _settle, reply)):
            self._open(number, method, arguments, soon=True)
            return _value(*await reply)

    def _call_blocking(self, method: str, arguments: tuple[Any, ...], wait_s: float | None) -> Any:
        replies: SimpleQueue[_Reply] = SimpleQueue()
        with self._expecting(number := next(self._numbers), replies.put), suppress(Empty):
            self._open(number, method, arguments)
            return _value(*replies.get(timeout=wait_s))
        raise TimeoutError

    async def _stream(
        self, method: str, arguments: tuple[Any, ...], feed: AsyncIterator[Any] | None
    ) -> AsyncGenerator[Any]:
        number, feed_number, feeder = next(self._numbers), None, None
        if feed is not None:
            self._handlers[feed_number := next(self._numbers)] = feeder = _Handler(asyncio.get_running_loop())
            self._start(feed_number, feeder, partial(self._produce, feed_number, feeder, feed, True))
        try:
            begin = partial(self._open, number, method, arguments, feed_number)
            async with aclosing(self._consume(number, begin)) as items:
                async for item in items:
                    yield item
        finally:
            if feeder and feeder.task:
                feeder.cancel()
                await asyncio.wait([feeder.task])  # the feed's owner may close it as soon as this returns

    def _send(self, kind: int, number: int, value: Any = None, soon: bool = False) -> None:
        frame = Frame(kind, number, _NOTHING if value is None else dump(value))
        (self._write_soon if soon else self._write)(frame)

    def _open(
        self,
        number: int,
        method: str,
        arguments: tuple[Any, ...],
        feed: int | None = None,
        soon: bool = False,
    ) -> None:
        if self.backlog > MAX_BACKLOG_BYTES:
            raise Overloaded(f"over {MAX_BACKLOG_BYTES} bytes are waiting for a model's process; retry later")
        self._send(_CALL, number, (method, arguments, feed), soon)

    @contextmanager
    def _expecting(self, number: int, deliver: Callable[[_Reply], object]) -> Iterator[None]:
        with self._lock:
            if self.broken:
                raise ProcessLost(self.broken)
            self._callers[number] = deliver
        try:
            yield
        finally:
            with self._lock:
                unanswered = self._callers.pop(number, None)
            if unanswered:
                self._send(_CANCEL, number)

    async def _consume(self, number: int, begin: Callable[[], None] = lambda: None) -> AsyncGenerator[Any]:
        replies: asyncio.Queue[_Reply] = asyncio.Queue()
        with self._expecting(number, partial(_soon, asyncio.get_running_loop(), replies.put_nowait)):
            begin()
            self._send(_CREDIT, number, soon=True)
            for taken in itertools.count():
                if taken % (WINDOW // 2) == 0:
                    self._send(_CREDIT, number, soon=True)
                while (reply := await replies.get())[0] == _UNCOUNTED_ITEM:
                    yield reply[1]
                if reply[0] == _RESULT:
                    return
                yield _value(*reply)

    async def _produce(
        self, number: int, handler: _Handler, items: AsyncIterator[Any], two_way: bool
    ) -> None:
        """A one-way stream's items leave at once, since users' code may block the loop between them."""
        await handler.credit.acquire()
        uncounted = 0
        async for item in items:
            frame = Frame(_UNCOUNTED_ITEM, number, dump(item))
            if (
                two_way
                and frame.size < SMALL_ITEM_BYTES
                and (uncounted := uncounted + 1) % SMALL_ITEMS_AS_ONE
            ):
                self._write_soon(frame)
                continue
            (self._write_soon if two_way else self._write)(frame._replace(kind=_ITEM))
            await handler.credit.acquire()

    def _receive(self, frame: Frame, on_note: Callable[[Any], None]) -> None:
        kind, number, parts = frame
        if kind == _CALL:
            self._handlers[number] = new = _Handler(self.loop)
            _soon(self.loop, self._start, number, new, partial(self._answer, number, new, parts))
        elif kind in (_CREDIT, _CANCEL):
            if handler := self._handlers.get(number):
                _soon(handler.loop, handler.add_credit if kind == _CREDIT else handler.cancel)
        elif kind == _NOTE:
            on_note(load(parts))
        else:
            with self._lock:
                is_last = kind in (_RESULT, _FAILURE)
                deliver = self._callers.pop(number, None) if is_last else self._callers.get(number)
            if deliver:
                try:
                    reply = kind, load(parts)
                except Exception as error:
                    reply = _FAILURE, error
                deliver(reply)

    def _start(self, number: int, handler: _Handler, run: Callable[[], Awaitable[Any]]) -> None:
        async def finish() -> None:
            try:
                self._send(_RESULT, number, await run(), soon=True)
            except asyncio.CancelledError:
                self._send(_FAILURE, number, Unavailable("the call was cancelled"))
                raise
            except (Exception, SystemExit) as error:
                self._send(_FAILURE, number, error)

        handler.task = handler.loop.create_task(finish())
        handler.task.add_done_callback(lambda _: self._handlers.pop(number))

    async def _answer(self, number: int, handler: _Handler, parts: list[memoryview]) -> Any:
        method, arguments, feed = load(parts)
        outcome = self.dispatch(method, arguments if feed is None else (*arguments, self._consume(feed)))
        if not isinstance(outcome, AsyncGenerator):
            return await outcome
        async with aclosing(outcome):
            return await self._produce(number, handler, outcome, feed is not None)


class Link(FramedChannel):
    """A channel over a Unix socket. One thread must be in `listen` for anything to arrive."""

    def __init__(self, connection: socket.socket, side: int, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(side, loop)
        self.frames = FrameSocket(connection)
        self._releasing: asyncio.AbstractEventLoop | None = None

    @property
    def backlog(self) -> int:
        return self.frames.backlog

    def listen(self, on_note: Callable[[Any], None]) -> None:
        """Receive, on this thread, until the connection ends. `on_note` must not wait for this link."""
        for frame in self.frames:
            self._receive(frame, on_note)
            del frame  # an idle link must not keep the last tensors mapped

    def _write(self, frame: Frame) -> None:
        self.frames.send(frame)

    def _write_soon(self, frame: Frame) -> None:
        """Each write wakes a thread at the other end, which costs as much as a small call."""
        self.frames.send(frame, hold=True)
        if self._releasing is not (loop := asyncio.get_running_loop()):
            self._releasing = loop
            loop.call_soon(self._release)

    def _release(self) -> None:
        self._releasing = None
        self.frames.release()


def _value(kind: int, value: Any) -> Any:
    if kind == _FAILURE:
        raise value
    return value


def _settle(future: asyncio.Future[_Reply], reply: _Reply) -> None:
    if not future.done():
        future.set_result(reply)


def _soon(loop: asyncio.AbstractEventLoop, function: Callable[..., object], *arguments: Any) -> None:
    with suppress(RuntimeError):  # that loop has closed
        loop.call_soon_threadsafe(function, *arguments)
