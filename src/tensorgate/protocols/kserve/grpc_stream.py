"""Runs the requests of one stream side by side, so that they can share batches, and answers them in order.

The responses of a decoupled model are the exception: each leaves as soon as it is made.
"""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from typing import Any, NamedTuple

from tensorgate.core.tensors import Buffer
from tensorgate.protocols.endpoints import Parts

STREAM_WINDOW = 64
"""Requests of one stream that may be unanswered. Past it, the client is held back by flow control."""
DECOUPLED_WINDOW = 1024
"""Likewise for those to decoupled models, which may stay open for long."""
STREAM_WINDOW_BYTES = 64 * 2**20
AHEAD = 16
"""Responses of decoupled models that may wait to be sent."""

Answering = Callable[[Buffer, "Turn"], AsyncGenerator[Parts]]
"""Gives the responses to a message."""


class Turn:
    """A request's place in its stream. The next message is read only once this one has been admitted."""

    def __init__(self, queue: "_SendQueue", size: int) -> None:
        self._queue = queue
        self.size = size
        self.admitted = asyncio.Event()
        self.admit = self.admitted.set

    def send_out_of_order(self, responses: AsyncGenerator[Parts]) -> None:
        """Have these responses sent as they come, in place of any that the request gives in its turn."""
        self._queue.relay(responses, self.size)


class _Request(NamedTuple):
    first: asyncio.Task[Parts | None]
    """Only the first response is made ahead of its turn, so what waits for a slow client is bounded."""
    responses: AsyncGenerator[Parts]
    size: int


_Entry = _Request | Parts | Exception | None
"""An exception ends the stream, as does None."""


async def in_order(messages: AsyncIterator[Buffer], answer: Answering) -> AsyncGenerator[Parts]:
    queue = _SendQueue()
    reader, entry = asyncio.create_task(queue.fill(messages, answer)), None
    try:
        while (entry := await queue.entries.get()) is not None:
            if isinstance(entry, Exception):
                raise entry
            if not isinstance(entry, _Request):
                yield entry
                queue.room.release()
                continue
            if (response := await entry.first) is not None:
                yield response
                async for response in entry.responses:
                    yield response
            queue.count(-1, -entry.size)
        await reader
    finally:
        reader.cancel()
        # A client that leaves fails a send, and then cancels the call in the middle of this clean-up.
        await asyncio.shield(queue.abandon(entry))


class _SendQueue:
    """What a stream has yet to send: requests in their order, and single responses of decoupled models."""

    def __init__(self) -> None:
        self.entries: asyncio.Queue[_Entry] = asyncio.Queue()
        self.room = asyncio.Semaphore(AHEAD)
        self._relays: dict[asyncio.Task[None], AsyncGenerator[Parts]] = {}
        self._requests = self._bytes = 0
        self._changed = asyncio.Event()

    async def fill(self, messages: AsyncIterator[Buffer], answer: Answering) -> None:
        try:
            async for message in messages:
                responses = answer(message, turn := Turn(self, len(message)))
                del message
                self.count(1, turn.size)
                self.entries.put_nowait(
                    _Request(asyncio.create_task(_first(responses)), responses, turn.size)
                )
                await turn.admitted.wait()  # or a short step of a sequence could overtake a long one
                while self._is_full():
                    await self._change()
            while self._relays:
                await self._change()
        finally:
            self.entries.put_nowait(None)

    def count(self, requests: int, size: int) -> None:
        self._requests += requests
        self._bytes += size
        self._changed.set()

    def relay(self, responses: AsyncGenerator[Parts], size: int) -> None:
        async def run() -> None:
            try:
                async for response in responses:
                    await self.room.acquire()
                    self.entries.put_nowait(response)
            except Exception as error:
                self.entries.put_nowait(error)
            finally:
                del self._relays[task]
                self.count(0, -size)

        self.count(0, size)
        task = asyncio.create_task(run())
        self._relays[task] = responses

    async def abandon(self, current: _Entry) -> None:
        left = [current, *(self.entries.get_nowait() for _ in range(self.entries.qsize()))]
        await _stop({each.first: each.responses for each in left if isinstance(each, _Request)})
        await _stop(self._relays.copy())

    def _is_full(self) -> bool:
        return (
            self._requests >= STREAM_WINDOW
            or self._bytes >= STREAM_WINDOW_BYTES
            or len(self._relays) >= DECOUPLED_WINDOW
        )

    async def _change(self) -> None:
        self._changed.clear()
        await self._changed.wait()


async def _first(responses: AsyncGenerator[Parts]) -> Parts | None:
    return await anext(responses, None)


async def _stop(readers: Mapping[asyncio.Task[Any], AsyncGenerator[Parts]]) -> None:
    for task in readers:
        task.cancel()
    await asyncio.gather(*readers, return_exceptions=True)
    for responses in readers.values():
        await responses.aclose()
