"""A cluster whose nodes are separate hosts to each other, in network namespaces."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import pytest

from tests.support import hosts, models, ray_cluster
from tests.support import server as support
from tests.support.handlers import handler
from tests.support.pipelines import node, pipeline
from tests.support.ray_cluster import eventually, metric
from tests.support.server import serve

pytestmark = [pytest.mark.system, pytest.mark.xdist_group("ray"), pytest.mark.timeout(600)]

MAX_CALLS = 20_000
"""For each caller."""
SPREAD = {"replicas": 2, "max_per_node": 1, "resources": {"spot": 1}, "retries": 2}
NODES = [node("add", "plus", {"x": "request.x"}), node("own", "twice.py:predict", {"x": "add.y"}, "output")]
CONFIG = {
    "model_config_list": [{"config": {"name": "plus", "base_path": "plus", "ray": SPREAD}}],
    "pipeline_config_list": [pipeline("both", NODES, {"y": "own.output"}, ["x"]) | {"ray": SPREAD}],
}
ANSWERS = {"plus": lambda x: x + 1, "both": lambda x: 2 * (x + 1)}


def test_no_call_fails_when_a_host_is_cut_off_and_its_replicas_serve_again_when_it_returns(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(support, "PATIENCE_S", max(240, support.PATIENCE_S))
    models.write(tmp_path / "plus/1/model.onnx", models.add(1))
    handler(tmp_path / "twice.py", "def predict(x: Floats) -> Floats:\n    return 2 * x")
    config = models.write(tmp_path / "config.json", json.dumps(CONFIG))
    stop, answered = threading.Event(), []

    def ask(model, caller):
        with httpx.Client(base_url=server.http.base_url, timeout=60, trust_env=False) as client:
            for x in range(caller * MAX_CALLS, (caller + 1) * MAX_CALLS):
                reply = client.post(f"/v1/models/{model}:predict", json={"instances": [[x]]})
                assert reply.json() == {"predictions": [[ANSWERS[model](x)]]}
                answered.append(model)
                if stop.wait(0.05):
                    return

    def serving_on(replicas):
        def checked(condition):
            return eventually(lambda: [each.result() for each in callers if each.done()] or condition())

        checked(lambda: all(metric(server, "replicas", model) == replicas for model in ANSWERS))
        seen = len(answered)
        checked(lambda: all(answered[seen:].count(model) > 20 for model in ANSWERS))

    with hosts.network(3) as (head, near, far), head.entered(), ray_cluster.running(head) as cluster:
        cluster.add_node("near", near, spot=2)
        cluster.add_node("far", far, spot=2)
        with (
            serve(config, "--ray", cluster.address, "--ray-port", 7000, env=cluster.environment) as server,
            ThreadPoolExecutor(8) as pool,
        ):
            sockets = psutil.net_connections("tcp")
            assert {each.laddr.ip for each in sockets if each.laddr.port == 7000} == {head.address}
            pids = dict(cluster.replicas("plus"))
            assert Path(f"/proc/{pids['far']}/ns/net").samefile(far.file)
            callers = [pool.submit(ask, model, number) for number, model in enumerate([*ANSWERS] * 4)]
            try:
                serving_on(2)
                far.cut_off()
                serving_on(1)
                assert sum(metric(server, "replica_retries_total", model) for model in ANSWERS) > 0
                assert server.http.get("/v2/health/ready").status_code == 200
                far.plug_in()
                serving_on(2)
            finally:
                stop.set()
                print(server.output)
            for caller in callers:
                caller.result()
