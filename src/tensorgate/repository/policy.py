"""Which versions to load and which to retire. Pure functions."""

from collections.abc import Set

from tensorgate.config.specs import VersionPolicy


def wanted_versions(policy: VersionPolicy, offered: Set[int], broken: Set[int]) -> set[int]:
    """The policy's choice among the versions that may work, so a broken one yields to the next below."""
    usable = offered - broken
    if policy.specific is not None:
        return set(policy.specific) & usable
    return set(sorted(usable, reverse=True)[: policy.latest])


def to_retire(policy: VersionPolicy, offered: Set[int], broken: Set[int], serving: Set[int]) -> set[int]:
    """Old versions keep serving until a wanted one can take over, or until none is asked for."""
    wanted = wanted_versions(policy, offered, broken)
    asked_for = wanted_versions(policy, offered, frozenset())
    if asked_for and wanted.isdisjoint(serving):
        return set()
    return set(serving) - wanted
