"""A pipeline once its wiring has been checked, and the order in which its nodes can run."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tensorgate.core.servable import Signature
from tensorgate.core.tensors import Dim, TensorSpec

REQUEST = "request"
RESPONSE = "response"

Level = tuple[str, ...]
"""The splits that something is inside, outermost first, each named after the node that made it."""


@dataclass(frozen=True, slots=True)
class Feed:
    """One tensor's way from a node, or the request, to a node or the response."""

    name: str
    """Its name where it arrives."""
    node: str
    output: str
    """Its real name at `node`, not its alias."""
    gathers: Level
    """The splits whose shards are stacked on the way, each adding a leading dimension."""
    spec: TensorSpec
    """What arrives."""
    batch: int = 0
    """1 if a tensor that lacks a first dimension gets one of size 1 on the way, and -1 for the reverse."""


@dataclass(frozen=True, slots=True)
class Step:
    """One node, with the tensors that it reads."""

    name: str
    feeds: tuple[Feed, ...]
    level: Level
    """It runs once for each shard of these splits."""
    streams_before: int = 0
    """How many streaming nodes lead to its outputs, itself included. It runs for each answer of the last."""


@dataclass(frozen=True, slots=True)
class Topology:
    """The nodes and links of a pipeline whose wiring has been checked. All its requests share it."""

    signature: Signature
    steps: tuple[Step, ...]
    """Each comes after those that feed it."""
    outputs: tuple[Feed, ...]
    splits: Mapping[str, Dim]
    """The number of shards that each splitting node makes: fixed, or a span if the tensor decides."""
    streaming: frozenset[str] = frozenset()
    """The nodes that give any number of answers. Each is downstream of the one before."""


class ScheduledStep(NamedTuple):
    """What one request needs of one step."""

    step: Step
    outputs: tuple[str, ...]
    """Those that something reads."""


class Stage(NamedTuple):
    """Jobs that may overlap. They all need every earlier stage, so nothing is lost by waiting for it."""

    jobs: tuple[ScheduledStep, ...]
    spent: tuple[str, ...]
    """The nodes whose outputs nothing reads after this stage."""


def schedule(topology: Topology, wanted: Collection[str]) -> tuple[Stage, ...]:
    """The work behind the `wanted` outputs, and no more. In a plain chain each stage has one job."""
    read: dict[str, set[str]] = {}
    for feed in topology.outputs:
        if feed.name in wanted:
            read.setdefault(feed.node, set()).add(feed.output)
    still_read = set(read)
    for step in reversed(topology.steps):
        for feed in step.feeds if step.name in read else ():
            read.setdefault(feed.node, set()).add(feed.output)

    stages = []
    for group in reversed(
        _groups([step for step in topology.steps if step.name in read], topology.streaming)
    ):
        sources = {feed.node for step in group for feed in step.feeds}
        jobs = tuple(ScheduledStep(step, tuple(sorted(read[step.name]))) for step in group)
        stages.append(Stage(jobs, () if topology.streaming else tuple(sources - still_read)))
        still_read |= sources
    return tuple(reversed(stages))


def _groups(steps: list[Step], streaming: Collection[str]) -> list[list[Step]]:
    """A streaming step comes alone, after all those that do not depend on it."""
    groups = []
    for count in range(len(streaming) + 1):
        alike = [step for step in steps if step.streams_before == count]
        groups += [[step] for step in alike if step.name in streaming]
        groups += _series([step for step in alike if step.name not in streaming])
    return groups


def _series(steps: list[Step]) -> list[list[Step]]:
    """Cut the steps wherever all those after the cut depend on all those before it."""
    lineage: dict[str, int] = {}  # a bit for the position of a step and of each of its ancestors
    for position, step in enumerate(steps):
        lineage[step.name] = 1 << position
        for feed in step.feeds:
            lineage[step.name] |= lineage.get(feed.node, 0)
    groups, end, common = [], len(steps), -1
    for position in reversed(range(len(steps))):
        common &= lineage[steps[position].name]
        earlier = (1 << position) - 1
        if common & earlier == earlier:
            groups.append(steps[position:end])
            end = position
    return groups[::-1]
