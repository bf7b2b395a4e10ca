"""Whenever a random graph qualifies, merged and solo answers agree on ONNX Runtime."""

import random
from collections import Counter

import numpy as np
import onnx
from onnxruntime.capi import onnxruntime_pybind11_state as ort

from tensorgate.backends.analysis import onnx_graph, openvino_graph
from tensorgate.core.protos.onnx_outline import outline
from tests.analysis.graphs import (
    CORE,
    END,
    FLOAT,
    Builder,
    merging_keeps_answers,
    on_onnxruntime,
)

INVALID = (ort.Fail, ort.InvalidArgument, ort.InvalidGraph, ort.NotImplemented, ort.RuntimeException)
# Small, repeated sizes let axes stand in for one another without a shape error.
INPUTS = [("n", 2, 6), ("n", "length", 2), ("n", 1, 4), ("n", 6), ("n", 2, "height", 4), ("n", 2, 4, 4)]


def moves(g, pick, x, rank, other):
    """Ways to extend a graph from `x`, all blind to where the batch axis is."""
    axis, second = pick.randrange(rank), pick.randrange(rank)
    signed = axis - pick.choice([0, rank])
    dims = [g.dim(x, index) for index in range(rank)]
    size = pick.choice([g.rows(), g.dim(g.x, 1), dims[second], [1], [2]])
    order = pick.sample(range(rank), rank)
    letters = "abcdefgh"[:rank]

    def each(usual, special):
        return [special if index == axis else usual for index in range(rank)]

    def counted(limit):
        return g.Range(0, g.Squeeze(limit, [0]), 1)

    def flat_lookup():
        starts = g.Mul(g.Unsqueeze(g.row_numbers(), [1]), size)
        offsets = pick.choice([counted(size), counted(dims[axis]), [0, 1], [-1]])
        return g.Gather(g.view(x, -1, *dims[2:]), g.Add(starts, offsets))

    def paired_lookup():
        rows = g.Unsqueeze(g.row_numbers(), [1])
        return g.GatherND(x, g.Concat(*pick.choices([rows, g.Expand([0], g.Shape(rows))], k=2), axis=1))

    return [
        *[lambda: g.Transpose(x, perm=order)] * 3,
        *[lambda: g.view(x, *dims[:axis], -1, *dims[axis + 2 :])] * 2,
        *[lambda: g.view(x, *dims[:axis], *pick.sample([size, -1], 2), *dims[axis + 1 :])] * 2,
        lambda: g.view(x, *(dims[index] for index in order)),
        lambda: g.Reshape(x, [0, -1]),
        lambda: g.Reshape(x, g.Shape(other)),
        lambda: g.Flatten(x, axis=signed),
        lambda: g.Unsqueeze(x, [signed]),
        lambda: g.Squeeze(x, [signed]),
        lambda: g.Add(x, other),
        lambda: g.Where(g.Less(x, 0.0), other, x),
        lambda: g.Mul(x, g.Cast(size, to=FLOAT)),
        lambda: g.Add(x, g.view(g.Cast(counted(dims[axis]), to=FLOAT), *each(1, -1))),
        lambda: g.Softmax(x, axis=signed),
        lambda: g.CumSum(x, signed),
        lambda: g.ReduceMean(x, [signed], keepdims=pick.randrange(2)),
        lambda: g.TopK(x, size, axis=signed, outputs=2)[0],
        lambda: g.LayerNormalization(x, [1.0], axis=signed, epsilon=0.1),
        lambda: g.Trilu(x),
        lambda: g.MatMul(x, other),
        lambda: g.MatMul(x, g.weights(pick.choice([2, 4, 6]), 2)),
        lambda: g.Gemm(x, other, transA=pick.randrange(2), transB=pick.randrange(2)),
        lambda: g.Einsum(x, x, equation=f"{letters},{letters.replace(letters[axis], 'z')}->{letters}"),
        lambda: g.Concat(x, pick.choice([x, other]), axis=signed),
        lambda: pick.choice(g.Split(x, axis=signed, num_outputs=2, outputs=2)),
        lambda: g.Slice(
            x, [pick.choice([0, 1, -1])], pick.choice([size, [END]]), [signed], [pick.choice([1, 2])]
        ),
        lambda: g.Slice(x, [-1], [-END], [signed], [-1]),
        lambda: g.Pad(x, each(0, 1) + each(0, pick.choice([-1, 0]))),
        lambda: g.Tile(x, g.dims(*each(1, size))),
        lambda: g.Expand(g.Unsqueeze(x, [axis]), g.dims(*each(1, size), 1)),
        lambda: g.Gather(x, pick.choice([0, [-1, 0], counted(dims[axis]), g.row_numbers()]), axis=signed),
        lambda: g.GatherElements(x, g.ArgMax(x, axis=second), axis=signed),
        flat_lookup,
        paired_lookup,
        lambda: g.Conv(x, g.weights(2, 2, *[2] * max(rank - 2, 1))),
        lambda: g.MaxPool(
            x, kernel_shape=[2] * max(rank - 2, 1), strides=[2] * max(rank - 2, 1), ceil_mode=1
        ),
        lambda: g.Resize(x, "", each(1.0, 2.0)),
    ]


def finished(g, *outputs):
    """The model, less the nodes that no output needs."""
    model = g.model(*outputs)
    needed, kept = set(outputs), []
    for node in reversed(g.nodes):
        if needed.intersection(node.output):
            needed.update(node.input)
            kept.append(node)
    del model.graph.node[:]
    model.graph.node.extend(reversed(kept))
    return model


def random_graph(seed):
    pick = random.Random(seed)
    g = Builder(pick.choice(INPUTS))
    requests = g.requests()
    requests.append({"x": np.concatenate([request["x"] for request in requests])})
    tensors, length = [(g.x, len(g.shape))], pick.randint(2, 6)
    while len(tensors) < length:
        y = pick.choice(moves(g, pick, *tensors[-1], pick.choice(tensors)[0]))()
        try:
            run = on_onnxruntime(finished(g, y).SerializeToString())
            results = [run(request)[0] for request in requests]
        except INVALID:
            continue
        if all(0 < result.ndim < 6 and 0 < result.size < 5000 for result in results):
            tensors.append((y, results[0].ndim))
    # Any tensor can be made to look as if it had one row per request.
    y, rank = tensors[-1]
    y = g.Transpose(y, perm=pick.sample(range(rank), rank)) if pick.random() < 0.3 else y
    return finished(g, g.view(y, g.rows(), -1)), requests[:-1]


def trial(seed, path):
    """Whether merging really keeps the answers, and what each front end says of the same graph."""
    model, requests = random_graph(seed)
    onnx.save(model, path)
    try:
        safe = merging_keeps_answers(on_onnxruntime(path), requests)
    except INVALID:
        safe = False
    try:
        imported = CORE.read_model(path)
    except RuntimeError:  # OpenVINO is stricter about a few operators
        imported = None
    by_openvino = imported is not None and openvino_graph.traits(imported).mixes_rows is None
    return safe, onnx_graph.traits(outline(path)).mixes_rows is None, by_openvino


def test_no_random_graph_qualifies_unless_merging_keeps_its_answers(tmp_path):
    seen = Counter()
    for seed in range(400):
        safe, by_onnx, by_openvino = trial(seed, tmp_path / "model.onnx")
        assert safe or not (by_onnx or by_openvino), f"seed {seed}"
        seen.update(unsafe=not safe, onnx=by_onnx, openvino=by_openvino)
    assert min(seen.values()) > 80, f"too few graphs of some kind to prove anything: {seen}"
