"""What to load, keep and call: a pure function of what is offered, what serves and what was decided."""

import math
from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from typing import NamedTuple

from tensorgate.config.specs import VersionPolicy
from tensorgate.repository.versions import Cause, HeldBack, Identity, Recipe


class Hold(NamedTuple):
    """Why a version may not serve: a check held it back, or it was rolled back."""

    cause: Cause
    reason: HeldBack
    recipe: Recipe | None = None
    """What it is about, so that other files or settings get a new chance. None until they are looked at."""
    recheck_at: float = math.inf
    identity: Identity | None = None
    stored: bool = True
    """False for a hold on a change of settings, which says nothing against the files."""

    def covers(self, recipe: Recipe) -> bool:
        return self.cause == "operator" or self.recipe == recipe


@dataclass
class Decisions:
    """What checks, trials and the operator have decided about the versions of one name."""

    holds: dict[int, Hold] = field(default_factory=dict)
    labels: dict[str, int] = field(default_factory=dict)
    """Those set at run time. Each keeps its version loaded."""
    baseline: int | None = None
    """The version that stays the default while a higher one is on trial."""

    def bars(self, version: int, recipe: Recipe) -> bool:
        return version in self.holds and self.holds[version].covers(recipe)


class Plan(NamedTuple):
    """What should be loaded and called under one name, as things stand."""

    examine: list[int]
    """The versions whose files matter: those wanted, and the unusable ones above them.

    A baseline comes first, so that after a restart the version on trial is never the default. The others come
    highest first.
    """
    load: frozenset[int]
    """Those that are wanted and do not serve yet."""
    keep: Set[int]
    """Those that go on serving. The others retire."""
    default: int | None
    candidate: int | None
    """The version on trial."""


def plan(
    policy: VersionPolicy,
    offered: Set[int],
    serving: Mapping[int, Recipe],
    unready: Set[int],
    decided: Decisions,
) -> Plan:
    """`unready` versions have failed to load, or their files are still changing.

    It may be asked at any moment, also halfway through a load. An unusable version yields to the next below,
    and nothing that is fit to serve retires until all that should replace it has loaded.
    """
    held = {n for n, hold in decided.holds.items() if n not in serving or hold.covers(serving[n])}
    unusable = held | (unready - serving.keys())
    examine = _candidates(policy, offered, unusable)
    top = max(set(examine) - unusable, default=-1)
    named = {decided.baseline, *(offered & set(decided.labels.values()))}
    allowed = offered if policy.specific is None else offered & set(policy.specific)
    examine = sorted(
        {*examine, *(n for n in allowed if n in named and n < top)},
        key=lambda n: (n != decided.baseline, -n),
    )
    wanted = set(examine) - unusable
    load = frozenset(wanted - serving.keys())
    fit = serving.keys() - held

    if not examine:
        keep = set()
    elif load or not wanted:
        keep = fit or set(serving)  # a held version answers only while there is no other
    else:
        keep = wanted | {n for n in fit if n in named and n < top}

    highest = max(keep, default=None)
    if decided.baseline in keep & fit and decided.baseline != highest:
        return Plan(examine, load, keep, default=decided.baseline, candidate=highest)
    return Plan(examine, load, keep, default=highest, candidate=None)


def _candidates(policy: VersionPolicy, offered: Set[int], unusable: Set[int]) -> list[int]:
    if policy.specific is not None:
        return sorted(offered & set(policy.specific), reverse=True)
    found, usable = [], 0
    for version in sorted(offered, reverse=True):
        if usable == policy.latest:
            break
        found.append(version)
        usable += version not in unusable
    return found
