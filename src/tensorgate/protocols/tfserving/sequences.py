"""OVMS's way to place a request in a sequence: two extra inputs, and an extra output."""

import numpy as np

from tensorgate.core.servable import SequenceStep
from tensorgate.core.tensors import DTYPES, Array, Tensors, TensorSpec
from tensorgate.errors import InvalidArgument

ID, CONTROL = "sequence_id", "sequence_control_input"
INPUTS = {ID: TensorSpec(DTYPES["UINT64"], (1,)), CONTROL: TensorSpec(DTYPES["UINT32"], (1,))}
_CONTINUE, _START, _END = 0, 1, 2


def take_step(inputs: Tensors) -> SequenceStep:
    """Removes the two inputs."""
    number, control = _take(inputs, ID), _take(inputs, CONTROL)
    if control not in (_CONTINUE, _START, _END):
        raise InvalidArgument(f"input {CONTROL!r} is {control}; expected 1 to start, 2 to end, or else 0")
    if not number and control != _START:
        raise InvalidArgument(f"this model is stateful: send a {ID!r}, or start with {CONTROL!r} set to 1")
    return SequenceStep(number, control == _START, control == _END)


def id_output(step: SequenceStep) -> Array:
    return np.array([step.id], np.uint64)


def _take(inputs: Tensors, name: str) -> int:
    if (array := inputs.pop(name, None)) is None:
        return 0
    if (found := TensorSpec(array.dtype, array.shape)) != INPUTS[name]:
        raise InvalidArgument(f"input {name!r} is {found}; expected {INPUTS[name]}")
    return int(array[0])
