"""A language model on OpenVINO GenAI's continuous batching."""

import asyncio
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from time import monotonic
from typing import Any

import openvino as ov
from msgspec.structs import replace

from tensorgate.backends import Context
from tensorgate.backends.text_generation import limits, pipeline, stepwise
from tensorgate.backends.text_generation.batching import ContinuousBatch, Opener, StepwiseDecoding
from tensorgate.backends.text_generation.cache_budget import CacheBudget
from tensorgate.backends.text_generation.exported import ExportedModel, Start
from tensorgate.backends.text_generation.prompting import Prompted
from tensorgate.backends.text_generation.serving import Generation
from tensorgate.backends.text_generation.settings import Decoding, graph_in
from tensorgate.backends.text_generation.xgrammar import GrammarCompiler
from tensorgate.config.generative import TextOptions
from tensorgate.core.tasks.generation import GenerateRequest, Prompt, Sampling
from tensorgate.errors import ConfigError, InvalidArgument


class LanguageModel(ExportedModel):
    """A model that continues its prompt. A request runs in GenAI's batch, unless that would get it wrong."""

    def __init__(self, folder: Path, context: Context) -> None:
        self._spec, self._graph, options = context.spec, graph_in(folder), self._workable(context)
        self._lifted = self.reads_pictures or Decoding.of(folder).repetition_penalty == 1
        engine = pipeline.open_pipeline(self._spec, options, folder, context.threads, self._lifted)
        tokenizer = engine.get_tokenizer()
        super().__init__(folder, context, options, tokenizer, options.scheduling.max_num_seqs)
        self._properties = pipeline.own_properties(self._spec, context.threads)
        is_bounded = options.scheduling.cache_size or "GPU" in self._spec.device  # by GenAI itself
        budget = None if is_bounded else CacheBudget(self._graph, self._properties)
        self._batch = ContinuousBatch(
            engine, context.stats, options.scheduling.max_num_batched_tokens, budget
        )
        self._stepwise = StepwiseDecoding(self._compile_copy)
        self._compiler = GrammarCompiler(tokenizer, self._vocabulary.size)
        try:
            usual = replace(self._decoding.under(Sampling()), max_new_tokens=2)
            self._always_stepwise = self._needs_stepwise(GenerateRequest(prompts=[]), usual, False)
            config = pipeline.generation_config(usual, options, 1, False)
        except InvalidArgument as error:
            raise ConfigError(f"the model's generation_config.json cannot be obeyed: {error}") from None
        pipeline.warm_up(engine, config, self.reads_pictures)

    def notes(self) -> Mapping[str, str]:
        batching = {"batching": f"off, for {self._always_stepwise}"} if self._always_stepwise else {}
        return {**super().notes(), **batching}

    def busy_s(self) -> float:
        return monotonic() - since if (since := self._compiler.busy_since) else 0.0

    def _workable(self, context: Context) -> TextOptions:
        return limits.workable(context.spec.name, context.options)

    async def _plan(self, request: GenerateRequest, decoding: Decoding, prompted: Prompted) -> Start:
        beside_batch = self._needs_stepwise(request, decoding, bool(prompted.grammar))
        structure = await self._structure(decoding, prompted)

        def start(generation: Generation, prompt: Prompt) -> AbstractContextManager[None]:
            if not beside_batch:
                return self._batch.running(generation, self._config(request, generation, structure))
            echo = self._text_of(prompt) if request.echo and request.logprobs is not None else None
            return self._stepwise.running(generation, request.logprobs or 0, echo)

        return start

    async def _structure(self, decoding: Decoding, prompted: Prompted) -> Any:
        if not prompted.grammar:
            return None
        limits.check_structured(decoding, self._options)
        return await asyncio.to_thread(self._compiler.checked, prompted.grammar)

    def _config(self, request: GenerateRequest, generation: Generation, structure: Any) -> Any:
        choices, scored = len(generation.choices), request.logprobs is not None
        config = pipeline.generation_config(generation.decoding, self._options, choices, scored)
        if structure:
            config.structured_output_config = structure
        return config

    def _needs_stepwise(self, request: GenerateRequest, decoding: Decoding, structured: bool) -> str | None:
        reason = limits.beyond_genai(request, decoding, self._options, self._lifted)
        if reason and structured:
            raise limits.conflict(reason, limits.ENFORCED_FORMAT, decoding)
        return reason

    def _compile_copy(self) -> Opener:
        compiled = ov.Core().compile_model(self._graph, self._spec.device, self._properties)
        return lambda prompt: (stepwise.Decoder(compiled), prompt)
