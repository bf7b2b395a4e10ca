"""What an application passes as inputs, as the arrays that a servable takes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorgate.core.servable import Call, Description
from tensorgate.core.tables import MISSING
from tensorgate.core.tensors import Array, Tensors, from_strings, is_float, narrow
from tensorgate.errors import InvalidArgument, brief


def as_tensors(inputs: Mapping[str, Any], description: Description, call: Call) -> Tensors:
    """Arrays are used as they are. Python's own numbers and lists, which have no dtype, take the input's."""
    tensors = {}
    for name, value in inputs.items():
        if type(value) is np.ndarray and value.dtype.kind not in "OSTU":
            tensors[name] = value
        else:
            signature = description.signature(call.signature)
            spec = signature.input(name)
            if signature.table:
                tensors[name] = _cells(name, value)
            else:
                tensors[name] = _converted(name, value, spec.dtype if spec else None)
    return tensors


def _cells(name: str, value: Any) -> Array:
    """For a table, in which None is a missing value and a row may hold both numbers and strings."""
    if (
        array := np.atleast_1d(np.asarray(value, None if hasattr(value, "shape") else object))
    ).dtype.kind in "biuf":
        return array
    cells = [None if _is_missing(cell) else cell for cell in array.ravel().tolist()]
    if not any(isinstance(cell, str | bytes) for cell in cells):
        if any(isinstance(cell, list | tuple) for cell in cells):
            raise InvalidArgument(f"input {brief(name)} is ragged; its rows must have one length")
        return _converted(name, [np.nan if cell is None else cell for cell in cells], None).reshape(
            array.shape
        )
    texts = [
        MISSING if cell is None else str(cell) if isinstance(cell, int | float) else cell for cell in cells
    ]
    return _strings(name, np.fromiter(texts, object, len(texts)).reshape(array.shape))


def _is_missing(cell: Any) -> bool:
    return cell is None or type(cell).__name__ == "NAType" or (isinstance(cell, float) and cell != cell)


def _converted(name: str, value: Any, dtype: np.dtype[Any] | None) -> Array:
    try:
        array = np.asarray(value)
    except ValueError:
        raise InvalidArgument(f"input {brief(name)} is ragged; its rows must have one length") from None
    if array.dtype.kind in "OSTU":
        # Afresh, because NumPy's fixed-width strings drop trailing zero bytes.
        return _strings(name, np.asarray(value, object))
    if dtype is None or not isinstance(value, list | tuple | int | float):
        return array
    if dtype == np.uint64 and array.dtype.kind == "f":  # NumPy's guess for small and huge integers together
        exact = np.asarray(value, object)
        if all(type(item) is int and item >= 0 for item in exact.flat):
            return exact.astype(dtype)
    kinds = "iuf" if is_float(dtype) else "iu" if dtype.kind in "iu" else ""
    return narrow(name, array, dtype) if array.dtype.kind in kinds or not array.size else array


def _strings(name: str, array: Array) -> Array:
    strings = [item.encode() if isinstance(item, str) else item for item in array.flat]
    for item in strings:
        if not isinstance(item, bytes):
            raise InvalidArgument(f"input {brief(name)} holds {brief(item)}; expected numbers, str or bytes")
    return from_strings(strings, array.shape)
