"""OpenTelemetry traces, set up by the standard OTEL_* variables. While off, nothing of it is imported."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tensorgate.core.metrics.stats import Stats
from tensorgate.core.servable import Call
from tensorgate.errors import ConfigError

log = logging.getLogger(__name__)

Ending = Callable[[BaseException | None], None]
Observer = Callable[[Stats, Call], Ending]
"""Told of each call as it begins. What it returns is told how the call ended."""


@contextmanager
def from_environment() -> Iterator[Observer | None]:
    """An observer if the environment asks for traces. Leaving the block sends the spans that remain."""
    if (destination := _destination()) is None:
        yield None
        return
    try:
        from tensorgate.core.metrics.spans import Spans

        spans = Spans(destination)
    except ModuleNotFoundError as error:
        # Clusters set these variables for every container, so they must not stop a start.
        log.warning("no traces are sent (%s); for them, pip install 'tensorgate[otel]'", error)
        yield None
        return
    except ValueError as error:
        raise ConfigError(f"an OTEL_* variable is malformed: {error}") from None
    try:
        yield spans.begin
    finally:
        spans.close()


def _destination() -> str | None:
    """`console`, the protocol of OTLP, or None for no traces."""
    exporter = _variable("TRACES_EXPORTER")
    has_endpoint = _variable("EXPORTER_OTLP_TRACES_ENDPOINT") or _variable("EXPORTER_OTLP_ENDPOINT")
    if _variable("SDK_DISABLED") == "true" or exporter == "none" or not (exporter or has_endpoint):
        return None
    protocol = _variable("EXPORTER_OTLP_TRACES_PROTOCOL") or _variable("EXPORTER_OTLP_PROTOCOL")
    if exporter == "console":
        return exporter
    if exporter in ("", "otlp") and protocol in ("", "http/protobuf", "grpc"):
        return protocol or "http/protobuf"
    log.warning(
        "no traces are sent: OTEL_TRACES_EXPORTER must be otlp, console or none, "
        "and OTEL_EXPORTER_OTLP_PROTOCOL must be http/protobuf or grpc"
    )
    return None


def _variable(name: str) -> str:
    return os.environ.get(f"OTEL_{name}", "").strip().lower()
