"""What a rollout does on the request path: it samples calls, splits those of a trial, and keeps watch."""

import logging
import threading
from collections import deque
from collections.abc import AsyncGenerator, Callable
from contextlib import ExitStack, aclosing, suppress
from functools import partial
from random import random
from time import monotonic, sleep
from typing import Any, Literal

from tensorgate.config.rollouts import MAX_SAMPLE_BYTES, RolloutSettings
from tensorgate.core.metrics.lifecycle import count_rollout
from tensorgate.core.scheduling.threads import in_background
from tensorgate.core.servable import Call
from tensorgate.core.tasks import TENSORS
from tensorgate.core.tensors import Tensors
from tensorgate.errors import Code, DeadlineExceeded, Overloaded, Unavailable, code_of
from tensorgate.repository.catalog import Entry, Loaded, Routable, Router
from tensorgate.repository.rollouts.checks import Checker, Expired, RunCall
from tensorgate.repository.rollouts.comparison import can_replay, compare, outputs_with_nan
from tensorgate.repository.rollouts.samples import Sample, Samples, take_sample
from tensorgate.repository.versions import Finding, Tally, Trial, TrialReport

log = logging.getLogger(__name__)

SAMPLE_EVERY_S = 1.0
"""Once a model's samples are full."""
MAX_SHADOW_QUEUE = 64
MAX_LOGGED_FAILURES = 5
LOOK_EVERY_S = 0.002
"""A watched version's answers are searched for NaN no more often than this, until one is found."""
WASTED_SHARE = 0.1
WASTED_BURST_S = 1.0
"""A watch may spend that share of the time, and this much at once, on calls that both versions fail."""
CRASH_S = 30.0
"""How long a model's process may take to come back, and how long one deadly request explains crashes."""
_FAULTS = (Code.INTERNAL, Code.UNKNOWN, Code.UNAVAILABLE, Code.DATA_LOSS)


class Sampler(Router):
    """The router of a default version with no trial. It sees only the calls that may become samples."""

    def __init__(self, default: Loaded, settings: RolloutSettings, samples: Samples) -> None:
        self.settings = settings
        self._default = default
        self._samples = samples
        self._sample_after = 0.0

    async def run(self, lease: Routable, request: Any, call: Call, named: bool) -> Any:
        result = await lease.run_on(self._default, request, call)
        self._sample(request, call)
        with self._default.stats.lock:
            if self._default.router is self:
                self._default.route_after = self._sample_after
        return result

    def stream(self, lease: Routable, request: Any, call: Call, named: bool) -> AsyncGenerator[Any]:
        return lease.stream_on(self._default, request, call)

    def _sample(self, inputs: Tensors, call: Call) -> None:
        """Until there are enough, every call becomes a sample. After that, one now and then does."""
        default, settings = self._default, self.settings
        if call.began > self._sample_after and default.router:  # without one, its name may be forgotten
            self._sample_after = monotonic() + SAMPLE_EVERY_S
            wanted = settings.samples and call.task is TENSORS
            if wanted and can_replay(default.servable.description, settings.replay):
                sample = take_sample(inputs, call, settings.sample_bytes)
                if sample and self._samples.add(default.copy.name, sample, settings):
                    self._sample_after = 0.0


class TrialRouter(Sampler):
    """The router of a trial's baseline. It splits calls between two versions, and counts how they went.

    Requests call it from any thread, and none of it blocks. `on_report` hears of every call as it ends;
    without it, the counts wait for `report`.
    """

    def __init__(
        self,
        entry: Entry,
        trial: Trial,
        settings: RolloutSettings,
        samples: Samples,
        run_call: RunCall,
        on_report: Callable[[TrialReport], None] | None,
    ) -> None:
        assert entry.latest
        super().__init__(entry.latest, settings, samples)
        self.trial = trial
        self._candidate = entry.serving[trial.version]
        self._run_call = run_call
        self._on_report = on_report
        self._lock = threading.Lock()
        self._tally = Tally()
        self._shadows: deque[Sample] = deque()
        """Waiting to be run, after the first, which is running. A thread lives while there are any."""
        self._shadow_bytes = self._logged = 0

    async def run(self, lease: Routable, request: Any, call: Call, named: bool) -> Any:
        chosen = random() * 100 < self.trial.percent
        if named:
            result = await lease.run_on(self._default, request, call)
        # A pipeline must not mix versions, and a canary's result must not land in the caller's own arrays.
        elif chosen and not (call.via.origin or call.out) and lease.pin(self._candidate):
            result = await self._canary(lease, request, call)
        else:
            try:
                result = await lease.run_on(self._default, request, call)
            except Exception as error:
                self._count_baseline(call, error)
                raise
            self._count_baseline(call, None)
            if chosen or self.trial.shadow:
                self._shadow(request, call)
        self._sample(request, call)
        return result

    def stream(self, lease: Routable, request: Any, call: Call, named: bool) -> AsyncGenerator[Any]:
        return super().stream(lease, request, call, named) if named else self._split(lease, request, call)

    async def _split(self, lease: Routable, request: Any, call: Call) -> AsyncGenerator[Any]:
        """A stream is never run twice. One that its reader leaves counts by what it had done until then."""
        if self._replays(call):  # it has a single result, so the baseline can still step in
            yield await self.run(lease, request, call, named=False)
            return
        chosen = random() * 100 < self.trial.percent and lease.pin(self._candidate)
        for loaded in (self._candidate, self._default) if chosen else (self._default,):
            count = self._count_canary if loaded is self._candidate else partial(self._count_baseline, call)
            answered = False
            try:
                async with aclosing(lease.stream_on(loaded, request, call)) as results:
                    async for result in results:
                        answered = True
                        yield result
            except Exception as error:
                if isinstance(error, Overloaded) and loaded is self._candidate and not answered:
                    continue
                count(error)
                raise
            except BaseException:
                if answered:
                    count(None)
                raise
            count(None)
            return

    def report(self) -> TrialReport:
        with self._lock:
            tally, self._tally = self._tally, Tally()
        stuck = bool(self._candidate.servable.outage())
        return TrialReport(self._candidate.copy.name, self.trial.serials, tally, stuck)

    async def _canary(self, lease: Routable, request: Any, call: Call) -> Any:
        """Where it is safe, the baseline answers what the candidate cannot, which shows who is at fault."""
        replays = self._replays(call)
        try:
            answer = await lease.run_on(self._candidate, request, call)
        except Overloaded:
            return await lease.run_on(self._default, request, call)
        except Exception as error:
            if isinstance(error, DeadlineExceeded) or not replays:
                self._count_canary(error)
                raise
            answer = error
        if not isinstance(answer, Exception) and not (replays and outputs_with_nan(answer)):
            self._count_canary(None)
            return answer
        expected = await lease.run_on(self._default, request, call)
        self._count_finding(compare(answer, expected, self._default.copy.version, None))
        return expected

    def _shadow(self, inputs: Tensors, call: Call) -> None:
        """Have the candidate run a copy of this call later. While it is behind, calls go by uncopied."""
        if len(self._shadows) >= MAX_SHADOW_QUEUE or not self._replays(call):
            return
        if not (sample := take_sample(inputs, call, self.settings.sample_bytes - self._shadow_bytes)):
            return
        with self._lock:
            self._shadows.append(sample)
            self._shadow_bytes += sample.size
            idle = len(self._shadows) == 1
        if idle:
            in_background(self._run_shadows, "tensorgate-shadow")

    def _run_shadows(self) -> None:
        while True:
            try:
                self._run_shadow(self._shadows[0])
            except Exception:
                log.exception("model %r: shadowing a call failed", self._candidate.copy.name)
            with self._lock:
                self._shadow_bytes -= self._shadows.popleft().size
                if not self._shadows:
                    return

    def _run_shadow(self, sample: Sample) -> None:
        with ExitStack() as pins, suppress(Expired):
            if not _pin(pins, self._candidate, self._default):
                return
            finding = Checker(self._candidate, self._default, self.settings, self._run_call).examine(sample)
            if not finding or finding.cause != "unchecked":
                self._count_finding(finding)

    def _replays(self, call: Call) -> bool:
        both = (self._candidate, self._default)
        able = all(can_replay(loaded.servable.description, self.settings.replay) for loaded in both)
        return able and call.task is TENSORS

    def _count_canary(self, error: Exception | None) -> None:
        """For a call that was not tried on the baseline."""
        if error is None:
            self._count("answered")
        elif self.trial.percent < 100 and code_of(error) in (Code.DEADLINE_EXCEEDED, *_FAULTS):
            self._count("doubtful")
        elif code_of(error) in _FAULTS:  # the old version gets no calls, so there is no rate to compare with
            self._count("failed")

    def _count_baseline(self, call: Call, error: Exception | None) -> None:
        if error is None:
            self._add(Tally(baseline_answered=1))
        elif isinstance(error, DeadlineExceeded) or (code_of(error) in _FAULTS and not self._replays(call)):
            self._add(Tally(baseline_doubtful=1))

    def _count_finding(self, finding: Finding | None) -> None:
        if finding and self._logged < MAX_LOGGED_FAILURES:
            self._logged += 1
            copy = self._candidate.copy
            log.warning("model %r version %d, on trial: %s", copy.name, copy.version, finding.in_full())
        self._count("failed" if finding else "answered")

    def _count(self, outcome: Literal["answered", "failed", "doubtful"]) -> None:
        count_rollout(self._candidate.stats, "trial_calls", outcome)
        self._add(Tally(**{outcome: 1}))

    def _add(self, more: Tally) -> None:
        with self._lock:
            self._tally = self._tally.plus(more)
        if self._on_report:
            self._on_report(self.report())


class WatchRouter(Sampler):
    """The router of a version that has just taken over, while the copy before it stands by.

    It sees every call that fails, but few of the others, so those cost nothing more. The old copy runs each
    that failed or gave NaN. Only if it does better does the call count, and then the client gets its answer.
    """

    def __init__(
        self,
        entry: Entry,
        settings: RolloutSettings,
        samples: Samples,
        run_call: RunCall,
        on_report: Callable[[TrialReport], None] | None,
    ) -> None:
        assert entry.latest
        assert entry.previous
        super().__init__(entry.latest, settings, samples)
        self.previous = entry.previous
        self._run_call = run_call
        self._on_report = on_report
        self._lock = threading.Lock()
        self._answered = self._calls_answered()
        self._failed = self._logged = self._unconfirmed = 0
        self._seen_nan = False
        self._wasted_until = self._deadly_until = 0.0

    async def run(self, lease: Routable, request: Any, call: Call, named: bool) -> Any:
        if call.task is not TENSORS:  # only tensors can be compared
            return await lease.run_on(self._default, request, call)
        try:
            answer = await lease.run_on(self._default, request, call)
        except Exception as error:
            return await self.recover(lease, request, call, named, error)
        self._sample(request, call)
        began, has_nan = monotonic(), outputs_with_nan(answer)
        now = monotonic()
        look_after = 0.0 if self._seen_nan else now + max(LOOK_EVERY_S, 50 * (now - began))
        with self._default.stats.lock:
            if self._default.router is self:
                self._default.route_after = min(self._sample_after, look_after)
        better = await self._ask_previous(lease, request, call, answer) if has_nan and not named else None
        return answer if better is None else better

    async def recover(
        self, lease: Routable, inputs: Tensors, call: Call, named: bool, error: Exception
    ) -> Tensors:
        if isinstance(error, Overloaded | DeadlineExceeded):
            raise error
        if isinstance(error, Unavailable) and monotonic() < self._deadly_until:
            raise error
        if named or (better := await self._ask_previous(lease, inputs, call, error)) is None:
            raise error
        return better

    def report(self) -> TrialReport:
        with self._lock:
            before, self._answered = self._answered, self._calls_answered()
            tally, self._failed = Tally(self._answered - before, self._failed), 0
        copy = self._default.copy
        return TrialReport(copy.name, (copy.serial, self.previous.copy.serial), tally, stuck=False)

    async def _ask_previous(
        self, lease: Routable, inputs: Tensors, call: Call, outcome: Tensors | Exception
    ) -> Tensors | None:
        """The old copy's answer, if it is better and may be given. A pipeline must not mix versions."""
        began, finding = monotonic(), None
        if call.out or self._wasted_until - began > WASTED_BURST_S / WASTED_SHARE:
            return None
        if not lease.pin(self.previous):
            return None
        try:
            expected: Tensors = await lease.run_on(self.previous, inputs, call)
            finding = compare(outcome, expected, self.previous.copy.version, None)
        except Exception as error:
            if isinstance(error, Unavailable):
                self._deadly_until = monotonic() + CRASH_S
        finally:
            lease.move_to(self._default)
        if finding is None:
            self._wasted_until = max(self._wasted_until, began) + (monotonic() - began) / WASTED_SHARE
            return None
        if isinstance(outcome, Unavailable):
            self._suspect(inputs, call)
        else:
            self._count(finding, 1)
        if call.via.origin:
            return None
        lease.move_to(self.previous)
        return expected

    def _suspect(self, inputs: Tensors, call: Call) -> None:
        """A call that found the model down may be a bystander. One at a time is tried again, to find out."""
        with self._lock:
            self._unconfirmed += 1
            if self._unconfirmed > 1:
                return
        sample = take_sample(inputs, call, MAX_SAMPLE_BYTES)
        in_background(lambda: self._confirm(sample), "tensorgate-watch")

    def _confirm(self, sample: Sample | None) -> None:
        finding = None
        try:
            finding = sample and self._fails_again(sample) and self._fails_again(sample)
        finally:
            with self._lock:
                calls, self._unconfirmed = self._unconfirmed, 0
        if finding and monotonic() > self._deadly_until:
            self._count(finding, calls)

    def _fails_again(self, sample: Sample) -> Finding | None:
        give_up = monotonic() + CRASH_S
        with ExitStack() as pins, suppress(Expired):
            while self._default.router is self and self._default.servable.outage():
                if monotonic() > give_up:
                    return None
                sleep(0.05)
            if not _pin(pins, self._default, self.previous):
                return None
            found = Checker(self._default, self.previous, self.settings, self._run_call).examine(sample)
            if found and found.cause == "errors" and not isinstance(found.error, DeadlineExceeded):
                return found
        return None

    def _count(self, finding: Finding, calls: int) -> None:
        if finding.cause == "nan":
            self._seen_nan, self._default.route_after = True, 0.0
        if self._logged < MAX_LOGGED_FAILURES:
            self._logged += 1
            copy = self._default.copy
            log.warning(
                "model %r version %d, since its promotion: %s", copy.name, copy.version, finding.in_full()
            )
        if self._on_report:  # apart, since earlier answers make up for no later failure
            self._on_report(self.report())
        with self._lock:
            self._failed += calls
        if self._on_report:
            self._on_report(self.report())

    def _calls_answered(self) -> int:
        outcomes = self._default.stats.snapshot().outcomes
        return sum(count for (via, code), count in outcomes.items() if via.infers and code is Code.OK)


def _pin(pins: ExitStack, *copies: Loaded) -> bool:
    """Keep them open until `pins` closes. False if one has closed already."""
    for loaded in copies:
        if not loaded.pin(calls=0):
            return False
        pins.callback(loaded.release, calls=0)
    return True
