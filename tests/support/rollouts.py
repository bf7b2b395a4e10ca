"""Models that go wrong in known ways, and an engine in which to roll them out."""

import asyncio
from pathlib import Path

import numpy as np

from tensorgate.config.rollouts import RolloutSettings, state_folder
from tensorgate.config.specs import ModelSpec
from tensorgate.core.servable import Call
from tensorgate.engine import ServerCore
from tensorgate.repository.stores import Stores
from tests.support.models import write
from tests.support.pipelines import onnx_text


def table(size, value):
    """y = value for each whole x below `size`. Any other x fails."""
    values = ", ".join([str(value)] * size)
    return onnx_text(
        f"(float[n] x) => (float[n] y) <float[{size}] t = {{{values}}}>"
        "{ i = Cast<to=7>(x) y = Gather(t, i) }"
    )


def good(value):
    return table(10, value)


def short(value):
    """Fails from x = 3 up, where `good` answers."""
    return table(3, value)


def nan_above_3():
    return onnx_text("(float[n] x) => (float[n] y) <float k = {3}> { d = Sub(k, x) y = Sqrt(d) }")


def renamed():
    return onnx_text("(float[n] z) => (float[n] y) { y = Identity(z) }")


def python(body):
    return (
        "import pathlib, time\nimport numpy as np\nfrom tensorgate.errors import InvalidArgument\n"
        "F = np.typing.NDArray[np.float32]\n"
        f"def predict(x: F) -> dict[str, F]:\n    {body}\n    return {{'y': x}}\n"
    )


def gated(folder):
    """A model that says when its load has begun, and then waits for the file `go`."""
    begun, go = (f"pathlib.Path({str(folder / name)!r})" for name in ("begun", "go"))
    return f"{python('pass')}{begun}.touch()\nwhile not {go}.exists(): time.sleep(0.01)\n"


def put(folder, version, model):
    write(folder / str(version) / ("model.py" if isinstance(model, str) else "model.onnx"), model)


def engine_for(source, rollout_state=None, **settings):
    """It never polls, so a test says when it looks: `reload` at once, or `repository.sync` as a poll does."""
    defaults = ModelSpec(name="", rollout=RolloutSettings(**settings))
    stores = Stores(Path(rollout_state) if rollout_state else state_folder())
    return ServerCore(source, poll_seconds=0, threads=2, defaults=defaults, stores=stores)


def ask(engine, x, name="m", version=None, key="x", **options):
    """The version that answers, and its answer."""

    async def call():
        with engine.lease(name, version, Call(**options)) as model:
            outputs = await model.infer({key: x if isinstance(x, np.ndarray) else np.float32([x])})
            return model.version, next(iter(outputs.values())).flat[0]

    return asyncio.run(call())


def status(engine, name="m"):
    [found] = engine.repository.rollouts(name)
    return found


def command(engine, what):
    return engine.repository.command("m", what)


def held(engine, name="m"):
    return {each["version"]: each["cause"] for each in status(engine, name)["held"]}
