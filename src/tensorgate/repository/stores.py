"""Where models are kept, on the local disk or in a bucket, and where their versions lie there."""

import re
from collections.abc import Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from tensorgate.backends import SIDE_FILE, Listing
from tensorgate.backends.registry import Found, find_models
from tensorgate.errors import ConfigError, Error
from tensorgate.repository.disk import Disk
from tensorgate.repository.versions import Identity

if TYPE_CHECKING:
    from tensorgate.repository.buckets import Buckets

MAX_VERSION = 2**63 - 1
_NUMBER = re.compile(r"[0-9]{1,30}")


class Store(Protocol):
    """A place that holds models' files.

    Locations are joined with `/`. A missing one raises `NotFound`, and an outage `Unavailable`.
    """

    def list(self, location: str) -> Listing | None:
        """None if the location is a file."""

    def stamp(self, location: str) -> Hashable:
        """A value that changes when the files of the model at this location do."""

    def settle_seconds(self, before: Any, after: Any) -> float:
        """How long to wait for more to change, when a model's stamp has gone from one to the other."""

    def identify(self, location: str) -> Identity:
        """It may read all of the model's files."""

    def fetch(self, location: str) -> AbstractContextManager[Path]:
        """The model's file or folder on the local disk, whole, until the block ends."""

    def read(self, location: str, size: int | None = None, /) -> bytes:
        """A small file, or its first `size` bytes."""


class Stores:
    """The stores of one engine. Bucket support is imported when a location first needs it."""

    def __init__(self, state: Path | None = None) -> None:
        self.state = state
        """The folder in which decisions about versions are kept. None keeps them in memory only."""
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


def version_folders(listing: Listing) -> list[str]:
    return sorted(name for name in listing.folders if _NUMBER.fullmatch(name) and int(name) <= MAX_VERSION)


def holds_rival(child: Listing, beside: Sequence[Found]) -> bool:
    """Whether a folder holds a model of its own, and not just a part of the one `beside` it."""
    found = find_models(child)
    return bool(found) and (found[0].match.priority > SIDE_FILE or beside[0].match.priority <= SIDE_FILE)


def find_versions(store: Store, location: str, leading_zeros: bool) -> Mapping[int, str | Error]:
    """Each version's location, or why it has none. A file, or a folder holding a model, is version 1.

    Without `leading_zeros`, a folder such as `03` is no version.
    """
    listing = store.list(location)
    if listing is None:
        return {1: location}
    folders = {
        folder: f"{location.rstrip('/')}/{folder}"
        for folder in version_folders(listing)
        if leading_zeros or folder == str(int(folder))
    }
    # Beside a model, a numbered folder that holds none is something else, such as a year's pictures.
    holds_model = (listing.files or len(listing.folders) > len(folders)) and find_models(listing)
    if holds_model and not any(
        holds_rival(each, holds_model) for each in map(store.list, folders.values()) if each
    ):
        return {1: location}
    versions: dict[int, str | Error] = {}
    for folder, path in folders.items():
        if (twin := versions.setdefault(number := int(folder), path)) != path and isinstance(twin, str):
            versions[number] = ConfigError(f"{twin!r} and {path!r} are both version {number}; remove one")
    return versions
