"""Real models from the Hub, as `tensorgate pull` leaves them. They are kept between runs and clones.

PyTorch stays out of the tests' own environment: conversions use another, which is made when first needed.
"""

import os
import subprocess
import tomllib
from functools import cache
from importlib.metadata import version
from pathlib import Path

import openai

from tests.support.environments import CACHE, TORCH, locked, python_with
from tests.support.server import COMMAND

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
DISTILGPT2 = "distilbert/distilgpt2"
FLAN_T5 = "google/flan-t5-small"
WHISPER = "openai/whisper-tiny"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
DINOV2 = "facebook/dinov2-small"
MINILM_ONNX = "Xenova/all-MiniLM-L6-v2"

FIRST_PULL_S = 900
"""A test that may be the first to need a model is marked `pytest.mark.timeout(FIRST_PULL_S)`."""


@cache
def pulled(name, weight_format=None):
    """The model's folder. Tests must not write to it."""
    folder = CACHE / "models" / (f"{name}-{weight_format}" if weight_format else name)
    flags = ["--weight-format", weight_format] if weight_format else []
    with locked(name.replace("/", "--")):
        if not (folder / "tensorgate.json").exists():
            converter = {} if name == MINILM_ONNX else converter_variables()
            subprocess.run(
                [*COMMAND, "pull", f"hf://{name}", "--to", folder, *flags],
                check=True,
                env=os.environ | converter,
            )
    return folder


def converter_variables():
    """Without cached bytecode, every conversion would compile PyTorch's Python again."""
    return {"TENSORGATE_EXPORT_PYTHON": str(_export_python()), "PYTHONDONTWRITEBYTECODE": ""}


def _export_python():
    """A Python with the `export` extra, for the OpenVINO that the tests run on."""
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    # torchvision fails to import beside a CPU-only PyTorch, and timm needs it.
    extra = [each for each in project["optional-dependencies"]["export"] if not each.startswith("timm")]
    wanted = [*extra, TORCH, f"openvino=={version('openvino')}"]
    return python_with("export", wanted, without=["torchvision"])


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
