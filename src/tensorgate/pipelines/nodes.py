"""What a node runs: a model that the server already serves, or code that belongs to the pipeline."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from pathlib import Path

from tensorgate.config.files import prefixed
from tensorgate.config.pipelines import NodeEntry, PipelineSpec
from tensorgate.core.servable import DEFAULT_SIGNATURE, Call, Description, Leaser, Servable
from tensorgate.core.tasks import TENSORS
from tensorgate.core.tensors import Tensors, TensorSpec
from tensorgate.errors import ConfigError, Error, InvalidArgument

PLATFORM = "pipeline"


class PipelineNode(ABC):
    """One node of a pipeline, ready to run. `run` may be called for many requests and shards at once."""

    description: Description
    label: str
    """What it runs, for a drawing."""
    model: str | None = None
    """The servable that it calls."""
    cheap = False
    """Whether its last run finished on the event loop, without waiting in a queue."""

    @abstractmethod
    async def run(self, inputs: Tensors, call: Call) -> Tensors: ...

    async def stream(self, inputs: Tensors, call: Call) -> AsyncGenerator[Tensors]:
        yield await self.run(inputs, call)


class ModelNode(PipelineNode):
    """Calls a model as any client does, so its runs are checked, batched and counted with all the others."""

    def __init__(self, name: str, version: int | None, lease: Leaser, spec: PipelineSpec) -> None:
        self._name = self.model = name
        self._version = version
        self._lease = lease
        self.label = f"model {name}" + (f" version {version}" if version else "")
        with prefixed("its model is not available", Error), lease(name, version) as model:
            self.description = model.description
        if reason := _unfit(self.description, spec) or _circle(spec.name, name, self.description, lease):
            raise ConfigError(f"{name!r} cannot be a node, since it {reason}")

    async def run(self, inputs: Tensors, call: Call) -> Tensors:
        with self._lease(self._name, self._version, call) as model:
            outputs = await model.infer(inputs)
        self.cheap = call.cheap
        return outputs

    async def stream(self, inputs: Tensors, call: Call) -> AsyncGenerator[Tensors]:
        with self._lease(self._name, self._version, call) as model:
            async with aclosing(model.stream(TENSORS, inputs)) as answers:
                async for outputs in answers:
                    yield outputs


class CodeNode(PipelineNode):
    """Calls a library or a Python function, which is one signature of the pipeline's `code`."""

    def __init__(self, name: str, label: str, code: Servable) -> None:
        self.label = label
        self._name = name
        self._code = code
        self._signature = code.description.signature(name)
        self.description = Description({DEFAULT_SIGNATURE: self._signature}, PLATFORM)

    async def run(self, inputs: Tensors, call: Call) -> Tensors:
        for name, spec in self._signature.inputs.items():
            array = inputs.get(name)
            if array is None:  # the wiring lets only an input with a default go unfed
                assert spec.default is not None
                inputs[name] = spec.default
            elif array.dtype != spec.dtype or (self._signature.strict and not spec.fits(array.shape)):
                found = TensorSpec(array.dtype, array.shape)
                raise InvalidArgument(f"input {name!r} is {found}; expected {spec}")
        call.signature = self._name
        outputs: Tensors = await self._code.infer(inputs, call)
        return outputs


def open_node(node: NodeEntry, spec: PipelineSpec, code: Servable, lease: Leaser) -> PipelineNode:
    if node.model_name is not None:
        return ModelNode(node.model_name, node.version, lease, spec)
    if node.type == "custom":
        return CodeNode(node.name, f"library {node.library_name}", code)
    return CodeNode(node.name, f"python {node.function or Path(spec.code[node.name]).name}", code)


def _unfit(description: Description, spec: PipelineSpec) -> str | None:
    if DEFAULT_SIGNATURE not in description.signatures:
        return f"has no signature {DEFAULT_SIGNATURE!r}"
    if not description.signature().typed:
        return (
            "has tensors with no declared types, as a graph does"
            if description.sessions
            else "declares no types"
        )
    if spec.is_ensemble:
        return None
    if description.platform == PLATFORM:
        return "is a pipeline itself"
    if description.streams:
        return "may give several answers to one request"
    if description.stateful:
        return "is stateful"
    if description.adapts_shape:
        return "has the shape or batch size 'auto'; give it -1 or a range instead"
    return None


def _circle(pipeline: str, name: str, description: Description, lease: Leaser) -> str | None:
    """An edit can close a circle, through the copies that were loaded before it."""
    members = list(description.members)
    for member in members:  # grows as their own are found
        with suppress(Error), lease(*member) as model:
            members += [each for each in model.description.members if each not in members]
    return f"leads back to {pipeline!r}" if pipeline in (name, *dict(members)) else None
