"""Writes shapes/1/model.onnx: a detector of red, green and blue rectangles, with the outputs of an SSD.

Its weights are worked out, not trained. Each anchor measures the coloured pixels in the window around it:
their mean is the centre of a box, and their variance gives its size.
"""

from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper, parser

WINDOW = 48

NETWORK = """
<ir_version: 9, opset_import: ["" : 17]>
shapes (float[1, 128, 128, 3] image) => (float[1, 64, 4] boxes, float[1, 64, 3] scores)
<float zero = {0}, float one = {1}, float twelve = {12}, float reach = {-512},
 int64[1] channels = {1}, int64[3] flat = {1, -1, 64}>
{
    planes = Transpose <perm = [0, 3, 1, 2]> (image)
    strength = Conv (planes, purity, floor)
    masks = Clip (strength, zero, one)
    counts = Conv <strides = [16, 16], pads = [16, 16, 16, 16]> (masks, count)
    sums = Conv <strides = [16, 16], pads = [16, 16, 16, 16]> (masks, offset)
    squares = Conv <strides = [16, 16], pads = [16, 16, 16, 16]> (masks, square)
    total = ReduceSum (counts, channels)
    mass = Max (total, one)
    centre = Div (sums, mass)
    centre2 = Mul (centre, centre)
    spread = Div (squares, mass)
    variance = Sub (spread, centre2)
    positive = Relu (variance)
    size2 = Mul (positive, twelve)
    size = Sqrt (size2)
    box = Concat <axis = 1> (centre, size)
    distance2 = ReduceSum (centre2, channels)
    falloff = Div (distance2, reach)
    closeness = Exp (falloff)
    share = Div (counts, mass)
    score = Mul (share, closeness)
    box_rows = Reshape (box, flat)
    score_rows = Reshape (score, flat)
    boxes = Transpose <perm = [0, 2, 1]> (box_rows)
    scores = Transpose <perm = [0, 2, 1]> (score_rows)
}
"""


def build() -> onnx.ModelProto:
    offsets = np.repeat((np.indices((WINDOW, WINDOW)) - (WINDOW - 1) / 2)[:, None], 3, axis=1)
    weights = {
        "purity": (1.5 * np.eye(3) - 0.5).reshape(3, 3, 1, 1),
        "floor": np.full(3, -1),
        "count": np.eye(3).reshape(3, 3, 1, 1) * np.ones((WINDOW, WINDOW)),
        "offset": offsets,
        "square": offsets**2,
    }
    model = parser.parse_model(NETWORK)
    model.graph.initializer.extend(
        numpy_helper.from_array(w.astype(np.float32), n) for n, w in weights.items()
    )
    return model


if __name__ == "__main__":
    onnx.save(build(), Path(__file__).parent / "shapes/1/model.onnx")
