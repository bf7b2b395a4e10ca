"""Reads the graph of an `openvino.Model`, and restates its operators as rows of the table."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tensorgate.backends.analysis.graph import MAX_CONSTANT_BYTES, Declared, Graph, Node, Value, constant
from tensorgate.backends.analysis.traits import analyse
from tensorgate.core.servable import Traits

UNKNOWN = "?"
# Sizes that a rule leaves open, such as those after a convolution, come from OpenVINO's shape inference.
_RENAMED = {
    "tg.Elementwise": """Acos Acosh Asin Asinh Atan Atanh BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Ceiling
        Clamp Cos Cosh Elu Erf Exp FakeQuantize Gelu Greater GreaterEqual HardSigmoid HSigmoid HSwish
        IsFinite IsInf IsNaN Less LessEqual Log LogicalAnd LogicalNot LogicalOr LogicalXor Minimum Mish
        Negative NotEqual Power Relu Round Selu Sigmoid Sign Sin Sinh SoftPlus SoftSign Sqrt
        SquaredDifference Swish Tan Tanh""",
    "Sub": "Subtract",
    "Mul": "Multiply",
    "Div": "Divide",
    "Mod": "FloorMod",
    "Max": "Maximum",
    "Where": "Select",
    "Cast": "Convert ConvertLike",
    "Shape": "ShapeOf",
    "Expand": "Broadcast",
    "Resize": "Interpolate",
    "Split": "VariadicSplit",
    "ReduceSum": "ReduceL1 ReduceL2 ReduceLogicalAnd ReduceLogicalOr ReduceMax ReduceMean ReduceMin",
    "ScatterND": "ScatterElementsUpdate ScatterNDUpdate ScatterUpdate",
    "Loop": "TensorIterator",
    "tg.Along": "LRN MVN NormalizeL2 ShuffleChannels",
    "tg.Roll": "Roll",
    "tg.PadEnds": "Pad",
    "tg.StridedSlice": "StridedSlice",
    "tg.PerSample": "BatchNormInference GroupNormalization",
    "tg.PerSampleResized": "AvgPool Convolution DepthToSpace GroupConvolution MaxPool SpaceToDepth",
    "tg.PerSampleSized": """AdaptiveAvgPool AdaptiveMaxPool ConvolutionBackpropData
        GroupConvolutionBackpropData""",
    "tg.GRUSequence": "GRUSequence RNNSequence",
    "tg.LSTMSequence": "LSTMSequence",
    "tg.ScaledDotProductAttention": "ScaledDotProductAttention",
    "tg.State": "Assign ReadValue",
}
_SAME = """Abs Add Concat CumSum Einsum Equal Floor Gather GatherElements GatherND Identity If LogSoftmax
    Loop MatMul Mod NonMaxSuppression NonZero OneHot PRelu RandomUniform Range ReduceProd ReduceSum
    Reshape Slice Softmax Split Squeeze Tile TopK Transpose Unique Unsqueeze"""
NAMES = {name: op for op, names in _RENAMED.items() for name in names.split()} | {n: n for n in _SAME.split()}
# Early versions whose operands or results differ from today's.
RETIRED = {
    ("BatchNormInference", "opset1"),
    ("GatherND", "opset5"),
    ("Interpolate", "opset1"),
    ("MVN", "opset2"),
}
FOLLOWED = ("i32", "i64", "u64", "f16", "f32", "boolean")  # the types of constants whose values are read
FLOATS = ("bf16", "f16", "f32", "f64")
ATTRIBUTES = {"keep_dims": "keepdims", "transpose_a": "transA", "transpose_b": "transB"}


def traits(model: Any, inputs: Sequence[str] = ()) -> Traits:
    """`inputs` are the names under which they are served, if not their own."""
    return analyse(partial(_read, inputs), model)


def _read(inputs: Sequence[str], model: Any) -> Graph:
    graph = Graph()
    served = {port.node.get_instance_id(): name for port, name in zip(model.inputs, inputs, strict=False)}
    for source in model.get_ordered_ops():
        kind, key = source.get_type_info().name, (source.get_instance_id(), 0)
        if source.get_output_size() and _element(source) in FLOATS:
            graph.floats.add(key)
        elif source.get_output_size() and _element(source) == "string":
            graph.hazard = "it works on strings"
        if kind == "Constant":
            graph.constants[key] = _constant(source)
        elif kind == "Parameter":
            graph.inputs[key] = (served.get(key[0]) or _name(source), _declared(source))
            graph.has_strings |= _element(source) == "string"
        elif kind == "Result":
            graph.outputs.append((_name(source), _key(source.input_value(0))))
        else:
            graph.nodes.append(_node(source, kind))
    return graph


def _key(port: Any) -> Hashable:
    return port.get_node().get_instance_id(), port.get_index()


def _name(source: Any) -> str:
    return str(min(source.output(0).get_names(), default=source.get_friendly_name()))


def _element(source: Any) -> str:
    return str(source.get_output_element_type(0).get_type_name())


def _declared(source: Any) -> Declared | None:
    shape = source.get_output_partial_shape(0)
    return [dim.get_length() if dim.is_static else None for dim in shape] if shape.rank.is_static else None


def _constant(source: Any) -> Value:
    shape = tuple(source.get_output_shape(0))
    if _element(source) in FOLLOWED and source.get_byte_size() <= MAX_CONSTANT_BYTES:
        return constant(source.data.reshape(shape) if all(shape) else np.empty(shape))
    return Value(shape)


def _node(source: Any, kind: str) -> Node:
    label = f"{kind} {source.get_friendly_name()!r}"
    inputs: list[Hashable | None] = [_key(port) for port in source.input_values()]
    outputs = [(source.get_instance_id(), index) for index in range(source.get_output_size())]
    version = source.get_type_info().version_id
    current = version.startswith("opset") and (kind, version) not in RETIRED
    op = NAMES.get(kind, UNKNOWN) if current else UNKNOWN
    if op in (UNKNOWN, "If", "Loop", "tg.State"):
        return Node(op, label, inputs, outputs, {})
    attributes = {ATTRIBUTES.get(name, name): value for name, value in source.get_attributes().items()}

    def pick(*positions: int | None) -> list[Hashable | None]:
        return [None if at is None or at >= len(inputs) else inputs[at] for at in positions]

    match kind:
        case "Convert" | "ConvertLike":
            inputs, attributes["to"] = pick(0), _element(source)
        case "Range":
            attributes["to"] = _element(source)
        case "Reshape":
            attributes["allowzero"] = not attributes["special_zero"]
        case "Slice":
            inputs = pick(0, 1, 2, 4, 3)
        case "Split" | "VariadicSplit":
            inputs = pick(0, 2, 1)
        case "PRelu" if len(source.get_input_partial_shape(1)) == 1:
            op = "tg.PerSample"  # a vector of slopes goes with the channels, or else with the last axis
        case "MaxPool" | "AdaptiveMaxPool":
            if not any(port.get_target_inputs() for port in source.outputs()[1:]):
                outputs = outputs[:1]
        case "Interpolate":
            scales, sizes, axes = (2, 1, 3) if version == "opset4" else (1, 1, 2)
            by_size = attributes["shape_calculation_mode"] == "sizes"
            inputs = pick(0, None, None, sizes, axes) if by_size else pick(0, None, scales, None, axes)
        case _ if op.startswith("Reduce"):
            attributes["noop_with_empty_axes"] = True
    declared = _declared(source)
    op = op if _ordinary(kind, attributes, declared) else UNKNOWN
    return Node(op, label, inputs, outputs, attributes, declared)


def _ordinary(kind: str, attributes: dict[str, Any], declared: Declared | None) -> bool:
    """False for the rare settings that have no equal in ONNX."""
    match kind:
        case "Broadcast":
            return attributes["mode"] in ("numpy", "bidirectional")
        case "Gather":
            return bool(attributes.get("batch_dims", 0) >= 0)
        case "Interpolate":
            return not any(attributes["pads_begin"] + attributes["pads_end"])
        case "Squeeze":
            return declared is not None  # it may skip an axis that turns out longer than 1
    return attributes.get("auto_broadcast", "none") in ("numpy", "none", "explicit")
