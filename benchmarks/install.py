"""Finds the system tools, and installs each peer in a virtual environment of its own."""

import shutil
import subprocess
import sys
import venv
from importlib.metadata import version
from pathlib import Path

from benchmarks import CACHE, BenchmarkError

APT_PACKAGES = {"wrk": "wrk", "h2load": "nghttp2-client", "cc": "gcc"}

# Every server runs the same build of the runtime, so that only the serving differs.
ONNXRUNTIME = f"onnxruntime=={version('onnxruntime')}"


def require_tools() -> None:
    if missing := [tool for tool in APT_PACKAGES if not shutil.which(tool)]:
        packages = " ".join(APT_PACKAGES[tool] for tool in missing)
        raise BenchmarkError(f"{', '.join(missing)} not found; run: sudo apt install {packages}")


def environment(name: str, *requirements: str) -> Path:
    """The folder of a virtual environment that holds `requirements`. It is rebuilt when they change."""
    folder = CACHE / "venvs" / name
    receipt = folder / "installed.txt"
    wanted = "\n".join([sys.version, *requirements])
    if not receipt.exists() or receipt.read_text() != wanted:
        print(f"  installing {' '.join(requirements)} in {folder}", file=sys.stderr)
        venv.create(folder, clear=True, symlinks=True, with_pip=True, upgrade_deps=True)
        subprocess.run([folder / "bin/python", "-m", "pip", "install", "--quiet", *requirements], check=True)
        receipt.write_text(wanted)
    return folder


def conda(name: str, *arguments: str) -> Path:
    """The prefix of a package from conda-forge. `arguments` follow `micromamba create`."""
    prefix = CACHE / "venvs" / name
    if not (receipt := prefix / "installed.txt").exists():
        if not shutil.which("micromamba"):
            raise BenchmarkError(f"{name} is installed with micromamba, which was not found")
        create = ["micromamba", "create", "--quiet", "--yes", "--prefix", prefix, "--channel", "conda-forge"]
        subprocess.run([*create, *arguments], check=True)
        receipt.touch()
    return prefix
