"""The model to tune, as an entry of a config.json, so that what is measured is what is written."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from tensorgate.backends import registry
from tensorgate.cli.measuring.tuning.space import DEFAULT, Settings
from tensorgate.config.ovms.document import Document, suggestion
from tensorgate.config.ovms.entries import ModelEntry
from tensorgate.config.ovms.models import EntryContext, model_spec
from tensorgate.config.ovms.sources import ConfigFile
from tensorgate.config.specs import Invalid, ModelSpec, Spec
from tensorgate.engine.loading import open_source
from tensorgate.errors import ConfigError, brief
from tensorgate.repository.stores import Stores

_USUAL = ModelSpec(name="")


@dataclass(frozen=True, slots=True)
class Subject:
    entry: dict[str, Any]
    location: str
    config_file: Path | None
    """Where the entry comes from, unless it was made for a model's files."""

    @property
    def name(self) -> str:
        return str(self.entry["name"])

    def spec(self, settings: Settings) -> ModelSpec:
        entry = msgspec.convert(self.entry | settings.keys(), ModelEntry)
        return model_spec(entry, self.location, EntryContext(_USUAL))

    def config(self, settings: Settings) -> str:
        """The whole file. The user's is read again, so that an edit made meanwhile is kept."""
        if self.config_file:
            content = _content(self.config_file)
            _entry(content, self.name).update(settings.keys())
        else:
            content = {"model_config_list": [{"config": self.entry | settings.keys()}]}
        return json.dumps(content, indent=2, ensure_ascii=False) + "\n"


def find_subject(source: str, name: str | None) -> Subject:
    opened = open_source(source, Stores(), _USUAL)
    spec = _the_model({spec.name: spec for spec in opened.specs()}, name)
    location = spec.location or ""
    if isinstance(opened, ConfigFile):
        file = Path(source).expanduser()
        return Subject(_entry(_content(file), spec.name), location, file)
    subject = Subject({"name": spec.name, "base_path": location}, location, None)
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
    if not isinstance(spec, ModelSpec) or spec.sequences or (spec.location or "").lower().endswith(".py"):
        raise ConfigError(
            f"{name!r} is a pipeline, a graph, or a generative, stateful or Python model, so it is not tuned"
        )
    return spec


def _content(file: Path) -> Any:
    return Document.read(file).value


def _entry(content: Any, name: str) -> dict[str, Any]:
    for item in content["model_config_list"]:
        if item["config"]["name"] == name:
            return item["config"]  # type: ignore[no-any-return]
    raise ConfigError(f"{name!r} is not in the file's own model_config_list; tune the file that lists it")
