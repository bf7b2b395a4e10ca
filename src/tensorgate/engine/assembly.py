"""Loads a spec's files in this process, and puts a queue and a batcher in front of a runner.

It is the one place that knows every kind of servable. Each kind is imported when it is first needed, so a
server pays only for what it serves.
"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from tensorgate.backends import Context, registry
from tensorgate.backends.registry import Selection
from tensorgate.config.graphs import GraphSpec
from tensorgate.config.pipelines import PipelineSpec
from tensorgate.config.specs import ModelSpec, Spec
from tensorgate.core.metrics.stats import Stats
from tensorgate.core.scheduling.batching import choose_batcher
from tensorgate.core.scheduling.model import CompileFirst, Model
from tensorgate.core.scheduling.queue import WaitQueue
from tensorgate.core.scheduling.sequences import Sequences
from tensorgate.core.scheduling.streams import Stepper, Streams
from tensorgate.core.scheduling.threads import ThreadPool
from tensorgate.core.servable import Leaser, Runner, Servable
from tensorgate.errors import ConfigError
from tensorgate.repository.snapshots import detach_mappings


def choose_backend(spec: Spec, path: Path | None) -> Selection | None:
    """None for a pipeline or a graph."""
    return registry.choose(path, spec) if isinstance(spec, ModelSpec) and path else None


def load(
    spec: Spec,
    path: Path | None,
    chosen: Selection | None,
    stats: Stats,
    pool: ThreadPool,
    lease: Leaser,
    process: int = 0,
) -> Runner | Servable:
    """A runner is one that `schedule` can drive from any process. All else comes ready to serve."""
    match spec:
        case ModelSpec() if path and chosen:
            loaded = registry.load(chosen, Context(spec, pool, stats, lease=lease, process=process))
            if chosen.backend.maps_files:
                detach_mappings(path)
            return loaded if isinstance(loaded, Servable) else _prepared(spec, loaded, stats, pool)
        case PipelineSpec():
            from tensorgate import pipelines

            return pipelines.build(spec, pool, lease)
        case GraphSpec():
            from tensorgate import graphs

            return graphs.build(spec, path, stats, pool, lease)
    raise ConfigError(f"a {type(spec).__name__} cannot be served from {spec.location!r}")


def schedule(
    spec: Spec,
    runner: Runner,
    stats: Stats,
    pool: ThreadPool,
    wrap: Callable[[Servable], Servable] = lambda model: model,
) -> Servable:
    """It takes the runner over. `wrap` goes right around the queue, inside all else."""
    assert isinstance(spec, ModelSpec)
    try:  # probing or merging the calls of sequences would mix their states
        batcher = choose_batcher(spec.name, runner, "off" if spec.sequences else spec.batching)
    except BaseException:
        runner.close()
        raise
    stats.slots, stats.streams = runner.slots, runner.streams or runner.slots
    model = wrap(Model(runner, batcher, pool, spec.queue, stats, spec.hang_s))
    if spec.sequences:
        return Sequences(model, spec.sequences, WaitQueue(spec.name, spec.queue))
    return model


def _prepared(spec: ModelSpec, runner: Runner, stats: Stats, pool: ThreadPool) -> Runner | Servable:
    """A generator, or a compilation in progress, cannot leave its process, so those are scheduled here."""
    labels = {**runner.description.class_labels, **spec.class_labels}
    runner.description = replace(runner.description, class_labels=labels, output_ranks=spec.output_ranks)
    runner.open_lanes()
    if runner.description.streams or any(task.streams for task in runner.description.tasks):
        return Streams(spec.name, schedule(spec, Stepper(runner), stats, pool), spec.queue)
    if runner.description.adapts_shape:
        return CompileFirst(schedule(spec, runner, stats, pool), runner, WaitQueue(spec.name, spec.queue))
    return runner
