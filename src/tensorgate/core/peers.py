"""What a server offers to the code of its models: each other, their loading, and a place for metrics."""

import threading
from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from tensorgate.core.metrics.custom import CustomMetrics
from tensorgate.core.servable import Call, Caller, Leased, Leaser
from tensorgate.errors import Aborted, Error, Unimplemented

Version = tuple[str, int]


def _not_here(name: str, how: object) -> None:
    raise Unimplemented(f"model {name!r} cannot be loaded or unloaded by a model that runs here")


class WaitGraph:
    """Which processes of which models are held up by which other models, so that a deadlock is refused."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waits: dict[Version, dict[object, tuple[Caller, Set[Version]]]] = {}

    @contextmanager
    def waiting(self, caller: Caller, targets: Set[Version]) -> Iterator[None]:
        """Note that the caller needs all the targets. Raises if one of them could never be free."""
        own, token = (caller.name, caller.version), object()
        try:
            with self._lock:
                self._waits.setdefault(own, {})[token] = caller, targets
                if not targets.isdisjoint(self._waits) and (stuck := self._stuck() & targets):
                    del self._waits[own][token]  # at once, or the circle's other callers would fail too
                    raise Aborted(
                        f"this call would wait for ever: every instance of model {min(stuck)[0]!r} is itself "
                        f"waiting for a call that needs {caller.name!r}; raise its instance_group's count"
                    )
            yield
        finally:
            with self._lock:
                (waits := self._waits.get(own, {})).pop(token, None)
                if not waits:
                    self._waits.pop(own, None)

    def _stuck(self) -> set[Version]:
        """The largest set of models in which every process waits for a model of the set."""
        stuck = set(self._waits)
        while free := {model for model in stuck if not self._all_wait_for(model, stuck)}:
            stuck -= free
        return stuck

    def _all_wait_for(self, model: Version, others: set[Version]) -> bool:
        held = [caller for caller, targets in self._waits[model].values() if not targets.isdisjoint(others)]
        return bool(held) and len({caller.process for caller in held}) >= held[0].processes


@dataclass(eq=False)
class Peers:
    """The `Leaser` that an engine gives to what it builds, with all else that their own code may ask for."""

    lease: Leaser
    is_ready: Callable[[str, int | None], bool] = lambda name, version: False
    load: Callable[[str, str | None], None] = _not_here
    unload: Callable[[str, bool], None] = _not_here
    metrics: CustomMetrics = field(default_factory=CustomMetrics)
    waits: WaitGraph = field(default_factory=WaitGraph)

    def __call__(self, name: str, version: int | None = None, call: Call | None = None, /) -> Leased:
        return self.lease(name, version, call)

    def reach(self, name: str, leased: Leased) -> set[Version]:
        """A leased version, and all that it is made of."""
        found, pending = {(name, leased.version)}, list(leased.description.members)
        while pending:
            name, version = pending.pop()
            with suppress(Error), self.lease(name, version) as member:
                if (name, member.version) not in found:
                    found.add((name, member.version))
                    pending += member.description.members
        return found
