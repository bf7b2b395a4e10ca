"""What passes between a front and a replica. Their clocks differ, so times cross as durations."""

from dataclasses import replace
from time import monotonic
from typing import Any, NamedTuple

import numpy as np

from tensorgate.core.servable import Call
from tensorgate.core.tensors import Array
from tensorgate.isolation import values
from tensorgate.isolation.calls import outgoing

Packed = bytes | list[Array]


class Reply(NamedTuple):
    value: Any
    run_s: float | None
    parameters: Any


def pack(value: Any) -> Packed:
    """Large buffers become arrays, which Ray's object store takes and hands out without pickling them."""
    parts = values.dump(value)
    return bytes(parts[0]) if len(parts) == 1 else [np.frombuffer(part, np.uint8) for part in parts]


def unpack(packed: Packed) -> Any:
    """Raises the value if it is an exception."""
    value = values.load([memoryview(packed)] if isinstance(packed, bytes) else [part.data for part in packed])
    if isinstance(value, BaseException):
        raise value
    return value


def pack_request(method: str, call: Call, arguments: tuple[Any, ...]) -> Packed:
    left_s = None if call.deadline is None else call.deadline - monotonic()
    return pack((method, replace(outgoing(call), deadline=left_s), arguments))


def unpack_request(packed: Packed) -> tuple[str, Call, tuple[Any, ...]]:
    method, call, arguments = unpack(packed)
    call.began = monotonic()
    if call.deadline is not None:
        call.deadline += call.began
    return method, call, arguments


def pack_reply(value: Any, call: Call) -> Packed:
    return pack(Reply(value, call.ran and call.ran[2] - call.ran[1], call.reply))


def unpack_reply(packed: Packed, call: Call, sent: float) -> Any:
    """All of the round trip but the run counts as time in the queue."""
    value, run_s, call.reply = unpack(packed)
    if run_s is not None:
        now = monotonic()
        call.ran = sent, max(sent, now - run_s), now
    return value
