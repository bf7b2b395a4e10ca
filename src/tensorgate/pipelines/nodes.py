"""What a node runs: a model that the server already serves, or code that belongs to the pipeline."""

import json
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from contextlib import ExitStack, aclosing, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from tensorgate.backends import python
from tensorgate.config.files import prefixed
from tensorgate.config.pipelines import NodeEntry, PipelineSpec
from tensorgate.config.specs import ModelSpec
from tensorgate.core.metrics.stats import Stats
from tensorgate.core.scheduling.batching import Batcher
from tensorgate.core.scheduling.model import Model
from tensorgate.core.scheduling.settings import QueueLimits
from tensorgate.core.scheduling.threads import ThreadPool
from tensorgate.core.servable import DEFAULT_SIGNATURE, Call, Description, Leaser, Runner, Signature
from tensorgate.core.tasks import TENSORS
from tensorgate.core.tensors import BYTES, Array, Tensors, TensorSpec, from_strings, narrow
from tensorgate.errors import ConfigError, Error, InvalidArgument, brief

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

    def outage(self) -> str | None:
        """Of the pipeline's own code. The engine looks at the models that it calls."""
        return None

    def close(self) -> None:  # noqa: B027 - a model belongs to the repository
        """Called once, when no request is in the pipeline."""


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
    """Runs a library or a Python function on the server's threads, behind a queue of its own."""

    def __init__(self, name: str, label: str, runner: Runner, pool: ThreadPool, hang_s: float) -> None:
        self.label = label
        self.description = runner.description
        self._signature = self.description.signature()
        stats = Stats(name, 1, "node")
        self._model = Model(runner, Batcher(runner, "off"), pool, QueueLimits(), stats, hang_s)

    async def run(self, inputs: Tensors, call: Call) -> Tensors:
        for name, spec in self._signature.inputs.items():
            array = inputs.get(name)
            if array is None:  # the wiring lets only an input with a default go unfed
                assert spec.default is not None
                inputs[name] = spec.default
            elif array.dtype != spec.dtype or (self._signature.strict and not spec.fits(array.shape)):
                found = TensorSpec(array.dtype, array.shape)
                raise InvalidArgument(f"input {name!r} is {found}; expected {spec}")
        outputs: Tensors = await self._model.infer(inputs, call)
        return outputs

    def outage(self) -> str | None:
        return self._model.outage()

    def close(self) -> None:
        self._model.close()


def open_node(node: NodeEntry, spec: PipelineSpec, pool: ThreadPool, lease: Leaser) -> PipelineNode:
    if node.model_name is not None:
        return ModelNode(node.model_name, node.version, lease, spec)
    if node.name not in spec.code:
        raise ConfigError(f"there is no library {node.library_name!r} in custom_node_library_config_list")
    name, file = f"{spec.name}/{node.name}", Path(spec.code[node.name])
    if node.type == "custom":
        from tensorgate.pipelines.native import NativeRunner

        runner: Runner = NativeRunner(file, node.params, pool.budget)
        return CodeNode(name, f"library {node.library_name}", runner, pool, spec.hang_s)

    runner = _load_function(name, file, node)
    return CodeNode(name, f"python {node.function or file.name}", runner, pool, spec.hang_s)


def _load_function(name: str, file: Path, node: NodeEntry) -> Runner:
    """A Python model that belongs to the pipeline, with some of its arguments fixed by `params`."""
    runner = python.load_function(file, ModelSpec(name=name), node.function)
    with ExitStack() as on_failure:
        on_failure.callback(runner.close)
        if runner.description.streams:
            raise ConfigError("a node gives one answer, so its function cannot be a generator")
        signature = runner.description.signature()
        if not signature.typed:
            raise ConfigError("a node's tensors need declared types, such as NDArray[np.float32]")
        inputs = dict(signature.inputs)
        for key, text in node.params.items():
            if key not in inputs:
                raise ConfigError(f"param {key!r} is not one of the function's arguments, {list(inputs)}")
            if any(key in link for link in node.inputs):
                raise ConfigError(f"{key!r} is fed twice, by a link and by params")
            inputs[key] = replace(inputs[key], default=_constant(key, text, inputs[key]))
        on_failure.pop_all()
    signatures = {DEFAULT_SIGNATURE: Signature(inputs, signature.outputs)}
    runner.description = replace(runner.description, signatures=signatures)
    return runner


def _constant(key: str, text: str, spec: TensorSpec) -> Array:
    """Params are always strings, so a number, a truth value or a list of them is written as JSON."""
    with suppress(ValueError, InvalidArgument):
        if spec.dtype == BYTES:
            array = from_strings([text.encode()], (1,))
        elif (array := np.array(json.loads(text), ndmin=1)).dtype.kind in "biuf":
            array = narrow(key, array, spec.dtype)
        else:
            raise ValueError(text)
        if spec.fits(array.shape):
            return array
    raise ConfigError(f"param {key!r} is {brief(text)}; expected a value for {spec}")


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
