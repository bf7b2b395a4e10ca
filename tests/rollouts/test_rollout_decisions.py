"""The pure parts: verdicts, comparisons and the bounds on samples."""

import math
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorgate.config.rollouts import RolloutSettings
from tensorgate.core.servable import DEFAULT_SIGNATURE, Call, Description, Signature
from tensorgate.core.tensors import ANY, BF16, Span, TensorSpec, from_strings
from tensorgate.repository.rollouts.comparison import breaking_change, drift, new_nan
from tensorgate.repository.rollouts.rollout import judge
from tensorgate.repository.rollouts.samples import Samples, take_sample
from tensorgate.repository.versions import Tally

COUNTS = st.integers(0, 3000)
TALLIES = st.builds(Tally, COUNTS, st.integers(0, 40), st.integers(0, 40), COUNTS, st.integers(0, 40))


@given(TALLIES, st.sampled_from([0, 0.01, 0.2]), st.sampled_from([0, 100]))
def test_one_more_failure_never_helps_a_version(tally, limit, promote_after):
    now, worse = (
        judge(each, limit, promote_after) for each in (tally, tally._replace(failed=tally.failed + 1))
    )
    if now == "promote":
        assert 0 < promote_after <= tally.calls
        assert tally.failed <= limit * tally.calls
    if tally.failed >= 5 and tally.failed > limit * tally.calls:
        assert now == worse == "roll back"
    if not (tally.failed or tally.doubtful):
        assert now != "roll back"


def run_trial(seed, old_rate, new_rate):
    """A tenth of the calls go to the new version, and it is judged after each."""
    chance, tally = random.Random(seed), Tally()
    while not (verdict := judge(tally, 0.01, 300)):
        if chance.random() < 0.1:
            key = "doubtful" if chance.random() < new_rate else "answered"
        else:
            key = "baseline_doubtful" if chance.random() < old_rate else "baseline_answered"
        tally = tally._replace(**{key: getattr(tally, key) + 1})
    return verdict


@pytest.mark.parametrize("rate", [0.02, 0.3, 0.9])
def test_faults_that_both_versions_have_roll_nothing_back(rate):
    assert {run_trial(seed, rate, rate) for seed in range(8)} == {"promote"}


def test_faults_that_only_the_new_version_has_roll_it_back():
    assert {run_trial(seed, 0.02, 0.3) for seed in range(8)} == {"roll back"}


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (np.float32([1, -10]), np.float32([2, -10]), 0.1),
        (np.array([1, -8], BF16), np.array([2, -8], BF16), 0.125),
        (np.float32([np.nan, np.inf, 0]), np.float32([np.nan, np.inf, 0]), 0),
        (np.float32([np.inf, 2]), np.float32([np.inf, 3]), 0.5),
        (np.float32([1, 2]), np.float32([np.inf, 2]), math.inf),
        (np.float32([np.nan, 2]), np.float32([1, 2]), math.inf),
        (np.float32([0]), np.float32([1e-9]), math.inf),
        (np.float32(4), np.float32(5), 0.25),
        (np.float32([]), np.float32([]), 0),
        (np.float32([1]), np.float32([1, 1]), math.inf),
        (np.int64([1, 2, 3, 4]), np.int64([1, 2, 3, 900]), 0.25),
        (from_strings([b"a", b"b"], [2]), from_strings([b"a", b"c"], [2]), 0.5),
    ],
)
def test_drift(old, new, expected):
    assert drift(np.asarray(old), np.asarray(new)) == pytest.approx(expected)


def test_nan_is_new_only_where_the_old_answer_has_none():
    first, second = {"y": np.float32([np.nan, 1])}, {"y": np.float32([1, np.nan])}
    assert (new_nan(first, first), new_nan(first, second)) == (None, "y")


def described(shape, dtype=np.float32, outputs=("y",), **more_inputs):
    spec = TensorSpec(np.dtype(dtype), shape)
    signature = Signature({"x": spec, **more_inputs}, dict.fromkeys(outputs, TensorSpec(BF16, None)))
    return Description({DEFAULT_SIGNATURE: signature}, "test")


@pytest.mark.parametrize(
    ("new", "words"),
    [
        (described((ANY, 3)), None),
        (described(None, outputs="yz"), None),
        (described((ANY, 3), k=TensorSpec(BF16, (), default=np.zeros((), BF16))), None),
        (described((ANY, 3), k=TensorSpec(BF16, ())), "'k' is now required"),
        (described((Span(1, 4), 3)), "has shape [1:4, 3], not [1:8, 3]"),
        (described((ANY, 3), np.int32), "INT32, not FP32"),
        (described((ANY, 3), outputs="z"), "output 'y' is gone"),
    ],
)
def test_only_what_would_break_a_client_is_a_change_of_signature(new, words):
    change = breaking_change(described((Span(1, 8), 3)), new, shapes=True)
    assert words in change if words else change is None


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 4000)), max_size=40))
def test_samples_stay_within_their_bounds(requests):
    samples, settings = Samples(max_bytes=6000), RolloutSettings(samples=4, sample_bytes=3000)
    for name, size in requests:
        if sample := take_sample({"x": np.zeros(size, np.uint8)}, Call(), settings.sample_bytes):
            samples.add(name, sample, settings)
        sizes = [[kept.inputs["x"].nbytes for kept in samples.of(each)] for each in "abc"]
        assert max(map(len, sizes)) <= 4
        assert max(map(sum, sizes)) <= 3000
        assert sum(map(sum, sizes)) <= 6000
