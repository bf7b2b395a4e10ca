"""A `model.py` that defines a `torch.nn.Module`, with its weights in a `model.pt`, as Triton serves one."""

import weakref
from functools import partial
from pathlib import Path
from typing import Any

import torch

from tensorgate.backends import Context
from tensorgate.backends.pytorch.files import TorchOptions
from tensorgate.backends.pytorch.runner import UNTYPED, Input, Program, TorchRunner
from tensorgate.core.servable import Runner, Traits
from tensorgate.core.usercode import UserCode
from tensorgate.errors import ConfigError

_TRAITS = Traits("Python code may have state or side effects", fixed_work=False)


def load(file: Path, context: Context) -> Runner:
    if not (context.options.inputs and context.options.outputs):
        raise ConfigError(f"{file.name!r} does not say what its tensors are; list them in config.pbtxt")
    runner = TorchRunner(file, partial(_read, context.options), context)
    runner.slots = 1  # a module may change itself as it runs
    return runner


def _read(tensors: TorchOptions, file: Path, device: Any) -> Program:
    """Arguments and results go by their order in the config."""
    code = UserCode(file)
    try:
        module = _built(code, device)
    except BaseException:
        code.close()
        raise
    weakref.finalize(module, code.close)

    def forward(values: dict[str, Any]) -> dict[str, Any]:
        results = module(*(values[name] for name in tensors.inputs))
        listed = results if isinstance(results, tuple | list) else [results]
        return dict(zip(tensors.outputs, listed, strict=False))

    return Program(forward, dict.fromkeys(tensors.inputs, Input(UNTYPED)), {}, "pytorch", _TRAITS, None)


def _built(code: UserCode, device: Any) -> Any:
    """Of several classes, Triton takes the first by name. Those that come with PyTorch are passed over."""
    kinds = [
        each
        for _, each in sorted(vars(code.module).items())
        if isinstance(each, type) and issubclass(each, torch.nn.Module)
        if not each.__module__.startswith("torch.")
    ]
    if not kinds:
        raise ConfigError(f"{code.file} needs a subclass of torch.nn.Module, or a class TritonPythonModel")
    with code.loading():
        module = kinds[0]()
        if (weights := code.file.with_suffix(".pt")).exists():
            module.load_state_dict(torch.load(weights, map_location=device, weights_only=True))
        return module.to(device).eval()
