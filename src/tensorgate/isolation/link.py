"""Calls and streams, in both directions, between two processes. Each end serves the methods of one object.

A dotted name reaches a method of one of that object's attributes.
Arguments, results and items are any picklable values. An argument of `stream` may also be an async iterator,
whose items follow as the other end takes them. Cancelling a call, or closing a stream, cancels it there too.
A large array is read some time after it is passed, so do not change it afterwards.
"""

import asyncio
import itertools
import socket
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator
from contextlib import aclosing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any

from tensorgate.errors import DeadlineExceeded, Overloaded, Unavailable
from tensorgate.isolation import values
from tensorgate.isolation.frames import Frame, Frames

WINDOW = 8
"""How many items a stream's maker may be ahead of its reader."""
MAX_BACKLOG_BYTES = 2**30
"""New calls are refused while this much waits to be sent."""

_CALL, _ITEM, _RESULT, _FAILURE, _MORE, _CANCEL, _NOTE = range(7)
_NOTHING = values.dump(None)

Reply = tuple[int, Any]


@dataclass(frozen=True, slots=True)
class _Feed:
    """Takes the place of an argument that is an async iterator."""

    number: int


@dataclass(slots=True)
class _Work:
    """Something that this end is doing for the other."""

    loop: asyncio.AbstractEventLoop
    room: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(0))
    task: asyncio.Task[None] | None = None

    def widen(self) -> None:
        for _ in range(WINDOW // 2):
            self.room.release()

    def cancel(self) -> None:
        if self.task:
            self.task.cancel()


class Link:
    """Safe to use from any thread and any event loop. The methods of `target` run on `loop`."""

    def __init__(self, connection: socket.socket, side: int, loop: asyncio.AbstractEventLoop) -> None:
        """`side` is 0 at one end and 1 at the other."""
        self.target: object = None
        self._frames = Frames(connection)
        self.loop = loop
        self._numbers = itertools.count(side, 2)
        self._lock = threading.Lock()
        self._callers: dict[int, Callable[[Reply], object]] = {}
        self._work: dict[int, _Work] = {}
        self.broken: str | None = None
        """Why calls fail, once they do."""

    async def call(self, method: str, *arguments: Any) -> Any:
        """The result of a coroutine method."""
        loop = asyncio.get_running_loop()
        replies: asyncio.Queue[Reply] = asyncio.Queue()
        with self._expecting(number := next(self._numbers), partial(_soon, loop, replies.put_nowait)):
            self._open(number, method, arguments)
            return _value(await replies.get())

    def call_blocking(self, method: str, *arguments: Any, deadline: float | None = None) -> Any:
        replies: SimpleQueue[Reply] = SimpleQueue()
        with self._expecting(number := next(self._numbers), replies.put):
            self._open(number, method, arguments)
            try:
                reply = replies.get(timeout=None if deadline is None else max(0, deadline - monotonic()))
            except Empty:
                raise DeadlineExceeded("the deadline passed before the model answered") from None
            return _value(reply)

    async def stream(self, method: str, *arguments: Any) -> AsyncGenerator[Any]:
        """The items of an async generator method."""
        feeds: list[_Work] = []

        def stand_in(argument: Any) -> Any:
            if not isinstance(argument, AsyncIterator):
                return argument
            self._work[number := next(self._numbers)] = work = _Work(asyncio.get_running_loop())
            self._start(number, work, partial(self._give, number, work, argument))
            feeds.append(work)
            return _Feed(number)

        number = next(self._numbers)
        try:
            begin = partial(self._open, number, method, tuple(map(stand_in, arguments)))
            async with aclosing(self._take(number, begin)) as items:
                async for item in items:
                    yield item
        finally:
            for work in feeds:
                work.cancel()
            if feeds:  # their owner may close them as soon as this returns
                await asyncio.wait([work.task for work in feeds if work.task])

    def post(self, method: str, *arguments: Any) -> None:
        """Like `call`, for when nobody waits for the outcome."""
        self._send(_CALL, next(self._numbers), (method, arguments))

    def note(self, value: Any) -> None:
        """Pass a value to the other end's `on_note`. It is dropped if that end has long stopped reading."""
        if self._frames.backlog < MAX_BACKLOG_BYTES:
            self._send(_NOTE, 0, value)

    def listen(self, on_note: Callable[[Any], None]) -> None:
        """Receive, on this thread, until the connection ends. `on_note` must not wait for this link."""
        for frame in self._frames:
            self._receive(frame, on_note)
            del frame  # an idle link must not keep the last tensors mapped

    def flush(self, wait_s: float) -> None:
        self._frames.flush(wait_s)

    def end(self) -> None:
        """Makes `listen` return, at both ends."""
        self._frames.end()

    def fail(self, reason: str) -> None:
        """Fail every open call, and every later one, and stop working for the other end."""
        with self._lock:
            self.broken = reason
            callers, self._callers = self._callers, {}
        for deliver in callers.values():
            deliver((_FAILURE, Unavailable(reason)))
        for work in list(self._work.values()):
            _soon(work.loop, work.cancel)

    def _send(self, kind: int, number: int, value: Any = None) -> None:
        self._frames.send(Frame(kind, number, _NOTHING if value is None else values.dump(value)))

    def _open(self, number: int, method: str, arguments: tuple[Any, ...]) -> None:
        if self._frames.backlog > MAX_BACKLOG_BYTES:
            raise Overloaded(f"over {MAX_BACKLOG_BYTES} bytes are waiting for a model's process; retry later")
        self._send(_CALL, number, (method, arguments))

    @contextmanager
    def _expecting(self, number: int, deliver: Callable[[Reply], object]) -> Iterator[None]:
        with self._lock:
            if self.broken:
                raise Unavailable(self.broken)
            self._callers[number] = deliver
        try:
            yield
        finally:
            with self._lock:
                unanswered = self._callers.pop(number, None)
            if unanswered:
                self._send(_CANCEL, number)

    async def _take(self, number: int, begin: Callable[[], None] = lambda: None) -> AsyncGenerator[Any]:
        replies: asyncio.Queue[Reply] = asyncio.Queue()
        with self._expecting(number, partial(_soon, asyncio.get_running_loop(), replies.put_nowait)):
            begin()
            self._send(_MORE, number)
            for taken in itertools.count():
                if taken % (WINDOW // 2) == 0:
                    self._send(_MORE, number)
                kind, item = await replies.get()
                if kind != _ITEM:
                    _value((kind, item))
                    return
                yield item

    async def _give(self, number: int, work: _Work, items: AsyncIterator[Any]) -> None:
        await work.room.acquire()
        async for item in items:
            self._send(_ITEM, number, item)
            await work.room.acquire()

    def _receive(self, frame: Frame, on_note: Callable[[Any], None]) -> None:
        kind, number, parts = frame
        if kind == _CALL:
            self._work[number] = new = _Work(self.loop)
            _soon(self.loop, self._start, number, new, partial(self._serve, number, new, parts))
        elif kind in (_MORE, _CANCEL):
            if work := self._work.get(number):
                _soon(work.loop, work.widen if kind == _MORE else work.cancel)
        elif kind == _NOTE:
            on_note(values.load(parts))
        else:
            with self._lock:
                deliver = self._callers.get(number) if kind == _ITEM else self._callers.pop(number, None)
            if deliver:
                try:
                    reply = kind, values.load(parts)
                except Exception as error:
                    reply = _FAILURE, error
                deliver(reply)

    def _start(self, number: int, work: _Work, run: Callable[[], Awaitable[Any]]) -> None:
        async def answer() -> None:
            try:
                self._send(_RESULT, number, await run())
            except asyncio.CancelledError:
                self._send(_FAILURE, number, Unavailable("the call was cancelled"))
                raise
            except (Exception, SystemExit) as error:
                self._send(_FAILURE, number, error)

        work.task = work.loop.create_task(answer())
        work.task.add_done_callback(lambda _: self._work.pop(number))

    async def _serve(self, number: int, work: _Work, parts: list[memoryview]) -> Any:
        method, sent = values.load(parts)
        arguments = [self._take(value.number) if isinstance(value, _Feed) else value for value in sent]
        outcome = attrgetter(method)(self.target)(*arguments)
        if not isinstance(outcome, AsyncGenerator):
            return await outcome
        async with aclosing(outcome):
            return await self._give(number, work, outcome)


def _value(reply: Reply) -> Any:
    kind, value = reply
    if kind == _FAILURE:
        raise value
    return value


def _soon(loop: asyncio.AbstractEventLoop, function: Callable[..., object], *arguments: Any) -> None:
    with suppress(RuntimeError):  # that loop has closed
        loop.call_soon_threadsafe(function, *arguments)
