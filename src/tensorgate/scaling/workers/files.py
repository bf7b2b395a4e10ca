"""Only the parent reads the sources and the buckets, so all workers see the same and download nothing."""

import math
import threading
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

from tensorgate.backends import Listing
from tensorgate.config.specs import Invalid, Source, Spec
from tensorgate.errors import Error
from tensorgate.isolation.link import Link
from tensorgate.repository.stores import Store, Stores
from tensorgate.scaling.workers.holdings import Holder
from tensorgate.scaling.workers.threads import on_own_thread


class Edition(NamedTuple):
    serial: int
    specs: Sequence[Spec]


@dataclass(slots=True)
class _Read:
    source: Source
    latest: Edition
    valid: dict[str, Spec] | None = None
    """The last definition of each name that could be read. None until the source has answered."""
    at: float = -math.inf


class Reader:
    """In the parent: asks the sources on behalf of all workers, one thread at a time."""

    def __init__(self, sources: Sequence[Source], stores: Stores, poll_s: float) -> None:
        self.stores = stores
        self._reads = [_Read(source, Edition(0, ())) for source in sources]
        self._fresh_s = poll_s / 2
        self._lock = threading.Lock()

    def news(self, index: int, known: int | None) -> Edition | None:
        """None if the worker is up to date. `known` is None when it is starting."""
        read = self._reads[index]
        with self._lock:
            try:
                self._update(read)
            except Error:
                if known is not None or read.valid is None:
                    raise
            if known is None and read.valid:
                # The others still serve what a broken edit left standing, and so must a newcomer.
                return Edition(
                    -1,
                    [
                        read.valid[spec.name] if isinstance(spec, Invalid) else spec
                        for spec in read.latest.specs
                    ],
                )
            return None if known == read.latest.serial else read.latest

    def refresh(self) -> None:
        with self._lock:
            self.stores.refresh()
            self.stores.disk.changes.forget()
            for read in self._reads:
                read.at = -math.inf

    def _update(self, read: _Read) -> None:
        if (now := monotonic()) - read.at < self._fresh_s:
            return
        self.stores.disk.changes.next_poll()
        specs, read.at = list(read.source.specs()), now
        if read.valid is None or specs != read.latest.specs:
            before = read.valid or {}
            read.latest = Edition(read.latest.serial + 1, specs)
            read.valid = {
                spec.name: before.get(spec.name, spec) if isinstance(spec, Invalid) else spec
                for spec in specs
            }


class Files:
    """In the parent: what one worker's `RelayedSource` and `RelayedStores` call."""

    def __init__(self, reader: Reader, holder: Holder) -> None:
        self._reader = reader
        self._stores = reader.stores
        self._holder = holder

    async def news(self, index: int, known: int | None) -> Edition | None:
        return await on_own_thread(self._reader.news, index, known)

    async def look(self, how: str, location: str) -> Any:
        return await on_own_thread(lambda: getattr(self._stores[location], how)(location))

    async def names(self, location: str) -> Any:
        listing = await self.look("list", location)
        return listing and (listing.folders, listing.files)

    async def fetch(self, location: str) -> tuple[int, Path]:
        key = location, await self.look("stamp", location)
        fetch = self._stores[location].fetch
        number = await self._holder.hold(key, lambda resources: resources.enter_context(fetch(location)))
        return number, self._holder[number]

    async def refresh(self) -> None:
        await on_own_thread(self._reader.refresh)


class RelayedSource:
    def __init__(self, link: Link, index: int) -> None:
        self._link = link
        self._index = index
        self._edition: Edition | None = None

    def specs(self) -> Sequence[Spec]:
        known = self._edition.serial if self._edition else None
        self._edition = self._link.call_blocking("files.news", self._index, known) or self._edition
        assert self._edition
        return self._edition.specs


class RelayedStores(Stores):
    """The local disk is read directly."""

    def __init__(self, link: Link) -> None:
        super().__init__()
        self._link = link

    def __getitem__(self, location: str) -> Store:
        return _RelayedBuckets(self._link) if "://" in location else super().__getitem__(location)

    def refresh(self) -> None:
        super().refresh()
        self._link.call_blocking("files.refresh")


class _RelayedBuckets:
    def __init__(self, link: Link) -> None:
        self._link = link

    def list(self, location: str) -> Listing | None:
        names = self._link.call_blocking("files.names", location)
        return Listing(location, names[0], names[1], self.read) if names else None

    def stamp(self, location: str) -> Hashable:
        stamp: Hashable = self._link.call_blocking("files.look", "stamp", location)
        return stamp

    def read(self, location: str, size: int | None = None) -> bytes:
        return bytes(self._link.call_blocking("files.look", "read", location))[:size]

    @contextmanager
    def fetch(self, location: str) -> Iterator[Path]:
        number, path = self._link.call_blocking("files.fetch", location)
        try:
            yield path
        finally:
            self._link.call_blocking("holder.release", number)
