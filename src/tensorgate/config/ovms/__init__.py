"""What OVMS's config.json asks to serve, with some optional keys of our own.

Every file is read afresh at each poll, and parsed when it differs.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from msgspec.structs import replace

from tensorgate.config import graphs, pipelines
from tensorgate.config.files import BadValue, prefixed, read_text
from tensorgate.config.ovms.document import Document, Place
from tensorgate.config.ovms.entries import Config, GraphEntry, ModelEntry, Subconfig, chosen_metrics
from tensorgate.config.ovms.models import locate, model_spec, refuse_misspellings
from tensorgate.config.specs import Invalid, ModelSpec, Spec
from tensorgate.core.scheduling.settings import SequenceLimits as SequenceLimits
from tensorgate.errors import ConfigError

log = logging.getLogger(__name__)

C = TypeVar("C", bound=Subconfig)


class _Parsed(NamedTuple, Generic[C]):
    document: Document
    content: C
    specs: dict[tuple[Place, str], Spec]
    """The models translated so far, by place and location."""
    marked: dict[Place, tuple[str, object, Spec]]
    """Entries that are plain models: the folder, its mark when it was last examined, and the spec."""


class _File(Generic[C]):
    """A config file, which is parsed again only when its text has changed."""

    def __init__(self, path: Path, kind: type[C], defaults: ModelSpec) -> None:
        self.path = path.absolute()
        self._kind = kind
        self._defaults = defaults
        self._parsed: _Parsed[C] | None = None

    def read(self) -> _Parsed[C]:
        text = read_text(self.path)
        if self._parsed is None or self._parsed.document.text != text:
            document = Document(text, repr(str(self.path)))
            self._parsed = _Parsed(document, document.convert(self._kind), {}, {})
        return self._parsed

    def model(self, parsed: _Parsed[C], place: Place, entry: ModelEntry) -> Spec:
        key = (place, locate(entry.base_path or self._unstated_path(entry.name), self.path.parent))
        if key not in parsed.specs:
            refuse_misspellings(parsed.document.at(place))
            parsed.specs[key] = model_spec(entry, key[1], self._defaults)
        return parsed.specs[key]

    def _unstated_path(self, name: str) -> str:
        """OVMS looks for versions beside the file. With none there, the key was more likely misspelled."""
        folder = self.path.parent
        if any(child.name.isdecimal() for child in folder.glob("[0-9]*/")):
            return "."
        if (folder / name).is_dir():
            return name
        raise BadValue("base_path is missing; give the folder that holds the model's versions", "base_path")


class _GraphsAndModels:
    """The base of both kinds of source. It adds the models that come with graphs, under one namespace."""

    def __init__(self, defaults: ModelSpec, main_file: Path | None = None) -> None:
        self._defaults = defaults
        self._main_file = main_file
        self._subconfigs: dict[str, _File[Subconfig]] = {}
        self._graph_models: dict[str, list[Spec]] = {}
        """By graph, the models of its subconfig as it last could be read."""
        self._warned: set[str] = set()
        self._warnings: list[str] = []

    def _graph(self, entry: GraphEntry, folder: str) -> Spec | None:
        found = None
        if "://" not in folder:
            found = graphs.graph_spec(
                entry.name, Path(folder), self._defaults, entry.graph_path, entry.subconfig
            )
        spec, subconfig = found or (None, None)
        if isinstance(spec, Invalid):  # the graph that serves may still need its models
            return spec
        if spec and (ignored := _model_keys(entry)):
            self._warnings.append(f"{entry.name!r} is a graph, which ignores {', '.join(ignored)}")
        if subconfig is None or subconfig.absolute() == self._main_file:
            self._graph_models.pop(entry.name, None)
        else:
            file = self._subconfigs.get(entry.name)
            if file is None or file.path != subconfig.absolute():
                file = self._subconfigs[entry.name] = _File(subconfig, Subconfig, self._defaults)
            self._graph_models[entry.name] = _models(file)
            self._warnings += file.read().document.warnings
        return spec and replace(
            spec,
            isolation=entry.isolation or spec.isolation,
            hang_s=entry.hang_seconds or spec.hang_s,
            ray=entry.ray or spec.ray,
            pinned=entry.pinned,
        )

    def _with_graph_models(self, declared: Sequence[Spec]) -> list[Spec]:
        """Add the graphs' models. Of two specs with one name, the first wins."""
        names = {spec.name for spec in declared}
        self._subconfigs = {name: file for name, file in self._subconfigs.items() if name in names}
        self._graph_models = {name: specs for name, specs in self._graph_models.items() if name in names}
        chosen: dict[str, Spec] = {}
        for spec in [*declared, *(spec for specs in self._graph_models.values() for spec in specs)]:
            if chosen.setdefault(spec.name, spec) != spec:
                self._warnings.append(f"several entries are named {spec.name!r}; only the first is served")
        for warning in dict.fromkeys(self._warnings):
            if warning not in self._warned:
                log.warning("%s", warning)
        self._warned, self._warnings = set(self._warnings), []
        return list(chosen.values())


class ConfigFile(_GraphsAndModels):
    """The source of the models, graphs and pipelines that a config.json lists.

    `specs` reads the file afresh. It raises `ConfigError` if the file is not JSON or breaks the schema, but
    an entry with a bad value only becomes an `Invalid` spec.
    """

    def __init__(
        self,
        path: Path,
        defaults: ModelSpec,
        mark: Callable[[str], object] | None = None,
        recognise: Callable[[Spec], Spec] = lambda spec: spec,
    ) -> None:
        """`mark` gives the same object for as long as nothing in a folder changes.

        `recognise` gives what a model amounts to once its files have been seen.
        """
        super().__init__(defaults, path.absolute())
        self._file = _File(path, Config, self._defaults)
        self._last: Sequence[Spec] = []
        self._mark = mark
        self._recognise = recognise

    def specs(self) -> Sequence[Spec]:
        parsed = self._file.read()
        self._warnings += parsed.document.warnings
        if parsed.content.custom_loader_config_list:
            where = parsed.document.where(("custom_loader_config_list",))
            self._warnings.append(f"{where}: C++ custom loaders are not supported, nor models that use them")
        specs = self._with_graph_models(
            [_or_invalid(parsed.document, *each) for each in self._entries(parsed)]
        )
        self._last = pipelines.protect_nodes(specs, self._last)
        return self._last

    def metrics(self) -> tuple[str, ...] | None:
        """The `ovms_*` metrics that the file turns on, or None if it does not speak of metrics."""
        document, content, *_ = self._file.read()
        if not (wanted := content.monitoring and content.monitoring.metrics):
            return None
        with prefixed(document.where(("monitoring", "metrics", "metrics_list"))):
            return chosen_metrics(wanted.metrics_list) if wanted.enable else ()

    def _entries(self, parsed: _Parsed[Config]) -> Iterator[tuple[Place, str, Callable[[], Spec]]]:
        content = parsed.content
        for index, item in enumerate(content.model_config_list):
            place = ("model_config_list", index, "config")
            yield place, item.config.name, partial(self._model_or_graph, parsed, place, item.config)
        for index, graph in enumerate(content.mediapipe_config_list):
            yield ("mediapipe_config_list", index), graph.name, partial(self._listed_graph, graph)
        libraries, folder = content.custom_node_library_config_list, self._file.path.parent
        for index, pipeline in enumerate(content.pipeline_config_list):
            make = partial(pipelines.pipeline_spec, pipeline, libraries, folder, self._defaults)
            yield ("pipeline_config_list", index), pipeline.name, make

    def _model_or_graph(self, parsed: _Parsed[Config], place: Place, entry: ModelEntry) -> Spec:
        known = parsed.marked.get(place)
        folder = known[0] if known else self._folder(entry)
        local = entry.base_path and not entry.graph_path and "://" not in folder
        mark = self._mark(folder) if self._mark and local else None
        if known and known[1] is mark:
            return known[2]
        spec = self._graph(entry, folder) or self._recognise(self._file.model(parsed, place, entry))
        if mark and isinstance(spec, ModelSpec):
            parsed.marked[place] = folder, mark, spec
        return spec

    def _listed_graph(self, entry: GraphEntry) -> Spec:
        if spec := self._graph(entry, folder := self._folder(entry)):
            return spec
        raise ConfigError(f"there is no {entry.graph_path or 'graph.pbtxt'!r} in the local folder {folder!r}")

    def _folder(self, entry: GraphEntry) -> str:
        return locate(entry.base_path or entry.name, self._file.path.parent)


class SingleModel(_GraphsAndModels):
    """One model or graph, described by flags. Raises at once if they are malformed."""

    def __init__(self, entry: ModelEntry, defaults: ModelSpec, recognise: Callable[[Spec], Spec]) -> None:
        super().__init__(defaults)
        self._recognise = recognise
        self._entry = entry
        path = entry.base_path or ""
        self._location = locate(path, Path()) if "://" in path else str(Path(path).absolute())
        self._model = model_spec(entry, self._location, self._defaults)

    def specs(self) -> Sequence[Spec]:
        return self._with_graph_models(
            [self._graph(self._entry, self._location) or self._recognise(self._model)]
        )


def subconfig_specs(file: Path, defaults: ModelSpec) -> list[Spec]:
    """The models that a graph's subconfig lists."""
    return _models(_File(file, Subconfig, defaults))


def _models(file: _File[Subconfig]) -> list[Spec]:
    parsed = file.read()
    specs = []
    for index, item in enumerate(parsed.content.model_config_list):
        place = ("model_config_list", index, "config")
        make = partial(file.model, parsed, place, item.config)
        specs.append(_or_invalid(parsed.document, place, item.config.name, make))
    return specs


def _model_keys(entry: GraphEntry) -> list[str]:
    """The keys that it sets and that only a model can use."""
    bare = ModelEntry(name=entry.name)
    keys = (key for key in entry.__struct_fields__ if key not in GraphEntry.__struct_fields__)
    return [key for key in keys if getattr(entry, key) != getattr(bare, key)]


def _or_invalid(document: Document, place: Place, name: str, make: Callable[[], Spec]) -> Spec:
    try:
        spec = make()
        if isinstance(spec, Invalid):
            raise ConfigError(spec.reason)
        return spec
    except (ConfigError, OSError, ValueError) as error:  # the last two are for paths the system refuses
        if isinstance(error, BadValue) and error.key:
            place = (*place, error.key)
        return Invalid(name=name, reason=f"{document.where(place)}: {error}")
