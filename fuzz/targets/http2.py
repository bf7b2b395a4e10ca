"""Whatever frames come, the server keeps to the protocol in what it sends, and frees all that it held."""

import hpack
from hyperframe.frame import Frame

from fuzz.wire import converse, cut
from tests.support import frames as f

SEEDS = [
    b"\0\0\0\0" + f.headers(1, f.request()) + f.frame(f.PING, 0, 0, bytes(8)),
    b"\7\50\0\0"
    + f.call(1, "/toy/Echo", f.message(b"ab"), ("grpc-timeout", "9S"))
    + f.call(3, "/toy/Cling", bytes(5)),
    b"\77\0\0\1" + f.call(1, "/toy/Chat") + f.frame(f.DATA, f.PADDED, 1, b"\1" + f.message(b"a") * 2 + b"\0"),
    b"\77\77\0\0"
    + f.settings((f.WINDOW_SIZE, 3))
    + f.headers(1, f.request("GET", "/pieces"))
    + f.frame(f.WINDOW_UPDATE, 0, 1, 2)
    + f.frame(f.RST_STREAM, 0, 1, 8),
    b"\0\0\0\0"
    + f.frame(f.HEADERS, f.HAS_PRIORITY, 1, bytes(5) + b"\x83\x86")
    + f.frame(f.CONTINUATION, f.END_HEADERS, 1, b"\x84\x5c\x011")
    + f.frame(f.DATA, 0, 1, b"a")
    + f.frame(f.HEADERS, f.END_HEADERS | f.END_STREAM, 1, b"\xbe"),
]
WORDS = [
    *(
        f.frame(kind, flags, stream, bytes(size))
        for stream in (0, 1, 3)
        for kind, flags, size in [(0, 1, 0), (2, 0, 5), (3, 0, 4), (7, 0, 8)]
    ),
    *(f.frame(f.HEADERS, flags, stream, b"\x82\x86\x84") for flags in (4, 5) for stream in (1, 3, 5, 7, 9)),
    *(f.frame(f.WINDOW_UPDATE, 0, stream, size) for stream in (0, 1) for size in (1, 2**31 - 1)),
    *(f.settings((f.WINDOW_SIZE, size)) for size in (0, 5, 2**31 - 1)),
    f.frame(f.PING, f.ACK, 0, b"farewell"),
    f.block([("expect", "100-continue")]),
]


def check(data: bytes) -> None:
    sizes, ages, sent = data[:3], data[3:4] == b"\1", data[4:]
    written = memoryview(converse([f.PREFACE + f.settings(), *cut(sent, sizes)], ages))
    decoder, answered, ended, reset, last_accepted, failed = (
        hpack.Decoder(),
        set(),
        set(),
        set(),
        2**31,
        False,
    )
    while written:
        frame, size = Frame.parse_frame_header(written[:9])
        frame.parse_body(written[9 : 9 + size])
        written, stream = written[9 + size :], frame.stream_id
        assert not failed
        if frame.type in (f.DATA, f.HEADERS):
            assert stream in range(1, last_accepted + 1, 2)
            assert stream not in ended | reset
            status = dict(decoder.decode(frame.data)).get(":status") if frame.type == f.HEADERS else None
            assert (stream in answered) == (status is None)
            assert status != "500"
            if status != "100":
                answered.add(stream)
            if "END_STREAM" in frame.flags:
                ended.add(stream)
        elif frame.type == f.RST_STREAM:
            assert stream not in reset
            reset.add(stream)
        elif frame.type == f.GOAWAY:
            assert max(answered, default=0) <= frame.last_stream_id <= last_accepted
            last_accepted, failed = frame.last_stream_id, bool(frame.error_code)
