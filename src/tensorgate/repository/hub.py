"""Fetches one model from the Hugging Face Hub into the Hub's usual cache."""

import hashlib
import logging
import os
import posixpath
import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from urllib.parse import unquote

from tensorgate.backends.llama_cpp import files as gguf_files
from tensorgate.backends.registry import is_model_file
from tensorgate.errors import ConfigError, Error, Unavailable, brief
from tensorgate.repository.references import WEIGHTS_SUFFIX, parts_beside, parts_of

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
_OTHER_MODELS = re.compile(
    r"((?:.*/)?MLmodel)|(.*\.skops)|(.*\.ubj|(?:.*/)?xgboost\.(?:json|model))|(.*\.(?:joblib|pkl|pickle))"
)
_ONLY_IF_NAMED = re.compile(r"(?!.*config\.json).*\.(?:json|txt|model|bst|sav|py|pt2|pt|pth|torchscript)")
_SHOWN_FILES = 20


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
        late_revision = "@" in path and is_model_file(path.rpartition("@")[0])
        if {"", ".", ".."}.isdisjoint(parts) and not late_revision:
            return HubRef(match["name"], path, revision)
    raise ConfigError(f"{brief(url, 200)} is malformed; expected hf://org/name[@revision][/file or folder]")


def download(url: str) -> Path:
    """The model's file, with its weights beside it. The cache answers when the Hub cannot."""
    ref = parse(url)
    hub = client()
    try:
        file = _fetch(hub, ref)
    except Unavailable as error:
        file = _cached(hub, ref, error)
        log.warning("%s; using the cached %r", error, str(file))
    with suppress(OSError):  # a read-only cache still serves
        note = _asset(ref)
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_bytes(bytes(file))
        file = _without_symlinks(file, _asset(file))
    return file


def choose(ref: HubRef, files: Collection[str]) -> str:
    """Which of a repository's files `ref` stands for."""
    for name in _candidates(ref):
        if name in files:
            return name
    if ref.path in files and (_OTHER_MODELS.fullmatch(ref.path) or _ONLY_IF_NAMED.fullmatch(ref.path)):
        return ref.path
    models = model_files(files) or _other_models(files)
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
        f"{ref.name!r} holds no model in a format that can be served, and has no task that is converted; "
        "use a repository with an ONNX or OpenVINO export of it, or export it yourself"
    )


def listing(ref: HubRef) -> tuple[str, list[str]]:
    """The commit that `ref` stands for now, and its files."""
    with explaining(ref):
        info = client().HfApi().model_info(ref.name, revision=ref.revision, timeout=LISTING_TIMEOUT_S)
    names = (sibling.rfilename for sibling in info.siblings or ())
    return info.sha, sorted(name for name in names if {"", ".."}.isdisjoint(name.split("/")))


def assets() -> Path:
    """A place of our own beside the Hub's cache."""
    return Path(client().constants.HF_ASSETS_CACHE, "tensorgate")


@contextmanager
def explaining(ref: HubRef) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:  # the Hub's HTTP library, and so its errors, differ between releases
        raise _explain(client(), ref, error) from error


def client() -> Any:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    import huggingface_hub.constants

    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True  # in case it was imported before
    return huggingface_hub


def _fetch(hub: Any, ref: HubRef) -> Path:
    _, files = listing(ref)
    name = choose(ref, files)
    with explaining(ref):
        file = Path(hub.hf_hub_download(ref.name, name, revision=ref.revision))
        # The branch may move meanwhile, and weights must come from the same commit as their graph.
        commit = file.parents[name.count("/")].name
        for weights in parts_of(name, file, files):
            hub.hf_hub_download(ref.name, weights, revision=commit)
    return file


def _explain(hub: Any, ref: HubRef, error: BaseException) -> Error:
    """`Unavailable` where trying again may help."""
    log_in = "run `hf auth login` or set HF_TOKEN"
    match error:
        case hub.errors.LocalEntryNotFoundError(__cause__=BaseException() as cause):
            return _explain(hub, ref, cause)
        case hub.errors.GatedRepoError():
            return ConfigError(f"{ref.name!r} is gated; accept its terms on the Hub, then {log_in}")
        case hub.errors.RepositoryNotFoundError():
            return ConfigError(f"the Hub has no model {ref.name!r}; if it is private, {log_in}")
        case hub.errors.RevisionNotFoundError():
            return ConfigError(f"{ref.name!r} has no branch, tag or commit {ref.revision!r}")
        case hub.errors.HFValidationError():
            return ConfigError(f"{ref.name!r} is not a valid name on the Hub: {error}")
        case hub.errors.HfHubHTTPError(response=response):
            problem = f"the Hub answered HTTP {response.status_code} for {ref.name!r}"
            if response.status_code >= 500 or response.status_code in (408, 429):
                return Unavailable(problem)
            return ConfigError(f"{problem}; check the name, and if it is private, {log_in}")
    return Unavailable(f"cannot download {ref.name!r} ({type(error).__name__}: {error})")


def _cached(hub: Any, ref: HubRef, cause: Unavailable) -> Path:
    """What `ref` stood for last time, or else what another tool has put in the cache.

    A cache holds only part of a repository, so being its only model does not make a file the right one.
    """
    with suppress(OSError):
        if (file := Path(os.fsdecode(_asset(ref).read_bytes()))).is_file():
            return file
    for usual in _candidates(ref):
        found = hub.try_to_load_from_cache(ref.name, usual, revision=ref.revision)
        if isinstance(found, str):
            with suppress(ConfigError):
                parts_beside(Path(found))
                return Path(found)
            break
    raise Unavailable(f"{cause}, and {_url(ref, ref.path)!r} is not in the cache")


def _asset(key: object) -> Path:
    return assets() / hashlib.sha256(repr(key).encode()).hexdigest()


def _without_symlinks(file: Path, folder: Path) -> Path:
    """OpenVINO refuses ONNX external data behind the cache's symlinks, so such a model is linked anew."""
    data = parts_beside(file) if file.suffix.lower() == ".onnx" else []
    if not any((file.parent / name).is_symlink() for name in data):
        return file
    if not folder.is_dir():
        with TemporaryDirectory(dir=folder.parent) as scratch:
            staged = Path(scratch, "model")
            for name in {file.name, *data}:
                source = (file.parent / name).resolve()
                (staged / name).parent.mkdir(parents=True, exist_ok=True)
                try:
                    (staged / name).hardlink_to(source)
                except OSError:  # another file system
                    shutil.copyfile(source, staged / name)
            with suppress(OSError):  # another process was first
                staged.rename(folder)
    return folder / file.name


def _candidates(ref: HubRef) -> list[str]:
    """The files that `ref` may stand for whatever else the repository holds, best first."""
    named = [ref.path] if is_model_file(ref.path) else []
    return named + [posixpath.join(ref.path, usual) for usual in _USUAL_FILES]


def model_files(files: Collection[str]) -> list[str]:
    """Other things end in .xml and .pb too, so those need their weights, or no SavedModel beside them.

    GGUF files count only where there is no other model.
    """
    models = []
    for name in sorted(files):
        path = PurePosixPath(name)
        kind = path.suffix.lower()
        if kind in WEIGHTS_SUFFIX and str(path.with_suffix(WEIGHTS_SUFFIX[kind])) not in files:
            continue
        if kind == ".gguf" and not gguf_files.models([name]):
            continue
        saved = str(path.with_name("saved_model.pb"))
        if is_model_file(name) and not (kind == ".pb" and name != saved and saved in files):
            models.append(name)
    return [name for name in models if not gguf_files.is_gguf(name)] or models


def _other_models(files: Collection[str]) -> list[str]:
    """The tabular ones of the safest format. Beside a network, such a file is only a part of that."""
    found = [(match.lastindex, name) for name in sorted(files) if (match := _OTHER_MODELS.fullmatch(name))]
    best = min((rank or 0 for rank, _ in found), default=0)
    return [name for rank, name in found if rank == best]


def _url(ref: HubRef, path: str) -> str:
    return f"hf://{ref.name}{f'@{ref.revision}' if ref.revision else ''}/{path}".removesuffix("/")


def _show(names: list[str]) -> str:
    more = f" and {len(names) - _SHOWN_FILES} more" if len(names) > _SHOWN_FILES else ""
    return ", ".join(map(repr, names[:_SHOWN_FILES])) + more
