"""A language model in its own process: takes a job, checks it against the model, and streams its answer."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any

from tensorgate.backends.text_generation import limits, native, shapes
from tensorgate.backends.text_generation.batch import Batch, Run
from tensorgate.backends.text_generation.choice import Choice
from tensorgate.backends.text_generation.files import context_length
from tensorgate.backends.text_generation.grammars import Grammars
from tensorgate.backends.text_generation.parsing import THINK, Parser, Thinking, choose_parsers
from tensorgate.backends.text_generation.tally import Report, Tally
from tensorgate.backends.text_generation.template import ChatTemplate
from tensorgate.backends.text_generation.tools import FORMATS, ToolFormat
from tensorgate.backends.text_generation.vocabulary import Vocabulary
from tensorgate.config.generative import GenerativeSpec
from tensorgate.core.tasks.generation import Chat, Job, Json, Prompt, Token, Update
from tensorgate.errors import InvalidArgument, Overloaded
from tensorgate.isolation.resident import Resident


class TextResident(Resident):
    def __init__(self, spec: GenerativeSpec, path: Path, threads: int) -> None:
        self._options = spec.text
        self._pipeline = native.open_pipeline(spec, path, threads)
        self._context = context_length(path)
        self._batch = Batch(self._pipeline)
        tokenizer = self._pipeline.get_tokenizer()
        special = {"bos_token": tokenizer.get_bos_token(), "eos_token": tokenizer.get_eos_token()}
        self._template = ChatTemplate(
            path.parent if path.is_file() else path, tokenizer.get_original_chat_template(), special
        )
        self._parsers = choose_parsers(spec.text, self._template.source)
        self._vocabulary = Vocabulary(tokenizer)
        self._grammars = Grammars(tokenizer, self._vocabulary.size)
        self._pad_token = max(0, tokenizer.get_pad_token_id())
        native.warm_up(self._pipeline, spec.text)

    async def tokenize(self, texts: Sequence[str], add_special_tokens: bool) -> list[list[int]]:
        return [await self._vocabulary.encode(text, add_special_tokens) for text in texts]

    async def generate(self, job: Job, arrived: float) -> AsyncGenerator[Update]:
        limits.check_options(job, self._options)
        runs = await self._runs(job, arrived)
        choices = [choice for run in runs for choice in run.choices]
        prompt_tokens = sum(len(run.prompt) for run in runs) * job.choices // job.n // len(runs)
        stepped = asyncio.Event()
        with ExitStack() as running:
            for run in runs:
                running.enter_context(self._batch.running(run, stepped.set))
            if job.streamed:
                yield Update([], prompt_tokens, 0)
            finished = False
            while not finished:
                await stepped.wait()
                stepped.clear()
                if any(run.out_of_cache for run in runs):
                    raise Overloaded(
                        "the request does not fit the model's KV cache; shorten it, or raise cache_size"
                    )
                finished = all(choice.finish for choice in choices)
                # While a slow client keeps this waiting, its choices gather text for one larger piece.
                if (finished or job.streamed) and (pieces := [p for c in choices if (p := c.take())]):
                    yield Update(pieces, prompt_tokens, sum(choice.generated for choice in choices))

    def busy_s(self) -> float:
        return monotonic() - since if (since := self._grammars.busy_since) else 0.0

    def report(self) -> Report:
        tally, self._batch.tally = self._batch.tally, Tally()
        if (tools := self._parsers.tools) and tools not in FORMATS:
            tools = f"none ({tools} is not supported)"
        notes = {
            "context": f"{self._context} tokens",
            "tool parser": tools or "none",
            "reasoning parser": self._parsers.reasoning or "none",
        }
        return Report(tally, self._batch.gauges(), notes, self._pad_token)

    async def _runs(self, job: Job, arrived: float) -> list[Run]:
        chat = job.prompts if isinstance(job.prompts, Chat) else None
        prompts = [self._template.render(job.prompts)] if isinstance(job.prompts, Chat) else job.prompts
        tools = self._tool_format(chat) if chat and chat.tools else None
        encoded = [await self._encode(prompt, add_special_tokens=not chat) for prompt in prompts]
        lengths = [
            limits.tokens_to_generate(job, len(each), self._context, self._options) for each in encoded
        ]
        structure = await self._structure(job, chat, tools)
        forced = bool(job.shape or (chat and chat.must_call))
        new_parser = self._parser(job, chat, str(prompts[0]) if chat else "", tools, forced)

        runs = []
        per_run = job.n if job.beams > 1 else 1
        for first in range(0, job.choices, per_run):
            number = first // job.n
            choices = [Choice(first + i, job, self._vocabulary.spell, new_parser()) for i in range(per_run)]
            config = native.generation_config(
                self._pipeline, self._options, job, lengths[number], first % job.n
            )
            if structure:
                config.structured_output_config = structure
            echo = partial(self._echo, choices, prompts[number], encoded[number])
            if job.echo and not job.logprobs:
                echo([])
            runs.append(Run(encoded[number], config, choices, arrived, echo))
        return runs

    async def _encode(self, prompt: Prompt, add_special_tokens: bool) -> list[int]:
        if isinstance(prompt, str):
            return await self._vocabulary.encode_prompt(prompt, add_special_tokens, self._context)
        if prompt and not 0 <= min(prompt) <= max(prompt) < self._vocabulary.size:
            raise InvalidArgument(
                f"the prompt has a token outside the vocabulary, 0 to {self._vocabulary.size - 1}"
            )
        return prompt

    def _echo(self, choices: list[Choice], prompt: Prompt, tokens: list[int], logprobs: list[float]) -> None:
        spelled = [self._vocabulary.spell(token, not place).data for place, token in enumerate(tokens)]
        text = prompt if isinstance(prompt, str) else b"".join(spelled).decode(errors="replace")
        scored = (
            [Token(*each) for each in zip(spelled, [None, *logprobs[1:]], strict=True)] if logprobs else []
        )
        for choice in choices:
            choice.echo(text, scored)

    def _tool_format(self, chat: Chat) -> ToolFormat | None:
        name = self._parsers.tools
        if name and name not in FORMATS:
            raise InvalidArgument(
                f"this model writes tool calls in the {name} format, which is not supported"
            )
        if chat.must_call and not name:
            raise InvalidArgument("this model has no tool parser, so it cannot be made to call a tool")
        return FORMATS[name] if name else None

    async def _structure(self, job: Job, chat: Chat | None, tools: ToolFormat | None) -> Any:
        shape, calls, schemas = job.shape, None, {}
        guided = self._options.enable_tool_guided_generation or (chat and not chat.many_calls)
        if chat and tools and (chat.must_call or shape or guided):
            schemas = _schemas(chat)
            calls = tools.grammar(schemas, chat.must_call or bool(shape), chat.many_calls)
            shape = None if chat.must_call else shape
        if not shape and not calls:
            return None
        limits.check_structured(job, self._options)
        tag = await asyncio.to_thread(shapes.structural_tag, shape, calls, schemas)
        return await asyncio.to_thread(self._grammars.checked, tag)

    def _parser(
        self, job: Job, chat: Chat | None, prompt: str, tools: ToolFormat | None, forced: bool
    ) -> Callable[[], Parser]:
        """A grammar that holds from the first token leaves no room for reasoning."""
        if not chat or job.keep_special_tokens:
            return Parser
        thinking: Thinking = "never"
        if self._parsers.reasoning and not forced:
            thinking = "begun" if prompt.rstrip().endswith(THINK) else "maybe"
        return partial(Parser, thinking, tools, _schemas(chat))


def _schemas(chat: Chat) -> dict[str, Json]:
    return {tool["name"]: tool.get("parameters") or {"type": "object"} for tool in chat.tools}
