"""The batch policy of encoders: rows of about one length share a run, whichever requests they came in."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from time import monotonic

import numpy as np

from tensorgate.backends.huggingface.tokenizer import Row
from tensorgate.core.scheduling.batching import Batcher
from tensorgate.core.scheduling.queue import LOOKAHEAD, Job, JobQueue, Outcome, rank
from tensorgate.core.servable import Call, Runner
from tensorgate.core.tensors import Array, Tensors

PADDING_SHARE = 1 / 16
FREE_PADDING = 16
"""A run's fixed cost, in tokens. A batch may have this much padding, plus that share of its real tokens."""


@dataclass(slots=True)
class _Progress:
    rows: Sequence[Row]
    vectors: Array
    waiting: dict[int, list[int]] = field(default_factory=dict)
    """By length, the places of the rows that no run has taken yet."""
    answered: list[int] = field(default_factory=list)
    started: float = math.inf


class LengthBatcher(Batcher):
    """A batch policy that gives one vector for each of a request's rows, over as many runs as that takes.

    Requests of one priority take turns to start a batch, which fills up with anyone's rows of about the
    same length. A request stays in the queue until its last row is taken. With its padding, a batch has
    at most `max_tokens`, unless it is a single row. A request of tensors has a run of its own.
    """

    optional = False

    def __init__(
        self, runner: Runner, encode: Callable[[Sequence[Row]], Array], width: int | None, max_tokens: int
    ) -> None:
        """`encode` makes one run, and gives `width` numbers for each row, or with None an object."""
        super().__init__(runner, "by length" if max_tokens else "off, since it would change the answers")
        self._encode = encode
        self._width = width
        self._max_tokens = max_tokens

    def job(self, inputs: Sequence[Row] | Tensors, call: Call) -> Job:
        if isinstance(inputs, Mapping):
            return super().job(inputs, call)
        count, width = len(inputs), self._width
        progress = _Progress(
            inputs, np.empty((count, width), np.float32) if width else np.empty(count, object)
        )
        for place, row in enumerate(inputs):
            progress.waiting.setdefault(len(row.ids), []).append(place)
        size = progress.vectors.nbytes + 48 * sum(len(row.ids) for row in inputs)  # Python's integers
        return Job(progress, call, monotonic(), size, len(inputs))

    def take(self, queue: JobQueue, start: int, most: int | None) -> list[Job]:
        groups: list[tuple[Job, int]] = []
        for job in queue.after(start):
            if isinstance(job.inputs, _Progress):
                groups += [(job, length) for length in job.inputs.waiting]
            elif not groups:
                queue.remove([job])
                return [job]
            if len(groups) >= LOOKAHEAD:
                break
        if not groups:
            return []
        leader, first = groups[0]
        taken: dict[Job, list[int]] = {}
        count = real = width = 0
        for job, length in sorted(groups, key=lambda group: (rank(group[0]), abs(group[1] - first))):
            places = job.inputs.waiting[length]
            while places:
                room = min(self._max_tokens, (real + length) * (1 + PADDING_SHARE) + FREE_PADDING)
                if count and max(width, length) * (count + 1) > room:
                    break
                taken.setdefault(job, []).append(places.pop())
                count, real, width = count + 1, real + length, max(width, length)
            else:
                del job.inputs.waiting[length]
        queue.remove([job for job in taken if not job.inputs.waiting])
        if leader.inputs.waiting:
            queue.move_to_back(leader)
        return [_part(job, places) for job, places in taken.items()]

    def run(self, jobs: list[Job]) -> list[Outcome]:
        if isinstance(jobs[0].inputs, Mapping):
            return super().run(jobs)
        try:
            vectors = self._encode([row for job in jobs for row in job.inputs])
        except Exception as error:  # one request must not fail its neighbours
            return [error] if len(jobs) == 1 else [self.run([job])[0] for job in jobs]
        end = 0
        return [vectors[end : (end := end + job.rows)] for job in jobs]


def _part(whole: Job, places: list[int]) -> Job:
    rows = [whole.inputs.rows[place] for place in places]
    return Job(rows, whole.call, whole.arrived, rows=len(rows), finish=partial(_finish_part, whole, places))


def _finish_part(whole: Job, places: list[int], outcome: Outcome) -> None:
    """Several threads may finish parts of one request at once."""
    if isinstance(outcome, Exception) or not whole.call.ran:
        whole.finish(outcome)
        return
    progress: _Progress = whole.inputs
    progress.started = min(progress.started, whole.call.ran[1])
    progress.vectors[places] = outcome
    progress.answered.extend(places)
    if len(progress.answered) == whole.rows:
        whole.call.ran = (whole.arrived, progress.started, monotonic())
        whole.finish(progress.vectors)
