"""A `Call` on its way to another process, and what the servable there writes into it."""

from dataclasses import replace
from typing import Any

from tensorgate.servable import Call

Written = tuple[Any, ...]


def outgoing(call: Call) -> Call:
    """Without what only makes sense in the caller's process."""
    return replace(call, out=None, blocking=False) if call.out or call.blocking else call


def written(call: Call) -> Written:
    return call.ran, call.reply, call.sequence and call.sequence.id


def write_back(call: Call, marks: Written) -> None:
    call.ran, call.reply, sequence_id = marks
    if call.sequence:
        call.sequence.id = sequence_id
