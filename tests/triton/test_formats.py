"""Triton's other backends, each against the library that it stands on."""

import os
import subprocess

import numpy as np
import pytest

from tests.support import models
from tests.support.environments import transformers_python
from tests.support.hub_models import FIRST_PULL_S
from tests.support.repositories import control, parameters, tensor
from tests.support.server import infer, serve

pytestmark = pytest.mark.system

ROWS = np.random.default_rng(0).random((60, 4), np.float32)
SCRIPT = """
import sys, torch

class Difference(torch.nn.Module):
    def forward(self, a, b):
        return a - b, (a * b).sum(1)

torch.jit.script(Difference()).save(sys.argv[1])
torch.save({"scale": torch.tensor(3.0)}, sys.argv[2])
"""
MODULE = """
import torch
from torch.nn import Dropout

class Scaled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.dropout = torch.nn.Parameter(torch.tensor(1.0)), Dropout(1.0)

    def forward(self, a, b):
        return self.dropout(a * self.scale - b), b
"""
MODULES = {
    "weighted": 'backend: "pytorch" runtime: "model.py"',
    "bare": 'backend: "python" platform: "pytorch"',
}


def output(server, model, inputs, name, **options):
    with server.client() as client:
        return infer(client, model, inputs, **options).as_numpy(name)


def forests():
    """Each as its file, the parameters, the width of its output, and what the library says that is."""
    import lightgbm
    import xgboost

    two, three = (ROWS[:, 0] > 0.5).astype(int), (ROWS[:, 1] * 3).astype(int)
    binary = xgboost.XGBClassifier(n_estimators=3, n_jobs=1).fit(ROWS, two)
    softmax = xgboost.XGBClassifier(n_estimators=3, n_jobs=1, objective="multi:softmax").fit(ROWS, three)
    light = lightgbm.LGBMRegressor(n_estimators=3, n_jobs=1, verbose=-1).fit(ROWS, ROWS[:, 2]).booster_
    sure, classes = binary.predict_proba(ROWS), {"model_type": "xgboost_json", "output_class": "true"}
    return {
        "proba": (binary, classes | {"predict_proba": "true"}, sure),
        "threshold": (binary, classes | {"threshold": 0.1}, sure[:, 1:] > 0.1),
        "score": (binary, classes | {"output_class": "false"}, sure[:, 1:]),
        "class": (softmax, classes, softmax.predict(ROWS)[:, None]),
        "each": (softmax, classes | {"predict_proba": "true"}, softmax.predict_proba(ROWS)),
        "value": (light, {"model_type": "lightgbm", "output_class": "false"}, light.predict(ROWS)[:, None]),
    }


def test_fil_answers_as_its_parameters_say(tmp_path):
    cases = forests()
    for name, (model, given, expected) in cases.items():
        (tmp_path / name / "1").mkdir(parents=True)
        model.save_model(tmp_path / name / "1" / ("model.txt" if name == "value" else "xgboost.json"))
        tensors = tensor("input", "input__0", "FP32", [4]) + tensor(
            "output", "output__0", "FP32", expected.shape[1]
        )
        models.write(
            tmp_path / name / "config.pbtxt",
            f'backend: "fil" max_batch_size: 64 {tensors}' + parameters(**given),
        )
    with serve(tmp_path, "--isolation", "none") as server:
        for name, (_, _, expected) in cases.items():
            found = output(server, name, {"input__0": ROWS}, "output__0")
            np.testing.assert_allclose(
                found, expected.astype(np.float32), atol=1e-6, strict=True, err_msg=name
            )


@pytest.mark.timeout(FIRST_PULL_S)
def test_pytorch_takes_torchscript_with_numbered_names_and_modules_with_their_weights(tmp_path):
    (folder := tmp_path / "models/m/1").mkdir(parents=True)
    models.write(tmp_path / "export.py", SCRIPT)
    for name, backend in MODULES.items():
        sides = (("input", "q"), ("input", "p"), ("output", "z"), ("output", "y"))
        tensors = "".join(tensor(side, each, "FP32", [1]) for side, each in sides)
        models.write(tmp_path / "models" / name / "config.pbtxt", f"{backend} max_batch_size: 8 {tensors}")
        models.write(tmp_path / "models" / name / "1/model.py", MODULE)
    files = folder / "model.pt", tmp_path / "models/weighted/1/model.pt"
    subprocess.run([transformers_python(), tmp_path / "export.py", *files], check=True)
    models.write(
        folder.with_name("config.pbtxt"),
        'platform: "pytorch_libtorch" max_batch_size: 8'
        + tensor("input", "IN__1", "FP32", [2])
        + tensor("input", "IN__0", "FP32", [1, 2], "reshape { shape: [2] }")
        + tensor("output", "OUT__1", "FP32", [1], "reshape {}")
        + tensor("output", "OUT__0", "FP32", [2]),
    )
    (packages,) = transformers_python().parents[1].glob("lib/*/site-packages")
    for name in ("torch", "torchgen", "functorch", "sympy", "mpmath", "networkx"):
        (tmp_path / name).symlink_to(packages / name)
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(tmp_path)]))
    with serve(tmp_path / "models", env=os.environ | {"PYTHONPATH": path}) as server:
        inputs = {"IN__0": np.float32([[[5, 7]]]), "IN__1": np.float32([[1, 2]])}
        assert output(server, "m", inputs, "OUT__0").tolist() == [[4, 5]]
        assert output(server, "m", inputs, "OUT__1").tolist() == [[19]]
        inputs = {"p": np.float32([[1]]), "q": np.float32([[5]])}
        assert [output(server, name, inputs, "z").item() for name in MODULES] == [14, 4]


def write_frozen(folder, dtype):
    """As is common, its placeholders have no rank or a batch of one, and its output is not its last node."""
    import tensorflow as tf

    with tf.Graph().as_default() as graph:
        a, b = tf.compat.v1.placeholder(dtype, [1, 2], "A"), tf.compat.v1.placeholder(dtype, None, "B")
        tf.reshape(tf.add(a, b, "scope/SUM"), [-1])
    models.write(folder / "1/model.graphdef", graph.as_graph_def().SerializeToString())
    kind = dtype.upper()
    tensors = (
        tensor("input", "A", kind, [2])
        + tensor("input", "B", kind, [2])
        + tensor("output", "scope/SUM", kind, [2])
    )
    models.write(folder / "config.pbtxt", f'platform: "tensorflow_graphdef" max_batch_size: 8 {tensors}')


def write_accumulator(folder):
    """It keeps a sum for each row of the batch, in a variable."""
    import tensorflow as tf

    from tests.support.tf_models import signature, tf1

    with tf1(folder / "1/model.savedmodel", tags=["mine"]) as signatures:
        x, start, ready = (tf.compat.v1.placeholder(tf.int32, [None, 1]) for _ in range(3))
        sums, rows = tf.compat.v1.Variable(np.zeros((2, 1), np.int32)), tf.shape(x)[0]
        new = sums[:rows] * (1 - start) + x * ready
        with tf.control_dependencies([sums.assign(tf.concat([new, sums[rows:]], 0))]):
            signatures["add"] = signature({"x": x, "START": start, "READY": ready}, {"y": tf.identity(new)})
    flags = "".join(control(name, "int32_false_true: [0, 1]") for name in ("START", "READY"))
    models.write(
        folder / "config.pbtxt",
        f"""platform: "tensorflow_savedmodel" max_batch_size: 2 instance_group {{ count: 1 }}
        {tensor("input", "x", "INT32", [1])} {tensor("output", "y", "INT32", [1])}
        sequence_batching {{ max_sequence_idle_microseconds: 60000000 {flags} }}
        {parameters(TF_GRAPH_TAG="mine", TF_SIGNATURE_DEF="add")}""",
    )


def test_tensorflow_serves_frozen_graphs_and_keeps_a_sequence_in_its_row(tmp_path):
    for dtype in ("int8", "string"):
        write_frozen(tmp_path / dtype, dtype)
    write_accumulator(tmp_path / "sums")
    with serve(tmp_path) as server:
        numbers, words = np.int8([[1, 2]]), np.array([[b"a", b"b"]], object)
        assert output(server, "int8", {"A": numbers, "B": numbers}, "scope/SUM").tolist() == [[2, 4]]
        assert output(server, "string", {"A": words, "B": words}, "scope/SUM").tolist() == [[b"aa", b"bb"]]
        steps = [(1, 1, True), (2, 10, True), (2, 20, False), (1, 2, False), (2, 30, False)]
        sums = [
            output(server, "sums", {"x": np.int32([[x]])}, "y", sequence_id=each, sequence_start=start).item()
            for each, x, start in steps
        ]
        assert sums == [1, 10, 30, 3, 60]


def test_openvino_serves_a_frozen_graph_and_takes_the_shapes_of_a_config(tmp_path):
    write_frozen(tmp_path / "frozen", "int32")
    models.write(tmp_path / "fixed/1/model.onnx", models.add(1, [1, 2]))
    tensors = tensor("input", "x", "FP32", [3]) + tensor("output", "y", "FP32", [3])
    config = f'backend: "openvino" max_batch_size: 4 {tensors}' + parameters(RESHAPE_IO_LAYERS="YES")
    models.write(tmp_path / "fixed/config.pbtxt", config)
    with serve(tmp_path, "--runtime", "openvino") as server:
        numbers = np.int32([[1, 2]] * 3)
        assert output(server, "frozen", {"A": numbers, "B": numbers}, "scope/SUM").tolist() == [[2, 4]] * 3
        assert output(server, "fixed", {"x": np.zeros((2, 3), np.float32)}, "y").tolist() == [[1] * 3] * 2
