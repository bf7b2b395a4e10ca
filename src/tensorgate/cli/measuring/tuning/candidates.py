"""Loads candidates, holds their answers to the default's, and measures those that pass."""

import asyncio
import hashlib
import math
import pickle
import random
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle, islice
from typing import Any, Self

import uvloop

from tensorgate.cli.measuring.answers import relative_error
from tensorgate.cli.measuring.samples import InputOptions
from tensorgate.cli.measuring.tuning.accuracy import MEASURES, Bound, Measure, errors
from tensorgate.cli.measuring.tuning.measurement import Goal, LoadedCandidate, Measurement
from tensorgate.cli.measuring.tuning.subject import (
    DEFAULT,
    Overrides,
    TunedModel,
    batch_limits,
    layouts,
    runtimes_for,
)
from tensorgate.cli.measuring.tuning.workload import workload_for
from tensorgate.core.scheduling.rows import row_count
from tensorgate.core.servable import Description
from tensorgate.core.tasks import TENSORS
from tensorgate.core.tensors import Tensors
from tensorgate.errors import ConfigError, Error
from tensorgate.repository.rollouts.comparison import compare

SAME_ANSWER = 1e-3
"""The relative error that full precision may show, since runtimes add up in different orders."""
TIMED_ALONE = 4
INT8_ALONE = 16
"""Requests whose answers must be the same alone as under load."""
SETTLING_S = 0.05
MIN_INPUTS = 32
MAX_CALIBRATION = 128


@dataclass(slots=True)
class Candidate:
    settings: Overrides
    refusal: str | None = None
    error: float | None = None
    """Against the default's answers: the worst relative one, or at lower precision by the user's measures."""
    by_measure: dict[Measure, float] = field(default_factory=dict)
    """At lower precision, what the error would be if that measure judged every output."""
    too_inexact: bool = False
    varies_with_batch: bool = False
    alone_ms: float | None = None
    """Of one call at a time."""
    readings: list[Measurement] = field(default_factory=list)
    against_default: float | None = None


class Candidates:
    """The settings that have been tried for one model, with the loaded copies of those still in the search.

    Use it in a `with` block, which loads the default. Only settings that `admit` has passed can be scored.
    """

    def __init__(
        self, subject: TunedModel, input_options: InputOptions, goal: Goal, cores: int, bound: Bound | None
    ) -> None:
        """Without a `bound`, precision is not lowered."""
        self.subject, self.goal, self.cores = subject, goal, cores
        self.tried: dict[Overrides, Candidate] = {}
        self._input_options = input_options
        self._bound = bound
        self._loaded: dict[Overrides, LoadedCandidate] = {}
        self._latest: dict[Overrides, Measurement] = {}
        self._loop = asyncio.Runner(loop_factory=uvloop.new_event_loop)

    def __enter__(self) -> Self:
        default = self._loaded[DEFAULT] = LoadedCandidate(self.subject.spec(DEFAULT), self.cores)
        try:
            self.path, self.version = default.path, default.version
            self._runtimes = runtimes_for(default.path)
            if not self._runtimes:
                raise ConfigError(f"{self.subject.name!r} is a Python model, which has no settings to tune")
            self.workload = workload_for(
                self.subject.task, default.description, self.path, self._input_options
            )
            default.task = self.workload.task
            self.measures = self.workload.measures(self._bound) if self._bound else {}
            self.calibration, self.held_out = divide(self.workload.requests if self._bound else ())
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

    def layouts(self, quantized: Sequence[Overrides] = ()) -> list[Overrides]:
        """Those of the model's own files, and those of each INT8 version."""
        smaller_floats = self._bound is not None and _has_smaller_floats(self.subject.spec(DEFAULT).device)
        return layouts(self._runtimes, self.cores, smaller_floats) + [
            replace(settings, slots=layout.slots, threads=layout.threads)
            for settings in quantized
            for layout in layouts([settings.runtime or ""], self.cores, False)[1:]
        ]

    def batch_limits(self, layout: Overrides) -> list[Overrides]:
        """For a layout that is loaded. Batching that the user has set is theirs to keep."""
        is_automatic = self.subject.spec(layout).batching == "auto"
        if (
            self.workload.task is not TENSORS
            or not is_automatic
            or not self._loaded[layout].rows_are_independent
        ):
            return []
        rows = max(row_count(request) or 1 for request in self.workload.requests)
        return batch_limits(layout, self.goal.in_flight, rows)

    def admit(self, settings: Overrides) -> bool:
        """Load it and check it. If it fails, its record says why."""
        candidate = self.tried[settings] = Candidate(settings)
        try:
            if settings not in self._loaded:
                self._loaded[settings] = LoadedCandidate(self.subject.spec(settings), self.cores)
                self._loaded[settings].task = self.workload.task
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
            return list(map(self.workload.answer, self._loop.run(default.alone(self.workload.requests))[0]))
        except Error as error:
            whose = (
                "the inputs" if self._input_options.files else "made-up inputs, so use --shape or --inputs"
            )
            raise ConfigError(f"the model refuses {whose}: {error}") from None

    def _check(self, candidate: Candidate, instance: LoadedCandidate) -> None:
        settings, workload = candidate.settings, self.workload
        if _interface(instance.description) != _interface(self._loaded[DEFAULT].description):
            raise ConfigError("its inputs or outputs are not the default's")
        places = self.held_out if settings.int8 else range(len(workload.requests))
        requests, expected = (
            [each[place] for place in places] for each in (workload.requests, self._expected)
        )
        # All go under load, where runs are shared, and some alone, which may take another path.
        in_flight = self.goal.in_flight
        loaded = self._loop.run(instance.together(_cycled(requests, max(len(places), in_flight)), in_flight))
        alone, candidate.alone_ms = self._loop.run(
            instance.alone(_cycled(requests, INT8_ALONE if settings.int8 else TIMED_ALONE))
        )
        loaded, alone = (list(map(workload.answer, each)) for each in (loaded, alone))
        if settings.int8 or settings.lower_precision:
            self._judge(candidate, expected, loaded, alone)
        else:
            candidate.error = max(max(map(relative_error, cycle(expected), each)) for each in (loaded, alone))
            if candidate.error > SAME_ANSWER:
                raise ConfigError(
                    f"its answers have an error of {candidate.error:.2g}; {SAME_ANSWER:g} is allowed"
                )
        # Rounding to 8 bits can turn the last bit of a float, which a batch's shape may decide, into a step.
        if settings.int8 and max(map(relative_error, alone, loaded)) > SAME_ANSWER:
            candidate.varies_with_batch = True
            raise ConfigError("its answers change when calls share a run")
        if self.goal.p99_ms < math.inf:  # find how many calls in flight suit it, before any reading counts
            for _ in range(3):
                self._read(settings, SETTLING_S)

    def _judge(
        self, candidate: Candidate, expected: list[Tensors], loaded: list[Tensors], alone: list[Tensors]
    ) -> None:
        """Hold lower precision to the user's bound, and to what a rollout would ask of a new version."""
        assert self._bound
        count = len(expected)
        passes = [loaded[:count], (alone + loaded[len(alone) :])[:count]]
        found = [errors(self.measures, expected, answers) for answers in passes]
        candidate.error, output = max((error, name) for each in found for name, error in each.items())
        candidate.by_measure = {
            measure: max(errors(dict.fromkeys(self.measures, measure), expected, passes[0]).values())
            for measure in MEASURES
        }
        candidate.too_inexact = True
        if candidate.error > self._bound.error:
            raise ConfigError(
                f"{output!r} has a {self.measures[output]} error of {candidate.error:.2g}; "
                f"{self._bound.error:g} is allowed"
            )
        if candidate.settings.int8 and self.workload.task is TENSORS:
            rollout = self.subject.spec(DEFAULT).rollout
            for answer, old in zip(loaded, expected, strict=False):
                if finding := compare(answer, old, self.version, rollout.max_drift if rollout else None):
                    raise ConfigError(f"a rollout would hold it back: {finding.text}")
        candidate.too_inexact = False

    def _read(self, settings: Overrides, seconds: float) -> Measurement:
        last = self._latest.get(settings) or Measurement(1, math.inf, 0, self.goal.p99_ms)
        in_flight = self.goal.next_in_flight(last)
        sending_s = max(0.0, seconds - in_flight / last.rate)  # the last calls take time to be answered
        reading = self._loop.run(self._loaded[settings].read(self.workload.requests, in_flight, sending_s))
        self._latest[settings] = reading
        return reading


def divide(requests: Sequence[Any]) -> tuple[list[int], list[int]]:
    """The places of the requests to calibrate on, and of the others. Both are empty if there are too few.

    A repeat counts once, or it could fall on both sides. The order is shuffled, as files are often sorted.
    """
    places = list(
        {hashlib.sha256(pickle.dumps(each)).digest(): n for n, each in enumerate(requests)}.values()
    )
    if len(places) < MIN_INPUTS:
        return [], []
    random.Random(0).shuffle(places)
    count = min(len(places) // 2, MAX_CALIBRATION)
    return places[:count], places[count:]


def _has_smaller_floats(device: str) -> bool:
    """Elsewhere `full_precision: false` could win only by chance, and act unchecked on another CPU."""
    if device != "CPU":
        return True
    import openvino

    return bool(openvino.Core().get_property("CPU", "INFERENCE_PRECISION_HINT") != openvino.Type.f32)


def _cycled(samples: Sequence[Any], count: int) -> list[Any]:
    return list(islice(cycle(samples), count))


def _interface(description: Description) -> object:
    """What clients rely on. One runtime may know more of an output's shape than another."""
    signature = description.signature()
    inputs = {name: (spec.dtype, spec.shape) for name, spec in signature.inputs.items()}
    return description.tasks, inputs, {name: spec.dtype for name, spec in signature.outputs.items()}
