"""From the text of a graph.pbtxt to its wiring."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from tensorgate.config import pbtxt
from tensorgate.config.files import prefixed
from tensorgate.core.protos import Schema
from tensorgate.errors import ConfigError, brief
from tensorgate.graphs import calculators, options
from tensorgate.graphs.calculator import Calculator
from tensorgate.graphs.wiring import DEFAULT_QUEUE, Node, Wiring, tag_of, wire

log = logging.getLogger(__name__)

_FIRST_IGNORED_FIELD = 100
_UNSUPPORTED = {
    "packet_factory": "make the side packet in a calculator",
    "packet_generator": "make the side packet in a calculator",
    "status_handler": "remove it",
    "option_value": "write the value in the node's options",
}
_HANDLERS = ("DefaultInputStreamHandler", "SyncSetInputStreamHandler", "ImmediateInputStreamHandler")

# Comments and other strings are matched too, so that nothing inside them counts.
_CALCULATOR = re.compile(
    r"""#.*|\bcalculator\s*:\s*["'](\w*)["']|"(?:\\.|[^"\\\n])*"?|'(?:\\.|[^'\\\n])*'?"""
)
_CONNECTION = re.compile(
    r"(?:(?P<tag>[A-Z_][A-Z0-9_]*):(?:(?P<index>[0-9]{1,4}):)?)?(?P<name>[a-z_][a-z0-9_]*)"
)


def read(text: bytes, file: str) -> tuple[Wiring, Mapping[str, type[Calculator]]]:
    """The graph, and the calculators that it names."""
    # These are found first, since their options are part of the schema.
    names = dict.fromkeys(filter(None, _CALCULATOR.findall(pbtxt.decode(text, file))))
    kinds = {name: calculators.find(name) for name in names}
    schema = Schema("graph")
    schema.pool.Add(options.describe({kind.Options for kind in kinds.values() if kind.Options}))
    graph = pbtxt.parse(schema.CalculatorGraphConfig, text, file, _UNSUPPORTED)

    fields = (field for message in (graph, *graph.node) for field, _ in message.ListFields())
    if ignored := sorted({field.name for field in fields if field.number >= _FIRST_IGNORED_FIELD}):
        log.warning("%r: these fields have no effect here: %s", file, ", ".join(ignored))
    if graph.max_queue_size < -1:
        raise ConfigError(f"max_queue_size is {graph.max_queue_size}; expected a count, or -1 for no limit")
    uses = Counter(node.calculator for node in graph.node)
    nodes = []
    for number, node in enumerate(graph.node, 1):
        name = node.name or (node.calculator + f" (node {number})" * (uses[node.calculator] > 1))
        if node.calculator not in kinds:
            raise ConfigError(f"node {number} has calculator {brief(node.calculator)}; expected a name")
        with prefixed(f"node {name!r}"):
            nodes.append(_node(name, node, kinds[node.calculator], graph, schema))
    limit = None if graph.max_queue_size == -1 else graph.max_queue_size or DEFAULT_QUEUE
    return wire(_public(graph.input_stream), _public(graph.output_stream), nodes, limit), kinds


def _node(name: str, node: Any, kind: type[Calculator], graph: Any, schema: Schema) -> Node:
    handler = (node if node.HasField("input_stream_handler") else graph).input_stream_handler
    if (policy := handler.input_stream_handler) not in _HANDLERS:
        raise ConfigError(f"there is no input_stream_handler {brief(policy)}; expected one of {_HANDLERS}")
    extension = schema.pool.FindExtensionByName("mediapipe.SyncSetInputStreamHandlerOptions.ext")
    sets = handler.options.Extensions[extension].sync_set if policy == "SyncSetInputStreamHandler" else ()
    return Node(
        name,
        node.calculator,
        _ports(node.input_stream),
        _ports(node.output_stream),
        _ports(node.input_side_packet),
        _ports(node.output_side_packet),
        options.read(kind.Options, node) if kind.Options else None,
        frozenset(info.tag_index.removesuffix(":0") for info in node.input_stream_info if info.back_edge),
        tuple(tuple(port.removesuffix(":0") for port in each.tag_index) for each in sets),
        immediate=policy == "ImmediateInputStreamHandler",
    )


def _ports(connections: Iterable[str]) -> dict[str, str]:
    ports: dict[str, str] = {}
    untagged = 0
    for connection in connections:
        if not (match := _CONNECTION.fullmatch(connection)):
            raise ConfigError(
                f"{brief(connection)} is not a connection; expected name, TAG:name or TAG:1:name, "
                "with the tag in upper case and the name in lower case"
            )
        tag, index = match["tag"] or "", int(match["index"] or 0)
        if not tag:
            index, untagged = untagged, untagged + 1
        if (port := f"{tag}:{index}" if index else tag) in ports:
            raise ConfigError(f"tag {port!r} is used twice; give {connection!r} another, such as {tag}2")
        ports[port] = match["name"]
    return ports


def _public(connections: Iterable[str]) -> dict[str, str]:
    tags: dict[str, str] = {}
    for connection in connections:
        [(port, name)] = _ports([connection]).items()
        if name in tags:
            raise ConfigError(f"the graph lists stream {name!r} twice")
        tags[name] = tag_of(port)
    return tags
