"""Reading a model file, and compiling it with the properties that its settings and the core budget imply."""

import re
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import openvino as ov

from tensorgate.backends.devices import arrange
from tensorgate.backends.failures import one_line
from tensorgate.backends.openvino.guards import Target
from tensorgate.backends.openvino.ranges import all_nodes
from tensorgate.config.specs import ModelSpec
from tensorgate.errors import ConfigError

_VIRTUAL_DEVICES = ("AUTO", "HETERO", "MULTI", "BATCH")
_SHAPE_CACHE = "CPU_RUNTIME_CACHE_CAPACITY"
CACHED_KERNELS = 512
"""Of each kind, compiled for one shape. The CPU plugin's own 5,000 can take over a gigabyte for one model."""


class Compiled(NamedTuple):
    model: Any
    slots: int
    streams: int
    threads: int
    """The cores that one run keeps busy: none on another device."""
    full_precision: bool


class Compiler:
    """The device and the properties that one model is read and compiled with.

    Settings that the device does not take are refused on construction. `compile` may be called many times.
    """

    def __init__(self, file: Path, spec: ModelSpec, budget: int) -> None:
        self._file = file
        self._spec = spec
        self._budget = budget
        self._core = _core(spec.openvino.cpu_extension)
        self._device, self._members = self._find_device()
        self.target = Target(
            "CPU" in self._members, file.suffix.lower() in (".pb", ".pbtxt", ".graphdef", ".tflite")
        )
        self._supported = {"CACHE_DIR", "CACHE_MODE"} | {
            key
            for device in self._members
            for key, access in self._core.get_property(device, "SUPPORTED_PROPERTIES").items()
            if access != "RO"
        }
        if "CPU" in self._members:
            self._supported.add(_SHAPE_CACHE)  # which the plugin takes, but does not list
        self._slots, self._threads = arrange(file, spec, budget)
        self._given = spec.openvino.properties()
        self._mmap = self._given.pop("ENABLE_MMAP", "NO")
        precision = self._given.get("INFERENCE_PRECISION_HINT", "f32")
        self._full_precision = spec.full_precision and precision.lower() in ("f32", "fp32")
        for key in self._given:
            if key not in self._supported:
                raise ConfigError(
                    f"plugin_config has {key!r}, which device {spec.device!r} does not take; "
                    f"expected one of {', '.join(sorted(self._supported))}"
                )

    def read(self) -> Any:
        path, kind = self._file, self._file.suffix.lower()
        if saved := path.stem.lower() == "saved_model" and kind.startswith(".pb"):
            path = path.parent
        elif kind == ".onnx" and path.is_symlink() and _is_linked_with_its_folder(path):
            path = path.resolve()  # OpenVINO refuses external data that a link puts in another folder
        try:
            # A mapped file that is overwritten changes the answers, or ends the process.
            model = self._core.read_model(path, config={"ENABLE_MMAP": self._mmap})
            if saved and not model.inputs:
                raise ValueError("it finds no inputs")
        except Exception as error:
            advice = "; set the runtime to tensorflow" if saved else ""
            if kind == ".graphdef":
                advice = "; install tensorgate[tensorflow] to run it on TensorFlow"
            raise ConfigError(
                f"OpenVINO cannot read {self._file.name!r}: {one_line(error)}{advice}"
            ) from None
        for node in all_nodes(model) if kind == ".onnx" else ():
            if node.get_type_name() == "Divide":  # the reader makes it round down, where ONNX's truncates
                node.set_attribute("m_pythondiv", False)
        return model

    def compile(self, model: Any, *, cached: bool = True) -> Compiled:
        for port in model.inputs:
            if port.partial_shape.rank.is_dynamic:
                raise ConfigError(
                    f"OpenVINO needs the rank of input {port.node.friendly_name!r}, which the model leaves "
                    "open; set its shape, with -1 for each size that may vary"
                )
        properties = {key: value for key, value in self._properties().items() if cached or key != "CACHE_DIR"}
        try:
            compiled = self._core.compile_model(model, self._device, properties)
        except Exception as error:
            raise ConfigError(
                f"OpenVINO cannot compile {self._file.name!r} for {self._device}: {one_line(error)}"
            ) from None
        streams = compiled.get_property("OPTIMAL_NUMBER_OF_INFER_REQUESTS")
        threads = 0
        if self._device == "CPU":
            threads = max(1, compiled.get_property("INFERENCE_NUM_THREADS") // streams)
        return Compiled(compiled, self._spec.slots or streams, streams, threads, self._full_precision)

    def _properties(self) -> dict[str, Any]:
        options = self._spec.openvino
        ours: dict[str, Any] = {}
        # Pinned threads of different models, or of different servers, would pile onto the same cores.
        on_cpu = {"ENABLE_CPU_PINNING": "NO", "INFERENCE_NUM_THREADS": str(self._budget)}
        on_cpu[_SHAPE_CACHE] = str(CACHED_KERNELS)
        if self._full_precision and "EXECUTION_MODE_HINT" in self._supported:
            ours["EXECUTION_MODE_HINT"] = "ACCURACY"
        if not self._given.keys() & {"NUM_STREAMS", "PERFORMANCE_HINT"}:
            ours["PERFORMANCE_HINT"] = "LATENCY"
            if self._device == "CPU":
                streams = min(self._slots, self._budget)
                on_cpu.update(NUM_STREAMS=str(streams), INFERENCE_NUM_THREADS=str(streams * self._threads))
        if options.cache_dir and (options.allow_cache or not options.adapts):
            ours["CACHE_DIR"] = options.cache_dir
        if self._device == "CPU":
            ours |= on_cpu
        elif "CPU" in self._members:
            ours["DEVICE_PROPERTIES"] = {"CPU": {key: on_cpu[key] for key in on_cpu.keys() - self._given}}
        return ours | self._given

    def _find_device(self) -> tuple[str, list[str]]:
        """The name to compile for, and the plugins behind it: `AUTO:GPU,CPU` has three."""
        device = self._spec.device.upper().replace(" ", "")
        kind, _, listed = device.partition(":")
        if kind.startswith("CUDA"):
            raise ConfigError(
                f"device {self._spec.device!r} is absent: OpenVINO has no CUDA device; "
                "CUDA serves ONNX models on the onnxruntime runtime, without OpenVINO's settings"
            )
        virtual = kind in _VIRTUAL_DEVICES
        named = [device]
        if virtual:
            named = [re.sub(r"\(\d+\)", "", name) for name in listed.split(",") if name and name[0] != "-"]
        present = [name for name in named if self._is_present(name)]
        if present != named:
            if kind != "AUTO" or not present:  # AUTO lists preferences, so one is enough
                absent = next(name for name in named if name not in present)
                raise ConfigError(
                    f"device {absent!r} is absent; OpenVINO finds {', '.join(self._core.available_devices)}"
                )
            device = f"AUTO:{','.join(present)}"
        return device, [kind, *(present or ["CPU"])] if virtual else present

    def _is_present(self, device: str) -> bool:
        if device == "CPU":  # looking for the others loads their plugins
            return True
        found = self._core.available_devices
        return bool({device, f"{device}.0", device.removesuffix(".0")} & set(found))


def _is_linked_with_its_folder(file: Path) -> bool:
    """As in a Kubernetes volume, where each file is a link to its namesake in one other folder."""
    target = file.resolve().parent
    return all((target / entry.name).exists() for entry in file.parent.iterdir() if entry.name[0] != ".")


@cache
def _core(extension: str | None) -> Any:
    """Models share a core, which holds the loaded plugins, unless they need different extensions."""
    core = ov.Core()
    core.set_property({"ENABLE_MMAP": False})
    if extension:
        try:
            core.add_extension(extension)
        except Exception as error:
            raise ConfigError(f"cannot load the CPU extension {extension!r}: {one_line(error)}") from None
    return core
