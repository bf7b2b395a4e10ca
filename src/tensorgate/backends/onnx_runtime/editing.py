"""The two edits that an exported scikit-learn or LightGBM graph needs before it can be served."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tensorgate.core.protos import schema
from tensorgate.core.protos.onnx_outline import outline

_FLOAT_TENSOR, _STRING_ATTRIBUTE = 1, 3
_OWN_CASE_RULES = (b"C", b"POSIX", b"az", b"crh", b"ku", b"tr", b"tt")
"""The locales that change case unlike C.UTF-8: those of plain ASCII, and those with a dotless i."""


class Edited(NamedTuple):
    model: Any
    """The graph, for reading, or None if the file is not ONNX."""
    source: Path | bytes
    """What to open a session on."""
    classes: dict[str, tuple[str, ...]]
    """The class of each column, for the outputs that were maps."""


def read(file: Path) -> Edited:
    """Only a file that needs an edit is parsed with its weights."""
    model = outline(file)
    if not model or not any(node.op_type in ("ZipMap", "StringNormalizer") for node in _nodes(model)):
        # The binding takes only a path that is valid UTF-8.
        return Edited(model, file if str(file).isprintable() else file.read_bytes(), {})
    model = schema("onnx").Model.FromString(file.read_bytes())  # which keeps the fields that it does not know
    for node in _nodes(model):
        if node.op_type == "StringNormalizer":
            _use_builtin_locale(node)
    classes = _unzip_maps(model.graph)
    return Edited(model, model.SerializeToString(), classes)


def _nodes(model: Any) -> Iterator[Any]:
    bodies = [model.graph, *model.functions]
    for body in bodies:  # grows as subgraphs are found
        for node in body.node:
            bodies += [attribute.g for attribute in node.attribute if attribute.HasField("g")]
            yield node


def _use_builtin_locale(node: Any) -> None:
    """The operator's default is en_US.UTF-8, which slim images lack. C.UTF-8 is part of the C library."""
    locale = next((each for each in node.attribute if each.name == "locale"), None)
    locale = locale or node.attribute.add(name="locale", type=_STRING_ATTRIBUTE)
    if locale.s.partition(b"_")[0] not in _OWN_CASE_RULES:
        locale.s = b"C.UTF-8"


def _unzip_maps(graph: Any) -> dict[str, tuple[str, ...]]:
    """Make each output that ZipMap turns into maps give the scores that went into it."""
    producers = {name: node for node in graph.node for name in node.output}
    classes = {}
    for port in graph.output:
        last = node = producers.pop(port.name, None)
        while node and node.op_type == "Identity" and node.input:
            node = producers.pop(node.input[0], None)
        if not (last and node and node.op_type == "ZipMap"):
            continue
        classes[port.name] = labels = tuple(
            label
            for attribute in node.attribute
            for label in (*map(str, attribute.ints), *(s.decode(errors="replace") for s in attribute.strings))
        )
        last.CopyFrom(type(last)(op_type="Identity", name=last.name, input=node.input, output=[port.name]))
        tensor = {"elem_type": _FLOAT_TENSOR, "shape": {"dim": [{}, {"dim_value": len(labels)}]}}
        for each in (port, *(known for known in graph.value_info if known.name == port.name)):
            each.type.CopyFrom(type(each.type)(tensor_type=tensor))
    return classes
