"""One module for each library that runs models, imported on first use.

Each offers `load(file, spec, budget) -> Runner`, where `budget` is the number of cores the engine may use.
"""

from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from tensorgate.backends.mapping import NameMapping, Renamed, read_mapping
from tensorgate.config.formats import format_of, is_python
from tensorgate.config.specs import ModelSpec
from tensorgate.core.servable import Runner
from tensorgate.errors import ConfigError


class Runtime(NamedTuple):
    module: str
    formats: tuple[str, ...]
    extra: str | None = None
    """The pip extra that installs its library."""


RUNTIMES = {
    "onnxruntime": Runtime("onnx_runtime", ("onnx",)),
    "openvino": Runtime("openvino", ("ir", "onnx", "paddle", "graphdef", "savedmodel", "tflite")),
    "tensorflow": Runtime("tensorflow", ("savedmodel",), "tensorflow"),
    "litert": Runtime("litert", ("tflite",), "litert"),
    "python": Runtime("python", ("python",)),
}
DEFAULT_RUNTIME = {"onnx": "onnxruntime", "savedmodel": "tensorflow", "tflite": "litert", "python": "python"}
"""By format. The rest go to OpenVINO."""


def load(file: Path, spec: ModelSpec, budget: int) -> Runner:
    name = choose_runtime(file, spec)
    runtime = RUNTIMES[name]
    try:
        module = import_module(f"{__name__}.{runtime.module}")
    except ModuleNotFoundError as error:
        if runtime.extra is None:
            raise
        raise ConfigError(
            f"{file.name!r} needs the {name} runtime ({error}); "
            f"install it with: pip install 'tensorgate[{runtime.extra}]'"
        ) from None
    # OpenVINO applies the mapping itself, because its settings go by the served names.
    mapping = NameMapping() if name == "openvino" else read_mapping(file)
    runner: Runner = module.load(file, spec, budget)
    if mapping == NameMapping():
        return runner
    try:
        return Renamed(runner, mapping)
    except ConfigError:
        runner.close()
        raise


def choose_runtime(file: Path, spec: ModelSpec) -> str:
    if is_python(file.name):  # a runtime and a device given for all models are meant for the others
        if spec.openvino.needed:
            raise ConfigError(f"these settings need OpenVINO, which cannot run {file.name!r}; remove them")
        return DEFAULT_RUNTIME["python"]
    kind = format_of(file.name)
    if kind is None:
        raise ConfigError(f"{file.name!r} is not in a known model format")
    only_openvino = spec.openvino.needed or spec.sequences is not None
    if spec.runtime is None:
        if only_openvino or not spec.device.upper().startswith(("CPU", "CUDA")):
            return "openvino"
        return DEFAULT_RUNTIME.get(kind, "openvino")
    if spec.runtime not in RUNTIMES:
        raise ConfigError(f"unknown runtime {spec.runtime!r}; expected one of {', '.join(RUNTIMES)}")
    if kind not in RUNTIMES[spec.runtime].formats:
        raise ConfigError(f"runtime {spec.runtime!r} cannot read {file.name!r}; leave the runtime unset")
    if only_openvino and spec.runtime != "openvino":
        raise ConfigError(f"these settings need OpenVINO, but the runtime is set to {spec.runtime!r}")
    return spec.runtime
