"""Builds a servable from its spec and its files, wherever it is to run, and warms it up."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from tensorgate.config.pipelines import PipelineSpec
from tensorgate.config.specs import ModelSpec, Spec
from tensorgate.core.metrics.stats import Stats
from tensorgate.core.scheduling.threads import ThreadPool
from tensorgate.core.servable import Leaser, Servable
from tensorgate.engine.containment import Containment
from tensorgate.errors import Internal
from tensorgate.repository.sources import underlying

WarmUp = Callable[[Spec, Path | None, Servable, Stats], None]
"""Runs on a servable that has just been built, and raises to fail its load."""
Elsewhere = Callable[[Spec, Path | None, Stats], Servable | None]
"""Gives a remote servable for one that lives in another process, or None to have it built here. Of a
pipeline, only the code lives there."""


class Builder:
    """Assembles a servable from its spec and the local copy of its files."""

    def __init__(
        self,
        pool: ThreadPool,
        lease: Leaser,
        elsewhere: Elsewhere | None = None,
        warm_up: WarmUp | None = None,
    ) -> None:
        self._containment = Containment(pool, lease)
        self._pool = pool
        self._lease = lease
        self._elsewhere = elsewhere
        self._warm_up = warm_up

    def __call__(self, spec: Spec, path: Path | None, stats: Stats) -> Servable:
        try:
            servable = self._assemble(spec, path, stats)
        except (Exception, KeyboardInterrupt):
            raise
        except BaseException as error:  # such as a Rust library's panic, which would end the thread unheard
            raise Internal(repr(error)) from error
        with ExitStack() as on_failure:
            on_failure.callback(servable.close)
            if self._warm_up:
                self._warm_up(spec, path, servable, stats)
            on_failure.pop_all()
        return servable

    def expect_close(self) -> None:
        """Every servable is about to be closed, which is quicker than one by one."""
        self._containment.expect_close()

    def close(self) -> None:
        """End the runner processes that are left."""
        self._containment.close()

    def _assemble(self, spec: Spec, path: Path | None, stats: Stats) -> Servable:
        spec, path = underlying(spec, path)
        if self._elsewhere and (remote := self._elsewhere(spec, path, stats)):
            if not isinstance(spec, PipelineSpec):
                return remote
            from tensorgate import pipelines

            return pipelines.build(spec, self._pool, self._lease, remote)
        if isinstance(spec, ModelSpec) and path and spec.tensorflow.batching_per_version:
            from tensorgate.config.tfserving import with_version_batching

            spec = with_version_batching(spec, path)
        servable = self._containment.build(spec, path, stats)
        if spec.triton.config is not None or spec.triton.strict or "triton" in servable.description.native:
            from tensorgate.engine import triton

            return triton.configure(servable, spec, stats)
        return servable
