"""A run that nobody waits for stops, and leaves the others alone."""

import time
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import onnx
import pytest

from tensorgate.backends import registry
from tensorgate.config.openvino import OpenVINOOptions
from tensorgate.config.specs import ModelSpec
from tensorgate.core.servable import Call
from tensorgate.errors import Aborted

LOOP = """Loop(steps, yes, x) <body = body (int64 i, bool c, float[1] before) => (bool d, float[1] after) {
    d = Identity(c)
    after = Add(before, x)
}>"""
IN_A_BRANCH = f"""If(go) <
    then_branch = long () => (float[1] counted) {{ counted = {LOOP} }},
    else_branch = short () => (float[1] same) {{ same = Identity(x) }}
>"""
ENDLESS = 2**31 - 1


@pytest.mark.parametrize("node", [LOOP, IN_A_BRANCH], ids=["loop", "branch"])
@pytest.mark.parametrize(
    ("runtime", "shape"), [("onnxruntime", None), ("openvino", None), ("openvino", "auto")]
)
def test_an_endless_loop_stops(tmp_path, node, runtime, shape):
    text = f"""<ir_version: 10, opset_import: ["": 18]>
    count (int64 steps, float[1] x) => (float[1] y) <bool yes = {{1}}, int64 none = {{0}}> {{
        go = Greater(steps, none)
        y = {node}
    }}"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
    spec = ModelSpec(
        name="m",
        slots=2,
        runtime=runtime,
        openvino=OpenVINOOptions(shape=shape, cache_dir=str(tmp_path / "cache")),
    )
    registry.load_runner(tmp_path / "model.onnx", spec, 2).close()  # which may fill the cache
    runner = registry.load_runner(tmp_path / "model.onnx", spec, 2)

    def count(steps, call):
        return runner.run({"steps": np.array(steps), "x": np.ones(1, np.float32)}, call)["y"]

    calls, runs = [Call(), Call()], []
    with ThreadPoolExecutor(2) as threads:
        for call in calls:  # in turn, since OpenVINO may give both one stream, and the first must hold it
            began = time.process_time()
            runs.append(threads.submit(count, ENDLESS, call))
            while time.process_time() - began < 0.1:  # by when it is well inside the loop
                assert not wait(runs, 0.01).done
        for call, run in zip(calls, runs, strict=True):
            assert not wait([run], 0.02).done
            call.abandoned = True
            runner.interrupt(call)
            assert isinstance(run.exception(30), Aborted)
    assert count(3, Call()) == 4
