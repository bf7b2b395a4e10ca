"""Rollouts amid bad luck and restarts, and from a bucket."""

import json
import logging
import shutil
import threading
from pathlib import Path

import pytest

from tensorgate.cli.serve import make_parser, open_stores
from tensorgate.config.rollouts import Promote, Rollback
from tensorgate.errors import ConfigError, FailedPrecondition
from tensorgate.repository import repository
from tensorgate.repository.rollouts import checks, rollout
from tensorgate.repository.rollouts.rollout import judge
from tensorgate.repository.versions import Tally
from tests.support import buckets
from tests.support.pipelines import write_config
from tests.support.rollouts import ask, command, engine_for, good, held, put, python, renamed, short, status
from tests.support.server import eventually, serve


def failing_while(flag, error="RuntimeError", then="pass"):
    """Python code that fails for as long as this file exists."""
    imports = "from tensorgate.errors import Unavailable"
    return python(
        f"{imports}\n    if (flag := pathlib.Path({str(flag)!r})).exists(): {then}; raise {error}('no')"
    )


def until(flag):
    return f"while not pathlib.Path({str(flag)!r}).exists(): time.sleep(0.01)"


def test_one_error_that_does_not_recur_holds_nothing_back(tmp_path):
    put(tmp_path / "m", 1, python("pass"))
    with engine_for(tmp_path / "m", replay="always") as engine:
        ask(engine, 1), ask(engine, 2)
        (tmp_path / "blip").touch()
        put(tmp_path / "m", 2, failing_while(tmp_path / "blip", then="flag.unlink()"))
        assert (engine.reload(), ask(engine, 1)) == ([], (2, 1))


def test_an_outage_of_what_both_versions_need_delays_a_rollout_and_no_more(tmp_path, monkeypatch):
    monkeypatch.setattr(rollout, "RECHECK_S", 0)
    model = failing_while(down := tmp_path / "down", "Unavailable")
    put(tmp_path / "m", 1, model)
    with engine_for(tmp_path / "m", replay="always") as engine:
        ask(engine, 1)
        down.touch()
        put(tmp_path / "m", 2, model)
        engine.reload()
        assert held(engine) == {2: "unchecked"}
        down.unlink()
        engine.repository.sync()
        assert (ask(engine, 1), held(engine)) == ((2, 1), {})


@pytest.mark.parametrize(
    ("limit", "change", "cause"),
    [({"max_drift": 0.1}, "x = x + 5", "drift"), ({"max_slowdown": 2}, "time.sleep(0.1)", "latency")],
)
def test_a_limit_is_not_waived_while_the_old_version_cannot_answer(tmp_path, limit, change, cause):
    put(tmp_path / "m", 1, failing_while(down := tmp_path / "down", "Unavailable"))
    with engine_for(tmp_path / "m", replay="always", **limit) as engine:
        ask(engine, 1)
        down.touch()
        put(tmp_path / "m", 2, python(change))
        engine.reload()
        assert held(engine) == {2: "unchecked"}
        down.unlink()
        engine.reload()
        assert (ask(engine, 1), held(engine)) == ((1, 1), {2: cause})


def test_a_limit_that_cannot_be_applied_is_logged(tmp_path, caplog):
    put(tmp_path / "m", 1, python("pass"))
    with engine_for(tmp_path / "m", max_drift=0.1, shadow=True) as engine, caplog.at_level(logging.WARNING):
        put(tmp_path / "m", 2, python("pass"))
        engine.reload()
        assert "not checked for max_drift or max_slowdown, since its requests may not be" in caplog.text
        assert status(engine)["trial"]["shadow"] is False


def test_a_replay_carries_the_requests_parameters(folder, monkeypatch):
    with engine_for(folder) as engine:
        ask(engine, 1, parameters={"scale": 2})
        seen, make = [], checks.Call
        monkeypatch.setattr(
            checks, "Call", lambda *given, **named: seen.append(named) or make(*given, **named)
        )
        put(folder, 2, good(2))
        engine.reload()
        assert [named.get("parameters") for named in seen] == [{"scale": 2}]


def test_a_shadow_earns_nothing_by_calls_that_both_versions_fail(tmp_path):
    once = f"pathlib.Path({str(tmp_path)!r}, str(x)).touch(exist_ok=x[0] == 0)"
    put(tmp_path / "m", 1, python(once))
    with engine_for(tmp_path / "m", replay="always", shadow=True, promote_after=0) as engine:
        put(tmp_path / "m", 2, python(once))
        engine.reload()
        for x in (1, 2, 3, 0):
            ask(engine, x)
        eventually(lambda: status(engine)["trial"]["answered"])  # the last call, so all have been shadowed
        assert (status(engine)["trial"]["answered"], status(engine)["trial"]["failed"]) == (1, 0)


def test_an_edit_that_cannot_change_a_signature_excuses_no_such_change(folder):
    def configure(seconds):
        return write_config(folder.parent, [], {"m": None}, settings={"m": {"hang_seconds": seconds}})

    with engine_for(configure(60)) as engine:
        ask(engine, 5)
        put(folder, 2, renamed())
        engine.reload()
        configure(600)
        engine.reload()
        assert (held(engine), ask(engine, 5)) == ({2: "signature"}, (1, 1))


def test_a_call_that_names_version_0_is_no_part_of_a_trial(tmp_path):
    put(tmp_path / "m", 0, good(7))
    with engine_for(tmp_path / "m", canary_percent=100) as engine:
        put(tmp_path / "m", 1, good(1))
        engine.reload()
        assert (ask(engine, 0, version=0), ask(engine, 0)) == ((0, 7), (1, 1))


def test_a_trial_that_allows_no_errors_ends_at_the_first():
    assert judge(Tally(answered=10**6, failed=1), 0, 1000) == "roll back"


def test_a_promotion_stands_although_a_higher_version_was_loading(tmp_path):
    folder, loading, go = tmp_path / "m", tmp_path / "loading", tmp_path / "go"
    slow = f"pathlib.Path({str(loading)!r}).touch()\n{until(go)}"
    put(folder, 1, python("pass"))
    with engine_for(folder, canary_percent=100, promote_after=1) as engine:
        put(folder, 2, python("pass"))
        engine.reload()
        put(folder, 3, python("pass") + slow)
        (reload := threading.Thread(target=engine.reload)).start()
        eventually(loading.exists)
        assert ask(engine, 0) == (2, 0)
        go.touch()
        reload.join()
        assert (status(engine)["default"], status(engine)["trial"]["version"]) == (2, 3)


def test_a_promotion_that_came_to_nothing_excuses_no_later_files(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(repository, "SLOW_LOAD_S", 0.05)
    loading, go = tmp_path / "loading", tmp_path / "go"
    with engine_for(folder, settle_seconds=0) as engine:
        ask(engine, 5)
        put(folder, 2, short(2))
        engine.reload()
        put(folder, 3, f"import pathlib, time\npathlib.Path({str(loading)!r}).touch()\n{until(go)}")
        loads = engine.repository.poll()
        eventually(loading.exists)
        put(folder, 2, b"broken")
        with pytest.raises(FailedPrecondition, match="cannot switch"):
            command(engine, Promote(2))
        go.touch()
        eventually(lambda: all(load.done() for load in loads))
        put(folder, 2, short(3))
        engine.reload()
        assert (ask(engine, 5), held(engine)) == ((1, 1), {2: "errors"})


def test_a_version_with_a_stuck_run_is_not_promoted(tmp_path):
    folder, go = tmp_path / "m", tmp_path / "go"
    put(folder, 1, python("pass"))
    config = write_config(tmp_path, [], {"m": None}, settings={"m": {"hang_seconds": 0.1, "nireq": 2}})
    with engine_for(config, canary_percent=100, promote_after=2) as engine:
        put(folder, 2, python(f"if x[0]:\n        {until(go)}"))
        engine.reload()
        (caller := threading.Thread(target=ask, args=(engine, 1))).start()
        try:
            eventually(engine.catalog.entry("m").serving[2].servable.outage)
            assert [ask(engine, 0) for _ in range(3)] == [(2, 0)] * 3
            assert status(engine)["default"] == 1
        finally:
            go.touch()
            caller.join()
        eventually(lambda: ask(engine, 0) and status(engine)["default"] == 2)


def test_a_state_file_of_the_first_release_opens_whole(tmp_path):
    state = shutil.copytree(Path(__file__).with_name("state"), tmp_path / "state")
    stored = (state / "org%2Fm.json").read_bytes()
    for version in range(1, 6):
        put(tmp_path / "m", version, good(version))
    with engine_for(f"org/m={tmp_path / 'm'}", rollout_state=str(state)) as engine:
        shown = {str(each.pop("version")): each for each in status(engine, "org/m")["held"]}
        assert (ask(engine, 0, "org/m"), len(shown), shown) == ((1, 1), 4, json.loads(stored))
    assert (state / "org%2Fm.json").read_bytes() == stored


def test_holds_and_rollbacks_outlast_a_restart_and_a_fresh_copy_of_the_files(folder, tmp_path):
    def restart():
        shutil.copytree(folder, copy := tmp_path / "copy", copy_function=shutil.copy)
        shutil.rmtree(folder)
        copy.rename(folder)
        return engine_for(folder, rollout_state=str(tmp_path))

    with restart() as engine:
        put(folder, 2, good(2))
        engine.reload()
        command(engine, Rollback())
        ask(engine, 5)
        put(folder, 3, short(3))
        engine.reload()
    with restart() as engine:
        engine.reload()
        assert (ask(engine, 5), held(engine)) == ((1, 1), {2: "operator", 3: "errors"})
        command(engine, Promote(2))
    with restart() as engine:
        assert (ask(engine, 5), held(engine)) == ((2, 2), {3: "errors"})
        put(folder, 3, good(3))
        assert (engine.reload(), ask(engine, 5)) == ([], (3, 3))
        command(engine, Rollback())
    for older in "12":
        shutil.rmtree(folder / older)
    with restart() as engine:
        assert ask(engine, 5) == (3, 3)


def test_a_record_that_cannot_be_used_is_reported_and_stops_no_rollback(folder, tmp_path, caplog):
    (state := tmp_path / "state").mkdir()
    (state / "m.json").write_text('{"2": ')
    put(folder, 2, good(2))
    with engine_for(folder, rollout_state=str(state)) as engine:
        assert command(engine, Rollback())["serving"] == [1]
        engine.reload()
        assert caplog.text.count("cannot read") == 1
    with pytest.raises(ConfigError, match="must be a writable folder"):
        open_stores(make_parser().parse_args(["m", "--rollout-state", str(state / "m.json")]))


@pytest.mark.system
def test_versions_in_a_bucket_are_checked_and_rolled_back_for_every_worker_and_for_good(tmp_path):
    def answer(server):
        reply = server.http.post("/v1/models/m:predict", json={"inputs": [5]})
        return reply.json()["outputs"][0]

    def state(server):
        return server.http.get("/v2/rollouts/m").json()

    with buckets.moto() as port:
        store = buckets.S3(port, "models")
        keys = {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy"}
        env = buckets.environment(S3_ENDPOINT=f"127.0.0.1:{port}", TMPDIR=tmp_path, **keys)
        arguments = ("s3://models/m", "--rollout-state", tmp_path / "state")
        store.put("m/1/model.onnx", good(1))
        with serve(*arguments, env=env) as server:
            assert answer(server) == 1
            store.put("m/2/model.onnx", short(2))
            server.wait_for("version 2 is held back")
            store.put("m/3/model.onnx", good(3))
            eventually(lambda: answer(server) == 3)
            assert server.http.post("/v2/rollouts/m/rollback").json()["serving"] == [1]
        with serve(*arguments, "--workers", "2", env=env) as server:
            assert (answer(server), [each["version"] for each in state(server)["held"]]) == (1, [2, 3])
