"""Reads an ONNX file without its weights, with a small schema of our own in place of the `onnx` package."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from google.protobuf.message import DecodeError, Message

from tensorgate.core.protos import schema, wire
from tensorgate.errors import InvalidArgument

SMALL_BYTES = 2**16
"""A tensor's values are kept up to this size."""
MAX_NUMBERS = 1000
"""Fields of the model itself that hold a number. A real one has two, but text can parse as millions."""
_MAX_FIELD_HEADER = 20


def outline(path: Path) -> Any:
    """The model's message, or None if the file is not ONNX. The runtime will say what is wrong with it."""
    model = schema("onnx").Model()
    try:
        with path.open("rb") as file:
            _merge_without_weights(model, file, path.stat().st_size)
    except (DecodeError, InvalidArgument, OSError, RecursionError, ValueError):
        return None
    return model


def external_files(model: Any) -> list[str]:
    """The files that hold weights of an outline, its subgraphs and its functions, as it names them."""
    names = {entries.get("location") for entries in external_tensors(model)}
    return sorted(name for name in names if isinstance(name, str))  # bytes, where it is not UTF-8


def external_tensors(model: Any) -> Iterator[dict[str, Any]]:
    """The `location`, and perhaps the `offset` and `length`, of each tensor that lies in another file."""
    parts = [model] if model else []
    for part in parts:  # grows as more are found
        if part.DESCRIPTOR.name == "Tensor":
            if part.data_location:
                yield {entry.key: entry.value for entry in part.external_data}
            continue
        for field, value in part.ListFields():
            if field.message_type and field.message_type.name != "Port":
                parts += [value] if isinstance(value, Message) else value


def _merge_without_weights(message: Any, file: BinaryIO, end: int) -> None:
    """Parses up to `end` field by field, since protobuf alone would hold two copies of every weight."""
    numbers = 0
    while (start := file.tell()) < end:
        tag, header_size, size = wire.field_at(file.read(_MAX_FIELD_HEADER), 0)
        number, wire_type = divmod(tag, 8)
        stop = start + size
        numbers += wire_type != wire.LENGTH_DELIMITED and message.DESCRIPTOR.name == "Model"
        if stop > end or not number or numbers > MAX_NUMBERS:  # zeros fill a copy that is yet to be written
            raise DecodeError("the file is cut short, or is not ONNX")
        field = message.DESCRIPTOR.fields_by_number.get(number)
        large = size - header_size > SMALL_BYTES
        if field is None or (large and message.DESCRIPTOR.name == "Tensor"):
            file.seek(stop)
        elif large and field.message_type:
            part = getattr(message, field.name)
            file.seek(start + header_size)
            _merge_without_weights(part.add() if hasattr(part, "add") else part, file, stop)
        else:
            if field.name in ("floats", "ints", "strings"):  # a forest has millions, each a field of its own
                stop = end
            file.seek(start)
            message.MergeFromString(file.read(stop - start))
