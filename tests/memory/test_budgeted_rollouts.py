"""Checked rollouts under a memory budget."""

import numpy as np
import pytest

from tensorgate.repository.residency import budget
from tests.support.memory import WEIGHT, engine_with, fetch, heavy_python, level, resident
from tests.support.models import write
from tests.support.ovms import write_config
from tests.support.rollouts import good, put, renamed

X = np.zeros((1, 2), np.float32)


def configured(folder, **rollout):
    return write_config(folder / "config.json", {"name": "m", "base_path": "m", "rollout": rollout})


@pytest.mark.parametrize("replay", ["always", "never"])
def test_a_canary_that_finds_no_room_fails_no_call_and_is_not_blamed(tmp_path, monkeypatch, replay):
    monkeypatch.setattr(budget, "PATIENCE_S", 0)
    write(tmp_path / "m/1/model.py", heavy_python(tmp_path, "old", 1))
    config = configured(tmp_path, canary_percent=100, replay=replay, samples=0)
    with engine_with(1.5 * WEIGHT, config, poll_seconds=0) as engine:
        engine.infer("m", {"x": X})
        write(tmp_path / "m/2/model.py", heavy_python(tmp_path, "new", 2))
        assert engine.reload() == []
        assert [engine.infer("m", {"x": X})["output"][0, 0] for _ in range(6)] == [1] * 6
        assert fetch(engine, "/v2/rollouts/m").json()["trial"]["failed"] == 0


def test_a_trial_compares_signatures_with_a_version_that_was_never_used(tmp_path):
    put(tmp_path / "m", 1, good(1))
    with engine_with(2 * WEIGHT, configured(tmp_path, canary_percent=50), poll_seconds=0) as engine:
        put(tmp_path / "m", 2, renamed())
        assert "its signature has changed" in str(*engine.reload())


def test_a_model_that_returns_right_after_its_eviction_is_counted_once(tmp_path):
    write(tmp_path / "m/1/model.py", heavy_python(tmp_path, "m", 1))
    write(tmp_path / "other/1/model.py", heavy_python(tmp_path, "other", 1))
    with engine_with(1.5 * WEIGHT, tmp_path / "m", tmp_path / "other") as engine:
        engine.infer("m", {"x": X})
        engine.infer("other", {"x": X})
        engine.infer("m", {"x": X})
        assert (resident(engine), level(engine, "resident_models")) == ({"m"}, 1)
