"""What a newcomer is told: what is served, and what was probably meant."""

import json
import subprocess

import pytest

from tensorgate.cli.flags import suggest_hub
from tensorgate.config.ovms import ConfigFile
from tensorgate.config.specs import ModelSpec
from tensorgate.errors import ConfigError
from tensorgate.repository import near_names
from tensorgate.repository.near_names import NearNames
from tests.support import models
from tests.support.server import run, serve

BODY = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 1], "data": [1]}]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("finding")
    models.write(root / "models/resnet/3/model.onnx", models.add())
    models.write(root / "models/broken/1/model.onnx", "not a model")
    models.write(root / "key", "secret")
    return root


@pytest.fixture(scope="module")
def server(folder):
    with serve(
        "models", "org/tiny=models/resnet/3/model.onnx", "--api-key-file", "key", cwd=folder
    ) as running:
        running.http.headers["authorization"] = "Bearer secret"
        yield running


def test_the_server_lists_its_models(server):
    broken, tiny, resnet = server.http.get("/v2/models").json()["models"]
    assert (broken["state"], broken["versions"], broken["default_version"]) == ("UNAVAILABLE", [], None)
    assert "failed to load" in broken["reason"]
    assert (resnet["state"], resnet["versions"], resnet["default_version"]) == ("READY", ["3"], "3")
    assert server.http.post(tiny["routes"][0], json=BODY).status_code == 200


def test_the_command_lists_them(server, folder):
    _, broken, _, resnet = run(
        "list", "--url", server.address, "--key-file", folder / "key"
    ).stdout.splitlines()
    assert resnet.split()[:3] == ["resnet", "3", "READY"]
    assert "failed to load" in broken


@pytest.mark.parametrize(
    ("path", "body", "says"),
    [
        ("/v2/models/resnt/infer", BODY, "no model named 'resnt'; did you mean 'resnet'?"),
        ("/v2/models/tiny/infer", BODY, "did you mean 'org/tiny'?"),
        ("/v1/models/ResNet:predict", {}, "not found for request: Latest(ResNet); did you mean 'resnet'?"),
        ("/v1/embeddings", {"model": "rensnet", "input": "a"}, "did you mean 'resnet'?"),
        ("/v2/repository/models/resnt/load", {}, "did you mean 'resnet'?"),
        ("/v2/rollouts/resnt/promote", {}, "did you mean 'resnet'?"),
    ],
)
def test_a_mistyped_name_gets_the_nearest(server, path, body, says):
    reply = server.http.post(path, json=body)
    assert (reply.status_code, says in reply.text) == (404, True), reply.text


def test_the_nearest_of_a_thousand_names_takes_few_comparisons(monkeypatch):
    compared, suggestion = [], near_names.suggestion
    monkeypatch.setattr(
        near_names, "suggestion", lambda word, known: compared.append(known) or suggestion(word, known)
    )
    names = NearNames([*(f"model-{number:03}" for number in range(1000)), "sentiment"])
    for typed, meant in {
        "modle-500": "model-500",
        "model-777x": "model-777",
        "entiment": "sentiment",
    }.items():
        assert repr(meant) in names.suggestion(typed)
    assert names.suggestion("z" * 10**6) == ""
    assert max(map(len, compared)) <= 16


@pytest.mark.parametrize(
    "path", ["/v2/models/broken/infer", "/v2/models/broken/versions/1/infer", "/v1/models/broken:predict"]
)
def test_a_call_to_a_model_that_failed_to_load_gives_the_reason(server, path):
    [reason] = [
        row["reason"] for row in server.http.post("/v2/repository/index").json() if row["name"] == "broken"
    ]
    assert reason in server.http.post(path, json=BODY).json()["error"]


def test_a_probe_without_the_key_learns_neither_names_nor_reasons(server):
    for name, hidden in (("resnt", "resnet"), ("broken", "onnx")):
        reply = server.http.get(f"/v2/models/{name}/ready", headers={"authorization": "none"})
        assert (reply.status_code, hidden in reply.text.lower()) == (404, False)


@pytest.mark.parametrize(
    "asked",
    [
        "POST /v2/models/resnet/inferr",
        "GET /v2/models/resnet/statistics",
        "POST /v2/models/org/tiny/inferr",
        "POST /v1/models/resnet:infer",
        "POST /v1/models/resnet/predict",
        "POST /v1/chat/completion",
        "GET /v1/nothing",
        "GET /health/z",
    ],
)
def test_an_unknown_route_says_so(server, asked):
    method, path = asked.split()
    reply = server.http.request(method, path, json={"model": "resnet"})
    assert (reply.status_code, f"there is no route {method} '{path}'" in reply.text) == (404, True), (
        reply.text
    )


@pytest.mark.parametrize(
    "asked", ["GET /v2/models/resnet/infer", "POST /v2/models/org/tiny", "GET /v1/embeddings"]
)
def test_a_known_route_still_names_its_method(server, asked):
    assert server.http.request(*asked.split()).status_code == 405


def test_a_source_that_looks_like_a_hub_model_gets_its_spelling(tmp_path):
    done = run("serve", "chat=Qwen/Qwen2.5-0.5B-Instruct", cwd=tmp_path)
    assert (done.returncode, "write chat=hf://Qwen/Qwen2.5-0.5B-Instruct" in done.stderr) == (1, True)


@pytest.mark.parametrize(
    "source", ["models/absent", "absent/model.onnx", "./absent", "/absent/one", "s3://a/b"]
)
def test_a_path_is_not_taken_for_one(source, folder, monkeypatch):
    monkeypatch.chdir(folder)
    assert suggest_hub([source]) is None


@pytest.mark.parametrize(("keys", "hinted"), [({}, False), ({"input": ["x"]}, True)])
def test_only_an_unknown_key_is_called_a_misspelling(tmp_path, keys, hinted):
    pipeline = {"name": "p", "nodes": [], "outputs": [], **keys}
    models.write(
        tmp_path / "config.json", json.dumps({"model_config_list": [], "pipeline_config_list": [pipeline]})
    )
    with pytest.raises(ConfigError, match="missing required field `inputs`") as caught:
        ConfigFile(tmp_path / "config.json", ModelSpec(name="")).specs()
    assert ("misspelling" in str(caught.value)) == hinted


def test_bash_completes_commands_flags_and_choices(tmp_path):
    (tmp_path / "script").write_text(run("completion", "bash").stdout)

    def completed(*words):
        typing = f"COMP_WORDS=(tensorgate {' '.join(words)}); COMP_CWORD={len(words)}"
        script = f'source ./script; {typing}; _shtab_tensorgate; echo "${{COMPREPLY[@]}}"'
        return subprocess.run(
            ["bash", "-c", script], cwd=tmp_path, capture_output=True, text=True
        ).stdout.split()

    assert completed("ser") == ["serve"]
    assert completed("serve", "--acc") == ["--access-log"]
    assert completed("serve", "--isolation", "p") == ["process"]
    assert completed("serve", "scr") == ["script"]
    assert completed("rollout", "pro") == ["promote"]
    assert completed("ovms", "--rest_po") == ["--rest_port"]
