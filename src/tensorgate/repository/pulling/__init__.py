"""Makes a folder that can be served from a model on the Hugging Face Hub, or from a local PyTorch one."""

import logging
import shutil
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import msgspec

from tensorgate.config import tasks
from tensorgate.config.generative import Task
from tensorgate.config.tasks import RECEIPT, Receipt
from tensorgate.errors import ConfigError, Unavailable
from tensorgate.repository import hub
from tensorgate.repository.pulling import converting
from tensorgate.repository.pulling.origins import LocalFolder, Origin, Remote
from tensorgate.repository.pulling.plans import Plan, Wishes, make_plan
from tensorgate.repository.pulling.staging import is_model_folder, staged

__all__ = ["Pulled", "Wishes", "pull"]

log = logging.getLogger(__name__)


class Pulled(NamedTuple):
    path: Path
    task: Task | None
    """None for a model that takes tensors."""


def pull(source: str, wishes: Wishes, folder: Path | None = None, overwrite: bool = False) -> Pulled:
    """Without a `folder`, the model goes to the cache. One that is already there needs no network."""
    ref = hub.parse(source) if source.startswith("hf://") else None
    target = folder.resolve() if folder else _in_cache(source, ref, wishes)
    if not overwrite and is_model_folder(target):
        return _reuse(target, source, wishes)
    if ref and ref.path:
        if wishes.task or wishes.converts:
            raise ConfigError(f"{source!r} is taken as it is; to convert it or give it a task, drop the path")
        return _tensor_model(source, folder and target, overwrite)
    try:
        origin: Origin = Remote(ref) if ref else LocalFolder(Path(source))
    except Unavailable:
        if wishes.task or wishes.converts or overwrite or (ref and _looks_generative(ref)):
            raise
        return _tensor_model(source, folder and target, overwrite)  # the Hub's own cache may have it
    if plan := make_plan(origin, wishes):
        _check_extras(origin.name, plan, wishes.to_serve)
        with staged(target, overwrite) as stage:
            if stage:
                _build(origin, plan, wishes, stage.work, stage.result)
                _sign(stage.result, source, origin.commit, plan.task, plan.weight_format)
        return _reuse(target, source, wishes)
    if ref and not wishes.converts:
        return _tensor_model(source, folder and target, overwrite)
    raise ConfigError(
        f"cannot tell the task of {origin.name!r}; give --task, one of {', '.join(tasks.MODEL_FILES)}"
    )


def _in_cache(source: str, ref: hub.HubRef | None, wishes: Wishes) -> Path:
    if ref is None:
        raise ConfigError(f"{source!r} is not hf://org/name; for a local folder, add --to FOLDER")
    variant = (ref.revision or "main", ref.path, wishes.task, wishes.weight_format, *wishes.export_arguments)
    return hub.assets() / "models" / ref.name / quote("+".join(filter(None, variant)), safe="+=")


def _looks_generative(ref: hub.HubRef) -> bool:
    """By the part of it that the Hub's cache holds. An outage must not turn it into a tensor model."""
    config = hub.client().try_to_load_from_cache(ref.name, tasks.CONFIG, revision=ref.revision)
    return isinstance(config, str) and bool(tasks.folder_task(Path(config).parent, ref.name))


def _reuse(folder: Path, source: str, wishes: Wishes) -> Pulled:
    if (folder / RECEIPT).is_file():
        had = tasks.parse((folder / RECEIPT).read_bytes(), Receipt, str(folder / RECEIPT))
        differences = (
            had.source.rstrip("/") != source.rstrip("/") and not folder.is_relative_to(hub.assets()),
            wishes.task not in (None, had.task),
            wishes.weight_format not in (None, had.weight_format),
        )
        if any(differences):
            raise ConfigError(
                f"{str(folder)!r} already holds {had.source!r} (task {had.task}, weights "
                f"{had.weight_format or 'as published'}); choose another folder, or overwrite this one"
            )
    return Pulled(folder, tasks.folder_task(folder))


def _check_extras(name: str, plan: Plan, to_serve: bool) -> None:
    """Before anything large is downloaded."""
    library = "tokenizers" if plan.task in ("embeddings", "rerank") else "openvino_genai"
    extras = ["genai"] if to_serve and not find_spec(library) else []
    if plan.weight_format and not converting.can_convert(name, plan.architecture):
        extras.append("export")
    if extras:
        need = "must be converted to OpenVINO's format" if "export" in extras else "is a generative model"
        raise ConfigError(f"{name!r} {need}; run: pip install 'tensorgate[{','.join(extras)}]'")


def _build(origin: Origin, plan: Plan, wishes: Wishes, work: Path, result: Path) -> None:
    downloads = work / (origin.commit or "local")
    origin.fetch(plan.files, downloads)
    if plan.weight_format is None:
        downloads.rename(result)
        return
    log.info("converting %r to OpenVINO's format with %s weights", origin.name, plan.weight_format)
    converting.convert(downloads, result, plan.task, plan.weight_format, wishes.export_arguments)
    for file in plan.kept:
        (result / file).parent.mkdir(exist_ok=True)
        shutil.copyfile(downloads / file, result / file)


def _tensor_model(url: str, folder: Path | None, overwrite: bool) -> Pulled:
    file = hub.download(url)
    if folder is None:
        return Pulled(file, None)
    with staged(folder, overwrite) as stage:
        if stage:
            for name in {file.name, *hub.companions(file)}:
                if (part := file.parent / name).exists():
                    (stage.result / name).parent.mkdir(parents=True, exist_ok=True)
                    (shutil.copytree if part.is_dir() else shutil.copyfile)(part, stage.result / name)
            _sign(stage.result, url)
    return Pulled(folder, None)


def _sign(
    folder: Path, source: str, commit: str | None = None, task: Task | None = None, weights: str | None = None
) -> None:
    receipt = Receipt(source=source, commit=commit, task=task, weight_format=weights)
    (folder / RECEIPT).write_bytes(msgspec.json.format(msgspec.json.encode(receipt)) + b"\n")
