"""Admin calls and rollout decisions: made one at a time, in every worker, and remembered for its successor.

The worker that has served longest leads. It alone judges rollouts, and the others follow its decisions.
"""

import asyncio
from collections.abc import Awaitable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from tensorgate.config.specs import Source
from tensorgate.errors import Error, Unavailable
from tensorgate.isolation.link import Link

ROUND_S = 0.2
"""How often evidence goes to the leader, and its decisions to the others."""


class Standing(NamedTuple):
    """All that has been decided since the server started."""

    unloaded: frozenset[str] = frozenset()
    sources: Sequence[Source] | None = None
    """What took the place of those on the command line."""
    decisions: Mapping[str, Any] = {}


class Changes:
    """In the parent."""

    def __init__(self, workers: int, polls: bool) -> None:
        self._workers = workers
        self._polls = polls
        self._standing = Standing()
        self._members: list[Link] = []
        self._turn = asyncio.Lock()
        self._assembled = asyncio.Event()

    async def standing(self) -> Standing:
        return self._standing

    async def enlist(self, link: Link, broken: Collection[str]) -> list[str]:
        """Let in a worker that has loaded, and return once it may serve.

        Or else return the names that are `broken` for it and that the others serve: their files have gone
        bad since, and it would fail calls that they can answer.
        """
        if not self._assembled.is_set():
            self._members.append(link)
            if len(self._members) == self._workers:
                self._assembled.set()
            await self._assembled.wait()
            return []
        async with self._turn:
            served = await self._outcomes(self._living() if broken else [], "member.serves", broken)
            if lacking := sorted({name for names in served for name in names}):
                return lacking
            await link.call("member.apply", self._standing, "sync")
            self._members.append(link)
            if not self._polls:  # it has read the disk as it is now, and they must not disagree
                await self._everywhere("sync")
        return []

    async def load(self, name: str) -> None:
        await self._change("load", name, loading={name})

    async def unload(self, name: str) -> None:
        await self._change("sync", unloading={name})

    async def reload(self, sources: Sequence[Source] | None) -> list[Error]:
        found = await self._change("sync", True, sources=sources)
        return list({str(problem): problem for problems in found for problem in problems}.values())

    async def ask_leader(self, method: str, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        """Call a method of the leader's rollouts. What it decides is in force everywhere on return."""

        async def ask() -> Any:
            await self._assembled.wait()
            async with self._turn:
                await self._collect()
                try:
                    return await self._leader().call("member.rollouts", method, arguments, keywords)
                finally:
                    await self._spread()

        return await _to_its_end(ask())

    async def keep_deciding(self) -> None:
        await self._assembled.wait()
        while True:
            async with self._turn:
                await self._collect()
                await self._spread()
            await asyncio.sleep(ROUND_S)

    async def _change(
        self,
        method: str,
        *arguments: Any,
        loading: Collection[str] = (),
        unloading: Collection[str] = (),
        sources: Sequence[Source] | None = None,
    ) -> list[Any]:
        async def change() -> list[Any]:
            await self._assembled.wait()
            async with self._turn:
                before = self._standing
                unloaded = before.unloaded.difference(loading).union(unloading)
                self._standing = before._replace(unloaded=unloaded, sources=sources or before.sources)
                return await self._everywhere(method, *arguments)

        return await _to_its_end(change())

    async def _everywhere(self, method: str, *arguments: Any) -> list[Any]:
        """Call a method of each repository. The leader goes first, since the others load what it chooses."""
        leader, *followers = self._leader(), *self._living()[1:]
        try:
            first = await self._outcomes([leader], "member.apply", self._standing, method, *arguments)
        finally:
            await self._spread()
            rest = await self._outcomes(followers, "member.apply", self._standing, method, *arguments)
        return first + rest

    async def _collect(self) -> None:
        with suppress(Error):
            batches = await self._outcomes(self._living()[1:], "member.evidence")
            if evidence := [each for batch in batches for each in batch]:
                await self._leader().call("member.absorb", evidence)

    async def _spread(self) -> None:
        with suppress(Error):
            if (decisions := await self._leader().call("member.decisions")) is not None:
                self._standing = self._standing._replace(decisions=decisions)
                await self._outcomes(self._living()[1:], "member.follow", decisions)

    def _living(self) -> list[Link]:
        self._members = [link for link in self._members if not link.broken]
        return self._members

    def _leader(self) -> Link:
        if not self._living():
            raise Unavailable("no worker is serving; retry once one has restarted")
        return self._members[0]

    async def _outcomes(self, links: Sequence[Link], method: str, *arguments: Any) -> list[Any]:
        """From those that survive the call. A failure is raised once all have finished."""
        calls = (link.call(method, *arguments) for link in links)
        outcomes = zip(links, await asyncio.gather(*calls, return_exceptions=True), strict=True)
        results = [outcome for link, outcome in outcomes if not link.broken]
        for result in results:
            if isinstance(result, BaseException):
                raise result
        return results


async def _to_its_end(work: Awaitable[Any]) -> Any:
    """A change must not stop halfway because the worker that asked for it has died."""
    return await asyncio.shield(work)
