"""Our settings, as OpenVINO GenAI's objects."""

import secrets
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov
import openvino_genai as genai
from msgspec.structs import asdict

from tensorgate.config.generative import GenerativeSpec, Scheduling, TextOptions
from tensorgate.core.tasks.generation import Job, Json, Sampling
from tensorgate.errors import ConfigError, InvalidArgument

DEFAULT_TOP_K = 40
"""OVMS's. It spares the engine a pass over the whole vocabulary for every token."""
LOWEST_TEMPERATURE = 1e-4
"""Dividing by less would overflow, and the likeliest token wins anyway."""

_ALL = 2**64 - 1
_PLAIN_FIELDS = (
    *("temperature", "top_p", "min_p", "ignore_eos"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty", "length_penalty"),
)


def open_pipeline(spec: GenerativeSpec, path: Path, threads: int) -> Any:
    options = spec.text
    if options.draft and options.prompt_lookup:
        raise ConfigError("a draft model and prompt lookup cannot be used together; choose one")
    try:
        properties = _properties(spec, spec.device, threads) | spec.plugin_config
        if options.prompt_lookup:
            properties["prompt_lookup"] = True
        if draft := options.draft:
            device = draft.device or spec.device
            own = _properties(spec, device, threads)
            if draft.scheduling:
                own["scheduler_config"] = _scheduler(draft.scheduling)
            properties["draft_model"] = genai.draft_model(draft.path, device, **own)
        return genai.ContinuousBatchingPipeline(path, _scheduler(options.scheduling), spec.device, properties)
    except (RuntimeError, TypeError) as error:
        raise ConfigError(f"OpenVINO GenAI cannot load {str(path)!r}: {_reason(error)}") from error


def warm_up(pipeline: Any, options: TextOptions) -> None:
    """A model that compiles and yet cannot run should fail its load, and not its first request."""
    try:
        job = Job(prompts=[], sampling=Sampling(temperature=0))
        pipeline.generate(
            [ov.Tensor(np.ones((1, 2), np.int64))], [generation_config(pipeline, options, job, 2, 0)]
        )
    except RuntimeError as error:
        raise ConfigError(f"the model loads, but cannot generate: {_reason(error)}") from error


def generation_config(pipeline: Any, options: TextOptions, job: Job, max_tokens: int, choice: int) -> Any:
    """What the request leaves open comes from the model's generation_config.json."""
    config, sampling = pipeline.get_config(), job.sampling
    for name in _PLAIN_FIELDS:
        if (value := getattr(sampling, name)) is not None:
            setattr(config, name, value)
    if sampling.top_k is not None:
        config.top_k = sampling.top_k if sampling.top_k > 0 else _ALL
    elif config.top_k in (0, _ALL):
        config.top_k = DEFAULT_TOP_K
    config.do_sample = job.beams == 1 and config.temperature >= LOWEST_TEMPERATURE and config.top_p > 0
    config.rng_seed = secrets.randbits(32) if sampling.seed is None else (sampling.seed + choice) % 2**32
    config.num_beams, config.num_return_sequences = job.beams, job.n if job.beams > 1 else 1
    config.logprobs = int(job.logprobs)
    config.echo = job.echo and job.logprobs  # without scores, we need no engine to repeat a prompt
    config.max_new_tokens = max_tokens if config.echo else max(max_tokens, 1)
    config.apply_chat_template = False
    config.stop_strings = set()
    if options.draft and sampling.assistant_confidence_threshold:
        config.assistant_confidence_threshold = sampling.assistant_confidence_threshold
    elif options.draft or options.prompt_lookup:
        config.num_assistant_tokens = sampling.num_assistant_tokens or config.num_assistant_tokens or 5
    if options.prompt_lookup:
        config.max_ngram_size = sampling.max_ngram_size or config.max_ngram_size or 3
    try:
        config.validate()
    except RuntimeError as error:
        raise InvalidArgument(f"these sampling options cannot be used together: {_reason(error)}") from None
    return config


def _properties(spec: GenerativeSpec, device: str, threads: int) -> Json:
    if device != "CPU":
        return {}
    return {"INFERENCE_NUM_THREADS": threads} | (
        {"INFERENCE_PRECISION_HINT": "f32"} if spec.full_precision else {}
    )


def _scheduler(scheduling: Scheduling) -> Any:
    config, given = genai.SchedulerConfig(), asdict(scheduling)
    if eviction := given.pop("cache_eviction_config"):
        eviction = _with_enum(eviction, "aggregation_mode", genai.AggregationMode)
        if crush := eviction.pop("kv_crush_config", None):
            crush = _with_enum(crush, "anchor_point_mode", genai.KVCrushAnchorPointMode)
            eviction["kvcrush_config"] = genai.KVCrushConfig(**crush)
        config.cache_eviction_config, config.use_cache_eviction = genai.CacheEvictionConfig(**eviction), True
    if sparse := given.pop("sparse_attention_config"):
        sparse = _with_enum(sparse, "mode", genai.SparseAttentionMode)
        config.sparse_attention_config, config.use_sparse_attention = (
            genai.SparseAttentionConfig(**sparse),
            True,
        )
    for name, value in given.items():
        setattr(config, name, value)
    return config


def _with_enum(fields: Json, key: str, kind: Any) -> Json:
    return {name: kind.__members__[value] if name == key else value for name, value in fields.items()}


def _reason(error: Exception) -> str:
    """The last line; those before it name the library's source files."""
    return str(error).strip().rpartition("\n")[2]
