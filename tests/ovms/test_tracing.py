"""Traces, received by a local OTLP collector, and JSON logs."""

import json
import os
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import grpc
import numpy as np
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from tritonclient.utils import InferenceServerException

from tensorgate.core.metrics import tracing
from tests.support import models
from tests.support.ovms import ADD_TWICE, ovms, write_config
from tests.support.server import PATIENCE_S, eventually, infer, serve
from tests.support.settings import command_with
from tests.support.triton import stand_in

X = {"x": np.float32([[1]])}
CALLER = "00f067aa0ba902b7"
STATE = "vendor=a1,other=b2"
FLUSHING = command_with("core.metrics.spans", FLUSH_WAIT_S=PATIENCE_S)
"""Its exit waits for the last spans, however busy the host is."""


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = []
        self.resource = {}

    def Export(self, request, context=None):
        for batch in request.resource_spans:
            self.resource = attributes(batch.resource)
            self.spans += [span for scope in batch.scope_spans for span in scope.spans]
        return trace_service_pb2.ExportTraceServiceResponse()

    def called(self, trace):
        """The span that the caller's own is the parent of. It ends last, so it arrives last."""
        wanted = (trace, CALLER)
        return eventually(
            lambda: [
                span for span in self.spans if (span.trace_id.hex(), span.parent_span_id.hex()) == wanted
            ]
        )[0]

    def children(self, parent):
        return [span for span in self.spans if span.parent_span_id == parent.span_id]


def attributes(owner):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in owner.attributes}


def environment(**variables):
    plain = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")}
    return plain | {"no_proxy": "127.0.0.1"} | {f"OTEL_{name}": value for name, value in variables.items()}


def traced(flags="01"):
    trace = os.urandom(16).hex()
    return trace, {"traceparent": f"00-{trace}-{CALLER}-{flags}", "tracestate": STATE}


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tracing")
    models.write(folder / "m/1/model.onnx", models.add())
    return write_config(folder / "config.json", {"name": "m"}, pipeline_config_list=[ADD_TWICE])


@pytest.fixture(scope="module")
def collector():
    collector = Collector()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            collector.Export(trace_service_pb2.ExportTraceServiceRequest.FromString(body))
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as receiver:
        collector.url = f"http://127.0.0.1:{receiver.server_port}"
        threading.Thread(target=receiver.serve_forever, daemon=True).start()
        yield collector
        receiver.shutdown()


@pytest.fixture(scope="module")
def server(config, collector):
    env = environment(EXPORTER_OTLP_ENDPOINT=collector.url, BSP_SCHEDULE_DELAY="20")
    with serve(config, env=env) as running:
        yield running


def test_a_call_continues_its_callers_trace(collector, client):
    trace, headers = traced()
    infer(client, "m", X, headers=headers)
    span = collector.called(trace)
    assert (span.name, span.kind, span.status.code) == ("ModelInfer m", span.SPAN_KIND_SERVER, 0)
    assert attributes(span)["tensorgate.model.version"] == 1
    assert collector.resource["service.name"] == "tensorgate"
    queue, run = collector.children(span)
    assert (queue.name, run.name) == ("queue", "run")
    assert span.trace_state == run.trace_state == STATE
    times = [each.start_time_unix_nano for each in (span, queue, run)]
    times += [each.end_time_unix_nano for each in (run, span)]
    assert times == sorted(times)


def test_a_pipelines_nodes_are_its_children(server, collector):
    trace, headers = traced()
    with server.client() as client:
        infer(client, "twice", X, headers=headers)
    nodes = collector.children(collector.called(trace))
    assert [(span.name, span.trace_state) for span in nodes] == [("infer m", STATE)] * 2


def test_a_failure_shows_its_code_and_none_of_the_request(server, collector):
    trace, headers = traced()
    with server.client() as client, pytest.raises(InferenceServerException, match="confidential"):
        infer(client, "m", {"confidential": X["x"]}, headers=headers)
    span = collector.called(trace)
    assert (span.status.code, attributes(span)["error.type"]) == (2, "INVALID_ARGUMENT")
    assert "confidential" not in str(span)


def test_probes_and_unsampled_calls_leave_no_span_and_a_bad_header_starts_a_trace(server, collector):
    before = len(collector.spans)
    trace, headers = traced()
    with server.client() as client:
        client.is_model_ready("m")
        infer(client, "m", X, headers=traced(flags="00")[1])
        infer(client, "m", X, headers={"traceparent": "nonsense"})
        infer(client, "m", X, headers=headers)
    collector.called(trace)
    parents = [span.parent_span_id.hex() for span in collector.spans[before:] if " " in span.name]
    assert parents == ["", CALLER]


def test_spans_go_over_grpc_too_and_the_last_are_sent_at_exit(config):
    collector, receiver = Collector(), grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, receiver)
    url = f"http://127.0.0.1:{receiver.add_insecure_port('127.0.0.1:0')}"
    receiver.start()
    env = environment(
        EXPORTER_OTLP_ENDPOINT=url,
        EXPORTER_OTLP_PROTOCOL="grpc",
        BSP_SCHEDULE_DELAY="600000",
        SERVICE_NAME="x",
    )
    trace, headers = traced()
    with (
        ovms("--config_path", config, env=env, command=FLUSHING) as server,
        server.client("grpc-port") as client,
    ):
        infer(client, "m", X, headers=headers)
    receiver.stop(0)
    assert {span.trace_id.hex() for span in collector.spans} == {trace}
    assert collector.resource["service.name"] == "x"


@pytest.mark.system
def test_a_collector_that_is_down_harms_neither_calls_nor_the_exit(config):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        env = environment(EXPORTER_OTLP_ENDPOINT=url, BSP_SCHEDULE_DELAY="1")
        with serve(config, env=env) as server, server.client() as client:
            assert infer(client, "m", X).as_numpy("y") == 2
            assert server.stop() == 0


def test_without_tracing_none_of_it_is_imported(config):
    with (
        serve(config, env=environment() | {"PYTHONPROFILEIMPORTTIME": "1"}) as server,
        server.client() as client,
    ):
        infer(client, "m", X, headers=traced()[1])
    assert "numpy" in server.output
    assert "opentelemetry" not in server.output


def test_with_json_logs_every_line_is_an_object(config):
    file = write_config(Path(config.parent, "odd.json"), {"name": "m", "two\nlines": 1})
    with serve(file, "--log-format", "json") as server:
        pass
    records = [json.loads(line) for line in server.lines]
    assert all(record.keys() == {"time", "level", "logger", "message"} for record in records)
    assert records[0]["level"] == "WARNING"
    assert any(record["message"].startswith("Ready on ") for record in records)


def test_the_console_exporter_writes_a_span_a_line(config):
    env = environment(TRACES_EXPORTER="console")
    with serve(config, env=env, command=FLUSHING) as server, server.client() as client:
        infer(client, "m", X)
    spans = [json.loads(line) for line in server.lines if line.startswith("{")]
    assert [span["name"] for span in spans] == ["queue", "run", "ModelInfer m"]


@pytest.mark.parametrize(
    ("variables", "warning"),
    [
        ({"SDK_DISABLED": "TRUE"}, ""),
        ({"TRACES_EXPORTER": "none"}, ""),
        ({"TRACES_EXPORTER": "zipkin"}, "must be otlp, console or none"),
        ({}, "pip install 'tensorgate[otel]'"),
    ],
)
def test_a_clusters_variables_never_stop_a_server_without_the_sdk(monkeypatch, caplog, variables, warning):
    monkeypatch.setitem(sys.modules, "tensorgate.core.metrics.spans", None)  # so that importing it fails
    monkeypatch.setattr(os, "environ", environment(EXPORTER_OTLP_ENDPOINT="http://127.0.0.1:1", **variables))
    with tracing.from_environment() as observer:
        assert observer is None
    assert [warning in message for message in caplog.messages] == [True] * bool(warning)


@pytest.mark.system
def test_tritons_settings_choose_the_collector_and_the_calls(collector, tmp_path):
    models.write(tmp_path / "sampled/1/model.onnx", models.add())
    settings = ("mode=opentelemetry", f"opentelemetry,url={collector.url}/v1/traces", "rate=3")
    flags = (f"--trace-config={each}" for each in (*settings, "opentelemetry,resource=service.name=a b"))
    with stand_in(tmp_path, *flags, env=environment(), command=FLUSHING) as server, server.client() as client:
        for level in ("OFF", "TIMESTAMPS"):
            client.update_trace_settings(settings={"trace_level": [level]})
            for _ in range(6):
                infer(client, "sampled", X)
    assert [span.name for span in collector.spans].count("ModelInfer sampled") == 2
    assert collector.resource["service.name"] == "a b"
