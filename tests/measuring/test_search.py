"""The search, against a simulated machine whose speed drifts."""

import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorgate.cli.measuring.tuning.measurement import Goal, Measurement
from tensorgate.cli.measuring.tuning.search import SuccessiveHalving, confirm, measurements
from tensorgate.cli.measuring.tuning.subject import DEFAULT, Overrides, batch_limits, layouts


class Machine:
    """Its speed swings by 30% and back over 80 measurements, each of which has noise of its own."""

    def __init__(self, seed, speeds, noise=0.04):
        self.random = random.Random(seed)
        self.speeds, self.noise = speeds, noise
        self.phase, self.count = self.random.uniform(0, math.tau), 0

    def measure(self, candidate):
        self.count += 1
        drift = 0.15 * math.sin(self.phase + math.tau * self.count / 80)
        return self.speeds[candidate] * math.exp(drift + self.random.gauss(0, self.noise))


@given(
    st.lists(st.integers(1, 1000), min_size=1, max_size=20, unique=True), st.floats(0.5, 2), st.integers(1, 2)
)
def test_no_steady_drift_changes_who_wins_or_by_how_much(speeds, drift, to):
    asked, dropped = [], []

    def measure(speed):
        asked.append(speed)
        return 1e40 * speed * drift ** len(asked)

    race = SuccessiveHalving(speeds, measure)
    leaders = race.narrow(to, dropped.append)
    assert leaders == sorted(speeds, reverse=True)[:to]
    assert sorted(leaders + dropped) == sorted(speeds)
    assert len(asked) == measurements(len(speeds), to)
    assert race.ratio(leaders[0], speeds[0]) == pytest.approx(leaders[0] / speeds[0])


def test_under_drift_and_noise_the_winner_is_within_a_tenth_of_the_best():
    for seed in range(300):
        draw = random.Random(seed)
        speeds = [draw.uniform(50, 100) for _ in range(8)]
        [winner] = SuccessiveHalving(range(8), Machine(seed, speeds).measure).narrow(1)
        assert speeds[winner] >= 0.9 * max(speeds), seed


@pytest.mark.parametrize(
    ("gain", "noise", "fewest", "most"),
    [(0.9, 0.1, 0, 2), (1.0, 0.1, 0, 24), (1.01, 0.001, 0, 0), (1.15, 0.04, 298, 300), (1.4, 0.1, 297, 300)],
)
def test_only_a_gain_beyond_noise_replaces_the_default(gain, noise, fewest, most):
    machines = (Machine(seed, {"new": gain, "old": 1}, noise) for seed in range(300))
    assert fewest <= sum(confirm("new", "old", each.measure).beyond_noise for each in machines) <= most


@given(st.integers(1, 20), st.floats(21, 500))
def test_calls_in_flight_settle_at_the_most_that_keep_the_limit(service_ms, limit_ms):
    goal, in_flight = Goal(32, limit_ms * 1.2), 1
    for _ in range(4):
        reading = Measurement(in_flight, 1000 / service_ms, 0, in_flight * service_ms)
        in_flight = goal.next_in_flight(reading)
    assert reading.p99_ms <= goal.p99_ms
    assert in_flight == 32 or (in_flight + 1) * service_ms > limit_ms


def test_a_rate_that_is_bought_by_breaking_the_limit_loses():
    goal = Goal(32, 10)
    assert goal.score(Measurement(4, 400, 9, 10)) > goal.score(Measurement(12, 800, 14, 15))


@given(st.integers(1, 512))
def test_every_layout_uses_all_the_cores_and_there_are_few(cores):
    default, *others = layouts(["onnxruntime", "openvino"], cores, lower_precision=False)
    assert default == DEFAULT
    assert len(set(others)) == len(others) <= 8
    assert all(each.slots * each.threads == cores and not each.lower_precision for each in others)
    assert {1, cores} <= {each.threads for each in others}


def test_batch_limits_count_rows_and_share_the_calls_between_slots():
    limits = batch_limits(Overrides("openvino", 2, 1), in_flight=32, rows=3)
    assert [each.keys()["batching"] for each in limits] == ["off", {"max_size": 12}, {"max_size": 48}]
