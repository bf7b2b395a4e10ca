"""One repository of Python models on the real Triton and on Tensorgate, asked the same by tritonclient."""

import json
import shutil

import httpx
import numpy as np
import pytest
import tritonclient.grpc
from prometheus_client.parser import text_string_to_metric_families

from tensorgate.core.tensors import DTYPES
from tests.support import models
from tests.support.hub_models import FIRST_PULL_S
from tests.support.ports import reserved_port
from tests.support.puppets import DECOUPLED, add_puppet, run, streaming, tensors_of, value
from tests.support.server import infer, triton_inputs
from tests.support.triton import metrics_url, stand_in, triton

pytestmark = [pytest.mark.system, pytest.mark.timeout(FIRST_PULL_S)]

TYPES = [name for name in DTYPES if name != "BF16"]
SELF_DESCRIBED = f"""
import numpy as np
import triton_python_backend_utils as pb

class TritonPythonModel:
    @staticmethod
    def auto_complete_config(config):
        for name in {TYPES}:
            kind = "TYPE_" + name.replace("BYTES", "STRING")
            config.add_input({{"name": "x" + name, "data_type": kind, "dims": [-1], "optional": True}})
            config.add_output({{"name": "y" + name, "data_type": kind, "dims": [-1]}})
        config.add_output({{"name": "rows", "data_type": "TYPE_INT64", "dims": [1]}})
        config.set_max_batch_size(4)
        config.set_dynamic_batching()
        return config

    async def execute(self, requests):
        rows = pb.Tensor("rows", np.array([[sum(each.inputs()[0].shape()[0] for each in requests)]]))
        copies = ([pb.Tensor("y" + x.name()[1:], x.as_numpy()) for x in each.inputs()] for each in requests)
        return [pb.InferenceResponse([*each, rows]) for each in copies]
"""


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    theirs, ours = tmp_path_factory.mktemp("triton"), tmp_path_factory.mktemp("tensorgate")
    for name, more in {"first": "", "second": "", "many": DECOUPLED}.items():
        add_puppet(ours, name, more)
    models.write(ours / "described/1/model.py", SELF_DESCRIBED)
    shutil.copytree(ours, theirs / "models")
    port = reserved_port()
    flags = f"--metrics-port={port}", "--metrics-address=127.0.0.1", "--allow-gpu-metrics=false"
    with triton(theirs, flags) as clients, stand_in(ours) as server:
        pairs = {transport: (clients[transport], server.client(transport)) for transport in clients}
        yield pairs | {"metrics": (f"http://127.0.0.1:{port}/metrics", metrics_url(server))}
        for transport in clients:
            pairs[transport][1].close()


@pytest.fixture(params=["http", "grpc"])
def both(request, servers):
    return servers[request.param]


def same(clients, ask, *arguments, **options):
    theirs, ours = (ask(client, *arguments, **options) for client in clients)
    assert ours == theirs
    return ours


@pytest.mark.parametrize(
    "code",
    [
        "out = [give(numbers=np.float32([1, 2]), text=np.array([b'a\\0b'], object))]",
        "out = [give(numbers=np.zeros((3, 1), np.int64), undeclared=np.zeros(1))]",
        "out = [give(text=np.array([1, 'é', None, b''], object))]",
        "out = [give(text=np.array([b'ab', b'c']))]",
        "out = [give(numbers=np.arange(6, dtype='f').reshape(2, 3).T)]",
        "out = [give(numbers=np.zeros(0, 'f'))]",
        "out = [give()]",
        "x = np.zeros(2, 'f'); response = give(numbers=x); x += 1; out = [response]",
        "x = np.zeros(2, 'f'); s.send(give(numbers=x), LAST); x += 1",
        "s.send(show(1)); s.send(flags=LAST); out = [None]",
        "threading.Timer(0.01, s.send, [show(2), LAST]).start()",
        "x = pb.Tensor('x', np.float32([1, 2])).to_dlpack()\n"
        "out = [pb.InferenceResponse([pb.Tensor.from_dlpack('numbers', x)])]",
    ],
)
def test_outputs(both, code):
    assert isinstance(same(both, run, "first", code), dict)


@pytest.mark.parametrize(
    "expression",
    [
        "NAME, self.thread == threading.get_ident(), os.path.basename(pb.get_model_dir())",
        "{k: v for k, v in self.args.items() if k not in ('model_config', 'model_repository')}",
        "sorted(self.args), os.path.basename(self.args['model_repository'])",
        "json.loads(self.args['model_config'])",
        "r.request_id(), r.correlation_id(), r.flags(), r.parameters(), r.timeout(), r.is_cancelled()",
        "r.requested_output_names(), r.trace().get_context(), pb.get_input_tensor_by_name(r, 'extra')",
        "[(x.name(), x.shape(), x.is_cpu(), x.as_numpy().flags.writeable) for x in r.inputs()]",
        "[np.dtype(pb.triton_string_to_numpy('TYPE_' + key)).str for key in ('BOOL', 'STRING', 'FP16')]",
        "[pb.numpy_to_triton_type(pb.triton_to_numpy_type(n)) for n in range(1, 14)]",
        "pb.deserialize_bytes_tensor(pb.serialize_byte_tensor(np.array([b'', 7, 'é'], object))).tolist()",
        "{name: int(getattr(pb, name)) for name in dir(pb) if name.startswith('TRITONSERVER_')}",
        "[int(getattr(pb.TritonError, name)) for name in ('UNKNOWN', 'NOT_FOUND', 'CANCELLED')]",
        "pb.is_model_ready('second'), pb.is_model_ready('second', '1'), pb.is_model_ready('second', '2')",
        "pb.is_model_ready('absent')",
        "pb.Logger.log('a line', pb.Logger.LogLevel.WARNING), pb.Logger.LogLevel.INFO == pb.Logger.INFO",
        "raises(r.inputs()[0].to_dlpack), raises(pb.InferenceResponse, [None]), raises(s.send)",
        "view(bls('second', 'out = [show(NAME)]').exec()), view(bls(b'second', 'out = [give()]').exec())",
        "view(bls('second', 'out = [show(1)]', ['text'], model_version=1).exec())",
        "view(bls('second', 'out = [show((r.request_id(), r.correlation_id(), r.flags(), r.timeout(), "
        "r.parameters()))]', request_id='q', correlation_id='c', flags=3, timeout=10**7, "
        "parameters={'k': 1}, preferred_memory=pb.PreferredMemory(pb.TRITONSERVER_MEMORY_CPU, 0)).exec())",
        "view(bls('second', 'time.sleep(0.05); out = [show(1)]', timeout=5).exec())",
        "view(bls('absent', '').exec()), view(bls('second', '', model_version=7).exec())",
        "view(bls('second', '1 / 0').exec()), view(bls('second', '', ['absent']).exec())",
        "bls('second', 'out = [refuse(\"no\", pb.TritonError.NOT_FOUND)]').exec().error().message()",
        "view(bls('many', '').exec())",
        "[view(each) for each in bls('second', 'out = [show(1)]').exec(decoupled=True)]",
        "[view(each) for each in bls('absent', '').exec(decoupled=True)]",
        "[view(each) for each in bls('many', 's.send(flags=LAST)').exec(decoupled=True)]",
        "[view(each) for each in bls('many', 's.send(show(1)); s.send(show(2), LAST)').exec(True)]",
        "[view(each) for each in bls('many', 's.send(show(1)); s.send(flags=LAST)').exec(True)]",
    ],
)
def test_what_a_model_sees(both, expression):
    same(both, value, "first", expression)


def test_the_module_has_all_of_tritons_names(servers):
    names = (
        "[[name for name in dir(x) if name[0] != '_'] for x in (pb, r, s, r.inputs()[0], give(), pb.Logger)]"
    )
    for theirs, ours in zip(*(value(client, "first", names) for client in servers["grpc"]), strict=True):
        assert set(theirs) - set(ours) <= {"json", "np", "struct"}


def test_a_requests_own_settings(both):
    def ask(client):
        module = tritonclient.http if "http" in type(client).__module__ else tritonclient.grpc
        options = {"request_id": "é", "sequence_id": 5, "sequence_end": True, "priority": 2, "timeout": 10**7}
        return value(
            client,
            "first",
            "r.request_id(), r.correlation_id(), r.flags(), r.timeout(), json.loads(r.parameters()), "
            "r.requested_output_names()",
            parameters={"z": 1, "a": "é", "b": True},
            outputs=[module.InferRequestedOutput("text")],
            **options,
        )

    assert same(both, ask) == ("é", 5, 2, 10**7, {"z": 1, "a": "é", "b": True}, {"text"})


def test_asynchronous_calls(both):
    code = """
async def main():
    singles = [bls("second", f"out = [show({n})]").async_exec() for n in range(3)]
    streams = await bls("many", "s.send(show(3)); s.send(show(4), LAST)").async_exec(decoupled=True)
    return [show([view(each) for each in (*await asyncio.gather(*singles), *streams)])]
out = main()
"""
    assert same(both, run, "first", code) == {"text": ("BYTES", [b"[[0], [1], [2], [3], [4]]"])}


@pytest.mark.parametrize(
    "name",
    [
        "UNKNOWN",
        "INTERNAL",
        "NOT_FOUND",
        "INVALID_ARG",
        "UNAVAILABLE",
        "UNSUPPORTED",
        "ALREADY_EXISTS",
        "CANCELLED",
    ],
)
def test_an_errors_code_and_message(servers, name):
    code = f"out = [refuse('not so', pb.TritonError.{name})]"
    assert same(servers["grpc"], run, "first", code)[1] == "not so"
    assert {run(client, "first", code)[1] for client in servers["http"]} == {"not so"}


@pytest.mark.parametrize(
    ("model", "code"),
    [
        *(
            ("first", code)
            for code in ("1 / 0", "out = []", "out = [3]", "raise pb.TritonModelException('x')")
        ),
        ("many", ""),
    ],
)
def test_the_code_of_a_failure(servers, model, code):
    same(servers["grpc"], lambda client: run(client, model, code)[0])


@pytest.mark.parametrize("wants_final", [False, True])
@pytest.mark.parametrize(
    "code",
    [
        "s.send(flags=LAST)",
        "s.send(show(1), LAST)",
        "s.send(show(1)); s.send(show(2)); s.send(flags=LAST)",
        "s.send(give()); s.send(give(), LAST)",
        "s.send(show(1)); s.send(refuse('no'), LAST)",
        "s.send(refuse('no')); s.send(show(2), LAST)",
        "threading.Thread(target=lambda s=s: [s.send(show(n), n == 99) for n in range(100)]).start()",
        "async def main(s=s):\n    await asyncio.sleep(0)\n    s.send(show(1), LAST)\nout = main()",
    ],
)
def test_decoupled_responses(servers, code, wants_final):
    def ask(client):
        with streaming(client) as stream:
            stream.send("many", code, request_id="a", enable_empty_final_response=wants_final)
            return stream.rest()

    same(servers["grpc"], ask)


def test_a_later_request_is_answered_while_an_earlier_one_is_open(servers):
    def ask(client):
        with streaming(client) as stream:
            stream.send("many", "self.held = s", request_id="slow")
            stream.send("many", "s.send(show(1), LAST)", request_id="quick")
            first = stream.take()
            stream.send("many", "self.held.send(show(2), LAST); s.send(flags=LAST)")
            return first, *stream.rest()

    assert same(servers["grpc"], ask) == (("quick", 1, True), ("slow", 2, True))


def test_a_model_with_no_config_describes_itself(both):
    arrays = {f"x{name}": np.ones((2, 3), DTYPES[name]) for name in TYPES}
    arrays["xBYTES"] = np.array([[b"\xff", b""]] * 2, object)
    assert len(same(both, lambda client: tensors_of(infer(client, "described", arrays)))) == len(TYPES) + 1


def test_the_completed_config_is_shown(servers):
    same(servers["http"], lambda client: json.dumps(client.get_model_config("described"), sort_keys=True))


def test_a_list_of_requests_keeps_within_the_batch_size(servers):
    for client in servers["http"]:
        waiting = [
            client.async_infer("described", triton_inputs(client, {"xINT32": np.int32([[n]] * 2)}))
            for n in range(12)
        ]
        for n, result in enumerate(each.get_result() for each in waiting):
            assert result.as_numpy("yINT32").tolist() == [[n]] * 2
            assert result.as_numpy("rows").item() in (2, 4)


def test_custom_metrics(servers):
    code = """
kinds = pb.MetricFamily.COUNTER, pb.MetricFamily.GAUGE, pb.MetricFamily.HISTOGRAM
self.families = [pb.MetricFamily(f"own:{n}", "Its own.", kind) for n, kind in enumerate(kinds)]
count, level = (each.Metric(labels={"z": 'a"b', "a": "1"}) for each in self.families[:2])
self.metrics = count, level, self.families[2].Metric(buckets=[0.1, 1, 5])
count.increment(2.5); level.set(3); level.increment(-1); self.metrics[2].observe(1)
"""
    seen = "count.value(), level.value()"
    assert same(servers["grpc"], value, "first", seen, code) == (2.5, 2)
    assert same(servers["grpc"], value, "second", seen, code) == (5, 2)

    def scrape(url):
        page = httpx.get(url, trust_env=False).text
        own = "\n".join(line for line in page.splitlines() if "own:" in line)
        comments = sorted(line for line in own.splitlines() if line.startswith("#"))
        samples = [each for family in text_string_to_metric_families(own) for each in family.samples]
        return comments, sorted((each.name, sorted(each.labels.items()), each.value) for each in samples)

    assert len(same(servers["metrics"], scrape)[1]) == 8
