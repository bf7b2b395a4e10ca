"""Recognises a generative model, and its task, by the files that Hugging Face's tools write."""

from collections.abc import Callable, Collection
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from tensorgate.config.files import MAX_JSON_BYTES, read_at_most
from tensorgate.config.generative import GenerativeSpec, SpeechOptions, Task
from tensorgate.config.specs import Invalid, ModelSpec, Spec
from tensorgate.errors import ConfigError, Error

T = TypeVar("T")

CONFIG = "config.json"
RECEIPT = "tensorgate.json"

ENCODER_FILES = ("model.onnx", "openvino_model.xml")
"""Of embedding and reranking models, in order of preference."""
MODEL_FILES: dict[str, tuple[str, ...]] = {
    "text_generation": ("openvino_model.xml",),
    "embeddings": ENCODER_FILES,
    "rerank": ENCODER_FILES,
    "speech2text": ("openvino_encoder_model.xml",),
}
"""By supported task."""
_TOKENIZER_FILES = {"tokenizer.json", "openvino_tokenizer.xml", "vocab.txt", "vocab.json"}


class Receipt(Struct, frozen=True, kw_only=True):
    """What `tensorgate pull` leaves in a folder that it has finished."""

    source: str = ""
    commit: str | None = None
    task: Task | None = None
    weight_format: str | None = None
    """None if the model was not converted."""


class ModelConfig(Struct, frozen=True):
    """The part of a Transformers config.json that tells the task."""

    architectures: list[str] | None = None
    model_type: str | None = None
    id2label: dict[str, Any] | None = None
    vision_config: Any = None


def parse(content: bytes, kind: type[T], file: str) -> T:
    try:
        return msgspec.json.decode(content.decode("utf-8-sig"), type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ConfigError(f"{file!r} cannot be read: {error}") from None


def task_of(config: ModelConfig, name: str, files: Collection[str]) -> Task | None:
    """None for a model that should simply take tensors, such as a classifier."""
    architecture, name = next(iter(config.architectures or ()), ""), name.lower()
    if config.model_type == "whisper":
        return "speech2text"
    if architecture.endswith("ForTextToSpeech"):
        return "text2speech"
    if not architecture or config.vision_config or _TOKENIZER_FILES.isdisjoint(files):
        return None
    if architecture.endswith("ForSequenceClassification"):
        return "rerank" if len(config.id2label or ()) == 1 or "rerank" in name else None
    if "modules.json" in files:  # of sentence-transformers, which also wraps language models
        return "embeddings"
    if architecture.endswith(("ForCausalLM", "LMHeadModel")):
        return "embeddings" if "embed" in name else "text_generation"
    return "embeddings" if architecture.endswith("Model") else None


def recognise(name: str, files: Collection[str], read: Callable[[str], bytes]) -> Task | None:
    """The task of the model whose folder holds `files`, whatever form its weights are in."""
    if RECEIPT in files:
        return parse(read(RECEIPT), Receipt, RECEIPT).task
    if CONFIG not in files:
        return None
    try:
        return task_of(parse(read(CONFIG), ModelConfig, CONFIG), name, files)
    except ConfigError:  # many other things are named config.json
        return None


def folder_task(folder: Path, name: str | None = None) -> Task | None:
    files = [entry.name for entry in folder.iterdir()]
    return recognise(name or folder.name, files, _reader(folder))


def _reader(folder: Path) -> Callable[[str], bytes]:
    return lambda file: read_at_most(folder / file, MAX_JSON_BYTES)


def export_spec(model: ModelSpec, files: Collection[str], read: Callable[[str], bytes]) -> Spec | None:
    """What `model` amounts to if its folder is a flat export of a generative model. None if it is not."""
    try:
        task = recognise(PurePosixPath(model.location or "").name, files, read)
    except Error as error:
        return Invalid(name=model.name, reason=str(error))
    if task and any(file in files for file in MODEL_FILES.get(task, ())):
        return generative_spec(model, task)
    if task in MODEL_FILES and all(not file.endswith((".onnx", ".xml")) for file in files):
        advice = f"convert it with: tensorgate pull {model.location} --to FOLDER"
        if any(file.endswith(".safetensors") for file in files):
            return Invalid(name=model.name, reason=f"it has only PyTorch weights; {advice}")
    return None


def local_export_or(model: Spec) -> Spec:
    """`export_spec` for a model of a config file, which is itself where that does not apply."""
    if not isinstance(model, ModelSpec) or "://" in (model.location or "://"):
        return model
    folder = Path(model.location or "")
    try:
        files = [entry.name for entry in folder.iterdir()]
        if any(map(str.isdecimal, files)):  # versions
            return model
        return export_spec(model, files, _reader(folder)) or model
    except OSError:  # reported when its versions are sought
        return model


def generative_spec(model: ModelSpec, task: Task) -> GenerativeSpec:
    return GenerativeSpec(
        name=model.name,
        location=model.location,
        labels=model.labels,
        rollout=model.rollout,
        hang_s=model.hang_s,
        ray=model.ray,
        pinned=model.pinned,
        task=task,
        device=model.device,
        plugin_config=dict(model.openvino.properties()),
        full_precision=model.full_precision,
        runtime=model.runtime,
        queue=model.queue,
        speech=SpeechOptions(enable_word_timestamps=True),
    )
