"""What becomes of the calls that were running when a runner process died."""

import asyncio
import hashlib
import logging
import pickle
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from time import monotonic
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tensorgate.core.scheduling.model import ModelWrapper
from tensorgate.core.servable import Call, Message, Servable
from tensorgate.core.tasks import TENSORS
from tensorgate.core.tensors import BYTES
from tensorgate.errors import Error, InvalidArgument, ProcessLost, TooLarge, Unavailable
from tensorgate.isolation.contained import Copies
from tensorgate.isolation.pool import OUT_OF_MEMORY
from tensorgate.isolation.remote import is_streamed

log = logging.getLogger(__name__)

T = TypeVar("T")

MEMORY_S = 60.0
"""For how long a crash, and the request that caused it, are remembered."""
MAX_REMEMBERED = 1024
DELAY_IN_RESTARTS = 8
MAX_DELAY_S = 5.0
"""After one crash, the error of the next is held back for some restarts' time, and at most this long. A
client that sends one deadly request after another then leaves the model to the others most of the time."""


class _Verdict(NamedTuple):
    kind: type[Error]
    message: str
    until: float


class Recovery(ModelWrapper):
    """Wraps a contained model, so that a request which kills its process fails alone.

    If runs have no side effects, each call that was cut off runs again, by itself, in a quarantine. The one
    that kills that too is refused, as are its like for a while, and the model gets a process of its own.
    Otherwise only the calls that had started fail.
    """

    def __init__(self, model: Servable, copies: Copies) -> None:
        super().__init__(model)
        self._copies = copies
        self._hosted = copies.models[0]
        self._deadly: dict[int, dict[bytes, _Verdict]] = {}
        """By size and then by digest, so that most requests need no digest."""
        self._last_crash = -MEMORY_S

    async def infer(self, request: Any, call: Call) -> Any:
        if self._deadly and (verdict := self._verdict(request, call)):
            raise verdict.kind(verdict.message)
        try:
            try:
                return await self._model.infer(request, call)
            except ProcessLost:
                if not self._hosted.kind.pure:
                    raise
            call.suspect = True
            return await self._model.infer(request, call)
        except ProcessLost as lost:
            failure = self._convict(request, call, str(lost)) if call.suspect else self._lost(lost)
        finally:
            call.suspect = False
        await self._after_crash(call)
        raise failure

    async def stream(self, request: Any, call: Call) -> AsyncGenerator[Any]:
        if not is_streamed(self.description, call.task):
            yield await self.infer(request, call)
            return
        async with aclosing(self._watched(self._model.stream(request, call), call)) as results:
            async for result in results:
                yield result

    def session(
        self, messages: AsyncIterator[Message | Error], call: Call
    ) -> AsyncGenerator[Message | Error]:
        return self._watched(self._model.session(messages, call), call)

    async def _watched(self, items: AsyncGenerator[T], call: Call) -> AsyncGenerator[T]:
        try:
            async with aclosing(items):
                async for item in items:
                    yield item
        except ProcessLost as lost:
            await self._after_crash(call)
            raise self._lost(lost) from None

    def _lost(self, lost: ProcessLost) -> Error:
        return Unavailable(f"the process of {self._hosted} {lost} during this call, and is being restarted")

    def _convict(self, request: Any, call: Call, fate: str) -> Error:
        kind: type[Error]
        if fate == OUT_OF_MEMORY:
            kind, message = TooLarge, f"this request takes more memory in {self._hosted} than there is"
        elif "signal 9" in fate or not fate.startswith(("died", "exited")):  # it was ended from outside
            return self._lost(ProcessLost(fate))
        else:
            kind, message = InvalidArgument, f"this request crashes {self._hosted}: its process {fate}"
        log.warning("%s; such requests are refused for %g s", message, MEMORY_S)
        if sum(map(len, self._deadly.values())) >= MAX_REMEMBERED:
            self._deadly.clear()
        verdicts = self._deadly.setdefault(call.task.size(request), {})
        verdicts[_digest(request, call)] = _Verdict(kind, message, monotonic() + MEMORY_S)
        return kind(message)

    def _verdict(self, request: Any, call: Call) -> _Verdict | None:
        if monotonic() > self._last_crash + MEMORY_S:
            self._deadly.clear()
        verdicts = self._deadly.get(call.task.size(request))
        verdict = verdicts and verdicts.get(_digest(request, call))
        return verdict if verdict and monotonic() < verdict.until else None

    async def _after_crash(self, call: Call) -> None:
        last, self._last_crash = self._last_crash, monotonic()
        for model in self._copies.models:
            self._copies.pool.isolate(model)
        if last > self._last_crash - MEMORY_S:
            delay_s = min(MAX_DELAY_S, DELAY_IN_RESTARTS * self._hosted.load_s)
            if call.deadline is not None:
                delay_s = min(delay_s, max(0.0, call.deadline - monotonic()) / 2)
            if call.blocking:
                time.sleep(delay_s)
            else:
                await asyncio.sleep(delay_s)


def _digest(request: Any, call: Call) -> bytes:
    """Of tensors by their values alone, since the pickle of an array also tells how it is held."""
    digest = hashlib.blake2b(repr((call.task.name, call.signature, call.outputs, call.parameters)).encode())
    for name, value in sorted(request.items()) if call.task is TENSORS else [("", request)]:
        plain = isinstance(value, np.ndarray) and value.dtype != BYTES
        digest.update(pickle.dumps((name, value.shape, value.dtype.name) if plain else (name, value)))
        digest.update(value.tobytes() if plain else b"")
    digest.update(pickle.dumps(call.state))
    return digest.digest()
