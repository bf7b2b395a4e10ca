"""The workers that serve. The one that has served longest leads."""

import asyncio
from collections.abc import Sequence
from typing import Any

from tensorgate.errors import Unavailable
from tensorgate.isolation.link import Link


class Roster:
    def __init__(self, size: int) -> None:
        self._size = size
        self.members: list[Link] = []
        self.assembled = asyncio.Event()
        """Set, for good, when every seat has been filled."""

    @property
    def leader(self) -> Link:
        if not self.members:
            raise Unavailable("no worker is serving; retry once one has restarted")
        return self.members[0]

    @property
    def followers(self) -> list[Link]:
        return self.members[1:]

    def add(self, link: Link) -> None:
        self.members.append(link)
        self.leader.post("voice.lead")
        if len(self.members) == self._size:
            self.assembled.set()

    def remove(self, link: Link) -> None:
        self.members = [other for other in self.members if other is not link]
        if self.members:
            self.leader.post("voice.lead")


async def ask_each(links: Sequence[Link], method: str, *arguments: Any) -> list[Any]:
    """The answers of those that survive the call. A failure is raised once all have finished."""
    links = list(links)
    outcomes = await asyncio.gather(
        *(link.call(method, *arguments) for link in links), return_exceptions=True
    )
    answers = [outcome for link, outcome in zip(links, outcomes, strict=True) if not link.broken]
    for answer in answers:
        if isinstance(answer, BaseException):
            raise answer
    return answers
