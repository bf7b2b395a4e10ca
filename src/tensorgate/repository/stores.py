"""Where models are kept: the local disk, or a bucket."""

import builtins
import os
import re
import stat
import time
from bisect import bisect_left
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from itertools import takewhile
from operator import methodcaller
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from tensorgate.backends import Listing
from tensorgate.backends.mapping import MAPPING_FILE
from tensorgate.config.files import MAX_JSON_BYTES, read_at_most, read_head
from tensorgate.errors import ConfigError, NotFound, Unavailable
from tensorgate.repository.changes import Changes

if TYPE_CHECKING:
    from tensorgate.repository.buckets import Buckets

MAX_FILES = 20_000
"""In one version, which is looked over at every poll."""
CROWDED = 100
"""A folder with more names than this is not listed again for each model file in it."""
CROWDED_LISTING_S = 0.5
_UNDECODED = re.compile("[\udc80-\udcff]")


def belongs_to(model_file: str, file_name: str) -> bool:
    """Whether a file beside a model's is a part of that model. Weights share its stem."""
    return file_name.startswith(f"{Path(model_file).stem}.") or file_name == MAPPING_FILE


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

    def read(self, location: str, size: int | None = None, /) -> bytes:
        """A small file, or its first `size` bytes."""
        ...


class Disk:
    """Follows symbolic links afresh each time, so a swapped link counts as a change."""

    def __init__(self) -> None:
        self.changes = Changes(self.parts)
        self._crowded: tuple[Hashable, float, builtins.list[str]] = (None, 0.0, [])
        """The last such folder, until when its names stand, and the names."""

    def list(self, location: str) -> Listing | None:
        folders: builtins.list[str] = []
        files: builtins.list[str] = []
        try:
            for entry in _visible(location):
                (folders if entry.is_dir() else files).append(entry.name)
        except NotADirectoryError:
            return None
        except OSError as error:
            raise _unreadable(location, error) from None
        return Listing(location, folders, files, self.read)

    def stamp(self, location: str) -> Hashable:
        try:
            files = self.files(location)
        except OSError as error:
            raise _unreadable(location, error) from None
        return frozenset((path, s.st_ino, s.st_size, s.st_mtime_ns, s.st_mode) for path, s in files.items())

    def files(self, location: str) -> dict[str, os.stat_result]:
        """The files of the model at this location, by path."""
        found = {}
        if not Path(location).is_dir():
            for path in self.parts(location):
                with suppress(FileNotFoundError):  # a link to nothing
                    if stat.S_ISREG((status := Path(path).stat()).st_mode):
                        found[path] = status
            return found
        pending = list(_visible(location))
        for seen, entry in enumerate(pending):  # grows as folders are found
            if seen > MAX_FILES:
                raise ConfigError(f"{location!r} holds over {MAX_FILES} files; keep only the model there")
            if entry.is_dir():
                pending.extend(_visible(entry.path))
            elif entry.is_file():
                found[entry.path] = entry.stat()
        return found

    def parts(self, file: str) -> builtins.list[str]:
        """A model's file, and those beside it that belong to it."""
        path = Path(file)
        names = self._sorted_names(path.parent)
        near = (
            name
            for start in (f"{path.stem}.", MAPPING_FILE)
            for name in takewhile(methodcaller("startswith", start), names[bisect_left(names, start) :])
        )
        return [str(path.with_name(name)) for name in near if belongs_to(path.name, name)]

    def _sorted_names(self, folder: Path) -> builtins.list[str]:
        status, now = folder.stat(), time.monotonic()
        key = (folder, status.st_ino, status.st_mtime_ns)
        known, until, names = self._crowded
        if known != key or now > until:
            names = sorted(entry.name for entry in _visible(folder))
            if len(names) > CROWDED:
                self._crowded = (key, now + CROWDED_LISTING_S, names)
        return names

    def fetch(self, location: str) -> AbstractContextManager[Path]:
        return nullcontext(Path(location))

    def read(self, location: str, size: int | None = None, /) -> bytes:
        try:
            return read_head(location, size) if size else read_at_most(Path(location), MAX_JSON_BYTES)
        except OSError as error:
            raise _unreadable(location, error) from None


class Stores:
    """The stores of one engine. Bucket support is imported when a location first needs it."""

    def __init__(self) -> None:
        self.disk = Disk()
        self._buckets: Buckets | None = None

    def __getitem__(self, location: str) -> Store:
        if "://" not in location:
            return self.disk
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
