"""The one place that knows every kind of source and every kind of servable."""

import os
import re
from dataclasses import replace
from pathlib import Path

from tensorgate import runtimes
from tensorgate.config.formats import the_model_file
from tensorgate.config.specs import ModelSpec, Source, Spec
from tensorgate.errors import ConfigError
from tensorgate.metrics.stats import Stats
from tensorgate.repository.sources import FileSource, HubSource
from tensorgate.repository.stores import Stores
from tensorgate.scheduling.batching import choose_batcher
from tensorgate.scheduling.model import Model
from tensorgate.scheduling.workers import Workers
from tensorgate.servable import Leaser, Servable

_NAMED = re.compile(r"(?P<name>[^=/:]+(?:/[^=/:]+)?)=(?P<location>.+)")


def open_source(source: str | os.PathLike[str], stores: Stores, defaults: ModelSpec) -> Source:
    """Interpret `[NAME=]SOURCE`. A path that exists is never split at an `=`."""
    name, location = None, os.fspath(source)
    if (named := _NAMED.fullmatch(location)) and not Path(location).exists():
        name, location = named["name"], named["location"]
    if location.startswith("hf://"):
        return HubSource(location, name, defaults)
    if "://" not in location:
        location = os.path.expanduser(location)  # noqa: PTH111 - a shell leaves the ~ in NAME=~/model alone
    return FileSource(stores[location], location, name, defaults)


class Builder:
    """Assembles a servable from its spec and the local copy of its files."""

    def __init__(self, workers: Workers, lease: Leaser) -> None:
        self._workers = workers
        self._lease = lease

    def __call__(self, spec: Spec, path: Path | None, stats: Stats) -> Servable:
        match spec:
            case ModelSpec() if path:
                return self._model(spec, path, stats)
        raise ConfigError(f"a {type(spec).__name__} cannot be served from {spec.location!r}")

    def _model(self, spec: ModelSpec, path: Path, stats: Stats) -> Servable:
        file = path / the_model_file(_file_names(path)) if path.is_dir() else path
        runner = runtimes.load(file, spec, self._workers.budget)
        if spec.class_labels:
            runner.description = replace(runner.description, class_labels=spec.class_labels)
        batcher = choose_batcher(spec.name, runner, spec.batching)
        stats.slots = stats.streams = runner.slots
        return Model(runner, batcher, self._workers, spec.queue, stats)


def _file_names(folder: Path) -> list[str]:
    return [file.name for file in folder.iterdir() if not file.name.startswith(".") and not file.is_dir()]
