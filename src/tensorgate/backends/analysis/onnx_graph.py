"""Translates the outline of an ONNX file into a `Graph`."""

from collections.abc import Callable
from graphlib import TopologicalSorter
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from tensorgate.backends.analysis.graph import Graph, Node, Value, constant
from tensorgate.backends.analysis.traits import analyse, unproved
from tensorgate.backends.mapping import MAPPING_FILE
from tensorgate.config.specs import ModelSpec
from tensorgate.core.protos.onnx_outline import outline
from tensorgate.core.servable import Traits

DOMAINS = {"": "", "ai.onnx": "", "com.microsoft": "ms.", "ai.onnx.ml": "ml."}
OLDEST_OPSET = 7  # earlier ones broadcast differently
FIRST_OVERRIDING_IR = 4  # earlier ones had to list every constant as an input
STRING = 8
FLOATS = (1, 10, 11, 16)
# The operators whose first output is not of their first operand's type.
RETYPING = ("ArgMax", "ArgMin", "ConstantOfShape", "OneHot", "QuantizeLinear", "Shape", "Size")
# The element types whose values are followed: the name in `sizes.convert`, the raw layout, the typed field.
ELEMENTS = {
    1: ("f32", "<f4", "float_data"),
    6: ("i32", "<i4", "int32_data"),
    7: ("i64", "<i8", "int64_data"),
    9: ("boolean", "u1", "int32_data"),
}
ATTRIBUTES: dict[int, Callable[[Any], Any]] = {
    1: lambda attribute: attribute.f,
    2: lambda attribute: attribute.i,
    3: lambda attribute: attribute.s.decode(errors="replace"),
    4: lambda attribute: _constant(attribute.t),
    6: lambda attribute: list(attribute.floats),
    7: lambda attribute: list(attribute.ints),
}


def traits(model: Any) -> Traits:
    return analyse(_read, model)


def file_traits(file: Path, spec: ModelSpec) -> Traits:
    """On ONNX Runtime."""
    if spec.device.upper() != "CPU":
        return unproved("it runs on a device other than the CPU")
    if file.with_name(MAPPING_FILE).exists():
        return unproved("its tensors are renamed")
    return traits(outline(file))


def _read(model: Any) -> Graph:
    if model is None:
        raise ValueError("the file is cut short, or is not ONNX")
    opset = max((each.version for each in model.opset_import if DOMAINS.get(each.domain) == ""), default=None)
    if opset is not None and opset < OLDEST_OPSET:
        raise ValueError(f"opset {opset} is older than {OLDEST_OPSET}")
    graph = Graph(
        constants={tensor.name: _constant(tensor) for tensor in model.graph.initializer},
        outputs=[(port.name, port.name) for port in model.graph.output],
    )
    for port in model.graph.input:
        if port.name not in graph.constants:
            tensor = port.type.tensor_type
            shape = [dim.dim_value if dim.dim_value >= 0 else None for dim in tensor.shape.dim]
            graph.inputs[port.name] = (port.name, shape)
            graph.has_strings |= tensor.elem_type in (STRING, 0)  # 0: a sequence or map, of any length
        elif model.ir_version >= FIRST_OVERRIDING_IR:
            graph.overridable.add(port.name)
    nodes = []
    for node in (_node(source, opset or 0) for source in model.graph.node):
        if node.op == "Constant" and len(node.attributes) == len(node.outputs) == 1:
            (key,), (value,) = node.outputs, node.attributes.values()
            graph.constants[key] = value if isinstance(value, Value) else constant(np.asarray(value))
        else:
            nodes.append(node)
    graph.nodes = _in_order(nodes)
    _follow_types(model, graph)
    if model.functions:
        graph.hazard = "it defines functions of its own"
    return graph


def _follow_types(model: Any, graph: Graph) -> None:
    """Finds the tensors that are surely floats, and any strings. A file need only declare its inputs."""
    types = {port.name: port.type.tensor_type.elem_type for port in model.graph.input}
    types |= {tensor.name: tensor.data_type for tensor in model.graph.initializer}
    for source in model.graph.node:
        for attribute in source.attribute:
            if attribute.strings and source.op_type != "ZipMap":
                types |= dict.fromkeys(source.output[:1], STRING)
            elif attribute.name == "to" or attribute.HasField("t"):
                types |= dict.fromkeys(source.output[:1], attribute.t.data_type or attribute.i)
    if STRING in types.values():
        graph.hazard = "it works on strings"
    graph.floats = {key for key, kind in types.items() if kind in FLOATS}
    for node in graph.nodes:
        data = node.inputs[1:] if node.op == "Where" else node.inputs[:1]
        keeps_type = node.op not in (*RETYPING, "Cast") and not node.op.endswith(
            ("Classifier", ".QuantizeLinear")
        )
        if keeps_type and not graph.floats.isdisjoint(data):
            graph.floats.update(key for key in node.outputs[:1] if key)


def _in_order(nodes: list[Node]) -> list[Node]:
    """The format asks for sorted nodes, but runtimes load them in any order."""
    makers = {key: index for index, node in enumerate(nodes) for key in node.outputs if key}
    needs = {index: [makers[key] for key in node.inputs if key in makers] for index, node in enumerate(nodes)}
    return [nodes[index] for index in TopologicalSorter(needs).static_order()]


def _node(source: Any, opset: int) -> Node:
    op = f"{DOMAINS.get(source.domain, '?')}{source.op_type}"
    inputs = [name or None for name in source.input]
    outputs = [name or None for name in source.output]
    while outputs and outputs[-1] is None:
        outputs.pop()
    attributes = {a.name: ATTRIBUTES[a.type](a) for a in source.attribute if a.type in ATTRIBUTES}
    if "coefficients" in attributes:  # weights, of which only the number matters
        attributes["coefficients"] = np.size(attributes["coefficients"])
    if op == "Cast":
        attributes["to"] = ELEMENTS.get(attributes.get("to", 0), [None])[0]
    elif op == "CastLike":
        op, inputs = "Cast", inputs[:1]
    elif op in ("Softmax", "LogSoftmax", "Hardmax") and opset < 13:
        op = "tg.FlatSoftmax"
    elif op == "Upsample" or (op == "Resize" and opset < 11):
        op, inputs = "Resize", [*inputs[:1], None, *inputs[1:]]
    name = source.name or next(iter(source.output), "")
    kind = source.op_type if source.op_type.isalnum() else repr(source.op_type)
    return Node(op, f"{kind} {name!r}", inputs, outputs, attributes)


def _constant(tensor: Any) -> Value:
    shape = tuple(tensor.dims)
    if tensor.data_type in ELEMENTS:
        _, layout, field = ELEMENTS[tensor.data_type]
        raw = tensor.raw_data
        array = np.frombuffer(raw, layout) if raw else np.array(getattr(tensor, field), layout)
        if array.size == prod(shape):
            return constant(array.reshape(shape))
    return Value(shape)
