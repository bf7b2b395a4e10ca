"""Keeps from the engine the settings and jobs that it would fail on, or answer wrongly."""

import logging

from msgspec.structs import replace

from tensorgate.config.generative import TextOptions
from tensorgate.core.tasks.generation import ContextExceeded, Job
from tensorgate.errors import InvalidArgument

log = logging.getLogger(__name__)


def workable(name: str, options: TextOptions) -> TextOptions:
    """Each of these pairs fails a check inside the engine on ordinary requests, which ends them all."""
    scheduling = options.scheduling
    if _speculates(options) and scheduling.enable_prefix_caching:
        log.warning(
            "model %r: prefix caching is off, as it cannot be used with a draft model or prompt lookup", name
        )
        scheduling = replace(scheduling, enable_prefix_caching=False)
    if (
        (eviction := scheduling.cache_eviction_config)
        and scheduling.dynamic_split_fuse
        and eviction.get("snapkv_window_size") != 0
    ):
        log.warning(
            "model %r: snapkv_window_size is 0, as no other can be used with dynamic_split_fuse", name
        )
        scheduling = replace(scheduling, cache_eviction_config=eviction | {"snapkv_window_size": 0})
    if (draft := options.draft) and draft.scheduling:
        draft = replace(draft, scheduling=replace(draft.scheduling, enable_prefix_caching=False))
    return replace(options, scheduling=scheduling, draft=draft)


def check_options(job: Job, options: TextOptions) -> None:
    scheduling = options.scheduling
    most = min(options.best_of_limit, scheduling.max_num_batched_tokens, scheduling.max_num_seqs)
    if job.n > options.best_of_limit or job.beams > most:
        raise InvalidArgument(f"this model allows n up to {options.best_of_limit}, and best_of up to {most}")
    if job.max_tokens and job.max_tokens > (options.max_tokens_limit or job.max_tokens):
        raise InvalidArgument(f"max_tokens is {job.max_tokens}; this model allows {options.max_tokens_limit}")
    if _speculates(options) and (job.beams > 1 or job.logprobs):
        raise InvalidArgument(
            "a model that uses a draft model or prompt lookup takes neither best_of nor logprobs"
        )
    if job.echo and job.logprobs and (scheduling.enable_prefix_caching or job.beams > 1):
        raise InvalidArgument(
            "echo with logprobs needs a model with enable_prefix_caching off, and no best_of; "
            "a cached prompt is not scored again"
        )


def check_structured(job: Job, options: TextOptions) -> None:
    """A grammar follows one sequence, and cannot take back a token."""
    if _speculates(options) or job.beams > 1 or job.sampling.ignore_eos:
        raise InvalidArgument(
            "a response format or a demanded tool call cannot be used with best_of, ignore_eos, "
            "a draft model or prompt lookup"
        )


def tokens_to_generate(job: Job, prompt_tokens: int, context: int, options: TextOptions) -> int:
    if not prompt_tokens:
        raise InvalidArgument("the prompt is empty")
    wanted = 1 if job.max_tokens is None else job.max_tokens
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
    if job.max_tokens is not None:
        return job.max_tokens
    return min(context - prompt_tokens, options.max_tokens_limit or context)


def _speculates(options: TextOptions) -> bool:
    return bool(options.draft or options.prompt_lookup)
