"""Tensorgate: an inference server, and the same engine in your own process.

Importing this package loads no runtime and no server; each name below is imported on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tensorgate.core.servable import Message as Message
    from tensorgate.core.servable import SequenceStep as SequenceStep
    from tensorgate.embedded import Engine as Engine
    from tensorgate.errors import Error as Error

__version__ = "0.1.0"

_HOMES = {
    "Engine": "embedded",
    "Error": "errors",
    "Message": "core.servable",
    "SequenceStep": "core.servable",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
