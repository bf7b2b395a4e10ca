"""Trains the digit detector, and writes detector.onnx, number.png and request.json beside this file.

The data is E. Alpaydin and C. Kaynak's "Optical Recognition of Handwritten Digits", from the UCI Machine
Learning Repository, in the copy that comes with scikit-learn.
"""

import base64
import json
from pathlib import Path

import numpy as np
import onnx
from numpy.lib.stride_tricks import sliding_window_view
from onnx import numpy_helper
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

HERE = Path(__file__).parent
SIDE = 8
FULL_INK = 16
NUMBER = "2718"

# The network that judges one window, written as convolutions so that it slides over a line of any width.
DETECTOR = """
    <ir_version: 8, opset_import: ["" : 17]>
    detector (float[1, 8, width, 1] image) => (float[1, windows] scores) {
        planes = Transpose<perm = [0, 3, 1, 2]>(image)
        sums = Conv(planes, w1, b1)
        hidden = Relu(sums)
        logits = Conv(hidden, w2, b2)
        flat = Flatten(logits)
        scores = Sigmoid(flat)
    }
"""


def write_line(images: np.ndarray, random: np.random.Generator) -> tuple[np.ndarray, list[int]]:
    """Digits side by side, from 0 to 1 and with uneven gaps, and the column at which each starts."""
    starts = np.cumsum(SIDE + random.integers(0, 10, len(images))) - SIDE
    line = np.zeros((SIDE, starts[-1] + SIDE + 2))
    for image, start in zip(images, starts, strict=True):
        line[:, start : start + SIDE] = image / FULL_INK
    return line, list(starts)


def windows(images: np.ndarray, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Every square window of a line, and whether it frames a digit exactly."""
    line, starts = write_line(images, random)
    views = sliding_window_view(line, (SIDE, SIDE))[0].reshape(-1, SIDE * SIDE)
    return views, np.isin(np.arange(len(views)), starts)


def to_onnx(network: MLPClassifier) -> onnx.ModelProto:
    weights = {
        "w1": network.coefs_[0].T.reshape(-1, 1, SIDE, SIDE) / 255,
        "b1": network.intercepts_[0],
        "w2": network.coefs_[1].reshape(1, -1, 1, 1),
        "b2": network.intercepts_[1],
    }
    model = onnx.parser.parse_model(DETECTOR)
    model.graph.initializer.extend(
        numpy_helper.from_array(value.astype(np.float32), name) for name, value in weights.items()
    )
    onnx.checker.check_model(model, full_check=True)
    return model


def main() -> None:
    digits = load_digits()
    # The split of examples/digits, so that neither model has seen the digits of number.png.
    images, held_images, _, held_labels = train_test_split(
        digits.images, digits.target, test_size=0.2, stratify=digits.target, random_state=0
    )
    random = np.random.default_rng(0)
    network = MLPClassifier(hidden_layer_sizes=(32,), max_iter=200, random_state=0)
    network.fit(*windows(images, random))
    onnx.save(to_onnx(network), HERE / "detector.onnx")

    views, framed = windows(held_images, random)
    found = network.predict(views)
    hits, false = np.sum(found & framed), np.sum(found & ~framed)
    print(f"Held-out digits found: {hits} of {framed.sum()}, with {false} false alarms")

    line, _ = write_line(np.stack([held_images[held_labels == int(digit)][0] for digit in NUMBER]), random)
    Image.fromarray(np.round(line * 255).astype(np.uint8)).save(HERE / "number.png")
    encoded = base64.b64encode((HERE / "number.png").read_bytes()).decode()
    (HERE / "request.json").write_text(json.dumps({"inputs": {"image": [{"b64": encoded}]}}) + "\n")


if __name__ == "__main__":
    main()
