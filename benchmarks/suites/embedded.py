"""What a call from Python or C costs in the caller's own process, beside the bare runtime's."""

import json
import subprocess
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path

import numpy as np

import tensorgate
from benchmarks import CACHE, BenchmarkError
from benchmarks.calls import compare
from benchmarks.cases import P50, RSS, Case, Contender, Sample, Target, timing
from benchmarks.direct import best_alone, time_calls
from benchmarks.models import ADD_ONE, MINILM, Model, Tensors, floats, tokens
from tensorgate.capi.build import build

FOLDER = CACHE / "embedded"
SOURCE = Path(__file__).parent.parent / "servers/programs/c_calls.cpp"
DATATYPES = {"float32": 2, "int64": 4}
ENDLESS = 10**9
THREADS = 8


def from_python(model: Model, inputs: Tensors) -> Contender:
    @cache
    def engine() -> tensorgate.Engine:
        return tensorgate.Engine(f"model={model.path}")

    def measure(seconds: float) -> Sample:
        call = partial(engine().infer, "model", inputs)
        sample = time_calls([call], seconds)
        compare(call(), model.answer(inputs))
        return sample

    def close() -> None:
        if engine.cache_info().currsize:
            engine().close()
            engine.cache_clear()

    return Contender("python", measure, close)


@cache
def program() -> Path:
    header, library, _ = build(FOLDER)
    flags = ["-std=c++17", "-O2", "-pthread", f"-I{header.parent}", f"-Wl,-rpath,{library.parent}"]
    subprocess.run(["c++", *flags, SOURCE, library, "-o", FOLDER / SOURCE.stem], check=True)
    return FOLDER / SOURCE.stem


def run_c(model: Model, inputs: Tensors, threads: int, calls: int, seconds: float) -> np.ndarray:
    """The numbers that the program prints. It checks every answer itself."""
    command = [program(), threads, calls, seconds]
    entry = {"name": "model", "base_path": str(model.path), "runtime": "onnxruntime"}
    (FOLDER / "config.json").write_text(json.dumps({"model_config_list": [{"config": entry}]}))
    min(model.answer(inputs).items())[1].tofile(FOLDER / "expected")
    for name, row in inputs.items():
        row.tofile(FOLDER / name)
        command += [name, DATATYPES[row.dtype.name], row.size]
    done = subprocess.run(list(map(str, command)), cwd=FOLDER, capture_output=True, text=True, check=False)
    if done.returncode:
        raise BenchmarkError(done.stderr)
    return np.array(done.stdout.split(), float)


def from_c(model: Model, inputs: Tensors) -> Contender:
    def measure(seconds: float) -> Sample:
        times = run_c(model, inputs, 1, ENDLESS, seconds)[1:-1]  # as `time_calls` does, skip the first
        return timing(1 / times.mean(), times)

    return Contender("c", measure)


def after_c_calls(calls: int) -> Contender:
    def measure(_seconds: float) -> Sample:
        return {RSS: run_c(ADD_ONE, floats(10), THREADS, calls // THREADS, ENDLESS)[-1] / 1e6}

    return Contender(f"c-{calls}-calls", measure)


def cases() -> Iterator[Case]:
    for name, title, model, inputs, limits in [
        ("add-one", "add one to 10 floats", ADD_ONE, floats(10), {"python": 3, "c": 6}),
        ("minilm", "all-MiniLM-L6-v2, 16 tokens", MINILM, tokens(16), {"python": 1.05, "c": 1.05}),
    ]:
        yield Case(
            name,
            f"In process: {title}",
            [from_python(model, inputs), from_c(model, inputs), best_alone(model, inputs)],
            [Target("bare-runtime", at_most=limit, metric=P50, subject=api) for api, limit in limits.items()],
        )
    early, late = after_c_calls(10_000), after_c_calls(100_000)
    yield Case(
        "memory",
        f"In process: memory after C calls from {THREADS} threads",
        [early, late],
        [Target(early.name, at_most=1.01, metric=RSS, subject=late.name)],
    )
