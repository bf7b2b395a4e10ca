"""Carries a front's words to the one replica that holds its stream, which Ray Serve has no way to address.

A replica answers through Serve, but fetches the rest from an actor that lives and dies with the front:
a session's messages, and leave to run further ahead of the client.
"""

import asyncio
import secrets
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tensorgate.errors import Unavailable
from tensorgate.scaling.ray.wire import Packed, pack, unpack

WINDOW = 16
"""How many items a stream's maker may be ahead of its reader, in either direction."""
_STRIDE = WINDOW // 2
_MESSAGES, _CREDIT = range(2)


class Relay:
    """The actor."""

    def __init__(self) -> None:
        self._lines: dict[str, tuple[list[asyncio.Queue[Packed]], asyncio.Future[None]]] = {}
        self._readers: dict[str, str] = {}

    async def open(self, key: str) -> None:
        queues: list[asyncio.Queue[Packed]] = [asyncio.Queue(WINDOW), asyncio.Queue()]
        self._lines[key] = queues, asyncio.get_running_loop().create_future()

    async def close(self, key: str) -> None:
        self._readers.pop(key, None)
        if line := self._lines.pop(key, None):
            line[1].set_result(None)

    async def put(self, key: str, lane: int, item: Packed) -> None:
        await self._while_open(key, lane, lambda queue: queue.put(item))

    async def take(self, key: str, lane: int, reader: str | None) -> Any:
        """None once the line has closed, and to any named reader but the first.

        Serve may resend a session to a second replica, which would otherwise begin in mid-stream.
        """
        if reader and key in self._lines and self._readers.setdefault(key, reader) != reader:
            return None
        return await self._while_open(key, lane, lambda queue: queue.get())

    async def _while_open(self, key: str, lane: int, act: Callable[[Any], Awaitable[Any]]) -> Any:
        if key not in self._lines:
            return None
        queues, closed = self._lines[key]
        work = asyncio.ensure_future(act(queues[lane]))
        await asyncio.wait([work, closed], return_when=asyncio.FIRST_COMPLETED)
        return None if work.cancel() else work.result()


def start() -> Any:
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    actor: Any = ray.remote(Relay)
    return actor.options(
        num_cpus=0, max_restarts=-1, max_concurrency=10**6, scheduling_strategy=here
    ).remote()


class Line(NamedTuple):
    """One stream's place in a relay."""

    relay: Any
    key: str

    # In the front.

    async def feed(self, messages: AsyncIterator[Any]) -> None:
        """Each goes in a list, so that an error that is a message differs from one that ends them."""
        try:
            async for message in messages:
                await self.relay.put.remote(self.key, _MESSAGES, pack([message]))
                del message  # an idle stream must not hold its last frame
            last = pack([])
        except Exception as error:
            last = pack(error)
        self.relay.put.remote(self.key, _MESSAGES, last)

    async def acknowledged(self, items: AsyncGenerator[Any]) -> AsyncGenerator[Any]:
        taken = 0
        async with aclosing(items):
            async for item in items:
                if (taken := taken + 1) % _STRIDE == 0:
                    self.relay.put.remote(self.key, _CREDIT, pack(None))
                yield item

    # In the replica.

    async def messages(self) -> AsyncGenerator[Any]:
        reader = secrets.token_hex(8)
        while boxed := await self._take(_MESSAGES, reader):
            yield boxed.pop()

    async def paced(self, items: AsyncGenerator[Any]) -> AsyncGenerator[Any]:
        made = 0
        async with aclosing(items):
            async for item in items:
                yield item
                if (made := made + 1) >= WINDOW and made % _STRIDE == 0:
                    await self._take(_CREDIT)

    async def _take(self, lane: int, reader: str | None = None) -> Any:
        try:
            packed = await self.relay.take.remote(self.key, lane, reader)
        except RayError:
            packed = None
        if packed is None:
            raise Unavailable("the stream lost its connection to its replica; open it again")
        return unpack(packed)


@asynccontextmanager
async def opened(relay: Any) -> AsyncIterator[Line]:
    line = Line(relay, secrets.token_hex(16))
    try:
        try:
            await relay.open.remote(line.key)
        except RayError:
            raise Unavailable("the process that relays streams is restarting; retry") from None
        yield line
    finally:
        relay.close.remote(line.key)
