"""A new version settles, and is replayed on recent requests, before it takes traffic."""

import shutil
import time

import numpy as np
import pytest

from tensorgate.config.rollouts import Label, Promote, Rollback
from tensorgate.errors import FailedPrecondition, InvalidArgument, Unavailable
from tests.support.pipelines import write_config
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


def test_a_poll_loads_only_files_that_have_stopped_changing(folder):
    with engine_for(folder) as engine:
        for value in (7, 2):
            put(folder, 2, good(value))
            engine.repository.sync()
            assert (ask(engine, 0), status(engine)["settling"]) == ((1, 1), [2])
        engine.repository.sync()
        assert ask(engine, 0) == (2, 2)


def test_neither_the_start_nor_a_reload_waits_for_files_to_settle(folder):
    with engine_for(folder, settle_seconds=1e5) as engine:
        put(folder, 2, good(2))
        for _ in range(3):
            engine.repository.sync()
            assert ask(engine, 0) == (1, 1)
        assert not engine.reload()
        assert ask(engine, 0) == (2, 2)


@pytest.mark.parametrize("version", [2, 1], ids=["new", "in place"])
@pytest.mark.parametrize(
    ("model", "settings", "cause"),
    [
        (short(2), {}, "errors"),
        (nan_above_3(), {}, "nan"),
        (renamed(), {}, "signature"),
        (good(1.5), {"max_drift": 0.4}, "drift"),
    ],
    ids=["errors", "nan", "signature", "drift"],
)
def test_a_bad_version_is_held_back_until_its_files_are_mended(folder, version, model, settings, cause):
    with engine_for(folder, **settings) as engine:
        ask(engine, 0), ask(engine, 5)
        put(folder, version, model)
        [problem] = engine.reload()
        engine.repository.sync()
        assert "held back" in str(problem)
        assert (ask(engine, 5), held(engine)) == ((1, 1), {version: cause})
        put(folder, version, good(1.25))
        assert not engine.reload()
        assert (ask(engine, 5), held(engine)) == ((version, 1.25), {})


def test_a_version_that_was_held_back_is_no_fallback(folder):
    with engine_for(folder) as engine:
        ask(engine, 5)
        put(folder, 2, short(2))
        engine.reload()
        with pytest.raises(Unavailable, match="does not serve version 2"):
            ask(engine, 0, version=2)
        put(folder, 3, good(3))
        assert not engine.reload()
        reasons = {each.version: str(each.error)[:9] for each in engine.catalog.statuses("m") if each.error}
        assert reasons == {2: "held back"}
        shutil.rmtree(folder / "3")
        engine.reload()
        assert ask(engine, 5) == (1, 1)


def test_a_hold_outlasts_the_sample_behind_it_and_yields_to_a_new_limit(folder):
    def configure(max_drift):
        settings = {"m": {"rollout": {"samples": 1, "max_drift": max_drift}}}
        return write_config(folder.parent, [], {"m": None}, settings=settings)

    with engine_for(configure(0.5)) as engine:
        ask(engine, 5)
        put(folder, 2, good(2))
        put(folder, 3, short(1))
        engine.reload()
        ask(engine, 0, began=time.monotonic() + 60)  # late enough to be sampled
        engine.reload()
        assert held(engine) == {2: "drift", 3: "errors"}
        configure(1.5)
        engine.reload()
        assert (ask(engine, 5), held(engine)) == ((2, 2), {3: "errors"})


def test_what_the_serving_version_gets_wrong_too_holds_nothing_back(folder):
    put(folder, 1, nan_above_3())
    with engine_for(folder) as engine:
        assert np.isnan(ask(engine, 5)[1])
        with pytest.raises(InvalidArgument):
            ask(engine, 5, key="wrong")
        put(folder, 2, nan_above_3())
        assert not engine.reload()
        assert ask(engine, 3) == (2, 0)


def test_a_sample_is_a_copy(folder):
    with engine_for(folder) as engine:
        ask(engine, reused := np.float32([5]))
        reused[0] = 0
        put(folder, 2, short(2))
        engine.reload()
        assert held(engine) == {2: "errors"}


@pytest.mark.parametrize("settings", [{"samples": 0}, {"replay": "never"}, {"sample_bytes": 1}])
def test_sampling_can_be_turned_off(folder, settings):
    with engine_for(folder, **settings) as engine:
        ask(engine, 5)
        assert status(engine)["samples"] == 0


@pytest.mark.parametrize("way", ["setting", "promote"])
def test_a_signature_can_be_changed_on_purpose(folder, way):
    with engine_for(folder, allow_signature_change=way == "setting", canary_percent=10) as engine:
        ask(engine, 5)
        put(folder, 2, renamed())
        if problems := engine.reload():
            assert "input 'x' is gone; if that is meant, run: tensorgate rollout promote m 2" in str(
                problems[0]
            )
            command(engine, Promote())
        assert bool(problems) == (way == "promote")
        assert ask(engine, 4, key="z") == (2, 4)
        put(folder, 3, renamed())
        assert not engine.reload()  # the old clients' requests no longer count


@pytest.mark.parametrize(("replay", "runs"), [("auto", 1), ("always", 2)])
def test_python_code_is_replayed_only_if_the_operator_says_so(tmp_path, replay, runs):
    model = python(f"with open({str(tmp_path / 'runs')!r}, 'a') as file: file.write('.')")
    put(tmp_path / "m", 1, model)
    with engine_for(tmp_path / "m", replay=replay) as engine:
        ask(engine, 1)
        put(tmp_path / "m", 2, model)
        assert not engine.reload()
        assert len((tmp_path / "runs").read_text()) == runs


def test_a_slow_version_is_held_back(tmp_path):
    put(tmp_path / "m", 1, python("pass"))
    with engine_for(tmp_path / "m", replay="always", max_slowdown=2) as engine:
        ask(engine, 1)
        put(tmp_path / "m", 2, python("time.sleep(0.1)"))
        engine.reload()
        assert held(engine) == {2: "latency"}


def test_a_version_that_hangs_is_held_back(tmp_path):
    folder, gate = tmp_path / "m", tmp_path / "gate"
    put(folder, 1, python("pass"))
    with engine_for(write_config(tmp_path, [], {"m": None}), replay="always") as engine:
        ask(engine, 1)
        # Only now, so that the copy which it is compared with has all the time it needs.
        write_config(tmp_path, [], {"m": None}, settings={"m": {"hang_seconds": 0.3}})
        put(folder, 2, python(f"while not pathlib.Path({str(gate)!r}).exists(): time.sleep(0.01)"))
        [problem] = [each for each in engine.reload() if "version 2:" in str(each)]
        gate.touch()
        assert "fails with DEADLINE_EXCEEDED" in str(problem)


def test_replays_count_in_no_request_metric(folder):
    with engine_for(folder, max_drift=5) as engine:
        for x in range(3):
            ask(engine, x)
        put(folder, 2, good(2))
        assert not engine.reload()
        counts = [(sum(s.outcomes.values()), s.batch_rows.count, s.in_flight) for s in engine.stats()]
        assert counts == [(3, 3, 0), (0, 0, 0)]


def test_a_rollback_outlasts_polls_reloads_and_new_files_but_not_a_newer_version(folder):
    with engine_for(folder) as engine:
        put(folder, 2, good(2))
        put(folder, 3, good(3))
        engine.reload()
        for _ in range(2):
            assert command(engine, Rollback(1))["serving"] == [1]
        put(folder, 3, good(3.5))
        for look in (engine.repository.sync, engine.repository.sync, engine.reload):
            look()
            assert ask(engine, 0) == (1, 1)
        put(folder, 4, good(4))
        engine.reload()
        assert ask(engine, 0) == (4, 4)
        assert command(engine, Rollback())["default"] == 1
        assert command(engine, Promote(3))["serving"] == [3]


def test_a_rollback_to_a_version_that_no_longer_loads_changes_nothing(folder):
    with engine_for(folder) as engine:
        put(folder, 2, good(2))
        engine.reload()
        put(folder, 1, b"broken")
        with pytest.raises(FailedPrecondition, match=r"cannot switch to version 1: .*cannot load"):
            command(engine, Rollback())
        assert (ask(engine, 0), held(engine), engine.reload()) == ((2, 2), {}, [])


def test_a_label_keeps_its_version_loaded(folder):
    with engine_for(folder) as engine:
        command(engine, Label("stable", 1))
        put(folder, 2, good(2))
        engine.reload()
        assert (ask(engine, 0), ask(engine, 0, version="stable")) == ((2, 2), (1, 1))
        assert command(engine, Label("stable", None))["serving"] == [2]
