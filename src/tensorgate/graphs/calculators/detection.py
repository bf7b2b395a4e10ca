"""From a detector's tensors to a short list of labelled boxes."""

import math
from dataclasses import dataclass, replace
from enum import IntEnum
from itertools import groupby
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct

from tensorgate.config.files import OR_WINDOWS_1252, parse_labels, read_bytes
from tensorgate.core.tensors import Array, format_shape
from tensorgate.errors import ConfigError, InvalidArgument
from tensorgate.graphs.calculator import TENSORS, Calculator, Context, Host
from tensorgate.graphs.pyovms import as_array
from tensorgate.graphs.wiring import Node

DETECTIONS = "detections"

_Count = Annotated[int, Meta(ge=1, le=16384)]
_Positive = Annotated[float, Meta(gt=0)]


@dataclass(frozen=True, slots=True)
class Detections:
    boxes: Array
    """Rows of top, left, bottom and right, as fractions of the picture."""
    scores: Array
    classes: Array
    names: tuple[str, ...] = ()
    """By class."""

    def __getitem__(self, rows: Any) -> "Detections":
        return Detections(self.boxes[rows], self.scores[rows], self.classes[rows], self.names)

    def labels(self) -> list[str]:
        return [self.names[n] if 0 <= n < len(self.names) else str(n) for n in self.classes.tolist()]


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
    """The node that makes the boxes which an SSD model's predictions are relative to."""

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


class OpenVINOTensorsToDetectionsCalculatorOptions(Struct):
    num_classes: Annotated[int, Meta(ge=1)]
    num_boxes: int
    num_coords: Annotated[int, Meta(ge=4)]
    box_coord_offset: Annotated[int, Meta(ge=0)] = 0
    ignore_classes: list[int] = []
    x_scale: float = 0.0
    y_scale: float = 0.0
    h_scale: float = 0.0
    w_scale: float = 0.0
    apply_exponential_on_box_size: bool = False
    reverse_output_order: bool = False
    sigmoid_score: bool = False
    score_clipping_thresh: float | None = None
    min_score_thresh: float | None = None


class TensorsToDetections(Calculator):
    """Takes boxes and scores, perhaps with anchors; or the four tensors of a model that decodes its own."""

    Options = OpenVINOTensorsToDetectionsCalculatorOptions

    def __init__(self, node: Node, host: Host) -> None:
        super().__init__(node, host)
        self.expect({"TENSORS": TENSORS}, {"DETECTIONS": DETECTIONS}, ["ANCHORS"] if node.side_inputs else [])
        options = self._options = node.options
        self._classes = np.setdiff1d(np.arange(options.num_classes), options.ignore_classes)
        if not self._classes.size:
            raise ConfigError("ignore_classes leaves no class")
        if options.box_coord_offset + 4 > options.num_coords:
            raise ConfigError(
                f"box_coord_offset leaves no room for a box in {options.num_coords} coordinates"
            )

    def process(self, context: Context) -> None:
        tensors = [as_array(each).astype(np.float32, copy=False) for each in context.inputs["TENSORS"]]
        match tensors:
            case [boxes, classes, scores, count]:
                found = Detections(boxes[0, :, :4], scores[0], classes[0].astype(int))[: int(count.flat[0])]
            case [boxes, scores, anchors]:
                found = Detections(self._boxes(boxes, anchors), *self._best(scores))
            case [boxes, scores] if isinstance(context.side.get("ANCHORS"), np.ndarray):
                found = Detections(self._boxes(boxes, context.side["ANCHORS"]), *self._best(scores))
            case _:
                raise InvalidArgument(f"it got {len(tensors)} tensors; expected 2 and ANCHORS, 3 or 4")
        if self._options.min_score_thresh is not None:
            found = found[found.scores >= self._options.min_score_thresh]
        context.emit("DETECTIONS", found)

    def _boxes(self, raw: Array, anchors: Array) -> Array:
        options = self._options
        _check("boxes", raw, (1, options.num_boxes, options.num_coords))
        _check("anchors", anchors, (options.num_boxes, 4))
        scales = np.array([options.y_scale, options.x_scale, options.h_scale, options.w_scale], np.float32)
        if not scales.all():
            raise InvalidArgument("decoding boxes needs the options x_scale, y_scale, h_scale and w_scale")
        order = np.array([1, 0, 3, 2] if options.reverse_output_order else [0, 1, 2, 3])
        offsets = raw[0][:, order + options.box_coord_offset] / scales
        with np.errstate(over="ignore", invalid="ignore"):
            centres = offsets[:, :2] * anchors[:, 2:] + anchors[:, :2]
            sizes = np.exp(offsets[:, 2:]) if options.apply_exponential_on_box_size else offsets[:, 2:]
            halves = sizes * anchors[:, 2:] / 2
            return np.hstack([centres - halves, centres + halves])

    def _best(self, raw: Array) -> tuple[Array, Array]:
        """Each box's highest score, and its class."""
        options = self._options
        _check("scores", raw, (1, options.num_boxes, options.num_classes))
        scores = raw[0][:, self._classes]
        if options.sigmoid_score and options.score_clipping_thresh is not None:
            scores = np.clip(scores, -options.score_clipping_thresh, options.score_clipping_thresh)
        best = scores.max(axis=1)
        if options.sigmoid_score:
            best = np.exp(-np.logaddexp(0, -best))
        return best, self._classes[scores.argmax(axis=1)]


def _check(what: str, array: Array, shape: tuple[int, ...]) -> None:
    if array.shape != shape:
        raise InvalidArgument(
            f"the {what} have shape {format_shape(array.shape)}, and the options say {format_shape(shape)}"
        )


class Overlap(IntEnum):
    JACCARD = 1
    MODIFIED_JACCARD = 2
    INTERSECTION_OVER_UNION = 3


class Algorithm(IntEnum):
    DEFAULT = 0


class NonMaxSuppressionCalculatorOptions(Struct):
    min_suppression_threshold: float = 1.0
    min_score_threshold: float = -1.0
    max_num_detections: int = -1
    overlap_type: Overlap = Overlap.JACCARD
    algorithm: Algorithm = Algorithm.DEFAULT
    return_empty_detections: bool = False


class NonMaxSuppression(Calculator):
    Options = NonMaxSuppressionCalculatorOptions

    def __init__(self, node: Node, host: Host) -> None:
        super().__init__(node, host)
        self.expect({"": DETECTIONS}, {"": DETECTIONS})

    def process(self, context: Context) -> None:
        found, options = context.inputs[""], self.node.options
        if found.scores.size or options.return_empty_detections:
            context.emit("", found[suppress(found, options)])


def suppress(found: Detections, options: NonMaxSuppressionCalculatorOptions) -> list[int]:
    """The rows to keep, best first, whatever their classes."""
    left = np.argsort(-found.scores, kind="stable")
    if options.min_score_threshold > 0:
        left = left[found.scores[left] >= options.min_score_threshold]
    kept: list[int] = []
    while left.size and len(kept) != options.max_num_detections:
        kept.append(left[0])
        overlap = _overlap(found.boxes[left[0]], found.boxes[left[1:]], options.overlap_type)
        left = left[1:][~(overlap > options.min_suppression_threshold)]
    return kept


def _overlap(box: Array, others: Array, kind: Overlap) -> Array:
    def area(start: Array, end: Array) -> Any:
        return np.maximum(end - start, 0).prod(axis=-1)

    start, end = others[:, :2], others[:, 2:]
    with np.errstate(all="ignore"):
        shared = area(np.maximum(box[:2], start), np.minimum(box[2:], end))
        if kind is Overlap.JACCARD:  # MediaPipe's name for a share of the box around both
            whole = area(np.minimum(box[:2], start), np.maximum(box[2:], end))
        elif kind is Overlap.MODIFIED_JACCARD:
            whole = area(start, end)
        else:
            whole = area(box[:2], box[2:]) + area(start, end) - shared
        return np.where(whole > 0, shared / whole, 0)


class DetectionLabelIdToTextCalculatorOptions(Struct):
    label_map_path: str = ""
    label: list[bytes] = []


class LabelIdToText(Calculator):
    Options = DetectionLabelIdToTextCalculatorOptions
    quick = True

    def __init__(self, node: Node, host: Host) -> None:
        super().__init__(node, host)
        self.expect({"": DETECTIONS}, {"": DETECTIONS})
        self._names = tuple(label.decode(errors=OR_WINDOWS_1252) for label in node.options.label)
        if node.options.label_map_path:
            file = host.folder / node.options.label_map_path
            self._names = parse_labels(read_bytes(file), str(file))

    def process(self, context: Context) -> None:
        context.emit("", replace(context.inputs[""], names=self._names))
