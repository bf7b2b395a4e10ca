"""The parts of ASGI that REST and gRPC share."""

import asyncio
import types
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterator, MutableMapping
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar, cast

from tensorgate.server.hang_ups import HangUps
from tensorgate.tensors import Buffer

T = TypeVar("T")
Scope = MutableMapping[str, Any]
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
Headers = dict[bytes, bytes]

_ALIGNMENT = 16
_BRIEF_TURNS = 16
"""A call that only lets the loop take a few turns, as a cheap one does, is not waiting."""


class ClientLeft(Exception):
    """There is nobody to answer."""


def join_chunks(chunks: list[Buffer], size: int) -> Buffer:
    """Join a body so that its end is aligned: tensors come last, so then they need no second copy."""
    if len(chunks) == 1:
        return chunks[0]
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
        return cast(T, done.value)
    with _cancelled_on_leaving(receive, scope, hang_ups):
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
                return cast(T, done.value)


@contextmanager
def _cancelled_on_leaving(receive: Receive, scope: Scope | None, hang_ups: HangUps | None) -> Iterator[None]:
    task = cast("asyncio.Task[Any]", asyncio.current_task())
    left = False

    def leave() -> None:
        nonlocal left
        if not left:
            left = True
            task.cancel()

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        leave()

    watcher = asyncio.create_task(watch())
    if hang_ups and scope and scope["http_version"] != "2" and scope.get("client"):
        hang_ups.watch(leave, (scope["client"][1], scope["server"][1]))
    try:
        yield
    except asyncio.CancelledError:
        if left and not task.uncancel():
            raise ClientLeft from None
        raise
    finally:
        watcher.cancel()
        if hang_ups:
            hang_ups.forget(leave)
