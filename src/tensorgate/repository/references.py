"""Finds the other files that a model's file refers to, so that a download leaves none of them behind."""

import os
import posixpath
import re
from collections.abc import Collection, Iterable
from pathlib import Path

from tensorgate.backends.llama_cpp import files as gguf_files
from tensorgate.backends.tabular.mlmodel import MLMODEL
from tensorgate.core.protos import wire
from tensorgate.core.protos.onnx_outline import external_files, external_tensors, outline
from tensorgate.errors import ConfigError, InvalidArgument, brief

WEIGHTS_SUFFIX = {".xml": ".bin", ".pdmodel": ".pdiparams"}
"""By suffix. These keep their weights in a file that has the model's stem."""

SAVED_MODEL_FOLDERS = ("variables/", "assets/", "assets.extra/")
_ASSET_NAME_FIELDS = (2, 6, 2)  # SavedModel.meta_graphs, MetaGraphDef.asset_file_def, AssetFileDef.filename
_IR_CONSTANT = re.compile(rb'offset="(\d{1,20})"\s+size="(\d{1,20})"')
_SHARD = re.compile(r"(variables/variables\.data)-\d{5}-of-(\d{5})")


def named_by(file: Path) -> set[str]:
    """The files that the model in `file` cannot load without, relative to its folder."""
    kind = file.suffix.lower()
    if kind in WEIGHTS_SUFFIX:
        return {file.with_suffix(WEIGHTS_SUFFIX[kind]).name}
    if kind == ".onnx":
        return set(external_files(outline(file)))
    if kind == ".gguf":
        return set(gguf_files.shards(file.name)) - {file.name}
    if file.name == MLMODEL:
        return files_under(file.parent) - {MLMODEL}
    if file.stem != "saved_model":
        return set()
    data = file.read_bytes()
    variables = {"variables/variables.index"} if re.search(rb"VarHandleOp|VariableV2", data) else set()
    return variables | {f"assets/{name}" for name in _asset_names(data)}


def spans_in(weights: Path, file: Path) -> list[tuple[int, int]]:
    """Where the tensors of the model in `file` begin and end in `weights`, if it says so."""
    kind, places = file.suffix.lower(), []
    if kind == ".xml" and file.with_suffix(".bin") == weights:
        places = _IR_CONSTANT.findall(file.read_bytes())
    elif kind == ".onnx" and file != weights:
        inside = (
            t for t in external_tensors(outline(file)) if file.parent / str(t.get("location")) == weights
        )
        places = [(tensor.get("offset", "0"), tensor.get("length", "")) for tensor in inside]
    numbers = (
        map(int, place) for place in places if all(each.isdigit() and each.isascii() for each in place)
    )
    return [(start, start + size) for start, size in numbers]


def parts_of(name: str, file: Path, files: Collection[str]) -> list[str]:
    """Those of `files` that belong to the model `name`, which has been fetched to `file`.

    Raises `ConfigError` if the model needs a file that is not among them.
    """
    if file.name == MLMODEL or file.suffix == ".py":  # it may use anything in its folder
        folder = name.removesuffix(file.name)
        return sorted(other for other in files if other.startswith(folder) and other != name)
    wanted = named_by(file)
    if gguf_files.is_gguf(name):
        folder = name.removesuffix(file.name)
        inside = (other.removeprefix(folder) for other in files if other.startswith(folder))
        wanted |= {*gguf_files.companions(file.name, [other for other in inside if "/" not in other])}
    if file.suffix.lower() == ".onnx" and f"{name}.json" in files:  # the settings of a Piper voice
        wanted.add(f"{file.name}.json")
    if file.stem == "saved_model":
        folder = name.removesuffix(file.name)
        beside = [other.removeprefix(folder) for other in files if other.startswith(folder)]
        wanted |= {other for other in beside if other.startswith(SAVED_MODEL_FOLDERS)}
        if "variables/variables.index" in wanted:
            shard = next(filter(None, map(_SHARD.fullmatch, beside)), None)
            count = int(shard[2]) if shard else 1
            wanted |= {f"variables/variables.data-{index:05}-of-{count:05}" for index in range(count)}
    return resolve(name, wanted, files)


def parts_beside(file: Path) -> list[str]:
    """`parts_of` a model on the local disk, relative to its folder."""
    return parts_of(file.name, file, files_under(file.parent))


def resolve(name: str, references: Iterable[str], files: Collection[str]) -> list[str]:
    """The files that the file `name` means by `references`. Each must be among `files`, within its folder."""
    found = set()
    for reference in sorted(references):
        relative = posixpath.normpath(reference)
        if relative.partition("/")[0] in ("", ".."):
            raise ConfigError(f"{name!r} refers to {brief(reference, 200)}, which lies outside its folder")
        if (path := posixpath.join(posixpath.dirname(name), relative)) not in files:
            raise ConfigError(f"{name!r} needs {brief(path, 200)}, which is missing")
        found.add(path)
    return sorted(found)


def files_under(folder: Path) -> set[str]:
    """The files in a local folder at any depth, named relative to it."""
    walk = os.walk(folder, followlinks=True)
    paths = (Path(parent, name) for parent, _, names in walk for name in names)
    return {str(path.relative_to(folder)) for path in paths if path.is_file()}


def _asset_names(saved_model: bytes) -> list[str]:
    values = [memoryview(saved_model)]
    try:
        for number in _ASSET_NAME_FIELDS:
            values = [value[slice(*span)] for value in values for span in wire.field_spans(value, number)]
    except InvalidArgument:  # the text format, or a file whose fault the runtime will name
        return []
    return [os.fsdecode(bytes(value)) for value in values]
