"""Contenders without a server: plain functions, and ONNX Runtime at its best."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from benchmarks import CORES
from benchmarks.cases import Contender, Sample, fastest, timing
from benchmarks.models import Model, Tensors


def time_calls(functions: Sequence[Callable[[], object]], seconds: float, rows: int = 1) -> Sample:
    """Calls each function over and over, on a thread of its own. A call adds `rows` to the rate."""

    def repeat(function: Callable[[], object]) -> np.ndarray:
        function()
        moments = [time.perf_counter()]
        while moments[-1] - moments[0] < seconds:
            function()
            moments.append(time.perf_counter())
        return np.diff(moments)

    with ThreadPoolExecutor(len(functions)) as pool:
        streams = list(pool.map(repeat, functions))
    return timing(sum(rows / float(took.mean()) for took in streams), np.concatenate(streams))


@dataclass(frozen=True)
class Arrangement:
    sessions: int
    threads: int
    batch: int

    def __str__(self) -> str:
        return f"sessions {self.sessions}, threads {self.threads}, batch {self.batch}"


def best_batched(model: Model, inputs: Tensors, batches: Sequence[int] = (4, 8, 16, 32, 64)) -> Contender:
    """The runtime's highest rate, over batch sizes and ways to divide the cores between sessions."""
    arrangements = [Arrangement(CORES // n, n, batch) for n in _thread_counts() for batch in batches]
    return _fastest(model, inputs, arrangements)


def best_alone(model: Model, inputs: Tensors) -> Contender:
    """The runtime's shortest time for one call at a time, over thread counts."""
    return _fastest(model, inputs, [Arrangement(1, threads, 1) for threads in _thread_counts()])


def _thread_counts() -> list[int]:
    return sorted({CORES, *(2**power for power in range(CORES.bit_length()))})


def _fastest(model: Model, inputs: Tensors, arrangements: Sequence[Arrangement]) -> Contender:
    @cache
    def session(threads: int, _index: int):
        return model.session(threads)

    def run(how: Arrangement, seconds: float) -> Sample:
        batch = {name: np.repeat(x, how.batch, axis=0) for name, x in inputs.items()}
        calls = [partial(session(how.threads, index).run, None, batch) for index in range(how.sessions)]
        return time_calls(calls, seconds, how.batch)

    candidates = [Contender(str(how), partial(run, how), session.cache_clear) for how in arrangements]
    return fastest("bare-runtime", candidates)
