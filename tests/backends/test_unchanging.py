"""A loaded version never changes, whatever happens to its files. A new one has nothing of the old."""

import os
import shutil
import signal
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import psutil
import pytest

from tensorgate import Engine
from tests.support import graphs, ir_models, models, pipelines, rollouts
from tests.support.hub_models import FIRST_PULL_S, MINILM_ONNX, RERANKER, SMOLLM2, WHISPER, pulled
from tests.support.models import write
from tests.support.server import eventually, serve

TESTS = Path(__file__).parents[1]
WEIGHTS = np.arange(1, 4097, dtype=np.float32)
SCRIPT = """
import pathlib
import numpy as np
F = np.typing.NDArray[np.float32]
weights = np.load(pathlib.Path(__file__).with_name("weights.npy"), mmap_mode="r")

def predict(x: F) -> dict[str, F]:
    from parts.helpers import OFFSET
    return {"y": x + weights + OFFSET}
"""


def overwrite(folder):
    """In place, as `cp` does it."""
    for file in filter(Path.is_file, folder.rglob("*")):
        with file.open("r+b") as opened:
            opened.write(b"\x55" * file.stat().st_size)


def truncate(folder):
    for file in filter(Path.is_file, folder.rglob("*")):
        os.truncate(file, 0)


def onnx_with_external_data(folder):
    model = onnx.load_from_string(models.add(WEIGHTS, [4096]))
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="weights")


def openvino_ir(folder):
    ir_models.save(folder, ir_models.add([4096], WEIGHTS))


def python(folder):
    write(folder / "model.py", SCRIPT)
    write(folder / "parts/__init__.py", "")
    write(folder / "parts/helpers.py", "OFFSET = 1")
    np.save(folder / "weights.npy", WEIGHTS - 1)


def saved_model(folder):
    import tensorflow as tf

    root = tf.Module()
    root.weights = tf.Variable(WEIGHTS - 1)
    root.offset = tf.saved_model.Asset(str(write(folder.parent / ".offset.txt", "1")))

    @tf.function(input_signature=[tf.TensorSpec([4096], tf.float32, "x")])
    def add(x):
        return {"y": x + root.weights + tf.strings.to_number(tf.io.read_file(root.offset))}

    tf.saved_model.save(root, folder, add)


def tflite(folder):
    import tensorflow as tf

    root = tf.Module()
    root.add = tf.function(lambda x: {"y": x + WEIGHTS}, [tf.TensorSpec([4096], tf.float32, "x")])
    converter = tf.lite.TFLiteConverter.from_concrete_functions([root.add.get_concrete_function()], root)
    write(folder / "model.tflite", converter.convert())


@pytest.mark.parametrize(
    ("make", "runtime"),
    [
        (onnx_with_external_data, None),
        (onnx_with_external_data, "openvino"),
        (openvino_ir, None),
        (python, None),
        pytest.param(saved_model, None, marks=pytest.mark.system),
        pytest.param(tflite, None, marks=pytest.mark.system),
        pytest.param(tflite, "openvino", marks=pytest.mark.system),
    ],
)
def test_damage_to_the_files_changes_no_answer(tmp_path, make, runtime):
    (folder := tmp_path / "m/1").mkdir(parents=True)
    make(folder)
    with Engine(tmp_path / "m", poll_seconds=0, runtime=runtime) as engine:
        [name] = engine.metadata("m").signature().inputs
        for damage in (overwrite, truncate, shutil.rmtree):
            damage(folder)
            [y] = engine.infer("m", {name: np.zeros(4096, np.float32)}).values()
            np.testing.assert_array_equal(y, WEIGHTS)


def kill_children(server):
    """Returns once they have been replaced."""
    seen = len(server.lines)
    for child in psutil.Process(server.process.pid).children():
        with suppress(psutil.NoSuchProcess):  # that of a version which was held back may just be ending
            child.kill()
    server.wait_for("restarting", seen)


def answer(server, route, **request):
    def attempt():
        reply = server.http.post(route, **request)
        return reply.status_code != 503 and reply

    reply = eventually(attempt)
    assert reply.status_code == 200, reply.text
    return reply.json()


def first_output(server, name, values, shape=None, key="x"):
    tensor = {"name": key, "shape": shape or [len(values)], "datatype": "FP32", "data": values}
    return answer(server, f"/v2/models/{name}/infer", json={"inputs": [tensor]})["outputs"][0]


def test_a_restart_brings_back_the_approved_version_and_not_one_that_is_held(tmp_path):
    rollouts.put(tmp_path / "m", 1, rollouts.good(7))
    with serve(tmp_path / "m", "--isolation", "process") as server:
        assert first_output(server, "m", [5])["data"] == [7]
        (tmp_path / "m/1/model.onnx").write_bytes(rollouts.nan_above_3())
        server.wait_for("held back")
        kill_children(server)
        assert first_output(server, "m", [5])["data"] == [7]


@pytest.mark.system
def test_a_restart_brings_back_the_code_and_the_weights_of_every_kind_of_servable(tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    (home := tmp_path / "home").mkdir()
    for name, make in (("onnx", onnx_with_external_data), ("ir", openvino_ir), ("python", python)):
        (home / name).mkdir()
        make(home / name)
    write(home / "script/lone.py", rollouts.python("import neighbour; x = x + neighbour.AMOUNT"))
    write(home / "script/neighbour.py", "AMOUNT = 3")
    graphs.python_graph(home / "graph", "return [Tensor('y', np.asarray(inputs[0]) + 4)]")
    step = pipelines.node("step", "script/lone.py:predict", {"x": "request.x"})
    config = pipelines.write_config(home, [pipelines.pipeline("piped", [step], {"y": "step.y"}, ["x"])], {})
    sources = [home / name for name in ("onnx", "ir", "python", "script/lone.py", "graph")]
    flags = ["--isolation", "process", "--poll-seconds", 0]
    with serve(config, *sources, *flags, env=os.environ | {"TMPDIR": str(scratch)}) as server:
        overwrite(home)
        kill_children(server)
        for name in ("onnx", "ir", "python"):
            assert first_output(server, name, [0] * 4096)["data"] == WEIGHTS.tolist()
        assert [first_output(server, name, [1])["data"] for name in ("lone", "piped", "graph")] == [
            [4],
            [4],
            [5],
        ]
    assert list(scratch.glob("tensorgate-*")) == []


GENERATIVE = {
    SMOLLM2: (
        "completions",
        {"prompt": "The capital of France is", "max_tokens": 4, "temperature": 0},
        "choices",
    ),
    MINILM_ONNX: ("embeddings", {"input": "Paris"}, "data"),
    RERANKER: ("rerank", {"query": "France", "documents": ["Paris", "Rome"]}, "results"),
    WHISPER: ("audio/transcriptions", None, "text"),
}


@pytest.mark.system
@pytest.mark.timeout(FIRST_PULL_S)
@pytest.mark.parametrize(
    ("name", "flags"), [*((name, []) for name in GENERATIVE), (MINILM_ONNX, ["--isolation=process"])]
)
def test_a_hugging_face_model_outlasts_its_files_and_its_process(tmp_path, name, flags):
    route, body, key = GENERATIVE[name]
    request = {"json": {"model": "m", **body}} if body else {"data": {"model": "m"}}
    if not body:
        request["files"] = {"file": (TESTS / "speech/spanish.mp3").read_bytes()}
    folder = shutil.copytree(pulled(name), tmp_path / "m")
    with serve(folder, "--poll-seconds", 0, *flags) as server:
        expected = answer(server, f"/v1/{route}", **request)[key]
        overwrite(folder)
        assert answer(server, f"/v1/{route}", **request)[key] == expected
        if flags or name in (SMOLLM2, WHISPER):
            kill_children(server)
            assert answer(server, f"/v1/{route}", **request)[key] == expected


def test_a_copy_that_a_killed_server_left_is_swept_and_one_in_use_is_not(tmp_path):
    file = write(tmp_path / "m.onnx", models.add(shape=["n"]))
    options = {"env": os.environ | {"TMPDIR": str(tmp_path)}}

    def copies():
        for lock in tmp_path.glob("tensorgate-model-*/.lock"):
            os.utime(lock, (0, 0))
        return set(tmp_path.glob("tensorgate-model-*"))

    with serve(file, "--isolation", "process", **options) as first:
        in_use = copies()
        with serve(file, "--isolation", "process", **options):
            assert in_use < copies()
        first.stop(signal.SIGKILL)
    assert copies() == in_use
    with serve(file, "--isolation", "process", **options):
        assert copies().isdisjoint(in_use)


@pytest.mark.system
def test_a_custom_node_keeps_its_build_until_the_new_one_is_loaded(tmp_path):
    source = (TESTS / "pipelines/counting.c").read_text()
    assert source.count("[i]++") == 1
    builds = [
        pipelines.compile_library(write(tmp_path / "node.c", text), tmp_path / name, "-Wl,-z,lazy")
        for name, text in (("node.so", source), ("next.so", source.replace("[i]++", "[i] += 2")))
    ]
    step = pipelines.node("plus", "library:node", {"x": "request.v"})
    config = pipelines.write_config(
        tmp_path, [pipelines.pipeline("p", [step], {"y": "plus.y"})], {}, {"node": "node.so"}
    )
    with Engine(config, poll_seconds=0) as engine:
        builds[0].write_bytes(builds[1].read_bytes())
        assert engine.infer("p", {"v": [[1, 2]]})["y"].tolist() == [[2, 3]]
        assert engine.reload() == []
        assert engine.infer("p", {"v": [[1, 2]]})["y"].tolist() == [[3, 4]]


def test_a_new_version_answers_with_the_labels_as_they_are_now(tmp_path):
    write(tmp_path / "m/config.pbtxt", 'output { name: "y" label_filename: "labels.txt" }')
    write(tmp_path / "m/labels.txt", "cat\ndog\n")
    write(tmp_path / "m/1/model.onnx", models.add(shape=[2]))
    with Engine(tmp_path, poll_seconds=0) as engine:
        write(tmp_path / "m/labels.txt", "fox\nhen\n")
        write(tmp_path / "m/2/model.onnx", models.add(shape=[2]))
        assert engine.reload() == []
        assert engine.metadata("m", 2).class_labels == {"y": ("fox", "hen")}
