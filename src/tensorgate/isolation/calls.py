"""A `Call` on its way to another process, and what the servable there writes into it."""

from dataclasses import replace
from typing import Any

from tensorgate.servable import Call
from tensorgate.tensors import Tensors

Answer = tuple[Tensors, Any, Any, int | str | None]


def outgoing(call: Call) -> Call:
    """Without what only makes sense in the caller's process."""
    return replace(call, out=None, blocking=False) if call.out or call.blocking else call


def answer(call: Call, outputs: Tensors) -> Answer:
    return outputs, call.ran, call.reply, call.sequence.id if call.sequence else None


def received(call: Call | None, sent: Answer) -> Tensors:
    """The answer's tensors, once the rest of it is in the caller's own `Call`."""
    outputs, ran, reply, sequence_id = sent
    if call:
        call.ran, call.reply = ran, reply
        if call.sequence and sequence_id is not None:
            call.sequence.id = sequence_id
    return outputs
