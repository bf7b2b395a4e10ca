from hypothesis import given
from hypothesis import strategies as st

from tensorgate.backends.encoders.backlog import FREE_PADDING, PADDING_SHARE, Backlog

LENGTHS = st.lists(st.integers(1, 512) | st.integers(8, 20), min_size=1, max_size=30)


@given(st.lists(LENGTHS, max_size=12), st.sets(st.integers(0, 11)), st.integers(0, 2048))
def test_every_row_runs_once_in_a_batch_with_little_padding(requests, withdrawn, max_tokens):
    backlog, taken = Backlog(), []
    for number, lengths in enumerate(requests):
        backlog.add(number, lengths)
    for number in withdrawn:
        backlog.withdraw(number)
    while backlog:
        taken += (batch := backlog.take(max_tokens))
        lengths = [requests[number][place] for number, place in batch]
        padded = max(lengths) * len(lengths)
        assert len(batch) == 1 or padded <= max_tokens
        assert padded <= sum(lengths) * (1 + PADDING_SHARE) + FREE_PADDING
    kept = [number for number in range(len(requests)) if number not in withdrawn]
    assert sorted(taken) == [(number, place) for number in kept for place in range(len(requests[number]))]


def test_rows_of_about_one_length_share_a_batch_across_requests():
    backlog = Backlog()
    for name, lengths in {"a": [10, 300], "b": [290], "c": [12, 9]}.items():
        backlog.add(name, lengths)
    assert sorted(backlog.take(1024)) == [("a", 0), ("c", 0), ("c", 1)]
    assert sorted(backlog.take(1024)) == [("a", 1), ("b", 0)]


def test_a_large_request_does_not_hold_up_a_small_one():
    backlog = Backlog()
    backlog.add("large", [100] * 2000)
    backlog.add("small", [5])
    backlog.take(1024)
    assert backlog.take(1024) == [("small", 0)]
