"""Adds and removes entries of a config.json. The rest of the file stays as it is, byte for byte."""

import fcntl
import json
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from tensorgate.config.files import decode, prefixed, read_bytes
from tensorgate.config.ovms.document import Document, Place
from tensorgate.config.ovms.entries import Config
from tensorgate.errors import ConfigError, suggestion

_EMPTY = b'{\n    "model_config_list": []\n}\n'


def with_entry(document: Document, entry: dict[str, Any]) -> str:
    for place, name in _named(document):
        if name == entry["name"]:
            raise ConfigError(f"{document.where(place)}: {name!r} is already there; remove it first")
    text, place = document.text, ("model_config_list",)
    models, items = document.span(place), document.members(place)
    newline = "\r\n" if "\r\n" in text else "\n"
    margin = _margin(text, models.start)
    step = margin or "    "
    inner = _margin(text, items[0].start) if items else margin + step
    lines = json.dumps({"config": entry}, indent=step).split("\n")
    added = "".join(newline + inner + line for line in lines)
    if not items:
        return f"{text[: models.value]}[{added}{newline}{margin}]{text[models.end :]}"
    end = items[len(items) - 1].end
    return f"{text[:end]},{added}{text[end:]}"


def without_entry(document: Document, name: str) -> str:
    named = list(_named(document))
    places = [place for place, other in named if other == name]
    if not places:
        hint = suggestion(name, (other for _, other in named))
        raise ConfigError(f"{document.title} has no entry named {name!r}{hint}")
    for place in reversed(places):  # so that the earlier indexes stay true
        document = Document(_without(document, place), document.title)
    return document.text


def edit(file: Path, change: Callable[[Document], str], create: bool = False) -> None:
    """A server that polls sees the old file or the new one. Edits made at the same time all take effect."""
    target = file.resolve()  # a link stays a link
    draft = target.with_name(f".{target.name}.{os.getpid()}.draft")
    with prefixed(f"cannot write {str(file)!r}", OSError), ExitStack() as cleanup:
        folder = os.open(target.parent, os.O_RDONLY)
        cleanup.callback(os.close, folder)
        fcntl.flock(folder, fcntl.LOCK_EX)
        is_new = create and not target.exists()
        data = _EMPTY if is_new else read_bytes(file)
        text = change(Document(decode(data, str(file), newline=""), repr(str(file))))
        cleanup.callback(draft.unlink, missing_ok=True)
        with draft.open("wb") as written:
            if not is_new:
                _inherit(written.fileno(), target.stat())
            written.write(text.encode(json.detect_encoding(data)))
            written.flush()
            os.fsync(written.fileno())
        draft.replace(target)


def _named(document: Document) -> Iterator[tuple[Place, str]]:
    config = document.convert(Config)
    names = {
        "model_config_list": [item.config.name for item in config.model_config_list],
        "pipeline_config_list": [pipeline.name for pipeline in config.pipeline_config_list],
        "mediapipe_config_list": [graph.name for graph in config.mediapipe_config_list],
    }
    return (((key, index), name) for key in names for index, name in enumerate(names[key]))


def _without(document: Document, place: Place) -> str:
    items, index = document.members(place[:-1]), int(place[-1])
    if index + 1 in items:
        start, end = items[index].start, items[index + 1].start
    elif index:
        start, end = items[index - 1].end, items[index].end
    else:
        array = document.span(place[:-1])
        start, end = array.value + 1, array.end - 1
    return document.text[:start] + document.text[end:]


def _margin(text: str, position: int) -> str:
    """The white space that begins the line."""
    line = text[text.rfind("\n", 0, position) + 1 : position]
    return line.removesuffix(line.lstrip())


def _inherit(descriptor: int, original: os.stat_result) -> None:
    with suppress(PermissionError):  # only root may give a file away
        os.fchown(descriptor, original.st_uid, original.st_gid)
    os.fchmod(descriptor, stat.S_IMODE(original.st_mode))
