"""Gives each sequence of calls a place in one instance's batch, as Triton's sequence batcher does."""

import heapq
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from time import monotonic
from typing import NamedTuple, TypeVar

from tensorgate.core.servable import SequenceStep
from tensorgate.core.tensors import Tensors
from tensorgate.errors import Aborted, InvalidArgument, brief

T = TypeVar("T")
Turn = Future[None]


class Slot(NamedTuple):
    """In this order, so that the lowest free one spreads sequences over the instances."""

    row: int
    instance: int


@dataclass(slots=True, eq=False)
class Sequence:
    id: int | str
    slot: Slot | None = None
    """None while it is in the backlog."""
    turns: deque[Turn] = field(default_factory=deque)
    """One for each call in progress, in the order of arrival. Only the first may run."""
    state: Tensors = field(default_factory=dict)


class SequenceSlots:
    """Says when each step may run: after the earlier steps of its sequence, once that holds a slot.

    A sequence that finds no slot free waits in a backlog, until another ends or has been idle for too long.
    Its waiting calls are all that it holds, so their limit is the backlog's. Any thread may call any method.
    """

    def __init__(
        self, instances: int, rows: int, idle_s: float, clock: Callable[[], float] = monotonic
    ) -> None:
        self._idle_s = idle_s
        self._clock = clock
        self._lock = threading.Lock()
        self._unused = (Slot(row, instance) for row in range(rows) for instance in range(instances))
        self._freed: list[Slot] = []
        self._open: dict[int | str, Sequence] = {}
        """Those that take more steps. One leaves when its last step arrives, so its id is free at once."""
        self._backlog: OrderedDict[Sequence, None] = OrderedDict()
        self._idle: OrderedDict[Sequence, float] = OrderedDict()
        """Those with no call in progress, and since when."""
        self._timer: threading.Timer | None = None

    def enter(self, step: SequenceStep) -> tuple[Sequence, Turn]:
        """The step may run when its turn is done. `leave` must follow, whether it runs or not."""
        turn = Turn()
        with self._lock:
            self._drop_idle()
            if (sequence := self._open.get(step.id)) is None:
                if not step.start:
                    raise InvalidArgument(
                        f"sequence {brief(step.id)} is not open: it has ended, expired or never started. "
                        "A request must specify the START flag on the first request of the sequence"
                    )
                sequence = self._open[step.id] = Sequence(step.id)
                sequence.slot = heapq.heappop(self._freed) if self._freed else next(self._unused, None)
                if sequence.slot is None:
                    self._backlog[sequence] = None
                    self._watch_idle()
            if step.end:
                del self._open[step.id]
            self._idle.pop(sequence, None)
            sequence.turns.append(turn)
            if sequence.slot and len(sequence.turns) == 1:
                turn.set_result(None)
        return sequence, turn

    def leave(self, sequence: Sequence, turn: Turn, lost: bool = False) -> None:
        """`lost` says that the model may have missed this step, which ends its sequence.

        A step that has left may leave again, to say that it was lost after all.
        """
        with self._lock:
            if turn in sequence.turns:
                sequence.turns.remove(turn)
            elif not lost:
                return
            if lost:
                self._abort(sequence)
            if sequence.turns:
                self._pass_turn(sequence)
            elif self._open.get(sequence.id) is sequence:
                self._idle[sequence] = self._clock()
                self._watch_idle()
            else:
                self._release(sequence)

    def is_open(self, sequence_id: int | str) -> bool:
        """0 asks whether any is."""
        with self._lock:
            self._drop_idle()
            return sequence_id in self._open if sequence_id else bool(self._open)

    def close(self) -> None:
        if timer := self._timer:
            timer.cancel()

    def _abort(self, sequence: Sequence) -> None:
        if self._open.get(sequence.id) is sequence:
            del self._open[sequence.id]
        self._backlog.pop(sequence, None)
        for turn in sequence.turns:
            if not turn.done():
                turn.set_exception(
                    Aborted(f"sequence {brief(sequence.id)} has lost one of its requests; start it again")
                )

    @staticmethod
    def _pass_turn(sequence: Sequence) -> None:
        if sequence.slot and not sequence.turns[0].done():
            sequence.turns[0].set_result(None)

    def _release(self, sequence: Sequence) -> None:
        self._idle.pop(sequence, None)
        slot, sequence.slot = sequence.slot, None
        if slot and self._backlog:
            heir, _ = self._backlog.popitem(last=False)
            heir.slot = slot
            self._pass_turn(heir)
        elif slot:
            heapq.heappush(self._freed, slot)

    def _drop_idle(self) -> None:
        cutoff = self._clock() - self._idle_s
        while self._idle and next(iter(self._idle.values())) <= cutoff:
            sequence = next(iter(self._idle))
            del self._open[sequence.id]
            self._release(sequence)

    def _watch_idle(self) -> None:
        """Calls drop idle sequences as they arrive. Only a backlog cannot wait for the next one."""
        if self._backlog and self._idle and not self._timer:
            wait_s = next(iter(self._idle.values())) + self._idle_s - self._clock()
            self._timer = threading.Timer(min(wait_s, threading.TIMEOUT_MAX), self._on_timer)
            self._timer.daemon = True
            self._timer.start()

    def _on_timer(self) -> None:
        with self._lock:
            self._timer = None
            self._drop_idle()
            self._watch_idle()


class StartedSlots(set[int]):
    """Kept beside a model that remembers sequences. If its process is restarted, this is empty too."""

    def refusal(self, step: SequenceStep | None) -> Aborted | None:
        """For a step whose earlier steps this copy of the model has not seen."""
        if step is None or step.slot is None:
            return None
        if step.start:
            self.add(step.slot)
        lost = f"the model was restarted, and has forgotten sequence {brief(step.id)}; start it again"
        return None if step.slot in self else Aborted(lost)


def in_rows(steps: Iterable[tuple[T, SequenceStep | None]]) -> Iterator[list[T | None]]:
    """Lists in which each item is at the place of its slot, with None between. Each slot keeps its order."""
    batch: list[T | None] = []
    for item, step in steps:
        place = len(batch) if step is None or step.slot is None else step.slot
        if place < len(batch) and batch[place] is not None:
            yield batch
            batch = []
        batch += [None] * (place + 1 - len(batch))
        batch[place] = item
    if batch:
        yield batch
