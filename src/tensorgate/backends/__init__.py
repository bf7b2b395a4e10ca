"""A backend teaches the server one kind of model: how to recognise its files, and how to load them.

A package offers a `Backend` through the entry point group `tensorgate.backends`, and imports all that it
needs from here. `builtin` has our own records, and `registry` chooses among those that are installed.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from msgspec import Struct

from tensorgate.config.specs import ModelSpec
from tensorgate.core.metrics.stats import Stats
from tensorgate.core.scheduling.threads import ThreadPool
from tensorgate.core.servable import (
    DEFAULT_SIGNATURE,
    Call,
    Description,
    Leaser,
    Runner,
    Servable,
    Signature,
    Traits,
)
from tensorgate.core.tasks import TENSORS, Task
from tensorgate.core.tasks.prediction import PREDICT, PredictRequest
from tensorgate.core.tensors import ANY, BYTES, TensorSpec
from tensorgate.errors import ConfigError

__all__ = [
    "ANY", "BYTES", "DEFAULT_SIGNATURE", "PREDICT", "TENSORS", "Backend", "Call", "Context", "Description",
    "Listing", "Match", "PredictRequest", "Runner", "Servable", "Signature", "Task", "TensorSpec", "Traits",
    "by_suffix",
]  # fmt: skip


SIDE_FILE = -10
"""The highest `Match.priority` of a file that is often a part of another model, as a pickle is."""


class Listing(NamedTuple):
    """The names directly inside a folder, on a disk or in a bucket. Hidden ones are left out."""

    location: str
    folders: Sequence[str]
    files: Sequence[str]
    reader: Callable[[str, int | None], bytes]
    named: bool = False
    """True if it holds just one file, which the operator named as the model."""
    unversioned: bool = False
    """True if the folder is the model's own, with no numbered versions in between."""

    def read(self, file: str, size: int | None = None) -> bytes:
        """A small file, or the first `size` bytes of any. Raises an `Error` if it cannot be read."""
        return self.reader(f"{self.location}/{file}", size)


class Match(NamedTuple):
    """A model that a backend has recognised in a `Listing`."""

    file: str | None
    """What to load, or None for the folder."""
    priority: int = 50
    """Among a folder's files, and among a file's backends, the highest wins. A match below 0 counts only in
    a folder that has no other model."""
    whole_folder: bool = False
    """Whether all other files in the folder are parts of this model."""
    weights: tuple[str, ...] = ()
    """The files beside it that hold its weights, if they exist."""


class NoOptions(Struct, frozen=True):
    pass


@dataclass(frozen=True, slots=True)
class Context:
    """What a backend is told about the version that it loads."""

    spec: ModelSpec
    pool: ThreadPool
    stats: Stats
    options: Any = NoOptions()
    """The model's `options`, as the backend's own type."""
    lease: Leaser | None = None
    """How to call the server's other models, wherever this one is loaded. None outside a server."""
    process: int = 0
    """Which of the spec's `processes` this copy is."""
    wrap_network: Callable[[Runner], Runner] | None = None
    """Goes around the tensor model inside an encoder or a predictor. `tune` records its inputs that way."""

    @property
    def threads(self) -> int:
        """The cores that all models together may keep busy."""
        return self.pool.budget


@dataclass(frozen=True)
class Backend:
    """All that the server knows about one kind of model.

    `detect` runs at every change of a folder, so it must not import the model's library. `load` gets the
    local path of a match, and raises `ConfigError` for a model that it cannot serve. It returns a `Runner`,
    which the engine gives a queue, or a `Servable` that schedules its own work.
    """

    name: str
    detect: Callable[[Listing], Iterable[Match]]
    load: Callable[[Path, Context], Runner | Servable]
    options: type[Struct] = NoOptions
    extra: str | None = None
    """What to `pip install` if `load` cannot import its library."""
    runs_code: bool = False
    """Whether loading runs code from the model's files. From a hub or a bucket, that must be allowed."""
    imports_beside: bool = False
    """Whether a model's file may use the Python files beside it, which a restart then needs as they were."""
    maps_files: bool = True
    """False promises that a loaded model holds no mapping of its files, which spares each load a search."""
    pure: bool = False
    """Whether a run has no side effects, so that one whose process dies can be made again."""
    interpreter: Callable[[Path, ModelSpec], Path | None] | None = None
    """The Python that a model's process must use, or None for the server's. It is asked in the server."""
    own_process: bool = False
    """Whether its models always run in a child process. All workers of a server then share that one copy."""
    own_runtime: bool = False
    """Whether a `runtime` that names another backend is left to `load`, which ignores it or passes it on."""
    tasks: tuple[Task[Any, Any], ...] = (TENSORS,)
    """What its models do, as far as that is known before one is loaded."""
    analyse: Callable[[Path, ModelSpec], Traits] | None = None
    """The traits of a small model under these settings, from its file alone. It is called in the server, so
    it compiles and runs nothing. A file that it cannot read is a hazard, not an error."""


def check_may_run_code(spec: ModelSpec, what: str) -> None:
    """Call before running code from a model's files. `what` begins the sentence that refuses."""
    if "://" in (spec.location or "") and not spec.allow_remote_code:
        raise remote_code_refusal(what, spec.location or "")


def remote_code_refusal(what: str, origin: str) -> ConfigError:
    return ConfigError(
        f"{what}, and code from {origin!r} is never run unasked; if you trust it, add --allow-remote-code"
    )


def by_suffix(suffix: str, priority: int = 50) -> Callable[[Listing], list[Match]]:
    """A `detect` for the files that end in `suffix`, in any letter case."""
    return lambda listing: [
        Match(file, priority) for file in listing.files if PurePath(file).suffix.lower() == suffix
    ]
