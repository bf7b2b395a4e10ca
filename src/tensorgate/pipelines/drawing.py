"""A pipeline's graph and shapes, as a diagram, as text and as a Mermaid flowchart."""

import re
from collections.abc import Iterator, Mapping

from tensorgate.core.servable import Arrow, Box, Diagram
from tensorgate.pipelines.nodes import PipelineNode
from tensorgate.pipelines.topology import REQUEST, RESPONSE, Feed, Topology


def diagram(topology: Topology, nodes: Mapping[str, PipelineNode]) -> Diagram:
    boxes = list(_boxes(topology, nodes))
    at = {name: number for number, (name, _, _) in enumerate(boxes)}
    return Diagram(
        tuple(
            Box(name, tuple(said), nodes[name].model if name in nodes else None) for name, said, _ in boxes
        ),
        tuple(
            Arrow(at[feed.node], at[name], f"{feed.name} {feed.spec}", "gathers" if feed.gathers else "plain")
            for name, _, feeds in boxes
            for feed in feeds
        ),
    )


def as_text(title: str, topology: Topology, nodes: Mapping[str, PipelineNode]) -> str:
    lines = [f"pipeline {title}"]
    for name, remarks, feeds in _boxes(topology, nodes):
        lines.append(f"  {name}" + (f": {', '.join(remarks)}" if remarks else ""))
        if name == REQUEST:
            lines += [f"    {key} {spec}" for key, spec in topology.signature.inputs.items()]
        lines += [f"    {feed.name} {feed.spec} <- {feed.node}.{feed.output}" for feed in feeds]
    return "\n".join(lines)


def as_mermaid(title: str, topology: Topology, nodes: Mapping[str, PipelineNode]) -> str:
    """Thick arrows gather."""
    boxes = list(_boxes(topology, nodes))
    ids = {name: f"n{number}" for number, (name, _, _) in enumerate(boxes)}
    lines = ["flowchart TD", f"  subgraph pipeline [{_label(title)}]"]
    for name, remarks, _ in boxes:
        label = _label(name, *remarks)
        lines.append(
            f"    {ids[name]}([{label}])" if name in (REQUEST, RESPONSE) else f"    {ids[name]}[{label}]"
        )
    for name, _, feeds in boxes:
        for feed in feeds:
            arrow = "==>" if feed.gathers else "-->"
            lines.append(f"    {ids[feed.node]} {arrow}|{_label(feed.name, str(feed.spec))}| {ids[name]}")
    return "\n".join([*lines, "  end"])


def _boxes(
    topology: Topology, nodes: Mapping[str, PipelineNode]
) -> Iterator[tuple[str, list[str], tuple[Feed, ...]]]:
    def remarks(name: str, feeds: tuple[Feed, ...]) -> Iterator[str]:
        if gathers := max((feed.gathers for feed in feeds), default=()):
            yield f"gathers {' and '.join(gathers)}"
        if (count := topology.splits.get(name)) is not None:
            yield f"splits into {count if isinstance(count, int) else 'any number'}"

    yield REQUEST, list(remarks(REQUEST, ())), ()
    for step in topology.steps:
        runs = [f"for each shard of {' and '.join(step.level)}"] if step.level else []
        yield step.name, [nodes[step.name].label, *runs, *remarks(step.name, step.feeds)], step.feeds
    yield RESPONSE, list(remarks(RESPONSE, topology.outputs)), topology.outputs


def _label(*lines: str) -> str:
    """Anything that Mermaid could take for syntax, Markdown or HTML becomes a character code."""
    escaped = (re.sub(r"[^\w ,.\[\]-]", lambda found: f"#{ord(found[0])};", line) for line in lines)
    return f'"{"<br>".join(escaped)}"'
