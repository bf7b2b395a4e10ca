"""`Tensor`, and its ways in and out by NumPy and DLPack."""

import ctypes
import sys
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from tensorgate.backends.triton_python.host import TritonModelException, as_text
from tensorgate.config.triton.model_config import DATA_TYPES
from tensorgate.core.tensors import BF16, BYTES, Array, Tensors, from_strings

_CPU = (1, 0)
_UINT, _BFLOAT = 1, 4
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Tensor:
    """A named array in the host's memory. It is a view of the array until a response or request is sent."""

    __slots__ = ("_array", "_name")

    def __init__(self, name: str, array: Array) -> None:
        self._name = name if type(name) is str else as_text(name, "a tensor's name")
        self._array = array if type(array) is np.ndarray and array.dtype in DATA_TYPES else _converted(array)
        if not name:
            raise TritonModelException("a tensor needs a name")

    def name(self) -> str:
        return self._name

    def as_numpy(self) -> Array:
        return self._array

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def triton_dtype(self) -> int:
        return int(DATA_TYPES[self._array.dtype])

    def is_cpu(self) -> bool:
        return True

    def to_dlpack(self) -> Any:
        if self._array.dtype == BYTES:
            raise TritonModelException(
                f"tensor {self._name!r} holds strings, which DLPack cannot; use as_numpy"
            )
        array = self._array = np.require(self._array, requirements=["C", "W"])
        if array.dtype != BF16:
            return array.__dlpack__()
        _header(capsule := array.view(np.uint16).__dlpack__()).code = _BFLOAT  # NumPy has no such type
        return capsule

    def __dlpack__(self, stream: Any = None, **_: Any) -> Any:
        return self.to_dlpack()

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CPU

    @staticmethod
    def from_dlpack(name: str, source: Any) -> "Tensor":
        """`source` is a capsule, or anything with `__dlpack__`."""
        if isinstance(source, np.ndarray):
            return Tensor(name, source)
        header = _header(capsule := source.__dlpack__() if hasattr(source, "__dlpack__") else source)
        if header.device_type != _CPU[0] and (torch := sys.modules.get("torch")):
            header = _header(capsule := torch.from_dlpack(capsule).cpu().__dlpack__())
        if is_bfloat := header.code == _BFLOAT:
            header.code = _UINT
        try:
            array = _writable(np.from_dlpack(_Exported(capsule)))
        except (BufferError, RuntimeError) as error:
            raise TritonModelException(
                f"tensor {name!r} cannot be read ({error}); copy it to the CPU, in a type that Triton has"
            ) from None
        return Tensor(name, array.view(BF16) if is_bfloat else array)

    def __repr__(self) -> str:
        return f"Tensor({self._name!r}, {self._array!r})"


def received(arrays: Tensors) -> list[Tensor]:
    """A model may write to what it gets, and keep it."""
    return [Tensor(name, array.copy()) for name, array in arrays.items()]


def to_send(tensors: Iterable[Tensor]) -> Tensors:
    """Copies, since a model may go on to reuse its arrays."""
    arrays = {}
    for tensor in tensors:
        array = tensor._array
        arrays[tensor._name] = _as_bytes(array) if array.dtype.hasobject else array.copy()
    return arrays


def listed(tensors: Iterable[Tensor], what: str) -> list[Tensor]:
    result = list(tensors)
    for tensor in result:
        if not isinstance(tensor, Tensor):
            raise TritonModelException(f"{what} must all be Tensors, and one is {type(tensor).__name__}")
    return result


def _as_bytes(array: Array) -> Array:
    strings = [bytes(item) if isinstance(item, bytes) else str(item).encode() for item in array.flat]
    return from_strings(strings, array.shape)


def _converted(array: Any) -> Array:
    if not isinstance(array, np.ndarray | np.generic):
        raise TypeError(f"a Tensor takes a NumPy array, not {type(array).__name__}")
    plain: Array = np.asarray(array)
    dtype = BYTES if plain.dtype.kind in "SUT" else plain.dtype.newbyteorder("=")
    if dtype not in DATA_TYPES:
        raise TritonModelException(f"a Tensor cannot hold {plain.dtype}; convert it with astype")
    return plain.astype(dtype, copy=False)


def _writable(array: Array) -> Array:
    """NumPy makes its view of a capsule read-only, where Triton's may be written to."""
    interface = array.__array_interface__ | {"data": (array.ctypes.data, False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))


class _Header(ctypes.Structure):
    """The start of DLPack's DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
    )


def _header(capsule: Any) -> _Header:
    try:
        return _Header.from_address(_pointer(capsule, b"dltensor"))
    except ValueError:
        raise TritonModelException(
            f"from_dlpack takes an unused DLPack capsule or an object with __dlpack__, not {capsule!r}"
        ) from None


class _Exported(NamedTuple):
    """NumPy takes no bare capsule."""

    capsule: Any

    def __dlpack__(self, **_: Any) -> Any:
        return self.capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CPU
