"""`tensorgate ovms`: the flags and files of OpenVINO Model Server, translated into our settings."""

import logging
import sys
from argparse import Namespace

from tensorgate.cli.output import start_logging
from tensorgate.cli.ovms import flags as command_line
from tensorgate.cli.ovms import generative, housekeeping
from tensorgate.cli.ovms.settings import server_settings, source_of
from tensorgate.config.ovms import ConfigFile
from tensorgate.config.rollouts import state_folder
from tensorgate.config.server import ServerSettings
from tensorgate.engine import ServerCore
from tensorgate.errors import ConfigError
from tensorgate.repository.stores import Stores

log = logging.getLogger(__name__)

USAGE_ERROR = 64


def main(arguments: list[str]) -> int:
    try:
        flags = command_line.parse(arguments)
        if flags.list_models or flags.add_to_config or flags.remove_from_config:
            housekeeping.run(flags)
        elif flags.pull or flags.configure:
            start_log(flags)
            generative.prepare(flags)
            print(flags.model_path)
        else:
            _serve(flags)
    except command_line.UsageError as error:
        print(f"tensorgate ovms: {error}\n`tensorgate ovms --help` lists the flags.", file=sys.stderr)
        raise SystemExit(USAGE_ERROR) from None
    return 0


def start_log(flags: Namespace) -> None:
    start_logging(flags.log_level.replace("TRACE", "DEBUG"), flags.log_format, flags.log_path)


def assemble(flags: Namespace) -> tuple[ServerCore, ServerSettings]:
    """The engine, not yet started, and how to serve it."""
    if idle := command_line.without_effect(flags):
        log.warning("these flags have no effect here: %s", ", ".join(idle))
    source = source_of(flags, generative.prepare(flags))
    settings = server_settings(flags, source.metrics() if isinstance(source, ConfigFile) else None)
    if settings.keys.api and settings.keys.api_guards == "generation":
        log.warning("with --api_key_scope=generation, inference, metadata and metrics need no key")
    return ServerCore(
        source,
        stores=Stores(state_folder()),
        poll_seconds=flags.file_system_poll_wait_seconds,
        threads=flags.threads,
    ), settings


def _serve(flags: Namespace) -> None:
    from tensorgate.cli.report import announce
    from tensorgate.server.lifecycle import Bound, serve

    start_log(flags)
    engine, settings = assemble(flags)

    def on_ready(bound: Bound) -> None:
        # One model is all there is to serve, unless its versions have yet to arrive.
        if flags.model_name and not (
            (entry := engine.catalog.entry(flags.model_name)).serving or entry.awaited
        ):
            for problem in engine.repository.problems():
                raise ConfigError(str(problem))
        announce(engine, settings, bound)

    serve(engine, settings, on_ready)
