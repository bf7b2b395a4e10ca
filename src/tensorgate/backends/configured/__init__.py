"""Makes one of our backends stand in for the one that a Triton config names."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from tensorgate.backends import Backend, Context
from tensorgate.backends.configured.lists import Joined, Slotted
from tensorgate.backends.pytorch.files import TorchOptions
from tensorgate.config.specs import ModelSpec
from tensorgate.config.triton.backends import KEEP_STATE
from tensorgate.config.triton.completion import model_side
from tensorgate.config.triton.model_config import NATIVE, Config, batch_inputs, is_ragged, model_config
from tensorgate.core.servable import Runner, Servable
from tensorgate.core.tensors import TensorSpec, dtype_name


def adapt(backend: Backend, spec: ModelSpec) -> Backend:
    config = model_config(spec)
    config.backend = config.backend or backend.name
    return replace(backend, load=partial(_load, backend, config))


def _load(backend: Backend, config: Config, file: Path, context: Context) -> Runner | Servable:
    if config.backend == "fil":
        from tensorgate.backends.configured.forests import Forest

        return Forest(file, context, config)
    if backend.name == "python" and "pytorch" in (config.backend, config.platform):
        from tensorgate.backends.configured import modules

        runner: Runner | Servable = modules.load(file, _with_tensors(context, TorchOptions(), config))
    elif backend.name == "pytorch":
        runner = backend.load(file, _with_tensors(context, context.options, config))
    else:
        runner = backend.load(file, context)
    if not isinstance(runner, Runner) or NATIVE in runner.description.native:  # it reads the config itself
        return runner
    with ExitStack() as on_failure:
        on_failure.callback(runner.close)
        remembers = config.HasField("sequence_batching") and config.backend in KEEP_STATE
        if is_ragged(config) or (remembers and config.max_batch_size > 1):
            runner = Joined(runner, config)
        if remembers:
            runner = Slotted(runner, config)
        on_failure.pop_all()
    return runner


def _with_tensors(context: Context, options: TorchOptions, config: Config) -> Context:
    """A PyTorch model may have no types or shapes of its own."""

    def declared(tensors: Mapping[str, TensorSpec]) -> dict[str, Any]:
        return {
            name: {"datatype": dtype_name(each.dtype), "shape": None if is_ragged(config) else each.dims}
            for name, each in tensors.items()
        }

    signature = model_side(config)
    tables = {
        "inputs": declared({**signature.inputs, **batch_inputs(config)}),
        "outputs": declared(signature.outputs),
    }
    given = {key: value for key, value in msgspec.to_builtins(options).items() if value}
    return replace(context, options=msgspec.convert(tables | given, TorchOptions))
