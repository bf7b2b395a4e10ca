"""Between the tuples that the library passes and our arrays, with the status that OVMS gives each mistake."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensorgate.capi.status import Refusal, Status
from tensorgate.errors import Error, brief
from tensorgate.servable import Description, Signature
from tensorgate.tensors import (
    ANY,
    BYTES,
    DTYPES,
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

Memory = tuple[Any, int, int, int, int]
"""The content (bytes, strings, or None if unusable), its size, whether it is NULL, its type and device."""
Given = tuple[bytes, int, tuple[int, ...], Memory | None]
"""A request's tensor: its name, type, shape and memory."""
Result = tuple[str, int, tuple[int, ...], Any, bool]
"""A response's tensor: its name, type, shape, content, and whether that is in the caller's own buffer."""
Port = tuple[str, int, list[int], list[int]]
"""A servable's tensor: its name, type, and lower and upper bounds."""

_NUMBERS = {"BF16": 0, "FP64": 1, "FP32": 2, "FP16": 3, "INT64": 4, "INT32": 5, "INT16": 6, "INT8": 7}
_NUMBERS |= {"UINT64": 9, "UINT32": 10, "UINT16": 11, "UINT8": 12, "BOOL": 15, "BYTES": 22}
_TYPES = {DTYPES[name]: number for name, number in _NUMBERS.items()}
_DTYPES = {number: dtype for dtype, number in _TYPES.items()}
_OPENCL_AND_VA = (3, 4, 5)


def text(name: bytes) -> str:
    return name.decode(errors="surrogateescape")


def read_inputs(given: Sequence[Given], description: Description, signature: Signature) -> Tensors:
    """Views of the caller's memory."""
    specs = signature.inputs
    inputs = {}
    for raw_name, kind, shape, memory in given:
        name = raw_name.decode(errors="surrogateescape")
        if (spec := specs.get(name)) is None:
            raise _wrong_names(given, specs)
        any_shape = description.adapts_shape or not signature.strict
        content = _content("input", name, kind, shape, memory, spec, any_shape)
        is_text = spec.dtype == BYTES
        inputs[name] = (
            from_strings(content, shape) if is_text else from_buffer(name, content, spec.dtype, shape)
        )
    if len(inputs) < len(specs) and any(s.default is None for name, s in specs.items() if name not in inputs):
        raise _wrong_names(given, specs)
    return inputs


def read_buffers(given: Sequence[Given], description: Description, signature: Signature) -> Tensors:
    """Writable views of the caller's memory. As in OVMS, a name that is no output is ignored."""
    buffers = {}
    for raw_name, kind, shape, memory in given:
        if spec := signature.outputs.get(name := text(raw_name)):
            any_shape = description.adapts_shape or not signature.strict
            content = _content("output", name, kind, shape, memory, spec, any_shape)
            buffers[name] = buffer = np.ndarray(shape, spec.dtype, content)
            if not buffer.flags.aligned:
                message = f"the buffer for output {name!r} is not aligned to {spec.dtype.alignment} bytes"
                raise Refusal(Status.INVALID_BUFFER_TYPE, message)
    return buffers


def results(outputs: Tensors, buffers: Tensors | None) -> list[Result]:
    listed: list[Result] = []
    for name in sorted(outputs):
        array = outputs[name]
        content: Any
        if is_callers := buffers is not None and name in buffers:
            content = array.reshape(-1).view(np.uint8)
        else:
            content = array.ravel().tolist() if array.dtype == BYTES else to_buffer(array)
        listed.append((name, _TYPES[array.dtype], array.shape, content, is_callers))
    return listed


def ports(specs: Mapping[str, TensorSpec]) -> list[Port]:
    listed = []
    for name, spec in sorted(specs.items()):
        bounds = [_bounds(dim) for dim in ((ANY,) if spec.shape is None else spec.shape)]
        listed.append((name, _TYPES[spec.dtype], [low for low, _ in bounds], [high for _, high in bounds]))
    return listed


def _bounds(dim: Dim) -> tuple[int, int]:
    if isinstance(dim, int):
        return dim, dim
    return (-1, -1) if dim.high is None else (dim.low, dim.high)


def _wrong_names(given: Sequence[Given], specs: Mapping[str, TensorSpec]) -> Refusal:
    status = Status.INVALID_MISSING_INPUT if len(given) == len(specs) else Status.INVALID_NO_OF_INPUTS
    return Refusal(
        status, f"the inputs are {brief([text(each[0]) for each in given])}; expected {list(specs)}"
    )


def _content(
    role: str,
    name: str,
    kind: int,
    shape: tuple[int, ...],
    memory: Memory | None,
    spec: TensorSpec,
    any_shape: bool,
) -> Any:
    """A tensor's bytes or strings, once they are known to be what the servable takes."""
    dtype = spec.dtype
    if kind != _TYPES[dtype]:
        found = dtype_name(_DTYPES[kind]) if kind in _DTYPES else f"number {kind}"
        message = f"{role} {name!r} has type {found}; expected {dtype_name(dtype)}"
        raise Refusal(Status.INVALID_PRECISION, message.replace("BYTES", "STRING"))
    try:
        count = element_count(name, shape)
        if dtype == BYTES:
            check_string_count(name, count)
    except Error as error:
        raise Refusal(Status.INVALID_SHAPE, str(error).replace("input", role, 1)) from None
    if not (any_shape or spec.fits(shape)):
        message = f"{role} {name!r} has shape {format_shape(shape)}; expected {format_shape(spec.shape)}"
        raise Refusal(_shape_status(shape, spec), message)
    if memory is None:
        raise Refusal(Status.NONEXISTENT_BUFFER, f"{role} {name!r} has no data")
    content, size, _, _, device = memory
    if content is None or device or (size != count * dtype.itemsize and dtype != BYTES):
        needed = f"{count} std::string objects" if dtype == BYTES else count * dtype.itemsize
        raise _bad_memory(f"{role} {name!r}", memory, f"{needed} for shape {format_shape(shape)}")
    return content


def _shape_status(shape: tuple[int, ...], spec: TensorSpec) -> Status:
    if not spec.shape or len(shape) != len(spec.shape):
        return Status.INVALID_NO_OF_SHAPE_DIMENSIONS
    batch = max(0, (spec.layout or "N").find("N"))
    fits = TensorSpec(spec.dtype, spec.shape[batch : batch + 1]).fits(shape[batch : batch + 1])
    return Status.INVALID_SHAPE if fits else Status.INVALID_BATCH_SIZE


def _bad_memory(tensor: str, memory: Memory, needed: str) -> Refusal:
    _, size, is_null, kind, device = memory
    if kind in _OPENCL_AND_VA:
        message = f"{tensor} is an OpenCL buffer or a VA surface, which is not supported; use CPU memory"
        return Refusal(Status.NOT_IMPLEMENTED, message)
    if kind:
        return Refusal(
            Status.INVALID_BUFFER_TYPE, f"{tensor} has buffer type {kind}; use OVMS_BUFFERTYPE_CPU"
        )
    if device:
        return Refusal(Status.INVALID_DEVICE_ID, f"{tensor} is on device {device}; CPU memory is device 0")
    if is_null and size:
        return Refusal(Status.NONEXISTENT_BUFFER, f"the data of {tensor} is NULL")
    return Refusal(Status.INVALID_CONTENT_SIZE, f"{tensor} has {size} bytes; expected {needed}")
