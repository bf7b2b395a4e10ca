"""Whole request bodies that a model answers as they are."""

import base64
import math
from contextlib import suppress
from typing import Any

import numpy as np

from tensorgate.core.decoding import decode_bytes
from tensorgate.core.servable import DEFAULT_SIGNATURE, Description, Signature
from tensorgate.core.tasks import Task
from tensorgate.core.tasks.prediction import PREDICT
from tensorgate.core.tensors import DTYPE_NAMES, TensorSpec
from tensorgate.errors import Error
from tensorgate.protocols.examples import example_request, example_shape

_GREY = (
    "iVBORw0KGgoAAAANSUhEUgAAAAIAAAACCAIAAAD91JpzAAAAFklEQVR4nGNs"
    "aGhgYGBgYmBgYGBgAAASKgGEzwCOrgAAAABJRU5ErkJggg=="
)
"""A PNG of four pixels."""
_BY_TASK: dict[str, dict[str, object]] = {
    "text_generation": {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 50},
    "embeddings": {"input": "Hello"},
    "rerank": {"query": "cats", "documents": ["a dog", "a cat"]},
    "tokenize": {"text": "Hello"},
    "text2speech": {"input": "Hello"},
    "image_generation": {"prompt": "A lighthouse at dawn"},
}
_BY_PLATFORM: dict[str, dict[str, object]] = {
    "text_classification": {"inputs": "What a fine day"},
    "token_classification": {"inputs": "It rains in Paris", "parameters": {"aggregation_strategy": "simple"}},
    "question_answering": {"inputs": {"question": "Where does it rain?", "context": "It rains in Paris."}},
    "zero_shot_classification": {"inputs": "It rains", "parameters": {"candidate_labels": "weather, sport"}},
}


def task_body(model: str, description: Description, task: Task[Any, Any]) -> Any:
    """The JSON for a task other than tensors, or None if it takes a file."""
    if task.route is None or (task == PREDICT and description.platform == "python"):
        return example_request(description, task)
    if task == PREDICT:
        return _BY_PLATFORM.get(description.platform)
    return {"model": model, **fields} if (fields := _BY_TASK.get(task.name)) else None


def tensor_body(description: Description, most_values: int) -> dict[str, Any] | None:
    """KServe's JSON, or None if an input would need more values than that, or has no known type."""
    signature = description.signatures.get(DEFAULT_SIGNATURE)
    if signature is None or not signature.typed:
        return None
    inputs = [_tensor(name, spec, signature, most_values) for name, spec in signature.inputs.items()]
    if None in inputs:
        return None
    sequence = {"sequence_id": 1, "sequence_start": True, "sequence_end": True}
    return {"inputs": inputs} | ({"parameters": sequence} if description.stateful else {})


def _tensor(name: str, spec: TensorSpec, signature: Signature, most_values: int) -> dict[str, Any] | None:
    if spec.dtype not in DTYPE_NAMES:
        return None
    if (count := math.prod(shape := example_shape(spec))) > most_values:
        return _picture(name, spec) if most_values >= len(_GREY) else None
    value = {"b": True, "O": "a"}.get(spec.dtype.kind, 1)
    if signature.table and (column := signature.table.names.get(name)) and column.known:
        value = column.known[0]
    return {"name": name, "shape": shape, "datatype": DTYPE_NAMES[spec.dtype], "data": [value] * count}


def _picture(name: str, spec: TensorSpec) -> dict[str, Any] | None:
    """A small file in place of the numbers, for an input of a fixed size that takes one."""
    if (
        len(spec.shape or ()) == 4
        and -1 not in spec.dims[1:]
        and spec.dims[0] in (-1, 1)
        and spec.dims[3] <= 4
    ):
        with suppress(Error):
            decode_bytes(name, np.array([base64.b64decode(_GREY)], object), spec)
            return {"name": name, "shape": [1], "datatype": "BYTES", "data": [{"b64": _GREY}]}
    return None
