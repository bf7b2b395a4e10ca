"""How a new version earns its traffic, and the commands with which an operator overrides that."""

import os
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct, structs

from tensorgate.config import overlaid

Replay = Literal["auto", "always", "never"]
Percent = Annotated[float, Meta(ge=0, le=100)]
Version = Annotated[int, Meta(ge=0, le=2**63 - 1)]

MAX_SAMPLES = 1024
MAX_SAMPLE_BYTES = 64 * 2**20
"""For one model, and also for all the models of an engine together."""


class RolloutSettings(Struct, frozen=True, kw_only=True):
    """The checks that a model's new version must pass, and the trial that it then gets."""

    settle_seconds: float | None = None
    """How long a version's files must stay unchanged. None asks for two polls in a row."""
    samples: int = 32
    sample_bytes: int = 8 * 2**20
    replay: Replay = "auto"
    """Whether running a request twice is harmless. `auto` says so of runtimes that keep no state."""
    allow_signature_change: bool = False
    max_drift: float | None = None
    max_slowdown: float | None = None
    canary_percent: float = 0.0
    shadow: bool = False
    promote_after: int = 1000
    """Calls that a version on trial must take. 0 leaves its promotion to the operator."""
    max_error_rate: float = 0.01
    watch_seconds: float = 300.0
    """How long the old copy stands by after a promotion, to answer what the new one fails."""

    @property
    def tries(self) -> bool:
        """Whether a new version goes on trial beside the serving one, rather than take over at once."""
        return self.canary_percent > 0 or self.shadow


class WatchOnly(RolloutSettings, frozen=True, kw_only=True):
    """For the servers that we stand in for, on which any version that loads takes over at once."""

    settle_seconds: float | None = 0.0
    samples: int = 0
    allow_signature_change: bool = True


class RolloutEntry(Struct, kw_only=True):
    """How new versions are checked and tried. A key that is left out follows the command line."""

    settle_seconds: Annotated[float, Meta(ge=0, le=1e6)] | None = None
    samples: Annotated[int, Meta(ge=0, le=MAX_SAMPLES)] | None = None
    sample_bytes: Annotated[int, Meta(ge=1, le=MAX_SAMPLE_BYTES)] | None = None
    replay: Replay | None = None
    allow_signature_change: bool | None = None
    max_drift: Annotated[float, Meta(ge=0)] | None = None
    max_slowdown: Annotated[float, Meta(ge=1)] | None = None
    canary_percent: Percent | None = None
    shadow: bool | None = None
    promote_after: Annotated[int, Meta(ge=0, le=2**53)] | None = None
    max_error_rate: Annotated[float, Meta(ge=0, le=1)] | None = None
    watch_seconds: Annotated[float, Meta(ge=0, le=1e6)] | None = None


class Promote(Struct, forbid_unknown_fields=True):
    """Make a version that is on trial, settling, held back or rolled back the default, unchecked."""

    version: Version | None = None


class Rollback(Struct, forbid_unknown_fields=True):
    """Hold every version above `to`, which by default is a trial's baseline or the version before."""

    to: Version | None = None


class Steer(Struct, forbid_unknown_fields=True):
    """Change what the version on trial is given."""

    percent: Percent | None = None
    shadow: bool | None = None


class Label(Struct, forbid_unknown_fields=True):
    """Point a label at a serving version, which then stays loaded. None removes the label."""

    label: str
    version: Version | None


Command = Promote | Rollback | Steer | Label


def state_folder() -> Path | None:
    """Where this user's servers keep their decisions. None for a user with no home."""
    for base in (os.environ.get("XDG_STATE_HOME", ""), os.path.expanduser("~/.local/state")):  # noqa: PTH111 - Path's raises
        if Path(base).is_absolute():
            return Path(base, "tensorgate", "rollouts")
    return None


def rollout_settings(
    entry: RolloutEntry | bool | None, usual: RolloutSettings | None
) -> RolloutSettings | None:
    """A model's `rollout` key laid over what the command line says. None checks nothing."""
    if entry is None or entry is False:
        return usual if entry is None else None
    if isinstance(usual, WatchOnly):  # the key asks for the checks too
        usual = RolloutSettings(watch_seconds=usual.watch_seconds)
    return overlaid(usual or RolloutSettings(), **({} if entry is True else structs.asdict(entry)))
