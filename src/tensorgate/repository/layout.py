"""Where the versions of a servable lie."""

import re

from tensorgate.config.formats import model_files, python_model
from tensorgate.errors import ConfigError
from tensorgate.repository.stores import Listing, Store

MAX_VERSION = 2**63 - 1
_NUMBER = re.compile(r"[0-9]{1,30}")


def version_folders(listing: Listing) -> list[str]:
    return sorted(name for name in listing.folders if _NUMBER.fullmatch(name) and int(name) <= MAX_VERSION)


def find_versions(store: Store, location: str) -> dict[int, str]:
    """The location of each version on offer. A file, or a folder holding a model itself, is version 1."""
    listing = store.list(location)
    if listing is None:
        return {1: location}
    versions: dict[int, str] = {}
    for folder in version_folders(listing):
        path = f"{location.rstrip('/')}/{folder}"
        if (twin := versions.setdefault(int(folder), path)) != path:
            raise ConfigError(f"{twin!r} and {path!r} are both version {int(folder)}; remove one")
    return versions or ({1: location} if model_files(listing.files) or python_model(listing.files) else {})
