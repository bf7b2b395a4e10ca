"""The sums, the shares and the log, without processes."""

import asyncio
import logging
from types import SimpleNamespace
from unittest.mock import Mock

from hypothesis import given, settings
from hypothesis import strategies as st

from tensorgate.config.specs import Invalid, ModelSpec
from tensorgate.core.metrics import ovms, prometheus, tfserving
from tensorgate.core.metrics.stats import Stats
from tensorgate.core.servable import Call, Via
from tensorgate.errors import Code, Unavailable
from tensorgate.repository.stores import Stores
from tensorgate.scaling.workers.decisions import Decisions, Voice
from tensorgate.scaling.workers.files import Reader
from tensorgate.scaling.workers.logs import Log
from tensorgate.scaling.workers.plan import share
from tensorgate.scaling.workers.readings import FIELDS, Reading, remains, summed
from tensorgate.scaling.workers.roster import Roster

VIAS = [Via("KServe", "REST", "ModelInfer"), Via("TensorFlowServing", "gRPC", "Predict")]
CALLS = st.tuples(
    st.integers(0, 3), st.sampled_from(VIAS), st.sampled_from([Code.OK, Code.INTERNAL]), st.integers(1, 99)
)


def counts(stats):
    """Every dialect's lines, but for those that depend on the clock."""
    spellings = [prometheus.own_families, tfserving.families, lambda each: ovms.families(each, ovms.FAMILIES)]
    lines = prometheus.render([stats], spellings).decode().splitlines()
    timed = ("request_seconds", "request_latency", "request_time")
    return sorted(line for line in lines if "_count" in line or not any(name in line for name in timed))


def test_every_measurement_crosses():
    assert set(vars(Stats("m", 1, "ModelSpec"))) - set(FIELDS) == {"lock", "_uncounted"}


@settings(max_examples=20)
@given(st.lists(CALLS, max_size=20))
def test_living_and_dead_workers_add_up_to_what_one_process_would_count(calls):
    whole, *parts = (Stats("m", 1, "ModelSpec") for _ in range(5))
    whole.loads, whole.in_flight = 4, 2
    for part in parts:
        part.loads = part.in_flight = 1
    for worker, via, code, size in calls:
        for stats in (whole, parts[worker]):
            stats.record(Call(via, ran=(0, size, 2 * size)), code)
            stats.batch_rows.add(size)
    readings = [Reading.of(part.snapshot()) for part in parts]
    assert counts(summed([remains(readings[:2]), *readings[2:]])) == counts(whole.snapshot())


@given(st.integers(1, 4096), st.integers(1, 256))
def test_shares_are_even_and_add_up(total, among):
    shares = [share(total, among, seat + 1) for seat in range(among)]
    assert (sum(shares), max(shares) - min(shares) <= 1) == (total, True)


def test_an_echo_is_dropped_and_a_repetition_is_not(caplog):
    log = Log()
    for seat, text in [
        (1, "took 0.10 s"),
        (2, "took 0.25 s"),
        (2, "took 0.30 s"),
        (1, "took 0.20 s"),
        (1, "other"),
    ]:
        log.write(seat, logging.LogRecord("tensorgate", logging.ERROR, "", 0, text, None, None))
    assert caplog.messages == ["worker 1: took 0.10 s", "worker 2: took 0.30 s", "worker 1: other"]


def test_a_newcomer_gets_the_last_definition_that_could_be_read():
    good, bad = ModelSpec(name="m"), Invalid(name="m", reason="a typo")
    answers = iter([[good], [bad], [bad], [bad], [bad]])
    reader = Reader([SimpleNamespace(specs=answers.__next__)], Stores(), poll_s=0)
    first = reader.news(0, None)
    assert (first.specs, reader.news(0, first.serial).specs) == ([good], [bad])
    newcomers = reader.news(0, None)
    assert newcomers.specs == [good]
    assert reader.news(0, reader.news(0, newcomers.serial).serial) is None


def test_a_command_that_was_answered_outlives_a_leader_that_dies_at_once():
    async def roll_back():
        roster, decided = Roster(1), {}
        decisions = Decisions(roster)
        rollouts = Mock(decisions=decided.copy, rollback=lambda name: decided.update({name: "rolled back"}))
        to_parent = Mock(call=lambda _, told: decisions.publish(told))
        voice = Voice(to_parent, rollouts)

        async def answer_once(method, *arguments):
            if leader.broken:
                raise Unavailable(leader.broken)
            leader.broken = "it has died"
            return await getattr(voice, method.removeprefix("voice."))(*arguments)

        roster.add(leader := Mock(call=answer_once, broken=None))
        await decisions.command("rollback", "m")
        return await decisions.latest()

    assert asyncio.run(roll_back()) == {"m": "rolled back"}
