"""The numbers and layouts of frames (sections 4.1, 6 and 7)."""

import struct
from enum import IntEnum

Buffer = bytes | memoryview

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
HEADER = struct.Struct(">IBI")
"""The length and the type in one number, the flags, and the stream."""
SETTING = struct.Struct(">HI")

DATA, HEADERS, PRIORITY, RST_STREAM, SETTINGS, PUSH_PROMISE, PING, GOAWAY, WINDOW_UPDATE, CONTINUATION = (
    range(10)
)
END_STREAM, ACK, END_HEADERS, PADDED, HAS_PRIORITY = 1, 1, 4, 8, 32
ENABLE_PUSH, MAX_CONCURRENT_STREAMS, INITIAL_WINDOW_SIZE, MAX_FRAME_SIZE, MAX_HEADER_LIST_SIZE = range(2, 7)

LARGEST = 2**31 - 1
"""Of a window, and of a stream's identifier."""
FIRST_WINDOW = 2**16 - 1
FIRST_FRAME_SIZE = 2**14


class ErrorCode(IntEnum):
    NO_ERROR = 0
    PROTOCOL_ERROR = 1
    INTERNAL_ERROR = 2
    FLOW_CONTROL_ERROR = 3
    STREAM_CLOSED = 5
    FRAME_SIZE_ERROR = 6
    REFUSED_STREAM = 7
    CANCEL = 8
    COMPRESSION_ERROR = 9
    ENHANCE_YOUR_CALM = 11


class ProtocolError(ValueError):
    """A connection error (section 5.4.1)."""

    def __init__(self, reason: str, code: ErrorCode = ErrorCode.PROTOCOL_ERROR) -> None:
        super().__init__(reason)
        self.code = code


def frame(kind: int, flags: int, stream_id: int, payload: Buffer = b"") -> bytes:
    return HEADER.pack(len(payload) << 8 | kind, flags, stream_id) + payload


def header_frames(stream_id: int, block: bytes, flags: int) -> bytes:
    """A field block, in frames that any peer takes."""
    frames, kind = b"", HEADERS
    while len(block) > FIRST_FRAME_SIZE:
        frames += frame(kind, flags, stream_id, block[:FIRST_FRAME_SIZE])
        block, kind, flags = block[FIRST_FRAME_SIZE:], CONTINUATION, 0
    return frames + HEADER.pack(len(block) << 8 | kind, flags | END_HEADERS, stream_id) + block


def unpadded(payload: memoryview, least: int = 0) -> memoryview:
    """The content of a padded frame, which has fixed fields of `least` bytes."""
    if len(payload) <= least:
        raise ProtocolError("a padded frame is too short", ErrorCode.FRAME_SIZE_ERROR)
    if payload[0] >= len(payload) - least:
        raise ProtocolError("a frame has more padding than payload")
    return payload[1 : len(payload) - payload[0]]


def check_size(is_right: bool, name: str) -> None:
    if not is_right:
        raise ProtocolError(f"a {name} frame has the wrong size", ErrorCode.FRAME_SIZE_ERROR)
