"""Applies a model's settings to its graph: first layouts and preprocessing, then shapes, then state."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import openvino as ov
from openvino.passes import LowLatency2, Manager
from openvino.preprocess import ColorFormat, PrePostProcessor

from tensorgate.backends.failures import one_line
from tensorgate.backends.mapping import NameMapping, check_mapping
from tensorgate.backends.openvino import ports
from tensorgate.backends.openvino.ports import Names
from tensorgate.config.openvino import OpenVINOOptions, Shape
from tensorgate.core.tensors import Dim, format_shape
from tensorgate.errors import ConfigError

T = TypeVar("T")

_COLORS = {
    "RGB": ColorFormat.RGB,
    "BGR": ColorFormat.BGR,
    "GRAY": ColorFormat.GRAY,
    "NV12": ColorFormat.NV12_SINGLE_PLANE,
    "NV12_2": ColorFormat.NV12_TWO_PLANES,
    "I420": ColorFormat.I420_SINGLE_PLANE,
    "I420_3": ColorFormat.I420_THREE_PLANES,
}
_PLANES = {"NV12_2": ["Y", "UV"], "I420_3": ["Y", "U", "V"]}
_TYPES = ports.TYPES | {"INT4": ov.Type.i4, "UINT4": ov.Type.u4, "UINT1": ov.Type.u1}


def apply_settings(model: Any, options: OpenVINOOptions, mapping: NameMapping) -> tuple[Any, Names]:
    """The settings name tensors as clients do, and give shapes in the clients' layout."""
    names = ports.port_names(model, mapping)
    own_inputs, own_outputs = ports.own_names(model)
    _bypass_string_identities(model)
    if options.edits:
        with _applying("the layout and preprocessing settings"):
            model = _preprocessed(model, names, options)
        if len(model.inputs) != len(names.inputs):  # a colour format with planes has an input for each
            names = names._replace(inputs=ports.port_names(model, mapping).inputs)
            own_inputs += ports.own_names(model)[0]
    check_mapping(mapping, set().union(*own_inputs), set().union(*own_outputs))
    if shapes := _fixed_shapes(model, names, options):
        reshape(model, names, shapes)
    if options.low_latency_transformation:
        with _applying("low_latency_transformation"):
            passes = Manager()
            passes.register_pass(LowLatency2())
            passes.run_passes(model)
    return model, names


def reshape(model: Any, names: Names, shapes: Mapping[str, Shape]) -> None:
    described = ", ".join(f"{format_shape(shape)} to input {name!r}" for name, shape in shapes.items())
    with _applying(f"shape {described}"):
        model.reshape(
            {names.inputs.index(name): ports.partial_shape(shape) for name, shape in shapes.items()}
        )


def auto_inputs(names: Names, options: OpenVINOOptions) -> list[str]:
    """The inputs whose whole shape follows the request."""
    shapes = options.shapes()
    return [name for name in names.inputs if shapes.get(name, shapes.get(None)) == "auto"]


def batch_axes(model: Any, names: Names) -> dict[str, int]:
    """The place of N, for each input that has one. With no layout it comes first."""
    axes = {}
    for name, port in zip(names.inputs, model.inputs, strict=True):
        before, _, after = (ports.layout_of(port) or "N...").partition("...")
        if (shape := ports.shape_of(port)) and "N" in before + after:
            axes[name] = before.index("N") if "N" in before else len(shape) - len(after) + after.index("N")
    if not axes:
        raise ConfigError(
            "batch_size is set, but no input has a dimension N; set layout, or use shape instead"
        )
    return axes


def with_batch(shape: Shape, axis: int, size: Dim) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _fixed_shapes(model: Any, names: Names, options: OpenVINOOptions) -> dict[str, Shape]:
    if (batch := options.batch()) is not None and batch != "auto":
        shapes = dict(zip(names.inputs, map(ports.shape_of, model.inputs), strict=True))
        return {
            name: with_batch(shapes[name] or (), axis, batch)
            for name, axis in batch_axes(model, names).items()
        }
    given = options.shapes()
    if given.get(None) == "auto":
        return {}
    return {name: shape for name, shape in _by_name("shape", given, names.inputs).items() if shape != "auto"}


def _preprocessed(model: Any, names: Names, options: OpenVINOOptions) -> Any:
    editor = PrePostProcessor(model)
    for name, layout in _by_name("layout", options.layouts(), names.inputs, names.outputs).items():
        if name in names.inputs:
            port = editor.input(names.inputs.index(name))
        else:
            port = editor.output(names.outputs.index(name))
        port.tensor().set_layout(ov.Layout(layout.client))
        port.model().set_layout(ov.Layout(layout.model))

    colors, types, means, scales = options.colors(), options.types(), options.means(), options.scales()
    if colors or types or means or scales:
        if len(names.inputs) != 1:
            raise ConfigError(
                f"color_format, precision, mean and scale need a model with one input; "
                f"this one has {names.inputs}"
            )
        tensor, steps = editor.input().tensor(), editor.input().preprocess()
        if colors:
            tensor.set_color_format(_COLORS[colors.client], _PLANES.get(colors.client, []))
            steps.convert_color(_COLORS[colors.model])
        if types:
            tensor.set_element_type(_TYPES[types.client])
            steps.convert_element_type(_TYPES[types.model])
        if means:  # one number needs no dimension C
            steps.mean(means if len(means) > 1 else means[0])
        if scales:
            steps.scale(scales if len(scales) > 1 else scales[0])
    return editor.build()


def _by_name(
    setting: str, values: Mapping[str | None, T], inputs: list[str], outputs: list[str] | None = None
) -> dict[str, T]:
    known = inputs + (outputs or [])
    for name in values:
        if name is None and len(inputs) != 1:
            raise ConfigError(
                f"{setting} must be an object that names its tensors, since the inputs are {inputs}"
            )
        if name is not None and name not in known:
            raise ConfigError(
                f"{setting} names {name!r}, which the model does not serve; expected one of {known}"
            )
    return {inputs[0] if name is None else name: value for name, value in values.items()}


def _bypass_string_identities(model: Any) -> None:
    """The CPU plugin's Identity copies strings as raw memory, and later frees them twice."""
    for node in model.get_ordered_ops():
        if node.get_type_name() == "Identity" and node.get_output_element_type(0) == ov.Type.string:
            for consumer in node.output(0).get_target_inputs():
                consumer.replace_source_output(node.input_value(0))


@contextmanager
def _applying(what: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise ConfigError(f"OpenVINO cannot apply {what}: {one_line(error)}") from None
