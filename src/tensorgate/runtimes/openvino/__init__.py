"""Models on OpenVINO: read the file, apply the settings to its graph, compile it for a device."""

from pathlib import Path

from tensorgate.config.specs import ModelSpec
from tensorgate.runtimes.openvino.compiling import Compiler
from tensorgate.runtimes.openvino.ports import port_names
from tensorgate.runtimes.openvino.runner import OpenVINORunner
from tensorgate.servable import Runner


def load(file: Path, spec: ModelSpec, budget: int) -> Runner:
    compiler = Compiler(file, spec, budget)
    model = compiler.read()
    return OpenVINORunner(model, port_names(model), compiler)
