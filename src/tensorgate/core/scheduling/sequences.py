"""Stateful models: each sequence of calls has a memory of its own, and its calls take turns."""

import secrets
import threading
from collections import OrderedDict, deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from time import monotonic
from typing import Any

from tensorgate.core.scheduling.model import ModelWrapper
from tensorgate.core.scheduling.queue import WaitQueue
from tensorgate.core.scheduling.settings import SequenceLimits
from tensorgate.core.servable import Call, Description, SequenceStep, Servable, Via
from tensorgate.core.tensors import Tensors
from tensorgate.errors import (
    AlreadyExists,
    FailedPrecondition,
    InvalidArgument,
    NotFound,
    Unavailable,
    brief,
)

MAX_ID_LENGTH = 1024
INQUIRY = Via("Python", "in-process", "sequence inquiry", infers=False)
"""A call that only asks whether a sequence is open. It reaches a model wherever a step would."""

Turn = Future[None]


@dataclass(slots=True, eq=False)
class _Sequence:
    id: int | str
    used: float
    state: dict[str, Any] = field(default_factory=dict)
    turns: deque[Turn] = field(default_factory=deque)
    """One for each call in progress, in the order of arrival. Only the first may run."""
    ending: bool = False
    closed: bool = False


class Sequences(ModelWrapper):
    """A stateful model, which keeps a memory for each sequence and runs its calls in their order of arrival.

    A call that fails, is cancelled or runs out of time leaves its sequence as it was, so it can be sent
    again. Idle sequences are dropped when the next call arrives, which needs no timer.
    """

    def __init__(
        self,
        model: Servable,
        limits: SequenceLimits,
        waiting: WaitQueue,
        clock: Callable[[], float] = monotonic,
    ) -> None:
        super().__init__(model)
        self._description = replace(model.description, stateful=True)
        self._limits = limits
        self._waiting = waiting
        self._clock = clock
        self._lock = threading.Lock()
        self._open: OrderedDict[int | str, _Sequence] = OrderedDict()
        """The longest unused comes first."""

    @property
    def description(self) -> Description:
        return self._description

    async def infer(self, inputs: Tensors, call: Call) -> Any:
        if call.via == INQUIRY and call.sequence:
            raise self._answer_inquiry(call.sequence.id)
        step = _checked_step(call)
        turn = Turn()
        with self._lock:
            self._drop_idle()
            sequence = self._start(step) if step.start else self._find(step)
            sequence.ending = step.end
            sequence.turns.append(turn)
            must_wait = len(sequence.turns) > 1
        succeeded = False
        try:
            if must_wait:
                await self._waiting.until(turn, call.task.size(inputs), call)
                if sequence.closed:
                    raise NotFound(f"sequence {brief(step.id)} is not open, because its first request failed")
            # A run can outlast a caller that gave up, so it writes to a copy.
            call.state = state = dict(sequence.state)
            outputs = await self._model.infer(inputs, call)
            sequence.state, succeeded = state, True
            return outputs
        finally:
            self._leave(sequence, turn, step, succeeded)

    def close(self) -> None:
        self._open.clear()
        super().close()

    def _answer_inquiry(self, sequence_id: int | str) -> AlreadyExists | NotFound:
        """Either answer is an error, so that no wrapper takes the call for a step."""
        with self._lock:
            self._drop_idle()
            found = sequence_id in self._open if sequence_id else bool(self._open)
        return AlreadyExists("it is open") if found else NotFound("it is not open")

    def _start(self, step: SequenceStep) -> _Sequence:
        if len(self._open) >= self._limits.max_open:
            raise Unavailable(
                f"the limit of {self._limits.max_open} open sequences is reached; end one first"
            )
        if other := self._open.get(step.id):
            if other.ending:
                raise FailedPrecondition(
                    f"sequence {brief(step.id)} is still ending; start it again afterwards"
                )
            raise AlreadyExists(f"sequence {brief(step.id)} is already open; end it, or use another id")
        while not step.id or step.id in self._open:
            # Random, so that a client whose sequence has expired cannot land in somebody else's.
            step.id = secrets.randbits(53)  # more would be rounded by JavaScript
        sequence = self._open[step.id] = _Sequence(step.id, self._clock())
        return sequence

    def _find(self, step: SequenceStep) -> _Sequence:
        sequence = self._open.get(step.id)
        if sequence is None or sequence.ending:
            raise NotFound(f"sequence {brief(step.id)} is not open: it has ended, expired or never started")
        return sequence

    def _leave(self, sequence: _Sequence, turn: Turn, step: SequenceStep, succeeded: bool) -> None:
        with self._lock:
            was_first = sequence.turns[0] is turn
            sequence.turns.remove(turn)
            following = sequence.turns[0] if was_first and sequence.turns else None
            if step.end if succeeded else step.start:
                sequence.closed = True
                del self._open[sequence.id]
            elif not sequence.closed:
                sequence.ending &= not step.end
                self._touch(sequence)
        if following:
            following.set_result(None)

    def _touch(self, sequence: _Sequence) -> None:
        sequence.used = self._clock()
        self._open.move_to_end(sequence.id)

    def _drop_idle(self) -> None:
        if not self._limits.idle_s:
            return
        cutoff = self._clock() - self._limits.idle_s
        while (oldest := next(iter(self._open.values()), None)) and oldest.used < cutoff:
            if oldest.turns:
                self._touch(oldest)
            else:
                del self._open[oldest.id]


async def is_open(model: Servable, sequence_id: int | str, deadline: float | None, blocking: bool) -> bool:
    """Whether a stateful model, in any process, has this sequence open. 0 asks whether it has any.

    It raises if the model cannot be reached.
    """
    if model.dormant:
        return False
    signature = next(iter(model.description.signatures))
    call = Call(INQUIRY, deadline, signature=signature, sequence=SequenceStep(sequence_id), blocking=blocking)
    try:
        await model.infer({}, call)
    except (AlreadyExists, NotFound) as answer:
        return isinstance(answer, AlreadyExists)
    return False


def _checked_step(call: Call) -> SequenceStep:
    step = call.sequence
    if step is None or not (step.id or step.start):
        raise InvalidArgument(
            "this model is stateful, so a request needs a sequence_id, or must start a sequence"
        )
    if isinstance(step.id, str) and len(step.id) > MAX_ID_LENGTH:
        raise InvalidArgument(f"the sequence_id has {len(step.id)} characters; the limit is {MAX_ID_LENGTH}")
    return step
