"""Rollouts: evidence flows to the leader, which alone judges it, and its decisions flow to the others."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

from tensorgate.errors import Error, Unavailable
from tensorgate.isolation.link import Link
from tensorgate.repository.rollouts import Evidence, Rollouts
from tensorgate.repository.rollouts.decisions import Decision
from tensorgate.scaling.workers.roster import Roster, ask_each
from tensorgate.scaling.workers.sums import PATIENCE_S
from tensorgate.scaling.workers.threads import on_own_thread

ROUND_S = 0.2
"""How often a worker passes on what it has seen or decided."""
LEADER_PATIENCE_S = 5.0
"""For the answer to a question, which holds one of the threads that requests also need."""
QUESTIONS = ("states", "status")
COMMANDS = ("promote", "rollback", "steer", "label")


class Decisions:
    """In the parent, where they outlive the leader."""

    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._latest: Mapping[str, Decision] = {}

    async def latest(self) -> Mapping[str, Decision]:
        return self._latest

    async def publish(self, decisions: Mapping[str, Decision]) -> None:
        self._latest = decisions
        for link in self._roster.followers:
            link.post("voice.follow", decisions)

    async def absorb(self, evidence: Sequence[Evidence]) -> None:
        await self._roster.leader.call("voice.absorb", evidence)

    async def question(self, method: str, *arguments: Any) -> Any:
        """A method of the leader's `Rollouts`, or None if no leader answers."""
        await self._hear_followers()
        with suppress(Unavailable, TimeoutError):
            async with asyncio.timeout(LEADER_PATIENCE_S):
                return await self._roster.leader.call("voice.answer", method, *arguments)

    async def command(self, method: str, *arguments: Any) -> Any:
        """What the leader decides is in force everywhere on return."""
        await self._roster.assembled.wait()
        await self._hear_followers()
        answer = await self._roster.leader.call("voice.decide", method, *arguments)
        await self.enforce()
        return answer

    async def enforce(self) -> None:
        """Returns once every worker serves what the leader does."""
        await ask_each(self._roster.members[:1], "voice.speak")
        await ask_each(self._roster.followers, "voice.follow", self._latest)

    async def _hear_followers(self) -> None:
        with suppress(Error, TimeoutError):
            await asyncio.wait_for(ask_each(self._roster.followers, "voice.speak"), PATIENCE_S)


class Voice:
    """In a worker, which follows until it is told to lead."""

    def __init__(self, link: Link, rollouts: Rollouts) -> None:
        self._link = link
        self._rollouts = rollouts
        self._leads = False
        self._has_news = False
        self._told = self._followed = link.call_blocking("decisions.latest")
        self._turn = asyncio.Lock()
        rollouts.follow(self._told)
        rollouts.on_change = self._note_change
        self.forwarder: Any = SimpleNamespace()
        """Takes the place of the engine's `Rollouts`, for the routes."""
        for method in QUESTIONS:
            setattr(self.forwarder, method, partial(self._ask, method))
        for method in COMMANDS:
            setattr(self.forwarder, method, partial(link.call_blocking, "decisions.command", method))

    async def follow(self, decisions: Mapping[str, Decision]) -> None:
        """Those that are overtaken while a load is in progress are skipped."""
        self._told = decisions
        async with self._turn:
            if not self._leads and self._followed != (told := self._told):
                await on_own_thread(self._rollouts.follow, told)
                self._followed = told

    async def lead(self) -> None:
        async with self._turn:
            if not self._leads:
                self._rollouts.lead()
                self._leads = self._has_news = True

    async def absorb(self, evidence: Sequence[Evidence]) -> None:
        await on_own_thread(self._rollouts.absorb, evidence)

    async def answer(self, method: str, *arguments: Any) -> Any:
        await self.lead()
        return await on_own_thread(getattr(self._rollouts, method), *arguments)

    async def decide(self, method: str, *arguments: Any) -> Any:
        """The parent has the decision before the operator has the answer, in case this worker dies."""
        answer = await self.answer(method, *arguments)
        await self.speak()
        return answer

    async def speak(self) -> None:
        """Pass on what is new: a leader's decisions, or a follower's evidence."""
        if not self._leads:
            if evidence := self._rollouts.evidence():
                await self._link.call("decisions.absorb", evidence)
        else:
            await self._link.call("decisions.publish", self._rollouts.decisions())

    async def keep_speaking(self) -> None:
        while True:
            await asyncio.sleep(ROUND_S)
            if self._has_news or not self._leads:
                self._has_news = False
                with suppress(Error):  # the leader has died, and a trial's counts begin again anyway
                    await self.speak()

    def _ask(self, method: str, *arguments: Any) -> Any:
        """A follower knows all that the leader last decided, and lacks only a trial's counts."""
        answer = self._link.call_blocking("decisions.question", method, *arguments)
        return getattr(self._rollouts, method)(*arguments) if answer is None else answer

    def _note_change(self) -> None:
        self._has_news = True
