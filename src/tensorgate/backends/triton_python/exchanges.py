"""Carries the responses to one request from a model's threads to whoever waits for them."""

import asyncio
import logging
import threading
from abc import ABC, abstractmethod
from collections import deque
from contextlib import suppress
from queue import SimpleQueue
from time import monotonic

from tensorgate.backends.triton_python.host import TritonModelException
from tensorgate.backends.triton_python.responses import InferenceResponse, for_client
from tensorgate.backends.triton_python.tensors import to_send
from tensorgate.core.servable import FAILED, FINAL, Call, Parameter
from tensorgate.core.tensors import Tensors, size_in_bytes
from tensorgate.errors import Aborted, Error, Overloaded

log = logging.getLogger(__name__)

BUFFER_BYTES = 16 * 2**20
"""Of responses to one request that wait for their reader. Beyond it, `send` blocks."""
RESPONSE_BYTES = 1024
"""What each counts for, besides its tensors."""
SMALL_BYTES = 16 * 1024
READER_WAIT_S = 10.0
"""If none is read for this long meanwhile, the request is cancelled, since it may hold up all others."""

Item = tuple[Tensors, dict[str, Parameter] | None]
"""A response's outputs, and its `Call.reply`."""


class Exchange(ABC):
    """One request, from its arrival until its last response. Any thread may call any method."""

    __slots__ = ("call", "closed", "inputs")

    def __init__(self, inputs: Tensors, call: Call) -> None:
        self.inputs = inputs
        self.call = call
        self.closed = False
        """Whether the model has said all that it may."""

    @property
    def cancelled(self) -> bool:
        call = self.call
        return call.abandoned or (call.deadline is not None and call.deadline <= monotonic())

    @abstractmethod
    def send(self, response: InferenceResponse | None, final: bool) -> None: ...

    @abstractmethod
    def fail(self, error: Error) -> None:
        """End it, unless it has ended."""

    @abstractmethod
    def executed(self) -> None:
        """`execute` has returned, although the model's other threads may go on."""


class Idle(Exchange):
    """Stands for a slot whose sequence has no request just now. Nobody waits for what the model says."""

    def __init__(self, inputs: Tensors) -> None:
        super().__init__(inputs, Call())

    def send(self, response: InferenceResponse | None, final: bool) -> None:
        pass

    def fail(self, error: Error) -> None:
        pass

    def executed(self) -> None:
        pass


class Single(Exchange):
    """For a model that gives one response to each request."""

    __slots__ = ("_answered", "_deferred", "outcome")

    def __init__(self, inputs: Tensors, call: Call) -> None:
        super().__init__(inputs, call)
        self.outcome: SimpleQueue[Tensors | Error] = SimpleQueue()
        """Only the first counts."""
        self._answered = self._deferred = False

    def send(self, response: InferenceResponse | None, final: bool) -> None:
        if self.closed or self._answered == (response is not None):
            raise TritonModelException(
                "a model that is not decoupled gives exactly one response to each request; "
                "to give more or none, set model_transaction_policy { decoupled: true }"
            )
        if response is not None:
            error = response._error
            outcome = for_client(error) if error else to_send(response._tensors)
            self._answered, self.call.reply = True, response._parameters
            self.outcome.put(outcome)
        self.closed = final

    def fail(self, error: Error) -> None:
        self.closed = True
        self.outcome.put(error)

    def executed(self) -> None:
        self._deferred = not self._answered
        self.interrupt()

    def interrupt(self) -> None:
        """A run ends only when the model's thread is free, so that one which is stuck is still seen."""
        if self._deferred and self.call.abandoned:
            self.outcome.put(Aborted("nobody waits for this call any more"))


class Stream(Exchange):
    """For a decoupled model. It is made and read on one event loop."""

    def __init__(self, inputs: Tensors, call: Call) -> None:
        super().__init__(inputs, call)
        self.returned = threading.Event()
        self._loop = asyncio.get_running_loop()
        self._room = threading.Condition()
        self._items: deque[tuple[Item | Error, int]] = deque()
        self._bytes = 0
        self._reader: asyncio.Future[None] | None = None
        self._ended = False
        """Whether the reader is to get nothing more. The model may not know that yet."""

    @property
    def cancelled(self) -> bool:
        return (self._ended and not self.closed) or super().cancelled

    def send(self, response: InferenceResponse | None, final: bool) -> None:
        if self.closed:
            raise TritonModelException("this request has had its final response, so it can have no more")
        item, size = (None, 0) if response is None else self._item(response, final)
        with self._room:
            while size and self._bytes >= BUFFER_BYTES and not self._ended:
                if not self._room.wait(READER_WAIT_S):
                    log.warning("a request was cancelled, since its client had stopped reading")
                    self._put(Overloaded(f"no response was read for {READER_WAIT_S:g} s"), 0, True)
            self._put(item, size, final or isinstance(item, Error))
            self.closed = final

    def fail(self, error: Error) -> None:
        with self._room:
            self._put(error, 0, True)
            self.closed = True

    def executed(self) -> None:
        self.returned.set()

    async def take(self) -> Item | None:
        """The next response, or None at the end. Raises the error that has ended the request."""
        while True:
            with self._room:
                if self._items:
                    item, size = self._items.popleft()
                    if self._bytes >= BUFFER_BYTES:
                        self._room.notify_all()
                    self._bytes -= size
                    if isinstance(item, Error):
                        raise item
                    follows = bool(self._items) and not isinstance(self._items[0][0], Error)
                    self.call.more_ready = follows and size <= SMALL_BYTES
                    return item
                if self._ended:
                    return None
                self._reader = reader = self._loop.create_future()
            await reader

    def leave(self) -> None:
        """The reader has gone."""
        with self._room:
            self._ended = True
            self._items.clear()
            self._room.notify_all()

    def _item(self, response: InferenceResponse, final: bool) -> tuple[Item | Error, int]:
        if error := response._error:
            if final or not self.call.survives_errors:
                return for_client(error), 0
            return ({}, {FAILED: error.message()}), RESPONSE_BYTES + len(error.message())
        outputs, reply = to_send(response._tensors), response._parameters
        item = outputs, {**(reply or {}), FINAL: True} if final else reply
        return item, RESPONSE_BYTES + size_in_bytes(outputs)

    def _put(self, item: Item | Error | None, size: int, last: bool) -> None:
        if self._ended:
            return
        if item is not None:
            self._items.append((item, size))
            self._bytes += size
        self._ended = last
        if reader := self._reader:
            self._reader = None
            with suppress(RuntimeError):  # its loop has closed
                self._loop.call_soon_threadsafe(_wake, reader)


def _wake(reader: asyncio.Future[None]) -> None:
    if not reader.done():
        reader.set_result(None)
