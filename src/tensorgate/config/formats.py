"""Which file in a folder is the model."""

from collections.abc import Iterable
from pathlib import PurePath

from tensorgate.errors import ConfigError

FORMAT_BY_SUFFIX = {
    ".xml": "ir",
    ".onnx": "onnx",
    ".pdmodel": "paddle",
    ".pb": "graphdef",
    ".tflite": "tflite",
}
"""In order of preference."""

PYTHON_MODEL = "model.py"
"""The only script that is ever run without being named."""
MAPPING_FILE = "mapping_config.json"

_SAVED_MODEL = ("saved_model.pb", "saved_model.pbtxt")
_USUAL_STEMS = ("model", "openvino_model")


def format_of(file_name: str) -> str | None:
    """Scripts have no format, so that nothing which searches the hub or a repository can pick one."""
    name = file_name.lower()
    return "savedmodel" if name in _SAVED_MODEL else FORMAT_BY_SUFFIX.get(PurePath(name).suffix)


def belongs_to(model_file: str, file_name: str) -> bool:
    """Whether a file beside a model's is a part of that model. Weights share its stem."""
    return file_name.startswith(f"{PurePath(model_file).stem}.") or file_name == MAPPING_FILE


def is_python(file_name: str) -> bool:
    return file_name.lower().endswith(".py")


def python_model(file_names: Iterable[str]) -> str | None:
    """The script that is a folder's model. Beside another model or a graph, it is only a part of that."""
    names = sorted(file_names)
    if any(format_of(name) or name.lower() == "graph.pbtxt" for name in names):
        return None
    return next((name for name in reversed(names) if name.lower() == PYTHON_MODEL), None)


def model_files(file_names: Iterable[str]) -> list[str]:
    """One file for each model among the names. Of files that share a stem, the preferred format wins."""
    models = sorted(name for name in file_names if format_of(name))
    if saved := [name for name in models if format_of(name) == "savedmodel"]:
        return saved[:1]  # the other .pb files beside it are its parts
    by_stem: dict[str, str] = {}
    for name in sorted(models, key=_preference):
        by_stem.setdefault(PurePath(name).stem, name)
    return list(by_stem.values())


def the_model_file(file_names: Iterable[str]) -> str:
    """The model in a folder that should hold one."""
    names = list(file_names)
    if script := python_model(names):
        return script
    found = model_files(names)
    if not found:
        raise ConfigError(
            f"no model file found; expected {PYTHON_MODEL} or one ending in {', '.join(FORMAT_BY_SUFFIX)}"
        )
    best = [name for name in found if _preference(name) == _preference(found[0])]
    usual = [name for name in best if PurePath(name).stem.lower() in _USUAL_STEMS]
    if len(best) > 1 and len(usual) != 1:
        raise ConfigError(f"found several models, {best}; keep one, or name one of them 'model'")
    return (usual or best)[0]


def _preference(file_name: str) -> int:
    suffix = PurePath(file_name).suffix.lower()
    return list(FORMAT_BY_SUFFIX).index(suffix) if suffix in FORMAT_BY_SUFFIX else 0
