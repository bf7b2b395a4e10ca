"""Stream states (section 5.1), flow control (5.2), and what each frame does to them (6)."""

from collections import OrderedDict, deque
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import hpack

from tensorgate.http2 import frames as f
from tensorgate.http2.fields import Decoder, Head
from tensorgate.http2.frames import LARGEST, Buffer, ErrorCode, ProtocolError, check_size, frame

MAX_CONTROL_FRAMES = 10_000
"""How many more frames that carry no message may come between two calls of `reset_flood_count`."""

_CONTROL_PER_MESSAGE = 4
"""Each frame that does carry one excuses this many, as peers follow data with PING and WINDOW_UPDATE."""
_MAX_REVISITED = 100_000
"""Likewise, how many streams a change of the settings may make us look at."""
_RENEWED_BYTES = 2**24
_REMEMBERED_RESETS = 8192
_TABLE_SIZE_0 = b"\x20"
_FAREWELL = b"farewell"


class Settings(NamedTuple):
    """What this end allows its peer."""

    streams: int = 4096
    window: int = 2**20
    frame_bytes: int = f.FIRST_FRAME_SIZE
    head_bytes: int = 2**15


class Stream:
    """One request and its response. A subclass hears what arrives, and only `Connection` sets these."""

    def __init__(self) -> None:
        self.id = 0
        self.has_head = False
        self.receiving = self.sending = True
        self.length_left: int | None = None
        """Of the content that the peer announced."""
        self.window_used = 0
        """What the peer has sent since its window was last renewed."""
        self.credit = 0
        """The window for sending, less the peer's initial one."""
        self.backlog: deque[memoryview] | None = None
        """What waits for a window."""
        self.backlog_bytes = 0
        """All that the backlog has held since it was last empty, as its last byte keeps a message alive."""
        self.backlog_sent = 0
        self.ending: bytes | None = None
        """What follows the backlog: a block of trailers, or an empty one to end without any."""

    def on_head(self, head: Head) -> None: ...

    def on_data(self, data: memoryview) -> bool:
        """`data` is valid only during the call. Return False to hold the peer back until `renew`."""
        return True

    def on_end(self, trailers: Mapping[bytes, bytes]) -> None: ...

    def on_drained(self) -> None: ...

    def on_close(self, error: int | None) -> None:
        """The last event. `error` is the code with which either end reset the stream."""


class Connection:
    """One end of a connection: a server's if it has `accept`, which makes each new stream, or a client's.

    Give `receive` the bytes that arrive, cut anywhere. After any call, send and remove what is in `output`.
    The connection's own window is always renewed, so a stream that is held back never holds up another.
    """

    def __init__(self, settings: Settings, accept: Callable[[], Stream] | None = None) -> None:
        self.output: list[Buffer] = [] if accept else [f.PREFACE]
        self.streams: dict[int, Stream] = {}
        self.backlog_bytes = 0
        self.peer_streams = 0
        """How many the peer allows at once, which is none until its settings have come."""
        self.peer_goaway: tuple[int, int] | None = None
        """The last stream that the peer will process, and its error code."""
        self.last_accepted = LARGEST
        """The last stream that we will process."""
        self._settings = settings
        self._accept = accept
        self.decoder = Decoder(settings.head_bytes)
        self._preface = f.PREFACE if accept else b""
        self._partial, self._missing = bytearray(), 0
        self._expected: tuple[int, int] | None = f.SETTINGS, 0
        self._block, self._block_flags, self._depends_on_itself = bytearray(), 0, False
        self._highest = self._highest_skipped = -1
        self._reset: OrderedDict[int, None] = OrderedDict()
        self._blocked: OrderedDict[Stream, None] = OrderedDict()
        self._window = self._peer_window = f.FIRST_WINDOW
        self._peer_frame_bytes = f.FIRST_FRAME_SIZE
        self._window_used = self._control_frames = self._revisited = 0
        self._table_update = _TABLE_SIZE_0  # once our table is empty, no setting of the peer's can shrink it
        announced = {
            f.MAX_CONCURRENT_STREAMS: settings.streams,
            f.INITIAL_WINDOW_SIZE: settings.window,
            f.MAX_FRAME_SIZE: settings.frame_bytes,
            f.MAX_HEADER_LIST_SIZE: settings.head_bytes,
        } | ({} if accept else {f.ENABLE_PUSH: 0})
        self.output.append(frame(f.SETTINGS, 0, 0, b"".join(f.SETTING.pack(*s) for s in announced.items())))
        self._widen(0, LARGEST - f.FIRST_WINDOW)

    # Sending

    def open(self, stream: Stream) -> None:
        """Number a client's stream, whose head must be the next thing sent."""
        self._highest = stream.id = self._highest + 2
        self.streams[stream.id] = stream

    def send(self, stream: Stream, head: bytes, parts: Sequence[Buffer], ending: bytes | None = None) -> None:
        """Send a field block unless `head` is empty, then `parts`, and then any `Stream.ending`."""
        if not stream.sending or stream.ending is not None:
            return
        self._control_frames -= _CONTROL_PER_MESSAGE
        stream.ending = ending
        size = len(parts[0]) if len(parts) == 1 else sum(map(len, parts))
        flags, output = f.END_STREAM if ending == b"" else 0, self.output
        if head:
            output.append(f.header_frames(stream.id, self._table_update + head, 0 if size else flags))
            self._table_update = b""
        fits = (
            size <= f.FIRST_FRAME_SIZE and size <= self._window and size <= self._peer_window + stream.credit
        )
        if stream.backlog or (size and not fits):
            stream.backlog = stream.backlog or deque()
            stream.backlog.extend(memoryview(part) for part in parts if part)
            stream.backlog_bytes += size
            self.backlog_bytes += size
            self._push(stream)
            return
        if size or (flags and not head):
            self._window -= size
            stream.credit -= size
            output.append(f.HEADER.pack(size << 8 | f.DATA, flags, stream.id))
            output += parts
        if ending is not None:
            self._sent_all(stream)

    def renew(self, stream: Stream) -> None:
        """Let the peer send a whole window again, if it has used half."""
        if stream.receiving and stream.window_used >= self._settings.window // 2:
            self._widen(stream.id, stream.window_used)
            stream.window_used = 0

    def reset(self, stream_id: int, code: ErrorCode) -> None:
        """End one stream (5.4.2). What the peer sent before it heard of this is ignored."""
        self.output.append(frame(f.RST_STREAM, 0, stream_id, code.to_bytes(4)))
        self._reset[stream_id] = None
        if len(self._reset) > _REMEMBERED_RESETS:
            self._reset.popitem(last=False)
        if stream := self.streams.get(stream_id):
            self._close(stream, code)

    def ping(self, payload: bytes = bytes(8)) -> None:
        self.output.append(frame(f.PING, 0, 0, payload))

    def warn(self) -> None:
        """Ask the client to open no more streams, and `go_away` once those in transit are here (6.8)."""
        if self.last_accepted == LARGEST:
            self.output.append(frame(f.GOAWAY, 0, 0, LARGEST.to_bytes(4) + bytes(4)))
            self.ping(_FAREWELL)

    def go_away(self, code: ErrorCode = ErrorCode.NO_ERROR, reason: str = "") -> None:
        """Accept no more streams."""
        if code or self.last_accepted == LARGEST:
            self.last_accepted = min(self.last_accepted, max(0, self._highest) if self._accept else 0)
            payload = self.last_accepted.to_bytes(4) + code.to_bytes(4) + reason.encode()
            self.output.append(frame(f.GOAWAY, 0, 0, payload))

    def reset_flood_count(self) -> None:
        self._control_frames = self._revisited = 0

    def close(self) -> None:
        """Close every stream, and send nothing."""
        for stream in list(self.streams.values()):
            self._close(stream, ErrorCode.CANCEL)

    def _widen(self, stream_id: int, size: int) -> None:
        self.output.append(frame(f.WINDOW_UPDATE, 0, stream_id, size.to_bytes(4)))

    def _push(self, stream: Stream) -> None:
        """Send as much of a backlog as both windows allow (6.9.1)."""
        if not (backlog := stream.backlog):
            return
        room = allowed = max(0, min(self._window, self._peer_window + stream.credit))
        most, output = self._peer_frame_bytes, self.output
        while room and backlog:
            if len(part := backlog.popleft()) > room:
                backlog.appendleft(part[room:])
                part = part[:room]
            room -= len(part)
            last, full = (len(part) - 1) // most * most, f.HEADER.pack(most << 8 | f.DATA, 0, stream.id)
            for start in range(0, last, most):
                output += full, part[start : start + most]
            flags = f.END_STREAM if stream.ending == b"" and not backlog else 0
            output += f.HEADER.pack((len(part) - last) << 8 | f.DATA, flags, stream.id), part[last:]
            self._control_frames -= _CONTROL_PER_MESSAGE * (1 + last // most)
        sent = allowed - room
        self._window -= sent
        stream.credit -= sent
        stream.backlog_sent += sent
        if not backlog:
            self.backlog_bytes -= stream.backlog_bytes
            stream.backlog_bytes = 0
            stream.on_drained()
            if stream.ending is not None:
                self._sent_all(stream)
        elif not self._window:
            self._blocked[stream] = None

    def _sent_all(self, stream: Stream) -> None:
        if stream.ending:
            self.output.append(f.header_frames(stream.id, stream.ending, f.END_STREAM))
        stream.sending = False
        if not stream.receiving:
            self._close(stream, None)

    def _close(self, stream: Stream, error: int | None) -> None:
        del self.streams[stream.id]
        if self._blocked:
            self._blocked.pop(stream, None)
        if error is not None:
            self.backlog_bytes -= stream.backlog_bytes
            stream.backlog, stream.backlog_bytes = None, 0
            stream.sending = stream.receiving = False
        stream.on_close(error)

    # Receiving

    def receive(self, data: memoryview) -> None:
        """Raises `ProtocolError`, with GOAWAY in `output` and every stream closed. Nothing may follow."""
        try:
            if self._preface:  # 3.4
                start, data = data[: len(self._preface)], data[len(self._preface) :]
                if not self._preface.startswith(start):
                    raise ProtocolError("it is not HTTP/2")
                self._preface = self._preface[len(start) :]
            while self._partial and data:
                piece, data = data[: self._missing], data[self._missing :]
                self._partial += piece
                self._missing -= len(piece)
                if not self._missing:
                    whole, self._partial = self._partial, bytearray()
                    self._read_frames(memoryview(whole))
            self._read_frames(data)
        except ProtocolError as error:
            self.go_away(error.code, str(error))
            self.close()
            raise

    def _read_frames(self, data: memoryview) -> None:
        start, size = 0, len(data)
        while start < size:
            if (end := start + 9) <= size:
                word, flags, stream_id = f.HEADER.unpack_from(data, start)
                length, kind, stream_id = word >> 8, word & 0xFF, stream_id & LARGEST
                if self._expected and self._expected != (kind, stream_id):  # 3.4, 4.3
                    raise ProtocolError(
                        "a field block was interrupted" if self._expected[1] else "it is not HTTP/2"
                    )
                if length > self._settings.frame_bytes:  # 4.2
                    raise ProtocolError(f"a frame has {length} bytes", ErrorCode.FRAME_SIZE_ERROR)
                end += length
            if end > size:
                self._partial, self._missing = bytearray(data[start:]), end - size
                return
            self._control_frames += 1
            if self._control_frames > MAX_CONTROL_FRAMES:  # 10.5
                raise ProtocolError("too many frames carry no message", ErrorCode.ENHANCE_YOUR_CALM)
            if kind <= f.CONTINUATION:  # 5.5
                _HANDLERS[kind](self, flags, stream_id, data[start + 9 : end])
            start = end

    def _find(self, stream_id: int) -> Stream | None:
        """None for a stream that has closed. Nothing is pushed, so even numbers stay idle."""
        if stream_id > self._highest or not stream_id & 1:
            raise ProtocolError(f"stream {stream_id} is not open")
        return self.streams.get(stream_id)

    def _on_data(self, flags: int, stream_id: int, payload: memoryview) -> None:
        stream, size = self.streams.get(stream_id) or self._find(stream_id), len(payload)
        data = f.unpadded(payload) if flags & f.PADDED else payload
        self._window_used += size
        if self._window_used >= _RENEWED_BYTES:
            self._widen(0, self._window_used)
            self._window_used = 0
        if data:
            self._control_frames -= 1 + _CONTROL_PER_MESSAGE
        if not (stream and stream.receiving):
            if stream_id not in self._reset:
                self.reset(stream_id, ErrorCode.STREAM_CLOSED)
            return
        stream.window_used += size
        if stream.length_left is not None:
            stream.length_left -= len(data)
        if stream.window_used > self._settings.window:
            self.reset(stream_id, ErrorCode.FLOW_CONTROL_ERROR)
        elif not stream.has_head or (stream.length_left or 0) < 0:  # 8.1.1
            self.reset(stream_id, ErrorCode.PROTOCOL_ERROR)
        elif flags & f.END_STREAM:
            stream.on_data(data)
            self._received_all(stream, {})
        elif stream.on_data(data):
            self.renew(stream)

    def _on_headers(self, flags: int, stream_id: int, payload: memoryview) -> None:
        if not stream_id & 1:
            raise ProtocolError(f"a client cannot open stream {stream_id}")
        if flags & f.PADDED:
            payload = f.unpadded(payload, 5 if flags & f.HAS_PRIORITY else 0)
        self._depends_on_itself = False
        if flags & f.HAS_PRIORITY:
            check_size(len(payload) >= 5, "HEADERS")
            self._depends_on_itself, payload = int.from_bytes(payload[:4]) & LARGEST == stream_id, payload[5:]
        if flags & f.END_HEADERS:
            self._on_block(flags, stream_id, bytes(payload))
        else:
            self._expected, self._block, self._block_flags = (
                (f.CONTINUATION, stream_id),
                bytearray(payload),
                flags,
            )

    def _on_continuation(self, flags: int, stream_id: int, payload: memoryview) -> None:
        if not self._expected:
            raise ProtocolError("CONTINUATION follows no HEADERS")
        self._block += payload
        if len(self._block) > 2 * self._settings.head_bytes:  # 10.5.1
            raise ProtocolError("a field block is too large", ErrorCode.ENHANCE_YOUR_CALM)
        if flags & f.END_HEADERS:
            block, self._block, self._expected = bytes(self._block), bytearray(), None
            self._on_block(self._block_flags, stream_id, block)

    def _on_block(self, flags: int, stream_id: int, block: bytes) -> None:
        try:  # also for a stream that is refused or closed, since a block may change the table
            head = self.decoder.decode(block)
        except hpack.HPACKError:
            raise ProtocolError("a field block cannot be decoded", ErrorCode.COMPRESSION_ERROR) from None
        if self._accept and stream_id > self._highest:
            if stream_id > self._highest + 2:
                self._highest_skipped = stream_id - 2
            self._highest = stream_id
            if len(self.streams) >= self._settings.streams or stream_id > self.last_accepted:  # 5.1.2, 6.8
                self.reset(stream_id, ErrorCode.REFUSED_STREAM)
                return
            if not head.method or self._depends_on_itself:
                self.reset(stream_id, ErrorCode.PROTOCOL_ERROR)
                return
            self.streams[stream_id] = stream = self._accept()
            stream.id = stream_id
        elif found := self._find(stream_id):
            stream = found
            if not stream.receiving:
                self.reset(stream_id, ErrorCode.STREAM_CLOSED)
                return
            if head.is_trailers and stream.has_head and flags & f.END_STREAM:  # 8.1
                self._received_all(stream, head.fields)
                return
            if not head.status or stream.has_head:
                self.reset(stream_id, ErrorCode.PROTOCOL_ERROR)
                return
            if head.status < 200 and not flags & f.END_STREAM:
                return
        elif stream_id in self._reset:
            return
        elif stream_id <= self._highest_skipped:  # 5.1.1
            raise ProtocolError(f"stream {stream_id} comes after a higher one")
        else:
            raise ProtocolError(f"stream {stream_id} is closed", ErrorCode.STREAM_CLOSED)
        self._control_frames -= 1 + _CONTROL_PER_MESSAGE
        stream.has_head, stream.length_left = True, head.length
        stream.on_head(head)
        if flags & f.END_STREAM:
            self._received_all(stream, {})

    def _received_all(self, stream: Stream, trailers: Mapping[bytes, bytes]) -> None:
        if stream.length_left:  # 8.1.1
            self.reset(stream.id, ErrorCode.PROTOCOL_ERROR)
            return
        stream.receiving, is_last = False, not stream.sending
        stream.on_end(trailers)
        if is_last:
            self._close(stream, None)

    def _on_priority(self, flags: int, stream_id: int, payload: memoryview) -> None:
        """Priorities are checked and ignored (5.3.2)."""
        if not stream_id:
            raise ProtocolError("PRIORITY names no stream")
        if len(payload) != 5 or int.from_bytes(payload[:4]) & LARGEST == stream_id:
            code = ErrorCode.PROTOCOL_ERROR if len(payload) == 5 else ErrorCode.FRAME_SIZE_ERROR
            if stream_id not in self.streams:  # an idle stream cannot be reset (6.4)
                raise ProtocolError("a PRIORITY frame is not valid", code)
            self.reset(stream_id, code)

    def _on_rst_stream(self, flags: int, stream_id: int, payload: memoryview) -> None:
        check_size(len(payload) == 4, "RST_STREAM")
        if stream := self._find(stream_id):
            self._control_frames -= 1
            self._close(stream, int.from_bytes(payload))

    def _on_settings(self, flags: int, stream_id: int, payload: memoryview) -> None:
        if stream_id or (flags & f.ACK and self._expected):
            raise ProtocolError("a SETTINGS frame is out of place")
        check_size(not payload if flags & f.ACK else not len(payload) % f.SETTING.size, "SETTINGS")
        if flags & f.ACK:
            return
        if self._expected:
            self._expected, self.peer_streams = None, LARGEST
        before = widest = self._peer_window
        for name, value in f.SETTING.iter_unpack(payload):
            if name == f.ENABLE_PUSH and value > bool(self._accept):
                raise ProtocolError(f"SETTINGS_ENABLE_PUSH is {value}")
            if name == f.MAX_CONCURRENT_STREAMS:
                self.peer_streams = value
            elif name == f.INITIAL_WINDOW_SIZE:
                self._peer_window, widest = value, max(widest, value)
            elif name == f.MAX_FRAME_SIZE:
                if not f.FIRST_FRAME_SIZE <= value < 2**24:
                    raise ProtocolError(f"SETTINGS_MAX_FRAME_SIZE is {value}")
                self._peer_frame_bytes = value
        streams = list(self.streams.values()) if widest > before else []
        self._revisited += len(streams)
        if self._revisited > _MAX_REVISITED:
            raise ProtocolError("the windows' size changes too often", ErrorCode.ENHANCE_YOUR_CALM)
        if widest + max([0, *(stream.credit for stream in streams)]) > LARGEST:  # 6.9.2
            raise ProtocolError("SETTINGS_INITIAL_WINDOW_SIZE is too large", ErrorCode.FLOW_CONTROL_ERROR)
        self.output.append(frame(f.SETTINGS, f.ACK, 0))
        for stream in streams:
            self._push(stream)

    def _on_push_promise(self, flags: int, stream_id: int, payload: memoryview) -> None:
        raise ProtocolError("nothing may be pushed")

    def _on_ping(self, flags: int, stream_id: int, payload: memoryview) -> None:
        if stream_id:
            raise ProtocolError("PING names a stream")
        check_size(len(payload) == 8, "PING")
        if not flags & f.ACK:
            self.output.append(frame(f.PING, f.ACK, 0, payload))
        elif payload == _FAREWELL:
            self.go_away()

    def _on_goaway(self, flags: int, stream_id: int, payload: memoryview) -> None:
        if stream_id:
            raise ProtocolError("GOAWAY names a stream")
        check_size(len(payload) >= 8, "GOAWAY")
        self.peer_goaway = int.from_bytes(payload[:4]) & LARGEST, int.from_bytes(payload[4:8])

    def _on_window_update(self, flags: int, stream_id: int, payload: memoryview) -> None:
        check_size(len(payload) == 4, "WINDOW_UPDATE")
        size = int.from_bytes(payload) & LARGEST
        if not stream_id:
            self._window += size
            if not size:
                raise ProtocolError("WINDOW_UPDATE adds nothing")
            if self._window > LARGEST:
                raise ProtocolError("the connection's window is too large", ErrorCode.FLOW_CONTROL_ERROR)
            while self._blocked and self._window:  # one that uses it up goes to the back
                self._push(self._blocked.popitem(last=False)[0])
        elif stream := self._find(stream_id):
            stream.credit += size
            if not size or self._peer_window + stream.credit > LARGEST:
                self.reset(stream_id, ErrorCode.FLOW_CONTROL_ERROR if size else ErrorCode.PROTOCOL_ERROR)
            else:
                self._push(stream)


_HANDLERS = (
    Connection._on_data,
    Connection._on_headers,
    Connection._on_priority,
    Connection._on_rst_stream,
    Connection._on_settings,
    Connection._on_push_promise,
    Connection._on_ping,
    Connection._on_goaway,
    Connection._on_window_update,
    Connection._on_continuation,
)
