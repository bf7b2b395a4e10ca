"""A new version that serves beside the old one: which calls it gets, and how they went."""

import logging
import threading
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Literal

from tensorgate.config.rollouts import RolloutSettings
from tensorgate.core.metrics import rollouts as metrics
from tensorgate.core.servable import Call
from tensorgate.core.tensors import Tensors
from tensorgate.errors import Code, code_of
from tensorgate.repository.catalog import Catalog
from tensorgate.repository.rollouts.checks import Expired, Pair, Rehearse
from tensorgate.repository.rollouts.comparison import Finding, can_replay, compare
from tensorgate.repository.rollouts.decisions import MIN_FAULTS, Tally, Traffic, Verdict
from tensorgate.repository.rollouts.samples import Sample, take_sample
from tensorgate.repository.versions import Loaded

log = logging.getLogger(__name__)

Outcome = Literal["answered", "failed", "doubtful"]

MAX_SHADOW_QUEUE = 64
_FAULTS = (Code.INTERNAL, Code.UNKNOWN, Code.UNAVAILABLE, Code.DATA_LOSS)


class Trial:
    """Requests call this from any thread, and none of it blocks."""

    def __init__(
        self,
        candidate: Loaded,
        baseline: Loaded,
        settings: RolloutSettings,
        catalog: Catalog,
        rehearse: Rehearse,
        on_count: Callable[["Trial"], None],
    ) -> None:
        self.candidate = candidate
        self.baseline = baseline
        self.settings = settings
        self.traffic = Traffic(settings.canary_percent, settings.shadow)
        self.tally = Tally()
        self.verdict: Verdict | None = None
        self._catalog = catalog
        self._rehearse = rehearse
        self._on_count = on_count
        self._lock = threading.Lock()
        self._copies: deque[Sample] = deque()
        """Waiting to be shadowed, after the first, which is running. A thread lives while there are any."""
        self._copied_bytes = 0
        self._complaints = 0

    @property
    def replays(self) -> bool:
        both = (self.candidate, self.baseline)
        return all(can_replay(loaded.servable.description, self.settings.replay) for loaded in both)

    def add(self, more: Tally) -> None:
        with self._lock:
            self.tally = self.tally.plus(more)
        self._on_count(self)

    def drain(self) -> Tally:
        with self._lock:
            tally, self.tally = self.tally, Tally()
        return tally

    def count(self, outcome: Outcome) -> None:
        metrics.count(self.candidate.stats, "trial_calls", outcome)
        self.add(Tally(**{outcome: 1}))

    def weigh(self, answer: Tensors | Exception, expected: Tensors) -> None:
        """Count a canary's call that the baseline has answered too."""
        self._count_finding(compare(answer, expected, self.baseline.stats.version, None))

    def count_unproven(self, error: Exception) -> None:
        """Count a canary's failure that could not be tried on the old version."""
        if not self._is_doubtful(error):
            return
        if self.traffic.percent < 100:
            self.count("doubtful")
        elif code_of(error) in _FAULTS:  # the old version gets no calls, so there is no rate to compare with
            self.count("failed")

    def count_baseline(self, error: Exception | None) -> None:
        if error is None:
            self.add(Tally(baseline_answered=1))
        elif self._is_doubtful(error):
            self.add(Tally(baseline_doubtful=1))

    def shadow(self, inputs: Tensors, call: Call) -> None:
        """Have the candidate run a copy of this call later. While it is behind, calls go by uncopied."""
        if len(self._copies) >= MAX_SHADOW_QUEUE or not self.replays:
            return
        if not (sample := take_sample(inputs, call, self.settings.sample_bytes - self._copied_bytes)):
            return
        with self._lock:
            self._copies.append(sample)
            self._copied_bytes += sample.size
            idle = len(self._copies) == 1
        if idle:
            threading.Thread(target=self._run_copies, name="tensorgate-shadow", daemon=True).start()

    def _count_finding(self, finding: Finding | None) -> None:
        if finding and self._complaints < MIN_FAULTS:
            self._complaints += 1
            stats = self.candidate.stats
            log.warning("model %r version %d, on trial: %s", stats.name, stats.version, finding.in_full())
        self.count("failed" if finding else "answered")

    def _is_doubtful(self, error: Exception) -> bool:
        code = code_of(error)
        return code is Code.DEADLINE_EXCEEDED or (code in _FAULTS and not self.replays)

    def _run_copies(self) -> None:
        while True:
            try:
                self._run_copy(self._copies[0])
            except Exception:
                log.exception("model %r: shadowing a call failed", self.candidate.stats.name)
            with self._lock:
                self._copied_bytes -= self._copies.popleft().size
                if not self._copies:
                    return

    def _run_copy(self, sample: Sample) -> None:
        with ExitStack() as pins, suppress(Expired):
            for loaded in (self.candidate, self.baseline):
                if self.verdict or not self._catalog.pin(loaded, calls=0):
                    return
                pins.callback(self._catalog.release, loaded, calls=0)
            pair = Pair(self.candidate, self.baseline, self.settings, self._rehearse)
            finding = pair.examine(sample)
            if not finding or finding.cause != "unchecked":
                self._count_finding(finding)
