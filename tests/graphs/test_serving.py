"""Graphs through a real server: unary calls, gRPC streams and plain HTTP."""

import itertools
import json
import re
import socket
import struct
import time

import grpc
import numpy as np
import psutil
import pytest
from tritonclient.utils import InferenceServerException

from tests.support import models
from tests.support.graphs import (
    TIMESTAMP,
    Stream,
    handler,
    packet,
    python_graph,
    python_node,
    request,
    streams,
    stub,
)
from tests.support.models import write
from tests.support.ports import reserved_port
from tests.support.server import Server, eventually, infer, serve

CALLS_A_MODEL = """
input_stream: "x" output_stream: "OVTENSOR:y"
node {
  calculator: "OpenVINOInferenceCalculator" input_side_packet: "SESSION:session"
  input_stream: "IN:x" output_stream: "OUT:y"
  options { [mediapipe.OpenVINOInferenceCalculatorOptions.ext] {
    tag_to_input_tensor_names { key: "IN" value: "x" } tag_to_output_tensor_names { key: "OUT" value: "y" }
  } }
}
node {
  calculator: "OpenVINOModelServerSessionCalculator" output_side_packet: "SESSION:session"
  node_options { [type.googleapis.com/mediapipe.OpenVINOModelServerSessionCalculatorOptions] {
    servable_name: "%s" servable_version: "1"
  } }
}
"""
CONVERTERS = """
node { calculator: "PyTensorOvTensorConverterCalculator"
       input_stream: "OVMS_PY_TENSOR:doubled" output_stream: "OVTENSOR:x" }
node { calculator: "PyTensorOvTensorConverterCalculator"
       input_stream: "OVTENSOR:y" output_stream: "OVMS_PY_TENSOR:z"
       node_options { [type.googleapis.com/mediapipe.PyTensorOvTensorConverterCalculatorOptions] {
         tag_to_output_tensor_names { key: "OVMS_PY_TENSOR" value: "renamed" } } } }
"""
PASS = 'node { calculator: "PassThroughCalculator" input_stream: "x" output_stream: "%s" }\n'
HANDLERS = {
    "double": "return [Tensor('y', np.array(inputs[0]) * 2)]",
    "echo": "[x] = inputs\nreturn [Tensor('y', x, x.shape, x.datatype)]",
    "silent": "return []",
    "fragile": """
        if np.array(inputs[0]).item() == 1: raise KeyError('a secret')
        if np.array(inputs[0]).item() == 2: sys.exit(3)
        return [Tensor('y', inputs[0])]""",
    "count": """
        reused = np.zeros(1, np.int64)
        for reused[0] in range(np.array(inputs[0]).item()):
            yield [Tensor('y', reused)]""",
    "relabel": """
        reused = np.zeros(1, np.int64)
        for reused[0] in range(np.array(inputs[0]).item()):
            yield [Tensor('y', Tensor('inner', reused))]""",
    "busy": """
        try:
            note(f'began {bytes(inputs[0])!r}')
            while True:
                yield []
        finally:
            note(f'left {bytes(inputs[0])!r}')""",
    "endless": """
        try:
            for n in range(10**9):
                yield [Tensor('y', b'x' * 100_000)]
        finally:
            note(f'closed {bytes(inputs[0])!r} after {n}')""",
    "web": """
        [x] = inputs
        sent = x.json or {key: value.decode() for key, value in (x.form or {}).items()}
        seen = dict(sent, path=x.path, size=x.size, key='authorization' in x.headers)
        return [Tensor('y', __import__('json').dumps(seen).encode())]""",
    "talk": """
        for word in inputs[0].json['words']:
            if word == 'fail': raise RuntimeError
            yield [Tensor('y', word.encode())]""",
}
GATED = """
if bytes(inputs[0]) == b'open' or b'open' in bytes(inputs[0]):
    self.gate.set()
    return
self.gate.clear()
yield [Tensor('y', b'1')]
self.gate.wait()
yield [Tensor('y', b'2')]
"""
SPELLER = """
from collections.abc import Iterator
def spell(word: str) -> Iterator[str]:
    for letter in word:
        if letter == "!":
            raise RuntimeError
        yield letter
"""


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("graphs")
    for name, execute in HANDLERS.items():
        python_graph(root / name, execute)
    python_graph(root / "gated", GATED, more="gate = threading.Event()")
    python_graph(
        root / "join",
        "names = ' '.join(t.name for t in inputs).encode()\n"
        "return [Tensor('y', np.concatenate(inputs)), Tensor('names', names)]",
        inputs=("a", "b"),
        outputs=("y", "names"),
    )
    write(root / "plus/1/graph.pbtxt", CALLS_A_MODEL % "inner")
    write(root / "plus/1/inner/1/model.onnx", models.add(shape=["n"]))
    write(root / "plus/1/subconfig.json", '{"model_config_list": [{"config": {"name": "inner"}}]}')
    write(root / "latest/graph.pbtxt", CALLS_A_MODEL.replace('"1"', '"0"') % "inner")
    write(root / "twice/graph.pbtxt", streams("x", "yz") + PASS % "y" + PASS % "z")
    write(root / "orphan/graph.pbtxt", CALLS_A_MODEL % "absent")
    write(root / "nested/graph.pbtxt", CALLS_A_MODEL % "double")
    write(root / "itself/graph.pbtxt", CALLS_A_MODEL % "itself")
    nodes = (CALLS_A_MODEL % "inner").split("\n", 2)[2] + CONVERTERS + python_node(["a"], ["doubled"])
    write(root / "mixed/graph.pbtxt", streams(["a"], ["z"]) + nodes)
    write(root / "mixed/model.py", handler("return [Tensor('doubled', np.array(inputs[0]) * 2)]"))
    meet = handler("sys.barrier.wait(60)\nreturn [Tensor(self.out, inputs[0])]", MEETING)
    write(root / "parallel/model.py", meet)
    write(root / "parallel/graph.pbtxt", streams("x", "yz") + python_node("x", "y") + python_node("x", "z"))
    write(root / "spell/model.py", SPELLER)
    return root


MEETING = """
def initialize(self, kwargs):
    self.out = kwargs['output_names'][0]
    sys.barrier = threading.Barrier(2)
"""


@pytest.fixture(scope="module")
def server(root):
    with serve(root) as running:
        yield running


@pytest.fixture(params=["address", "grpc_address"])
def service(request, server):
    """With its probe, gRPC may widen its window to any size, and buffer what the server should hold back."""
    with stub(getattr(server, request.param), ("grpc.http2.bdp_probe", 0)) as connected:
        yield connected


def events(response):
    text = response.read().decode()
    assert response.headers["content-type"] == "text/event-stream"
    assert text.endswith("\n\n")
    return [re.sub(r"(?m)^data: ", "", event) for event in text.split("\n\n")[:-1]]


def test_a_python_node_answers_with_the_type_that_it_computed(client):
    result = infer(client, "double", {"x": np.array([[1, 2**40]])}, request_id="7")
    np.testing.assert_array_equal(result.as_numpy("y"), np.array([[2, 2**41]]), strict=True)


def test_a_reply_carries_the_whole_timestamp(server):
    tensor = {"name": "x", "datatype": "FP32", "shape": [1], "data": [1.5]}
    body = {"id": "7", "inputs": [tensor], "parameters": {TIMESTAMP: 2**60}}
    assert server.http.post("/v2/models/double/versions/9/infer", json=body).json() == {
        "model_name": "double",
        "model_version": "1",
        "id": "7",
        "outputs": [{"name": "y", "datatype": "FP32", "shape": [1], "data": [3.0]}],
        "parameters": {TIMESTAMP: 2**60},
    }


def test_metadata_names_the_streams(server):
    metadata = server.http.get("/v2/models/join").json()
    assert metadata["outputs"] == [{"name": n, "datatype": "INVALID", "shape": []} for n in ("names", "y")]


@pytest.mark.parametrize(
    "sent",
    [("my_type", [2, 9], b"abc"), ("BYTES", [5], b"hello"), ("BYTES", [1], struct.pack("<I", 2) + b"hi")],
)
def test_custom_and_raw_bytes_pass_untouched(service, sent):
    reply = service.ModelInfer(request("echo", x=sent))
    assert (reply.outputs[0].datatype, reply.outputs[0].shape, reply.raw_output_contents[0]) == sent


def test_a_custom_datatype_needs_binary_data_over_rest(server):
    tensor = {"name": "x", "datatype": "my_type", "shape": [9], "parameters": {"binary_data_size": 3}}

    def post(binary):
        head = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": binary}}).encode()
        headers = {"Inference-Header-Content-Length": str(len(head))}
        return server.http.post("/v2/models/echo/infer", content=head + b"abc", headers=headers)

    assert re.search(rb'"datatype":"my_type","shape":\[9\].*abc$', post(True).content)
    assert "binary_data" in post(False).json()["error"]


def test_strings_survive_a_node(client):
    words = np.array([[b"a", "é".encode()]], object)
    assert infer(client, "echo", {"x": words}).as_numpy("y").tolist() == words.tolist()


@pytest.mark.parametrize(("graph", "y"), [("plus", [2, 3]), ("nested", [2, 4])])
def test_a_graph_calls_any_servable(client, graph, y):
    assert infer(client, graph, {"x": np.float32([1, 2])}).as_numpy("y").tolist() == y


def test_python_nodes_and_a_model_meet_through_converters(client):
    assert infer(client, "mixed", {"a": np.float32([1, 2])}).as_numpy("renamed").tolist() == [3, 5]


def test_independent_nodes_run_at_the_same_time(service):
    assert [output.name for output in service.ModelInfer(request("parallel", x=[1])).outputs] == ["y", "z"]


@pytest.mark.parametrize(
    ("message", "code", "says"),
    [
        (request("join", a=[1]), "INVALID_ARGUMENT", "'b' is missing"),
        (request("double", x=[1], z=[1]), "INVALID_ARGUMENT", "no input 'z'"),
        (request("double", x=("FP32", [2], b"abc")), "INVALID_ARGUMENT", "3 bytes"),
        (request("double", 2**63 - 1, x=[1]), "INVALID_ARGUMENT", TIMESTAMP),
        (request("plus", x=("my_type", [1], b"a")), "INVALID_ARGUMENT", "standard datatype"),
        (request("plus", x=[1]), "INVALID_ARGUMENT", "expected FP32"),
        (request("silent", x=[1]), "INVALID_ARGUMENT", "without producing ['y']"),
        (request("orphan", x=[1]), "FAILED_PRECONDITION", "'absent'"),
        (request("itself", x=[1]), "INVALID_ARGUMENT", "is there a cycle"),
    ],
)
def test_a_bad_call_is_told_why(service, message, code, says):
    with pytest.raises(grpc.RpcError) as caught:
        service.ModelInfer(message)
    assert caught.value.code().name == code
    assert says in caught.value.details()


@pytest.mark.parametrize(("x", "logged"), [(1, "KeyError: 'a secret'"), (2, "SystemExit: 3")])
def test_a_handlers_exception_is_logged_and_fails_only_its_request(server, client, x, logged):
    seen = len(server.lines)
    with pytest.raises(InferenceServerException, match="node 'y_node' failed") as caught:
        infer(client, "fragile", {"x": [x]})
    assert "secret" not in str(caught.value)
    server.wait_for(str(caught.value).split()[-1], seen)
    server.wait_for(logged, seen)
    assert infer(client, "fragile", {"x": [0]}).as_numpy("y").tolist() == [0]


def test_a_stream_keeps_order_under_load(service):
    replies = service.ModelStreamInfer(request("double", x=[n]) for n in range(500))
    _, stamps, values = zip(*map(packet, replies), strict=True)
    assert values == tuple([2 * n] for n in range(500))
    assert all(a < b for a, b in itertools.pairwise(stamps))


def test_inputs_sent_apart_meet_by_timestamp(service):
    with Stream(service) as stream:
        stream.send(request("join", 1, a=[1]))
        stream.send(request("join", 2, a=[2]))
        stream.send(request("join", 1, b=[10]))
        assert packet(next(stream)) == ("y", 1, [1, 10])
        assert [packet(reply) for reply in stream.rest()] == [
            ("names", 1, list(b"a b")),
            ("y", 2, [2]),
            ("names", 2, list(b"a")),
        ]


def test_a_bad_message_gets_an_error_and_the_stream_goes_on(service):
    with Stream(service) as stream:
        stream.send(request("double", 5, x=[1]))
        assert packet(next(stream)) == ("y", 5, [2])
        for message, says in [
            (request("double", 5, x=[1]), "timestamps must rise"),
            (request("double", 6, x=[1], z=[1]), "no input 'z'"),
            (request("echo", 6, x=[1]), "belongs to graph 'double'"),
            (request("double", 6, x=("FP32", [1], b"")), "0 bytes"),
        ]:
            stream.send(message)
            assert says in next(stream).error_message
        stream.send(request("double", 6, x=[2]))
        assert [packet(reply) for reply in stream.rest()] == [("y", 6, [4])]


def test_a_nodes_failure_ends_the_stream_at_once(service):
    with Stream(service) as stream:
        stream.send(request("fragile", 1, x=[0]))
        stream.send(request("fragile", 2, x=[1]))
        assert packet(next(stream)) == ("y", 1, [0])
        with pytest.raises(grpc.RpcError, match="y_node") as caught:
            next(stream)
        assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_generators_finish_one_by_one_after_half_close(service):
    replies = service.ModelStreamInfer(iter([request("count", 10, x=[300]), request("count", 11, x=[2])]))
    assert list(map(packet, replies)) == [("y", 10 + at, [n]) for at, n in enumerate([*range(300), 0, 1])]


def test_a_unary_call_gets_a_generators_first_item(client):
    assert infer(client, "count", {"x": [500]}).as_numpy("y").tolist() == [0]


def test_an_item_is_sent_as_soon_as_it_is_yielded(server, service):
    with Stream(service) as stream:
        stream.send(request("gated", 0, x=[0]))
        assert packet(next(stream)) == ("y", 0, list(b"1"))
        server.http.post("/v3/gated", content=b"open")
        assert packet(next(stream)) == ("y", 1, list(b"2"))


def test_an_event_is_sent_as_soon_as_it_is_yielded(server):
    with server.http.stream("POST", "/v3/any", json={"model": "gated", "stream": True}) as response:
        lines = filter(None, response.iter_lines())
        assert next(lines) == "data: 1"
        server.http.post("/v3/gated", content=b"open")
        assert list(lines) == ["data: 2"]


def wait_until_still(server):
    """Until its event loop has used little CPU for a moment. The threads that poll its files never rest."""

    def seconds():
        [main] = (each for each in psutil.Process(pid).threads() if each.id == pid)
        return main.user_time + main.system_time

    def is_still():
        before = seconds()
        time.sleep(0.3)
        return seconds() - before < 0.025

    pid = server.process.pid
    eventually(is_still)


def items_made(server, seen):
    return int(server.wait_for("closed ", seen).split()[-1])


def test_a_client_that_stops_reading_stops_the_generator_and_leaving_closes_it(server, service):
    seen = len(server.lines)
    with Stream(service) as stream:
        stream.send(request("endless", x=[0]))
        next(stream)
        wait_until_still(server)
    assert items_made(server, seen) < 1000


def test_so_does_an_http_client(server):
    seen = len(server.lines)
    with server.http.stream("POST", "/v1/any", json={"model": "endless", "stream": True}) as response:
        lines = response.iter_lines()
        next(lines)
        wait_until_still(server)
    assert items_made(server, seen) < 1000


def test_a_client_that_stops_reading_is_held_back_from_sending(server, service):
    sent = 0

    def flood():
        nonlocal sent
        for sent in range(10_000):  # noqa: B007
            yield request("echo", x=np.zeros(100_000, np.uint8))

    replies = service.ModelStreamInfer(flood())
    next(replies)
    wait_until_still(server)
    replies.cancel()
    assert sent < 2000


def test_http_requests_reach_a_python_node_without_the_key(server):
    body = json.dumps({"model": "web", "n": 1}).encode()
    headers = {"Content-Type": "application/json; charset=utf-8", "Authorization": "Bearer x"}
    reply = server.http.post("/v1/my/task", content=body, headers=headers)
    assert reply.json() == {"model": "web", "n": 1, "path": "/v1/my/task", "size": len(body), "key": False}
    reply = server.http.post("/v3/up", data={"model": "web"}, files={"file": ("a.txt", b"a\r\nb")})
    assert reply.json()["file"] == "a\r\nb"
    assert server.http.post("/v3/web", content=b"abc").json()["size"] == 3


def test_events_keep_their_lines_and_may_come_framed(server):
    words = ["a\n\nb", "data: [DONE]\n\n"]
    reply = server.http.post("/v3/any", json={"model": "talk", "stream": True, "words": words})
    assert events(reply) == ["a\n\nb", "[DONE]"]


def test_a_failure_before_or_during_events_can_be_parsed(server):
    before, during = (
        server.http.post("/v3/any", json={"model": "talk", "stream": True, "words": words})
        for words in (["fail"], ["a", "fail"])
    )
    assert before.status_code == 400
    assert "y_node" in before.json()["error"]
    first, last = events(during)
    assert first == "a"
    assert "y_node" in json.loads(last)["error"]


@pytest.mark.parametrize(
    ("kind", "body", "status", "says"),
    [
        ("application/json", "{", 400, "not valid JSON"),
        ("application/json", "[]", 400, "JSON object"),
        ("application/json", '{"model": 1}', 400, "'model' is 1"),
        ("application/json", '{"model": "web", "stream": 1}', 400, "'stream' is 1"),
        ("application/json", '{"model": "nope"}', 404, "'nope'"),
        ("application/json", '{"model": "inner"}', 404, "call it at /v2/models/inner/infer"),
        ("application/json", "{}", 400, "names no graph"),
        ("multipart/form-data", "x", 400, "multipart"),
        ("multipart/form-data; boundary=b", "x", 400, "multipart"),
        ("multipart/form-data; boundary=b", "--b\r\n", 400, "cut short"),
    ],
)
def test_a_bad_envelope_is_told_why(server, kind, body, status, says):
    reply = server.http.post("/v3/", content=body, headers={"Content-Type": kind})
    assert (reply.status_code, says in reply.json()["error"]) == (status, True), reply.text


def test_a_streaming_model_gives_many_responses_and_a_final_flag(service):
    def asking(word, final):
        message = request("spell", word=("BYTES", [1], struct.pack("<I", len(word)) + word))
        message.id = word.decode()
        message.parameters["triton_enable_empty_final_response"].bool_param = final
        return message

    replies = service.ModelStreamInfer(iter([asking(b"ab", True), asking(b"c!", True), asking(b"d", False)]))
    assert [
        (
            reply.infer_response.id,
            b"".join(reply.infer_response.raw_output_contents)[4:],
            reply.infer_response.parameters["triton_final_response"].bool_param,
            bool(reply.error_message),
        )
        for reply in replies
    ] == [
        ("ab", b"a", False, False),
        ("ab", b"b", False, False),
        ("ab", b"", True, False),
        ("c!", b"c", False, False),
        ("c!", b"", True, True),
        ("d", b"d", False, False),
    ]


def test_a_streaming_model_is_read_as_events(server):
    [output] = (each["name"] for each in server.http.get("/v2/models/spell").json()["outputs"])
    reply = server.http.post("/v2/models/spell/generate_stream", json={"word": "hé"})
    assert [json.loads(event)[output] for event in events(reply)] == ["h", "é"]
    assert server.http.post("/v2/models/spell/generate_stream", json={"other": 1}).status_code == 400


def test_generate_stream_reads_arrays(server):
    [event] = events(server.http.post("/v2/models/inner/generate_stream", json={"x": [1] * 5000}))
    assert json.loads(event)["y"] == [2] * 5000
    reply = server.http.post("/v2/models/inner/generate_stream", json={"x": [[1], [2, 3], []]})
    assert "differ in length" in reply.json()["error"]


def test_infer_stream_gives_each_packet_of_a_graph(server):
    body = {"inputs": [{"name": "x", "datatype": "INT64", "shape": [1], "data": [3]}]}
    reply = server.http.post("/v2/models/count/infer_stream", json=body)
    assert [json.loads(event)["outputs"][0]["data"] for event in events(reply)] == [[0], [1], [2]]


def test_an_edited_handler_reloads_while_a_stream_finishes_on_the_old_one(server, root, tmp_path):
    def version(number):
        finalize = f"def finalize(self): note('finalized {number}')"
        return handler(f"return [Tensor('y', np.array([{number}]))]", finalize)

    write(tmp_path / "edited/model.py", version(1))
    write(tmp_path / "edited/graph.pbtxt", streams("x", "y") + python_node())
    (tmp_path / "edited").rename(root / "edited")  # a model.py by itself would load as a Python model
    server.wait_for("'edited' version 1 loaded")
    with stub(server.address) as service, Stream(service) as stream:
        stream.send(request("edited", 1, x=[0]))
        assert packet(next(stream)) == ("y", 1, [1])
        seen = len(server.lines)
        write(root / "edited/model.py", version(2))
        server.wait_for("'edited' version 1 loaded", seen)
        assert service.ModelInfer(request("edited", x=[0])).raw_output_contents[0][0] == 2
        stream.send(request("edited", 2, x=[0]))
        assert "finalized" not in server.output
        assert [packet(reply) for reply in stream.rest()] == [("y", 2, [1])]
    server.wait_for("finalized 1")


def test_a_users_graph_answers_on_openais_paths_too(server):
    reply = server.http.post("/v3/chat/completions", json={"model": "web"})
    assert reply.json()["path"] == "/v3/chat/completions"


def test_servable_version_0_is_the_default_version(service):
    x = np.float32([1])
    latest, first = (service.ModelInfer(request(graph, x=x)) for graph in ("latest", "plus"))
    assert latest.raw_output_contents == first.raw_output_contents


def test_outputs_whose_tensors_share_a_name_all_arrive(server):
    result = infer(server.client(), "twice", {"x": [7]})
    assert [result.as_numpy(name).tolist() for name in "yz"] == [[7], [7]]


def test_a_tensor_made_of_a_tensor_is_safe_from_a_reused_buffer(service):
    with Stream(service) as stream:
        stream.send(request("relabel", x=[300]))
        assert [packet(reply)[2] for reply in stream.rest()] == [[n] for n in range(300)]


def test_the_first_messages_timeout_does_not_expire_the_stream(service):
    first = request("plus", 1, x=np.float32([1]))
    first.parameters["timeout"].int64_param = 1
    with Stream(service) as stream:
        stream.send(first)
        stream.send(request("plus", 2, x=np.float32([1])))
        assert [packet(reply)[1] for reply in stream.rest()] == [1, 2]


def test_leaving_a_unary_call_closes_its_generator(server, service):
    seen = len(server.lines)
    pending = service.ModelInfer.future(request("busy", x=("UINT8", [5], b"unary")))
    server.wait_for("began b'unary'", seen)
    pending.cancel()
    server.wait_for("left b'unary'", seen)


def test_so_does_leaving_a_plain_post(server):
    host, port = server.address.split(":")
    with socket.create_connection((host, int(port))) as connection:
        connection.sendall(b"POST /v3/busy HTTP/1.1\r\nHost: h\r\nContent-Length: 4\r\n\r\npost")
        server.wait_for("began b'post'")
    server.wait_for("left b'post'")


def test_ovms_flags_serve_a_graph_with_its_subconfig(root):
    flags = ("--model_name", "g", "--model_path", root / "plus", "--port", reserved_port())
    with Server("ovms", *flags, "--grpc_bind_address", "127.0.0.1") as ovms:
        client = ovms.client("grpc-port")
        through, direct = (infer(client, name, {"x": np.float32([1, 2])}) for name in ("g", "inner"))
        assert through.as_numpy("y").tolist() == direct.as_numpy("y").tolist() != [1, 2]
