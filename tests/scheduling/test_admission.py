"""Streams, and servables that schedule their own work, are admitted under the limits of any model's queue."""

import asyncio
import threading

import pytest

from tensorgate.core.metrics.stats import Stats
from tensorgate.core.scheduling.admission import Admission
from tensorgate.core.scheduling.settings import QueueLimits
from tensorgate.core.scheduling.streams import Stepper, Streams
from tensorgate.core.servable import Call, Description, Runner, Servable
from tensorgate.core.tasks import Task
from tensorgate.errors import Overloaded


def test_a_call_waits_under_the_queues_limit_and_then_holds_a_slot():
    stats, call = Stats("m", 1, "ModelSpec"), Call()
    admission = Admission(stats, QueueLimits(requests=1), slots=2)
    with admission.admit({}, call) as ticket:
        with pytest.raises(Overloaded, match="limit of 1 requests"), admission.admit({}, Call()):
            pass
        assert (stats.busy_slots, call.ran) == (0, None)
        ticket.running()
        with admission.admit({}, Call()):
            assert (stats.slots, stats.busy_slots) == (2, 1)
    assert (stats.busy_slots, stats.batch_rows.count) == (0, 1)
    assert list(call.ran) == sorted(call.ran)


def test_a_stream_that_is_left_while_the_queue_is_full_is_closed_and_frees_its_place():
    task, closed = Task("count", int, int, streams=True), threading.Event()

    class Counter(Runner):
        description = Description.of_tasks("counter", task)

        def run(self, request, call):
            try:
                yield from range(request)
            finally:
                closed.set()

    class Crowded(Servable):
        description, full = Counter.description, False

        async def infer(self, request, call):
            if self.full:
                raise Overloaded("full")
            return Stepper(Counter()).run(request, call)

    async def leave_and_return():
        streams = Streams("m", model := Crowded(), QueueLimits(requests=1))
        first = streams.stream(2, Call(task=task))
        assert await anext(first) == 0
        with pytest.raises(Overloaded, match="limit of 1 open streams"):
            await anext(streams.stream(2, Call(task=task)))
        model.full = True
        await first.aclose()
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})
        assert closed.is_set()
        model.full = False
        assert [item async for item in streams.stream(2, Call(task=task))] == [0, 1]

    asyncio.run(leave_and_return())
