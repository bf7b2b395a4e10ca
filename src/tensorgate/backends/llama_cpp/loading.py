"""Loads a GGUF file as what it is, or as what its `task` says."""

import logging
import threading
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from tensorgate.backends import Context
from tensorgate.backends.llama_cpp.embedder import Embedder, stated_pooling
from tensorgate.backends.llama_cpp.generator import Generator
from tensorgate.backends.llama_cpp.library import llama
from tensorgate.backends.llama_cpp.model import Model
from tensorgate.backends.llama_cpp.vocabulary import STACK_BYTES
from tensorgate.config.generative import EmbeddingOptions
from tensorgate.config.specs import ModelSpec
from tensorgate.core.tasks.encoding import EMBED
from tensorgate.core.tasks.generation import GENERATE
from tensorgate.errors import ConfigError

log = logging.getLogger(__name__)

_RANK_POOLING = "4"


def load(file: Path, context: Context) -> Generator | Embedder:
    """One thread does all of a model's arithmetic.

    OpenMP gives each thread that calls it a team of its own, and once there are more threads than cores,
    they sleep at every barrier.
    """
    threading.stack_size(STACK_BYTES)  # the process is this model's own
    thread = ThreadPoolExecutor(1, "tensorgate-llama")
    return thread.submit(_load, file, context, thread).result()


def _load(file: Path, context: Context, thread: Executor) -> Generator | Embedder:
    spec = context.spec
    model = Model(file, _uses_gpu(spec))
    if spec.task not in (None, GENERATE.name, EMBED.name) or _is_reranker(model):
        raise ConfigError(
            f"a GGUF file serves {GENERATE.name} or {EMBED.name}, and not {spec.task or 'rerank'}; "
            "serve the model that it was made from"
        )
    in_f32 = _caches_in_f32(spec, model)
    task = spec.task or (EMBED.name if stated_pooling(model) or not model.causal else GENERATE.name)
    if task == GENERATE.name:
        if not model.causal:
            raise ConfigError(f"{file.name!r} cannot write text; its task is {EMBED.name}")
        return Generator(model, context, thread, in_f32)
    if not spec.task:
        if spec.options:
            raise ConfigError(f"{file.name!r} is an embedding model; to give it options, set its task too")
        context = replace(context, options=EmbeddingOptions())
    return Embedder(model, context, thread, in_f32)


def _is_reranker(model: Model) -> bool:
    """llama.cpp tells no model where a query ends and a document begins, which many need."""
    return model.metadata(f"{model.architecture}.pooling_type") == _RANK_POOLING


def _uses_gpu(spec: ModelSpec) -> bool:
    device, able = spec.device.upper(), bool(llama.llama_supports_gpu_offload())
    if device.startswith("CUDA") and not able:
        raise ConfigError(
            "this build of xllamacpp finds no GPU; install its CUDA build, or leave the device unset"
        )
    if device not in ("CPU", "AUTO") and not able:
        log.warning(
            "model %r runs on the CPU, since this build of xllamacpp finds no %s", spec.name, spec.device
        )
    return able and device != "CPU"


def _caches_in_f32(spec: ModelSpec, model: Model) -> bool:
    properties = dict(spec.openvino.plugin_config)
    precision = str(properties.get("KV_CACHE_PRECISION", "")).lower()
    if is_obeyed := precision in ("f32", "f16"):
        del properties["KV_CACHE_PRECISION"]
    if properties:
        log.warning("model %r: these have no effect on a GGUF file: %s", spec.name, ", ".join(properties))
    return precision == "f32" if is_obeyed else model.is_f32
