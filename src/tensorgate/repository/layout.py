"""Where the versions of a servable lie."""

import re
from collections.abc import Mapping

from tensorgate.backends import Listing
from tensorgate.backends.registry import find_models
from tensorgate.errors import ConfigError, Error
from tensorgate.repository.stores import Store

MAX_VERSION = 2**63 - 1
_NUMBER = re.compile(r"[0-9]{1,30}")


def version_folders(listing: Listing) -> list[str]:
    return sorted(name for name in listing.folders if _NUMBER.fullmatch(name) and int(name) <= MAX_VERSION)


def find_versions(store: Store, location: str) -> Mapping[int, str | Error]:
    """Each version's location, or why it has none. A file, or a folder holding a model, is version 1."""
    listing = store.list(location)
    if listing is None:
        return {1: location}
    folders = {folder: f"{location.rstrip('/')}/{folder}" for folder in version_folders(listing)}
    # Beside a model, a numbered folder that holds none is something else, such as a year's pictures.
    if find_models(listing) and not any(
        find_models(each) for each in map(store.list, folders.values()) if each
    ):
        return {1: location}
    versions: dict[int, str | Error] = {}
    for folder, path in folders.items():
        if (twin := versions.setdefault(number := int(folder), path)) != path and isinstance(twin, str):
            versions[number] = ConfigError(f"{twin!r} and {path!r} are both version {number}; remove one")
    return versions
