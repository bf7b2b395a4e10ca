"""Where the values of each tensor in an OpenVINO graph come from, and the range that its integers lie in."""

import math
from collections.abc import Iterator, Sequence
from enum import IntEnum
from itertools import product
from typing import Any, NamedTuple

import numpy as np

MAX_SCANNED_BYTES = 2**16
"""Of a constant that is not of a wide integer type. A larger one holds weights."""


class Range(NamedTuple):
    """Both ends are included."""

    low: float
    high: float

    def within(self, other: "Range") -> bool:
        return other.low <= self.low and self.high <= other.high

    def cut_to(self, other: "Range") -> "Range":
        return Range(*(min(max(end, other.low), other.high) for end in self))


ANYTHING = Range(-math.inf, math.inf)
INT32 = Range(-(2**31), 2**31 - 1)
INTEGERS = {f"i{bits}": Range(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for bits in (4, 8, 16, 32, 64)} | {
    f"u{bits}": Range(0, 2**bits - 1) for bits in (1, 2, 4, 8, 16, 32, 64)
}
WIDE = ("i64", "u32", "u64")


class Origin(IntEnum):
    """The least that a tensor's values depend on."""

    CONSTANTS = 0
    SHAPES = 1
    VALUES = 2
    INTEGER_INPUTS = 3
    """By way of integers alone."""


class Facts(NamedTuple):
    origin: Origin
    range: Range


def table(rows: dict[str, Any]) -> dict[str, Any]:
    return {name: value for names, value in rows.items() for name in names.split()}


VIEWS = ("Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
"""Operators whose result holds every element of their first operand."""
MOVERS: dict[str, slice] = table(
    {
        " ".join(VIEWS): slice(1),
        """BatchToSpace Broadcast DepthToSpace Gather GatherElements GatherND Reverse ReverseSequence Roll
        ShuffleChannels Slice SpaceToBatch SpaceToDepth Split StridedSlice Tile TopK Unique
        VariadicSplit""": slice(1),
        "Concat": slice(None),
        "OneHot": slice(2, 4),
        "ScatterElementsUpdate ScatterNDUpdate ScatterUpdate": slice(0, 3, 2),
        "SliceScatter": slice(2),
    }
)
"""Operators that copy elements, and the operands that they copy from."""
PICKERS: dict[str, slice] = table(
    {
        "Ceiling Floor MaxPool ReduceMax ReduceMin Round": slice(1),
        "Select": slice(1, 3),
        "Pad": slice(0, 4, 3),
    }
)
"""Likewise, but on the CPU the elements pass through FP32."""


def bodies(node: Any) -> list[Any]:
    if (kind := node.get_type_name()) == "If":
        return [node.get_function(0), node.get_function(1)]
    return [node.get_function()] if kind in ("Loop", "TensorIterator") else []


def all_nodes(model: Any) -> Iterator[Any]:
    for node in model.get_ordered_ops():
        yield node
        for body in bodies(node):
            yield from all_nodes(body)


def type_of(port: Any) -> str:
    return str(port.get_element_type().get_type_name())


def type_range(port: Any) -> Range:
    kind = type_of(port)
    return Range(0, 1) if kind == "boolean" else INTEGERS.get(kind, ANYTHING)


def hull(ranges: Sequence[Range]) -> Range:
    return Range(min(each.low for each in ranges), max(each.high for each in ranges))


def constant_range(node: Any) -> Range:
    kind = type_of(node.output(0))
    small = kind in ("i8", "i16", "u8", "u16", "f32", "f64") and node.get_byte_size() <= MAX_SCANNED_BYTES
    if not (small or kind in ("i32", *WIDE)):
        return type_range(node.output(0))
    if not node.get_byte_size():
        return Range(0, 0)
    data = node.data
    return Range(data.min().item(), data.max().item()) if np.isfinite(data).all() else ANYTHING


def result_range(node: Any, kind: str, operands: Sequence[Range]) -> Range | None:
    """That of a node's first output, if integers had no bounds. None where no rule knows it."""
    if kind in MOVERS and not accumulates(node, kind):
        return hull([*operands[MOVERS[kind]], *([Range(0, 0)] if kind == "SpaceToBatch" else [])])
    if kind in PICKERS:
        return hull([*operands[PICKERS[kind]], *([Range(0, 0)] if kind == "Pad" else [])])
    a, b, c, *_ = *operands, ANYTHING, ANYTHING, ANYTHING
    match kind:
        case "Convert" | "ConvertLike":
            return a
        case "ShapeOf" if (shape := node.get_input_partial_shape(0)).rank.is_static:
            longest = [INT32.high if dim.max_length < 0 else dim.max_length for dim in shape]
            return Range(0, max(longest, default=0))
        case "Range":  # from a to b, in steps of c
            return Range(a.low, max(a.low, b.high - 1)) if c.low > 0 else hull([a, b])
        case "Add":
            return Range(a.low + b.low, a.high + b.high)
        case "Subtract":
            return Range(a.low - b.high, a.high - b.low)
        case "Multiply":
            return hull([Range(x * y, x * y) for x, y in product(a, b)])
        case "Negative":
            return Range(-a.high, -a.low)
        case "Abs":
            return Range(0, max(-a.low, a.high))
        case "Sign":
            return Range(-1, 1)
        case "Maximum":
            return Range(max(a.low, b.low), max(a.high, b.high))
        case "Minimum":
            return Range(min(a.low, b.low), min(a.high, b.high))
        case "Divide" if a.low >= 0 and b.low > 0:
            return Range(0, a.high // b.low)
        case "Mod" | "FloorMod" if b.low > 0 and (a.low >= 0 or kind == "FloorMod"):
            return Range(0, b.high - 1)
    return None


def accumulates(node: Any, kind: str) -> bool:
    """Whether it is a scatter that calculates with what it finds in place."""
    return kind.startswith("Scatter") and node.get_attributes().get("reduction", "none") != "none"
