"""The tensors that a config declares, and the way from those to the model's."""

from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from dataclasses import replace
from typing import Any, NamedTuple

from tensorgate.config.pipelines import PipelineSpec
from tensorgate.config.specs import ModelSpec, Spec
from tensorgate.config.triton.completion import fitted, model_side
from tensorgate.config.triton.model_config import NATIVE, Config, shape_of, signature_of
from tensorgate.core.metrics.stats import ANSWERED_ROWS, Stats
from tensorgate.core.scheduling.model import ModelWrapper
from tensorgate.core.servable import DEFAULT_SIGNATURE, Call, Description, Servable, Signature
from tensorgate.core.tasks import TENSORS
from tensorgate.core.tensors import Array, Dim, Tensors, common_spec, format_shape
from tensorgate.errors import Error, Internal, InvalidArgument


class Layer(ModelWrapper):
    """Another servable, with changes to its description. Subclasses do something on the way in or out."""

    def __init__(self, inner: Servable, **changes: Any) -> None:
        super().__init__(inner)
        self._description = replace(inner.description, **changes)
        self.can_block = inner.can_block

    @property
    def description(self) -> Description:
        return self._description

    @property
    def innermost(self) -> Servable:
        """What lies within all layers."""
        return self._model.innermost if isinstance(self._model, Layer) else self._model

    async def infer(self, request: Any, call: Call, /) -> Any:
        return await self._model.infer(request, call)

    def stream(self, request: Any, call: Call, /) -> AsyncGenerator[Any]:
        return self._stream(request, call) if self._description.streams else super().stream(request, call)

    def _stream(self, request: Any, call: Call) -> AsyncGenerator[Any]:
        return self._model.stream(request, call)


class Declared(Layer):
    """Shows clients the config's tensors in place of the model's, and holds them to its `max_batch_size`."""

    def __init__(
        self, inner: Servable, config: Config, spec: Spec, own: Signature | None, stats: Stats
    ) -> None:
        signature = signature_of(config)
        inputs = dict(signature.inputs)
        for each in config.input if own else ():
            found = own and own.input(each.name)
            if found and not each.HasField("reshape"):  # the model may take less than its config promises
                narrowed = common_spec(inputs[each.name], found) or inputs[each.name]
                inputs[each.name] = replace(narrowed, optional=each.optional)
            if found and each.optional and found.default is not None:
                inputs[each.name] = replace(inputs[each.name], default=found.default)
            elif found and own and each.name in own.inputs and not found.optional:
                inputs[each.name] = replace(inputs[each.name], optional=False)
        labels = spec.class_labels if isinstance(spec, ModelSpec | PipelineSpec) else {}
        super().__init__(
            inner,
            signatures={DEFAULT_SIGNATURE: replace(signature, inputs=inputs)},
            platform=config.platform or config.backend,
            native={NATIVE: config.SerializeToString()},
            class_labels={**inner.description.class_labels, **labels},
            output_ranks={each.name: len(each.dims) for each in config.output},
            reads_sequences=True,
            queue_timeouts=True,
        )
        self._stats = stats
        with stats.lock:
            stats.counts.setdefault(ANSWERED_ROWS, 0)
        self._max_rows: int = config.max_batch_size
        self._outputs = (
            None
            if own is None or own.outputs.keys() == signature.outputs.keys()
            else tuple(signature.outputs)
        )

    async def infer(self, request: Any, call: Call, /) -> Any:
        self._admit(request, call)
        outputs = await self._model.infer(request, call)
        self._count(request, call)
        if call.sequence:  # the client chose its id, and is not told it again
            call.reply = call.reply or {}
        return outputs

    def _stream(self, request: Any, call: Call) -> AsyncGenerator[Any]:
        self._admit(request, call)
        self._count(request, call)
        return self._model.stream(request, call)

    def _count(self, inputs: Tensors, call: Call) -> None:
        if call.via.infers:
            has_rows = self._max_rows and call.task is TENSORS and inputs
            with self._stats.lock:
                self._stats.counts[ANSWERED_ROWS] += len(next(iter(inputs.values()))) if has_rows else 1

    def _admit(self, inputs: Tensors, call: Call) -> None:
        if call.task is not TENSORS:
            return
        call.outputs = call.outputs or self._outputs  # the model need not compute the others
        if self._max_rows and inputs:
            rows, *others = set(map(len, inputs.values()))
            if others:
                sizes = ", ".join(f"{name!r} has {len(array)}" for name, array in inputs.items())
                raise InvalidArgument(f"the inputs must have the same batch size, but {sizes}")
            if rows > self._max_rows:
                raise InvalidArgument(
                    f"the request has {rows} rows; its batch-size must be <= {self._max_rows} for this model"
                )


class _Reshape(NamedTuple):
    """The variable dimensions of `source` become those of `target`, in order."""

    source: tuple[Dim, ...]
    target: tuple[Dim, ...]

    def apply(self, array: Array) -> Array:
        """Raises `ValueError` for an array that does not have the shape of `source`."""
        if all(isinstance(dim, int) for dim in self.source[1:]) and array.ndim != len(self.source):
            sizes = iter(array.shape[:1])  # Triton looks no further than the batch
        else:
            sizes = (
                size for size, dim in zip(array.shape, self.source, strict=True) if not isinstance(dim, int)
            )
        return array.reshape([dim if isinstance(dim, int) else next(sizes, -1) for dim in self.target])


class Reshaped(Layer):
    """Gives the model its inputs in its own shapes, and clients their outputs in the config's `dims`."""

    def __init__(self, inner: Servable, inputs: dict[str, _Reshape], outputs: dict[str, _Reshape]) -> None:
        super().__init__(inner)
        self._inputs = inputs
        self._outputs = outputs

    async def infer(self, request: Any, call: Call, /) -> Any:
        if call.task is not TENSORS:
            return await self._model.infer(request, call)
        call.out = None  # the caller's arrays have the caller's shapes
        outputs = await self._model.infer(_apply(self._inputs, request, InvalidArgument), call)
        return _apply(self._outputs, outputs, Internal)

    async def _stream(self, request: Any, call: Call) -> AsyncGenerator[Any]:
        async with aclosing(
            self._model.stream(_apply(self._inputs, request, InvalidArgument), call)
        ) as answers:
            async for outputs in answers:
                yield _apply(self._outputs, outputs, Internal)


def _apply(reshapes: Mapping[str, _Reshape], tensors: Tensors, failure: type[Error]) -> Tensors:
    result = dict(tensors)
    for name, reshape in reshapes.items():
        if (array := tensors.get(name)) is not None:
            try:
                result[name] = reshape.apply(array)
            except ValueError:
                found, expected = format_shape(array.shape), format_shape(reshape.source)
                raise failure(f"{name!r} has shape {found}; its reshape expects {expected}") from None
    return result


def reshaped(inner: Servable, config: Config, own: Signature | None) -> Servable:
    """`own` is the model's signature, if it has one apart from the config."""
    declared = model_side(config)

    def reshapes(side: str) -> dict[str, _Reshape]:
        outer = {each.name: shape_of(config, each.dims) for each in getattr(config, side)}
        found = {}
        for name, tensor in (declared.inputs if side == "input" else declared.outputs).items():
            shape = tensor.shape or ()
            port = own and (own.input(name) if side == "input" else own.outputs[name])
            common = port and fitted(tensor, port)
            theirs, models = outer.get(name, shape), shape[: len(common.shape or ())] if common else shape
            if theirs != models:
                found[name] = _Reshape(theirs, models) if side == "input" else _Reshape(models, theirs)
        return found

    inputs, outputs = reshapes("input"), reshapes("output")
    return Reshaped(inner, inputs, outputs) if inputs or outputs else inner
