"""A config.json that is reloaded 100 times under load, beside the same server left alone."""

import http.client
import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from statistics import median

import numpy as np
import onnx

from benchmarks import CACHE, BenchmarkError
from benchmarks.calls import Call, infer
from benchmarks.cases import P99, RATE, RSS, Case, Contender, Sample, Target
from benchmarks.load import REPLY_TIMEOUT_S, ask, under_load, wrk
from benchmarks.models import ADD_ONE, Model, floats
from benchmarks.process import HOST, Launch
from benchmarks.servers import tensorgate

RELOADS = 100
IN_FLIGHT = 4
WIDTH = 1024


def _write_dense() -> Path:
    """It has 4 MB of weights, so a copy that a reload left behind would show."""
    path = CACHE / "models/dense.onnx"
    path.parent.mkdir(parents=True, exist_ok=True)
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["" : 17]>
        dense (float[batch, {WIDTH}] x) => (float[batch, {WIDTH}] y) {{ y = MatMul(x, w) }}
    """)
    # One weight to a column, so that every runtime and batch size gives the same digits.
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(WIDTH, dtype=np.float32) * 2, "w"))
    onnx.save(model, path)
    return path


DENSE = Model("dense", _write_dense)


def write_config(file: Path, turn: int) -> Path:
    """Each turn changes every model but `add_one`."""
    odd, dense = turn % 2, str(DENSE.path)
    models = [
        {"name": "add_one", "base_path": str(ADD_ONE.path)},
        {"name": "dense", "base_path": dense, "batch_size": f"1:{8 + odd}", "nireq": 1 + odd},
        {"name": "adapting", "base_path": dense, "shape": "auto", "plugin_config": {"NUM_STREAMS": 1 + odd}},
        {"name": "batched", "base_path": dense, "runtime": "onnxruntime", "batching": {"max_size": 8 + odd}},
    ]
    file.write_text(json.dumps({"model_config_list": [{"config": model} for model in models]}))
    return file


def reloading(name: str, call: Call) -> Contender:
    file = CACHE / f"{name}.json"
    server = tensorgate.server(lambda _: [write_config(file, 0), "--poll-seconds", "0"], name)

    def reload(launch: Launch) -> None:
        with closing(http.client.HTTPConnection(HOST, launch.rest_port, REPLY_TIMEOUT_S)) as connection:
            for turn in range(1, RELOADS + 1):
                write_config(file, turn)
                connection.request("POST", "/v1/config/reload")
                response = connection.getresponse()
                reply = response.read()
                if response.status != 200:
                    raise BenchmarkError(f"reload {turn} answered {response.status}: {reply[:200]!r}")

    def measure(seconds: float) -> Sample:
        with server.turn() as launch, ThreadPoolExecutor(1) as pool:
            reply_size, before = len(ask(launch, call)), float(server.memory()[RSS])
            reloads = pool.submit(reload, launch)
            runs = [wrk(launch, call, reply_size, IN_FLIGHT, seconds)]
            while not reloads.done():
                runs.append(wrk(launch, call, reply_size, IN_FLIGHT, seconds))
            reloads.result()
            ask(launch, call)
            during, memory = runs[:-1] or runs, server.memory()  # the last run outlasted the reloads
        load: Sample = {key: median(float(run[key]) for run in during) for key in (RATE, P99)}
        return load | memory | {"RSS growth MB": float(memory[RSS]) - before}

    return Contender(name, measure, server.stop)


def cases() -> Iterator[Case]:
    for name, model in (("changed", DENSE), ("untouched", ADD_ONE)):
        call = infer("rest", model, floats(WIDTH))
        steady = tensorgate.server(lambda folder: [write_config(folder / "config.json", 0)], "no-reloads")
        yield Case(
            name,
            f"{RELOADS} reloads a round, with REST calls to a model that they leave {name}",
            [reloading("tensorgate", call), under_load(steady, call, IN_FLIGHT)],
            [
                Target("no-reloads", at_most=1.25, metric=RSS),
                Target("no-reloads", at_least=0.8 if name == "untouched" else None),
            ],
        )
