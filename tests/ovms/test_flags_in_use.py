"""Flags of `tensorgate ovms` whose effect shows only in a running server."""

import socket
from contextlib import contextmanager, suppress

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tensorgate.core.servable import Call
from tests.support import ir_models as ir
from tests.support import models
from tests.support.ovms import ovms
from tests.support.server import eventually, infer


def step(client, value, **sequence):
    return infer(client, "m", {"x": np.float32([value])}, **sequence).as_numpy("y").item()


def test_a_second_start_answers_from_the_compiled_model_cache(tmp_path):
    (tmp_path / "m/1").mkdir(parents=True)
    ir.save(tmp_path / "m/1", ir.add((1,), 5))
    cached = []
    for _ in range(2):
        words = "--model_name m --model_path m --cache_dir new/cache"
        with ovms(*words.split(), cwd=tmp_path) as server, server.client() as client:
            assert step(client, 1) == 6
        cached.append({file.name: file.stat().st_mtime_ns for file in tmp_path.glob("new/cache/*.blob")})
    assert len(cached[0]) == 1
    assert cached[1] == cached[0]


def test_the_cache_never_answers_for_other_weights_or_other_settings(tmp_path):
    (tmp_path / "m/1").mkdir(parents=True)
    for amount, mean in [(5, 1), (7, 1), (7, 3)]:
        ir.save(tmp_path / "m/1", ir.add((1,), amount))
        runner = ir.load(tmp_path / "m/1/model.xml", cache_dir=str(tmp_path / "cache"), mean=str(mean))
        assert runner.run({"x": np.float32([10])}, Call())["y"].item() == 10 - mean + amount


@contextmanager
def one_open_sequence(folder, *flags):
    """Yields a client of a server that has room for no other than sequence 7."""
    flags = ("--model_path", ir.save(folder, ir.horner()), "--stateful", "--max_sequence_number", 1, *flags)
    with ovms("--model_name", "m", *flags) as server, server.client("grpc-port") as client:
        assert step(client, 1, sequence_id=7, sequence_start=True) == 1
        yield client


def test_the_stateful_flags_limit_sequences(tmp_path):
    with one_open_sequence(tmp_path) as client:
        assert step(client, 1, sequence_id=7) == 3
        with pytest.raises(InferenceServerException, match="limit of 1 open"):
            step(client, 1, sequence_id=8, sequence_start=True)


def test_the_stateful_flags_expire_sequences(tmp_path):
    with one_open_sequence(tmp_path, "--sequence_cleaner_poll_wait_minutes", 0.001) as client:

        def started():
            with suppress(InferenceServerException):
                return step(client, 4, sequence_id=8, sequence_start=True)

        assert eventually(started) == 4
        with pytest.raises(InferenceServerException, match="NOT_FOUND"):
            step(client, 1, sequence_id=7)


def test_channel_arguments_reach_the_grpc_port(tmp_path):
    file = models.write(tmp_path / "model.onnx", models.add())
    arguments = (
        "--grpc_channel_arguments",
        "grpc.max_receive_message_length=1000, grpc.primary_user_agent=x",
    )
    with (
        ovms("--model_name", "m", "--model_path", file, *arguments) as server,
        server.client("grpc-port") as client,
    ):
        assert infer(client, "m", {"x": np.float32([[1]])}).as_numpy("y") == 2
        with pytest.raises(InferenceServerException, match="RESOURCE_EXHAUSTED"):
            infer(client, "m", {"x": np.zeros((1, 1000), np.float32)})


def test_both_ports_listen_on_ipv6(tmp_path):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this host has no IPv6 loopback address")
    file = models.write(tmp_path / "model.onnx", models.add())
    binds = ("--grpc_bind_address", "::1", "--rest_bind_address", "[::1]")
    with ovms("--model_name", "m", "--model_path", file, *binds) as server:
        assert server.address.startswith("[::1]:")
        assert server.grpc_address.startswith("[::1]:")
        assert server.http.post("/v1/models/m:predict", json={"inputs": [[1]]}).json() == {"outputs": [[2]]}
        with server.client("grpc-port") as client:
            assert infer(client, "m", {"x": np.float32([[1]])}).as_numpy("y") == 2
