"""How an isolated pipeline or graph reaches the models that it uses, which stay in the parent."""

import asyncio
import itertools
from typing import Any, NamedTuple, Self

from tensorgate.core.servable import Call, Description, Leased, Leaser, lease_described
from tensorgate.core.tensors import Tensors
from tensorgate.errors import Unavailable
from tensorgate.isolation.calls import Answer, answer, outgoing, received
from tensorgate.isolation.link import Link


class Known(NamedTuple):
    """A description that has crossed once, and need not again."""

    serial: int
    description: Description


class Lender:
    """In the parent: the leases of one child. Those that it still holds end with it."""

    def __init__(self, lease: Leaser) -> None:
        self._lease = lease
        self._numbers = itertools.count(1)
        self._held: dict[int, tuple[Leased, Call | None]] = {}
        self._known: dict[tuple[str, int | None], Known] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for number in list(self._held):
            self._release(number, Unavailable("the process that made the call has ended"))

    async def acquire(
        self, name: str, version: int | None, call: Call | None, serial: int
    ) -> tuple[int, int, Known | None]:
        leased = (await lease_described(self._lease, name, version, call)).__enter__()
        self._held[number := next(self._numbers)] = leased, call
        known = self._known.get((name, version))
        if known is None or known.description is not leased.description:
            self._known[name, version] = known = Known(number, leased.description)
        return number, leased.version, None if known.serial == serial else known

    async def infer(self, number: int, inputs: Tensors) -> Answer:
        leased, call = self._held[number]
        return answer(call or Call(), await leased.infer(inputs))

    async def release(self, number: int, error: BaseException | None, cancelled: bool) -> None:
        self._release(number, asyncio.CancelledError() if cancelled else error)

    def _release(self, number: int, error: BaseException | None) -> None:
        if held := self._held.pop(number, None):
            held[0].__exit__(error and type(error), error, None)


class Borrower:
    """In the child: a `Leaser` that asks the parent's `Lender`."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._known: dict[tuple[str, int | None], Known] = {}

    def __call__(self, name: str, version: int | None = None, call: Call | None = None, /) -> Leased:
        known = self._known.get((name, version))
        serial = known.serial if known else 0
        number, found, news = self._link.call_blocking(
            "acquire", name, version, call and outgoing(call), serial
        )
        known = news or known
        assert known
        self._known[name, version] = known
        return _Borrowed(self._link, number, found, known.description, call)


class _Borrowed:
    def __init__(
        self, link: Link, number: int, version: int, description: Description, call: Call | None
    ) -> None:
        self.version = version
        self.description = description
        self._link = link
        self._number = number
        self._call = call

    async def infer(self, inputs: Tensors) -> Tensors:
        if self._call and self._call.blocking:
            return received(self._call, self._link.call_blocking("infer", self._number, inputs))
        return received(self._call, await self._link.call("infer", self._number, inputs))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any, /) -> None:
        cancelled = error is not None and not isinstance(error, Exception)
        self._link.post("release", self._number, None if cancelled else error, cancelled)
