"""Keeps a name's holds and rollbacks in a file, so that a restart does not serve those versions."""

import logging
import os
import threading
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import quote

import msgspec

from tensorgate.repository.plan import Hold
from tensorgate.repository.versions import Cause, HeldBack

log = logging.getLogger(__name__)


class _Held(msgspec.Struct):
    cause: Cause
    reason: str


class StateFile:
    """One name's file in the `--rollout-state` folder.

    `set` notes what it should hold and never blocks, and `store` writes that. A file that cannot be used is
    logged, and the next `store` tries again, since the rollout in memory is worth more than its record.
    """

    def __init__(self, folder: str, name: str) -> None:
        self._path = Path(folder, f"{quote(name, safe='')}.json")
        self._writing = threading.Lock()
        self._failing = False
        self._stored: dict[int, _Held] = {}
        self._wanted = self._stored

    def read(self) -> dict[int, Hold]:
        """They name no recipe, since files that are fetched again for a new container have new stamps."""
        try:
            text = self._path.read_text("utf-8-sig")
            self._stored = self._wanted = msgspec.json.decode(text, type=dict[int, _Held])
        except FileNotFoundError:
            pass
        except (OSError, ValueError) as error:
            log.error("cannot read %r, so the rollbacks in it are not in force: %s", str(self._path), error)
        return {version: Hold(held.cause, HeldBack(held.reason)) for version, held in self._stored.items()}

    def set(self, holds: Mapping[int, Hold]) -> None:
        self._wanted = {version: _Held(hold.cause, str(hold.reason)) for version, hold in holds.items()}

    def store(self) -> None:
        with self._writing:
            if (wanted := self._wanted) == self._stored:
                return
            draft = self._path.with_suffix(".new")
            try:
                with draft.open("wb") as file:
                    file.write(msgspec.json.encode(dict(sorted(wanted.items()))))
                    file.flush()
                    os.fsync(file.fileno())
                draft.replace(self._path)
            except OSError as error:
                if not self._failing:
                    where = str(self._path)
                    log.error("cannot write %r, so a restart would forget rollbacks: %s", where, error)
                self._failing = True
            else:
                self._stored, self._failing = wanted, False
