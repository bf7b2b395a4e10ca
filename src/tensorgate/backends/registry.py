"""Chooses among the installed backends: which files are models, which backend loads one, and the load."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path, PurePath
from typing import NamedTuple

import msgspec

from tensorgate.backends import Backend, Context, Listing, Match, check_may_run_code, unservable
from tensorgate.backends.huggingface import MODEL_FILES
from tensorgate.backends.llama_cpp.files import is_gguf
from tensorgate.backends.mapping import with_served_names
from tensorgate.config.files import read_head
from tensorgate.config.specs import ModelSpec
from tensorgate.core.metrics.stats import Stats
from tensorgate.core.scheduling.threads import ThreadPool
from tensorgate.core.servable import Runner, Servable
from tensorgate.core.tasks import TENSORS
from tensorgate.errors import ConfigError, Error

log = logging.getLogger(__name__)

USUAL_STEMS = ("model", "openvino_model", "saved_model")
"""Of several models in a version's folder, one with such a name is served."""
_MAX_EXPLAINED = 20
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"


class Found(NamedTuple):
    """One model among a folder's files."""

    match: Match
    backends: list[Backend]
    """Those that can load it, the usual one first."""

    @property
    def stem(self) -> str:
        return PurePath(self.match.file or "").stem


class Selection(NamedTuple):
    """The backend that will load a version, and the match for which it was chosen."""

    backend: Backend
    path: Path
    """What it is to load."""
    match: Match


@cache
def installed() -> Mapping[str, Backend]:
    """By name. A package that fails to import costs only its own backend."""
    backends: dict[str, Backend] = {}
    for entry in entry_points(group="tensorgate.backends"):
        try:
            backend = entry.load()
            if not isinstance(backend, Backend):
                raise TypeError(f"it is a {type(backend).__name__}; expected a Backend")
            if backends.setdefault(backend.name, backend) is not backend:
                raise ValueError(f"another backend is named {backend.name!r}")
        except Exception as error:
            log.error("the backend at %s cannot be used: %r", entry.value, error)
    return backends


def runtime_names() -> list[str]:
    """What a model's `runtime` may be."""
    return [name for name, backend in installed().items() if name not in MODEL_FILES]


def find_models(listing: Listing) -> list[Found]:
    """Each model in a folder, the preferred formats first. Files that share a stem are one model."""
    matches = [(match, backend) for backend in installed().values() for match in backend.detect(listing)]
    by_file: dict[str | None, Found] = {}
    for match, backend in sorted(matches, key=lambda pair: (-pair[0].priority, pair[0].file or "")):
        by_file.setdefault(match.file, Found(match, [])).backends.append(backend)
    found = [each for each in by_file.values() if each.match.priority >= 0] or list(by_file.values())
    by_stem: dict[str, Found] = {}
    for each in found:
        if each.match.whole_folder or each.match.file is None:
            return [each]
        by_stem.setdefault(each.stem, each)
    return list(by_stem.values())


def find_named(file: str, read: Callable[[str, int | None], bytes] = read_head) -> Found:
    """The model in a file that the operator has named, by its path or URL."""
    folder, _, name = file.rpartition("/")
    if found := find_models(Listing(folder, (), [name], read, named=True)):
        return found[0]
    known = what_it_holds(Listing(folder, (), [name], read, named=True))
    raise ConfigError(known or f"{file!r} is not a model file; {_expected()}")


def what_it_holds(listing: Listing) -> str | None:
    """For a listing that has no model, a sentence on the first file that seems to be one of another kind."""
    for file in sorted(listing.files)[:_MAX_EXPLAINED]:
        try:
            head = listing.read(file, unservable.HEAD_BYTES)
        except Error:
            head = b""
        if sentence := unservable.explain(file, head, models_only=not listing.named):
            return sentence
    return None


def is_model_file(name: str) -> bool:
    """Whether a file is a model by its name alone. Code is not, so that no search of a hub picks it."""
    found = find_models(Listing("", (), [PurePath(name).name], lambda *_: b"", named=True))
    return bool(found) and not found[0].backends[0].runs_code and found[0].match.priority >= 0


def local_listing(folder: Path) -> Listing:
    entries = [entry for entry in folder.iterdir() if not entry.name.startswith(".")]
    folders, files = ([each.name for each in entries if each.is_dir() == kind] for kind in (True, False))
    return Listing(str(folder), folders, files, read_head)


def choose(path: Path, spec: ModelSpec) -> Selection:
    """The backend for the version whose file or folder is `path`."""
    if task := spec.task:
        if task not in MODEL_FILES:
            raise ConfigError(f"the task {task} is not supported; the tasks are {', '.join(MODEL_FILES)}")
        return _gguf_for(task, path, spec) or Selection(installed()[task], path, Match(None))
    if not path.is_dir():
        found = find_named(str(path))
        return Selection(_backend_for(found, spec), path, found.match)
    tflite = "model.tflite" if spec.tensorflow.prefer_tflite and (path / "model.tflite").exists() else None
    listing = local_listing(path)
    names = [*listing.files, *listing.folders]
    if named := tflite or spec.file or (spec.triton.usual_file in names and spec.triton.usual_file):
        if named not in names:
            raise ConfigError(f"the configuration names the model file {named!r}, and the folder has {names}")
        return choose(path / named, msgspec.structs.replace(spec, file=None))
    # Triton lets `model.onnx` be a folder that holds the file of that name with its external data.
    models = find_models(listing) or find_models(listing._replace(files=listing.folders))
    if not models and (known := what_it_holds(listing)):
        raise ConfigError(known)
    if not models and "model.savedmodel" in listing.folders:
        return choose(path / "model.savedmodel", spec)
    found = _the_model(models, spec)
    if (file := path / (found.match.file or "")) != path and file.is_dir():
        return choose(file, spec)
    return Selection(_backend_for(found, spec), file, found.match)


def _gguf_for(task: str, path: Path, spec: ModelSpec) -> Selection | None:
    """llama.cpp stands in for the task's own backend, with its options, where the model is a GGUF file."""
    names = local_listing(path).files if path.is_dir() else [path.name]
    if not any(map(is_gguf, names)) or any(name in names for name in MODEL_FILES[task]):
        return None
    chosen = choose(path, msgspec.structs.replace(spec, task=None))
    return chosen._replace(backend=replace(chosen.backend, options=installed()[task].options))


def load(chosen: Selection, context: Context) -> Runner | Servable:
    """Load the version for which `choose` gave this."""
    backend, file, match = chosen
    _refuse_lfs_pointers([file, *(file.with_name(name) for name in match.weights)])
    if context.spec.triton.config is not None:
        from tensorgate.backends import configured

        backend = configured.adapt(backend, context.spec)
    return with_served_names(_load_with(backend, file, context), file)


def load_runner(file: Path, spec: ModelSpec, threads: int) -> Runner:
    """For a caller that runs a tensor model itself, as an encoder runs its network."""
    runner = load(choose(file, spec), Context(spec, ThreadPool(threads), Stats(spec.name, 1, spec.kind)))
    assert isinstance(runner, Runner)
    return runner


def _load_with(backend: Backend, path: Path, context: Context) -> Runner | Servable:
    spec = context.spec
    if backend.runs_code:
        check_may_run_code(spec, f"{path.name!r} is code")
    try:
        return backend.load(path, replace(context, options=options_of(backend, spec)))
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and backend.extra:
            raise ConfigError(
                f"{path.name!r} needs the {backend.name} runtime ({error}); "
                f"install it with: pip install '{backend.extra}'"
            ) from None
        if spec.location != str(path) or path.is_dir():  # the folder is this model's own
            folder = path if path.is_dir() else path.parent
            _refuse_lfs_pointers([*folder.glob("*"), *folder.glob("*/*")], f"{error}. ")
        raise


def _the_model(models: Sequence[Found], spec: ModelSpec) -> Found:
    if not models:
        raise ConfigError(f"no model file found; {_expected()}")
    best = [each for each in models if each.match.priority == models[0].match.priority]
    # As in OVMS, OpenVINO goes by the format before the name.
    usual = [e for e in (best if spec.runtime == "openvino" else models) if e.stem.lower() in USUAL_STEMS]
    if len(ties := [each for each in usual if each.match.priority == usual[0].match.priority] or best) > 1:
        names = [each.match.file for each in ties]
        raise ConfigError(f"found several models, {names}; keep one, or name one of them 'model'")
    return ties[0]


def _backend_for(found: Found, spec: ModelSpec) -> Backend:
    usual, able, name = found.backends[0], {each.name: each for each in found.backends}, found.match.file
    if spec.triton.config is not None:  # it describes tensors, even where the file is also a voice
        usual = next((each for each in found.backends if TENSORS in each.tasks), usual)
    if usual.own_runtime and (usual.name in ("mlflow", "llama_cpp") or not spec.openvino.needed):
        return usual
    needs_openvino = spec.openvino.needed or (spec.sequences is not None and not usual.runs_code)
    if needs_openvino and "openvino" not in able:
        raise ConfigError(f"these settings need OpenVINO, which cannot run {name!r}; remove them")
    if spec.runtime is None or usual.runs_code:  # a runtime that is given for all is meant for the others
        openvino_device = not spec.device.upper().startswith(("CPU", "CUDA"))
        return able.get("openvino", usual) if needs_openvino or openvino_device else usual
    if spec.runtime not in installed():
        raise ConfigError(f"unknown runtime {spec.runtime!r}; expected one of {', '.join(runtime_names())}")
    if spec.runtime not in able:
        raise ConfigError(f"runtime {spec.runtime!r} cannot read {name!r}; leave the runtime unset")
    if needs_openvino and spec.runtime != "openvino":
        raise ConfigError(f"these settings need OpenVINO, but the runtime is set to {spec.runtime!r}")
    return able[spec.runtime]


def options_of(backend: Backend, spec: ModelSpec) -> msgspec.Struct:
    known = backend.options.__struct_encode_fields__
    if unknown := sorted(spec.options.keys() - set(known)):
        raise ConfigError(f"{backend.name} has no option {unknown[0]!r}; it has {', '.join(known) or 'none'}")
    try:
        return msgspec.convert(spec.options, backend.options)
    except msgspec.ValidationError as error:
        raise ConfigError(f"the options are not valid for {backend.name}: {error}") from None


def _refuse_lfs_pointers(files: Sequence[Path], before: str = "") -> None:
    """A clone that was made without Git LFS has a few lines of text in place of each large file."""
    pointers = [each.name for each in files if each.is_file() and read_head(str(each), 40) == _LFS_POINTER]
    if pointers:
        raise ConfigError(
            f"{before}{', '.join(map(repr, pointers[:5]))} is a Git LFS pointer, not the file itself; "
            "run `git lfs pull` in its clone"
        ) from None


def _expected() -> str:
    return f"expected one that any of {', '.join(runtime_names())} can load, such as model.onnx or model.py"
