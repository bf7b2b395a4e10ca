"""Open sequences finish on the copy that they began on."""

import asyncio
import queue
import shutil

import numpy as np
import pytest

from tensorgate.config.specs import ModelSpec, VersionPolicy
from tensorgate.core.scheduling.settings import SequenceLimits
from tensorgate.core.servable import Call, SequenceStep
from tensorgate.engine import ServerCore
from tensorgate.errors import AlreadyExists, NotFound
from tensorgate.repository import reconciler
from tests.support import ir_models
from tests.support.ovms import write_config
from tests.support.rollouts import ask, status
from tests.support.server import eventually, serve, triton_inputs
from tests.support.workers import call, to_each


@pytest.fixture(autouse=True)
def _no_grace(monkeypatch):
    monkeypatch.setattr(reconciler, "START_GRACE_S", 0)


def publish(folder, version):
    ir_models.save(folder / ".next", ir_models.horner())
    (folder / ".next").rename(folder / str(version))


def engine_for(folder, idle_s=300, **settings):
    publish(folder, 1)
    defaults = ModelSpec(name="", sequences=SequenceLimits(idle_s=idle_s), **settings)
    return ServerCore(f"m={folder}", poll_seconds=0, threads=2, defaults=defaults)


def step(engine, sequence_id, version=None, **marks):
    """Each adds 1 to twice the last answer."""
    return ask(engine, 1, version=version, sequence=SequenceStep(sequence_id, **marks))


def tend(engine):
    engine.repository._names["m"].tend()


@pytest.mark.parametrize("change", ["new version", "touch", "both are served"])
def test_a_sequence_finishes_where_it_began_and_then_the_copy_goes(tmp_path, change):
    policy = VersionPolicy(latest=2 if change == "both are served" else 1)
    with engine_for(tmp_path, policy=policy) as engine:
        assert step(engine, 7, start=True) == (1, 1)
        new = 1 if change == "touch" else 2
        (tmp_path / "1/model.xml").touch() if change == "touch" else publish(tmp_path, 2)
        engine.reload()
        tend(engine)
        assert (step(engine, 7), step(engine, 7, version=1)) == ((1, 3), (1, 7))
        assert (step(engine, 8, start=True), step(engine, 8)) == ((new, 1), (new, 3))
        with pytest.raises(AlreadyExists):
            step(engine, 7, start=True)
        assert (step(engine, 7, end=True), step(engine, 7, start=True)) == ((1, 15), (new, 1))
        eventually(lambda: tend(engine) or len(engine.loader.copies) == policy.latest)
        assert (status(engine)["draining"], step(engine, 7)) == ([], (new, 3))


def test_a_sequence_outlasts_a_folder_that_goes_before_the_next_one_comes(tmp_path):
    with engine_for(tmp_path) as engine:
        step(engine, 7, start=True)
        (tmp_path / "README").touch()  # an empty source would keep serving
        shutil.rmtree(tmp_path / "1")
        engine.reload()
        tend(engine)
        assert status(engine)["serving"] == []
        publish(tmp_path, 2)
        engine.reload()
        assert (step(engine, 7, end=True), step(engine, 7, start=True)) == ((1, 3), (2, 1))
        eventually(lambda: tend(engine) or len(engine.loader.copies) == 1)


def test_a_retired_version_starts_nothing_and_outlasts_any_number_of_idle_copies(tmp_path):
    with engine_for(tmp_path) as engine:
        step(engine, "kept", start=True)
        for version in range(2, 4 + reconciler.MAX_DRAINING):
            publish(tmp_path, version)
            engine.reload()
        tend(engine)
        assert (step(engine, "kept"), status(engine)["draining"]) == ((1, 3), [1])
        with pytest.raises(NotFound, match="starts no more sequences"):
            step(engine, "new", version=1, start=True)


@pytest.mark.parametrize("limit", ["idle", "age", "unload"])
def test_an_old_copy_does_not_live_for_ever(tmp_path, monkeypatch, limit):
    with engine_for(tmp_path, idle_s=0.05 if limit == "idle" else None) as engine:
        step(engine, 7, start=True)
        publish(tmp_path, 2)
        engine.reload()
        if limit == "age":
            monkeypatch.setattr(reconciler, "DRAIN_S", 0)
        elif limit == "unload":
            engine.repository.unload("m")
        eventually(
            lambda: tend(engine) or 1 not in [each.copy.version for each in engine.loader.copies.values()]
        )
        with pytest.raises(NotFound):
            step(engine, 7)


def test_a_step_that_is_cancelled_in_line_holds_up_no_other(tmp_path, monkeypatch):
    async def send(x):
        with engine.lease("m", None, Call(sequence=SequenceStep(7))) as model:
            return (await model.infer({"x": np.float32([x])}))["y"].item()

    async def scenario():
        first, second, third = (asyncio.create_task(send(x)) for x in (1, 100, 2))
        await asyncio.sleep(0)
        second.cancel()
        return await first, await third

    monkeypatch.setattr("tensorgate.core.scheduling.model.CHEAP_S", -1)  # a cheap step would form no line
    with engine_for(tmp_path) as engine:
        step(engine, 7, start=True)
        publish(tmp_path, 2)
        engine.reload()
        assert asyncio.run(scenario()) == (3, 8)


@pytest.mark.system
def test_steps_keep_their_copy_and_their_order_through_any_worker(tmp_path):
    def state():
        return server.http.get("/v2/rollouts/m").json()

    publish(tmp_path / "m", 1)
    config = write_config(tmp_path / "config.json", {"name": "m", "base_path": "m", "stateful": True})
    with serve(config, "--workers", 2) as server, to_each(server) as (one, other), server.client() as client:
        assert call(one, "m", 1, shape=(1,), sequence_id=7, sequence_start=True) == 1
        publish(tmp_path / "m", 2)
        eventually(lambda: state()["serving"] == [2])
        assert call(other, "m", 1, shape=(1,), sequence_id=7) == 3
        replies, total = queue.SimpleQueue(), 3
        client.start_stream(lambda result, error: replies.put(error or result))
        for x in range(12):
            inputs = triton_inputs(client, {"x": np.float32([x])})
            client.async_stream_infer("m", inputs, sequence_id=7, sequence_end=x == 11)
        for x in range(12):
            reply, total = replies.get(), 2 * total + x
            assert (reply.get_response().model_version, reply.as_numpy("y").item()) == ("1", total)
        eventually(lambda: not state()["draining"])
