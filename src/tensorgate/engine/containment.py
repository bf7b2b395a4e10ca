"""Decides which servables may stay in the server, and has the others loaded in runner processes."""

import logging
import threading
from contextlib import ExitStack
from functools import partial
from importlib.metadata import entry_points
from pathlib import Path
from typing import NamedTuple

from msgspec import structs

from tensorgate.backends import check_may_run_code, registry
from tensorgate.backends.registry import Selection
from tensorgate.config.generative import TextOptions
from tensorgate.config.graphs import GraphSpec
from tensorgate.config.pipelines import PipelineSpec
from tensorgate.config.specs import ModelSpec, Spec
from tensorgate.core import usercode
from tensorgate.core.metrics.stats import Stats
from tensorgate.core.scheduling.queue import WaitQueue
from tensorgate.core.scheduling.settings import Batching, QueueLimits
from tensorgate.core.scheduling.threads import ThreadPool
from tensorgate.core.servable import Leaser, Runner, Servable
from tensorgate.engine import assembly
from tensorgate.errors import Error, Unavailable
from tensorgate.isolation.contained import Copies, HostedServable, RemoteRunner, SizeGuard
from tensorgate.isolation.pool import RunnerPool
from tensorgate.isolation.recovery import Recovery
from tensorgate.isolation.remote import Report
from tensorgate.isolation.runner_process import HostedModel, RunnerKind, Sharing
from tensorgate.repository.disk import Disk
from tensorgate.repository.snapshots import Snapshot, build_intact, is_intact, snapshot

log = logging.getLogger(__name__)

MAX_LOCAL_FILE_BYTES = 2**20
"""A larger model's runs are long enough that crossing to another process costs them little."""


class Containment:
    """Builds each servable where its `isolation` wants it. Runner processes start when first needed."""

    def __init__(self, pool: ThreadPool, lease: Leaser) -> None:
        self._pool = pool
        self._lease = lease
        self._runners: RunnerPool | None = None
        self._lock = threading.Lock()

    def build(self, spec: Spec, path: Path | None, stats: Stats) -> Servable:
        chosen = assembly.choose_backend(spec, path)
        python = _interpreter(spec, chosen)
        sharing = _sharing(spec, chosen, python)
        load_here = partial(assembly.load, spec, path, chosen, stats, self._pool, self._lease)
        if sharing is None:
            loaded = load_here()
            return (
                loaded if isinstance(loaded, Servable) else assembly.schedule(spec, loaded, stats, self._pool)
            )

        with ExitStack() as files:
            approved = _approve(spec, path, chosen, files)
            contain = partial(self._copies, approved, _kind(spec, chosen, python), sharing, stats)
            if sharing == "freely" and _is_harmless(spec, chosen, approved.size):
                local = load_here()
                assert isinstance(local, Runner)
                guard = SizeGuard(local, lambda: contain(ExitStack()), files.pop_all())
                return assembly.schedule(spec, guard, stats, self._pool)
            copies = contain(files.pop_all())
        if isinstance(copies.loaded[0], Report):
            limits = spec.queue if isinstance(spec, ModelSpec | GraphSpec) else QueueLimits()
            return Recovery(HostedServable(copies, stats, WaitQueue(spec.name, limits)), copies)
        return assembly.schedule(
            spec, RemoteRunner(copies), stats, self._pool, lambda model: Recovery(model, copies)
        )

    def expect_close(self) -> None:
        if self._runners:
            self._runners.closing = True

    def close(self) -> None:
        if self._runners:
            self._runners.close()

    def _copies(
        self, approved: "_Approved", kind: RunnerKind, sharing: Sharing, stats: Stats, resources: ExitStack
    ) -> Copies:
        with self._lock:
            self._runners = self._runners or RunnerPool(self._pool, self._lease)
        count = approved.spec.processes if isinstance(approved.spec, ModelSpec) else 1
        identity = stats.name, stats.version, stats.kind
        models = [
            HostedModel(identity, partial(approved.load, process), kind, sharing, approved.size)
            for process in range(count)
        ]
        return Copies(self._runners, models, resources)


def _interpreter(spec: Spec, chosen: Selection | None) -> Path | None:
    if isinstance(spec, ModelSpec) and chosen and chosen.backend.interpreter:
        check_may_run_code(spec, f"{chosen.path.name!r} is code")  # installing requirements runs some too
        return chosen.backend.interpreter(chosen.path, spec)
    return None


def _sharing(spec: Spec, chosen: Selection | None, python: Path | None) -> Sharing | None:
    """How readily it shares a runner process, or None if it needs none."""
    if spec.isolation == "process":
        return "never"
    if not (isinstance(spec, ModelSpec) and chosen):
        return "reluctantly" if spec.isolation == "auto" and _has_own_code(spec) else None
    if chosen.backend.own_process or spec.processes > 1:
        return "never"
    if spec.isolation == "none" and not python:
        return None
    # Code may have state and side effects, which a neighbour's crash would cost it.
    return "reluctantly" if chosen.backend.runs_code and not chosen.backend.pure else "freely"


def _has_own_code(spec: Spec) -> bool:
    """For a pipeline or a graph. The models that it calls are contained by themselves."""
    if isinstance(spec, GraphSpec):
        added = entry_points(group="tensorgate.calculators").names
        return bool(spec.code) or any(name.encode() in spec.text for name in added)
    return isinstance(spec, PipelineSpec) and bool(spec.code)


def _kind(spec: Spec, chosen: Selection | None, python: Path | None) -> RunnerKind:
    if isinstance(spec, ModelSpec) and chosen:
        backend, has_sequences = chosen.backend, spec.sequence_limits is not None
        return RunnerKind(backend.name, spec.hang_s, backend.pure, spec.device.upper(), python, has_sequences)
    return RunnerKind("python", spec.hang_s, pure=False)


def _is_harmless(spec: Spec, chosen: Selection | None, size: int) -> bool:
    """Whether it is small, and its graph shows that no request can make it trap, spin or swell."""
    if not (isinstance(spec, ModelSpec) and chosen and chosen.backend.analyse):
        return False
    if (
        isinstance(spec.batching, Batching) and spec.batching.ragged
    ):  # its runs have other shapes than requests
        return False
    return size <= MAX_LOCAL_FILE_BYTES and chosen.backend.analyse(chosen.path, spec).hazard is None


class _Approved(NamedTuple):
    """A version's files and code as they were at its load. A process may need them again much later."""

    spec: Spec
    path: Path | None
    files: Snapshot | None
    code: dict[Path, bytes]
    size: int
    runs_code: bool

    def load(self, process: int, stats: Stats, pool: ThreadPool, lease: Leaser) -> Runner | Servable:
        """In the runner. Code runs in its own folder while it can, since it may use what is around it."""
        spec, files = self.spec, self.files

        def load(path: Path | None, code: dict[Path, bytes]) -> Runner | Servable:
            with usercode.approving(code):
                chosen = assembly.choose_backend(spec, path)
                return assembly.load(spec, path, chosen, stats, pool, lease, process)

        if files is None:
            return load(self.path, self.code)
        if files.copy == files.original or (self.runs_code and is_intact(files.stamps, Disk())):
            return build_intact(files.stamps, Disk(), partial(load, self.path, self.code))
        home, copy = files.original.parent, files.copy.parent
        try:
            return load(files.copy, {copy / file.relative_to(home): text for file, text in self.code.items()})
        except Error as error:
            raise type(error)(str(error).replace(str(copy), str(home))) from None


def _approve(spec: Spec, path: Path | None, chosen: Selection | None, copies: ExitStack) -> _Approved:
    scripts = (
        [Path(file) for file, *_ in spec.code] if isinstance(spec, GraphSpec) else [*map(Path, spec.watches)]
    )
    files, size, beside = None, 0, list[Path]()
    if path and chosen and isinstance(spec, ModelSpec):
        size = sum(status.st_size for status in Disk().files(str(path)).values())
        if "://" not in (spec.location or ""):  # a download is private already
            files = _snapshot(spec, path, chosen, copies)
            scripts += [chosen.path] if chosen.path.suffix.lower() == ".py" else []
            beside += chosen.path.parent.glob("*.py") if chosen.backend.imports_beside else []
            if (
                isinstance(options := registry.options_of(chosen.backend, spec), TextOptions)
                and options.draft
            ):
                draft = copies.enter_context(snapshot(Path(options.draft.path))).copy
                options_there = spec.options | {"draft": spec.options["draft"] | {"path": str(draft)}}
                spec = structs.replace(spec, options=options_there)
    code = {file: text for script in scripts for file, text in usercode.read_sources(script).items()}
    code |= usercode.read_sources(*beside) if beside else {}
    return _Approved(spec, path, files, code, size, bool(chosen and chosen.backend.runs_code))


def _snapshot(spec: Spec, path: Path, chosen: Selection, copies: ExitStack) -> Snapshot:
    """With no room for a copy, the originals stand in for as long as they are unchanged."""
    try:
        return copies.enter_context(snapshot(path))
    except Unavailable as error:
        if chosen.backend.own_process:  # language models map their files
            raise
        log.warning("model %r can be restarted only while its files stay as they are: %s", spec.name, error)
        return Snapshot(path, path, {str(path): Disk().stamp(str(path))})
