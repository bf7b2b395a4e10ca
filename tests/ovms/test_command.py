"""`tensorgate ovms`: its flags, modes and exit codes."""

import json
import os
import socket

import httpx
import numpy as np
import pytest

from tensorgate.cli import main
from tensorgate.cli.ovms.flags import parse
from tensorgate.cli.ovms.settings import server_settings, source_of
from tensorgate.config.server import Cors
from tensorgate.config.specs import VersionPolicy
from tensorgate.core.scheduling.settings import QueueLimits, SequenceLimits
from tests.support import models
from tests.support.ovms import LOOPBACK, ovms, ovms_flags, write_config
from tests.support.ports import reserved_port
from tests.support.server import Server, infer, run

SINGLE = (*LOOPBACK, "--model_name", "m", "--model_path", "m")


@pytest.fixture(autouse=True)
def _plain_environment(monkeypatch):
    for name in ("API_KEY", "OVMS_MODEL_REPOSITORY_PATH"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("", "give --port for gRPC, --rest_port for REST, or both"),
        ("--port 65536", "out of range"),
        ("--port 9 --rest_port 9", "must differ"),
        ("--port 9 --rest_prot 8", "did you mean '--rest_port'?"),
        ("--port 9 --rest 8", "unknown argument '--rest'"),
        ("--port 9 --config_path c.json", "--config_path excludes"),
        ("--port 9 --rest_workers 4", "--rest_workers needs --rest_port"),
        ("--port 9 --metrics_enable", "--metrics_enable needs --rest_port"),
        ("--rest_port 9 --metrics_list ovms_streams", "--metrics_list needs --metrics_enable"),
        ("--port 9 --grpc_bind_address 127.0.0.1:80", "not an IP address or a host name"),
        ("--port 9 --grpc_channel_arguments a", "expected KEY=VALUE"),
        ("--port 9 --cpu_extension absent.so", "does not exist"),
        ("--port 9 --log_level LOUD", "invalid choice"),
        ("--port 9 --stateful=maybe", "expected true or false"),
        ("--port 9 --vocoder=other", "not supported: --vocoder"),
        ("--list_models --add_to_config", "give only one of"),
    ],
)
def test_a_usage_error_exits_with_64_and_names_the_cause(capsys, arguments, words):
    with pytest.raises(SystemExit, match="64"):
        main(["ovms", *SINGLE, *arguments.split()])
    assert words in capsys.readouterr().err


def test_model_flags_beside_a_config_file_are_refused(capsys):
    with pytest.raises(SystemExit, match="64"):
        main(["ovms", *LOOPBACK, "--port", "9", "--config_path", "c.json", "--nireq", "0"])
    assert "set --nireq in that file instead" in capsys.readouterr().err


@pytest.mark.parametrize("arguments", [[], ["--help"], ["--version"]])
def test_help_and_version_exit_with_0(capsys, arguments):
    with pytest.raises(SystemExit, match="0"):
        main(["ovms", *arguments])
    assert "tensorgate" in capsys.readouterr().out


def test_the_defaults_are_those_of_ovms():
    flags = parse(["--model_name=m", "--model_path=/models/m", "--port=9000"])
    [spec], settings = source_of(flags).specs(), server_settings(flags, None)
    assert (spec.runtime, spec.batching, spec.full_precision) == ("openvino", "off", False)
    assert spec.queue == QueueLimits()
    assert (settings.grpc.addresses, settings.http) == (("0.0.0.0:9000",), None)
    assert (settings.drain_s, settings.metrics.path, settings.keys.api) == (5, None, None)


def test_flags_reach_the_spec_and_the_settings():
    words = (
        '--batch_size -1 --layout {"x":"NC"} --model_version_policy={"all":{}} --stateful '
        "--max_sequence_number 3 --sequence_cleaner_poll_wait_minutes 2 --cache_dir cache --port 9 "
        "--grpc_bind_address ::1,localhost --grpc_channel_arguments grpc.a=1,grpc.b=x --shared_memory "
        "--drain-seconds 7 --allow_credentials=false"
    )
    flags = parse([*SINGLE, *words.split()])
    [spec], settings = source_of(flags).specs(), server_settings(flags, None)
    assert (spec.openvino.batch_size, spec.openvino.layout) == ("-1", {"x": "NC"})
    assert (spec.policy, spec.openvino.cache_dir) == (VersionPolicy(latest=None), "cache")
    assert spec.sequences == SequenceLimits(max_open=3, idle_s=120)
    assert settings.grpc.addresses == ("[::1]:9", "localhost:9")
    assert settings.grpc_options == (("grpc.a", 1), ("grpc.b", "x"))
    assert (settings.shared_memory, settings.drain_s, settings.cors) == (True, 7, Cors())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ovms")
    models.write(folder / "m/1/model.onnx", models.add(1))
    models.write(folder / "m/2/model.onnx", models.add(2))
    models.write(folder / "broken/1/model.onnx", "not a model")
    models.write(folder / "bad.json", "{")
    models.write(folder / "key", "secret\n")
    write_config(folder / "metrics.json", monitoring={"metrics": {"enable": True}})
    return folder


@pytest.fixture(scope="module")
def server(folder):
    words = (
        "--model_name m --model_path m --shape (1,2) --rest_bind_address 127.0.0.1,127.0.0.2 "
        "--allowed_origins https://app.example --allow_credentials --log_path logs/ovms.log "
        "--api_key_scope generation "
        '--grpc_workers 2 --log_level TRACE --api_key_file key --model_version_policy {"all":{}}'
    )
    with ovms(*words.split(), cwd=folder) as running:
        yield running
        assert running.stop() == 0


def test_one_model_is_served_as_its_flags_say(server, client):
    x = np.float32([[1, 2]])
    assert infer(client, "m", {"x": x}).as_numpy("y").tolist() == [[3, 4]]
    assert infer(client, "m", {"x": x}, model_version="1").as_numpy("y").tolist() == [[2, 3]]
    assert server.http.get("/v2/models/m").json()["inputs"][0]["shape"] == [1, 2]


def test_every_bind_address_answers_and_every_reply_has_the_cors_headers(server):
    port = server.address.rpartition(":")[2]
    for host, method, path in [(1, "GET", "v2"), (2, "GET", "absent"), (2, "OPTIONS", "v2/models/m/infer")]:
        headers = httpx.request(method, f"http://127.0.0.{host}:{port}/{path}", trust_env=False).headers
        assert {name: value for name, value in headers.items() if name.startswith("access-control")} == {
            "access-control-allow-origin": "https://app.example",
            "access-control-allow-methods": "*",
            "access-control-allow-headers": "*",
            "access-control-allow-credentials": "true",
        }


def test_metrics_are_off_unless_asked_for(server):
    assert server.http.get("/metrics").status_code == 400


def test_the_log_file_tells_of_idle_flags_and_of_what_the_key_leaves_open(server, folder):
    log = (folder / "logs/ovms.log").read_text()
    assert "have no effect here: --grpc_workers" in log
    assert "inference, metadata and metrics need no key" in log
    assert server.http.post("/v1/config/reload").status_code == 200
    assert server.http.post("/v2/repository/models/m/unload").status_code == 401


@pytest.mark.parametrize(
    ("addresses", "is_open"),
    [
        ("--port 9", False),
        ("--port 9 --grpc_bind_address ::1,localhost", True),
        ("--port 9 --grpc_bind_address ::1 --rest_port 10", False),
    ],
)
def test_load_and_unload_are_open_only_on_loopback(addresses, is_open):
    flags = parse(["--model_name=m", "--model_path=m", *addresses.split()])
    assert server_settings(flags, None).keys.open_admin == is_open


def test_the_key_can_come_from_the_environment_and_guard_everything(folder):
    words = f"--model_name m --model_path m --rest_port {reserved_port()}"
    with Server("ovms", *LOOPBACK, *words.split(), cwd=folder, env=os.environ | {"API_KEY": "k"}) as server:
        assert server.grpc_address is None
        assert server.http.get("/v1/config").status_code == 401
        assert server.http.get("/v1/config", headers={"Authorization": "Bearer k"}).status_code == 200


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--config_path absent.json", "No such file"),
        ("--config_path bad.json", "not valid JSON"),
        ("--config_path metrics.json --metrics_enable", "keep one"),
        ("--model_name m --model_path m --metrics_enable --metrics_list ovms_stream", "'ovms_streams'?"),
        ("--model_name m --model_path m --shape (1,", "--shape: "),
        ("--model_name m --model_path m --api_key_file absent", "cannot read 'absent'"),
        ("--model_name m --model_path broken", "model 'm' version 1"),
        ("--model_name m --model_path absent", "does not exist"),
    ],
)
def test_a_failed_start_exits_with_1_and_names_the_cause(folder, arguments, words):
    result = run("ovms", *ovms_flags(), *arguments.split(), "--log_format=json", cwd=folder)
    assert result.returncode == 1
    assert words in json.loads(result.stderr.splitlines()[-1])["message"]


def test_a_port_in_use_fails_the_start(folder):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = run("ovms", *SINGLE, "--port", taken.getsockname()[1], cwd=folder)
    assert result.returncode == 1
    assert "cannot listen" in result.stderr
