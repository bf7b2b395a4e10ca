"""Each model here computes x * [2, 3]."""

import importlib.util
import struct
import subprocess
import sys

import numpy as np
import onnx
import psutil
import pytest

from tensorgate.core.servable import Call
from tests.support import ir_models as ir
from tests.support import models

WRITE_WITH_TENSORFLOW = """
import pathlib, tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2
module = tf.Module()
module.w = tf.Variable([2.0, 3.0])
module.f = tf.function(lambda x: {"y": x * module.w}, input_signature=[tf.TensorSpec([None, 2], name="x")])
tf.saved_model.save(module, "saved", signatures=module.f)
frozen = convert_variables_to_constants_v2(module.f.get_concrete_function())
pathlib.Path("model.pb").write_bytes(frozen.graph.as_graph_def().SerializeToString())
pathlib.Path("model.tflite").write_bytes(tf.lite.TFLiteConverter.from_saved_model("saved").convert())
"""


def check(file):
    runner = ir.load(file)
    signature = runner.description.signature()
    [x], [y] = signature.inputs, signature.outputs
    assert runner.run({x: np.array([[1, 10]], np.float32)}, Call())[y].tolist() == [[2, 30]]
    assert not [
        area.path for area in psutil.Process().memory_maps() if area.path.startswith(str(file.parent))
    ]
    return x, y


def message(**fields):
    """Protobuf's encoding of `_NUMBER=value`, where a list repeats the field."""

    def varint(number):
        number %= 2**64
        return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)

    def encode(number, value):
        if isinstance(value, int):
            return varint(number << 3) + varint(value)
        return varint(number << 3 | 2) + varint(len(value)) + value

    return b"".join(
        encode(int(key[1:]), value)
        for key, values in fields.items()
        for value in (values if isinstance(values, list) else [values])
    )


def test_a_paddle_model_runs(tmp_path):
    fp32, dense_tensor = 5, 7

    def variable(name, dims, stored=False):
        return message(
            _1=name, _2=message(_1=dense_tensor, _3=message(_1=message(_1=fp32, _2=dims))), _3=stored
        )

    def operator(kind, inputs, output, attribute, value):
        return message(
            _1=[message(_1=port.encode(), _2=name) for port, name in inputs.items()],
            _2=message(_1=b"Out", _2=output),
            _3=kind,
            _4=message(_1=attribute, _2=0, _3=value),
        )

    variables = [variable(b"x", [-1, 2]), variable(b"w", [2], stored=True), variable(b"y", [-1, 2])]
    variables += [message(_1=b"feed", _2=message(_1=9)), message(_1=b"fetch", _2=message(_1=10))]
    operators = [
        operator(b"feed", {"X": b"feed"}, b"x", b"col", 0),
        operator(b"elementwise_mul", {"X": b"x", "Y": b"w"}, b"y", b"axis", -1),
        operator(b"fetch", {"X": b"y"}, b"fetch", b"col", 0),
    ]
    program = message(_1=message(_1=0, _2=-1, _3=variables, _4=operators), _4=message(_1=2006000))
    header = message(_1=fp32, _2=[2])
    weights = struct.pack("<IQIi", 0, 0, 0, len(header)) + header + struct.pack("<2f", 2, 3)
    models.write(tmp_path / "model.pdiparams", weights)
    assert check(models.write(tmp_path / "model.pdmodel", program)) == ("x", "y")


def test_an_onnx_model_with_external_data_runs_also_behind_links(tmp_path):
    port = (models.FLOAT, ["rows", 2])
    node = onnx.helper.make_node("Mul", ["x", "w"], ["y"])
    graph = onnx.load_from_string(
        models.onnx_model([node], {"x": port}, {"y": port}, {"w": np.float32([2, 3])})
    )
    onnx.save(
        graph, tmp_path / "model.onnx", save_as_external_data=True, location="weights", size_threshold=0
    )
    assert check(tmp_path / "model.onnx") == ("x", "y")

    volume = tmp_path.with_name(f"{tmp_path.name}-volume")  # as Kubernetes mounts it
    volume.mkdir()
    (volume / "..data").symlink_to(tmp_path)
    for name in ("model.onnx", "weights"):
        (volume / name).symlink_to(f"..data/{name}")
    assert check(volume / "model.onnx") == ("x", "y")


@pytest.fixture(scope="module")
def tensorflow_files(tmp_path_factory):
    if not importlib.util.find_spec("tensorflow"):
        pytest.skip("TensorFlow writes these models")
    folder = tmp_path_factory.mktemp("tensorflow")
    subprocess.run([sys.executable, "-c", WRITE_WITH_TENSORFLOW], cwd=folder, check=True)
    return folder


@pytest.mark.parametrize(
    ("file", "names"),
    [
        ("model.pb", ("x:0", "Identity:0")),
        ("saved/saved_model.pb", ("x", "y")),
        ("model.tflite", ("serving_default_x:0", "StatefulPartitionedCall:0")),
    ],
)
@pytest.mark.system
def test_tensorflows_formats_run(tensorflow_files, file, names):
    assert check(tensorflow_files / file) == names
