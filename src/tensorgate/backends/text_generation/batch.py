"""Steps the engine, and hands each step's tokens to the requests that they belong to."""

import asyncio
import itertools
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic
from typing import Any

import numpy as np
import openvino as ov
from openvino_genai import GenerationFinishReason, GenerationStatus

from tensorgate.backends.text_generation.choice import Choice
from tensorgate.backends.text_generation.tally import Tally

log = logging.getLogger(__name__)

_TURNS = 4
"""Of the event loop between steps: enough for a request that has just arrived to join the next."""


class Run:
    """One request as the engine sees it. It has one choice or, in a beam search, all those of a prompt."""

    def __init__(
        self,
        prompt: list[int],
        config: Any,
        choices: list[Choice],
        arrived: float,
        on_echo: Callable[[list[float]], None],
    ) -> None:
        self.prompt = prompt
        self.config = config
        self.choices = choices
        self.out_of_cache = False
        self._end_tokens = set() if config.ignore_eos else config.stop_token_ids
        self._on_echo = on_echo
        self._echoed: list[float] | None = [] if config.echo else None
        self._latest = arrived
        self._started = False

    def collect(self, handle: Any, tally: Tally) -> None:
        """Never reads before `can_read`, since that would wait, holding the interpreter's lock."""
        before = sum(choice.generated for choice in self.choices)
        while handle.can_read():
            outputs = sorted(handle.read().values(), key=lambda output: -output.score)
            for choice, output in zip(self.choices, outputs, strict=False):  # spare beams are dropped
                self._take(choice, output)
        if (status := handle.get_status()) != GenerationStatus.RUNNING:
            self.out_of_cache = status == GenerationStatus.IGNORED
            for choice in self.choices:
                choice.end("length")
        if count := sum(choice.generated for choice in self.choices) - before:
            now = monotonic()
            tally.generated_tokens += count
            if self._started:
                for _ in range(count):
                    tally.time_between_tokens_seconds.add((now - self._latest) / count)
            else:
                tally.time_to_first_token_seconds.add(now - self._latest)
            self._latest, self._started = now, True

    def _take(self, choice: Choice, output: Any) -> None:
        for token, logprob in zip(output.generated_ids, output.generated_log_probs, strict=True):
            if self._echoed is not None:
                self._echoed.append(logprob)
                if len(self._echoed) == len(self.prompt):
                    self._on_echo(self._echoed)
                    self._echoed = None
            else:
                choice.add(token, logprob, token in self._end_tokens)
        if (reason := output.finish_reason) != GenerationFinishReason.NONE:
            choice.end("length" if reason == GenerationFinishReason.LENGTH else "stop")


class Batch:
    """Runs on the process's event loop, which stands still during a step."""

    def __init__(self, pipeline: Any) -> None:
        self.tally = Tally()
        self._pipeline = pipeline
        self._numbers = itertools.count()
        self._runs: dict[Run, tuple[Any, Callable[[], None]]] = {}
        self._stepping: asyncio.Task[None] | None = None

    @contextmanager
    def running(self, run: Run, on_step: Callable[[], None]) -> Iterator[None]:
        prompt = ov.Tensor(np.array([run.prompt], np.int64))
        self._runs[run] = self._pipeline.add_request(next(self._numbers), prompt, run.config), on_step
        self.tally.prompt_tokens += len(run.prompt)
        self._stepping = self._stepping or asyncio.create_task(self._step_until_idle())
        try:
            yield
        finally:
            self._remove(run)

    def gauges(self) -> dict[str, float]:
        """The engine's own figures date from its latest step, so they say nothing once it is idle."""
        engine = self._pipeline.get_metrics()
        running = min(len(self._runs), engine.scheduled_requests)
        return {
            "generation_running": running,
            "generation_waiting": len(self._runs) - running,
            "kv_cache_use_ratio": engine.cache_usage / 100 if self._stepping else 0,
            "kv_cache_bytes": engine.kv_cache_size_in_bytes,
        }

    def _remove(self, run: Run) -> None:
        if entry := self._runs.pop(run, None):
            entry[0].stop()  # the next step frees its blocks

    async def _step_until_idle(self) -> None:
        try:
            while self._pipeline.has_non_finished_requests():
                self._pipeline.step()
                for run, (handle, on_step) in list(self._runs.items()):
                    run.collect(handle, self.tally)
                    if all(choice.finish for choice in run.choices):
                        self._remove(run)
                    on_step()
                for _ in range(_TURNS):
                    await asyncio.sleep(0)
        except Exception:
            log.exception("the engine failed in the middle of a step, and cannot go on")
            os._exit(1)
        self._stepping = None
