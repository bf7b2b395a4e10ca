"""KServe's Python model server, with its per-call logging off."""

from pathlib import Path

from benchmarks.install import ONNXRUNTIME, environment
from benchmarks.models import Model
from benchmarks.process import Launch, Server, free_ports
from benchmarks.servers import PROGRAMS, kserve_ready


def serve(model: Model) -> Server:
    def prepare(_: Path) -> Launch:
        python = environment("kserve", "kserve==0.21.0", ONNXRUNTIME) / "bin/python"
        rest, grpc = free_ports(2)
        command = [python, PROGRAMS / "kserve_app.py", model.name, model.path, model.threads, rest, grpc]
        return Launch(command, rest, grpc)

    return Server("kserve", prepare, kserve_ready(model.name))
