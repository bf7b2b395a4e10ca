"""The parts of ASGI that REST and gRPC share."""

import asyncio
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

from tensorgate.server.hang_ups import HangUps
from tensorgate.tensors import Buffer

Scope = MutableMapping[str, Any]
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
Headers = dict[bytes, bytes]

_ALIGNMENT = 16


class ClientLeft(Exception):
    """There is nobody to answer."""


def join_chunks(chunks: list[Buffer], size: int) -> Buffer:
    """Join a body so that its end is aligned: tensors come last, so then they need no second copy."""
    if len(chunks) == 1:
        return chunks[0]
    padding = -size % _ALIGNMENT
    return memoryview(b"".join([bytes(padding), *chunks]))[padding:]


class WatchingClient:
    """Ends its block with `ClientLeft` if the client disconnects, which ASGI does not do by itself.

    Use it once the request has been read. Most calls finish without ever waiting, so the watch, which
    costs a task, begins only if the event loop gets a turn before the block ends.
    """

    __slots__ = ("_hang_ups", "_left", "_pending", "_receive", "_scope", "_task")

    def __init__(self, receive: Receive, scope: Scope | None = None, hang_ups: HangUps | None = None) -> None:
        self._receive = receive
        self._scope = scope
        self._hang_ups = hang_ups
        self._left = False

    def __enter__(self) -> None:
        task = asyncio.current_task()
        assert task is not None
        self._task = task
        self._pending: asyncio.Handle | asyncio.Task[None] = task.get_loop().call_soon(self._begin)

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        self._pending.cancel()
        if self._hang_ups:
            self._hang_ups.forget(self._leave)
        if self._left and not self._task.uncancel() and kind is asyncio.CancelledError:
            raise ClientLeft from None

    def _begin(self) -> None:
        self._pending = asyncio.create_task(self._watch())
        scope = self._scope
        if self._hang_ups and scope and scope["http_version"] != "2" and scope.get("client"):
            self._hang_ups.watch(self._leave, (scope["client"][1], scope["server"][1]))

    async def _watch(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self._leave()

    def _leave(self) -> None:
        if not self._left:
            self._left = True
            self._task.cancel()
