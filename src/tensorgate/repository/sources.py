"""Turns a `[NAME=]SOURCE` that names files into specs, and notices when its contents change."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath

from msgspec.structs import replace

from tensorgate.config.formats import FORMAT_BY_SUFFIX, format_of, is_python, model_files, python_model
from tensorgate.config.graphs import GRAPH_FILE, graph_spec
from tensorgate.config.specs import Invalid, ModelSpec, Spec
from tensorgate.config.tasks import export_spec, generative_spec
from tensorgate.errors import ConfigError, Error, Unavailable
from tensorgate.repository.changes import Mark
from tensorgate.repository.layout import version_folders
from tensorgate.repository.stores import Disk, Listing, Store

TRITON_CONFIG = "config.pbtxt"
_FOLDER_MODELS = ("model", "openvino_model", "saved_model")
"""A file with such a name is named by its folder."""


class FileSource:
    """A model file, a folder holding a graph, a model or its versions, or a repository of any of those."""

    def __init__(self, store: Store, location: str, name: str | None, defaults: ModelSpec) -> None:
        self._store = store
        self._location = location.rstrip("/") if "://" in location else os.path.abspath(location)  # noqa: PTH100 - links must stay unresolved
        self._name = name
        self._defaults = defaults
        self._is_repository: bool | None = False if name else None
        self._held_files = False
        self._triton: dict[str, tuple[bytes, Spec]] = {}
        self._subconfigs: dict[str, tuple[bytes, Sequence[Spec]]] = {}
        self._children: dict[str, tuple[Mark, Sequence[Spec]]] = {}
        """What each folder on the disk held when it last changed."""
        self._loose: tuple[list[str], list[Spec]] = ([], [])
        """The files beside those folders, and the models among them."""

    def specs(self) -> Sequence[Spec]:
        path = PurePosixPath(self._location)
        listing = self._store.list(self._location)
        if listing is None:
            if not format_of(path.name) and not is_python(path.name):
                raise ConfigError(
                    f"{self._location!r} is not a model file; "
                    f"expected one of {', '.join(FORMAT_BY_SUFFIX)}, .py"
                )
            return [self._model(self._name or path.stem, self._location)]

        # Decided once, so that adding a file later cannot rename what clients already call.
        if self._is_repository is None:
            if self._is_one_servable(listing):
                self._is_repository = False
            elif model_files(listing.files) or listing.folders:
                self._is_repository = True
            else:
                return []
        elif not (listing.folders or listing.files) and self._held_files:
            raise Unavailable(f"{self._location!r} is now empty, as if unmounted; what it held keeps serving")
        self._held_files = bool(listing.folders or listing.files)
        if not self._is_repository:
            return self._graph_or_model(self._name or path.name, self._location, listing)

        specs = [spec for name in sorted(listing.folders) for spec in self._child(name)]
        if len(self._children) > len(listing.folders):
            self._children.clear()
        if listing.files != self._loose[0]:
            files = ((PurePosixPath(file).stem, file) for file in model_files(listing.files))
            self._loose = (
                listing.files,
                [self._model(name, f"{self._location}/{file}") for name, file in files],
            )
        return specs + self._loose[1]

    def _is_one_servable(self, listing: Listing) -> bool:
        if version_folders(listing) or TRITON_CONFIG in listing.files or GRAPH_FILE in listing.files:
            return True
        if self._export(self._model("", self._location), listing):
            return True
        models = model_files(listing.files)
        if len(models) == 1 and PurePosixPath(models[0]).stem.lower() in _FOLDER_MODELS:
            return True
        # Beside folders of models, a lone file is one model among them, and a model.py is a stray script.
        return (len(models) == 1 or bool(python_model(listing.files))) and not self._holds_servables(listing)

    def _holds_servables(self, listing: Listing) -> bool:
        inside = (self._store.list(f"{self._location}/{name}") for name in listing.folders)
        return any(
            version_folders(child)
            or model_files(child.files)
            or python_model(child.files)
            or GRAPH_FILE in child.files
            for child in inside
            if child
        )

    def _child(self, name: str) -> Sequence[Spec]:
        location = f"{self._location}/{name}"
        mark = self._store.changes.mark(location) if isinstance(self._store, Disk) else None
        if (known := self._children.get(name)) and known[0] is mark:
            return known[1]
        try:
            specs = self._graph_or_model(name, location, self._store.list(location))
        except Error as error:
            return [Invalid(name=name, reason=str(error)), *self._subconfigs.get(name, (b"", ()))[1]]
        if mark and isinstance(specs[-1], ModelSpec):  # a graph may be made of files elsewhere
            self._children[name] = mark, specs
        return specs

    def _graph_or_model(self, name: str, location: str, listing: Listing | None) -> Sequence[Spec]:
        """A graph comes after the models of its subconfig. Graphs are read from the local disk only."""
        found = None if "://" in location else graph_spec(name, Path(location), None, None, ovms=False)
        if found is None:
            return [self._folder(name, location, listing)]
        graph, subconfig = found
        graph = replace(graph, isolation=self._defaults.isolation, hang_s=self._defaults.hang_s)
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
        if TRITON_CONFIG not in listing.files:
            return self._export(spec, listing) or spec
        text = self._store.read(f"{location}/{TRITON_CONFIG}")
        if name not in self._triton or self._triton[name][0] != text:
            self._triton[name] = (
                text,
                _configured(spec, lambda file: self._store.read(f"{location}/{file}")),
            )
        return self._triton[name][1]

    def _export(self, model: ModelSpec, listing: Listing) -> Spec | None:
        if version_folders(listing):
            return None
        return export_spec(model, listing.files, lambda file: self._store.read(f"{model.location}/{file}"))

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

            path, task = pull(self._url, PullOptions(to_serve=True))
            model = replace(self._model, location=str(path))
            self._specs = [generative_spec(model, task) if task else model]
        return self._specs


def _configured(spec: ModelSpec, read: Callable[[str], bytes]) -> Spec:
    from tensorgate.config.triton import apply_config

    try:
        return apply_config(spec, read)
    except ConfigError as error:
        return Invalid(name=spec.name, reason=str(error))
