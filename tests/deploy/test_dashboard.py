"""A real Prometheus scrapes a real server, and answers each of the dashboard's queries."""

import json
import math
import re
import signal
from contextlib import contextmanager
from pathlib import Path

import httpx
import psutil
import pytest

from tests.support import hub_models
from tests.support.models import add, write
from tests.support.server import PATIENCE_S, Server, eventually, serve

pytestmark = pytest.mark.system

DASHBOARD = json.loads((Path(__file__).parents[2] / "deploy/grafana/tensorgate.json").read_text())
VARIABLES = {"$job": "tensorgate", "$model": ".+", "$__rate_interval": "5m"}
REQUEST = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 1], "data": [1]}]}


def queries():
    """Each with the labels that the dashboard reads from its answer."""
    for variable in DASHBOARD["templating"]["list"]:
        if asked := re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]):
            yield asked[1], {asked[2]}
    for panel in DASHBOARD["panels"]:
        for target in panel.get("targets", ()):
            yield target["expr"], set(re.findall(r"{{(\w+)}}", target["legendFormat"]))


@contextmanager
def prometheus(command, folder, target):
    """A client for a Prometheus that scrapes `target`."""
    job = {"job_name": "tensorgate", "static_configs": [{"targets": [target]}]}
    config = write(
        folder / "prometheus.json",
        json.dumps({"global": {"scrape_interval": "1s"}, "scrape_configs": [job]}),
    )
    flags = f"--config.file={config}", "--web.listen-address=127.0.0.1:0"
    running = Server(*flags, command=[command], cwd=folder, env={})
    try:
        running.wait_for("Server is ready")
        sockets = [each for each in psutil.net_connections("tcp") if each.pid == running.process.pid]
        [address] = (f"127.0.0.1:{each.laddr.port}" for each in sockets if each.status == psutil.CONN_LISTEN)
        with httpx.Client(base_url=f"http://{address}", trust_env=False, timeout=PATIENCE_S) as client:
            yield client
    finally:
        running.stop(signal.SIGKILL)


@pytest.mark.timeout(hub_models.FIRST_PULL_S)
def test_every_query_gets_numbers_with_the_labels_that_it_shows(program, tmp_path):
    command = program("prometheus")
    models, llm = tmp_path / "models", hub_models.pulled(hub_models.SMOLLM2)
    for name in ("tried", "held"):
        write(models / name / "1/model.onnx", add())
    flags = ["--memory-budget", "16GiB", "--canary-percent", 50, "--promote-after", 0]

    def is_answered(query, labels):
        expression = re.sub(r"\$\w+", lambda name: VARIABLES[name[0]], query)
        reply = client.get("/api/v1/query", params={"query": expression}).json()
        assert reply["status"] == "success", (query, reply)
        return any(
            labels <= series["metric"].keys() and math.isfinite(float(series["value"][1]))
            for series in reply["data"]["result"]
        )

    with (
        serve(models, f"llm={llm}", *flags) as server,
        prometheus(command, tmp_path, server.address) as client,
    ):

        def call():
            for name in ("tried", "held"):
                server.http.post(f"/v2/models/{name}/infer", json=REQUEST).raise_for_status()
            server.http.post("/v2/models/tried/infer", json={"inputs": []})
            completion = {"model": "llm", "prompt": "One, two,", "max_tokens": 3}
            server.http.post("/v1/completions", json=completion).raise_for_status()

        call()
        write(models / "tried/2/model.onnx", add(2))
        write(models / "held/2/model.onnx", add(math.nan))
        waiting = list(queries())
        assert len(waiting) > 20

        def all_answered():
            call()
            waiting[:] = [each for each in waiting if not is_answered(*each)]
            return not waiting

        try:
            eventually(all_answered)
        except AssertionError as error:
            error.add_note(f"no data for: {waiting}")
            raise
