"""The model to tune, and the settings that are tried on it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from tensorgate.backends import registry
from tensorgate.cli.measuring.tuning.workload import TASKS
from tensorgate.config.ovms import ConfigFile
from tensorgate.config.ovms.document import Document
from tensorgate.config.ovms.entries import ModelEntry
from tensorgate.config.ovms.models import model_spec
from tensorgate.config.specs import Invalid, ModelSpec, Spec
from tensorgate.errors import ConfigError, brief, suggestion
from tensorgate.repository.sources import open_source
from tensorgate.repository.stores import Stores

_USUAL = ModelSpec(name="")

MAX_DIVISIONS = 4


@dataclass(frozen=True, slots=True)
class Int8Version:
    """A quantised copy of the model."""

    method: str
    folder: Path
    """A numbered version, whose parent can be served."""
    kept: tuple[str, ...]
    """The layers that stay at full precision."""
    layers: int

    def __str__(self) -> str:
        return f"INT8 {self.method} in {self.layers - len(self.kept)} of {self.layers} layers"


@dataclass(frozen=True, slots=True)
class Overrides:
    """Changes to a model's entry in config.json. With none, it is the default."""

    runtime: str | None = None
    slots: int | None = None
    threads: int | None = None
    max_rows: int | None = None
    """1 turns batching off."""
    lower_precision: bool = False
    """Lets OpenVINO compute in the device's smaller floats."""
    int8: Int8Version | None = None
    """Is served in place of the model's own files."""

    def keys(self) -> dict[str, Any]:
        keys = {
            "runtime": self.runtime,
            "nireq": self.slots,
            "threads": self.threads,
            "batching": "off" if self.max_rows == 1 else self.max_rows and {"max_size": self.max_rows},
            "full_precision": False if self.lower_precision else None,
        }
        return {key: value for key, value in keys.items() if value is not None}

    def __str__(self) -> str:
        words = [f"{self.runtime} {self.slots} x {self.threads}" if self.runtime else "default"]
        if self.max_rows:
            words.append("unbatched" if self.max_rows == 1 else f"up to {self.max_rows} rows")
        if self.int8:
            words.append(str(self.int8))
        return ", ".join(words + ["lower precision"] * self.lower_precision)


DEFAULT = Overrides()


def layouts(runtimes: Sequence[str], cores: int, lower_precision: bool) -> list[Overrides]:
    """The default, then each runtime with each division of the cores into runs at once and threads a run."""
    divisors = [threads for threads in range(1, cores + 1) if cores % threads == 0]
    spread = (round(step * (len(divisors) - 1) / (MAX_DIVISIONS - 1)) for step in range(MAX_DIVISIONS))
    counts = sorted({divisors[index] for index in spread})
    found = [Overrides(runtime, cores // threads, threads) for runtime in runtimes for threads in counts]
    if lower_precision:
        found += [replace(each, lower_precision=True) for each in found if each.runtime == "openvino"]
    return [DEFAULT, *found]


def batch_limits(layout: Overrides, in_flight: int, rows: int) -> list[Overrides]:
    """No batching, a slot's whole share of the calls in flight, and a quarter of that. A call has `rows`."""
    share = in_flight // (layout.slots or 1)
    calls = sorted({count for count in (share // 4, share) if count > 1})
    return [replace(layout, max_rows=limit) for limit in (1, *(count * rows for count in calls))]


@dataclass(frozen=True, slots=True)
class TunedModel:
    """The model to tune, as an entry of a config.json, so that what is measured is what is written."""

    entry: dict[str, Any]
    location: str
    config_file: Path | None
    """Where the entry comes from, unless it was made for a model's files."""
    task: str | None = None
    """As the entry states it, or as the model's files tell it."""

    @property
    def name(self) -> str:
        return str(self.entry["name"])

    def spec(self, settings: Overrides) -> ModelSpec:
        entry = msgspec.convert(self.entry | settings.keys() | {"task": self.task}, ModelEntry)
        spec = model_spec(entry, self.location, _USUAL)
        if settings.int8:
            return msgspec.structs.replace(spec, location=str(settings.int8.folder.parent), labels={})
        return spec

    def changes(self, settings: Overrides) -> dict[str, Any]:
        """To the entry. A numbered version is served for a task only if its entry states that."""
        if not settings.int8:
            return settings.keys()
        folder, keys = settings.int8.folder.parent, settings.keys()
        if str(folder) != self.location:
            is_near = self.config_file and folder.is_relative_to(base := self.config_file.absolute().parent)
            keys["base_path"] = str(folder.relative_to(base) if is_near else folder)
        return keys | ({"task": self.task} if self.task else {})

    def config(self, settings: Overrides) -> str:
        """The whole file. The user's is read again, so that an edit made meanwhile is kept."""
        if self.config_file:
            content = _content(self.config_file)
            _entry(content, self.name).update(self.changes(settings))
        else:
            content = {"model_config_list": [{"config": self.entry | self.changes(settings)}]}
        return json.dumps(content, indent=2, ensure_ascii=False) + "\n"


def find_subject(source: str, name: str | None) -> TunedModel:
    opened = open_source(source, Stores(), _USUAL)
    spec = _the_model({spec.name: spec for spec in opened.specs()}, name)
    location = spec.location or ""
    if isinstance(opened, ConfigFile):
        file = Path(source).expanduser()
        return TunedModel(_entry(_content(file), spec.name), location, file, spec.task)
    entry = {"name": spec.name, "base_path": location} | ({"task": spec.task} if spec.task else {})
    subject = TunedModel(entry, location, None, spec.task)
    if subject.spec(DEFAULT) != spec:
        raise ConfigError(
            f"model {spec.name!r} has settings, as from a config.pbtxt, that the result would lose; "
            "tune its model file, or a config.json that lists it"
        )
    return subject


def runtimes_for(path: Path) -> list[str]:
    """Those that may read a version's file, or one of the files in its folder."""
    if path.is_dir():
        folders = [path, *filter(Path.is_dir, path.rglob("*"))]
        models = [
            model for folder in folders for model in registry.find_models(registry.local_listing(folder))
        ]
    else:
        models = [registry.find_named(str(path))]
    return list(dict.fromkeys(each.name for model in models for each in model.backends if not each.runs_code))


def _the_model(specs: dict[str, Spec], name: str | None) -> ModelSpec:
    if name is None and len(specs) != 1:
        found = (
            f"{len(specs)} servables, {brief(list(specs))}; choose one with --model" if specs else "no model"
        )
        raise ConfigError(f"the source has {found}")
    name = name or next(iter(specs))
    if (spec := specs.get(name)) is None:
        raise ConfigError(f"the source has no model named {brief(name)}{suggestion(name, specs)}")
    if isinstance(spec, Invalid):
        raise ConfigError(spec.reason)
    if (
        not isinstance(spec, ModelSpec)
        or (spec.task and spec.task not in TASKS)
        or spec.sequence_limits
        or (spec.location or "").lower().endswith(".py")
    ):
        raise ConfigError(
            f"{name!r} is a pipeline, a graph, or a generative, speech, stateful or Python model, "
            "so it is not tuned"
        )
    return spec


def _content(file: Path) -> Any:
    return Document.read(file).value


def _entry(content: Any, name: str) -> dict[str, Any]:
    for item in content["model_config_list"]:
        if item["config"]["name"] == name:
            return item["config"]  # type: ignore[no-any-return]
    raise ConfigError(f"{name!r} is not in the file's own model_config_list; tune the file that lists it")
