"""HTTP/1.1's corners. `h11` reads the responses, and raises at any breach."""

import socket
from contextlib import suppress

import h11
import pytest

from tests.support.server import eventually
from tests.support.toy_port import MAX_REQUEST_BYTES, toy_port

HELLO = (200, b"hello, world")


def head(line="GET / HTTP/1.1", *fields):
    return "\r\n".join([line, "Host: test", *fields, "", ""]).encode()


def post(*fields):
    return head("POST / HTTP/1.1", *fields)


CHUNKED = post("Transfer-Encoding: chunked")
UPGRADE = ("Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: ")


def responses(wire, method="GET"):
    """The status and body of each, until the connection closes."""
    left = b""
    while True:
        reader, status, body = h11.Connection(h11.CLIENT), None, b""
        reader.send(h11.Request(method=method, target="/", headers=[("host", "test")]))
        if not (left := left or wire.recv(2**16)):
            return
        reader.receive_data(left)
        while not isinstance(event := reader.next_event(), h11.EndOfMessage):
            if event is h11.NEED_DATA:
                reader.receive_data(wire.recv(2**16))
            elif isinstance(event, h11.Data):
                body += event.data
            else:
                status = event.status_code
        left = reader.trailing_data[0]
        yield status, body


@pytest.fixture(scope="module")
def port():
    with toy_port(manual_clock=True) as running:  # or a refused upload that paused would be cut off
        yield running


@pytest.fixture
def wire(port):
    with port.connect() as connected:
        yield connected


ACCEPTED = {
    "a length": (post("Content-Length: 003") + b"abc", (200, b"abc")),
    "no length": (post(), (200, b"")),
    "chunks": (CHUNKED + b"2;a=b\r\nab\r\n1\r\nc\r\n0\r\nTrailer: a\r\n\r\n", (200, b"abc")),
    "an offer of h2c": (post(*UPGRADE, "Content-Length: 3") + b"abc", (200, b"abc")),
    "an offer, and chunks": (
        post(*UPGRADE, "Transfer-Encoding: chunked") + b"1\r\na\r\n0\r\n\r\n",
        (200, b"a"),
    ),
    "an offer, and no body": (head("GET / HTTP/1.1", *UPGRADE), HELLO),
    "an absolute target": (head("GET http://test/bytes/1?a=/ HTTP/1.1"), (200, b"\0")),
    "one with no path": (head("GET http://test?a=/bytes/1 HTTP/1.1"), HELLO),
    "a blank line first": (b"\r\n" + head(), HELLO),
    "a repeated field": (head("GET /headers HTTP/1.1", "A: 1 ", "a:2"), (200, b"host=test\na=1, 2")),
    "HTTP/1.0 that asks to stay": (b"GET / HTTP/1.0\r\nConnection: keep-alive\r\n\r\n", HELLO),
    "a streamed response": (head("GET /pieces HTTP/1.1"), (200, b"onetwo")),
    "a refusal before the body": (
        head("POST /a HTTP/1.1", "Content-Length: 3") + b"abc",
        (404, b'{"error":"there is no route POST \'/a\'; /openapi.json lists them"}'),
    ),
}
REFUSED = {
    "two lengths": (post("Content-Length: 1", "Content-Length: 2"), 400),
    "a length and chunks": (post("Content-Length: 1", "Transfer-Encoding: chunked"), 400),
    "chunks and a length": (post("Transfer-Encoding: chunked", "Content-Length: 1"), 400),
    "a signed length": (post("Content-Length: +1"), 400),
    "an endless length": (post("Content-Length: " + "9" * 30), 400),
    "another coding": (post("Transfer-Encoding: gzip, chunked"), 400),
    "a coding that is not last": (post("Transfer-Encoding: chunked, identity"), 400),
    "an empty coding": (post("Transfer-Encoding: "), 400),
    "chunks in HTTP/1.0": (head("POST / HTTP/1.0", "Transfer-Encoding: chunked"), 400),
    "a bad chunk": (CHUNKED + b"1\r\nab\r\n", 400),
    "a space before a colon": (post("Content-Length : 1"), 400),
    "a folded line": (head("GET / HTTP/1.1", "a: b", " c"), 400),
    "a bare line feed": (b"GET / HTTP/1.1\nHost: test\n\n", 400),
    "no host": (b"GET / HTTP/1.1\r\n\r\n", 400),
    "a host that is none": (b"GET / HTTP/1.1\r\nHost: a/b@\r\n\r\n", 400),
    "two hosts": (head("GET / HTTP/1.1", "Host: other"), 400),
    "an unknown method": (head("WHAT / HTTP/1.1"), 400),
    "another version": (head("GET / HTTP/2.0"), 505),
    "a long target": (head(f"GET /{'a' * 2**14} HTTP/1.1"), 414),
    "an endless field": (b"GET / HTTP/1.1\r\na: " + b"b" * 2**20, 431),
    "endless trailers": (CHUNKED + b"0\r\n" + b"a: b\r\n" * 2**17, 431),
    "a body over the limit": (
        post(f"Content-Length: {MAX_REQUEST_BYTES + 1}") + bytes(MAX_REQUEST_BYTES),
        413,
    ),
    "chunks over the limit": (CHUNKED + (b"100000\r\n" + bytes(2**20) + b"\r\n") * 12, 413),
    "a refusal of what is expected": (
        head("POST /a HTTP/1.1", "Content-Length: 999", "Expect: 100-continue"),
        404,
    ),
}


@pytest.mark.parametrize("size", [1, 1000])
@pytest.mark.parametrize(("sent", "expected"), ACCEPTED.values(), ids=ACCEPTED)
def test_a_request_is_read_to_its_exact_end(wire, sent, expected, size):
    sent += head("GET / HTTP/1.1", "Connection: close") + head()
    with suppress(ConnectionError):
        for start in range(0, len(sent) - len(head()), size):
            wire.sendall(sent[start : start + size])
    assert list(responses(wire)) == [expected, HELLO]


@pytest.mark.parametrize(("sent", "status"), REFUSED.values(), ids=REFUSED)
def test_a_refusal_comes_in_its_turn_and_nothing_after_it_is_served(wire, sent, status):
    wire.sendall(head() + sent)
    assert [each[0] for each in responses(wire)] == [200, status]


@pytest.mark.parametrize(("sent", "expected"), ACCEPTED.values(), ids=ACCEPTED)
def test_a_request_means_the_same_each_time_that_it_comes_alone(wire, sent, expected):
    """After the first, a whole request in one read has its head looked up and not parsed."""
    replies = responses(wire)
    for _ in range(3):
        wire.sendall(sent)
        assert next(replies) == expected


@pytest.mark.parametrize(("sent", "status"), REFUSED.values(), ids=REFUSED)
def test_a_request_that_comes_alone_after_another_is_refused_all_the_same(wire, sent, status):
    replies = responses(wire)
    wire.sendall(head())
    assert next(replies) == HELLO
    wire.sendall(sent)
    assert [each[0] for each in replies] == [status]


def test_a_body_that_looks_like_a_request_stays_a_body(wire):
    replies = responses(wire)
    wire.sendall(head() + post(f"Content-Length: {len(head())}"))
    assert next(replies) == HELLO
    wire.sendall(head())
    assert next(replies) == (200, head())


def test_pipelined_requests_are_answered_in_order():
    with toy_port() as port, port.connect() as wire:
        sizes = range(600)
        wire.sendall(
            head("GET /hold HTTP/1.1") + b"".join(head(f"GET /bytes/{size} HTTP/1.1") for size in sizes)
        )
        eventually(lambda: port.counts["begun"])
        port.release()
        replies = responses(wire)
        assert next(replies) == (200, b"released")
        assert [len(next(replies)[1]) for _ in sizes] == list(sizes)


def test_a_client_that_expects_it_is_told_to_continue(wire):
    wire.sendall(post("Content-Length: 3", "Expect: 100-Continue"))
    assert wire.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
    wire.sendall(b"abc")
    assert next(responses(wire)) == (200, b"abc")


def test_head_gets_no_body(wire):
    wire.sendall(head("HEAD / HTTP/1.1") + head("HEAD /pieces HTTP/1.1", "Connection: close"))
    assert list(responses(wire, "HEAD")) == [(200, b"")] * 2


def test_a_stream_to_http_1_0_ends_with_the_connection(wire):
    wire.sendall(b"GET /pieces HTTP/1.0\r\nConnection: keep-alive\r\n\r\n")
    assert list(responses(wire)) == [(200, b"onetwo")]


def test_a_response_that_breaks_off_does_not_look_whole(wire):
    wire.sendall(head("GET /pieces/broken HTTP/1.1"))
    with pytest.raises(h11.RemoteProtocolError, match="incomplete chunked read"):
        next(responses(wire))


def test_a_client_that_closes_its_sending_side_has_left(port, wire):
    wire.sendall(head("GET /hold HTTP/1.1"))
    eventually(lambda: port.counts["begun"])
    wire.shutdown(socket.SHUT_WR)
    assert (wire.recv(1), eventually(lambda: port.counts["ended"])) == (b"", 1)


def test_a_drain_closes_idle_connections_and_finishes_requests_that_have_begun():
    with toy_port() as port, port.connect() as idle, port.connect() as busy, port.connect() as slow:
        for wire, more in ((idle, b""), (busy, head("GET /hold HTTP/1.1")), (slow, head()[:-9])):
            wire.sendall(head() + more)
            assert next(responses(wire)) == HELLO
        stopped = port.stop()
        assert idle.recv(1) == b""
        slow.sendall(head()[-9:])
        port.release()
        assert (list(responses(busy)), list(responses(slow))) == ([(200, b"released")], [HELLO])
        stopped.result()
        with pytest.raises(ConnectionRefusedError), socket.create_connection(idle.getpeername()):
            pass
