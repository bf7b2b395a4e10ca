"""Models, libraries and Python functions wired into a graph that is called like one model."""

from contextlib import ExitStack

from tensorgate.config.pipelines import PipelineSpec
from tensorgate.errors import ConfigError
from tensorgate.metrics.stats import Stats
from tensorgate.pipelines.nodes import open_node
from tensorgate.pipelines.pipeline import Pipeline
from tensorgate.pipelines.wiring import check_names, mistake, wire
from tensorgate.scheduling.workers import Workers
from tensorgate.servable import Leaser, Servable


def build(spec: PipelineSpec, stats: Stats, workers: Workers, lease: Leaser) -> Servable:
    check_names(spec.entry)
    with ExitStack() as resources:
        nodes = {}
        for entry in spec.entry.nodes:
            try:
                nodes[entry.name] = node = open_node(entry, spec, workers, lease)
            except ConfigError as error:
                raise mistake(spec.name, entry.name, str(error)) from None
            resources.callback(node.close)
        plan = wire(spec.entry, {name: node.description.signature() for name, node in nodes.items()})
        return Pipeline(spec, plan, nodes, resources.pop_all())
