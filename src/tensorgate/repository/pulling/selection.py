"""Decides which of a model's files to fetch, and whether to convert them."""

import posixpath
import re
from collections.abc import Collection
from typing import Any, NamedTuple

from msgspec import Struct

from tensorgate.backends import huggingface as tasks
from tensorgate.backends.huggingface import (
    CONFIG,
    MODEL_FILES,
    MODEL_INDEX,
    PIPELINE_TASKS,
    TEXT_TASKS,
    TOKENIZER_GRAPHS,
    ModelConfig,
)
from tensorgate.backends.huggingface.vision_families import vision_family
from tensorgate.backends.llama_cpp.files import is_gguf
from tensorgate.config.files import read_json
from tensorgate.config.generative import Task
from tensorgate.errors import ConfigError
from tensorgate.repository import hub, references
from tensorgate.repository.pulling.diffusion import diffusion_files
from tensorgate.repository.pulling.origins import Origin

WEIGHT_FORMATS = ("fp32", "fp16", "int8", "int4", "mxfp4", "nf4", "cb4")

ALSO_NEEDED: dict[str, tuple[str, ...]] = {
    "text_generation": TOKENIZER_GRAPHS,
    **dict.fromkeys(("embeddings", "rerank", *TEXT_TASKS), ("tokenizer.json",)),
    "speech2text": (*TOKENIZER_GRAPHS, tasks.ENCODER_DECODER, "generation_config.json"),
    "text2speech": (
        "openvino_tokenizer.xml",
        *(f"openvino_{part}.xml" for part in ("encoder_model", "decoder_model", "postnet")),
    ),
    "image_generation": (MODEL_INDEX, "tokenizer/openvino_tokenizer.xml", "scheduler/scheduler_config.json"),
}
"""By task, the files that its runtime opens beside one of `MODEL_FILES`."""

_TRACED_FORMATS = (None, "fp32", "fp16", "int8")
_OPTIONAL_GRAPHS = (*TOKENIZER_GRAPHS, "openvino_decoder_with_past_model.xml")
_PART = re.compile(r"openvino_\w+_model\.xml")
"""Each family of vision-language models has graphs of its own."""
_SETTINGS = re.compile(
    r"(?!subconfig\.json|tensorgate\.json|.*\.index\.json$)[^/]+\.(?:json|txt|jinja|model|codes|spm|tiktoken)"
    r"|additional_chat_templates/[^/]+\.jinja|\d+_\w+/config\.json|voices/[^/]+\.bin"
)
_GRAPHS = re.compile(r"[^/]+\.onnx|(?:\w+/)?openvino_\w+\.xml|model\.xml|saved_model\.pb")
_MODULES = "modules.json"
_MODULE_SUFFIXES = (".json", ".txt", ".model", ".safetensors")
_MODULES_WITHOUT_FILES = ("Normalize",)
_MODULES_WITH_WEIGHTS = ("Dense", "LayerNorm", "WeightedLayerPooling", "CNN", "LSTM")


class PullOptions(NamedTuple):
    task: Task | None = None
    weight_format: str | None = None
    """If given, the model is converted even where it has files that are ready."""
    export_arguments: tuple[str, ...] = ()
    """More arguments for `optimum-cli export openvino`. They force a conversion too."""
    default_format: str | None = None
    """For a conversion that was not asked for. None is int8 for a language model, and fp32 for the rest."""
    to_serve: bool = False
    """Whether this installation must be able to run the model too."""
    allow_remote_code: bool = False

    @property
    def converts(self) -> bool:
        return bool(self.weight_format or self.export_arguments)


class SelectedFiles(NamedTuple):
    """The files to fetch for a model with a task. No script and no pickle is ever among them."""

    task: Task
    files: dict[str, str]
    """Each file that is kept, by its place in the pulled folder. An ONNX file names more once it is here."""
    checkpoint: Collection[str] = ()
    """The PyTorch weights to convert. Empty where the files are ready as they are."""
    architecture: str = ""


class _Module(Struct):
    """An entry of the modules.json of sentence-transformers."""

    path: str = ""
    type: str = ""


class _ShardIndex(Struct):
    weight_map: dict[str, str]


def select(origin: Origin, options: PullOptions) -> SelectedFiles | None:
    """None for a model with no task, which takes tensors."""
    if any(argument.startswith("--tr") for argument in options.export_arguments):  # it may be abbreviated
        raise ConfigError("--trust-remote-code is refused: a repository's own code is never run")
    name, files = origin.name, origin.files
    config = read_json(origin.path(CONFIG), ModelConfig) if CONFIG in files else ModelConfig()
    named_weights = _read_config(origin).get("transformers_weights")
    task = options.task or tasks.task_of(config, name, files, lambda file: origin.path(file).read_bytes())
    if task == "image_generation" or (task is None and MODEL_INDEX in files):
        kept, weights, pipeline = diffusion_files(origin, options.converts)
        return SelectedFiles("image_generation", {file: file for file in kept}, weights, pipeline)
    if task is None:
        return None
    settings = {file: file for file in (*filter(_SETTINGS.fullmatch, files), *_module_files(origin))}
    ready, missing = _ready_files(task, files)
    if task == "text_generation" and tasks.language_graph(config) == tasks.VISION_LANGUAGE:
        vision_family(config.model_type)  # which refuses the others before they are downloaded
    if config.pretrained_cfg and config.model_type != "timm_wrapper":  # only a conversion names its classes
        ready = {}
    if ready and not options.converts:
        return SelectedFiles(task, ready | settings)
    if task == "text2speech":
        raise ConfigError(
            f"{name!r} must be converted together with a vocoder, which is a model of its own; run: "
            f"optimum-cli export openvino --model {name} "
            """--model-kwargs '{"vocoder": "microsoft/speecht5_hifigan"}' FOLDER"""
        )
    checkpoint = _checkpoint(origin, named_weights)
    architecture = "TimmWrapperModel" if config.pretrained_cfg else next(iter(config.architectures or ()), "")
    if checkpoint and architecture:
        if task in PIPELINE_TASKS and (
            options.export_arguments or options.weight_format not in _TRACED_FORMATS
        ):
            raise ConfigError(
                f"a model for {task} is converted to fp32, fp16 or int8, with no other settings"
            )
        if task == "rerank" and not architecture.endswith("ForSequenceClassification"):
            raise ConfigError(f"{name!r} is a {architecture}, and has no weights for a reranker's classifier")
        return SelectedFiles(task, settings, checkpoint, architecture)
    if ready:
        raise ConfigError(f"{name!r} has no PyTorch weights to convert; leave the weight format unset")
    if task in PIPELINE_TASKS and not (options.task or options.converts) and hub.model_files(files):
        return None  # an export that lacks something for the task still serves tensors
    if not (options.task or options.converts) and any(map(is_gguf, hub.model_files(files))):
        return None  # it is served as it is
    raise ConfigError(
        f"{name!r} has neither {' and '.join(missing)}, nor {CONFIG} with safetensors weights to convert; "
        "pickled weights are not read"
    )


def check_whole(pulled: Origin, task: Task | None) -> None:
    """Raise `ConfigError` unless a pulled folder has all that its task needs and that its files refer to."""
    if task:
        _read_config(pulled)
        _module_files(pulled)
        if missing := [name for name in ALSO_NEEDED.get(task, ()) if name not in pulled.files]:
            raise ConfigError(f"the task {task} needs {missing[0]!r}, which is missing")
    for file in filter(_GRAPHS.fullmatch, pulled.files):
        references.parts_of(file, pulled.path(file), pulled.files)


def _read_config(origin: Origin) -> dict[str, Any]:
    config = read_json(origin.path(CONFIG), dict[str, Any]) if CONFIG in origin.files else {}
    if "model_config_list" in config:  # beside a graph, it would be obeyed
        raise ConfigError(f"the {CONFIG} of {origin.name!r} configures a server; name a model's file instead")
    return config


def _module_files(origin: Origin) -> list[str]:
    """The settings and weights in the folders that modules.json names."""
    found = []
    listed = read_json(origin.path(_MODULES), list[_Module]) if _MODULES in origin.files else []
    for module in listed:
        folder, kind = posixpath.normpath(module.path), module.type.rpartition(".")[2]
        if folder == ".":
            continue
        inside = [file for file in origin.files if file.startswith(f"{folder}/")]
        found += (kept := [file for file in inside if file.endswith(_MODULE_SUFFIXES)])
        if not kept and kind not in _MODULES_WITHOUT_FILES:
            raise ConfigError(f"{_MODULES!r} needs the folder {module.path!r}, which is missing")
        if kind in _MODULES_WITH_WEIGHTS and not any(file.endswith(".safetensors") for file in kept):
            raise ConfigError(f"{folder!r} has no safetensors weights, and pickled weights are not read")
    return found


def _checkpoint(origin: Origin, named: object) -> list[str]:
    """The weights that Transformers loads: what config.json names, else one file, else an index's shards."""
    usual = (file for file in ("model.safetensors", "model.safetensors.index.json") if file in origin.files)
    if not (first := str(named or next(usual, ""))):
        return []
    found = shards = references.resolve(CONFIG, [first], origin.files)
    if first.endswith(".index.json"):
        named_shards = read_json(origin.path(found[0]), _ShardIndex).weight_map.values()
        shards = references.resolve(found[0], set(named_shards), origin.files)
    if pickled := [shard for shard in shards if not shard.endswith(".safetensors")]:
        raise ConfigError(f"{pickled[0]!r} is not a safetensors file, and pickled weights are not read")
    return sorted({*found, *shards})


def _ready_files(task: Task, files: Collection[str]) -> tuple[dict[str, str], list[str]]:
    """The first whole export, by place. If there is none, what the most nearly whole one lacks."""
    lacks = []
    for model in MODEL_FILES[task]:
        is_onnx = model.endswith(".onnx")
        for folder in ("", "onnx/" if is_onnx else "openvino/"):
            # An export in a subfolder may rely on the tokenizer at the top, or bring its own.
            there = {file: file for file in files if "/" not in file}
            there |= {file.removeprefix(folder): file for file in files if file.startswith(folder)}
            needed = [model, *ALSO_NEEDED.get(task, ())]
            needed += [name.removesuffix(".xml") + ".bin" for name in needed if name.endswith(".xml")]
            if not (missing := [name for name in needed if name not in there]):
                kept = [*needed, *filter(_SETTINGS.fullmatch, there), *(() if is_onnx else _OPTIONAL_GRAPHS)]
                if model in (tasks.VISION_LANGUAGE, tasks.ENCODER_DECODER):
                    kept += filter(_PART.fullmatch, there)
                return {name: there[name] for name in kept if name in there}, []
            lacks.append(missing)
    return {}, min(lacks, key=len)
