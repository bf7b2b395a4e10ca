"""What `serve` and `check` print about the servables."""

import json
import shlex
from collections.abc import Mapping
from typing import get_args
from urllib.parse import quote

from tensorgate.cli import output
from tensorgate.config.generative import ImageTask
from tensorgate.config.server import Keys, ServerSettings
from tensorgate.core.servable import DEFAULT_SIGNATURE
from tensorgate.core.tasks import TENSORS
from tensorgate.core.tasks.prediction import PREDICT
from tensorgate.core.tensors import TensorSpec
from tensorgate.engine import ServerCore
from tensorgate.protocols.openapi.examples import task_body, tensor_body
from tensorgate.server.lifecycle import Bound

_MAX_ROWS_AT_START = 50
_MAX_EXAMPLE_VALUES = 64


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
            print(f"Console: {url}/ui\nAPI docs: {url}/docs")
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
        description, task = servable.description, servable.description.tasks[0]
        if description.platform in get_args(ImageTask):
            return f"{curl} {shlex.quote(paths[name] + '/predict')} --data-binary @picture.jpg"
        route = shlex.quote(url + description.url_paths(name)[0])
        if task is not TENSORS:
            if task.route and (body := task_body(name, description, task)):
                return f"{curl if task == PREDICT else with_key} {route} -d {shlex.quote(json.dumps(body))}"
        elif not (description.stateful or description.streams) and (
            body := tensor_body(description, _MAX_EXAMPLE_VALUES)
        ):
            return f"{curl} {route} -d {shlex.quote(json.dumps(body, separators=(',', ':')))}"
    return f"{curl} {shlex.quote(next(iter(paths.values()), f'{url}/v2'))}"


def _tensors(specs: Mapping[str, TensorSpec], typed: bool) -> str:
    return "\n".join(f"{name} {spec}" if typed else name for name, spec in specs.items())
