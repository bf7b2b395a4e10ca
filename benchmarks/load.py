"""Puts a server under closed-loop load: wrk for REST, h2load for gRPC.

A rate counts the time up to the last reply, not to the end of the run. Otherwise the work that is still in
flight at the end would count against slow servers and large batches.
"""

import http.client
import json
import math
import re
import signal
import subprocess
import tempfile
import time
from contextlib import closing
from pathlib import Path

import grpc
import numpy as np

from benchmarks import BenchmarkError
from benchmarks.calls import Call
from benchmarks.cases import P50, P99, RATE, Contender, Sample, timing
from benchmarks.process import HOST, Launch, Server

REPLY_TIMEOUT_S = 30
GRPC_CONNECTIONS = 4
GRPC_PREFIX_BYTES = 5


def under_load(server: Server, call: Call, in_flight: int, name: str | None = None) -> Contender:
    """`server`, kept busy with `call`. Give a `name` where one server contends twice in a case."""
    reply_size = None
    rate = 0.0

    def run(launch: Launch, reply_size: int, seconds: float) -> Sample:
        nonlocal rate
        if call.protocol == "rest":
            return wrk(launch, call, reply_size, in_flight, seconds)
        # Triton can crash when a client hangs up on gRPC calls in flight, as a timed run of h2load does.
        # So a run is a count of calls, sized from the last run's rate, and repeated if it fell well short.
        while True:
            count = in_flight * max(2, math.ceil(rate * seconds / in_flight))
            sample = h2load(launch, call, reply_size, in_flight, count)
            rate = float(sample[RATE])
            if count / rate >= seconds / 2:
                return sample

    def measure(seconds: float) -> Sample:
        nonlocal reply_size
        with server.turn() as launch:
            if reply_size is None:
                reply_size = len(ask(launch, call))
            sample = run(launch, reply_size, seconds)
            # This call also waits behind any request that the load left, so the server freezes idle.
            ask(launch, call)
            return sample | server.memory()

    return Contender(name or server.name, measure, server.stop)


def ask(launch: Launch, call: Call) -> bytes:
    """Makes one call, checks the reply's content and returns it."""
    if call.protocol == "grpc":
        options = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
        with grpc.insecure_channel(f"{HOST}:{launch.grpc_port}", options) as channel:
            # A server may open its gRPC port a moment after it reports ready on REST.
            reply = channel.unary_unary(call.path)(call.body, timeout=REPLY_TIMEOUT_S, wait_for_ready=True)
    else:
        with closing(http.client.HTTPConnection(HOST, launch.rest_port, REPLY_TIMEOUT_S)) as connection:
            connection.request("POST", call.path, call.body, call.headers)
            response = connection.getresponse()
            reply = response.read()
        if response.status != 200:
            raise BenchmarkError(f"{call.path} answered {response.status}: {reply[:200]!r}")
    call.check(reply)
    return reply


def wrk(launch: Launch, call: Call, reply_size: int, in_flight: int, seconds: float) -> Sample:
    """One connection for each request in flight. A run that saw no reply is repeated for longer."""
    with tempfile.NamedTemporaryFile() as body:
        Path(body.name).write_bytes(call.body)
        command = [
            *("wrk", "--threads=1", f"--connections={in_flight}", f"--timeout={REPLY_TIMEOUT_S}"),
            *(f"--duration={math.ceil(seconds) + 1}", f"--script={Path(__file__).with_name('wrk.lua')}"),
            *(f"--header={name}: {value}" for name, value in call.headers.items()),
            *(f"http://{HOST}:{launch.rest_port}{call.path}", "--", body.name, str(reply_size)),
        ]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            time.sleep(seconds)
            process.send_signal(signal.SIGINT)  # Its own duration takes whole seconds only.
            output = process.communicate()[0]
    if process.returncode:
        raise BenchmarkError(f"wrk exited with {process.returncode}: {output}")
    run = json.loads(output.splitlines()[-1])
    if run["wrong"]:
        raise BenchmarkError(f"{run['wrong']} calls under load failed or had a reply of the wrong size")
    if not run["replies"]:
        ask(launch, call)  # Raises if the server is stuck, and not only slow.
        return wrk(launch, call, reply_size, in_flight, 3 * seconds)
    return {RATE: run["replies"] / run["seconds"], P50: run["p50_us"] / 1000, P99: run["p99_us"] / 1000}


def h2load(launch: Launch, call: Call, reply_size: int, in_flight: int, count: int) -> Sample:
    """Makes `count` calls, which share up to four connections."""
    connections = math.gcd(in_flight, GRPC_CONNECTIONS)
    with tempfile.TemporaryDirectory() as folder:
        body, log = Path(folder, "body"), Path(folder, "log")
        body.write_bytes(len(call.body).to_bytes(GRPC_PREFIX_BYTES) + call.body)
        command = [
            *("h2load", f"--clients={connections}", f"--max-concurrent-streams={in_flight // connections}"),
            *(f"--requests={count}", f"--data={body}", f"--log-file={log}"),
            f"--connection-inactivity-timeout={REPLY_TIMEOUT_S}",
            *("--header=content-type: application/grpc", "--header=te: trailers"),
            f"http://{HOST}:{launch.grpc_port}{call.path}",
        ]
        output = subprocess.check_output(command, text=True)
        rows = [line.split()[:3] for line in log.read_text().splitlines()]
    if failed := count - _figure(r"(\d+) succeeded", output):
        raise BenchmarkError(f"{failed} of {count} calls under load failed")
    # A gRPC error is an HTTP 200 without a message, and h2load reads no trailers: only the bytes show it.
    messages = _figure(r"\((\d+)\) data", output) / (GRPC_PREFIX_BYTES + reply_size)
    if messages != count:
        raise BenchmarkError(f"{count} calls under load brought the bytes of {messages:.2f} replies")
    began_us, _status, took_us = np.array(rows, np.int64).T
    elapsed_s = float((began_us + took_us).max() - began_us.min()) / 1e6
    return timing(count / elapsed_s, took_us / 1e6)


def _figure(pattern: str, output: str) -> int:
    if found := re.search(pattern, output):
        return int(found[1])
    raise BenchmarkError(f"h2load's summary has nothing like {pattern!r}: {output}")
