"""What the commands write: their log, their messages and their tables."""

import argparse
import json
import logging
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime
from logging.handlers import WatchedFileHandler
from pathlib import Path

from tensorgate.config.files import prefixed

FORMATS = ("text", "json")

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029]")
"""Whatever moves a terminal's cursor or ends a line for some reader, but for tab and newline."""


def printable(text: str) -> str:
    return _CONTROLS.sub(lambda found: repr(found[0])[1:-1], text)


class TextLines(logging.Formatter):
    """Only a record's first line starts at the margin, so a client's text in an error cannot pass for one."""

    def __init__(self) -> None:
        super().__init__("%(asctime)s %(levelname)s %(message)s")

    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record)).replace("\n", "\n    ")


class JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "message": record.getMessage(),
        }
        if request := getattr(record, "request", None):
            line["request"] = request
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        elif record.exc_text:  # all that a record from a child process has
            line["exception"] = record.exc_text
        return json.dumps(line)


def add_log_flags(parser: argparse.ArgumentParser) -> Callable[..., object]:
    """Returns what adds a flag to their group."""
    add = parser.add_argument_group("logging").add_argument
    add("--log-level", type=str.upper, default="INFO", choices=("DEBUG", "INFO", "WARNING", "ERROR"))
    add("--log-format", type=str.lower, default="text", choices=FORMATS, help="json writes an object a line")
    return add


def start_logging(level: str, form: str = "text", file: Path | None = None) -> None:
    """Log to standard error, and to `file` as well if one is given."""
    handlers: list[logging.Handler] = [logging.StreamHandler()]
    if file:
        with prefixed(f"cannot write the log to {str(file)!r}", OSError):
            file.parent.mkdir(parents=True, exist_ok=True)
            handlers.append(WatchedFileHandler(file, encoding="utf-8"))  # it reopens a rotated file
    for handler in handlers:
        handler.setFormatter(JsonLines() if form == "json" else TextLines())
    logging.basicConfig(level="WARNING", handlers=handlers)
    logging.captureWarnings(True)
    logging.getLogger("tensorgate").setLevel(level)


def is_json() -> bool:
    return any(isinstance(handler.formatter, JsonLines) for handler in logging.root.handlers)


def tell(message: str, level: int = logging.INFO) -> None:
    """Say something that no log level hides: as a plain line, or as a record if the log is JSON."""
    if is_json():
        logging.root.handle(logging.LogRecord("tensorgate", level, "", 0, message, None, None))
    else:
        print(message, file=sys.stderr if level >= logging.ERROR else sys.stdout, flush=True)


def format_table(headings: Sequence[str], rows: Iterable[Sequence[str]], figures: range = range(0)) -> str:
    """The columns in `figures` are aligned to the right. Cells are wrapped only on a terminal."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table, console = Table(box=None, pad_edge=False), Console(highlight=False)
    for index, heading in enumerate(headings):
        table.add_column(heading, justify="right" if index in figures else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))
    if not console.is_terminal:
        console.width = 1000
    with console.capture() as captured:
        console.print(table)
    return "\n".join(line.rstrip() for line in captured.get().splitlines())
