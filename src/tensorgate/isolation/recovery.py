"""What becomes of the calls that were running when a runner process died."""

import asyncio
import hashlib
import logging
import math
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
from tensorgate.errors import DeadlineExceeded, Error, InvalidArgument, ProcessLost, TooLarge, Unavailable
from tensorgate.isolation.channel import dump
from tensorgate.isolation.contained import Copies
from tensorgate.isolation.pool import OUT_OF_MEMORY, is_own_fault
from tensorgate.isolation.remote import is_streamed

log = logging.getLogger(__name__)

T = TypeVar("T")

MEMORY_S = 60.0
"""For how long a crash, and the request that caused it, are remembered."""
MAX_REMEMBERED = 1024
SAME_CRASH_S = 0.05
"""Calls that are cut off this close together were in one process."""
DELAY_IN_RESTARTS = 8
MAX_DELAY_S = 5.0
"""After one crash, the error of the next is held back for some restarts' time, and at most this long. A
client that sends one deadly request after another then leaves the model to the others most of the time."""


class _Verdict(NamedTuple):
    kind: type[Error] | None
    """None for a suspect whose caller left before its trial. Its like go straight to quarantine."""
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
        self._remember_until = self._last_crash = -math.inf
        self._keeps_crashing = False

    async def infer(self, request: Any, call: Call) -> Any:
        if self._deadly and (verdict := self._verdict(request, call)):
            if verdict.kind:
                raise verdict.kind(verdict.message)
            return await self._try_alone(request, call)
        try:
            return await self._model.infer(request, call)
        except ProcessLost as lost:
            failure = self._lost(lost)
        if self._hosted.kind.pure:
            return await self._try_alone(request, call)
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

    async def _try_alone(self, request: Any, call: Call) -> Any:
        call.suspect, digest, size = True, _digest(request, call), call.task.size(request)
        try:
            result = await self._model.infer(request, call)
        except ProcessLost as lost:
            failure = self._conviction(str(lost)) if is_own_fault(str(lost)) else self._lost(lost)
        except (asyncio.CancelledError, DeadlineExceeded):
            self._remember(size, digest, None)
            raise
        else:
            self._deadly.get(size, {}).pop(digest, None)
            return result
        finally:
            call.suspect = False
        if not isinstance(failure, Unavailable):
            self._remember(size, digest, failure)
        await self._after_crash(call)
        raise failure

    def _conviction(self, fate: str) -> Error:
        failure: Error = InvalidArgument(f"this request crashes {self._hosted}: its process {fate}")
        if fate == OUT_OF_MEMORY:
            failure = TooLarge(f"this request takes more memory in {self._hosted} than there is")
        log.warning("%s; such requests are refused for %g s", failure, MEMORY_S)
        return failure

    def _remember(self, size: int, digest: bytes, failure: Error | None) -> None:
        if sum(map(len, self._deadly.copy().values())) >= MAX_REMEMBERED:
            self._deadly.clear()
        self._remember_until = until = monotonic() + MEMORY_S
        verdicts = self._deadly.setdefault(size, {})
        if failure or digest not in verdicts:
            verdicts[digest] = _Verdict(type(failure) if failure else None, str(failure), until)

    def _verdict(self, request: Any, call: Call) -> _Verdict | None:
        if monotonic() > self._remember_until:
            self._deadly.clear()
        verdicts = self._deadly.get(call.task.size(request))
        verdict = verdicts and verdicts.get(_digest(request, call))
        return verdict if verdict and monotonic() < verdict.until else None

    async def _after_crash(self, call: Call) -> None:
        if (since_s := monotonic() - self._last_crash) > SAME_CRASH_S:
            self._last_crash, self._keeps_crashing = monotonic(), since_s < MEMORY_S
        for model in self._copies.models:
            self._copies.pool.isolate(model)
        if self._keeps_crashing:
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
        described = (name, value.shape, value.dtype.name) if plain else (name, value)
        for part in dump((described, call.state)):
            digest.update(part)
        digest.update(value.tobytes() if plain else b"")
    return digest.digest()
