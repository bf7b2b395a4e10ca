"""What needs Ray, but no cluster of several nodes."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from tensorgate.scaling.ray.connection import LOOPBACK_VARIABLES
from tests.support import models
from tests.support.ray_cluster import PATIENT, listening_hosts
from tests.support.server import eventually, serve
from tests.support.workers import is_gone

pytestmark = [pytest.mark.system, pytest.mark.xdist_group("ray")]

BUILD_SAMPLES = """
import sys, yaml
from ray.serve.schema import ServeDeploySchema
from tensorgate.ray_serve import build

plain, (service, _) = yaml.safe_load(open("serve.yaml")), yaml.safe_load_all(open("rayservice.yaml"))
for config in (plain, yaml.safe_load(service["spec"]["serveConfigV2"])):
    [application] = ServeDeploySchema(**config).applications
    assert application.import_path == "tensorgate.ray_serve:build"
    assert build(application.args)._bound_deployment.name == application.deployments[0].name
build({"arguments": "models --port 80"})
"""

ONE_BAD_APPLICATION = """
import time
from unittest import mock
from tensorgate.scaling.ray import deployer

deployer.ABSENT_S = 0.6
deployer.serve, deployer.ray = mock.Mock(), mock.Mock()
deployer.serve.status.return_value.applications = {}
deployer.serve.run_many.side_effect = [RuntimeError("no controller"), None, None]
actor, wanted = deployer.Deployer(), deployer.Application({}, b"")
health = actor.want("front", {"a": wanted, "b": wanted})
[failed] = [name for name in "ab" if health[name].failed]
assert "no controller" in health[failed].message
while actor.want("front", {failed: wanted})[failed].failed:  # until its next sweep
    time.sleep(0.01)
assert deployer.serve.run_many.call_count == 3
"""


def run_apart(script):
    """Importing Ray changes a process's path and environment."""
    subprocess.run(
        [sys.executable, "-c", script], env=os.environ | LOOPBACK_VARIABLES, check=True, timeout=120
    )


def test_an_application_that_cannot_be_deployed_fails_alone_and_is_tried_again():
    run_apart(ONE_BAD_APPLICATION)


def test_a_local_cluster_stays_on_loopback_and_ends_with_its_front(tmp_path):
    models.write(tmp_path / "plus/1/model.onnx", models.add(1))
    entry = {"name": "plus", "base_path": "plus", "ray": {"in_front": True}}
    config = models.write(tmp_path / "config.json", json.dumps({"model_config_list": [{"config": entry}]}))
    with (
        tempfile.TemporaryDirectory(prefix="ray", dir="/tmp") as folder,
        serve(config, "--ray", "local", env=os.environ | PATIENT | {"RAY_TMPDIR": folder}) as server,
    ):
        assert server.http.post("/v1/models/plus:predict", json={"instances": [[1]]}).json() == {
            "predictions": [[2]]
        }
        assert listening_hosts(server.process.pid) == {"127.0.0.1"}
        [private] = Path(folder).glob("ray-*")
        assert private.stat().st_mode & 0o777 == 0o700
        assert (private / "r/session_latest/sockets/raylet").is_socket()
        logs = {file.name for file in (private / "r/session_latest/logs").iterdir()}
        assert "raylet.out" in logs
        assert not logs & {"dashboard.log", "dashboard.err"}, (
            "that process asks the clouds' metadata services"
        )
        node = psutil.Process(server.process.pid).children()
        [replicas_folder] = {each.environ()["TMPDIR"] for each in node if each.name() == "raylet"}
        assert server.stop() == 0
    assert not Path(replicas_folder).exists()
    assert node
    eventually(
        lambda: all(map(is_gone, node))
    )  # Ray kills one that is slow to stop, and does not wait for it


def test_the_samples_build_and_a_flag_that_cannot_work_is_refused():
    result = subprocess.run(
        [sys.executable, "-c", BUILD_SAMPLES],
        cwd=Path(__file__).parents[2] / "deploy/ray",
        env=os.environ | LOOPBACK_VARIABLES,
        capture_output=True,
        text=True,
    )
    assert "--port cannot be used here" in result.stderr.splitlines()[-1]
