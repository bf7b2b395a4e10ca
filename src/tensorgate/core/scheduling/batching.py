"""Batch policies, which run several requests as one without changing their answers."""

import logging
import random
import time
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal

from tensorgate.core.scheduling import rows
from tensorgate.core.scheduling.probe import MAX_ROWS, Verdict, made_up_requests, probe
from tensorgate.core.scheduling.queue import MAX_LIST_BYTES, Job, JobQueue, Outcome
from tensorgate.core.scheduling.settings import Batching
from tensorgate.core.scheduling.steps import Steps
from tensorgate.core.servable import Call, Runner
from tensorgate.core.tasks import TENSORS
from tensorgate.core.tensors import Span, Tensors
from tensorgate.errors import Aborted, InvalidArgument, Unavailable

log = logging.getLogger(__name__)

SAMPLE_EVERY = 32
"""Under automatic batching, one request in every so many batches is also run alone, and compared."""
TRIAL_ROWS = 8
TRIAL_EVERY_S = 1.0


class Batcher:
    """A model's batch policy: which waiting jobs share a run, and how that run is made.

    The model calls `job` for each request, `take` under its lock whenever a slot is free, and then `run`
    on that slot's thread. This class runs each job alone, and its subclasses know when jobs may be joined.
    """

    max_rows = 1
    max_wait_s = 0.0
    _pad_lengths = False
    merges = False
    """Whether a run of several jobs is known to be safe."""
    proven = False
    """Whether the graph and a probe both showed the rows to be independent."""
    optional = True
    """Whether a request may go straight to the runner when a slot is free."""

    def __init__(self, runner: Runner, status: str) -> None:
        self._runner = runner
        self.status = status
        self._merged: dict[int, tuple[Call, list[Job]]] = {}
        """The runs in progress that stand for other calls than their own."""
        self._extra_inputs = {n for each in runner.description.signatures.values() for n in each.extra_inputs}

    def job(self, inputs: Any, call: Call) -> Job:
        key, count = self.classify(inputs, call)
        return Job(inputs, call, time.monotonic(), call.task.size(inputs), count, key)

    def take(self, queue: JobQueue, start: int, most: int | None) -> list[Job]:
        """Remove the next run's jobs from the queue, beginning with the one at `start`.

        A policy may instead return parts of jobs, whose `finish` completes the whole with its last part.
        """
        if self.max_rows == 1 and not self.merges and (count := self._runner.takes_lists) > 1:
            jobs = queue.next_list(count, start)[:most]
        else:
            jobs = queue.next_batch(self.max_rows, start)[0][:most]
        queue.remove(jobs)
        return jobs

    def classify(self, inputs: Tensors, call: Call) -> tuple[Hashable | None, int]:
        """A request's `Job.key` and `Job.rows`."""
        count = rows.row_count(inputs) if call.task is TENSORS else None
        if not count or count >= self.max_rows or call.state is not None or call.suspect:
            return None, count or 1
        if self._extra_inputs and not self._extra_inputs.isdisjoint(inputs):  # they have no rows
            return None, count
        return (call.signature, call.outputs, call.process, self._likeness(inputs)), count

    def run(self, jobs: list[Job]) -> list[Outcome]:
        """A result or an exception for each job."""
        if len(jobs) > 1:
            if not self.merges:
                return self._unmerged(jobs)
            try:
                return list(self._together(jobs))
            except Exception as error:
                return self._after_failure(jobs, error)
        return [self._alone(job) for job in jobs]

    def abandon(self, call: Call) -> None:
        """Nobody waits for this call any more. A run that is for such calls alone is asked to stop."""
        call.abandoned = True
        self._runner.interrupt(call)
        for merged, jobs in self._merged.copy().values():
            if not merged.abandoned and all(job.call.abandoned for job in jobs):
                self.abandon(merged)

    def steps(self, jobs: list[Job]) -> Steps[list[Outcome]]:
        """`run`, which a loop may begin if the jobs are small and need no more than one crossing."""
        cross = self._runner.steps
        if cross and sum([job.size for job in jobs]) <= MAX_LIST_BYTES:
            if len(jobs) == 1 or (self.max_rows == 1 and not self.merges):
                with _as_list(jobs) as requests:
                    return (yield from cross(requests))
            if self._merges_unchecked(jobs):
                try:
                    with self._joined(jobs) as request:
                        [outputs] = yield from cross([request])
                    if isinstance(outputs, Exception):
                        raise outputs
                    return list(rows.part(outputs, [job.rows for job in jobs]))
                except Exception as error:
                    yield None
                    return self._after_failure(jobs, error)
        yield None
        return self.run(jobs)

    def _merges_unchecked(self, jobs: list[Job]) -> bool:
        """Whether `run` would join these jobs and do nothing else. If so, they count as run."""
        return self.merges and not self._pad_lengths  # padding can make small requests a huge batch

    def _after_failure(self, jobs: list[Job], error: Exception) -> list[Outcome]:
        if isinstance(error, Unavailable):  # its process has gone, and each request would find the same
            return [error] * len(jobs)
        log.debug("a batch failed, so its requests run one by one: %r", error)
        return [self._alone(job) for job in jobs]

    def _unmerged(self, jobs: list[Job]) -> list[Outcome]:
        with _as_list(jobs) as requests:
            return list(self._runner.run_each(requests))

    def _likeness(self, inputs: Tensors) -> Hashable:
        return frozenset([(name, array.dtype, array.shape[1:]) for name, array in inputs.items()])

    def _together(self, jobs: list[Job], padded_rows: int = 0) -> list[Tensors]:
        with self._joined(jobs, padded_rows) as (inputs, call):
            outputs = self._runner.run(inputs, call)
        return rows.part(outputs, [job.rows for job in jobs], padded_rows)

    @contextmanager
    def _joined(self, jobs: list[Job], padded_rows: int = 0) -> Iterator[tuple[Tensors, Call]]:
        deadlines = [job.call.deadline for job in jobs if job.call.deadline is not None]
        latest = max(deadlines) if len(deadlines) == len(jobs) else None
        first = jobs[0].call
        call = Call(signature=first.signature, outputs=first.outputs, deadline=latest)
        call.process, call.suspect = first.process, first.suspect
        self._merged[id(call)] = call, jobs
        try:
            yield rows.join([job.inputs for job in jobs], padded_rows, self._pad_lengths), call
        finally:
            del self._merged[id(call)]

    def _alone(self, job: Job) -> Outcome:
        if job.call.abandoned:
            return Aborted("nobody waits for this call any more")
        try:
            return self._runner.run(job.inputs, job.call)
        except Exception as error:
            return error


@contextmanager
def _as_list(jobs: list[Job]) -> Iterator[list[tuple[Any, Call]]]:
    def answer(job: Job, outcome: Outcome) -> None:
        job.call.ran = (job.arrived, started, time.monotonic())
        job.finish(outcome)

    started = time.monotonic()
    for job in jobs:
        job.call.answer_early = partial(answer, job)
    try:
        yield [(job.inputs, job.call) for job in jobs]
    finally:
        for job in jobs:
            job.call.answer_early = None


class UnbatchedTasks(Batcher):
    """For a runner of other tasks than tensors, whose requests have no rows to join or shapes to time."""

    optional = False

    def classify(self, inputs: Any, call: Call) -> tuple[Hashable | None, int]:
        return None, 1


class ConfiguredBatcher(Batcher):
    """Joins requests within the limits that the operator set, with no check of the answers."""

    def __init__(self, runner: Runner, limits: Batching) -> None:
        super().__init__(runner, f"on as configured, up to {limits.max_size} rows")
        self._limits = limits
        self._pad_lengths = limits.pad_lengths
        self.merges = runner.takes_lists == 1
        self.max_rows = limits.max_size
        self.max_wait_s = limits.max_wait_s
        self.optional = not (limits.max_wait_s or limits.allowed_sizes or limits.max_request_size)

    def classify(self, inputs: Tensors, call: Call) -> tuple[Hashable | None, int]:
        if (limit := self._limits.max_request_size) is not None and call.task is TENSORS:
            count = rows.row_count(inputs)
            if count is None:
                raise InvalidArgument("this model is batched, so its inputs must share a first dimension")
            if count > limit:
                raise InvalidArgument(f"the request has {count} rows; this model takes at most {limit}")
        return super().classify(inputs, call)

    def _likeness(self, inputs: Tensors) -> Hashable:
        if self._pad_lengths:
            return frozenset([(name, array.dtype, array.ndim) for name, array in inputs.items()])
        if ragged := self._limits.ragged:
            return frozenset([(name, name in ragged or array.shape[1:]) for name, array in inputs.items()])
        return super()._likeness(inputs)

    def _together(self, jobs: list[Job], padded_rows: int = 0) -> list[Tensors]:
        count = sum(job.rows for job in jobs)
        allowed = (size for size in self._limits.allowed_sizes if size >= count)
        return super()._together(jobs, min(allowed, default=0))

    def _alone(self, job: Job) -> Outcome:
        pads = self._limits.allowed_sizes and job.call.task is TENSORS and rows.row_count(job.inputs)
        if job.call.abandoned or not pads:
            return super()._alone(job)
        try:
            return self._together([job])[0]
        except Exception as error:
            return error


class CheckedBatcher(Batcher):
    """Automatic batching. It joins requests once a probe has shown that their answers stay the same.

    It goes on comparing a sample of them with solo runs, and stops for good at the first disagreement.
    """

    def __init__(self, name: str, runner: Runner) -> None:
        super().__init__(runner, "undecided until concurrent requests arrive to probe with")
        self._name = name
        self._next_trial = 0.0
        self._sampled: dict[Hashable, int] = {}
        firsts = [spec.shape[0] for spec in runner.description.signature().inputs.values() if spec.shape]
        self._most_rows = min(
            (dim.high for dim in firsts if isinstance(dim, Span) and dim.high), default=MAX_ROWS
        )
        self.max_rows = min(TRIAL_ROWS, self._most_rows)
        for requests in made_up_requests(runner.description.signature()):
            if verdict := probe(runner, requests[: self._most_rows], Call()):
                self._accept(verdict)
                break

    def run(self, jobs: list[Job]) -> list[Outcome]:
        if len(jobs) == 1:
            return [self._alone(jobs[0])]
        if self.max_rows == 1 and not self.merges:
            return self._unmerged(jobs)
        if not self.merges and time.monotonic() >= self._next_trial:
            call = Call(outputs=jobs[0].call.outputs)
            if verdict := probe(self._runner, [job.inputs for job in jobs], call):
                self._accept(verdict)
                log.info("model %r: batching is %s", self._name, self.status)
            self._next_trial = time.monotonic() + TRIAL_EVERY_S
        if self.merges:
            outcomes = super().run(jobs)
            if not self._sample_due(jobs[0].key) or self._sample_agrees(jobs, outcomes):
                return outcomes
        return [self._alone(job) for job in jobs]

    def _merges_unchecked(self, jobs: list[Job]) -> bool:
        seen = self._sampled.get(jobs[0].key, 0)
        if unchecked := self.merges and seen % SAMPLE_EVERY > 0:
            self._sampled[jobs[0].key] = seen + 1
        return unchecked

    def _accept(self, verdict: Verdict) -> None:
        self.merges, self.proven = verdict.max_rows > 1, verdict.agrees
        self.max_rows = min(verdict.max_rows, self._most_rows)
        self.status = (
            f"on, up to {self.max_rows} rows: {verdict.reason}" if self.merges else f"off: {verdict.reason}"
        )

    def _sample_due(self, key: Hashable) -> bool:
        """The first batch of each shape is checked, since the probe saw only one shape."""
        if len(self._sampled) > 4096:
            self._sampled.clear()
        seen = self._sampled.get(key, 0)
        self._sampled[key] = seen + 1
        return seen % SAMPLE_EVERY == 0

    def _sample_agrees(self, jobs: list[Job], outcomes: list[Outcome]) -> bool:
        job, merged = random.choice(list(zip(jobs, outcomes, strict=True)))
        if isinstance(merged, Exception):
            return True  # it has already been retried alone
        alone = self._alone(job)
        if job.call.abandoned or isinstance(alone, Unavailable):
            return True  # it says nothing about merging
        if isinstance(alone, Exception):
            reason = "a request that fails alone was answered in a batch"
        elif name := rows.difference(merged, alone, self._runner.tolerance):
            reason = f"output {name!r} of a live request differed between merged and solo runs"
        else:
            return True
        self._accept(Verdict(1, reason))
        log.warning("model %r: batching is now %s", self._name, self.status)
        return False


def choose_batcher(name: str, runner: Runner, wanted: Literal["auto", "off"] | Batching) -> Batcher:
    if runner.description.tasks[0] is not TENSORS:
        return UnbatchedTasks(runner, "off: it has other tasks than tensors")
    if wanted == "off":
        return Batcher(runner, "off as configured")
    if isinstance(wanted, Batching):
        return ConfiguredBatcher(runner, wanted)
    if runner.takes_lists > 1:
        return Batcher(runner, f"lists of up to {runner.takes_lists} requests")
    if reason := runner.traits.mixes_rows:
        return Batcher(runner, f"off: {reason}")
    return CheckedBatcher(name, runner)
