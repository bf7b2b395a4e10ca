"""Reads the graph of an `openvino.Model`, and restates its operators as ONNX's."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from tensorgate.runtimes.analysis.graph import Declared, Graph, Node, Value, known, small
from tensorgate.runtimes.analysis.verdict import judge
from tensorgate.servable import Traits

# Operators that differ from a row of the table only in name, or not at all. Output sizes that the
# rule leaves open are filled in from OpenVINO's own shape inference.
_RENAMED = {
    "Elementwise": """Acos Acosh Asin Asinh Atan Atanh BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Ceiling Clamp
        Cos Cosh Elu Erf Exp FakeQuantize Floor Gelu Greater GreaterEqual HardSigmoid HSigmoid HSwish IsFinite
        IsInf IsNaN Less LessEqual Log LogicalAnd LogicalNot LogicalOr LogicalXor Minimum Mish Negative NotEqual
        Power Relu Round Selu Sigmoid Sign Sin Sinh SoftPlus SoftSign Sqrt SquaredDifference Swish Tan Tanh""",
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
    "Along": "MVN NormalizeL2",
    "ReduceSum": "ReduceL1 ReduceL2 ReduceLogicalAnd ReduceLogicalOr ReduceMax ReduceMean ReduceMin",
    "PerSample": "BatchNormInference GroupNormalization ShuffleChannels",
    "PerSampleResized": "AvgPool Convolution DepthToSpace GroupConvolution MaxPool SpaceToDepth",
    "PerSampleSized": "AdaptiveAvgPool ConvolutionBackpropData GroupConvolutionBackpropData",
    "GRUSequence": "RNNSequence",
    "ScatterND": "ScatterElementsUpdate ScatterNDUpdate ScatterUpdate",
    "Loop": "TensorIterator",
    "State": "Assign ReadValue",
}
_SAME = """Abs Add Concat CumSum Einsum Equal Gather GatherElements GatherND GRUSequence Identity If LogSoftmax
    Loop LRN LSTMSequence MatMul Mod NonMaxSuppression NonZero OneHot Pad PRelu RandomUniform Range ReduceProd
    ReduceSum Reshape ScaledDotProductAttention Slice Softmax Split Squeeze StridedSlice Tile TopK Transpose
    Unique Unsqueeze"""
NAMES = {name: op for op, names in _RENAMED.items() for name in names.split()} | {n: n for n in _SAME.split()}
ATTRIBUTES = {
    "keep_dims": "keepdims",
    "transpose_a": "transA",
    "transpose_b": "transB",
    "destination_type": "to",
}


def traits(model: Any) -> Traits:
    try:
        graph = _read(model)
    except (RuntimeError, LookupError, TypeError, ValueError) as error:
        return Traits(mixes_rows=f"the graph cannot be analysed: {str(error)!r}", fixed_work=False)
    return judge(graph)


def _read(model: Any) -> Graph:
    graph = Graph()
    for source in model.get_ordered_ops():
        kind, key = source.get_type_info().name, (source.get_instance_id(), 0)
        if kind == "Constant":
            graph.constants[key] = _constant(source)
        elif kind == "Parameter":
            graph.inputs[key] = (_name(source), _declared(source))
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
    if small(shape) and _element(source) in ("i32", "i64", "f16", "f32", "boolean"):
        return known(source.get_data().reshape(shape).astype(object) if all(shape) else np.empty(shape))
    return Value(shape)


def _node(source: Any, kind: str) -> Node:
    label = f"{kind} {source.get_friendly_name()!r}"
    inputs: list[Hashable | None] = [_key(port) for port in source.input_values()]
    outputs = [(source.get_instance_id(), index) for index in range(source.get_output_size())]
    op, version = NAMES.get(kind, "?"), source.get_type_info().version_id
    if op in ("?", "If", "Loop", "State") or not version.startswith("opset"):
        return Node(op if version.startswith("opset") else "?", label, inputs, outputs, {})
    attributes = {ATTRIBUTES.get(name, name): value for name, value in source.get_attributes().items()}

    def pick(*positions: int | None) -> list[Hashable | None]:
        return [
            None if position is None or position >= len(inputs) else inputs[position]
            for position in positions
        ]

    if attributes.get("auto_broadcast", "numpy") not in ("numpy", "none", "explicit"):
        op = "?"
    match kind:
        case "Convert" | "ConvertLike" | "Range":
            attributes["to"] = _element(source)
        case "Reshape":
            attributes["allowzero"] = not attributes["special_zero"]
        case "Broadcast" if attributes["mode"] not in ("numpy", "bidirectional"):
            op = "?"
        case "Slice":
            inputs = pick(0, 1, 2, 4, 3)
        case "Split" | "VariadicSplit":
            inputs = pick(0, 2, 1)
        case "Pad":
            op = "PadEnds"
        case "Gather" | "GatherND" if attributes.get("batch_dims", 0) < 0 or version == "opset5":
            op = "?"
        case "MVN" if len(inputs) == 1:
            op = "?" if 0 in attributes.get("reduction_axes", ()) else "PerSample"
        case "LRN":
            op = "Along"
        case "ShuffleChannels":
            op = "Along"
        case "BatchNormInference" if version == "opset1":
            op = "?"
        case "PRelu" if source.get_input_partial_shape(1).rank == 1:
            op = "PerSample"  # a vector of slopes goes with the channels, or else with the last axis
        case "MaxPool":
            if any(source.output(index).get_target_inputs() for index in range(1, len(outputs))):
                op = "ScatterND"
            outputs = outputs[:1]
        case "Interpolate":
            by_size = attributes.get("shape_calculation_mode") == "sizes"
            if version == "opset1" or any(attributes["pads_begin"] + attributes["pads_end"]):
                op = "?"
            elif version == "opset4":
                inputs = pick(0, None, None, 1, 3) if by_size else pick(0, None, 2, None, 3)
            else:
                inputs = pick(0, None, None, 1, 2) if by_size else pick(0, None, 1, None, 2)
    if op.startswith("Reduce"):
        attributes["noop_with_empty_axes"] = True
    return Node(op, label, inputs, outputs, attributes, _declared(source))
