"""The sums, the shares and the log, without processes."""

import logging

from hypothesis import given, settings
from hypothesis import strategies as st

from tensorgate.core.metrics import ovms, prometheus, tfserving
from tensorgate.core.metrics.stats import Stats
from tensorgate.core.servable import Call, Via
from tensorgate.errors import Code
from tensorgate.scaling.workers.monitoring import LogMerger, summed
from tensorgate.scaling.workers.worker import share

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
    readings = [part.snapshot().pack() for part in parts]
    (dead := summed(readings[:2])).clear_levels()
    assert counts(summed([dead.pack(), *readings[2:]])) == counts(whole.snapshot())


@given(st.integers(256, 4096), st.integers(1, 256))
def test_shares_are_even_and_add_up(total, among):
    shares = [share(total, among, number + 1) for number in range(among)]
    assert (sum(shares), max(shares) - min(shares) <= 1) == (total, True)


def test_an_echo_is_dropped_and_a_repetition_is_not(caplog):
    log = LogMerger()
    for number, text in [
        (1, "took 0.10 s"),
        (2, "took 0.25 s"),
        (2, "took 0.30 s"),
        (1, "took 0.20 s"),
        (1, "other"),
    ]:
        log.write(number, logging.LogRecord("tensorgate", logging.ERROR, "", 0, text, None, None))
    assert caplog.messages == ["worker 1: took 0.10 s", "worker 2: took 0.30 s", "worker 1: other"]
