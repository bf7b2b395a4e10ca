"""The requests that a model is tuned on, whatever its task, and their results as arrays to compare."""

import base64
import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import orjson
from PIL import Image

from tensorgate.backends.huggingface import CONFIG, TEXT_TASKS, read_object
from tensorgate.cli.measuring.samples import MAX_BYTES, MAX_SAMPLES, InputOptions, describe, samples_for
from tensorgate.cli.measuring.tuning.accuracy import Bound, Measure, Measures
from tensorgate.config.files import OR_WINDOWS_1252, prefixed, read_bytes, read_text
from tensorgate.config.ovms.document import Document
from tensorgate.core.servable import Description
from tensorgate.core.tasks import TENSORS, Task
from tensorgate.core.tasks.encoding import EMBED, RERANK, EmbedRequest, RerankRequest
from tensorgate.core.tasks.prediction import PREDICT, PredictRequest
from tensorgate.core.tensors import Tensors, from_strings
from tensorgate.errors import ConfigError, brief
from tensorgate.protocols.examples import PICTURE_SIDE

PICTURE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff")
_EVERY_CLASS = 2**20
_TEXTS = (
    "Thank you.",
    "When does the next train leave?",
    "The parcel came two days late, and the box was wet.",
)


@dataclass(frozen=True, slots=True)
class Workload:
    task: Task[Any, Any]
    requests: list[Any]
    summary: str
    answer: Callable[[Any], Tensors]
    """Makes arrays of a result."""
    usual_measures: Measures

    def measures(self, bound: Bound) -> Measures:
        """The user's choices, and the usual ones for the other outputs."""
        chosen, usual = bound.measures, self.usual_measures
        if unknown := [name for name in chosen if name is not None and name not in usual]:
            raise ConfigError(f"--measure names {brief(unknown[0])}; the outputs are {list(usual)}")
        return {name: chosen.get(name) or chosen.get(None) or usual[name] for name in usual}


def workload_for(task: str | None, description: Description, folder: Path, options: InputOptions) -> Workload:
    """`task` is that of the model's spec, and `folder` holds its files."""
    if task is None or description.tasks == (TENSORS,):
        return _of_tensors(description, options)
    if description.second_signature:  # an export that takes its graph's tensors too
        with suppress(ConfigError):
            return _of_tensors(description, options)
    if options.shapes or options.split:
        raise ConfigError(f"--shape and --split are for tensors, and this model serves {task}")
    kind = TASKS[task]
    inputs = _inputs(options.files, kind.reads_pictures) if options.files else kind.made_up()
    measures = kind.measures
    if read_object(folder / CONFIG).get("problem_type") in ("regression", "multi_label_classification"):
        measures = dict.fromkeys(measures, "relative")  # each of its scores counts, and not just the best
    requests = [kind.request(each) for each in inputs]
    return Workload(kind.task, requests, f"{len(requests)} for {task}", kind.answer, measures)


def _of_tensors(description: Description, options: InputOptions) -> Workload:
    signature = description.signature()
    samples = samples_for(signature.inputs, options)
    measures: dict[str, Measure] = dict.fromkeys(signature.outputs, "relative")
    return Workload(TENSORS, samples, describe(samples), dict, measures)


def _inputs(paths: Sequence[Path], pictures: bool) -> list[Any]:
    """Each request's input, as it would stand in JSON."""
    inputs, size = [], 0
    for file in _files(paths, pictures):
        with prefixed(f"cannot read {str(file)!r}", OSError):
            size += file.stat().st_size
        if size > MAX_BYTES:
            raise ConfigError(f"the input files hold over {MAX_BYTES} bytes; give fewer")
        inputs += _read(file, pictures)
    if not 0 < len(inputs) <= MAX_SAMPLES:
        raise ConfigError(f"the input files hold {len(inputs)} requests; expected 1 to {MAX_SAMPLES}")
    return inputs


def _files(paths: Sequence[Path], pictures: bool) -> Iterator[Path]:
    for path in paths:
        if pictures and path.is_dir():
            files = sorted(path.rglob("[!.]*"))
            yield from (file for file in files if file.suffix.lower() in PICTURE_SUFFIXES)
        else:
            yield path


def _read(file: Path, pictures: bool) -> list[Any]:
    suffix = file.suffix.lower()
    if suffix == ".json":
        value = Document.read(file).value
        return value if isinstance(value, list) else [value]
    if pictures and suffix in PICTURE_SUFFIXES:
        return [base64.b64encode(read_bytes(file)).decode()]
    if not pictures and suffix == ".txt":
        return [text for line in read_text(file, OR_WINDOWS_1252).split("\n") if (text := line.strip())]
    usual = "a picture, a folder of pictures" if pictures else "a .txt file with a text on each line"
    raise ConfigError(f"{str(file)!r}: expected {usual}, or a .json list of inputs")


@dataclass(frozen=True, slots=True)
class TaskFormat:
    """How to call the models of one task, and to read what they give."""

    task: Task[Any, Any]
    request: Callable[[Any], Any]
    answer: Callable[[Any], Tensors]
    measures: Measures
    made_up: Callable[[], Sequence[Any]] = lambda: _TEXTS
    reads_pictures: bool = False


class _Reranking(msgspec.Struct, forbid_unknown_fields=True):
    query: str
    documents: list[str]


def _embed_request(text: Any) -> EmbedRequest:
    if not isinstance(text, str):
        raise ConfigError(f"an input of an embedding model is a text, not {brief(text)}")
    return EmbedRequest([text])


def _rerank_request(value: Any) -> RerankRequest:
    expected = 'an input of a reranker is JSON such as {"query": "...", "documents": ["..."]}'
    with prefixed(expected, msgspec.ValidationError):
        given = msgspec.convert(value, _Reranking)
    if not given.documents:
        raise ConfigError(f"{expected}: it has no documents")
    return RerankRequest(given.query, given.documents)


def _predicting(
    task: str,
    answer: Callable[[Any], Tensors],
    measures: Measures,
    made_up: Callable[[], Sequence[Any]] | None = None,
    **parameters: Any,
) -> dict[str, TaskFormat]:
    """`answer` gets the parsed reply to one input, which was sent with `parameters`."""

    def request(value: Any) -> PredictRequest:
        body = value if isinstance(value, dict) and "inputs" in value else {"inputs": value}
        own = body.get("parameters") or {}
        if not isinstance(own, dict) or (
            isinstance(body["inputs"], list) and not own.get("is_split_into_words")
        ):
            raise ConfigError(
                f"expected one input, and an object of parameters, in each request: {brief(body)}"
            )
        added = {} if "candidate_labels" in own else parameters  # which are all scored anyway
        return PredictRequest(orjson.dumps(body | {"parameters": own | added}))

    pictures = task not in TEXT_TASKS
    made_up = made_up or (_noise if pictures else lambda: _TEXTS)
    return {
        task: TaskFormat(
            PREDICT, request, lambda reply: answer(orjson.loads(reply)), measures, made_up, pictures
        )
    }


def _noise() -> list[str]:
    pixels = np.random.default_rng(0).integers(256, size=(PICTURE_SIDE, PICTURE_SIDE, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG")
    return [base64.b64encode(file.getvalue()).decode()]


def _row(numbers: Any) -> Any:
    return np.array([numbers], np.float32)


def _labels(found: Any) -> Any:
    """All that a request found, as one string, so that it counts once if any of it changes."""
    return from_strings([orjson.dumps(found)], (1,))


def _class_scores(reply: Any) -> Tensors:
    """In the order of the labels. A zero-shot reply has two lists in place of one of objects."""
    if isinstance(reply, dict):
        pairs = list(zip(reply["labels"], reply["scores"], strict=True))
    else:
        pairs = [(each["label"], each["score"]) for each in reply]
    return {"scores": _row([score for _, score in sorted(pairs)])}


def _spans(reply: Any) -> Tensors:
    spans = reply if isinstance(reply, list) else [reply]
    scores = [span.pop("score") for span in spans]
    return {"spans": _labels(spans), "scores": _row(scores)}


def _objects(reply: Any) -> Tensors:
    found = sorted((each["label"], [*each["box"].values()], each["score"]) for each in reply)
    labels, boxes, scores = zip(*found, strict=True) if found else ((), (), ())
    return {"labels": _labels(labels), "boxes": _row(boxes), "scores": _row(scores)}


TASKS: dict[str, TaskFormat] = {
    "embeddings": TaskFormat(
        EMBED, _embed_request, lambda result: {"embedding": result.vectors}, {"embedding": "cosine"}
    ),
    "rerank": TaskFormat(
        RERANK,
        _rerank_request,
        lambda result: {"scores": _row(result.relevance)},
        {"scores": "top-class"},
        lambda: [{"query": text, "documents": _TEXTS} for text in _TEXTS],
    ),
    **_predicting("text_classification", _class_scores, {"scores": "top-class"}, top_k=None),
    **_predicting(
        "zero_shot_classification",
        _class_scores,
        {"scores": "top-class"},
        lambda: [{"inputs": text, "parameters": {"candidate_labels": "travel, shopping"}} for text in _TEXTS],
        top_k=None,
    ),
    **_predicting("token_classification", _spans, {"spans": "top-class"}),
    **_predicting(
        "question_answering",
        _spans,
        {"spans": "top-class"},
        lambda: [{"question": "What is it?", "context": text} for text in _TEXTS],
    ),
    **_predicting("image_classification", _class_scores, {"scores": "top-class"}, top_k=_EVERY_CLASS),
    **_predicting("object_detection", _objects, {"labels": "top-class", "boxes": "relative"}),
    **_predicting(
        "image_embeddings", lambda reply: {"embedding": np.array(reply, np.float32)}, {"embedding": "cosine"}
    ),
}
"""The tasks whose models can be tuned."""
