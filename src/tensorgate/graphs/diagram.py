"""A graph's nodes and connections, as boxes and arrows."""

from tensorgate.core.servable import Arrow, Box, Diagram
from tensorgate.graphs.wiring import Wiring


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
