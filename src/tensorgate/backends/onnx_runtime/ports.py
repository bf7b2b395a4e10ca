"""ONNX's types as the tensors that clients see, and the conversions between the two."""

import logging
import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec
import numpy as np

from tensorgate.core.servable import Signature
from tensorgate.core.tensors import ANY, BYTES, DTYPES, Array, Tensors, TensorSpec, from_strings
from tensorgate.errors import ConfigError, FailedPrecondition, InvalidArgument

log = logging.getLogger(__name__)

SHAPES = ".shapes"
"""Ends the name of the output that gives the shape of each tensor in a sequence."""

TENSOR_TYPES = {f"tensor({dtype.name})": dtype for dtype in DTYPES.values()} | {
    "tensor(float)": DTYPES["FP32"],
    "tensor(double)": DTYPES["FP64"],
    "tensor(string)": BYTES,
}
_TENSORS = re.compile(r"(?P<optional>optional\()?(?P<sequence>seq\()?(?P<tensor>tensor\(\w+\))\)*")
_MAP = re.compile(r"map\((string|int64),tensor\((float|double|int64|string)\)\)")
_SCALARS = {"string": str, "int64": int, "float": float, "double": float}


class Port(NamedTuple):
    """One input or output. A sequence travels as one tensor with an extra first dimension, a map as JSON."""

    name: str
    spec: TensorSpec
    optional: bool = False
    sequence: bool = False
    map_type: Any = None

    @property
    def is_plain(self) -> bool:
        return not (self.optional or self.sequence or self.spec.dtype == BYTES)

    def feed(self, array: Array) -> Any:
        """An input as ONNX Runtime takes it."""
        try:
            if self.map_type:
                return msgspec.json.decode(array.item(), type=self.map_type)
            if array.dtype == BYTES:  # ONNX Runtime would turn `b"a"` into the text `"b'a'"`
                array = np.fromiter(map(bytes.decode, array.flat), BYTES, array.size).reshape(array.shape)
        except UnicodeDecodeError:
            raise InvalidArgument(
                f"input {self.name!r} is not valid UTF-8, which ONNX strings must be"
            ) from None
        except ValueError as error:
            raise InvalidArgument(
                f"input {self.name!r} is a map, so it takes one JSON object: {error}"
            ) from None
        return [np.asarray(item, array.dtype) for item in np.atleast_1d(array)] if self.sequence else array

    def tensors(self, value: Any) -> Tensors:
        """An output as clients get it. An optional one that has no value is empty."""
        if not self.sequence:
            return {self.name: np.empty(0, self.spec.dtype) if value is None else _encoded(value)}
        items = [_encoded(item) for item in value or ()]
        if len({item.ndim for item in items}) > 1:
            raise FailedPrecondition(
                f"the tensors of output {self.name!r} differ in rank; ask for other outputs"
            )
        shapes = np.array([item.shape for item in items] or np.empty((0, 0)), np.int64)
        size = (len(items), *shapes.max(0, initial=0))
        padded = np.full(size, b"" if self.spec.dtype == BYTES else 0, self.spec.dtype)
        for index, item in enumerate(items):
            corner: Any = (index, *map(slice, item.shape), ...)
            padded[corner] = item
        return {self.name: padded, self.name + SHAPES: shapes}


class Ports:
    """The inputs and outputs of one session, and the signature that they add up to."""

    def __init__(self, session: Any, model: Any, rows_are_independent: bool) -> None:
        # The session shows a scalar and an unknown rank alike; only the file tells them apart.
        declared = (*model.graph.input, *model.graph.output) if model else ()
        self._ranked = {port.name for port in declared if port.type.tensor_type.HasField("shape")}
        self.inputs = self._read(session.get_inputs())
        for port in session.get_inputs():
            if port.name not in self.inputs:
                raise ConfigError(f"input {port.name!r} is a {port.type}, which no protocol can carry")
        required = {name: port.spec for name, port in self.inputs.items() if not port.optional}
        self.inputs |= self._read(session.get_overridable_initializers())
        extra = {name: port.spec for name, port in self.inputs.items() if name not in required}

        self.outputs = {
            name: port for name, port in self._read(session.get_outputs()).items() if not port.map_type
        }
        for port in session.get_outputs():
            if port.name not in self.outputs:
                log.warning("output %r is left out, since no protocol can carry a %s", port.name, port.type)
        if not self.outputs:
            raise ConfigError("the model has no output that a protocol can carry")
        outputs = {}
        for name, port in self.outputs.items():
            # Exporters often declare one row, whatever the input has, and ONNX Runtime does not mind.
            outputs[name] = spec = port.spec
            if spec.shape and rows_are_independent:
                outputs[name] = replace(spec, shape=(ANY, *spec.shape[1:]))
            if port.sequence:
                outputs[name + SHAPES] = TensorSpec(DTYPES["INT64"], (ANY, ANY))
        # ONNX Runtime takes any shape for a declared scalar, so it alone can check such a model's inputs.
        strict = all(spec.shape != () for spec in (*required.values(), *extra.values()))
        self.signature = Signature(required, outputs, strict, extra_inputs=extra)

    def _read(self, described: Iterable[Any]) -> dict[str, Port]:
        """Those of a type that can be carried, by name."""
        ports = {}
        for each in sorted(described, key=lambda each: each.name):
            name = each.name
            if kinds := _MAP.fullmatch(each.type):
                map_type = dict.__class_getitem__(tuple(_SCALARS[kind] for kind in kinds.groups()))
                ports[name] = Port(name, TensorSpec(BYTES, (1,)), map_type=map_type)
            elif (parts := _TENSORS.fullmatch(each.type)) and parts["tensor"] in TENSOR_TYPES:
                shape = tuple(dim if isinstance(dim, int) and dim >= 0 else ANY for dim in each.shape)
                known = (shape or name in self._ranked) and not parts["sequence"]
                spec = TensorSpec(TENSOR_TYPES[parts["tensor"]], shape if known else None)
                ports[name] = Port(name, spec, bool(parts["optional"]), bool(parts["sequence"]))
        return ports


def _encoded(array: Array) -> Array:
    if array.dtype != BYTES:
        return array
    return from_strings([text.encode() for text in array.flat], array.shape)
