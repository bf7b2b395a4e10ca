"""What the server offers at /ui, seen without a browser."""

import re
import subprocess
import sys

import pytest

from tests.support import pipelines
from tests.support.models import add, write
from tests.support.ports import reserved_port
from tests.support.server import Server, eventually, serve


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write(folder / "add/1/model.onnx", add())
    return folder


@pytest.fixture(scope="module")
def server(models, tmp_path_factory):
    key = write(tmp_path_factory.mktemp("keys") / "api", "sesame")
    with serve(models, "--api-key-file", key) as running:
        yield running


def test_start_names_the_consoles_address(server):
    assert f"Console: http://{server.address}/ui" in server.output


def test_files_are_open_under_a_strict_policy_and_data_needs_the_key(server):
    page = server.http.get("/ui", follow_redirects=True)
    assert page.url.path == "/ui/"
    assert page.headers["content-type"] == "text/html; charset=utf-8"
    policy = dict(part.strip().split(" ", 1) for part in page.headers["content-security-policy"].split(";"))
    assert policy["default-src"] == policy["frame-ancestors"] == policy["trusted-types"] == "'none'"
    assert set(policy.values()) == {"'none'", "'self'", "'script'", "'self' blob:", "blob:"}
    assert {name for name in policy if "blob:" in policy[name]} == {"img-src", "media-src"}
    for path in ("/ui/api/servables", "/ui/api/servables/add", "/ui/api/servables/unknown"):
        assert server.http.get(path).status_code == 401
    key = {"authorization": "Bearer sesame"}
    assert server.http.get("/ui/api/servables/add", headers=key).status_code == 200
    assert server.http.get("/ui/api/servables/unknown", headers=key).status_code == 404


@pytest.mark.parametrize(
    "name", ["..%2Fdocuments.py", "%2Fetc%2Fpasswd", "documents.py", "forms/..%2Fmain.js", "%00", "api"]
)
def test_a_name_in_the_address_is_never_a_path(server, name):
    assert server.http.get(f"/ui/{name}").status_code == 404


def test_looking_counts_as_no_call(server):
    key = {"authorization": "Bearer sesame"}
    for path in ("/ui/api/servables", "/ui/api/servables/add"):
        server.http.get(path, headers=key).raise_for_status()
    assert not re.search(r"^tensorgate_requests_total\{", server.http.get("/metrics", headers=key).text, re.M)


def test_counters_cover_every_worker(models):
    request = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 1], "data": [1]}]}
    anew = {"connection": "close"}
    with Server("serve", models, "--port", 0, "--workers", 2, "--threads", 2) as server:
        for _ in range(20):
            server.http.post("/v2/models/add/infer", json=request, headers=anew).raise_for_status()

        def counts():
            [servable] = server.http.get("/ui/api/servables", headers=anew).json()["servables"]
            counters = servable["counters"].get("1")
            return counters and (counters["ok"], sum(counters["buckets"].values()))

        eventually(lambda: counts() == (20, 20))  # a worker that is slow to report is counted as it last was
        assert [counts() for _ in range(5)] == [(20, 20)] * 5


def test_a_pipeline_in_a_process_of_its_own_is_drawn_too(tmp_path):
    diamond = pipelines.pipeline("diamond", pipelines.DIAMOND, pipelines.DIAMOND_OUTPUTS)
    with serve(pipelines.write_config(tmp_path, [diamond | {"isolation": "process"}])) as server:
        described = server.http.get("/ui/api/servables/diamond").json()["versions"]["1"]
    assert "isolation" in described["notes"]
    assert [box["model"] for box in described["diagram"]["boxes"]] == [None, "twice", "twice", "minus", None]


@pytest.mark.parametrize(
    "command",
    [
        "serve {models} --port 0 --no-console",
        "ovms --model_name add --model_path {models}/add --rest_port {port} --rest_bind_address 127.0.0.1",
        "tfserving --model_name=add --model_base_path={models}/add --port={other} --rest_api_port={port} "
        "--host=127.0.0.1",
    ],
    ids=lambda command: command.split()[0],
)
def test_there_is_no_console_when_turned_off_or_in_place_of_another_server(models, command):
    with Server(
        *command.format(models=models, port=reserved_port(), other=reserved_port()).split()
    ) as server:
        assert server.http.get("/v1/models/add").status_code == 200
        assert [server.http.get(path).status_code for path in ("/ui/", "/ui/api/servables")] == [404, 404]
        assert "Console" not in server.output


def test_start_loads_nothing_of_the_console_but_its_routes():
    code = """if True:
        import sys
        from tensorgate.config.server import ServerSettings
        from tensorgate.engine import ServerCore
        from tensorgate.server.app import App
        sys.addaudithook(lambda event, details: event == "open" and print(details[0]))
        App(ServerCore(), ServerSettings(None, console=True))
        print(*sys.modules)
    """
    printed = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert [word for word in printed if "console" in word and "tensorgate" in word] == [
        "tensorgate.protocols.console"
    ]
