"""Admin calls: made one at a time, in every worker, and remembered for its successor."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tensorgate.config.specs import Source
from tensorgate.errors import ConfigError, Error
from tensorgate.isolation.link import Link
from tensorgate.scaling.workers.decisions import Decisions
from tensorgate.scaling.workers.roster import Roster, ask_each

Version = tuple[str, int]


class Standing(NamedTuple):
    """What the calls so far add up to."""

    unloaded: frozenset[str] = frozenset()
    sources: Sequence[Source] | None = None
    """What took the place of those on the command line."""


class Changes:
    """In the parent."""

    def __init__(self, roster: Roster, decisions: Decisions, polls: bool) -> None:
        self._roster = roster
        self._decisions = decisions
        self._polls = polls
        self._standing = Standing()
        self._turn = asyncio.Lock()

    async def standing(self) -> Standing:
        return self._standing

    async def enlist(self, link: Link) -> list[str]:
        """Let in a worker that has loaded, and return once it may serve.

        Or else return the names of which it lacks a version that the leader serves. Their files have changed
        or gone bad since, and it would fail calls that the others can answer.
        """
        roster = self._roster
        if not roster.assembled.is_set():
            roster.add(link)
            await roster.assembled.wait()
            await self._decisions.enforce()
            await self._refuse_if_behind(link)
            return []
        async with self._turn:
            if not self._polls:  # it has read the disk as it is now, and they must not disagree
                await self._everywhere("sync")
            await link.call("voice.follow", await self._decisions.latest())
            await link.call("member.apply", self._standing, "sync")
            served = await _loaded_by(roster.members[:1])
            if lacking := served - (await link.call("member.serving")).keys():
                return sorted({name for name, _ in lacking})
            link.post("voice.follow", await self._decisions.latest())  # before it can be told to lead
            roster.add(link)
            await self._decisions.enforce()
        return []

    async def load(self, name: str) -> None:
        await self._change(lambda now: now._replace(unloaded=now.unloaded - {name}), "load", name)

    async def unload(self, name: str) -> None:
        await self._change(lambda now: now._replace(unloaded=now.unloaded | {name}), "sync")

    async def reload(self, sources: Sequence[Source] | None) -> list[Error]:
        found = await self._change(lambda now: now._replace(sources=sources or now.sources), "sync", True)
        return list({str(problem): problem for problems in found for problem in problems}.values())

    async def _refuse_if_behind(self, link: Link) -> None:
        """At the start. A model that only some workers have would fail on some connections."""
        loaded = await _loaded_by(self._roster.members)
        if loaded.isdisjoint(await link.call("member.failed")):
            return
        await link.call("member.apply", self._standing, "sync", True)  # it may have met half-written files
        for (name, version), why in (await link.call("member.failed")).items():
            if (name, version) in loaded:
                raise ConfigError(
                    f"model {name!r} version {version} loaded in another worker, but each needs a copy: "
                    f"{why}; make room for them, or lower --workers"
                )

    async def _change(self, amend: Callable[[Standing], Standing], method: str, *arguments: Any) -> list[Any]:
        async def change() -> list[Any]:
            await self._roster.assembled.wait()
            async with self._turn:
                self._standing = amend(self._standing)
                return await self._everywhere(method, *arguments)

        return await asyncio.shield(change())  # it must not stop halfway if the worker that asked dies

    async def _everywhere(self, method: str, *arguments: Any) -> list[Any]:
        """Call a method of each repository. The leader goes first, since the others load what it chooses."""
        first, others = self._roster.members[:1], self._roster.followers
        try:
            answers = await ask_each(first, "member.apply", self._standing, method, *arguments)
        finally:
            await self._decisions.enforce()
            more = await ask_each(others, "member.apply", self._standing, method, *arguments)
        return answers + more


async def _loaded_by(links: Sequence[Link]) -> set[Version]:
    answers = await ask_each(links, "member.serving")
    return {version for serving in answers for version, in_memory in serving.items() if in_memory}
