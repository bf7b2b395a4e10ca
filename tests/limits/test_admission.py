"""A call that the memory cannot hold is refused, and large ones are read and written in pieces."""

import gzip
import json
import os
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

from tensorgate.core import footprint
from tensorgate.core.headroom import MIB, SLOT_BYTES, Headroom, headroom
from tensorgate.core.protos import wire
from tensorgate.core.servable import run_blocking
from tensorgate.core.tensors import BYTES, MAX_STRINGS, from_strings
from tensorgate.errors import Overloaded, TooLarge
from tensorgate.protocols import json_arrays, json_tensors
from tensorgate.protocols.compression import compress, decompress
from tensorgate.protocols.tfserving import grpc_codec, json_replies
from tensorgate.server.inbox import Budget, Inbox


@pytest.fixture
def container(monkeypatch):
    """A control group of 512 MiB. The function says how much of it is free."""

    def leave(free):
        monkeypatch.setattr(footprint, "available_bytes", lambda: free)
        monkeypatch.setattr(footprint, "total_bytes", lambda: 512 * MIB)
        headroom.__init__()

    yield leave
    headroom.__init__()


def test_only_what_could_fit_later_is_worth_a_retry(container):
    container(100 * MIB)
    headroom.take(70 * MIB)
    with pytest.raises(Overloaded, match=r"about 113 MiB, and 92 are free.*retry"):
        headroom.take(100 * MIB)
    with pytest.raises(TooLarge):
        headroom.take(600 * MIB)


def test_a_claim_holds_against_other_threads_until_it_ends(container):
    container(100 * MIB)
    with ThreadPoolExecutor(1) as other:
        with headroom.claim():
            headroom.take(60 * MIB)
            headroom.take(60 * MIB)  # by its next step, its own memory is in the system's count
            assert isinstance(other.submit(headroom.take, 60 * MIB).exception(), Overloaded)
        other.submit(headroom.take, 60 * MIB).result()


def test_workers_see_each_others_claims_and_a_dead_ones_ends(container, tmp_path):
    container(100 * MIB)
    first, second, successor = Headroom(), Headroom(), Headroom()
    with (tmp_path / "claims").open("w+b") as file:
        os.ftruncate(file.fileno(), 2 * SLOT_BYTES)
        first.share(file.fileno(), 0)
        second.share(file.fileno(), 1)
        with first.claim(60 * MIB):
            with pytest.raises(Overloaded):
                second.take(60 * MIB)
            successor.share(file.fileno(), 0)
            second.take(60 * MIB)


def test_a_body_that_cannot_fit_is_refused_at_its_first_bytes(container):
    container(100 * MIB)
    inbox = Inbox(Budget(2**31), lambda: None, 200 * MIB)
    inbox.feed(bytes(2**16))
    with pytest.raises(Overloaded, match="too little free memory"):
        run_blocking(inbox.read(2**30))


def test_json_is_admitted_by_what_it_holds_and_not_by_its_size(container):
    container(64 * MIB)
    numbers, lists = (
        b"[%b0]" % (item * (4 * MIB // len(item))) for item in (b"0.12345678901234566,", b"[],")
    )
    assert len(json_tensors.parse(numbers)) > 200_000
    with pytest.raises(Overloaded):
        json_tensors.parse(lists)


def test_protobuf_is_admitted_by_what_it_holds_too(container):
    container(64 * MIB)

    def parse(**values):
        request = grpc_codec.pb.PredictRequest(inputs={"x": values})
        return grpc_codec.parse_request(request.SerializeToString())[0].inputs["x"]

    assert len(parse(float_val=[1.0] * MIB).float_val) == MIB
    assert len(parse(dtype=7, string_val=[bytes(4096)] * 1024).string_val) == 1024
    with pytest.raises(Overloaded):
        parse(int64_val=[1] * 2 * MIB)
    assert wire.parsed_size(grpc_codec.TensorProto.DESCRIPTOR, b"\xff" * 10) == 10 * wire.MAX_GROWTH


@pytest.mark.parametrize("item", [b'"",', b'"\\n",', b'[""],'])
def test_too_many_strings_are_refused_before_any_is_made(item):
    body = b'{"inputs":[%b""]}' % (item * (MAX_STRINGS + 2**17))
    tracemalloc.start()
    try:
        with pytest.raises(TooLarge, match="the limit is 4194304"):
            json_tensors.parse(body)
        assert tracemalloc.get_traced_memory()[1] < MIB
    finally:
        tracemalloc.stop()


@settings(max_examples=20)
@given(
    st.lists(st.text(), min_size=1, max_size=5),
    st.sampled_from([None, ["a"], {"b64": "YQ=="}]),
    st.booleans(),
)
def test_a_long_list_of_strings_is_read_exactly(words, last, keep):
    words = [*words, "a\0b", "NaN"] * 400
    document = json_tensors.parse(json.dumps([*words, last or "a"]).encode(), keep)
    assert json_tensors.flat_array("x", document, BYTES).tolist() == [*map(str.encode, words), b"a"]


@given(array_shapes(min_dims=1, max_dims=4, min_side=0, max_side=5), st.integers(1, 60))
def test_an_array_in_pieces_is_the_same_json(shape, piece):
    numbers = np.arange(np.prod(shape)).reshape(shape)
    words = from_strings([b'"%d' % each for each in numbers.flat], shape)
    with pytest.MonkeyPatch.context() as patch:
        for name in ("_FEW_NUMBERS", "_PIECE_NUMBERS", "_PIECE_OBJECTS"):
            patch.setattr(json_arrays, name, piece)
        patch.setattr(json_replies, "_BLOCK_VALUES", piece)
        assert json.loads(json_arrays.dump_numbers(numbers)) == numbers.tolist()
        rows = json.loads(json_replies.encode_outputs({"n%s": numbers, "w": words}, in_rows=True))
    texts = np.char.add('"', numbers.astype(str)).tolist()
    assert rows["predictions"] == [{"n%s": n, "w": w} for n, w in zip(numbers.tolist(), texts, strict=True)]


def test_a_long_typed_output_is_one_list_to_protobuf():
    outputs = {"n": np.arange(-70_000, 70_000), "s": from_strings([b"a", b""] * 70_000, [140_000])}
    reply = grpc_codec.pb.PredictResponse.FromString(
        b"".join(grpc_codec.encode_outputs(outputs, False, False))
    )
    assert reply.outputs["n"].int64_val == outputs["n"].tolist()
    assert reply.outputs["s"].string_val == outputs["s"].tolist()


@pytest.mark.parametrize("size", [0, MIB, 3 * MIB + 1])
def test_compression_in_pieces_loses_nothing(size):
    for data in (bytes(size), np.random.default_rng(0).bytes(size)):
        assert gzip.decompress(packed := compress(data, b"gzip")) == data
        assert decompress(packed * 2, b"gzip", 2 * size) == data * 2
