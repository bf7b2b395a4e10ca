"""The plan, as a pure function."""

from hypothesis import given
from hypothesis import strategies as st

from tensorgate.config.specs import ModelSpec, VersionPolicy
from tensorgate.repository.plan import Decisions, Hold, plan
from tensorgate.repository.versions import HeldBack, Recipe

RECIPE = Recipe(ModelSpec(name="m"), None, {}, ())
HOLD = Hold("operator", HeldBack("rolled back"))
VERSION = st.integers(0, 6)
VERSIONS = st.frozensets(VERSION)
POLICIES = st.builds(
    VersionPolicy, latest=st.none() | st.integers(1, 3), specific=st.none() | VERSIONS.map(tuple)
)
DECISIONS = st.builds(
    Decisions,
    VERSIONS.map(lambda held: dict.fromkeys(held, HOLD)),
    st.dictionaries(st.sampled_from("ab"), VERSION),
    st.none() | VERSION,
)


def planned(policy, offered, serving, unready=frozenset(), decided=None):
    return plan(policy, offered, dict.fromkeys(serving, RECIPE), unready, decided or Decisions())


@given(POLICIES, VERSIONS, VERSIONS, VERSIONS, DECISIONS)
def test_a_wanted_model_keeps_serving_and_from_a_held_version_only_if_it_has_no_other(
    policy, offered, serving, unready, decided
):
    now = planned(policy, offered, serving, unready, decided)
    asked_for = offered if policy.specific is None else offered & set(policy.specific)
    assert now.keep <= serving
    assert now.load <= asked_for - serving - unready - decided.holds.keys()
    assert bool(now.keep) == bool(serving and asked_for) == (now.default in now.keep)
    if serving - decided.holds.keys():
        assert decided.holds.keys().isdisjoint(now.keep)
    if now.candidate is not None:
        assert decided.baseline == now.default < now.candidate == max(now.keep)


@given(POLICIES, VERSIONS, VERSIONS, VERSIONS)
def test_following_the_plan_ends_at_the_policys_choice_of_what_works(policy, offered, serving, broken):
    broken, failed = broken - serving, set()
    while (now := planned(policy, offered, serving, failed)).load:
        assert now.keep == serving
        version = max(now.load)
        failed |= broken & {version}
        serving |= {version} - broken
    works = sorted(offered - broken, reverse=True)
    if (
        chosen := set(works[: policy.latest])
        if policy.specific is None
        else set(works) & set(policy.specific)
    ):
        assert (now.keep, now.default) == (chosen, max(chosen))


def test_a_baseline_and_a_labelled_version_stay_below_the_policys_choice():
    now = planned(VersionPolicy(), {1, 2, 3, 4}, {1, 2, 3, 4}, decided=Decisions({}, {"old": 1}, baseline=3))
    assert (now.keep, now.default, now.candidate) == ({1, 3, 4}, 3, 4)


def test_a_hold_on_other_files_leaves_the_serving_copy_alone():
    overwritten = Hold("nan", HeldBack("held back"), RECIPE._replace(files={"m/2": "new"}))
    assert planned(VersionPolicy(), {1, 2}, {2}, decided=Decisions({2: overwritten})).default == 2
