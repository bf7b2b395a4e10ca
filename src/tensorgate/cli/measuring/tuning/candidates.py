"""Loads candidates, holds their answers to the default's, and measures those that pass."""

import asyncio
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import cycle, islice
from typing import Any, Self

import uvloop

from tensorgate.cli.measuring.answers import relative_error
from tensorgate.cli.measuring.samples import InputOptions, samples_for
from tensorgate.cli.measuring.tuning.measurement import Goal, LoadedCandidate, Measurement
from tensorgate.cli.measuring.tuning.subject import (
    DEFAULT,
    Overrides,
    TunedModel,
    batch_limits,
    layouts,
    runtimes_for,
)
from tensorgate.core.scheduling.rows import row_count
from tensorgate.core.servable import Signature
from tensorgate.core.tensors import Tensors
from tensorgate.errors import ConfigError, Error

SAME_ANSWER = 1e-3
"""The relative error that full precision may show, since runtimes add up in different orders."""
TIMED_ALONE = 4
SETTLING_S = 0.05


@dataclass(slots=True)
class Candidate:
    settings: Overrides
    refusal: str | None = None
    error: float | None = None
    """The worst relative error against the default's answers."""
    alone_ms: float | None = None
    """Of one call at a time."""
    readings: list[Measurement] = field(default_factory=list)
    against_default: float | None = None


class Candidates:
    """The settings that have been tried for one model, with the loaded copies of those still in the search.

    Use it in a `with` block, which loads the default. Only settings that `admit` has passed can be scored.
    """

    def __init__(
        self,
        subject: TunedModel,
        input_options: InputOptions,
        goal: Goal,
        cores: int,
        lower_precision: float | None,
    ) -> None:
        """`lower_precision` is the relative error that it may cost. None does not try it."""
        self.goal = goal
        self.tried: dict[Overrides, Candidate] = {}
        self._subject = subject
        self._input_options = input_options
        self._cores = cores
        self._lower_precision = lower_precision
        self._loaded: dict[Overrides, LoadedCandidate] = {}
        self._latest: dict[Overrides, Measurement] = {}
        self._loop = asyncio.Runner(loop_factory=uvloop.new_event_loop)

    def __enter__(self) -> Self:
        default = self._loaded[DEFAULT] = LoadedCandidate(self._subject.spec(DEFAULT), self._cores)
        try:
            self._runtimes = runtimes_for(default.path)
            if not self._runtimes:
                raise ConfigError(f"{self._subject.name!r} is a Python model, which has no settings to tune")
            self._signature = default.signature
            self.samples = samples_for(default.signature.inputs, self._input_options)
            self._expected = self._default_answers(default)
            if not self.admit(DEFAULT):
                raise ConfigError(
                    f"the model does not repeat its own answers ({self.tried[DEFAULT].refusal}), "
                    "so no other settings can be checked"
                )
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: Any) -> None:
        self._loop.close()
        while self._loaded:
            self._loaded.popitem()[1].close()

    def layouts(self) -> list[Overrides]:
        return layouts(self._runtimes, self._cores, self._lower_precision is not None)

    def batch_limits(self, layout: Overrides) -> list[Overrides]:
        """For a layout that is loaded. Batching that the user has set is theirs to keep."""
        counts = [row_count(sample) for sample in self.samples]
        if self._subject.spec(DEFAULT).batching != "auto" or not self._loaded[layout].rows_are_independent:
            return []
        return batch_limits(layout, self.goal.in_flight, max(count or 1 for count in counts))

    def admit(self, settings: Overrides) -> bool:
        """Load it and check it. If it fails, its record says why."""
        candidate = self.tried[settings] = Candidate(settings)
        try:
            if settings not in self._loaded:
                self._loaded[settings] = LoadedCandidate(self._subject.spec(settings), self._cores)
            self._check(candidate, self._loaded[settings])
        except Error as error:
            candidate.refusal = str(error)
            self.drop(settings)
        return candidate.refusal is None

    def score(self, settings: Overrides, seconds: float) -> float:
        """Of a run that takes about this long, or as long as one pass of its calls if that is longer."""
        candidate = self.tried[settings]
        if candidate.refusal:
            return 0.0
        try:
            candidate.readings.append(reading := self._read(settings, seconds))
        except Error as error:
            if settings == DEFAULT:
                raise
            candidate.refusal = str(error)
            return 0.0
        return self.goal.score(reading)

    def drop(self, settings: Overrides) -> None:
        """Free its memory. The default stays, to confirm the winner against."""
        if settings != DEFAULT and (instance := self._loaded.pop(settings, None)):
            instance.close()

    def _default_answers(self, default: LoadedCandidate) -> list[Tensors]:
        try:
            return self._loop.run(default.alone(self.samples))[0]
        except Error as error:
            whose = (
                "the inputs" if self._input_options.files else "made-up inputs, so use --shape or --inputs"
            )
            raise ConfigError(f"the model refuses {whose}: {error}") from None

    def _check(self, candidate: Candidate, instance: LoadedCandidate) -> None:
        if _interface(instance.signature) != _interface(self._signature):
            raise ConfigError("its inputs or outputs are not the default's")
        # All samples go under load, where runs are shared, and some alone, which may take another path.
        count = max(len(self.samples), self.goal.in_flight)
        loaded = self._loop.run(instance.together(_cycled(self.samples, count), self.goal.in_flight))
        alone, candidate.alone_ms = self._loop.run(instance.alone(_cycled(self.samples, TIMED_ALONE)))
        candidate.error = max(
            max(map(relative_error, cycle(self._expected), each)) for each in (loaded, alone)
        )
        allowed = (candidate.settings.lower_precision and self._lower_precision) or SAME_ANSWER
        if candidate.error > allowed:
            raise ConfigError(f"its answers have an error of {candidate.error:.2g}; {allowed:g} is allowed")
        if self.goal.p99_ms < math.inf:  # find how many calls in flight suit it, before any reading counts
            for _ in range(3):
                self._read(candidate.settings, SETTLING_S)

    def _read(self, settings: Overrides, seconds: float) -> Measurement:
        last = self._latest.get(settings) or Measurement(1, math.inf, 0, self.goal.p99_ms)
        in_flight = self.goal.next_in_flight(last)
        sending_s = max(0.0, seconds - in_flight / last.rate)  # the last calls take time to be answered
        reading = self._loop.run(self._loaded[settings].read(self.samples, in_flight, sending_s))
        self._latest[settings] = reading
        return reading


def _cycled(samples: Sequence[Tensors], count: int) -> list[Tensors]:
    return list(islice(cycle(samples), count))


def _interface(signature: Signature) -> object:
    """What clients rely on. One runtime may know more of an output's shape than another."""
    inputs = {name: (spec.dtype, spec.shape) for name, spec in signature.inputs.items()}
    return inputs, {name: spec.dtype for name, spec in signature.outputs.items()}
