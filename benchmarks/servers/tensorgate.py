"""Tensorgate from this environment, at its default settings."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from benchmarks.models import Model
from benchmarks.process import Launch, Server, free_ports
from benchmarks.servers import kserve_ready


def server(arguments: Callable[[Path], Sequence[str | Path]], name: str = "tensorgate") -> Server:
    """`arguments` may write files to the folder that it gets, and returns what follows `tensorgate serve`."""

    def prepare(folder: Path) -> Launch:
        [port] = free_ports(1)
        program = Path(sys.executable).with_name("tensorgate")
        return Launch([program, "serve", *arguments(folder), "--port", port], port, port)

    return Server(name, prepare, kserve_ready())


def serve(*models: Model) -> Server:
    return server(lambda _: [f"{model.name}={model.path}" for model in models])


def uncontained(model: Model) -> Server:
    return server(lambda _: [f"{model.name}={model.path}", "--isolation", "none"], "uncontained")
