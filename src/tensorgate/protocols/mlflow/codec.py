"""MLflow's bodies as tensors, and tensors as its predictions."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import orjson

from tensorgate.config import csv_tables
from tensorgate.core.headroom import headroom
from tensorgate.core.servable import Description, Signature
from tensorgate.core.tables import Column, Columns, Prediction, Table
from tensorgate.core.tensors import Array, Buffer, Tensors, is_float, size_in_bytes
from tensorgate.errors import InvalidArgument, brief
from tensorgate.protocols import json_tables
from tensorgate.protocols.bodies import admit_json, as_utf8
from tensorgate.protocols.endpoints import admitted
from tensorgate.protocols.json_arrays import weight
from tensorgate.protocols.kserve.json_codec import nested_array

FORMS = ("dataframe_records", "dataframe_split", "instances", "inputs")
_VALUE_BYTES = 160
"""Each value of a reply becomes a Python object, often in a record."""
_STARTS_AS_JSON = re.compile(rb"[\s\0\xef\xbb\xbf\xfe\xff]*[{\[]")


class Decoded(NamedTuple):
    inputs: Tensors
    is_frame: bool
    """Whether it came as a DataFrame, so that several outputs go back as records."""


def is_csv(content_type: bytes, body: Buffer) -> bool:
    """Under any other type than those two, such as the one that curl makes up, the first byte decides."""
    content_type = content_type.lower()
    return b"json" not in content_type and (b"csv" in content_type or not _STARTS_AS_JSON.match(body))


def decode(body: Buffer, csv: bool, signature: Signature) -> Decoded:
    table = signature.table
    if csv:
        return Decoded(
            _from_columns(csv_tables.read(bytes(body), table or _as_table(signature)), signature), True
        )
    form, given = _form(body)
    if form == "dataframe_records":
        return Decoded(_from_columns(json_tables.columns_of_records(given), signature), True)
    if form == "dataframe_split":
        if not (isinstance(given, dict) and isinstance(given.get("data"), list)):
            raise InvalidArgument(
                'dataframe_split must be an object, as in {"columns": [...], "data": [[...]]}'
            )
        if unknown := given.keys() - {"columns", "data", "index"}:
            raise InvalidArgument(
                f"dataframe_split has {brief(min(unknown))}; expected columns, data and index"
            )
        rows = [row if isinstance(row, list) else [row] for row in given["data"]]
        if isinstance(names := given.get("columns"), list):
            return Decoded(
                _from_columns(json_tables.columns_of_rows([*map(str, names)], rows), signature), True
            )
        if names is not None:
            raise InvalidArgument(f"the columns of dataframe_split are {brief(names)}; expected a list")
        given = rows
    inputs = json_tables.decode(given, table) if table else _tensors(given, signature)
    return Decoded(inputs, form == "dataframe_split")


def as_json(body: Buffer, csv: bool, signature: Signature) -> bytes:
    """For a model that reads the JSON itself."""
    if not csv:
        text = as_utf8(body)
        return text.encode(errors="replace") if isinstance(text, str) else bytes(text)
    columns = csv_tables.read(bytes(body), signature.table or Table())
    split: dict[str, Any] = {"data": list(zip(*columns.values(), strict=True))}
    if not (signature.table and signature.table.columns and not signature.table.named):
        split["columns"] = list(columns)
    return json.dumps({"dataframe_split": split}).encode()


def encode(outputs: Tensors, description: Description, is_frame: bool) -> bytes:
    name, flat = description.prediction or Prediction(next(iter(outputs)) if len(outputs) == 1 else None)
    headroom.take(
        _VALUE_BYTES * sum(weight(array.shape) for array in outputs.values()) + 3 * size_in_bytes(outputs)
    )
    predictions: Any
    if name in outputs:
        predictions = _values(outputs[name], flat)
    elif is_frame and len({array.shape[:1] for array in outputs.values()} - {()}) == 1 <= min(
        map(np.ndim, outputs.values())
    ):
        columns = [_values(array, flat=True) for array in outputs.values()]
        predictions = [dict(zip(outputs, row, strict=True)) for row in zip(*columns, strict=True)]
    else:
        predictions = {key: _values(array, flat=False) for key, array in outputs.items()}
    return orjson.dumps(admitted({"predictions": predictions}), default=_text)


def _form(body: Buffer) -> tuple[str, Any]:
    admit_json(body)
    try:
        try:
            document = orjson.loads(body)
        except orjson.JSONDecodeError:  # Python's clients write NaN, and editors a byte order mark
            document = json.loads(bytes(body))
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(f"the body is not valid JSON: {error}") from None
    forms = [form for form in FORMS if form in document] if isinstance(document, dict) else []
    if len(forms) != 1:
        raise InvalidArgument(f"the body must be an object with exactly one of {', '.join(FORMS)}")
    for key in ("params", "signature_name"):
        if document.get(key):
            raise InvalidArgument(f"this model takes no {key}; leave that out")
    return forms[0], document[forms[0]]


def _from_columns(columns: Columns, signature: Signature) -> Tensors:
    """For a tensor model, each column is an input, or all together fill the only one."""
    if signature.table:
        return json_tables.from_columns(columns, signature.table)
    if len(signature.inputs) == 1 and signature.inputs.keys().isdisjoint(columns):
        rows = [list(row) for row in zip(*columns.values(), strict=True)]
        return _tensors(rows if len(columns) > 1 else [row[0] for row in rows], signature, by_rows=True)
    return _tensors(
        {name: list(columns[name]) for name in signature.inputs if name in columns}, signature, True
    )


def _tensors(given: Any, signature: Signature, by_rows: bool = False) -> Tensors:
    if not signature.typed:
        raise InvalidArgument("this model declares no datatypes; name them in a request to its infer route")
    if isinstance(given, list) and given and isinstance(given[0], dict) and "b64" not in given[0]:
        return _from_columns(json_tables.columns_of_records(given), signature)
    if not isinstance(given, Mapping):
        required = [name for name, spec in signature.inputs.items() if spec.default is None]
        if len(required) != 1:
            raise InvalidArgument(f"the model has the inputs {list(signature.inputs)}, so each must be named")
        given = {required[0]: given}
    inputs = {}
    for name, value in given.items():
        if (spec := signature.input(name)) is None:
            raise InvalidArgument(f"there is no input {brief(name)}; expected {list(signature.inputs)}")
        if by_rows and len(spec.shape or ()) == 2:
            value = [row if isinstance(row, list) else [row] for row in value]
        inputs[name] = nested_array(name, value, spec)
    return inputs


def _as_table(signature: Signature) -> Table:
    """What a CSV's reader can know of a tensor model."""
    columns = tuple(Column(name, spec.dtype, spec.default is None) for name, spec in signature.inputs.items())
    return Table(columns, named=True) if len(columns) > 1 else Table()


def _values(array: Array, flat: bool) -> Any:
    array = array[:, 0] if flat and array.shape[1:] == (1,) else array
    return (array.astype(np.float64) if is_float(array.dtype) else array).tolist()


def _text(value: Any) -> str:
    return bytes(value).decode(errors="backslashreplace")
