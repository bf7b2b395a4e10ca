"""What a model takes and gives, from which the page makes its signature table and its forms."""

import csv
import io
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

from tensorgate.config.graphs import GraphSpec
from tensorgate.core.servable import Description, Signature
from tensorgate.core.tables import Column, Table
from tensorgate.core.tasks import Task
from tensorgate.core.tasks.prediction import PREDICT
from tensorgate.core.tensors import BYTES, DTYPE_NAMES, TensorSpec, format_shape
from tensorgate.engine import ServerCore
from tensorgate.errors import encodable
from tensorgate.protocols.console.documents import Document
from tensorgate.protocols.examples import example_request, example_shape
from tensorgate.repository.catalog import Loaded

_TAGGED_STREAM = re.compile(r"""["'](HTTP_REQUEST_PAYLOAD|IMAGE)\w*:(?:\d+:)?(\w+)["']""")


def versions(engine: ServerCore, name: str) -> Document:
    """What each serving version says about itself. Reading that takes no lease, so it loads nothing."""
    serving = engine.catalog.entry(name).serving
    return {"versions": {str(version): _described(name, loaded) for version, loaded in serving.items()}}


def _described(name: str, loaded: Loaded) -> Document:
    description, spec = loaded.servable.description, loaded.copy.recipe.spec
    diagram, table = description.diagram, description.main_signature.table
    graph = spec.text.decode(errors="replace") if isinstance(spec, GraphSpec) else ""
    tags = {stream: tag for tag, stream in _TAGGED_STREAM.findall(graph)}
    return {
        "platform": description.platform,
        "tasks": [_task(name, description, task) for task in description.tasks],
        "chats": description.info.get("chat") != "no",
        "sees_pictures": description.info.get("pictures") == "yes",
        "edits_pictures": "inpainting" in description.info.get("modes", ""),
        "voices": list(description.info.get("voices", ())),
        "stateful": description.stateful,
        "reads_sequences": description.reads_sequences,
        "streams": description.streams or description.sessions,
        "prefers_json": bool(description.schemas) or not description.main_signature.typed,
        "table": table and {"csv": _example_csv(table)},
        "notes": {topic: encodable(note) for topic, note in loaded.servable.notes().items()},
        "signatures": {
            key: _signature(signature, description, tags) for key, signature in description.signatures.items()
        },
        "diagram": diagram
        and {
            "boxes": [box._asdict() for box in diagram.boxes],
            "arrows": [arrow._asdict() for arrow in diagram.arrows],
        },
    }


def _task(model: str, description: Description, task: Task[Any, Any]) -> Document:
    """A task whose JSON only the model knows has an example."""
    is_own = task.route is None or task == PREDICT
    return {
        "name": task.name,
        "route": task.url_path(quote(model, "")),
        "own": task.route is None,
        "example": example_request(description, task) if is_own else None,
    }


def _signature(signature: Signature, description: Description, tags: Mapping[str, str]) -> Document:
    return {
        "inputs": [
            _tensor(name, spec, signature.typed) | {"tag": tags.get(name)}
            for name, spec in signature.inputs.items()
        ],
        "outputs": [
            _tensor(name, spec, signature.typed) | {"labels": _labels(name, spec, description)}
            for name, spec in signature.outputs.items()
        ],
    }


def _tensor(name: str, spec: TensorSpec, typed: bool) -> Document:
    return {
        "name": name,
        "datatype": DTYPE_NAMES.get(spec.dtype) if typed else None,
        "shape": format_shape(spec.shape) if typed else None,
        "dims": spec.dims if typed and spec.shape is not None else None,
        "layout": spec.layout,
        "example": example_shape(spec) if typed else [1],
        "optional": spec.optional or spec.default is not None,
    }


def _labels(output: str, spec: TensorSpec, description: Description) -> list[str] | None:
    """OpenVINO's tools leave one list for the whole model in its metadata, with spaces between the names."""
    if own := description.class_labels.get(output):
        return list(own)
    labels = description.info.get("labels")
    names = labels.split() if isinstance(labels, str) else []
    return names if names and len(names) in spec.dims else None


def _example_csv(table: Table) -> str:
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    if table.named:
        writer.writerow(table.names)
    writer.writerow(map(_example_cell, table.columns))
    return text.getvalue()


def _example_cell(column: Column) -> Any:
    cell = column.known[0] if column.known else "text" if column.dtype == BYTES else 1
    return cell.decode(errors="replace") if isinstance(cell, bytes) else cell
