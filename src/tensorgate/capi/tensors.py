"""Between the tuples that the library passes and our arrays, with the status that OVMS gives each mistake."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensorgate.capi.status import Status, StatusError
from tensorgate.core.servable import Description, Signature
from tensorgate.core.tensors import (
    ANY,
    DTYPES,
    Array,
    Dim,
    Tensors,
    TensorSpec,
    check_string_count,
    dtype_name,
    element_count,
    format_shape,
    from_buffer,
    from_strings,
    to_buffer,
)
from tensorgate.errors import Error, brief

CallerBuffer = tuple[Any, int, int, int, int]
"""The content (bytes, strings, or None if unusable), its size, whether it is NULL, its type and device."""
RequestTensor = tuple[bytes, int, tuple[int, ...], CallerBuffer | None]
"""A request's tensor: its name, type, shape and memory."""
ResponseTensor = tuple[str, int, tuple[int, ...], Any, bool]
"""A response's tensor: its name, type, shape, content, and whether that is in the caller's own buffer."""
TensorMetadata = tuple[str, int, list[int], list[int]]
"""A servable's tensor: its name, type, and lower and upper bounds."""

_NUMBERS = {"BF16": 0, "FP64": 1, "FP32": 2, "FP16": 3, "INT64": 4, "INT32": 5, "INT16": 6, "INT8": 7}
_NUMBERS |= {"UINT64": 9, "UINT32": 10, "UINT16": 11, "UINT8": 12, "BOOL": 15, "BYTES": 22}
_TYPES = {DTYPES[name]: number for name, number in _NUMBERS.items()}
_DTYPES = {number: dtype for dtype, number in _TYPES.items()}
_BOOL, _STRING = _NUMBERS["BOOL"], _NUMBERS["BYTES"]
_OPENCL_AND_VA = (3, 4, 5)


def text(name: bytes) -> str:
    return name.decode(errors="surrogateescape")


def read_inputs(given: Sequence[RequestTensor], description: Description, signature: Signature) -> Tensors:
    """Views of the caller's memory."""
    specs = signature.inputs
    inputs = {}
    for tensor in given:
        if (spec := signature.input(name := tensor[0].decode("utf-8", "surrogateescape"))) is None:
            raise _wrong_names(given, specs)
        inputs[name] = _array("input", name, tensor, spec, description.adapts_shape or not signature.strict)
    may_lack_some = len(inputs) < len(specs) or signature.extra_inputs
    if may_lack_some and any(specs[name].default is None for name in specs.keys() - inputs.keys()):
        raise _wrong_names(given, specs)
    return inputs


def read_buffers(given: Sequence[RequestTensor], description: Description, signature: Signature) -> Tensors:
    """Writable views of the caller's memory. As in OVMS, a name that is no output is ignored."""
    buffers = {}
    for tensor in given:
        if spec := signature.outputs.get(name := text(tensor[0])):
            buffers[name] = _array(
                "output", name, tensor, spec, description.adapts_shape or not signature.strict
            )
    return buffers


def results(outputs: Tensors, buffers: Tensors | None) -> list[ResponseTensor]:
    listed: list[ResponseTensor] = []
    for name in sorted(outputs):
        array = outputs[name]
        kind = _TYPES[array.dtype]
        content: Any
        if is_callers := buffers is not None and name in buffers:
            content = array.reshape(-1).view(np.uint8)
        else:
            content = array.ravel().tolist() if kind == _STRING else to_buffer(array)
        listed.append((name, kind, array.shape, content, is_callers))
    return listed


def ports(specs: Mapping[str, TensorSpec]) -> list[TensorMetadata]:
    listed = []
    for name, spec in sorted(specs.items()):
        bounds = [_bounds(dim) for dim in ((ANY,) if spec.shape is None else spec.shape)]
        listed.append((name, _TYPES[spec.dtype], [low for low, _ in bounds], [high for _, high in bounds]))
    return listed


def _bounds(dim: Dim) -> tuple[int, int]:
    if isinstance(dim, int):
        return dim, dim
    return (-1, -1) if dim.high is None else (dim.low, dim.high)


def _wrong_names(given: Sequence[RequestTensor], specs: Mapping[str, TensorSpec]) -> StatusError:
    status = Status.INVALID_MISSING_INPUT if len(given) == len(specs) else Status.INVALID_NO_OF_INPUTS
    return StatusError(
        status, f"the inputs are {brief([text(each[0]) for each in given])}; expected {list(specs)}"
    )


def _array(role: str, name: str, tensor: RequestTensor, spec: TensorSpec, any_shape: bool) -> Array:
    _, kind, shape, memory = tensor
    dtype = spec.dtype
    if kind != _TYPES[dtype]:
        found = dtype_name(_DTYPES[kind]) if kind in _DTYPES else f"number {kind}"
        types = f"{found}; expected {dtype_name(dtype)}".replace("BYTES", "STRING")
        raise StatusError(Status.INVALID_PRECISION, f"{role} {name!r} has type {types}")
    try:
        count = element_count(name, shape)
        if kind == _STRING:
            check_string_count(name, count)
    except Error as error:
        raise StatusError(Status.INVALID_SHAPE, str(error).replace("input", role, 1)) from None
    if not (any_shape or spec.fits(shape)):
        message = f"{role} {name!r} has shape {format_shape(shape)}; expected {format_shape(spec.shape)}"
        raise StatusError(_shape_status(shape, spec), message)
    if memory is None:
        raise StatusError(Status.NONEXISTENT_BUFFER, f"{role} {name!r} has no data")
    content, size, _, _, device = memory
    if content is None or device or (size != count * dtype.itemsize and kind != _STRING):
        needed = f"{count} std::string objects" if kind == _STRING else count * dtype.itemsize
        raise _bad_memory(f"{role} {name!r}", memory, f"{needed} for shape {format_shape(shape)}")
    if kind == _STRING:
        return from_strings(content, shape)
    array: Array = np.ndarray(shape, dtype, content)
    if role == "input":  # a copy mends a bad alignment, and booleans that are neither 0 nor 1
        return array if kind != _BOOL and array.flags.aligned else from_buffer(name, content, dtype, shape)
    if not array.flags.aligned:
        message = f"the buffer for output {name!r} is not aligned to {dtype.alignment} bytes"
        raise StatusError(Status.INVALID_BUFFER_TYPE, message)
    return array


def _shape_status(shape: tuple[int, ...], spec: TensorSpec) -> Status:
    if not spec.shape or len(shape) != len(spec.shape):
        return Status.INVALID_NO_OF_SHAPE_DIMENSIONS
    batch = max(0, (spec.layout or "N").find("N"))
    fits = TensorSpec(spec.dtype, spec.shape[batch : batch + 1]).fits(shape[batch : batch + 1])
    return Status.INVALID_SHAPE if fits else Status.INVALID_BATCH_SIZE


def _bad_memory(tensor: str, memory: CallerBuffer, needed: str) -> StatusError:
    _, size, is_null, kind, device = memory
    if kind in _OPENCL_AND_VA:
        message = f"{tensor} is an OpenCL buffer or a VA surface, which is not supported; use CPU memory"
        return StatusError(Status.NOT_IMPLEMENTED, message)
    if kind:
        return StatusError(
            Status.INVALID_BUFFER_TYPE, f"{tensor} has buffer type {kind}; use OVMS_BUFFERTYPE_CPU"
        )
    if device:
        return StatusError(
            Status.INVALID_DEVICE_ID, f"{tensor} is on device {device}; CPU memory is device 0"
        )
    if is_null and size:
        return StatusError(Status.NONEXISTENT_BUFFER, f"the data of {tensor} is NULL")
    return StatusError(Status.INVALID_CONTENT_SIZE, f"{tensor} has {size} bytes; expected {needed}")
