"""What the log shows, as Triton's settings put it. They may change while the server runs."""

import logging
import time
from typing import Annotated, Literal

from msgspec import Meta, Struct

_OURS = logging.getLogger("tensorgate")
_ISO_8601 = "%Y-%m-%dT%H:%M:%SZ"


class LogSettings(Struct, frozen=True, forbid_unknown_fields=True):
    """Each level has a switch of its own. Any verbose level above 0 shows the debug lines."""

    log_info: bool = True
    log_warning: bool = True
    log_error: bool = True
    log_verbose_level: Annotated[int, Meta(ge=0, lt=2**32)] = 0
    log_format: Literal["default", "ISO8601"] = "default"

    def shown(self) -> dict[int, bool]:
        return {
            logging.DEBUG: self.log_verbose_level > 0,
            logging.INFO: self.log_info,
            logging.WARNING: self.log_warning,
            logging.ERROR: self.log_error,
        }


class _Switches(logging.Filter):
    """It sits on the handlers, which also get the lines of child processes."""

    settings: LogSettings | None = None

    def filter(self, record: logging.LogRecord) -> bool:
        is_ours = record.name.partition(".")[0] == _OURS.name
        return not (is_ours and self.settings) or self.settings.shown().get(record.levelno, True)


_switches = _Switches()


def current() -> LogSettings:
    """Until any have been applied, those that the log's level amounts to."""
    info, warning, error, debug = map(
        _OURS.isEnabledFor, (logging.INFO, logging.WARNING, logging.ERROR, logging.DEBUG)
    )
    return _switches.settings or LogSettings(info, warning, error, int(debug))


def apply(settings: LogSettings) -> None:
    new_format = settings.log_format != current().log_format
    _switches.settings = settings
    _OURS.setLevel(min((level for level, on in settings.shown().items() if on), default=logging.CRITICAL))
    for handler in logging.root.handlers:
        handler.addFilter(_switches)
        if new_format and (formatter := handler.formatter):
            is_iso = settings.log_format == "ISO8601"
            formatter.datefmt = _ISO_8601 if is_iso else None
            formatter.converter = time.gmtime if is_iso else time.localtime


def file_name() -> str:
    files = (each.baseFilename for each in logging.root.handlers if isinstance(each, logging.FileHandler))
    return next(files, "")
