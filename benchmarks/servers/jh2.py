"""Tensorgate's own gRPC handler behind the `jh2` library. It shows why we frame HTTP/2 ourselves."""

import sys
from pathlib import Path

from benchmarks.models import Model
from benchmarks.process import Launch, Server, free_ports
from benchmarks.servers import PROGRAMS


def serve(model: Model) -> Server:
    def prepare(_: Path) -> Launch:
        [port] = free_ports(1)
        return Launch([sys.executable, PROGRAMS / "jh2_app.py", model.name, model.path, port], port, port)

    return Server("jh2", prepare, ready=[])  # it has no HTTP/1.1, and the first gRPC call waits for it
