"""Reading graphs: real models, odd files, and what only one of the two formats has."""

import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import openvino
import pytest
from huggingface_hub import hf_hub_download

from tensorgate.backends.analysis import openvino_graph
from tensorgate.core.servable import Traits
from tests.analysis.graphs import (
    CORE,
    Builder,
    merging_keeps_answers,
    on_openvino,
    through_onnx,
    through_openvino,
)
from tests.support.hub_models import FIRST_PULL_S

ops = openvino.opset13
QUALIFIES = None, True
both_front_ends = pytest.mark.parametrize("analyse", [through_onnx, through_openvino])


@pytest.fixture
def saved(tmp_path):
    def save(model, **options):
        onnx.save(model, tmp_path / "model.onnx", **options)
        return tmp_path / "model.onnx"

    return save


def verdict(traits):
    return traits.mixes_rows, traits.fixed_work


def minilm(file):
    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}"))


@both_front_ends
@pytest.mark.timeout(FIRST_PULL_S)
def test_minilm_qualifies(analyse):
    assert verdict(analyse(minilm("model.onnx"))) == QUALIFIES


@both_front_ends
@pytest.mark.timeout(FIRST_PULL_S)
def test_dynamically_quantised_minilm_is_refused(analyse):
    traits = analyse(minilm("model_quantized.onnx"))
    assert "batch" in traits.mixes_rows
    assert traits.fixed_work


@both_front_ends
def test_the_reason_names_the_node(analyse, saved):
    g = Builder()
    y = g.Softmax(g.x, axis=0)
    g.nodes[0].name = "attn/\nsoftmax"
    reason = analyse(saved(g.model(g.Relu(y)))).mixes_rows
    assert reason == r"Softmax 'attn/\nsoftmax' works along the batch axis"


@both_front_ends
@pytest.mark.parametrize("shape", [(1, 6), (1, "n"), (), None])
def test_an_input_needs_a_free_first_dimension(analyse, saved, shape):
    g = Builder(shape)
    assert verdict(analyse(saved(g.model(g.Relu(g.x))))) == ("input 'x' has no free first dimension", True)


@both_front_ends
def test_every_output_needs_the_batch(analyse, saved):
    g = Builder()
    assert "first dimension" in analyse(saved(g.model(g.Relu(g.x), g.Shape(g.x)))).mixes_rows


@both_front_ends
def test_strings_have_no_fixed_work(analyse, saved):
    g = Builder()
    model = g.model(g.Transpose(g.x, perm=[0, 2, 1]))
    model.graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.STRING
    assert verdict(analyse(saved(model))) == (None, False)


def test_a_deep_graph_in_any_order_qualifies(saved):
    g = Builder()
    y = g.x
    for _ in range(3 * sys.getrecursionlimit()):
        y = g.Relu(y)
    g.nodes.reverse()
    assert verdict(through_onnx(saved(g.model(y)))) == QUALIFIES


def test_a_known_name_in_another_domain_is_unknown(saved):
    g = Builder()
    traits = through_onnx(saved(g.model(g.Relu(g.x, domain="custom"))))
    assert verdict(traits) == ("Relu 'n0' is not an operator known to keep rows apart", False)


@pytest.mark.parametrize("place", ["initializer", "node", "external"])
def test_weights_are_not_read(saved, place):
    g = Builder(("n", 2048))
    weights = np.zeros((2048, 2048), np.float32)
    operand = g.Constant(value=onnx.numpy_helper.from_array(weights)) if place == "node" else weights
    path = saved(g.model(g.MatMul(g.x, operand)), save_as_external_data=place == "external")
    tracemalloc.start()
    traits = through_onnx(path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert verdict(traits) == QUALIFIES
    assert peak < weights.nbytes / 8


def test_axes_in_an_external_file_are_not_guessed(saved):
    g = Builder()
    path = saved(g.model(g.CumSum(g.x, 0)), save_as_external_data=True, size_threshold=0)
    assert through_onnx(path).mixes_rows == "CumSum 'n0' computes its axis at run time"


def test_a_damaged_file_never_raises(saved):
    g = Builder()
    path = saved(g.model(g.Softmax(g.view(g.MatMul(g.x, g.weights(6, 1)), g.rows(), -1))))
    whole, random = path.read_bytes(), np.random.default_rng(0)
    for position in range(len(whole)):
        path.write_bytes(whole[:position] + random.bytes(1) + whole[position + 1 :])
        assert isinstance(through_onnx(path), Traits)
    path.write_bytes(whole[: len(whole) // 2])
    assert through_onnx(path).mixes_rows.startswith("the graph cannot be analysed")


def test_neither_front_end_imports_a_runtime():
    script = """
import sys
from tensorgate.backends.analysis import onnx_graph, openvino_graph
print(sorted({"onnx", "onnxruntime", "openvino"} & set(sys.modules)))"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


def test_preprocessing_and_ir_files_qualify(saved, tmp_path):
    g = Builder(("n", 3, 8, 8))
    steps = openvino.preprocess.PrePostProcessor(
        CORE.read_model(saved(g.model(g.Conv(g.x, g.weights(2, 3, 3, 3)))))
    )
    image = steps.input()
    image.tensor().set_element_type(openvino.Type.u8).set_layout(openvino.Layout("NHWC"))
    image.tensor().set_spatial_dynamic_shape()
    image.model().set_layout(openvino.Layout("NCHW"))
    image.preprocess().convert_element_type(openvino.Type.f32).reverse_channels().mean([1, 2, 3]).scale(2)
    image.preprocess().resize(openvino.preprocess.ResizeAlgorithm.RESIZE_LINEAR)
    model = steps.build()
    assert verdict(openvino_graph.traits(model)) == QUALIFIES
    openvino.save_model(model, tmp_path / "model.xml")
    assert verdict(through_openvino(tmp_path / "model.xml")) == QUALIFIES


def strided(x, begin, end, stride=None, **masks):
    unmasked = dict.fromkeys(("begin_mask", "end_mask"), [0] * len(begin))
    return ops.strided_slice(x, begin, end, stride or [1] * len(begin), **(unmasked | masks))


def attend(x):
    return ops.scaled_dot_product_attention(x, x, x)


def per_row_gather(x, batch_dims):
    order = ops.topk(ops.reduce_sum(x, [2]), 2, 1, "max", "value").output(1)
    return ops.gather(x, order, batch_dims, batch_dims)


OPENVINO_ONLY = {
    "x[:, 0]": (True, lambda x: strided(x, [0, 0], [0, 1], end_mask=[1, 0], shrink_axis_mask=[0, 1])),
    "x[..., None, 1:3]": (
        True,
        lambda x: strided(x, [0, 0, 1], [0, 0, 3], ellipsis_mask=[1, 0, 0], new_axis_mask=[0, 1, 0]),
    ),
    "x[::-1]": (False, lambda x: strided(x, [0], [0], [-1], begin_mask=[1], end_mask=[1])),
    "x - x[0]": (False, lambda x: ops.subtract(x, strided(x, [0], [1], shrink_axis_mask=[1]))),
    "attention": (True, attend),
    "attention over the batch": (
        False,
        lambda x: ops.transpose(attend(ops.transpose(x, [1, 0, 2])), [1, 0, 2]),
    ),
    "gather within rows": (True, lambda x: per_row_gather(x, 1)),
    "gather across rows": (False, lambda x: per_row_gather(x, 0)),
    "normalised rows": (True, lambda x: ops.normalize_l2(x, [1, 2], 1e-6, "add")),
    "normalised batch": (False, lambda x: ops.mvn(x, [0, 1], True, 1e-6, "inside_sqrt")),
    "rolled features": (True, lambda x: ops.roll(x, 1, 2)),
    "rolled rows": (False, lambda x: ops.roll(x, 1, 0)),
    "slopes by channel": (True, lambda x: ops.prelu(x, np.arange(4, dtype=np.float32))),
}


@pytest.mark.parametrize("name", OPENVINO_ONLY)
def test_openvino_operators_qualify_when_merging_keeps_answers(name):
    apart, build = OPENVINO_ONLY[name]
    x = ops.parameter([-1, 4, 6], np.float32)
    model = openvino.Model([build(x).output(0)], [x])
    assert merging_keeps_answers(on_openvino(model), Builder().requests()) == apart
    assert (openvino_graph.traits(model).mixes_rows is None) == apart


def test_state_is_refused():
    x = ops.parameter([-1, 6], np.float32)
    total = ops.add(x, ops.read_value(x, "total"))
    model = openvino.Model([ops.result(total)], [ops.assign(total, "total")], [x])
    assert "keeps state" in openvino_graph.traits(model).mixes_rows
