"""Real models from the Hub, as `tensorgate pull` leaves them. They are kept between runs and clones.

PyTorch stays out of the tests' own environment: conversions use another, which is made when first needed.
"""

import fcntl
import os
import subprocess
import tomllib
import venv
from contextlib import contextmanager
from functools import cache
from importlib.metadata import version
from pathlib import Path

import openai

from tests.support.server import COMMAND

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tensorgate-tests")

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
WHISPER = "openai/whisper-tiny"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
MINILM_ONNX = "Xenova/all-MiniLM-L6-v2"

FIRST_PULL_S = 900
"""A test that may be the first to need a model is marked `pytest.mark.timeout(FIRST_PULL_S)`."""


@cache
def pulled(name):
    """The model's folder. Tests must not write to it."""
    folder = CACHE / "models" / name
    with _locked(name.replace("/", "--")):
        if not (folder / "tensorgate.json").exists():
            converter = {} if name == MINILM_ONNX else converter_variables()
            subprocess.run(
                [*COMMAND, "pull", f"hf://{name}", "--to", folder], check=True, env=os.environ | converter
            )
    return folder


def converter_variables():
    """Without cached bytecode, every conversion would compile PyTorch's Python again."""
    return {"TENSORGATE_EXPORT_PYTHON": str(_export_python()), "PYTHONDONTWRITEBYTECODE": ""}


def _export_python():
    """A Python with the `export` extra, for the OpenVINO that the tests run on."""
    folder = CACHE / "export"
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    wanted = [
        *project["optional-dependencies"]["export"],
        "torch==2.13.0",
        f"openvino=={version('openvino')}",
    ]
    python, receipt = folder / "bin/python", folder / "installed"
    with _locked("export"):
        if not (python.exists() and receipt.exists() and receipt.read_text().split() == wanted):
            venv.create(folder, clear=True, symlinks=True, with_pip=True)
            subprocess.run([python, "-m", "pip", "install", "--quiet", "--no-compile", *wanted], check=True)
            # Nothing here needs it, and it fails to import beside a CPU-only PyTorch.
            subprocess.run([python, "-m", "pip", "uninstall", "--quiet", "--yes", "torchvision"], check=True)
            receipt.write_text("\n".join(wanted))
    return python


@contextmanager
def _locked(name):
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def linked(folder, copy, without=()):
    """A folder of links to a model's files, to which a test may add its own."""
    copy.mkdir(parents=True)
    for file in folder.iterdir():
        if file.name not in without:
            (copy / file.name).symlink_to(file)
    return copy


def openai_client(server, prefix="v1"):
    return openai.OpenAI(
        base_url=f"http://{server.address}/{prefix}",
        api_key="unused",
        max_retries=0,
        http_client=openai.DefaultHttpxClient(trust_env=False),
    )
