"""What a Triton Python model can rely on here, beyond what the real Triton is asked beside it."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support import models
from tests.support.environments import transformers_python
from tests.support.hub_models import FIRST_PULL_S
from tests.support.puppets import DECOUPLED, PUPPET, add_puppet, run, streaming, value
from tests.support.server import eventually, infer, serve

ITERATIVE = """
max_batch_size: 0
sequence_batching {
  iterative_sequence: true
  control_input { name: "start" control { kind: CONTROL_SEQUENCE_START int32_false_true: [0, 1] } }
}
"""
EAGER = (
    PUPPET
    + """
    def is_ready(self):
        return not self.gate.is_set()

    def finalize(self):
        pb.Logger.log_warn("finalized")

EARLY = view(bls("late", "out = [show(NAME)]").exec())
"""
)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    add_puppet(folder, "early", code=EAGER)
    add_puppet(folder, "late")
    add_puppet(folder, "many", DECOUPLED)
    models.write(folder / "onnx/1/model.onnx", models.add())
    return folder


@pytest.fixture(scope="module")
def server(repository):
    with serve(repository) as server:
        yield server


@pytest.fixture
def client(server):
    with server.client() as client:
        yield client


def test_a_model_may_call_one_that_is_yet_to_load(client):
    assert value(client, "early", "EARLY") == ["late"]


def test_response_parameters_reach_a_client_and_a_calling_model(server, client):
    parameters = {"text": "é", "count": 3, "on": True, "ratio": 0.5}
    code = f"out = [show(0, parameters={parameters})]"
    with server.client("http") as http:
        assert (
            infer(http, "late", {"code": np.array([code], object)}).get_response()["parameters"] == parameters
        )
    assert value(client, "early", f"json.loads(bls('late', {code!r}).exec().parameters())") == parameters
    assert "expected a string key" in run(client, "late", "out = [show(0, parameters={'a': []})]")[1]


def test_only_a_message_written_for_the_client_reaches_it(server, client):
    assert (
        "TritonModelException: for you" in run(client, "late", "raise pb.TritonModelException('for you')")[1]
    )
    for code in ("raise KeyError('a secret')", "raise SystemExit('a secret')"):
        status, message = run(client, "late", code)
        assert status == "INTERNAL"
        assert "secret" not in message
        server.wait_for(message.split()[-1])
    server.wait_for(r"line 1: KeyError: 'a secret'")


@pytest.mark.parametrize("code", ["out = None", "out = [None]"])
def test_a_request_that_is_dropped_fails_at_once(server, client, code):
    assert run(client, "late", code)[0] == "INTERNAL"
    server.wait_for("dropped a request before its final response")


def test_dlpack_shares_memory_both_ways_and_carries_bfloat16(client):
    before = """
import ml_dtypes
x = np.float32([1, 2]); view = np.from_dlpack(pb.Tensor("x", x)); x += 1
half = pb.Tensor.from_dlpack("y", pb.Tensor("x", x.astype(ml_dtypes.bfloat16)).to_dlpack())
"""
    seen = "view.tolist(), half.triton_dtype(), half.as_numpy().astype('f').tolist()"
    assert value(client, "late", seen, before) == ([2, 3], 14, [2, 3])
    assert "takes an unused DLPack capsule" in run(client, "late", "pb.Tensor.from_dlpack('x', [1])")[1]


def test_a_tensor_from_a_capsule_may_be_written_to(client):
    before = "x = np.float32([[1, 2]]); pb.Tensor.from_dlpack('y', x.T.__dlpack__()).as_numpy()[1] += 5"
    assert value(client, "late", "x.tolist()", before) == [[1, 7]]


def test_a_model_has_its_process_as_a_program_would(server, client):
    before = """
import argparse, logging, signal
logging.basicConfig(level=logging.INFO, format="mine: %(message)s"); logging.info("hello")
caught = []; signal.signal(signal.SIGALRM, lambda *_: caught.append(1)); signal.raise_signal(signal.SIGALRM)
"""
    assert value(client, "late", "vars(argparse.ArgumentParser().parse_args()), caught", before) == ({}, [1])
    server.wait_for("mine: hello")


def test_a_model_calls_one_of_another_backend(client):
    before = "x = pb.Tensor('x', np.float32([[1, 2]])); more = dict(inputs=[x], correlation_id=7, flags=1)"
    reply = "pb.InferenceRequest(model_name='onnx', requested_output_names=[], **more).exec()"
    assert value(client, "late", f"{reply}.output_tensors()[0].as_numpy().tolist()", before) == [[2, 3]]


def test_a_circle_of_calls_is_refused_rather_than_left_waiting(client):
    back = "out = [show(bls('early', '').exec().error().message())]"
    assert "would wait for ever" in value(client, "early", f"view(bls('late', {back!r}).exec())")[0]
    assert "would wait for ever" in value(client, "late", "bls('late', '').exec().error().message()")


def test_of_two_models_that_call_each_other_at_once_one_is_refused(server, tmp_path):
    def ask(own, other):
        meet = (
            f"open('{tmp_path}/{own}', 'w').close()\n"
            f"while not os.path.exists('{tmp_path}/{other}'): time.sleep(0.001)"
        )
        with server.client() as client:
            return value(client, own, f"bls({other!r}, 'out = [give()]').exec().has_error()", meet)

    with ThreadPoolExecutor() as pool:
        assert sorted(pool.map(ask, ("early", "late"), ("late", "early"))) == [False, True]


def test_endless_recursion_meets_the_depth_limit(client):
    code = """
def again(s=s, code=r.inputs()[0].as_numpy()[0]):
    s.send(next(bls("many", code).exec(decoupled=True)), LAST)
threading.Thread(target=again).start()
"""
    with streaming(client) as stream:
        stream.send("many", code)
        assert stream.rest() == ["models have called each other 32 deep, which is the limit"]


def test_a_model_sees_that_its_client_has_left(server, client):
    code = """
pb.Logger.log_warn("waiting")
while not r.is_cancelled():
    time.sleep(0.001)
pb.Logger.log_error("left")
"""
    for model in ("late", "many"):
        with streaming(client) as stream:
            stream.send(model, code)
            server.wait_for(f"model '{model}': waiting")
        server.wait_for(f"model '{model}': left")


def test_a_stream_from_another_model_can_be_cancelled_and_read_again(server, client):
    code = """
s.send(show(1))
while not s.is_cancelled():
    time.sleep(0.001)
pb.Logger.log("cancelled by BLS", pb.Logger.ERROR)
"""
    before = f"responses = bls('many', {code!r}).exec(decoupled=True); responses.cancel()"
    assert value(client, "late", "[view(x) for _ in 'ab' for x in responses]", before) == [[1], 7] * 2
    server.wait_for("cancelled by BLS")


def test_a_sender_waits_for_a_reader_that_is_far_behind(client):
    code = """
def flood(s=s):
    for self.sent in range(150):
        s.send(give(numbers=np.full(2**18, self.sent, 'f')))
    s.send(flags=LAST)
threading.Thread(target=flood).start()
"""
    before = f"""
responses = bls('many', {code!r}).exec(decoupled=True)
counts = [-2, -1]
while counts[-1] != counts[-2] or counts[-1] < 64:
    time.sleep(0.05)
    counts += view(next(bls('many', 's.send(show(self.sent), LAST)').exec(decoupled=True)))
"""
    seen = "counts[-1], [x.as_numpy()[0].item() for each in responses for x in each.output_tensors()]"
    held_at, received = value(client, "late", seen, before)
    assert held_at < 120
    assert received == list(range(150))


def test_misuse_of_the_sender_is_refused(client):
    assert value(client, "late", "raises(s.send, None, LAST), raises(s.send, give(), 2)") == (True, True)
    with streaming(client) as stream:
        stream.send("many", "s.send(show(1), LAST); self.refused = raises(s.send, show(2))")
        stream.send("many", "s.send(show(self.refused), LAST)")
        stream.send("many", "s.send(show(3)); raise pb.TritonModelException('halfway')")
        stream.send("many", "out = [show(4)]")
        responses = stream.rest()
    assert [each[1] for each in responses if not isinstance(each, str)] == [1, True, 3]
    assert "halfway" in str(responses)
    assert "must return None" in str(responses)


def test_a_decoupled_model_streams_over_rest_too(server):
    code = "s.send(show(1)); s.send(show(2), LAST)"
    events = server.http.post("/v2/models/many/generate_stream", json={"code": code}).text
    assert [line.count(f'"text":"{n}"') for n, line in enumerate(events.split("\n\n")[:2], 1)] == [1, 1]


def test_custom_metrics_are_shared_and_go_with_the_last_model_that_has_them(server, client):
    before = "m = pb.MetricFamily('own_total', 'Own.', pb.MetricFamily.COUNTER).Metric({'a': 'b'})"
    assert value(client, "late", "[m.increment(0.5) for _ in range(600)] and m.value()", before) == 300
    assert 'own_total{a="b"} 300.0' in server.http.get("/metrics").text
    assert value(client, "late", "raises(pb.MetricFamily, 'tensorgate_x', '', 'gauge')")
    assert value(client, "early", "pb.unload_model('late'), pb.is_model_ready('late')") == (None, False)
    eventually(lambda: "own_total" not in server.http.get("/metrics").text)
    assert value(client, "early", "pb.load_model('late'), pb.is_model_ready('late')") == (None, True)
    assert "takes no `files`" in run(client, "early", "pb.load_model('late', files={'file:1/a': b''})")[1]


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        ("counter.Metric().increment(-1)", "can only rise"),
        ("counter.Metric().set(1)", "`set` is for a gauge"),
        ("counter.Metric({'a b': ''})", "no name for a label"),
        ("histogram.Metric()", "buckets go with a histogram"),
        ("histogram.Metric(buckets=[2, 1])", "rising order"),
        ("pb.MetricFamily('c', '', pb.MetricFamily.GAUGE)", "is a counter already"),
        ("pb.MetricFamily('a\\nb', '', pb.MetricFamily.GAUGE)", "no name for a metric"),
    ],
)
def test_misuse_of_a_metric_is_refused(client, misuse, message):
    families = (
        "counter, histogram = (pb.MetricFamily(kind[0], '', kind) for kind in ('counter', 'histogram'))"
    )
    assert message in run(client, "late", f"{families}\n{misuse}")[1]


def test_a_model_says_whether_it_is_ready(client):
    value(client, "early", "self.gate.set()")
    eventually(lambda: not client.is_model_ready("early"))
    value(client, "early", "self.gate.clear()")
    eventually(lambda: client.is_model_ready("early"))


def test_finalize_is_called_at_an_unload(server, client):
    client.unload_model("early")
    server.wait_for("model 'early': finalized")
    client.load_model("early")


@pytest.mark.system
def test_faults_of_a_load_name_their_cause(tmp_path):
    environment = 'parameters { key: "EXECUTION_ENV_PATH" value { string_value: "env.tar.gz" } }'
    add_puppet(tmp_path, "packed", environment)
    add_puppet(tmp_path, "raises", code=PUPPET + "\n    def initialize(self, args):\n        1 / 0")
    disagrees = "config.add_input({'name': 'code', 'data_type': 'TYPE_FP32', 'dims': [1]})"
    add_puppet(
        tmp_path, "disagrees", code=f"{PUPPET}\n    def auto_complete_config(config):\n        {disagrees}"
    )
    models.write(
        tmp_path / "bare/1/model.py", "class TritonPythonModel:\n    def execute(self, requests): ..."
    )
    models.write(tmp_path / "onnx/1/model.onnx", models.add())
    with serve(tmp_path) as server:
        reasons = {row["name"]: row["reason"] for row in server.http.post("/v2/repository/index").json()}
    assert "requirements.txt" in reasons["packed"]
    assert "ZeroDivisionError" in reasons["raises"]
    assert "gives input 'code' the data_type TYPE_STRING, and the model TYPE_FP32" in reasons["disagrees"]
    assert "has no inputs or outputs" in reasons["bare"]


@pytest.mark.system
def test_each_instance_is_a_process(tmp_path):
    add_puppet(tmp_path, "two", "instance_group { count: 2 kind: KIND_CPU }")
    with serve(tmp_path) as server, server.client() as client:
        own = "(os.getpid(), self.args['model_instance_name'])"
        outer, [inner] = value(client, "two", f"{own}, view(bls('two', {f'out = [show({own})]'!r}).exec())")
    assert outer[0] != inner[0]
    assert {outer[1], inner[1]} == {"two_0_0", "two_0_1"}


@pytest.mark.system
def test_a_rescheduled_request_is_executed_again(tmp_path):
    add_puppet(tmp_path, "steps", DECOUPLED + ITERATIVE)
    code = """
start = pb.get_input_tensor_by_name(r, "start").as_numpy().item()
self.left = 2 if start else self.left - 1
s.send(show((start, r.flags() & 1, self.left)), 0 if self.left else LAST)
if self.left:
    r.set_release_flags(pb.TRITONSERVER_REQUEST_RELEASE_RESCHEDULE)
"""
    with serve(tmp_path) as server, server.client() as client, streaming(client) as stream:
        stream.send("steps", code)
        assert [each[1] for each in stream.rest()] == [(1, 1, 2), (0, 0, 1), (0, 0, 0)]


@pytest.mark.system
def test_under_workers_a_model_reaches_the_others_and_the_metrics(repository):
    with serve(repository, "--workers", 2) as server, server.client() as client:
        test_a_model_may_call_one_that_is_yet_to_load(client)
        test_a_model_calls_one_of_another_backend(client)
        test_a_circle_of_calls_is_refused_rather_than_left_waiting(client)
        test_a_stream_from_another_model_can_be_cancelled_and_read_again(server, client)
        value(client, "late", "pb.MetricFamily('own', '', pb.MetricFamily.GAUGE).Metric().value()")
        assert "\nown 0.0" in server.http.get("/metrics").text


@pytest.mark.system
@pytest.mark.timeout(FIRST_PULL_S)
def test_pytorch_keeps_its_settings_and_exchanges_tensors_by_dlpack(tmp_path):
    (packages,) = transformers_python().parents[1].glob("lib/*/site-packages")
    setup = "\n    def initialize(self, args):\n        torch.set_grad_enabled(False)"
    add_puppet(
        tmp_path, "m", code=f"import sys; sys.path.append({str(packages)!r}); import torch{PUPPET}{setup}"
    )
    before = """
from torch.utils.dlpack import from_dlpack, to_dlpack
x = torch.nn.Linear(1, 2)(torch.ones(1)) * 0 + torch.tensor([1, 2])
strided = x.repeat_interleave(2)[::2]
sources = [x, to_dlpack(x), x.bfloat16(), to_dlpack(x.bfloat16()), x > 1, x.long(), strided]
tensors = [pb.Tensor.from_dlpack("x", each) for each in sources]
back = [from_dlpack(each.to_dlpack()) for each in tensors]
same = all(torch.equal(torch.from_dlpack(tensor), each) for tensor, each in zip(tensors, back))
"""
    with serve(tmp_path) as server, server.client() as client:
        same, found = value(
            client, "m", "same, [(str(each.dtype)[6:], each.tolist()) for each in back]", before
        )
    floats = [("float32", [1, 2])] * 2 + [("bfloat16", [1, 2])] * 2
    assert same
    assert found == [*floats, ("bool", [False, True]), ("int64", [1, 2]), floats[0]]
