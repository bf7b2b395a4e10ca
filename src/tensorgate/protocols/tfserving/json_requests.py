"""The bodies of REST predict, classify and regress calls."""

import json
import math
import re
from collections.abc import Iterable
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import simdjson

from tensorgate.core.headroom import headroom
from tensorgate.core.protos import schema
from tensorgate.core.servable import Signature
from tensorgate.core.tensors import (
    BYTES,
    DTYPE_NAMES,
    DTYPES,
    MAX_RANK,
    STRING_BYTES,
    Array,
    Buffer,
    Tensors,
    check_string_count,
    dtype_name,
    format_shape,
    from_strings,
)
from tensorgate.errors import InvalidArgument, TooLarge, Unimplemented, brief, encodable
from tensorgate.protocols import json_tables, json_tensors
from tensorgate.protocols.json_tensors import as_bytes
from tensorgate.protocols.tfserving import examples
from tensorgate.protocols.tfserving.models import SEQUENCE_INPUTS

Example = schema("tfserving").message("tensorflow.Example")

_ARRAYS = (list, simdjson.Array)
_MAX_LENGTH = 2**24 - 1
"""simdjson counts no further."""
_PIECE_BYTES = 64 * 1024
"""A comparison's result this small stays in the cache, and needs no fresh pages."""

_Unopened = list[tuple[str, Any, int]]
"""Long arrays, each with the name of its input and the number of lists that its shape implies."""


class Body(NamedTuple):
    text: Buffer
    fields: dict[str, Any]
    signature: str


def parse(text: Buffer) -> Body:
    try:
        fields = json_tensors.parse(text)
    except InvalidArgument as error:
        try:  # TensorFlow Serving stops reading at the end of the object
            end = json.JSONDecoder().raw_decode(str(text, "latin-1").lstrip())[1]
        except (ValueError, RecursionError):
            raise error from None
        fields = json_tensors.parse(bytes(text).lstrip()[:end])
    if not isinstance(fields, dict):
        raise InvalidArgument("the body is not a JSON object")
    signature = fields.get("signature_name", "")
    if not isinstance(signature, str):
        raise InvalidArgument(f"signature_name is {brief(signature)}; expected a string")
    return Body(text, fields, encodable(signature))


def decode_inputs(body: Body, signature: Signature, stateful: bool, extras: bool) -> Tensors:
    """`extras` lets the column form hold keys that are not inputs."""
    fields, specs = body.fields, signature.inputs
    if ("instances" in fields) == ("inputs" in fields):
        raise InvalidArgument('the body must have exactly one of "instances" and "inputs"')
    if not specs:
        raise InvalidArgument("this signature takes no tensors, so REST predict cannot call it")
    in_rows = "instances" in fields
    if signature.table:
        return json_tables.decode(fields["instances" if in_rows else "inputs"], signature.table)
    given = _columns(fields["instances"]) if in_rows else fields["inputs"]
    if not _is_named(given):
        required = [name for name, spec in specs.items() if spec.default is None] or list(specs)
        if len(required) != 1:
            raise InvalidArgument(f"the signature has the inputs {list(specs)}, so each must be named")
        given = {required[0]: given}

    inputs: Tensors = {}
    unopened: _Unopened = []
    for name, value in given.items():
        if stateful and name in SEQUENCE_INPUTS:
            inputs[name] = _tensor(name, value, SEQUENCE_INPUTS[name].dtype, unopened).reshape(-1)
        elif not signature.typed and name in specs:
            inputs[name] = _tensor(name, value, _spelled_type(value), unopened)
        elif spec := signature.input(name):
            if spec.dtype not in DTYPE_NAMES:
                refusal = InvalidArgument if in_rows else Unimplemented
                raise refusal(f"input {name!r} is {dtype_name(spec.dtype)}, which can be sent only over gRPC")
            inputs[name] = _tensor(name, value, spec.dtype, unopened)
        elif in_rows or not extras:
            raise InvalidArgument(f"there is no input {brief(name)}; expected {list(specs)}")
    if unopened:
        _check_leaves(body, unopened)
    return inputs


def decode_examples(body: Body, limit: int) -> Array:
    listed = body.fields.get("examples")
    if not isinstance(listed, list):
        raise InvalidArgument('the body needs "examples", a list of objects')
    check_string_count(examples.INPUT, len(listed))
    headroom.take(6 * len(body.text) + STRING_BYTES * len(listed), 16 * len(body.text))
    context = _example(body.fields.get("context", {}))
    return examples.with_context([_example(features) for features in listed], context, limit)


def _columns(instances: Any) -> Any:
    """The row form as the column form."""
    if type(instances) not in _ARRAYS or not len(instances):
        raise InvalidArgument('"instances" must be a list that is not empty')
    first = instances[0]
    if not _is_named(first):
        return instances
    for index, instance in enumerate(instances):
        if not isinstance(instance, dict) or instance.keys() != first.keys():
            raise InvalidArgument(
                f"instance {index} does not have the keys of the first, {brief(list(first))}"
            )
    return {name: [instance[name] for instance in instances] for name in first}


def _is_named(value: Any) -> bool:
    return type(value) is dict and not json_tensors.is_base64(value)


def _spelled_type(value: Any, depth: int = 0) -> np.dtype[Any]:
    """For a graph, which declares no types. As in an example, 1.0 is a float and 1 an integer."""
    if depth > MAX_RANK:
        return BYTES  # any will do, since the tensor is about to be refused
    if type(value) is simdjson.Array:
        text: Any = value.mini  # bytes, whatever its stubs say
        return DTYPES["FP32" if re.search(rb"[.eE]", text) else "INT64"]
    if type(value) is list:
        found = {_spelled_type(item, depth + 1) for item in value}
        return DTYPES["FP32"] if len(found) != 1 else found.pop()
    return DTYPES[{bool: "BOOL", int: "INT64", float: "FP32"}.get(type(value), "BYTES")]


def _tensor(name: str, value: Any, dtype: np.dtype[Any], unopened: _Unopened) -> Array:
    """Long arrays of numbers are read without a look at their leaves. They are noted in `unopened`."""
    shape: list[int] = []
    level = [value]
    while level and type(level[0]) in _ARRAYS:
        if dtype.kind not in "bO" and set(map(type, level)) == {simdjson.Array}:
            rows = [_numbers(name, row, dtype, unopened) for row in level]
            if any(row.shape != rows[0].shape for row in rows):
                raise _ragged(name)
            whole = rows[0] if len(rows) == 1 else np.stack(rows)
            return whole.reshape(_checked_rank(name, [*shape, *rows[0].shape]))
        size = len(level[0])
        for row in level:
            if type(row) not in _ARRAYS or len(row) != size:
                raise _ragged(name)
        shape.append(size)
        level = level[0] if len(level) == 1 and type(level[0]) is list else json_tensors.opened(level)
    _checked_rank(name, shape)

    kinds = set(map(type, level))
    if list in kinds or simdjson.Array in kinds:
        raise _ragged(name)
    if type(None) in kinds:
        raise _null(name)
    # Text and image files may be sent to a numeric input. The engine decodes them.
    if dtype == BYTES or dict in kinds or (kinds == {str} and dtype == np.uint8):
        check_string_count(name, len(level))
        return from_strings(
            [as_bytes(name, item) for item in level], shape if dtype == BYTES else [len(level)]
        )
    return json_tensors.flat_array(name, level, dtype).reshape(shape)


def _numbers(name: str, array: Any, dtype: np.dtype[Any], unopened: _Unopened) -> Array:
    shape, first = [], array
    while type(first) is simdjson.Array:
        shape.append(len(first))
        first = first[0] if shape[-1] else None
    if _MAX_LENGTH in _checked_rank(name, shape):
        raise TooLarge(f"input {brief(name)} has a list of {_MAX_LENGTH} values or more; send it over gRPC")
    for depth in range(1, len(shape)):
        rows: Iterable[Any] = array
        for _ in range(depth - 1):
            rows = chain.from_iterable(rows)
        try:
            if set(map(len, rows)) != {shape[depth]}:
                raise _ragged(name)
        except TypeError:  # a number where a list belongs
            raise _ragged(name) from None
    values = json_tensors.flat_array(name, array, dtype)
    if values.size != math.prod(shape):
        raise _ragged(name)
    if dtype.kind not in "iu" and np.isnan(values).any() and b"null" in array.mini:
        raise _null(name)
    unopened.append((name, array, sum(math.prod(shape[:depth]) for depth in range(len(shape)))))
    return values.reshape(shape)


def _check_leaves(body: Body, unopened: _Unopened) -> None:
    """Refuse lists where numbers belong. They show as more brackets than the shapes account for."""
    expected = _count_lists(body.fields) + sum(brackets for _, _, brackets in unopened)
    text = np.frombuffer(body.text, np.uint8)
    pieces = (text[start : start + _PIECE_BYTES] for start in range(0, len(text), _PIECE_BYTES))
    if sum(np.count_nonzero(piece == ord("[")) for piece in pieces) == expected:
        return
    for name, array, brackets in unopened:  # the other brackets may lie elsewhere in the body
        if array.mini.count(b"[") != brackets:
            raise _ragged(name)


def _count_lists(document: Any) -> int:
    count, pending = 0, [document]
    while pending:  # JSON may nest deeper than Python recurses
        if type(value := pending.pop()) is dict:
            pending += value.values()
        elif type(value) is list:
            pending += value
            count += 1
    return count


def _checked_rank(name: str, shape: list[int]) -> list[int]:
    if len(shape) > MAX_RANK:
        raise InvalidArgument(
            f"input {brief(name)} has shape {format_shape(shape)}; the limit is {MAX_RANK} dimensions"
        )
    return shape


def _example(features: Any) -> bytes:
    """A value's spelling chooses the kind of its feature: 1.0 is a float, and 1 an integer."""
    if not isinstance(features, dict):
        raise InvalidArgument(f"an example or a context is {brief(features)}; expected an object")
    example = Example()
    for name, value in features.items():
        values = json_tensors.opened([value])
        feature, kinds = example.features.feature[as_bytes("a feature's name", name)], set(map(type, values))
        if kinds == {float}:
            feature.float_list.value.extend(json_tensors.flat_array(name, values, DTYPES["FP32"]).tolist())
        elif kinds and kinds <= {int, bool}:
            integers = json_tensors.flat_array(name, list(map(int, values)), DTYPES["INT64"])
            feature.int64_list.value.extend(integers.tolist())
        elif kinds and kinds <= {str, dict}:
            feature.bytes_list.value.extend([as_bytes(name, item) for item in values])
        elif kinds:
            raise InvalidArgument(
                f"feature {brief(name)} is {brief(values)}; expected a flat list of one kind: "
                "floats (such as 1.0), integers or strings"
            )
    return bytes(example.SerializeToString())


def _ragged(name: str) -> InvalidArgument:
    return InvalidArgument(
        f"input {brief(name)} is ragged: its lists must have the same length at each depth"
    )


def _null(name: str) -> InvalidArgument:
    return InvalidArgument(f"input {brief(name)} holds null; for a missing float, write NaN")
