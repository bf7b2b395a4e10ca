"""Nothing about one name waits for another, and a name that has gone is forgotten."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest

from tensorgate.config.rollouts import Promote, Rollback
from tensorgate.config.specs import ModelSpec
from tensorgate.engine import ServerCore
from tensorgate.repository import repository
from tests.support.models import add, write
from tests.support.rollouts import ask, command, engine_for, gated, good, put, status
from tests.support.server import eventually, serve
from tests.support.settings import command_with
from tests.support.workers import call, to_each, workers

BOTH = pytest.mark.parametrize("flags", [(), ("--workers", 2)], ids=["alone", "workers"])


@pytest.mark.system
@BOTH
@pytest.mark.parametrize("slow_call", ["/v2/repository/models/slow/load", "/v1/config/reload"])
def test_every_admin_call_returns_while_another_models_load_never_ends(tmp_path, flags, slow_call):
    def post(path):
        reply = server.http.post(path)
        assert reply.is_success, reply.text
        return call(server.http, "m", 0)

    for version in (1, 2):
        write(tmp_path / f"models/m/{version}/model.onnx", add(version))
    with serve(tmp_path / "models", "--poll-seconds", 0, *flags) as server, ThreadPoolExecutor() as pool:
        try:
            put(tmp_path / "models/slow", 1, gated(tmp_path))
            slow = pool.submit(server.http.post, slow_call)
            eventually((tmp_path / "begun").exists)
            assert post("/v2/rollouts/m/rollback") == 1
            assert post("/v2/rollouts/m/promote") == 2
            assert post("/v2/repository/models/m/unload") == 404
            assert post("/v2/repository/models/m/load") == 2
            write(tmp_path / "models/m/3/model.onnx", add(3))
            assert post("/v1/config/reload") == 3
            assert not slow.done()
        finally:
            (tmp_path / "go").touch()
        assert slow.result().is_success
        assert server.http.get("/v2/models/slow/ready").is_success


def test_a_model_is_rolled_back_and_unloaded_while_its_own_next_version_loads(tmp_path):
    for version in (1, 2):
        put(tmp_path / "m", version, good(version))
    with engine_for(tmp_path / "m") as engine, ThreadPoolExecutor() as pool:
        put(tmp_path / "m", 3, gated(tmp_path))
        reloading = pool.submit(engine.reload)
        try:
            eventually((tmp_path / "begun").exists)
            assert command(engine, Rollback())["serving"] == [1]
            assert command(engine, Promote(2))["serving"] == [2]
            engine.repository.unload("m")
            assert status(engine)["serving"] == []
        finally:
            (tmp_path / "go").touch()
        reloading.result()
        assert status(engine)["serving"] == []


def test_loads_that_are_stuck_do_not_use_up_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(repository, "SLOW_LOAD_S", 0.01)
    monkeypatch.setattr(repository, "STUCK_LOAD_S", 0.2)
    put(tmp_path / "models/m", 1, good(1))
    with ServerCore(tmp_path / "models", poll_seconds=0) as engine, ThreadPoolExecutor() as pool:
        try:
            for number in range(repository.MAX_SLOW_LOADS + 1):
                put(tmp_path / f"models/a{number}", 1, gated(tmp_path))
            put(tmp_path / "models/z", 1, good(7))
            pool.submit(engine.repository.sync)  # a poll would not wait for a listing of over 10 ms
            eventually(lambda: engine.catalog.find("z", None))
        finally:
            (tmp_path / "go").touch()
        assert ask(engine, 0, "z") == (1, 7)


def test_a_source_that_does_not_answer_holds_up_no_other(tmp_path, monkeypatch):
    class Stalling:
        def specs(self):
            answers.wait()
            return [ModelSpec(name="far", location=str(tmp_path / "m/1"))]

    monkeypatch.setattr(repository, "SLOW_LOAD_S", 0.01)
    (answers := threading.Event()).set()
    put(tmp_path / "m", 1, good(1))
    with ServerCore(Stalling(), tmp_path / "m", poll_seconds=0) as engine, ThreadPoolExecutor() as pool:
        answers.clear()
        try:
            put(tmp_path / "m", 2, good(2))
            reloading = pool.submit(engine.reload)
            eventually(lambda: ask(engine, 0) == (2, 2))
            put(tmp_path / "m", 3, good(3))
            engine.repository.load("m")
            assert (ask(engine, 0), ask(engine, 0, "far"), reloading.done()) == ((3, 3), (1, 1), False)
        finally:
            answers.set()


@pytest.mark.system
@BOTH
def test_a_removed_name_is_forgotten_everywhere_and_an_unloaded_one_is_not(tmp_path, flags):
    def pages(client):
        shown = ("/metrics", "/v1/config", "/v2/rollouts", "/ui/api/servables")
        return "".join(client.get(path).text for path in shown) + client.post("/v2/repository/index").text

    for name in ("fleeting", "resting"):
        write(tmp_path / f"{name}/1/model.onnx", add())
    with serve(tmp_path, *flags, command=command_with("repository.repository", FORGET_AFTER_S=0.5)) as server:
        assert [call(server.http, name, 1) for name in ("fleeting", "resting")] == [2, 2]
        assert server.http.post("/v2/repository/models/resting/unload").is_success
        shutil.rmtree(tmp_path / "fleeting")
        with to_each(server) if workers(server) else nullcontext([server.http]) as clients:
            eventually(lambda: not any("fleeting" in pages(client) for client in clients))
            assert all('model="resting"' in pages(client) for client in clients)
            write(tmp_path / "fleeting/1/model.onnx", add(5))
            eventually(lambda: [call(client, "fleeting", 1) for client in clients] == [6] * len(clients))
