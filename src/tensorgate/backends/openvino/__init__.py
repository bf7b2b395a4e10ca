"""Models on OpenVINO: read the file, apply the settings to its graph, compile it for a device."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import openvino as ov

from tensorgate.backends import Context
from tensorgate.backends.analysis import onnx_graph, openvino_graph
from tensorgate.backends.analysis.hazards import MAX_LOAD_BYTES
from tensorgate.backends.analysis.traits import unproved
from tensorgate.backends.builtin import ONNX_RUNTIME
from tensorgate.backends.mapping import NameMapping, read_mapping
from tensorgate.backends.openvino.adapting import AdaptingRunner
from tensorgate.backends.openvino.compiling import Compiler
from tensorgate.backends.openvino.editing import apply_settings
from tensorgate.backends.openvino.guards import Target, guard
from tensorgate.backends.openvino.ports import Names, own_names
from tensorgate.backends.openvino.runner import OpenVINORunner
from tensorgate.config.specs import ModelSpec
from tensorgate.config.triton.model_config import ModelConfig
from tensorgate.core.protos.onnx_outline import outline
from tensorgate.core.servable import Runner, Traits
from tensorgate.errors import ConfigError, Error

log = logging.getLogger(__name__)

# OpenVINO builds its table of NumPy types on first use, and lets go of the GIL halfway. A second thread that
# needs the table then waits for it with the GIL held, and the process freezes. So it is built here.
ov.Type.f32.to_dtype()


def load(file: Path, context: Context) -> Runner:
    spec, options = context.spec, context.spec.openvino
    options.check()
    if options.adapts and spec.sequences is not None:
        raise ConfigError("a stateful model cannot have an auto shape or batch_size; give fixed sizes or -1")
    compiler = Compiler(file, spec, context.threads)
    model, names = _edited(compiler.read(), file, spec)
    if moved := _on_onnx_runtime(file, context, model):
        return moved
    if options.adapts:
        return AdaptingRunner(model, names, compiler, options)
    return OpenVINORunner(model, names, compiler)


def _edited(model: Any, file: Path, spec: ModelSpec) -> tuple[Any, Names]:
    """A port may have several names. A config.pbtxt may use any, and leaves out TensorFlow's `:0`."""
    mapping = read_mapping(file)
    if spec.triton.config and mapping == NameMapping():
        config = ModelConfig.FromString(spec.triton.config)
        if file.suffix.lower() == ".graphdef":  # where any tensor may be an output
            inner = {name for node in model.get_ops() for port in node.outputs() for name in port.names}
            model.add_outputs([*_aliases(inner, config.output)])
        sides = zip(own_names(model), (config.input, config.output), strict=True)
        mapping = NameMapping(*(_aliases(set().union(*ports), declared) for ports, declared in sides))
    return apply_settings(model, spec.openvino, mapping)


def _aliases(own: set[str], declared: Iterable[Any]) -> dict[str, str]:
    return {name: each.name for each in declared for name in (f"{each.name}:0", each.name) if name in own}


def _on_onnx_runtime(file: Path, context: Context, model: Any) -> Runner | None:
    """Where OpenVINO is merely the command's default, a model that it computes badly goes elsewhere."""
    spec = context.spec
    is_tied = spec.openvino.needed or spec.sequences is not None or spec.device.upper() != "CPU"
    if not spec.ovms or is_tied or file.suffix.lower() != ".onnx":
        return None
    if not (reason := guard(model, Target()).better_elsewhere):
        return None
    try:
        runner = ONNX_RUNTIME.load(file, context)
    except ConfigError as error:
        log.info("model %r stays on OpenVINO, with guards: %s", spec.name, error)
        return None
    assert isinstance(runner, Runner)
    log.info("model %r runs on ONNX Runtime, because %s", spec.name, reason)
    runner.description = replace(runner.description, notes={"runtime": f"onnxruntime, because {reason}"})
    return runner


def file_traits(file: Path, spec: ModelSpec) -> Traits:
    options, kind, weights = spec.openvino, file.suffix.lower(), file.with_suffix(".bin")
    if spec.device.upper() != "CPU":
        return unproved("it runs on a device other than the CPU")
    if (
        options.edits
        or options.adapts
        or options.low_latency_transformation
        or options.cpu_extension
        or spec.sequences is not None
    ):
        return unproved("its settings add preprocessing, state, native code or a compilation for each shape")
    if kind not in (".onnx", ".xml"):
        return unproved("reading it takes a conversion")
    try:
        # OpenVINO computes some constants as it reads, so it gets only a file that looks harmless.
        if kind == ".onnx" and (found := onnx_graph.traits(outline(file))).hazard:
            return found
        if weights.exists() and weights.stat().st_size > MAX_LOAD_BYTES // 8:
            return unproved("its weights are large")
        options.check()
        model, names = _edited(Compiler(file, spec, 1).read(), file, spec)
    except (Error, OSError) as error:
        return unproved(str(error))
    return openvino_graph.traits(model, names.inputs)
