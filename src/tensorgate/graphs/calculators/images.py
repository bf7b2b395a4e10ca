"""Nodes that prepare a picture for a model. An image is an array of [height, width, channels]."""

from enum import IntEnum
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct

from tensorgate.core.decoding import pictures
from tensorgate.core.tensors import Array
from tensorgate.errors import ConfigError
from tensorgate.graphs.boundary import as_image
from tensorgate.graphs.calculator import TENSOR, TENSORS, Calculator, Context, Host
from tensorgate.graphs.wiring import Node

_Side = Annotated[int, Meta(ge=0, le=16384)]


class Scaling(IntEnum):
    DEFAULT = 0
    STRETCH = 1


class ImageTransformationCalculatorOptions(Struct):
    output_width: _Side = 0
    output_height: _Side = 0
    scale_mode: Scaling = Scaling.DEFAULT
    flip_vertically: bool = False
    flip_horizontally: bool = False


class Transformation(Calculator):
    Options = ImageTransformationCalculatorOptions

    def __init__(self, node: Node, host: Host) -> None:
        super().__init__(node, host)
        self.expect({"IMAGE": TENSOR}, {"IMAGE": TENSOR})

    def process(self, context: Context) -> None:
        image, options = as_image(context.inputs["IMAGE"]), self.node.options
        if options.output_width and options.output_height:
            image = resize(image, options.output_height, options.output_width)
        rows, columns = (-1 if flip else 1 for flip in (options.flip_vertically, options.flip_horizontally))
        context.emit("IMAGE", np.ascontiguousarray(image[::rows, ::columns]))


def resize(image: Array, height: int, width: int) -> Array:
    """As MediaPipe stretches: averaging areas if both sides shrink, and bilinear otherwise."""
    if height >= image.shape[0] or width >= image.shape[1]:
        return pictures.resize(image, height, width)
    result = _by_area(_by_area(image, height).swapaxes(0, 1), width).swapaxes(0, 1)
    return (result if image.dtype.kind == "f" else np.rint(result)).astype(image.dtype)


def _by_area(image: Array, size: int) -> Array:
    span = len(image) / size
    starts = np.arange(size) * span
    result = np.zeros((size, *image.shape[1:]), np.float32)
    for offset in range(int(span) + 2):
        rows = starts.astype(np.intp) + offset
        covered = np.clip(np.minimum(rows + 1, starts + span) - np.maximum(rows, starts), 0, 1)
        result += image[np.minimum(rows, len(image) - 1)] * (covered / span).astype(np.float32)[:, None, None]
    return result


class _Range(Struct):
    min: float
    max: float


class OpenVINOConverterCalculatorOptions(Struct):
    enable_normalization: bool = False
    zero_center: bool = True
    output_tensor_float_range: _Range | None = None
    use_custom_normalization: bool = False
    custom_div: float = -1.0
    custom_sub: float = -1.0
    flip_vertically: bool = False
    max_num_channels: Annotated[int, Meta(ge=1, le=4)] = 3


class ImageToTensor(Calculator):
    Options = OpenVINOConverterCalculatorOptions

    def __init__(self, node: Node, host: Host) -> None:
        super().__init__(node, host)
        self.expect({"IMAGE": TENSOR}, {"TENSORS": TENSORS})
        self._range = _output_range(node.options)

    def process(self, context: Context) -> None:
        image, options = as_image(context.inputs["IMAGE"]), self.node.options
        if self._range:
            low, high = self._range
            pixels = image[:: -1 if options.flip_vertically else 1, :, : options.max_num_channels]
            image = pixels.astype(np.float32) * np.float32((high - low) / 255) + np.float32(low)
        context.emit("TENSORS", [image[None]])


def _output_range(options: OpenVINOConverterCalculatorOptions) -> tuple[float, float] | None:
    """What 0 and 255 become. With none, the pixels keep their type and values, as they do in OVMS."""
    if not options.enable_normalization:
        return None
    if options.use_custom_normalization:
        if not options.custom_div:
            raise ConfigError("custom_div is 0; expected what pixels are divided by")
        return -options.custom_sub, 255 / options.custom_div - options.custom_sub
    if given := options.output_tensor_float_range:
        return given.min, given.max
    return (-1.0, 1.0) if options.zero_center else None
