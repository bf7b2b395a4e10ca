"""What one client can cost the others: cancellations, unread replies, slow requests and descriptors."""

import json
import signal
import socket
from concurrent.futures import wait
from contextlib import ExitStack

import grpc
import pytest

from tensorgate.config.server import ConnectionLimits
from tensorgate.errors import ConfigError
from tests.support import models
from tests.support.frames import (
    ACK,
    DATA,
    END_STREAM,
    GOAWAY,
    HEADERS,
    PING,
    RST_STREAM,
    WINDOW_SIZE,
    WINDOW_UPDATE,
    Peer,
    call,
    frame,
    headers,
    message,
    request,
)
from tests.support.handlers import handler
from tests.support.server import COMMAND, PATIENCE_S, eventually, serve
from tests.support.toy_port import toy_port
from tests.support.workers import freeze

MIB = 2**20
STOPS_LISTENING = """
import psutil, socket

def predict(x: int) -> int:
    [listener] = [each for each in psutil.Process().connections() if each.laddr.port == x and not each.raddr]
    socket.socket(fileno=os.dup(listener.fd)).shutdown(socket.SHUT_RD)
    return x
"""


def get(port, path, **options):
    wire = port.connect(**options)
    wire.sendall(f"GET {path} HTTP/1.1\r\nhost: test\r\nconnection: close\r\n\r\n".encode())
    return wire


def whole(wire):
    with wire, wire.makefile("rb") as file:
        return file.read()


@pytest.mark.parametrize("streams", [False, True])
def test_a_client_with_a_retry_policy_retries(streams):
    policy = {
        "maxAttempts": 3,
        "initialBackoff": "0.05s",
        "maxBackoff": "0.05s",
        "backoffMultiplier": 1,
        "retryableStatusCodes": ["UNAVAILABLE"],
    }
    config = json.dumps({"methodConfig": [{"name": [{"service": "toy"}], "retryPolicy": policy}]})
    with (
        toy_port() as port,
        grpc.insecure_channel(port.address, [("grpc.service_config", config)]) as channel,
    ):
        if streams:
            replies = list(channel.stream_stream("/toy/Chat")(iter([b"flaky"]), PATIENCE_S))
        else:
            replies = [channel.unary_unary("/toy/Flaky")(b"flaky", PATIENCE_S)]
        assert (replies, port.counts["tries"]) == ([b"flaky"], 3)


def test_any_number_of_resets_is_fine_and_those_that_come_with_their_call_cost_nothing():
    with toy_port() as port, Peer(port.connect()) as peer:
        peer.send(call(1, "/toy/Hold", message(b"bystander")))
        peer.send(
            *(call(n, "/toy/Hold", message(b"")) + frame(RST_STREAM, 0, n, 8) for n in range(3, 24_000, 2))
        )
        peer.sync()
        assert port.counts["begun"] == port.counts["ended"] + 1 < 1000
        port.release()
        assert peer.response(1)[1] == message(b"bystander")


def test_a_reset_call_keeps_its_place_until_its_work_has_ended():
    with toy_port(streams=2) as port, Peer(port.connect()) as peer:
        for number in range(1, 20, 2):
            peer.send(call(number, "/toy/Cling", message(b"")))
            peer.sync()
            peer.send(frame(RST_STREAM, 0, number, 8))
        peer.send(call(21, "/toy/Echo", message(b"in line")))
        assert (peer.sync(), port.counts["begun"]) == ([], 2)
        port.release()
        assert (peer.response(21)[1], port.counts["begun"]) == (message(b"in line"), 2)


@pytest.mark.parametrize(
    ("path", "body"), [("/toy/Hold", message(b"")), ("/toy/Echo", None), ("/toy/Chat", None)]
)
def test_a_deadline_ends_a_call_whatever_it_waits_for(path, body):
    with toy_port() as port, Peer(port.connect()) as peer:
        peer.send(call(1, path, body, ("grpc-timeout", "20m")))
        only = peer.next(HEADERS)
        assert (only.fields["grpc-status"], only.flags & END_STREAM) == ("4", END_STREAM)


def test_unread_replies_have_a_limit_and_their_holders_are_dropped():
    with toy_port(unread_bytes=64 * MIB, stall_s=1) as port, ExitStack() as opened:
        statuses = []
        while b"HTTP/1.1 429" not in statuses:
            statuses.append(opened.enter_context(get(port, "/bytes/30000000", receive_buffer=4096)).recv(12))
            assert port.service.unread.held < 64 * MIB + 30_001_000
        assert whole(get(port, "/")).endswith(b"hello, world")
        eventually(lambda: port.service.unread.held <= 32 * MIB)
        assert whole(get(port, "/bytes/30000000")).endswith(bytes(30_000_000))


def test_replies_that_wait_for_a_window_count_too():
    with toy_port(unread_bytes=4 * MIB, stall_s=1000) as port, Peer(port.connect(), (WINDOW_SIZE, 0)) as peer:
        peer.send(*(headers(number, request("GET", f"/bytes/{MIB}")) for number in range(1, 12, 2)))
        assert [each.fields[":status"] for each in peer.sync() if each.fields] == ["200"] * 4 + ["429"] * 2


def test_a_reply_counts_in_full_until_its_last_byte_has_gone():
    with toy_port() as port, Peer(port.connect(), (WINDOW_SIZE, 49_999)) as peer:
        peer.send(headers(1, request("GET", "/bytes/50000")))
        peer.sync()
        assert port.service.unread.held >= 50_000
        with get(port, "/bytes/30000000", receive_buffer=4096) as wire, wire.makefile("rb") as file:
            file.read(15_000_000)
            assert port.service.unread.held > 30_000_000


def test_a_stalled_stream_is_reset_alone_however_busy_its_connection_is():
    with toy_port(unread_bytes=4 * MIB, stall_s=0.2) as port, Peer(port.connect()) as peer:

        def resets():
            peer.send(frame(PING, 0, 0, bytes(8)) * 1000)
            return [each.stream for each in peer.sync() if each.kind == RST_STREAM]

        peer.send(call(1, "/toy/Hold", message(b"healthy")), headers(3, request("GET", "/bytes/3000000")))
        assert eventually(resets) == [3]
        peer.send(frame(WINDOW_UPDATE, 0, 0, 100))
        port.release()
        assert peer.response(1)[1] == message(b"healthy")


def test_a_drain_waits_for_a_reply_that_is_still_in_the_kernel():
    with toy_port(stall_s=0.2) as port, Peer(port.connect(4096), (WINDOW_SIZE, MIB)) as peer:
        peer.send(frame(WINDOW_UPDATE, 0, 0, MIB), headers(1, request("GET", "/bytes/200000")))
        peer.next(HEADERS)
        assert not wait([port.stop()], timeout=0.6).done
        peer.send(frame(WINDOW_UPDATE, 0, 0, 1))
        assert len(peer.response(1)[1]) == 200_000


def test_a_tiny_call_passes_when_requests_hold_the_limit_and_large_headers_do_not():
    with toy_port(received_bytes=0) as port, grpc.insecure_channel(port.address) as channel:
        echo = channel.unary_unary("/toy/Echo")
        assert echo(b"a", PATIENCE_S) == b"a"
        assert "retry later" in echo.future(b"a", PATIENCE_S, [("a", "b" * 5000)]).details()
        refused = echo.future(b"a", PATIENCE_S, [(f"a{number}", "b") for number in range(101)])
        assert (refused.code().name, "100 fields" in refused.details()) == ("RESOURCE_EXHAUSTED", True)


def test_a_stream_makes_no_more_than_its_client_takes():
    with toy_port() as port, Peer(port.connect()) as peer:
        peer.send(call(1, "/toy/Flood"))
        peer.sync()
        assert port.counts["pieces"] == 1
        peer.send(frame(WINDOW_UPDATE, 0, 0, 2**30), frame(WINDOW_UPDATE, 0, 1, 2**30))
        eventually(lambda: any(not each.writable.is_set() for each in list(port.service.connections)))
        assert port.service.unread.held < MIB


def test_a_client_that_does_not_read_is_not_read():
    with toy_port() as port, Peer(port.connect(receive_buffer=4096)) as peer:
        peer.send(headers(1, request("POST"), 0))
        pings = (frame(DATA, 0, 1, b"a") + frame(PING, 0, 0, bytes(8)) * 4) * 10**6
        peer.wire.settimeout(0.5)
        with pytest.raises(TimeoutError):  # noqa: PT012
            for start in range(0, len(pings), 2**16):
                peer.send(pings[start : start + 2**16])
        assert port.service.unread.held < 2 * MIB


def test_requests_in_progress_share_a_limit_and_give_their_share_back():
    def upload(stream):
        return call(stream, "/toy/Hold") + frame(DATA, END_STREAM, stream, message(bytes(16_000)))

    with toy_port(received_bytes=40_000) as port, Peer(port.connect()) as peer:
        peer.send(upload(1), upload(3), upload(5))
        assert "retry later" in peer.response(5)[0]["grpc-message"]
        peer.send(frame(RST_STREAM, 0, 1, 8))
        eventually(lambda: port.service.received.held < 20_000)
        peer.send(upload(7))
        port.release()
        assert peer.response(7)[0]["grpc-status"] == "0"


@pytest.mark.parametrize(
    "begun", [b"GET / HTTP/1.1\r\na: ", b"POST / HTTP/1.1\r\nhost: a\r\ncontent-length: 99999\r\n\r\n"]
)
def test_a_request_that_trickles_in_gets_408(begun):
    with toy_port(trickle_s=0.1) as port, port.connect() as wire:
        wire.sendall(begun)
        wire.settimeout(0.02)

        def answer():
            wire.sendall(b"a")
            try:
                return wire.recv(12)
            except TimeoutError:
                return None

        assert eventually(answer) == b"HTTP/1.1 408"


def test_a_message_that_trickles_in_is_reset_and_a_silent_stream_is_not():
    with toy_port(trickle_s=0.1) as port, Peer(port.connect()) as peer:
        peer.send(call(1, "/toy/Chat"), call(3, "/toy/Chat"), frame(DATA, 0, 3, b"\0"), call(5, "/toy/Echo"))
        assert {peer.next(RST_STREAM).stream for _ in range(2)} == {3, 5}
        peer.send(frame(DATA, END_STREAM, 1, message(b"late")))
        assert peer.response(1)[1] == message(b"late")


def test_silent_and_idle_connections_are_closed_and_busy_ones_are_not():
    with (
        toy_port(greeting_s=0.5, idle_s=0.5, manual_clock=True) as port,
        port.connect() as silent,
        port.connect() as idle,
    ):
        idle.sendall(b"GET / HTTP/1.1\r\nhost: test\r\n\r\n")
        assert idle.recv(1000).endswith(b"world")
        busy = get(port, "/hold")
        eventually(lambda: port.counts["begun"])
        with Peer(port.connect()) as peer:
            peer.sync()
            port.sweep(8)
            assert [each.kind for each in peer].count(GOAWAY) == 2
        assert (whole(silent), whole(idle)) == (b"", b"")
        port.release()
        assert whole(busy).endswith(b"released")


def test_keepalive_pings_and_drops_a_client_that_stops_answering():
    with (
        toy_port(keepalive_s=0.05, keepalive_timeout_s=0.1, manual_clock=True) as port,
        Peer(port.connect()) as peer,
    ):
        peer.send(call(1, "/toy/Hold", message(b"")))
        peer.sync()
        [connection] = port.service.connections
        for _ in range(4):
            port.sweep(2)
            heard = connection.received
            peer.send(frame(PING, ACK, 0, peer.next(PING).payload))
            eventually(lambda heard=heard: connection.received > heard)
        port.sweep(6)
        assert [each.kind for each in peer] == [PING]
        assert eventually(lambda: port.counts["ended"]) == 1


def test_grpcio_loses_no_call_to_connections_that_age():
    with toy_port(age_s=0.2, manual_clock=True) as port, grpc.insecure_channel(port.address) as channel:
        held, seen = channel.unary_unary("/toy/Hold").future(b"old"), set()
        while len(seen) < 6:
            in_transit = channel.unary_unary("/toy/Echo").future(b"new", PATIENCE_S)
            port.sweep()
            assert in_transit.result() == b"new"
            seen |= port.service.connections
        port.release()
        assert held.result() == b"old"


def test_a_call_that_outlasts_its_connections_grace_is_cut_off():
    with toy_port(age_s=0.05, age_grace_s=0.05) as port, grpc.insecure_channel(port.address) as channel:
        assert channel.unary_unary("/toy/Hold").future(b"").code() == grpc.StatusCode.UNAVAILABLE


def test_messages_have_the_limits_of_the_channel_arguments():
    with toy_port(receive_bytes=20, send_bytes=10) as port, grpc.insecure_channel(port.address) as channel:
        details = [channel.unary_unary("/toy/Echo").future(bytes(size)).details() for size in (10, 11, 21)]
    assert details == [
        "",
        "the reply has 11 bytes; the limit is 10",
        "the message has 21 bytes; the limit is 20",
    ]


def test_channel_arguments_are_obeyed_warned_of_or_refused(caplog):
    given = {"grpc.max_connection_age_ms": 1500, "grpc.max_send_message_length": -1, "grpc.other": "a"}
    assert ConnectionLimits().with_arguments(given.items()) == ConnectionLimits(
        age_s=1.5, send_bytes=2**31 - 1
    )
    assert "'grpc.other' has no effect" in caplog.text
    with pytest.raises(ConfigError, match="expected a number"):
        ConnectionLimits().with_arguments([("grpc.keepalive_time_ms", "1s")])


def test_a_listener_that_dies_is_a_failure(caplog):
    with toy_port() as port:
        port.port.sockets[0].shutdown(socket.SHUT_RD)
        eventually(port.port.failure.done)
        assert isinstance(port.port.failure.exception(), ConfigError)
        assert "can no longer listen on 127.0.0.1" in caplog.text


def test_a_server_that_loses_its_listener_finishes_its_calls_and_exits_with_one(tmp_path):
    with serve(handler(tmp_path / "m.py", STOPS_LISTENING), "--isolation", "none") as server:
        port = server.http.base_url.port
        assert server.http.post("/v1/models/m:predict", json={"inputs": [port]}).json() == {"outputs": [port]}
        assert server.process.wait(PATIENCE_S) == 1
        server.wait_for("lost a listening socket")


def test_only_connections_beyond_the_descriptors_are_refused_and_the_port_serves_again(tmp_path):
    limited = ["sh", "-c", 'ulimit -Sn 100 && ulimit -Hn 600 && exec "$@"', "sh", *COMMAND]
    with serve(models.write(tmp_path / "m.onnx", models.add()), command=limited) as server:
        with ExitStack() as opened:
            freeze(server.process.pid)  # so that they come as one burst
            wires = [
                opened.enter_context(socket.create_connection(server.address.split(":"), PATIENCE_S))
                for _ in range(500)
            ]
            for wire in wires[:450]:
                wire.sendall(b"GET /v2/health/live HTTP/1.1\r\nhost: localhost\r\n\r\n")
            server.process.send_signal(signal.SIGCONT)
            assert {wire.recv(12) for wire in wires[:450]} == {b"HTTP/1.1 200"}
            assert {wire.recv(1) for wire in wires[450:]} == {b""}
            server.wait_for("over the limit of 450")
            for wire in wires[:450]:
                wire.shutdown(socket.SHUT_WR)
                whole(wire)
        assert server.http.get("/v2/models/m/ready").status_code == 200
