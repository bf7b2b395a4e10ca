"""llama.cpp's server from conda-forge, with a SmolLM2 model in its own 8-bit format."""

import shutil
import subprocess
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks import CACHE, CORES, BenchmarkError, install
from benchmarks.process import HOST, Launch, Server, free_ports
from benchmarks.servers import PROGRAMS


def serve(model: str, streams: int) -> Server:
    def prepare(folder: Path) -> Launch:
        [port] = free_ports(1)
        command = [_program("llama-server"), "--model", _quantised(model), "--host", HOST, "--port", port]
        command += ["--parallel", streams, "--ctx-size", 512 * streams, "--threads", CORES]
        command += ["--threads-http", streams + 2, "--log-disable"]
        return Launch(command, port, port)

    return Server("llama.cpp", prepare, ["/health"])


def _program(name: str) -> Path:
    prefix = CACHE / "venvs/llama.cpp"
    if not (program := prefix / "bin" / name).exists():
        if not shutil.which("micromamba"):
            raise BenchmarkError("llama.cpp is installed with micromamba, which was not found")
        create = ["micromamba", "create", "--quiet", "--yes", "--prefix", prefix, "--channel", "conda-forge"]
        subprocess.run([*create, "llama.cpp=*=cpu*"], check=True)
    return program


def _quantised(model: str) -> Path:
    file = CACHE / "models" / f"{model.rpartition('/')[2]}.q8_0.gguf"
    if not file.exists():
        file.parent.mkdir(exist_ok=True)
        checkpoint = snapshot_download(
            model, allow_patterns=["config.json", "tokenizer.json", "model.safetensors"]
        )
        python = install.environment("gguf", "gguf", "ml-dtypes", "safetensors") / "bin/python"
        wide, partial = file.with_suffix(".f16"), file.with_suffix(".partial")
        subprocess.run([python, PROGRAMS / "write_gguf.py", checkpoint, wide], check=True)
        subprocess.run([_program("llama-quantize"), wide, partial, "q8_0"], check=True, capture_output=True)
        wide.unlink()
        partial.rename(file)
    return file
