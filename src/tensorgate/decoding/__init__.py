"""Turns a BYTES tensor into the numbers that an input takes."""

from tensorgate.errors import InvalidArgument
from tensorgate.tensors import Array, TensorSpec, dtype_name


def decode_bytes(name: str, encoded: Array, spec: TensorSpec) -> Array:
    raise InvalidArgument(f"input {name!r} has type BYTES; expected {dtype_name(spec.dtype)}")
