"""Undoes two mix-ups in OpenVINO GenAI's Stable Diffusion XL: of its prompts, and of width and height."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from tensorgate.errors import ConfigError

_GRAPH = "openvino_model.xml"
_ONE = (1).to_bytes(8, "little")


def crossed(prompts: Mapping[str, Any]) -> dict[str, Any]:
    """GenAI gives `prompt` to the second text encoder, and `prompt_2` to the first."""
    result = dict(prompts)
    for name in ("prompt", "negative_prompt"):
        if second := result.pop(f"{name}_2", None):
            result[name], result[f"{name}_2"] = second, prompts.get(name, "")
    return result


def link_unet(source: Path, copy: Path) -> None:
    """Make `copy` the UNet of `source`, but with its input `time_ids` reversed.

    GenAI fills that with (width, height, 0, 0, width, height), and the model has learnt the height first. The
    graph is edited as XML, since OpenVINO would write the gigabytes of weights again.
    """
    copy.mkdir()
    for file in source.iterdir():
        if file.name != _GRAPH:
            (copy / file.name).symlink_to(file.absolute())
    graph = ElementTree.parse(source / _GRAPH)
    layers, edges = graph.find("layers"), graph.find("edges")
    sizes = graph.find("layers/layer[@type='Parameter']/output/port[@names='time_ids']/../..")
    axis = _constant_one(graph.findall("layers/layer[@type='Const']"), (source / _GRAPH).with_suffix(".bin"))
    if layers is None or edges is None or sizes is None or axis is None:
        raise ConfigError(f"{str(source / _GRAPH)!r} is not a UNet of Stable Diffusion XL")
    new = str(1 + max(int(each.attrib["id"]) for each in layers))
    reverse = SubElement(layers, "layer", id=new, name="height_first", type="Reverse", version="opset1")
    SubElement(reverse, "data", mode="index")
    inputs = SubElement(reverse, "input")
    SubElement(SubElement(reverse, "output"), "port", id="2", precision="FP32")
    for edge in edges.findall(f"edge[@from-layer='{sizes.get('id')}']"):
        edge.attrib.update({"from-layer": new, "from-port": "2"})
    for port, layer in (("0", sizes), ("1", axis)):
        SubElement(inputs, "port", id=port)
        ends = {"from-layer": layer.attrib["id"], "from-port": "0", "to-layer": new, "to-port": port}
        SubElement(edges, "edge", ends)
    graph.write(copy / _GRAPH)


def _constant_one(constants: list[Element], weights: Path) -> Element | None:
    """The layer that holds `[1]`."""
    with weights.open("rb") as file:
        for layer in constants:
            if (data := layer.find("data[@element_type='i64'][@shape='1']")) is not None:
                file.seek(int(data.attrib["offset"]))
                if file.read(len(_ONE)) == _ONE:
                    return layer
    return None
