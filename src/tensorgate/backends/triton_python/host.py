"""The one model of this process, and its server, as `triton_python_backend_utils` needs to know them."""

import threading
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from tensorgate.core.scheduling.loop import BackgroundLoop
from tensorgate.core.servable import Caller
from tensorgate.errors import Error
from tensorgate.isolation.channel import A, R
from tensorgate.isolation.leases import RemoteLeaser


class TritonModelException(Exception):
    """A failure whose message is meant for the client."""


@dataclass
class Host:
    """A model's code calls plain functions from any thread, so they find this as `Host.current`."""

    current: ClassVar["Host"]

    name: str
    version: int
    folder: Path
    process: int
    processes: int
    lease: RemoteLeaser
    depth: int = 0
    """How many calls between models led to the latest requests."""
    busy: threading.Thread | None = None
    """The thread of `execute`, while that runs."""
    decoupled: bool = False
    streams: BackgroundLoop = field(default_factory=BackgroundLoop)
    """Reads other models' streams. The model's own loop cannot, since it iterates over them by blocking."""

    def caller(self) -> Caller:
        """The threads of a decoupled model outlive `execute`. Those of any other are taken to hold it up."""
        waits = self.busy is threading.current_thread() if self.decoupled else self.busy is not None
        return Caller(self.name, self.version, self.process, self.processes, waits, self.depth + 1)

    def ask(self, method: Callable[[Any, *A], Awaitable[R]], *arguments: *A) -> R:
        """Call a method of the server's `LeaseService`."""
        try:
            return self.lease.link.call_blocking(method, *arguments)
        except Error as error:
            raise TritonModelException(str(error)) from None


def as_text(value: object, what: str) -> str:
    """Triton takes bytes for any string, and a name that was read from a tensor is bytes."""
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if not isinstance(value, str):
        raise TypeError(f"{what} must be a string, not {type(value).__name__}")
    return str(value)
