"""Turns a `[NAME=]SOURCE` into specs, and notices when its contents change."""

import logging
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from msgspec.structs import replace

from tensorgate.backends import SIDE_FILE, Listing, tabular, unservable
from tensorgate.backends.huggingface import MODEL_FILES
from tensorgate.backends.registry import USUAL_STEMS, Found, find_models, find_named, what_it_holds
from tensorgate.config.graphs import GRAPH_FILE, GraphSpec, graph_spec, is_graph
from tensorgate.config.pipelines import PipelineSpec
from tensorgate.config.specs import Invalid, ModelSpec, Source, Spec
from tensorgate.errors import ConfigError, Error, Unavailable
from tensorgate.repository.disk import Disk, Mark
from tensorgate.repository.stores import Store, Stores, holds_rival, version_folders

log = logging.getLogger(__name__)

TRITON_CONFIG = "config.pbtxt"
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
    if location.lower().endswith(".json") and not _is_booster(location, stores):
        from tensorgate.config.ovms import ConfigFile

        if name or "://" in location:
            raise ConfigError(f"{location!r} is a config file, so it must be local and takes no NAME=")
        return ConfigFile(
            Path(location), defaults, mark=stores.disk.changes.mark, recognise=recognised_on_disk
        )
    return FileSource(stores[location], location, name, defaults)


def _is_booster(file: str, stores: Stores) -> bool:
    """XGBoost saves models as JSON too. A config file is never in a bucket, whatever one there holds."""
    if "://" in file:
        return PurePosixPath(file).name.lower() != "config.json"
    with suppress(Error):
        if Path(file).is_file():  # a pipe can be read only once
            head = stores.disk.read(file, tabular.HEAD_BYTES)
            return bool(tabular.booster_format(head) or unservable.explain(file, head))
    return False


@dataclass(slots=True, eq=False)
class Override:
    """A config.pbtxt that came with a load call."""

    text: bytes
    replaces: bytes | None = None
    """The folder's own config when this was first used, or nothing if it had none."""


class FileSource:
    """A model file, a folder holding a graph, a model or its versions, or a repository of any of those."""

    def __init__(self, store: Store, location: str, name: str | None, defaults: ModelSpec) -> None:
        self._store = store
        self._location = location.rstrip("/") if "://" in location else os.path.abspath(location)  # noqa: PTH100 - links must stay unresolved
        self._name = name
        self._defaults = defaults
        self._is_repository: bool | None = False if name else None
        self._held_files = self._is_model_file = False
        self._explained: Sequence[str] = ()
        self._triton: dict[str, tuple[dict[str | None, object], Spec]] = {}
        """What was looked up for each Triton configuration, such as its text and labels, and the result."""
        self._subconfigs: dict[str, tuple[bytes, Sequence[Spec]]] = {}
        self._children: dict[str, tuple[Mark, Sequence[Spec]]] = {}
        """What each folder on the disk held when it last changed."""
        self._loose: tuple[Sequence[str], list[Spec]] = ([], [])
        """The files beside those folders, and the models among them."""
        self.overrides: dict[str, Override] = {}
        """By name. Any thread may set one, and each lapses when the config that it stands in for changes."""

    def has_folder(self, name: str) -> bool:
        """Whether that name is, or would be, served from a folder of its own."""
        if (listing := self._store.list(self._location)) is None:
            return False
        if self._is_repository is False:
            return name == (self._name or PurePosixPath(self._location).name)
        return name in listing.folders

    def specs(self) -> Sequence[Spec]:
        path = PurePosixPath(self._location)
        listing = self._store.list(self._location)
        if listing is None:
            if (
                not self._is_model_file
            ):  # once it has been one, a half-written update is for its load to refuse
                self._is_model_file = bool(find_named(self._location, self._store.read))
            return [self._model(self._name or path.stem, self._location)]

        # Decided once, so that adding a file later cannot rename what clients already call.
        if self._is_repository is None:
            if self._is_one_servable(listing):
                self._is_repository = False
            elif _loose_models(listing) or listing.folders:
                self._is_repository = True
            else:
                if listing.files != self._explained and (sentence := what_it_holds(listing)):
                    log.warning("%r has no model to serve: %s", self._location, sentence)
                self._explained = listing.files
                return []
        elif not (listing.folders or listing.files) and self._held_files:
            reason = f"{self._location!r} is now empty, as if unmounted; what it held keeps serving"
            if self._is_repository or self._subconfigs:
                raise Unavailable(reason)
            # Its last spec would stand, and lead to a folder with no versions.
            return [Invalid(name=self._name or path.name, reason=reason)]
        self._held_files = bool(listing.folders or listing.files)
        if not self._is_repository:
            return self._graph_or_model(self._name or path.name, self._location, listing)

        specs = [spec for name in sorted(listing.folders) for spec in self._child(name)]
        for known in (self._children, self._triton, self._subconfigs):
            for gone in known.keys() - listing.folders:
                del known[gone]
        if listing.files != self._loose[0]:
            loose = [(found.stem, f"{self._location}/{found.match.file}") for found in _loose_models(listing)]
            self._loose = listing.files, [self._model(*each) for each in loose]
        return specs + self._loose[1]

    def _is_one_servable(self, listing: Listing) -> bool:
        if version_folders(listing) or TRITON_CONFIG in listing.files or self._has_graph(listing):
            return True
        if recognised(model := self._model("", self._location), listing) != model:
            return True
        models = find_models(listing)
        if len(models) != 1:
            return False
        match, stem = models[0].match, models[0].stem.lower()
        if match.file is None or match.whole_folder or (stem in USUAL_STEMS and match.priority >= 0):
            return True
        # Beside folders of models, a lone file is one model among them, and a model.py is a stray script.
        is_script = SIDE_FILE < match.priority < 0
        inside = (self._store.list(f"{self._location}/{name}") for name in listing.folders)
        return not any(
            version_folders(child)
            or (
                holds_rival(child, models)
                and not (is_script and all(map(_may_be_weights, find_models(child))))
            )
            or self._has_graph(child)
            for child in inside
            if child
        )

    @staticmethod
    def _has_graph(listing: Listing) -> bool:
        return GRAPH_FILE in listing.files and is_graph(listing.read(GRAPH_FILE, 4096))

    def _child(self, name: str) -> Sequence[Spec]:
        location = f"{self._location}/{name}"
        mark = self._store.changes.mark(location) if isinstance(self._store, Disk) else None
        if (known := self._children.get(name)) and known[0] is mark:
            return known[1]
        try:
            specs = self._graph_or_model(name, location, self._store.list(location))
        except Error as error:
            return [Invalid(name=name, reason=str(error)), *self._subconfigs.get(name, (b"", ()))[1]]
        if mark and isinstance(specs[-1], ModelSpec | PipelineSpec):  # a graph may be made of files elsewhere
            self._children[name] = mark, specs
        return specs

    def _graph_or_model(self, name: str, location: str, listing: Listing | None) -> Sequence[Spec]:
        """A graph comes after the models of its subconfig. Graphs are read from the local disk only."""
        may_be_graph = "://" not in location and name not in self.overrides
        found = graph_spec(name, Path(location), self._defaults) if may_be_graph else None
        if found is None:
            return [self._folder(name, location, listing)]
        graph, subconfig = found
        if subconfig:
            from tensorgate.config.ovms import subconfig_specs

            text = self._store.read(str(subconfig))
            if name not in self._subconfigs or self._subconfigs[name][0] != text:
                self._subconfigs[name] = text, subconfig_specs(subconfig, self._defaults)
        elif not isinstance(graph, Invalid):  # else the graph that serves may still need its models
            self._subconfigs.pop(name, None)
        return [*self._subconfigs.get(name, (b"", ()))[1], graph]

    def _folder(self, name: str, location: str, listing: Listing | None) -> Spec:
        spec = self._model(name, location)
        if listing is None:
            return spec
        if (config := self._config(name, listing)) is None:
            if spec.triton.auto_complete:
                return recognised(spec, listing)
            return Invalid(name=name, reason=f"it has no {TRITON_CONFIG}, and auto-completion is turned off")

        def look_up(file: str | None) -> bytes | str:
            """A file's content, or for None the name of the model's own file."""
            if file is None:
                return self._model_file(listing)
            return config if file == TRITON_CONFIG else listing.read(file)

        known = self._triton.get(name)
        if not known or any(look_up(file) != found for file, found in known[0].items()):
            seen: dict[str | None, Any] = {}

            def noted(file: str | None = None) -> Any:
                return seen.setdefault(file, look_up(file))

            self._triton[name] = known = seen, _configured(spec, noted, noted)
        # An ensemble's version folders are empty, and git and buckets keep no empty folders.
        is_bare = isinstance(known[1], PipelineSpec) and not version_folders(listing)
        return replace(known[1], location=None) if is_bare else known[1]

    def _model_file(self, listing: Listing) -> str:
        """The name of the file, or the SavedModel, that the newest version would serve."""
        newest = max(version_folders(listing), key=int, default=None)
        if not (version := self._store.list(f"{listing.location}/{newest}") if newest else listing):
            return ""
        if found := find_models(version):
            return found[0].match.file or ""
        return "model.savedmodel" if "model.savedmodel" in version.folders else ""

    def _config(self, name: str, listing: Listing) -> bytes | None:
        """The text of the Triton config that is in force."""
        own, chosen = None, self._defaults.triton.config_name
        others = (
            self._store.list(f"{listing.location}/configs")
            if chosen and "configs" in listing.folders
            else None
        )
        if others and f"{chosen}.pbtxt" in others.files:
            own = others.read(f"{chosen}.pbtxt")
        elif TRITON_CONFIG in listing.files:
            own = listing.read(TRITON_CONFIG)
        if override := self.overrides.get(name):
            if override.replaces in (None, own or b""):
                override.replaces = own or b""
                return override.text
            self.overrides.pop(name, None)
        return own

    def _model(self, name: str, location: str) -> ModelSpec:
        return replace(self._defaults, name=name, location=location)


class HubSource:
    """A model on the Hugging Face Hub, downloaded once."""

    def __init__(self, url: str, name: str | None, defaults: ModelSpec) -> None:
        from tensorgate.repository import hub

        self._url = url
        self._model = replace(defaults, name=name or hub.parse(url).name)
        self._specs: list[Spec] = []

    def specs(self) -> Sequence[Spec]:
        if not self._specs:
            from tensorgate.repository.pulling import PullOptions, pull

            path, task = pull(
                self._url, PullOptions(to_serve=True, allow_remote_code=self._model.allow_remote_code)
            )
            model = replace(self._model, location=str(path))
            self._specs = [replace(model, task=task)]
        return self._specs


def recognised(model: ModelSpec, listing: Listing) -> Spec:
    """What `model` amounts to, given its folder. An export from Hugging Face is served for its task."""
    if model.task or version_folders(listing):
        return model
    try:
        found = find_models(listing._replace(unversioned=True))
    except ConfigError as error:
        return Invalid(name=model.name, reason=str(error))
    task = found[0].backends[0].name if found else None
    return replace(model, task=task) if task in MODEL_FILES else model


def recognised_on_disk(model: Spec) -> Spec:
    """`recognised`, for an entry of a config file."""
    if isinstance(model, ModelSpec) and "://" not in (model.location or "://"):
        with suppress(Error):  # it is reported when the versions are sought
            if listing := Disk().list(model.location or ""):
                return recognised(model, listing)
    return model


def underlying(spec: Spec, path: Path | None) -> tuple[Spec, Path | None]:
    """A stock generative graph stands for a model with files of its own. Any other spec stands for itself."""
    if isinstance(spec, GraphSpec):
        from tensorgate.graphs.ovms_generative import translate

        if generative := translate(spec):
            return generative, Path(generative.location or "")
    return spec, path


def _may_be_weights(found: Found) -> bool:
    """Whether it is a pickle or the like, which a model.py is apt to keep in a folder of its own."""
    return found.backends[0].runs_code and not (found.match.file or "").lower().endswith(".py")


def _loose_models(listing: Listing) -> list[Found]:
    """The files in a repository's own folder that are models.

    No script runs there. Nor does a pickle beside folders or networks, whose scaler or labels it may be.
    """
    models = [found for found in find_models(listing) if found.match.file and found.match.priority >= 0]
    stems = {"model.py", *(found.stem for found in models)}
    rest = [file for file in listing.files if stems.isdisjoint((file.lower(), PurePosixPath(file).stem))]
    return models + [
        found
        for found in find_models(listing._replace(files=rest))
        if found.match.priority <= SIDE_FILE
        if not (found.backends[0].runs_code and (models or listing.folders))
    ]


def _configured(spec: ModelSpec, read: Callable[[str], bytes], model_file: Callable[[], str]) -> Spec:
    from tensorgate.config.triton import apply_config

    try:
        return apply_config(spec, read, model_file)
    except ConfigError as error:
        return Invalid(name=spec.name, reason=str(error))
