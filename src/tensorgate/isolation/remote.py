"""A servable in another process: the host that holds it there, and the remote servable that calls it.

Isolation, `--workers` and Ray all use these two, and differ only in the channel between them.
"""

import asyncio
import itertools
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Mapping
from contextlib import aclosing, contextmanager, suppress
from dataclasses import dataclass, fields, replace
from functools import lru_cache
from operator import attrgetter
from time import monotonic
from typing import Any, NamedTuple

from tensorgate.core.metrics.request_ids import request_id
from tensorgate.core.metrics.stats import OPEN_RUNS, QUEUED_ELSEWHERE, ROW_BOUNDS, Histogram, Stats
from tensorgate.core.servable import Call, Caller, Description, Message, Servable, Via
from tensorgate.core.tasks import TENSORS, Task
from tensorgate.errors import Error, Unavailable
from tensorgate.isolation.channel import Channel
from tensorgate.isolation.link import Link
from tensorgate.isolation.resident import Resident
from tensorgate.isolation.watched_pools import WatchedPool

FOLLOW_S = 0.5
"""How often `connect` asks for a servable's status."""
MAX_TOGETHER = 32
"""Answers of a stream that may cross as one item."""
FIRST = 0
"""The key of a host's first servable."""

_FIELDS = [each.name for each in fields(Call) if each.init]
_VIA, _OUT, _BLOCKING, _TASK, _CALLER = map(_FIELDS.index, ("via", "out", "blocking", "task", "caller"))
_values_of = attrgetter(*_FIELDS)
_plain_via, _via = lru_cache(256)(tuple), lru_cache(256)(Via._make)

Reply = tuple[Any, float | None, Any, int | str | None, Any, Any]
"""A result, and what the servable wrote into its call: the time of its run, its reply, its sequence's id, its
batch and its nodes."""


class RemoteCall(NamedTuple):
    """A request as it crosses to a host."""

    key: int
    """Which of the host's servables it is for."""
    content: Any
    call: Call
    sent: float
    """The caller's clock as it left, since another host's clock differs."""

    def __reduce__(self) -> tuple[Any, ...]:
        call = self.call
        return _remote_call, (self.key, self.content, pack_call(call), call.request_id, self.sent)


def _remote_call(key: int, content: Any, packed: list[Any], own_id: bytes, sent: float) -> RemoteCall:
    (call := unpack_call(packed)).request_id = own_id
    return RemoteCall(key, content, call, sent)


class Report(NamedTuple):
    """The state of a hosted servable. Counts and histograms hold what was added since the last report."""

    description: Description | None
    """None if the reader has it already."""
    notes: Mapping[str, str]
    outage: str | None
    slots: tuple[int, int] = (0, 0)
    """Its slots and its parallel streams."""
    busy_slots: int = 0
    open_runs: int = 0
    gauges: Mapping[str, float] = {}
    counts: Mapping[tuple[str, Via | None], int] = {}
    histograms: Mapping[tuple[str, Via | None], Histogram] = {}
    batch_rows: Histogram | None = None


@dataclass(slots=True)
class _Hosted:
    servable: Servable
    stats: Stats
    reported: Description | None = None


class ServableHost(Resident):
    """Holds servables, each under a key, and answers the calls that remote servables send them.

    Its coroutines and generators are for a channel to call. `add` and `remove` may be called from any thread.
    """

    def __init__(self) -> None:
        self._hosted: dict[int, _Hosted] = {}
        self._keys = itertools.count(FIRST)

    def add(self, servable: Servable, stats: Stats, key: int | None = None) -> int:
        key = next(self._keys) if key is None else key
        self._hosted[key] = _Hosted(servable, stats)
        return key

    def remove(self, key: int) -> Servable:
        """The caller closes it."""
        return self._hosted.pop(key).servable

    async def infer(self, request: RemoteCall) -> Reply:
        servable, content, call = self._accept(request)
        with _abandoning(call):
            result = await servable.infer(content, call)
        if call.outputs and servable.description.signature(call.signature).typed:  # the rest need not cross
            result = {name: array for name, array in result.items() if name in call.outputs}
        return make_reply(result, call)

    async def stream(self, request: RemoteCall) -> AsyncGenerator[list[Reply]]:
        servable, content, call = self._accept(request)
        async with aclosing(servable.stream(content, call)) as results:
            replies = []
            with _abandoning(call):
                async for result in results:
                    replies.append(make_reply(result, call))
                    if not call.more_ready or len(replies) == MAX_TOGETHER:
                        yield replies
                        replies = []

    async def session(
        self, request: RemoteCall, messages: AsyncIterator[Message | Error]
    ) -> AsyncGenerator[Message | Error]:
        servable, _, call = self._accept(request)
        async with aclosing(servable.session(messages, call)) as replies:
            with _abandoning(call):
                async for reply in replies:
                    yield reply

    async def status(self, key: int, describe: bool) -> Report:
        """A report with no measurements, for which any number of callers may ask."""
        servable = self._servable(key)
        return Report(servable.description if describe else None, servable.notes(), servable.outage())

    def report(self) -> dict[int, Report]:
        """By key. It takes the measurements out of the statistics, so each is reported once."""
        return {key: _take_report(hosted) for key, hosted in self._hosted.copy().items()}

    def report_on(self, key: int) -> Report:
        return _take_report(self._hosted[key])

    def busy_s(self) -> float:
        on_threads = (monotonic() - began for began in WatchedPool.running.copy().values())
        return max([0.0, *on_threads, *(each.servable.busy_s() for each in self._hosted.copy().values())])

    def close(self) -> None:
        for hosted in self._hosted.values():
            hosted.servable.close()

    def _servable(self, key: int) -> Servable:
        if (hosted := self._hosted.get(key)) is None:
            raise Unavailable("this copy of the model has been unloaded; retry")
        return hosted.servable

    def _accept(self, request: RemoteCall) -> tuple[Servable, Any, Call]:
        """Puts the call's times on this clock, and this process's defaults into its tensors."""
        key, content, call, sent = request
        servable, offset = self._servable(key), monotonic() - sent
        call.began += offset
        if call.deadline is not None:
            call.deadline += offset
        return servable, with_defaults(servable.description, content, call), call


class RemoteState:
    """What the caller knows of a hosted servable, from its reports. Their measurements go into `stats`."""

    description: Description

    def __init__(self, stats: Stats, notes: Mapping[str, str]) -> None:
        """`notes` say where it runs, and are shown with its own."""
        self.notes = self._own_notes = notes
        self.outage: str | None = None
        self.copies = 1
        """How many run, each with the slots that a report gives."""
        self._stats = stats
        self._slots = self._slots_shown = (0, 0)
        self._busy_slots = self._open_runs = 0

    def update(self, *reports: Report) -> None:
        """Take a report from each copy that was asked. With none, it is idle or has gone."""
        stats = self._stats
        gauges: dict[str, float] = {}
        with stats.lock:
            for report in reports:
                self.description = report.description or self.description
                self.notes, self._slots = {**report.notes, **self._own_notes}, report.slots
                for name, level in report.gauges.items():
                    gauges[name] = gauges.get(name, 0) + level / (
                        len(reports) if name.endswith("ratio") else 1
                    )
                for key, count in report.counts.items():
                    stats.counts[key] += count
                for key, histogram in report.histograms.items():
                    known = stats.histograms.get(key, Histogram(histogram.bounds))
                    stats.histograms[key] = known + histogram
                if report.batch_rows:
                    stats.batch_rows += report.batch_rows
            self.outage = reports[0].outage if reports and all(each.outage for each in reports) else None
            stats.gauges = stats.gauges | gauges
            # Only changes are written, since a copy that is being replaced shares the statistics.
            if (slots := (self.copies * self._slots[0], self.copies * self._slots[1])) != self._slots_shown:
                stats.slots, stats.streams = self._slots_shown = slots
            busy_slots, open_runs = sum(r.busy_slots for r in reports), sum(r.open_runs for r in reports)
            stats.busy_slots += busy_slots - self._busy_slots
            if open_runs != self._open_runs:
                stats.counts[OPEN_RUNS] += open_runs - self._open_runs
            self._busy_slots, self._open_runs = busy_slots, open_runs


class RemoteServable(Servable):
    """A servable that lives in a `ServableHost`, at the other end of a channel.

    It carries any task, and sessions, with their deadlines and cancellation. `channel` is asked on each call,
    since a restarted child has a new one. Whoever makes it keeps `state` up to date, until `release`.
    """

    can_block = True

    def __init__(
        self, channel: Callable[[], Channel], key: int, state: RemoteState, release: Callable[[], object]
    ) -> None:
        self._channel = channel
        self._key = key
        self._state = state
        self._release = release

    @property
    def description(self) -> Description:
        return self._state.description

    def outage(self) -> str | None:
        return self._channel().broken or self._state.outage

    def notes(self) -> Mapping[str, str]:
        return self._state.notes

    async def infer(self, content: Any, call: Call) -> Any:
        request = self._request(content, call)
        if call.blocking:
            reply = self._channel().call_blocking(ServableHost.infer, request, deadline=call.deadline)
        else:
            reply = await self._channel().call(ServableHost.infer, request)
        return open_reply(reply, call, request.sent)

    async def stream(self, content: Any, call: Call) -> AsyncGenerator[Any]:
        if not is_streamed(self.description, call.task):
            yield await self.infer(content, call)
            return
        request = self._request(content, call)
        async with aclosing(self._channel().stream(ServableHost.stream, request)) as items:
            async for replies in items:
                for reply in replies:
                    yield open_reply(reply, call, request.sent)

    def session(
        self, messages: AsyncIterator[Message | Error], call: Call
    ) -> AsyncGenerator[Message | Error]:
        return self._channel().stream(ServableHost.session, self._request({}, call), messages)

    def close(self) -> None:
        self._release()
        self._state.update()

    def _request(self, content: Any, call: Call) -> RemoteCall:
        content = without_defaults(self.description, content, call)
        if self.description.sessions:  # a graph logs its failures where it runs, so the id is settled here
            request_id(call)
        return RemoteCall(self._key, content, call, monotonic())


def connect(link: Link, key: int, stats: Stats) -> Servable:
    """Reach a servable that other processes share, and whose measurements stay with its host. It blocks."""
    state = RemoteState(stats, {"placement": "one copy for all workers"})
    state.update(link.call_blocking(ServableHost.status, key, True))

    async def follow() -> None:
        while True:
            await asyncio.sleep(FOLLOW_S)
            with suppress(Error):
                state.update(await link.call(ServableHost.status, key, False))

    following = asyncio.run_coroutine_threadsafe(follow(), link.loop)
    return RemoteServable(lambda: link, key, state, following.cancel)


def is_streamed(description: Description, task: Task[Any, Any]) -> bool:
    return task.streams or description.streams or description.sessions


def without_defaults(description: Description, content: Any, call: Call) -> Any:
    """The other process has its own defaults, which a runtime may know by identity."""
    defaults = description.signature(call.signature).defaults if call.task is TENSORS else None
    return {name: x for name, x in content.items() if x is not defaults.get(name)} if defaults else content


def with_defaults(description: Description, content: Any, call: Call) -> Any:
    defaults = description.signature(call.signature).defaults if call.task is TENSORS else None
    return defaults | content if defaults else content


def portable(call: Call) -> Call:
    """Without what only makes sense in the caller's process."""
    return replace(call, out=None, blocking=False) if call.out or call.blocking else call


def pack_call(call: Call) -> list[Any]:
    """The `portable` part of a call, with few classes in it, since each takes microseconds to pickle."""
    values = list(_values_of(call))
    values[_VIA], values[_OUT], values[_BLOCKING] = _plain_via(call.via), None, False
    values[_TASK] = None if call.task is TENSORS else call.task
    values[_CALLER] = call.caller and tuple(call.caller)
    return values


def unpack_call(values: list[Any]) -> Call:
    values[_VIA], values[_TASK] = _via(values[_VIA]), values[_TASK] or TENSORS
    values[_CALLER] = values[_CALLER] and Caller._make(values[_CALLER])
    return Call(*values)


def make_reply(result: Any, call: Call) -> Reply:
    run_s = call.ran and call.ran[2] - call.ran[1]
    return result, run_s, call.reply, call.sequence.id if call.sequence else None, call.batch, call.nodes


def open_reply(reply: Reply, call: Call, sent: float) -> Any:
    """The result, once the rest is in the caller's own call. The round trip counts as time in the queue."""
    result, run_s, call.reply, sequence_id, call.batch, call.nodes = reply
    if run_s is not None:
        now = monotonic()
        continues = call.ran and call.ran[0] == sent  # a slow reader of a stream does not move its start
        started = call.ran[1] if call.ran and continues else max(sent, now - run_s)
        call.ran = sent, started, min(now, started + run_s)
    if call.sequence and sequence_id is not None:
        call.sequence.id = sequence_id
    return result


@contextmanager
def _abandoning(call: Call) -> Iterator[None]:
    try:
        yield
    except BaseException:
        call.abandoned = True
        raise


def _take_report(hosted: _Hosted) -> Report:
    servable, stats, description = hosted.servable, hosted.stats, hosted.servable.description
    news, hosted.reported = None if description is hosted.reported else description, description
    status = news, servable.notes(), servable.outage(), (stats.slots, stats.streams)
    with stats.lock:
        open_runs = stats.counts.pop(OPEN_RUNS, 0)
        added = dict(stats.counts), dict(stats.histograms), stats.batch_rows
        stats.counts.clear()
        stats.histograms.clear()
        stats.counts[OPEN_RUNS], stats.batch_rows = open_runs, Histogram(ROW_BOUNDS)
        gauges = stats.gauges | ({QUEUED_ELSEWHERE: sum(map(len, stats.queues))} if stats.queues else {})
    return Report(*status, stats.busy_slots, open_runs, gauges, *added)
