"""In a worker: the servables that stand for those in the parent's `Commons`."""

import asyncio
from collections.abc import AsyncGenerator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from tensorgate.config.specs import Spec
from tensorgate.core.metrics.stats import Stats
from tensorgate.core.servable import Call, Description, Servable
from tensorgate.core.tensors import Tensors
from tensorgate.errors import Error
from tensorgate.isolation.calls import asked, outgoing
from tensorgate.isolation.link import Link
from tensorgate.scaling.workers.commons import Condition

FOLLOW_S = 0.5
"""How old a stand-in's word on an outage may be."""


def stand_in(link: Link, spec: Spec, path: Path, stats: Stats) -> Servable:
    held = link.call_blocking("commons.hold", spec, path, stats.version, stats.kind, stats.location)
    return _StandIn(link, *held)


class _StandIn(Servable):
    can_block = True

    def __init__(self, link: Link, number: int, description: Description, condition: Condition) -> None:
        self._link = link
        self._number = number
        self._description = description
        self._condition = condition
        self._following = asyncio.run_coroutine_threadsafe(self._follow(), link.loop)

    @property
    def description(self) -> Description:
        return self._description

    def outage(self) -> str | None:
        return self._condition.outage

    def notes(self) -> Mapping[str, str]:
        return {**self._condition.notes, "placement": "one copy for all workers"}

    async def infer(self, inputs: Tensors, call: Call) -> Tensors:
        return await asked(self._link, ("commons.infer", self._number), self._description, inputs, call)

    def stream(self, inputs: Any, call: Call) -> AsyncGenerator[Any]:
        return self._link.stream("commons.stream", self._number, inputs, outgoing(call))

    def close(self) -> None:
        self._following.cancel()
        self._link.call_blocking("holder.release", self._number)

    async def _follow(self) -> None:
        while True:
            await asyncio.sleep(FOLLOW_S)
            with suppress(Error):
                self._condition = await self._link.call("commons.condition", self._number)
