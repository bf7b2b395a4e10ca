"""Business logic scripting: a model's calls to the other models of its server."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import aclosing
from functools import partial
from typing import Any, NamedTuple, Self

from tensorgate.backends.triton_python.exchanges import RESPONSE_BYTES
from tensorgate.backends.triton_python.host import Host, TritonModelException
from tensorgate.backends.triton_python.responses import InferenceResponse, TritonError
from tensorgate.backends.triton_python.tensors import received
from tensorgate.core.scheduling.threads import promise
from tensorgate.core.servable import FINAL, Call, Leased, run_blocking
from tensorgate.core.tasks import TENSORS
from tensorgate.core.tensors import Tensors, size_in_bytes
from tensorgate.errors import Aborted, Error

MAX_DEPTH = 32
"""Of calls within calls."""
BUFFER_BYTES = 64 * 2**20
"""Of one stream's responses that wait to be read, and again of those kept for reading it a second time."""


class Request(NamedTuple):
    model: str
    version: int | None
    inputs: Tensors
    call: Call

    def lease(self) -> Leased:
        if self.call.caller and self.call.caller.depth > MAX_DEPTH:
            raise Aborted(f"models have called each other {MAX_DEPTH} deep, which is the limit")
        return Host.current.lease(self.model, self.version, self.call)

    def response(self, outputs: Tensors) -> InferenceResponse:
        parameters = {key: value for key, value in (self.call.reply or {}).items() if key != FINAL}
        return InferenceResponse(received(outputs), None, parameters)


def execute_blocking(request: Request) -> InferenceResponse:
    request.call.blocking = True
    return run_blocking(execute(request))


async def execute(request: Request) -> InferenceResponse:
    try:
        with request.lease() as model:
            return request.response(await model.infer(request.inputs))
    except Error as error:
        return _failure(error)


async def execute_stream(request: Request) -> "ResponseIterator":
    responses = ResponseIterator(request)
    await asyncio.wrap_future(responses.begun)
    return responses


class ResponseIterator:
    """The responses to a call, which goes on whether or not they are read. `next` blocks."""

    def __init__(self, request: Request) -> None:
        self.begun: Future[None] = promise()
        """Done once the first response is here."""
        self._changed = threading.Condition()
        self._waiting: deque[tuple[InferenceResponse, int]] = deque()
        self._read: list[tuple[InferenceResponse, int]] | None = []
        self._waiting_bytes = self._read_bytes = 0
        self._resume: Callable[[], Any] | None = None
        self._ended = self._exhausted = False
        self._reading = Host.current.streams.submit(self._fetch(request))

    def __iter__(self) -> Self:
        """Once it has been read to its end, it begins again."""
        with self._changed:
            if self._exhausted:
                if self._read is None:
                    raise TritonModelException(
                        f"over {BUFFER_BYTES} bytes of responses can be read only once"
                    )
                self._waiting, self._read = deque(self._read), []
                self._waiting_bytes, self._read_bytes, self._exhausted = self._read_bytes, 0, False
        return self

    def __next__(self) -> InferenceResponse:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._ended)
            if not self._waiting:
                self._exhausted = True
                raise StopIteration
            response, size = entry = self._waiting.popleft()
            self._waiting_bytes -= size
            self._read_bytes += size
            if self._read is not None and self._read_bytes <= BUFFER_BYTES:
                self._read.append(entry)
            else:
                self._read = None
            if self._resume and self._waiting_bytes < BUFFER_BYTES:
                self._resume()
                self._resume = None
            return response

    def cancel(self) -> None:
        self._add(
            InferenceResponse(error=TritonError("the call was cancelled", TritonError.CANCELLED)), 0, True
        )
        self._reading.cancel()

    async def _fetch(self, request: Request) -> None:
        call, loop, last = request.call, asyncio.get_running_loop(), None
        try:
            with request.lease() as model:
                async with aclosing(model.stream(TENSORS, request.inputs)) as answers:
                    async for outputs in answers:
                        self._add(request.response(outputs), RESPONSE_BYTES + size_in_bytes(outputs))
                        with self._changed:
                            if full := self._waiting_bytes >= BUFFER_BYTES:
                                room = asyncio.Event()
                                self._resume = partial(loop.call_soon_threadsafe, room.set)
                        if full:
                            await room.wait()
                if model.description.streams and not (call.reply and call.reply.get(FINAL)):
                    last = InferenceResponse()  # as in Triton, a final flag that came alone is a response
        except Exception as error:
            last = _failure(error)
        self._add(last, 0, True)

    def _add(self, response: InferenceResponse | None, size: int, last: bool = False) -> None:
        with self._changed:
            if self._ended:
                return
            if response is not None:
                self._waiting.append((response, size))
                self._waiting_bytes += size
            self._ended = last
            self._changed.notify_all()
            if not self.begun.done():
                self.begun.set_result(None)


def _failure(error: Exception) -> InferenceResponse:
    """Its code is INTERNAL, as in Triton. Passed on, any other would blame the outer client's own request."""
    return InferenceResponse(error=TritonError(error))
