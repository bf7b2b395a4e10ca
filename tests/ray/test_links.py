"""A front's channel and its replicas' ends of it, over real connections, with this file in Serve's place."""

import asyncio
import functools
import socket
import subprocess
import time
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import uvloop

from tensorgate.config.specs import ModelSpec, TritonOptions
from tensorgate.core.metrics.stats import Stats
from tensorgate.core.scheduling.sequences import is_open
from tensorgate.core.scheduling.settings import SequenceLimits
from tensorgate.core.servable import DEFAULT_SIGNATURE, Call, Description, SequenceStep, Servable, Signature
from tensorgate.core.tasks import TENSORS
from tensorgate.errors import (
    Aborted,
    AlreadyExists,
    ConfigError,
    InvalidArgument,
    NotFound,
    ProcessLost,
    Unavailable,
)
from tensorgate.isolation.remote import FIRST, RemoteServable, RemoteState, ServableHost
from tensorgate.scaling.ray import channel, link, router
from tensorgate.scaling.ray.channel import RayChannel
from tensorgate.scaling.ray.fronts import Fronts, Gate
from tensorgate.scaling.ray.placement import ApplicationStatus
from tests.support.server import PATIENCE_S


class Echo(Servable):
    """It holds a request that has "hold" until `go` is set, and raises one that has "error"."""

    description = Description.of_tasks("echo", TENSORS)

    def __init__(self):
        self.go, self.held, self.answered = asyncio.Event(), 0, 0

    async def infer(self, inputs, call):
        if "error" in inputs:
            raise call.parameters["kind"]("as asked")
        if "hold" in inputs:
            self.held += 1
            try:
                await self.go.wait()
            finally:
                self.held -= 1
        self.answered += 1
        return inputs


class Decoupled(Echo):
    """Its steps are streams. It notes each as it arrives, and takes any other call for an inquiry."""

    description = replace(Description({DEFAULT_SIGNATURE: Signature({}, {})}, "python"), streams=True)

    def __init__(self):
        super().__init__()
        self.steps = []

    async def infer(self, inputs, call):
        raise AlreadyExists("open") if call.sequence.id in dict(self.steps) else NotFound("not open")

    async def stream(self, inputs, call):
        self.steps.append((call.sequence.id, int(inputs["x"])))
        yield await super().infer(inputs, call)


class Replica:
    def __init__(self, max_ongoing, model=Echo):
        self.model, host = model(), ServableHost()
        self.gate = Gate(self.model, max_ongoing)
        host.add(self.gate, Stats("m", 1, "ModelSpec"))
        self.fronts = Fronts(host)

    def die(self):
        for each in self.fronts._links:
            each.close()


class Front:
    def __init__(self, listener, replicas, max_ongoing):
        self.replicas, self.stats, self.wakings = replicas, Stats("m", 1, "ModelSpec"), 0
        self.router = router.Router("model 'm'", max_ongoing, listener, self.invite)
        self.channel = RayChannel(ModelSpec(name="m"), [self.router], self.stats)
        state = RemoteState(self.stats, {})
        state.description = Echo.description
        self.servable = RemoteServable(lambda: self.channel, FIRST, state, lambda: None)
        self.observe()

    async def invite(self, invitation, waking):
        self.invitation = invitation
        self.wakings += waking
        return next(filter(None, [await each.fronts.join(invitation) for each in self.replicas]), None)

    def observe(self):
        self.channel.observe([ApplicationStatus(len(self.replicas), True)])

    def ask(self, *names, x=0, **options):
        inputs = dict.fromkeys(("x", *names), np.asarray(x))
        return asyncio.create_task(self.servable.infer(inputs, Call(**options)))


@asynccontextmanager
async def front_of(*replicas, max_ongoing=256):
    async with AsyncExitStack() as stack:
        listener = link.Listener("127.0.0.1")
        stack.callback(asyncio.create_task(listener.run()).cancel)
        front = Front(listener, list(replicas), max_ongoing)
        stack.callback(front.router.close)
        await until(lambda: front.router.linked == len(replicas))
        yield front


@asynccontextmanager
async def sharded(*replicas, max_ongoing=256):
    """A decoupled model with `sequence_batching`, and a function that sends it a step."""

    async def answers(sequence, x, names):
        inputs, call = (
            dict.fromkeys(("x", *names), np.asarray(x)),
            Call(sequence=SequenceStep(sequence, not x)),
        )
        return [int(answer["x"]) async for answer in servable.stream(inputs, call)]

    async with AsyncExitStack() as stack:
        fronts = [
            await stack.enter_async_context(front_of(each, max_ongoing=max_ongoing)) for each in replicas
        ]
        spec = ModelSpec(name="m", triton=TritonOptions(sequences=SequenceLimits()))
        shards = RayChannel(spec, [front.router for front in fronts], fronts[0].stats)
        state = RemoteState(fronts[0].stats, {})
        state.description = Decoupled.description
        servable = RemoteServable(lambda: shards, FIRST, state, lambda: None)
        yield servable, lambda sequence, x, *names: asyncio.create_task(answers(sequence, x, names))


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


def on_a_loop(test):
    @functools.wraps(test)
    def run(**fixtures):
        uvloop.run(asyncio.wait_for(test(**fixtures), 30))

    return run


@pytest.fixture(autouse=True)
def brisk(monkeypatch):
    monkeypatch.setattr(router, "INVITING_S", 0.01)
    monkeypatch.setattr(router, "SLOW_S", PATIENCE_S)


@on_a_loop
async def test_calls_that_travel_together_share_no_error_wait_or_cancellation():
    async with front_of(replica := Replica(256)) as front:
        slow, leaving = front.ask("hold", x=1), front.ask("hold")
        failing = front.ask("error", parameters={"kind": InvalidArgument})
        unsendable = front.ask(parameters={"kind": lambda: None})
        quick = [front.ask(x=number) for number in range(50)]
        assert [answer["x"] for answer in await asyncio.gather(*quick)] == list(range(50))
        with pytest.raises(InvalidArgument, match="as asked"):
            await failing
        with pytest.raises(AttributeError, match="local object"):
            await unsendable
        leaving.cancel()
        await until(lambda: replica.model.held == 1)
        replica.model.go.set()
        assert (await slow)["x"] == 1


@on_a_loop
async def test_arrays_of_any_size_arrive_whole_and_writable():
    chance = np.random.default_rng(0)
    sizes = [0, 1, 2**15 - 1, 2**15, 2**20 - 1, 2**20, 2**20 + 1, 5 * 2**20, *chance.integers(2**19, size=20)]
    arrays = [chance.integers(256, size=size, dtype=np.uint8) for size in sizes]
    async with front_of(Replica(256)) as front:
        for x, answer in zip(arrays, await asyncio.gather(*(front.ask(x=x) for x in arrays)), strict=True):
            assert np.array_equal(answer["x"], x)
            assert answer["x"].flags.writeable


@on_a_loop
async def test_calls_beyond_the_limit_wait_in_the_front_and_count_as_load():
    async with front_of(first := Replica(2), max_ongoing=2) as front:
        calls = [front.ask("hold") for _ in range(6)]
        await until(lambda: first.model.held == 2)
        calls.pop().cancel()
        await front.channel.reports(False)
        assert first.fronts.waiting == 3
        assert 0 < first.gate.load() <= first.gate.load() == pytest.approx(2)
        front.replicas.append(second := Replica(2))
        second.model.go.set()
        front.observe()
        await asyncio.gather(*calls[2:])
        assert (first.model.held, second.model.answered) == (2, 3)
        first.model.go.set()
        await asyncio.gather(*calls)


@on_a_loop
async def test_the_limit_holds_for_all_fronts_together():
    replica = Replica(1)
    async with front_of(replica, max_ongoing=1) as one, front_of(replica, max_ongoing=1) as other:
        calls = [one.ask("hold"), other.ask("hold")]
        await until(lambda: replica.gate._calls == 2)
        assert replica.model.held == 1
        replica.model.go.set()
        await asyncio.gather(*calls)


@pytest.mark.parametrize("retries", [0, 1])
@on_a_loop
async def test_only_a_lost_replicas_calls_are_sent_again_and_only_if_allowed(retries):
    async with front_of(lost := Replica(256), kept := Replica(256)) as front:
        front.channel.retries = retries
        with pytest.raises(ProcessLost, match="as asked"):
            await front.ask("error", parameters={"kind": ProcessLost})
        calls = [front.ask("hold") for _ in range(10)]
        await until(lambda: lost.model.held == kept.model.held == 5)
        front.replicas.remove(lost)
        lost.die()
        kept.model.go.set()
        outcomes = await asyncio.gather(*calls, return_exceptions=True)
        assert sum(isinstance(each, Unavailable) for each in outcomes) == 5 - 5 * retries
        assert kept.model.answered - 5 == front.stats.counts["replica_retries", None] == 5 * retries
        assert lost.model.held == 0


@on_a_loop
async def test_streamed_sequences_are_spread_and_each_is_found_where_it_ran():
    replicas = [Replica(256, Decoupled), Replica(256, Decoupled)]
    async with sharded(*replicas) as (servable, step):
        await asyncio.gather(*(step(sequence, x) for x in range(2) for sequence in range(1, 9)))
        held = [dict(each.model.steps).keys() for each in replicas]
        assert all(held)
        assert sorted([*held[0], *held[1]]) == list(range(1, 9))
        assert [await is_open(servable, each, None, False) for each in range(1, 10)] == [True] * 8 + [False]
        await asyncio.gather(*(step(0, 0) for _ in range(64)))
        assert all((0, 0) in each.model.steps for each in replicas), "with no id, any replica will do"


@on_a_loop
async def test_streamed_steps_keep_their_order_and_wait_for_no_answer():
    async with sharded(replica := Replica(4, Decoupled), max_ongoing=4) as (_, step):
        first = step(7, 0, "hold")
        assert await asyncio.gather(*(step(7, x) for x in range(1, 40))) == [[x] for x in range(1, 40)]
        assert replica.model.steps == [(7, x) for x in range(40)]
        replica.model.go.set()
        assert await first == [0]


@on_a_loop
async def test_a_streamed_step_is_aborted_with_its_replica_and_not_run_again():
    async with sharded(replica := Replica(256, Decoupled)) as (_, step):
        held = step(7, 0, "hold")
        await until(lambda: replica.model.held)
        replica.die()
        with pytest.raises(Aborted, match="sequence 7 was lost with the replica"):
            await held
        assert replica.model.steps == [(7, 0)]


@on_a_loop
async def test_a_replica_that_is_removed_finishes_its_calls_and_gets_no_more():
    async with front_of(old := Replica(256), new := Replica(256)) as front:
        calls = [front.ask("hold"), front.ask("hold")]
        await until(lambda: old.model.held == 1)
        leaving = asyncio.create_task(old.fronts.leave())
        await until(lambda: front.router.linked == 1)
        await asyncio.gather(*(front.ask() for _ in range(10)), front.channel.reports(False))
        assert (new.model.answered, leaving.done()) == (10, False)
        old.model.go.set()
        new.model.go.set()
        await asyncio.gather(*calls)
        await front.channel.reports(False)
        await leaving
        assert front.router.trouble is None


@on_a_loop
async def test_a_replica_that_falls_silent_gets_no_calls_until_it_answers():
    async with front_of(silent := Replica(256), other := Replica(256)) as front:
        [its_link] = silent.fronts._links
        its_link._writer.transport.pause_reading()
        with mock.patch.object(router, "SLOW_S", 0.05):
            while not (reports := await front.channel.reports(True)):  # the other may be late too
                pass
        assert len(reports) == 1
        await asyncio.gather(*(front.ask() for _ in range(10)))
        assert other.model.answered == 10
        its_link._writer.transport.resume_reading()
        assert len(await front.channel.reports(True)) == 2
        await asyncio.gather(*(front.ask() for _ in range(10)))
        assert silent.model.answered == 5


@on_a_loop
async def test_a_front_that_no_replica_can_reach_says_what_to_open():
    (listener := link.Listener("127.0.0.1"))._socket.close()
    with socket.socket() as listener._socket:
        listener._socket.bind(("127.0.0.1", 0))  # and does not listen
        front = Front(listener, [Replica(1)], 1)
        await until(lambda: front.router.trouble)
    front.observe()
    front.router.close()
    assert "no running replica" in front.channel.broken
    assert "--ray-port sets: ConnectionRefusedError" in front.router.trouble


@pytest.mark.parametrize("caller_stays", [True, False])
@on_a_loop
async def test_a_model_that_cannot_come_back_from_zero_is_down_until_it_does(
    caller_stays, monkeypatch, caplog
):
    def after(seconds):
        monkeypatch.setattr(channel, "monotonic", lambda: now + seconds)
        front.observe()
        return front.servable.outage()

    async with front_of() as front:
        now = time.monotonic()
        assert (after(1000), front.wakings) == (None, 0)
        first = front.ask(x=1)
        await until(lambda: front.wakings)
        now = front.router.wanted_since
        if not caller_stays:
            first.cancel()
        assert after(50) is None
        assert after(61) == "model 'm' has no running replica"
        assert "has no running replica" in caplog.text
        after(122)
        with pytest.raises(Unavailable, match="has had no running replica for 61 s"):
            await front.ask()
        front.replicas.append(Replica(1))  # Serve's status does not show it, so only a waking finds it
        await until(lambda: front.router.linked)
        if caller_stays:
            assert (await first)["x"] == 1
        assert after(123) is None
        assert (await front.ask(x=2))["x"] == 2


@on_a_loop
async def test_a_port_that_is_taken_is_named():
    async with front_of(Replica(1)) as front:
        with pytest.raises(ConfigError, match=f"port {front.invitation.port}"):
            link.Listener("127.0.0.1", front.invitation.port)


@on_a_loop
async def test_neither_end_links_without_the_others_key():
    async with front_of(Replica(1)) as front:
        with pytest.raises(ConnectionError, match="refused"):
            await link.dial(front.invitation._replace(replica_key=bytes(link.KEY_BYTES)))
        with pytest.raises(ConnectionError, match="another program"):
            await link.dial(front.invitation._replace(front_key=bytes(link.KEY_BYTES)))
        assert front.router.linked == 1


@on_a_loop
async def test_connections_that_show_no_key_are_few_and_keep_no_replica_out(monkeypatch):
    monkeypatch.setattr(link, "MAX_STRANGERS", 2)
    async with front_of(Replica(1)) as front:
        idle = [await asyncio.open_connection(*front.invitation[:2]) for _ in range(3)]
        with suppress(ConnectionResetError):
            assert await idle[0][0].read() == b""
        assert await Replica(1).fronts.join(front.invitation) is None
        for _, writer in idle:
            writer.close()


@pytest.mark.system
@on_a_loop
async def test_links_have_tls_where_ray_does(tmp_path, monkeypatch):
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=ray -keyout -"
    for name in ("ours", "other"):
        (tmp_path / name).write_bytes(subprocess.check_output(["openssl", *request.split()]))
    monkeypatch.setenv("RAY_USE_TLS", "1")
    for name in ("SERVER_CERT", "SERVER_KEY", "CA_CERT"):
        monkeypatch.setenv(f"RAY_TLS_{name}", str(tmp_path / "ours"))
    async with front_of(replica := Replica(1)) as front:
        assert np.array_equal((await front.ask(x=np.arange(2**19)))["x"], np.arange(2**19))
        assert all(each._writer.get_extra_info("cipher") for each in replica.fronts._links)
        for name in ("SERVER_CERT", "SERVER_KEY"):
            monkeypatch.setenv(f"RAY_TLS_{name}", str(tmp_path / "other"))
        assert await Replica(1).fronts.join(front.invitation)
        monkeypatch.setenv("RAY_USE_TLS", "0")
        assert await Replica(1).fronts.join(front.invitation)
        assert front.router.linked == 1
