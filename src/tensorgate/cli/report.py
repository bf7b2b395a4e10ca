"""What `serve` and `check` print about the servables."""

import json
import math
import shlex
from collections.abc import Mapping
from typing import get_args
from urllib.parse import quote

from tensorgate.cli import output
from tensorgate.config.generative import ImageTask
from tensorgate.config.server import Keys, ServerSettings
from tensorgate.core.servable import DEFAULT_SIGNATURE, Description
from tensorgate.core.tasks import TENSORS
from tensorgate.core.tensors import DTYPE_NAMES, TensorSpec
from tensorgate.engine import ServerCore
from tensorgate.server.lifecycle import Bound

_MAX_ROWS_AT_START = 50
_MAX_EXAMPLE_VALUES = 64
_EXAMPLE_BY_TASK: dict[str, dict[str, object]] = {
    "text_generation": {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 50},
    "embeddings": {"input": "Hello"},
    "rerank": {"query": "cats", "documents": ["a dog", "a cat"]},
}
_PREDICTION_BY_PLATFORM: dict[str, dict[str, object]] = {
    "text_classification": {"inputs": "What a fine day"},
    "token_classification": {"inputs": "It rains in Paris", "parameters": {"aggregation_strategy": "simple"}},
    "question_answering": {"inputs": {"question": "Where does it rain?", "context": "It rains in Paris."}},
    "zero_shot_classification": {"inputs": "It rains", "parameters": {"candidate_labels": "weather, sport"}},
}


def announce(engine: ServerCore, settings: ServerSettings, bound: Bound) -> None:
    """Print what is served and where. The line that begins with "Ready on" comes last."""
    if not output.is_json():
        print_servables(engine, complete=False)
    scheme = "https" if settings.http and settings.http.tls else "http"
    places = [f"{scheme}://{address}" for address in bound.http] + [
        f"grpc://{address}" for address in bound.grpc
    ]
    if bound.http and not output.is_json():
        url = places[0].replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:")
        print(f"\nTry: {_curl_line(engine, url, settings.keys)}\n")
        if settings.console:
            print(f"Console: {url}/ui")
    for address in bound.metrics:
        output.tell(f"Metrics: http://{address}{settings.metrics.path}")
    output.tell(f"Ready on {' and '.join(places)}")


def print_servables(engine: ServerCore, complete: bool) -> None:
    rows = []
    versions = [
        (name, version, loaded.servable)
        for name, entry in sorted(engine.catalog.entries.items())
        for version, loaded in sorted(entry.serving.items())
    ]
    for name, version, servable in versions if complete else versions[:_MAX_ROWS_AT_START]:
        description = servable.description
        shown = {topic: note for topic, note in servable.notes().items() if topic != "isolation"}
        notes = "\n".join(f"{topic} is {note}" for topic, note in shown.items())
        head = [name, str(version), description.platform]
        for key, signature in description.signatures.items():
            title = "" if list(description.signatures) == [DEFAULT_SIGNATURE] else f"{key}:\n"
            cells = (
                *head,
                title + _tensors(signature.inputs, signature.typed),
                "\n" * bool(title) + _tensors(signature.outputs, signature.typed),
            )
            rows.append((*cells, notes))
            head, notes = ["", "", ""], ""
    if versions:
        print(output.format_table(("Model", "Version", "Runtime", "Inputs", "Outputs", "Notes"), rows))
    if not complete and len(versions) > _MAX_ROWS_AT_START:
        print(f"... and {len(versions) - _MAX_ROWS_AT_START} more")


def _curl_line(engine: ServerCore, url: str, keys: Keys) -> str:
    """A request that works as printed: an inference where that fits on a line, else a question."""
    with_key = 'curl -H "Authorization: Bearer $API_KEY"' if keys.api else "curl"
    curl = with_key if keys.api_guards == "everything" else "curl"
    serving = {
        name: entry.latest.servable for name, entry in sorted(engine.catalog.entries.items()) if entry.latest
    }
    paths = {name: f"{url}/v2/models/{quote(name, safe='')}" for name in serving}
    for name, servable in serving.items():
        if prediction := _PREDICTION_BY_PLATFORM.get(servable.description.platform):
            return f"{curl} {shlex.quote(paths[name] + '/predict')} -d {shlex.quote(json.dumps(prediction))}"
        if servable.description.platform in get_args(ImageTask):
            return f"{curl} {shlex.quote(paths[name] + '/predict')} --data-binary @picture.jpg"
        if (task := servable.description.tasks[0]) is not TENSORS:
            if fields := _EXAMPLE_BY_TASK.get(task.name):
                route, example = url + task.url_path(name), json.dumps({"model": name, **fields})
                return f"{with_key} {shlex.quote(route)} -d {shlex.quote(example)}"
        elif body := _example_request(servable.description):
            return f"{curl} {shlex.quote(paths[name] + '/infer')} -d {shlex.quote(body)}"
    return f"{curl} {shlex.quote(next(iter(paths.values()), f'{url}/v2'))}"


def _tensors(specs: Mapping[str, TensorSpec], typed: bool) -> str:
    return "\n".join(f"{name} {spec}" if typed else name for name, spec in specs.items())


def _example_request(description: Description) -> str | None:
    signature = description.signatures.get(DEFAULT_SIGNATURE)
    if signature is None or description.stateful or description.streams or not signature.typed:
        return None
    inputs = []
    for name, spec in signature.inputs.items():
        shape = [dim if isinstance(dim, int) else max(dim.low, 1) for dim in spec.shape or ()]
        # A picture of one pixel would fit the signature, and then not the model's filters.
        is_picture = len(shape) > 3 and -1 in spec.dims[1:]
        if math.prod(shape) > _MAX_EXAMPLE_VALUES or is_picture or spec.dtype not in DTYPE_NAMES:
            return None
        value = {"b": True, "O": "a"}.get(spec.dtype.kind, 1)
        if signature.table and (column := signature.table.names.get(name)) and column.known:
            value = column.known[0]
        data = [value] * math.prod(shape)
        inputs.append({"name": name, "shape": shape, "datatype": DTYPE_NAMES[spec.dtype], "data": data})
    return json.dumps({"inputs": inputs}, separators=(",", ":"))
