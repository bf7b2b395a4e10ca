"""The scheduler's rules, on random graphs, with nodes finishing in random orders."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorgate.errors import FailedPrecondition, Overloaded
from tensorgate.graphs import flow as rules
from tensorgate.graphs.flow import Flow, QueueLayout
from tensorgate.graphs.wiring import Node, wire

INPUTS = ("a", "b")


def make(nodes, outputs, limit=100, keeps_time=(), inputs=INPUTS):
    wiring = wire(dict.fromkeys(inputs, ""), dict.fromkeys(outputs, ""), nodes, limit)
    keeping = {index for index, node in enumerate(wiring.nodes) if node.name in keeps_time}
    return Flow(QueueLayout(wiring, keeping)), wiring.nodes


def node(name, *inputs, **more):
    return Node(name, inputs={stream: stream for stream in inputs}, outputs={"": name}, **more)


@st.composite
def graphs(draw):
    """Nodes, the timestamps at which each emits nothing, and the client's messages."""
    names, nodes, drops = list(INPUTS), [], {}
    for number in range(draw(st.integers(1, 6))):
        inputs = draw(st.lists(st.sampled_from(names), min_size=1, max_size=3, unique=True))
        nodes.append(node(f"n{number}", *inputs))
        drops[f"n{number}"] = draw(st.sets(st.integers(0, 9), max_size=5))
        names.append(f"n{number}")
    times = {name: sorted(draw(st.sets(st.integers(0, 9)))) for name in INPUTS}
    order = draw(st.permutations([name for name in INPUTS for _ in times[name]]))
    clocks = {name: iter(times[name]) for name in INPUTS}
    return nodes, drops, [(name, next(clocks[name])) for name in order]


def expected(nodes, drops, messages):
    """Each stream's packets, worked out one whole stream at a time."""
    packets = {name: {at: (name, at) for to, at in messages if to == name} for name in INPUTS}
    for each in nodes:
        times = sorted({at for stream in each.inputs for at in packets[stream]} - drops[each.name])
        packets[each.name] = {
            at: {s: packets[s][at] for s in each.inputs if at in packets[s]} for at in times
        }
    return packets


def drive(flow, nodes, process, messages, random):
    """Takes any step that is allowed, until none is. Returns each output stream's packets."""
    running, seen, messages, closed = [], {}, list(messages), False
    while True:
        while firing := flow.next():
            assert firing.node not in [other.node for other in running]
            running.append(firing)
        steps = ["finish"] * bool(running) + ["read"] * bool(flow.outputs)
        steps += ["feed"] * (bool(messages) and flow.has_room) + ["close"] * (not messages and not closed)
        if not steps:
            assert flow.done, "deadlock"
            return seen
        assert not (flow.done and running)
        match random.choice(steps):
            case "finish":
                firing = running.pop(random.randrange(len(running)))
                for stream, at, value in process(nodes[firing.node], firing):
                    flow.send(stream, at, value)
                flow.finish(firing.node)
            case "read":
                stream, at, value = flow.take()
                seen.setdefault(stream, []).append((at, value))
            case "feed":
                name, at = messages.pop(0)
                flow.feed({name: (name, at)}, at)
            case "close":
                flow.close_inputs()
                closed = True


@settings(max_examples=300)
@given(graphs(), st.sampled_from([1, 2, None]), st.randoms(use_true_random=False), st.data())
def test_answers_depend_on_no_order_of_work_and_no_queue_size(graph, limit, random, data):
    nodes, drops, messages = graph
    names = [each.name for each in nodes]
    public = data.draw(st.sets(st.sampled_from([*names, "a"]), min_size=1))
    flow, ordered = make(
        data.draw(st.permutations(nodes)), public, limit, data.draw(st.sets(st.sampled_from(names)))
    )

    def process(each, firing):
        return [] if firing.timestamp in drops[each.name] else [(each.name, firing.timestamp, firing.inputs)]

    packets = expected(nodes, drops, messages)
    assert drive(flow, ordered, process, messages, random) == {
        name: list(packets[name].items()) for name in public if packets[name]
    }


@given(st.lists(st.integers(0, 5), max_size=4), st.sampled_from([1, 3]), st.randoms(use_true_random=False))
def test_loops_in_a_row_run_one_input_at_a_time_to_the_end(lengths, limit, random):
    def looping(name, source):
        ports = {"IN": source, "BACK": f"{name}_back"}, {"": name, "BACK": f"{name}_back"}
        return Node(name, "", *ports, back_edges=frozenset(["BACK"]), sync_sets=(("BACK",),))

    # The join holds the last of the first loop's packets until that loop is known to be over.
    flow, nodes = make(
        [looping("two", "join"), node("join", "one", "b"), looping("one", "a")], ["two"], limit
    )
    clock = iter(range(100, 10**6))

    def process(each, firing):
        if each.name == "join":
            return [("join", firing.timestamp, firing.inputs["one"])]
        value = firing.inputs.get("IN")
        value, left = firing.inputs.get("BACK") or (value, lengths[value[1]] if each.name == "one" else 2)
        at = next(clock)
        return [(each.name, at, value), (f"{each.name}_back", at, (value, left - 1))] if left else []

    seen = drive(flow, nodes, process, [("a", at) for at in range(len(lengths))], random)
    assert [value[1] for _, value in seen.get("two", [])] == [
        n for n, size in enumerate(lengths) for _ in range(2 * size)
    ]


def fire(flow):
    """Every firing that is possible now, with nodes that emit nothing."""
    fired = []
    while firing := flow.next():
        fired.append((firing.timestamp, firing.inputs))
        flow.finish(firing.node)
    return fired


@pytest.mark.parametrize(
    ("handler", "fired"),
    [
        ({}, []),
        ({"immediate": True}, [(1, {"b": 0}), (2, {"a": 0})]),
        ({"sync_sets": (("a",),)}, [(2, {"a": 0})]),
        ({"sync_sets": (("a", "b"),)}, [(1, {"b": 0})]),
    ],
)
def test_each_handler_waits_for_what_it_should(handler, fired):
    flow, _ = make([node("n", "a", "b", "c", **handler)], ["n"], inputs="abc")
    flow.feed({"a": 0}, 2)
    flow.feed({"b": 0}, 1)
    assert fire(flow) == fired


@pytest.mark.parametrize(("keeps_time", "firings"), [((), 1), (["quiet"], 2)])
def test_a_join_waits_for_a_quiet_node_unless_that_keeps_time(keeps_time, firings):
    flow, _ = make([node("quiet", "a"), node("join", "a", "quiet")], ["join"], keeps_time=keeps_time)
    flow.feed({"a": 0}, 1)
    assert len(fire(flow)) == firings


@given(st.integers(1, 5), st.integers(1, 4))
def test_a_client_that_does_not_read_fills_each_queue_and_no_more(length, limit):
    names = ["a", *(f"n{number}" for number in range(length))]
    flow, nodes = make([node(name, names[at]) for at, name in enumerate(names[1:])], names[-1:], limit)
    fed = 0
    while flow.has_room:
        flow.feed({"a": 0}, fed := fed + 1)
        while firing := flow.next():
            flow.send(nodes[firing.node].name, firing.timestamp, 0)
            flow.finish(firing.node)
    assert fed == len(flow.outputs) == limit


def test_large_packets_fill_a_queue_sooner():
    flow, _ = make([], ["a"])
    flow.feed({"a": np.broadcast_to(np.uint8(0), rules.FULL_BYTES)}, 1)
    assert not flow.has_room
    flow.take()
    assert flow.has_room


def test_a_queue_that_can_never_drain_grows_only_so_far(monkeypatch):
    monkeypatch.setattr(rules, "MAX_PACKETS", 50)
    flow, _ = make([node("join", "a", "b")], ["join"], limit=2)
    for at in range(50):
        assert flow.has_room
        flow.feed({"a": 0}, at)
        assert not flow.next()
    with pytest.raises(Overloaded, match="same timestamp"):
        flow.feed({"a": 0}, 50)


def test_a_message_with_one_stale_input_sends_nothing():
    flow, _ = make([], ["a", "b"])
    flow.feed({"b": 0}, 5)
    with pytest.raises(FailedPrecondition):
        flow.feed({"a": 0, "b": 0}, 5)
    assert len(flow.outputs) == 1
