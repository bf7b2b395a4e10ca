"""What a model imports as `triton_python_backend_utils`."""

import logging
from collections.abc import Mapping
from enum import IntEnum

from tensorgate.backends.triton_python import requests
from tensorgate.backends.triton_python.configs import (
    TRITON_STRING_TO_NUMPY,
    ModelConfig,
    get_input_config_by_name,
    get_output_config_by_name,
    numpy_to_triton_type,
    triton_string_to_numpy,
    triton_to_numpy_type,
    using_decoupled_model_transaction_policy,
)
from tensorgate.backends.triton_python.host import Host, TritonModelException, as_text
from tensorgate.backends.triton_python.metrics import Metric, MetricFamily
from tensorgate.backends.triton_python.requests import (
    InferenceRequest,
    InferenceResponseSender,
    InferenceTrace,
    PreferredMemory,
)
from tensorgate.backends.triton_python.responses import InferenceResponse, TritonError
from tensorgate.backends.triton_python.tensors import Tensor, to_send
from tensorgate.core.tensors import Array, Buffer, from_strings, pack_strings
from tensorgate.isolation.leases import LeaseService

__all__ = [
    "TRITONSERVER_MEMORY_CPU", "TRITONSERVER_MEMORY_GPU", "TRITONSERVER_REQUEST_FLAG_SEQUENCE_END",
    "TRITONSERVER_REQUEST_FLAG_SEQUENCE_START", "TRITONSERVER_REQUEST_RELEASE_ALL",
    "TRITONSERVER_REQUEST_RELEASE_RESCHEDULE", "TRITONSERVER_RESPONSE_COMPLETE_FINAL",
    "TRITON_STRING_TO_NUMPY", "InferenceRequest", "InferenceResponse", "InferenceResponseSender",
    "InferenceTrace", "Logger", "Metric", "MetricFamily", "ModelConfig", "PreferredMemory", "Tensor",
    "TritonError", "TritonModelException", "deserialize_bytes_tensor", "get_input_config_by_name",
    "get_input_tensor_by_name", "get_model_dir", "get_output_config_by_name", "get_output_tensor_by_name",
    "is_model_ready", "load_model", "numpy_to_triton_type", "serialize_byte_tensor",
    "triton_string_to_numpy", "triton_to_numpy_type", "unload_model",
    "using_decoupled_model_transaction_policy",
]  # fmt: skip

TRITONSERVER_REQUEST_FLAG_SEQUENCE_START = requests.SEQUENCE_START
TRITONSERVER_REQUEST_FLAG_SEQUENCE_END = requests.SEQUENCE_END
TRITONSERVER_RESPONSE_COMPLETE_FINAL = requests.COMPLETE_FINAL
TRITONSERVER_REQUEST_RELEASE_ALL = requests.RELEASE_ALL
TRITONSERVER_REQUEST_RELEASE_RESCHEDULE = requests.RELEASE_RESCHEDULE
TRITONSERVER_MEMORY_GPU, TRITONSERVER_MEMORY_CPU = 0, 1

_log = logging.getLogger("tensorgate.model")


class Logger:
    """Writes to the server's log, after the model's name."""

    class LogLevel(IntEnum):
        VERBOSE = logging.DEBUG
        INFO = logging.INFO
        WARNING = logging.WARNING
        ERROR = logging.ERROR

    VERBOSE, INFO, WARNING, ERROR = LogLevel

    @staticmethod
    def log(message: object, level: int = logging.INFO) -> None:
        _log.log(int(level), "model %r: %s", Host.current.name, message)

    @staticmethod
    def log_verbose(message: object) -> None:
        Logger.log(message, Logger.VERBOSE)

    @staticmethod
    def log_info(message: object) -> None:
        Logger.log(message, Logger.INFO)

    @staticmethod
    def log_warn(message: object) -> None:
        Logger.log(message, Logger.WARNING)

    @staticmethod
    def log_error(message: object) -> None:
        Logger.log(message, Logger.ERROR)


def get_input_tensor_by_name(inference_request: InferenceRequest, name: str) -> Tensor | None:
    return _named(inference_request.inputs(), name)


def get_output_tensor_by_name(inference_response: InferenceResponse, name: str) -> Tensor | None:
    return _named(inference_response.output_tensors(), name)


def serialize_byte_tensor(input_tensor: Array) -> bytes | None:
    if input_tensor.dtype.kind not in "OS":
        return None
    return pack_strings(to_send([Tensor("strings", input_tensor)])["strings"].flat)


def deserialize_bytes_tensor(encoded_tensor: Buffer) -> Array:
    data, strings, end = memoryview(encoded_tensor).cast("B"), [], 0
    while end < len(data):
        start = end + 4
        if (end := start + int.from_bytes(data[end:start], "little")) > len(data):
            raise TritonModelException("the bytes end in the middle of a string")
        strings.append(bytes(data[start:end]))
    return from_strings(strings, [len(strings)])


def get_model_dir() -> str:
    return str(Host.current.folder)


def is_model_ready(model_name: str, model_version: str = "") -> bool:
    version = requests.version_number(model_version)
    return Host.current.ask(LeaseService.is_ready, as_text(model_name, "model_name"), version)


def load_model(model_name: str, config: str = "", files: Mapping[str, bytes] | None = None) -> None:
    if files:
        raise TritonModelException("load_model takes no `files` here; write them to the model's folder first")
    if (name := as_text(model_name, "model_name")) == Host.current.name:
        raise TritonModelException(f"model {name!r} cannot load itself")
    Host.current.ask(LeaseService.load, name, as_text(config, "config") or None)


def unload_model(model_name: str, unload_dependents: bool = False) -> None:
    Host.current.ask(LeaseService.unload, as_text(model_name, "model_name"), bool(unload_dependents))


def _named(tensors: list[Tensor], name: str) -> Tensor | None:
    for tensor in tensors:
        if tensor.name() == name:
            return tensor
    return None
