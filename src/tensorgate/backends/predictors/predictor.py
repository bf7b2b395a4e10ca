"""What the tasks share: a request's inputs and parameters, on either route, and the model's labels."""

import asyncio
import logging
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, ClassVar, Generic, TypeVar

import msgspec
import numpy as np
import orjson
from msgspec import Meta, Struct

from tensorgate.backends import Context
from tensorgate.backends.encoders.modules import sigmoid
from tensorgate.backends.encoders.network import opening
from tensorgate.backends.huggingface import CONFIG, RECEIPT, Receipt, folder_task, optional
from tensorgate.core.scheduling.model import ModelWrapper
from tensorgate.core.servable import (
    DEFAULT_SIGNATURE,
    NOTHING,
    Call,
    Description,
    Runner,
    Servable,
    Signature,
)
from tensorgate.core.tasks import TENSORS
from tensorgate.core.tasks.prediction import PREDICT, PredictRequest
from tensorgate.core.tensors import ANY, BYTES, DTYPES, Array, Tensors, TensorSpec, from_strings
from tensorgate.errors import ConfigError, Internal, InvalidArgument

log = logging.getLogger(__name__)

T = TypeVar("T")
Inputs = TypeVar("Inputs")
Settings = TypeVar("Settings")
Json = dict[str, Any]

LARGE_BYTES = 256 * 1024
"""Work on more data than this leaves the event loop."""
TASK_SIGNATURE = "task"
STRINGS = TensorSpec(BYTES, (ANY,))
RANKING = {"label": TensorSpec(BYTES, (ANY, ANY)), "score": TensorSpec(DTYPES["FP32"], (ANY, ANY))}
"""The outputs of a classifier over KServe: a row for each input, best first."""

FunctionName = Annotated[str, Meta(pattern="^(?i:softmax|sigmoid|none)$")]
_OF_PIPELINES = {
    *("add_special_tokens", "aggregation_strategy", "candidate_labels", "doc_stride", "function_to_apply"),
    *(
        "grouped_entities",
        "hypothesis_template",
        "ignore_labels",
        "ignore_subwords",
        "image_processor_kwargs",
    ),
    *("max_length", "multi_class", "multi_label", "offset_mapping", "pool", "return_all_scores"),
    *("return_tensors", "stride", "threshold", "top_k", "topk", "truncation"),
}
"""A KServe client may send parameters of its own. These are refused by a task that does not have them."""


class Parameters(Struct, frozen=True, forbid_unknown_fields=True):
    """The base of a task's parameters, which have the names and the defaults of its pipeline."""


class Body(Struct, Generic[Inputs, Settings], frozen=True, forbid_unknown_fields=True):
    inputs: Inputs
    parameters: Settings | None = None


class HeadConfig(Struct, frozen=True):
    """What config.json says about the classes. timm has the last two keys in place of the others."""

    id2label: dict[int, Any] | None = None
    label2id: dict[str, Any] | None = None
    problem_type: str | None = None
    label_names: list[str] | None = None
    pretrained_cfg: Any = None


class Predictor(ModelWrapper):
    """A model with one of the tasks, which answers `predict` and KServe alike.

    A subclass states its types, and its `_answer` gives one result for each input. Over KServe, a result is
    JSON text unless the subclass has other `outputs`. An export that others made also takes its graph's
    own tensors, as it would with no task.
    """

    inputs_type: ClassVar[Any]
    parameters_type: ClassVar[type[Parameters]]
    inputs: ClassVar[Mapping[str, TensorSpec]]
    outputs: ClassVar[Mapping[str, TensorSpec]] = {"result": STRINGS}

    @classmethod
    def load(cls, path: Path, context: Context) -> Servable | Runner:
        """An export whose task was only recognised, and cannot be offered, is left with its tensors."""
        spec = context.spec
        try:
            return cls(path, context)
        except ConfigError as error:
            if _is_converted(path) or path.name.isdigit() or folder_task(path) != spec.task:
                raise
            reason = f"not offered: {error}"
        with opening(context, path) as runner:
            log.warning("model %r takes only tensors; %s is %s", spec.name, spec.task, reason)
            notes = {**runner.description.notes, str(spec.task): reason}
            runner.description = replace(runner.description, notes=notes)
        return runner

    def __init__(self, path: Path, context: Context) -> None:
        """A subclass goes on to set `_model`."""
        self._name, self._task = context.spec.name, context.spec.task or ""
        self._task_signature = DEFAULT_SIGNATURE if _is_converted(path) else TASK_SIGNATURE
        self._config = optional(path / CONFIG, HeadConfig)
        self._labels: list[str] = []
        self._body_type = Body[self.inputs_type, self.parameters_type]  # type: ignore[name-defined]

    @cached_property
    def description(self) -> Description:
        own = Signature(self.inputs, self.outputs, strict=False)  # Triton's clients send a column, [N, 1]
        if self._task_signature == DEFAULT_SIGNATURE:
            return Description({DEFAULT_SIGNATURE: own}, self._task, tasks=(PREDICT, TENSORS))
        return replace(
            graph := self._model.description,
            signatures={**graph.signatures, TASK_SIGNATURE: own},
            second_signature=TASK_SIGNATURE,
            platform=self._task,
            tasks=(PREDICT, TENSORS),
        )

    async def infer(self, request: Any, call: Call) -> Any:
        if call.task is TENSORS:
            if call.signature != self._task_signature:
                return await self._model.infer(request, call)
            columns = {name: array.ravel().tolist() for name, array in request.items()}
            if len({len(column) for column in columns.values()}) > 1:
                raise InvalidArgument(f"the inputs {' and '.join(columns)} must have as many elements each")
            parameters = self._read_parameters(call.parameters or NOTHING)
            results = await self._answer(self._from_columns(columns), parameters, call)
            return self._to_tensors(results)
        inputs, parameters = await on_thread_if_large(
            len(request.body), call, lambda: self._read_body(request)
        )
        results = await self._answer(self._listed(inputs, parameters), parameters, call)
        return await self._encode(self._reply(inputs, parameters, results), call)

    @abstractmethod
    async def _answer(self, items: list[Any], parameters: Any, call: Call) -> list[Any]: ...

    @abstractmethod
    def _from_columns(self, columns: dict[str, list[bytes]]) -> list[Any]:
        """The items of a KServe request."""

    @abstractmethod
    def _bare(self, request: PredictRequest) -> Any:
        """The input that a body stands for if it is not JSON."""

    def _listed(self, inputs: Any, parameters: Any) -> list[Any]:
        return inputs if isinstance(inputs, list) else [inputs]

    def _reply(self, inputs: Any, parameters: Any, results: list[Any]) -> Any:
        """The results, nested as the pipeline nests them for such inputs."""
        return results if isinstance(inputs, list) else results[0]

    async def _encode(self, reply: Any, call: Call) -> bytes:
        return orjson.dumps(reply)

    def _to_tensors(self, results: list[Any]) -> Tensors:
        return {"result": from_strings(list(map(orjson.dumps, results)), (len(results),))}

    def _read_body(self, request: PredictRequest) -> tuple[Any, Any]:
        body: Body[Any, Any] = request.json(self._body_type) if request.is_json else Body(self._bare(request))
        return body.inputs, body.parameters or self.parameters_type()

    def _read_parameters(self, given: Mapping[str, Any]) -> Any:
        """KServe's parameters hold no lists and no null, so those come as JSON text."""
        known = {key: given[key] for key in self.parameters_type.__struct_fields__ if key in given}
        if unsupported := (_OF_PIPELINES & given.keys()) - known.keys():
            raise InvalidArgument(f"the parameter {min(unsupported)!r} is not supported for {self._task}")
        for key, value in known.items():
            if isinstance(value, str) and (value.startswith("[") or value == "null"):
                with suppress(orjson.JSONDecodeError):
                    known[key] = orjson.loads(value)
        try:
            return msgspec.convert(known, self.parameters_type)
        except msgspec.ValidationError as error:
            raise InvalidArgument(f"the parameters do not fit this model: {str(error)[:200]}") from None

    def _name_classes(self, count: int) -> None:
        config = self._config
        names = config.id2label or dict(enumerate(config.label_names or ()))
        if not names and config.pretrained_cfg and count >= 1000:
            raise ConfigError(f"only timm knows the names of these classes; add label_names to {CONFIG}")
        if names and sorted(names) != list(range(count)):
            raise ConfigError(f"the model scores {count} classes, and its {CONFIG} names {len(names)} others")
        self._labels = [str(names.get(index, f"LABEL_{index}")) for index in range(count)]

    def _ranked(self, logits: Array, function: str | None, top_k: int | None) -> list[Json]:
        """One input's classes, best first."""
        kind = self._config.problem_type
        independent = kind == "multi_label_classification" or len(logits) == 1
        function = function or ("none" if kind == "regression" else "sigmoid" if independent else "softmax")
        scores = _FUNCTIONS[function.lower()](logits)
        best = np.argsort(-scores, kind="stable")[:top_k].tolist()
        return [{"label": self._labels[index], "score": float(scores[index])} for index in best]

    def _check_finite(self, arrays: Iterable[Array]) -> None:
        if not all(np.isfinite(array).all() for array in arrays):
            raise Internal(f"model {self._name!r} gave numbers that are not finite")


def _is_converted(folder: Path) -> bool:
    return optional(folder / RECEIPT, Receipt).weight_format is not None


def softmax(logits: Array) -> Array:
    raised = np.exp(logits - logits.max(axis=-1, keepdims=True))
    scores: Array = raised / raised.sum(axis=-1, keepdims=True)
    return scores


_FUNCTIONS: dict[str, Callable[[Array], Array]] = {"softmax": softmax, "sigmoid": sigmoid, "none": np.asarray}


def ranking_tensors(rankings: Sequence[Sequence[Json]]) -> Tensors:
    shape = (len(rankings), len(rankings[0]) if rankings else 0)
    flat = [each for ranking in rankings for each in ranking]
    return {
        "label": from_strings([each["label"].encode() for each in flat], shape),
        "score": np.array([each["score"] for each in flat], np.float32).reshape(shape),
    }


def check_outputs(offered: Mapping[str, TensorSpec], wanted: Sequence[str]) -> None:
    if missing := [name for name in wanted if name not in offered]:
        raise ConfigError(
            f"this task reads the output {missing[0]!r}, and the model has {', '.join(offered)}; "
            "export it for the task"
        )


async def on_thread_if_large(size: int, call: Call, work: Callable[[], T]) -> T:
    """Do `work` here if `size` bytes is little or the caller may block, and on a thread if not."""
    return work() if size <= LARGE_BYTES or call.blocking else await asyncio.to_thread(work)
