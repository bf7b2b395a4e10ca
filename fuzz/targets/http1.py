"""However requests are cut, the server sees the same bodies, which are those that `h11` sees."""

import re
from contextlib import suppress

import h11

from fuzz.wire import converse, cut

_POST = b"POST / HTTP/1.1\r\nHost: a\r\n"
_WHOLE = _POST + b"Content-Length: 2\r\n\r\nab"
SEEDS = [
    bytes([len(_WHOLE)] * 3) + _WHOLE * 3,  # one to a read, which takes the way past the parser
    b"\0\0\0" + _POST + b"Content-Length: 2\r\n\r\nab" + b"GET /pieces HTTP/1.1\r\nHost: a\r\n\r\n",
    b"\7\1\30"
    + _POST
    + b"Transfer-Encoding: chunked\r\n\r\n2;a\r\nab\r\n0\r\nA: b\r\n\r\n"
    + _POST
    + b"\r\n",
    b"\50\0\0"
    + _POST
    + b"Connection: upgrade\r\nUpgrade: h2c\r\nContent-Length: 1\r\n\r\na"
    + _POST
    + b"\r\n",
    b"\60\0\0" + _POST + b"Expect: 100-continue\r\nContent-Length: 1\r\n\r\na" + b"GET / HTTP/1.0\r\n\r\n",
]
WORDS = [
    *(b"\r\n", b"\r\n\r\n", b"0\r\n\r\n", _POST, b"CONNECT ", b"OPTIONS * ", b"http://a/", b"/hold"),
    *(b"Content-Length: 1\r\n", b"Transfer-Encoding: chunked\r\n", b"Content-Encoding: gzip\r\n"),
    *(b"Connection: close\r\n", b"Connection: keep-alive\r\n", b"Connection: upgrade\r\nUpgrade: a\r\n"),
]
_RESPONSE = re.compile(rb"HTTP/1\.1 (\d{3}) .+\r\n((?:.+\r\n)*?)\r\n")


def check(data: bytes) -> None:
    sizes, sent = data[:3], data[3:]
    if sent.startswith(b"PRI ") or b"HEAD" in sent:  # HTTP/2, and lengths with no body
        converse(cut(sent, sizes), ages=True)
        return
    whole, in_pieces = responses(converse([sent])), responses(converse(cut(sent, sizes)))
    # Limits, and refusals that come before a body, may end the connection sooner for one than the other.
    for (status, body), (other_status, other_body) in zip(whole, in_pieces, strict=False):
        assert status != other_status or status != 200 or body == other_body
    for (status, body), expected in zip(whole, echoes(sent), strict=False):
        assert status != 200 or expected is None or body == expected


def responses(written: bytes) -> list[tuple[int, bytes | None]]:
    """The body is None if it was streamed."""
    found: list[tuple[int, bytes | None]] = []
    while written:
        head = _RESPONSE.match(written)
        status, written = int(head[1]), written[head.end() :]
        assert status != 500
        if length := re.search(rb"content-length: (\d+)", head[2]):
            assert len(written) >= int(length[1])
            found.append((status, written[: int(length[1])]))
            written = written[int(length[1]) :]
            assert not written or b"connection: close" not in head[2]
        elif status != 100:
            found.append((status, None))
            written = written.partition(b"0\r\n\r\n")[2]
    return found


def echoes(sent: bytes) -> list[bytes | None]:
    """For each request that `h11` reads, its body if the server should send that back."""
    found: list[bytes | None] = []
    with suppress(h11.RemoteProtocolError):
        while sent:
            reader, body = h11.Connection(h11.SERVER), b""
            reader.receive_data(sent)
            if not isinstance(request := reader.next_event(), h11.Request):
                break
            while isinstance(event := reader.next_event(), h11.Data):
                body += event.data
            if not isinstance(event, h11.EndOfMessage):
                break
            is_echo = (request.method, request.target) == (b"POST", b"/")
            found.append(body if is_echo and b"content-encoding" not in dict(request.headers) else None)
            sent = reader.trailing_data[0]
    return found
