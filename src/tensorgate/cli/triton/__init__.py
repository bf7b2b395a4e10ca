"""`tensorgate triton`, which takes the place of `tritonserver`."""

import argparse
import logging
from functools import partial

from tensorgate.cli.output import start_logging
from tensorgate.cli.report import announce
from tensorgate.cli.triton import flags as command_line
from tensorgate.cli.triton.settings import log_settings, model_defaults, server_settings
from tensorgate.config.rollouts import state_folder
from tensorgate.core import logs
from tensorgate.core.servable import Call
from tensorgate.engine import Lease, ServerCore
from tensorgate.errors import ConfigError, NotFound, brief
from tensorgate.repository.stores import Stores
from tensorgate.repository.triton import ModelControl, ModelRepositories
from tensorgate.server.lifecycle import serve

log = logging.getLogger(__name__)


def main(arguments: list[str]) -> int:
    flags = command_line.make_parser().parse_args(arguments)
    start_logging("INFO", "json" if flags.log_format == "json" else "text", flags.log_file)
    logs.apply(log_settings(flags))
    command_line.check(flags)
    idle = command_line.without_effect(flags)
    settings, engine = server_settings(flags, idle), TritonCore(flags, idle)
    if idle:
        log.warning("these flags have no effect here: %s", ", ".join(idle))
    serve(engine, settings, partial(announce, engine, settings))
    return 0


class TritonCore(ServerCore):
    """The engine of `tensorgate triton`, with Triton's rules for what loads and for when it is ready."""

    def __init__(self, flags: argparse.Namespace, idle: list[str]) -> None:
        """The settings that mean nothing here are added to `idle`."""
        stores, mode = Stores(state_folder()), flags.model_control_mode
        self._flags = flags
        self._models = ModelRepositories(
            flags.model_repository,
            stores,
            model_defaults(flags, idle),
            flags.load_model if mode == "explicit" else None,
        )
        self._missed_start: set[str] = set()
        super().__init__(stores=stores, threads=flags.threads)
        self.repository = ModelControl(
            self._models, mode, stores, self.loader, flags.repository_poll_secs, flags.model_load_retry_count
        )

    def start(self) -> None:
        self.repository.start()
        self._missed_start = {name for name in self._models.offered() if not self.catalog.entry(name).serving}
        problems = list(map(str, self.repository.problems())) + [
            f"model {name!r} has no version to load"
            for name in sorted(self._missed_start)
            if not self.repository.problems(name)
        ]
        if problems and self._flags.exit_on_error and not self._unready_for_good:
            more = f" (and {len(problems) - 1} more; see the log)" if problems[1:] else ""
            raise ConfigError(
                f"failed to load all models: {problems[0]}{more}. --exit-on-error=false serves the others"
            )
        self.ready = not self._unready_for_good

    def can_answer(self) -> bool:
        return self.ready and not (
            self._flags.strict_readiness and any(map(self._is_down, self._models.offered()))
        )

    def _is_down(self, name: str) -> bool:
        """A model that is arriving is not down, or each new one would take every server out of service."""
        if (entry := self.catalog.entries.get(name)) is None:
            return False
        if entry.serving:
            return any(self.health.outage(loaded.servable) for loaded in entry.serving.values())
        return name in self._missed_start or bool(entry.failures and not entry.awaited)

    async def lease_when_loaded(
        self, name: str, version: int | str | None, call: Call | None, patient: bool = True
    ) -> Lease:
        try:
            return await super().lease_when_loaded(name, version, call, patient)
        except NotFound as error:  # clients look for Triton's words
            entry, what = self.catalog.entries.get(name), "is not found"
            if entry is None:
                what += self.catalog.suggestion(name)
            elif version:
                what = f"version {version} is not found"
            else:
                what = "has no available versions" + (f"; {error}" if entry.failures or entry.problem else "")
            raise NotFound(f"Request for unknown model: {brief(name)} {what}") from None
