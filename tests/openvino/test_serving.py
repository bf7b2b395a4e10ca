"""The models' settings, through config.json, the real command and tritonclient."""

import queue
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import openvino as ov
import pytest
from tritonclient.utils import InferenceServerException

from tests.support import ir_models as ir
from tests.support import models
from tests.support.ovms import write_config
from tests.support.server import infer, serve, triton_inputs

EXAMPLE = Path(__file__).parents[2] / "examples/resnet"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    picture = ir.add((1, 3, 8, 12), 0)
    picture.set_rt_info("cat dog", ["model_info", "labels"])
    served = {
        "picture": (picture, {"layout": "NHWC:NCHW", "batch_size": -1, "mean": "[1,2,3]"}),
        "auto": (ir.add((1, 2)), {"shape": {"sent": "auto"}, "nireq": 1}),
        "text": (ir.identity(ov.Type.u8, (-1, -1)), {}),
        "strings": (ir.identity(ov.Type.string, (-1, 2)), {}),
        "horner": (ir.horner(), {"stateful": True, "nireq": 2}),
        "film": (ir.horner((1, 1, 1, 1)), {"stateful": True}),
        "single": (ir.horner(), {"stateful": True, "max_sequence_number": 1}),
    }
    for name, (graph, _) in served.items():
        ir.save(folder / name / "1", graph)
    models.write(folder / "auto/1/mapping_config.json", '{"inputs": {"x": "sent"}}')
    entries = [{"name": name, "base_path": name, **settings} for name, (_, settings) in served.items()]
    with serve(write_config(folder / "config.json", *entries)) as running:
        yield running


def test_a_jpeg_is_decoded_resized_and_preprocessed(client):
    file = EXAMPLE / "cat.jpg"
    got = infer(client, "picture", {"x": np.array([file.read_bytes()] * 2, object)}).as_numpy("y")
    expected = cv2.resize(cv2.imread(str(file)).astype(np.float32), (12, 8)) - [1, 2, 3]
    np.testing.assert_allclose(got, [expected.transpose(2, 0, 1)] * 2, atol=0.01)
    with pytest.raises(InferenceServerException, match="is not a file") as refusal:
        infer(client, "picture", {"x": np.array([b"hello"], object)})
    assert refusal.value.status() in ("400", "StatusCode.INVALID_ARGUMENT")


def test_metadata_shows_the_clients_layout_and_the_model_info(server):
    metadata = server.http.get("/v2/models/picture").json()
    assert metadata["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1, 8, 12, 3]}]
    assert (metadata["platform"], metadata["rt_info"]) == ("OpenVINO", {"model_info": {"labels": "cat dog"}})


def test_strings_reach_string_and_uint8_inputs(client):
    words = np.array([b"ab", "é".encode(), b"", b"\xffxy"], object)
    assert (
        infer(client, "text", {"x": words}).as_numpy("x").tobytes() == b"ab\0\0\xc3\xa9\0\0\0\0\0\0\xffxy\0"
    )
    square = words.reshape(2, 2)
    assert infer(client, "strings", {"x": square}).as_numpy("x").tolist() == square.tolist()


def test_an_auto_shape_serves_many_shapes_at_once_and_shows_the_last(server):
    def is_right(number):
        x = np.full((1 + number % 4, 1 + number % 3), number, np.float32)
        return np.array_equal(infer(client, "auto", {"sent": x}).as_numpy("y"), x + 1)

    with server.client() as client, ThreadPoolExecutor(8) as threads:
        assert all(threads.map(is_right, range(100)))
        assert is_right(11)
        assert client.get_model_metadata("auto").inputs[0].shape == [4, 3]


def step(client, key, x, model="horner", start=False, end=False):
    options = {"sequence_id": key, "sequence_start": start, "sequence_end": end}
    return infer(client, model, {"x": np.float32([x])}, **options).as_numpy("y").item()


def test_interleaved_sequences_each_have_their_own_state(client):
    assert [step(client, 7, 1, start=True), step(client, "b", 10, start=True)] == [1, 10]
    assert [step(client, 7, 2), step(client, "b", 20, end=True), step(client, 7, 3, end=True)] == [4, 40, 11]


def test_misused_sequences_get_their_status_codes(client):
    def status(*arguments, **options):
        with pytest.raises(InferenceServerException) as refusal:
            step(client, *arguments, **options)
        return refusal.value.status().removeprefix("StatusCode.")

    assert status(0, 1) in ("400", "INVALID_ARGUMENT")
    assert status(5, 1) in ("404", "NOT_FOUND")
    for model in ("horner", "single"):
        step(client, 5, 1, model, start=True)
    assert status(5, 1, start=True) in ("409", "ALREADY_EXISTS")
    assert status(6, 1, "single", start=True) in ("503", "UNAVAILABLE")
    assert [step(client, 5, 1, model, end=True) for model in ("horner", "single")] == [3, 3]


def test_the_reply_names_the_id_that_the_server_chose(server):
    inputs = [{"name": "x", "datatype": "FP32", "shape": [1], "data": [4]}]
    request = {"inputs": inputs, "parameters": {"sequence_start": True}}
    chosen = server.http.post("/v2/models/horner/infer", json=request).json()["parameters"]["sequence_id"]
    with server.client() as client:
        assert step(client, chosen, 1, end=True) == 9


@pytest.mark.parametrize("transport", ["grpc", "grpc-port"])
def test_steps_sent_down_a_stream_without_waiting_run_in_order(server, transport):
    replies, expected = queue.SimpleQueue(), []
    with server.client(transport) as client:
        client.start_stream(lambda result, error: replies.put(error or result.as_numpy("y").item()))
        for _ in range(2):  # an id is free again as soon as its end has been sent
            last = dict.fromkeys(range(100, 104), 0)
            for number in range(12):
                for key in last:
                    last[key] = 2 * last[key] + key + number
                    expected.append(last[key])
                    inputs = triton_inputs(client, {"x": np.float32([key + number])})
                    place = {"sequence_start": number == 0, "sequence_end": number == 11}
                    client.async_stream_infer("horner", inputs, sequence_id=key, **place)
        assert [replies.get(timeout=60) for _ in expected] == expected


def test_a_frame_that_is_slow_to_decode_is_not_overtaken_on_a_stream(server):
    replies = queue.SimpleQueue()
    with server.client() as client:
        client.start_stream(lambda result, error: replies.put(error or result.as_numpy("y").item()))
        for shade, size in [(1, 1), (10, 3000), (100, 1)]:
            frame = cv2.imencode(".png", np.full((size, size), shade, np.uint8))[1].tobytes()
            inputs = triton_inputs(client, {"x": np.array([frame], object)})
            client.async_stream_infer("film", inputs, sequence_id=1, sequence_start=shade == 1)
        assert [replies.get(timeout=60) for _ in range(3)] == [1, 12, 124]


@pytest.mark.system
def test_the_resnet_example_sees_a_cat(tmp_path):
    def run(script, *arguments):
        command = [sys.executable, EXAMPLE / script, *arguments]
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout

    run("export.py", tmp_path)
    with serve(shutil.copy(EXAMPLE / "config.json", tmp_path)) as resnet:
        lines = run("classify.py", EXAMPLE / "cat.jpg", "--server", resnet.address).splitlines()
    assert {line.split()[1] for line in lines} == {"Egyptian_cat", "tabby", "tiger_cat"}
