"""Points OpenVINO GenAI at the layers of FLUX.2 Klein's text encoder that Diffusers reads."""

import re
from pathlib import Path

_GRAPH = "openvino_model.xml"


def link_text_encoder(source: Path, copy: Path) -> None:
    """optimum-intel may call the first hidden state `last_hidden_state`, and number the rest one too low."""
    copy.mkdir()
    for file in source.iterdir():
        if file.name == _GRAPH and _is_misnumbered(file):
            graph = re.sub(
                rb"(?<=hidden_states\.)\d+", lambda old: b"%d" % (int(old[0]) + 1), file.read_bytes()
            )
            (copy / _GRAPH).write_bytes(graph)
        else:
            (copy / file.name).symlink_to(file.absolute())


def _is_misnumbered(graph: Path) -> bool:
    """Whether the state that it calls the last is computed before an early one."""
    import openvino as ov  # not at the top, as every server imports this to detect its models

    model = ov.Core().read_model(graph)
    order = [each.get_name() for each in model.get_ordered_ops()]
    places = {
        name: order.index(output.get_node().input_value(0).get_node().get_name())
        for output in model.outputs
        for name in output.get_names()
    }
    return places.get("last_hidden_state", len(order)) < places.get("hidden_states.1", 0)
