"""Builds a servable from its spec and its files. It is the one place that knows every kind of servable.

Each kind is imported when it is first needed, so a server pays only for what it serves.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from msgspec import structs

from tensorgate.backends import Context, registry
from tensorgate.backends.registry import Selection
from tensorgate.config.generative import TextOptions
from tensorgate.config.graphs import GraphSpec
from tensorgate.config.pipelines import PipelineSpec
from tensorgate.config.specs import ModelSpec, Spec
from tensorgate.core import usercode
from tensorgate.core.metrics.stats import Stats
from tensorgate.core.scheduling.batching import choose_batcher
from tensorgate.core.scheduling.model import CompileFirst, Model
from tensorgate.core.scheduling.queue import WaitQueue
from tensorgate.core.scheduling.sequences import Sequences
from tensorgate.core.scheduling.streams import Stepper, Streams
from tensorgate.core.scheduling.threads import ThreadPool
from tensorgate.core.servable import Leaser, Servable
from tensorgate.errors import ConfigError, Error, Internal
from tensorgate.repository.disk import Disk
from tensorgate.repository.snapshots import Snapshot, build_intact, detach_mappings, is_intact, snapshot
from tensorgate.repository.sources import underlying

WarmUp = Callable[[Spec, Path | None, Servable, Stats], None]
"""Runs on a servable that has just been built, and raises to fail its load."""
Elsewhere = Callable[[Spec, Path | None, Stats], Servable | None]
"""Gives a remote servable for one that lives in another process, or None to have it built here."""


class Builder:
    """Assembles a servable from its spec and the local copy of its files."""

    def __init__(
        self,
        pool: ThreadPool,
        lease: Leaser,
        elsewhere: Elsewhere | None = None,
        warm_up: WarmUp | None = None,
    ) -> None:
        self._pool = pool
        self._lease = lease
        self._elsewhere = elsewhere
        self._warm_up = warm_up

    def __call__(self, spec: Spec, path: Path | None, stats: Stats) -> Servable:
        try:
            servable = self._assemble(spec, path, stats)
        except (Exception, KeyboardInterrupt):
            raise
        except (
            BaseException
        ) as error:  # such as a panic in a Rust library, which would end the thread unheard
            raise Internal(repr(error)) from error
        with ExitStack() as on_failure:
            on_failure.callback(servable.close)
            if self._warm_up:
                self._warm_up(spec, path, servable, stats)
            on_failure.pop_all()
        return servable

    def _assemble(self, spec: Spec, path: Path | None, stats: Stats) -> Servable:
        spec, path = underlying(spec, path)
        if self._elsewhere and (remote := self._elsewhere(spec, path, stats)):
            return remote
        chosen = choose_backend(spec, path)
        in_child = spec.isolation == "process" or (chosen and chosen.backend.own_process)
        return (_spawn if in_child else _build)(spec, path, chosen, stats, self._pool, self._lease)


def build_here(spec: Spec, path: Path | None, stats: Stats, pool: ThreadPool, lease: Leaser) -> Servable:
    """What a Ray replica runs, to build the servable that it hosts."""
    return Builder(pool, lease)(structs.replace(spec, isolation="none"), path, stats)


def choose_backend(spec: Spec, path: Path | None) -> Selection | None:
    """None for a pipeline or a graph."""
    return registry.choose(path, spec) if isinstance(spec, ModelSpec) and path else None


def _build(
    spec: Spec, path: Path | None, chosen: Selection | None, stats: Stats, pool: ThreadPool, lease: Leaser
) -> Servable:
    match spec:
        case ModelSpec() if path and chosen:
            return _model(spec, path, chosen, stats, pool, lease)
        case PipelineSpec():
            from tensorgate import pipelines

            return pipelines.build(spec, stats, pool, lease)
        case GraphSpec():
            from tensorgate import graphs

            return graphs.build(spec, path, stats, pool, lease)
    raise ConfigError(f"a {type(spec).__name__} cannot be served from {spec.location!r}")


def _model(
    spec: ModelSpec, path: Path, chosen: Selection, stats: Stats, pool: ThreadPool, lease: Leaser
) -> Servable:
    if spec.tensorflow.batching_per_version:
        from tensorgate.config.tfserving import with_version_batching

        spec = with_version_batching(spec, path)
    runner = registry.load(chosen, Context(spec, pool, stats, lease=lease))
    if chosen.backend.maps_files:
        detach_mappings(path)
    if isinstance(runner, Servable):
        return runner
    if runner.description.streams or any(task.streams for task in runner.description.tasks):
        runner = Stepper(runner)
    labels = {**runner.description.class_labels, **spec.class_labels}
    runner.description = replace(runner.description, class_labels=labels, output_ranks=spec.output_ranks)
    runner.open_lanes()
    # Probing or merging the calls of sequences would mix their states.
    batcher = choose_batcher(spec.name, runner, "off" if spec.sequences else spec.batching)
    stats.slots, stats.streams = runner.slots, runner.streams or runner.slots
    model = Model(runner, batcher, pool, spec.queue, stats, spec.hang_s)
    if spec.sequences:
        return Sequences(model, spec.sequences, WaitQueue(spec.name, spec.queue))
    if runner.description.adapts_shape:
        return CompileFirst(model, runner, WaitQueue(spec.name, spec.queue))
    if isinstance(runner, Stepper):
        return Streams(spec.name, model, spec.queue)
    return model


def _spawn(
    spec: Spec, path: Path | None, chosen: Selection | None, stats: Stats, pool: ThreadPool, lease: Leaser
) -> Servable:
    """A child may be started again long after the load, so it gets the files and the code as they are now."""
    from tensorgate import isolation

    scripts = (
        [Path(file) for file, *_ in spec.code] if isinstance(spec, GraphSpec) else [*map(Path, spec.watches)]
    )
    with ExitStack() as copies:
        files = None
        if path and chosen and isinstance(spec, ModelSpec) and "://" not in (spec.location or ""):
            backend, file, _ = chosen
            files = copies.enter_context(snapshot(path))
            scripts += [file] * backend.runs_code
            if isinstance(options := registry.options_of(backend, spec), TextOptions) and options.draft:
                draft = spec.options["draft"] | {
                    "path": str(copies.enter_context(snapshot(Path(options.draft.path))).copy)
                }
                spec = structs.replace(spec, options=spec.options | {"draft": draft})
        code = {file: text for script in scripts for file, text in usercode.read_sources(script).items()}
        return isolation.spawn(
            partial(_build_approved, spec, path, files, code), spec, stats, pool, lease, copies
        )


def _build_approved(
    spec: Spec, path: Path | None, files: Snapshot | None, code: dict[Path, bytes], *context: Any
) -> Servable:
    """In the child. Code runs in its own folder while it can, since it may use what is around it."""

    def build(path: Path | None) -> Servable:
        return _build(spec, path, choose_backend(spec, path), *context)

    usercode.approved.update(code)
    if files is None:
        return build(path)
    if code and is_intact(files.stamps, Disk()):
        return build_intact(files.stamps, Disk(), partial(build, path))
    home, copy = files.original.parent, files.copy.parent
    usercode.approved.update({copy / file.relative_to(home): text for file, text in code.items()})
    try:
        return build(files.copy)
    except Error as error:
        raise type(error)(str(error).replace(str(copy), str(home))) from None
