"""One repository with configs, ensembles and sequences, on the real Triton and on ours."""

import json
import queue
import shutil
from contextlib import ExitStack
from functools import partial

import httpx
import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tests.support import models
from tests.support.hub_models import FIRST_PULL_S
from tests.support.puppets import tensors_of
from tests.support.repositories import control, ensemble, tensor
from tests.support.server import PATIENCE_S, eventually, infer, triton_inputs
from tests.support.triton import stand_in, triton

pytestmark = [pytest.mark.system, pytest.mark.timeout(FIRST_PULL_S)]

HEAD = """
import json, os, time
import numpy as np
import triton_python_backend_utils as pb

def get(request, name):
    found = pb.get_input_tensor_by_name(request, name)
    return None if found is None else found.as_numpy()

def give(**arrays):
    return pb.InferenceResponse([pb.Tensor(name, array) for name, array in arrays.items()])

def text(*values):
    return np.array([[repr(values)]], object)

class TritonPythonModel:
    def initialize(self, args):
        self.sums, self.calls = {}, 0

    def execute(self, requests):
        return [self.answer(row, request) for row, request in enumerate(requests)]
"""
SHOW = """
    def answer(self, row, r):
        self.calls += 1
        x, extra = get(r, "x"), get(r, "extra")
        asked = json.loads(r.parameters())
        time.sleep(asked.get("sleep_ms", 0) / 1000)
        open(asked.get("touch", os.devnull), "w").close()
        while not os.path.exists(asked.get("wait_for", os.devnull)):
            time.sleep(0.01)
        seen = x.shape, extra is None, r.request_id(), r.correlation_id(), asked.get("p")
        return give(y=x + 1, ytext=text(*seen), ycalls=np.int32([[self.calls]]))
"""
BY_ROW = """
    def answer(self, row, r):
        controls = [get(r, name) for name in ("START", "END", "READY", "CORRID")]
        controls = [each for each in controls if each is not None]
        start, _, ready = (each.item() for each in controls[:3])
        if ready:
            if get(r, "x").item() < 0:
                return pb.InferenceResponse(error=pb.TritonError("negative"))
            key = KEY
            self.sums[key] = get(r, "x") + (0 if start else self.sums[key])
            seen = [(each.dtype.name, each.tolist()) for each in controls]
            return give(y=self.sums[key], ytext=text(r.flags(), seen))
        return give(y=get(r, "x"))
"""
REPEAT = """
    def execute(self, requests):
        for request in requests:
            sender, x = request.get_response_sender(), get(request, "x")
            if x.flat[0] == 13:
                sender.send(pb.InferenceResponse(error=pb.TritonError("unlucky", pb.TritonError.UNAVAILABLE)))
            for number in range(int(x.flat[0])):
                sender.send(give(y=x * 10 + number))
            sender.send(flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""
WHOLE = """
    def answer(self, row, r):
        return give(y=get(r, "x") * 2)
"""
PYTHON = 'backend: "python" '
X, Y = tensor("input", "x", "INT32", [-1]), tensor("output", "y", "INT32", [-1])
EXTRA = tensor("input", "extra", "FP32", [1], "optional: true")
TEXT, CALLS = tensor("output", "ytext", "STRING", [1]), tensor("output", "ycalls", "INT32", [1])
FLAGS = (
    control("START", "fp32_false_true: [0, 1]")
    + control("END", "int32_false_true: [3, 4]")
    + control("READY", "bool_false_true: [false, true]")
)
QUEUE = """dynamic_batching { priority_levels: 3 default_priority_level: 2
  default_queue_policy { default_timeout_microseconds: 60000000 allow_timeout_override: true
    max_queue_size: 2 }
  priority_queue_policy { key: 1 value { timeout_action: DELAY
    default_timeout_microseconds: 60000000 allow_timeout_override: true } } }"""
REPOSITORY = {
    "show": (SHOW, f"{PYTHON} max_batch_size: 4 {X} {EXTRA} {Y} {TEXT} {CALLS}"),
    "shaped": (
        SHOW,
        f"""{PYTHON} max_batch_size: 2 {TEXT} {CALLS} version_policy {{ all {{}} }}
        {tensor("input", "x", "INT32", [2, 1, 2], "format: FORMAT_NHWC reshape { shape: [4] }")}
        {tensor("output", "y", "INT32", [2, 2], "reshape { shape: [4] }")}
        dynamic_batching {{}} metric_tags {{ key: "a" value: "b" }}
        model_warmup {{ name: "w" batch_size: 2 count: 3
          inputs {{ key: "x" value {{ data_type: TYPE_INT32 dims: [2, 1, 2] zero_data: true }} }} }}""",
    ),
    "queued": (SHOW, f"{PYTHON} max_batch_size: 1 {X} {Y} {TEXT} {CALLS} {QUEUE}"),
    "whole": (WHOLE, f"{PYTHON} {X} {Y}"),
    "repeat": (REPEAT, f"{PYTHON} max_batch_size: 4 {X} {Y} model_transaction_policy {{ decoupled: true }}"),
    "direct": (
        BY_ROW.replace("KEY", "row"),
        f"""{PYTHON} max_batch_size: 2 {X} {Y} {TEXT} instance_group {{ count: 2 kind: KIND_CPU }}
        sequence_batching {{ max_sequence_idle_microseconds: 60000000 {FLAGS}
          direct {{ minimum_slot_utilization: 0.3 }} {control("CORRID", "data_type: TYPE_UINT64")} }}""",
    ),
    "oldest": (
        BY_ROW.replace("KEY", "r.correlation_id()"),
        f"""{PYTHON} max_batch_size: 2 {X} {Y} {TEXT}
        sequence_batching {{ max_sequence_idle_microseconds: 60000000 {FLAGS}
          oldest {{ max_candidate_sequences: 3 }} }}""",
    ),
    "mixed": (
        None,
        ensemble(
            f"max_batch_size: 2 {X} {EXTRA} {Y} {TEXT}",
            "whole x=x y=a",
            "show x=a extra=extra y=y ytext=ytext",
        ),
    ),
    "nested": (None, ensemble(f"{X} {Y}", "mixed x=x y=a", "mixed x=a y=y")),
    "streamed": (
        None,
        ensemble(f"max_batch_size: 2 {X} {Y}", "show x=x y=a", "repeat x=a y=b", "show x=b y=y"),
    ),
    "session": (None, ensemble(f"max_batch_size: 1 {X} {Y}", "show x=x y=a", "direct x=a y=y")),
}


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    """For each transport, Triton's client and ours. Likewise their HTTP addresses."""
    theirs, ours = tmp_path_factory.mktemp("triton"), tmp_path_factory.mktemp("tensorgate") / "models"
    for name, (code, config) in REPOSITORY.items():
        models.write(ours / name / "config.pbtxt", config)
        if code:
            models.write(ours / name / "1/model.py", HEAD + code)
    shutil.copytree(ours / "whole/1", ours / "whole/03")
    shutil.copytree(ours, theirs / "models")
    with triton(theirs) as clients, stand_in(ours) as server, ExitStack() as own:
        pairs = {kind: (client, own.enter_context(server.client(kind))) for kind, client in clients.items()}
        yield pairs | {"address": (clients["http"].address, server.address)}


def same(clients, ask):
    """What both servers answer. Failures are alike if their gRPC codes are."""

    def outcome(client):
        try:
            return ask(client)
        except InferenceServerException as error:
            return error.status() if "StatusCode" in error.status() else "refused"

    theirs, ours = map(outcome, clients)
    assert ours == theirs
    return ours


def reply(client, model, x, extra=None, **options):
    inputs = {"x": np.int32(x)} | ({"extra": np.float32(extra)} if extra else {})
    result = infer(client, model, inputs, **options)
    response = result.get_response()
    listed = (response if isinstance(response, dict) else result.get_response(True)).get("parameters", {})
    return {name: value for name, (_, value) in tensors_of(result).items()} | {"parameters": listed}


def streamed(client, requests, count):
    """The values of `y`, or None for a response without it, by request."""
    arrived, found = queue.SimpleQueue(), {}
    client.start_stream(lambda result, error: arrived.put(error or result))
    try:
        for model, x, options in requests:
            client.async_stream_infer(model, triton_inputs(client, {"x": np.int32(x)}), **options)
        for result in (arrived.get(timeout=PATIENCE_S) for _ in range(count)):
            y = result.as_numpy("y")
            found.setdefault(result.get_response().id, []).append(None if y is None else y.tolist())
    finally:
        client.stop_stream(cancel_requests=True)
    return found


@pytest.fixture(params=["http", "grpc"])
def clients(request, servers):
    return servers[request.param]


@pytest.mark.parametrize("model", REPOSITORY)
def test_configs_and_metadata(servers, model):
    def config(client):
        document = client.get_model_config(model)
        document.get("ensemble_scheduling", {}).pop("max_inflight_requests", None)  # a later Triton's
        return document

    same(servers["http"], config)
    same(servers["http"], lambda client: client.get_model_metadata(model))
    same(servers["grpc"], lambda client: client.get_model_config(model, as_json=True))
    same(servers["grpc"], lambda client: client.get_model_metadata(model, as_json=True))


@pytest.mark.parametrize(
    ("model", "x", "options"),
    [
        ("shaped", [[[[1, 2]], [[3, 4]]]], {}),
        ("shaped", [[1, 2, 3, 4]], {}),
        ("show", [[1]] * 5, {}),
        ("show", [[1], [2]], {"extra": [[1]]}),
        ("show", [[1, 2]], {"extra": [[1]], "sequence_id": 7}),
        ("show", [[1]], {"timeout": 1, "parameters": {"sleep_ms": 20}}),
        ("mixed", [[1, 2]], {"request_id": "r", "sequence_id": "s", "parameters": {"p": 1}}),
        ("mixed", [[1]], {"extra": [[1]]}),
        ("mixed", [[1], [2]], {}),
        ("nested", [1, 2], {}),
        ("streamed", [[1]], {}),
        ("direct", [[1]], {}),
        ("direct", [[1]], {"sequence_id": 99}),
        ("direct", [[1], [2]], {"sequence_id": 99, "sequence_start": True}),
    ],
)
def test_single_requests(clients, model, x, options):
    same(clients, lambda client: reply(client, model, x, **options))


def post(address, path, **options):
    return httpx.post(f"http://{address}/v2/models/{path}", timeout=PATIENCE_S, trust_env=False, **options)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("show/generate", {"x": [1, 2], "id": "seven", "p": "beside the inputs"}),
        ("show/generate", {"x": 1, "parameters": {"p": 3, "extra": 1.5}}),
        ("shaped/generate", {"x": [1, 2, 3, 4, 5, 6, 7, 8]}),
        ("mixed/generate", {"x": [1, 2], "p": True}),
        ("repeat/generate", {"x": [1, 5], "id": "one"}),
        ("repeat/generate_stream", {"x": [2, 5], "id": "two"}),
    ],
)
def test_generate(servers, path, body):
    def documents(address):
        lines = post(address, path, json=body).raise_for_status().text.splitlines()
        return [json.loads(line.removeprefix("data:")) for line in lines if line]

    assert "y" in same(servers["address"], documents)[0]


@pytest.mark.parametrize(
    ("model", "count", "status"), [("whole", 3, 200), ("nested", 2, 200), ("shaped", 3, 400)]
)
def test_a_body_that_is_only_the_input(servers, model, count, status):
    def parts(address):
        length, body = "Inference-Header-Content-Length", np.arange(count, dtype=np.int32).tobytes()
        answer = post(address, f"{model}/infer", content=body, headers={length: "0"})
        assert answer.status_code == status
        end = int(answer.headers.get(length, 0))
        return end and (json.loads(answer.content[:end]), answer.content[end:])

    same(servers["address"], parts)


@pytest.mark.parametrize(("model", "name"), [("direct", int), ("oldest", str), ("session", int)])
def test_interleaved_sequences_with_a_restart_and_a_failure(clients, model, name):
    steps = [(1, 1, "start"), (2, 10, "start"), (3, 100, "start"), (1, 2, ""), (3, 200, ""), (3, -5, "")]
    steps += [
        (2, 20, "start"),
        (1, 3, "end"),
        (3, 300, "end"),
        (1, 4, ""),
        (2, 30, "end"),
        (4, 5, "start end"),
    ]
    for sequence, x, flags in steps:
        options = {"sequence_start": "start" in flags, "sequence_end": "end" in flags}
        options["sequence_id"] = name(sequence)
        same(clients, lambda client, x=x, options=options: reply(client, model, [[x]], **options))


@pytest.mark.parametrize(("model", "name"), [("direct", int), ("oldest", str), ("session", int)])
def test_more_sequences_than_slots_on_one_stream(servers, model, name):
    def step(sequence, number):
        options = {"sequence_id": name(sequence), "sequence_start": number == 1, "sequence_end": number == 4}
        return model, [[sequence * number]], options | {"request_id": str(sequence)}

    requests = [step(sequence, number) for number in range(1, 5) for sequence in range(11, 21)]
    found = same(servers["grpc"], lambda client: streamed(client, requests, len(requests)))
    assert found["12"][-1] == [[124 if model == "session" else 120]]


def test_an_ensemble_goes_on_for_each_response_of_a_decoupled_step(servers):
    last = {"enable_empty_final_response": True}
    requests = [
        ("streamed", [[2]], {"request_id": "three"}),
        ("streamed", [[-1]], {"request_id": "none", **last}),
    ]
    found = same(servers["grpc"], lambda client: streamed(client, requests, 4))
    assert found == {"three": [[[31]], [[32]], [[33]]], "none": [None]}


@pytest.mark.parametrize(
    ("model", "x", "code"),
    [
        ("absent", [[1]], "NOT_FOUND"),
        ("show", [[[1]]], "INVALID_ARGUMENT"),
        ("repeat", [[13]], "UNAVAILABLE"),
    ],
)
def test_a_header_makes_the_first_failure_the_streams_status(servers, model, x, code):
    """Only ours is asked, since Triton crashes when a model sends to a stream that has ended this way."""
    (_, client), arrived = servers["grpc"], queue.SimpleQueue()
    client.start_stream(lambda result, error: arrived.put(error), headers={"triton_grpc_error": "true"})
    try:
        client.async_stream_infer("show", triton_inputs(client, {"x": np.int32([[1]])}))
        assert arrived.get(timeout=PATIENCE_S) is None
        client.async_stream_infer(model, triton_inputs(client, {"x": np.int32(x)}))
        assert arrived.get(timeout=PATIENCE_S).status() == f"StatusCode.{code}"
    finally:
        client.stop_stream(cancel_requests=True)


def test_a_version_folder_with_a_leading_zero_is_passed_over(clients):
    assert same(clients, lambda client: client.is_model_ready("whole", "1"))
    assert not same(clients, lambda client: client.is_model_ready("whole", "3"))


def test_priorities_timeouts_and_a_full_queue(servers, tmp_path_factory):
    """While one request holds the model, the others arrive in the order of their stream."""
    waiting = {
        "low": {"priority": 3},
        "lower": {"priority": 3},
        "default": {"priority": 9},
        "delayed": {"priority": 1, "timeout": 1000},
        "high": {"priority": 1},
    }

    def refusal(client, **options):
        with pytest.raises(InferenceServerException) as caught:
            reply(client, "queued", [[1]], **options)
        return caught.value.status()

    def outcomes(client):
        held, queued, gate = map(tmp_path_factory.mktemp("queue").joinpath, ("held", "queued", "gate"))
        arrived = queue.SimpleQueue()
        send = partial(client.async_stream_infer, inputs=triton_inputs(client, {"x": np.int32([[1]])}))
        client.start_stream(lambda result, error: arrived.put(error or result))
        try:
            send("queued", request_id="holder", parameters={"touch": str(held), "wait_for": str(gate)})
            eventually(held.exists)
            for name, options in waiting.items():
                send("queued", request_id=name, **options)
            send("show", parameters={"touch": str(queued)})
            eventually(queued.exists)
            # By the time that the second has expired, so has the timeout of "delayed".
            failed = refusal(client, priority=3), refusal(client, priority=2, timeout=2000)
        finally:
            gate.touch()
            client.stop_stream()
        results = [arrived.get_nowait() for _ in range(len(waiting) + 2)]
        calls = {each.get_response().id: each.as_numpy("ycalls").item() for each in results}
        return failed, sorted(["holder", *waiting], key=calls.get)

    failed, order = same(servers["grpc"], outcomes)
    assert failed == ("StatusCode.UNAVAILABLE",) * 2
    assert order == ["holder", "high", "delayed", "default", "low", "lower"]
