"""Where models are kept: the local disk, or a bucket."""

import os
import re
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

from tensorgate.config.formats import belongs_to
from tensorgate.errors import ConfigError, NotFound, Unavailable

if TYPE_CHECKING:
    from tensorgate.repository.buckets import Buckets

MAX_FILES = 20_000
"""In one version, which is looked over at every poll."""
_UNDECODED = re.compile("[\udc80-\udcff]")


class Listing(NamedTuple):
    """The names directly inside a folder, hidden ones left out."""

    folders: list[str]
    files: list[str]


class Store(Protocol):
    """Locations are joined with `/`. A missing one raises `NotFound`, and an outage `Unavailable`."""

    def list(self, location: str) -> Listing | None:
        """None if the location is a file."""
        ...

    def stamp(self, location: str) -> Hashable:
        """A value that changes when the files of the model at this location do."""
        ...

    def fetch(self, location: str) -> AbstractContextManager[Path]:
        """The model's file or folder on the local disk, whole, until the block ends."""
        ...

    def read(self, location: str) -> bytes:
        """The content of a small file."""
        ...


class Disk:
    """Follows symbolic links afresh each time, so a swapped link counts as a change."""

    def list(self, location: str) -> Listing | None:
        listing = Listing([], [])
        try:
            for entry in _visible(location):
                (listing.folders if entry.is_dir() else listing.files).append(entry.name)
        except NotADirectoryError:
            return None
        except OSError as error:
            raise _unreadable(location, error) from None
        return listing

    def stamp(self, location: str) -> Hashable:
        path = Path(location)
        try:
            if path.is_dir():
                pending = list(_visible(path))
            else:
                kin = (entry for entry in _visible(path.parent) if belongs_to(path.name, entry.name))
                pending = [entry for entry in kin if not entry.is_dir()]
            stamps = set()
            for seen, entry in enumerate(pending):  # grows as folders are found
                if seen > MAX_FILES:
                    raise ConfigError(f"{location!r} holds over {MAX_FILES} files; keep only the model there")
                if entry.is_dir():
                    pending.extend(_visible(entry.path))
                elif entry.is_file():
                    stat = entry.stat()
                    stamps.add((entry.path, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_mode))
        except OSError as error:
            raise _unreadable(location, error) from None
        return frozenset(stamps)

    def fetch(self, location: str) -> AbstractContextManager[Path]:
        return nullcontext(Path(location))

    def read(self, location: str) -> bytes:
        try:
            return Path(location).read_bytes()
        except OSError as error:
            raise _unreadable(location, error) from None


class Stores:
    """The stores of one engine. Bucket support is imported when a location first needs it."""

    def __init__(self) -> None:
        self._disk = Disk()
        self._buckets: Buckets | None = None

    def __getitem__(self, location: str) -> Store:
        if "://" not in location:
            return self._disk
        if self._buckets is None:
            from tensorgate.repository.buckets import Buckets

            self._buckets = Buckets()
        return self._buckets

    def refresh(self) -> None:
        """Have the next look at a bucket ask it afresh, however recently it was listed."""
        if self._buckets:
            self._buckets.refresh()


def _visible(folder: str | Path) -> Iterator[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        # A name that is not text cannot be called, or shown in a reply or a metric.
        yield from (
            e for e in entries if not e.name.startswith((".", "__")) and not _UNDECODED.search(e.name)
        )


def _unreadable(location: str, error: OSError) -> NotFound | Unavailable:
    if isinstance(error, FileNotFoundError):
        return NotFound(f"{location!r} does not exist")
    return Unavailable(f"cannot read {location!r}: {error.strerror}")
