"""With little memory to spare, each limit refuses in its own words, and the server goes on answering."""

import sys
from multiprocessing.shared_memory import SharedMemory

import numpy as np
import pytest

from fuzz import oversized
from fuzz.oversized import MIB, REQUESTS, Oversized
from tests.support.memory import capped
from tests.support.models import write
from tests.support.server import infer, serve

pytestmark = [
    pytest.mark.system,
    pytest.mark.skipif(sys.platform != "linux", reason="only Linux caps a running process's data"),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def server(folder):
    """The cap counts reserved memory too, and JSON parsers reserve for the worst case."""
    with serve(*oversized.arguments(folder), "--shared-memory") as running:
        with capped(running, 2048 * MIB):
            yield running
        assert "Traceback" not in running.output


def assert_answers(server):
    with server.client() as client:
        assert infer(client, "twice", {"x": np.float32([[1, 2]])}).as_numpy("y").tolist() == [[2, 4]]


@pytest.mark.parametrize("limit", REQUESTS)
def test_a_request_past_a_limit_is_refused(server, limit):
    REQUESTS[limit].send(server.address, REQUESTS[limit].body())
    assert_answers(server)


def test_a_refused_request_is_freed_at_once(server):
    """Each asks for over half of the room."""
    request = REQUESTS["JSON text"]
    for body in [request.body()] * 3:
        request.send(server.address, body)


@pytest.mark.parametrize("limit", ["message", "fields", "padded numbers"])
def test_the_port_for_grpc_alone_has_the_same_limits(server, limit):
    REQUESTS[limit].send(server.grpc_address, REQUESTS[limit].body())
    assert_answers(server)


def test_a_request_within_the_limits_but_not_the_memory_is_refused(server):
    request = Oversized(oversized.INFER, bytes, oversized.EXHAUSTED, "too little free memory")
    with capped(server, 256 * MIB):
        request.send(server.address, oversized.text_rows(MIB, 1000))
        assert_answers(server)


def test_a_region_of_shared_memory_past_the_limit_is_refused(server):
    memory = SharedMemory(create=True, size=8)
    try:
        place = {"key": memory.name, "byte_size": 8}
        replies = [
            server.http.post(f"/v2/systemsharedmemory/region/{number}/register", json=place)
            for number in range(513)
        ]
    finally:
        server.http.post("/v2/systemsharedmemory/unregister")
        memory.close()
        memory.unlink()
    assert [reply.status_code for reply in replies] == [200] * 512 + [429]
    assert "512 regions are registered, which is the limit" in replies[-1].text


def test_a_config_that_grows_past_the_limit_is_refused_unread(server, folder):
    with (huge := folder / "huge").open("wb") as file:
        file.truncate(2**33)  # sparse
    original = (config := folder / "config.json").read_bytes()
    huge.replace(config)
    try:
        server.wait_for(f"too large; the limit is {64 * 2**20} bytes")
        assert_answers(server)
    finally:
        write(config, original)
