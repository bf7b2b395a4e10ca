"""A GGUF language model: it checks a request, and makes the sequences that answer it."""

import asyncio
import logging
from collections.abc import Mapping
from concurrent.futures import Executor
from dataclasses import replace as with_fields
from time import monotonic

import msgspec
from msgspec.structs import replace

from tensorgate.backends import Context
from tensorgate.backends.huggingface import special_tokens, tokenizer_config
from tensorgate.backends.huggingface.chat_template import ChatTemplate
from tensorgate.backends.llama_cpp import files
from tensorgate.backends.llama_cpp.batching import ContinuousBatch
from tensorgate.backends.llama_cpp.context import LlamaContext
from tensorgate.backends.llama_cpp.guidance import GrammarCompiler
from tensorgate.backends.llama_cpp.model import Model
from tensorgate.backends.llama_cpp.projector import WHOLE_PICTURE_TOKENS, PictureChunk, Projector
from tensorgate.backends.llama_cpp.scheduler import MAX_OUTPUTS, Scheduler
from tensorgate.backends.llama_cpp.sequence import Sequence
from tensorgate.backends.llama_cpp.vocabulary import Vocabulary
from tensorgate.backends.text_generation import limits
from tensorgate.backends.text_generation.choice import Choice
from tensorgate.backends.text_generation.prompting import Prompter
from tensorgate.backends.text_generation.serving import Generation, Runs, TextGenerator
from tensorgate.backends.text_generation.settings import Decoding
from tensorgate.config.generative import TextOptions
from tensorgate.core.servable import Call, Description
from tensorgate.core.tasks.encoding import TOKENIZE, TokenizeRequest, Tokens
from tensorgate.core.tasks.generation import GENERATE, Chat, GenerateRequest, Json, Prompt
from tensorgate.errors import ConfigError, InvalidArgument

log = logging.getLogger(__name__)

MAX_SLOTS = 64
MAX_RECURRENT_SLOTS = 8
"""Each slot of such a model has a large state, whether it is used or not."""
MAX_STEP_TOKENS = 2048
_SHORT_TEXT = 2**11
"""Tokenizing this many characters takes less time than a visit to another thread is worth."""
_SAMPLING_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
_UNSUPPORTED_KEYS = ("mirostat", "xtc_probability")


class Generator(TextGenerator):
    """A language model on llama.cpp. `stream` generates, and `infer` tokenizes.

    It must be made on `thread`, which goes on to run the model.
    """

    def __init__(self, model: Model, context: Context, thread: Executor, in_f32: bool) -> None:
        self._options = options = _obeyed(context.spec.name, context.options)
        scheduling, folder = options.scheduling, model.file.parent
        step = min(scheduling.max_num_batched_tokens, MAX_STEP_TOKENS)
        slots = min(scheduling.max_num_seqs, step, MAX_RECURRENT_SLOTS if model.recurrent else MAX_SLOTS)
        super().__init__(context, slots, options.max_requests)
        self._model, self._vocabulary = model, Vocabulary(model)
        self._decoding = _own_decoding(model, self._vocabulary, options)
        self._compiler = GrammarCompiler(self._vocabulary)

        self._template = _template(model, self._vocabulary)
        self._prompter = Prompter(self._template, options)
        name = files.projector(model.file.name, [each.name for each in folder.iterdir()])
        self._projector = Projector(folder / name, model, self._template, context.threads) if name else None
        cache = LlamaContext(
            model,
            slots=slots,
            batch_tokens=WHOLE_PICTURE_TOKENS if self._projector and self._projector.reads_whole else step,
            threads=context.threads,
            in_f32=in_f32,
            max_outputs=MAX_OUTPUTS,
        )
        scheduler = Scheduler(
            cache,
            self._vocabulary.size,
            step,
            scheduling.cache_size * 2**30,
            scheduling.enable_prefix_caching,
        )
        self._batch = ContinuousBatch(scheduler, thread, context.stats)

    @property
    def description(self) -> Description:
        sees = bool(self._projector and self._projector.sees)
        info = ({"pictures": "yes"} if sees else {}) | ({} if self._template.source else {"chat": "no"})
        return with_fields(Description.of_tasks(GENERATE.name, GENERATE, TOKENIZE), info=info)

    def notes(self) -> Mapping[str, str]:
        own = {"engine": "llama.cpp", "context": f"{self._model.context_length} tokens"}
        return own | self._prompter.notes() | ({"projector": self._projector.name} if self._projector else {})

    def busy_s(self) -> float:
        return monotonic() - since if (since := self._batch.busy_since) else 0.0

    async def infer(self, request: TokenizeRequest, call: Call) -> Tokens:
        with self._admission.admit(request, call) as ticket:
            ticket.running()
            return await asyncio.to_thread(self._vocabulary.tokenize, request)

    async def prepare(self, request: GenerateRequest, arrived: float, stepped: asyncio.Event) -> Runs:
        options, vocabulary = self._options, self._vocabulary
        decoding = self._checked_decoding(request)
        chat = request.prompts if isinstance(request.prompts, Chat) else None
        if chat and chat.pictures and not (self._projector and self._projector.sees):
            raise InvalidArgument(
                "this model reads only text, and the messages have a picture; if it has a projector, put "
                "that beside it, with the model's own name after `mmproj-`"
            )
        if chat and self._projector:
            request = replace(request, prompts=self._projector.for_template(chat))
        prompted, matcher = await self._prompter.prompt(request), None
        if prompted.grammar:
            limits.check_structured(decoding, options)
            markers = prompted.new_parser().markers
            matcher = await asyncio.to_thread(self._compiler.compile, prompted.grammar, markers)
        hidden = decoding.end_tokens.intersection(vocabulary.ends)

        runs = {}
        for number, prompt in enumerate(prompted.prompts):
            tokens, pictures = await self._encode(prompt, chat)
            length = limits.tokens_to_generate(
                request, decoding, len(tokens), self._model.context_length, options
            )
            echo = None
            if request.echo:
                echo = prompt if isinstance(prompt, str) else vocabulary.decode(tokens)
            for nth in range(request.n):
                own = replace(decoding, max_new_tokens=length, seed=decoding.seed + nth)
                index = number * request.n + nth
                choice = Choice(index, request, vocabulary.spell, prompted.new_parser(), hidden)
                generation = Generation(tokens, own, [choice], self._stats, arrived, stepped)
                sequence = Sequence(
                    tokens,
                    own,
                    pictures=pictures,
                    matcher=matcher and matcher.copy(),
                    logprobs=request.logprobs,
                    scores_prompt=request.echo and request.logprobs is not None,
                )
                runs[generation] = self._batch.running(generation, sequence, echo)
        return runs

    def _checked_decoding(self, request: GenerateRequest) -> Decoding:
        decoding = self._decoding.under(request.sampling, request.beams)
        if decoding.num_beams > 1:
            raise InvalidArgument(
                "llama.cpp, which runs GGUF files, has no beam search (best_of); OpenVINO's engine has, so "
                "serve the model that this file was made from"
            )
        chat = request.prompts if isinstance(request.prompts, Chat) else None
        if chat and chat.pictures and request.echo:
            raise InvalidArgument("echo cannot be used with pictures")
        limits.check_options(request, 1, self._options)
        self._vocabulary.check(decoding.stop_token_ids, "stop_token_ids")
        self._vocabulary.check(decoding.logit_bias, "logit_bias")
        return decoding

    async def _encode(self, prompt: Prompt, chat: Chat | None) -> tuple[list[int], dict[int, PictureChunk]]:
        if not isinstance(prompt, str):
            self._vocabulary.check(prompt, "the prompt")
            return prompt, {}
        if len(prompt) <= _SHORT_TEXT and not (chat and chat.pictures):
            return self._encode_text(prompt, chat)
        return await asyncio.to_thread(self._encode_text, prompt, chat)

    def _encode_text(self, prompt: str, chat: Chat | None) -> tuple[list[int], dict[int, PictureChunk]]:
        vocabulary, context = self._vocabulary, self._model.context_length
        vocabulary.check_not_huge(prompt, context)
        if chat and chat.pictures and self._projector:
            vocabulary.check_text(prompt)
            tokens, pictures = self._projector.encode(prompt, chat.pictures, context)
        else:
            tokens, pictures = vocabulary.encode(prompt, add_special_tokens=not chat), {}
        start = vocabulary.missing_start(tokens) if chat else []
        return start + tokens, {len(start) + at: chunk for at, chunk in pictures.items()}


def _obeyed(name: str, options: TextOptions) -> TextOptions:
    """Without the options of OpenVINO's engine, which only trade exactness or memory for speed."""
    scheduling = options.scheduling
    foreign = {"draft": None, "prompt_lookup": False}
    of_cache = dict.fromkeys(
        ("cache_interval_multiplier", "cache_eviction_config", "sparse_attention_config")
    )
    given = [key for key in foreign if getattr(options, key)] + [
        key for key in of_cache if getattr(scheduling, key)
    ]
    if given:
        log.warning("model %r: these have no effect on a GGUF file: %s", name, ", ".join(given))
    return replace(options, scheduling=replace(scheduling, **of_cache), **foreign)


def _own_decoding(model: Model, vocabulary: Vocabulary, options: TextOptions) -> Decoding:
    """A file may state the settings of its generation_config.json. llama.cpp's defaults never count."""
    stated = {key: model.metadata(f"general.sampling.{key}") for key in (*_SAMPLING_KEYS, *_UNSUPPORTED_KEYS)}
    if key := next((key for key in _UNSUPPORTED_KEYS if stated[key].strip("0.")), None):
        raise ConfigError(
            f"{model.file.name!r} sets general.sampling.{key}, which is not supported; remove it"
        )
    given = {
        "top_k": options.top_k,
        "eos_token_id": vocabulary.ends,
        "suppress_tokens": vocabulary.suppressed,
    }
    given |= {name: stated[key] for key, name in _SAMPLING_KEYS.items() if stated[key]}
    try:
        return msgspec.convert(given, Decoding, strict=False)
    except msgspec.ValidationError as error:
        raise ConfigError(f"the sampling settings of {model.file.name!r} cannot be used: {error}") from None


def _template(model: Model, vocabulary: Vocabulary) -> ChatTemplate:
    folder, keys = model.file.parent, {"default": "", "tool_use": ".tool_use"}
    inside: list[Json] = [
        {"name": name, "template": model.metadata(f"tokenizer.chat_template{key}")}
        for name, key in keys.items()
    ]
    return ChatTemplate(folder, inside, vocabulary.named | special_tokens(tokenizer_config(folder)))
