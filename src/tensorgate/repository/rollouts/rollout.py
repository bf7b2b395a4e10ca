"""The rollouts of one name: what is settling, on trial or barred, and the gate that enforces it."""

import logging
import math
import threading
from collections.abc import Callable, Hashable, Mapping, Set
from time import monotonic
from typing import NamedTuple

from tensorgate.config.rollouts import RolloutSettings
from tensorgate.config.specs import ModelSpec, Spec, VersionPolicy
from tensorgate.core.metrics import rollouts as metrics
from tensorgate.core.servable import Call
from tensorgate.core.tensors import Tensors
from tensorgate.repository.catalog import Catalog
from tensorgate.repository.gate import Gate, HeldBack
from tensorgate.repository.rollouts.checks import Pair, Rehearse
from tensorgate.repository.rollouts.comparison import Finding, can_replay
from tensorgate.repository.rollouts.decisions import Bar, Decision, Traffic, default_version, judge, to_keep
from tensorgate.repository.rollouts.records import Record
from tensorgate.repository.rollouts.samples import Samples, take_sample
from tensorgate.repository.rollouts.trial import Trial
from tensorgate.repository.versions import Entry, Loaded, Recipe

log = logging.getLogger(__name__)

SAMPLE_EVERY_S = 1.0
"""Once a model's samples are full."""
RECHECK_S = 30.0
"""After a check that could not be completed."""


class Shared(NamedTuple):
    """What the rollouts of one engine have in common."""

    catalog: Catalog
    samples: Samples
    rehearse: Rehearse
    revisit_soon: Callable[[str], None]
    on_change: Callable[[], None]


class Rollout(Gate):
    """Decisions are made under `lock` on any thread, and take effect when the name is next reconciled."""

    def __init__(self, entry: Entry, shared: Shared) -> None:
        self.entry = entry
        self.name = entry.spec.name
        self.lock = threading.RLock()
        self.settings: RolloutSettings | None = None
        self.offered: Set[int] = frozenset()
        self.labels: dict[str, int] = {}
        self.barred: dict[int, Bar] = {}
        self.settling: dict[int, tuple[Hashable, float]] = {}
        """Each version's files, and since when they have been as they are."""
        self.vouched: int | None = None
        """The version that the operator has asked for. Its next load is not delayed, checked or tried."""
        self.proven: set[int] = set()
        """Those on offer that have been the default."""
        self.baseline: int | None = None
        """The version that stays the default while a higher one is on trial."""
        self.trial: Trial | None = None
        self.told: Decision | None = None
        """In a process that follows another, what that one has decided."""
        self._shared = shared
        self._was_settling = self.settling
        self._hurry = self._new_settings = self._begun = self._heir = False
        self._watched: Loaded | None = None
        self._sample_at = self._recheck_at = 0.0
        self._shown: Decision | None = None
        self._record: Record | None = None

    # The gate

    def begin(self, spec: Spec, offered: Set[int], retry: bool) -> VersionPolicy:
        if not self._record and offered and spec.rollout and spec.rollout.rollout_state:
            self._recall(Record(spec.rollout.rollout_state, self.name), min(offered))
        with self.lock:
            self._hurry = retry
            self.offered = frozenset(offered) or self.offered
            self._was_settling, self.settling = self.settling, {}
            self._new_settings = spec.rollout != self.settings
            if self._new_settings:
                self._apply_settings(spec.rollout)
            if self._heir and self._begun:
                self.lead()
            self.stale, self._begun = self._heir, True
            if told := self._orders():
                return VersionPolicy(specific=(*told.serving, *told.bars))
            if self.told is None and offered:  # an empty folder may be a mount that has gone for a moment
                self.proven &= self.offered
                known = {*offered, *self.entry.serving}
                self.barred = {version: bar for version, bar in self.barred.items() if version in known}
            return spec.policy

    def screen(self, version: int, recipe: Recipe) -> None:
        with self.lock:
            if (bar := self.barred.get(version)) is None:
                return
            if bar.recipe is None and bar.cause != "operator":  # recalled, so it is about these files
                bar = self.barred[version] = bar._replace(recipe=recipe)
            if bar.covers(recipe) and not self._deserves_new_check(version, bar):
                if version not in self.entry.stats:  # barred without a load here, and the metrics must say so
                    self.entry.stats_for(version)
                    self._shown = None
                raise HeldBack(bar.reason)
            if self.told is None:
                del self.barred[version]

    def waits(self, version: int, recipe: Recipe, seen_before: bool) -> bool:
        with self.lock:
            if told := self._orders():
                return recipe != told.serving.get(version)
            if self.settings is None or self.settings.settle_seconds == 0 or not self.entry.serving:
                return False
            if seen_before or self._hurry or version == self.vouched:
                return False
            files, since = self._was_settling.get(version, (None, 0.0))
            if files != recipe.files:
                since = monotonic()
            elif monotonic() - since >= (self.settings.settle_seconds or 0):
                return False
            self.settling[version] = recipe.files, since
            return True

    def admit(self, version: int, loaded: Loaded) -> None:
        settings, default = self.settings, self.entry.latest
        if settings is None or default is None or self._orders():
            return
        is_new = version > default.stats.version
        old = default if is_new else self.entry.serving.get(version)
        splits = False
        if old and version != self.vouched and isinstance(loaded.recipe.spec, ModelSpec):
            pair = Pair(loaded, old, settings, self._shared.rehearse)
            if finding := pair.check(self._shared.samples.of(self.name), for_trial=is_new and settings.tries):
                self._hold(loaded, finding)
            splits = pair.can_share_calls()
        if is_new:
            with self.lock:
                tries = splits and settings.tries and self.told is None and version != self.vouched
                if not tries:
                    self.baseline = None
                elif self.baseline is None:  # else it may be one that was promoted while this one loaded
                    self.baseline = default.stats.version

    def bars(self, version: int) -> bool:
        loaded = self.entry.serving.get(version)
        return loaded is not None and self._is_barred(version, loaded)

    def keep(self, serving: Set[int], leaving: Set[int]) -> Set[int]:
        with self.lock:
            if not self.stale:  # the pass has dealt with it, and other files in its folder must be checked
                self.vouched = None
            if told := self._orders():  # what serves here stays until the leader's default has loaded
                return serving & told.serving.keys() if told.default in serving else serving
            barred = {version for version in serving if self.bars(version)}
            return to_keep(serving, leaving, barred, self.baseline, self.offered & {*self.labels.values()})

    def arrange(self, serving: Mapping[int, Loaded]) -> int | None:
        with self.lock:
            barred = {version for version, loaded in serving.items() if self._is_barred(version, loaded)}
            top = max(serving.keys() - barred, default=None)
            if told := self._orders():
                self.baseline = told.default if told.default in serving else self.default
            default = default_version(serving.keys(), barred, self.baseline)
            if default != self.baseline or default == top:
                self.baseline = None
            if default is None or top is None or self.baseline is None or (told and not told.traffic):
                self.trial = None
            else:
                self._try(serving[top], serving[default])
            if default is None:
                self._shared.samples.forget(self.name)
                self._sample_at = self._recheck_at = 0.0
            else:
                self.proven.add(default)
            if self._watched:
                self._watched.rollout, self._watched.attend_at = None, math.inf
            self._watched = None
            if default is not None and self.settings and (self.trial or self.settings.samples):
                self._watched = serving[default]
                self._watched.rollout = self
                self._sample_after(self._sample_at)
            return default

    def published(self) -> None:
        self.show()
        if self._record and self.told is None and (serving := self.entry.serving):
            # Files that were overwritten in place are all that a restart has of that version.
            self._record.write({n: bar for n, bar in self.barred.copy().items() if n not in serving})

    # For requests

    def answered(self, loaded: Loaded, inputs: Tensors, call: Call) -> None:
        """Until there are enough, every call becomes a sample. After that, one now and then does."""
        if call.began <= self._sample_at or (settings := self.settings) is None:
            return
        self._sample_after(monotonic() + SAMPLE_EVERY_S)
        if settings.samples and can_replay(loaded.servable.description, settings.replay):
            sample = take_sample(inputs, call, settings.sample_bytes)
            if sample and self._shared.samples.add(self.name, sample, settings):
                self._sample_after(0.0)

    # For `Rollouts`

    @property
    def default(self) -> int | None:
        latest = self.entry.latest
        return latest.stats.version if latest else None

    def decision(self) -> Decision:
        with self.lock:
            failures = {
                version: Bar("load", str(failure.error), failure.recipe)
                for version, failure in self.entry.failures.items()
                if not isinstance(failure.error, HeldBack)
            }
            return Decision(
                {version: loaded.recipe for version, loaded in self.entry.serving.items()},
                self.default,
                self.trial.traffic if self.trial else None,
                self.labels,
                failures | self.barred,
            )

    def show(self) -> None:
        """Tell the metrics and the followers of any change."""
        with self.lock:
            decision = self.decision()
            if decision == self._shown:
                return
            self._shown = decision
            self._show_levels()
        self._shared.on_change()

    def obey(self, told: Decision) -> None:
        with self.lock:
            self.told, self.labels, self.barred, self.stale = told, told.labels, dict(told.bars), True
            if self.trial:
                self.trial.traffic = told.traffic or Traffic(0, False)

    def lead(self) -> None:
        """Stop following. Before the start, one pass first loads what the last leader served."""
        with self.lock:
            self._heir, self.stale = not self._begun, True
            if self._begun:
                self.told = self._shown = None
                self.barred = {version: bar for version, bar in self.barred.items() if bar.cause != "load"}

    def promote(self, version: int, why: str) -> None:
        """With the lock held. For a trial it is the copy that was tried, whatever is on the disk by now."""
        if (trial := self.trial) and trial.candidate.stats.version == version and not trial.verdict:
            trial.verdict, self.baseline = "promote", version
        else:
            self.barred.pop(version, None)
            self.vouched = version
        self.stale = True
        self._note(version, "promoted", f"is promoted {why}", logging.INFO)

    def roll_back(self, version: int, bar: Bar) -> None:
        """With the lock held. A trial's calls go back to its baseline at once."""
        if self.trial and self.trial.candidate.stats.version == version:
            self.trial.verdict, self.trial.traffic = "roll back", Traffic(0, False)
        self.barred[version], self.stale = bar, True
        self._note(version, "rolled_back", f"is {bar.reason}", logging.WARNING)

    def _orders(self) -> Decision | None:
        """With no checks to follow, or no leader's copy yet, a follower loads on its own."""
        return self.told if self.told and self.told.serving and self.settings else None

    def _recall(self, record: Record, lowest: int) -> None:
        """The lowest version on offer is let through, since nothing could serve in its place."""
        bars = {version: bar for version, bar in record.read().items() if version > lowest}
        with self.lock:
            self._record = record
            if not self._orders():
                self.barred = bars | self.barred
                self._recheck_at = monotonic() + RECHECK_S

    def _apply_settings(self, settings: RolloutSettings | None) -> None:
        before, self.settings = self.settings, settings
        if not (settings and settings.samples and before and before.replay == settings.replay):
            self._shared.samples.forget(self.name)
        self._sample_after(0.0)
        if not (settings and settings.tries):
            self.baseline = None
        elif (trial := self.trial) and not trial.verdict and not self.told:
            trial.settings, trial.traffic = settings, Traffic(settings.canary_percent, settings.shadow)
            self._judge(trial)

    def _deserves_new_check(self, version: int, bar: Bar) -> bool:
        """A fault gets one only under new limits, since it could pass once its sample has aged out."""
        default = self.default
        if bar.cause == "unchecked" and not self.told and (self._hurry or monotonic() >= self._recheck_at):
            return True
        if self.told or not self._new_settings or default is None or version < default:
            return False
        if self.settings is None:
            return bar.cause not in ("trial", "operator")
        return bar.cause in ("signature", "drift", "latency")

    def _is_barred(self, version: int, loaded: Loaded) -> bool:
        if (trial := self.trial) and trial.candidate is loaded and trial.verdict == "roll back":
            return True
        bar = self.barred.get(version)
        return bar is not None and bar.covers(loaded.recipe)

    def _hold(self, loaded: Loaded, finding: Finding) -> None:
        version, reason = loaded.stats.version, f"held back: {finding.text}"
        with self.lock:
            if version == self.vouched:
                return
            if not self._is_barred(version, loaded):
                self.barred[version] = Bar(finding.cause, reason, loaded.recipe)
            self._recheck_at = monotonic() + RECHECK_S
        self._note(version, "held_back", f"is held back: {finding.in_full()}", logging.ERROR)
        raise HeldBack(reason)

    def _try(self, candidate: Loaded, baseline: Loaded) -> None:
        trial, settings, shared = self.trial, self.settings, self._shared
        if not settings or (trial and trial.candidate is candidate and trial.baseline is baseline):
            return
        self.trial = trial = Trial(
            candidate, baseline, settings, shared.catalog, shared.rehearse, self._judge
        )
        trial.traffic = (self.told and self.told.traffic) or trial.traffic
        percent, shadow = trial.traffic
        copies = (
            ", and copies of the rest" if trial.replays else "; it is not shadowed unless replay is 'always'"
        )
        log.info(
            "model %r version %d is on trial beside version %d, with %g%% of the calls%s",
            *(self.name, candidate.stats.version, baseline.stats.version, percent, copies if shadow else ""),
        )

    def _judge(self, trial: Trial) -> None:
        tally, settings, version = trial.tally, trial.settings, trial.candidate.stats.version
        if self.told or not (verdict := judge(tally, settings.max_error_rate, settings.promote_after)):
            return
        with self.lock:
            if trial is not self.trial or trial.verdict:
                return
            if verdict == "promote" and trial.candidate.servable.outage():  # a stuck call is in no count
                return
            if verdict == "promote":
                self.promote(version, f"after {tally.calls} calls on trial")
            else:
                reason = (
                    f"rolled back: it failed {tally.failed + tally.doubtful} of {tally.calls} calls on trial"
                )
                self.roll_back(version, Bar("trial", reason, trial.candidate.recipe))
        self._shared.revisit_soon(self.name)

    def _sample_after(self, when: float) -> None:
        with self.lock:
            self._sample_at = when
            if self._watched:
                self._watched.attend_at = 0.0 if self.trial else when

    def _note(self, version: int, decision: str, text: str, level: int) -> None:
        log.log(level, "model %r version %d %s", self.name, version, text)
        if stats := self.entry.stats.get(version):
            metrics.count(stats, "decisions", decision)

    def _show_levels(self) -> None:
        for version, stats in self.entry.stats.items():
            levels: dict[str, float] = {}
            if bar := self.barred.get(version):
                levels[f"held {bar.cause}"] = 1
            if self.trial and self.trial.candidate.stats is stats:
                levels |= {"on_trial": 1, "canary_percent": self.trial.traffic.percent}
            metrics.set_levels(stats, {} if self.told else levels)
