"""One cluster of three nodes, and one front that the tests share. Each leaves both as it found them."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import numpy as np
import psutil
import pytest
import tritonclient.grpc
from onnx import TensorProto, helper
from tritonclient.utils import InferenceServerException

from tests.support import graphs, ir_models, models, ray_cluster
from tests.support import server as support
from tests.support.handlers import handler, ints, streamed
from tests.support.hub_models import FIRST_PULL_S, MINILM_ONNX, SMOLLM2, pulled
from tests.support.language import openai_client
from tests.support.pipelines import floats, node, pipeline
from tests.support.ports import reserved_port
from tests.support.ray_cluster import eventually, metric
from tests.support.server import infer, serve

pytestmark = [pytest.mark.system, pytest.mark.xdist_group("ray"), pytest.mark.timeout(FIRST_PULL_S)]

COUNT = """
def predict(limit: int) -> Iterator[int]:
    try:
        for number in range(limit):
            yield number
    finally:
        Path(__file__).with_name(f".left-{limit}").write_text(str(number))
"""
TALLY = """
self.total = getattr(self, "total", 0) + np.frombuffer(inputs[0], np.float32)
return [Tensor("y", self.total)]
"""
ELASTIC = {
    "replicas": 0,
    "max_replicas": 2,
    "target_ongoing": 2,
    "upscale_seconds": 0,
    "downscale_seconds": 3,
}
PLACEMENTS = {
    "plus": {"replicas": 2, "max_per_node": 1, "resources": {"spot": 1}},
    "rolled": {"resources": {"head": 1}},
    "horner": {"replicas": 2, "resources": {"head": 1}},
    "count": ELASTIC | {"resources": {"head": 1}},
    "tally": {"resources": {"head": 1}},
    "divide": {"resources": {"head": 1}},
}
SCALE = """
def predict(x: Floats, by: Floats) -> TypedDict("Scaled", {"y": Floats, "pid": Floats}):
    if (x < 0).any():
        raise InvalidArgument("it is negative")
    return {"y": x * by, "pid": np.array([os.getpid()], np.float32)}
"""
SCALED = [
    node("far", "plus", {"x": "request.v"}),
    node("own", "scale.py:predict", {"x": "far.y"}, "y pid", params={"by": "3"}),
]
CHAIN = [node("far", "plus", {"x": "request.v"}), node("near", "rolled", {"x": "far.y"})]


@pytest.fixture(scope="module")
def cluster():
    with (
        pytest.MonkeyPatch.context() as patch,
        ray_cluster.running(TENSORGATE_RAY_ABSENT_SECONDS="15") as made,
    ):
        patch.setattr(support, "PATIENCE_S", max(240, support.PATIENCE_S))  # every replica imports Ray
        made.add_node("first", spot=1)
        made.add_node("second", spot=1)
        yield made


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    models.write(folder / "plus/1/model.onnx", models.add(1))
    models.write(folder / "rolled/1/model.onnx", models.add(100))
    rows, division = (TensorProto.INT64, ["n"]), helper.make_node("Div", ["a", "b"], ["y"])
    models.write(
        folder / "divide/1/model.onnx", models.onnx_model([division], {"a": rows, "b": rows}, {"y": rows})
    )
    ir_models.save(folder / "horner/1", ir_models.horner())
    handler(folder / "count/1/model.py", COUNT)
    handler(folder / "scale.py", SCALE)
    graphs.python_graph(folder / "tally", TALLY)
    entries = [{"name": name, "base_path": name, "ray": ray} for name, ray in PLACEMENTS.items()]
    entries[0]["batching"] = {"max_size": 8, "max_wait_s": 0.02}
    entries[1]["rollout"] = {"watch_seconds": 2}
    entries[2]["stateful"] = True
    content = {
        "model_config_list": [{"config": entry} for entry in entries],
        "pipeline_config_list": [
            pipeline("chain", CHAIN, {"sum": "near.y"}),
            pipeline("scaled", SCALED, {"y": "own.y", "pid": "own.pid"})
            | {"ray": {"resources": {"head": 1}}},
        ],
    }
    return models.write(folder / "config.json", json.dumps(content))


@pytest.fixture(scope="module")
def server(cluster, config):
    with serve(config, "--ray", cluster.address, "--poll-seconds", 0.5, env=cluster.environment) as running:
        yield running
        print(running.output)


def step(client, sequence, x, **flags):
    return infer(client, "horner", {"x": floats([x])}, sequence_id=sequence, **flags).as_numpy("y").item()


@contextmanager
def under_load(server, model, added):
    """Callers that check every answer, each to a question of its own. Yields a wait for more answers."""
    stop, answered = threading.Event(), []

    def ask(caller):
        with server.client() as client:
            while not stop.wait(0.02):
                x = floats([[caller, len(answered)]])
                result = infer(client, model, {"x": x})
                version = int(result.get_response().model_version)
                assert result.as_numpy("y").tolist() == (x + added[version]).tolist()
                answered.append(version)

    with ThreadPoolExecutor(4) as pool:
        callers = [pool.submit(ask, number) for number in range(4)]

        def more():
            goal = len(answered) + 20
            eventually(lambda: len(answered) >= goal or [each.result() for each in callers if each.done()])
            return answered[-1]

        try:
            more()
            yield more
            more()
        finally:
            stop.set()
        for caller in callers:
            caller.result()


def test_tritonclient_works_unchanged(client):
    large = np.arange(400_000, dtype=np.float32).reshape(2, -1)  # of several chunks
    for x in (floats([[1, 2]]), large):
        np.testing.assert_array_equal(infer(client, "plus", {"x": x}).as_numpy("y"), x + 1)
    assert client.is_model_ready("plus")
    with pytest.raises(InferenceServerException, match="has type INT64; expected FP32"):
        infer(client, "plus", {"x": ints(1).reshape(1, 1)})


def test_replicas_on_loopback_nodes_listen_nowhere_else(server, cluster):
    assert cluster.listening_hosts() == {"127.0.0.1"}


def test_tensorflow_servings_rest_api_reaches_the_replicas(server):
    reply = server.http.post("/v1/models/plus:predict", json={"instances": [[1, 2]]})
    assert reply.json() == {"predictions": [[2, 3]]}


def test_replicas_batch_and_the_front_reports_it(server):
    with under_load(server, "plus", {1: 1}):
        eventually(
            lambda: metric(server, "batch_rows_sum", "plus") > metric(server, "batch_rows_count", "plus") + 9
        )
    eventually(lambda: metric(server, "replicas", "plus") == 2)
    assert metric(server, "inference_seconds_count", "plus") == metric(
        server, "request_seconds_count", "plus"
    )


def test_a_pipeline_spans_nodes(server, cluster):
    assert {name for name, _ in cluster.replicas("rolled")} == {"head"}
    assert "head" not in {name for name, _ in cluster.replicas("plus")}
    with server.client() as client:
        amount = infer(client, "rolled", {"x": floats([[0]])}).as_numpy("y").item()
        assert infer(client, "chain", {"v": floats([[5]])}).as_numpy("sum").tolist() == [[6 + amount]]


def test_a_pipelines_code_runs_in_a_replica(server, cluster, client):
    [(_, pid)] = cluster.replicas("scaled")
    result = infer(client, "scaled", {"v": floats([[5]])})
    assert (result.as_numpy("y").tolist(), result.as_numpy("pid").item()) == ([[18]], pid)
    with pytest.raises(InferenceServerException, match=r"node 'own'.*it is negative"):
        infer(client, "scaled", {"v": floats([[-5]])})
    eventually(lambda: metric(server, "replicas", "scaled") == 1)


def test_a_graph_session_keeps_its_order_and_outlives_a_refused_message(server):
    with graphs.stub(server.address) as service, graphs.Stream(service) as stream:
        stream.send(graphs.request("tally", 0, nothing=floats([1])))
        assert "there is no input 'nothing'" in next(stream).error_message
        for moment in range(1, 51):  # more than either direction's window
            stream.send(graphs.request("tally", moment, x=floats([moment])))
        replies = [graphs.packet(reply) for reply in stream.rest()]
    assert replies == [("y", moment, [moment * (moment + 1) / 2]) for moment in range(1, 51)]


def test_a_stream_arrives_whole_and_stops_when_its_client_leaves(server, config):
    with streamed(server, "count", {"limit": ints(40)}) as answer:
        assert [answer().as_numpy("output").item() for _ in range(40)] == list(range(40))
    with server.http.stream("POST", "/v2/models/count/generate_stream", json={"limit": 10**9}) as events:
        assert json.loads(next(events.iter_lines()).removeprefix("data: "))["output"] == 0
    eventually((config.parent / f"count/1/.left-{10**9}").exists)


def test_replicas_follow_the_load_up_and_down_to_none(server, cluster):
    with graphs.stub(server.address) as service, ExitStack() as streams:
        for _ in range(4):  # clients that do not read, so that their streams stay open
            stream = streams.enter_context(graphs.Stream(service))
            stream.send(graphs.request("count", limit=ints(10**8)))
        eventually(lambda: metric(server, "replicas", "count") == 2)
    eventually(lambda: metric(server, "replicas", "count") == 0 and not cluster.replicas("count"))
    assert server.http.get("/v2/models/count/ready").status_code == 200


def test_a_version_rolls_under_load_without_a_failed_request(server, cluster, config):
    with under_load(server, "rolled", {1: 100, 2: 200}) as more:
        models.write(config.parent / "rolled/2/model.onnx", models.add(200))
        eventually(lambda: more() == 2)
        eventually(
            lambda: not any(name.startswith("tensorgate:rolled:1:") for name in cluster.applications())
        )


def test_a_checked_rollout_holds_back_a_version_that_answers_nan(server, cluster, config):
    with under_load(server, "rolled", {1: 100, 2: 200}):
        bad = models.write(config.parent / "rolled/3/model.onnx", models.add(np.nan))
        eventually(lambda: "held back" in server.http.post("/v2/repository/index").text)
    shutil.rmtree(bad.parent)  # a later test's front has a state folder of its own
    eventually(lambda: not any(name.startswith("tensorgate:rolled:3:") for name in cluster.applications()))


def test_a_version_that_fails_in_its_replica_says_why_and_leaves_nothing(server, cluster, config):
    seen = len(server.lines)
    broken = handler(config.parent / "count/2/model.py", "raise KeyError('the weights are gone')")
    line = server.wait_for("model 'count' version 2 failed to load.*the weights are gone", seen)
    broken.unlink()
    broken.parent.rmdir()
    assert "Traceback" not in line
    assert server.http.get("/v2/models/count/versions/1/ready").status_code == 200
    eventually(lambda: not any(name.startswith("tensorgate:count:2:") for name in cluster.applications()))


def test_a_deadly_request_fails_alone_and_its_replica_lives(server, cluster):
    def divide(client, a, b):
        return infer(client, "divide", {"a": ints(a), "b": ints(b)}).as_numpy("y").item()

    def bystander():
        with server.client() as own:
            while not done.is_set():
                assert divide(own, 42, 7) == 6

    before, done = cluster.replicas("divide"), threading.Event()
    with ThreadPoolExecutor(1) as pool, server.client() as client:
        standing_by = pool.submit(bystander)
        try:
            with pytest.raises(InferenceServerException, match=r"INVALID_ARGUMENT.*crashes model 'divide'"):
                divide(client, -(2**63), -1)
        finally:
            done.set()
        standing_by.result()
        assert divide(client, 42, -1) == -42
    assert cluster.replicas("divide") == before
    assert metric(server, "replica_retries_total", "divide") == 0


def test_a_harmless_model_runs_in_its_replicas_own_process(server, cluster):
    assert [psutil.Process(pid).children() for _, pid in cluster.replicas("plus")] == [[], []]
    parameters = server.http.get("/v2/models/plus/config").json()["parameters"]
    assert parameters["isolation"]["string_value"].startswith("in its replica, ")


def test_no_call_fails_when_a_replica_and_then_a_node_die(server, cluster):
    def nodes():
        return sorted(name for name, _ in cluster.replicas("plus"))

    with under_load(server, "plus", {1: 1}) as more:
        victim = cluster.replicas("plus")[0]
        os.kill(victim[1], signal.SIGKILL)
        eventually(lambda: more() and len(now := cluster.replicas("plus")) == 2 and victim not in now)
        cluster.kill_node("second")
        eventually(lambda: more() and nodes() == ["first"])
        cluster.add_node("third", spot=1)
        eventually(lambda: more() and nodes() == ["first", "third"])


def test_steps_that_are_sent_together_run_in_order(server):
    with graphs.stub(server.address) as service, graphs.Stream(service) as stream:
        for number in range(20):
            request = graphs.request("horner", x=floats([number % 2]))
            request.parameters["sequence_id"].string_param = "hasty"
            request.parameters["sequence_start"].bool_param = number == 0
            request.parameters["sequence_end"].bool_param = number == 19
            stream.send(request)
        assert graphs.packet(stream.rest()[-1])[2] == [int("01" * 10, 2)]


def test_sequences_finish_on_their_replicas_after_a_new_version_takes_over(server, cluster, config):
    with server.client() as client:
        for number in range(101, 105):
            step(client, number, 1, sequence_start=True)
        shutil.copytree(config.parent / "horner/1", config.parent / "horner/2")
        eventually(lambda: server.http.get("/v2/rollouts/horner").json()["serving"] == [2])
        for number in range(101, 105):
            assert step(client, number, 1, sequence_end=True) == 3
    eventually(lambda: not any(name.startswith("tensorgate:horner:1:") for name in cluster.applications()))


def test_a_sequence_reaches_its_own_state_or_is_told_that_it_is_lost(server, cluster):
    with server.client() as client:
        for number in range(1, 9):
            assert step(client, number, number, sequence_start=True) == number
        os.kill(cluster.replicas("horner")[0][1], signal.SIGKILL)
        kept, lost = [], []
        for number in range(1, 9):
            try:
                kept.append(step(client, number, 1, sequence_end=True) - 2 * number)
            except InferenceServerException as error:
                lost.append((number, str(error)))
        assert set(kept) == {1}
        assert lost
        assert all("was lost with the replica that held it" in message for _, message in lost)
        assert step(client, lost[0][0], 7, sequence_start=True, sequence_end=True) == 7


def test_the_builder_serves_rest_and_grpc_from_the_replicas_of_another_front(
    server, cluster, config, tmp_path
):
    grpc_port, before = reserved_port(), cluster.replicas("horner")
    application = {
        "name": "gate",
        "route_prefix": "/gate",
        "import_path": "tensorgate.ray_serve:build",
        "args": {"arguments": [str(config), "--grpc-port", grpc_port]},
        "deployments": [{"name": "front", "ray_actor_options": {"num_cpus": 0, "resources": {"head": 1}}}],
    }
    file = models.write(tmp_path / "serve.yaml", json.dumps({"applications": [application]}))
    command = [
        Path(sys.executable).with_name("serve"),
        "run",
        "--non-blocking",
        "--address",
        cluster.address,
        file,
    ]
    subprocess.run(command, env=cluster.environment, cwd=tmp_path, check=True)
    eventually(lambda: cluster.applications()["gate"][0] != "DEPLOYING")
    assert cluster.applications()["gate"][0] == "RUNNING"

    with httpx.Client(
        base_url=f"http://127.0.0.1:{cluster.proxy_port}/gate", trust_env=False, timeout=None
    ) as rest:
        eventually(lambda: rest.get("/v2/health/ready").status_code == 200)
        assert rest.post("/v1/models/plus:predict", json={"instances": [[1]]}).json() == {
            "predictions": [[2]]
        }
        events = rest.post("/v2/models/count/generate_stream", json={"limit": 3}).text
        assert re.findall(r'"output":(\d)', events) == ["0", "1", "2"]
        assert rest.post("/v2/repository/models/plus/unload").status_code == 403
    with server.client() as one, tritonclient.grpc.InferenceServerClient(f"127.0.0.1:{grpc_port}") as other:
        assert [step(one, number, number, sequence_start=True) for number in (21, 25)] == [21, 25]
        assert [step(other, number, 1, sequence_end=True) for number in (21, 25)] == [43, 51]
    assert cluster.replicas("horner") == before


def test_the_openai_client_works_and_a_killed_front_leaves_only_what_is_shared(server, cluster, config):
    before = cluster.replicas("horner")
    sources = [config, f"chat={pulled(SMOLLM2)}", f"embed={pulled(MINILM_ONNX)}"]
    with serve(*sources, "--ray", cluster.address, "--poll-seconds", 0.5, env=cluster.environment) as other:
        api = openai_client(other)
        question = [{"role": "user", "content": "What is the capital of France?"}]
        ask = {"model": "chat", "messages": question, "temperature": 0, "max_tokens": 12}
        assert "Paris" in api.chat.completions.create(**ask).choices[0].message.content
        pieces = [
            chunk.choices[0].delta.content or "" for chunk in api.chat.completions.create(**ask, stream=True)
        ]
        assert "Paris" in "".join(pieces)
        assert len(pieces) > 2
        eventually(lambda: metric(other, "generated_tokens_total", "chat") > 4)
        found = api.embeddings.create(model="embed", input=["a cat", "a kitten", "tax law"]).data
        cat, kitten, law = (np.array(each.embedding) for each in found)
        assert cat @ kitten > cat @ law + 0.3
        other.process.kill()
    eventually(lambda: not any(re.match("tensorgate:(chat|embed):", name) for name in cluster.applications()))
    assert cluster.replicas("horner") == before
