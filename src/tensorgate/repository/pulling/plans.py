"""Decides which of a model's files to fetch, and whether to convert them."""

import re
from collections.abc import Collection
from pathlib import PurePosixPath
from typing import NamedTuple

from tensorgate.config import tasks
from tensorgate.config.generative import Task
from tensorgate.config.tasks import CONFIG, MODEL_FILES, ModelConfig
from tensorgate.errors import ConfigError
from tensorgate.repository.pulling.origins import Origin

WEIGHT_FORMATS = ("fp32", "fp16", "int8", "int4", "mxfp4", "nf4", "cb4")

# These are all that is ever fetched: no script, no pickle, and nothing that configures a server.
_SETTINGS = re.compile(r"(?!subconfig\.json|.*\.index\.json$)[^/]+\.(?:json|txt|jinja|model)")
_SENTENCE_TRANSFORMERS = re.compile(r"modules\.json|sentence_bert_config\.json|\d+_\w+/config\.json")
_SAFETENSORS = re.compile(r"model(?:-\d+-of-\d+)?\.safetensors(?:\.index\.json)?")
_IR = re.compile(r"openvino_(?:(?:encoder_|decoder_|decoder_with_past_)?model|(?:de)?tokenizer)\.(?:xml|bin)")
_ONNX = re.compile(r"model\.onnx(?:[._]data(?:_\d+)?)?")


class Wishes(NamedTuple):
    task: Task | None = None
    weight_format: str | None = None
    """If given, the model is converted even where it has files that are ready."""
    export_arguments: tuple[str, ...] = ()
    """More arguments for `optimum-cli export openvino`. They force a conversion too."""
    usual_format: str | None = None
    """For a conversion that was not asked for. None is int8 for a language model, and fp32 for the rest."""
    to_serve: bool = False
    """Whether this installation must be able to run the model too."""

    @property
    def converts(self) -> bool:
        return bool(self.weight_format or self.export_arguments)


class Plan(NamedTuple):
    task: Task
    files: dict[str, str]
    """The files to fetch, each with its place in a flat folder."""
    weight_format: str | None = None
    """None where the files are ready as they are."""
    architecture: str = ""
    kept: tuple[str, ...] = ()
    """Fetched files that a conversion would drop."""


def make_plan(origin: Origin, wishes: Wishes) -> Plan | None:
    """None for a model with no generative task."""
    if any(argument.startswith("--tr") for argument in wishes.export_arguments):  # it may be abbreviated
        raise ConfigError("--trust-remote-code is refused: a repository's own code is never run")
    name, files = origin.name, origin.files
    config = _config(origin)
    task = wishes.task or tasks.task_of(config, name, files)
    if "model_index.json" in files:
        task = task or "image_generation"
    if task is None:
        return None
    if task not in MODEL_FILES:
        raise ConfigError(f"{name!r} has the task {task}, which is not supported")
    kept = tuple(filter(_SENTENCE_TRANSFORMERS.fullmatch, files))
    settings = {file: file for file in (*filter(_SETTINGS.fullmatch, files), *kept)}
    if not wishes.converts and (ready := _ready_files(task, files)):
        return Plan(task, settings | ready)
    weights = {file: file for file in filter(_SAFETENSORS.fullmatch, files)}
    if not (weights and config.architectures):
        if _ready_files(task, files):
            raise ConfigError(f"{name!r} has no PyTorch weights to convert; leave the weight format unset")
        raise ConfigError(
            f"{name!r} has neither {' nor '.join(MODEL_FILES[task])} with a tokenizer, nor {CONFIG} with "
            "safetensors weights to convert; GGUF and pickled weights are not read"
        )
    usual = wishes.usual_format or ("int8" if task == "text_generation" else "fp32")
    return Plan(task, settings | weights, wishes.weight_format or usual, config.architectures[0], kept)


def _config(origin: Origin) -> ModelConfig:
    """Beside a graph, a config.json that lists models would be obeyed."""
    content = origin.read(CONFIG) if CONFIG in origin.files else b"{}"
    if b'"model_config_list"' in content:
        raise ConfigError(f"the {CONFIG} of {origin.name!r} configures a server; name a model's file instead")
    return tasks.parse(content, ModelConfig, CONFIG)


def _ready_files(task: Task, files: Collection[str]) -> dict[str, str]:
    tokenizer = "tokenizer.json" if task in ("embeddings", "rerank") else "openvino_tokenizer.xml"
    for model in MODEL_FILES[task]:
        pattern, subfolder = (_ONNX, "onnx") if model.endswith(".onnx") else (_IR, "openvino")
        for folder in (".", subfolder):
            paths = (path for path in map(PurePosixPath, files) if str(path.parent) == folder)
            found = {str(path): path.name for path in paths if pattern.fullmatch(path.name)}
            if model in found.values() and tokenizer in (*found.values(), *files):
                return found
    return {}
