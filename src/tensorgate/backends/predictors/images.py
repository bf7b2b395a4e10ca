"""The tasks that read pictures: classification, object detection and embeddings."""

import asyncio
import re
from abc import abstractmethod
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, ClassVar

import numpy as np
import orjson
from msgspec import Meta
from PIL import Image

from tensorgate.backends import Context
from tensorgate.backends.encoders.modules import sigmoid
from tensorgate.backends.encoders.network import opening
from tensorgate.backends.predictors.predictor import (
    RANKING,
    STRINGS,
    FunctionName,
    Json,
    Parameters,
    Predictor,
    check_outputs,
    ranking_tensors,
    softmax,
)
from tensorgate.backends.predictors.preprocessing import read_preprocessor
from tensorgate.config.generative import Count
from tensorgate.core.decoding import MAX_TOTAL_PIXELS
from tensorgate.core.decoding.pictures import Picture
from tensorgate.core.scheduling.batching import choose_batcher
from tensorgate.core.scheduling.model import Model
from tensorgate.core.servable import DEFAULT_SIGNATURE, Call
from tensorgate.core.tasks import TENSORS
from tensorgate.core.tasks.prediction import PredictRequest
from tensorgate.core.tensors import DTYPES, Array, Tensors, TensorSpec
from tensorgate.errors import ConfigError, Error, InvalidArgument, TooLarge

MAX_PICTURES = 256
"""In one request."""
MAX_NUMBERS = 2**25
"""That the model gives for one request. The smallest picture may have millions as its embedding."""

_ADDRESS = re.compile(rb"\w+://.*|[ -~]{1,300}\.\w{3,4}")
_SIGMOID_DETECTORS = {"ConditionalDetr": 100, "DeformableDetr": 100, "RTDetr": None}
"""These score each class by itself, and keep so many of the best; None is as many as they have queries."""


class ImagePredictor(Predictor):
    """Prepares each picture on a thread, and runs it on a model that is batched like any other of tensors.

    Pictures are never padded to each other's size, which would change their answers.
    """

    inputs_type = str | list[str]
    inputs = {"image": STRINGS}
    needed: ClassVar[tuple[str, ...]] = ("logits",)
    """The outputs that the model must have."""

    def __init__(self, path: Path, context: Context) -> None:
        super().__init__(path, context)
        spec, self._preprocessor = context.spec, read_preprocessor(path)
        with opening(context, path) as runner:
            self._signature = signature = runner.description.signature()
            if signature.inputs.keys() - {"pixel_mask"} != {"pixel_values"}:
                raise ConfigError(
                    f"the model's inputs are {', '.join(signature.inputs)}; expected pixel_values"
                )
            check_outputs(signature.outputs, self.needed)
            try:
                sample = runner.run(self._feed(Image.new("RGB", (640, 480))), Call())
            except Error as error:
                raise ConfigError(f"the model does not run on what its preprocessor makes: {error}") from None
            self._prepare(sample)
            runner.open_lanes()
            batcher = choose_batcher(spec.name, runner, spec.batching)
        self._model = Model(runner, batcher, context.pool, spec.queue, context.stats, spec.hang_s)

    def _prepare(self, sample: Tensors) -> None:
        """`sample` is the model's answer to a blank picture."""

    def _wanted(self, parameters: Any) -> tuple[str, ...]:
        return self.needed

    @abstractmethod
    def _result(self, outputs: list[Array], size: tuple[int, int], parameters: Any) -> Any:
        """`outputs` are those wanted, for one picture, and `size` is its width and height."""

    async def _answer(self, items: list[Any], parameters: Any, call: Call) -> list[Any]:
        if len(items) > MAX_PICTURES:
            raise TooLarge(f"the request has {len(items)} pictures; the limit is {MAX_PICTURES}")
        wanted, results, pixels, numbers = self._wanted(parameters), [], 0, 0
        for place, item in enumerate(items):
            arguments = item, f"picture {place}", MAX_TOTAL_PIXELS - pixels
            feed, size = (
                self._read(*arguments) if call.blocking else await asyncio.to_thread(self._read, *arguments)
            )
            pixels += size[0] * size[1]
            inner = replace(call, task=TENSORS, signature=DEFAULT_SIGNATURE, outputs=wanted, out=None)
            found = await self._model.infer(feed, inner)
            if inner.ran:
                call.ran = (*(call.ran or inner.ran)[:2], inner.ran[2])
                call.batch = inner.batch
            outputs = [found[name][0].astype(np.float32, copy=False) for name in wanted]
            if (numbers := numbers + sum(each.size for each in outputs)) > MAX_NUMBERS:
                raise TooLarge(f"the answer would have over {MAX_NUMBERS} numbers; send fewer pictures")
            self._check_finite(outputs)
            results.append(self._result(outputs, size, parameters))
        return results

    def _read(self, item: str | bytes, label: str, pixels_left: int) -> tuple[Tensors, tuple[int, int]]:
        file = item.encode() if isinstance(item, str) else item
        if _ADDRESS.fullmatch(file):
            raise InvalidArgument(f"{label} is a URL or a path, which is never opened; send the file itself")
        picture = Picture(file, label)
        if picture.pixel_count > pixels_left:
            raise TooLarge(f"the pictures have over {MAX_TOTAL_PIXELS} pixels in all")
        image = picture.as_image()
        try:
            return self._feed(image.convert("RGB")), image.size
        except InvalidArgument as error:
            raise InvalidArgument(f"{label}, of {image.width} x {image.height} pixels, {error}") from None

    def _feed(self, image: Image.Image) -> Tensors:
        specs, (pixels, mask) = self._signature.inputs, self._preprocessor(image)
        feed = {"pixel_values": np.ascontiguousarray(pixels[None], specs["pixel_values"].dtype)}
        if not specs["pixel_values"].fits(shape := feed["pixel_values"].shape):
            raise InvalidArgument(f"becomes {list(shape)}, and the model takes {specs['pixel_values']}")
        if spec := specs.get("pixel_mask"):
            if not spec.fits((1, *mask.shape)):  # some exports fix its size, and the model scales it anyway
                sides = zip(mask.shape, spec.dims[1:], strict=True)
                mask = mask[np.ix_(*(np.arange(fixed) * own // fixed for own, fixed in sides))]
            feed["pixel_mask"] = mask[None].astype(spec.dtype)
        return feed

    def _from_columns(self, columns: dict[str, list[bytes]]) -> list[Any]:
        return columns["image"]

    def _bare(self, request: PredictRequest) -> Any:
        return request.body


class RankingParameters(Parameters, frozen=True):
    top_k: Count | None = None
    function_to_apply: FunctionName | None = None


class ImageClassifier(ImagePredictor):
    parameters_type = RankingParameters
    outputs = RANKING

    def _prepare(self, sample: Tensors) -> None:
        self._name_classes(sample["logits"].shape[-1])

    def _result(self, outputs: list[Array], size: tuple[int, int], parameters: RankingParameters) -> Any:
        return self._ranked(outputs[0], parameters.function_to_apply, parameters.top_k or 5)

    def _to_tensors(self, results: list[Any]) -> Tensors:
        return ranking_tensors(results)


class DetectionParameters(Parameters, frozen=True):
    threshold: Annotated[float, Meta(ge=0, le=1)] = 0.5


class ObjectDetector(ImagePredictor):
    """For DETR and its kin. Boxes are in the pixels of the upright picture."""

    parameters_type = DetectionParameters
    needed = ("logits", "pred_boxes")

    def _prepare(self, sample: Tensors) -> None:
        self._has_no_object = self._preprocessor.family not in _SIGMOID_DETECTORS
        self._name_classes(sample["logits"].shape[-1] - self._has_no_object)

    def _result(self, outputs: list[Array], size: tuple[int, int], parameters: Any) -> list[Json]:
        logits, boxes = outputs
        if self._has_no_object:
            scores = softmax(logits)[:, :-1]
            queries, classes = np.arange(len(scores)), scores.argmax(axis=1)
        else:
            scores, count = sigmoid(logits), _SIGMOID_DETECTORS[self._preprocessor.family] or len(logits)
            queries, classes = np.divmod(np.argsort(-scores, axis=None)[:count], scores.shape[1])
        centres, halves = boxes[:, :2], boxes[:, 2:] / 2
        corners = np.hstack([centres - halves, centres + halves]) * np.array([*size, *size], np.float32)
        return [
            {
                "score": float(scores[query, kind]),
                "label": self._labels[kind],
                "box": dict(zip(("xmin", "ymin", "xmax", "ymax"), map(int, corners[query]), strict=True)),
            }
            for query, kind in zip(queries, classes, strict=True)
            if scores[query, kind] > parameters.threshold
        ]


class EmbeddingParameters(Parameters, frozen=True):
    pool: bool | None = None


class ImageEmbedder(ImagePredictor):
    """Gives a vector for each patch of a picture, or with `pool` one for the whole."""

    parameters_type = EmbeddingParameters
    outputs = {"embedding": TensorSpec(DTYPES["FP32"], None)}
    needed = ("last_hidden_state",)

    def _wanted(self, parameters: EmbeddingParameters) -> tuple[str, ...]:
        if parameters.pool and "pooler_output" not in self._signature.outputs:
            raise InvalidArgument("this model has no pooler, or was exported without it; leave out pool")
        return ("pooler_output",) if parameters.pool else self.needed

    def _result(self, outputs: list[Array], size: tuple[int, int], parameters: Any) -> Array:
        return np.ascontiguousarray(outputs[0][None])

    async def _encode(self, reply: Any, call: Call) -> bytes:
        """One picture may have a megabyte of numbers, so the event loop gets a turn after each."""
        parts = []
        for each in reply if isinstance(reply, list) else [reply]:
            parts.append(orjson.dumps(each, option=orjson.OPT_SERIALIZE_NUMPY))
            if not call.blocking:
                await asyncio.sleep(0)
        return b"[%b]" % b",".join(parts) if isinstance(reply, list) else parts[0]

    def _to_tensors(self, results: list[Any]) -> Tensors:
        if len({each.shape for each in results}) > 1:
            raise InvalidArgument("the pictures' embeddings differ in shape; send them apart, or set pool")
        return {"embedding": np.concatenate(results) if results else np.empty(0, np.float32)}
