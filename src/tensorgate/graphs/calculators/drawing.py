"""Draws detections on a picture."""

from typing import Annotated, NamedTuple

import numpy as np
from msgspec import Meta, Struct, field
from PIL import Image, ImageDraw, ImageFont

from tensorgate.core.tensors import dtype_name
from tensorgate.errors import InvalidArgument
from tensorgate.graphs.boundary import as_image
from tensorgate.graphs.calculator import TENSOR, Calculator, Context, Host
from tensorgate.graphs.calculators.detection import DETECTIONS, Detections
from tensorgate.graphs.wiring import Node, tag_of

RENDER_DATA = "render data"
_Level = Annotated[int, Meta(ge=0, le=255)]


class _Color(Struct):
    r: _Level = 0
    g: _Level = 0
    b: _Level = 0


class DetectionsToRenderDataCalculatorOptions(Struct):
    thickness: Annotated[float, Meta(gt=0, le=1000)] = 1.0
    color: _Color = field(default_factory=_Color)
    produce_empty_packet: bool = True


class _Boxes(NamedTuple):
    found: Detections
    style: DetectionsToRenderDataCalculatorOptions


class DetectionsToRenderData(Calculator):
    Options = DetectionsToRenderDataCalculatorOptions
    quick = True

    def __init__(self, node: Node, host: Host) -> None:
        super().__init__(node, host)
        self.expect({"DETECTIONS": DETECTIONS}, {"RENDER_DATA": RENDER_DATA})

    def process(self, context: Context) -> None:
        found = context.inputs["DETECTIONS"]
        if found.scores.size or self.node.options.produce_empty_packet:
            context.emit("RENDER_DATA", _Boxes(found, self.node.options))


class AnnotationOverlay(Calculator):
    def __init__(self, node: Node, host: Host) -> None:
        super().__init__(node, host)
        self._layers = [port for port in node.inputs if not tag_of(port)]
        self.expect({"IMAGE": TENSOR} | dict.fromkeys(self._layers, RENDER_DATA), {"IMAGE": TENSOR})

    def process(self, context: Context) -> None:
        if "IMAGE" not in context.inputs:
            return
        pixels = as_image(context.inputs["IMAGE"])
        if pixels.dtype != np.uint8 or pixels.shape[2] == 2:
            raise InvalidArgument(
                f"the image is {dtype_name(pixels.dtype)} with {pixels.shape[2]} channels; "
                "drawing needs UINT8 with 1, 3 or 4"
            )
        image = (
            Image.fromarray(pixels[..., 0]).convert("RGB")
            if pixels.shape[2] == 1
            else Image.fromarray(pixels)
        )
        for port in self._layers:
            if port in context.inputs:
                _draw(image, context.inputs[port])
        context.emit("IMAGE", np.asarray(image))


def _draw(image: Image.Image, layer: _Boxes) -> None:
    found, style = layer
    found = found[(found.boxes[:, :2] <= found.boxes[:, 2:]).all(axis=1)]  # which drops NaN too
    color, width = (style.color.r, style.color.g, style.color.b), max(1, round(style.thickness))
    corners = np.rint(np.clip(found.boxes, -1, 2) * ([image.height, image.width] * 2)).astype(int)
    pen, font = ImageDraw.Draw(image), ImageFont.load_default(max(10, image.height // 24))
    for (top, left, bottom, right), label, score in zip(
        corners.tolist(), found.labels(), found.scores, strict=True
    ):
        before, after = width // 2, (width - 1) // 2  # the line is centred on the box's edge
        pen.rectangle(
            (left - before, top - before, right + after, bottom + after), outline=color, width=width
        )
        pen.text((max(left, 0) + width, max(top, 0) + width), f"{label} {score:.2f}", color, font)
