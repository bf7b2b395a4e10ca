"""Trains the digit classifier, and writes digits.onnx and request.json beside this file.

The data is E. Alpaydin and C. Kaynak's "Optical Recognition of Handwritten Digits", from the UCI Machine
Learning Repository, in the copy that comes with scikit-learn.
"""

import json
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

HERE = Path(__file__).parent
FULL_INK = 16


def to_onnx(network: MLPClassifier) -> onnx.ModelProto:
    weights = {
        "full_ink": FULL_INK,
        "w1": network.coefs_[0],
        "b1": network.intercepts_[0],
        "w2": network.coefs_[1],
        "b2": network.intercepts_[1],
    }
    graph = helper.make_graph(
        nodes=[
            helper.make_node("Flatten", ["image"], ["pixels"]),
            helper.make_node("Div", ["pixels", "full_ink"], ["scaled"]),
            helper.make_node("Gemm", ["scaled", "w1", "b1"], ["sums"]),
            helper.make_node("Relu", ["sums"], ["hidden"]),
            helper.make_node("Gemm", ["hidden", "w2", "b2"], ["logits"]),
            helper.make_node("Softmax", ["logits"], ["probabilities"], axis=1),
            helper.make_node("ArgMax", ["logits"], ["digit"], axis=1, keepdims=0),
        ],
        name="digits",
        inputs=[helper.make_tensor_value_info("image", TensorProto.FLOAT, ["batch", 8, 8])],
        outputs=[
            helper.make_tensor_value_info("digit", TensorProto.INT64, ["batch"]),
            helper.make_tensor_value_info("probabilities", TensorProto.FLOAT, ["batch", 10]),
        ],
        initializer=[
            numpy_helper.from_array(np.asarray(value, np.float32), name) for name, value in weights.items()
        ],
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    onnx.checker.check_model(model, full_check=True)
    return model


def write_request(image: np.ndarray, label: int) -> None:
    """One row of pixels to a line, so that the digit shows in the file."""
    rows = ",\n".join(f"      [{', '.join(f'{pixel:2.0f}' for pixel in row)}]" for row in image)
    tensor = {"name": "image", "datatype": "FP32", "shape": [1, 8, 8], "data": "ROWS"}
    fields = json.dumps(tensor).replace('"ROWS"', f"[[\n{rows}\n    ]]")
    (HERE / "request.json").write_text(
        f'{{\n  "id": "held-out-{label}",\n  "inputs": [\n    {fields}\n  ]\n}}\n'
    )


def main() -> None:
    digits = load_digits()
    images, held_images, labels, held_labels = train_test_split(
        digits.images.astype(np.float32), digits.target, test_size=0.2, stratify=digits.target, random_state=0
    )
    network = MLPClassifier(hidden_layer_sizes=(64,), max_iter=1000, random_state=0)
    network.fit(images.reshape(-1, 64) / FULL_INK, labels)

    model = to_onnx(network)
    onnx.save(model, HERE / "digits.onnx")
    (answers,) = ReferenceEvaluator(model).run(["digit"], {"image": held_images})
    right = int((answers == held_labels).sum())
    print(f"Held-out accuracy of digits.onnx: {right} of {len(answers)} ({right / len(answers):.1%})")

    write_request(held_images[held_labels == 3][0], 3)


if __name__ == "__main__":
    main()
