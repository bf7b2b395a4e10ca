"""Checks JSON against an annotation, turns it into the value that the function gets, and encodes results.

msgspec does the checking, or pydantic where the annotation uses it. Neither knows arrays, pictures or data
frames, so those are made beforehand.
"""

import io
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

import msgspec
import numpy as np
import orjson

from tensorgate.backends.python import hints
from tensorgate.backends.python.tensor_types import NotATensor, TensorType, tensor_type
from tensorgate.config import csv_tables
from tensorgate.core.tables import Table
from tensorgate.core.tensors import BF16, BYTES, from_base64
from tensorgate.errors import Internal, InvalidArgument, TooLarge, brief

MAX_PIXELS = 2**28
"""In all the pictures of one argument. A small file can claim a great many."""
MAX_CELLS = 2**25
"""In a data frame. Rows that each have keys of their own would make a huge one from a small body."""
_MAX_PROBLEMS = 5
_TABLE_WRAPPERS = ("dataframe_records", "dataframe_split", "instances")


@dataclass(slots=True)
class _PixelCount:
    pixels: int = 0


Prepare = Callable[[Any, str, _PixelCount], Any]
"""Takes a value and its path in the request."""


class JsonType:
    """One annotation. An annotation that JSON cannot stand for is refused on construction."""

    def __init__(self, hint: Any) -> None:
        self._hint = hint
        self._pydantic = _adapter(hint) if hints.needs_pydantic(hint) else None
        self._has_objects = False
        self._records: dict[Any, Prepare] = {}
        self._prepare = self._preparation(hint)
        # Pictures, arrays and frames come ready, and Pillow's module is no type at all.
        self._is_ready = any(map(_is_object, (hints.without_none(hint), hints.item_of(hint))))

    @property
    def has_own_rules(self) -> bool:
        """Whether it asks more of a value than a type does."""
        return bool(self._pydantic) or any(
            isinstance(each, msgspec.Meta) for each in hints.parts_of(self._hint)
        )

    def read(self, value: Any, path: str, *, is_json: bool = True) -> Any:
        """`value` is parsed JSON, or else may also hold bytes and arrays. `path` names it in errors."""
        try:
            if self._prepare:
                value = self._prepare(value, path, _PixelCount())
            if self._is_ready and not self._pydantic:
                return value
            if self._pydantic is None:
                return msgspec.convert(value, self._hint, dec_hook=lambda _, ready: ready)
        except RecursionError:
            raise _misfit(path, "it is nested too deeply") from None
        except msgspec.ValidationError as error:
            problem, _, where = str(error).partition(" - at `$")
            raise _misfit(path + where.removesuffix("`"), problem) from None
        from pydantic import ValidationError

        try:
            if is_json and not self._has_objects:
                return self._pydantic.validate_json(msgspec.json.encode(value))
            return self._pydantic.validate_python(value, strict=False)
        except ValidationError as error:
            problems = error.errors(include_url=False, include_input=False)[:_MAX_PROBLEMS]
            said = [str(_misfit(path + _steps(each["loc"]), each["msg"])) for each in problems]
            raise InvalidArgument("; ".join(said)) from None

    def plain(self, result: Any) -> Any:
        """A result with its pydantic models checked, and turned into dicts."""
        if self._pydantic is None:
            return result
        return self._pydantic.dump_python(self._checked(result), by_alias=True)

    def write(self, result: Any) -> bytes:
        if self._pydantic and not self._has_objects:
            written: bytes = self._pydantic.dump_json(self._checked(result), by_alias=True)
            return written
        return encode(self.plain(result))

    def schema(self, *, sent: bool = False) -> dict[str, Any]:
        """Its JSON Schema, or the one that allows anything."""
        if _is_object(hint := hints.without_none(self._hint)):
            return _object_schema(hint)
        with suppress(Exception):  # each library has its own errors for a type that it cannot describe
            if self._pydantic is None:
                return msgspec.json.schema(self._hint, schema_hook=_object_schema)
            return dict(self._pydantic.json_schema(mode="serialization" if sent else "validation"))
        return {}

    def _checked(self, result: Any) -> Any:
        assert self._pydantic
        try:
            return self._pydantic.validate_python(result, from_attributes=True)
        except ValueError as error:
            raise Internal(f"the result does not fit its annotation: {error}") from None

    def _preparation(self, hint: Any) -> Prepare | None:
        """None where the value can go to the library as it is."""
        kind = hints.bare(hint)
        origin, arguments = get_origin(kind), get_args(kind)
        if _is_object(kind):
            self._has_objects = True
            if hints.is_picture(kind):
                return _picture
            if hints.is_any_array(kind):
                return partial(_any_array, kind)
            return _frame if hints.is_frame(kind) else partial(_array, tensor_type(hint))
        if (fields := hints.fields_of(kind)) is not None:
            return self._record(kind, fields)
        if origin is None or not arguments:
            known = self._pydantic or kind is object
            if not known and isinstance(msgspec.inspect.type_info(kind), msgspec.inspect.CustomType):
                raise NotATensor(kind)
            return None
        if origin is Literal:
            return None
        steps = [None if each is ... else self._preparation(each) for each in arguments]
        if not (found := [step for step in steps if step]):
            return None
        if origin in (Union, UnionType):
            if hints.without_none(kind) is kind:
                return None  # only the library can tell which it is
            return lambda value, path, count: None if value is None else found[0](value, path, count)
        if origin is tuple and ... not in arguments:
            return partial(_in_turn, steps)
        return partial(_each, found[-1], dict if issubclass(origin, Mapping) else list)

    def _record(self, kind: Any, fields: dict[str, hints.Field]) -> Prepare:
        """A misspelt field must not pass for an absent one. pydantic's models have their own setting."""
        if kind in self._records:
            return self._records[kind]
        steps: dict[str, Prepare | None] = {}
        is_open, is_tuple = hasattr(kind, "__pydantic_fields__"), issubclass(kind, tuple)

        def prepare(value: Any, path: str, count: _PixelCount) -> Any:
            if not isinstance(value, dict):
                return value
            if not (is_open or value.keys() <= fields.keys()):
                unknown = next(key for key in value if key not in fields)
                raise _misfit(f"{path}.{unknown}", f"there is no such field; expected {list(fields)}")
            for name, step in steps.items():
                if step and name in value:
                    value[name] = step(value[name], f"{path}.{name}", count)
            if not is_tuple:
                return value
            value = kind._field_defaults | value
            if missing := [name for name in fields if name not in value]:
                raise _misfit(f"{path}.{missing[0]}", "it is missing")
            return [value[name] for name in fields]

        self._records[kind] = prepare
        steps.update({name: self._preparation(field.hint) for name, field in fields.items()})
        return prepare


def encode(value: Any) -> bytes:
    try:
        return _ENCODER.encode(value)
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise Internal(f"the result cannot be sent as JSON: {error}") from None


def as_png(picture: Any) -> bytes:
    file = io.BytesIO()
    kept = picture.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
    (picture if kept else picture.convert("RGB")).save(file, "PNG", compress_level=1)
    return file.getvalue()


def with_index(frame: Any) -> Any:
    """A named index, as `groupby` leaves, is data. Column names become text."""
    frame = (
        frame.reset_index()
        if any(name not in (None, *frame.columns) for name in frame.index.names)
        else frame
    )
    frame = frame.rename(columns=str)
    if not frame.columns.is_unique:
        raise Internal(f"the result has columns of the same name: {brief(list(frame.columns))}")
    return frame


def read_csv(body: bytes) -> Any:
    """As a data frame, in which a missing value is NaN, as it is after `pandas.read_csv`."""
    import pandas as pd

    columns = csv_tables.read(body, Table())
    return pd.DataFrame(
        {name: [np.nan if v is None else v for v in values] for name, values in columns.items()}
    )


def _adapter(hint: Any) -> Any:
    from pydantic import ConfigDict, PydanticUserError, TypeAdapter

    try:
        return TypeAdapter(hint)
    except PydanticUserError:
        if not any(map(_is_object, hints.parts_of(hint))):
            raise
        return TypeAdapter(hint, config=ConfigDict(arbitrary_types_allowed=True))


def _is_object(hint: Any) -> bool:
    kind = hints.bare(hint)
    is_numpy = hints.extends(get_origin(kind) or kind, "numpy", "ndarray") or hints.extends(
        kind, "numpy", "generic"
    )
    return is_numpy or hints.is_any_array(kind) or hints.is_picture(kind) or hints.is_frame(kind)


def _object_schema(kind: Any) -> dict[str, Any]:
    if hints.is_picture(kind):
        return {"type": "string", "contentEncoding": "base64", "contentMediaType": "image/*"}
    if hints.is_frame(kind):
        return {"type": "array", "items": {"type": "object"}}
    return {} if hints.extends(kind, "numpy", "generic") else {"type": "array"}


def _misfit(path: str, problem: str) -> InvalidArgument:
    subject = f"field {brief(path.lstrip('.'), 200)}" if path else "the body"
    return InvalidArgument(f"{subject}: {problem[:300]}")


def _steps(location: tuple[int | str, ...]) -> str:
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in location)


def _each(step: Prepare, form: type, value: Any, path: str, count: _PixelCount) -> Any:
    if form is dict and isinstance(value, dict):
        return {key: step(item, f"{path}.{key}", count) for key, item in value.items()}
    if form is list and isinstance(value, list):
        return [step(item, f"{path}[{index}]", count) for index, item in enumerate(value)]
    raise _misfit(path, f"expected {'an object' if form is dict else 'an array'}, got {brief(value)}")


def _in_turn(steps: list[Prepare | None], value: Any, path: str, count: _PixelCount) -> Any:
    if not isinstance(value, list) or len(value) != len(steps):
        raise _misfit(path, f"expected an array of {len(steps)} values, got {brief(value)}")
    pairs = enumerate(zip(steps, value, strict=True))
    return [step(item, f"{path}[{index}]", count) if step else item for index, (step, item) in pairs]


def _array(kind: TensorType, value: Any, path: str, count: _PixelCount) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value
    try:
        if kind.element in (bytes, np.bytes_):
            value = np.frompyfunc(lambda text: from_base64(text.encode()), 1, 1)(np.asarray(value, object))
        elif kind.spec.dtype != BYTES:
            value = _numbers(value)
        return kind.from_tensor(path, kind.to_tensor(value))
    except (AttributeError, ValueError) as error:
        raise _misfit(path, f"expected {kind.spec}, but {error}") from None


def _any_array(kind: Any, value: Any, path: str, count: _PixelCount) -> Any:
    if not isinstance(value, np.ndarray):
        items = np.asarray(value, object)
        try:
            value = items if items.size and set(map(type, items.flat)) == {str} else _numbers(value)
        except ValueError as error:
            raise _misfit(path, f"expected an array of numbers or of strings, but {error}") from None
    if not hints.extends(kind, "pandas", "Series"):
        return value
    if value.ndim != 1:
        raise _misfit(path, f"expected one dimension, but it has shape {list(value.shape)}")
    return kind(value)


def _numbers(value: Any) -> Any:
    """They are looked at as objects first, where one long text does not set the size of every element."""
    items = np.asarray(value, object).ravel()
    if not set(map(type, items)) <= {int, float, bool}:
        odd = next(item for item in items if not isinstance(item, int | float))
        raise ValueError("its rows differ in length" if isinstance(odd, list) else f"it holds {brief(odd)}")
    return np.asarray(value)


def _picture(value: Any, path: str, count: _PixelCount) -> Any:
    from tensorgate.core.decoding.pictures import Picture

    if not isinstance(value, str | bytes):
        raise _misfit(path, f"expected a picture file in base64, got {brief(value)}")
    label = f"field {brief(path.lstrip('.'))}" if path else "the body"
    picture = Picture(value.encode() if isinstance(value, str) else value, label)
    count.pixels += picture.pixel_count
    if count.pixels > MAX_PIXELS:
        raise TooLarge(f"the pictures up to {label} have too many pixels; the limit is {MAX_PIXELS}")
    return picture.as_image()


def _frame(value: Any, path: str, count: _PixelCount) -> Any:
    """From rows, from columns, or from pandas' `split` form, with or without MLflow's wrappers."""
    import pandas as pd

    if isinstance(value, pd.DataFrame):
        return value
    if isinstance(value, dict) and len(value) == 1:
        value = next((value[key] for key in _TABLE_WRAPPERS if key in value), value)
    if isinstance(value, dict) and {"columns", "data"} <= value.keys() <= {"columns", "data", "index"}:
        names, rows = value["columns"], value["data"]
        if not (isinstance(names, list) and isinstance(rows, list)):
            raise _misfit(path, "`columns` and `data` must be arrays")
        for index, row in enumerate(rows):
            if not isinstance(row, list) or len(row) != len(names):
                raise _misfit(f"{path}.data[{index}]", f"expected an array of {len(names)} values")
        make = partial(pd.DataFrame, rows, value.get("index"), names)
    elif isinstance(value, dict) and all(isinstance(column, list) for column in value.values()):
        make = partial(pd.DataFrame, value)
    else:
        rows = value if isinstance(value, list) else [value]
        if not all(isinstance(row, dict) for row in rows):
            raise _misfit(path, "expected a table, as an array of objects or an object of arrays")
        if len(rows) * len(set().union(*rows)) > MAX_CELLS:
            raise TooLarge(f"the table has too many cells; the limit is {MAX_CELLS}")
        make = partial(pd.DataFrame, rows)
    try:
        return make()
    except (TypeError, ValueError) as error:
        raise _misfit(path, str(error)) from None


def _encodable(value: Any) -> Any:
    """What msgspec is to write for a value that it does not know."""
    kind = type(value)
    if isinstance(value, np.ndarray):
        if value.dtype.kind in "OSUTMm" or not value.ndim:
            return value.tolist()
        numbers = np.ascontiguousarray(value, np.float32 if value.dtype == BF16 else None)
        return msgspec.Raw(orjson.dumps(numbers, option=orjson.OPT_SERIALIZE_NUMPY))
    if isinstance(value, np.generic):
        return float(str(value)) if isinstance(value, np.floating) else value.item()
    if hints.is_pydantic_model(kind):
        return value.model_dump(mode="json", by_alias=True)
    if hints.is_picture(kind):
        return as_png(value)
    if hints.is_frame(kind):
        return with_index(value).to_dict("records")
    if kind.__name__ in ("NAType", "NaTType"):
        return None
    for method in ("tolist", "isoformat"):  # a series or another library's tensor, and a timestamp
        if hasattr(value, method):
            return getattr(value, method)()
    if isinstance(value, Mapping):
        return dict(value)
    if kind.__module__.startswith("pydantic"):  # a URL or a secret
        return str(value)
    raise TypeError(f"it holds a {kind.__name__}")


_ENCODER = msgspec.json.Encoder(enc_hook=_encodable)
