"""Makes a folder that can be served from a model on the Hugging Face Hub, or from a local PyTorch one."""

import logging
import posixpath
import re
import shutil
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import msgspec

from tensorgate.backends import huggingface as tasks
from tensorgate.backends import remote_code_refusal
from tensorgate.backends.huggingface import RECEIPT, Receipt
from tensorgate.backends.llama_cpp.files import is_gguf
from tensorgate.backends.tabular.mlmodel import MLMODEL
from tensorgate.backends.tabular.trust import MAY_RUN_CODE, code_in
from tensorgate.config.files import read_json
from tensorgate.config.generative import Task
from tensorgate.core.protos.onnx_outline import outline
from tensorgate.errors import ConfigError, Unavailable
from tensorgate.repository import hub, references
from tensorgate.repository.pulling import converting
from tensorgate.repository.pulling.origins import HubCommit, LocalFolder, Origin
from tensorgate.repository.pulling.selection import (
    ALSO_NEEDED,
    PullOptions,
    SelectedFiles,
    check_whole,
    select,
)
from tensorgate.repository.pulling.staging import StagingArea, is_model_folder, staged

__all__ = ["PullOptions", "Pulled", "pull"]

log = logging.getLogger(__name__)

_OBEYED = re.compile(rf"[0-9]+/.*|{MAY_RUN_CODE.pattern}", MAY_RUN_CODE.flags)
"""In a model's folder, the server takes these for versions, code or its own settings."""
_ONNX_START = b"\x08"  # the tag of ir_version
_LFS_POINTER = b"version https://git-lfs"


class Pulled(NamedTuple):
    path: Path
    task: Task | None
    """None for a model that takes tensors."""


def pull(source: str, options: PullOptions, folder: Path | None = None, overwrite: bool = False) -> Pulled:
    """Fetch a model with every file that it refers to, or raise and leave none.

    Without a `folder`, the model goes to the cache. One that is already there needs no network.
    """
    ref = hub.parse(source) if source.startswith("hf://") else None
    target = folder.resolve() if folder else _in_cache(source, ref, options)
    if not overwrite and is_model_folder(target):
        return _reuse(target, source, options)
    if ref and ref.path:
        if options.task or options.converts:
            raise ConfigError(f"{source!r} is taken as it is; to convert it or give it a task, drop the path")
        if options.to_serve and is_gguf(ref.path) and not find_spec("xllamacpp"):  # before the download
            raise ConfigError(f"{source!r} needs llama.cpp; run: pip install 'tensorgate[gguf]'")
        return _tensor_model(source, options, folder and target, overwrite)
    try:
        origin: Origin = HubCommit(ref) if ref else LocalFolder(Path(source))
    except Unavailable:
        if options.task or options.converts or overwrite or (ref and _looks_generative(ref)):
            raise
        return _tensor_model(source, options, folder and target, overwrite)  # the Hub's cache may have it
    if selection := select(origin, options):
        _check_extras(origin.name, selection, options.to_serve)
        with staged(target, overwrite) as stage:
            if stage:
                weight_format = _build(origin, selection, options, stage)
                receipt = Receipt(
                    source=source, commit=origin.commit, task=selection.task, weight_format=weight_format
                )
                _finish(stage.result, receipt)
        return _reuse(target, source, options)
    if ref and not options.converts:
        return _tensor_model(source, options, folder and target, overwrite)
    raise ConfigError(
        f"cannot tell the task of {origin.name!r}; give --task, one of {', '.join(tasks.MODEL_FILES)}"
    )


def _in_cache(source: str, ref: hub.HubRef | None, options: PullOptions) -> Path:
    if ref is None:
        raise ConfigError(f"{source!r} is not hf://org/name; for a local folder, add --to FOLDER")
    variant = (
        ref.revision or "main",
        ref.path,
        options.task,
        options.weight_format,
        *options.export_arguments,
    )
    return hub.assets() / "models" / ref.name / quote("+".join(filter(None, variant)), safe="+=")


def _looks_generative(ref: hub.HubRef) -> bool:
    """By the part of it that the Hub's cache holds. An outage must not turn it into a tensor model."""
    config = hub.client().try_to_load_from_cache(ref.name, tasks.CONFIG, revision=ref.revision)
    return isinstance(config, str) and bool(tasks.folder_task(Path(config).parent, ref.name))


def _reuse(folder: Path, source: str, options: PullOptions) -> Pulled:
    if (folder / RECEIPT).is_file():
        had = read_json(folder / RECEIPT, Receipt)
        differences = (
            had.source.rstrip("/") != source.rstrip("/") and not folder.is_relative_to(hub.assets()),
            options.task not in (None, had.task),
            options.weight_format not in (None, had.weight_format),
        )
        if any(differences):
            raise ConfigError(
                f"{str(folder)!r} already holds {had.source!r} (task {had.task}, weights "
                f"{had.weight_format or 'as published'}); choose another folder, or overwrite this one"
            )
        try:
            check_whole(LocalFolder(folder), had.task)
        except ConfigError as error:
            raise ConfigError(
                f"{str(folder)!r} is not whole: {error}; pull it again, and overwrite it"
            ) from None
    return Pulled(folder, tasks.folder_task(folder))


def _check_extras(name: str, selection: SelectedFiles, to_serve: bool) -> None:
    """Before anything large is downloaded."""
    if selection.task in tasks.PIPELINE_TASKS and not selection.checkpoint:
        return  # an export takes tensors without any
    needs = ALSO_NEEDED.get(selection.task, ())
    library = "tokenizers" if "tokenizer.json" in needs else "openvino_genai"
    extras = ["genai"] if to_serve and needs and not find_spec(library) else []
    if selection.checkpoint and not converting.can_convert(name, selection.architecture):
        extras.append("export")
    if extras:
        need = "must be converted to OpenVINO's format" if "export" in extras else "needs a tokenizer"
        raise ConfigError(f"{name!r} {need}; run: pip install 'tensorgate[{','.join(extras)}]'")


def _build(origin: Origin, selection: SelectedFiles, options: PullOptions, stage: StagingArea) -> str | None:
    """Fill `stage.result`. Returns the format that the weights were converted to, if they were."""
    downloads = stage.work / (origin.commit or "local")
    if origin.commit is None:  # the originals may have changed since an earlier attempt
        shutil.rmtree(downloads, ignore_errors=True)
    places = dict(selection.files)
    homes = {file: posixpath.dirname(place) for place, file in places.items()}
    for file in (*selection.files.values(), *selection.checkpoint):
        origin.fetch(file, downloads)
        for part in references.parts_of(file, downloads / file, origin.files):
            if part not in places.values():
                origin.fetch(part, downloads)
            beside = part.removeprefix(file.removesuffix(posixpath.basename(file)))
            place = posixpath.join(homes.get(file, ""), beside)
            if places.setdefault(place, part) != part:
                raise ConfigError(f"{part!r} and {places[place]!r} would be one file; rename one of them")
    weight_format = None
    if selection.checkpoint:
        usual = options.default_format or converting.usual_format(downloads, selection.task)
        weight_format = options.weight_format or usual
        _refuse_stubs(downloads)
        log.info("converting %r to OpenVINO's format with %s weights", origin.name, weight_format)
        converting.convert(downloads, stage.result, selection.task, weight_format, options.export_arguments)
    for place, file in places.items():
        if not (kept := _new_file(stage.result, place)).exists():  # else the converter has written its own
            (downloads / file).rename(kept)
    return weight_format


def _tensor_model(url: str, options: PullOptions, folder: Path | None, overwrite: bool) -> Pulled:
    """Code is refused here, since what has been pulled counts as local."""
    file = hub.download(url)
    if not options.allow_remote_code and (code := code_in(file)):
        raise remote_code_refusal(code, url)
    if folder is None:
        return Pulled(file.parent if file.name == MLMODEL else file, None)
    with staged(folder, overwrite) as stage:
        if stage:
            for name in (file.name, *references.parts_beside(file)):
                trusted = (
                    options.allow_remote_code or name == file.name or file.name == MLMODEL
                )  # checked above
                shutil.copyfile(file.parent / name, _new_file(stage.result, name, trusted))
            _finish(stage.result, Receipt(source=url))
    return Pulled(folder, None)


def _new_file(folder: Path, name: str, trusted: bool = False) -> Path:
    """A repository chooses the names that its model refers to, and must not reach the server through them."""
    if _OBEYED.fullmatch(name) and not (trusted or name.startswith("assets")):
        raise ConfigError(f"the model refers to {name!r}, which a server would take for its own; rename it")
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    return folder / name


def _finish(folder: Path, receipt: Receipt) -> None:
    _refuse_stubs(folder)
    check_whole(LocalFolder(folder), receipt.task)
    (folder / RECEIPT).write_bytes(msgspec.json.format(msgspec.json.encode(receipt)) + b"\n")


def _refuse_stubs(folder: Path) -> None:
    """A clone without Git LFS, or a copy that broke off, has every file by name."""
    for name in references.files_under(folder):
        with (folder / name).open("rb") as file:
            head = file.read(len(_LFS_POINTER))
        if head == _LFS_POINTER:
            raise ConfigError(f"{name!r} is a Git LFS pointer; run `git lfs pull` in the model's clone")
        if name.endswith(".onnx") and head.startswith(_ONNX_START) and outline(folder / name) is None:
            raise ConfigError(f"{name!r} is cut short or damaged where it comes from")
