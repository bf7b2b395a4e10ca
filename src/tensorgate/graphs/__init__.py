"""Streaming graphs in MediaPipe's format. Packages that add calculators import what they need from here."""

from contextlib import ExitStack
from pathlib import Path

from tensorgate.config.graphs import GraphSpec
from tensorgate.core.metrics.stats import Stats
from tensorgate.core.scheduling.threads import ThreadPool
from tensorgate.core.servable import Leaser, Servable
from tensorgate.errors import ConfigError
from tensorgate.graphs import boundary, reading
from tensorgate.graphs.calculator import TENSOR, TENSORS, Calculator, Context, Host
from tensorgate.graphs.graph import Graph
from tensorgate.graphs.loaded import LoadedGraph
from tensorgate.graphs.pyovms import as_array
from tensorgate.graphs.wiring import Node, diagram

__all__ = ["TENSOR", "TENSORS", "Calculator", "Context", "Host", "Node", "as_array", "build"]

CLOSING_S = 10.0
"""How long unloading waits for nodes that are still at work for clients who have left."""


def build(spec: GraphSpec, path: Path | None, stats: Stats, pool: ThreadPool, lease: Leaser) -> Servable:
    wiring, kinds = reading.read(spec.text, spec.file)
    inputs = boundary.converters(wiring)
    host = Host(path or Path(spec.folder), lease)
    with ExitStack() as resources:
        calculators = []
        for node in wiring.nodes:
            try:
                calculators.append(kinds[node.calculator](node, host))
            except ConfigError as error:
                raise ConfigError(f"node {node.name!r}: {error}") from error
            resources.callback(calculators[-1].close)
        boundary.check_kinds(wiring, calculators)
        # Threads of its own, so that handlers that block cannot starve models or other graphs.
        threads = type(pool)(pool.budget)  # in an isolated graph, that class watches for hangs
        resources.callback(threads.close, CLOSING_S)
        loaded = LoadedGraph(spec.name, wiring, calculators, threads, spec.hang_s)
        return Graph(loaded, inputs, diagram(wiring), stats, resources.pop_all())
