"""Versions come and go on disk while clients keep calling."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

from tensorgate.engine import ServerCore
from tensorgate.errors import NotFound
from tensorgate.repository import disk
from tensorgate.repository.disk import Disk
from tests.support import models
from tests.support.server import eventually, infer, serve


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    models.write(folder / "bad/1/model.onnx", b"not a model")
    models.write(folder / "good/1/model.onnx", models.add())
    return folder


@pytest.fixture(scope="module")
def server(root):
    with serve(root) as running:
        yield running


def answer(server, name):
    """The version that answers, and what it adds."""
    body = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 1], "data": [0]}]}
    reply = server.http.post(f"/v2/models/{name}/infer", json=body)
    if reply.status_code != 200:
        return reply.status_code
    return int(reply.json()["model_version"]), reply.json()["outputs"][0]["data"][0]


def index(server, name):
    rows = server.http.post("/v2/repository/index").json()
    return {row["version"]: (row["state"], row["reason"]) for row in rows if row["name"] == name}


def publish(server, root, name, version):
    models.write(root / name / str(version) / "model.onnx", models.add(version))
    eventually(lambda: answer(server, name) == (version, version))


def test_one_bad_model_stops_no_other(server):
    assert answer(server, "good") == (1, 1)
    assert answer(server, "bad") == 404
    assert server.http.get("/v2/models/bad/versions/1/ready").status_code == 503
    assert index(server, "bad")["1"][0] == "UNAVAILABLE"


def test_new_versions_take_over_without_failing_a_request(server, root):
    publish(server, root, "rolling", 1)
    done, answered = threading.Event(), set()

    def keep_calling():
        seen = []
        with server.client() as client:
            while not done.is_set():
                result = infer(client, "rolling", {"x": np.zeros((1, 1), np.float32)})
                seen.append(int(result.get_response().model_version))
                assert result.as_numpy("y").item() == seen[-1]
                answered.add(seen[-1])
        return seen

    with ThreadPoolExecutor() as pool:
        callers = [pool.submit(keep_calling) for _ in range(4)]
        try:
            for version in range(2, 12):
                eventually(lambda old=version - 1: old in answered or callers[0].done())
                publish(server, root, "rolling", version)
        finally:
            done.set()
    for caller in callers:
        assert caller.result() == sorted(caller.result())
    assert len({version for caller in callers for version in caller.result()}) > 1
    eventually(lambda: index(server, "rolling")["10"] == ("UNAVAILABLE", "unloaded"))


def test_a_half_copied_version_waits_its_turn_and_is_retried_when_its_files_change(server, root):
    publish(server, root, "halves", 1)
    whole = models.add(2)
    models.write(root / "halves/2/model.onnx", whole[:40])
    eventually(lambda: "cannot load" in index(server, "halves").get("2", ("", ""))[1])
    assert answer(server, "halves") == (1, 1)
    publish(server, root, "halves", 2)
    assert index(server, "halves")["2"] == ("READY", "")


def test_a_file_replaced_in_place_is_served_only_if_it_works(server, root):
    publish(server, root, "edited", 1)
    models.write(root / "edited/1/model.onnx", b"broken")
    eventually(lambda: "cannot load" in index(server, "edited")["1"][1])
    assert (answer(server, "edited"), index(server, "edited")["1"][0]) == ((1, 1), "READY")
    models.write(root / "edited/1/model.onnx", models.add(9))
    eventually(lambda: answer(server, "edited") == (1, 9))


def test_deleting_a_version_rolls_back_and_deleting_the_folder_unloads(server, root):
    publish(server, root, "undone", 1)
    publish(server, root, "undone", 2)
    shutil.rmtree(root / "undone/2")
    eventually(lambda: answer(server, "undone") == (1, 1))
    shutil.rmtree(root / "undone")
    eventually(lambda: answer(server, "undone") == 404)


def test_a_source_that_vanishes_keeps_serving(tmp_path):
    models.write(tmp_path / "mount/kept/1/model.onnx", models.add())
    with serve(tmp_path / "mount") as server:
        (tmp_path / "mount").rename(tmp_path / "gone")
        server.wait_for("does not exist")
        assert answer(server, "kept") == (1, 1)
        (tmp_path / "mount").mkdir()
        server.wait_for("is now empty")
        assert answer(server, "kept") == (1, 1)


def test_a_source_of_one_model_that_turns_empty_keeps_serving(tmp_path):
    models.write(tmp_path / "m/1/model.onnx", models.add())
    with ServerCore(tmp_path / "m", poll_seconds=0) as core:
        (tmp_path / "m/1").rename(tmp_path / "away")
        [problem] = core.reload()
        assert "is now empty" in str(problem)
        assert core.catalog.find("m", 1)
        (tmp_path / "away").rename(tmp_path / "m/2")
        assert (core.reload(), list(core.catalog.entry("m").serving)) == ([], [2])


@pytest.mark.system
def test_a_load_that_never_ends_stops_no_other_update_nor_the_exit(tmp_path):
    models.write(tmp_path / "later/1/model.onnx", models.add())
    with serve(tmp_path) as server:
        models.write(tmp_path / ".frozen/1/model.py", "import threading\nthreading.Event().wait()")
        (tmp_path / ".frozen").rename(tmp_path / "frozen")  # an empty folder would be listed as a failure
        eventually(lambda: index(server, "frozen").get("1") == ("LOADING", ""))
        publish(server, tmp_path, "later", 2)
        assert server.stop() == 0


def test_overwriting_external_weights_changes_no_answer_of_the_loaded_copy(tmp_path):
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["" : 17]> m (float[1,1] x) => (float[1,9999] y) { y = Add(x, w) }'
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(9999, np.float32), "w"))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="m.onnx.data")
    with serve(tmp_path / "m.onnx", "--poll-seconds", 0) as server:
        (tmp_path / "m.onnx.data").write_bytes(b"")
        assert answer(server, "m") == (1, 1)


@pytest.mark.parametrize(("name", "location"), [("beside", "numbers"), ("below", ".data/numbers.bin")])
def test_a_lone_file_follows_the_weights_that_it_names(server, root, name, location):
    models.add_with_external_data(root / f".{name}.onnx", location, 6).rename(root / f"{name}.onnx")
    eventually(lambda: answer(server, name) == (1, 6))
    (root / location).write_bytes(np.float32(7).tobytes())
    eventually(lambda: answer(server, name) == (1, 7))


def test_a_load_that_panics_fails_only_its_version(tmp_path):
    class PanicException(BaseException):
        """As a Rust library raises."""

    def build_elsewhere(spec, path, stats):
        if spec.name == "panics":
            raise PanicException("in native code")

    for name in ("panics", "sound"):
        models.write(tmp_path / name / "1/model.onnx", models.add())
    with ServerCore(tmp_path, elsewhere=build_elsewhere) as core:
        [problem] = core.repository.problems()
        assert "in native code" in str(problem)
        assert core.catalog.find("sound", 1)


def test_a_folder_whose_name_is_not_text_is_ignored(server, root):
    models.write(root / "caf\udce9/1/model.onnx", models.add())
    publish(server, root, "zebra", 1)
    assert server.http.get("/metrics").status_code == 200


def test_unload_and_load_go_by_name_and_take_no_files(server, root, client):
    publish(server, root, "switched", 1)
    client.unload_model("switched")
    assert answer(server, "switched") == 404
    with pytest.raises(Exception, match="no request may upload"):
        client.load_model("switched", config="{}", files={"file:1/model.onnx": models.add(5)})
    client.load_model("switched")
    assert answer(server, "switched") == (1, 1)
    with pytest.raises(Exception, match="cannot load"):
        client.load_model("bad")


def test_two_folders_of_one_number_fail_only_that_version(server, root):
    for folder in ("01", "1", "2"):
        models.write(root / ".twins" / folder / "model.onnx", models.add(int(folder)))
    (root / ".twins").rename(root / "twins")
    eventually(lambda: answer(server, "twins") == (2, 2))
    shutil.rmtree(root / "twins/2")
    eventually(lambda: "are both version 1" in index(server, "twins").get("1", ("", ""))[1])


def test_a_file_that_is_deleted_while_its_version_is_listed_is_no_fault_of_ours(tmp_path, monkeypatch):
    file, entries = models.write(tmp_path / "1/model.onnx", "model"), disk._visible
    monkeypatch.setattr(disk, "_visible", lambda folder: (list(entries(folder)), file.unlink())[0])
    with pytest.raises(NotFound, match="does not exist"):
        Disk().files(str(file.parent))


def test_a_lone_model_file_changes_with_its_mapping_but_not_with_its_neighbours(tmp_path):
    file = str(models.write(tmp_path / "m.onnx", "model"))
    before = Disk().stamp(file)
    models.write(tmp_path / "other.onnx", "model")
    assert Disk().stamp(file) == before
    models.write(tmp_path / "mapping_config.json", "{}")
    assert Disk().stamp(file) != before
