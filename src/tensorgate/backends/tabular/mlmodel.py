"""The file `MLmodel`, which says what an MLflow model's folder holds and what the model takes."""

import json
import re
from collections.abc import Callable
from functools import lru_cache
from importlib import metadata
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct

from tensorgate.backends import SIDE_FILE, Listing, Match
from tensorgate.config.files import decode, read_bytes, read_text
from tensorgate.core.tables import Column, Table
from tensorgate.core.tensors import BYTES, DTYPES
from tensorgate.errors import ConfigError, Error

MLMODEL = "MLmodel"
NATIVE_FLAVORS = ("sklearn", "xgboost", "lightgbm", "onnx")

_NUMBERS = {"boolean": "BOOL", "integer": "INT32", "long": "INT64", "float": "FP32", "double": "FP64"}
_TEXTS = ("string", "datetime", "binary")
_PINNED = re.compile(r"^\s*([\w.-]+)(?:\[.*\])?\s*==\s*([\w.]+)", re.MULTILINE)


class TensorField(Struct):
    dtype: str
    shape: list[int]


class Field(Struct, rename={"tensor": "tensor-spec"}):
    """A column or a tensor of a signature."""

    type: str
    name: str | int | None = None
    required: bool = True
    tensor: TensorField | None = None

    @property
    def dtype(self) -> np.dtype[Any] | None:
        """None for the nested types, which no tensor holds."""
        if self.tensor:
            is_number = self.tensor.dtype.startswith(("bool", "int", "uint", "float"))
            return np.dtype(self.tensor.dtype) if is_number else BYTES
        return BYTES if self.type in _TEXTS else DTYPES.get(_NUMBERS.get(self.type, ""))


class MLModel(Struct):
    flavors: dict[str, dict[str, Any]]
    signature: dict[str, Any] | None = None

    def fields(self, side: str) -> list[Field]:
        return msgspec.convert(json.loads((self.signature or {}).get(side) or "[]"), list[Field])

    @property
    def params(self) -> list[str]:
        return [each["name"] for each in json.loads((self.signature or {}).get("params") or "[]")]

    @property
    def pyfunc(self) -> dict[str, Any]:
        return self.flavors.get("python_function", {})

    @property
    def native_flavor(self) -> str | None:
        """The flavour to run without MLflow. None if MLflow's own code has a part in the answer."""
        flavor = next((name for name in NATIVE_FLAVORS if name in self.flavors), None)
        if flavor is None or not self.pyfunc:
            return flavor
        is_plain = (
            self.pyfunc.get("loader_module") == f"mlflow.{flavor}"
            and self.pyfunc.get("predict_fn", "predict") in ("predict", "predict_proba")
            and not (self.pyfunc.get("code") or self.flavors[flavor].get("code") or self.params)
            and all(each.type in (*_NUMBERS, "string", "tensor") for each in self.fields("inputs"))
        )
        return flavor if is_plain or flavor == "onnx" else None

    def model_file(self, folder: Path) -> tuple[Path, str]:
        """The file of the native flavour, and its format: onnx, xgboost, lightgbm, skops or pickle."""
        kind = self.native_flavor or ""
        settings = self.flavors[kind]
        name = Path(str(settings.get("pickled_model") or settings.get("data")))
        if name.is_absolute() or ".." in name.parts or not (folder / name).is_file():
            raise ConfigError(f"{MLMODEL!r} names the file {str(name)!r}, which is not in its folder")
        if kind == "onnx" and name.suffix != ".onnx":
            raise ConfigError(f"{MLMODEL!r} names {str(name)!r} as its ONNX file; expected NAME.onnx")
        if kind == "sklearn" or (kind == "lightgbm" and "LGBM" in settings.get("model_class", "")):
            kind = "skops" if settings.get("serialization_format") == "skops" else "pickle"
        return folder / name, kind

    def table(self) -> Table | None:
        """None if there is no signature, or if it is of tensors other than one matrix."""
        fields = self.fields("inputs")
        if fields and not fields[0].tensor:
            columns = (
                Column(str(place if each.name is None else each.name), each.dtype, each.required)
                for place, each in enumerate(fields)
            )
            return Table(tuple(columns), named=isinstance(fields[0].name, str), declared=True)
        if len(fields) == 1 and (tensor := fields[0].tensor) and fields[0].dtype != BYTES:
            width = tensor.shape[1] if len(tensor.shape) == 2 else 0
            if width > 0:
                return Table(
                    tuple(Column(str(place), fields[0].dtype) for place in range(width)), declared=True
                )
        return None


@lru_cache(256)
def parse(data: bytes) -> MLModel:
    import yaml

    try:
        model = msgspec.convert(yaml.safe_load(decode(data, MLMODEL)), MLModel)
        model.fields("inputs"), model.fields("outputs"), model.params
    except (
        yaml.YAMLError,
        msgspec.ValidationError,
        ValueError,
        TypeError,
        KeyError,
        RecursionError,
    ) as error:
        raise ConfigError(f"{MLMODEL!r} cannot be read: {' '.join(str(error).split())}") from None
    return model


def read(file: Path) -> MLModel:
    return parse(read_bytes(file))


def detector(native: bool) -> Callable[[Listing], list[Match]]:
    """The `detect` for the flavours that we run, or for all others."""

    def detect(listing: Listing) -> list[Match]:
        if MLMODEL not in listing.files:
            return []
        try:
            model = parse(listing.read(MLMODEL))
            flavor, is_own_script = model.native_flavor, "model.py" in str(model.pyfunc)
        except Error:
            flavor, is_own_script = "unreadable", False  # so that its load says why
        if bool(flavor) != native or ("model.py" in listing.files and not is_own_script):
            return []
        # Like a pickle, the folder may be a part of a model above it. It outranks only its own files.
        priority = 110 if flavor == "onnx" or is_own_script else SIDE_FILE
        return [Match(MLMODEL, priority, whole_folder=True)]

    return detect


def version_differences(folder: Path) -> dict[str, tuple[str, str]]:
    """The libraries in the folder's requirements.txt that are installed in another version."""
    file, differences = folder / "requirements.txt", {}
    for name, pinned in _PINNED.findall(read_text(file, "replace") if file.is_file() else ""):
        for variant in (name, f"{name}-cpu"):
            if found := next(iter(metadata.distributions(name=variant)), None):
                if found.version.partition("+")[0] != pinned and name != "mlflow":
                    differences[name] = (pinned, found.version)
                break
    return differences
