"""Python nodes: a Python model that belongs to a pipeline, with some arguments fixed by `params`."""

import json
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from tensorgate.backends import python
from tensorgate.config.pipelines import NodeEntry
from tensorgate.config.specs import ModelSpec
from tensorgate.core.servable import DEFAULT_SIGNATURE, Runner, Signature
from tensorgate.core.tensors import BYTES, Array, TensorSpec, from_strings, narrow
from tensorgate.errors import ConfigError, InvalidArgument, brief


def load_function(name: str, file: Path, node: NodeEntry, budget: int) -> Runner:
    runner = python.load(file, ModelSpec(name=name), budget, node.function)
    with ExitStack() as on_failure:
        on_failure.callback(runner.close)
        if runner.description.streams:
            raise ConfigError("a node gives one answer, so its function cannot be a generator")
        signature = runner.description.signature()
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
