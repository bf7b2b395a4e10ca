"""llama.cpp's server, with a model in its own 8-bit format: conda-forge's build, or that in xllamacpp."""

import sys
from collections.abc import Callable
from pathlib import Path

from benchmarks import CORES, install
from benchmarks.process import HOST, Launch, Server, free_ports
from benchmarks.servers import PROGRAMS

SLOT_TOKENS = 512


def quantised(model: str) -> Path:
    from tests.support.gguf_files import converted

    return converted(model, "Q8_0")


def serve(model: str, streams: int) -> Server:
    def program() -> list[Path]:
        return [install.conda("llama.cpp", "llama.cpp=*=cpu*") / "bin/llama-server"]

    return _server("llama.cpp", program, model, streams)


def serve_from_wheel(model: str, streams: int) -> Server:
    """It has the very kernels that Tensorgate calls, which conda-forge's build has not."""
    program = [Path(sys.executable), PROGRAMS / "xllamacpp_server.py"]
    return _server("llama.cpp-wheel", lambda: program, model, streams)


def _server(name: str, program: Callable[[], list[Path]], model: str, streams: int) -> Server:
    def prepare(folder: Path) -> Launch:
        [port] = free_ports(1)
        command = [*program(), "--model", quantised(model), "--host", HOST, "--port", port]
        command += ["--parallel", streams, "--ctx-size", SLOT_TOKENS * streams, "--threads", CORES]
        command += ["--threads-http", streams + 2, "--log-disable"]
        return Launch(command, port, port)

    return Server(name, prepare, ["/health"])
