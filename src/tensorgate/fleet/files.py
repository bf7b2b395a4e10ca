"""Only the parent reads the sources and the buckets, so all workers see the same and download nothing."""

import math
import threading
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

from tensorgate.config.specs import Invalid, Source, Spec
from tensorgate.errors import Error
from tensorgate.fleet.holdings import Holder
from tensorgate.fleet.threads import on_own_thread
from tensorgate.isolation.link import Link
from tensorgate.repository.stores import Listing, Store, Stores


class Edition(NamedTuple):
    serial: int
    specs: Sequence[Spec]


class Reader:
    """In the parent: asks one source on behalf of all workers."""

    def __init__(self, source: Source, poll_s: float) -> None:
        self._source = source
        self._fresh_s = poll_s / 2
        self._lock = threading.Lock()
        self._latest = Edition(0, ())
        self._valid: dict[str, Spec] | None = None
        """The last definition of each name that could be read. None until the source has answered."""
        self._read_at = -math.inf

    def news(self, known: int | None) -> Edition | None:
        """None if the worker is up to date. `known` is None when it is starting."""
        with self._lock:
            try:
                self._read()
            except Error:
                if known is not None or self._valid is None:
                    raise
            if known is None and self._valid:
                # The others still serve what a broken edit left standing, and so must a newcomer.
                return Edition(-1, [self._valid.get(spec.name, spec) for spec in self._latest.specs])
            return None if known == self._latest.serial else self._latest

    def expire(self) -> None:
        with self._lock:
            self._read_at = -math.inf

    def _read(self) -> None:
        if (now := monotonic()) - self._read_at < self._fresh_s:
            return
        specs, self._read_at = list(self._source.specs()), now
        if self._valid is None or specs != self._latest.specs:
            before = self._valid or {}
            self._latest = Edition(self._latest.serial + 1, specs)
            self._valid = {
                spec.name: before.get(spec.name, spec) if isinstance(spec, Invalid) else spec
                for spec in specs
            }


class Files:
    """In the parent: what one worker's `RelayedSource` and `RelayedStores` call."""

    def __init__(self, readers: Sequence[Reader], stores: Stores, holder: Holder) -> None:
        self._readers = readers
        self._stores = stores
        self._holder = holder

    async def news(self, index: int, known: int | None) -> Edition | None:
        return await on_own_thread(self._readers[index].news, known)

    async def look(self, how: str, location: str) -> Any:
        return await on_own_thread(lambda: getattr(self._stores[location], how)(location))

    async def fetch(self, location: str) -> tuple[int, Path]:
        key = location, await self.look("stamp", location)
        fetch = self._stores[location].fetch
        number = await self._holder.hold(key, lambda resources: resources.enter_context(fetch(location)))
        return number, self._holder[number]

    async def refresh(self) -> None:
        await on_own_thread(self._stores.refresh)
        for reader in self._readers:
            await on_own_thread(reader.expire)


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
        listing: Listing | None = self._link.call_blocking("files.look", "list", location)
        return listing

    def stamp(self, location: str) -> Hashable:
        stamp: Hashable = self._link.call_blocking("files.look", "stamp", location)
        return stamp

    def read(self, location: str) -> bytes:
        return bytes(self._link.call_blocking("files.look", "read", location))

    @contextmanager
    def fetch(self, location: str) -> Iterator[Path]:
        number, path = self._link.call_blocking("files.fetch", location)
        try:
            yield path
        finally:
            self._link.call_blocking("holder.release", number)
