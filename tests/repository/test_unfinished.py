"""Files that are still being written are not loaded, and files that merely hold zeros are."""

import os
import subprocess
import sys
from contextlib import contextmanager
from tempfile import NamedTemporaryFile

import numpy as np
import onnx
import pytest

import tensorgate
from tensorgate.config.rollouts import Promote
from tensorgate.repository import reconciler, unfinished
from tests.support import ir_models, models, tfserving
from tests.support.ovms import ovms
from tests.support.rollouts import ask, command, engine_for, good, put, status
from tests.support.server import eventually, serve

SIZE = 2**15
ONES = np.ones(SIZE, np.float32).tobytes()


def put_graph(folder, tensors=1):
    """y = x + the sum of the weights, which are left for the test to write to the file that is returned."""
    names = [f"w{number}" for number in range(tensors)]
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["" : 17]> m (float[n] x) => (float[n] y)'
        f"{{ w = Sum({', '.join(names)}) s = ReduceSum(w) y = Add(x, s) }}"
    )
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.ones(SIZE, np.float32), n) for n in names)
    folder.mkdir(parents=True)
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="weights.bin")
    (folder / "weights.bin").unlink()
    return folder / "weights.bin"


def write_at(file, offset, data, size=0, reserve=False):
    with os.fdopen(os.open(file, os.O_RDWR | os.O_CREAT), "r+b") as stream:
        if size:
            os.posix_fallocate(stream.fileno(), 0, size) if reserve else stream.truncate(size)
        stream.seek(offset)
        stream.write(data)


@contextmanager
def held_open(file):
    """By another process, for writing."""
    waiting = [sys.executable, "-Sc", "import sys; sys.stdin.read()"]
    with file.open("ab") as stream:
        process = subprocess.Popen(waiting, stdin=subprocess.PIPE, stdout=stream)
    with process:
        yield


@pytest.fixture
def folder(tmp_path):
    put(tmp_path / "m", 1, good(1))
    return tmp_path / "m"


def refusal(engine):
    [problem] = engine.reload()
    assert ask(engine, 0) == (1, 1)
    return str(problem)


@pytest.mark.parametrize("leases", [True, False], ids=["owner", "another user's file"])
def test_a_file_that_is_open_for_writing_waits_even_for_the_operator(folder, monkeypatch, leases):
    if not leases:
        monkeypatch.setattr(unfinished, "_can_lease", lambda *_: None)
    with engine_for(folder) as engine:
        (weights := put_graph(folder / "2")).write_bytes(ONES)
        with held_open(weights):
            assert "'weights.bin' is open for writing" in refusal(engine)
            with pytest.raises(tensorgate.Error, match="open for writing"):
                command(engine, Promote(2))
        with held_open(folder / "2/train.log"):
            assert (engine.reload(), ask(engine, 0)) == ([], (2, SIZE))


@pytest.mark.parametrize("location", [".data/weights.bin", "__weights"])
def test_weights_under_a_hidden_name_are_waited_for_and_followed(folder, location):
    with engine_for(folder, allow_signature_change=True) as engine:
        models.add_with_external_data(folder / "2/model.onnx", location, 0)
        with held_open(weights := folder / "2" / location):
            assert "is open for writing" in refusal(engine)
        for amount in (6, 7):
            models.write(weights, np.float32(amount).tobytes())
            assert (engine.reload(), ask(engine, np.float32([[0]]))) == ([], (2, amount))


def test_a_writer_that_cannot_be_seen_counts_too(folder, monkeypatch):
    monkeypatch.setattr(unfinished, "_visible_writers", lambda *_: set())
    with engine_for(folder) as engine:
        put(folder, 2, good(2))
        with held_open(folder / "2/model.onnx"):
            assert "open for writing" in refusal(engine)


def test_a_writer_that_finishes_just_as_the_server_starts_is_waited_for(folder, monkeypatch):
    monkeypatch.setattr(reconciler, "check_finished", lambda *_: put(folder, 1, good(7)))
    with engine_for(folder) as engine:
        engine.check_usable(patient=True)
        monkeypatch.undo()
        engine.repository.sync()
        assert ask(engine, 0) == (1, 7)


def test_a_program_may_serve_a_file_that_it_holds_open_itself(tmp_path):
    with NamedTemporaryFile(suffix=".onnx", dir=tmp_path) as file:
        file.write(good(3))
        file.flush()
        with tensorgate.Engine(f"m={file.name}") as engine:
            assert engine.infer("m", {"x": [0]})["y"] == 3


@pytest.mark.parametrize("reserve", [True, False], ids=["fallocate", "truncate"])
def test_a_half_filled_file_is_not_loaded_however_long_its_writer_is_gone(folder, monkeypatch, reserve):
    monkeypatch.setattr(unfinished, "QUIET_S", 0)
    with engine_for(folder) as engine:
        whole, weights = ONES * 3, put_graph(folder / "2", tensors=3)
        write_at(weights, 0, whole[: (half := len(whole) // 2)], len(whole), reserve)
        weights.read_bytes()
        assert "finish it, or copy it again" in refusal(engine)
        write_at(weights, half, whole[half:])
        engine.repository.sync(), engine.repository.sync()
        assert ask(engine, 0) == (2, 3 * SIZE)


@pytest.mark.parametrize("offset", [0, len(ONES) // 2], ids=["hole last", "hole first"])
@pytest.mark.parametrize("proof", ["time", "its times were set", "promote"])
def test_a_hole_that_may_be_a_run_of_zeros_only_delays_a_load(folder, monkeypatch, offset, proof):
    with engine_for(folder) as engine:
        write_at(weights := put_graph(folder / "2"), offset, ONES[: len(ONES) // 2], len(ONES))
        assert "has parts that were never written" in refusal(engine)
        if proof == "time":
            monkeypatch.setattr(unfinished, "QUIET_S", 0)
        elif proof == "promote":
            command(engine, Promote(2))
        else:
            os.utime(weights, (1e9, 1e9))
        assert (engine.reload(), ask(engine, 0)) == ([], (2, SIZE / 2))


def test_zeros_that_were_written_and_a_sparse_file_with_its_end_load_at_once(tmp_path):
    write_at(put_graph(tmp_path / "m/1"), len(ONES) // 2, ONES[: len(ONES) // 2])
    with engine_for(tmp_path / "m") as engine:
        assert ask(engine, 0) == (1, SIZE / 2)
        write_at(put_graph(tmp_path / "m/2"), 0, bytes(len(ONES)), len(ONES), reserve=True)
        assert (engine.reload(), ask(engine, 0)) == ([], (2, 0))


@pytest.mark.parametrize("kind", ["onnxruntime", "openvino", "ir"])
def test_weights_that_are_shorter_than_the_graph_says_are_refused(tmp_path, kind):
    if kind == "ir":
        weights = ir_models.save(tmp_path, ir_models.add(amount=np.ones((1, 999)))).with_suffix(".bin")
        os.truncate(weights, weights.stat().st_size // 2)
    else:
        put_graph(tmp_path / "1").write_bytes(ONES[: len(ONES) // 2])
    with pytest.raises(tensorgate.Error, match="nothing could be loaded"):
        tensorgate.Engine(tmp_path, runtime="openvino" if kind == "ir" else kind)


@pytest.mark.parametrize("name", ["mapping_config.json.part", "labels.crdownload", "model.onnx.aria2"])
def test_a_download_in_the_folder_holds_its_version_up(folder, name):
    with engine_for(folder) as engine:
        put(folder, 2, good(2))
        (folder / "2/notes.tmp").touch()
        (folder / "2" / name).touch()
        assert f"{name!r} is an unfinished download" in refusal(engine)
        (folder / "2" / name).unlink()
        assert (engine.reload(), status(engine)["serving"]) == ([], [2])


def test_a_lone_file_waits_for_its_own_downloads_only(tmp_path):
    (weights := put_graph(tmp_path / "m")).write_bytes(ONES)
    weights.with_name("film.mp4.part").touch()
    with engine_for(f"m={weights.with_name('model.onnx')}") as engine:
        weights.with_name("model.onnx").touch()
        weights.with_name("weights.bin.aria2").touch()
        [problem] = engine.reload()
        assert "weights.bin.aria2" in str(problem)


@pytest.mark.system
@pytest.mark.parametrize("command_name", ["serve", "ovms", "tfserving"])
def test_no_command_serves_half_written_weights_at_its_start_or_later(tmp_path, command_name):
    def answer():
        return server.http.post("/v1/models/m:predict", json={"inputs": [0]}).json().get("outputs")

    @contextmanager
    def half_written(version):
        write_at(weights := put_graph(tmp_path / ".next"), 0, ONES[:65536], len(ONES), reserve=True)
        weights = weights.parent.rename(folder / str(version)) / weights.name
        with held_open(weights):
            yield
            write_at(weights, 0, np.full(SIZE, version, np.float32).tobytes())

    (folder := tmp_path / "m").mkdir()
    with half_written(1):
        server = {
            "serve": lambda: serve(f"m={folder}/1/model.onnx"),
            "ovms": lambda: ovms("--model_name", "m", "--model_path", folder),
            "tfserving": lambda: tfserving.tfserving("--model_name=m", f"--model_base_path={folder}"),
        }[command_name]()
        server.wait_for("version 1 is not loaded yet")
    with server:
        eventually(answer)
        assert answer() == [SIZE]
        if command_name != "serve":
            with half_written(2):
                server.wait_for("version 2 is not loaded yet")
                assert answer() == [SIZE]
            eventually(lambda: answer() == [2 * SIZE])
