"""System shared memory through tritonclient, with clients that get it wrong or pull it away."""

import os
import secrets
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto
from tritonclient.utils import InferenceServerException, serialize_byte_tensor, shared_memory

from tests.support import models
from tests.support.server import serve

X = np.float32([[1, 2, 3, 4]])
INVALID = r"\[(400|StatusCode.INVALID_ARGUMENT)\].*"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shared")
    models.write(folder / "add.onnx", models.add())
    models.write(folder / "text.onnx", models.identity(TensorProto.STRING))
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with serve(folder, "--shared-memory") as running:
        yield running
    assert "internal error" not in running.output


@pytest.fixture
def file():
    """64 bytes of shared memory, which begin with X."""
    file = Path("/dev/shm", f"tensorgate-test-{secrets.token_hex(6)}")
    file.write_bytes(X.tobytes().ljust(64, b"\xff"))
    yield file
    file.unlink(missing_ok=True)


@pytest.fixture
def region(client, file):
    client.register_system_shared_memory("r", f"/{file.name}", 64)
    yield
    client.unregister_system_shared_memory()


def call(client, source=("r", 16, 0), target=("r", 16, 32), model="add", shape=X.shape, datatype="FP32"):
    """`source` and `target` are a region's name, a size and an offset. With no target, the reply has `y`."""
    module = sys.modules[type(client).__module__.rpartition(".")[0]]
    x, y = module.InferInput("x", list(shape), datatype), module.InferRequestedOutput("y")
    x.set_shared_memory(*source)
    if target:
        y.set_shared_memory(*target)
    return client.infer(model, [x], outputs=[y])


def test_tritonclients_own_regions_carry_tensors_both_ways(client):
    key = f"/tensorgate-test-{secrets.token_hex(6)}"
    handle = shared_memory.create_shared_memory_region("r", key, 64)
    try:
        shared_memory.set_shared_memory_region(handle, [X])
        client.register_system_shared_memory("r", key, 64)
        assert key in str(client.get_system_shared_memory_status("r"))
        call(client)
        assert shared_memory.get_contents_as_numpy(handle, np.float32, [4], 32).tolist() == [2, 3, 4, 5]
    finally:
        client.unregister_system_shared_memory("r")
        shared_memory.destroy_shared_memory_region(handle)
    with pytest.raises(InferenceServerException, match=f"{INVALID}not registered"):
        call(client)


def test_offsets_add_up_and_nothing_else_is_written(client, file, region):
    client.register_system_shared_memory("late", file.name, 30, offset=33)
    call(client, target=("late", 20, 5))
    assert file.read_bytes() == X.tobytes().ljust(38, b"\xff") + (X + 1).tobytes() + b"\xff" * 10


def test_strings_pass_too(client, file, region):
    data = serialize_byte_tensor(np.array([b"ab", b""], object)).item()
    file.write_bytes(data.ljust(64, b"\0"))
    call(client, ("r", len(data), 0), ("r", 32, 32), "text", [2], "BYTES")
    assert file.read_bytes()[32:].startswith(data)


def test_a_tensor_cannot_reach_outside_its_region(client, file, region):
    client.register_system_shared_memory("half", file.name, 32)
    before = file.read_bytes()
    places = [
        ("half", 16, 17),
        ("r", 16, -16),
        ("r", -16, 0),
        ("r", 16, 2**63 - 1),
        ("r", 12, 0),
        ("no", 16, 0),
    ]
    for place in places:
        for side in ("source", "target"):
            with pytest.raises(InferenceServerException, match=INVALID):
                call(client, **{side: place})
    assert file.read_bytes() == before


def test_a_region_must_lie_within_a_file_of_shared_memory(client, file, tmp_path):
    outside = models.write(tmp_path / "outside", bytes(64))
    link = file.with_suffix(".link")
    link.symlink_to(outside)
    attempts = [(file.name, 65, 0), (file.name, 1, 64), (file.name, 2**63 - 1, 2**63 - 1)]
    attempts += [(key, 1, 0) for key in (f"{file.name}.absent", f"../..{outside}", link.name, "/", "")]
    try:
        for key, size, offset in attempts:
            with pytest.raises(InferenceServerException, match=INVALID):
                client.register_system_shared_memory("r", key, size, offset)
    finally:
        link.unlink()
    assert file.name not in str(client.get_system_shared_memory_status())


def test_a_name_is_registered_once(client, file, region):
    with pytest.raises(InferenceServerException, match="already registered"):
        client.register_system_shared_memory("r", file.name, 8)
    call(client)


def test_a_region_that_shrank_is_an_error_and_does_not_grow_back(client, file, region):
    for size in (40, 8, 0):  # first the output no longer fits, then the input
        os.truncate(file, size)
        with pytest.raises(InferenceServerException, match=f"{INVALID}has shrunk"):
            call(client)
        assert file.stat().st_size == size
    file.write_bytes(X.tobytes() * 4)
    assert call(client, target=None).as_numpy("y").tolist() == [[2, 3, 4, 5]]


def test_an_unlinked_region_works_until_it_is_unregistered(server, client, file, region):
    def held():
        for descriptor in Path(f"/proc/{server.process.pid}/fd").iterdir():
            with suppress(FileNotFoundError):  # a poll had it open for a moment
                if file.name in str(descriptor.readlink()):
                    return True
        return False

    with file.open("rb") as mine:
        file.unlink()
        file.write_bytes(bytes(64))  # another file takes the key
        call(client)
        assert mine.read()[32:48] == (X + 1).tobytes()
    assert file.read_bytes() == bytes(64)
    assert held()
    client.unregister_system_shared_memory("r")
    assert not held()


def test_shared_memory_is_off_unless_asked_for(folder, file):
    with serve(folder / "add.onnx") as server:
        assert "system_shared_memory" not in server.http.get("/v2").json()["extensions"]
        for transport in ("http", "grpc", "grpc-port"):
            with server.client(transport) as client:
                with pytest.raises(InferenceServerException, match="--shared-memory"):
                    client.register_system_shared_memory("r", file.name, 64)
                with pytest.raises(InferenceServerException, match="--shared-memory"):
                    call(client)
