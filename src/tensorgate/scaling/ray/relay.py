"""Carries values from a front to the one replica that holds its stream, which Ray Serve cannot address.

A replica answers through Serve, but fetches the rest from an actor that lives and dies with the front:
a session's messages, and credit to run further ahead of the client.
"""

import asyncio
import secrets
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any, NamedTuple

import numpy as np
import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tensorgate.core.tensors import Array
from tensorgate.errors import Unavailable
from tensorgate.isolation.channel import dump, load

WINDOW = 16
"""How many items a stream's producer may be ahead of its reader, in either direction."""
_MESSAGES, _CREDIT = range(2)

Packed = bytes | list[Array]


def pack(value: Any) -> Packed:
    """Large buffers become arrays, which Ray's object store takes and hands out without pickling them."""
    parts = dump(value)
    return bytes(parts[0]) if len(parts) == 1 else [np.frombuffer(part, np.uint8) for part in parts]


def unpack(packed: Packed) -> Any:
    """Raises the value if it is an exception. So a stream's items, which may be errors, go in lists."""
    value = load([memoryview(packed)] if isinstance(packed, bytes) else [part.data for part in packed])
    if isinstance(value, BaseException):
        raise value
    return value


class Relay:
    """The actor. For each open stream it has a queue of messages and a queue of credit."""

    def __init__(self) -> None:
        self._streams: dict[str, tuple[list[asyncio.Queue[Packed]], asyncio.Future[None]]] = {}
        self._readers: dict[str, str] = {}

    async def open(self, key: str) -> None:
        self._streams[key] = [asyncio.Queue(WINDOW), asyncio.Queue()], asyncio.Future()

    async def close(self, key: str) -> None:
        self._readers.pop(key, None)
        if stream := self._streams.pop(key, None):
            stream[1].set_result(None)

    async def put(self, key: str, lane: int, item: Packed) -> None:
        await self._while_open(key, lane, lambda queue: queue.put(item))

    async def take(self, key: str, lane: int, reader: str | None) -> Any:
        """None once the stream has closed, and to any named reader but the first.

        Serve may resend a session to a second replica, which would otherwise begin in mid-stream.
        """
        if reader and key in self._streams and self._readers.setdefault(key, reader) != reader:
            return None
        return await self._while_open(key, lane, lambda queue: queue.get())

    async def _while_open(self, key: str, lane: int, act: Callable[[Any], Awaitable[Any]]) -> Any:
        if key not in self._streams:
            return None
        queues, closed = self._streams[key]
        work = asyncio.ensure_future(act(queues[lane]))
        await asyncio.wait([work, closed], return_when=asyncio.FIRST_COMPLETED)
        return None if work.cancel() else work.result()


def start() -> Any:
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    actor: Any = ray.remote(Relay)
    return actor.options(
        num_cpus=0, max_restarts=-1, max_concurrency=10**6, scheduling_strategy=here
    ).remote()


class RelayedStream(NamedTuple):
    """One stream's queues in a relay. The front fills them, and the replica empties them."""

    relay: Any
    key: str

    async def send(self, messages: AsyncIterator[Any]) -> None:
        try:
            async for message in messages:
                await self.relay.put.remote(self.key, _MESSAGES, pack([message]))
                del message  # an idle stream must not hold its last frame
            last = pack([])
        except Exception as error:
            last = pack(error)
        self.relay.put.remote(self.key, _MESSAGES, last)

    async def receive(self) -> AsyncGenerator[Any]:
        reader = secrets.token_hex(8)
        while boxed := await self._take(_MESSAGES, reader):
            yield boxed.pop()

    def give_credit(self, taken: int) -> None:
        if taken % (WINDOW // 2) == 0:
            self.relay.put.remote(self.key, _CREDIT, pack(None))

    async def wait_for_credit(self, made: int) -> None:
        if made >= WINDOW and made % (WINDOW // 2) == 0:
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
async def opened(relay: Any, messages: AsyncIterator[Any] | None) -> AsyncIterator[RelayedStream]:
    """In the front: a new stream, to which the messages are sent for as long as the block lasts."""
    stream, sender = RelayedStream(relay, secrets.token_hex(16)), None
    try:
        try:
            await relay.open.remote(stream.key)
        except RayError:
            raise Unavailable("the process that relays streams is restarting; retry") from None
        sender = messages and asyncio.create_task(stream.send(messages))
        yield stream
    finally:
        relay.close.remote(stream.key)
        if sender:
            sender.cancel()
            await asyncio.wait([sender])  # their owner may close the messages once this returns
