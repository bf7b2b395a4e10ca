"""Serves a generator. Each step is a run in the model's queue, so a stream holds no thread between items."""

import asyncio
import logging
import threading
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from tensorgate.core.scheduling.model import ModelWrapper
from tensorgate.core.scheduling.settings import QueueLimits
from tensorgate.core.servable import Call, Runner, Servable
from tensorgate.core.tasks import TENSORS
from tensorgate.errors import InvalidArgument, Overloaded

log = logging.getLogger(__name__)

_END = object()


class Cursor:
    """One stream's place in its generator."""

    def __init__(self, size: int) -> None:
        self.size = size
        """The bytes of its request, which the generator keeps alive."""
        self.ended = False
        self.abandoned = False
        self._items: Iterator[Any] | None = None
        self._lock = threading.RLock()  # closing must wait for a step that its caller gave up on

    @staticmethod
    def of(call: Call) -> "Cursor":
        assert call.state, "a generator is served through Streams"
        cursor: Cursor = call.state["cursor"]
        return cursor

    def step(self, start: Callable[[], Iterable[Any]]) -> Any:
        """The next item, unless this sets `ended`."""
        with self._lock:
            if self.abandoned:
                self.close()
                return {}
            if self._items is None:
                self._items = iter(start())
            item = next(self._items, _END)
            self.ended = item is _END
            return {} if self.ended else item

    def close(self) -> None:
        with self._lock:
            items, self._items = self._items, None
            try:
                if close := getattr(items, "close", None):
                    close()
            except BaseException:
                log.exception("a generator failed while it was being closed")


class Stepper(Runner):
    """Wraps a runner whose `run` returns an iterator for a call that streams, so that each item is a run."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self.description, self.slots, self.threads = runner.description, runner.slots, runner.threads

    def run(self, request: Any, call: Call) -> Any:
        if not call.state:
            return self._runner.run(request, call)
        return Cursor.of(call).step(lambda: self._runner.run(request, call))

    def close(self) -> None:
        self._runner.close()


class Streams(ModelWrapper):
    """Wraps the model of a generator. The next item is made only when the last one has been taken."""

    def __init__(self, name: str, model: Servable, limits: QueueLimits) -> None:
        self._name = name
        super().__init__(model)
        self._limits = limits
        self._lock = threading.Lock()
        self._open: dict[Cursor, asyncio.Task[None] | None] = {}
        self._bytes = 0

    async def infer(self, inputs: Any, call: Call) -> Any:
        if not self._streams(call):
            return await self._model.infer(inputs, call)
        raise InvalidArgument(
            f"model {self._name!r} gives a stream of answers; "
            "call it with ModelStreamInfer, or ask for server-sent events"
        )

    async def stream(self, inputs: Any, call: Call) -> AsyncGenerator[Any]:
        if not self._streams(call):
            yield await self._model.infer(inputs, call)
            return
        cursor = self._admit(call.task.size(inputs))
        step = replace(call, state={"cursor": cursor}, blocking=False)
        try:
            while True:
                outputs = await self._model.infer(inputs, step)
                if step.ran:
                    call.ran = (*(call.ran or step.ran)[:2], step.ran[2])
                if cursor.ended:
                    return
                inputs, step.task = {}, TENSORS  # later steps bring no request
                yield outputs
        finally:
            if cursor.ended:
                self._forget(cursor)
            else:  # not awaited, so that a slow step cannot hold up a deadline's answer
                cursor.abandoned = True
                self._open[cursor] = asyncio.create_task(self._close(cursor))

    def close(self) -> None:
        for cursor in list(self._open):
            cursor.close()
        self._model.close()

    def _streams(self, call: Call) -> bool:
        return self.description.streams if call.task is TENSORS else call.task.streams

    def _admit(self, size: int) -> Cursor:
        """Each stream has at most one step queued, so an admitted one never meets a full queue."""
        limits = self._limits
        with self._lock:
            if len(self._open) >= limits.requests or (self._open and self._bytes + size > limits.bytes):
                raise Overloaded(
                    f"model {self._name!r} is at its limit of {limits.requests} open streams "
                    f"or {limits.bytes} bytes in their requests; retry later"
                )
            self._open[cursor := Cursor(size)] = None
            self._bytes += size
        return cursor

    async def _close(self, cursor: Cursor) -> None:
        await self._model.infer({}, Call(state={"cursor": cursor}))
        self._forget(cursor)

    def _forget(self, cursor: Cursor) -> None:
        with self._lock:
            del self._open[cursor]
            self._bytes -= cursor.size
