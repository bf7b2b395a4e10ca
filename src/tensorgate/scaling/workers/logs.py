"""One log for all workers. They load, fail and stop alike, and each such event should be told once."""

import logging
import re
import threading
from collections import Counter

from tensorgate.isolation.supervisor import log_here

ECHO_S = 60.0
"""For this long, the same line from another worker counts as the same event."""
MAX_LINES = 4096
_DURATION = re.compile(r"\d+\.\d+ s\b")


class Log:
    """Its `write` runs on the threads that read the links."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._recent: dict[int, tuple[float, Counter[int]]] = {}
        """By a line's hash, oldest first: when it was last written, and how often each worker has sent it."""

    def write(self, seat: int, record: logging.LogRecord) -> None:
        if self._is_news(seat, record):
            if record.levelno >= logging.WARNING:
                record.msg = f"worker {seat}: {record.msg}"
            log_here(record)

    def _is_news(self, seat: int, record: logging.LogRecord) -> bool:
        line = hash((record.name, record.levelno, _DURATION.sub("", record.msg), record.exc_text))
        with self._lock:
            written, counts = self._recent.pop(line, (0.0, Counter()))
            if record.created - written > ECHO_S:
                counts.clear()
            is_news = counts[seat] == max(counts.values(), default=0)
            counts[seat] += 1
            self._recent[line] = record.created if is_news else written, counts
            if len(self._recent) > MAX_LINES:
                del self._recent[next(iter(self._recent))]
        return is_news
