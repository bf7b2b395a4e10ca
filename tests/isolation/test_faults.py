import json
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import psutil
import pytest
from tritonclient.utils import InferenceServerException

from tests.support import models
from tests.support.handlers import handler, streamed, text
from tests.support.server import eventually, infer, run, serve

FRAGILE = """
    import resource
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    def predict(do: str) -> int:
        if do == "exit": os._exit(7)
        if do == "segfault": ctypes.string_at(0)
        if do == "sleep": time.sleep(1000)
        if do == "freeze": print("freezing"); ctypes.PyDLL(None).sleep(1000)
        if do == "fork": os.fork() and os._exit(8); time.sleep(1000)
        if do == "telemetry":
            return os.environ["ORT_DISABLE_TELEMETRY"] == "1" and not sys.modules["openvino_telemetry"]
        if do.startswith("/"):
            print("waiting")
            while not Path(do).exists(): time.sleep(0.01)
        return os.getpid()
"""
DYING = """
    def predict(gate: str) -> Iterator[int]:
        yield 1
        while not Path(gate).exists(): time.sleep(0.01)
        os._exit(1)
"""


def ask(server, do="", model="fragile"):
    with server.client() as client:
        return int(infer(client, model, {"do": text(do)}).as_numpy("output")[0])


def pid_once_back(server, model="fragile"):
    def attempt():
        with suppress(InferenceServerException):
            return ask(server, model=model)

    return eventually(attempt)


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def link(node, item):
    return {"node_name": node, "data_item": item}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("isolated")
    handler(root / "fragile.py", FRAGILE)
    handler(root / "dying.py", DYING)
    models.write(root / "add/1/model.onnx", models.add())
    isolated = {"isolation": "process"}
    entries = [
        {"name": "fragile", "base_path": "fragile.py", "hang_seconds": 2},
        {"name": "frozen", "base_path": "fragile.py", "hang_seconds": 2, **isolated},
        {"name": "dying", "base_path": "dying.py"},
        {"name": "add", "base_path": "add"},
        {"name": "add_apart", "base_path": "add", **isolated},
    ]
    nodes = [
        {
            "name": model,
            "type": "DL model",
            "model_name": model,
            "inputs": [{"x": source}],
            "outputs": [{"data_item": "y", "alias": "y"}],
        }
        for model, source in [("add", link("request", "x")), ("add_apart", link("add", "y"))]
    ]
    chain = {"name": "chain", "inputs": ["x"], "nodes": nodes, "outputs": [{"y": link("add_apart", "y")}]}
    config = {
        "model_config_list": [{"config": entry} for entry in entries],
        "pipeline_config_list": [chain | isolated],
    }
    with serve(models.write(root / "config.json", json.dumps(config))) as server:
        yield server


@pytest.mark.parametrize("columns", [3, 500_000])
def test_isolated_models_and_pipelines_answer_as_others_do(server, client, columns):
    x = np.arange(2 * columns, dtype=np.float32).reshape(2, -1)
    assert "model 'chain' is running in process" in server.output
    for model, added in [("add_apart", 1), ("chain", 2)]:
        np.testing.assert_array_equal(infer(client, model, {"x": x}).as_numpy("y"), x + added)


def test_telemetry_is_off_in_the_child(server):
    assert ask(server, "telemetry") == 1


@pytest.mark.parametrize(
    ("model", "do", "fate"),
    [
        ("fragile", "exit", "exited with code 7"),
        ("fragile", "segfault", "died of signal 11"),
        ("fragile", "sleep", "spent over 2 s on one run"),
        ("frozen", "freeze", "(spent over|gave no sign of life for) 2 s"),
        ("frozen", "fork", "exited with code 8"),
    ],
)
def test_a_fault_fails_only_its_own_model_which_then_restarts(server, model, do, fate):
    before, lines = pid_once_back(server, model), len(server.lines)
    with pytest.raises(InferenceServerException, match=f"UNAVAILABLE.*{fate}"):
        ask(server, do, model)
    with server.client() as client:
        assert infer(client, "chain", {"x": np.float32([[1]])}).as_numpy("y") == 3
    server.wait_for(f"ERROR.*{model}.*{fate}.*restarting", lines)
    if "exited" not in fate:
        server.wait_for(r'fragile\.py", line \d+ in predict', lines)
    assert pid_once_back(server, model) != before
    eventually(lambda: gone(before))


@pytest.mark.parametrize("do", ["segfault", "freeze"])
def test_the_stacks_of_a_lost_process_are_one_record_of_the_log(tmp_path, do):
    file = handler(tmp_path / "fragile.py", FRAGILE.replace('print("freezing"); ', ""))
    hang = ["--hang-seconds", 1] if do == "freeze" else []
    with serve(file, "--log-format", "json", *hang) as server, pytest.raises(InferenceServerException):
        ask(server, do)
    messages = [json.loads(line)["message"] for line in server.lines]
    assert sum(bool(re.search(r'fragile\.py", line \d+ in predict', each)) for each in messages) == 1


def test_a_crash_ends_an_open_stream_with_an_error(server, tmp_path):
    with streamed(server, "dying", {"gate": text(str(tmp_path / "gate"))}) as answer:
        assert answer().as_numpy("output")[0] == 1
        (tmp_path / "gate").touch()
        assert "exited with code 1" in str(answer())


def test_a_child_that_dies_while_loading_fails_the_load(tmp_path):
    result = run("serve", handler(tmp_path / "m.py", "os._exit(5)"), "--port", 0, "--isolation", "process")
    assert result.returncode == 1
    assert "exited with code 5 while loading" in result.stderr


def test_a_failed_restart_is_tried_again_and_the_model_is_not_ready_meanwhile(tmp_path):
    guard = f"    assert not Path({str(tmp_path / 'broken')!r}).exists()"
    with serve(handler(tmp_path / "fragile.py", FRAGILE + guard), "--isolation", "process") as server:
        (tmp_path / "broken").touch()
        os.kill(ask(server), signal.SIGKILL)
        server.wait_for("could not be restarted.*AssertionError; restarting it in 0.5 s")
        with pytest.raises(InferenceServerException, match="UNAVAILABLE"):
            ask(server)
        assert server.http.get("/v2/models/fragile/ready").status_code == 503
        [row] = server.http.post("/v2/repository/index").json()
        assert row["state"] == "UNAVAILABLE"
        assert "died of signal 9" in row["reason"]
        (tmp_path / "broken").unlink()
        assert pid_once_back(server)
        assert server.http.get("/v2/models/fragile/ready").status_code == 200


def test_even_a_frozen_child_dies_with_a_killed_server(tmp_path):
    file = handler(tmp_path / "fragile.py", FRAGILE)
    with serve(file, "--isolation", "process") as server, ThreadPoolExecutor() as pool:
        child = ask(server)
        pool.submit(ask, server, "freeze")
        server.wait_for("freezing")
        server.process.kill()
        eventually(lambda: gone(child))


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_every_process_still_drains(tmp_path, how):
    file = handler(tmp_path / "fragile.py", FRAGILE)
    with serve(file, "--isolation", "process") as server, ThreadPoolExecutor() as pool:
        child = ask(server)
        answer = pool.submit(ask, server, str(tmp_path / "gate"))
        server.wait_for("waiting")
        for pid in (child, server.process.pid):
            os.kill(pid, how)
        server.wait_for("stopping")
        (tmp_path / "gate").touch()
        assert answer.result() == child
        assert server.process.wait(60) == 0
    assert gone(child)
    assert not re.search("ERROR|Traceback", server.output)
