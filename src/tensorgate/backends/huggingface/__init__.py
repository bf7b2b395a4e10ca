"""The folders that Hugging Face's tools write: which task their model has, and how their JSON files are read.

The backends of all those tasks share the modules in this package, most of which turn texts into tokens.
"""

from collections.abc import Callable, Collection, Mapping
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar, get_args

from msgspec import Struct

from tensorgate.backends import Listing, Match
from tensorgate.backends.huggingface.image_processors import DEFAULTS, DETECTORS, PREPROCESSOR, family_of
from tensorgate.config.files import parse_json, read_bytes, read_json
from tensorgate.config.generative import ImageTask, Task, TextTask
from tensorgate.errors import ConfigError

T = TypeVar("T")

CONFIG = "config.json"
RECEIPT = "tensorgate.json"
MODEL_INDEX = "model_index.json"
DIFFUSION_EXPORT = "vae_decoder/openvino_model.xml"
_LIBRARY = "config_sentence_transformers.json"

DECODER_ONLY = "openvino_model.xml"
VISION_LANGUAGE = "openvino_language_model.xml"
ENCODER_DECODER = "openvino_decoder_model.xml"
"""The graph that writes the tokens, in each kind of language model."""
ENCODER_GRAPH = "openvino_encoder_model.xml"
"""The other half of an encoder-decoder model, such as T5 or Whisper."""
TOKENIZER_GRAPHS = ("openvino_tokenizer.xml", "openvino_detokenizer.xml")
ENCODER_FILES = ("model.onnx", "openvino_model.xml")
"""Of the models that are one graph, in order of preference."""
TEXT_TASKS: tuple[str, ...] = get_args(TextTask)
PIPELINE_TASKS: tuple[str, ...] = (*TEXT_TASKS, *get_args(ImageTask))
"""Those that answer as `transformers.pipeline` does."""
MODEL_FILES: dict[str, tuple[str, ...]] = {
    "text_generation": (DECODER_ONLY, VISION_LANGUAGE, ENCODER_DECODER),
    "embeddings": ENCODER_FILES,
    "rerank": ENCODER_FILES,
    "speech2text": (ENCODER_GRAPH,),
    "text2speech": ("openvino_vocoder.xml",),
    "image_generation": (DIFFUSION_EXPORT,),
    **dict.fromkeys(PIPELINE_TASKS, ENCODER_FILES),
}
"""By supported task."""
_TOKENIZER_FILES = {"tokenizer.json", "openvino_tokenizer.xml", "vocab.txt", "vocab.json"}
_DOCUMENT_MODELS = ("Bros", "LayoutLM", "Lilt", "MarkupLM", "Tapas")
"""They read boxes or tables beside the text."""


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
    is_encoder_decoder: Any = None
    vision_config: Any = None
    sentence_transformers: Any = None
    pretrained_cfg: Any = None
    """Only timm writes this, and `num_classes`."""
    num_classes: Any = None


def task_of(
    config: ModelConfig, name: str, files: Collection[str], read: Callable[[str], bytes]
) -> Task | None:
    """None for a model that should simply take tensors."""
    architecture, name = next(iter(config.architectures or ()), ""), name.lower()
    if config.model_type == "whisper":
        return "speech2text"
    if architecture.endswith("ForTextToSpeech"):
        return "text2speech"
    if task := _image_task(config, architecture, files, read):
        return task
    if _writes_from_other_input(config, architecture, name, files):
        return "text_generation"
    if not architecture or config.vision_config or _TOKENIZER_FILES.isdisjoint(files):
        return None
    saved = parse_json(read(_LIBRARY), dict[str, Any], _LIBRARY) if _LIBRARY in files else {}
    cross_encoder = saved.get("model_type") == "CrossEncoder" or config.sentence_transformers
    if architecture.endswith("ForSequenceClassification"):
        classes = len(config.id2label or "01")
        if classes == 1 or "rerank" in name or (cross_encoder and classes == 2):
            return "rerank"
    if architecture.endswith(("ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering")):
        return _text_task(config, architecture, files)
    causal = architecture.endswith(("ForCausalLM", "LMHeadModel"))
    if cross_encoder or (causal and "rerank" in name):
        return "rerank"
    if "modules.json" in files:  # of sentence-transformers, which also wraps language models
        return "embeddings"
    if causal:
        return "embeddings" if "embed" in name else "text_generation"
    return "embeddings" if architecture.endswith("Model") else None


def _writes_from_other_input(
    config: ModelConfig, architecture: str, name: str, files: Collection[str]
) -> bool:
    """Whether it is a vision-language or encoder-decoder model of text, as a checkpoint or a whole export."""
    if "modules.json" in files or "embed" in name or "rerank" in name:
        return False
    if any(file.endswith(VISION_LANGUAGE) for file in files):
        return True
    reads_text = config.is_encoder_decoder and PREPROCESSOR not in files
    return bool(
        architecture.endswith("ForConditionalGeneration")
        and (config.vision_config or reads_text)
        and set(ENCODER_FILES).isdisjoint(files)
        and any(file.endswith((".safetensors", ENCODER_DECODER)) for file in files)
    )


def language_graph(config: ModelConfig) -> str:
    """Which graph writes the tokens once a language model has been converted."""
    if config.vision_config:
        return VISION_LANGUAGE
    return ENCODER_DECODER if config.is_encoder_decoder else DECODER_ONLY


def _text_task(config: ModelConfig, architecture: str, files: Collection[str]) -> TextTask | None:
    if PREPROCESSOR in files or architecture.startswith(_DOCUMENT_MODELS):
        return None
    if architecture.endswith("ForSequenceClassification"):
        entails = any(str(label).lower().startswith("entail") for label in (config.id2label or {}).values())
        return "zero_shot_classification" if entails else "text_classification"
    return "token_classification" if architecture.endswith("Classification") else "question_answering"


def _image_task(
    config: ModelConfig, architecture: str, files: Collection[str], read: Callable[[str], bytes]
) -> ImageTask | None:
    """A model whose preprocessing we cannot follow has none."""
    if config.pretrained_cfg:
        # timm's own exports lack the names of the classes, and name their ports freely.
        usable = config.model_type == "timm_wrapper" or set(ENCODER_FILES).isdisjoint(files)
        return ("image_classification" if config.num_classes else "image_embeddings") if usable else None
    if PREPROCESSOR not in files:
        return None
    if (family := family_of(parse_json(read(PREPROCESSOR), dict[str, Any], PREPROCESSOR))) not in DEFAULTS:
        return None
    if "ForImageClassification" in architecture:
        return "image_classification"
    if architecture.endswith("ForObjectDetection") and family in DETECTORS:
        return "object_detection"
    sees_only = not config.vision_config and _TOKENIZER_FILES.isdisjoint(files)
    return "image_embeddings" if architecture.endswith("Model") and sees_only else None


def recognise(name: str, files: Collection[str], read: Callable[[str], bytes]) -> Task | None:
    """The task of the model whose folder holds `files`, whatever form its weights are in."""
    if RECEIPT in files:
        return parse_json(read(RECEIPT), Receipt, RECEIPT).task
    if MODEL_INDEX in files:
        return "image_generation"
    if CONFIG not in files:  # early releases of sentence-transformers kept it in a subfolder
        return "embeddings" if "modules.json" in files else None
    try:
        config = parse_json(read(CONFIG), ModelConfig, CONFIG)
    except ConfigError:  # many other things are named config.json
        return None
    return task_of(config, name, files, read)


def folder_task(folder: Path, name: str | None = None) -> Task | None:
    files = [entry.name for entry in folder.iterdir()]
    return recognise(name or folder.name, files, lambda file: read_bytes(folder / file))


def detector(task: str) -> Callable[[Listing], list[Match]]:
    """A backend's `detect`. An export in a numbered version's folder is left to the tensor runtimes."""

    def detect(listing: Listing) -> list[Match]:
        name, files = PurePosixPath(listing.location).name, listing.files
        if not listing.unversioned or recognise(name, files, listing.read) != task:
            return []
        if any(file in files for file in MODEL_FILES[task]):
            return [] if task in TEXT_TASKS and "tokenizer.json" not in files else [Match(None, 100)]
        suffixes = {PurePosixPath(file).suffix for file in files}
        if ".safetensors" in suffixes and suffixes.isdisjoint((".onnx", ".xml")):
            advice = f"convert it with: tensorgate pull {listing.location} --to FOLDER"
            raise ConfigError(f"it has only PyTorch weights; {advice}")
        return []

    return detect


def components_of(index: Mapping[str, Any]) -> dict[str, str]:
    """The class of each component that Diffusers' model_index.json names, by its folder."""
    listed = {name: each for name, each in index.items() if isinstance(each, list) and len(each) == 2}
    return {name: str(kind) for name, (_, kind) in listed.items() if kind and not name.startswith("_")}


def optional(file: Path, kind: type[T]) -> T:
    """A JSON file as `kind`, which is empty if there is no such file."""
    return read_json(file, kind) if file.exists() else kind()


def read_object(file: Path) -> dict[str, Any]:
    """A JSON object without its nulls, which Transformers writes for what is not set."""
    return {key: value for key, value in optional(file, dict[str, Any]).items() if value is not None}


def tokenizer_config(folder: Path, overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """As in Transformers, the map of special tokens counts only in an old folder."""
    config = optional(folder / "tokenizer_config.json", dict[str, Any]) | dict(overrides or {})
    if "added_tokens_decoder" not in config:
        config |= read_object(folder / "special_tokens_map.json")
    return config


def special_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    """The text of each token that has a role in a `tokenizer_config`, such as `pad_token`."""
    named = {key: value for key, value in config.items() if key.endswith("_token")}
    if isinstance(extra := config.get("extra_special_tokens"), dict):
        named |= extra
    return {name: text for name, each in named.items() if isinstance(text := token_text(each), str)}


def token_text(token: Any) -> Any:
    """A token is written as its text, or as an object with flags."""
    return token.get("content") if isinstance(token, dict) else token
