"""Runs the requests of one stream side by side, so that they can share batches, and answers them in order."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from typing import NamedTuple

from tensorgate.core.tensors import Buffer
from tensorgate.protocols.endpoints import Parts

STREAM_WINDOW = 64
"""Requests of one stream that may be unanswered. Past it, the client is held back by flow control."""
STREAM_WINDOW_BYTES = 64 * 2**20

Answering = Callable[[Buffer, asyncio.Event], AsyncGenerator[Parts]]
"""Gives the responses to a message. The next message is read only once it has set the event."""


class _Request(NamedTuple):
    first: asyncio.Task[Parts | None]
    """Only the first response is made ahead of its turn, so what waits for a slow client is bounded."""
    responses: AsyncGenerator[Parts]
    size: int


async def in_order(messages: AsyncIterator[Buffer], answer: Answering) -> AsyncGenerator[Parts]:
    line: asyncio.Queue[_Request | None] = asyncio.Queue()
    window = _Window()

    async def read() -> None:
        try:
            async for message in messages:
                responses, size = answer(message, admitted := asyncio.Event()), len(message)
                del message
                line.put_nowait(_Request(asyncio.create_task(_first(responses)), responses, size))
                await admitted.wait()  # or a short step of a sequence could overtake a long one
                await window.add(size)
        finally:
            line.put_nowait(None)

    reader, request = asyncio.create_task(read()), None
    try:
        while request := await line.get():
            if (response := await request.first) is not None:
                yield response
                async for response in request.responses:
                    yield response
            window.remove(request.size)
        await reader
    finally:
        reader.cancel()
        left = [each for each in (request, *(line.get_nowait() for _ in range(line.qsize()))) if each]
        # A client that leaves fails a send, and then cancels the call in the middle of this clean-up.
        await asyncio.shield(_abandon(left))


async def _first(responses: AsyncGenerator[Parts]) -> Parts | None:
    return await anext(responses, None)


async def _abandon(requests: list[_Request]) -> None:
    for request in requests:
        request.first.cancel()
    await asyncio.gather(*(request.first for request in requests), return_exceptions=True)
    for request in requests:
        await request.responses.aclose()


class _Window:
    """The requests of a stream that have been read and not yet answered."""

    def __init__(self) -> None:
        self._count = self._bytes = 0
        self._changed = asyncio.Event()

    async def add(self, size: int) -> None:
        self._count += 1
        self._bytes += size
        while self._count >= STREAM_WINDOW or self._bytes >= STREAM_WINDOW_BYTES:
            self._changed.clear()
            await self._changed.wait()

    def remove(self, size: int) -> None:
        self._count -= 1
        self._bytes -= size
        self._changed.set()
