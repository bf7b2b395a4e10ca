"""Calls within every limit, to a server with too little memory for them: each is answered or refused."""

import gzip
import json
import resource
import subprocess
import sys
import wave
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial

import grpc
import numpy as np
import pytest

from tensorgate.protocols.kserve.grpc_codec import pb as kserve
from tensorgate.protocols.tfserving.grpc_codec import pb as tfserving
from tests.support import models
from tests.support.memory import MIB, capped
from tests.support.server import PATIENCE_S, serve

pytestmark = [
    pytest.mark.system,
    pytest.mark.skipif(sys.platform != "linux", reason="only Linux caps a running process's memory"),
]

SHORT = "too little free memory"
KSERVE, PREDICTION = "/inference.GRPCInferenceService", "/tensorflow.serving.PredictionService"
HEAD = "import os, time\nimport numpy as np\nfrom numpy.typing import NDArray\n"
MODELS = {
    "floats": "def predict(x: NDArray[np.int64]) -> NDArray[np.float32]:\n"
    "    return np.full(tuple(x), 1 / 3, np.float32)",
    "words": "def predict(x: NDArray[np.int64]) -> NDArray[np.object_]:\n"
    "    return np.array([b'a word or two'], object).repeat(x[0])",
    "pair": "def predict(x: NDArray[np.int64]) -> dict[str, NDArray[np.int64]]:\n"
    "    return {'a': np.full(tuple(x), -1), 'b': np.full(tuple(x), -2)}",
    "slow": "def predict(x: NDArray[np.uint8]) -> int:\n"
    "    while os.path.exists(GATE): time.sleep(0.01)\n"
    "    return x.size",
}


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    return tmp_path_factory.mktemp("gate") / "closed"


@pytest.fixture(scope="module")
def server(tmp_path_factory, gate):
    folder = tmp_path_factory.mktemp("models")
    files = [
        models.write(folder / f"{name}.py", f"{HEAD}GATE = {str(gate)!r}\n{code}")
        for name, code in MODELS.items()
    ]
    with serve(*files, "--batching=off") as running:
        running.channel = grpc.insecure_channel(
            running.address, [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]
        )
        with running.channel:
            yield running
        assert "Traceback" not in running.output, running.output


def post(path, body, server, headers=None):
    """Whether it was answered."""
    content = body if isinstance(body, bytes) else json.dumps(body)
    reply = server.http.post(
        path, content=content, headers={"accept-encoding": "identity", **(headers or {})}
    )
    assert reply.status_code == 200 or (reply.status_code == 429 and SHORT in reply.text), reply.text[:300]
    return reply.status_code == 200


def call(method, message, server):
    outcome = server.channel.unary_unary(method).future(message, PATIENCE_S)
    assert outcome.code().name == "OK" or SHORT in outcome.details(), outcome.details()
    return outcome.code().name == "OK"


def infer(model, shape, **more):
    tensor = {"name": "x", "datatype": "INT64", "shape": [len(shape)], "data": shape}
    return partial(post, f"/v2/models/{model}/infer", {"inputs": [tensor], **more})


def predict(model, shape):
    tensor = {"dtype": 9, "tensor_shape": {"dim": [{"size": len(shape)}]}, "int64_val": shape}
    request = tfserving.PredictRequest(model_spec={"name": model}, inputs={"x": tensor})
    return partial(call, f"{PREDICTION}/Predict", request.SerializeToString())


def raw(model, datatype, array):
    inputs = [{"name": "x", "datatype": datatype, "shape": array.shape}]
    request = kserve.ModelInferRequest(model_name=model, inputs=inputs, raw_input_contents=[array.tobytes()])
    return request.SerializeToString()


def typed(count):
    inputs = [
        {"name": "x", "datatype": "UINT8", "shape": [count], "contents": {"uint_contents": [1] * count}}
    ]
    return kserve.ModelInferRequest(model_name="slow", inputs=inputs).SerializeToString()


def listed(item, count):
    return b'{"inputs":[%b]}' % b",".join([item] * count)


CALLS = {
    "JSON floats": lambda: infer("floats", [4_000_000]),
    "JSON floats, with an id": lambda: infer("floats", [4_000_000], id="1"),
    "binary floats": lambda: infer("floats", [8_000_000], parameters={"binary_data_output": True}),
    "JSON strings": lambda: infer("words", [1_000_000]),
    "binary strings": lambda: infer("words", [1_000_000], parameters={"binary_data_output": True}),
    "a long id": lambda: infer("floats", [1], id="i" * 8 * MIB),
    "classes": lambda: infer(
        "floats", [100_000, 2], outputs=[{"name": "output", "parameters": {"classification": 2}}]
    ),
    "an event": lambda: partial(post, "/v2/models/floats/generate_stream", {"x": [2000, 2000]}),
    "nested floats": lambda: partial(post, "/v1/models/floats:predict", {"inputs": [1_000_000, 1, 2]}),
    "empty rows": lambda: partial(post, "/v1/models/floats:predict", {"inputs": [1_000_000, 0]}),
    "named rows": lambda: partial(post, "/v1/models/pair:predict", {"instances": [400_000]}),
    "typed integers": lambda: predict("pair", [1_000_000]),
    "typed strings": lambda: predict("words", [1_000_000]),
    "a request of numbers": lambda: partial(post, "/v1/models/slow:predict", listed(b"1", 2_000_000)),
    "a request of odd numbers": lambda: partial(post, "/v1/models/slow:predict", listed(b"1.0", 1_000_000)),
    "a compressed request": lambda: partial(
        post,
        "/v1/models/slow:predict",
        gzip.compress(listed(b"1", 1) + b" " * 16 * MIB),
        headers={"content-encoding": "gzip"},
    ),
    "a typed request": lambda: partial(call, f"{KSERVE}/ModelInfer", typed(4_000_000)),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_large_call_is_refused_until_there_is_room_for_it(server, name):
    send = CALLS[name]()
    for room in (48, 72, 108, 162, 243, 512, 1024):
        with capped(server, room * MIB, resource.RLIMIT_AS):
            answered = send(server)
            assert server.http.get("/v2/health/live").status_code == 200
        if answered:
            break
    assert answered


def test_a_queue_takes_only_what_the_memory_holds(server, gate):
    message, call_once = raw("slow", "UINT8", np.zeros(8 * MIB, np.uint8)), f"{KSERVE}/ModelInfer"
    gate.touch()
    with capped(server, 128 * MIB), ThreadPoolExecutor(40) as pool:
        outcomes = as_completed([pool.submit(call, call_once, message, server) for _ in range(40)])
        try:
            assert not next(outcomes).result()
            assert server.http.get("/v2/health/live").status_code == 200
        finally:
            gate.unlink()
        assert any([outcome.result() for outcome in outcomes])  # noqa: C419 - each is checked


def test_streams_that_nobody_reads_take_only_what_the_memory_holds(server):
    message = raw("floats", "INT64", np.array([2 * MIB]))
    with capped(server, 128 * MIB):
        streams = [
            server.channel.stream_stream(f"{KSERVE}/ModelStreamInfer")(iter([message] * 32), PATIENCE_S)
            for _ in range(2)
        ]
        assert server.http.get("/v2/health/live").status_code == 200
        errors = [error for stream in streams for error in errors_of(stream)]
    assert "" in errors
    assert [error for error in errors if error and "memory" not in error] == []


def errors_of(stream):
    """For each reply, and for the stream if it fails. An answer has an empty one."""
    try:
        for reply in stream:
            yield kserve.ModelStreamInferResponse.FromString(reply).error_message
    except grpc.RpcError as error:
        yield error.details()


CAPPED = """
import resource, sys, psutil
from tensorgate.errors import Error
{imports}
resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + 128 * 2**20, -1))
try:
    {work}
except Error as error:
    print(error)
"""


def refusal(imports, work):
    script = CAPPED.format(imports=imports, work=work)
    return subprocess.check_output([sys.executable, "-c", script], text=True, timeout=PATIENCE_S)


def test_a_small_file_of_long_audio_is_refused(tmp_path):
    with wave.open(str(path := tmp_path / "hour.wav"), "wb") as file:
        file.setparams((1, 2, 100, 0, "NONE", ""))
        file.writeframes(bytes(2 * 100 * 3500))
    work = f"sound.decode(open({str(path)!r}, 'rb').read())"
    assert SHORT in refusal("from tensorgate.backends.speech import sound", work)


def test_a_bucket_of_deep_keys_is_refused():
    imports = "from tensorgate.repository.buckets.listings import Object, arrange"
    assert SHORT in refusal(
        imports, "arrange(Object((str(n), *'a' * 19), 0, '', None) for n in range(10**5))"
    )
