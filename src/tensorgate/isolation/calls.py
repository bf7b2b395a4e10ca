"""A `Call` on its way to another process, and what the servable there writes into it."""

from dataclasses import replace
from typing import Any

from tensorgate.core.servable import Call, Description, Servable
from tensorgate.core.tasks import TENSORS
from tensorgate.core.tensors import Tensors
from tensorgate.isolation.link import Link

Answer = tuple[Tensors, Any, Any, int | str | None]


async def asked(
    link: Link, target: tuple[str, *tuple[Any, ...]], description: Description, inputs: Tensors, call: Call
) -> Tensors:
    """A stand-in's `infer`. `target` is the method that leads to `answered`, with its first arguments."""
    method, arguments = target[0], (*target[1:], given(description, inputs, call), outgoing(call))
    if call.blocking:
        return received(call, link.call_blocking(method, *arguments, deadline=call.deadline))
    return received(call, await link.call(method, *arguments))


async def answered(servable: Servable, inputs: Tensors, call: Call) -> Answer:
    """Outputs that were not asked for stay behind."""
    outputs: Tensors = await servable.infer(with_defaults(servable.description, inputs, call), call)
    if call.outputs and servable.description.signature(call.signature).typed:
        outputs = {name: array for name, array in outputs.items() if name in call.outputs}
    return answer(call, outputs)


def outgoing(call: Call) -> Call:
    """Without what only makes sense in the caller's process."""
    return replace(call, out=None, blocking=False) if call.out or call.blocking else call


def given(description: Description, inputs: Tensors, call: Call) -> Tensors:
    """Defaults stay behind: the other process has its own, and a runtime may know them by identity."""
    if call.task is not TENSORS:
        return inputs
    specs = description.signature(call.signature).inputs
    return {
        name: array for name, array in inputs.items() if name not in specs or array is not specs[name].default
    }


def with_defaults(description: Description, inputs: Tensors, call: Call) -> Tensors:
    if call.task is not TENSORS:
        return inputs
    specs = description.signature(call.signature).inputs
    return {name: spec.default for name, spec in specs.items() if spec.default is not None} | inputs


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
