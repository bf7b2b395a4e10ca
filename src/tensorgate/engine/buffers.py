"""Results written into the caller's own arrays."""

import numpy as np

from tensorgate.core.servable import Call, Description
from tensorgate.core.tensors import Tensors, TensorSpec, buffer_misfit
from tensorgate.errors import InvalidArgument


def take_buffers(description: Description, inputs: Tensors, call: Call) -> Tensors:
    """Check `call.out` and return it, leaving in the call only what a servable may safely fill itself."""
    buffers, signature = call.out or {}, description.signature(call.signature)
    for name, buffer in buffers.items():
        if not (isinstance(buffer, np.ndarray) and buffer.flags.writeable and buffer.flags.c_contiguous):
            raise InvalidArgument(f"the buffer for output {name!r} must be a writable, C-contiguous array")
        if call.outputs and name not in call.outputs:
            raise InvalidArgument(f"output {name!r} has a buffer, but is not among the outputs asked for")
        if any(np.may_share_memory(buffer, other) for key, other in buffers.items() if key != name):
            raise InvalidArgument(f"the buffer for output {name!r} overlaps that of another output")
        if signature.typed:
            spec = signature.outputs[name]
            any_shape = description.adapts_shape or not signature.strict
            if buffer.dtype != spec.dtype or not (any_shape or spec.fits(buffer.shape)):
                raise buffer_misfit(name, buffer, spec)
    # A run can outlast its deadline, when the caller has the buffers back, and it may still need its inputs.
    overlap = any(
        np.may_share_memory(buffer, array) for buffer in buffers.values() for array in inputs.values()
    )
    if overlap or call.deadline is not None:
        call.out = None
    return buffers


def fill_buffers(buffers: Tensors, outputs: Tensors) -> None:
    """Put the buffers in place of the outputs, copying whatever was not written there directly."""
    for name, buffer in buffers.items():
        if (array := outputs.get(name)) is None:
            raise InvalidArgument(f"there is no output {name!r} for its buffer; got {list(outputs)}")
        if (array.dtype, array.shape) != (buffer.dtype, buffer.shape):
            raise buffer_misfit(name, buffer, TensorSpec(array.dtype, array.shape))
    for name, buffer in buffers.items():
        if outputs[name] is not buffer:
            np.copyto(buffer, outputs[name])
            outputs[name] = buffer
