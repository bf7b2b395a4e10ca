"""Refuses the jobs that the engine would fail on, or answer wrongly."""

from tensorgate.config.generative import TextOptions
from tensorgate.errors import InvalidArgument
from tensorgate.generation.text.jobs import ContextExceeded, Job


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
