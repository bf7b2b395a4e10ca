"""What the C library imports. Its settings are this command's flags, except that it needs no port."""

import logging
from pathlib import Path

from tensorgate import __version__
from tensorgate.capi.server import CApiServer
from tensorgate.capi.status import Status, StatusError
from tensorgate.cli.ovms import assemble, start_log
from tensorgate.cli.ovms.flags import parse
from tensorgate.config.server import ServerSettings
from tensorgate.engine import ServerCore
from tensorgate.errors import ConfigError


def new_server(built_for: str) -> CApiServer:
    if built_for != __version__:
        raise ConfigError(f"the library was built for Tensorgate {built_for}, and this is {__version__}")
    return CApiServer(_configure)


def _configure(arguments: list[str]) -> tuple[ServerCore, ServerSettings]:
    try:
        flags = parse(arguments, needs_port=False)
        flags.isolation = "none"  # the in-process APIs stay in process
        logging.basicConfig(handlers=[], force=True)  # an earlier start may have logged elsewhere
        start_log(flags)
    except ConfigError as error:
        raise StatusError(Status.OPTIONS_USAGE_ERROR, error) from None
    try:
        return assemble(flags)
    except ConfigError as error:
        exists = Path(flags.config_path).is_file()
        raise StatusError(Status.JSON_INVALID if exists else Status.CONFIG_FILE_INVALID, error) from None
