"""A language model in its own process: it checks a request, runs it, and streams the answer."""

import asyncio
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any

import openvino as ov
from msgspec.structs import replace

from tensorgate.backends import Context
from tensorgate.backends.huggingface import special_tokens, tokenizer_config
from tensorgate.backends.huggingface.chat_template import ChatTemplate
from tensorgate.backends.huggingface.vocabulary import Vocabulary
from tensorgate.backends.text_generation import limits, pipeline
from tensorgate.backends.text_generation.batching import ContinuousBatch, StepwiseDecoding
from tensorgate.backends.text_generation.choice import Choice
from tensorgate.backends.text_generation.prompting import Prompter
from tensorgate.backends.text_generation.serving import Generation, Runs, TextGenerator
from tensorgate.backends.text_generation.settings import Decoding, context_length, model_in
from tensorgate.backends.text_generation.xgrammar import GrammarCompiler
from tensorgate.core.servable import Call, Description
from tensorgate.core.tasks.encoding import TOKENIZE, TokenizeRequest, Tokens
from tensorgate.core.tasks.generation import GENERATE, Chat, GenerateRequest, Prompt, Sampling
from tensorgate.errors import ConfigError, InvalidArgument

MAX_TOKENIZED_CHARACTERS = 2**20


class LanguageModel(TextGenerator):
    """A language model on OpenVINO GenAI's continuous batching. `stream` generates, and `infer` tokenizes.

    Its steps hold up the event loop.
    """

    description = Description.of_tasks(GENERATE.name, GENERATE, TOKENIZE)

    def __init__(self, path: Path, context: Context) -> None:
        spec, stats, threads = context.spec, context.stats, context.threads
        options, path = limits.workable(spec.name, context.options), model_in(path)
        folder = path.parent if path.is_file() else path  # of the files beside a GGUF, only a template counts
        super().__init__(context, options.scheduling.max_num_seqs, options.max_requests)
        self._options = options
        self._context = context_length(path)
        decoding = Decoding.of(path, top_k=options.top_k)
        self._lifted = path.is_dir() and decoding.repetition_penalty == 1
        engine = pipeline.open_pipeline(spec, options, path, threads, self._lifted)
        self._batch = ContinuousBatch(engine, stats)
        properties = pipeline.properties(spec, path, spec.device, threads) | spec.openvino.properties()
        compile_model = partial(ov.Core().compile_model, path / pipeline.MODEL_FILE, spec.device, properties)
        self._stepwise = StepwiseDecoding(compile_model) if path.is_dir() else None

        tokenizer = engine.get_tokenizer()
        tokens = {"bos_token": tokenizer.get_bos_token(), "eos_token": tokenizer.get_eos_token()}
        tokens |= special_tokens(tokenizer_config(folder))
        template = ChatTemplate(folder, tokenizer.get_original_chat_template(), tokens)
        self._prompter = Prompter(template, options)
        self._vocabulary = Vocabulary(tokenizer, path)
        self._compiler = GrammarCompiler(tokenizer, self._vocabulary.size)
        self._pad_token = max(0, tokenizer.get_pad_token_id())
        ends = decoding.eos_token_id or [tokenizer.get_eos_token_id()]
        self._decoding = replace(decoding, eos_token_id=[e for e in ends if 0 <= e < self._vocabulary.size])
        try:
            usual = replace(self._decoding.under(Sampling()), max_new_tokens=2)
            self._always_stepwise = self._needs_stepwise(GenerateRequest(prompts=[]), usual, None)
            pipeline.warm_up(engine, pipeline.generation_config(usual, options, 1, False))
        except InvalidArgument as error:
            raise ConfigError(f"the model's generation_config.json cannot be obeyed: {error}") from None

    def notes(self) -> Mapping[str, str]:
        batching = {"batching": f"off, for {self._always_stepwise}"} if self._always_stepwise else {}
        return {"context": f"{self._context} tokens"} | self._prompter.notes() | batching

    def busy_s(self) -> float:
        return monotonic() - since if (since := self._compiler.busy_since) else 0.0

    async def infer(self, request: TokenizeRequest, call: Call) -> Tokens:
        if (size := sum(map(len, request.texts))) > MAX_TOKENIZED_CHARACTERS:
            raise InvalidArgument(f"the text has {size} characters; the limit is {MAX_TOKENIZED_CHARACTERS}")
        with self._admission.admit(request, call) as ticket:
            ticket.running()
            rows = [await self._vocabulary.encode(text, request.add_special_tokens) for text in request.texts]
        return Tokens(rows, self._pad_token, self._vocabulary.padding_side)

    def sequences_of(self, request: GenerateRequest) -> int:
        beams = self._decoding.under(request.sampling, request.beams).num_beams
        return request.choices // request.n * max(request.n, beams)

    async def prepare(self, request: GenerateRequest, arrived: float, stepped: asyncio.Event) -> Runs:
        options, vocabulary = self._options, self._vocabulary
        decoding = self._decoding.under(request.sampling, request.beams)
        limits.check_options(request, decoding.num_beams, options)
        if decoding.logit_bias:
            raise InvalidArgument("logit_bias is not supported")
        if isinstance(request.prompts, Chat) and request.prompts.pictures:
            raise InvalidArgument("this model reads only text, and the messages have a picture")
        self._check_tokens(decoding.stop_token_ids, "stop_token_ids")
        if decoding.stop_strings and not request.stop:  # Transformers leaves them in the text
            request = replace(request, stop=tuple(decoding.stop_strings), keep_stop=True)
        prompts, add_special_tokens, grammar, new_parser = await self._prompter.prompt(request)
        encoded = [await self._encode(prompt, add_special_tokens) for prompt in prompts]
        lengths = [
            limits.tokens_to_generate(request, decoding, len(e), self._context, options) for e in encoded
        ]
        structure = None
        if grammar:
            limits.check_structured(decoding, options)
            structure = await asyncio.to_thread(self._compiler.checked, grammar)
        stepwise = self._stepwise if self._needs_stepwise(request, decoding, structure) else None
        hidden = {token for token in decoding.end_tokens if token in vocabulary.markers}

        runs, together = {}, request.n if decoding.num_beams > 1 else 1
        for first in range(0, request.choices, together):
            number, nth = divmod(first, request.n)
            prompt, tokens = prompts[number], encoded[number]
            own = replace(decoding, max_new_tokens=lengths[number], seed=decoding.seed + nth)
            choices = [
                Choice(first + i, request, vocabulary.spell, new_parser(), hidden) for i in range(together)
            ]
            generation = Generation(tokens, own, choices, self._stats, arrived, stepped)
            echo = None
            if request.echo:
                echo = prompt if isinstance(prompt, str) else vocabulary.decode(tokens)
            if echo is not None and request.logprobs is None:
                for choice in choices:
                    choice.echo(echo)
                echo = None
            if stepwise:
                runs[generation] = stepwise.running(generation, request.logprobs or 0, echo)
            else:
                config = pipeline.generation_config(own, options, together, request.logprobs is not None)
                if structure:
                    config.structured_output_config = structure
                runs[generation] = self._batch.running(generation, config)
        return runs

    def _needs_stepwise(self, request: GenerateRequest, decoding: Decoding, structure: Any) -> str | None:
        reason = limits.beyond_genai(request, decoding, self._options, self._lifted)
        obstacles = {
            "a response format, a strict tool or a demanded tool call": structure,
            "a beam search (best_of, or the model's num_beams)": decoding.num_beams > 1,
            "a GGUF file": not self._stepwise,
        }
        if reason and (obstacle := next((name for name, there in obstacles.items() if there), None)):
            raise InvalidArgument(f"on this model, {reason} cannot be used with {obstacle}")
        return reason

    async def _encode(self, prompt: Prompt, add_special_tokens: bool) -> list[int]:
        if isinstance(prompt, str):
            return await self._vocabulary.encode_prompt(prompt, add_special_tokens, self._context)
        self._check_tokens(prompt, "the prompt")
        return prompt

    def _check_tokens(self, tokens: list[int], owner: str) -> None:
        if tokens and not 0 <= min(tokens) <= max(tokens) < self._vocabulary.size:
            raise InvalidArgument(
                f"{owner} has a token outside the vocabulary, 0 to {self._vocabulary.size - 1}"
            )
