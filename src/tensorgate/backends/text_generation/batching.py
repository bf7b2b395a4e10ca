"""The two ways in which a language model's sequences are run: in GenAI's batch, or stepwise beside it.

Both work on the process's event loop, which stands still during a step.
"""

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

from tensorgate.backends.failures import one_line
from tensorgate.backends.text_generation import stepwise
from tensorgate.backends.text_generation.choice import Scores
from tensorgate.backends.text_generation.serving import Generation
from tensorgate.core.metrics.stats import Stats
from tensorgate.core.tensors import Array
from tensorgate.errors import Internal, Overloaded

log = logging.getLogger(__name__)

MAX_STEPWISE = 4
"""Sequences that are run stepwise at once. Each has a KV cache of its own."""
_PROMPT_STEP = 256
_TURNS = 4
"""Of the event loop between steps: enough for a request that has just arrived to join the next."""


class ContinuousBatch:
    """The generations in GenAI's pipeline. It steps them while there are any, and hands each its tokens."""

    def __init__(self, pipeline: Any, stats: Stats) -> None:
        self._pipeline = pipeline
        self._stats = stats
        self._numbers = itertools.count()
        self._handles: dict[Generation, Any] = {}
        self._stepping: asyncio.Task[None] | None = None
        self._write_gauges()

    @contextmanager
    def running(self, generation: Generation, config: Any) -> Iterator[None]:
        prompt = ov.Tensor(np.array([generation.prompt], np.int64))
        self._handles[generation] = self._pipeline.add_request(next(self._numbers), prompt, config)
        self._stepping = self._stepping or asyncio.create_task(self._step_until_idle())
        try:
            yield
        finally:
            self._remove(generation)

    def _remove(self, generation: Generation) -> None:
        if handle := self._handles.pop(generation, None):
            handle.stop()  # the next step frees its blocks

    async def _step_until_idle(self) -> None:
        try:
            while self._pipeline.has_non_finished_requests():
                began = monotonic()
                self._pipeline.step()
                for generation, handle in list(self._handles.items()):
                    generation.started = generation.started or began
                    _collect(generation, handle)
                    if all(choice.finish for choice in generation.choices):
                        self._remove(generation)
                    generation.report()
                self._write_gauges()
                await _pause()
        except Exception:
            log.exception("the engine failed in the middle of a step, and cannot go on")
            os._exit(1)
        self._stepping = None
        self._write_gauges()

    def _write_gauges(self) -> None:
        """The pipeline's own figures date from its latest step, so they say nothing once it is idle."""
        metrics = self._pipeline.get_metrics()
        running = min(len(self._handles), metrics.scheduled_requests)
        self._stats.gauges = {
            "generation_running": running,
            "generation_waiting": len(self._handles) - running,
            "kv_cache_use_ratio": metrics.cache_usage / 100 if self._stepping else 0,
            "kv_cache_bytes": metrics.kv_cache_size_in_bytes,
        }


def _collect(generation: Generation, handle: Any) -> None:
    """Never reads before `can_read`, since that would wait, holding the interpreter's lock."""
    while handle.can_read():
        outputs = sorted(handle.read().values(), key=lambda output: -output.score)
        for choice, output in zip(generation.choices, outputs, strict=False):  # spare beams are dropped
            for token, logprob in zip(output.generated_ids, output.generated_log_probs, strict=True):
                choice.add(token, logprob)
            if (reason := output.finish_reason) != GenerationFinishReason.NONE:
                choice.end("length" if reason == GenerationFinishReason.LENGTH else "stop")
    if (status := handle.get_status()) != GenerationStatus.RUNNING:
        if status == GenerationStatus.IGNORED:
            generation.error = Overloaded(
                "the request does not fit the model's KV cache; shorten it, or raise cache_size"
            )
        for choice in generation.choices:
            choice.end("length")


class StepwiseDecoding:
    """The generations that GenAI would get wrong. They run on a second compiled copy, made on first use."""

    def __init__(self, compile_model: Callable[[], Any]) -> None:
        self._compile = compile_model
        self._compiled: asyncio.Task[Any] | None = None
        self._slots = asyncio.Semaphore(MAX_STEPWISE)

    @contextmanager
    def running(self, generation: Generation, alternatives: int, echo: str | None) -> Iterator[None]:
        """With `echo`, the choice begins with that text, and with the scores of the prompt's tokens."""
        self._compiled = self._compiled or asyncio.create_task(asyncio.to_thread(self._compile))
        task = asyncio.create_task(self._run(self._compiled, generation, alternatives, echo))
        try:
            yield
        finally:
            task.cancel()

    async def _run(
        self, compiled: asyncio.Task[Any], generation: Generation, alternatives: int, echo: str | None
    ) -> None:
        try:
            async with self._slots:
                decoder = stepwise.Decoder(await asyncio.shield(compiled))
                generation.started = monotonic()
                for _ in _steps(decoder, generation, alternatives, echo):
                    generation.report()
                    await _pause()
        except Exception as error:
            generation.error = Internal(f"the model failed: {one_line(error)}")
        generation.report()


def _steps(decoder: stepwise.Decoder, generation: Generation, top: int, echo: str | None) -> Iterator[None]:
    def scored(token: int, logits: Array) -> tuple[int, float, Scores]:
        logprobs = stepwise.log_softmax(logits)
        likeliest = stepwise.likeliest(logprobs, top).tolist() if top else []
        return token, float(logprobs[token]), [(each, float(logprobs[each])) for each in likeliest]

    tokens, config, [choice] = list(generation.prompt), generation.decoding, generation.choices
    random = np.random.default_rng(config.seed % 2**32)
    echoed: list[tuple[int, float, Scores]] = []
    while (start := decoder.length) < len(tokens):
        logits = decoder.read(tokens[: start + _PROMPT_STEP])[0]
        if echo is not None:
            echoed += map(scored, tokens[start + 1 : decoder.length + 1], logits)
        yield
    if echo is not None:
        choice.echo(echo, [(tokens[0], None, []), *echoed])
    while not choice.finish:
        scores = stepwise.constrained(logits[-1], tokens, len(generation.prompt), config)
        tokens.append(token := stepwise.choose(scores, config, random))
        choice.add(*scored(token, logits[-1]))
        if token in config.end_tokens or choice.generated == config.max_new_tokens:
            choice.end("stop" if token in config.end_tokens else "length")
        yield
        if not choice.finish:
            logits = decoder.read(tokens)[0]


async def _pause() -> None:
    for _ in range(_TURNS):
        await asyncio.sleep(0)
