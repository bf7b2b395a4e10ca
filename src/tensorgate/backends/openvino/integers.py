"""How OpenVINO's CPU plugin calculates with integers, and the edits that make it get more of them right."""

from collections.abc import Callable
from typing import Any

import openvino.opset13 as op
from openvino.utils.node_factory import NodeFactory

from tensorgate.backends.openvino.ranges import INTEGERS, MOVERS, PICKERS, Range, table, type_of

IN_FP32 = Range(1 - 2**24, 2**24 - 1)
"""Integers that FP32 holds exactly, and that no other rounds to."""
DIVISIBLE = Range(-(2**23), 2**23)
"""A remainder's intermediate product may be twice as large as the operands."""
UNSATURATED = Range(256 - 2**31, 2**31 - 256)
"""A wider constant is stored as the nearest end of INT32. The margin lets FP32 tell the difference."""

# Operators on integers, by what the CPU plugin does, with the operands that are numbers and not settings.
WRAPPING: dict[str, slice] = table(
    {"Add Maximum Minimum Multiply Subtract": slice(2), "Abs CumSum Negative ReduceProd": slice(1)}
)
SUMMING: dict[str, slice] = table(
    {
        "AvgPool ReduceL1 ReduceL2 ReduceMean ReduceSum": slice(1),
        "Convolution GroupConvolution MatMul": slice(2),
        "Einsum": slice(None),
    }
)
ROUNDING: dict[str, slice] = table(
    {
        "Divide FloorMod Mod Power PRelu SquaredDifference": slice(2),
        """Acos Acosh Asin Asinh Atan Atanh Clamp Cos Cosh Erf Exp Interpolate Log Relu Sigmoid Sin Sinh Sqrt
        Tan Tanh""": slice(1),
    }
)
COMPARING = table({"Bucketize Equal Greater GreaterEqual Less LessEqual NotEqual SearchSorted": slice(2)})
_EXACT = table(
    {
        "Assign BitwiseNot Convert ConvertLike ReadValue Result Sign": slice(1),
        "BitwiseAnd BitwiseLeftShift BitwiseOr BitwiseRightShift BitwiseXor": slice(2),
        "Range": slice(3),
    }
)
NUMBERS = MOVERS | PICKERS | WRAPPING | SUMMING | ROUNDING | COMPARING | _EXACT
_WIDENED = {*WRAPPING, *SUMMING, *ROUNDING} - {
    "AvgPool",
    "Clamp",
    "Interpolate",
    "Maximum",
    "Minimum",
    "Relu",
}


def widen(model: Any) -> None:
    """In 8 and 16 bits the CPU plugin saturates, and rounds a quotient to the nearest. INT32 does neither."""
    for node in model.get_ordered_ops():
        if (kind := node.get_type_name()) in _WIDENED and type_of(node) in ("i8", "i16", "u8", "u16"):
            wide = rebuilt(node, NUMBERS[kind], lambda port: op.convert(port, "i32"))
            narrow = op.convert(wide, node.get_element_type())
            for each in (wide, narrow):
                each.set_friendly_name(node.get_friendly_name())
            node.output(0).replace(narrow.output(0))


def keep_ties_in_order(model: Any) -> None:
    """Of equal numbers, ONNX's TopK takes the first. OpenVINO does that only if asked, and it costs time.

    So floats are left alone, whose ties rounding decides anyway.
    """
    for node in model.get_ordered_ops():
        if node.get_type_name() == "TopK" and type_of(node.output(0)) in INTEGERS:
            settings = node.get_attributes()
            if settings.get("stable") is False and settings["sort"] != "none":
                node.set_attribute("stable", True)


def rebuilt(
    node: Any,
    numbers: slice,
    change: Callable[[Any], Any],
    kind: str = "",
    settings: dict[str, Any] | None = None,
) -> Any:
    """The same operation, on changed operands."""
    inputs = node.input_values()
    inputs[numbers] = [change(port).output(0) for port in inputs[numbers]]
    factory = NodeFactory(node.get_type_info().version_id)
    return factory.create(kind or node.get_type_name(), inputs, node.get_attributes() | (settings or {}))
