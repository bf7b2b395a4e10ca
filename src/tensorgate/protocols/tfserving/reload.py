"""HandleReloadConfigRequest, which replaces the list of models."""

import threading
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from tensorgate.config.server import Dialect
from tensorgate.config.specs import ModelSpec, Spec
from tensorgate.config.tfserving import ModelList, specs_of
from tensorgate.core.protos import schema
from tensorgate.core.servable import Call
from tensorgate.core.tensors import Buffer
from tensorgate.engine import ServerCore
from tensorgate.errors import Error, NotFound, PermissionDenied, brief
from tensorgate.protocols.admin import AdminCalls
from tensorgate.protocols.endpoints import Access, Parts, parse_message

pb = schema("tfserving")


class Reloader:
    """The handler of the call. It answers once the new models have loaded, and fails if one has not."""

    def __init__(self, engine: ServerCore, dialect: Dialect) -> None:
        self._engine = engine
        self._ignores = dialect is Dialect.OVMS
        # TensorFlow Serving's clients have no key to send, so with no admin key the roots limit them.
        self.access = Access.RELOAD if dialect in (Dialect.TFSERVING, Dialect.OVMS) else Access.ADMIN
        self._calls = AdminCalls()
        self._editing = threading.Lock()

    async def reload(self, message: Buffer, call: Call) -> Parts:
        request = parse_message(pb.ReloadConfigRequest, message)
        metrics = []
        if not self._ignores:
            metrics = await self._calls.run(None, self._measured, request, call.admin)
        return [pb.ReloadConfigResponse(status={}, metric=metrics).SerializeToString()]

    def _measured(self, request: Any, admin: bool) -> list[dict[str, Any]]:
        from tensorgate.core.metrics.tfserving import counter_totals

        before = counter_totals(self._engine.stats())
        self._apply(request.config, admin)
        after = counter_totals(self._engine.stats())
        return [
            {"name": name, "int64_value_increase": after.get(name, 0) - before.get(name, 0)}
            for name in request.metric_names
        ]

    def _apply(self, config: Any, admin: bool) -> None:
        with self._editing:  # not while the models load, which would hold up a call about others
            models = self._model_list()
            served = {spec.name: spec for spec in models.current}
            specs = specs_of(config, models.defaults, served)
            for spec in specs:
                if spec.location and not admin and not models.may_name(spec.location):
                    raise PermissionDenied(
                        f"base_path {brief(spec.location)} is outside the server's model roots; "
                        "move the model, or start the server with --admin-key-file and send that key"
                    )
            models.check_labels(specs, lambda name: available_versions(self._engine, name))
            models.current = specs
        self._engine.repository.sync(retry=True, sources=[models])  # which also lists buckets afresh
        for spec in specs:
            if spec.name not in served:
                self._check_loaded(spec)

    def _model_list(self) -> ModelList:
        """Under `serve`, the first reload takes over from the sources on the command line."""
        if in_use := self._engine.repository.only_source(ModelList):
            return in_use
        models = ModelList(ModelSpec(name=""))
        models.current = [entry.spec for entry in self._engine.catalog.entries.values() if entry.serving]
        models.trust(models.current)
        return models

    def _check_loaded(self, spec: Spec) -> None:
        entry = self._engine.catalog.entry(spec.name)
        if entry.loading or not (entry.serving or entry.failures or entry.problem):
            with suppress(Error):  # a poll got there first, and `sync` waits only briefly for its loads
                self._engine.repository.load(spec.name)
        if available_versions(self._engine, spec.name):
            return
        if failures := self._engine.catalog.entry(spec.name).failures:
            raise Error(f"model {spec.name!r} failed to load: {failures[max(failures)].error}")
        why = self._engine.catalog.entry(spec.name).problem or f"{spec.location!r} has no version to load"
        raise NotFound(f"model {spec.name!r}: {why}; it will be served once a version appears")


def available_versions(engine: ServerCore, name: str) -> Collection[int]:
    entry = engine.catalog.entries.get(name)
    return entry.serving if entry else ()
