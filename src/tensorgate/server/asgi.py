"""The parts of ASGI that REST and gRPC share."""

import asyncio
import types
from collections.abc import Awaitable, Callable, Coroutine, Generator, MutableMapping
from functools import partial
from typing import Any, TypeVar, cast

from tensorgate.core.tensors import Buffer
from tensorgate.server.hang_ups import HangUps

T = TypeVar("T")
Scope = MutableMapping[str, Any]
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
Headers = dict[bytes, bytes]

_ALIGNMENT = 16
_BRIEF_TURNS = 16
"""A call that only lets the loop take a few turns, as a cheap one does, is not waiting."""
_BRIEF_WAIT_S = 0.02
"""Nor is a wait worth a task until it has lasted this long."""


class ClientLeft(Exception):
    """There is nobody to answer."""


def join_chunks(chunks: list[Buffer], size: int) -> Buffer:
    """Join a body so that its end is aligned: tensors come last, so then they need no second copy."""
    if len(chunks) <= 1:
        return chunks[0] if chunks else b""
    padding = -size % _ALIGNMENT
    return memoryview(b"".join([bytes(padding), *chunks]))[padding:]


@types.coroutine
def watching(
    work: Coroutine[Any, Any, T],
    receive: Receive,
    scope: Scope | None = None,
    hang_ups: HangUps | None = None,
) -> Generator[Any, Any, T]:
    """Await `work`, but cancel it and raise `ClientLeft` if the client disconnects, as ASGI itself does not.

    Use it once the request has been read. The watch costs a task and most calls never wait, so this steps
    through the coroutine by hand, as `await` would, and begins to watch only when it first waits.
    """
    try:
        for _ in range(_BRIEF_TURNS):
            if (awaited := work.send(None)) is not None:
                break
            try:
                yield
            except BaseException as error:
                awaited = work.throw(error)
                break
    except StopIteration as done:
        return done.value  # type: ignore[no-any-return]
    with _Watch(receive, scope, hang_ups):
        while True:
            try:
                yield awaited
            except BaseException as error:  # a cancellation or a future's failure, on its way to the work
                resume = partial(work.throw, error)
            else:
                resume = partial(work.send, None)
            try:
                awaited = resume()
            except StopIteration as done:
                return done.value  # type: ignore[no-any-return]


class _Watch:
    """Cancels the current task if its client leaves, and turns that into `ClientLeft`."""

    def __init__(self, receive: Receive, scope: Scope | None, hang_ups: HangUps | None) -> None:
        self._receive = receive
        self._scope = scope
        self._hang_ups = hang_ups
        self._left = False

    def __enter__(self) -> None:
        self._task = cast("asyncio.Task[Any]", asyncio.current_task())
        self._pending: asyncio.TimerHandle | asyncio.Task[None]
        self._pending = self._task.get_loop().call_later(_BRIEF_WAIT_S, self._begin)

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        self._pending.cancel()
        if self._hang_ups:
            self._hang_ups.forget(self._leave)
        if self._left and not self._task.uncancel() and kind is asyncio.CancelledError:
            raise ClientLeft from None

    def _begin(self) -> None:
        self._pending = asyncio.create_task(self._listen())
        scope = self._scope
        if self._hang_ups and scope and scope["http_version"] != "2" and scope.get("client"):
            self._hang_ups.watch(self._leave, (scope["client"][1], scope["server"][1]))

    async def _listen(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self._leave()

    def _leave(self) -> None:
        if not self._left:
            self._left = True
            self._task.cancel()
