"""The least that an ASGI app on h2corn can do for a call. It shows what Tensorgate's own layers cost."""

import sys
from pathlib import Path

from benchmarks.models import Model
from benchmarks.process import Launch, Server, free_ports
from benchmarks.servers import PROGRAMS, kserve_ready


def serve(model: Model) -> Server:
    def prepare(_: Path) -> Launch:
        [port] = free_ports(1)
        return Launch([sys.executable, PROGRAMS / "bare_app.py", model.path, port], port, port)

    return Server("bare-asgi", prepare, kserve_ready())
