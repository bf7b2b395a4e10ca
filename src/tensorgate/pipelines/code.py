"""The libraries and Python functions that belong to a pipeline."""

import json
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from tensorgate.backends import python
from tensorgate.config.pipelines import NodeEntry, PipelineSpec
from tensorgate.config.specs import ModelSpec
from tensorgate.core.metrics.stats import Stats
from tensorgate.core.scheduling.batching import Batcher
from tensorgate.core.scheduling.model import Model
from tensorgate.core.scheduling.settings import QueueLimits
from tensorgate.core.scheduling.threads import ThreadPool
from tensorgate.core.servable import DEFAULT_SIGNATURE, Call, Description, Runner, Servable, Signature
from tensorgate.core.tensors import BYTES, Array, Tensors, TensorSpec, from_strings, narrow
from tensorgate.errors import ConfigError, InvalidArgument, brief
from tensorgate.pipelines.nodes import PLATFORM
from tensorgate.pipelines.wiring import check_names, node_error


class PipelineCode(Servable):
    """All the code of one pipeline, as a servable that has a signature for each node, under its name.

    Each node runs on the server's threads, behind a queue of its own. It calls no model, so it may live in
    another process than its pipeline.
    """

    def __init__(self, spec: PipelineSpec, pool: ThreadPool) -> None:
        check_names(spec.entry)
        self._models: dict[str, Model] = {}
        with ExitStack() as resources:
            for node in spec.entry.nodes:
                if node.model_name is not None:
                    continue
                name = f"{spec.name}/{node.name}"
                try:
                    runner = _load(name, node, spec, pool)
                except ConfigError as error:
                    raise node_error(spec.name, node.name, str(error)) from None
                stats = Stats(name, 1, "node")
                model = Model(runner, Batcher(runner, "off"), pool, QueueLimits(), stats, spec.hang_s)
                resources.callback(model.close)
                self._models[node.name] = model
            self._resources = resources.pop_all()
        signatures = {name: model.description.signature() for name, model in self._models.items()}
        self._description = Description(signatures, PLATFORM)

    @property
    def description(self) -> Description:
        return self._description

    async def infer(self, inputs: Tensors, call: Call) -> Tensors:
        node, call.signature = call.signature, DEFAULT_SIGNATURE
        outputs: Tensors = await self._models[node].infer(inputs, call)
        call.signature = node
        return outputs

    def outage(self) -> str | None:
        return next(filter(None, (model.outage() for model in self._models.values())), None)

    def close(self) -> None:
        self._resources.close()


def _load(name: str, node: NodeEntry, spec: PipelineSpec, pool: ThreadPool) -> Runner:
    if node.name not in spec.code:
        raise ConfigError(f"there is no library {node.library_name!r} in custom_node_library_config_list")
    file = Path(spec.code[node.name])
    if node.type == "custom":
        from tensorgate.pipelines.native import NativeRunner

        return NativeRunner(file, node.params, pool.budget)
    return _load_function(name, file, node)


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
