"""What RFC 9113 requires of a server, by section. The TLS of section 9.2 is in `security/test_tls.py`."""

import ssl

import hpack
import pytest
import trustme

from tensorgate.config.server import Tls
from tests.support.frames import (
    ACK,
    CONTINUATION,
    DATA,
    ENABLE_PUSH,
    END_HEADERS,
    END_STREAM,
    FRAME_SIZE,
    GOAWAY,
    HAS_PRIORITY,
    HEADERS,
    MAX_STREAMS,
    PADDED,
    PING,
    PREFACE,
    PRIORITY,
    PUSH_PROMISE,
    RST_STREAM,
    SETTINGS,
    TABLE_SIZE,
    WINDOW_SIZE,
    WINDOW_UPDATE,
    Peer,
    block,
    call,
    frame,
    headers,
    message,
    request,
    settings,
)
from tests.support.toy_port import toy_port

PROTOCOL, FLOW_CONTROL, STREAM_CLOSED, SIZE, REFUSED, CANCEL, COMPRESSION, CALM = 1, 3, 5, 6, 7, 8, 9, 11
LARGEST = 2**31 - 1
STREAMS = 10

GET, POST = request(), request("POST")
OPEN = headers(1, POST, 0)
HALF_CLOSED = headers(1, request("GET", "/hold"))
RESET = OPEN + frame(RST_STREAM, 0, 1, CANCEL)
UNFINISHED = frame(HEADERS, END_STREAM, 1, block(GET)[:2])
THE_REST = frame(CONTINUATION, END_HEADERS, 1, block(GET)[2:])
END = frame(DATA, END_STREAM, 1)


def raw(fields):
    return frame(HEADERS, END_STREAM | END_HEADERS, 1, fields)


def without(name):
    return headers(1, [field for field in GET if field[0] != name])


def plus(*fields):
    return headers(1, [*GET, *fields])


# fmt: off
CONNECTION_ERRORS = {
    "4.2 DATA too large": (OPEN + frame(DATA, 0, 1, bytes(2**14 + 1)), SIZE),
    "4.2 HEADERS too large": (plus(("a", "b" * 2**14)), SIZE),
    "4.3 a block cut short": (raw(b"\x40"), COMPRESSION),
    "4.3 index 0": (raw(b"\x80"), COMPRESSION),
    "4.3 an index beyond the table": (raw(block(GET) + b"\xc6"), COMPRESSION),
    "4.3 a name's index beyond the table": (raw(block(GET) + b"\x7e\x00"), COMPRESSION),
    "4.3 Huffman padding of zeros": (raw(block(GET) + b"\x00\x01a\x81\x18"), COMPRESSION),
    "4.3 Huffman padding too long": (raw(block(GET) + b"\x00\x01a\x82\x1f\xff"), COMPRESSION),
    "4.3 Huffman's end of string": (raw(block(GET) + b"\x00\x01a\x84\xff\xff\xff\xff"), COMPRESSION),
    "4.3 an endless integer": (raw(b"\xff" * 5000 + b"\x01"), COMPRESSION),
    "4.3 a bad block for a reset stream": (plus(("A", "b")) + raw(b"\x80"), COMPRESSION),
    "4.3 PRIORITY within a block": (UNFINISHED + frame(PRIORITY, 0, 1, bytes(5)), PROTOCOL),
    "4.3 another stream within a block": (UNFINISHED + headers(3, GET), PROTOCOL),
    "4.3.1 a table larger than allowed": (raw(b"\x3f\xe2\x1f" + block(GET)), COMPRESSION),
    "4.3.1 a table size after a field": (raw(block(GET) + b"\x20"), COMPRESSION),
    "4.3.1 a table size after indexes": (raw(b"\x82\x86\x84\x20"), COMPRESSION),
    "5.1 idle: DATA": (END, PROTOCOL),
    "5.1 idle: RST_STREAM": (frame(RST_STREAM, 0, 1, CANCEL), PROTOCOL),
    "5.1 idle: WINDOW_UPDATE": (frame(WINDOW_UPDATE, 0, 1, 1), PROTOCOL),
    "5.1 idle: CONTINUATION": (THE_REST, PROTOCOL),
    "5.1 idle: one of the server's": (headers(3, GET) + frame(DATA, 0, 2), PROTOCOL),
    "5.1 closed: HEADERS": (RESET + headers(1, GET), STREAM_CLOSED),
    "5.1 closed: CONTINUATION": (RESET + THE_REST, PROTOCOL),
    "5.1.1 an even identifier": (headers(2, GET), PROTOCOL),
    "5.1.1 a lower identifier": (headers(5, GET) + headers(3, GET), PROTOCOL),
    "5.3 an idle stream depends on itself": (frame(PRIORITY, 0, 1, b"\0\0\0\1\0"), PROTOCOL),
    "5.5 an unknown frame within a block": (UNFINISHED + frame(0x16, 0, 1), PROTOCOL),
    "6.1 stream 0": (frame(DATA, 0, 0, b"a"), PROTOCOL),
    "6.1 too much padding": (OPEN + frame(DATA, PADDED, 1, b"\x05test"), PROTOCOL),
    "6.1 no pad length": (OPEN + frame(DATA, PADDED, 1), SIZE),
    "6.2 stream 0": (headers(0, GET), PROTOCOL),
    "6.2 too much padding": (frame(HEADERS, PADDED | END_HEADERS, 1, b"\xff" + block(GET)), PROTOCOL),
    "6.2 padding over the priority": (frame(HEADERS, PADDED | HAS_PRIORITY, 1, b"\x01" + bytes(5)), PROTOCOL),
    "6.2 priority cut short": (frame(HEADERS, HAS_PRIORITY | END_HEADERS, 1, bytes(4)), SIZE),
    "6.3 stream 0": (frame(PRIORITY, 0, 0, b"\0\0\0\1\0"), PROTOCOL),
    "6.3 wrong size, idle": (frame(PRIORITY, 0, 1, bytes(4)), SIZE),
    "6.4 stream 0": (frame(RST_STREAM, 0, 0, CANCEL), PROTOCOL),
    "6.4 wrong size": (OPEN + frame(RST_STREAM, 0, 1, bytes(3)), SIZE),
    "6.5 ACK with a payload": (frame(SETTINGS, ACK, 0, bytes(6)), SIZE),
    "6.5 on a stream": (OPEN + frame(SETTINGS, 0, 1), PROTOCOL),
    "6.5 wrong size": (frame(SETTINGS, 0, 0, bytes(5)), SIZE),
    "6.5.2 ENABLE_PUSH": (settings((ENABLE_PUSH, 2)), PROTOCOL),
    "6.5.2 INITIAL_WINDOW_SIZE": (settings((WINDOW_SIZE, 2**31), (WINDOW_SIZE, 1)), FLOW_CONTROL),
    "6.5.2 MAX_FRAME_SIZE too small": (settings((FRAME_SIZE, 2**14 - 1)), PROTOCOL),
    "6.5.2 MAX_FRAME_SIZE too large": (settings((FRAME_SIZE, 2**24)), PROTOCOL),
    "6.7 on a stream": (OPEN + frame(PING, 0, 1, bytes(8)), PROTOCOL),
    "6.7 wrong size": (frame(PING, 0, 0, bytes(6)), SIZE),
    "6.8 on a stream": (OPEN + frame(GOAWAY, 0, 1, bytes(8)), PROTOCOL),
    "6.8 too short": (frame(GOAWAY, 0, 0, bytes(7)), SIZE),
    "6.9 adds nothing": (frame(WINDOW_UPDATE, 0, 0, 0), PROTOCOL),
    "6.9 wrong size": (OPEN + frame(WINDOW_UPDATE, 0, 1, bytes(3)), SIZE),
    "6.9.1 overflow": (frame(WINDOW_UPDATE, 0, 0, LARGEST), FLOW_CONTROL),
    "6.9.2 overflow by a setting": (
        OPEN + frame(WINDOW_UPDATE, 0, 1, 1) + settings((WINDOW_SIZE, LARGEST)), FLOW_CONTROL),
    "6.10 stream 0": (UNFINISHED + frame(CONTINUATION, END_HEADERS, 0), PROTOCOL),
    "6.10 after END_HEADERS": (OPEN + THE_REST, PROTOCOL),
    "6.10 after its own END_HEADERS": (UNFINISHED + THE_REST + THE_REST, PROTOCOL),
    "6.10 after DATA": (OPEN + frame(DATA, 0, 1, b"a") + THE_REST, PROTOCOL),
    "6.10 followed by DATA": (UNFINISHED + frame(CONTINUATION, 0, 1) + END, PROTOCOL),
    "8.4 a client pushes": (OPEN + frame(PUSH_PROMISE, END_HEADERS, 1, b"\0\0\0\2" + block(GET)), PROTOCOL),
    "10.5 PING flood": (frame(PING, 0, 0, bytes(8)) * 30_000, CALM),
    "10.5 SETTINGS flood": (settings() * 30_000, CALM),
    "10.5 empty DATA flood": (OPEN + frame(DATA, 0, 1) * 30_000, CALM),
    "10.5 empty CONTINUATION flood": (UNFINISHED + frame(CONTINUATION, 0, 1) * 30_000, CALM),
    "10.5 PRIORITY flood": (frame(PRIORITY, 0, 1, bytes(5)) * 30_000, CALM),
    "10.5 window size flood": (
        b"".join(headers(stream, POST, 0) for stream in range(1, 20, 2))
        + (frame(DATA, 0, 1, b"a") + settings((WINDOW_SIZE, 1), (WINDOW_SIZE, 0))) * 30_000, CALM),
    "10.5.1 an endless block": (UNFINISHED + frame(CONTINUATION, 0, 1, bytes(2**14)) * 5, CALM),
    "10.5.1 a block that expands": (raw(hpack.Encoder().encode([("a", "b" * 4000)] * 9000)), COMPRESSION),
}

STREAM_ERRORS = {
    "5.1 half-closed: DATA": (HALF_CLOSED + END, STREAM_CLOSED),
    "5.1 half-closed: HEADERS": (HALF_CLOSED + headers(1, [("a", "b")]), STREAM_CLOSED),
    "5.1 closed: DATA": (RESET + END, STREAM_CLOSED),
    "5.3 HEADERS depend on themselves": (
        frame(HEADERS, HAS_PRIORITY | END_HEADERS, 1, b"\0\0\0\1\0" + block(GET)), PROTOCOL),
    "5.3 PRIORITY depends on itself": (OPEN + frame(PRIORITY, 0, 1, b"\0\0\0\1\0"), PROTOCOL),
    "6.3 wrong size": (OPEN + frame(PRIORITY, 0, 1, bytes(4)), SIZE),
    "6.9 adds nothing": (OPEN + frame(WINDOW_UPDATE, 0, 1, 0), PROTOCOL),
    "6.9.1 overflow": (OPEN + frame(WINDOW_UPDATE, 0, 1, LARGEST), FLOW_CONTROL),
    "6.9.1 more than the window": (
        call(1, "/toy/Chat") + frame(DATA, 0, 1, message(b"hold"))
        + frame(DATA, 0, 1, message(bytes(16000))) * 70, FLOW_CONTROL),
    "8.1 trailers that do not end it": (OPEN + headers(1, [("a", "b")], 0), PROTOCOL),
    "8.1 a pseudo-header in trailers": (OPEN + headers(1, [(":method", "POST")]), PROTOCOL),
    "8.1 a second request": (OPEN + headers(1, POST), PROTOCOL),
    "8.1.1 less than content-length": (plus(("content-length", "1")), PROTOCOL),
    "8.1.1 more than content-length": (
        headers(1, [*POST, ("content-length", "5")], 0) + frame(DATA, 0, 1, b"test") * 2, PROTOCOL),
    "8.1.1 two lengths": (plus(("content-length", "0"), ("content-length", "1")), PROTOCOL),
    "8.1.1 a length that is no number": (plus(("content-length", "-0")), PROTOCOL),
    **{f"8.2.1 the name {name!r}": (plus((name, "a")), PROTOCOL)
       for name in (b"Upper", b"a b", b"a:b", b"a\x7f", b"\xe9", b"a\0", b"")},
    **{f"8.2.1 the value {value!r}": (plus(("a", value)), PROTOCOL)
       for value in ("a\0b", "a\rb", "a\nb", "a\n", " a", "a ", "\ta", "a\t")},
    "8.2.1 in trailers": (OPEN + headers(1, [("A", "b")]), PROTOCOL),
    **{f"8.2.2 {name}": (plus((name, "a")), PROTOCOL)
       for name in ("connection", "keep-alive", "proxy-connection", "transfer-encoding", "upgrade", "te")},
    "8.3 an unknown pseudo-header": (plus((":other", "a")), PROTOCOL),
    "8.3 a response's pseudo-header": (plus((":status", "200")), PROTOCOL),
    "8.3 a response": (headers(1, [(":status", "200")]), PROTOCOL),
    "8.3 a pseudo-header after a field": (headers(1, [("a", "b"), *GET]), PROTOCOL),
    **{f"8.3 {field[0]} twice": (plus(field), PROTOCOL) for field in GET},
    **{f"8.3.1 no {name}": (without(name), PROTOCOL) for name in (":method", ":scheme", ":path")},
    **{f"8.3.1 the path {path!r}": (headers(1, request("GET", path)), PROTOCOL)
       for path in ("", "*", "a", "/a b")},
    "8.3.1 a method with a space": (headers(1, request("GET /")), PROTOCOL),
    "8.3.1 a user in the authority": (headers(1, [*GET[:3], (":authority", "me@test")]), PROTOCOL),
    "8.5 CONNECT with a path": (headers(1, request("CONNECT")), PROTOCOL),
}

ANSWERED = {
    "4.1 unknown flags": (frame(HEADERS, 0xD7, 1, block(GET)), b"hello, world"),
    "4.1 the reserved bit": (headers(2**31 + 1, GET), b"hello, world"),
    "4.2 a frame of 16,384 bytes": (OPEN + frame(DATA, END_STREAM, 1, bytes(2**14)), bytes(2**14)),
    "4.3.1 two table sizes": (raw(b"\x20\x3f\xe1\x1f" + block(GET)), b"hello, world"),
    "5.1 PRIORITY opens nothing": (frame(PRIORITY, 0, 9, bytes(5)) + headers(1, GET), b"hello, world"),
    "5.1 half-closed: PRIORITY": (
        headers(1, GET) + frame(PRIORITY, 0, 1, b"\x80\0\0\3\xff"), b"hello, world"),
    "5.5 an unknown frame": (OPEN + frame(0x16, 0xFF, 1, b"?") + frame(0xFF, 0, 0) + END, b""),
    "6.1 padding": (
        OPEN + frame(DATA, PADDED, 1, b"\2ab\0\0") + frame(DATA, PADDED | END_STREAM, 1, b"\0"), b"ab"),
    "6.2 padding and priority": (
        frame(HEADERS, 0x2D, 1, b"\2\x80\0\0\3\xff" + block(GET) + bytes(2)), b"hello, world"),
    "6.5.2 an unknown setting": (settings((0xFF, 1)) + headers(1, GET), b"hello, world"),
    "6.8 a client's GOAWAY": (OPEN + frame(GOAWAY, 0, 0, bytes(8)) + END, b""),
    "6.9 the reserved bit": (frame(WINDOW_UPDATE, 0, 0, 2**31 + 1) + OPEN + END, b""),
    "6.10 CONTINUATION": (UNFINISHED + frame(CONTINUATION, 0, 1) + THE_REST, b"hello, world"),
    "7 an unknown code": (OPEN + frame(GOAWAY, 0, 0, bytes(7) + b"\xff") + END, b""),
    "8.1 trailers": (OPEN + frame(DATA, 0, 1, b"ab") + headers(1, [("a", "b")]), b"ab"),
    "8.2.2 TE of trailers": (plus(("te", "trailers")), b"hello, world"),
    "8.2.3 cookies": (
        headers(1, request("GET", "/headers", ("cookie", "a=1"), ("cookie", "b=2"))),
        b"cookie=a=1; b=2\nhost=test"),
    "8.3.1 Host gives way": (headers(1, request("GET", "/headers?a", ("host", "b"))), b"host=test"),
    "8.3.1 no authority": (without(":authority"), b"hello, world"),
    "8.3.1 OPTIONS *": (headers(1, request("OPTIONS", "*")), b""),
}
# fmt: on


@pytest.fixture(scope="module")
def port():
    with toy_port(streams=STREAMS, manual_clock=True) as running:  # each sweep forgives a flood
        yield running


@pytest.fixture
def peer(port):
    with Peer(port.connect()) as connected:
        yield connected


def resets(frames):
    return [(each.stream, int.from_bytes(each.payload)) for each in frames if each.kind == RST_STREAM]


def data(frames):
    return b"".join(each.payload for each in frames if each.kind == DATA)


@pytest.mark.parametrize(("sent", "code"), CONNECTION_ERRORS.values(), ids=CONNECTION_ERRORS)
def test_a_connection_error_gets_goaway_and_then_the_connection_closes(peer, sent, code):
    peer.send(sent)
    last = list(peer)[-1]
    assert (last.kind, last.stream, int.from_bytes(last.payload[4:8])) == (GOAWAY, 0, code)


@pytest.mark.parametrize(("sent", "code"), STREAM_ERRORS.values(), ids=STREAM_ERRORS)
def test_a_stream_error_gets_one_reset_and_the_connection_goes_on(peer, sent, code):
    peer.send(sent)
    assert resets(peer.sync()) == [(1, code)]
    peer.send(END, headers(1, [("a", "b")]), frame(WINDOW_UPDATE, 0, 1, 1), headers(3, GET))
    after = peer.sync()  # 5.1: what was already on its way is ignored
    assert (data(after), {each.stream for each in after}) == (b"hello, world", {3})


@pytest.mark.parametrize(("sent", "body"), ANSWERED.values(), ids=ANSWERED)
def test_what_is_odd_but_allowed_is_answered(peer, sent, body):
    peer.send(sent)
    fields, got = peer.response(1)
    assert (fields[":status"], got, resets(peer.sync())) == ("200", body, [])


def test_3_4_the_server_begins_with_settings_and_acknowledges_each_of_the_clients(peer):
    peer.send(settings(), frame(SETTINGS, ACK))
    first, *others = peer.sync()
    announced = {
        first.payload[at + 1]: first.payload[at + 2 : at + 6] for at in range(0, len(first.payload), 6)
    }
    assert (first[:3], announced[MAX_STREAMS]) == ((SETTINGS, 0, 0), STREAMS.to_bytes(4))
    assert ENABLE_PUSH not in announced  # 6.5.2
    assert [each[:4] for each in others if each.kind == SETTINGS] == [(SETTINGS, ACK, 0, b"")] * 2


@pytest.mark.parametrize(
    "greeting", [PREFACE[:-1] + b"?", PREFACE + frame(PING, 0, 0, bytes(8)), PREFACE + frame(SETTINGS, ACK)]
)
def test_3_4_a_wrong_preface_is_a_connection_error(port, greeting):
    with Peer(port.connect(), greeting=greeting) as peer:
        assert list(peer)[-1].payload[:8] == PROTOCOL.to_bytes(8)


def test_3_4_a_greeting_of_no_protocol_gets_no_answer(port):
    with Peer(port.connect(), greeting=b"INVALID CONNECTION PREFACE\r\n\r\n") as peer:
        assert list(peer) == []


@pytest.mark.parametrize("size", [2**14, 20_000])
def test_4_2_frames_fit_the_clients_limit(port, size):
    with Peer(port.connect(), (FRAME_SIZE, size)) as peer:
        peer.send(headers(1, request("GET", "/bytes/50000")))
        assert max(len(each.payload) for each in peer.sync()) == size


@pytest.mark.parametrize("value", [b"\x01a", b"\x81\x1f"], ids=["plain", "Huffman"])
@pytest.mark.parametrize(
    "name",
    [b"\x53", b"\x0f\x04", b"\x1f\x04", b"\x40\x06accept", b"\x00\x06accept", b"\x10\x06accept"],
    ids=[f"{kind}, {name}" for name in ("by index", "spelt") for kind in ("indexed", "not", "never")],
)
def test_4_3_every_form_of_a_literal_field_is_read(peer, name, value):
    peer.send(raw(block(request("GET", "/headers")) + name + value))
    assert peer.response(1)[1] == b"accept=a\nhost=test"


def test_4_3_a_refused_block_still_changes_the_table(peer):
    encoder = hpack.Encoder()
    peer.send(raw(encoder.encode([("a", "b"), *GET])))
    peer.send(
        frame(HEADERS, END_HEADERS | END_STREAM, 3, encoder.encode(request("GET", "/headers", ("a", "b"))))
    )
    assert peer.response(3)[1] == b"a=b\nhost=test"


def test_4_3_the_same_block_means_something_else_once_the_table_has_changed(peer):
    start, newest = block(request("GET", "/headers")), b"\xbe"
    blocks = [b"\x40\1a\x011", newest, newest, b"\x40\1a\x012", newest, b"\x40\1a\x012", b"\xc0"]
    for number, (ending, value) in enumerate(zip(blocks, b"1112221", strict=True)):
        peer.send(frame(HEADERS, END_HEADERS | END_STREAM, 2 * number + 1, start + ending))
        assert peer.response(2 * number + 1)[1] == b"a=%c\nhost=test" % value


def test_4_3_1_the_first_block_empties_our_table_so_any_limit_on_it_holds(port):
    with Peer(port.connect(), (TABLE_SIZE, 0)) as peer:
        peer.decoder.max_allowed_table_size = 0
        peer.send(headers(1, GET), headers(3, GET))
        assert [peer.response(stream)[0][":status"] for stream in (1, 3)] == ["200", "200"]


def test_5_1_a_closed_stream_takes_the_frames_that_may_cross_its_end(peer):
    peer.send(headers(1, GET))
    peer.response(1)
    peer.send(frame(WINDOW_UPDATE, 0, 1, 1), frame(PRIORITY, 0, 1, bytes(5)), frame(RST_STREAM, 0, 1, CANCEL))
    assert peer.sync() == []


@pytest.mark.parametrize(
    ("sent", "kind", "code"),
    [
        (END, RST_STREAM, STREAM_CLOSED),
        (headers(1, GET), GOAWAY, STREAM_CLOSED),
        (THE_REST, GOAWAY, PROTOCOL),
    ],
    ids=["DATA", "HEADERS", "CONTINUATION"],
)
def test_5_1_a_stream_that_has_ended_takes_no_more_of_a_message(peer, sent, kind, code):
    peer.send(headers(1, GET))
    peer.response(1)
    peer.send(sent)
    assert int.from_bytes(peer.next(kind).payload[:8][-4:]) == code


def test_5_1_2_a_reply_that_waits_for_a_window_keeps_its_stream_open(port):
    with Peer(port.connect(), (WINDOW_SIZE, 0)) as peer:
        peer.send(*(headers(stream, GET) for stream in range(1, 2 * STREAMS, 2)))
        peer.sync()
        peer.send(headers(last := 2 * STREAMS + 1, GET))
        assert resets(peer.sync()) == [(last, REFUSED)]


def test_5_1_2_a_stream_over_the_limit_is_refused_and_not_processed(port, peer):
    before, last = port.counts["begun"], 2 * STREAMS + 1
    peer.send(*(headers(stream, request("GET", "/hold")) for stream in range(1, last + 1, 2)))
    assert (resets(peer.sync()), port.counts["begun"] - before) == ([(last, REFUSED)], STREAMS)  # 8.7


def test_5_4_1_a_connection_error_closes_a_tls_connection_at_once():
    ca, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    ca.configure_trust(context)
    context.set_alpn_protocols(["h2"])
    issued = ca.issue_cert("test")
    tls = Tls(issued.cert_chain_pems[0].bytes(), issued.private_key_pem.bytes())
    with (
        toy_port(tls, manual_clock=True) as port,
        Peer(context.wrap_socket(port.connect(), server_hostname="test")) as peer,
    ):
        peer.send(frame(PING, 0, 1, bytes(8)))
        assert list(peer)[-1].kind == GOAWAY


@pytest.mark.parametrize("code", [CANCEL, 0xFF])
def test_5_4_2_a_reset_gets_no_reset_and_nothing_more_is_sent(port, code):
    with Peer(port.connect(), (WINDOW_SIZE, 0)) as peer:
        peer.send(headers(1, GET))
        peer.next(HEADERS)
        peer.send(frame(RST_STREAM, 0, 1, code), settings((WINDOW_SIZE, 100)))
        assert [each for each in peer.sync() if each.stream] == []


def test_6_5_3_settings_apply_in_order(port):
    with Peer(port.connect(), (WINDOW_SIZE, 100), (WINDOW_SIZE, 1)) as peer:
        peer.send(headers(1, GET))
        assert data(peer.sync()) == b"h"


def test_6_7_a_ping_is_echoed_and_an_acknowledgement_is_not(peer):
    peer.send(frame(PING, ACK, 0, b"ignored!"), frame(PING, 0xFE, 0, b"12345678"))
    assert [each[:4] for each in peer.sync() if each.kind == PING] == [(PING, ACK, 0, b"12345678")]


def test_6_8_goaway_names_the_last_stream_that_was_processed(peer):
    peer.send(headers(1, GET), headers(3, GET), frame(PING, 0, 0))
    assert peer.next(GOAWAY).payload[:4] == (3).to_bytes(4)


def test_6_8_streams_in_transit_are_served_and_later_ones_refused():
    with toy_port(manual_clock=True) as port, Peer(port.connect()) as peer:
        peer.send(HALF_CLOSED)
        peer.sync()
        stopped = port.stop()
        assert peer.next(GOAWAY).payload == LARGEST.to_bytes(4) + bytes(4)
        peer.send(headers(3, GET), frame(PING, ACK, 0, peer.next(PING).payload), headers(5, GET))
        frames = peer.sync()
        assert [each.payload for each in frames if each.kind == GOAWAY] == [(3).to_bytes(4) + bytes(4)]
        assert (data(frames), resets(frames)) == (b"hello, world", [(5, REFUSED)])
        port.release()
        assert data(peer) == b"released"
        peer.wire.shutdown(2)
        stopped.result()


def test_6_9_data_for_closed_streams_counts_against_the_connections_window(peer):
    peer.sync()
    peer.send(plus(("A", "b")), frame(DATA, PADDED, 1, b"\xff" + bytes(2**14 - 1)) * 2**10)
    assert [each[2:4] for each in peer.sync() if each.kind == WINDOW_UPDATE] == [(0, (2**24).to_bytes(4))]


def test_6_9_1_the_connections_window_is_obeyed_and_shared(port):
    with Peer(port.connect(), (WINDOW_SIZE, LARGEST)) as peer:
        peer.send(*(headers(stream, request("GET", "/bytes/100000")) for stream in (1, 3)))
        assert len(data(peer.sync())) == 2**16 - 1
        peer.send(*[frame(WINDOW_UPDATE, 0, 0, 10)] * 2)
        assert [(each.stream, len(each.payload)) for each in peer.sync()] == [(1, 10), (3, 10)]


def test_6_9_1_a_stream_with_no_window_holds_up_no_other_and_needs_none_to_end(port):
    with Peer(port.connect(), (WINDOW_SIZE, 0)) as peer:
        peer.send(headers(1, GET), headers(3, GET), frame(WINDOW_UPDATE, 0, 3, 100), headers(5, POST))
        ended = {each.stream for each in peer.sync() if each.stream and each.flags & END_STREAM}
        assert ended == {3, 5}


def test_6_9_2_a_setting_moves_the_windows_of_open_streams_even_below_zero(port):
    with Peer(port.connect(), (WINDOW_SIZE, 3)) as peer:
        steps = [
            (headers(1, GET), b"hel"),
            (settings((WINDOW_SIZE, 1)), b""),
            (frame(WINDOW_UPDATE, 0, 1, 2), b""),
            (frame(WINDOW_UPDATE, 0, 1, 1), b"l"),
            (settings((WINDOW_SIZE, 4)), b"o, "),
        ]
        for sent, expected in steps:
            peer.send(sent)
            assert data(peer.sync()) == expected


def test_8_1_an_early_answer_is_whole_and_then_the_client_is_asked_to_stop():
    with toy_port(stall_s=0.2) as port, Peer(port.connect()) as peer:
        peer.send(headers(1, request("POST", "/absent"), 0))
        assert peer.response(1)[0][":status"] == "404"
        assert resets([peer.next(RST_STREAM)]) == [(1, 0)]


def test_8_1_an_interim_response_does_not_end_the_stream(peer):
    peer.send(headers(1, [*POST, ("expect", "100-continue")], 0))
    interim = peer.next(HEADERS)
    assert (interim.fields, interim.flags) == ({":status": "100"}, END_HEADERS)
    peer.send(frame(DATA, END_STREAM, 1, b"ab"))
    assert peer.response(1)[1] == b"ab"


@pytest.mark.parametrize(("method", "body"), [("GET", b"hello, world"), ("HEAD", b"")])
def test_8_3_2_a_response_has_its_status_first_and_a_true_length(peer, method, body):
    peer.send(headers(1, request(method)))
    fields, got = peer.response(1)
    assert list(fields) == [":status", "content-type", "date", "x-request-id", "content-length"]
    assert (fields["content-length"], got) == ("12", body)


def test_8_1_1_a_response_that_breaks_off_is_reset(peer):
    peer.send(headers(1, request("GET", "/pieces/broken")))
    frames = peer.sync()
    assert (data(frames), resets(frames)) == (b"onetwo", [(1, 2)])


def test_8_5_connect_is_well_formed_and_opens_no_tunnel(peer):
    peer.send(headers(1, [(":method", "CONNECT"), (":authority", "test:1")], 0))
    assert peer.response(1)[0][":status"] == "404"


@pytest.mark.parametrize("fields", [[("a", "b" * 4000)] * 5, [(f"a{number}", "b") for number in range(101)]])
def test_10_5_1_too_many_headers_get_431(peer, fields):
    peer.send(raw(hpack.Encoder().encode([*GET, *fields])))
    assert peer.response(1)[0][":status"] == "431"
