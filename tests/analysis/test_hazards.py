"""Which models may run inside the server, and what a run of one may cost."""

import pickle
from pathlib import Path

import numpy as np
import onnx
import openvino
import pytest

from tensorgate.backends.builtin import ONNX_RUNTIME, OPENVINO
from tensorgate.config.openvino import OpenVINOOptions
from tensorgate.config.specs import ModelSpec
from tensorgate.core.scheduling.settings import SequenceLimits
from tests.analysis.graphs import CORE, INT64, Builder

DIGITS = Path(__file__).parents[2] / "examples/digits/digits.onnx"
SPEC = ModelSpec(name="m")
both_backends = pytest.mark.parametrize("backend", [ONNX_RUNTIME, OPENVINO], ids=lambda each: each.name)


@pytest.fixture
def analysed(tmp_path):
    def analyse(backend, build, shape=("n", 6)):
        g = Builder(shape)
        onnx.save(g.model(build(g)), tmp_path / "model.onnx")
        return backend.analyse(tmp_path / "model.onnx", SPEC)

    return analyse


def whole(g):
    return g.Cast(g.x, to=INT64)


def picture(g):
    return g.Reshape(g.x, [0, 1, 2, 3])


HARMLESS = {
    "add one": lambda g: g.Add(g.x, 1.0),
    "perceptron": lambda g: g.Softmax(g.MatMul(g.Relu(g.MatMul(g.x, g.weights(6, 9))), g.weights(9, 3))),
    "convolution": lambda g: g.MaxPool(g.Conv(picture(g), g.weights(4, 1, 1, 2)), kernel_shape=[2, 2]),
    "float division": lambda g: g.Div(g.Exp(g.x), g.Cast(whole(g), to=onnx.TensorProto.FLOAT)),
    "division by seven": lambda g: g.Div(whole(g), 7),
    "embedding": lambda g: g.Gather(g.weights(8, 4), whole(g)),
}
HAZARDS = {
    "division by an input": lambda g: g.Div(whole(g), whole(g)),
    "division by minus one": lambda g: g.Div(whole(g), -1),
    "division by a class": lambda g: g.Mod(7, g.ArgMax(g.x, axis=1)),
    "unchecked indices": lambda g: g.GatherND(g.weights(*[2] * 6), whole(g)),
    "size from values": lambda g: g.Expand(1.0, g.Reshape(whole(g), [-1])),
    "count from values": lambda g: g.NonZero(g.x),
    "huge constant": lambda g: g.Add(g.x, g.ReduceSum(g.ConstantOfShape([2**20, 2**20]))),
    "huge computed constant": lambda g: g.Add(g.x, g.ReduceSum(g.ConstantOfShape(g.Mul([2**20], [2**20])))),
    "strings": lambda g: g.Cast(g.x, to=onnx.TensorProto.STRING),
    "custom operator": lambda g: g.Relu(g.x, domain="custom"),
}


@both_backends
@pytest.mark.parametrize("name", HARMLESS)
def test_an_ordinary_small_model_has_no_hazard(analysed, backend, name):
    traits = pickle.loads(pickle.dumps(analysed(backend, HARMLESS[name])))
    assert traits.hazard is None
    assert 0 < traits.cost({"x": (1, 6)}) < traits.cost({"x": (100, 6)}) < 10**6


@both_backends
@pytest.mark.parametrize("name", HAZARDS)
def test_a_hazard_is_found(analysed, backend, name):
    traits = analysed(backend, HAZARDS[name])
    assert traits.hazard
    assert traits.cost is None


@both_backends
@pytest.mark.parametrize(
    "build",
    [
        lambda g: g.MatMul(g.x, g.Transpose(g.x)),
        lambda g: g.Add(g.Unsqueeze(g.x, [0]), g.Unsqueeze(g.x, [1])),
        lambda g: g.Tile(g.x, [1, 1000]),
        lambda g: g.Expand(g.x, [1000, 1, 1]),
    ],
)
def test_the_cost_shows_an_intermediate_that_grows(analysed, backend, build):
    assert analysed(backend, lambda g: g.ReduceSum(build(g))).cost({"x": (1000, 6)}) >= 4 * 1000 * 1000


@both_backends
@pytest.mark.parametrize("shapes", [{}, {"x": (0, 6)}, {"y": (1, 6)}, {"x": (1, 6), "c0": ()}])
def test_odd_requests_have_no_known_cost(analysed, backend, shapes):
    assert analysed(backend, HARMLESS["add one"]).cost(shapes) is None


def test_a_linear_classifier_is_vouched_for_only_where_its_coefficients_fit(analysed):
    def classify(g):
        fitted = {
            "coefficients": np.ones(18).tolist(),
            "intercepts": [0.0] * 3,
            "classlabels_ints": [0, 1, 2],
        }
        _, scores = g.LinearClassifier(g.x, outputs=2, domain="ai.onnx.ml", **fitted)
        return g.ZipMap(g.Normalizer(scores, domain="ai.onnx.ml"), domain="ai.onnx.ml")

    traits = analysed(ONNX_RUNTIME, classify)
    assert traits.cost({"x": (2, 6)})
    assert traits.cost({"x": (2, 7)}) is None


@both_backends
def test_settings_and_unreadable_files_are_hazards(backend, tmp_path):
    assert backend.analyse(DIGITS, SPEC).hazard is None
    assert backend.analyse(DIGITS, ModelSpec(name="m", device="GPU")).hazard
    for name in ("model.onnx", "model.xml", "model.ort"):
        (tmp_path / name).write_text("not a model")
        assert backend.analyse(tmp_path / name, SPEC).hazard


def test_openvino_settings_that_add_work_are_hazards(tmp_path):
    openvino.save_model(CORE.read_model(DIGITS), file := tmp_path / "model.xml")
    assert (
        OPENVINO.analyse(file, ModelSpec(name="m", openvino=OpenVINOOptions(batch_size="2"))).hazard is None
    )
    assert OPENVINO.analyse(file, ModelSpec(name="m", sequences=SequenceLimits())).hazard
    for options in (OpenVINOOptions(shape="auto"), OpenVINOOptions(scale="2")):
        assert OPENVINO.analyse(file, ModelSpec(name="m", openvino=options)).hazard
