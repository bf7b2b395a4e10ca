"""A servable with tasks of its own, as another package would define them."""

import asyncio
import math
import os
from time import monotonic
from typing import NamedTuple

from tensorgate.core.servable import Description, Servable
from tensorgate.core.tasks import Task
from tensorgate.errors import InvalidArgument


class Count(NamedTuple):
    limit: int


class Refusal(InvalidArgument):
    pass


COUNT = Task("count", Count, int, streams=True)
ASK = Task("ask", str, object)


class Counting(Servable):
    description = Description.of_tasks("counting", COUNT, ASK)

    def __init__(self, stats, pool=None, lease=None):
        stats.slots = 3
        self.stats = stats
        self.made = 0
        self.closed_streams = asyncio.Queue()
        self.fault = None

    async def infer(self, question, call):
        match question:
            case "pid":
                return os.getpid()
            case "made":
                return self.made
            case "closed stream":
                return await self.closed_streams.get()
            case "deadline":
                now = monotonic()
                call.ran, call.reply = (now - 3, now - 2, now), {"unit": "s"}
                return call.deadline - now
            case "hang":
                self.fault = question
                return await asyncio.Event().wait()
            case "outage" | "mend":
                self.fault = question
                return question
            case _:
                raise Refusal(f"what is {question!r}?")

    async def stream(self, request, call):
        try:
            for number in range(request.limit):
                self.made += 1
                with self.stats.lock:
                    self.stats.counts["numbers", None] += 1
                    self.stats.histograms["values", None].add(number)
                    self.stats.gauges = {"last": number}
                yield number
        finally:
            self.closed_streams.put_nowait(request.limit)

    def outage(self):
        return "it is out of numbers" if self.fault == "outage" else None

    def busy_s(self):
        return math.inf if self.fault == "hang" else 0.0

    def notes(self):
        return {"base": "ten"}
