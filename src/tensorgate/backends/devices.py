"""Where a tensor model runs: its device, and how it divides cores between runs and threads within a run."""

import glob
import re
from pathlib import Path
from typing import Any

from tensorgate.config.specs import ModelSpec
from tensorgate.errors import ConfigError

SMALL_MODEL_BYTES = 128 * 1024
"""Below this, waking a second thread costs more than it saves."""
MAX_COPIED_BYTES = 256 * 2**20
MAX_THREADS = 8
"""Beyond this, more runs side by side do better than more threads in one."""


def cuda_number(spec: ModelSpec, library: str) -> int | None:
    """The model's GPU, or None for the CPU, for a library that has no other devices."""
    if not (device := re.fullmatch(r"CPU|CUDA(?:[:.](\d+))?", spec.device.upper())):
        raise ConfigError(f"{library} has no device {spec.device!r}; expected CPU, CUDA or CUDA:N")
    return None if device[0] == "CPU" else int(device[1] or 0)


def arrange(file: Path, spec: ModelSpec, budget: int) -> tuple[int, int]:
    """The slots, and the threads for each."""
    threads = spec.threads
    if threads is None and spec.slots:
        threads = max(1, budget // spec.slots)
    if threads is None:
        threads = 1 if _size(file) < SMALL_MODEL_BYTES else budget // -(-budget // MAX_THREADS)
    return spec.slots or max(1, budget // threads), threads


def worth_a_second_copy(file: Path, spec: ModelSpec) -> bool:
    """Whether to keep a single-threaded copy for heavy load, beside the one that answers soonest."""
    return not (spec.threads or spec.slots) and _size(file) <= MAX_COPIED_BYTES


def openvino_properties(spec: ModelSpec, threads: int) -> dict[str, Any]:
    """For a model that has a process to itself, and does one thing at a time."""
    properties = {"EXECUTION_MODE_HINT": "ACCURACY"} if spec.full_precision else {}
    if set(spec.device.upper().split()) == {"CPU"}:  # a diffusion model may name one for each part
        properties |= {"ENABLE_CPU_PINNING": "NO", "INFERENCE_NUM_THREADS": str(threads)}
    return properties | spec.openvino.properties()


def _size(file: Path) -> int:
    return sum(part.stat().st_size for part in file.parent.glob(f"{glob.escape(file.stem)}.*"))
