"""Whether `tensorgate tune` chooses as well as trying everything does. Real servers judge the choices."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import cache
from itertools import count
from pathlib import Path

import numpy as np

from benchmarks import CACHE, CORES, BenchmarkError
from benchmarks.calls import infer
from benchmarks.cases import Case, Contender, Sample, Target
from benchmarks.load import under_load
from benchmarks.models import MINILM, Model, Tensors, tokens
from benchmarks.resnet import RESNET, picture
from benchmarks.servers import tensorgate
from tensorgate.cli.measuring.samples import InputOptions
from tensorgate.cli.measuring.tuning.candidates import Candidates
from tensorgate.cli.measuring.tuning.measurement import Goal
from tensorgate.cli.measuring.tuning.subject import find_subject

IN_FLIGHT = 32
SWEEP_SECONDS = 0.5
FINALISTS = 3
TUNE_SECONDS = 40
"""Less than the command's default, which keeps the suite short and only makes its task harder."""


def tuned(model: Model, inputs: Path) -> dict:
    """The keys that the command chooses."""
    with tempfile.TemporaryDirectory() as folder, (CACHE / f"logs/tune-{model.name}.log").open("w") as log:
        command = ["-m", "tensorgate", "tune", model.path, f"--inputs={inputs}", "--json=found.json"]
        command.append(f"--seconds={TUNE_SECONDS}")
        if subprocess.run([sys.executable, *command], cwd=folder, stdout=log, stderr=log).returncode:
            raise BenchmarkError(f"tune failed; see {log.name}")
        return json.loads(Path(folder, "found.json").read_bytes())["chosen"]


def exhaustive(model: Model, inputs: Path) -> dict:
    """The keys of the best of every layout with every batch limit. The leaders run again, to be sure."""
    subject = find_subject(str(model.path), None)
    with Candidates(subject, InputOptions([inputs]), Goal(IN_FLIGHT), CORES, None) as candidates:
        default, *others = candidates.layouts()
        layouts = [default, *filter(candidates.admit, others)]
        limits = [limit for layout in layouts for limit in candidates.batch_limits(layout)]

        field = [*layouts, *filter(candidates.admit, limits)]
        totals = dict.fromkeys(field, 0.0)
        for keep in (len(field) // 2, FINALISTS, FINALISTS, 1):
            field.reverse()
            for settings in field:
                totals[settings] += candidates.score(settings, SWEEP_SECONDS)
            leaders = sorted(field, key=totals.__getitem__)[-keep:]
            field = [settings for settings in field if settings in leaders]
        return field[0].keys()


def contenders(model: Model, inputs: Tensors) -> list[Contender]:
    """Those that chose the same keys share one server and its runs, since only noise could part them."""
    served: dict[str, tuple[Contender, list[Sample]]] = {}

    def contender(name: str, search: Callable[[Model, Path], dict]) -> Contender:
        turns = count()

        @cache
        def choice() -> str:
            (CACHE / "logs").mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory() as folder:
                np.savez(file := Path(folder, "inputs.npz"), **inputs)
                return json.dumps(search(model, file))

        def config(folder: Path) -> list[Path]:
            entry = {"name": model.name, "base_path": str(model.path)} | json.loads(choice())
            (file := folder / "config.json").write_text(
                json.dumps({"model_config_list": [{"config": entry}]})
            )
            return [file]

        def measure(seconds: float) -> Sample:
            if choice() not in served:
                call = infer("grpc", model, inputs)
                served[choice()] = under_load(tensorgate.server(config, name), call, IN_FLIGHT), []
            server, runs = served[choice()]
            if (turn := next(turns)) == len(runs):
                runs.append(server.measure(seconds))
            shared = "" if server.name == name else f", the same runs as {server.name}"
            return runs[turn] | {"note": f"`{choice()}`{shared}"}

        def close() -> None:
            while served:
                served.popitem()[1][0].close()

        return Contender(name, measure, close)

    return [
        contender("tensorgate-tuned", tuned),
        contender("exhaustive", exhaustive),
        contender("default", lambda *_: {}),
    ]


def cases() -> Iterator[Case]:
    targets = [
        Target("exhaustive", at_least=0.9, subject="tensorgate-tuned"),
        Target("default", at_least=1, subject="tensorgate-tuned"),
    ]
    for model, title, inputs in ((MINILM, "all-MiniLM-L6-v2", tokens(16)), (RESNET, "ResNet-50", picture())):
        yield Case(model.name, f"Tuning {title}, gRPC, 32 in flight", contenders(model, inputs), targets)
