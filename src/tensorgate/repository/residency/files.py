"""The files that a model was made from, and must be made from again after an eviction."""

from pathlib import Path

from tensorgate.errors import Error
from tensorgate.repository.stores import Disk


class Files:
    def __init__(self, disk: Disk, path: Path, watched: bool) -> None:
        """Changes to files that are not `watched` make no new version, so they do not matter here."""
        self._disk = disk
        self._location = str(path)
        self._stamp = disk.stamp(self._location) if watched else None
        self.size = sum(status.st_size for status in disk.files(self._location).values())

    def intact(self) -> bool:
        try:
            return self._stamp is None or self._disk.stamp(self._location) == self._stamp
        except Error:
            return False
