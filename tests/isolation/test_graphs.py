import json
import os
import queue
import signal

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tests.support import models
from tests.support.server import PATIENCE_S, eventually, infer, serve, triton_inputs
from tests.support.workers import metric

GRAPH = """
input_stream: "OVMS_PY_TENSOR:x"
output_stream: "OVMS_PY_TENSOR:y"
node {
  name: "handler" calculator: "PythonExecutorCalculator" input_side_packet: "PYTHON_NODE_RESOURCES:py"
  input_stream: "X:x" output_stream: "Y:y"
  node_options { [type.googleapis.com/mediapipe.PythonExecutorCalculatorOptions] { handler_path: "h.py" } }
}
"""
HANDLER = """
import os, time
import numpy as np
from pyovms import Tensor

class OvmsPythonModel:
    def execute(self, inputs):
        x = np.array(inputs[0])
        if x[0] < 0:
            time.sleep(1000)
        return [Tensor("y", np.array([x[0] + 1, os.getpid()]))]
"""
WEB_HANDLER = """
from pyovms import Tensor

class OvmsPythonModel:
    def execute(self, inputs):
        return [Tensor("y", f"{inputs[0].path} {len(inputs[0].json['text'])}".encode())]
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("graphs")
    models.write(root / "g/graph.pbtxt", GRAPH)
    models.write(root / "g/h.py", HANDLER)
    web = GRAPH.replace("OVMS_PY_TENSOR:x", "HTTP_REQUEST_PAYLOAD:x")
    models.write(root / "web/graph.pbtxt", web.replace("OVMS_PY_TENSOR:y", "HTTP_RESPONSE_PAYLOAD:y"))
    models.write(root / "web/h.py", WEB_HANDLER)
    entries = [{"name": "g"}, {"name": "web"}, {"name": "stuck", "base_path": "g", "hang_seconds": 2}]
    listed = [{"config": entry | {"isolation": "process"}} for entry in entries]
    config = {"model_config_list": listed, "monitoring": {"metrics": {"enable": True}}}
    with serve(models.write(root / "config.json", json.dumps(config))) as server:
        yield server


def test_an_isolated_graph_answers_with_its_timestamp(server):
    with server.client() as client:
        result = infer(client, "g", {"x": np.int64([1])}, parameters={"OVMS_MP_TIMESTAMP": 42})
    value, pid = result.as_numpy("y")
    assert value == 2
    assert pid != server.process.pid
    assert result.get_response().parameters["OVMS_MP_TIMESTAMP"].int64_param == 42


def test_a_session_crosses_over_with_its_refusals(server):
    answers = queue.SimpleQueue()
    with server.client() as client:
        client.start_stream(lambda result, error: answers.put(error or result.as_numpy("y")[0]))
        for number in range(50):
            client.async_stream_infer("g", triton_inputs(client, {"z" if number == 5 else "x": [number]}))
        received = [answers.get(timeout=PATIENCE_S) for _ in range(50)]
        client.stop_stream()
    [refusal] = [item for item in received if isinstance(item, Exception)]
    assert "'z'" in str(refusal)
    assert [item for item in received if item is not refusal] == [n + 1 for n in range(50) if n != 5]


def test_a_stuck_handler_counts_as_a_hang(server):
    with server.client() as client, pytest.raises(InferenceServerException, match="over 2 s on one run"):
        infer(client, "stuck", {"x": np.int64([-1])}, client_timeout=30)


@pytest.mark.parametrize(("stream", "body"), [(False, "/v3/any 100000"), (True, "data: /v3/any 100000\n\n")])
def test_an_http_request_crosses_over(server, stream, body):
    reply = server.http.post("/v3/any", json={"model": "web", "stream": stream, "text": "a" * 100_000})
    assert reply.text.startswith(body)


def test_runs_that_die_with_their_process_stop_counting_as_open(server):
    answers = queue.SimpleQueue()
    with server.client() as client:
        client.start_stream(lambda result, error: answers.put(error or result.as_numpy("y")[1]))
        client.async_stream_infer("g", triton_inputs(client, {"x": [1]}))
        pid = answers.get(timeout=PATIENCE_S)
        eventually(lambda: metric(server.http, "ovms_current_graphs", "g") == 1)
        os.kill(pid, signal.SIGKILL)
        eventually(lambda: metric(server.http, "ovms_current_graphs", "g") == 0)
