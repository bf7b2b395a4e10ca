"""A request that makes the CPU itself trap: -2^63 / -1 does not fit in 64 bits."""

import platform
import signal

import httpx
import pytest

from tests.support.models import write
from tests.support.pipelines import onnx_text
from tests.support.server import PATIENCE_S, eventually, serve

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="other CPUs wrap the quotient")


@pytest.fixture
def model(tmp_path):
    text = "(int64[1] a, int64[1] b) => (int64[1] y) { y = Div(a, b) }"
    return write(tmp_path / "divide.onnx", onnx_text(text))


def divide(server, a, b):
    inputs = [
        {"name": k, "datatype": "INT64", "shape": [1], "data": [v]} for k, v in {"a": a, "b": b}.items()
    ]
    return server.http.post("/v2/models/divide/infer", json={"inputs": inputs})


def test_it_ends_a_server_that_runs_the_model_itself_as_the_docs_warn(model):
    with serve(model) as server:
        with pytest.raises(httpx.TransportError):
            divide(server, -(2**63), -1)
        assert server.process.wait(PATIENCE_S) == -signal.SIGFPE


def test_isolation_turns_it_into_one_refused_request(model):
    with serve(model, "--isolation", "process") as server:
        assert divide(server, -(2**63), -1).status_code == 503
        eventually(lambda: server.http.get("/v2/health/ready").status_code == 200)
        assert divide(server, 6, -1).json()["outputs"][0]["data"] == [-6]
