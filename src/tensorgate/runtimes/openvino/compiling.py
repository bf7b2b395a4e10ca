"""Reading a model file, and compiling it with the properties that its settings and the core budget imply."""

import re
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import openvino as ov

from tensorgate.config.formats import format_of
from tensorgate.config.specs import ModelSpec
from tensorgate.errors import ConfigError
from tensorgate.runtimes.failures import one_line
from tensorgate.runtimes.threads import arrange

_VIRTUAL_DEVICES = ("AUTO", "HETERO", "MULTI", "BATCH")
_PRECISION = "INFERENCE_PRECISION_HINT"


class Compiled(NamedTuple):
    model: Any
    slots: int
    streams: int
    threads: int
    """The cores that one run keeps busy: none on another device."""
    full_precision: bool


class Compiler:
    def __init__(self, file: Path, spec: ModelSpec, budget: int) -> None:
        self._file = file
        self._spec = spec
        self._budget = budget
        self._core = _core(spec.openvino.cpu_extension)
        self._device = spec.device.upper().replace(" ", "")
        self._supported = self._supported_properties()
        self._slots, self._threads = arrange(file, spec, budget)
        self._given = spec.openvino.properties()
        self._mmap = self._given.pop("ENABLE_MMAP", "NO")
        for key in self._given:
            if key not in self._supported:
                raise ConfigError(
                    f"plugin_config has {key!r}, which device {spec.device!r} does not take; "
                    f"expected one of {', '.join(sorted(self._supported))}"
                )

    def read(self) -> Any:
        file = self._file
        # A mapped file that is overwritten changes the answers, or ends the process.
        options = {"ENABLE_MMAP": self._mmap}
        try:
            path = file.parent if format_of(file.name) == "savedmodel" else file
            return self._core.read_model(path, config=options)
        except Exception as error:
            raise ConfigError(f"OpenVINO cannot read {file.name!r}: {one_line(error)}") from None

    def compile(self, model: Any) -> Compiled:
        properties = self._properties()
        for port in model.inputs:
            if port.partial_shape.rank.is_dynamic:
                raise ConfigError(
                    f"OpenVINO needs the rank of input {port.node.friendly_name!r}, which the model leaves open; "
                    "set its shape, with -1 for each size that may vary"
                )
        try:
            compiled = self._core.compile_model(model, self._device, properties)
        except Exception as error:
            raise ConfigError(
                f"OpenVINO cannot compile {self._file.name!r} for {self._device}: {one_line(error)}"
            ) from None
        optimal = compiled.get_property("OPTIMAL_NUMBER_OF_INFER_REQUESTS")
        exact = self._spec.full_precision and _PRECISION not in self._given
        if self._device != "CPU":
            return Compiled(compiled, self._spec.slots or optimal, optimal, 0, exact)
        threads = max(1, compiled.get_property("INFERENCE_NUM_THREADS") // optimal)
        exact = exact or compiled.get_property(_PRECISION) == ov.Type.f32
        return Compiled(compiled, self._spec.slots or optimal, optimal, threads, exact)

    def _properties(self) -> dict[str, str]:
        options = self._spec.openvino
        # Pinned threads of different models, or of different servers, would pile onto the same cores.
        ours = {"ENABLE_CPU_PINNING": "NO", "INFERENCE_NUM_THREADS": str(self._budget)}
        if self._spec.full_precision:
            ours["EXECUTION_MODE_HINT"] = "ACCURACY"
        if not self._given.keys() & {"NUM_STREAMS", "PERFORMANCE_HINT"}:
            ours["PERFORMANCE_HINT"] = "LATENCY"
            if self._device == "CPU":
                streams = min(self._slots, self._budget)
                ours["NUM_STREAMS"] = str(streams)
                ours["INFERENCE_NUM_THREADS"] = str(streams * self._threads)
        if options.cache_dir and (options.allow_cache or not options.adapts):
            ours["CACHE_DIR"] = options.cache_dir
        if self._device != "CPU":
            del ours["ENABLE_CPU_PINNING"], ours["INFERENCE_NUM_THREADS"]
        return {key: value for key, value in ours.items() if key in self._supported} | self._given

    def _supported_properties(self) -> set[str]:
        """Of the device and, for one such as `AUTO:GPU,CPU`, of those it stands for."""
        kind, _, listed = self._device.partition(":")
        if kind == "CUDA" or kind.startswith("CUDA."):
            raise ConfigError(
                f"device {self._spec.device!r} is absent: OpenVINO has no CUDA device; "
                "CUDA serves ONNX models on the onnxruntime runtime, without OpenVINO's settings"
            )
        devices = [self._device]
        if kind in _VIRTUAL_DEVICES:
            named = [re.sub(r"\(\d+\)", "", name) for name in listed.split(",") if name and name[0] != "-"]
            present = [name for name in named if self._is_present(name)]
            # AUTO is a list of preferences, so one is enough.
            devices = [kind, *(present if kind == "AUTO" and present else named or ["CPU"])]
        supported = {"CACHE_DIR", "CACHE_MODE"}
        for device in devices:
            if device not in _VIRTUAL_DEVICES and not self._is_present(device):
                raise ConfigError(
                    f"device {device!r} is absent; OpenVINO finds {', '.join(self._core.available_devices)}"
                )
            properties = self._core.get_property(device, "SUPPORTED_PROPERTIES")
            supported.update(key for key, access in properties.items() if access != "RO")
        return supported

    def _is_present(self, device: str) -> bool:
        if device == "CPU":  # looking for the others loads their plugins
            return True
        found = self._core.available_devices
        return bool({device, f"{device}.0", device.removesuffix(".0")} & set(found))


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
