"""Each kind of rule, through both front ends. The runtimes confirm every expectation that they can."""

import numpy as np
import onnx
import pytest

from tests.analysis.graphs import (
    END,
    FLOAT,
    INT64,
    Builder,
    merging_keeps_answers,
    on_onnxruntime,
    on_openvino,
    through_onnx,
    through_openvino,
)

MS, ML = "com.microsoft", "ai.onnx.ml"
IMAGE, SEQUENCE, TABLE = ("n", 2, 6, 6), ("n", "length", 6), ("n", 6)


def case(build, shape=("n", 4, 6), opset=18, openvino=True):
    return build, shape, opset, openvino


def swapped(g, x=None):
    return g.Transpose(x or g.x, perm=[1, 0, 2])


def folded_heads(g):
    length = g.dim(g.x, 1)
    heads = swapped(g, g.view(swapped(g), length, g.Mul(g.rows(), [2]), 3))
    mixed = g.MatMul(g.Softmax(g.MatMul(heads, g.Transpose(heads, perm=[0, 2, 1]))), heads)
    flat = g.view(swapped(g, mixed), g.Mul(length, g.rows()), 6)
    return swapped(g, g.view(g.Gemm(flat, g.weights(6, 6), transB=1), length, g.rows(), 6))


def class_token(g):
    wanted = g.dims(g.rows(), -1, -1)
    shape = g.Where(g.Equal(wanted, [-1, -1, -1]), [1, 1, 1], wanted)
    return g.Concat(g.Expand(g.weights(1, 1, 6), shape), g.x, axis=1)


def flat_lookup(g, offsets):
    starts = g.Mul(g.Unsqueeze(g.row_numbers(), [1]), g.dim(g.x, 1))
    return g.Gather(g.view(g.x, -1, 6), g.Add(starts, offsets))


def paired_lookup(g, row_first=True):
    rows = g.Unsqueeze(g.row_numbers(), [1])
    zeros = g.Expand([[0]], g.Shape(rows))
    return g.GatherND(g.x, g.Concat(*([rows, zeros] if row_first else [zeros, rows]), axis=-1))


def recurrent(g, op, gates, x):
    y = getattr(g, op)(x, g.weights(1, gates * 5, 6), g.weights(1, gates * 5, 5), hidden_size=5)
    return g.Squeeze(y, [1])


def quantized(g):
    return g.QuantizeLinear(g.x, 0.1, np.uint8(128))


def dynamically_quantized(g):
    return g.DequantizeLinear(*g.DynamicQuantizeLinear(g.x, outputs=3))


def lenet(g):
    features = g.MaxPool(g.Conv(g.x, g.weights(5, 2, 3, 3)), kernel_shape=[2, 2], strides=[2, 2])
    return g.MatMul(g.view(features, -1, 20), g.weights(20, 3))


def as_float(g, x):
    return g.Cast(x, to=FLOAT)


APART = {
    "broadcast weights": case(lambda g: g.Tanh(g.Add(g.x, g.weights(1, 4, 1)))),
    "softmax over features": case(lambda g: g.Softmax(g.x, axis=1)),
    "old softmax": case(lambda g: g.Softmax(g.x), opset=11),
    "reduction with the batch moved": case(lambda g: g.ReduceSum(swapped(g), [0], keepdims=0)),
    "scan": case(lambda g: g.CumSum(g.x, 1)),
    "top k": case(lambda g: g.TopK(g.x, [2], outputs=2)[1]),
    "argmax": case(lambda g: g.ArgMax(g.x, axis=-1)),
    "layer norm": case(lambda g: g.LayerNormalization(g.x, g.weights(6), g.weights(6))),
    "batch folded with heads and length": case(folded_heads, SEQUENCE),
    "class token": case(class_token),
    "tiled token": case(lambda g: g.Add(g.x, g.Tile(g.weights(1, 4, 6), g.dims(g.rows(), 1, 1)))),
    "zeros like": case(lambda g: g.Add(g.x, g.ConstantOfShape(g.Shape(g.x)))),
    "length in values": case(lambda g: g.Div(g.x, as_float(g, g.dim(g.x, 1))), SEQUENCE),
    "copied dimension": case(lambda g: g.Reshape(g.x, [0, -1]), SEQUENCE),
    "flatten": case(lambda g: g.Flatten(g.x), SEQUENCE),
    "slice that keeps every row": case(lambda g: g.Slice(g.x, [0, 1], [END, 3])),
    "split and join": case(lambda g: g.Concat(*g.Split(g.x, [2, 4], axis=2, outputs=2)[::-1], axis=2)),
    "pad": case(lambda g: g.Pad(g.x, [0, 1, 0, 0, 1, 2], mode="reflect")),
    "embedding": case(lambda g: g.Gather(g.weights(6, 3), g.ArgMax(g.x, axis=2))),
    "gather elements": case(lambda g: g.GatherElements(g.x, g.ArgMax(g.x, axis=2), axis=2)),
    "one hot": case(lambda g: g.OneHot(g.ArgMax(g.x, axis=2), 6, [0.0, 1.0])),
    "own row by flat index": case(
        lambda g: flat_lookup(g, g.Range(0, g.Squeeze(g.dim(g.x, 1), [0]), 1)), SEQUENCE
    ),
    "own row by constant offsets": case(lambda g: flat_lookup(g, [3, 0])),
    "own row by pairs": case(paired_lookup),
    "einsum": case(lambda g: g.Einsum(g.x, g.x, equation="...ik,...jk->...ij")),
    "lstm": case(lambda g: swapped(g, recurrent(g, "LSTM", 4, swapped(g))), SEQUENCE),
    "gru": case(lambda g: swapped(g, recurrent(g, "GRU", 3, swapped(g))), SEQUENCE),
    "convolution into a fixed width": case(lenet, IMAGE),
    "transposed convolution": case(lambda g: g.ConvTranspose(g.x, g.weights(2, 3, 2, 2)), IMAGE),
    "batch norm": case(lambda g: g.BatchNormalization(g.x, *[[1.0, 2.0]] * 4), IMAGE),
    "instance norm": case(lambda g: g.InstanceNormalization(g.x, *[[1.0, 2.0]] * 2), IMAGE),
    "global pool": case(lambda g: g.view(g.GlobalAveragePool(g.x), -1, 2), IMAGE),
    "resize by scales": case(lambda g: g.Resize(g.x, "", [1.0, 1.0, 2.0, 1.5], mode="linear"), IMAGE),
    "resize by sizes": case(lambda g: g.Resize(g.x, "", "", g.dims(g.rows(), 2, 9, 9)), IMAGE),
    "static quantisation": case(lambda g: g.DequantizeLinear(quantized(g), 0.1, np.uint8(128))),
    "integer product": case(lambda g: g.MatMulInteger(quantized(g), np.ones((6, 2), np.uint8))),
    "inference dropout": case(lambda g: g.Dropout(g.x, 0.5, False)),
    "fused gelu": case(lambda g: g.BiasGelu(g.x, g.weights(6), domain=MS)),
    "fused skip norm": case(
        lambda g: g.SkipLayerNormalization(g.x, g.x, g.weights(6), g.weights(6), domain=MS)
    ),
    "fused attention": case(
        lambda g: g.Attention(g.x, g.weights(6, 18), g.weights(18), num_heads=2, domain=MS), openvino=False
    ),
    "multi-head attention": case(
        lambda g: g.MultiHeadAttention(g.x, g.x, g.x, num_heads=2, domain=MS), openvino=False
    ),
    "standard attention": case(lambda g: g.Attention(g.x, g.x, g.x), IMAGE, opset=23),
    "linear regressor": case(
        lambda g: g.LinearRegressor(g.x, coefficients=[1.0] * 6, intercepts=[0.5], domain=ML),
        TABLE,
        openvino=False,
    ),
}

MIXED = {
    "softmax": case(lambda g: g.Softmax(g.x, axis=0)),
    "softmax with the batch moved": case(lambda g: swapped(g, g.Softmax(swapped(g), axis=1))),
    "old softmax reaches later axes": case(lambda g: swapped(g, g.Softmax(swapped(g), axis=0)), opset=11),
    "mean of the batch": case(lambda g: g.Sub(g.x, g.ReduceMean(g.x, [0]))),
    "maximum of everything": case(lambda g: g.Div(g.x, g.ReduceMax(g.x))),
    "scan": case(lambda g: g.CumSum(g.x, 0)),
    "sort": case(lambda g: g.TopK(g.x, g.rows(), axis=0, outputs=2)[0]),
    "reversal": case(lambda g: g.Slice(g.x, [-1], [-END], [0], [-1])),
    "first row": case(lambda g: g.Sub(g.x, g.Gather(g.x, 0))),
    "shift": case(lambda g: g.Pad(g.x, [1, 0, 0, -1, 0, 0])),
    "doubled batch": case(lambda g: g.Concat(g.x, g.x, axis=0)),
    "tiled batch": case(lambda g: g.view(g.Tile(g.x, [2, 1, 1]), g.rows(), -1)),
    "unfolded in the wrong order": case(lambda g: g.view(g.view(swapped(g), -1, 6), g.rows(), 4, 6)),
    "unfolded in the wrong order, later": case(
        lambda g: g.view(g.Tanh(g.view(swapped(g), -1, 6)), g.rows(), 4, 6)
    ),
    "folds that differ": case(
        lambda g: g.view(g.Add(g.view(g.x, -1, 6), g.view(swapped(g), -1, 6)), g.rows(), 4, 6)
    ),
    "rows against rows": case(lambda g: g.MatMul(g.Gemm(g.x, g.x, transB=1), g.x), TABLE),
    "contraction": case(lambda g: g.MatMul(g.x, g.Gemm(g.x, g.x, transA=1)), TABLE),
    "einsum": case(lambda g: g.Einsum(g.x, g.x, equation="bik,cik->bik")),
    "triangle": case(lambda g: g.Trilu(g.x), TABLE),
    "layer norm": case(lambda g: g.Transpose(g.LayerNormalization(g.Transpose(g.x), [1.0])), TABLE),
    "lstm over the batch": case(lambda g: recurrent(g, "LSTM", 4, g.x)),
    "batch size in values": case(lambda g: g.Div(g.x, as_float(g, g.rows()))),
    "element count in values": case(lambda g: g.Div(g.x, as_float(g, g.Size(g.x)))),
    "batch size as an index": case(lambda g: g.Gather(g.x, g.Sub(g.rows(), [1]), axis=2)),
    "batch size as a condition": case(lambda g: g.Where(g.Equal(g.rows(), [1]), g.x, g.Neg(g.x))),
    "a weight for each row": case(lambda g: g.Add(g.x, g.Slice(g.weights(9, 4, 6), [0], g.rows()))),
    "row numbers in values": case(lambda g: g.Add(g.x, g.view(as_float(g, g.row_numbers()), -1, 1, 1))),
    "row numbers into a table": case(lambda g: g.Gather(g.weights(9, 2), g.row_numbers())),
    "offset into the previous row": case(lambda g: flat_lookup(g, [-1])),
    "row numbers in the wrong column": case(lambda g: paired_lookup(g, row_first=False), ("n", 6, 2)),
    "resized batch": case(lambda g: g.Resize(g.x, "", [2.0, 1.0, 1.0, 1.0]), IMAGE),
    "pooling indices": case(lambda g: g.MaxPool(g.x, kernel_shape=[2, 2], outputs=2)[1], IMAGE),
    "squeeze without axes": case(lambda g: g.Squeeze(g.x)),
    "batch second in the output": case(swapped),
    "constant output": case(lambda g: g.Neg(g.weights(6, 2))),
    "dynamic quantisation": case(dynamically_quantized),
    "noise": case(lambda g: g.Add(g.x, g.RandomUniformLike(g.x))),
    "training dropout": case(lambda g: g.Dropout(g.x, 0.5, True), openvino=False),
    "batch statistics": case(
        lambda g: g.BatchNormalization(g.x, *[[1.0, 2.0]] * 4, training_mode=1, outputs=3)[0],
        IMAGE,
        openvino=False,
    ),
}


def size_from_values(g):
    return g.Cast(g.ReduceMax(g.Abs(g.view(g.x, -1))), to=INT64)


def branch(g):
    arm = onnx.helper.make_graph(
        [onnx.helper.make_node("Neg", ["x"], ["y"])],
        "arm",
        [],
        [onnx.helper.make_tensor_value_info("y", FLOAT, None)],
    )
    return g.If(g.Greater(g.ReduceSum(g.x, keepdims=0), 0.0), then_branch=arm, else_branch=arm)


OPEN_ENDED = {
    "range": case(lambda g: g.Range(0, g.Squeeze(size_from_values(g), [0]), 1)),
    "expand": case(lambda g: g.Expand([1.0], size_from_values(g))),
    "tile": case(lambda g: g.Tile([1.0], size_from_values(g))),
    "constant of shape": case(lambda g: g.ConstantOfShape(size_from_values(g))),
    "pad": case(lambda g: g.Pad([1.0], g.dims(0, size_from_values(g)))),
    "top k": case(lambda g: g.TopK(g.x, size_from_values(g), outputs=2)[0]),
    "resize": case(lambda g: g.Resize(g.x, "", "", g.dims(1, 2, 6, size_from_values(g))), IMAGE),
    "nonzero": case(lambda g: g.NonZero(g.x)),
    "unique": case(lambda g: g.Unique(g.x, outputs=4)[0]),
    "suppression": case(lambda g: g.NonMaxSuppression(g.x, g.x, [2]), ("n", 4, 4)),
    "branch": case(branch),
    "unknown operator": case(lambda g: g.Det(g.x), IMAGE, openvino=False),
}


def cases(table):
    """Runs a test on each graph of `table`, with each front end and its runtime."""
    ways = {"onnx": (through_onnx, on_onnxruntime), "openvino": (through_openvino, on_openvino)}
    rows = [
        pytest.param(entry[:3], *ways[way], id=f"{name}-{way}")
        for name, entry in table.items()
        for way in ways
        if entry[3] or way == "onnx"
    ]
    return pytest.mark.parametrize(("graph", "analyse", "load"), rows, indirect=["graph"])


@pytest.fixture
def graph(request, tmp_path):
    build, shape, opset = request.param
    g = Builder(shape, opset)
    onnx.save(g.model(build(g)), tmp_path / "model.onnx")
    return tmp_path / "model.onnx", g.requests()


@cases(APART)
def test_graphs_that_keep_rows_apart_qualify(graph, analyse, load):
    path, requests = graph
    traits = analyse(path)
    assert traits.mixes_rows is None
    assert traits.fixed_work
    assert merging_keeps_answers(load(path), requests)


@cases(MIXED)
def test_graphs_that_mix_rows_are_refused(graph, analyse, load, request):
    path, requests = graph
    assert not merging_keeps_answers(on_onnxruntime(path), requests)
    reason = analyse(path).mixes_rows
    if reason is None and "old softmax" in request.node.name and load is not on_onnxruntime:
        # Some OpenVINO releases read it as the newer, one-axis operator, and then the rows do stay apart.
        assert merging_keeps_answers(load(path), requests)
        return
    assert reason is not None
    assert "cannot" not in reason, "a rule should refuse this, not a failure of the analysis"


@cases(OPEN_ENDED)
def test_work_that_depends_on_values_is_not_fixed(graph, analyse, load):
    traits = analyse(graph[0])
    assert not traits.fixed_work
    assert traits.mixes_rows is not None


@cases({name: MIXED[name] for name in ("softmax", "sort", "dynamic quantisation", "batch size in values")})
def test_mixing_rows_leaves_work_fixed(graph, analyse, load):
    assert analyse(graph[0]).fixed_work
