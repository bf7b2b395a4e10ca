"""The parent judges a rollout on the traffic of all workers, and its decisions outlive them."""

import pytest

from tests.support.models import add, write
from tests.support.server import eventually
from tests.support.workers import PATIENT, call, metric, replace, to_each, with_workers, workers


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("rollouts")
    write(root / "m/1/model.onnx", add(1))
    return root


@pytest.fixture(scope="module")
def server(root):
    with with_workers(
        root, "--canary-percent", 100, "--promote-after", 6, "--memory-budget", "4GiB", command=PATIENT
    ) as running:
        yield running


def state(client):
    return client.get("/v2/rollouts/m").json()


def test_budgets_are_divided_and_shown_whole(server):
    with to_each(server) as clients:
        assert [call(client, "m", 0) for client in clients] == [1, 1]
        assert metric(clients[0], "tensorgate_memory_budget_bytes") == 4 * 2**30
        assert metric(clients[0], "tensorgate_memory_resident_models") == 2


def test_a_trial_counts_every_workers_calls_and_a_rollback_outlives_every_worker(server, root):
    with to_each(server) as clients:
        write(root / "m/2/model.onnx", add(2))
        for client in clients:
            eventually(lambda client=client: call(client, "m", 0) == 2)
        assert [call(client, "m", 0) for client in clients] == [2, 2]
        assert [state(client)["trial"]["answered"] for client in clients] == [4, 4]
        assert [call(client, "m", 0) for client in clients] == [2, 2]
        eventually(lambda: state(clients[0])["default"] == 2)
        assert clients[1].post("/v2/rollouts/m/rollback").json()["default"] == 1
        assert [call(client, "m", 0) for client in clients] == [1, 1]
    for pid in workers(server):
        replace(server, pid)
    with to_each(server) as clients:
        assert [call(client, "m", 0) for client in clients] == [1, 1]
        assert [held["cause"] for held in state(clients[1])["held"]] == ["operator"]
        eventually(lambda: "operator" in clients[0].get("/metrics").text)
        assert metric(clients[0], "tensorgate_rollout_held", "operator") == 1
        assert clients[0].post("/v2/rollouts/m/promote").json()["default"] == 2
        assert [call(client, "m", 0) for client in clients] == [2, 2]


def test_a_bad_version_is_held_back_everywhere(server, root):
    with to_each(server) as clients:
        write(root / "m/3/model.onnx", add(float("nan")))
        eventually(
            lambda: [call(client, "m", 0) for client in clients] != [2, 2] or state(clients[1])["held"]
        )
        assert [(held["version"], held["cause"]) for held in state(clients[0])["held"]] == [(3, "nan")]
        assert [client.get("/v2/models/m").json()["versions"] for client in clients] == [["2"], ["2"]]
