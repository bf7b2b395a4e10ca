"""Makes a function's arguments from a request, which holds tensors, or JSON or a file for `predict`."""

import inspect
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from tensorgate.backends.python import hints
from tensorgate.backends.python.json_types import JsonType, read_csv
from tensorgate.backends.python.ports import AnyArray, Port, frame_from, port_for, rows_of
from tensorgate.backends.python.tensor_types import TensorType
from tensorgate.core.tasks.prediction import PredictRequest
from tensorgate.core.tensors import BYTES, Tensors, TensorSpec
from tensorgate.errors import ConfigError, InvalidArgument, brief


@contextmanager
def about(subject: str) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{subject}: {error}") from None


class Parameter:
    """One of a function's parameters, and the inputs that stand for it."""

    def __init__(self, parameter: inspect.Parameter, hint: Any) -> None:
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise ConfigError("inputs are passed by name, so `*args`, `**kwargs` and `/` cannot be used")
        if hint is None:
            raise ConfigError(f"it has no annotation; add one, as in `{parameter.name}: NDArray[np.float32]`")
        self.name, self.hint = parameter.name, hints.without_none(hint)
        self._default = parameter.default
        self.required = self._default is parameter.empty
        self.json = JsonType(hint)
        self.fields = hints.fields_of(self.hint)
        columns = hints.fields_of(hints.item_of(self.hint))
        self.layout: Literal["whole", "record", "rows", "frame"]
        self.layout = "frame" if hints.is_frame(self.hint) else "rows" if columns else "record"
        self.ports: dict[str, Port] = {}
        for name, field in (self.fields or columns or {}).items():
            with about(f"field {name!r}"):
                port = port_for(hints.without_none(field.hint), column=bool(columns))
            self.ports[name] = port if self.required and field.required else _optional(port, None)
        if not self.ports and self.layout != "frame":
            self.take_whole()

    def take_whole(self) -> None:
        """Have one input, under the parameter's own name."""
        port = port_for(self.hint)
        if not self.required:
            port = _optional(port, self._default if isinstance(port, TensorType) else None)
        self.layout, self.ports = "whole", {self.name: port}

    @property
    def is_plain(self) -> bool:
        """Whether it is one tensor, which is all that needs checking."""
        is_tensor = self.layout == "whole" and isinstance(self.ports[self.name], TensorType)
        return is_tensor and not self.json.has_own_rules

    @property
    def is_object(self) -> bool:
        """Whether a JSON object can be its value."""
        return self.layout == "frame" or hints.may_be_object(self.hint)

    def from_tensors(self, given: Tensors) -> Any:
        if self.layout == "frame":
            return frame_from(given)
        values: dict[str, Any] = {
            name: self.ports[name].from_tensor(name, array) for name, array in given.items()
        }
        if self.layout == "whole":
            return self.json.read(values[self.name], self.name, is_json=False)
        return self.json.read(rows_of(values) if self.layout == "rows" else values, "", is_json=False)

    def from_json(self, value: Any, path: str) -> Any:
        return None if value is None is self._default else self.json.read(value, path)

    def from_file(self, request: PredictRequest) -> Any:
        """For a body that is not marked as JSON, and does not begin as a document does."""
        kind = hints.bare(self.hint)
        if self.layout == "frame":
            return read_csv(request.body)
        value: Any = request.body
        if hints.is_picture(hints.item_of(kind)):
            value = [value]
        elif kind is str:
            try:
                value = value.decode("utf-8-sig")
            except UnicodeDecodeError as error:
                raise InvalidArgument(f"the body is not UTF-8 text: {error}") from None
        elif not (kind is bytes or hints.is_picture(kind)):
            return self.json.read(request.json(), "")
        return self.json.read(value, "", is_json=False)


class Arguments:
    """All of a function's parameters. What a request leaves out is left out of the call too, so the function
    gets its very own default."""

    def __init__(self, signature: inspect.Signature, annotations: Mapping[str, Any]) -> None:
        self._parameters: dict[str, Parameter] = {}
        for name, parameter in signature.parameters.items():
            with about(f"parameter {name!r}"):
                self._parameters[name] = Parameter(parameter, annotations.get(name))
        every = list(self._parameters.values())
        frames = [each for each in every if each.layout == "frame"]
        uses = Counter(name for each in every for name in {each.name, *each.ports})
        for each in every:
            ambiguous = len(frames) > 1 if each in frames else any(uses[name] > 1 for name in each.ports)
            if ambiguous and each.layout != "whole":
                each.take_whole()
        self.ports = {name: port for each in every for name, port in each.ports.items()}
        self.takes_columns = len(frames) == 1
        """Whether any other input is a column of a data frame, which leaves the signature without types."""
        self.are_plain = all(each.is_plain for each in every)
        self._main = every[0] if every and not any(each.required for each in every[1:]) else None
        """The parameter that a whole body can stand for."""

    def from_tensors(self, inputs: Tensors, *, checked: bool) -> dict[str, Any]:
        if not checked:
            self._check(inputs)
        if self.are_plain:
            return {
                name: port.from_tensor(name, array)
                for name, port in self.ports.items()
                if (array := inputs.get(name)) is not None and array is not port.spec.default
            }
        arguments = {}
        for name, parameter in self._parameters.items():
            if parameter.layout == "frame":
                given = {key: array for key, array in inputs.items() if key not in self.ports}
            else:
                given = {
                    key: array
                    for key, port in parameter.ports.items()
                    if (array := inputs.get(key)) is not None and array is not port.spec.default
                }
            if given or parameter.required:
                arguments[name] = parameter.from_tensors(given)
        return arguments

    def from_body(self, request: PredictRequest) -> dict[str, Any]:
        main = self._main
        if not request.body and not any(each.required for each in self._parameters.values()):
            return {}
        is_file = main and hints.bare(main.hint) is bytes and request.media_type == "application/octet-stream"
        if main and (is_file or not request.is_json or request.media_type == "text/csv"):
            return {main.name: main.from_file(request)}
        body = self._unwrapped(request.json())
        if main and not self._names_parameters(body, main):
            return {main.name: main.json.read(body, "")}
        expected = list(self._parameters)
        if not isinstance(body, dict):
            raise InvalidArgument(f"the body must be a JSON object with the fields {expected}")
        for name in body:
            if name not in self._parameters:
                raise InvalidArgument(f"field {brief(name)}: there is no such field; expected {expected}")
        for name, parameter in self._parameters.items():
            if parameter.required and name not in body:
                raise InvalidArgument(f"field {name!r}: it is missing")
        return {name: self._parameters[name].from_json(value, name) for name, value in body.items()}

    def schema(self) -> dict[str, Any]:
        main = self._main
        if main and len(self._parameters) == 1 and (main.is_object or main.layout == "rows"):
            return main.json.schema()
        properties = {name: each.json.schema() for name, each in self._parameters.items()}
        shared = {key: value for each in properties.values() for key, value in each.pop("$defs", {}).items()}
        required = [name for name, each in self._parameters.items() if each.required]
        schema = {"type": "object", "properties": properties, "required": required}
        return schema | {"$defs": shared} if shared else schema

    def _unwrapped(self, body: Any) -> Any:
        """Hugging Face's form, `{"inputs": ..., "parameters": {...}}`, where it can mean nothing else."""
        if not (isinstance(body, dict) and "inputs" in body and body.keys() <= {"inputs", "parameters"}):
            return body
        first, others = next(iter(self._parameters.values()), None), body.get("parameters") or {}
        if not first or "inputs" in self._parameters or not isinstance(others, dict) or first.name in others:
            return body
        if first.is_object and first.layout != "frame" and "inputs" in (first.fields or ["inputs"]):
            return body
        return {first.name: body["inputs"], **others}

    def _names_parameters(self, body: Any, main: Parameter) -> bool:
        """Whether the body has a key for each argument, rather than being the main one."""
        if not (isinstance(body, dict) and main.is_object):
            return isinstance(body, dict)
        if main.fields is None and main.layout != "frame" and len(self._parameters) == 1:
            return False  # any key may be its own
        if main.name in (main.fields or ()):
            return bool(body.keys() - (main.fields or ())) and isinstance(body.get(main.name), dict)
        if main.name in body:
            return main.fields is not None or body.keys() <= self._parameters.keys()
        if others := [
            name for name in body if name in self._parameters and name not in (main.fields or body)
        ]:
            raise InvalidArgument(
                f"field {main.name!r}: it is missing; beside {others[0]!r} it must be named"
            )
        return False

    def _check(self, inputs: Tensors) -> None:
        """What the engine does for a signature that has types."""
        for name in inputs:
            if name not in self.ports and not self.takes_columns:
                raise InvalidArgument(f"there is no input {brief(name)}; expected {list(self.ports)}")
        for name, port in self.ports.items():
            if (array := inputs.get(name, port.spec.default)) is None:
                raise InvalidArgument(f"input {name!r} is missing; expected {list(self.ports)}")
            fits = array.dtype == port.spec.dtype and port.spec.fits(array.shape)
            if not (fits or isinstance(port, AnyArray)):
                found = TensorSpec(array.dtype, array.shape)
                raise InvalidArgument(f"input {name!r} is {found}; expected {port.spec}")


def _optional(port: Port, default: Any) -> Port:
    """With None, its default only holds a place, and is never read."""
    spec = port.spec
    if default is None:
        shape = (
            [0] if spec.shape is None else [dim if isinstance(dim, int) else dim.low for dim in spec.shape]
        )
        array = np.full(shape, b"", BYTES) if spec.dtype == BYTES else np.zeros(shape, spec.dtype)
    else:
        try:
            array = port.to_tensor(default)
        except ValueError as error:
            raise ConfigError(f"its default is not {spec}: {error}") from None
    return replace(port, spec=replace(spec, default=array))
