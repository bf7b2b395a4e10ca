"""Models, libraries and Python functions wired into a graph that is called like one model."""

import logging
from contextlib import ExitStack

from tensorgate.config.pipelines import NodeEntry, PipelineSpec
from tensorgate.core.scheduling.threads import ThreadPool
from tensorgate.core.servable import Leaser, Servable, Signature
from tensorgate.errors import ConfigError
from tensorgate.pipelines.code import PipelineCode
from tensorgate.pipelines.nodes import open_node
from tensorgate.pipelines.pipeline import Pipeline
from tensorgate.pipelines.wiring import node_error, wire

log = logging.getLogger(__name__)


def build(spec: PipelineSpec, pool: ThreadPool, lease: Leaser, code: Servable | None = None) -> Servable:
    """`code` stands for a `PipelineCode` in another process, and is taken over."""
    code = code or PipelineCode(spec, pool)
    with ExitStack() as on_failure:
        on_failure.callback(code.close)
        nodes = {}
        for entry in spec.entry.nodes:
            try:
                nodes[entry.name] = open_node(entry, spec, code, lease)
            except ConfigError as error:
                raise node_error(spec.name, entry.name, str(error)) from None
        signatures = {name: node.description.signature() for name, node in nodes.items()}
        if spec.is_ensemble:
            from tensorgate.pipelines.ensembles import wire_ensemble

            topology = wire_ensemble(spec, {name: node.description for name, node in nodes.items()})
        else:
            topology = wire(spec.entry, signatures)
        for entry in spec.entry.nodes:
            _warn_of_idle_aliases(spec.name, entry, signatures[entry.name])
        pipeline = Pipeline(spec, topology, nodes, code)
        on_failure.pop_all()
    return pipeline


def _warn_of_idle_aliases(pipeline: str, node: NodeEntry, signature: Signature) -> None:
    """No link reads these, or the wiring would have failed. OVMS loads such a pipeline, so this does too."""
    for output in node.outputs:
        if output.data_item not in signature.outputs:
            what = f"alias {output.alias!r} stands for output {output.data_item!r}, which does not exist"
            log.warning("%s", node_error(pipeline, node.name, what))
