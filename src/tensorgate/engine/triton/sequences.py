"""`sequence_batching`: each step waits for its turn, and gets its control inputs and its state."""

import itertools
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import numpy as np

from tensorgate.config.specs import ModelSpec
from tensorgate.config.triton.backends import KEEP_STATE
from tensorgate.config.triton.model_config import Config, control_values, dtype_of, slots_per_instance, zeros
from tensorgate.core.scheduling.queue import WaitQueue
from tensorgate.core.scheduling.sequences import INQUIRY, MAX_ID_LENGTH
from tensorgate.core.scheduling.slots import Sequence, SequenceSlots, Turn
from tensorgate.core.servable import Call, SequenceStep, Servable
from tensorgate.core.tasks import TENSORS
from tensorgate.core.tensors import BYTES, Array, Tensors, dtype_name, from_strings
from tensorgate.engine.triton.layers import Layer
from tensorgate.engine.triton.warmup import from_file
from tensorgate.errors import (
    AlreadyExists,
    Code,
    DeadlineExceeded,
    InvalidArgument,
    NotFound,
    Unavailable,
    brief,
    code_of,
)

_NO_VERDICT = (Code.CANCELLED, Code.ABORTED, Code.DEADLINE_EXCEEDED)
_NOT_ADMITTED = (Code.UNAVAILABLE, Code.RESOURCE_EXHAUSTED)


class SequenceBatcher(Layer):
    """A stateful model as Triton schedules one. The model's own queue joins the steps of different sequences.

    A step that the model refuses leaves its sequence open. One that is cancelled, or never reaches the model,
    ends it, since nobody knows what the model remembers.
    """

    def __init__(self, inner: Servable, config: Config, spec: ModelSpec) -> None:
        super().__init__(inner, stateful=True, tasks=(TENSORS,))
        assert spec.triton.sequences
        limits, rows, batched = spec.triton.sequences, slots_per_instance(config), config.max_batch_size > 0
        self._pinned = config.backend in KEEP_STATE
        instances = spec.processes if self._pinned else limits.max_open // rows
        self._slots = SequenceSlots(instances, rows, limits.idle_s or np.inf)
        self._waiting = WaitQueue(spec.name, spec.queue)
        self._batched = batched
        self._iterative = config.sequence_batching.iterative_sequence
        self._fresh_ids = itertools.count(2**30)
        """For requests with none. A model keeps state by id, so these are far from clients' usual ones."""
        self._controls = _Controls(config)
        states = config.sequence_batching.state
        self._initial = {each.input_name: _initial_state(each, batched, spec) for each in states}
        self._state_outputs = {each.output_name: each.input_name for each in states}
        self._outputs = tuple(each.name for each in config.output)

    async def infer(self, inputs: Any, call: Call, /) -> Any:
        if call.via == INQUIRY and call.sequence:
            is_open = self._slots.is_open(call.sequence.id)
            raise AlreadyExists("it is open") if is_open else NotFound("it is not open")
        wanted, (sequence, turn, inputs) = call.outputs, self._enter(inputs, call)
        lost = True
        try:
            outputs = await self._model.infer(await self._ready(sequence, turn, inputs, call), call)
            lost = False
            return self._keep_state(sequence, outputs)
        except Exception as error:
            lost = _is_lost(error, call)
            raise
        finally:
            call.outputs = wanted
            self._slots.leave(sequence, turn, lost)

    async def _stream(self, inputs: Any, call: Call) -> AsyncGenerator[Any]:
        """The next step may follow once the model has this one, whose answers may wait for later steps."""
        wanted, (sequence, turn, inputs) = call.outputs, self._enter(inputs, call)
        lost = True
        try:
            inputs = await self._ready(sequence, turn, inputs, call)
            if not (self._initial or self._iterative):
                self._slots.leave(sequence, turn)
            async with aclosing(self._model.stream(inputs, call)) as answers:
                async for outputs in answers:
                    call.outputs, lost = wanted, False
                    yield self._keep_state(sequence, outputs)
            lost = False
        except Exception as error:
            lost = _is_lost(error, call) and lost
            raise
        finally:
            self._slots.leave(sequence, turn, lost)

    def close(self) -> None:
        self._slots.close()
        super().close()

    def _enter(self, inputs: Tensors, call: Call) -> tuple[Sequence, Turn, Tensors]:
        if alone := self._iterative and not (call.sequence and call.sequence.id):
            call.sequence = SequenceStep(next(self._fresh_ids), start=True)
        step, call.priority = call.sequence, 0
        if step is None or not step.id:
            raise InvalidArgument(
                "this model is stateful, so a request must specify a non-zero or non-empty correlation ID "
                "as its sequence_id"
            )
        if isinstance(step.id, str) and len(step.id) > MAX_ID_LENGTH:
            raise InvalidArgument(
                f"the sequence_id has {len(step.id)} characters; the limit is {MAX_ID_LENGTH}"
            )
        if self._batched and any(len(array) != 1 for array in inputs.values()):
            raise InvalidArgument("a request that is part of a sequence must specify batch-size 1")
        inputs = inputs | self._controls.of(step)
        # A sequence of one request goes by an id that no client can have.
        return *self._slots.enter(SequenceStep(-int(step.id), True, True) if alone else step), inputs

    async def _ready(self, sequence: Sequence, turn: Turn, inputs: Tensors, call: Call) -> Tensors:
        """Wait for the step's turn, and return all that the model gets."""
        assert call.sequence
        await self._wait(turn, inputs, call, in_backlog=sequence.slot is None)
        assert sequence.slot
        if self._pinned:
            call.sequence.slot, call.process = sequence.slot
        if not self._initial:
            return inputs
        if call.sequence.start:
            sequence.state = self._initial
        call.outputs = tuple(dict.fromkeys((*(call.outputs or self._outputs), *self._state_outputs)))
        call.out = None
        return inputs | {name: array.copy() for name, array in sequence.state.items()}

    async def _wait(self, turn: Turn, inputs: Tensors, call: Call, in_backlog: bool) -> None:
        """A request's own timeout bounds its time in the backlog."""
        give_up = call.began + call.timeout.seconds if in_backlog and call.timeout else None
        try:
            await self._waiting.until(turn, 0 if turn.done() else call.task.size(inputs), call, give_up)
        except DeadlineExceeded:
            # The clock cannot tell which of the two has passed, since a loop's timer may be a little early.
            if give_up is None or (call.deadline is not None and call.deadline < give_up):
                raise
            raise Unavailable("the timeout of the sequence expired while it waited for a slot") from None

    def _keep_state(self, sequence: Sequence, outputs: Tensors) -> Tensors:
        if self._state_outputs:  # a copy, or it would keep its whole batch alive
            given = {
                own: outputs[name].copy() for name, own in self._state_outputs.items() if name in outputs
            }
            sequence.state = sequence.state | given
        return outputs


def _is_lost(error: Exception, call: Call) -> bool:
    code = code_of(error)
    return code in _NO_VERDICT or (code in _NOT_ADMITTED and call.ran is None)


class _Controls:
    """Makes the control inputs of a step."""

    def __init__(self, config: Config) -> None:
        self._shape = (1, 1) if config.max_batch_size else (1,)
        self._flags: dict[tuple[bool, bool], Tensors] = {
            (start, end): {} for start in (False, True) for end in (False, True)
        }
        self._ids: dict[str, np.dtype[Any]] = {}
        for each in config.sequence_batching.control_input:
            control, values = each.control[0], control_values(each)
            if control.kind == control.CONTROL_SEQUENCE_CORRID:
                self._ids[each.name] = values.dtype
                continue
            for (start, end), tensors in self._flags.items():
                meanings = {control.CONTROL_SEQUENCE_START: start, control.CONTROL_SEQUENCE_END: end}
                tensors[each.name] = np.full(self._shape, values[int(meanings.get(control.kind, True))])

    def of(self, step: SequenceStep) -> Tensors:
        flags = {name: array.copy() for name, array in self._flags[step.start, step.end].items()}
        return flags | {name: self._id(name, dtype, step.id) for name, dtype in self._ids.items()}

    def _id(self, name: str, dtype: np.dtype[Any], value: int | str) -> Array:
        if isinstance(value, str) and dtype == BYTES:
            return from_strings([value.encode()], self._shape)
        # Cut to fewer bits, two sequences could become one.
        if isinstance(value, int) and dtype != BYTES and 0 < value < 256**dtype.itemsize:
            return np.full(self._shape, value, f"u{dtype.itemsize}").view(dtype)
        raise InvalidArgument(
            f"the sequence_id {brief(value)} does not fit the {dtype_name(dtype)} control input {name!r}"
        )


def _initial_state(state: Config, batched: bool, spec: ModelSpec) -> Array:
    """Without an `initial_state`, it is zeros with 1 for each variable dimension."""
    initial = state.initial_state[0] if state.initial_state else None
    dims = initial.dims if initial and initial.dims else state.dims
    shape, dtype = [1] * batched + [1 if size < 0 else size for size in dims], dtype_of(state, "state")
    if initial and initial.data_file:
        return from_file(spec, f"initial_state/{initial.data_file}", shape, dtype)
    return zeros(shape, dtype)
