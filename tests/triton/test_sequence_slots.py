"""The slots by themselves, and Python models that keep a sequence's state through mishaps."""

import random

import pytest

from tensorgate.core.scheduling.slots import SequenceSlots, Slot, in_rows
from tensorgate.core.servable import SequenceStep
from tensorgate.errors import Aborted, InvalidArgument
from tests.support.puppets import DECOUPLED, add_puppet, run, streaming, value
from tests.support.server import eventually, serve


def test_sequences_spread_over_the_instances_and_take_the_lowest_free_row():
    slots = SequenceSlots(2, 2, 60)
    entered = [slots.enter(SequenceStep(number, True, number == 2)) for number in range(1, 5)]
    assert [sequence.slot for sequence, _ in entered] == [Slot(0, 0), Slot(0, 1), Slot(1, 0), Slot(1, 1)]
    slots.leave(*entered[1])
    assert slots.enter(SequenceStep(5, True))[0].slot == Slot(0, 1)


def test_a_lost_step_ends_its_sequence_and_fails_those_behind_it():
    slots = SequenceSlots(1, 1, 60)
    first, second = slots.enter(SequenceStep(1, True)), slots.enter(SequenceStep(1))
    _, waiting = slots.enter(SequenceStep(2, True))
    slots.leave(*first, lost=True)
    assert isinstance(second[1].exception(0), Aborted)
    slots.leave(*second, lost=True)
    assert waiting.done()
    with pytest.raises(InvalidArgument, match="not open"):
        slots.enter(SequenceStep(1))


@pytest.mark.parametrize("seed", range(20))
def test_no_two_steps_run_in_one_slot_and_every_step_gets_its_turn(seed):
    chance, now, entered = random.Random(seed), [0.0], []
    slots = SequenceSlots(2, 2, 1000, lambda: now[0])

    def may_run():
        return [(sequence, turn) for sequence, turn in entered if turn.done() and not turn.exception()]

    def leave(step, lost):
        entered.remove(step)
        slots.leave(*step, lost or bool(step[1].exception(0)))

    for _ in range(400):
        now[0] += chance.choice([0, 0, 0, 300])
        step = SequenceStep(chance.randint(1, 9), chance.random() < 0.3, chance.random() < 0.3)
        if chance.random() < 0.5 and (step.start or slots.is_open(step.id)):
            entered.append(slots.enter(step))
        elif entered and chance.random() < 0.1:
            leave(chance.choice(entered), True)
        elif done := [each for each in entered if each[1].done()]:
            leave(chance.choice(done), False)
        held = [sequence.slot for sequence, _ in may_run()]
        assert None not in held
        assert len(set(held)) == len(held)
    for _ in range(len(entered) + 1):
        now[0] += 2000
        slots.is_open(0)
        for each in [each for each in entered if each[1].done()]:
            leave(each, False)
    slots.close()
    assert not entered


def test_steps_take_their_rows_and_one_row_keeps_its_order():
    steps = [(name, SequenceStep(1, slot=slot)) for name, slot in (("a", 2), ("b", 0), ("c", 2))]
    assert list(in_rows(steps)) == [["b", None, "a"], [None, None, "c"]]


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    root, idle = tmp_path_factory.mktemp("sequences"), "max_sequence_idle_microseconds: 60000000"
    add_puppet(root, "plain", f"sequence_batching {{ {idle} oldest {{ max_candidate_sequences: 2 }} }}")
    add_puppet(root, "decoupled", f"{DECOUPLED} sequence_batching {{ {idle} }}")
    add_puppet(root, "iterative", f"{DECOUPLED} sequence_batching {{ iterative_sequence: true }}")
    with serve(root) as server, server.client() as connected:
        yield connected


def test_a_restarted_model_does_not_go_on_with_sequences_that_it_has_forgotten(client):
    for each in (1, 2):
        assert value(client, "plain", "r.correlation_id()", sequence_id=each, sequence_start=True) == each
    assert run(client, "plain", "os._exit(1)", sequence_id=1)[0] == "UNAVAILABLE"
    eventually(lambda: client.is_model_ready("plain"))
    status, message = run(client, "plain", "out = [show(0)]", sequence_id=2)
    assert (status, "forgotten sequence 2" in message) == ("ABORTED", True)
    assert value(client, "plain", "r.flags()", sequence_id=2, sequence_start=True, sequence_end=True) == 3


def test_a_decoupled_model_may_answer_a_step_only_once_it_has_the_next(client):
    with streaming(client) as stream:
        stream.send("decoupled", "self.first = s", request_id="a", sequence_id=1, sequence_start=True)
        code = "self.first.send(show(1), LAST); s.send(show(2), LAST)"
        stream.send("decoupled", code, request_id="b", sequence_id=1, sequence_end=True)
        assert sorted(stream.rest()) == [("a", 1, True), ("b", 2, True)]


def test_a_request_to_an_iterative_model_is_a_sequence_of_its_own(client):
    code = """
if r.flags() & 1:
    s.send(show("first"))
    r.set_release_flags(pb.TRITONSERVER_REQUEST_RELEASE_RESCHEDULE)
else:
    s.send(show(r.correlation_id()), LAST)
"""
    with streaming(client) as stream:
        for name in "ab":
            stream.send("iterative", code, request_id=name)
        assert sorted(stream.rest(), key=lambda each: each[0]) == [
            ("a", "first", False), ("a", 2**30, True), ("b", "first", False), ("b", 2**30 + 1, True),
        ]  # fmt: skip
