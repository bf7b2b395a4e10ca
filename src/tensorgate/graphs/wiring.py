"""A graph's nodes and connections, checked and put in the order in which packets flow."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from typing import Any

from tensorgate.core.servable import Arrow, Box, Diagram
from tensorgate.errors import ConfigError

DEFAULT_QUEUE = 100


def tag_of(port: str) -> str:
    """A port is `TAG` or `TAG:1`; untagged ones are the empty string, `:1` and so on."""
    return port.partition(":")[0]


@dataclass(frozen=True, slots=True)
class Node:
    """One `node` of a graph. Its four mappings lead from a port to the name of a stream or side packet."""

    name: str
    calculator: str = ""
    inputs: Mapping[str, str] = field(default_factory=dict)
    outputs: Mapping[str, str] = field(default_factory=dict)
    side_inputs: Mapping[str, str] = field(default_factory=dict)
    side_outputs: Mapping[str, str] = field(default_factory=dict)
    options: Any = None
    """An instance of its calculator's `Options`."""
    back_edges: frozenset[str] = frozenset()
    sync_sets: tuple[tuple[str, ...], ...] = ()
    """Inputs that are matched only with each other. Those not listed form one more set."""
    immediate: bool = False
    """It takes each packet as it comes, and waits for no other input."""

    def groups(self) -> list[tuple[str, ...]]:
        """The sets of inputs that fire together."""
        listed = [tuple(sorted(self.back_edges))] if self.immediate else list(self.sync_sets)
        taken = {port for group in listed for port in group}
        return [group for group in (*listed, tuple(p for p in self.inputs if p not in taken)) if group]


@dataclass(frozen=True, slots=True)
class Wiring:
    """A checked graph, in which every stream has one producer and no cycle is unmarked."""

    inputs: Mapping[str, str]
    """From each public stream's name to its tag, like `outputs`."""
    outputs: Mapping[str, str]
    nodes: Sequence[Node]
    """Each comes after those that feed it, back edges aside."""
    max_queue: int | None = DEFAULT_QUEUE


def wire(
    inputs: Mapping[str, str], outputs: Mapping[str, str], nodes: Sequence[Node], max_queue: int | None
) -> Wiring:
    if not inputs or not outputs:
        raise ConfigError("a graph needs at least one input_stream and one output_stream")
    streams = _producers("stream", nodes, (node.outputs for node in nodes), inputs)
    side_packets = _producers("side packet", nodes, (node.side_outputs for node in nodes), ())
    for name in outputs:
        if name not in streams:
            raise ConfigError(f"nothing produces the graph's output stream {name!r}")
    order: TopologicalSorter[int] = TopologicalSorter()
    for index, node in enumerate(nodes):
        _check_inputs(node, streams)
        before = [streams[name] for port, name in node.inputs.items() if port not in node.back_edges]
        before += [side_packets.get(name) for name in node.side_inputs.values()]
        order.add(index, *(other for other in before if other is not None))
    try:
        return Wiring(inputs, outputs, [nodes[index] for index in order.static_order()], max_queue)
    except CycleError as error:
        cycle = " -> ".join(repr(nodes[index].name) for index in error.args[1])
        raise ConfigError(
            f"nodes {cycle} form a cycle; mark the input that closes it with "
            "input_stream_info { tag_index: ... back_edge: true }"
        ) from None


def diagram(wiring: Wiring) -> Diagram:
    nodes = list(enumerate(wiring.nodes, 1))
    streams = dict.fromkeys(wiring.inputs, 0)
    streams |= {name: at for at, node in nodes for name in node.outputs.values()}
    side_packets = {name: at for at, node in nodes for name in node.side_outputs.values()}
    boxes, arrows = [Box("request")], []
    for at, node in nodes:
        remarks = () if node.name.startswith(node.calculator) else (node.calculator,)
        boxes.append(Box(node.name, remarks, getattr(node.options, "servable_name", None)))
        arrows += [Arrow(streams[name], at, name) for name in node.inputs.values()]
        made_here = [name for name in node.side_inputs.values() if name in side_packets]
        arrows += [Arrow(side_packets[name], at, name, "side") for name in made_here]
    arrows += [Arrow(streams[name], len(boxes), name) for name in wiring.outputs]
    return Diagram((*boxes, Box("response")), tuple(arrows))


def _producers(
    kind: str, nodes: Sequence[Node], made: Iterable[Mapping[str, str]], public: Iterable[str]
) -> dict[str, int | None]:
    producers: dict[str, int | None] = dict.fromkeys(public)
    for index, ports in enumerate(made):
        for name in ports.values():
            if name in producers:
                first = producers[name]
                other = "the client" if first is None else f"node {nodes[first].name!r}"
                raise ConfigError(
                    f"{kind} {name!r} comes from both {other} and node {nodes[index].name!r}; rename one"
                )
            producers[name] = index
    return producers


def _check_inputs(node: Node, streams: Mapping[str, object]) -> None:
    for name in node.inputs.values():
        if name not in streams:
            raise ConfigError(f"node {node.name!r} reads stream {name!r}, which nothing produces")
    synced = [port for group in node.sync_sets for port in group]
    for port in (*node.back_edges, *synced):
        if port not in node.inputs:
            raise ConfigError(
                f"node {node.name!r} has tag_index {port!r}, and its inputs are {list(node.inputs)}"
            )
    if len(set(synced)) != len(synced):
        raise ConfigError(f"node {node.name!r} lists an input in two sync sets; keep it in one")
