"""Canaries and shadows."""

import shutil
from collections import Counter
from contextlib import suppress

import numpy as np
import pytest

from tensorgate.config.rollouts import Promote, Rollback, RolloutSettings, Steer
from tensorgate.config.specs import ModelSpec
from tensorgate.core.scheduling.settings import SequenceLimits
from tensorgate.core.servable import SequenceStep
from tensorgate.engine import ServerCore
from tensorgate.errors import Error, FailedPrecondition, Internal, InvalidArgument
from tests.support.pipelines import node, pipeline, write_config
from tests.support.rollouts import (
    ask,
    command,
    engine_for,
    good,
    held,
    nan_above_3,
    put,
    python,
    short,
    status,
)
from tests.support.server import eventually


def begin(engine, folder, model, version=2):
    put(folder, version, model)
    assert not engine.reload()
    assert trial(engine)["version"] == version


def trial(engine):
    return status(engine)["trial"]


def serving(engine):
    return status(engine)["serving"]


def test_a_canary_gets_its_share_and_is_promoted_when_it_has_done_well(folder):
    with engine_for(folder, canary_percent=25, promote_after=200) as engine:
        begin(engine, folder, good(2))
        answers = Counter(ask(engine, 0) for _ in range(400))
        assert answers.keys() == {(1, 1), (2, 2)}
        assert 50 < answers[2, 2] < 150
        assert {ask(engine, 0, version=1) for _ in range(30)} == {(1, 1)}
        assert [sum(stats.outcomes.values()) for stats in engine.stats()] == [
            answers[1, 1] + 30,
            answers[2, 2],
        ]
        command(engine, Steer(100))
        assert {ask(engine, 0) for _ in range(200)} == {(2, 2)}
        eventually(lambda: serving(engine) == [2])
        assert not any(stats.in_flight for stats in engine.stats())


@pytest.mark.parametrize("model", [short(2), nan_above_3()], ids=["errors", "nan"])
def test_a_failing_canary_is_rolled_back_and_no_client_notices(folder, model):
    with engine_for(folder, canary_percent=100) as engine:
        begin(engine, folder, model)
        assert {ask(engine, 5) for _ in range(8)} == {(1, 1)}
        eventually(lambda: serving(engine) == [1])
        engine.reload()
        assert (serving(engine), held(engine)) == ([1], {2: "trial"})
        begin(engine, folder, good(2))


def test_a_clients_own_mistakes_do_not_count(folder):
    with engine_for(folder, canary_percent=100) as engine:
        begin(engine, folder, good(2))
        for mistake in ({"x": 99}, {"x": 1, "key": "wrong"}, {"x": 1, "deadline": 0.0}) * 10:
            with pytest.raises(Error):
                ask(engine, **mistake)
        assert (trial(engine)["failed"], trial(engine)["doubtful"], ask(engine, 0)) == (0, 0, (2, 2))


def test_code_that_is_never_replayed_is_judged_by_its_share_of_faults(tmp_path):
    folder, fussy = tmp_path / "m", "assert x[0] != 9\n    if x[0] == 8: raise InvalidArgument('no')"
    put(folder, 1, python(fussy))
    with engine_for(folder, canary_percent=50) as engine:
        begin(engine, folder, python(fussy))
        for x in (0, 8, 9) * 40:
            with suppress(Internal, InvalidArgument):
                ask(engine, x)
        assert trial(engine)["doubtful"] + trial(engine)["baseline_doubtful"] == 40
        with pytest.raises(FailedPrecondition, match="side effects"):
            command(engine, Steer(shadow=True))

        begin(engine, folder, python("assert x[0] == 9"))
        for _ in range(300):
            with suppress(Internal):
                ask(engine, 0)
        eventually(lambda: (serving(engine), held(engine)) == ([1], {2: "trial"}))


def test_a_shadow_that_is_stuck_delays_no_answer(tmp_path):
    folder, gate = tmp_path / "m", tmp_path / "gate"
    put(folder, 1, python("pass"))
    with engine_for(folder, shadow=True, replay="always", promote_after=0) as engine:
        begin(engine, folder, python(f"while not pathlib.Path({str(gate)!r}).exists(): time.sleep(0.01)"))
        try:
            assert [ask(engine, x) for x in range(100)] == [(1, x) for x in range(100)]
            assert trial(engine)["answered"] == 0
        finally:
            gate.touch()
        eventually(lambda: trial(engine)["answered"] == 64)
        assert not engine.stats()[1].outcomes


def test_a_shadow_that_drifts_is_rolled_back(folder):
    with engine_for(folder, shadow=True, max_drift=0.1) as engine:
        begin(engine, folder, good(2))
        assert {ask(engine, 0) for _ in range(6)} == {(1, 1)}
        eventually(lambda: (serving(engine), held(engine)) == ([1], {2: "trial"}))


def test_promotion_is_of_the_copy_that_was_tried(folder):
    with engine_for(folder, canary_percent=1) as engine:
        ask(engine, 5)
        begin(engine, folder, good(2))
        put(folder, 2, short(9))
        engine.reload()
        command(engine, Promote())
        assert (ask(engine, 5), held(engine)) == ((2, 2), {2: "errors"})


def test_a_newer_version_takes_over_the_trial_and_deleting_ends_it(folder):
    with engine_for(folder, canary_percent=1) as engine:
        begin(engine, folder, good(2))
        begin(engine, folder, good(3), version=3)
        assert (serving(engine), trial(engine)["baseline"]) == ([1, 3], 1)
        for version, expected in (("3", [1, 2]), ("2", [1])):
            shutil.rmtree(folder / version)
            engine.reload()
            assert (serving(engine), status(engine)["default"]) == (expected, 1)
        assert trial(engine) is None


def test_a_rollback_never_goes_to_a_canary_that_was_passed_over(folder):
    with engine_for(folder, canary_percent=25) as engine:
        assert status(engine)["rollback_to"] is None
        for version in (2, 3):
            begin(engine, folder, good(version), version=version)
        assert status(engine)["rollback_to"] == command(engine, Promote())["rollback_to"] == 1
    with engine_for(folder, canary_percent=25) as engine:
        assert (status(engine)["default"], status(engine)["rollback_to"]) == (3, 1)
        shutil.rmtree(folder / "1")
        engine.reload()
        assert status(engine)["rollback_to"] is None
        with pytest.raises(FailedPrecondition, match=r"no earlier version.*\[2\]"):
            command(engine, Rollback())
        assert command(engine, Rollback(2))["default"] == 2


def test_a_trial_can_be_ended_while_the_store_is_away(folder):
    config = write_config(folder.parent, [], {"m": None})
    with engine_for(config, canary_percent=100) as engine:
        begin(engine, folder, good(2))
        shutil.rmtree(folder)
        assert command(engine, Rollback())["serving"] == [1]


def test_a_stateful_model_is_neither_sampled_nor_split(folder):
    settings = RolloutSettings(canary_percent=50, replay="always")
    defaults = ModelSpec(name="", rollout=settings, sequences=SequenceLimits())
    with ServerCore(folder, poll_seconds=0, defaults=defaults) as engine:
        ask(engine, 5, sequence=SequenceStep(1, start=True))
        put(folder, 2, short(2))
        assert not engine.reload()
        assert (serving(engine), status(engine)["samples"]) == ([2], 0)


def test_a_pipeline_stays_on_the_baseline_and_its_calls_are_shadowed(folder):
    chain = pipeline("p", [node("a", "m", {"x": "request.v"})], {"r": "a.y"})
    settings = {"m": {"rollout": {"canary_percent": 100, "promote_after": 0}}}
    with ServerCore(
        write_config(folder.parent, [chain], {"m": None}, settings=settings), poll_seconds=0
    ) as engine:
        begin(engine, folder, good(2))
        assert {ask(engine, 0, "p", key="v")[1] for _ in range(10)} == {1}
        eventually(lambda: trial(engine)["answered"] == 10)
        command(engine, Promote())
        assert ask(engine, 0, "p", key="v")[1] == 2


def test_a_canary_never_writes_into_the_callers_arrays(folder):
    with engine_for(folder, canary_percent=100) as engine:
        begin(engine, folder, nan_above_3())
        both = np.float32([5])
        assert ask(engine, both, out={"y": both}) == (1, 1)
