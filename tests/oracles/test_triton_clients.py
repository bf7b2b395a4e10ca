"""tritonclient's calls about models, on `tritonserver` and on `tensorgate triton` with the same flags."""

import asyncio
import json
import re
import shutil
from contextlib import ExitStack
from types import SimpleNamespace

import httpx
import numpy as np
import pytest
import tritonclient.grpc.aio
import tritonclient.http.aio
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import InferenceServerException

from tensorgate.cli.triton.flags import make_parser
from tests.support import models
from tests.support.hub_models import FIRST_PULL_S
from tests.support.ports import reserved_port
from tests.support.repositories import ensemble, tensor
from tests.support.server import eventually, infer, triton_inputs
from tests.support.triton import metrics_url, stand_in, triton, triton_help

pytestmark = [pytest.mark.system, pytest.mark.timeout(FIRST_PULL_S)]

TENSORS = tensor("input", "x", "FP32", [1]) + tensor("output", "y", "FP32", [1])
PLAIN = f'backend: "python" max_batch_size: 4 {TENSORS}'
CODE = """
import json
import numpy as np
import triton_python_backend_utils as pb

class TritonPythonModel:
    def execute(self, requests):
        return list(map(self.answer, requests))

    def answer(self, request):
        x = pb.get_input_tensor_by_name(request, "x").as_numpy()
        if x.min() < 0:
            return pb.InferenceResponse(error=pb.TritonError("negative"))
        more = np.float32(json.loads(request.parameters()).get("x-add", 0))
        return pb.InferenceResponse([pb.Tensor("y", x + more)])
"""
REPOSITORY = {
    "first/config.pbtxt": PLAIN.replace("4", "2"),
    "first/configs/tuned.pbtxt": PLAIN,
    "part/config.pbtxt": PLAIN,
    "whole/config.pbtxt": ensemble(f"max_batch_size: 4 {TENSORS}", "part x=x y=y"),
    "whole/1/.keep": "",
    "bad/config.pbtxt": "nonsense",
    "failing/config.pbtxt": PLAIN,
    "failing/1/model.py": "raise ValueError('no weights')",
    **{f"{name}/1/model.py": CODE for name in ("first", "part", "bad")},
}
FLAGS = (
    *("--model-control-mode", "EXPLICIT", "--load-model=first", "--model-config-name=tuned", "--id=mine"),
    *("--log-info=off", "--allow-gpu-metrics=0", "--metrics-config", "summary_latencies=true"),
    *("--trace-config", "triton,file=traces.json", "--trace-config=rate=7"),
    *("--http-header-forward-pattern=X-A.*", "--grpc-header-forward-pattern=X-A.*"),
    *("--http-restricted-api=statistics:secret=open", "--grpc-restricted-protocol=statistics:secret=open"),
)
SECRET = {"secret": "open", "triton-grpc-protocol-secret": "open"}
ROWS = {"x": np.float32([[1], [2]])}


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    """Triton, and ours."""
    theirs, ours = tmp_path_factory.mktemp("triton"), tmp_path_factory.mktemp("tensorgate")
    for name, content in REPOSITORY.items():
        models.write(ours / "models" / name, content)
    shutil.copytree(ours / "models", theirs / "models")
    port = reserved_port()
    with (
        triton(theirs, (*FLAGS, f"--metrics-port={port}")) as clients,
        stand_in("models", *FLAGS, cwd=ours) as server,
        ExitStack() as opened,
    ):
        own = {kind: opened.enter_context(server.client(kind)) for kind in clients}
        own["http"].address, own["grpc"].address = server.address, server.grpc_address
        yield [
            SimpleNamespace(**clients, folder=theirs, metrics=f"http://127.0.0.1:{port}/metrics"),
            SimpleNamespace(**own, folder=ours, metrics=metrics_url(server)),
        ]


@pytest.fixture(params=["http", "grpc"])
def both(request, servers):
    return [getattr(server, request.param) for server in servers]


def same(things, ask):
    theirs, ours = map(ask, things)
    assert ours == theirs
    return ours


def document(client, method, *arguments, **options):
    as_json = {"as_json": True} if "grpc" in type(client).__module__ else {}
    return getattr(client, method)(*arguments, **options, **as_json)


def failure(call, *arguments, **options):
    with pytest.raises(InferenceServerException) as caught:
        call(*arguments, **options)
    return caught.value.status(), caught.value.message()


def states(client):
    """Of the versions that are not simply unloaded, once none is on its way out."""

    def settled():
        rows = document(client, "get_model_repository_index")
        rows = rows["models"] if isinstance(rows, dict) else rows
        return all(row.get("state") != "UNLOADING" for row in rows) and rows

    rows = eventually(settled)
    assert sorted({row["name"] for row in rows}) == ["bad", "failing", "first", "part", "whole"]
    return {row["name"]: row["state"] for row in rows if row.get("reason") != "unloaded" and "state" in row}


def most_rows(client, name):
    config = document(client, "get_model_config", name)
    return config.get("config", config)["max_batch_size"]


def test_every_flag_of_tritons_is_known():
    flags = set(re.findall(r"(?m)^  (--[\w-]+)", triton_help()))
    assert len(flags) > 80
    assert flags <= make_parser()._option_string_actions.keys()


def test_the_server_and_its_index_are_described_alike(both):
    same(both, lambda client: document(client, "get_model_repository_index"))
    assert same(both, lambda client: document(client, "get_server_metadata")["name"]) == "mine"
    theirs, ours = (set(document(client, "get_server_metadata")["extensions"]) for client in both)
    assert theirs ^ ours == {"system_shared_memory", "cuda_shared_memory"}
    assert same(both, lambda client: (client.is_server_live(), client.is_server_ready())) == (True, True)
    assert same(both, lambda client: most_rows(client, "first")) == 4


@pytest.mark.parametrize("model", [("absent", ""), ("bad", ""), ("first", "7")])
def test_an_unknown_model_fails_alike(both, model):
    assert same(both, lambda client: client.is_model_ready(*model)) is False
    for method in ("get_model_metadata", "get_model_config"):
        same(both, lambda client, method=method: failure(getattr(client, method), *model))
    same(both, lambda client: failure(infer, client, model[0], ROWS, model_version=model[1]))
    same(both, lambda client: failure(client.get_inference_statistics, *model, headers=SECRET)[0])


def test_a_restricted_group_needs_its_header_and_others_are_forwarded(both):
    same(both, lambda client: re.search("restricted.*", failure(client.get_inference_statistics)[1])[0])
    added = same(both, lambda c: infer(c, "first", ROWS, headers={"x-add": "5"}).as_numpy("y").tolist())
    assert added == [[6], [7]]


def test_shared_memory_calls_that_every_client_makes_succeed(both):
    for kind in ("system", "cuda"):
        same(both, lambda client, kind=kind: getattr(client, f"unregister_{kind}_shared_memory")())
        same(both, lambda client, kind=kind: document(client, f"get_{kind}_shared_memory_status"))


def test_an_ensemble_comes_and_goes_with_its_models(both):
    def steps(client):
        seen = []
        for verb, name, *dependents in (
            ("load", "whole"),
            ("unload", "part"),
            ("load", "part"),
            ("unload", "whole", True),  # its part stays, having been loaded by name
            ("unload", "part"),
            ("load", "whole"),
            ("unload", "whole", True),
            ("unload", "absent"),
        ):
            getattr(client, f"{verb}_model")(name, **({"unload_dependents": True} if dependents else {}))
            seen.append((states(client), client.is_server_ready()))
        return seen, failure(infer, client, "part", ROWS)

    assert same(both, steps)[0][0] == (dict.fromkeys(("first", "part", "whole"), "READY"), True)


def test_a_load_that_fails_says_so_and_counts_against_strict_readiness(servers):
    def steps(server):
        client, seen = server.grpc, []
        for name in ("absent", "bad", "failing"):
            words = failure(client.load_model, name)[1].partition(name)[0]
            seen.append((words, states(client), client.is_server_ready()))
        return seen

    assert [ready for *_, ready in same(servers, steps)] == [True, True, False]
    servers[1].grpc.unload_model("failing")
    assert servers[1].grpc.is_server_ready()


def test_a_config_overrides_until_the_model_is_unloaded(both):
    def steps(client):
        config = document(client, "get_model_config", "first")
        config = config.get("config", config) | {"name": "part", "max_batch_size": "9"}
        client.load_model("part", config=json.dumps(config))
        assert len(infer(client, "part", {"x": np.ones((9, 1), np.float32)}).as_numpy("y")) == 9
        for bad in ("{", '{"nope": 1}', '{"name": "other"}', '{"backend": "absent"}'):
            assert re.match(
                "failed to load 'part'|load failed", failure(client.load_model, "part", config=bad)[1]
            )
        seen = [most_rows(client, "part")]
        client.unload_model("part")
        client.load_model("part")
        seen.append(most_rows(client, "part"))
        client.unload_model("part")
        return seen

    assert same(both, steps) == [9, 4]


def test_log_settings_change_alike(both):
    def steps(client):
        changed = document(client, "update_log_settings", {"log_warning": False, "log_format": "ISO8601"})
        assert document(client, "get_log_settings") == changed
        back = document(client, "update_log_settings", {"log_warning": True, "log_format": "default"})
        failure(client.update_log_settings, {"log_format": "other"})
        status, message = failure(client.update_log_settings, {"log_file": "elsewhere"})
        return changed, back, status, message.partition(";")[0]

    same(both, steps)


def test_trace_settings_change_alike(both):
    def steps(client):
        seen = [document(client, "get_trace_settings")]
        for model, changes in (
            ("first", {"trace_rate": "500", "trace_level": ["TIMESTAMPS"]}),
            (None, {"trace_count": "9"}),
            ("first", {"trace_rate": None, "trace_level": None}),
            (None, {"trace_count": None}),
        ):
            seen.append(document(client, "update_trace_settings", model, changes))
            seen.append(document(client, "get_trace_settings", "first"))
        seen.append(failure(client.update_trace_settings, None, {"trace_file": "elsewhere"})[0])
        seen.append(failure(client.get_trace_settings, "absent")[0])
        return seen

    same(both, steps)


def test_traces_are_written_alike(servers):
    def traces(server):
        wanted = {"trace_level": ["TIMESTAMPS"], "trace_rate": "2", "trace_count": "2", "log_frequency": "2"}
        server.http.update_trace_settings("first", wanted)
        for _ in range(6):
            infer(server.http, "first", ROWS, request_id="r")
        file = server.folder / "traces.json.0"
        eventually(lambda: file.exists() and file.read_text().endswith("]"))
        records = json.loads(file.read_text())
        heads = [each | {"id": 0} for each in records if "model_name" in each]
        return heads, {stamp["name"] for each in records for stamp in each.get("timestamps", ())}

    assert len(same(servers, traces)[0]) == 2


def test_statistics_and_metrics_count_alike(servers):
    def infer_twice(server):
        """Returns a function that gives the metrics' growth since."""
        server.grpc.load_model("whole")
        before = read(server)
        for client in (server.http, server.grpc):
            infer(client, "whole", ROWS)
        eventually(lambda: statistics(server, "whole") == (4, 2, 2))
        return lambda: {
            key: now - before[key] if "_us" not in key[0] else None for key, now in read(server).items()
        }

    def read(server):
        page = httpx.get(server.metrics, trust_env=False).text
        return {
            (sample.name, *sorted(sample.labels.items())): sample.value
            for family in text_string_to_metric_families(page)
            for sample in family.samples
            if sample.name.startswith("nv_inference") and sample.labels["model"] in ("whole", "part")
        }

    def statistics(server, name):
        [found] = server.http.get_inference_statistics(name, headers=SECRET)["model_stats"]
        return found["inference_count"], *(
            found["inference_stats"][key]["count"] for key in ("success", "queue")
        )

    theirs, ours = map(infer_twice, servers)
    counted = ours()
    eventually(lambda: theirs() == counted)  # Triton counts after it has answered, one metric at a time
    assert counted["nv_inference_count_total", ("model", "whole"), ("version", "1")] == 4
    # This release of Triton counts a Python model's error as a success.
    failure(infer, servers[1].grpc, "part", {"x": np.float32([[-1]])})
    labels = ("model", "part"), ("reason", "BACKEND"), ("version", "1")
    assert read(servers[1])["nv_inference_request_failure_total", *labels] == 1


@pytest.mark.parametrize("module", [tritonclient.http.aio, tritonclient.grpc.aio], ids=["http", "grpc"])
def test_the_asynchronous_clients_agree(servers, module):
    kind = module.__name__.split(".")[1]

    async def ask(server):
        async with module.InferenceServerClient(getattr(server, kind).address) as client:
            await client.load_model("first")
            result = await client.infer("first", triton_inputs(client, ROWS))
            ready = [await client.is_model_ready(name) for name in ("first", "absent")]
            await client.get_inference_statistics(headers=SECRET)
            await client.get_model_repository_index()
            await client.get_trace_settings()
            return result.as_numpy("y").tolist(), ready, await client.get_log_settings()

    same(servers, lambda server: asyncio.run(ask(server)))


def test_generate_gives_one_document(servers):
    def generate(server):
        url = f"http://{server.http.address}/v2/models/first/generate"
        return httpx.post(url, json={"x": 3}, trust_env=False).json()

    assert same(servers, generate)["y"] == 3
