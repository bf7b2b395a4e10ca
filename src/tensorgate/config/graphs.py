"""Graphs as a config file or a folder declares them."""

import re
from pathlib import Path
from typing import Self

from msgspec.structs import replace

from tensorgate.config import pbtxt
from tensorgate.config.files import MAX_PBTXT_BYTES, read_at_most, read_text
from tensorgate.config.specs import Invalid, ModelSpec, Spec
from tensorgate.core.scheduling.settings import QueueLimits
from tensorgate.errors import ConfigError

GRAPH_FILE = "graph.pbtxt"
TIMESTAMP = "OVMS_MP_TIMESTAMP"
"""The parameter of a request or a response that holds the timestamp of its packets."""

_TENSORFLOW_NODE = re.compile(rb'node {\s+name: "[^"]*"\s+op: ')
_HANDLER = re.compile(r"""^[^#\n]*?\bhandler_path\s*:\s*(["'])(.+?)\1""", re.MULTILINE)


class GraphSpec(Spec, frozen=True, kw_only=True):
    """A graph, by its text. It has no `location`, so files that its nodes write never reload it."""

    folder: str
    """What paths in the graph are relative to."""
    file: str
    text: bytes
    """The contents of `file`."""
    code: tuple[tuple[str, int, int], ...] = ()
    """The path, size and time of each Python file beside a handler, so that an edit changes the spec."""
    device: str = "CPU"
    """This and the next two are for the model that a generative graph stands for."""
    queue: QueueLimits = QueueLimits()
    full_precision: bool = True

    def following(self, defaults: ModelSpec) -> Self:
        """This graph, with what the command line says of every servable."""
        shared = ("isolation", "hang_s", "ovms", "device", "queue", "full_precision")
        return replace(self, **{name: getattr(defaults, name) for name in shared})


def graph_spec(
    name: str, folder: Path, defaults: ModelSpec, graph_path: str | None = None, subconfig: str | None = None
) -> tuple[Spec, Path | None] | None:
    """The graph in `folder` or in its version 1, and the subconfig of its models. None if there is none."""
    for base in (folder, folder / "1"):
        file = base / (graph_path or GRAPH_FILE)
        try:
            text = read_at_most(file, MAX_PBTXT_BYTES)
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError as error:
            return Invalid(name=name, reason=f"cannot read {str(file)!r}: {error.strerror}"), None
        except ConfigError as error:
            return Invalid(name=name, reason=str(error)), None
        if not is_graph(text):
            continue
        code = _code(base, pbtxt.decode(text, str(file)))
        spec = GraphSpec(name=name, folder=str(base), file=str(file), text=text, code=code)
        return spec.following(defaults), _subconfig(base, subconfig)
    return None


def is_graph(text: bytes) -> bool:
    """TensorFlow writes its own kind of graph to a file of the same name."""
    return not _TENSORFLOW_NODE.match(text)


def _code(folder: Path, text: str) -> tuple[tuple[str, int, int], ...]:
    homes = {(folder / match[2]).parent for match in _HANDLER.finditer(text)}
    stamps = []
    for file in sorted(file for home in homes for file in home.glob("*.py")):
        try:
            status = file.stat()
        except OSError:  # an editor's lock file, or a save in progress
            continue
        stamps.append((str(file), status.st_size, status.st_mtime_ns))
    return tuple(stamps)


def _subconfig(folder: Path, named: str | None) -> Path | None:
    if (file := folder / (named or "subconfig.json")).is_file():
        return file
    file = folder / "config.json"
    try:
        # A Hugging Face model has a config.json of another kind.
        return file if '"model_config_list"' in read_text(file, errors="replace") else None
    except ConfigError:
        return None
