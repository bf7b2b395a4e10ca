"""The lean client, against servers that use the corners of HTTP/1.1 and HTTP/2."""

import asyncio
import socketserver
import threading
from contextlib import contextmanager, suppress

import h2.config
import h2.connection
import h2.events
import h2.settings
import numpy as np
import pytest
from hyperframe.frame import GoAwayFrame

from tensorgate.cli.measuring.client import Client, Target
from tensorgate.errors import ConfigError, Unavailable
from tensorgate.protocols.kserve.grpc_codec import pb
from tests.support.server import PATIENCE_S

BODY = b'{"outputs": [{"name": "y", "datatype": "INT32", "shape": [2], "data": [1, 2]}]}'
OK = b"HTTP/1.1 200 OK\r\n"


@contextmanager
def listening(converse):
    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with suppress(ConnectionError):
                converse(self.request)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()


def answers(url, samples, patience_s=PATIENCE_S):
    async def ask():
        async with Client(Target(url, "m", binary=False, patience_s=patience_s)) as client:
            return await asyncio.gather(*map(client.infer, samples))

    return asyncio.run(ask())


def replying(reply):
    def converse(sock):
        request = b""
        while not request.endswith(b"]}]}"):
            request += sock.recv(4096)
        for index in range(len(reply)):
            sock.sendall(reply[index : index + 1])

    return listening(converse)


@pytest.mark.parametrize(
    "reply",
    [
        b"HTTP/1.1 100 Continue\r\n\r\n%sCONTENT-LENGTH:  %d \r\n\r\n%s" % (OK, len(BODY), BODY),
        b"%sTransfer-Encoding: chunked\r\n\r\n5;a=b\r\n%s\r\n%X\r\n%s\r\n0\r\nA: b\r\n\r\n"
        % (OK, BODY[:5], len(BODY) - 5, BODY[5:]),
        b"HTTP/1.0 200 OK\r\n\r\n" + BODY,
    ],
    ids=["length", "chunked", "until-closed"],
)
def test_a_reply_is_read_however_it_is_framed(reply):
    with replying(reply) as address:
        assert answers(address, [{"x": np.ones(1)}])[0]["y"].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (OK + b"content-length: 500\r\n\r\n" + BODY, "connection lost"),
        (OK + b"content-length: -1\r\n\r\n", "bad reply"),
        (b"SSH-2.0\r\n", "is not HTTP/1.1"),
        (OK + b"content-length: 2\r\n\r\n[]", "no list of outputs"),
        (b"HTTP/1.1 503 Busy\r\ncontent-length: 5\r\n\r\n\x1b[31m", r"HTTP 503: '\\x1b\[31m'"),
    ],
)
def test_a_broken_reply_is_an_error_that_names_the_cause(reply, cause):
    with replying(reply) as address, pytest.raises(Unavailable, match=cause):
        answers(address, [{"x": np.ones(1)}])


def test_a_silent_server_is_given_up_on():
    def ignore(sock):
        while sock.recv(4096):
            pass

    with listening(ignore) as address, pytest.raises(Unavailable, match="did not answer"):
        answers(f"grpc://{address}", [{"x": np.ones(1)}], patience_s=0.05)


def strict_echo(sock):
    """It has narrow windows, takes two calls at once and three in all, pads, and raises at any breach."""
    peer = h2.connection.H2Connection(h2.config.H2Configuration(client_side=False))
    codes = h2.settings.SettingCodes
    peer.local_settings = h2.settings.Settings(
        False, {codes.MAX_CONCURRENT_STREAMS: 2, codes.INITIAL_WINDOW_SIZE: 3000}
    )
    peer.initiate_connection()
    peer.ping(b"12345678")
    bodies = {}
    while data := sock.recv(65536):
        for event in peer.receive_data(data):
            if isinstance(event, h2.events.DataReceived):
                bodies[event.stream_id] = bodies.get(event.stream_id, b"") + event.data
                peer.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
            elif isinstance(event, h2.events.RequestReceived) and event.stream_id == 5:
                sock.sendall(peer.data_to_send() + GoAwayFrame(last_stream_id=5).serialize())
            elif isinstance(event, h2.events.StreamEnded) and event.stream_id <= 5:
                request = pb.ModelInferRequest.FromString(bodies[event.stream_id][5:])
                output = {"name": "y", "datatype": "INT64", "shape": request.inputs[0].shape}
                reply = pb.ModelInferResponse(
                    outputs=[output], raw_output_contents=request.raw_input_contents
                )
                message = reply.ByteSize().to_bytes(5) + reply.SerializeToString()
                peer.send_headers(event.stream_id, [(":status", "200")])
                peer.send_data(event.stream_id, message[:3], pad_length=7)
                peer.send_data(event.stream_id, message[3:])
                peer.send_headers(event.stream_id, [("grpc-status", "0")], end_stream=True)
        sock.sendall(peer.data_to_send())


def test_grpc_calls_obey_a_servers_limits_and_survive_its_retiring_connections():
    samples = [{"x": np.arange(size)} for size in (1, 9000, 5, 20_000, 0, 375, 4000, 2)]
    with listening(strict_echo) as address:
        replies = answers(f"grpc://{address}", samples)
    assert [each["y"].tolist() for each in replies] == [each["x"].tolist() for each in samples]


@pytest.mark.parametrize("url", ["ftp://127.0.0.1", "http://", "127.0.0.1:port", "http://a:b@127.0.0.1"])
def test_a_malformed_url_is_refused(url):
    with pytest.raises(ConfigError, match="not a server's URL"):
        Client(Target(url, "m"))


def test_names_and_headers_cannot_add_lines_to_a_request():
    with pytest.raises(ConfigError, match="does not allow"):
        Client(Target("127.0.0.1", "m", headers={"a": "b\r\nc: d"}))
    head = Client(Target("127.0.0.1/base/", "a/b\r\n c")).dialect.metadata_request().head
    assert head.startswith(b"GET /base/v2/models/a%2Fb%0D%0A%20c HTTP/1.1\r\n")
