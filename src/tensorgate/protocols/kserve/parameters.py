"""What the parameters of a request, of its inputs and of its outputs ask for, on either transport.

A parameter that KServe or Triton defines is obeyed or refused. Any other is the client's own, as the protocol
allows, and only a graph reads it.
"""

import base64
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import numpy as np

from tensorgate.core.headroom import headroom
from tensorgate.core.servable import (
    NOTHING,
    RESERVED_PARAMETERS,
    Call,
    Description,
    Parameter,
    SequenceStep,
    Timeout,
)
from tensorgate.core.tensors import (
    BYTES,
    DTYPE_NAMES,
    STRING_BYTES,
    Array,
    Tensors,
    check_string_count,
    from_base64,
    from_strings,
    holds_text_rows,
    label_of,
    unpack_strings,
    with_text_rows,
)
from tensorgate.errors import InvalidArgument, brief
from tensorgate.protocols.kserve.classification import top_classes

T = TypeVar("T", bool, int, str)
Parameters = Mapping[str, Parameter]

REGION, REGION_SIZE, REGION_OFFSET = "shared_memory_region", "shared_memory_byte_size", "shared_memory_offset"
WANTS_FINAL = "triton_enable_empty_final_response"
_OF_TENSORS = {REGION, REGION_SIZE, REGION_OFFSET}
_MISPLACED = {
    "the request": {*_OF_TENSORS, "classification", "binary_data", "binary_data_size"},
    "an input": {*RESERVED_PARAMETERS, "classification", "binary_data_output"},
    "an output": {*RESERVED_PARAMETERS, "binary_data_output"},
}
_VERSION = re.compile(r"-?[0-9]{1,19}")
_KINDS = {bool: "true or false", int: "an integer from 0 to 2^64-1", str: "a string"}


def parse_version(text: str) -> int | str | None:
    """A number, or a label."""
    if not text:
        return None
    if text[0].isalpha():
        return text
    if not _VERSION.fullmatch(text) or int(text) >= 2**63:
        raise InvalidArgument(f"version {brief(text)} is not a 64-bit integer; leave it empty for the latest")
    return int(text)


def option(parameters: Mapping[str, Any], key: str, default: T) -> T:
    """A parameter, which must have the type of its default."""
    value = parameters.get(key, default)
    if type(value) is not type(default) or (type(value) is int and not 0 <= value < 2**64):
        raise InvalidArgument(f"parameter {key!r} is {brief(value)}; expected {_KINDS[type(default)]}")
    return value


def apply_parameters(parameters: Parameters, call: Call) -> None:
    _check_place(parameters, "the request")
    call.parameters = {**parameters, **call.parameters} if call.parameters else parameters  # from headers
    call.priority = option(parameters, "priority", 0)
    call.signature = option(parameters, "signature_name", call.signature)
    if microseconds := option(parameters, "timeout", 0):
        call.timeout = Timeout(microseconds / 1e6, call.deadline)
        deadline = call.began + call.timeout.seconds
        call.deadline = min(deadline, call.deadline or deadline)

    sequence_id: int | str
    if isinstance(parameters.get("sequence_id"), str):
        sequence_id = option(parameters, "sequence_id", "")
    else:
        sequence_id = option(parameters, "sequence_id", 0)
    start, end = option(parameters, "sequence_start", False), option(parameters, "sequence_end", False)
    if sequence_id or start or end:
        call.sequence = SequenceStep(sequence_id or 0, start, end)


def apply_input_parameters(name: str, array: Array, parameters: Parameters) -> Array:
    """The input as the servable gets it. Its codec has already followed those that say where its data is."""
    _check_place(parameters, "an input")
    if parameters.get("content_type") != "base64":
        return array
    strings, shape = _strings(name, array)
    try:
        return from_strings(list(map(from_base64, strings)), shape)
    except ValueError as error:
        raise InvalidArgument(f"input {brief(name)} is not base64: {error}") from None


def wanted_outputs(asked: Iterable[tuple[str, Parameters]], call: Call) -> dict[str, Parameters]:
    """The parameters of each output that a request lists. The names go in `call`."""
    wanted, names = {}, []
    for name, parameters in asked:
        if parameters:
            _check_place(parameters, "an output")
        wanted[name] = parameters
        names.append(name)
    call.outputs = tuple(names) or None
    return wanted


def present(outputs: Tensors, wanted: Mapping[str, Parameters], description: Description) -> Tensors:
    """The outputs as they are sent."""
    if wanted and description.sessions:  # a graph gives all that it has, sometimes under an input's name
        streams = description.signature().outputs
        if unknown := wanted.keys() - streams.keys() - outputs.keys():
            raise InvalidArgument(
                f"there is no output {brief(min(unknown))}; expected one of {list(streams)}"
            )
        outputs = {name: array for name, array in outputs.items() if name in wanted or name not in streams}
    outputs = with_text_rows(outputs)
    for name, parameters in wanted.items():
        if parameters and name in outputs:
            if count := option(parameters, "classification", 0):
                outputs[name] = top_classes(name, outputs[name], count, description)
            if parameters.get("content_type") == "base64":
                strings, shape = _strings(name, outputs[name])
                outputs[name] = from_strings(list(map(base64.b64encode, strings)), shape)
    return outputs


def is_plain(name: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> bool:
    """Whether an output is numbers that are sent as they are."""
    return dtype in DTYPE_NAMES and not dtype.hasobject and not holds_text_rows(name, dtype, shape)


def reply_parameters(call: Call) -> Parameters:
    """A client that let the server choose its sequence's id learns it here."""
    reply = call.reply or NOTHING
    return {"sequence_id": call.sequence.id} if call.sequence and call.reply is None else reply


def reply_size(outputs: Tensors) -> int:
    size = 0
    for array in outputs.values():
        size += array.nbytes
    return size


def _check_place(parameters: Parameters, place: str) -> None:
    for key in parameters:
        if key in _MISPLACED[place] or (key.startswith("triton_") and key != WANTS_FINAL):
            raise InvalidArgument(f"parameter {brief(key)} means nothing on {place}; move it or leave it out")
        if key in _OF_TENSORS and REGION not in parameters:
            raise InvalidArgument(f"parameter {key!r} needs {REGION!r} beside it")


def _strings(name: str, array: Array) -> tuple[Iterable[bytes], tuple[int, ...]]:
    """The elements and the shape of a BYTES tensor, which for a graph may still be in its raw form."""
    if array.dtype == BYTES:
        headroom.take(
            STRING_BYTES * array.size + 2 * sum(map(len, array.flat))
        )  # each is about to be recoded
        return array.flat, array.shape
    datatype, shape = label_of(array) or ("", ())
    if datatype == "BYTES":
        check_string_count(name, count := math.prod(shape))
        if (strings := unpack_strings(array.data, count)) is not None:
            return strings, shape
    raise InvalidArgument(f"the content_type base64 is for BYTES, which {brief(name)} is not")
