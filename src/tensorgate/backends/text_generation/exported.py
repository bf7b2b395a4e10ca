"""What the kinds of language model on OpenVINO share: the folder that optimum-intel exported for them."""

import asyncio
import dataclasses
from abc import abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from tensorgate.backends import Context
from tensorgate.backends.huggingface import special_tokens, tokenizer_config
from tensorgate.backends.huggingface.chat_template import ChatTemplate
from tensorgate.backends.huggingface.vocabulary import Vocabulary
from tensorgate.backends.text_generation import limits
from tensorgate.backends.text_generation.choice import Choice
from tensorgate.backends.text_generation.prompting import Prompted, Prompter
from tensorgate.backends.text_generation.serving import Generation, Runs, TextGenerator
from tensorgate.backends.text_generation.settings import Decoding, context_length
from tensorgate.config.generative import TextOptions
from tensorgate.core.servable import Call, Description
from tensorgate.core.tasks.encoding import TOKENIZE, TokenizeRequest, Tokens
from tensorgate.core.tasks.generation import GENERATE, Chat, GenerateRequest, Prompt
from tensorgate.errors import InvalidArgument

Start = Callable[[Generation, Prompt], AbstractContextManager[None]]
"""Gives the block in which one of a request's generations runs."""


class ExportedModel(TextGenerator):
    """A language model on OpenVINO. `stream` generates, and `infer` tokenizes.

    It turns a request into generations, and a subclass says how they run. Their steps hold up the event loop.
    """

    reads_pictures = False
    obeyed: tuple[str, ...] = ()
    """As `Decoding.of` takes them."""

    def __init__(
        self, folder: Path, context: Context, options: TextOptions, tokenizer: Any, slots: int
    ) -> None:
        super().__init__(context, slots, options.max_requests)
        self._options = options
        self._context = context_length(folder)
        self._vocabulary = Vocabulary(tokenizer, folder)
        self._pad_token = max(0, tokenizer.get_pad_token_id())
        decoding = Decoding.of(folder, self.obeyed, top_k=options.top_k)
        ends = decoding.eos_token_id or [tokenizer.get_eos_token_id()]
        self._decoding = replace(decoding, eos_token_id=[e for e in ends if 0 <= e < self._vocabulary.size])

        tokens = {"bos_token": tokenizer.get_bos_token(), "eos_token": tokenizer.get_eos_token()}
        template = self._template(folder, tokenizer, tokens | special_tokens(tokenizer_config(folder)))
        self._prompter = Prompter(template, options)
        info = {} if template.source else {"chat": "no"}
        info |= {"pictures": "yes"} if self.reads_pictures else {}
        tasks = Description.of_tasks(GENERATE.name, GENERATE, TOKENIZE)
        self._description = dataclasses.replace(tasks, info=info)

    @property
    def description(self) -> Description:
        return self._description

    def notes(self) -> Mapping[str, str]:
        return {"context": f"{self._context} tokens"} | self._prompter.notes()

    async def infer(self, request: TokenizeRequest, call: Call) -> Tokens:
        self._vocabulary.check_size(request.texts)
        with self._admission.admit(request, call) as ticket:
            ticket.running()
            rows = [await self._vocabulary.encode(text, request.add_special_tokens) for text in request.texts]
        return Tokens(rows, self._pad_token, self._vocabulary.padding_side)

    def sequences_of(self, request: GenerateRequest) -> int:
        beams = self._decoding.under(request.sampling, request.beams).num_beams
        return request.choices // request.n * max(request.n, beams)

    async def prepare(self, request: GenerateRequest, arrived: float, stepped: asyncio.Event) -> Runs:
        vocabulary, decoding = self._vocabulary, self._decoding.under(request.sampling, request.beams)
        limits.check_options(request, decoding.num_beams, self._options)
        if isinstance(request.prompts, Chat) and request.prompts.pictures and not self.reads_pictures:
            raise InvalidArgument(
                "this model reads only text, and the messages have a picture; send it to a vision-language "
                "model, exported for OpenVINO or as a GGUF file with its projector"
            )
        vocabulary.check(decoding.stop_token_ids, "stop_token_ids")
        vocabulary.check(decoding.logit_bias, "logit_bias")
        if decoding.stop_strings and not request.stop:  # Transformers leaves them in the text
            request = replace(request, stop=tuple(decoding.stop_strings), keep_stop=True)
        prompted = await self._prompter.prompt(request)
        encoded = [await self._encode(prompt, prompted.add_special_tokens) for prompt in prompted.prompts]
        lengths = [self._tokens_to_generate(request, decoding, len(tokens)) for tokens in encoded]
        start = await self._plan(request, decoding, prompted)
        hidden = {token for token in decoding.end_tokens if token in vocabulary.markers}

        runs, together, spelled = {}, request.n if decoding.num_beams > 1 else 1, self._as_spelled(request)
        for first in range(0, request.choices, together):
            number, nth = divmod(first, request.n)
            own = replace(decoding, max_new_tokens=lengths[number], seed=decoding.seed + nth)
            choices = [
                Choice(first + i, spelled, vocabulary.spell, prompted.new_parser(), hidden)
                for i in range(together)
            ]
            generation = Generation(encoded[number], own, choices, self._stats, arrived, stepped)
            if request.echo and request.logprobs is None:
                for choice in choices:
                    choice.echo(self._text_of(prompted.prompts[number]))
            runs[generation] = start(generation, prompted.prompts[number])
        return runs

    @abstractmethod
    async def _plan(self, request: GenerateRequest, decoding: Decoding, prompted: Prompted) -> Start:
        """Choose how a request runs, or refuse it."""

    def _template(self, folder: Path, tokenizer: Any, tokens: dict[str, str]) -> ChatTemplate:
        return ChatTemplate(folder, tokenizer.get_original_chat_template(), tokens)

    def _tokens_to_generate(self, request: GenerateRequest, decoding: Decoding, prompt_tokens: int) -> int:
        return limits.tokens_to_generate(request, decoding, prompt_tokens, self._context, self._options)

    def _as_spelled(self, request: GenerateRequest) -> GenerateRequest:
        """The request from which a `Choice` learns how to turn tokens into text."""
        return request

    def _text_of(self, prompt: Prompt) -> str:
        return prompt if isinstance(prompt, str) else self._vocabulary.decode(prompt)

    async def _encode(self, prompt: Prompt, add_special_tokens: bool) -> list[int]:
        if isinstance(prompt, str):
            return await self._vocabulary.encode_prompt(prompt, add_special_tokens, self._context)
        self._vocabulary.check(prompt, "the prompt")
        return prompt
