"""Serves a generator. Each step is a run in the model's queue, so a stream holds no thread between items."""

import asyncio
import logging
import threading
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from tensorgate.core.scheduling.model import ModelWrapper
from tensorgate.core.scheduling.queue import Job, JobQueue
from tensorgate.core.scheduling.settings import QueueLimits
from tensorgate.core.scheduling.threads import on_own_thread
from tensorgate.core.servable import Call, RunnerWrapper, Servable
from tensorgate.core.tasks import TENSORS
from tensorgate.errors import Error, InvalidArgument

log = logging.getLogger(__name__)

_END = object()


class Cursor:
    """One stream's place in its generator."""

    def __init__(self) -> None:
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


class Stepper(RunnerWrapper):
    """Wraps a runner whose `run` returns an iterator for a call that streams, so that each item is a run."""

    def run(self, request: Any, call: Call) -> Any:
        if not call.state:
            return self._runner.run(request, call)
        return Cursor.of(call).step(lambda: self._runner.run(request, call))


class Streams(ModelWrapper):
    """Wraps the model of a generator. The next item is made only when the last one has been taken."""

    def __init__(self, name: str, model: Servable, limits: QueueLimits) -> None:
        super().__init__(model)
        self._name = name
        self._lock = threading.Lock()
        self._open: dict[Cursor, asyncio.Task[None] | None] = {}
        self._admitted = JobQueue(name, limits, "open streams")
        """Each has at most one step in the model's queue, and keeps its request alive."""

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
        job, cursor = Job(None, call, size=call.task.size(inputs)), Cursor()
        with self._lock:
            self._admitted.add(job)
            self._open[cursor] = None
        step = replace(call, state={"cursor": cursor}, blocking=False)
        try:
            while True:
                outputs = await self._model.infer(inputs, step)
                if step.ran:
                    call.ran = (*(call.ran or step.ran)[:2], step.ran[2])
                    call.batch = step.batch
                if cursor.ended:
                    return
                inputs, step.task = {}, TENSORS  # later steps bring no request
                yield outputs
        finally:
            if cursor.ended:
                self._forget(cursor, job)
            else:  # not awaited, so that a slow step cannot hold up a deadline's answer
                cursor.abandoned = True
                self._open[cursor] = asyncio.create_task(self._close(cursor, job))

    def close(self) -> None:
        for cursor in list(self._open):
            cursor.close()
        self._model.close()

    def _streams(self, call: Call) -> bool:
        return self.description.streams if call.task is TENSORS else call.task.streams

    async def _close(self, cursor: Cursor, job: Job) -> None:
        try:
            await self._model.infer({}, Call(state={"cursor": cursor}))
        except Error:  # the queue is full of other tasks, or the model's slots are stuck
            await on_own_thread(cursor.close)
        self._forget(cursor, job)

    def _forget(self, cursor: Cursor, job: Job) -> None:
        with self._lock:
            del self._open[cursor]
            self._admitted.remove([job])
