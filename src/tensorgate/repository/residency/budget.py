"""Keeps the process within a budget of memory, by evicting the models that were used longest ago."""

import logging
import threading
import time
from collections.abc import Callable
from operator import attrgetter

from tensorgate.core import footprint
from tensorgate.core.metrics.lifecycle import EVICTIONS, LOADS, REFUSALS
from tensorgate.core.servable import Servable
from tensorgate.errors import Overloaded, Unavailable
from tensorgate.repository.residency.on_demand import OnDemand, RecentRefusal

log = logging.getLogger(__name__)

PATIENCE_S = 10.0
"""How long a load waits for models in use to fall idle."""
RECHECK_S = 0.02
REFUSAL_S = 30.0
"""How long a model that did not fit is refused outright, since each try would evict all the others."""


class NoRoom(Unavailable, Overloaded):
    """A model does not fit the budget. The call never reached it, so a rollout counts no fault."""


class MemoryBudget:
    """A limit on the memory of this process, which loads models and evicts others to make room for them.

    It goes by what the process really holds. The sizes of models only say how much room to make first.
    """

    def __init__(self, limit: int, stays: Callable[[OnDemand], bool]) -> None:
        self.limit = limit
        self._stays = stays
        self._floor = footprint.held()
        self._lock = threading.Lock()
        self._resident: list[OnDemand] = []
        self._reserved: dict[OnDemand, int] = {}
        self._refused: set[OnDemand] = set()
        self._loads_begun = 0

    def resident(self) -> list[OnDemand]:
        return [model for model in self._resident if not model.dormant]

    def load(self, model: OnDemand) -> None:
        """Blocks. A model that proves too large is freed, and tried once more now that its size is known."""
        try:
            if reason := model.outage():
                raise NoRoom(reason)
            if not (self._try(model) or self._try(model)):
                raise self._no_room(model, lasting=not self._reserved and self._all_stay())
        except NoRoom:
            _count(model, REFUSALS)
            raise

    def enforce(self) -> None:
        """Models grow as they run, and so does the rest of the process."""
        with self._lock:
            self._resident = self.resident()
            self._make_room(0)
            self._refused = {model for model in list(self._refused) if model.refusal and model.outage()}
            spare = self.limit - footprint.held() + sum(m.least for m in self._resident if not self._stays(m))
            for model in list(self._refused):
                if model.least <= spare:  # what stood in its way has gone
                    model.refusal = None

    def _try(self, model: OnDemand) -> bool:
        self._reserve(model)
        try:
            before, begun, alone = footprint.held(), self._loads_begun, len(self._reserved) == 1
            with footprint.returned():
                inner = model.build()
            if alone and begun == self._loads_begun:
                model.size = max(0, footprint.held() - before)
        except BaseException:
            with self._lock:
                del self._reserved[model]
            raise
        with self._lock:
            del self._reserved[model]
            if self._make_room(0):
                model.loaded(inner)
                self._resident = [*(other for other in self.resident() if other is not model), model]
                _count(model, LOADS)
                return True
            model.least = max(model.file_bytes, _freed_by_closing(inner))
            return False

    def _reserve(self, model: OnDemand) -> None:
        if model.least > self.limit - self._floor:
            raise self._no_room(model, lasting=True)
        # While it loads, a runtime holds the file's content too. Many ONNX models keep two sessions.
        wanted = max(model.least, model.size or 2 * model.file_bytes) + model.file_bytes
        give_up = time.monotonic() + PATIENCE_S
        while True:
            with self._lock:
                may_improve = self._may_fall_idle()
                others = sum(self._reserved.values())
                roomy = self._make_room(others + wanted)
                if roomy or (not others and footprint.held() + model.least <= self.limit):
                    self._reserved[model] = wanted
                    self._loads_begun += 1
                    return
                may_improve = may_improve or self._may_fall_idle()
            if not may_improve or time.monotonic() > give_up:
                raise self._no_room(model, lasting=not may_improve and self._all_stay())
            time.sleep(RECHECK_S)

    def _make_room(self, wanted: int) -> bool:
        """With the lock held: evict until this much is free, or nothing more can go."""
        if footprint.held() + wanted <= self.limit:
            return True
        footprint.allocator.trim()
        candidates = sorted(self.resident(), key=attrgetter("used"), reverse=True)
        while footprint.held() + wanted > self.limit:
            if not candidates:
                return False
            self._evict(candidates.pop())
        return True

    def _evict(self, model: OnDemand) -> None:
        # If its files have changed, this is the only copy of a version that works.
        if model.in_use or model.has_sequences or self._stays(model) or not model.intact():
            return
        try:
            with footprint.returned():
                if not model.evict():
                    return
        except Exception:
            log.exception("model %r version %d did not close cleanly", model.name, model.stats.version)
        _count(model, EVICTIONS)
        log.debug("model %r version %d is evicted", model.name, model.stats.version)

    def _may_fall_idle(self) -> bool:
        return bool(self._reserved) or any(m.in_use and not self._stays(m) for m in self.resident())

    def _all_stay(self) -> bool:
        return all(map(self._stays, self.resident()))

    def _no_room(self, model: OnDemand, lasting: bool) -> NoRoom:
        resident = self.resident()
        taken = footprint.held() if model.least <= self.limit - self._floor else self._floor
        holders = "the server itself" + (
            " and the models that must stay" * (bool(resident) and taken > self._floor)
        )
        reason = (
            f"model {model.name!r} does not fit in the memory budget of {_mib(self.limit)}: "
            f"it needs at least {_mib(model.least)}, and {_mib(taken)} are held by {holders}; "
            + ("raise the budget or pin fewer models" if lasting else "retry later or raise the budget")
        )
        if lasting:
            model.refusal = RecentRefusal(reason, time.monotonic() + REFUSAL_S)
            self._refused.add(model)
            log.error("%s", reason)
        return NoRoom(reason)


def _freed_by_closing(servable: Servable) -> int:
    before = footprint.held()
    with footprint.returned():
        servable.close()
    return before - footprint.held()


def _count(model: OnDemand, what: str) -> None:
    with model.stats.lock:
        model.stats.counts[what, None] += 1


def _mib(size: int) -> str:
    return f"{size / 2**20:,.1f} MiB"
