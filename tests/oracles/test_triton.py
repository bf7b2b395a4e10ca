"""Classification, beside the real Triton with the same config.pbtxt and labels."""

import numpy as np
import pytest
import tritonclient.grpc
from onnx import helper

from tensorgate.core.tensors import DTYPES
from tests.support import models
from tests.support.hub_models import FIRST_PULL_S
from tests.support.server import infer, serve
from tests.support.triton import triton

pytestmark = [pytest.mark.system, pytest.mark.timeout(FIRST_PULL_S)]

LABELS = "cat\ndog\nfox\n\nsnowy owl\nélan: a deer\n"
NUMBERS = ["FP32", "FP64", "UINT8", "UINT16", "UINT32", "UINT64", "INT8", "INT16", "INT32", "INT64"]
TENSORS = {  # the datatype and the dims of each
    **{datatype: (datatype, [-1]) for datatype in NUMBERS},
    "squeezenet": ("FP32", [1, 3, 1, 1]),
    "matrix": ("FP32", [-1, -1]),
}
LIMITS = {"batched": "max_batch_size: 512", "whole": "max_batch_size: 0", "unset": ""}


def config(backend, limit, tensors):
    lines = [f'backend: "{backend}"', limit, "instance_group { kind: KIND_CPU }"]
    for name, (datatype, dims) in tensors.items():
        described = f"data_type: TYPE_{datatype} dims: {dims}"
        lines.append(f'input {{ name: "x{name}" {described} optional: true }}')
        lines.append(f'output {{ name: "y{name}" {described} label_filename: "labels.txt" }}')
    return "\n".join(lines)


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    """Triton starts a process for each model, so one of its models has the tensors of a dozen of ours."""
    theirs, ours = tmp_path_factory.mktemp("triton"), tmp_path_factory.mktemp("tensorgate")
    for model, limit in LIMITS.items():
        models.write(theirs / "models" / model / "config.pbtxt", config("python", limit, TENSORS))
        models.write(theirs / "models" / model / "labels.txt", LABELS)
        for name, (datatype, dims) in TENSORS.items():
            shape = [None] * (model == "batched") + [None if size < 0 else size for size in dims]
            port = helper.np_dtype_to_tensor_dtype(DTYPES[datatype]), shape
            node = helper.make_node("Identity", [f"x{name}"], [f"y{name}"])
            folder = ours / f"{model}_{name}"
            models.write(
                folder / "1/model.onnx", models.onnx_model([node], {f"x{name}": port}, {f"y{name}": port})
            )
            models.write(folder / "config.pbtxt", config("onnxruntime", limit, {name: (datatype, dims)}))
            models.write(folder / "labels.txt", LABELS)
    with triton(theirs) as clients, serve(ours) as server:
        yield clients, server


@pytest.fixture(params=["http", "grpc"])
def classes(request, servers):
    """Gives Tensorgate's answer, once it has been found equal to Triton's."""
    clients, server = servers

    def ask(model, name, scores, count):
        wanted = [getattr(tritonclient, request.param).InferRequestedOutput(f"y{name}", class_count=count)]
        theirs, ours = (
            infer(each, served, {f"x{name}": scores}, outputs=wanted).as_numpy(f"y{name}")
            for each, served in ((clients[request.param], model), (client, f"{model}_{name}"))
        )
        np.testing.assert_array_equal(ours, theirs, strict=True)
        return ours.tolist()

    with server.client(request.param) as client:
        yield ask


@pytest.mark.parametrize("model", ["whole", "unset"])
def test_without_batching_the_whole_output_is_ranked(classes, model):
    assert classes(model, "squeezenet", np.float32([1, 3, 2]).reshape(1, 3, 1, 1), 1) == [b"3.000000:1:dog"]
    assert classes(model, "matrix", np.float32([[1, 2], [4, 3]]), 2) == [b"4.000000:2:fox", b"3.000000:3"]


def test_with_batching_all_of_each_row_is_ranked(classes):
    scores = np.random.default_rng(0).standard_normal((300, 4, 5), np.float32)
    assert np.shape(classes("batched", "matrix", scores, 7)) == (300, 7)
    assert np.shape(classes("batched", "squeezenet", scores[:2, None, :3, :1, None].copy(), 9)) == (2, 3)


@pytest.mark.parametrize("datatype", NUMBERS)
def test_each_type_is_written_to_its_extremes(classes, datatype):
    dtype = DTYPES[datatype]
    limits = (np.finfo if dtype.kind == "f" else np.iinfo)(dtype)
    odd = [1e-9, -0.0, 0.1234565, np.inf, -np.inf] if dtype.kind == "f" else []
    scores = np.array([limits.min, 1, limits.max, 0, 7, 100, *odd], dtype)
    assert len(classes("whole", datatype, scores, 100)) == len(scores)


@pytest.mark.parametrize("length", [1, 5, 16, 17, 18, 33, 100, 1000, 5000])
@pytest.mark.parametrize("levels", [1, 2, 10, 256])
def test_equal_scores_come_in_tritons_order(classes, length, levels):
    scores = np.random.default_rng(length).integers(levels, size=(6, length))
    for datatype, count in (("UINT8", 1), ("FP32", 5), ("INT64", 40)):
        best = classes("batched", datatype, scores.astype(DTYPES[datatype]), count)
        assert np.shape(best) == (6, min(count, length))
