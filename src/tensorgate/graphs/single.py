"""A unary call to a graph of one node. It is the commonest call, and it needs no scheduler."""

import asyncio
from collections.abc import Mapping
from typing import Any

from tensorgate.core.servable import Call
from tensorgate.graphs.calculator import Context
from tensorgate.graphs.program import Program
from tensorgate.graphs.run import wake


class SingleFiring:
    """Stands in for a `Run` that is fed once, where `Program.fires_once`."""

    def __init__(self, program: Program, call: Call) -> None:
        self._program = program
        self._node = program.calculators[0].node
        self._context = Context(0, call)
        self._loop = asyncio.get_running_loop()
        self._fired: asyncio.Future[None] = self._loop.create_future()
        self._ended = False
        self.error: BaseException | None = None

    def open(self, side_packets: Mapping[str, Any]) -> None:
        pass

    def feed(self, values: Mapping[str, Any], timestamp: int, last: bool) -> None:
        self._context.timestamp = timestamp
        self._context.inputs = {port: values[stream] for port, stream in self._node.inputs.items()}
        self._program.pool.submit(self._work)

    async def receive(self) -> tuple[str | None, int, Any] | None:
        await self._fired
        if self.error:
            raise self.error
        while self._context.emitted:
            port, timestamp, value = self._context.emitted.pop(0)
            if (stream := self._node.outputs[port]) in self._program.plan.public:
                return stream, timestamp, value
        return None

    def fail(self, error: BaseException) -> None:
        self.error = error

    def end(self) -> None:
        self._ended = True

    def _work(self) -> bool:
        if not self._ended:
            self.error = self._program.process(self._context)
            self._program.finish(self._context)
        if not self._ended:
            self._loop.call_soon_threadsafe(wake, self._fired)
        return False
