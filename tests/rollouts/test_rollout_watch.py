"""After a promotion the old copy stands by, and takes over again if the new one fails what it answers."""

import asyncio
import json
import shutil
from contextlib import suppress

import pytest

from tensorgate.config.rollouts import Promote, Rollback
from tensorgate.core import footprint
from tensorgate.core.servable import Call
from tensorgate.core.tasks.prediction import PREDICT, PredictRequest
from tensorgate.errors import DeadlineExceeded, Error, Internal, InvalidArgument, Overloaded
from tensorgate.isolation import recovery
from tensorgate.repository.rollouts.checks import Checker
from tensorgate.repository.rollouts.verdicts import Watch
from tensorgate.repository.versions import Finding, LoadReport, Tally
from tests.support.ovms import ovms
from tests.support.pipelines import node, onnx_text, pipeline, write_config
from tests.support.rollouts import (
    ask,
    command,
    engine_for,
    good,
    held,
    nan_above_3,
    put,
    python,
    renamed,
    short,
    status,
)
from tests.support.server import eventually, serve
from tests.support.settings import command_with
from tests.support.tfserving import tfserving
from tests.support.workers import call, replace, to_each, workers

ALWAYS_WATCHING = command_with("repository.reconciler", SPARE_MEMORY=0)


def promote(engine, folder, model, version=2):
    ask(engine, 0)
    put(folder, version, model)
    assert not engine.reload()
    assert status(engine)["serving"] == [version]


def copies(engine):
    return len(engine.loader.copies)


@pytest.mark.parametrize("version", [2, 1], ids=["new", "in place"])
@pytest.mark.parametrize("model", [short(2), nan_above_3()], ids=["errors", "nan"])
def test_a_version_that_fails_real_calls_is_rolled_back_and_no_client_notices(folder, model, version):
    with engine_for(folder) as engine:
        promote(engine, folder, model, version)
        assert {ask(engine, 5) for _ in range(8)} == {(1, 1)}
        engine.reload()
        assert (ask(engine, 0), held(engine), status(engine)["watch"]) == ((1, 1), {version: "watch"}, None)
        eventually(lambda: copies(engine) == 1)
        assert engine.stats()[0].slots
        assert not any(stats.in_flight for stats in engine.stats())
    with engine_for(folder) as engine:
        assert held(engine) == {version: "watch"}


def test_calls_that_succeed_pass_the_router_by_and_hide_no_later_failure(folder):
    with engine_for(folder, samples=1) as engine:
        promote(engine, folder, short(2))
        assert {ask(engine, 0) for _ in range(600)} == {(2, 2)}
        assert engine.catalog.entry("m").latest.route_after > 0
        assert {ask(engine, 5, began=0.0) for _ in range(5)} == {(1, 1)}
        assert held(engine) == {2: "watch"}


def test_failures_below_the_allowed_rate_condemn_nothing():
    watch = Watch(None, None, 0)
    assert not any(watch.condemns(Tally(answered=199, failed=1), 0.01) for _ in range(1000))
    assert [watch.condemns(Tally(failed=1), 0.01) for _ in range(5)] == [False] * 4 + [True]


def test_a_clients_mistakes_are_its_own_and_count_under_the_new_version(folder):
    with engine_for(folder) as engine:
        promote(engine, folder, good(2))
        for mistake in ({"x": 99}, {"x": 1, "key": "wrong"}) * 10:
            with pytest.raises(InvalidArgument):
                ask(engine, **mistake)
        assert (status(engine)["watch"]["failed"], ask(engine, 0)) == (0, (2, 2))
        assert [sum(stats.outcomes.values()) for stats in engine.stats()] == [1, 21]


@pytest.mark.parametrize("error", [Overloaded, DeadlineExceeded])
def test_overload_and_deadlines_are_neither_replayed_nor_counted(tmp_path, error):
    put(folder := tmp_path / "m", 1, python("pass"))
    with engine_for(folder, replay="always") as engine:
        promote(
            engine, folder, python(f"import tensorgate.errors as e\n    if x[0]: raise e.{error.__name__}()")
        )
        for _ in range(10):
            with pytest.raises(error):
                ask(engine, 1)
        assert status(engine)["watch"]["failed"] == 0


def test_code_that_may_have_side_effects_is_not_watched(tmp_path):
    put(folder := tmp_path / "m", 1, python("pass"))
    with engine_for(folder) as engine:
        promote(engine, folder, python("assert not x[0]"))
        with pytest.raises(Internal):
            ask(engine, 1)
        assert (status(engine)["watch"], copies(engine)) == (None, 1)


def test_a_rollback_also_bars_a_version_whose_check_was_put_off(folder, monkeypatch):
    with engine_for(folder) as engine:
        promote(engine, folder, good(2))
        with monkeypatch.context() as patch:
            patch.setattr(Checker, "check", lambda *_, **__: LoadReport(Finding("unchecked", "no room")))
            put(folder, 3, good(3))
            engine.reload()
        assert held(engine) == {3: "unchecked"}
        command(engine, Rollback(to=1))
        engine.reload()
        assert (ask(engine, 0), held(engine)) == ((1, 1), {2: "operator", 3: "operator"})


def test_a_watched_model_answers_its_other_tasks(tmp_path):
    put(folder := tmp_path / "m", 1, python("pass"))

    async def predict():
        with engine.lease("m", None, Call()) as model:
            return json.loads(await model.run(PREDICT, PredictRequest(b'{"x": [1]}', "application/json")))

    with engine_for(folder, replay="always") as engine:
        promote(engine, folder, python("x = x + 1"))
        assert status(engine)["watch"]
        assert asyncio.run(predict()) == {"y": [2]}


@pytest.mark.system
@pytest.mark.parametrize(("start", "path_flag"), [(ovms, "--model_path"), (tfserving, "--model_base_path")])
def test_the_stand_ins_watch_a_version_unless_its_signature_is_new(folder, start, path_flag):
    def rollout():
        return server.http.get("/v2/rollouts/m").json()

    with start("--model_name=m", f"{path_flag}={folder}", command=ALWAYS_WATCHING) as server:
        put(folder, 2, short(2))
        eventually(lambda: rollout()["serving"] == [2])
        for _ in range(5):
            assert server.http.post("/v1/models/m:predict", json={"inputs": [5]}).json() == {"outputs": [1]}
        assert (rollout()["default"], rollout()["held"][0]["cause"]) == (1, "watch")

        put(folder, 3, renamed())
        eventually(lambda: rollout()["serving"] == [3])
        assert rollout()["watch"] is None


def test_a_pipeline_mixes_no_versions_and_its_failures_count(folder):
    chain = pipeline("p", [node("a", "m", {"x": "request.v"})], {"r": "a.y"})
    with engine_for(write_config(folder.parent, [chain], {"m": None})) as engine:
        promote(engine, folder, short(2))
        for _ in range(5):
            with pytest.raises(Error):
                ask(engine, 5, "p", key="v")
        assert ask(engine, 5, "p", key="v")[1] == 1


def test_a_version_is_watched_after_its_trial_but_not_if_the_operator_overrode_its_checks(folder):
    with engine_for(folder, canary_percent=100, promote_after=1) as engine:
        put(folder, 2, good(2))
        engine.reload()
        ask(engine, 5), ask(engine, 5)
        assert status(engine)["watch"]["previous"] == 1
        put(folder, 3, short(3))
        engine.reload()
        assert command(engine, Promote(3))["watch"] is None


@pytest.mark.parametrize("end", ["time", "deletion", "memory", "rollback"])
def test_the_old_copy_goes_when_the_watch_ends(folder, monkeypatch, end):
    with engine_for(folder, watch_seconds=0.5 if end == "time" else 1e5) as engine:
        promote(engine, folder, good(2))
        if end == "deletion":
            shutil.rmtree(folder / "1")
            engine.reload()
        elif end == "memory":
            monkeypatch.setattr(footprint, "available_bytes", lambda: 0)
        elif end == "rollback":
            assert (command(engine, Rollback())["serving"], engine.stats()[0].loads) == ([1], 1)
        eventually(lambda: (copies(engine), status(engine)["watch"]) == (1, None))


@pytest.mark.system
@pytest.mark.parametrize("deadly_to_both", [False, True])
def test_a_crash_counts_only_if_the_old_version_survives_the_request(tmp_path, monkeypatch, deadly_to_both):
    monkeypatch.setattr(recovery, "MAX_DELAY_S", 0)  # a dozen such delays come near the test's time limit
    crashing = python("import os\n    if x[0] == 9: os._exit(1)")
    put(folder := tmp_path / "m", 1, crashing if deadly_to_both else python("pass"))
    config = write_config(tmp_path, [], {"m": None}, settings={"m": {"isolation": "process"}})

    def send(x):
        with suppress(Error):
            return ask(engine, x)

    with engine_for(config, replay="always") as engine:
        promote(engine, folder, crashing)
        if deadly_to_both:
            for _ in range(2):
                assert [send(9) for _ in range(6)] == [None] * 6
                eventually(lambda: send(1) == (2, 1))
            assert (status(engine)["watch"]["failed"], held(engine)) == (0, {})
        else:
            eventually(lambda: send(9) and held(engine) == {2: "watch"})


@pytest.mark.system
def test_workers_keep_watch_together_and_the_old_copy_keeps_no_new_worker_out(folder):
    def state():
        return server.http.get("/v2/rollouts/m").json()

    with serve(folder, "--workers", 2, command=ALWAYS_WATCHING) as server:
        put(folder, 2, short(2))
        eventually(lambda: state()["watch"])
        with to_each(server) as clients:
            eventually(lambda: [call(client, "m", 0, shape=(1,)) for client in clients] == [2, 2])
            assert [call(client, "m", 5, shape=(1,)) for client in clients * 3] == [1] * 6
        eventually(lambda: state()["serving"] == [1])
        put(folder, 1, good(7))
        eventually(lambda: state()["watch"])
        server.http.close()
        replace(server, workers(server)[0])


@pytest.mark.system
def test_a_request_that_kills_both_versions_rolls_nothing_back(tmp_path):
    def predict(x):
        return server.http.post("/v1/models/m:predict", json={"inputs": [x]})

    def state():
        return server.http.get("/v2/rollouts/m").json()

    divide = onnx_text(f"(int32[n] x) => (int32[n] y) <int32 k = {{{-(2**31)}}}> {{ y = Div(k, x) }}")
    put(tmp_path / "m", 1, divide)
    with serve(tmp_path / "m", command=ALWAYS_WATCHING) as server:
        put(tmp_path / "m", 2, divide)
        eventually(lambda: state()["watch"])
        for _ in range(6):
            assert (predict(-1).status_code, predict(2).json()) == (400, {"outputs": [-(2**30)]})
        assert (state()["serving"], state()["watch"]["failed"]) == ([2], 0)
