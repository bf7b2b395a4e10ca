"""Tells PyTorch's models from its other files, which share their suffixes, without importing PyTorch."""

import re
import zipfile
from pathlib import Path, PurePath
from typing import Annotated

from msgspec import Meta, Struct

from tensorgate.backends import Listing, Match, by_suffix
from tensorgate.errors import ConfigError, Error

TORCHSCRIPT_SUFFIXES = (".pt", ".pth", ".torchscript")
GRAPH_MEMBERS = ("models/model.json", "serialized_exported_program.json")
"""Where a `.pt2` archive has its graph, since and before PyTorch 2.8."""

_EXPORTS = (".onnx", ".ort", ".tflite", ".pdmodel")
_STARTS_AS_A_MODEL = re.compile(rb"PK\x03\x04.{26}[^/]+/(?:data/|extra/|data\.pkl.{0,200}c__torch__)", re.S)
_HOW_TO_EXPORT = 'torch.export.save(torch.export.export(model.eval(), example_inputs), "model.pt2")'


class Declared(Struct, frozen=True, forbid_unknown_fields=True):
    """A tensor as the configuration describes it."""

    datatype: str
    shape: tuple[Annotated[int, Meta(ge=-1)], ...] | None = None


class TorchOptions(Struct, frozen=True, kw_only=True):
    inputs: dict[str, Declared] = {}
    """By the model's own names, or else by position: that in a name such as `INPUT__1`, or in this table."""
    outputs: dict[str, Declared] = {}
    training: bool = False
    """Serve a model whose dropout or batch normalisation was saved in training mode."""


def detect(listing: Listing) -> list[Match]:
    """Beside a `model.py`, these files are its weights, and beside one other network, its source.

    A checkpoint is a match only to be explained.
    """
    paths = {PurePath(file.lower()) for file in listing.files}
    networks = {path.stem for path in paths if path.suffix in _EXPORTS or path.name == "saved_model.pb"}
    networks |= {path.stem for path in paths if path.suffix == ".xml" and path.with_suffix(".bin") in paths}
    if PurePath("model.py") in paths or (len(networks) == 1 and not listing.folders):
        return []
    files = [file for file in listing.files if PurePath(file).suffix.lower() in TORCHSCRIPT_SUFFIXES]
    models = by_suffix(".pt2", 25)(listing)
    models += [Match(file, 20) for file in files if _may_be_a_model(listing, file)]
    return models or [Match(file, -2) for file in files if PurePath(file).stem.lower() == "model"]


def _may_be_a_model(listing: Listing, file: str) -> bool:
    try:
        return listing.named or bool(_STARTS_AS_A_MODEL.match(listing.read(file, 1024)))
    except Error:
        return True  # its load says what is wrong


def is_exported(file: Path) -> bool:
    """True for torch.export's format, and False for TorchScript. Any other file is refused."""
    with file.open("rb") as stream:
        pickled = stream.read(2**16)
    if pickled.startswith(b"PK"):
        try:
            with zipfile.ZipFile(file) as archive:
                members = {name.partition("/")[2] or name: name for name in archive.namelist()}
                if not members.keys().isdisjoint(GRAPH_MEMBERS) or "constants.pkl" in members:
                    return "constants.pkl" not in members
                if "data.pkl" in members:
                    pickled = archive.open(members["data.pkl"]).read(2**16)
        except zipfile.BadZipFile:
            raise ConfigError(f"{file.name!r} is cut short or damaged; copy it again") from None
        if any(name.startswith("data/aotinductor/") for name in members):
            raise ConfigError(
                f"{file.name!r} was compiled by AOTInductor; save the program itself with {_HOW_TO_EXPORT}"
            )
    if not pickled.startswith(b"\x80"):
        raise ConfigError(f"{file.name!r} is neither a torch.export archive nor TorchScript")
    if b"_parameters" in pickled and b"_modules" in pickled:
        what = "a pickled module, which needs its class's code; where you have that, run"
    else:
        what = "a state_dict or checkpoint, which has weights but no model; load it into your model, and run"
    raise ConfigError(f"{file.name!r} is {what} {_HOW_TO_EXPORT}")
