"""A model that has a process to itself, and works through one request at a time, in steps."""

import asyncio
import threading
from abc import abstractmethod
from collections.abc import AsyncGenerator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from time import monotonic
from typing import Generic, TypeVar

from tensorgate.backends import Context
from tensorgate.core.scheduling.admission import Admission
from tensorgate.core.servable import Call, Servable

Request = TypeVar("Request")
Result = TypeVar("Result")


class SerialModel(Servable, Generic[Request, Result]):
    """It takes requests in the order of arrival, and must be called on one event loop.

    Closing a stream stops its work after the step that is running.
    """

    def __init__(self, context: Context) -> None:
        self._admission = Admission(context.stats, context.spec.queue, slots=1)
        self._slot = asyncio.Lock()
        self._thread = ThreadPoolExecutor(1)
        self._stepping = False
        self.note_progress()

    @abstractmethod
    def check(self, request: Request) -> None:
        """Refuse what need not wait for its turn. It runs on the event loop."""

    @abstractmethod
    def steps(self, request: Request, stops: Callable[[], bool]) -> Iterator[Result | None]:
        """A generator, run on the model's thread. A step with no result yields None.

        A long step asks `stops` from time to time, which counts as progress.
        """

    def note_progress(self) -> None:
        self._progress_at = monotonic()

    def busy_s(self) -> float:
        """Since the last sign of progress."""
        return monotonic() - self._progress_at if self._stepping else 0.0

    async def infer(self, request: Request, call: Call) -> Result:
        return [each async for each in self.stream(request, call)][-1]

    async def stream(self, request: Request, call: Call) -> AsyncGenerator[Result]:
        self.check(request)
        results: asyncio.Queue[Result | None] = asyncio.Queue()
        with self._admission.admit(request, call) as ticket:
            # A task of its own, so that a client that reads slowly holds up no other.
            work = asyncio.create_task(self._run(request, ticket.running, results.put_nowait))
            work.add_done_callback(lambda _: results.put_nowait(None))
            try:
                while (result := await results.get()) is not None:
                    yield result
                work.result()
            finally:
                work.cancel()

    async def _run(
        self, request: Request, running: Callable[[], None], emit: Callable[[Result], None]
    ) -> None:
        abandoned = threading.Event()

        def stops() -> bool:
            self.note_progress()
            return abandoned.is_set()

        steps = self.steps(request, stops)
        try:
            async with self._slot:
                running()
                while found := await asyncio.wrap_future(self._thread.submit(self._step, steps)):
                    if found[0] is not None:
                        running()
                        emit(found[0])
        finally:
            abandoned.set()

    def _step(self, steps: Iterator[Result | None]) -> list[Result | None]:
        """What it yields, or nothing after the last."""
        self.note_progress()
        self._stepping = True
        try:
            return list(islice(steps, 1))
        finally:
            self._stepping = False
