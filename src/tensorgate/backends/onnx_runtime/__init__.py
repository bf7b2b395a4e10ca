"""ONNX models on ONNX Runtime."""

import ctypes
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from tensorgate.backends import Context
from tensorgate.backends.analysis.onnx_graph import traits
from tensorgate.backends.devices import arrange, cuda_number, worth_a_second_copy
from tensorgate.backends.failures import one_line, raise_if_abandoned, run_failure
from tensorgate.backends.onnx_runtime import editing
from tensorgate.backends.onnx_runtime.ports import SHAPES, TENSOR_TYPES, Ports
from tensorgate.config.specs import ModelSpec
from tensorgate.core.protos.onnx_outline import external_files
from tensorgate.core.servable import DEFAULT_SIGNATURE, Call, Description, Runner, Traits
from tensorgate.core.tensors import BF16, Array, Tensors, TensorSpec, buffer_misfit
from tensorgate.errors import ConfigError, Error

_ONNX_BFLOAT16 = 16
_ONNX_TOKEN_TYPES = (6, 7)
"""INT32 and INT64."""
_FATAL_ONLY = 4


def load(file: Path, context: Context) -> Runner:
    spec, budget = context.spec, context.threads
    slots, threads = arrange(file, spec, budget)
    model, source, classes = editing.read(file)
    found = traits(model)
    open_session = partial(
        _open, file, source, spec, external_files(model), _has_few_shapes(model), found.fixed_work
    )
    # Concurrent runs share the session's pool, and each brings its caller's thread.
    session = open_session(slots * (threads - 1) + 1)
    on_cpu = spec.device.upper() == "CPU"
    runner = OnnxRunner(session, Ports(session, model, found.mixes_rows is None), classes)
    runner.traits = found if on_cpu else Traits(found.mixes_rows, fixed_work=False)
    runner.slots, runner.threads = slots, threads if on_cpu else 0
    if runner.threads > 1 and runner.plain_types and worth_a_second_copy(file, spec):
        runner.lane_session = partial(open_session, 1), budget
    return runner


def _open(
    file: Path,
    source: Path | bytes,
    spec: ModelSpec,
    external: list[str],
    few_shapes: bool,
    fixed_work: bool,
    threads: int,
) -> Any:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.enable_mem_pattern = few_shapes  # it keeps a pattern for each shape, and never drops one
    # Where values set sizes, any call may ask for too much, and an arena that has failed fails the next too.
    options.enable_cpu_mem_arena = fixed_work
    options.log_severity_level = _FATAL_ONLY  # failures reach us as exceptions
    # Threads spin between the operators of a run, but not between runs, when the server needs the cores.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    provider, provider_options = _provider(spec)
    weights = _hold_external_data(file, external, options)
    try:
        session = ort.InferenceSession(source, options, [provider], [provider_options], enable_fallback=False)
    except Exception as error:
        raise ConfigError(f"ONNX Runtime cannot load {file.name!r}: {one_line(error)}") from None
    del weights  # the session has its own copy now
    if provider not in session.get_providers():
        raise ConfigError(f"device {spec.device!r} did not start; check the CUDA and cuDNN installation")
    return session


class OnnxRunner(Runner):
    """One ONNX Runtime session, and under heavy load a second, single-threaded one.

    A model whose inputs and outputs are all NumPy's numbers runs on the caller's arrays with no conversion.
    """

    lane_session: tuple[Callable[[], Any], int] | None = None
    """How to open the single-threaded session, and how many runs to give it at once."""

    def __init__(self, session: Any, ports: Ports, classes: dict[str, tuple[str, ...]]) -> None:
        info = dict(session.get_modelmeta().custom_metadata_map)
        self.description = Description(
            {DEFAULT_SIGNATURE: ports.signature}, "onnxruntime_onnx", info, class_labels=classes
        )
        self._session, self._ports = session, ports
        self._run = session._sess.run  # the wrapper around it repeats checks that the engine has made
        self._run_in_lane = self._run
        self._running: dict[int, Any] = {}
        """The options of each run in progress that can be stopped."""
        self._outputs = tuple(ports.signature.outputs)
        self._declared = {port.name: port.shape for port in (*session.get_inputs(), *session.get_outputs())}
        every = (*ports.inputs.values(), *ports.outputs.values())
        self.plain_types = all(port.is_plain and port.spec.dtype != BF16 for port in every)
        # ONNX Runtime refuses to write into an array that has more rows than the model declares.
        self._writes_in_place = self.plain_types and all(
            port.spec == ports.signature.outputs[name] for name, port in ports.outputs.items()
        )
        if not self.plain_types:
            self._run = self._run_converted
        if any(port.spec.dtype == BF16 for port in ports.outputs.values()):
            if not all(port.is_plain for port in every):
                raise ConfigError(
                    "ONNX Runtime cannot give BF16 from a model that also has strings or sequences; "
                    "set the runtime to openvino"
                )
            self._run = self._run_for_bf16

    def open_lanes(self) -> None:
        if self.lane_session:
            open_session, self.lanes = self.lane_session
            self._run_in_lane, self.lane_session = open_session()._sess.run, None

    def run(self, inputs: Tensors, call: Call) -> Tensors:
        names = call.outputs or self._outputs
        options = None
        if self.traits.hazard:
            self._running[id(call)] = options = ort.RunOptions()
            if call.abandoned:
                options.terminate = True
        try:
            if call.out and self._writes_in_place:
                return self._run_into(call.out, names, inputs, options)
            results = (self._run_in_lane if self.in_lanes else self._run)(names, inputs, options)
        except Error:
            raise
        except Exception as error:
            raise_if_abandoned(call)
            raise run_failure(error) from None
        finally:
            if options:
                del self._running[id(call)]
        return {names[0]: results[0]} if len(names) == 1 else dict(zip(names, results, strict=True))

    def interrupt(self, call: Call) -> None:
        if options := self._running.get(id(call)):
            options.terminate = True

    def close(self) -> None:
        del self._run, self._run_in_lane, self._session

    def _run_into(self, buffers: Tensors, names: tuple[str, ...], inputs: Tensors, options: Any) -> Tensors:
        # A dimension's name ties an output's size to an input's, so most misfits show before the run.
        sizes = {
            dim: size
            for name, array in inputs.items()
            for dim, size in zip(self._declared.get(name, ()), array.shape, strict=False)
            if dim
        }
        for name, buffer in buffers.items():
            declared = zip(self._declared[name], buffer.shape, strict=False)
            expected = tuple(sizes.get(dim, size) if isinstance(dim, str) else size for dim, size in declared)
            if expected and expected != buffer.shape:
                raise buffer_misfit(name, buffer, TensorSpec(buffer.dtype, expected))

        binding = self._session.io_binding()
        for name, array in inputs.items():
            binding.bind_cpu_input(name, np.require(array, requirements="C"))
        for name in names:
            if (given := buffers.get(name)) is None:
                binding.bind_output(name)
            else:
                binding.bind_output(name, "cpu", 0, given.dtype, given.shape, given.ctypes.data)
        self._session.run_with_iobinding(binding, options)
        values = zip(names, binding.get_outputs(), strict=True)
        return {name: buffers[name] if name in buffers else value.numpy() for name, value in values}

    def _run_converted(self, names: tuple[str, ...], inputs: Tensors, options: Any) -> list[Array]:
        takes, gives = self._ports.inputs, self._ports.outputs
        feed = {
            name: _as_value(array) if array.dtype == BF16 else takes[name].feed(array)
            for name, array in inputs.items()
        }
        own = list(dict.fromkeys(name if name in gives else name.removesuffix(SHAPES) for name in names))
        outputs: Tensors = {}
        for name, value in zip(own, self._session.run(own, feed, options), strict=True):
            outputs |= gives[name].tensors(value)
        return [outputs[name] for name in names]

    def _run_for_bf16(self, names: tuple[str, ...], inputs: Tensors, options: Any) -> list[Array]:
        feed = {name: _as_value(array) for name, array in inputs.items()}
        return [_from_value(value) for value in self._session.run_with_ort_values(names, feed, options)]


def _has_few_shapes(model: Any) -> bool:
    """Whether only the number of rows can vary, or that of tokens, which a model's context bounds."""
    for port in model.graph.input if model else ():
        dims = port.type.tensor_type.shape.dim
        if len(dims) == 2 and port.type.tensor_type.elem_type in _ONNX_TOKEN_TYPES:
            continue
        if any(dim.dim_value < 0 for dim in dims[1:] or dims) or not port.type.tensor_type.HasField("shape"):
            return False
    return True


def _hold_external_data(file: Path, names: list[str], options: Any) -> list[Array]:
    """Left to itself ONNX Runtime maps these files, so overwriting one would change answers, or crash us."""
    for name in names:
        if Path(name).is_absolute() or ".." in Path(name).parts or not (file.parent / name).is_file():
            raise ConfigError(f"{file.name!r} keeps weights in {name!r}, which is not a file in its folder")
    contents = [np.fromfile(file.parent / name, np.uint8) for name in names]
    if names:
        options.add_external_initializers_from_files_in_memory(names, contents, list(map(len, contents)))
    return contents


def _provider(spec: ModelSpec) -> tuple[str, dict[str, str]]:
    if (number := cuda_number(spec, "ONNX Runtime")) is None:
        return "CPUExecutionProvider", {}
    if "CUDAExecutionProvider" not in ort.get_available_providers():
        raise ConfigError(
            f"device {spec.device!r} is absent: this ONNX Runtime was built without CUDA; "
            "replace it with: pip uninstall onnxruntime && pip install onnxruntime-gpu"
        )
    return "CUDAExecutionProvider", {"device_id": str(number), "use_tf32": str(int(not spec.full_precision))}


def _as_value(array: Array) -> Any:
    array = np.require(array, requirements="C")
    if array.dtype == BF16:
        return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(np.uint16), _ONNX_BFLOAT16)
    return ort.OrtValue.ortvalue_from_numpy(array)


def _from_value(value: Any) -> Array:
    data = ctypes.string_at(value.data_ptr(), size) if (size := value.tensor_size_in_bytes()) else b""
    return np.ndarray(value.shape(), TENSOR_TYPES[value.data_type()], bytearray(data))
