"""Wires a Triton ensemble as a pipeline."""

from collections.abc import Mapping
from dataclasses import replace

from tensorgate.config.pipelines import PipelineSpec
from tensorgate.config.triton.completion import has_free_rows, model_side
from tensorgate.config.triton.model_config import NATIVE, ModelConfig, stated_config
from tensorgate.core.servable import Description, Signature
from tensorgate.core.tensors import TensorSpec, common_spec
from tensorgate.pipelines.topology import REQUEST, RESPONSE, Feed, Topology
from tensorgate.pipelines.wiring import Link, TopologyBuilder


def wire_ensemble(spec: PipelineSpec, members: Mapping[str, Description]) -> Topology:
    return _EnsembleBuilder(spec, members).topology()


class _EnsembleBuilder(TopologyBuilder):
    """The request and the response are as the config declares them, whatever the steps could take."""

    def __init__(self, spec: PipelineSpec, members: Mapping[str, Description]) -> None:
        super().__init__(spec.entry, {name: each.signature() for name, each in members.items()})
        config = stated_config(spec)
        self._declared = declared = model_side(config)
        self._ends = {
            **self._signatures,
            REQUEST: Signature({}, declared.inputs),
            RESPONSE: Signature(declared.outputs, {}),
        }
        self._batched = {name: _is_batched(each) for name, each in members.items()}
        self._batched[REQUEST] = self._batched[RESPONSE] = config.max_batch_size > 0
        self._streaming = {name for name, each in members.items() if each.streams}

    def topology(self) -> Topology:
        topology = super().topology()
        behind: dict[str, frozenset[str]] = {REQUEST: frozenset()}
        for step in topology.steps:
            earlier = frozenset().union(*(behind[feed.node] for feed in step.feeds))
            behind[step.name] = earlier | (self._streaming & {step.name})
        chain = sorted(self._streaming, key=lambda name: len(behind[name]))
        for number, name in enumerate(chain):
            if len(behind[name]) != number + 1:
                raise self._error(
                    name,
                    f"it is decoupled, and so is {chain[number - 1]!r} beside it; give each its own ensemble",
                )
        steps = tuple(replace(step, streams_before=len(behind[step.name])) for step in topology.steps)
        return replace(topology, signature=self._declared, steps=steps, streaming=frozenset(chain))

    def _request_shards(self, order: list[str]) -> dict[str, TensorSpec]:
        return dict(self._declared.inputs)

    def _feeds(self, name: str, request: Mapping[str, TensorSpec]) -> tuple[Feed, ...]:
        return tuple(self._feed(name, link) for link in self._links[name])

    def _feed(self, name: str, link: Link) -> Feed:
        """Between a model that batches and one that does not, a batch of one may be added or dropped."""
        given, target = self._ends[link.node].outputs[link.output], self._ends[name]
        if target.table or not (taken := target.input(link.name)):  # a table converts what it gets
            return Feed(link.name, link.node, link.output, (), given)
        change = self._batched[name] - self._batched[link.node]
        changed = given
        if change and given.shape is not None:
            changed = replace(given, shape=(1, *given.shape) if change > 0 else given.shape[1:])
        if not (common_spec(given, taken) or common_spec(changed, taken)):
            what = "output" if name == RESPONSE else "input"
            raise self._error(name, f"{what} {link} is {taken}, but gets {given}")
        return Feed(link.name, link.node, link.output, (), taken, 0 if taken.shape is None else change)


def _is_batched(description: Description) -> bool:
    """Whether Triton would give the model a `max_batch_size`."""
    if (config := description.native.get(NATIVE)) is not None:
        return bool(ModelConfig.FromString(config).max_batch_size)
    signature = description.signature()
    ranks = [(signature.outputs.get(name), rank) for name, rank in description.output_ranks.items()]
    if known := [len(tensor.shape) > rank for tensor, rank in ranks if tensor and tensor.shape]:
        return any(known)
    return has_free_rows(signature)
