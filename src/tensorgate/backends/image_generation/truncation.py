"""Makes a tokenizer cut a long prompt as Diffusers does, before the token that ends it.

OpenVINO GenAI cuts that token off too, though CLIP sums up the whole prompt there.
"""

import shutil
from pathlib import Path
from xml.etree import ElementTree

_GRAPH, _WEIGHTS = "openvino_tokenizer.xml", "openvino_tokenizer.bin"


def copy_tokenizer(source: Path, copy: Path, tokens: int) -> None:
    """Make `copy` the tokenizer of `source`, but keeping only so many tokens of the text."""
    copy.mkdir()
    for file in filter(Path.is_file, source.iterdir()):
        shutil.copyfile(file, copy / file.name)
    if not (copy / _GRAPH).exists():
        return
    with (copy / _WEIGHTS).open("ab") as weights:
        weights.write(bytes(-weights.tell() % 4))
        offset = weights.tell()
        weights.write(tokens.to_bytes(4, "little"))
    graph = ElementTree.parse(copy / _GRAPH)
    for layer in graph.findall("layers/layer[@type='Truncate']"):
        for limit in _constants(graph.getroot(), layer, port=3):
            limit.set("offset", str(offset))
    graph.write(copy / _GRAPH)


def _constants(
    graph: ElementTree.Element, layer: ElementTree.Element, port: int
) -> list[ElementTree.Element]:
    """The data of those that may reach this input. A `Select` switches the limit on and off."""
    [edge] = graph.findall(f"edges/edge[@to-layer='{layer.get('id')}'][@to-port='{port}']")
    [source] = graph.findall(f"layers/layer[@id='{edge.get('from-layer')}']")
    if source.get("type") == "Select":
        return _constants(graph, source, 1) + _constants(graph, source, 2)
    return source.findall("data[@element_type='i32'][@size='4']")
