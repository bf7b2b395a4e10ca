"""Fetches one model from the Hugging Face Hub into the Hub's usual cache."""

import hashlib
import logging
import mmap
import os
import posixpath
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import unquote

from tensorgate.config.formats import FORMAT_BY_SUFFIX, format_of
from tensorgate.errors import ConfigError, Error, Unavailable, brief

log = logging.getLogger(__name__)

LISTING_TIMEOUT_S = 10

_URL = re.compile(
    r"hf://(?:models/)?(?P<name>\w[\w.-]*/\w[\w.-]*)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(?P<path>.*))?",
    re.ASCII | re.IGNORECASE,
)
_USUAL_FILES = (
    "model.onnx",
    "onnx/model.onnx",
    "openvino_model.xml",
    "openvino/openvino_model.xml",
    "model.xml",
    "saved_model.pb",
)
"""In order of preference. Their variants, such as `model_quantized.onnx`, give other answers."""
_WEIGHTS_SUFFIX = {"ir": ".bin", "paddle": ".pdiparams"}
_SHOWN_FILES = 20

# How ONNX encodes the name of a tensor's external file: the key "location", then the value's length.
_LOCATION = b"\x0a\x08location\x12"


class HubRef(NamedTuple):
    name: str
    """`org/name`."""
    path: str = ""
    """A file or folder in the repository. Empty for its root."""
    revision: str | None = None


def parse(url: str) -> HubRef:
    if match := _URL.fullmatch(url):
        path = (match["path"] or "").removesuffix("/")
        revision = match["revision"] and unquote(match["revision"])
        parts = [part for text in (path, revision) if text for part in text.split("/")]
        late_revision = "@" in path and format_of(path.rpartition("@")[0])
        if {"", ".", ".."}.isdisjoint(parts) and not late_revision:
            return HubRef(match["name"], path, revision)
    raise ConfigError(f"{brief(url, 200)} is malformed; expected hf://org/name[@revision][/file or folder]")


def download(url: str) -> Path:
    """The model's file, with its weights beside it. The cache answers when the Hub cannot."""
    ref = parse(url)
    hub = _library()
    try:
        file = _fetch(hub, ref)
    except Unavailable as error:
        file = _cached(hub, ref, error)
        log.warning("%s; using the cached %r", error, str(file))
    else:
        with suppress(OSError):  # a read-only cache still serves
            _note(hub, ref).write_bytes(bytes(file))
    return file


def choose(ref: HubRef, files: Collection[str]) -> str:
    """Which of a repository's files `ref` stands for."""
    if certain := _named_or_usual(ref, files):
        return certain
    models = _models(files)
    inside = [name for name in models if PurePosixPath(name).is_relative_to(ref.path)]
    if len(inside) == 1:
        return inside[0]
    if inside:
        raise ConfigError(
            f"{posixpath.join(ref.name, ref.path).rstrip('/')!r} holds several models: {_show(inside)}; "
            f"name one, as in {_url(ref, inside[0])!r}"
        )
    if models:
        raise ConfigError(f"{ref.name!r} has no model at {ref.path!r}; its models are {_show(models)}")
    raise ConfigError(
        f"{ref.name!r} holds no model in a format that can be served ({', '.join(FORMAT_BY_SUFFIX)}); "
        "use a repository with an ONNX or OpenVINO export of it, or export it yourself"
    )


def _library() -> Any:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    import huggingface_hub.constants
    import huggingface_hub.errors

    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True  # in case it was imported before
    return huggingface_hub


def _fetch(hub: Any, ref: HubRef) -> Path:
    with _explained(hub, ref):
        info = hub.HfApi().model_info(ref.name, revision=ref.revision, timeout=LISTING_TIMEOUT_S)
        files = {sibling.rfilename for sibling in info.siblings or ()}
        name = choose(ref, files)
        file = Path(hub.hf_hub_download(ref.name, name, revision=ref.revision))
        # The branch may move meanwhile, and weights must come from the same commit as their graph.
        commit = file.parents[name.count("/")].name
        for weights in sorted(_weights(name, file, files)):
            hub.hf_hub_download(ref.name, weights, revision=commit)
    return file


@contextmanager
def _explained(hub: Any, ref: HubRef) -> Iterator[None]:
    log_in = "run `hf auth login` or set HF_TOKEN"
    try:
        yield
    except Error:
        raise
    except hub.errors.GatedRepoError:
        raise ConfigError(f"{ref.name!r} is gated; accept its terms on the Hub, then {log_in}") from None
    except hub.errors.RepositoryNotFoundError:
        raise ConfigError(f"the Hub has no model {ref.name!r}; if it is private, {log_in}") from None
    except hub.errors.RevisionNotFoundError:
        raise ConfigError(f"{ref.name!r} has no branch, tag or commit {ref.revision!r}") from None
    except hub.errors.HFValidationError as error:
        raise ConfigError(f"{ref.name!r} is not a valid name on the Hub: {error}") from None
    except hub.errors.HfHubHTTPError as error:
        status = error.response.status_code
        if status >= 500 or status in (408, 429):
            raise Unavailable(f"the Hub answered HTTP {status} for {ref.name!r}") from None
        raise ConfigError(
            f"the Hub answered HTTP {status} for {ref.name!r}; check the name, and if it is private, {log_in}"
        ) from None
    except Exception as error:  # the Hub's HTTP library, and so its errors, differ between releases
        raise Unavailable(f"cannot download {ref.name!r} ({type(error).__name__}: {error})") from error


def _cached(hub: Any, ref: HubRef, cause: Unavailable) -> Path:
    """What `ref` stood for last time, or else what another tool has put in the cache.

    A cache holds only part of a repository, so being its only model does not make a file the right one.
    """
    with suppress(OSError):
        if (file := Path(os.fsdecode(_note(hub, ref).read_bytes()))).is_file():
            return file
    for usual in _candidates(ref):
        found = hub.try_to_load_from_cache(ref.name, usual, revision=ref.revision)
        if isinstance(found, str):
            return Path(found)
    raise Unavailable(f"{cause}, and {_url(ref, ref.path)!r} is not in the cache")


def _note(hub: Any, ref: HubRef) -> Path:
    """Where the path of the last complete download of `ref` is kept."""
    folder: Path = hub.cached_assets_path("tensorgate", subfolder="downloads")
    return folder / hashlib.sha256(repr(tuple(ref)).encode()).hexdigest()


def _candidates(ref: HubRef) -> list[str]:
    """The files that `ref` may stand for whatever else the repository holds, best first."""
    named = [ref.path] if format_of(posixpath.basename(ref.path)) else []
    return named + [posixpath.join(ref.path, usual) for usual in _USUAL_FILES]


def _named_or_usual(ref: HubRef, files: Collection[str]) -> str | None:
    return next((name for name in _candidates(ref) if name in files), None)


def _models(files: Collection[str]) -> list[str]:
    """Other things end in .xml and .pb too, so those need their weights, or no SavedModel beside them."""
    models = []
    for name in sorted(files):
        path = PurePosixPath(name)
        kind = format_of(path.name)
        if kind in _WEIGHTS_SUFFIX and str(path.with_suffix(_WEIGHTS_SUFFIX[kind])) not in files:
            continue
        if kind and not (kind == "graphdef" and str(path.with_name("saved_model.pb")) in files):
            models.append(name)
    return models


def _weights(name: str, file: Path, files: set[str]) -> set[str]:
    """The other files of the repository that the model `name`, downloaded to `file`, needs."""
    path = PurePosixPath(name)
    kind = format_of(path.name)
    if kind in _WEIGHTS_SUFFIX:
        return files & {str(path.with_suffix(_WEIGHTS_SUFFIX[kind]))}
    if kind == "onnx":
        return files & {str(path.parent / location) for location in _external_data(file)}
    if kind == "savedmodel":
        parts = tuple(f"{path.with_name(folder)}/" for folder in ("variables", "assets", "assets.extra"))
        return {other for other in files if other.startswith(parts)}
    return set()


def _external_data(file: Path) -> Iterator[str]:
    """A search reaches tensors in subgraphs and functions too, and loads no weights into memory.

    It may also find text that only looks like a location, which then names no file.
    """
    if not file.stat().st_size:
        return
    with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
        start = 0
        while (found := data.find(_LOCATION, start, len(data) - 2)) >= 0:
            start = found + len(_LOCATION) + 1
            length = data[start - 1]
            if length > 127:  # a varint of two bytes covers any path
                length, start = length - 128 + data[start] * 128, start + 1
            yield data[start : start + length].decode(errors="replace")


def _url(ref: HubRef, path: str) -> str:
    return f"hf://{ref.name}{f'@{ref.revision}' if ref.revision else ''}/{path}".removesuffix("/")


def _show(names: list[str]) -> str:
    more = f" and {len(names) - _SHOWN_FILES} more" if len(names) > _SHOWN_FILES else ""
    return ", ".join(map(repr, names[:_SHOWN_FILES])) + more
