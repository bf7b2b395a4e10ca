"""Our own backends. They are entry points like any other, and each library is imported at its first load."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import PurePath
from pkgutil import resolve_name
from typing import Any

from msgspec import Struct

from tensorgate.backends import Backend, Listing, Match, by_suffix, huggingface, tabular
from tensorgate.backends.image_generation import folder as diffusion_folder
from tensorgate.backends.llama_cpp import files as gguf_files
from tensorgate.backends.pytorch import files as pytorch_files
from tensorgate.backends.tabular import mlmodel
from tensorgate.config.generative import (
    EmbeddingOptions,
    ImageOptions,
    RerankOptions,
    SpeechOptions,
    SpeechT5Options,
    SynthesisOptions,
    TextOptions,
)
from tensorgate.config.graphs import GRAPH_FILE
from tensorgate.core.tables import INVOKE
from tensorgate.core.tasks import TENSORS, Task
from tensorgate.core.tasks.encoding import EMBED, RERANK, TOKENIZE
from tensorgate.core.tasks.generation import GENERATE
from tensorgate.core.tasks.images import GENERATE_IMAGES
from tensorgate.core.tasks.prediction import PREDICT
from tensorgate.core.tasks.speech import SPEAK, TRANSCRIBE
from tensorgate.errors import Error

_XML_ROOT = re.compile(rb"(?:\s|\xef\xbb\xbf|<\?.*?\?>|<!--.*?-->|<!.*?>)*+<([\w:.-]+)[\s/>]", re.DOTALL)
_TRITON_CLASS = re.compile(rb"^[^#\n]*\bTritonPythonModel\b", re.MULTILINE)
_DEFINITION = re.compile(rb"^(?:def|class)\s", re.MULTILINE)
_STARTS_WITH_A_NUMBER = (b"\x08", b"\x10")
"""As ONNX's test tensors and TensorFlow's fingerprints do, and no graph does."""


def _onnx_files(listing: Listing) -> list[Match]:
    found = by_suffix(".onnx", 80)(listing)
    return [match._replace(weights=(f"{match.file}_data", f"{match.file}.data")) for match in found]


def _onnx_runtime_files(listing: Listing) -> list[Match]:
    return [*_onnx_files(listing), *by_suffix(".ort", 30)(listing)]


def _piper_voices(listing: Listing) -> Iterator[Match]:
    """A file that is named in a bucket is looked at once it has been downloaded, with its JSON."""
    files, unlisted = set(listing.files), listing.named and "://" not in listing.location
    for match in _onnx_files(listing):
        if (settings := f"{match.file}.json") in files or unlisted:
            with suppress(Error):
                if b'"phoneme_id_map"' in listing.read(settings, 2**20).replace(b"\0", b""):  # or in UTF-16
                    yield match._replace(priority=match.priority + 1)


def _saved_models(listing: Listing) -> list[Match]:
    found = sorted(file for file in listing.files if file.lower() in ("saved_model.pb", "saved_model.pbtxt"))
    return [Match(file, 100, whole_folder=True) for file in found[:1]]


def _tensorflow_files(listing: Listing) -> list[Match]:
    return _saved_models(listing) or by_suffix(".graphdef", 60)(listing)


def _openvino_files(listing: Listing) -> Iterator[Match]:
    """Many other things end in .xml and .pb, so their first bytes may rule them out."""
    files, saved = set(listing.files), _saved_models(listing)
    for file in listing.files:
        stem, suffix = PurePath(file).stem, PurePath(file).suffix.lower()
        if suffix == ".xml":
            root = None if f"{stem}.bin" in files else _XML_ROOT.match(_head(listing, file))
            if not root or root[1] == b"net":
                yield Match(file, 90, weights=(f"{stem}.bin",))
        elif suffix == ".pdmodel":
            yield Match(file, 70, weights=(f"{stem}.pdiparams",))
        elif suffix == ".pb" and not saved and not _head(listing, file).startswith(_STARTS_WITH_A_NUMBER):
            yield Match(file, 60)
    for match in (*_tensorflow_files(listing), *_onnx_files(listing), *LITERT.detect(listing)):
        yield match._replace(priority=10)  # only if it is asked to


def _head(listing: Listing, file: str) -> bytes:
    """Empty for a file that is named or cannot be read, so that its load says what is wrong with it."""
    try:
        return b"" if listing.named else listing.read(file, 4096)
    except Error:
        return b""


def _scripts(listing: Listing) -> list[Match]:
    """Only `model.py` runs without being named. Beside another model or a graph, it is a part of that."""
    if listing.named:
        return by_suffix(".py")(listing)
    names = {file.lower(): file for file in sorted(listing.files)}
    return [Match(names["model.py"], -2)] if "model.py" in names and GRAPH_FILE not in names else []


def _triton_scripts(listing: Listing) -> Iterator[Match]:
    """The scripts that name Triton's class, or that only import everything from some other module."""
    for match in _scripts(listing):
        with suppress(Error):
            if _TRITON_CLASS.search(text := listing.read(match.file or "", 2**22)) or (
                b"import *" in text and not _DEFINITION.search(text)
            ):
                yield match._replace(priority=match.priority + 1)


def _lazy(function: str) -> Callable[..., Any]:
    """The function at `module:name` in this package, which is imported when it is first called."""
    return lambda *arguments: resolve_name(f"{__package__}.{function}")(*arguments)


def _exported(
    loader: str, options: type[Struct], *tasks: Task[Any, Any], own_process: bool = False
) -> Backend:
    """For the folders that Hugging Face's tools write. It is named for its main task."""
    name, extra = tasks[0].name, "tensorgate[genai]"
    detect, load = huggingface.detector(name), _lazy(loader)
    backend = Backend(name, detect, load, options, extra, maps_files=False, tasks=tasks)
    return replace(backend, own_process=own_process, pure=not own_process)


def _tabular(name: str, loader: str, detect: Any = None, **more: Any) -> Backend:
    detect, load = detect or tabular.detector(name), _lazy(f"tabular.{loader}")
    return Backend(
        name,
        detect,
        load,
        tabular.TabularOptions,
        "tensorgate[tabular]",
        maps_files=False,
        pure=True,
        own_runtime=True,
        **more,
    )


def _predictor(task: str, loader: str) -> Backend:
    """For a task of `transformers.pipeline`."""
    detect, load = huggingface.detector(task), _lazy(f"predictors.{loader}.load")
    return Backend(task, detect, load, maps_files=False, pure=True, tasks=(PREDICT, TENSORS))


ONNX_RUNTIME = Backend(
    "onnxruntime",
    _onnx_runtime_files,
    _lazy("onnx_runtime:load"),
    maps_files=False,
    pure=True,
    analyse=_lazy("analysis.onnx_graph:file_traits"),
)
OPENVINO = Backend(
    "openvino",
    _openvino_files,
    _lazy("openvino:load"),
    maps_files=False,
    pure=True,
    analyse=_lazy("openvino:file_traits"),
)
TENSORFLOW = Backend(
    "tensorflow", _tensorflow_files, _lazy("tensorflow:load"), extra="tensorgate[tensorflow]"
)
LITERT = Backend(
    "litert", by_suffix(".tflite", 40), _lazy("litert:load"), extra="tensorgate[litert]", maps_files=False
)
PYTORCH = Backend(
    "pytorch",
    pytorch_files.detect,
    _lazy("pytorch:load"),
    pytorch_files.TorchOptions,
    "tensorgate[torch]",
    runs_code=True,  # a .pt2 holds pickles, and TorchScript is a program that can reach files
    maps_files=False,
    pure=True,
)
PYTHON = Backend(
    "python", _scripts, _lazy("python:load"), runs_code=True, interpreter=_lazy("environments:interpreter")
)
SKLEARN = _tabular("sklearn", "files:load_pickle", runs_code=True, imports_beside=True)
SKOPS = _tabular("skops", "files:load_skops", imports_beside=True)
XGBOOST = _tabular("xgboost", "files:load_xgboost")
LIGHTGBM = _tabular("lightgbm", "files:load_lightgbm")
MLFLOW = _tabular("mlflow", "flavors:load", mlmodel.detector(native=True))
# MLflow puts a model's code on sys.path, where another model or version would find it.
PYFUNC = Backend(
    "pyfunc",
    mlmodel.detector(native=False),
    _lazy("tabular.pyfunc:Pyfunc"),
    extra="tensorgate[tabular]",
    runs_code=True,
    own_process=True,
    tasks=(TENSORS, INVOKE),
)
TRITON_PYTHON = Backend(
    "triton_python",
    _triton_scripts,
    _lazy("triton_python.serving:load"),
    runs_code=True,
    interpreter=PYTHON.interpreter,
    own_process=True,
)
TEXT_GENERATION = _exported("text_generation.loading:load", TextOptions, GENERATE, TOKENIZE, own_process=True)
LLAMA_CPP = Backend(
    "llama_cpp",
    gguf_files.detect,
    _lazy("llama_cpp.loading:load"),
    TextOptions,
    "tensorgate[gguf]",
    maps_files=False,
    own_process=True,
    own_runtime=True,
    tasks=(GENERATE, EMBED, TOKENIZE),
)
EMBEDDINGS = _exported("encoders.embeddings:Embedder", EmbeddingOptions, EMBED, TOKENIZE)
RERANKING = _exported("encoders.rerank:Reranker", RerankOptions, RERANK, TOKENIZE)
SPEECH = _exported("speech.transcriber:Transcriber", SpeechOptions, TRANSCRIBE, own_process=True)
SPEECHT5 = _exported("speech.speecht5:SpeechT5Synthesizer", SpeechT5Options, SPEAK, own_process=True)
PIPER = Backend(
    "piper",
    _piper_voices,
    _lazy("speech.piper:PiperSynthesizer"),
    SynthesisOptions,
    "tensorgate[piper]",
    maps_files=False,
    own_process=True,
    tasks=(SPEAK,),
)
TEXT_CLASSIFICATION = _predictor("text_classification", "classification:TextClassifier")
ZERO_SHOT_CLASSIFICATION = _predictor("zero_shot_classification", "classification:ZeroShotClassifier")
TOKEN_CLASSIFICATION = _predictor("token_classification", "entities:TokenClassifier")
QUESTION_ANSWERING = _predictor("question_answering", "answers:QuestionAnswerer")
IMAGE_CLASSIFICATION = _predictor("image_classification", "images:ImageClassifier")
OBJECT_DETECTION = _predictor("object_detection", "images:ObjectDetector")
IMAGE_EMBEDDINGS = _predictor("image_embeddings", "images:ImageEmbedder")
IMAGE_GENERATION = Backend(
    GENERATE_IMAGES.name,
    diffusion_folder.detect,
    _lazy("image_generation.model:ImageModel"),
    ImageOptions,
    "tensorgate[genai]",
    own_process=True,
    tasks=(GENERATE_IMAGES,),
)
