"""Models in S3, Google Cloud Storage and Azure Blob Storage."""

import hashlib
import posixpath
import threading
import time
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from tensorgate.backends import Listing
from tensorgate.backends.llama_cpp import files as gguf_files
from tensorgate.errors import ConfigError, NotFound, Unavailable
from tensorgate.repository import references
from tensorgate.repository.buckets.bucket import Bucket, Changed, Object, download
from tensorgate.repository.buckets.listings import CachedListing, Folder, find, visible, walk
from tensorgate.repository.buckets.locations import BucketAddress, Key, is_plain, parse
from tensorgate.repository.disk import MAX_FILES, belongs_to
from tensorgate.repository.snapshots import private_folder
from tensorgate.repository.versions import Identity

MAX_SMALL_FILE_BYTES = 16 << 20
"""For settings and labels, which are kept in memory."""
FORGET_AFTER_S = 600
"""The listing of a location that nothing has named for this long is dropped."""
WEIGHTS_WAIT_S = 600.0
"""For the weights to follow a graph that was overwritten."""
GRAPH_WAIT_S = 10.0
"""For the graph to follow its weights. It is small, so the next listing shows it."""
_GRAPH_SUFFIXES = (".onnx", ".pb", ".pdmodel", ".xml")


class _Found(NamedTuple):
    cached: CachedListing
    key: Key
    node: "Folder | Object"
    top: Folder


class _Referred(NamedTuple):
    """What a model's file was found to refer to when it was first downloaded."""

    model: frozenset[Object]
    """The file and those that share its stem. When they change, this record no longer holds."""
    names: frozenset[str]
    """The files beside it, and the folders beside it with a `/` at their end."""
    objects: frozenset[Object]
    """What those held then."""


class Buckets:
    """A `Store` in which one listing of a location answers for everything under it."""

    def __init__(self) -> None:
        self._buckets: dict[BucketAddress, Bucket] = {}
        self._listings: dict[tuple[BucketAddress, Key], CachedListing] = {}
        self._referred: dict[str, _Referred] = {}
        self._swept_at = time.monotonic()
        self._lock = threading.Lock()

    def list(self, location: str) -> Listing | None:
        node = self._find(location).node
        if isinstance(node, Object):
            return None
        files = [name for name, child in visible(node).items() if isinstance(child, Object)]
        folders = [name for name, child in visible(node).items() if not isinstance(child, Object)]
        return Listing(location, folders, files, self.read)

    def stamp(self, location: str) -> Hashable:
        """Only a download shows what a file refers to, so those parts count once they differ from then."""
        files = _files(found := self._find(location))
        if (referred := self._referred.get(location)) and referred.model == files:
            return files | (referred.objects ^ self._beside(found, referred.names))
        return files

    def settle_seconds(self, before: frozenset[Object], after: frozenset[Object]) -> float:
        """An upload shows only once it is complete, so a graph and its weights arrive apart."""
        graphs = {item for item in after if item.key[-1].lower().endswith(_GRAPH_SUFFIXES)}
        weights = max(after, key=attrgetter("size"), default=None)
        if not graphs or weights in graphs:
            return 0.0
        if graphs <= before:
            return 0.0 if weights in before else GRAPH_WAIT_S
        return WEIGHTS_WAIT_S if weights in before else 0.0

    def identify(self, location: str) -> Identity:
        objects = sorted((item.key, item.size, item.etag) for item in _files(self._find(location)))
        return Identity(hashlib.sha256(ascii(objects).encode()).hexdigest(), "")

    @contextmanager
    def fetch(self, location: str) -> Iterator[Path]:
        found = self._find(location)
        is_file = isinstance(found.node, Object)
        with private_folder() as name:
            base = found.key[:-1] if is_file else found.key
            try:
                download(found.cached.bucket, _files(found), base, name)
                if is_file:
                    self._fetch_parts(location, found, name / found.key[-1])
            except Changed:
                found.cached.expire()
                raise
            except OSError as error:
                raise Unavailable(f"cannot keep a copy of {location!r}: {error.strerror}") from None
            yield name / found.key[-1] if is_file else name

    def read(self, location: str, size: int | None = None) -> bytes:
        cached, _, item, _ = self._find(location)
        if not isinstance(item, Object) or (size or item.size) > MAX_SMALL_FILE_BYTES:
            raise ConfigError(f"{location!r} must be a file of at most {MAX_SMALL_FILE_BYTES >> 20} MiB")
        return cached.read(item, min(size or item.size, item.size))

    def refresh(self) -> None:
        """Have the next look at each location wait for a new listing."""
        with self._lock:
            for bucket in self._buckets.values():
                bucket.forget_outage()
            for cached in self._listings.values():
                cached.expire()

    def _fetch_parts(self, location: str, found: _Found, model: Path) -> None:
        """Add what a model's file refers to under other names than its stem, and watch that from now on."""
        bucket, base, files = found.cached.bucket, found.key[:-1], _files(found)
        absent = [name for name in references.named_by(model) if not (model.parent / name).exists()]
        if not absent:
            return
        if not (known := self._referred.get(location)) or known.model != files:
            starts = (posixpath.normpath(name).partition("/") for name in absent)
            names = frozenset(first + slash for first, slash, _ in starts if is_plain(first))
            self._referred[location] = _Referred(files, names, self._beside(found, names))
        listed = {"/".join(item.key[len(base) :]): item for item in bucket.below(base)}
        parts = references.parts_of(model.name, model, listed)
        wanted = [listed[name] for name in parts if not (model.parent / name).exists()]
        download(bucket, wanted, base, model.parent)

    def _beside(self, file: _Found, names: Iterable[str]) -> frozenset[Object]:
        """The objects that these names stand for, in the folder of a file."""
        base, objects = file.key[:-1], list[Object]()
        for name in names:
            if name.endswith("/"):  # the listing of a file does not go into the folders beside it
                with suppress(NotFound):
                    objects += _files(self._find(file.cached.bucket.address.url((*base, name))))
            elif isinstance(node := find(file.top, (*base, name)), Object):
                objects.append(node)
        return frozenset(objects)

    def _find(self, location: str) -> _Found:
        address, key = parse(location)
        with self._lock:
            cached = self._cached_listing(address, key)
        top = cached.top()
        node = find(top, key)
        if node is None:
            raise NotFound(f"{location!r} does not exist")
        return _Found(cached, key, node, top)

    def _cached_listing(self, address: BucketAddress, key: Key) -> CachedListing:
        now = time.monotonic()
        if now - self._swept_at > FORGET_AFTER_S:
            self._listings = {
                at: kept for at, kept in self._listings.items() if kept.asked_at > self._swept_at
            }
            self._swept_at = now
        for depth in range(len(key)):
            if (above := self._listings.get((address, key[:depth]))) and above.has_worked:
                return above
        if (address, key) not in self._listings:
            self._listings[address, key] = CachedListing(
                self._buckets.setdefault(address, Bucket(address)), key
            )
        cached = self._listings[address, key]
        cached.asked_at = now
        return cached


def _files(found: _Found) -> frozenset[Object]:
    """All that is in a folder, or a file with its mapping and those that share its stem, as weights do."""
    if isinstance(found.node, Object):
        folder = find(found.top, found.key[:-1])
        assert isinstance(folder, dict)
        companions = gguf_files.companions(model := found.key[-1], folder)
        kin = (node for name, node in folder.items() if belongs_to(model, name) or name in companions)
        files = frozenset(node for node in kin if isinstance(node, Object))
    else:
        files = frozenset(walk(found.node))
    if len(files) > MAX_FILES:
        url = found.cached.bucket.address.url(found.key)
        raise ConfigError(f"{url!r} holds over {MAX_FILES} files; keep only the model there")
    return files
