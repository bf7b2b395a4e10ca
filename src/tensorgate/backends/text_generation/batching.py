"""The two ways in which a language model's sequences are run: in GenAI's batch, or stepwise beside it.

Both work on the process's event loop, which stands still during a step.
"""

import asyncio
import itertools
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from time import monotonic
from typing import Any, NamedTuple

import numpy as np
import openvino as ov
from openvino_genai import GenerationFinishReason, GenerationStatus

from tensorgate.backends.failures import one_line
from tensorgate.backends.text_generation import beams, stepwise
from tensorgate.backends.text_generation.cache_budget import CacheBudget
from tensorgate.backends.text_generation.serving import Generation
from tensorgate.core.metrics.stats import Stats
from tensorgate.core.tasks.generation import ContextExceeded
from tensorgate.errors import Internal, InvalidArgument, Overloaded

log = logging.getLogger(__name__)

MAX_STEPWISE = 4
"""Sequences that are run stepwise at once. Each has a KV cache of its own."""
_PROMPT_STEP = 256
_TURNS = 4
"""Of the event loop between steps: enough for a request that has just arrived to join the next."""
_QUIET_S, _MOST_GATHERING_S = 0.003, 0.03
"""A step with new prompts waits for a pause in their coming, up to a limit."""
_UNLIMITED = 2**64 - 1

Opener = Callable[[list[int]], tuple[stepwise.Decoder, list[int]]]
"""Gives a prompt a decoder of its own, and the tokens which that must read first."""


class VisionPrompt(NamedTuple):
    """What GenAI takes in place of a vision-language model's tokens, which it counts only at the end."""

    text: str
    pictures: list[ov.Tensor]
    context: int
    max_tokens: int | None
    """None lets the answer have what is left of the context."""

    def limit(self, config: Any) -> int:
        """Set the lengths in `config`, and return the tokens for which the prompt must leave room.

        GenAI's batch refuses a prompt that reaches `max_length`. With no `max_new_tokens`, answers end there.
        """
        wanted = 1 if self.max_tokens is None else self.max_tokens
        config.max_length = self.context - wanted + 1
        if self.max_tokens is None:
            config.max_new_tokens = _UNLIMITED
        return wanted


class _Entry(NamedTuple):
    add: Callable[[], Any]
    """Puts the generation into the pipeline, and gives its handle."""
    pictures: int


class ContinuousBatch:
    """The generations in GenAI's pipeline. It steps them while there are any, and hands each its tokens."""

    def __init__(self, pipeline: Any, stats: Stats, step_tokens: int, budget: CacheBudget | None) -> None:
        self._pipeline = pipeline
        self._stats = stats
        self._step_tokens = step_tokens
        self._numbers = itertools.count(1)
        self._budget, self._has_shed = budget, False
        self._entries: dict[Generation, _Entry] = {}
        """In the order of arrival."""
        self._handles: dict[Generation, Any] = {}
        """Of those that are in the pipeline. The others wait for room in the cache."""
        self._uncounted: set[Generation] = set()
        """Those whose prompts have a length that only the engine knows."""
        self._new_tokens = 0
        """In the prompts that have come since the latest step."""
        self._stepping: asyncio.Task[None] | None = None
        self._write_gauges()

    @contextmanager
    def running(
        self, generation: Generation, config: Any, vision: VisionPrompt | None = None
    ) -> Iterator[None]:
        def add() -> Any:
            if vision:
                return self._add_vision(vision, config)
            prompt = ov.Tensor(np.array([generation.prompt], np.int64))
            return self._pipeline.add_request(next(self._numbers), prompt, config)

        self._handles[generation] = add()  # even if it has to wait, so that a bad one is refused now
        self._entries[generation] = _Entry(add, len(vision.pictures) if vision else 0)
        if vision:
            self._uncounted.add(generation)
        self._new_tokens += len(generation.prompt)
        self._stepping = self._stepping or asyncio.create_task(self._step_until_idle())
        try:
            yield
        finally:
            self._remove(generation)

    def _add_vision(self, prompt: VisionPrompt, config: Any) -> Any:
        wanted = prompt.limit(config)
        try:
            return self._pipeline.add_request(next(self._numbers), prompt.text, prompt.pictures, config)
        except RuntimeError as error:
            if "'max_length' must be greater" not in str(error):
                raise InvalidArgument(f"the model cannot read this prompt: {one_line(error)}") from None
            raise ContextExceeded(
                f"this model's maximum context length is {prompt.context} tokens, and the prompt with its "
                f"pictures leaves no room for {wanted} more; shorten it, or send fewer or smaller pictures"
            ) from None

    def _remove(self, generation: Generation) -> None:
        self._uncounted.discard(generation)
        self._entries.pop(generation, None)
        self._withdraw(generation)

    def _withdraw(self, generation: Generation) -> None:
        if handle := self._handles.pop(generation, None):
            handle.stop()  # the next step frees its blocks

    async def _step_until_idle(self) -> None:
        try:
            while self._pipeline.has_non_finished_requests() or len(self._entries) > len(self._handles):
                await self._gather()
                if self._budget:
                    self._admit(self._budget)
                self._step()
                if self._budget:
                    self._shed(self._budget)
                # No request may see that it has ended before its prompt is counted, which takes a step more.
                while self._pipeline.has_non_finished_requests() and any(map(_ended, self._uncounted)):
                    self._step()
                self._write_gauges()
                await _pause()
        except Exception:
            log.exception("the engine failed in the middle of a step, and cannot go on")
            os._exit(1)
        self._stepping = None
        self._write_gauges()

    async def _gather(self) -> None:
        """Let a burst of requests begin in one step.

        A step with prompts costs as much as some 40 tokens more, and no request arrives while it runs.
        """
        seen, deadline = 0, monotonic() + _MOST_GATHERING_S
        while seen < self._new_tokens < self._step_tokens and monotonic() < deadline:
            seen = self._new_tokens
            await asyncio.sleep(_QUIET_S)
        self._new_tokens = 0

    def _admit(self, budget: CacheBudget) -> None:
        """Of the generations that have not begun, leave in the pipeline the oldest that fit the cache."""
        if all(each.started for each in self._entries):
            return
        limit, total = budget.limit(self._pipeline.get_metrics().kv_cache_size_in_bytes), 0.0
        for generation, entry in list(self._entries.items()):
            is_new = not (generation.started or _ended(generation))
            if is_new and budget.need(generation, entry.pictures, answer=0) > limit:
                self._refuse(generation, budget)
                continue
            is_first, total = not total, total + budget.need(generation, entry.pictures)
            if is_new and total > limit and not is_first:
                self._withdraw(generation)
            elif generation not in self._handles:
                self._handles[generation] = entry.add()

    def _shed(self, budget: CacheBudget) -> None:
        """If answers have outgrown the limit, fail the youngest. GenAI has no way to resume one."""
        metrics = self._pipeline.get_metrics()
        used = (allocated := metrics.kv_cache_size_in_bytes) * metrics.cache_usage / 100
        limit = budget.limit(allocated)
        self._has_shed = used > limit and not self._has_shed  # their blocks count for one step more
        if self._has_shed:
            for generation in list(self._handles)[int(len(self._handles) * limit / used) :]:
                self._refuse(generation, budget)

    def _refuse(self, generation: Generation, budget: CacheBudget) -> None:
        generation.error = budget.refusal()
        generation.stepped.set()
        self._remove(generation)

    def _step(self) -> None:
        began = monotonic()
        self._pipeline.step()
        for generation, handle in list(self._handles.items()):
            generation.started = generation.started or began
            if not _ended(generation):  # the engine may call one that we stopped out of memory
                _collect(generation, handle)
            generation.report()
            if _ended(generation):
                handle.stop()
                with suppress(RuntimeError):  # the engine has yet to drop it
                    if generation in self._uncounted:
                        generation.correct_prompt(handle.get_perf_metrics().get_num_input_tokens())
                    self._remove(generation)

    def _write_gauges(self) -> None:
        """The pipeline's own figures date from its latest step, so they say nothing once it is idle."""
        metrics = self._pipeline.get_metrics()
        running = min(len(self._handles), metrics.scheduled_requests)
        self._stats.gauges = {
            "generation_running": running,
            "generation_waiting": len(self._entries) - running,
            "kv_cache_use_ratio": metrics.cache_usage / 100 if self._stepping else 0,
            "kv_cache_bytes": metrics.kv_cache_size_in_bytes,
        }


def _ended(generation: Generation) -> bool:
    return all(choice.finish for choice in generation.choices)


def _collect(generation: Generation, handle: Any) -> None:
    """Never reads before `can_read`, since that would wait, holding the interpreter's lock."""
    limit = generation.decoding.max_new_tokens  # which GenAI may not have, for a `VisionPrompt`
    while handle.can_read():
        outputs = sorted(handle.read().values(), key=lambda output: -output.score)
        for choice, output in zip(generation.choices, outputs, strict=False):  # spare beams are dropped
            for token, logprob in zip(output.generated_ids, output.generated_log_probs, strict=True):
                if choice.generated == limit:
                    choice.end("length")
                choice.add(token, logprob)
            if (reason := output.finish_reason) != GenerationFinishReason.NONE:
                choice.end("length" if reason == GenerationFinishReason.LENGTH else "stop")
            elif choice.generated == limit:
                choice.end("length")
    if (status := handle.get_status()) != GenerationStatus.RUNNING:
        if status == GenerationStatus.IGNORED:
            generation.error = Overloaded(
                "the request does not fit the model's KV cache; shorten it, or raise cache_size"
            )
        for choice in generation.choices:
            choice.end("length")


class StepwiseDecoding:
    """The generations that GenAI would get wrong, or cannot run. Their model is compiled on first use."""

    def __init__(self, compile_model: Callable[[], Opener]) -> None:
        self._compile = compile_model
        self._compiled: asyncio.Task[Opener] | None = None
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
        self, compiled: asyncio.Task[Opener], generation: Generation, alternatives: int, echo: str | None
    ) -> None:
        try:
            async with self._slots:
                opener = await asyncio.shield(compiled)
                generation.started = monotonic()
                for _ in _steps(opener, generation, alternatives, echo):
                    generation.report()
                    await _pause()
        except Exception as error:
            generation.error = Internal(f"the model failed: {one_line(error)}")
        generation.report()


def _steps(opener: Opener, generation: Generation, top: int, echo: str | None) -> Iterator[None]:
    decoder, prompt = opener(generation.prompt)
    echoed: list[stepwise.Scored] = []
    while (start := decoder.length) < len(prompt) - 1:  # the last token's logits belong to the answer
        logits = decoder.read(prompt[: min(start + _PROMPT_STEP, len(prompt) - 1)])[0]
        if echo is not None:
            echoed += map(partial(stepwise.scored, top=top), prompt[start + 1 : decoder.length + 1], logits)
        yield
    if echo is not None:
        for choice in generation.choices:
            choice.echo(echo, [(prompt[0], None, []), *echoed])
    if not _ended(generation):
        write = _write_beams if generation.decoding.num_beams > 1 else _write_tokens
        yield from write(decoder, prompt, generation, top)


def _write_tokens(
    decoder: stepwise.Decoder, prompt: list[int], generation: Generation, top: int
) -> Iterator[None]:
    tokens, config, [choice] = list(prompt), generation.decoding, generation.choices
    random = np.random.default_rng(config.seed % 2**32)
    while not choice.finish:
        logits = decoder.read(tokens)[0][-1]
        scores = stepwise.constrained(logits, tokens, len(prompt), config)
        tokens.append(token := stepwise.choose(scores, config, random))
        choice.add(*stepwise.scored(token, logits, top))
        if token in config.end_tokens or choice.generated == config.max_new_tokens:
            choice.end("stop" if token in config.end_tokens else "length")
        yield


def _write_beams(
    decoder: stepwise.Decoder, prompt: list[int], generation: Generation, top: int
) -> Iterator[None]:
    found = yield from beams.search(decoder, prompt, generation.decoding, top)
    for choice, beam in zip(generation.choices, found, strict=False):  # spare beams are dropped
        for each in beam.written:
            choice.add(*each)
        choice.end("stop" if beam.tokens[-1] in generation.decoding.end_tokens else "length")


async def _pause() -> None:
    for _ in range(_TURNS):
        await asyncio.sleep(0)
