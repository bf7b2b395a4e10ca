"""Triton's model repositories, in which every folder is a model, and its three ways to control them."""

import os
import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Literal

from tensorgate.config.specs import Invalid, ModelSpec, Spec
from tensorgate.errors import ConfigError, Error, NotFound, Unavailable, brief
from tensorgate.repository.repository import Repository
from tensorgate.repository.sources import FileSource
from tensorgate.repository.stores import Stores
from tensorgate.repository.versions import Replicas

Mode = Literal["none", "poll", "explicit"]


class ModelRepositories:
    """A `Source` of the folders in some repositories. Any thread may call any method.

    With no `chosen` names it offers every folder as it is now. With them, it offers only what has been
    chosen, with all that that uses, and each as it was when it was last chosen.
    """

    def __init__(
        self, locations: Sequence[str], stores: Stores, defaults: ModelSpec, chosen: Collection[str] | None
    ) -> None:
        self._locations = dict.fromkeys(
            each.rstrip("/") if "://" in each else os.path.abspath(each)  # noqa: PTH100 - links must stay unresolved
            for each in locations
        )
        self._stores = stores
        self._defaults = defaults
        self._explicit = chosen is not None
        self._first = chosen
        self._lock = threading.RLock()
        self._folders: dict[str, FileSource] = {}
        self._held: dict[str, Sequence[Spec]] = {}
        """What each folder that is in use was found to hold."""
        self._by_name: set[str] = set()
        """The chosen names, without those that only came with an ensemble."""
        self._parked: set[str] = set()
        """Ensembles that wait for a model which has been unloaded."""

    def specs(self) -> Sequence[Spec]:
        with self._lock:
            if not self._explicit:
                places = self.places()
                self._held = {name: self._read(name, places) for name in places}
                in_use = {place for found in places.values() for place in found}
                self._folders = {place: each for place, each in self._folders.items() if place in in_use}
            elif self._first is not None:
                places = self.places()
                for name in places if "*" in self._first else self._first:
                    self._held |= self._with_all_it_uses(name, places)
                    self._by_name.add(name)
                self._first = None
            return [spec for name in self.offered() for spec in self._held[name]]

    def offered(self) -> list[str]:
        """It takes no lock, so that a probe may ask while a bucket is slow."""
        return [name for name in list(self._held) if name not in self._parked]

    def places(self) -> dict[str, list[str]]:
        """Where each name has a folder now."""
        places: dict[str, list[str]] = {}
        for location in self._locations:
            if (listing := self._stores[location].list(location)) is None:
                raise ConfigError(f"{location!r} is a file; a repository is a folder with one for each model")
            for name in sorted(listing.folders):
                places.setdefault(name, []).append(f"{location}/{name}")
        return places

    def folder(self, name: str, place: str) -> FileSource:
        with self._lock:
            if place not in self._folders:
                self._folders[place] = FileSource(self._stores[place], place, name, self._defaults)
            return self._folders[place]

    def choose(self, name: str) -> None:
        """Read a model and all that it uses afresh. If any of that cannot be read, nothing changes."""
        with self._lock:
            found = self._with_all_it_uses(name, self.places())
            for each, specs in found.items():
                if isinstance(spec := specs[-1], Invalid):
                    raise ConfigError(spec.reason if each == name else f"it needs {each!r}: {spec.reason}")
            self._held = self._held | found
            self._parked -= found.keys()
            self._by_name.add(name)

    def drop(self, name: str, dependents: bool) -> None:
        """With `dependents`, also what came with it, unless that was chosen by name or is still used."""
        with self._lock:
            leaving = [name] * (name in self._held)
            for each in leaving:  # grows as they are found
                uses = self._uses(each)
                self._held = {other: specs for other, specs in self._held.items() if other != each}
                self._by_name.discard(each)
                for source in self._folders.values():
                    source.overrides.pop(each, None)
                if dependents:
                    needed = self._by_name.union(leaving, *map(self._uses, self._held))
                    leaving += (uses & self._held.keys()) - needed
            self.park()

    def park(self) -> None:
        """Offer just those ensembles whose models are all offered."""
        with self._lock:
            whole = set(self._held)
            while lacking := {name for name in whole if not self._uses(name) <= whole}:
                whole -= lacking
            self._parked = self._held.keys() - whole

    def _uses(self, name: str) -> set[str]:
        specs = self._held[name]
        return {used for spec in specs for used in spec.uses} - {spec.name for spec in specs}

    def _with_all_it_uses(self, name: str, places: dict[str, list[str]]) -> dict[str, Sequence[Spec]]:
        found, names = {}, [name]
        for each in names:  # grows as they are found
            found[each] = specs = self._read(each, places)
            names += [used for used in dict.fromkeys(specs[-1].uses) if used not in names]
        return found

    def _read(self, name: str, places: dict[str, list[str]]) -> Sequence[Spec]:
        """The last spec is the folder's own. A graph's models come before it."""
        try:
            match places.get(name, []):
                case []:
                    raise NotFound("no model repository has a folder of that name")
                case [place]:
                    return self.folder(name, place).specs()
                case several:
                    raise ConfigError(f"model appears in two or more repositories, as {several}; rename one")
        except Error as error:
            return [Invalid(name=name, reason=str(error))]


class ModelControl(Repository):
    """The controller under `--model-control-mode`. Only `explicit` takes load and unload calls."""

    def __init__(
        self,
        models: ModelRepositories,
        mode: Mode,
        stores: Stores,
        replicas: Replicas,
        poll_s: float,
        retries: int,
    ) -> None:
        super().__init__([models], stores, replicas, poll_s if mode == "poll" else 0)
        self._models = models
        self._mode = mode
        self._retries = retries

    def start(self) -> None:
        super().start()
        for _ in range(self._retries):
            if self.problems():
                self.sync(retry=True)

    def load(self, name: str, config: str | None = None) -> None:
        self._check_explicit()
        with _failing_as_triton(name):
            self._stores.refresh()
            if name not in self._models.places():
                raise NotFound("no model repository has a folder of that name")
            was_offered = name in self._models.offered()
            try:
                super().load(name, config)
            except Error:
                if config is not None and not was_offered:
                    self.unload(name)
                raise
        self._models.park()
        self._follow()

    def unload(self, name: str, dependents: bool = False) -> None:
        self._check_explicit()
        self._models.drop(name, dependents)
        self._follow(name)

    def unasked(self) -> Sequence[str]:
        with suppress(Error):  # what serves is still worth listing
            return sorted(self._models.places().keys() - self._models.offered())
        return ()

    def _load(self, name: str) -> None:
        self._models.choose(name)
        for _ in range(self._retries):
            with suppress(Error):
                return super()._load(name)
        return super()._load(name)

    def _restore(self, name: str) -> None:
        if any(each.routing.copies for each in self._named_by([name])):
            super()._restore(name)

    def _file_sources(self, name: str) -> list[FileSource]:
        return [self._models.folder(name, place) for place in self._models.places().get(name, ())]

    def _follow(self, *also: str) -> None:
        """Act on the names that have come or gone. Another call may have been first to notice `also`."""
        self._sources[0].read()
        changed = dict.fromkeys([*self._update_names(), *self._named_by(also)])
        for thread in self._reconcile(changed, retry=True, wait=True):
            thread.result()

    def _check_explicit(self) -> None:
        if self._mode != "explicit":
            raise Unavailable(
                f"explicit model load / unload is not allowed under --model-control-mode={self._mode}; "
                "start the server with --model-control-mode=explicit"
            )


@contextmanager
def _failing_as_triton(name: str) -> Iterator[None]:
    """Its clients look for these first words."""
    try:
        yield
    except Error as error:
        kind = type(error)
        of_version = str(error).startswith(f"model {name!r} version")
        raise kind(
            f"load failed for {error}" if of_version else f"failed to load {brief(name)}, {error}"
        ) from None
