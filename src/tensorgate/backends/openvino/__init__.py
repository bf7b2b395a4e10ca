"""Models on OpenVINO: read the file, apply the settings to its graph, compile it for a device."""

from pathlib import Path

import openvino as ov

from tensorgate.backends import Context
from tensorgate.backends.mapping import read_mapping
from tensorgate.backends.openvino.adapting import AdaptingRunner
from tensorgate.backends.openvino.compiling import Compiler
from tensorgate.backends.openvino.editing import apply_settings
from tensorgate.backends.openvino.runner import OpenVINORunner
from tensorgate.core.servable import Runner
from tensorgate.errors import ConfigError

# OpenVINO builds its table of NumPy types on first use, and lets go of the GIL halfway. A second thread that
# needs the table then waits for it with the GIL held, and the process freezes. So it is built here.
ov.Type.f32.to_dtype()


def load(file: Path, context: Context) -> Runner:
    spec, options = context.spec, context.spec.openvino
    options.check()
    if options.adapts and spec.sequences is not None:
        raise ConfigError("a stateful model cannot have an auto shape or batch_size; give fixed sizes or -1")
    compiler = Compiler(file, spec, context.threads)
    model, names = apply_settings(compiler.read(), options, read_mapping(file))
    if options.adapts:
        return AdaptingRunner(model, names, compiler, options)
    return OpenVINORunner(model, names, compiler)
