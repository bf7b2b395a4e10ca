"""A backend from another package serves its own format and its own task, wherever the model runs."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.server import serve

EXAMPLE = Path(__file__).parents[2] / "examples/backend"

pytestmark = pytest.mark.system


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    target = tmp_path_factory.mktemp("site")
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "--quiet", "--target", target, EXAMPLE], check=True
    )
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(target), *sys.path[1:]])}


@pytest.mark.parametrize("flags", ["", "--isolation process", "--workers 2", "--ray local"])
def test_the_example_serves_its_format_and_its_task(environment, flags):
    with serve(EXAMPLE / "parabola.poly", *flags.split(), env=environment) as server:
        tensor = {"name": "x", "shape": [2], "datatype": "FP64", "data": [0, 3]}
        inferred = server.http.post("/v2/models/parabola/infer", json={"inputs": [tensor]})
        solved = server.http.post("/v2/models/parabola/tasks/solve", json={"y": 5})
        refused = server.http.post("/v2/models/parabola/tasks/solve", json={"y": "five"})
    assert inferred.json()["outputs"][0]["data"] == [-4, 5]
    assert solved.json() == {"x": [-3, 3]}
    assert (refused.status_code, "$.y" in refused.text) == (400, True)
