"""What `tensorgate tune --lower-precision` gains over the bare runtime's best at full precision."""

import json
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image
from sklearn.datasets import load_sample_image
from tokenizers import Tokenizer
from tritonclient.grpc import InferResult, service_pb2

from benchmarks import CACHE, BenchmarkError
from benchmarks.calls import Call, infer
from benchmarks.cases import Case, Contender, Sample, Target
from benchmarks.direct import best_batched
from benchmarks.load import ask, under_load
from benchmarks.models import MINILM, Model, Tensors, tokens
from benchmarks.resnet import RESNET, SIDE, picture
from benchmarks.servers import tensorgate
from benchmarks.suites.resnet import stretched

IN_FLIGHT = 32
TUNE_SECONDS = 20
"""Less than the command's default, which keeps the suite short and only makes its task harder."""
UNSEEN = 8
"""Rows that the command does not get. The server's answers to them are checked, and the last is the load."""

Check = Callable[[np.ndarray, np.ndarray], None]


@dataclass(frozen=True)
class Tuning:
    model: Model
    rows: Callable[[], Tensors]
    flags: Sequence[str]
    check: Check
    """Raises if a reply's output is too far from the runtime's own at full precision."""


def sentences() -> Tensors:
    """Each is cut to the 16 tokens that the other suites send."""
    who = (
        "The night nurse",
        "My oldest brother",
        "A retired pilot",
        "Nobody in the village",
        "Our new manager",
    )
    what = (
        "paid for the broken window",
        "missed the last ferry",
        "found an error in the report",
        "sang at the party",
    )
    when = (
        "while the storm moved slowly along the coast",
        "two days before the prices went up again",
        "because the printer had run out of paper",
        "and then went home to cook some rice",
    )
    tokenizer = Tokenizer.from_file(hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json"))
    tokenizer.enable_truncation(16)
    tokenizer.no_padding()
    ids = np.array([tokenizer.encode(" ".join(parts) + ".").ids for parts in product(who, what, when)])
    ids = np.random.default_rng(0).permutation(ids)
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def crops() -> Tensors:
    """Of the example's cat, and of a temple that comes with scikit-learn."""
    cat = Image.open(Path(__file__).parents[2] / "examples/resnet/cat.jpg")
    random, rows = np.random.default_rng(0), []
    for photograph in (Image.fromarray(load_sample_image("china.jpg")), cat) * 24:
        side = min(photograph.size) * random.uniform(0.85, 1)
        left, top = ((length - side) * random.uniform(0.3, 0.7) for length in photograph.size)
        pixels = np.asarray(photograph.resize((SIDE, SIDE), box=(left, top, left + side, top + side))) / 255
        rows.append(((pixels - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)).transpose(2, 0, 1))
    return {"pixel_values": np.array(rows, np.float32)}


def same_direction(expected: np.ndarray, got: np.ndarray) -> None:
    if not (cosine := np.vdot(expected, got) / np.linalg.norm(expected) / np.linalg.norm(got)) >= 0.98:
        raise BenchmarkError(f"a reply has a cosine of {cosine:.4f} to that at full precision")


def same_class(expected: np.ndarray, got: np.ndarray) -> None:
    same_direction(expected, got)
    if got.argmax() != expected.argmax():
        raise BenchmarkError(f"a reply has class {got.argmax()}; at full precision it is {expected.argmax()}")


def tuned(tuning: Tuning) -> Contender:
    model, rows, chosen = tuning.model, cache(tuning.rows), {}

    def config(folder: Path) -> list[Path]:
        np.savez(folder / "inputs.npz", **{name: x[:-UNSEEN] for name, x in rows().items()})
        command = [sys.executable, "-m", "tensorgate", "tune", f"{model.name}={model.path}", *tuning.flags]
        command += ["--inputs=inputs.npz", "--split", "--json=found.json", f"--seconds={TUNE_SECONDS}"]
        (CACHE / "logs").mkdir(parents=True, exist_ok=True)
        with (CACHE / f"logs/tune-{model.name}.log").open("w") as log:
            if subprocess.run(command, cwd=folder, stdout=log, stderr=log).returncode:
                raise BenchmarkError(f"tune failed; see {log.name}")
        tried = json.loads((folder / "found.json").read_bytes())["tried"]
        chosen.update(next(each for each in tried if each["chosen"]))
        return [folder / "config.json"]

    def call(row: int) -> Call:
        inputs = {name: x[[row]] for name, x in rows().items()}
        [(output, expected)] = model.answer(inputs).items()

        def check(reply: bytes) -> None:
            tuning.check(
                expected, InferResult(service_pb2.ModelInferResponse.FromString(reply)).as_numpy(output)
            )

        return replace(infer("grpc", model, inputs), check=check)

    server = tensorgate.server(config, "tensorgate-tuned")

    @cache
    def checked() -> Contender:
        calls = [call(row) for row in range(-UNSEEN, 0)]
        with server.turn() as launch:
            for each in calls:
                ask(launch, each)
        return under_load(server, calls[-1], IN_FLIGHT)

    def measure(seconds: float) -> Sample:
        sample, int8 = checked().measure(seconds), chosen["int8"]
        kind = (
            f"INT8 {int8['method']}, {len(int8['kept'])} of {int8['layers']} layers kept"
            if int8
            else "floats"
        )
        return sample | {"note": f"{kind}, error {chosen['error']:.2g}, `{json.dumps(chosen['settings'])}`"}

    return Contender(server.name, measure, server.stop)


def cases() -> Iterator[Case]:
    targets = [Target("bare-runtime", at_least=1.5, subject="tensorgate-tuned")]
    minilm = Tuning(MINILM, sentences, ["--lower-precision=0.02", "--measure=cosine"], same_direction)
    yield Case(
        "minilm",
        "all-MiniLM-L6-v2 tuned to a cosine of 0.98, 16 tokens, gRPC, 32 in flight",
        [tuned(minilm), best_batched(MINILM, tokens(16))],
        targets,
    )
    resnet = Tuning(RESNET, crops, ["--lower-precision=0.01", "--measure=top-class"], same_class)
    yield Case(
        "resnet",
        "ResNet-50 tuned to the same top class, gRPC, 32 in flight",
        [stretched(tuned(resnet)), stretched(best_batched(RESNET, picture(), batches=(1, 2, 4, 8)))],
        targets,
    )
