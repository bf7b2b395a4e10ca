"""The image and detection calculators, against slow and plain calculations."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tensorgate.graphs import Context, Host, Node, reading
from tensorgate.graphs.calculators import detection, images


def process(kind, node, inputs, side=None, folder=None):
    context = Context(0, None, None)
    context.inputs, context.side = inputs, side or {}
    kind(node, Host(folder, None)).process(context)
    [(_, _, value)] = context.emitted
    return value


def noise(*shape):
    return np.random.default_rng(0).random(shape, np.float32)


@given(st.integers(2, 12), st.integers(2, 12), st.data())
def test_shrinking_averages_areas(height, width, data):
    rows, columns = data.draw(st.integers(1, height - 1)), data.draw(st.integers(1, width - 1))
    image = noise(height, width, 3)
    fine = image.repeat(rows, 0).repeat(columns, 1).reshape(rows, height, columns, width, 3)
    np.testing.assert_allclose(images.resize(image, rows, columns), fine.mean((1, 3)), atol=1e-5)


def test_enlarging_is_bilinear():
    image = noise(5, 7, 1)
    wanted = Image.fromarray(image[..., 0]).resize((20, 11), Image.Resampling.BILINEAR)
    np.testing.assert_allclose(images.resize(image, 11, 20)[..., 0], wanted, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({}, np.uint8([0, 51, 255, 9])),
        ({"enable_normalization": True}, np.float32([-1, -0.6, 1])),
        (
            {
                "enable_normalization": True,
                "use_custom_normalization": True,
                "custom_div": 51,
                "custom_sub": 2,
            },
            np.float32([-2, -1, 3]),
        ),
    ],
)
def test_pixels_are_scaled_as_asked(options, wanted):
    node = Node("n", "", {"IMAGE": "a"}, {"TENSORS": "b"}, options=images.ImageToTensor.Options(**options))
    [tensor] = process(images.ImageToTensor, node, {"IMAGE": np.uint8([[[0, 51, 255, 9]]])})
    np.testing.assert_allclose(tensor, wanted[None, None, None], atol=1e-6, strict=True)


def test_ssdlite_has_its_2034_anchors():
    strides, ratios = [16, 32, 64, 128, 256, 512], [1, 2, 0.5, 3, 0.3333]
    options = detection.SsdAnchors.Options(
        6, 0.2, 0.95, 320, 320, strides, ratios, reduce_boxes_in_lowest_layer=True
    )
    made = detection.ssd_anchors(options)
    assert made.shape == (2034, 4)
    np.testing.assert_allclose(
        made[[0, 1, 3, -1]],
        [
            [0.025, 0.025, 0.1, 0.1],
            [0.025, 0.025, 0.2 / math.sqrt(2), 0.2 * math.sqrt(2)],
            [0.025, 0.075, 0.1, 0.1],
            [0.5, 0.5, math.sqrt(0.95), math.sqrt(0.95)],
        ],
        rtol=1e-6,
    )


def test_a_box_is_decoded_against_its_anchor():
    options = detection.TensorsToDetections.Options(
        3, 1, 4, 0, [0], 10, 20, 5, 2, apply_exponential_on_box_size=True, sigmoid_score=True
    )
    node = Node("n", "", {"TENSORS": "a"}, {"DETECTIONS": "b"}, {"ANCHORS": "c"}, options=options)
    tensors = [np.float32([[[10, -5, 5 * math.log(2), 0]]]), np.float32([[[9, -1, 0]]])]
    side = {"ANCHORS": np.float32([[0.5, 0.6, 0.2, 0.4]])}
    found = process(detection.TensorsToDetections, node, {"TENSORS": tensors}, side)
    np.testing.assert_allclose(found.boxes, [[0.4, 0.2, 0.8, 0.6]], atol=1e-6)
    assert (found.scores.tolist(), found.classes.tolist()) == ([pytest.approx(0.5)], [2])


@given(
    st.lists(st.tuples(*[st.integers(0, 4)] * 2, *[st.integers(1, 4)] * 2), max_size=8), st.integers(-1, 4)
)
def test_suppression_keeps_the_best_of_boxes_that_overlap(boxes, most):
    cells = [
        {(y, x) for y in range(top, top + h) for x in range(left, left + w)} for top, left, h, w in boxes
    ]
    scores, kept = noise(len(boxes)), []
    for row in sorted(range(len(boxes)), key=lambda row: -scores[row]):
        apart = all(len(cells[row] & cells[k]) / len(cells[row] | cells[k]) <= 0.31 for k in kept)
        if apart and scores[row] >= 0.2 and len(kept) != most:
            kept.append(row)
    corners = np.float32([(y, x, y + h, x + w) for y, x, h, w in boxes]).reshape(-1, 4)
    options = detection.NonMaxSuppression.Options(0.31, 0.2, most, detection.Overlap.INTERSECTION_OVER_UNION)
    assert detection.suppress(detection.Detections(corners, scores, scores), options) == kept


def test_a_label_in_a_graph_may_hold_a_byte_that_is_not_utf8():
    text = (
        b'input_stream: "a" output_stream: "b" node { calculator: "DetectionLabelIdToTextCalculator" '
        b'input_stream: "a" output_stream: "b" options { '
        b"[mediapipe.DetectionLabelIdToTextCalculatorOptions.ext] "
        b'{ label: "caf\xc3\xa9" label: "caf\xe9" } } }'
    )
    [node] = reading.read(text, "graph.pbtxt")[0].nodes
    found = detection.Detections(np.zeros((2, 4)), np.zeros(2), np.array([0, 1]))
    assert process(detection.LabelIdToText, node, {"": found}).labels() == ["café", "café"]


def test_labels_are_read_as_people_save_them(tmp_path):
    (tmp_path / "labels.txt").write_bytes("\ufeffcat \r\ncafé\r\n".encode())
    node = Node("n", "", {"": "a"}, {"": "b"}, options=detection.LabelIdToText.Options("labels.txt"))
    found = detection.Detections(np.zeros((3, 4)), np.zeros(3), np.array([1, 0, 7]))
    assert process(detection.LabelIdToText, node, {"": found}, folder=tmp_path).labels() == [
        "café",
        "cat",
        "7",
    ]
