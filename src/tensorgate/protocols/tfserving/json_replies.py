"""The replies to REST predict, classify and regress calls."""

from base64 import b64encode
from collections.abc import Iterator
from typing import Any

import numpy as np
import orjson

from tensorgate.core.headroom import headroom
from tensorgate.core.tensors import DTYPE_NAMES, Array, Tensors, dtype_name
from tensorgate.errors import InvalidArgument
from tensorgate.protocols.endpoints import admitted, gathered, joined
from tensorgate.protocols.json_arrays import dump_numbers, dump_objects, weight
from tensorgate.protocols.tfserving import examples
from tensorgate.protocols.tfserving.models import REGRESS, SEQUENCE_ID

_BLOCK_VALUES = 2**14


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
        parts = [_tensor(name, array)]
    elif in_rows:
        parts = [b"[", gathered(_named_rows(outputs)) if outputs else b"", b"]"]
    else:
        fields = ((b",", orjson.dumps(name), b":", _tensor(name, array)) for name, array in outputs.items())
        parts = [b"{", *[part for field in fields for part in field][1:], b"}"]
    return joined((b'{"', key, b'":', *parts, b"}"))


def encode_results(method: str, outputs: Tensors, count: int) -> bytes:
    if method == REGRESS:
        return joined((b'{"results":', _tensor("outputs", examples.values(outputs, count)), b"}"))
    labels, scores = examples.classes(outputs, count)
    texts = map(orjson.Fragment, _rows("scores", scores.reshape(-1)))
    results = [[(label, next(texts)) for label in row] for row in labels]
    return orjson.dumps(admitted({"results": results}))


def _check_rows(outputs: Tensors) -> None:
    sizes = {array.shape[:1] for array in outputs.values()}
    if len(sizes) > 1 or () in sizes:
        shapes = {name: list(array.shape) for name, array in outputs.items()}
        raise InvalidArgument(
            f'the outputs have the shapes {shapes}, which share no first dimension; send "inputs" instead'
        )


def _named_rows(outputs: Tensors) -> Iterator[bytes]:
    """An object for each row, a block of rows at a time."""
    form = b"{%b}" % b",".join(orjson.dumps(name).replace(b"%", b"%%") + b":%b" for name in outputs)
    step = 1 + _BLOCK_VALUES // sum(weight(array.shape[1:]) for array in outputs.values())
    for start in range(0, len(next(iter(outputs.values()))), step):
        columns = [_rows(name, array[start : start + step]) for name, array in outputs.items()]
        headroom.take(2 * sum(sum(map(len, column)) + 128 * len(column) for column in columns))
        yield b"," if start else b""
        yield b",".join(map(form.__mod__, zip(*columns, strict=True)))


def _rows(name: str, array: Array) -> list[bytes]:
    if array.ndim == 1 and array.size and not array.dtype.hasobject:
        return _tensor(name, array)[1:-1].split(b",")
    return [_tensor(name, array[index, ...]) for index in range(len(array))]


def _tensor(name: str, array: Array) -> bytes:
    if array.dtype not in DTYPE_NAMES:
        raise InvalidArgument(f"output {name!r} is {dtype_name(array.dtype)}, which only gRPC can carry")
    if array.dtype.hasobject:
        convert = np.frompyfunc(_base64 if name.endswith("_bytes") else _text, 1, 1)
        return dump_objects(array, lambda piece: convert(piece).tolist() if piece.ndim else convert(piece))
    if not array.ndim:
        return dump_numbers(array.reshape(1), quote_non_finite=False)[1:-1]
    return dump_numbers(array, quote_non_finite=False)


def _base64(string: bytes) -> Any:
    return {"b64": b64encode(string).decode()}


def _text(string: bytes) -> Any:
    try:
        return string.decode()
    except UnicodeDecodeError:
        return _base64(string)
