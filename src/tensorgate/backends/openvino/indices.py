"""Which operands of OpenVINO's operators are indices, and into what.

OneHot is absent, since every format defines its answer to an index out of range.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import openvino.opset13 as op

from tensorgate.backends.openvino.ranges import Facts, Origin

_ROIS = ("DeformablePSROIPooling", "PSROIPooling", "ROIPooling")


class Indices(NamedTuple):
    position: int
    """Of the operand that holds them."""
    values: Any
    least: int | None
    """None where negative ones count from the end."""
    size: Any
    """Of what they index: a number if it is fixed, or else a node that broadcasts against them."""


def indices_of(node: Any, kind: str, inputs: list[Any], facts: Callable[[Any], Facts]) -> Iterator[Indices]:
    version = node.get_type_info().version_id
    match kind:
        case "Gather" | "ScatterElementsUpdate" | "ScatterUpdate":
            axis = inputs[2 if kind == "Gather" else 3]
            known = facts(axis).range
            size = _size(inputs[0], int(known.low) if known.low == known.high else axis)
            from_end = version not in ("opset1", "opset3", "opset7")
            yield Indices(1, inputs[1], None if from_end else 0, size)
        case "GatherElements":
            yield Indices(1, inputs[1], None, _size(inputs[0], node.get_attributes()["axis"]))
        case "GatherND" | "ScatterNDUpdate":
            first = node.get_attributes().get("batch_dims", 0)
            if (depth := _size(inputs[1], -1)) == 1:
                yield Indices(1, inputs[1], None, _size(inputs[0], first))
            else:
                axes = op.range(np.int64(0), op.convert(depth, "i64"), np.int64(1), "i64")
                yield Indices(1, inputs[1], None, _size(inputs[0], op.add(axes, np.int64(first))))
        case _ if kind.startswith("Embedding"):
            rows = _size(inputs[0], 0)
            yield Indices(1, inputs[1], 0, rows)
            if "Offsets" in kind:
                yield Indices(2, inputs[2], 0, _one_more(_size(inputs[1], 0)))
            elif "Segments" in kind:
                yield Indices(2, inputs[2], 0, inputs[3])
            if "Packed" not in kind and len(inputs) > (default := 3 if "Offsets" in kind else 4):
                yield Indices(default, inputs[default], -1, rows)
        case "ROIAlign" | "ROIAlignRotated":
            yield Indices(2, inputs[2], 0, _size(inputs[0], 0))
        case _ if kind in _ROIS:  # a box starts with its picture's number, and -1 ends the list
            yield Indices(1, op.gather(inputs[1], 0, 1).output(0), -1, _size(inputs[0], 0))
        case "ReverseSequence":
            yield Indices(1, inputs[1], 0, _one_more(_size(inputs[0], node.get_attributes()["seq_axis"])))
        case "CTCGreedyDecoderSeqLen" | "GRUSequence" | "LSTMSequence" | "RNNSequence":
            lengths = {"CTCGreedyDecoderSeqLen": 1, "LSTMSequence": 3}.get(kind, 2)
            if facts(inputs[lengths]).origin >= Origin.VALUES:
                yield Indices(lengths, inputs[lengths], 0, _one_more(_size(inputs[0], 1)))


def _size(port: Any, axis: Any) -> Any:
    shape = port.get_partial_shape()
    if isinstance(axis, int) and shape.rank.is_static and shape[axis].is_static:
        return shape[axis].get_length()
    return op.gather(op.shape_of(port), axis, 0)


def _one_more(size: Any) -> Any:
    return size + 1 if isinstance(size, int) else op.add(size, np.int64(1))
