"""PyTorch's two formats that hold a whole model: torch.export's `.pt2`, and TorchScript."""

from pathlib import Path

from tensorgate.backends import Context
from tensorgate.backends.pytorch.files import is_exported
from tensorgate.core.servable import Runner
from tensorgate.errors import ConfigError


def load(file: Path, context: Context) -> Runner:
    if context.spec.sequences is not None:
        raise ConfigError("a PyTorch model cannot be stateful; pass its state as inputs and outputs")
    if is_exported(file):
        from tensorgate.backends.pytorch.exported import read
    else:
        from tensorgate.backends.pytorch.torchscript import read
    from tensorgate.backends.pytorch.runner import TorchRunner

    return TorchRunner(file, read, context)
