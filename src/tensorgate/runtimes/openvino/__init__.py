"""Models on OpenVINO: read the file, apply the settings to its graph, compile it for a device."""

from pathlib import Path

from tensorgate.config.specs import ModelSpec
from tensorgate.errors import ConfigError
from tensorgate.runtimes.mapping import read_mapping
from tensorgate.runtimes.openvino.adapting import AdaptingRunner
from tensorgate.runtimes.openvino.compiling import Compiler
from tensorgate.runtimes.openvino.editing import apply_settings
from tensorgate.runtimes.openvino.runner import OpenVINORunner
from tensorgate.servable import Runner


def load(file: Path, spec: ModelSpec, budget: int) -> Runner:
    options = spec.openvino
    options.check()
    if options.adapts and spec.sequences is not None:
        raise ConfigError("a stateful model cannot have an auto shape or batch_size; give fixed sizes or -1")
    compiler = Compiler(file, spec, budget)
    model, names = apply_settings(compiler.read(), options, read_mapping(file))
    if options.adapts:
        return AdaptingRunner(model, names, compiler, options)
    return OpenVINORunner(model, names, compiler)
