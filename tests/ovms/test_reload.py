"""A running server follows its config file, and no request notices."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tests.support import models
from tests.support.ovms import ADD_TWICE, ovms, write_config
from tests.support.server import eventually, infer, serve

ONE = {"name": "m", "base_path": "one"}
TWO = {"name": "m", "base_path": "two"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reload")
    models.write(folder / "one/1/model.onnx", models.add(1))
    models.write(folder / "two/1/model.onnx", models.add(2))
    models.write(folder / "broken/1/model.onnx", "not a model")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    """It never polls, so only the calls under test change it."""
    file = write_config(folder / "config.json")
    with ovms("--config_path", file, "--file_system_poll_wait_seconds", 0) as running:
        assert running.http.get("/v1/config").json() == {}
        yield running


@pytest.fixture
def apply(server, folder):
    def reload(*entries, **sections):
        write_config(folder / "config.json", *entries, **sections)
        return server.http.post("/v1/config/reload")

    assert reload(ONE).status_code == 200
    return reload


def added(server, name="m"):
    """What the model adds, or None if it does not answer."""
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, 1], "data": [0]}
    reply = server.http.post(f"/v2/models/{name}/infer", json={"inputs": [tensor]})
    return reply.json()["outputs"][0]["data"][0] if reply.is_success else None


def states(server, name):
    versions = server.http.get("/v1/config").json()[name]["model_version_status"]
    return [(each["version"], each["state"], each["status"]["error_code"]) for each in versions]


def test_a_reload_answers_with_the_state_of_every_version(server, apply):
    ok = {"error_code": "OK", "error_message": "OK"}
    reply = apply(TWO)
    assert reply.json()["m"] == {
        "model_version_status": [{"version": "1", "state": "AVAILABLE", "status": ok}]
    }
    assert reply.json() == server.http.get("/v1/config").json()
    assert added(server) == 2


def test_a_removed_model_stays_listed_and_can_return(server, apply):
    apply()
    assert (states(server, "m"), added(server)) == ([("1", "END", "OK")], None)
    apply(ONE)
    assert added(server) == 1


@pytest.mark.parametrize(
    "entry",
    [
        {"name": "m", "base_pth": "two"},
        {"nme": "m", "base_path": "two"},
        TWO | {"nireq": "two"},
        TWO | {"layout": "XY"},
        TWO | {"shape": {"absent": "(1,1)"}},
        TWO | {"plugin_config": {"NO_SUCH_PROPERTY": 1}},
        TWO | {"target_device": "ABACUS"},
        TWO | {"base_path": "absent"},
        TWO | {"base_path": "broken"},
    ],
    ids=str,
)
def test_a_bad_edit_is_reported_and_changes_nothing(server, apply, entry):
    reply = apply(entry)
    assert reply.status_code == 412
    assert reply.json()["error"]
    assert (states(server, "m"), added(server)) == ([("1", "AVAILABLE", "OK")], 1)


def test_a_missing_or_half_written_file_changes_nothing(server, apply, folder):
    file = folder / "config.json"
    for spoil in (lambda: file.write_text('{"model_config_list": ['), file.unlink):
        spoil()
        assert server.http.post("/v1/config/reload").status_code == 412
        assert added(server) == 1


def test_the_good_parts_of_an_edit_are_applied(server, apply):
    reply = apply({"name": "bad", "base_path": "broken"}, {"name": "lost", "base_path": "absent"}, TWO)
    assert "and 1 more" in reply.json()["error"]
    assert (states(server, "bad"), states(server, "lost")) == ([("1", "LOADING", "UNKNOWN")], [])
    assert added(server) == 2


def test_a_name_may_change_its_kind(server, apply):
    apply(TWO, ONE | {"name": "twice"})
    assert added(server, "twice") == 1
    assert apply(TWO, pipeline_config_list=[ADD_TWICE]).status_code == 200
    assert added(server, "twice") == 4


def test_a_python_model_is_not_sent_to_openvino(server, apply, folder):
    script = """
from numpy import float32
from numpy.typing import NDArray

def predict(x: NDArray[float32]) -> NDArray[float32]:
    return x + 5
"""
    models.write(folder / "script/1/model.py", script)
    assert (reply := apply({"name": "m", "base_path": "script"})).status_code == 200, reply.text
    assert added(server) == 5


def test_load_and_unload_go_by_name_only(server, apply, folder, client):
    client.unload_model("m")
    assert added(server) is None
    write_config(folder / "config.json", TWO)
    client.load_model("m")
    assert added(server) == 2
    with pytest.raises(InferenceServerException, match="no source offers"):
        client.load_model("one")  # a folder beside the file, but not listed in it
    with pytest.raises(InferenceServerException):
        client.load_model("m", config="{}", files={"file:1/model.onnx": models.add(3)})
    assert added(server) == 2


def test_polling_follows_the_links_that_kubernetes_swaps(tmp_path):
    def mount(generation, *entries):
        """As the kubelet updates a ConfigMap: a new folder, one rename, and the old folder removed."""
        write_config(tmp_path / f"..{generation}/config.json", *entries)
        (tmp_path / "..data_tmp").symlink_to(f"..{generation}")
        (tmp_path / "..data_tmp").replace(tmp_path / "..data")
        shutil.rmtree(tmp_path / f"..{generation - 1}", ignore_errors=True)

    for amount, name in enumerate(("one", "two", "three"), 1):
        models.write(tmp_path / f"{name}/1/model.onnx", models.add(amount))
    (tmp_path / "config.json").symlink_to("..data/config.json")
    (tmp_path / "current").symlink_to("two")
    mount(1, ONE)
    with serve(tmp_path / "config.json") as server:
        assert added(server) == 1
        mount(2, {"name": "m", "base_path": "current"})
        eventually(lambda: added(server) == 2)

        (tmp_path / "next").symlink_to("three")
        (tmp_path / "next").replace(tmp_path / "current")
        eventually(lambda: added(server) == 3)

        mount(3, ONE | {"nireq": -1})
        server.wait_for(r"ERROR .*line 7, at model_config_list\[0\].config.nireq")
        assert added(server) == 3
        models.write(tmp_path / "three/2/model.onnx", models.add(4))  # versions are still followed
        eventually(lambda: added(server) == 4)


@pytest.mark.system
def test_a_hundred_reloads_under_load_fail_no_request(server, apply, folder):
    for version in (1, 2):
        models.write(folder / f"versions/{version}/model.onnx", models.add(1))
    models.write(folder / "picture/1/model.onnx", models.add(1, ("n", 3, 2, 2)))
    models.write(folder / "mapped/1/model.onnx", models.add(1))
    models.write(folder / "mapped/1/mapping_config.json", '{"inputs": {"x": "in"}}')

    def entries(turn):
        """Each turn changes one of the five."""
        odd = [(turn + offset) // 5 % 2 for offset in range(5)]
        settings = {
            "versions": {"model_version_policy": {"specific": {"versions": [1 + odd[0]]}}},
            "picture": {"layout": "NHWC:NCHW", "mean": "1", "scale": "2", "batch_size": f"1:{4 + odd[1]}"},
            "mapped": {"shape": {"in": "(-1,2)"}, "plugin_config": {"NUM_STREAMS": 1 + odd[2]}},
            "one": {"shape": "auto", "nireq": 1 + odd[3]},
            "two": {"runtime": "onnxruntime", "batching": {"max_size": 4 + odd[4]}},
        }
        return [{"name": name, "base_path": name, **keys} for name, keys in settings.items()]

    row = np.float32([[5, 7]])
    picture = np.arange(12, dtype=np.float32).reshape(1, 2, 2, 3)
    calls = [
        ("versions", {"x": row}, row + 1),
        ("picture", {"x": picture}, (picture.transpose(0, 3, 1, 2) - 1) / 2 + 1),
        ("mapped", {"in": row}, row + 1),
        ("one", {"x": row}, row + 1),
        ("two", {"x": row}, row + 2),
    ]
    done = threading.Event()

    def keep_calling(transport):
        with server.client(transport) as client:
            count = 0
            while not done.is_set():
                name, inputs, expected = calls[count % len(calls)]
                np.testing.assert_array_equal(infer(client, name, inputs).as_numpy("y"), expected)
                count += 1
        return count

    assert apply(*entries(0)).status_code == 200
    before = len(server.lines)
    with ThreadPoolExecutor() as pool:
        callers = [pool.submit(keep_calling, transport) for transport in ("http", "grpc", "grpc-port")]
        try:
            for turn in range(1, 101):
                assert (reply := apply(*entries(turn))).status_code == 200, reply.text
        finally:
            done.set()
    assert min(caller.result() for caller in callers) > len(calls)
    eventually(lambda: sum(" loaded in " in line for line in server.lines[before:]) >= 100)
