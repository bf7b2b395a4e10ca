"""Runs a servable in a supervised child process, where its crashes and hangs harm nothing else.

From the bottom up: `frames` carries bytes, `link` makes calls and streams of them, and `supervisor` keeps an
object alive at the far end. Those three suit any object. `tenant`, `leases` and this module add servables.
"""

from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import aclosing
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from tensorgate.config.specs import Spec
from tensorgate.core.metrics.stats import OPEN_RUNS, Stats
from tensorgate.core.scheduling.threads import ThreadPool
from tensorgate.core.servable import Call, Description, Leaser, Message, Servable
from tensorgate.core.tensors import Tensors
from tensorgate.errors import Error
from tensorgate.isolation.calls import asked, given, outgoing, received
from tensorgate.isolation.leases import Borrower, Lender
from tensorgate.isolation.link import Link
from tensorgate.isolation.supervisor import Supervisor
from tensorgate.isolation.tenant import BuilderClass, Report, Tenant


def build(
    spec: Spec, path: Path | None, stats: Stats, pool: ThreadPool, lease: Leaser, builder_class: BuilderClass
) -> Servable:
    inner = replace(spec, isolation="none")
    tenant = partial(Tenant, builder_class, inner, path, stats.version, pool.budget)
    return Isolated(spec, tenant, stats, lease)


def _borrowing(tenant: partial[Tenant], link: Link) -> Tenant:
    return tenant(Borrower(link))


class Isolated(Servable):
    can_block = True

    def __init__(self, spec: Spec, tenant: partial[Tenant], stats: Stats, lease: Leaser) -> None:
        self._stats = stats
        self._busy_slots = self._open_runs = 0
        self._supervisor = Supervisor(
            f"model {spec.name!r}",
            partial(_borrowing, tenant),
            spec.give_up_s,
            partial(Lender, lease),
            self._absorb,
        )

    @property
    def description(self) -> Description:
        return self._description

    def outage(self) -> str | None:
        return self._supervisor.link.broken

    def notes(self) -> Mapping[str, str]:
        return {**self._notes, "isolation": "a process of its own"}

    async def infer(self, inputs: Tensors, call: Call) -> Tensors:
        return await asked(self._supervisor.link, ("infer",), self._description, inputs, call)

    async def stream(self, inputs: Tensors, call: Call) -> AsyncGenerator[Tensors]:
        answers = self._supervisor.link.stream(
            "stream", given(self._description, inputs, call), outgoing(call)
        )
        async with aclosing(answers):
            async for answer in answers:
                yield received(call, answer)

    def session(
        self, messages: AsyncIterator[Message | Error], call: Call
    ) -> AsyncGenerator[Message | Error]:
        return self._supervisor.link.stream("session", messages, outgoing(call))

    def close(self) -> None:
        self._supervisor.close()
        with self._stats.lock:
            self._set_levels(0, 0)

    def _absorb(self, report: Report) -> None:
        if report.description:
            self._description = report.description
        self._notes = report.notes
        stats = self._stats
        with stats.lock:
            if report.description:
                stats.slots, stats.streams = report.slots, report.streams
            self._set_levels(report.busy_slots, report.open_runs)
            report.add_to(stats)

    def _set_levels(self, busy_slots: int, open_runs: int) -> None:
        """By differences, since a copy that is being replaced shares the `Stats`."""
        self._stats.busy_slots += busy_slots - self._busy_slots
        if open_runs != self._open_runs:
            self._stats.counts[OPEN_RUNS] += open_runs - self._open_runs
        self._busy_slots, self._open_runs = busy_slots, open_runs
