"""A thousand models in a budget that holds fifty, memory after unloading, and memory under changing shapes.

These are sizes and not rates, so each case is measured once, whatever the number of rounds.
"""

import json
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import cache, partial
from http.client import HTTPConnection
from itertools import product
from pathlib import Path
from statistics import median

import numpy as np
import onnx
import psutil

from benchmarks import CACHE, BenchmarkError
from benchmarks.calls import kserve_rest
from benchmarks.cases import READY, RSS, Case, Contender, Sample, Target
from benchmarks.load import REPLY_TIMEOUT_S, ask
from benchmarks.process import HOST, Server
from benchmarks.servers import tensorgate

FOLDER = CACHE / "models/memory"
MODELS, FITTING, CLIENTS = 1000, 50, 2
SMALL_WIDTH, LARGE_WIDTH, LARGE_LAYERS = 256, 1024, 16
IDLE_S = 4
SHAPES = 1500
RUNTIMES = ("onnxruntime", "openvino")


def save(path: Path, signature: str, body: str, weights: dict[str, np.ndarray]) -> None:
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 17]> m {signature} {{ {body} }}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(w, name) for name, w in weights.items())
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path)


def save_scaling(path: Path, factor: int, width: int, layers: int = 1) -> None:
    """y = factor * x, through dense layers that differ, so that no runtime can share their weights."""
    shifts = [*range(1, layers), -sum(range(layers))]
    weights = {f"w{n}": np.roll(np.eye(width, dtype=np.float32), shift, 1) for n, shift in enumerate(shifts)}
    weights["w0"] *= factor
    names = ["x", *(f"h{n}" for n in range(1, layers)), "y"]
    body = " ".join(f"{names[n + 1]} = MatMul({names[n]}, w{n})" for n in range(layers))
    save(path, f"(float[n, {width}] x) => (float[n, {width}] y)", body, weights)


def check_scaling(server: Server, name: str, factor: int, width: int) -> float:
    """Returns the seconds that the call took."""
    x = np.arange(width, dtype=np.float32)[None]
    call, began = kserve_rest(name, {"x": x}, lambda: {"y": x * factor}), time.perf_counter()
    ask(server.launch, call)
    return time.perf_counter() - began


def request(server: Server, method: str, path: str) -> str:
    with closing(HTTPConnection(HOST, server.launch.rest_port, REPLY_TIMEOUT_S)) as connection:
        connection.request(method, path)
        response = connection.getresponse()
        reply = response.read().decode()
    if response.status != 200:
        raise BenchmarkError(f"{path} answered {response.status}: {reply[:200]}")
    return reply


@contextmanager
def running(*arguments: str | Path) -> Iterator[tuple[Server, float]]:
    server = tensorgate.server(lambda _: arguments, "memory")
    try:
        yield server, server.start()
    finally:
        server.stop()


def process_of(server: Server) -> psutil.Process:
    (child,) = (
        each for each in psutil.Process().children() if str(server.launch.rest_port) in each.cmdline()
    )
    return child


def thousand() -> dict[str, Sample]:
    folder = FOLDER / "thousand"
    if not (folder / f"m{MODELS}").exists():
        for number in range(1, MODELS + 1):
            save_scaling(folder / f"m{number}/1/model.onnx", number, SMALL_WIDTH)

    def call(server: Server, number: int) -> float:
        return check_scaling(server, f"m{number}", number, SMALL_WIDTH)

    with running(folder, "--memory-budget", "1TiB") as (server, _):
        for number in range(1, FITTING + 1):
            call(server, number)
        budget = process_of(server).memory_info().rss

    with running(folder, "--memory-budget", str(budget)) as (server, ready_s):
        process = process_of(server)

        def first_call(number: int) -> tuple[float, int]:
            return call(server, number), process.memory_info().rss

        with ThreadPoolExecutor(CLIENTS) as pool:
            seconds, sizes = zip(*pool.map(first_call, range(1, MODELS + 1)), strict=True)
        before = sum(process.cpu_times()[:2])
        time.sleep(IDLE_S)
        idle_cpu_s = sum(process.cpu_times()[:2]) - before
        index = json.loads(request(server, "POST", "/v2/repository/index"))
    sample: Sample = {
        RSS: max(sizes) / 1e6,
        READY: ready_s,
        "first call ms": median(seconds) * 1000,
        "in memory": sum(row["reason"] != "dormant" for row in index),
        "idle CPU ms a poll": idle_cpu_s / IDLE_S * 1000,
    }
    return {"tensorgate": sample, "budget": {RSS: budget / 1e6}}


def unloading() -> dict[str, Sample]:
    """A small model on each runtime stays, so that both figures include the libraries."""
    folder = FOLDER / "unloading"
    save_scaling(folder / "small.onnx", 2, SMALL_WIDTH)
    save_scaling(folder / "large.onnx", 3, LARGE_WIDTH, LARGE_LAYERS)
    sizes = {"small": (2, SMALL_WIDTH), "large": (3, LARGE_WIDTH)}

    def configure(*wanted: str) -> Path:
        entries = [
            {"config": {"name": f"{size}-{runtime}", "base_path": f"{size}.onnx", "runtime": runtime}}
            for size, runtime in product(wanted, RUNTIMES)
        ]
        (folder / "config.json").write_text(json.dumps({"model_config_list": entries}))
        return folder / "config.json"

    def serve(server: Server, *wanted: str) -> float:
        configure(*wanted)
        request(server, "POST", "/v1/config/reload")
        for size, runtime in product(wanted, RUNTIMES):
            check_scaling(server, f"{size}-{runtime}", *sizes[size])
        return float(server.memory()[RSS])

    with running(configure("small"), "--poll-seconds", "0") as (server, _):
        before = serve(server, "small")
        for _ in range(3):
            loaded, after = serve(server, "small", "large"), serve(server, "small")
    return {"tensorgate": {RSS: after}, "before": {RSS: before}, "loaded": {RSS: loaded}}


def changing_shapes(runtime: str) -> dict[str, Sample]:
    """y = x, through convolutions, for which OpenVINO compiles a kernel at each new shape."""
    file, kernel = FOLDER / "shapes.onnx", np.zeros((1, 1, 3, 3), np.float32)
    kernel[0, 0, 1, 1] = 1
    body = "a = Conv<pads=[1,1,1,1]>(x, k) b = Relu(a) y = Conv<pads=[1,1,1,1]>(b, k)"
    save(file, "(float[1, 1, h, w] x) => (float[1, 1, h, w] y)", body, {"k": kernel})
    shapes = np.random.default_rng(0).permutation(list(product(range(1, 61), repeat=2)))[: 2 * SHAPES]
    sizes = []
    with running(f"m={file}", "--runtime", runtime, "--threads", "1") as (server, _):
        for half in np.split(shapes, 2):
            for height, width in half.tolist():
                x = np.full((1, 1, height, width), height, np.float32)
                ask(server.launch, kserve_rest("m", {"x": x}, partial(dict, y=x)))
            sizes.append(server.memory()[RSS])
    return {"tensorgate": {RSS: sizes[1]}, "halfway": {RSS: sizes[0]}}


def measured_once(experiment: Callable[[], dict[str, Sample]], *names: str) -> list[Contender]:
    once = cache(experiment)
    return [Contender(name, lambda _, name=name: once()[name]) for name in ("tensorgate", *names)]


def cases() -> Iterator[Case]:
    yield Case(
        "thousand",
        f"Highest RSS over {MODELS:,} models, in a budget that holds {FITTING}",
        measured_once(thousand, "budget"),
        [Target("budget", at_most=1.02, metric=RSS)],
    )
    yield Case(
        "unloading",
        "After loading and unloading two 64 MiB models three times",
        measured_once(unloading, "before", "loaded"),
        [Target("before", at_most=1.1, metric=RSS), Target("loaded", metric=RSS)],
    )
    for runtime in RUNTIMES:
        yield Case(
            f"shapes-{runtime}",
            f"After {2 * SHAPES:,} different input shapes on {runtime}",
            measured_once(partial(changing_shapes, runtime), "halfway"),
            [Target("halfway", at_most=1.05, metric=RSS)],
        )
