"""Converts a PyTorch model in a child process, which may belong to another Python installation."""

import logging
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from tensorgate.backends import huggingface as tasks
from tensorgate.backends.huggingface import MODEL_FILES, ModelConfig
from tensorgate.config.files import read_json
from tensorgate.config.generative import Task
from tensorgate.errors import ConfigError

log = logging.getLogger(__name__)

PYTHON_VARIABLE = "TENSORGATE_EXPORT_PYTHON"
REPORT_EVERY_S = 15

_SCRIPT = Path(__file__).with_name("exporter.py")
_OPTIMUM_TASKS = {
    "text_generation": "text-generation-with-past",
    "embeddings": "feature-extraction",
    "rerank": "text-classification",
    "speech2text": "automatic-speech-recognition-with-past",
    "image_generation": "text-to-image",
}
_LANGUAGE_TASKS = {
    tasks.DECODER_ONLY: _OPTIMUM_TASKS["text_generation"],
    tasks.VISION_LANGUAGE: "image-text-to-text",
    tasks.ENCODER_DECODER: "text2text-generation-with-past",
}


def can_convert(name: str, architecture: str) -> bool:
    """False if the `export` extra is missing. Raises if no installation could convert this model."""
    try:
        answer = subprocess.run(_command("check", architecture), capture_output=True, text=True, check=False)
    except OSError as error:
        raise ConfigError(f"cannot run {PYTHON_VARIABLE}, {error.filename!r}: {error.strerror}") from None
    if answer.returncode:
        raise ConfigError(f"the converter does not start: {_last_line(answer.stderr)}")
    verdict = _last_line(answer.stdout)
    if verdict == "unknown":
        raise ConfigError(
            f"Transformers does not know {architecture!r}, and the code that comes with {name!r} is never "
            "run; use an OpenVINO or ONNX export of the model"
        )
    return verdict == "ready"


def convert(source: Path, result: Path, task: Task, weight_format: str, more: Sequence[str]) -> None:
    if task in _OPTIMUM_TASKS:
        library = "diffusers" if task == "image_generation" else "transformers"
        command = _command(
            *("export", "openvino", "--model", str(source), "--library", library),
            *("--task", _optimum_task(source, task), "--weight-format", weight_format, *more, str(result)),
        )
    else:
        command = _command("trace", str(source), str(result), task, weight_format)
    record, began = result.with_name("convert.log"), time.monotonic()
    with (
        record.open("w") as output,
        TemporaryDirectory(dir=result.parent) as scratch,  # /tmp may be too small for an unquantised copy
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=output, stderr=output, env=os.environ | {"TMPDIR": scratch}
        ) as child,
    ):
        while not _ends_within(child, REPORT_EVERY_S):
            log.info("still converting after %d s", time.monotonic() - began)
    if child.returncode or not any((result / file).is_file() for file in MODEL_FILES[task]):
        cause = _last_line(record.read_text(errors="replace"))
        if child.returncode < 0:
            cause = f"signal {-child.returncode} ended it, perhaps for lack of memory"
        raise ConfigError(f"the conversion failed: {cause}; its log is {str(record)!r}")
    if task in ("text_generation", "speech2text") and not (result / "openvino_detokenizer.xml").is_file():
        raise ConfigError(f"the model's tokenizer could not be converted; see {str(record)!r}")


def usual_format(source: Path, task: Task) -> str:
    """Only the models that run in a continuous batch are quantized unasked."""
    return "int8" if task == "text_generation" and _graph(source) != tasks.ENCODER_DECODER else "fp32"


def _optimum_task(source: Path, task: Task) -> str:
    return _LANGUAGE_TASKS[_graph(source)] if task == "text_generation" else _OPTIMUM_TASKS[task]


def _graph(source: Path) -> str:
    return tasks.language_graph(read_json(source / tasks.CONFIG, ModelConfig))


def _command(*arguments: str) -> list[str]:
    return [os.environ.get(PYTHON_VARIABLE) or sys.executable, "-P", str(_SCRIPT), *arguments]


def _ends_within(child: "subprocess.Popen[bytes]", seconds: float) -> bool:
    try:
        child.wait(seconds)
    except subprocess.TimeoutExpired:
        return False
    return True


def _last_line(output: str) -> str:
    return output.strip().rpartition("\n")[2][:500]
