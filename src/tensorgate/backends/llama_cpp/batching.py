"""Steps the scheduler on the model's thread, and brings each step's tokens to their requests."""

import asyncio
import itertools
import logging
import os
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from time import monotonic
from typing import NamedTuple

from tensorgate.backends.llama_cpp.scheduler import Scheduler
from tensorgate.backends.llama_cpp.sequence import Sequence
from tensorgate.backends.text_generation.serving import Generation
from tensorgate.core.metrics.stats import Stats

log = logging.getLogger(__name__)

DELIVERY_S = 0.025
"""The tokens of steps that fit in this time are delivered together. Each delivery takes a core from the
next step, which costs a small model a tenth of its speed."""


class _Run(NamedTuple):
    generation: Generation
    echo: str | None


class ContinuousBatch:
    """The generations of one model. It must be used on one event loop, which is free during a step."""

    def __init__(self, scheduler: Scheduler, thread: Executor, stats: Stats) -> None:
        self.busy_since: float | None = None
        self._scheduler, self._thread, self._stats = scheduler, thread, stats
        self._runs: dict[Sequence, _Run] = {}
        self._arrivals: list[Sequence] = []
        self._stepping: asyncio.Task[None] | None = None
        self._write_gauges()

    @contextmanager
    def running(self, generation: Generation, sequence: Sequence, echo: str | None) -> Iterator[None]:
        """With `echo`, the choice begins with that text, and with any scores of the prompt's tokens."""
        self._runs[sequence] = _Run(generation, echo)
        self._arrivals.append(sequence)
        self._stepping = self._stepping or asyncio.create_task(self._step_until_idle())
        try:
            yield
        finally:
            sequence.ended = True  # the next step frees its slot
            self._runs.pop(sequence, None)

    async def _step_until_idle(self) -> None:
        scheduler, loop = self._scheduler, asyncio.get_running_loop()
        try:
            while self._arrivals or scheduler.running or scheduler.waiting:
                arrivals, self._arrivals = self._arrivals, []
                self.busy_since = began = monotonic()
                await loop.run_in_executor(self._thread, self._step, arrivals)
                for sequence, run in list(self._runs.items()):
                    if sequence.cached is not None or sequence.error:  # else it has yet to start
                        run.generation.started = run.generation.started or began
                        self._deliver(sequence, run)
                self._write_gauges()
        except Exception:
            log.exception("the engine failed in the middle of a step, and cannot go on")
            os._exit(1)
        self._stepping = self.busy_since = None

    def _step(self, arrivals: list[Sequence]) -> None:
        """On the model's thread. A first token, a last one and a new request never wait."""
        scheduler, began = self._scheduler, monotonic()
        for steps in itertools.count(1):
            scheduler.step(arrivals if steps == 1 else ())
            are_midway = [
                not each.ended and len(each.tokens) > each.prompt_length + 1 for each in scheduler.running
            ]
            has_time = (monotonic() - began) / steps * (steps + 1) < DELIVERY_S
            if self._arrivals or not (has_time and are_midway and all(are_midway)):
                return

    def _deliver(self, sequence: Sequence, run: _Run) -> None:
        generation, [choice] = run.generation, run.generation.choices
        generation.cached_tokens = sequence.cached or 0
        if run.echo is not None and (sequence.fresh or sequence.finish):
            first = [(sequence.tokens[0], None, ())] if sequence.scores_prompt else []
            choice.echo(run.echo, [*first, *sequence.prompt_scores])
            self._runs[sequence] = run._replace(echo=None)
        for scored in sequence.fresh:
            choice.add(*scored)
        sequence.fresh.clear()
        generation.error = None if choice.finish else sequence.error  # it may have run past a stop string
        if sequence.finish:
            choice.end(sequence.finish)
        if choice.finish or sequence.error:
            sequence.ended = True
            del self._runs[sequence]
        generation.report()

    def _write_gauges(self) -> None:
        scheduler = self._scheduler
        self._stats.gauges = {
            "generation_running": len(scheduler.running),
            "generation_waiting": len(scheduler.waiting) + len(self._arrivals),
            "kv_cache_use_ratio": scheduler.use,
            "kv_cache_bytes": scheduler.bytes,
        }
