"""Replays requests on a new version, and on the old one where that tells whose fault a result is."""

import logging
import math
import shlex
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from queue import Empty, SimpleQueue
from time import monotonic
from typing import NamedTuple

from tensorgate.config.rollouts import RolloutSettings
from tensorgate.errors import DeadlineExceeded, Overloaded, Unavailable
from tensorgate.repository.versions import Loaded
from tensorgate.rollouts.comparison import (
    Finding,
    breaking_change,
    can_replay,
    can_split,
    compare,
    misfit,
    outputs_with_nan,
)
from tensorgate.rollouts.samples import Sample
from tensorgate.servable import Call, Via
from tensorgate.tensors import Tensors

log = logging.getLogger(__name__)

Rehearse = Callable[[Loaded, Tensors, Call], Tensors]
"""Blocks while it runs a call as the request path would, and records nothing."""

REPLAY = Via("Rollout", "in-process", "replay", infers=False)
MAX_CHECK_S = 30.0
"""For the answers, and again for the timing. A slow model is judged on the requests that fit in it."""
TIMING_ROUNDS = 3
NOISE_S = 0.0002
"""A call that is slower by less than this is not slower."""


class Run(NamedTuple):
    outcome: Tensors | Exception
    seconds: float


class Pair:
    """A new version and the one that it would replace. Every method blocks, and may raise `Overloaded`."""

    def __init__(self, new: Loaded, old: Loaded, settings: RolloutSettings, rehearse: Rehearse) -> None:
        self._new = new
        self._old = old
        self._settings = settings
        self._rehearse = rehearse
        self._change: str | None = None

    def check(self, samples: Sequence[Sample], for_trial: bool) -> Finding | None:
        """Why the new version must be held back. Without samples or a trial, nobody is known to be harmed."""
        before, after, stats = self._old.servable.description, self._new.servable.description, self._new.stats
        samples = [sample for sample in samples if not misfit(before, sample)]
        if samples or (for_trial and can_split(before) and can_split(after)):
            misfits = filter(None, (misfit(after, sample) for sample in samples))
            self._change = breaking_change(before, after, shapes=not samples) or next(misfits, None)
        # Whoever edits a model's shape or layout in its configuration means to change its signature.
        meant = self._settings.allow_signature_change or self._new.recipe.spec != self._old.recipe.spec
        if self._change and not meant:
            command = shlex.join(["tensorgate", "rollout", "promote", stats.name, str(stats.version)])
            text = f"its signature has changed: {self._change}; if that is meant, run: {command}"
            return Finding("signature", text)
        fitting = [sample for sample in samples if not misfit(after, sample)]
        return self._replay(fitting) if fitting and can_replay(after, self._settings.replay) else None

    def can_share_calls(self) -> bool:
        """After `check`: whether any call could go to either."""
        return not self._change and all(
            can_split(each.servable.description) for each in (self._new, self._old)
        )

    def examine(self, sample: Sample) -> Finding | None:
        limit = self._settings.max_drift
        answer = self._run(self._new, sample).outcome
        if not isinstance(answer, Exception) and limit is None and not outputs_with_nan(answer):
            return None
        expected = self._run(self._old, sample).outcome
        if isinstance(expected, Unavailable | DeadlineExceeded):
            expected = {}  # it cannot answer now, but a sample is a request that it has answered
        if isinstance(expected, Exception):
            return None
        return compare(answer, expected, self._old.stats.version, limit)

    def _replay(self, samples: Sequence[Sample]) -> Finding | None:
        """Warm the new version up, and say what is most often wrong with it."""
        found, tried = [], 0
        for sample in _while_there_is_time(samples):
            tried += 1
            if finding := self.examine(sample):
                found.append(finding)
        if not found:
            stats = self._new.stats
            log.info("model %r version %d answered %d recent requests", stats.name, stats.version, tried)
            return self._time(samples)
        [(cause, count)] = Counter(finding.cause for finding in found).most_common(1)
        first = next(finding for finding in found if finding.cause == cause)
        return first._replace(text=f"on {count} of {tried} recent requests {first.text}")

    def _time(self, samples: Sequence[Sample]) -> Finding | None:
        """The two take turns and the best round counts, so that other load on the host cancels out."""
        if (limit := self._settings.max_slowdown) is None:
            return None
        times = []
        for sample in _while_there_is_time(samples):
            rounds = [
                (self._run(self._old, sample), self._run(self._new, sample)) for _ in range(TIMING_ROUNDS)
            ]
            best = [min(run.seconds for run in runs) for runs in zip(*rounds, strict=True)]
            if max(best) < math.inf:
                times.append(best)
        old, new = (sum(pair[side] for pair in times) / max(1, len(times)) for side in (0, 1))
        if new <= max(old * limit, old + NOISE_S):
            return None
        return Finding(
            "latency",
            f"it takes {new * 1e3:.3g} ms a request, and version {self._old.stats.version} "
            f"takes {old * 1e3:.3g} ms; max_slowdown is {limit:g}",
        )

    def _run(self, loaded: Loaded, sample: Sample) -> Run:
        """A blocking call with no deadline runs on its own thread, and so takes no worker from real calls."""
        call = Call(REPLAY, signature=sample.signature, outputs=sample.outputs)
        ended: SimpleQueue[Run] = SimpleQueue()

        def work() -> None:
            try:
                outputs = self._rehearse(loaded, dict(sample.inputs), call)
            except Exception as error:
                ended.put(Run(error, math.inf))
            else:
                _, started, finished = call.ran or (0, call.began, monotonic())
                ended.put(Run(outputs, finished - started))

        threading.Thread(target=work, name="tensorgate-replay", daemon=True).start()
        patience = loaded.recipe.spec.hang_s
        try:
            run = ended.get(timeout=patience)
        except Empty:
            return Run(DeadlineExceeded(f"it gave no answer in {patience:g} s"), math.inf)
        if isinstance(run.outcome, Overloaded):
            raise run.outcome
        return run


def _while_there_is_time(samples: Sequence[Sample]) -> Iterator[Sample]:
    give_up = monotonic() + MAX_CHECK_S
    for sample in reversed(samples):
        yield sample
        if monotonic() > give_up:
            return
