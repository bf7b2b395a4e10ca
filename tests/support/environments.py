"""Python environments of their own for the libraries that must stay out of the tests' one, such as PyTorch.

Each is made when it is first needed, and kept between runs and clones.
"""

import fcntl
import os
import subprocess
import venv
from contextlib import contextmanager
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tensorgate-tests")
TORCH = "torch==2.13.0"


def python_with(name, wanted, without=()):
    """The interpreter of the environment `name`, which has at least the requirements `wanted`."""
    folder = CACHE / name
    python, receipt = folder / "bin/python", folder / "installed"
    with locked(name):
        if not (python.exists() and receipt.exists()):
            venv.create(folder, clear=True, symlinks=True, with_pip=True)
            receipt.touch()
        if not set(wanted) <= set(receipt.read_text().split()):
            subprocess.run([python, "-m", "pip", "install", "--quiet", "--no-compile", *wanted], check=True)
            if without:
                subprocess.run([python, "-m", "pip", "uninstall", "--quiet", "--yes", *without], check=True)
            receipt.write_text("\n".join(wanted))
    return python


def transformers_python():
    """Has PyTorch, Transformers and sentence-transformers, which are the oracles for text and speech."""
    return python_with("transformers", [TORCH, "sentence-transformers"])


@contextmanager
def locked(name):
    """Keeps other test processes out of one entry of the cache."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
