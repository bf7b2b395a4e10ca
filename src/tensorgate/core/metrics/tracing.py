"""OpenTelemetry traces, set up by the standard OTEL_* variables. While off, nothing of it is imported."""

import logging
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager

from tensorgate.core.metrics.sampling import EVERY_CALL, Sampler, TraceFile, Traces
from tensorgate.errors import ConfigError

log = logging.getLogger(__name__)


@contextmanager
def from_environment(traces: Traces | None = None) -> Iterator[Sampler | None]:
    """An observer if the environment or `traces` has a place for them. Leaving sends what remains."""
    if traces and traces.file:
        with closing(TraceFile(traces.file)) as file:
            yield Sampler(file, traces.sampling)
        return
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
        yield Sampler(spans.begin, traces.sampling if traces else EVERY_CALL)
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
