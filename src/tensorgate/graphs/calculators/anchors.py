"""The boxes that an SSD model's predictions are relative to."""

import math
from itertools import groupby
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct

from tensorgate.core.tensors import Array
from tensorgate.errors import ConfigError
from tensorgate.graphs.calculator import Calculator, Context, Host
from tensorgate.graphs.wiring import Node

_Count = Annotated[int, Meta(ge=1, le=16384)]
_Positive = Annotated[float, Meta(gt=0)]


class SsdAnchorsCalculatorOptions(Struct):
    num_layers: _Count
    min_scale: _Positive
    max_scale: _Positive
    input_size_width: _Count
    input_size_height: _Count
    strides: list[_Count] = []
    aspect_ratios: list[_Positive] = []
    anchor_offset_x: float = 0.5
    anchor_offset_y: float = 0.5
    reduce_boxes_in_lowest_layer: bool = False
    interpolated_scale_aspect_ratio: float = 1.0
    fixed_anchor_size: bool = False


class SsdAnchors(Calculator):
    Options = SsdAnchorsCalculatorOptions

    def __init__(self, node: Node, host: Host) -> None:
        super().__init__(node, host)
        self.expect(side_outputs=[""])
        if len(node.options.strides) != node.options.num_layers:
            raise ConfigError(f"it has {len(node.options.strides)} strides; expected one for each layer")
        self._anchors = ssd_anchors(node.options)

    def open(self, context: Context) -> dict[str, Array]:
        return {"": self._anchors}


def ssd_anchors(options: SsdAnchorsCalculatorOptions) -> Array:
    """Rows of y, x, height and width. Neighbouring layers of one stride share a grid."""
    if options.num_layers == 1:
        scales = [(options.min_scale + options.max_scale) / 2, 1.0]
    else:
        scales = [*np.linspace(options.min_scale, options.max_scale, options.num_layers), 1.0]
    grids = []
    for stride, layers in groupby(range(options.num_layers), options.strides.__getitem__):
        sizes = [size for layer in layers for size in _sizes(options, layer, *scales[layer : layer + 2])]
        rows, columns = -(-options.input_size_height // stride), -(-options.input_size_width // stride)
        grid = np.ones((rows, columns, len(sizes), 4), np.float32)
        grid[..., 0] = ((np.arange(rows) + options.anchor_offset_y) / rows)[:, None, None]
        grid[..., 1] = ((np.arange(columns) + options.anchor_offset_x) / columns)[:, None]
        if not options.fixed_anchor_size:
            grid[..., 2:] = np.reshape(sizes, (-1, 2))
        grids.append(grid.reshape(-1, 4))
    return np.concatenate(grids)


def _sizes(
    options: SsdAnchorsCalculatorOptions, layer: int, scale: float, next_scale: float
) -> list[tuple[float, float]]:
    if layer == 0 and options.reduce_boxes_in_lowest_layer:
        shapes = [(0.1, 1.0), (scale, 2.0), (scale, 0.5)]
    else:
        shapes = [(scale, ratio) for ratio in options.aspect_ratios]
        if options.interpolated_scale_aspect_ratio > 0:
            shapes.append((math.sqrt(scale * next_scale), options.interpolated_scale_aspect_ratio))
    return [(size / math.sqrt(ratio), size * math.sqrt(ratio)) for size, ratio in shapes]
