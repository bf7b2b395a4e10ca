"""Checks a call against a signature on the way in, and the answer on the way out and into its buffers."""

import numpy as np

from tensorgate.core.servable import Call, Description, Signature
from tensorgate.core.tensors import BYTES, Tensors, TensorSpec, buffer_misfit, dtype_name, format_shape
from tensorgate.errors import Internal, InvalidArgument, brief


def fits_as_it_is(signature: Signature, inputs: Tensors) -> bool:
    """The quick answer for the usual request. When it is no, `checked_inputs` says why."""
    specs = signature.inputs
    if len(inputs) != len(specs) or signature.table:
        return False
    for name, array in inputs.items():
        spec = specs.get(name)
        if spec is None or array.dtype != spec.dtype or not spec.fits(array.shape):
            return False
    return True


def encoded_inputs(signature: Signature, inputs: Tensors) -> list[str]:
    """The inputs that came as BYTES, such as JPEG files, and must be decoded into numbers."""
    specs = signature.inputs
    return [name for name in inputs if name in specs and inputs[name].dtype == BYTES != specs[name].dtype]


def checked_inputs(description: Description, signature: Signature, inputs: Tensors) -> Tensors:
    """The inputs in this machine's byte order, with defaults filled in."""
    specs = signature.inputs
    for name in inputs:
        if not signature.input(name):
            raise InvalidArgument(f"there is no input {brief(name)}; expected {list(specs)}")
    extra = {name: signature.extra_inputs[name] for name in inputs if name not in specs}
    complete = {}
    for name, spec in (*specs.items(), *extra.items()):
        array = inputs.get(name, spec.default)
        if array is None:
            if spec.optional:
                continue
            raise InvalidArgument(f"input {name!r} is missing; expected {list(specs)}, got {list(inputs)}")
        if array.dtype != spec.dtype:
            if not np.can_cast(array.dtype, spec.dtype, "equiv"):
                raise InvalidArgument(
                    f"input {name!r} has type {dtype_name(array.dtype)}; expected {dtype_name(spec.dtype)}"
                )
            array = array.astype(spec.dtype)
        if signature.strict and not description.adapts_shape and not spec.fits(array.shape):
            raise InvalidArgument(
                f"input {name!r} has shape {format_shape(array.shape)}; expected {format_shape(spec.shape)}"
            )
        complete[name] = array
    return complete


def check_wanted_outputs(signature: Signature, call: Call) -> None:
    for name in (*(call.outputs or ()), *(call.out or ())):
        if name not in signature.outputs:
            raise InvalidArgument(
                f"there is no output {brief(name)}; expected one of {list(signature.outputs)}"
            )
    if call.outputs and len(set(call.outputs)) != len(call.outputs):
        raise InvalidArgument(f"an output is asked for twice in {brief(list(call.outputs))}")


def checked_outputs(signature: Signature, outputs: Tensors, call: Call) -> Tensors:
    """Just the wanted outputs, in the order wanted."""
    if not signature.typed:
        return outputs
    specs = signature.outputs
    result = {}
    for name in call.outputs or specs:
        array, spec = outputs.get(name), specs[name]
        if not isinstance(array, np.ndarray):
            if array is None and spec.optional:
                continue
            raise Internal(f"the model gave {type(array).__name__} for output {name!r}; it declares {spec}")
        if array.dtype != spec.dtype and not spec.optional:  # Triton's models may stray from their config
            found = TensorSpec(array.dtype, array.shape)
            raise Internal(f"the model gave {found} for output {name!r}; it declares {spec}")
        result[name] = array
    return result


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
