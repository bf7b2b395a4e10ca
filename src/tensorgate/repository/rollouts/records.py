"""Keeps a name's holds and rollbacks in a file, so that a restart does not serve those versions."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import quote

import msgspec

from tensorgate.repository.rollouts.decisions import Bar, Cause

log = logging.getLogger(__name__)


class _Held(msgspec.Struct):
    cause: Cause
    reason: str


class Record:
    """A file that cannot be used is logged, since the rollout in memory is worth more than its record."""

    def __init__(self, folder: str, name: str) -> None:
        self._path = Path(folder, f"{quote(name, safe='')}.json")
        self._failing = False
        self._stored: dict[int, _Held] = {}

    def read(self) -> dict[int, Bar]:
        """They name no copy, since files that are fetched again for a new container have new stamps."""
        try:
            self._stored = msgspec.json.decode(self._path.read_text("utf-8-sig"), type=dict[int, _Held])
        except FileNotFoundError:
            pass
        except (OSError, ValueError) as error:
            log.error("cannot read %r, so the rollbacks in it are not in force: %s", str(self._path), error)
        return {version: Bar(held.cause, held.reason, None) for version, held in self._stored.items()}

    def write(self, bars: Mapping[int, Bar]) -> None:
        held = {version: _Held(bar.cause, bar.reason) for version, bar in sorted(bars.items())}
        if held == self._stored:
            return
        draft = self._path.with_suffix(".new")
        try:
            with draft.open("wb") as file:
                file.write(msgspec.json.encode(held))
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self._path)
        except OSError as error:
            if not self._failing:
                log.error("cannot write %r, so a restart would forget rollbacks: %s", str(self._path), error)
            self._failing = True
        else:
            self._stored, self._failing = held, False
