"""`InferenceResponse` and `TritonError`."""

import json
from collections.abc import Iterable, Mapping
from enum import IntEnum
from typing import Any

import numpy as np

from tensorgate.backends.triton_python.host import TritonModelException
from tensorgate.backends.triton_python.tensors import Tensor, listed
from tensorgate.core.servable import Parameter
from tensorgate.errors import Code, Error, brief


class ErrorCode(IntEnum):
    UNKNOWN = 0
    INTERNAL = 1
    NOT_FOUND = 2
    INVALID_ARG = 3
    UNAVAILABLE = 4
    UNSUPPORTED = 5
    ALREADY_EXISTS = 6
    CANCELLED = 7


_RENAMED = {ErrorCode.INVALID_ARG: Code.INVALID_ARGUMENT, ErrorCode.UNSUPPORTED: Code.UNIMPLEMENTED}


class TritonError:
    """The failure of one request. The client gets its message and its code."""

    UNKNOWN, INTERNAL, NOT_FOUND, INVALID_ARG, UNAVAILABLE, UNSUPPORTED, ALREADY_EXISTS, CANCELLED = ErrorCode

    def __init__(self, message: object, code: int = ErrorCode.INTERNAL) -> None:
        self._message = message.decode(errors="replace") if isinstance(message, bytes) else str(message)
        self._code = ErrorCode(code)

    def message(self) -> str:
        return self._message

    def code(self) -> ErrorCode:
        return self._code

    def __repr__(self) -> str:
        return f"TritonError({self._message!r}, {self._code.name})"


def for_client(failure: TritonError) -> Error:
    """Never an `Internal`, whose message would be kept from the client that it was written for."""
    error = Error(failure.message())
    error.code = _RENAMED.get(failure.code()) or Code[failure.code().name]
    return error


class InferenceResponse:
    __slots__ = ("_error", "_parameters", "_tensors")

    def __init__(
        self,
        output_tensors: Iterable[Tensor] = (),
        error: TritonError | None = None,
        parameters: Mapping[str, Parameter] | None = None,
    ) -> None:
        self._tensors = listed(output_tensors or (), "the output_tensors of a response")
        self._error = error if error is None or isinstance(error, TritonError) else TritonError(error)
        self._parameters = checked_parameters(parameters) if parameters else None

    def output_tensors(self) -> list[Tensor]:
        return self._tensors.copy()

    def has_error(self) -> bool:
        return self._error is not None

    def error(self) -> TritonError | None:
        return self._error

    def parameters(self) -> str:
        return parameters_json(self._parameters or {})


def checked_parameters(parameters: Any) -> dict[str, Parameter]:
    """As plain values, whose classes the server is sure to have."""
    if not isinstance(parameters, Mapping):
        raise TritonModelException(f"parameters must be a dict, not {type(parameters).__name__}")
    checked: dict[str, Parameter] = {}
    for key, given in parameters.items():
        value = given.item() if isinstance(given, np.generic) else given
        plain = isinstance(value, float | str) or (isinstance(value, int) and -(2**63) <= value < 2**64)
        if not (plain and isinstance(key, str)):
            raise TritonModelException(
                f"parameter {brief(key)} is {brief(value)}; expected a string key, with a bool, "
                "a 64-bit int, a float or a string"
            )
        checked[str(key)] = json.loads(json.dumps(value))
    return checked


def parameters_json(parameters: Mapping[str, Parameter]) -> str:
    return json.dumps(parameters, ensure_ascii=False, separators=(",", ":"))
