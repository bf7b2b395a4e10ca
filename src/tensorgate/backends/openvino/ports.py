"""A model's inputs and outputs, as clients see them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import openvino as ov

from tensorgate.backends.mapping import NameMapping, served_names
from tensorgate.core.servable import DEFAULT_SIGNATURE, Description, Signature
from tensorgate.core.tensors import ANY, DTYPES, Dim, Span, TensorSpec
from tensorgate.errors import ConfigError

TYPES = {
    "BOOL": ov.Type.boolean,
    "UINT8": ov.Type.u8,
    "UINT16": ov.Type.u16,
    "UINT32": ov.Type.u32,
    "UINT64": ov.Type.u64,
    "INT8": ov.Type.i8,
    "INT16": ov.Type.i16,
    "INT32": ov.Type.i32,
    "INT64": ov.Type.i64,
    "FP16": ov.Type.f16,
    "BF16": ov.Type.bf16,
    "FP32": ov.Type.f32,
    "FP64": ov.Type.f64,
    "BYTES": ov.Type.string,
}
DTYPE_NAMED = {kind.get_type_name(): DTYPES[name] for name, kind in TYPES.items()}


class Names(NamedTuple):
    """The served names of the ports, in the model's order."""

    inputs: list[str]
    outputs: list[str]


def own_names(model: Any) -> tuple[list[set[str]], list[set[str]]]:
    """All the names that each input, and each output, has in the model."""
    inputs = [port.names or {port.node.friendly_name} for port in model.inputs]
    outputs = [port.names or {f"out_{index}"} for index, port in enumerate(model.outputs)]
    return inputs, outputs


def port_names(model: Any, mapping: NameMapping) -> Names:
    inputs, outputs = own_names(model)
    return Names(
        served_names("inputs", inputs, mapping.inputs), served_names("outputs", outputs, mapping.outputs)
    )


def describe(model: Any, names: Names) -> Description:
    signature = Signature(
        _specs("input", names.inputs, model.inputs), _specs("output", names.outputs, model.outputs)
    )
    info = _text(model.get_rt_info("model_info")) if model.has_rt_info("model_info") else {}
    return Description({DEFAULT_SIGNATURE: signature}, "OpenVINO", info)


def shape_of(port: Any) -> tuple[Dim, ...] | None:
    shape = port.partial_shape
    return tuple(map(_dim, shape)) if shape.rank.is_static else None


def partial_shape(shape: Sequence[Dim]) -> Any:
    bounds = ((dim, dim) if isinstance(dim, int) else (dim.low, dim.high) for dim in shape)
    return ov.PartialShape([ov.Dimension(low, -1 if high is None else high) for low, high in bounds])


def layout_of(port: Any) -> str | None:
    """Spelled as in a configuration: `NHWC`, `N...`."""
    layout = port.node.layout
    if layout.empty:
        return None
    parts = layout.to_string().strip("[]").split(",")
    return "".join(part if len(part) == 1 or part == "..." else "?" for part in parts)


def _specs(side: str, names: list[str], ports: list[Any]) -> dict[str, TensorSpec]:
    specs = {}
    for name, port in zip(names, ports, strict=True):
        kind = port.element_type.get_type_name()
        if kind not in DTYPE_NAMED:
            raise ConfigError(f"{side} {name!r} has type {kind}, which no protocol can carry")
        specs[name] = TensorSpec(DTYPE_NAMED[kind], shape_of(port), layout_of(port))
    return dict(sorted(specs.items()))


def _dim(dim: Any) -> Dim:
    if dim.is_static:
        return int(dim.get_length())
    span = Span(dim.min_length, None if dim.max_length < 0 else dim.max_length)
    return ANY if span == ANY else span


def _text(info: Any) -> Any:
    value = getattr(info, "value", info)
    if hasattr(value, "items"):
        return {key: _text(item) for key, item in value.items()}
    return info.astype(str) if hasattr(info, "astype") else str(value)
