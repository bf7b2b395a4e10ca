"""TensorFlow Serving's Predict beside our own KServe, and a SavedModel beside TensorFlow called directly."""

import json
import shutil
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

import numpy as np

from benchmarks import CACHE, CORES
from benchmarks.calls import Call, compare, infer
from benchmarks.cases import RATE, Case, Contender, Sample, Target
from benchmarks.direct import time_calls
from benchmarks.load import under_load
from benchmarks.models import ADD_ONE, floats
from benchmarks.servers import tensorgate
from tensorgate.core.protos import schema

pb = schema("tfserving")  # the published stubs would import TensorFlow into every run

WIDTH, LAYERS, ROWS = 512, 8, 32
"""Of the SavedModel, which then takes about 5 ms a call."""


def predict(protocol: str, name: str, x: np.ndarray, expected: Callable[[], np.ndarray]) -> Call:
    """For a model from `x` to `y`, in the forms that TensorFlow's own clients send."""

    def check(reply: bytes) -> None:
        if protocol == "rest":
            y = np.array(json.loads(reply)["predictions"], np.float32)
        else:
            tensor = pb.PredictResponse.FromString(reply).outputs["y"]
            y = np.array(tensor.float_val, np.float32).reshape([dim.size for dim in tensor.tensor_shape.dim])
        compare({"y": y}, {"y": expected()})

    if protocol == "rest":
        body = json.dumps({"instances": x.tolist()}, separators=(",", ":")).encode()
        return Call("rest", f"/v1/models/{name}:predict", body, check)
    shape = {"dim": [{"size": size} for size in x.shape]}
    inputs = {"x": {"dtype": "DT_FLOAT", "tensor_shape": shape, "tensor_content": x.tobytes()}}
    body = pb.PredictRequest(model_spec={"name": name}, inputs=inputs).SerializeToString()
    return Call("grpc", "/tensorflow.serving.PredictionService/Predict", body, check)


@cache
def saved_model() -> Path:
    """Dense layers over ROWS variations of one small input, so that the time is the model's own."""
    import tensorflow as tf

    random = np.random.default_rng(0)
    root = tf.Module()
    root.rows = tf.Variable(random.standard_normal((ROWS, WIDTH), np.float32))
    root.layers = [
        tf.Variable(random.standard_normal((WIDTH, WIDTH), np.float32) / 25) for _ in range(LAYERS)
    ]

    @tf.function(input_signature=[tf.TensorSpec([1, WIDTH], tf.float32)])
    def answer(x):
        hidden = x * root.rows
        for weights in root.layers:
            hidden = tf.tanh(hidden @ weights)
        return {"y": tf.reduce_mean(hidden, 0, keepdims=True)}

    folder = CACHE / "models/dense/1"
    shutil.rmtree(folder, ignore_errors=True)
    tf.saved_model.save(root, folder, answer)
    return folder


def cases() -> Iterator[Case]:
    server = tensorgate.serve(ADD_ONE)
    for protocol, title in (("grpc", "gRPC"), ("rest", "REST")):
        for size, count, in_flight in (("small", 10, 32), ("large", 3 * 224 * 224, 4)):
            inputs = floats(count)
            call = predict(
                protocol, ADD_ONE.name, inputs["x"], cache(lambda x=inputs: ADD_ONE.answer(x)["y"])
            )
            yield Case(
                f"{protocol}-{size}",
                f"Predict over {title}, {count:,} floats, {in_flight} in flight",
                [
                    under_load(server, call, in_flight),
                    under_load(server, infer(protocol, ADD_ONE, inputs), in_flight, name="own-kserve"),
                ],
                [Target("own-kserve", at_least=0.85)],
            )

    x = floats(WIDTH)["x"]

    @cache
    def direct() -> Callable[[], np.ndarray]:
        import tensorflow as tf

        model = tf.saved_model.load(saved_model())
        return lambda: model.signatures["serving_default"](x=tf.constant(x))["y"].numpy()

    def at_its_best(seconds: float) -> Sample:
        """From one thread or from several, whichever is faster."""
        callers = sorted({1, CORES, 2 * CORES})
        runs = [
            time_calls([direct()] * n, seconds / len(callers)) | {"note": f"callers {n}"} for n in callers
        ]
        return max(runs, key=lambda run: run[RATE])

    dense = tensorgate.server(lambda _: [f"dense={saved_model()}"], "tensorgate-savedmodel")
    call = predict("grpc", "dense", x, cache(lambda: direct()()))
    yield Case(
        "savedmodel",
        "A SavedModel of about 5 ms, Predict over gRPC, 8 in flight",
        [under_load(dense, call, 8, name="tensorgate"), Contender("bare-runtime", at_its_best)],
        [Target("bare-runtime", at_least=0.85)],
    )
