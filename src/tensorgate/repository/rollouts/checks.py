"""The one check of a candidate: replay recent requests on it, and on the old version to compare."""

import logging
import math
import shlex
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import wait
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import NamedTuple, get_args

from tensorgate.config.rollouts import Replay, RolloutSettings
from tensorgate.core.scheduling.threads import in_background
from tensorgate.core.servable import Call, Via, run_blocking
from tensorgate.core.tensors import Tensors
from tensorgate.errors import DeadlineExceeded, Error, Overloaded, Unavailable, code_of
from tensorgate.repository.catalog import Loaded
from tensorgate.repository.rollouts.comparison import (
    breaking_change,
    can_replay,
    can_split,
    compare,
    misfit,
    outputs_with_nan,
    reshapes,
)
from tensorgate.repository.rollouts.samples import Sample
from tensorgate.repository.versions import Finding, LoadReport

log = logging.getLogger(__name__)

RunCall = Callable[[Loaded, Tensors, Call], Tensors]
"""Blocks while it runs a call as the request path would, and records nothing."""

REPLAY = Via("Rollout", "in-process", "replay", infers=False)
MAX_CHECK_S = 30.0
"""For the answers, and again for the timing. A slow model is judged on the requests that fit in it."""
TIMING_ROUNDS = 3
NOISE_S = 0.0002
"""A call that is slower by less than this is not slower."""
_PASSING = (Unavailable, DeadlineExceeded, Overloaded)


class Replayed(NamedTuple):
    outcome: Tensors | Exception
    seconds: float


class Expired(Exception):
    """The old version fails this request now, so it says nothing about the new one."""


class Checker:
    """Checks a new version against the one that it would replace. Every method blocks."""

    def __init__(self, new: Loaded, old: Loaded, settings: RolloutSettings, run_call: RunCall) -> None:
        self._new = new
        self._old = old
        self._settings = settings
        self._run_call = run_call
        self._change: str | None = None

    def check(self, samples: Sequence[Sample], for_trial: bool) -> LoadReport:
        """Whether the new version must be held back, and if not, what kind of trial it can have."""
        finding = self._find_fault(samples, for_trial)
        both = [each.servable.description for each in (self._new, self._old)]
        replays = frozenset(mode for mode in get_args(Replay) if all(can_replay(each, mode) for each in both))
        return LoadReport(finding, splits=not self._change and all(map(can_split, both)), replays=replays)

    def _find_fault(self, samples: Sequence[Sample], for_trial: bool) -> Finding | None:
        """Without samples or a trial, nobody is known to be harmed."""
        if for_trial and not self._old.servable.description.signatures:  # dormant ever since the start
            try:
                run_blocking(self._old.servable.wake(Call(REPLAY, blocking=True)))
            except Error as error:
                return _unchecked(f"version {self._old.stats.version} could not be loaded beside it", error)
        before, after, stats = self._old.servable.description, self._new.servable.description, self._new.stats
        samples = [sample for sample in samples if not misfit(before, sample)]
        meant = self._settings.allow_signature_change or reshapes(
            self._old.copy.recipe.spec, self._new.copy.recipe.spec
        )
        if samples or meant or (for_trial and can_split(before) and can_split(after)):
            misfits = filter(None, (misfit(after, sample) for sample in samples))
            self._change = breaking_change(before, after, shapes=not samples) or next(misfits, None)
        if self._change and not meant:
            command = shlex.join(["tensorgate", "rollout", "promote", stats.name, str(stats.version)])
            text = f"its signature has changed: {self._change}; if that is meant, run: {command}"
            return Finding("signature", text)
        fitting = [sample for sample in samples if not misfit(after, sample)]
        replays = can_replay(after, self._settings.replay)
        if fitting and replays:
            return self._replay(fitting)
        if self._settings.max_drift is not None or self._settings.max_slowdown is not None:
            why = "no recent request fits it" if replays else "its requests may not be replayed"
            log.warning(
                "model %r version %d is not checked for max_drift or max_slowdown, since %s",
                *(stats.name, stats.version, why),
            )
        return None

    def examine(self, sample: Sample) -> Finding | None:
        """Raises `Expired`."""
        limit, old = self._settings.max_drift, self._old.stats.version
        answer = self._run(self._new, sample).outcome
        if isinstance(answer, Overloaded):
            return _unchecked("it could not be run", answer)
        if not isinstance(answer, Exception) and limit is None and not outputs_with_nan(answer):
            return None
        expected = self._run(self._old, sample).outcome
        if not isinstance(expected, Exception):
            return compare(answer, expected, old, limit)
        if not isinstance(expected, _PASSING):
            raise Expired
        # It has answered this request before, but what stops it now may stop the new version too.
        alike = isinstance(answer, _PASSING) or isinstance(expected, Overloaded)
        finding = None if alike else compare(answer, {}, old, None)
        return finding or _unchecked(f"it could not be compared with version {old}", expected)

    def _replay(self, samples: Sequence[Sample]) -> Finding | None:
        """Warm the new version up, and say what is most often wrong with it."""
        results = self._examine_all(samples)
        faults = [(sample, finding) for sample, finding in results if finding]
        # A lone error that does not recur is chance, and a hold would outlast it. A hang is still running.
        if len(faults) == 1 and (error := faults[0][1].error) and not isinstance(error, DeadlineExceeded):
            faults = [(sample, finding) for sample, finding in self._examine_all([faults[0][0]]) if finding]
        if not faults:
            stats, count = self._new.stats, len(results)
            log.info("model %r version %d answered %d recent requests", stats.name, stats.version, count)
            return self._time(samples)
        found = [finding for _, finding in faults]
        found = [finding for finding in found if finding.cause != "unchecked"] or found
        [(cause, count)] = Counter(finding.cause for finding in found).most_common(1)
        first = next(finding for finding in found if finding.cause == cause)
        return first._replace(text=f"on {count} of {len(results)} recent requests {first.text}")

    def _examine_all(self, samples: Sequence[Sample]) -> list[tuple[Sample, Finding | None]]:
        results = []
        for sample in _while_there_is_time(samples):
            with suppress(Expired):
                results.append((sample, self.examine(sample)))
        return results

    def _time(self, samples: Sequence[Sample]) -> Finding | None:
        """The two take turns and the best round counts, so that other load on the host cancels out."""
        if (limit := self._settings.max_slowdown) is None:
            return None
        times, errors = [], []
        for sample in _while_there_is_time(samples):
            rounds = [
                (self._run(self._old, sample), self._run(self._new, sample)) for _ in range(TIMING_ROUNDS)
            ]
            best = [min(run.seconds for run in runs) for runs in zip(*rounds, strict=True)]
            if max(best) < math.inf:
                times.append(best)
            errors += [run.outcome for runs in rounds for run in runs if isinstance(run.outcome, _PASSING)]
        if errors and not times:
            return _unchecked("it could not be timed", errors[0])
        old, new = (sum(pair[side] for pair in times) / max(1, len(times)) for side in (0, 1))
        if new <= max(old * limit, old + NOISE_S):
            return None
        return Finding(
            "latency",
            f"it takes {new * 1e3:.3g} ms a request, and version {self._old.stats.version} "
            f"takes {old * 1e3:.3g} ms; max_slowdown is {limit:g}",
        )

    def _run(self, loaded: Loaded, sample: Sample) -> Replayed:
        """A blocking call with no deadline runs on its caller's thread, and takes none from real calls."""
        call = Call(REPLAY, signature=sample.signature, outputs=sample.outputs, parameters=sample.parameters)
        running = in_background(
            partial(self._run_call, loaded, dict(sample.inputs), call), "tensorgate-replay"
        )
        if not wait([running], patience := loaded.copy.recipe.spec.hang_s).done:
            return Replayed(DeadlineExceeded(f"it gave no answer in {patience:g} s"), math.inf)
        if isinstance(error := running.exception(), Exception):
            return Replayed(error, math.inf)
        _, started, finished = call.ran or (0, call.began, monotonic())
        return Replayed(running.result(), finished - started)


def _unchecked(what: str, error: Exception) -> Finding:
    return Finding("unchecked", f"{what} ({code_of(error).name}); it will be checked again", error)


def _while_there_is_time(samples: Sequence[Sample]) -> Iterator[Sample]:
    give_up = monotonic() + MAX_CHECK_S
    for sample in reversed(samples):
        yield sample
        if monotonic() > give_up:
            return
