"""Numbers every request, and judges its answer."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from enum import Enum
from time import monotonic
from typing import NamedTuple

from soak.models import MARKS, MEMBERS

NUMBERS = 2**21
"""A request's number is unique among this many, so that the sum of a sequence is still exact in FP32."""
PATIENCE_S = 60.0
"""How long a reply, or the effect of a fault, may take before it counts as missing."""
EXAMPLES = 5


class Answer(NamedTuple):
    values: list[float]
    model: str | None = None
    """What the reply says about itself, where its protocol has a place for that. Likewise the rest."""
    version: int | None = None
    id: str | None = None


class Refused(Exception):
    def __init__(self, status: int, message: str) -> None:
        """`status` is HTTP's, also for a gRPC call."""
        super().__init__(f"{status} {message}")
        self.status = status


class Outcome(Enum):
    RIGHT = "right"
    EXCUSED = "refused with cause"
    WRONG = "wrong"
    FAILED = "failed"
    SILENT = "no reply"


Send = Callable[[int], Awaitable[Answer]]
"""Sends x = [[number, 0]]. It raises `Refused` for an error reply, and `OSError` for none."""


class Ledger:
    def __init__(self) -> None:
        self.counts: Counter[tuple[str, Outcome]] = Counter()
        """By route."""
        self.examples: defaultdict[Outcome, list[str]] = defaultdict(list)
        self._numbers = itertools.count(1)
        self._valid_until: defaultdict[str, dict[float, float]] = defaultdict(lambda: {1: math.inf})
        self._excused_until: dict[tuple[str, int], float] = {}

    def total(self, *outcomes: Outcome) -> int:
        return sum(count for (_, outcome), count in self.counts.items() if outcome in outcomes)

    def allow(self, model: str, version: int) -> None:
        """This version may answer from now on."""
        self._valid_until[model][version] = math.inf

    def allow_only(self, model: str, version: int) -> None:
        """No other version may answer a request that is sent from now on."""
        now = monotonic()
        versions = {other: min(until, now) for other, until in self._valid_until[model].items()}
        self._valid_until[model] = versions | {version: math.inf}

    @contextmanager
    def excusing(self, model: str, *statuses: int) -> Iterator[None]:
        """Requests to this model that overlap the block may be refused in these ways."""
        keys = [(model, status) for status in statuses]
        self._excused_until |= dict.fromkeys(keys, math.inf)
        try:
            yield
        finally:
            self._excused_until |= dict.fromkeys(keys, monotonic())

    async def ask(self, route: str, model: str, send: Send) -> bool:
        """Whether the answer was right."""
        number, sent = next(self._numbers) % NUMBERS, monotonic()
        try:
            problem = self._mistake(model, number, sent, await send(number))
            outcome = Outcome.WRONG if problem else Outcome.RIGHT
        except Refused as refusal:
            excused = sent <= self._excused_until.get((model, refusal.status), 0)
            outcome, problem = Outcome.EXCUSED if excused else Outcome.FAILED, str(refusal)
        except OSError as error:
            outcome, problem = Outcome.SILENT, repr(error)
        except (ValueError, LookupError, TypeError) as error:
            outcome, problem = Outcome.WRONG, f"the reply cannot be read: {error!r}"
        self.counts[route, outcome] += 1
        if problem and len(examples := self.examples[outcome]) < EXAMPLES:
            examples.append(f"{route}, {model}, request {number}: {problem}")
        return not problem

    def _mistake(self, model: str, number: int, sent: float, answer: Answer) -> str | None:
        if answer.model not in (None, model) or answer.id not in (None, str(number)):
            return f"{answer} is meant for another request"
        members = MEMBERS.get(model) or (model,)
        first, second = answer.values
        if first != number + sum([MARKS.get(member, 0) for member in members]):
            return f"{answer} has the wrong value"
        version = second - (len(members) - 1)
        if model not in MEMBERS and answer.version not in (None, version):
            return f"{answer} was computed by version {version:g}"
        if sent > self._valid_until[members[0]].get(version, 0):
            return f"{answer} is from version {version:g}, which should not be serving"
        return None
