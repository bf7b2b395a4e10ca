"""How an isolated pipeline or graph reaches the models that it uses, which stay in the parent."""

import asyncio
import itertools
from dataclasses import dataclass
from time import monotonic
from typing import Any, Self

from tensorgate.core.servable import Call, Description, Leased, Leaser, lease_described
from tensorgate.core.tensors import Tensors
from tensorgate.errors import Unavailable
from tensorgate.isolation.link import Link
from tensorgate.isolation.remote import Reply, make_reply, open_reply, portable

_Descriptions = dict[tuple[str, int | None], tuple[int, Description]]
"""By name and version, each with a serial number, so that it crosses only when it has changed."""


class LeaseService:
    """Takes leases in the parent on behalf of one child. Those still held end with the `with` block."""

    def __init__(self, lease: Leaser) -> None:
        self._lease = lease
        self._numbers = itertools.count(1)
        self._held: dict[int, tuple[Leased, Call]] = {}
        self._descriptions: _Descriptions = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for leased, _call in self._held.values():
            leased.__exit__(Unavailable, Unavailable("the process that made the call has ended"), None)
        self._held.clear()

    async def acquire(
        self, name: str, version: int | None, call: Call | None, serial: int
    ) -> tuple[int, int, tuple[int, Description] | None]:
        """The lease's number, its version, and its description unless that is the one with `serial`."""
        leased = (await lease_described(self._lease, name, version, call)).__enter__()
        self._held[number := next(self._numbers)] = leased, call or Call()
        known = self._descriptions.get((name, version))
        if known is None or known[1] is not leased.description:
            self._descriptions[name, version] = known = number, leased.description
        return number, leased.version, None if known[0] == serial else known

    async def infer(self, number: int, inputs: Tensors) -> Reply:
        leased, call = self._held[number]
        return make_reply(await leased.infer(inputs), call)

    async def release(self, number: int, error: BaseException | None, cancelled: bool) -> None:
        error = asyncio.CancelledError() if cancelled else error
        if held := self._held.pop(number, None):
            held[0].__exit__(error and type(error), error, None)


class RemoteLeaser:
    """The `Leaser` of a child, which asks the parent's `LeaseService`."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._descriptions: _Descriptions = {}

    def __call__(self, name: str, version: int | None = None, call: Call | None = None, /) -> Leased:
        known = self._descriptions.get((name, version))
        number, found, news = self._link.call_blocking(
            LeaseService.acquire, name, version, call and portable(call), known[0] if known else 0
        )
        current = news or known
        assert current
        self._descriptions[name, version] = current
        return _RemoteLease(self._link, number, found, current[1], call or Call())


@dataclass
class _RemoteLease:
    link: Link
    number: int
    version: int
    description: Description
    call: Call

    async def infer(self, inputs: Tensors) -> Tensors:
        sent = monotonic()
        if self.call.blocking:
            reply = self.link.call_blocking(LeaseService.infer, self.number, inputs)
        else:
            reply = await self.link.call(LeaseService.infer, self.number, inputs)
        outputs: Tensors = open_reply(reply, self.call, sent)
        return outputs

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any, /) -> None:
        cancelled = error is not None and not isinstance(error, Exception)
        self.link.post(LeaseService.release, self.number, None if cancelled else error, cancelled)
