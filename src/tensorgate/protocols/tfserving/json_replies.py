"""The replies to REST predict, classify and regress calls."""

from base64 import b64encode
from typing import Any

import numpy as np
import orjson

from tensorgate.core.tensors import DTYPE_NAMES, Array, Tensors, dtype_name
from tensorgate.errors import InvalidArgument
from tensorgate.protocols.json_tensors import dump_numbers
from tensorgate.protocols.tfserving import examples
from tensorgate.protocols.tfserving.models import REGRESS, SEQUENCE_ID


def is_one_array(outputs: Tensors) -> bool:
    """Whether the reply is a single array of numbers, which is written with no loop in Python."""
    return len(outputs) == 1 and not next(iter(outputs.values())).dtype.hasobject


def encode_outputs(outputs: Tensors, in_rows: bool, stateful: bool = False) -> bytes:
    key = b"predictions" if in_rows else b"outputs"
    if in_rows:
        if stateful:  # each row shows the sequence's id
            outputs[SEQUENCE_ID] = outputs[SEQUENCE_ID].repeat(next(iter(outputs.values())).shape[:1] or 1)
        _check_rows(outputs)
    if len(outputs) == 1:
        [(name, array)] = outputs.items()
        text = _tensor(name, array)
    elif in_rows:
        columns = [map(orjson.Fragment, _rows(name, array)) for name, array in outputs.items()]
        text = orjson.dumps([dict(zip(outputs, row, strict=True)) for row in zip(*columns, strict=True)])
    else:
        text = orjson.dumps({name: orjson.Fragment(_tensor(name, array)) for name, array in outputs.items()})
    return b"".join((b'{"', key, b'":', text, b"}"))


def encode_results(method: str, outputs: Tensors, count: int) -> bytes:
    if method == REGRESS:
        return b'{"results":%b}' % _tensor("outputs", examples.values(outputs, count))
    labels, scores = examples.classes(outputs, count)
    texts = map(orjson.Fragment, _rows("scores", scores.reshape(-1)))
    return orjson.dumps({"results": [[(label, next(texts)) for label in row] for row in labels]})


def _check_rows(outputs: Tensors) -> None:
    sizes = {array.shape[:1] for array in outputs.values()}
    if len(sizes) > 1 or () in sizes:
        shapes = {name: list(array.shape) for name, array in outputs.items()}
        raise InvalidArgument(
            f'the outputs have the shapes {shapes}, which share no first dimension; send "inputs" instead'
        )


def _rows(name: str, array: Array) -> list[bytes]:
    if array.ndim == 1 and array.size and not array.dtype.hasobject:
        return _tensor(name, array)[1:-1].split(b",")
    return [_tensor(name, array[index, ...]) for index in range(len(array))]


def _tensor(name: str, array: Array) -> bytes:
    if array.dtype not in DTYPE_NAMES:
        raise InvalidArgument(f"output {name!r} is {dtype_name(array.dtype)}, which only gRPC can carry")
    if array.dtype.hasobject:  # orjson hands what it cannot write, the bytes, to `default`
        return orjson.dumps(array.tolist(), _base64 if name.endswith("_bytes") else _text)
    if not array.ndim:
        return dump_numbers(array.reshape(1), quote_non_finite=False)[1:-1]
    if not array.size:
        return orjson.dumps(np.empty(array.shape).tolist())
    return dump_numbers(array, quote_non_finite=False)


def _base64(string: bytes) -> Any:
    return {"b64": b64encode(string).decode()}


def _text(string: bytes) -> Any:
    try:
        return string.decode()
    except UnicodeDecodeError:
        return _base64(string)
