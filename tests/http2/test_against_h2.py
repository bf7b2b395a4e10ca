"""Both roles of the HTTP/2 module, with the `h2` library as a peer that raises at any breach."""

from itertools import cycle

import h2.config
import h2.connection
import h2.events
from h2.settings import SettingCodes
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorgate.http2.connection import Connection, Settings, Stream
from tensorgate.http2.fields import encode

REQUEST = ((b":method", b"POST"), (b":scheme", b"http"), (b":path", b"/"), (b":authority", b"test"))
RESPONSE = ((b":status", b"200"),)
TRAILERS = ((b"grpc-status", b"0"),)

# A value of 20,000 bytes takes CONTINUATION frames, and the short ones enter the dynamic table.
FIELDS = st.dictionaries(
    st.sampled_from([b"a", b"b", b"grpc-timeout"]),
    st.sampled_from([b"", b"1", b"2", b"x" * 900, b"~" * 20_000]),
)
BODIES = st.builds(
    lambda size, seed: seed.randbytes(size),
    st.sampled_from([0, 1, 7, 300, 2500]),
    st.randoms(use_true_random=True),
)
MESSAGES = st.lists(st.tuples(FIELDS, BODIES, st.booleans()), min_size=1, max_size=5)
CHANGES = st.lists(
    st.sampled_from(
        [
            *({SettingCodes.INITIAL_WINDOW_SIZE: size} for size in (13, 200, 2**20)),
            *({SettingCodes.HEADER_TABLE_SIZE: size} for size in (0, 100, 4096)),
            {SettingCodes.MAX_FRAME_SIZE: 30_000},
        ]
    ),
    max_size=4,
)


class Ours(Stream):
    """Keeps what it hears. As a server's, it sends all of that back."""

    def __init__(self, connection=None):
        super().__init__()
        self.connection, self.body, self.error = connection, b"", "open"

    def on_head(self, head):
        self.fields = {name: value for name, value in head.fields.items() if name != b"host"}

    def on_data(self, data):
        self.body += data
        return True

    def on_end(self, trailers):
        self.trailers = trailers
        if self.connection:
            self.connection.send(self, encode((*RESPONSE, *self.fields.items())), (self.body[:5], b""))
            self.connection.send(self, b"", (self.body[5:],), encode(tuple(trailers.items())))

    def on_close(self, error):
        self.error = error


class Theirs:
    """Sends and keeps whole messages through `h2`, as the windows allow."""

    def __init__(self, is_client, padding):
        self.h2 = h2.connection.H2Connection(h2.config.H2Configuration(is_client))
        self.h2.initiate_connection()
        self.padding, self.unsent, self.heard, self.ended = padding, {}, {}, []

    def send(self, number, start, fields, body, has_trailers):
        self.h2.send_headers(number, [*start, *fields.items()])
        self.unsent[number] = body, has_trailers

    def push(self):
        for number, (body, has_trailers) in list(self.unsent.items()):
            padded = 0 if self.padding is None else self.padding + 1
            while body and (room := min(1000, self.h2.local_flow_control_window(number) - padded)) > 0:
                self.h2.send_data(number, body[:room], pad_length=self.padding)
                body = body[room:]
            self.unsent[number] = body, has_trailers
            if not body and self.h2.local_flow_control_window(number) >= 0:
                del self.unsent[number]
                self.h2.send_headers(number, TRAILERS, True) if has_trailers else self.h2.end_stream(number)
        return self.h2.data_to_send()

    def receive(self, data):
        for event in self.h2.receive_data(data):
            assert not isinstance(event, h2.events.StreamReset | h2.events.ConnectionTerminated)
            if isinstance(event, h2.events.RequestReceived | h2.events.ResponseReceived):
                fields = {name: value for name, value in event.headers if not name.startswith(b":")}
                self.heard[event.stream_id] = [fields, b"", False]
            elif isinstance(event, h2.events.DataReceived):
                self.heard[event.stream_id][1] += event.data
                self.owed.append(event)
            elif isinstance(event, h2.events.TrailersReceived):
                self.heard[event.stream_id][2] = tuple(event.headers) == TRAILERS
            elif isinstance(event, h2.events.StreamEnded):
                self.ended.append(event.stream_id)


def converse(ours, theirs, cuts, changes, each_round):
    """Until both fall silent."""
    cuts, changes, theirs.owed = cycle(cuts), list(changes), []
    for turn in range(10_000):
        data = theirs.push()
        said = bool(data)
        while data:
            size = next(cuts) * (1 + len(data) // 500)
            ours.receive(memoryview(data[:size]))
            data = data[size:]
        ours.reset_flood_count()
        output = b"".join(ours.output)
        ours.output.clear()
        theirs.receive(output)
        if each_round() or changes or said or output:
            if changes and turn:
                theirs.h2.update_settings(changes.pop())
            while theirs.owed:
                event = theirs.owed.pop()
                if event.flow_controlled_length:
                    theirs.h2.increment_flow_control_window(event.flow_controlled_length)
                    if event.stream_id not in theirs.ended:
                        theirs.h2.increment_flow_control_window(event.flow_controlled_length, event.stream_id)
        else:
            return
    raise AssertionError("they never finished")


CONDITIONS = {
    "messages": MESSAGES,
    "cuts": st.lists(st.integers(1, 60), min_size=1, max_size=5),
    "changes": CHANGES,
    "window": st.sampled_from([24, 500, 2**20]),
    "padding": st.sampled_from([None, 0, 9]),
}


@settings(max_examples=25, derandomize=True, deadline=None)
@given(**CONDITIONS, tables=st.lists(st.sampled_from([0, 70, 4096]), min_size=5, max_size=5))
def test_a_server_echoes_whatever_h2_sends(messages, cuts, changes, window, padding, tables):
    ours = Connection(Settings(window=window, head_bytes=2**16), lambda: Ours(ours))
    theirs, unsent = Theirs(True, padding), list(enumerate(messages))

    def send_next():
        if unsent:
            place, message = unsent.pop(0)
            theirs.h2.encoder.header_table_size = tables[place]
            theirs.send(2 * place + 1, REQUEST, *message)
            return True
        return False

    converse(ours, theirs, cuts, changes, send_next)
    assert [tuple(theirs.heard[number]) for number in sorted(theirs.ended)] == messages
    assert (ours.streams, ours.backlog_bytes) == ({}, 0)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(**CONDITIONS)
def test_a_client_gets_back_whatever_it_sends_to_h2(messages, cuts, changes, window, padding):
    ours, theirs = Connection(Settings(window=window, head_bytes=2**16)), Theirs(False, padding)
    streams, answered = [], set()

    def take_turns():
        for number in (due := set(theirs.ended) - answered):
            theirs.send(number, RESPONSE, *theirs.heard[number])
            answered.add(number)
        if len(streams) == len(messages):
            return bool(due)
        fields, body, has_trailers = messages[len(streams)]
        streams.append(stream := Ours())
        ours.open(stream)
        ours.send(
            stream, encode((*REQUEST, *fields.items())), (body,), encode(TRAILERS) if has_trailers else b""
        )
        return True

    converse(ours, theirs, cuts, changes, take_turns)
    assert [(each.fields, each.body, bool(each.trailers)) for each in streams] == messages
    assert ({each.error for each in streams}, ours.streams) == ({None}, {})
