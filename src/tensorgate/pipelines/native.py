"""Custom nodes: shared libraries with the C interface of include/custom_node_interface.h."""

import ctypes
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from ctypes import POINTER, Structure, byref, c_char_p, c_int, c_uint64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from tensorgate.core import usercode
from tensorgate.core.anonymous_file import anonymous_file
from tensorgate.core.servable import DEFAULT_SIGNATURE, Call, Description, Runner, Signature, Traits
from tensorgate.core.tensors import ANY, DTYPES, MAX_RANK, Array, Tensors, TensorSpec
from tensorgate.errors import ConfigError, Error

_PRECISIONS = ("FP32", "FP16", "UINT8", "INT8", "INT16", "UINT16", "INT32", "FP64", "INT64")
_DTYPE_BY_CODE = {code: DTYPES[name] for code, name in enumerate(_PRECISIONS, start=1)}
_CODE_BY_DTYPE = {dtype: code for code, dtype in _DTYPE_BY_CODE.items()}
_ANY_SIZE = (0, 2**64 - 1)


class _Tensor(Structure):
    _fields_ = (
        ("name", c_char_p),
        ("data", c_void_p),
        ("data_bytes", c_uint64),
        ("dims", c_void_p),
        ("dims_count", c_uint64),
        ("precision", c_int),
    )


class _TensorInfo(Structure):
    _fields_ = (("name", c_char_p), ("dims", c_void_p), ("dims_count", c_uint64), ("precision", c_int))


class _Param(Structure):
    _fields_ = (("key", c_char_p), ("value", c_char_p))


_PARAMS = (POINTER(_Param), c_int)
_RESULTS = (POINTER(c_void_p), POINTER(c_int))
_ARGUMENTS = {
    "initialize": (POINTER(c_void_p), *_PARAMS),
    "deinitialize": (c_void_p,),
    "getInputsInfo": (*_RESULTS, *_PARAMS, c_void_p),
    "getOutputsInfo": (*_RESULTS, *_PARAMS, c_void_p),
    "execute": (POINTER(_Tensor), c_int, *_RESULTS, *_PARAMS, c_void_p),
    "release": (c_void_p, c_void_p),
}


class NativeRunner(Runner):
    """One node's context in a library.

    Results are copied and released before `run` returns, on the thread that called the library. So no
    failure or cancellation elsewhere can leak a buffer, and none outlives the context.
    """

    traits = Traits(mixes_rows="a library may do anything", fixed_work=False)

    def __init__(self, file: Path, params: Mapping[str, str], slots: int) -> None:
        self.slots = slots
        self._library = _open(file)
        pairs = [_Param(key.encode(), value.encode()) for key, value in params.items()]
        self._params = ((_Param * len(pairs))(*pairs) if pairs else None, len(pairs))
        self._context = c_void_p()
        if status := self._library.initialize(byref(self._context), *self._params):
            raise ConfigError(f"initialize in {file.name!r} returned {status}; check the node's params")
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            # Not strict: libraries check the shapes that they get, and many declare less than they take.
            signature = Signature(self._declared("getInputsInfo"), self._declared("getOutputsInfo"), False)
            on_failure.pop_all()
        self.description = Description({DEFAULT_SIGNATURE: signature}, "custom_node")

    def run(self, inputs: Tensors, call: Call) -> Tensors:
        arrays = [np.require(array, requirements=("C", "A")) for array in inputs.values()]
        shapes = [(c_uint64 * array.ndim)(*array.shape) for array in arrays]
        tensors = [
            _Tensor(
                name.encode(),
                array.ctypes.data,
                array.nbytes,
                ctypes.addressof(shape),
                array.ndim,
                _CODE_BY_DTYPE[array.dtype],
            )
            for name, array, shape in zip(inputs, arrays, shapes, strict=True)
        ]
        with self._results("execute", _Tensor, (_Tensor * len(tensors))(*tensors), len(tensors)) as results:
            wanted = call.outputs or self.description.signature().outputs
            for name in wanted:
                if name not in results:
                    raise Error(f"the library returned {list(results)}, without output {name!r}")
            return {name: _copied(name, results[name]) for name in wanted}

    def close(self) -> None:
        self._library.deinitialize(self._context)

    def _declared(self, function: str) -> dict[str, TensorSpec]:
        specs = {}
        try:
            with self._results(function, _TensorInfo) as results:
                for name, info in results.items():
                    dtype, dims = _described(name, info)
                    specs[name] = TensorSpec(dtype, tuple(ANY if dim in _ANY_SIZE else dim for dim in dims))
        except Error as error:
            raise ConfigError(str(error)) from None
        return specs

    @contextmanager
    def _results(self, function: str, kind: type[Structure], *arguments: Any) -> Iterator[dict[str, Any]]:
        """Call a function that returns an array, and release all that it allocated when the block ends."""
        address, count = c_void_p(), c_int()
        call = getattr(self._library, function)
        if status := call(*arguments, byref(address), byref(count), *self._params, self._context):
            raise Error(f"the library's {function} returned {status}")
        items = list((kind * max(count.value, 0)).from_address(address.value)) if address.value else []
        owned = [getattr(item, field, None) for item in items for field in ("data", "dims")]
        try:
            if not items:
                raise Error(f"the library's {function} returned no tensors")
            if any(item.name is None for item in items):
                raise Error(f"the library's {function} returned a tensor whose name is NULL")
            yield {item.name.decode(errors="replace"): item for item in items}
        finally:
            for pointer in dict.fromkeys(filter(None, (*owned, address.value))):
                self._library.release(pointer, self._context)


@cache
def _open_copy(file: Path, content: bytes) -> ctypes.CDLL:
    """The loader maps a library and knows it by its path, so each build gets a private copy.

    It is never closed: its threads and its static objects may still refer to its code.
    """
    with anonymous_file(os.fsencode(file)[-200:].decode(errors="ignore")) as copy:
        copy.write(content)
        path = f"/proc/self/fd/{os.dup(copy.fileno())}"
    try:
        return ctypes.CDLL(path, os.RTLD_LAZY)
    except OSError:  # only from its own folder can it bring in the libraries that lie beside it
        ctypes.CDLL(str(file), os.RTLD_LAZY)
        return ctypes.CDLL(path, os.RTLD_LAZY)


def _open(file: Path) -> ctypes.CDLL:
    try:
        library = _open_copy(file, usercode.approved.get().get(file) or file.read_bytes())
    except OSError as error:
        raise ConfigError(f"cannot open the library: {error}") from None
    if missing := [name for name in _ARGUMENTS if not hasattr(library, name)]:
        raise ConfigError(f"{file.name!r} does not export {missing}; it needs all of {list(_ARGUMENTS)}")
    for name, arguments in _ARGUMENTS.items():
        getattr(library, name).argtypes = arguments
    return library


def _described(name: str, item: _Tensor | _TensorInfo) -> tuple[np.dtype[Any], tuple[int, ...]]:
    if item.precision not in _DTYPE_BY_CODE:
        raise Error(
            f"the library gave {name!r} the precision {item.precision}; expected 1 to {len(_PRECISIONS)}"
        )
    if item.dims_count > MAX_RANK:
        raise Error(f"the library gave {name!r} {item.dims_count} dimensions; the limit is {MAX_RANK}")
    if item.dims_count and not item.dims:
        raise Error(f"the library gave {name!r} {item.dims_count} dimensions, but its dims is NULL")
    dims = (c_uint64 * item.dims_count).from_address(item.dims) if item.dims else ()
    return _DTYPE_BY_CODE[item.precision], tuple(dims)


def _copied(name: str, tensor: _Tensor) -> Array:
    dtype, shape = _described(name, tensor)
    size = math.prod(shape) * dtype.itemsize
    if tensor.data_bytes != size:
        spec = TensorSpec(dtype, shape)
        raise Error(f"the library gave {name!r} {tensor.data_bytes} bytes; expected {size} for {spec}")
    if size and not tensor.data:
        raise Error(f"the library gave {name!r} {size} bytes, but its data is NULL")
    array = np.empty(shape, dtype)
    if size:
        ctypes.memmove(array.ctypes.data, tensor.data, size)
    return array
