"""Keeps from the engine the settings and requests that it would fail on, or answer wrongly."""

import logging

from msgspec.structs import replace

from tensorgate.backends.text_generation.settings import Decoding
from tensorgate.config.generative import TextOptions
from tensorgate.core.tasks.generation import Chat, ContextExceeded, GenerateRequest
from tensorgate.errors import InvalidArgument

log = logging.getLogger(__name__)

ENFORCED_FORMAT = (
    "a response format or tools whose calls are held to a grammar (as they are if the server describes the "
    "tools in the prompt, or with strict, a tool_choice other than auto, parallel_tool_calls: false or "
    "enable_tool_guided_generation)"
)
_BANS = ("no_repeat_ngram_size", "bad_words_ids", "suppress_tokens", "begin_suppress_tokens")
"""Only a model's own settings can have these."""


def workable(name: str, options: TextOptions) -> TextOptions:
    """Each of these pairs fails a check inside the engine on ordinary requests, which ends them all."""
    scheduling = options.scheduling
    if options.speculates and scheduling.enable_prefix_caching:
        log.warning(
            "model %r: prefix caching is off, as it cannot be used with a draft model or prompt lookup", name
        )
        scheduling = replace(scheduling, enable_prefix_caching=False)
    eviction = scheduling.cache_eviction_config
    if eviction and scheduling.dynamic_split_fuse and eviction.get("snapkv_window_size") != 0:
        log.warning(
            "model %r: snapkv_window_size is 0, as no other can be used with dynamic_split_fuse", name
        )
        scheduling = replace(scheduling, cache_eviction_config=eviction | {"snapkv_window_size": 0})
    if (draft := options.draft) and draft.scheduling:
        draft = replace(draft, scheduling=replace(draft.scheduling, enable_prefix_caching=False))
    return replace(options, scheduling=scheduling, draft=draft)


def check_options(request: GenerateRequest, beams: int, options: TextOptions) -> None:
    scheduling = options.scheduling
    most = min(options.best_of_limit, scheduling.max_num_batched_tokens, scheduling.max_num_seqs)
    if request.n > options.best_of_limit or beams > most:
        raise InvalidArgument(f"this model allows n up to {options.best_of_limit}, and best_of up to {most}")
    if request.max_tokens and request.max_tokens > (options.max_tokens_limit or request.max_tokens):
        raise InvalidArgument(
            f"max_tokens is {request.max_tokens}; this model allows {options.max_tokens_limit}"
        )
    if options.speculates and beams > 1:
        raise InvalidArgument("a model that uses a draft model or prompt lookup takes no best_of")


def check_structured(decoding: Decoding, options: TextOptions) -> None:
    """A grammar follows one sequence, and cannot take back a token."""
    if options.speculates or decoding.num_beams > 1 or decoding.ignore_eos:
        raise InvalidArgument(
            f"{ENFORCED_FORMAT} cannot be used with a beam search (best_of), ignore_eos, a draft model or "
            "prompt lookup"
        )


def beyond_genai(
    request: GenerateRequest, decoding: Decoding, options: TextOptions, lifted: bool
) -> str | None:
    """The name of a setting that GenAI would get wrong or drop, if there is one.

    Its repetition penalty is right only for the model's own logits, and the other two only for `lifted` ones.
    Its beam search has none of the three.
    """
    penalised = decoding.frequency_penalty or decoding.presence_penalty or decoding.repetition_penalty != 1
    searches = decoding.num_beams > 1
    greedy = not (decoding.do_sample or penalised or request.grammar or searches)
    scored = request.logprobs is not None
    reasons = {
        "repetition_penalty": (searches or lifted) and decoding.repetition_penalty != 1,
        "frequency_penalty": (searches or not lifted) and decoding.frequency_penalty,
        "presence_penalty": (searches or not lifted) and decoding.presence_penalty,
        "no_repeat_ngram_size": decoding.no_repeat_ngram_size and not searches,
        "min_tokens": decoding.end_tokens and (decoding.min_new_tokens or decoding.min_length),
        "logit_bias": decoding.logit_bias,
        "bad_words_ids": decoding.bad_words_ids,
        "suppress_tokens": decoding.suppress_tokens,
        "begin_suppress_tokens": decoding.begin_suppress_tokens,
        "logprobs": scored and (request.echo or options.speculates),
        "top_logprobs": (request.logprobs or 0) > (greedy and not isinstance(request.prompts, Chat)),
    }
    return next((name for name, applies in reasons.items() if applies), None)


def conflict(setting: str, obstacle: str, decoding: Decoding) -> InvalidArgument:
    """The refusal of a setting that is `beyond_genai`, in a request that cannot leave the batch."""
    problem = f"on OpenVINO, {setting} cannot be used with {obstacle}"
    if setting in _BANS:
        return InvalidArgument(f"{problem}; remove it from the model's generation_config.json")
    unless = " without a beam search" if decoding.num_beams > 1 else ""
    return InvalidArgument(f"{problem}; llama.cpp can do it{unless}, so serve a GGUF file of the model")


def tokens_to_generate(
    request: GenerateRequest, decoding: Decoding, prompt_tokens: int, context: int, options: TextOptions
) -> int:
    if not prompt_tokens:
        raise InvalidArgument("the prompt is empty")
    wanted = 1 if request.max_tokens is None else request.max_tokens
    if prompt_tokens + wanted > context:
        raise ContextExceeded(
            f"this model's maximum context length is {context} tokens, and the request needs "
            f"{prompt_tokens} for its prompt and {wanted} for its answer; shorten one of them"
        )
    step = options.scheduling.max_num_batched_tokens
    if prompt_tokens > step and not options.scheduling.dynamic_split_fuse:
        raise ContextExceeded(
            f"the prompt has {prompt_tokens} tokens; without dynamic_split_fuse the limit is {step}"
        )
    if request.max_tokens is not None:
        return request.max_tokens
    if (own := decoding.max_new_tokens or (decoding.max_length or context) - prompt_tokens) < 1:
        raise ContextExceeded(
            f"the prompt has {prompt_tokens} tokens, and the model's generation_config.json has a max_length "
            f"of {decoding.max_length}; send max_tokens"
        )
    return min(own, context - prompt_tokens, options.max_tokens_limit or context)
