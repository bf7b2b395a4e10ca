"""Recognises a ModelInferRequest that differs from an earlier one only in its tensors' values.

Most clients repeat the same names, types and shapes, and parsing and checking them is a quarter of a small
call. Two messages of one length that agree in every byte outside the raw contents parse alike.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorgate.core.protos import wire
from tensorgate.core.tensors import DTYPES, Buffer, Tensors
from tensorgate.protocols.kserve.grpc_codec import RAW_INPUT_FIELD
from tensorgate.protocols.kserve.parameters import parse_version

MAX_LAYOUTS = 4096
MAX_TEXT_BYTES = 2048
"""In one remembered message, outside its raw contents."""
MAX_PLACINGS = 16
"""Ways to place the tensors that are remembered for messages of one length. Each is tried in turn."""

VIEWABLE = {name for name, dtype in DTYPES.items() if dtype.kind not in "bO"}

Placing = Sequence[tuple[str, tuple[int, ...], np.dtype[Any], int]]
"""The name, shape, type and offset of each tensor of a message."""


class Layout(NamedTuple):
    """All that a request says, apart from the values of its tensors."""

    model: str
    version: int | str | None
    outputs: tuple[str, ...] | None
    tensors: Placing

    def inputs(self, message: Buffer) -> Tensors:
        return views(self.tensors, message)


def views(tensors: Placing, message: Buffer) -> Tensors:
    inputs: Tensors = {}
    for name, shape, dtype, offset in tensors:
        array = np.ndarray(shape, dtype, message, offset)
        inputs[name] = array if array.flags.aligned else array.copy()
    return inputs


class LayoutCache:
    """A cache of layouts, found by a message's length and by every byte that lies outside its tensors."""

    def __init__(self) -> None:
        self._known: dict[int, list[tuple[list[slice], dict[bytes, Layout]]]] = {}
        self._count = 0

    def find(self, message: Buffer) -> Layout | None:
        for gaps, layouts in self._known.get(len(message), ()):
            if layout := layouts.get(_text(message, gaps)):
                return layout
        return None

    def learn(self, message: Buffer, request: Any, inputs: Tensors) -> None:
        """Remember a message that was decoded without fault, if it holds nothing but raw numbers."""
        if request.id or request.parameters or not inputs:
            return
        if any(tensor.parameters for tensor in (*request.inputs, *request.outputs)):
            return
        if len(message) - sum(array.nbytes for array in inputs.values()) > MAX_TEXT_BYTES:
            return
        if any(tensor.datatype not in VIEWABLE for tensor in request.inputs):
            return
        spans = wire.field_spans(message, RAW_INPUT_FIELD)
        if len(spans) != len(inputs):
            return
        edges = [0, *(edge for span in spans for edge in span), len(message)]
        gaps = [slice(start, end) for start, end in zip(edges[::2], edges[1::2], strict=True) if start < end]
        if self._count >= MAX_LAYOUTS:
            self._known, self._count = {}, 0
        self._count += 1
        placings = self._known.setdefault(len(message), [])
        if (layouts := next((known for same, known in placings if same == gaps), None)) is None:
            placings[:] = [(gaps, layouts := {}), *placings[: MAX_PLACINGS - 1]]
        layouts[_text(message, gaps)] = Layout(
            request.model_name,
            parse_version(request.model_version),
            tuple(output.name for output in request.outputs) or None,
            [
                (name, array.shape, array.dtype, start)
                for (name, array), (start, _) in zip(inputs.items(), spans, strict=True)
            ],
        )


def _text(message: Buffer, gaps: list[slice]) -> bytes:
    """Adding to `b""` makes bytes of any buffer, in a fraction of the time that `bytes` takes."""
    return b"" + message[gaps[0]] if len(gaps) == 1 else b"".join([message[gap] for gap in gaps])
