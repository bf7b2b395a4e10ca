"""Which calls are traced, by the settings that Triton has for it, and Triton's own file of traces."""

import itertools
import json
import logging
import os
import threading
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from time import monotonic
from typing import BinaryIO, NamedTuple

from tensorgate.core.metrics.stats import Stats
from tensorgate.core.servable import IN_PROCESS, Call
from tensorgate.errors import ConfigError

log = logging.getLogger(__name__)

Ending = Callable[[BaseException | None], None]
Observer = Callable[[Stats, Call], Ending | None]
"""Told of each call as it begins. What it returns is told how the call ended."""


class Sampling(NamedTuple):
    on: bool = False
    rate: int = 1000
    """One call in this many is traced."""
    left: int = -1
    """How many more traces to take, or -1 for no limit."""
    per_file: int = 0
    """Traces in each numbered file, or 0 for a single file."""


EVERY_CALL = Sampling(on=True, rate=1)


class Traces(NamedTuple):
    sampling: Sampling = Sampling()
    file: Path | None = None
    """None sends them where the OTEL_* variables say."""


class Sampler:
    """An `Observer` that passes some calls on to be traced. Any thread may use it.

    A model's settings are the server's, but for those that have been set for it. A call that one model makes
    of another is traced if the outer one is.
    """

    def __init__(self, sink: "Observer | TraceFile", usual: Sampling) -> None:
        self.sink = sink
        self._usual = usual
        self._lock = threading.Lock()
        self._changes: dict[str, dict[str, int]] = {"": {}}
        """By model, and under "" for the server."""
        self._seen: dict[str, int] = {}

    def settings(self, model: str = "") -> Sampling:
        changes = self._changes[""] | self._changes.get(model, {})
        return self._usual._replace(**changes) if changes else self._usual  # type: ignore[arg-type]

    def update(self, model: str, changes: Mapping[str, int | None]) -> None:
        """None undoes the change of a field."""
        with self._lock:
            merged = {**self._changes.get(model, {}), **changes}
            self._changes[model] = {field: value for field, value in merged.items() if value is not None}

    def __call__(self, stats: Stats, call: Call) -> Ending | None:
        sink, settings = self.sink, self.settings(stats.name)
        if call.via.interface == IN_PROCESS.interface:
            chosen = call.trace is not None or settings == EVERY_CALL
        elif call.trace and settings.on and not isinstance(sink, TraceFile):
            chosen = True  # the client has chosen
        else:
            call.trace = None
            chosen = settings.on and call.via.infers and self._is_due(stats.name)
        if not chosen:
            return None
        return (
            sink.begin(stats, call, settings.per_file) if isinstance(sink, TraceFile) else sink(stats, call)
        )

    def _is_due(self, model: str) -> bool:
        with self._lock:
            settings, own = self.settings(model), self._changes.get(model, {})
            key = model if own else ""
            self._seen[key] = seen = self._seen.get(key, 0) + 1
            if seen % settings.rate or not settings.left:
                return False
            if settings.left > 0:
                self._changes[model if "left" in own else ""]["left"] = settings.left - 1
            return True


class TraceFile:
    """Writes traces as Triton does, in JSON lists. Each file is a whole document after every trace."""

    def __init__(self, path: Path) -> None:
        if not os.access(path if path.exists() else path.parent, os.W_OK):
            raise ConfigError(f"cannot write traces to {str(path)!r}; name a file in a writable folder")
        self.path = path
        self._ids = itertools.count(1)
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._open: dict[bool, tuple[BinaryIO, int]] = {}
        """The single file and the current numbered one, each with its count of traces."""

    def begin(self, stats: Stats, call: Call, per_file: int) -> Ending:
        number, outer = next(self._ids), call.trace
        call.trace = (f"00-{number:032x}-{number:016x}-01", "")  # the calls that it makes inherit this
        return partial(self._end, number, outer, stats, call, per_file)

    def close(self) -> None:
        with self._lock:
            for file, _ in self._open.values():
                file.close()

    def _end(
        self,
        number: int,
        outer: tuple[str, str] | None,
        stats: Stats,
        call: Call,
        per_file: int,
        error: BaseException | None,
    ) -> None:
        call.trace = outer
        head = {"id": number, "model_name": stats.name, "model_version": stats.version}
        if named := call.id or call.request_id.decode():  # as in Triton, only an id that the client gave
            head["request_id"] = named
        if outer and len(parts := outer[0].split("-")) == 4 and parts[1].startswith("0" * 16):
            head["parent_id"] = int(parts[2], 16)
        stamps = [{"name": name, "ns": round(time * 1e9)} for name, time in _times(call).items()]
        text = json.dumps([head, {"id": number, "timestamps": stamps}], separators=(",", ":"))
        try:
            with self._lock:
                self._write(text[1:].encode(), per_file, counts=not outer)
        except (OSError, ValueError) as failure:  # the call has its answer all the same
            log.warning("a trace could not be written: %s", failure)

    def _write(self, rest_of_list: bytes, per_file: int, counts: bool) -> None:
        if known := self._open.get(numbered := per_file > 0):
            file, count = known
            file.seek(-1, os.SEEK_END)
        else:
            name = f"{self.path}.{next(self._numbers)}" if numbered else self.path
            file, count = Path(name).open("wb", buffering=0), 0  # noqa: SIM115 - it stays open
        self._open[numbered] = file, count + counts
        file.write((b"," if known else b"[") + rest_of_list)
        if numbered and count + counts >= per_file:
            self._open.pop(numbered)[0].close()


def _times(call: Call) -> dict[str, float]:
    """Decoding and encoding lie between the transport's stamps and the request's."""
    now = monotonic()
    arrived, started, finished = call.ran or (call.began, None, now)
    times = {"REQUEST_START": arrived}
    if started is not None:
        times |= {"QUEUE_START": arrived, "COMPUTE_START": started, "COMPUTE_INPUT_END": started}
        times |= dict.fromkeys(("COMPUTE_OUTPUT_START", "COMPUTE_END"), finished)
    times |= dict.fromkeys(("INFER_RESPONSE_COMPLETE", "REQUEST_END"), finished)
    if wire := {"REST": ("HTTP_RECV", "HTTP_SEND"), "gRPC": ("GRPC_WAITREAD", "GRPC_SEND")}.get(
        call.via.interface
    ):
        first, last = wire
        times = {f"{first}_START": call.began, f"{first}_END": arrived, **times}
        times |= {f"{last}_START": finished, f"{last}_END": now}
    return times
