"""A span for each call, made with the OpenTelemetry SDK."""

import threading
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module

from opentelemetry.context import Context
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter, SpanExporter
from opentelemetry.trace import Span, SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from tensorgate import __version__
from tensorgate.core.metrics.request_ids import request_id
from tensorgate.core.metrics.stats import Stats
from tensorgate.core.servable import Call
from tensorgate.errors import code_of

FLUSH_WAIT_S = 3.0
"""How long a collector that does not answer may delay the exit."""

_W3C = TraceContextTextMapPropagator()
_HEADERS = ("traceparent", "tracestate")


class Spans:
    """The tracer of one server. `begin` is an `Observer`, and `close` sends the spans that remain."""

    def __init__(self, destination: str) -> None:
        ours = Resource.create({"service.name": "tensorgate", "service.version": __version__})
        resource = ours.merge(OTELResourceDetector().detect())  # the environment has the last word
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(destination)))
        self._tracer = self._provider.get_tracer("tensorgate", __version__)

    def begin(self, stats: Stats, call: Call) -> Callable[[BaseException | None], None]:
        via, parent = call.via, call.trace
        if not (via.infers or parent):  # or every readiness probe would be a trace of its own
            return _nothing
        span = self._tracer.start_span(
            f"{via.method} {stats.name}",
            _W3C.extract(dict(zip(_HEADERS, parent, strict=True)), Context()) if parent else Context(),
            SpanKind.INTERNAL if via.interface == "in-process" else SpanKind.SERVER,
            {
                "tensorgate.model.name": stats.name,
                "tensorgate.model.version": stats.version,
                "tensorgate.api": via.api,
                "tensorgate.interface": via.interface,
            },
        )
        # The calls that a pipeline or a graph makes inherit this, and so become the span's children.
        carrier: dict[str, str] = {}
        _W3C.inject(carrier, set_span_in_context(span))
        call.trace = (carrier["traceparent"], carrier.get("tracestate", "")) if carrier else None
        return partial(self._end, span, call, parent)

    def close(self) -> None:
        flush = threading.Thread(target=self._provider.shutdown, name="tensorgate-traces", daemon=True)
        flush.start()
        flush.join(FLUSH_WAIT_S)

    def _end(
        self, span: Span, call: Call, parent: tuple[str, str] | None, error: BaseException | None
    ) -> None:
        call.trace = parent
        if not span.is_recording():
            return
        if call.via.interface != "in-process":  # only now has a KServe body been read
            span.set_attribute("tensorgate.request.id", request_id(call).decode())
        if call.ran:
            now = time.monotonic_ns()  # first, so that a pause here cannot move a child out of its parent
            offset = time.time_ns() - now
            arrived, started, finished = (offset + int(seconds * 1e9) for seconds in call.ran)
            inside = set_span_in_context(span)
            self._tracer.start_span("queue", inside, start_time=arrived).end(started)
            self._tracer.start_span("run", inside, start_time=started).end(finished)
        if error is not None:
            # Only the code, since a message can quote the request's data.
            span.set_attribute("error.type", code_of(error).name)
            span.set_status(StatusCode.ERROR)
        span.end()


def _exporter(destination: str) -> SpanExporter:
    if destination == "console":
        return ConsoleSpanExporter(formatter=lambda span: f"{span.to_json(indent=None)}\n")
    module = import_module(
        f"opentelemetry.exporter.otlp.proto.{destination.partition('/')[0]}.trace_exporter"
    )
    exporter: SpanExporter = module.OTLPSpanExporter()
    return exporter


def _nothing(error: BaseException | None) -> None:
    pass
