"""Turns what a function returns into a reply: tensors, or JSON for `predict`."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, get_args, get_origin

import numpy as np

from tensorgate.backends.python import hints
from tensorgate.backends.python.arguments import about
from tensorgate.backends.python.json_types import JsonType, encode
from tensorgate.backends.python.ports import Port, columns_of, port_for
from tensorgate.backends.python.tensor_types import TensorType, decoded
from tensorgate.core.tensors import Array, Tensors
from tensorgate.errors import Internal, brief

SOLE_OUTPUT = "output"


class Results:
    """A function's result annotation, and the outputs that stand for it."""

    def __init__(self, hint: Any, function: Callable[..., Any]) -> None:
        self._layout: Literal["whole", "record", "rows", "frame"]
        if hints.is_frame(hint):
            self._layout, fields = "frame", {}
        elif fields := _fields(hint, function):
            self._layout = "record"
        elif fields := _fields(hints.item_of(hint), None):
            self._layout = "rows"
        else:
            self._layout, fields = "whole", {SOLE_OUTPUT: hint}
        self.ports: dict[str, Port] = {}
        for name, part in fields.items():
            with about(f"output {name!r}"):
                self.ports[name] = port_for(part, column=self._layout == "rows")
        with about("its result"):
            self._json = JsonType(hint)
        self.gives_columns = self._layout == "frame"
        """Whether only a result tells the outputs, which leaves the signature without types."""
        self._is_pydantic = hints.needs_pydantic(hint)
        all_tensors = all(isinstance(port, TensorType) for port in self.ports.values())
        self.are_plain = all_tensors and self._layout in ("whole", "record") and not self._is_pydantic
        self._hint = hint

    def to_tensors(self, result: Any) -> Tensors:
        if self._layout == "frame":
            if not hints.is_frame(type(result)):
                raise Internal(f"the result is declared as a DataFrame, but is {brief(result)}")
            return columns_of(result)
        if self._is_pydantic:
            result = self._json.plain(result)
        if self._layout == "whole":
            return {SOLE_OUTPUT: self._tensor(SOLE_OUTPUT, result)}
        parts = self._parts(result)
        return {name: self._tensor(name, parts[name]) for name in self.ports}

    def to_json(self, result: Any) -> bytes:
        """It has the names and the numbers that the tensors would have."""
        if self._is_pydantic or self._layout == "frame":
            return self._json.write(result)
        if self._layout == "rows":
            return encode([self._record(row) for row in result])
        parts = {name: self._json_value(name, part) for name, part in self._parts(result).items()}
        return encode(parts[SOLE_OUTPUT] if self._layout == "whole" else parts)

    def schema(self) -> dict[str, Any]:
        """Tuples are sent as objects, which their own schema would deny."""
        kind = hints.bare(hints.item_of(self._hint) or self._hint)
        if self._layout in ("record", "rows") and issubclass(get_origin(kind) or kind, tuple):
            record = {"type": "object", "required": list(self.ports)}
            return record if self._layout == "record" else {"type": "array", "items": record}
        return self._json.schema(sent=True)

    def _tensor(self, name: str, value: Any) -> Array:
        try:
            return self.ports[name].to_tensor(value)
        except ValueError as error:
            raise Internal(f"output {name!r} is declared as {self.ports[name].spec}, but {error}") from None

    def _json_value(self, name: str, value: Any) -> Any:
        """JSON's arrays may be ragged, so a list is not made a tensor."""
        port = self.ports[name]
        if not isinstance(port, TensorType) or port.form == "list":
            return value
        array = self._tensor(name, value)
        if port.element in (str, np.str_):
            array = decoded(name, array)
        return array[0] if port.form == "single" else array

    def _parts(self, result: Any) -> Mapping[str, Any]:
        if self._layout == "whole":
            return {SOLE_OUTPUT: result}
        if self._layout == "record":
            return self._record(result)
        rows = [self._record(row) for row in result]
        return {name: [row[name] for row in rows] for name in self.ports}

    def _record(self, result: Any) -> Mapping[str, Any]:
        names = self.ports.keys()
        if isinstance(result, Mapping):
            if result.keys() == names or (self._is_pydantic and result.keys() > names):
                return result
        elif own := getattr(result, "__struct_fields__", None):
            return dict(zip(names, (getattr(result, name) for name in own), strict=True))
        elif all(hasattr(result, name) for name in names):
            return {name: getattr(result, name) for name in names}
        elif isinstance(result, tuple) and len(result) == len(names):
            return dict(zip(names, result, strict=True))
        found = f"the keys {brief(list(result))}" if isinstance(result, Mapping) else brief(result)
        raise Internal(f"the outputs are declared as {list(names)}, but the result has {found}")


def _fields(hint: Any, function: Callable[..., Any] | None) -> dict[str, Any]:
    """The annotation of each output. Empty unless every result has the same ones."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is tuple and arguments and ... not in arguments and function:
        return {f"{SOLE_OUTPUT}_{index}": part for index, part in enumerate(arguments)}
    if origin in (dict, Mapping) and len(arguments) == 2:
        if get_origin(arguments[0]) is Literal:
            return dict.fromkeys(get_args(arguments[0]), arguments[1])
        written = function and arguments[1] not in (Any, object) and hints.written_keys(function)
        return dict.fromkeys(written or (), arguments[1])
    fields = hints.fields_of(hint, sent=True) or {}
    if getattr(hint, "__total__", False) and not all(field.required for field in fields.values()):
        return {}  # a TypedDict with keys that are NotRequired
    return {name: field.hint for name, field in fields.items()}
