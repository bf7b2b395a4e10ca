"""Runners that make one run of a list of requests, where plain concatenation would not do."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tensorgate.config.triton.completion import model_side
from tensorgate.config.triton.model_config import Config, batch_inputs, dtype_of, idle_inputs, keeps_rows
from tensorgate.core.scheduling import rows
from tensorgate.core.scheduling.slots import StartedSlots, in_rows
from tensorgate.core.servable import DEFAULT_SIGNATURE, Call, Runner, RunnerWrapper
from tensorgate.core.tensors import Array, Tensors
from tensorgate.errors import ConfigError, Internal, brief

Request = tuple[Tensors, Call]


class Joined(RunnerWrapper):
    """Runs a batch as Triton's backends do. Ragged inputs are joined flat, and batch inputs tell them apart.

    Its signature is the config's, which is that of one request.
    """

    def __init__(self, runner: Runner, config: Config) -> None:
        super().__init__(runner)
        self._config = config
        self._ragged = {each.name for each in config.input if each.allow_ragged_batch}
        self._scattered = {
            name: each.source_input[0] for each in config.batch_output for name in each.target_name
        }
        self.takes_lists = max(1, config.max_batch_size) if config.WhichOneof("scheduling_choice") else 1
        own, signature = runner.description.main_signature, model_side(config)
        for side, names, known in (
            ("input", [*signature.inputs, *batch_inputs(config)], own.inputs),
            ("output", signature.outputs, own.outputs),
        ):
            if unknown := [name for name in names if name not in known]:
                raise ConfigError(f"the model has no {side} {brief(unknown[0])}; it has {list(known)}")
        self._outputs = tuple(signature.outputs)
        self.description = replace(runner.description, signatures={DEFAULT_SIGNATURE: signature}, native={})

    def run(self, request: Tensors, call: Call, /) -> Tensors:
        return self._together([request], call)[0]

    def run_each(self, requests: Sequence[Request], /) -> Iterable[Any]:
        if self.takes_lists == 1:
            return super().run_each(requests)
        first = requests[0][1]
        try:
            return self._together([inputs for inputs, _ in requests], Call(outputs=first.outputs))
        except Exception as error:
            # A model that keeps state by row must not see a step twice, nor in another row.
            return [error] * len(requests) if first.sequence else super().run_each(requests)

    def _together(self, requests: list[Tensors], call: Call) -> list[Tensors]:
        batched = self._config.max_batch_size > 0
        inputs = {
            name: np.concatenate(
                [each[name].ravel() if name in self._ragged else each[name] for each in requests]
            )
            if batched or name in self._ragged
            else array
            for name, array in requests[0].items()
        }
        for each in self._config.batch_input:
            shapes = [request[each.source_input[0]].shape for request in requests]
            inputs |= dict.fromkeys(each.target_name, _batch_input(each, shapes, batched))
        outputs = self._runner.run(inputs, replace(call, outputs=call.outputs or self._outputs, out=None))
        whole = {name: array for name, array in outputs.items() if name not in self._scattered}
        answers = rows.part(whole, [rows.row_count(each) or 0 for each in requests]) if batched else [whole]
        for name, source in self._scattered.items():
            if name in outputs:
                parts = _scatter(name, outputs[name], [each[source] for each in requests])
                for answer, part in zip(answers, parts, strict=True):
                    answer[name] = part
        return answers


def _batch_input(described: Config, shapes: list[tuple[int, ...]], batched: bool) -> Array:
    """Element counts are for each request, and item shapes for each row."""
    counts, dtype = np.array([np.prod(shape) for shape in shapes]), dtype_of(described, "a batch_input")
    match described.kind:
        case described.BATCH_ELEMENT_COUNT:
            return counts.astype(dtype)
        case described.BATCH_ACCUMULATED_ELEMENT_COUNT:
            return counts.cumsum().astype(dtype)
        case described.BATCH_ACCUMULATED_ELEMENT_COUNT_WITH_ZERO:
            return np.array([0, *counts.cumsum()], dtype)
        case described.BATCH_MAX_ELEMENT_COUNT_AS_SHAPE:
            return np.zeros(counts.max(), dtype)
    items = np.array([shape[1:] for shape in shapes for _ in range(shape[0])] if batched else shapes, dtype)
    return items.ravel() if described.kind == described.BATCH_ITEM_SHAPE_FLATTEN else items


def _scatter(name: str, output: Array, sources: list[Array]) -> Iterator[Array]:
    flat, start = output.ravel(), 0
    if flat.size != (expected := sum(source.size for source in sources)):
        raise Internal(f"batch output {name!r} has {flat.size} elements; its source input has {expected}")
    for source in sources:
        yield flat[start : (start := start + source.size)].reshape(source.shape)


class Slotted(RunnerWrapper):
    """For a model that may remember its sequences, and know each by its row if the config keeps rows."""

    def __init__(self, runner: Runner, config: Config) -> None:
        super().__init__(runner)
        self.takes_lists, self.slots = runner.takes_lists, 1
        self._config = config
        self._started = StartedSlots()

    def run(self, request: Tensors, call: Call, /) -> Any:
        (outcome,) = self.run_each([(request, call)])
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def run_each(self, requests: Sequence[Request], /) -> Iterable[Any]:
        outcomes: list[Any] = [self._started.refusal(call.sequence) for _, call in requests]
        by_row = keeps_rows(self._config)
        steps = [
            (n, call.sequence if by_row else None) for n, (_, call) in enumerate(requests) if not outcomes[n]
        ]
        for numbers in in_rows(steps):
            like, call = next(requests[number] for number in numbers if number is not None)
            padded = [(idle_inputs(self._config, like), call) if n is None else requests[n] for n in numbers]
            for number, outcome in zip(numbers, self._runner.run_each(padded), strict=True):
                if number is not None:
                    outcomes[number] = outcome
        return outcomes
