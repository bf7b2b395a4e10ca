"""The points at which a rollout has a say in what the reconciler does. This gate lets everything through."""

from collections.abc import Mapping, Set
from typing import TYPE_CHECKING

from tensorgate.config.specs import Spec, VersionPolicy
from tensorgate.errors import ConfigError

if TYPE_CHECKING:
    from tensorgate.repository.versions import Loaded, Recipe


class HeldBack(ConfigError):
    """A version may not serve, although it might load."""


class Gate:
    """One for each name. Only the thread that reconciles the name calls these methods, in this order."""

    labels: Mapping[str, int] = {}
    """Set at run time. They hide the spec's."""
    stale = False
    """Whether something has been decided since `begin`."""

    def begin(self, spec: Spec, offered: Set[int], retry: bool) -> VersionPolicy:
        """The policy to apply in this pass."""
        return spec.policy

    def screen(self, version: int, recipe: "Recipe") -> None:
        """Raises `HeldBack` for a copy that is known to be unfit."""

    def waits(self, version: int, recipe: "Recipe", seen_before: bool) -> bool:
        """Whether it is too early to load this copy."""
        return False

    def admit(self, version: int, loaded: "Loaded") -> None:
        """Raises to keep a copy that has just loaded from serving."""

    def bars(self, version: int) -> bool:
        """Whether a copy that serves should give way."""
        return False

    def keep(self, serving: Set[int], leaving: Set[int]) -> Set[int]:
        """The versions that go on serving, when the policy would retire those in `leaving`."""
        return serving - leaving

    def arrange(self, serving: "Mapping[int, Loaded]") -> int | None:
        """Called whenever versions are published. Returns the one for calls that name none."""
        return max(serving, default=None)

    def published(self) -> None:
        """Called once requests can see that arrangement."""
