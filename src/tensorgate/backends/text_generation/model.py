"""A language model in its own process: it checks a request, runs it, and streams the answer."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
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
from tensorgate.backends.text_generation import grammars, limits, pipeline
from tensorgate.backends.text_generation.batching import ContinuousBatch, Generation, StepwiseDecoding
from tensorgate.backends.text_generation.choice import Choice
from tensorgate.backends.text_generation.parsing import THINK, Parser, Thinking, choose_parsers
from tensorgate.backends.text_generation.settings import Decoding, context_length, model_in
from tensorgate.backends.text_generation.tools import FORMATS, ToolFormat
from tensorgate.core.scheduling.admission import Admission
from tensorgate.core.servable import Call, Description, Servable
from tensorgate.core.tasks.encoding import TOKENIZE, TokenizeRequest, Tokens
from tensorgate.core.tasks.generation import GENERATE, Chat, GenerateRequest, Json, Prompt, Sampling, Update
from tensorgate.errors import ConfigError, InvalidArgument, Overloaded

MAX_TOKENIZED_CHARACTERS = 2**20


class LanguageModel(Servable):
    """A language model on OpenVINO GenAI's continuous batching. `stream` generates, and `infer` tokenizes.

    It must be called on one event loop, which its steps hold up. A request waits in the queue until its first
    step, and then holds a slot. Closing a stream stops its work and frees its cache.
    """

    description = Description.of_tasks(GENERATE.name, GENERATE, TOKENIZE)

    def __init__(self, path: Path, context: Context) -> None:
        spec, stats, threads = context.spec, context.stats, context.threads
        options, path = limits.workable(spec.name, context.options), model_in(path)
        folder = path.parent if path.is_file() else path  # of the files beside a GGUF, only a template counts
        self._options, self._stats, self._sequences = options, stats, 0
        self._admission = Admission(stats, spec.queue, options.scheduling.max_num_seqs)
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
        self._template = ChatTemplate(folder, tokenizer.get_original_chat_template(), tokens)
        self._parsers = choose_parsers(options, self._template.source)
        self._vocabulary = Vocabulary(tokenizer, path)
        self._compiler = grammars.GrammarCompiler(tokenizer, self._vocabulary.size)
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
        if (tools := self._parsers.tools) and tools not in FORMATS:
            tools = f"none ({tools} is not supported)"
        return {
            "context": f"{self._context} tokens",
            "tool parser": tools or "none",
            "reasoning parser": self._parsers.reasoning or "none",
        } | ({"batching": f"off, for {self._always_stepwise}"} if self._always_stepwise else {})

    def busy_s(self) -> float:
        return monotonic() - since if (since := self._compiler.busy_since) else 0.0

    async def infer(self, request: TokenizeRequest, call: Call) -> Tokens:
        if (size := sum(map(len, request.texts))) > MAX_TOKENIZED_CHARACTERS:
            raise InvalidArgument(f"the text has {size} characters; the limit is {MAX_TOKENIZED_CHARACTERS}")
        with self._admission.admit(request, call) as ticket:
            ticket.running()
            rows = [await self._vocabulary.encode(text, request.add_special_tokens) for text in request.texts]
        return Tokens(rows, self._pad_token, self._vocabulary.padding_side)

    async def stream(self, request: GenerateRequest, call: Call) -> AsyncGenerator[Update]:
        decoding, limit = self._decoding.under(request.sampling, request.beams), self._options.max_requests
        if (sequences := request.choices // request.n * max(request.n, decoding.num_beams)) > limit:
            raise InvalidArgument(f"the request asks for {sequences} sequences; the limit is {limit}")
        if self._sequences + sequences > limit:
            raise Overloaded(f"the queue of model {self._stats.name!r} is full, at {limit}; retry later")
        strict = grammars.StrictCheck(request)
        self._sequences += sequences
        try:
            with self._admission.admit(request, call) as ticket, ExitStack() as running:
                runs = await self._prepare(request, decoding, call.began, stepped := asyncio.Event())
                for run in runs.values():
                    running.enter_context(run)
                choices = [choice for each in runs for choice in each.choices]
                read = sum(len(each.prompt) for each in runs)
                with self._stats.lock:
                    self._stats.counts["prompt_tokens", None] += read
                prompt_tokens = read * request.choices // request.n // len(runs)
                if request.streamed:
                    yield Update([], prompt_tokens, 0)
                finished = False
                while not finished:
                    await stepped.wait()
                    stepped.clear()
                    if error := next((each.error for each in runs if each.error), None):
                        raise error
                    ticket.running(next((each.started for each in runs if each.started), None))
                    finished = all(choice.finish for choice in choices)
                    # While a slow client keeps this waiting, its choices gather text for one larger piece.
                    if (finished or request.streamed) and (pieces := [p for c in choices if (p := c.take())]):
                        if strict.wanted:
                            await asyncio.to_thread(strict.see, pieces)
                        generated = sum(choice.generated for choice in choices)
                        yield Update(pieces, prompt_tokens, generated, sum(c.reasoned for c in choices))
        finally:
            self._sequences -= sequences

    async def _prepare(
        self, request: GenerateRequest, decoding: Decoding, arrived: float, stepped: asyncio.Event
    ) -> Mapping[Generation, AbstractContextManager[None]]:
        """The request's generations, each with the block in which it runs."""
        options, vocabulary = self._options, self._vocabulary
        limits.check_options(request, decoding.num_beams, options)
        self._check_tokens(decoding.stop_token_ids, "stop_token_ids")
        if decoding.stop_strings and not request.stop:  # Transformers leaves them in the text
            request = replace(request, stop=tuple(decoding.stop_strings), keep_stop=True)
        given = request.prompts
        chat, prompts = (given, [self._template.render(given)]) if isinstance(given, Chat) else (None, given)
        tools = self._tool_format(chat) if chat and chat.tools else None
        encoded = [await self._encode(prompt, add_special_tokens=not chat) for prompt in prompts]
        lengths = [
            limits.tokens_to_generate(request, decoding, len(e), self._context, options) for e in encoded
        ]
        structure = await self._structure(request, decoding, chat, tools)
        stepwise = self._stepwise if self._needs_stepwise(request, decoding, structure) else None
        new_parser = self._parser(request, chat, str(prompts[0]) if chat else "", tools)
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

    def _tool_format(self, chat: Chat) -> ToolFormat | None:
        name = self._parsers.tools
        if name and name not in FORMATS:
            raise InvalidArgument(f"this model calls tools in the {name} format, which is not supported")
        if not name and (_holds_calls(chat) or self._options.tool_parser != "none"):
            raise InvalidArgument("this model has no tool parser, so it cannot call tools; set tool_parser")
        return FORMATS[name] if name else None

    async def _structure(
        self, request: GenerateRequest, decoding: Decoding, chat: Chat | None, tools: ToolFormat | None
    ) -> Any:
        answer, calls, schemas = request.grammar, None, {}
        if chat and tools and (answer or _holds_calls(chat) or self._options.enable_tool_guided_generation):
            schemas = _schemas(chat)
            calls = tools.grammar(schemas, chat.must_call or bool(answer), chat.many_calls)
            answer = None if chat.must_call else answer
        if not answer and not calls:
            return None
        limits.check_structured(decoding, self._options)
        tag = await asyncio.to_thread(grammars.structural_tag, answer, calls, schemas)
        return await asyncio.to_thread(self._compiler.checked, tag)

    def _parser(
        self, request: GenerateRequest, chat: Chat | None, prompt: str, tools: ToolFormat | None
    ) -> Callable[[], Parser]:
        """A grammar that holds from the first token leaves no room for reasoning."""
        if not chat or request.keep_special_tokens:
            return Parser
        thinking: Thinking = "never"
        if self._parsers.reasoning and not (request.grammar or chat.must_call):
            thinking = "begun" if prompt.rstrip().endswith(THINK) else "maybe"
        return partial(Parser, thinking, tools, _schemas(chat))


def _holds_calls(chat: Chat) -> bool:
    """Whether it asks for something of the tool calls that only a grammar can promise."""
    return chat.must_call or not chat.many_calls or any(tool.get("strict") for tool in chat.tools)


def _schemas(chat: Chat) -> dict[str, Json]:
    return {tool["name"]: tool.get("parameters") or {"type": "object"} for tool in chat.tools}
