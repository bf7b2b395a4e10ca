"""Checks a call against a signature on the way in, and the answer on the way out."""

import numpy as np

from tensorgate.core.servable import Call, Description, Signature
from tensorgate.core.tensors import BYTES, Tensors, TensorSpec, dtype_name, format_shape
from tensorgate.errors import Internal, InvalidArgument, brief


def fits_as_it_is(signature: Signature, inputs: Tensors) -> bool:
    """The quick answer for the usual request. When it is no, `checked_inputs` says why."""
    specs = signature.inputs
    if len(inputs) != len(specs):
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
    """The inputs with defaults filled in."""
    specs = signature.inputs
    for name in inputs:
        if name not in specs:
            raise InvalidArgument(f"there is no input {brief(name)}; expected {list(specs)}")
    complete = {}
    for name, spec in specs.items():
        array = inputs.get(name, spec.default)
        if array is None:
            raise InvalidArgument(f"input {name!r} is missing; expected {list(specs)}, got {list(inputs)}")
        if array.dtype != spec.dtype:
            raise InvalidArgument(
                f"input {name!r} has type {dtype_name(array.dtype)}; expected {dtype_name(spec.dtype)}"
            )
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


def checked_outputs(description: Description, signature: Signature, outputs: Tensors, call: Call) -> Tensors:
    """Just the wanted outputs, in the order wanted."""
    if not signature.typed:
        return outputs
    specs = signature.outputs
    result = {}
    for name in call.outputs or specs:
        array, spec = outputs.get(name), specs[name]
        if not isinstance(array, np.ndarray):
            raise Internal(f"the model gave {type(array).__name__} for output {name!r}; it declares {spec}")
        if array.dtype != spec.dtype or not (
            spec.fits(array.shape) or description.adapts_shape or not signature.strict
        ):
            found = TensorSpec(array.dtype, array.shape)
            raise Internal(f"the model gave {found} for output {name!r}; it declares {spec}")
        result[name] = array
    return result
