"""Rollouts as an operator and tritonclient see them, through the real command."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tensorgate.cli import main
from tensorgate.cli.serve import make_parser, read_rollout
from tensorgate.config.ovms import ConfigFile
from tensorgate.config.rollouts import RolloutSettings
from tensorgate.config.specs import ModelSpec
from tensorgate.errors import ConfigError
from tests.support.models import write
from tests.support.ovms import ovms, write_config
from tests.support.rollouts import good, nan_above_3, put, short, table
from tests.support.server import eventually, infer, serve

ROLLOUTS = {
    "plain": {},
    "org/tried": {"canary_percent": 50, "promote_after": 0},
    "busy": {"canary_percent": 50},
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("rollouts")


@pytest.fixture(scope="module")
def server(root):
    for name in ROLLOUTS:
        put(root / name, 1, good(1))
    entries = ({"name": name, "base_path": name, "rollout": keys} for name, keys in ROLLOUTS.items())
    config, key = write_config(root / "config.json", *entries), write(root / "key", "secret\r\n")
    with serve(config, "--admin-key-file", key, "--promote-after", 40) as running:
        yield running


@pytest.fixture
def command(server, root, capsys):
    def run(*arguments, code=0):
        assert main(["rollout", *arguments, "--url", server.address, "--key-file", str(root / "key")]) == code
        printed = capsys.readouterr()
        return printed.err if code else printed.out

    return run


def ask(client, name, x, **options):
    result = infer(client, name, {"x": np.float32([x])}, **options)
    response = result.get_response()
    version = response["model_version"] if isinstance(response, dict) else response.model_version
    return int(version), result.as_numpy("y").item()


def state(server, name):
    return server.http.get(f"/v2/rollouts/{name}").json()


def metrics(server, name, version):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return {
        (sample.name.removeprefix("tensorgate_rollout_"), *labels.values()): sample.value
        for family in families
        for sample in family.samples
        if sample.name.startswith("tensorgate_rollout_")
        if ((labels := dict(sample.labels)).pop("model"), labels.pop("version")) == (name, str(version))
    }


def test_the_reason_for_a_hold_is_in_the_index_the_log_and_the_metrics(server, root, command):
    with server.client() as client:
        ask(client, "plain", 0), ask(client, "plain", 7)
        put(root / "plain", 2, short(2))
        assert "idx=7" in server.wait_for("ERROR model 'plain' version 2 is held back")
        reason = "held back: on 1 of 2 recent requests it fails with INVALID_ARGUMENT where version 1 answers"
        row = {"name": "plain", "version": "2", "state": "UNAVAILABLE", "reason": reason}
        eventually(lambda: row in server.http.post("/v2/repository/index").json())
        expected = {("held", "errors"): 1, ("decisions_total", "held_back"): 1}
        eventually(lambda: metrics(server, "plain", 2) == expected)
        assert f"version 2 is {reason}" in command("status")
        assert ask(client, "plain", 7) == (1, 1)

        assert "version 2 is the default" in command("promote", "plain")
        assert ask(client, "plain", 0) == (2, 2)
        assert ("held", "errors") not in metrics(server, "plain", 2)
        assert "version 2 is rolled back" in command("rollback", "plain")
        assert ask(client, "plain", 7) == (1, 1)
        assert "no earlier version" in command("rollback", "plain", code=1)

        put(root / "plain", 3, good(3))
        eventually(lambda: ask(client, "plain", 7) == (3, 3))
        row["reason"] = "rolled back: the operator went back to version 1"
        assert row in server.http.post("/v2/repository/index").json()


def test_an_operator_steers_a_trial(server, root, command):
    name = "org/tried"
    put(root / name, 2, good(2))
    eventually(lambda: state(server, name)["trial"])
    with server.client() as client:
        assert {ask(client, name, 0) for _ in range(40)} == {(1, 1), (2, 2)}
        command("canary", name, "0")
        assert "0% of the calls and copies of the rest" in command("shadow", name)
        before = state(server, name)["trial"]["answered"]
        assert {ask(client, name, 0) for _ in range(10)} == {(1, 1)}
        eventually(lambda: state(server, name)["trial"]["answered"] == before + 10)
        assert metrics(server, name, 2) == {
            ("on_trial",): 1,
            ("canary_percent",): 0,
            ("trial_calls_total", "answered"): before + 10,
        }

        command("label", name, "old", "1")
        assert json.loads(command("promote", name, "--json"))["default"] == 2
        assert (ask(client, name, 0), ask(client, name, 0, model_version="old")) == ((2, 2), (1, 1))
    reply = server.http.post("/v1/models/org%2Ftried/labels/old:predict", json={"inputs": [0]})
    assert reply.json() == {"outputs": [1]}
    assert "serving [2]" in command("label", name, "old", "none")


def test_no_request_fails_or_is_mislabelled_while_good_and_bad_versions_come(server, root, command):
    done = threading.Event()

    def keep_calling(transport):
        with server.client(transport) as client:
            while not done.is_set():
                for x in (0, 9) if poison.is_set() else (0,):
                    version, value = ask(client, "busy", x)
                    assert version == value

    poison = threading.Event()
    with ThreadPoolExecutor() as pool:
        callers = [pool.submit(keep_calling, transport) for transport in ("grpc", "grpc-port", "http")]
        try:
            put(root / "busy", 2, good(2))
            eventually(lambda: state(server, "busy")["serving"] == [2])
            assert "version 1 is the default" in command("rollback", "busy")
            put(root / "busy", 3, good(3))
            eventually(lambda: state(server, "busy")["serving"] == [3])
            poison.set()
            put(root / "busy", 4, table(5, 4))
            eventually(lambda: 4 in [each["version"] for each in state(server, "busy")["held"]])
        finally:
            done.set()
    for caller in callers:
        caller.result()


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("absent/promote", b"", 404, "no model named"),
        ("plain/promote", b'{"version": 77}', 412, "no version 77 to promote"),
        ("plain/promote", b'{"verison": 1}', 400, "unknown field"),
        ("plain/promote", b"\xff", 400, "expected a JSON object"),
        ("plain/promote", b" " * 5000, 413, "limit"),
        ("plain/rollback", b'\xef\xbb\xbf{"to": 77}\r\n', 412, "no version 77 to roll back to"),
        ("plain/traffic", b'{"percent": 101}', 400, "<= 100"),
        ("plain/traffic", b'{"percent": 5}', 412, "no version on trial"),
        ("plain/label", b'{"label": "7", "version": 1}', 400, "must be a letter"),
        ("plain/label", b'{"label": "a", "version": 77}', 412, "does not serve version 77"),
        ("plain/label", b'{"label": "a", "version": null}', 404, "no label"),
    ],
    ids=lambda value: value[:30] if isinstance(value, bytes) and value.isascii() else None,
)
def test_a_command_needs_the_admin_key_and_says_what_is_wrong_with_it(server, path, body, status, words):
    assert server.http.post(f"/v2/rollouts/{path}", content=body).status_code in (401, 403)
    reply = server.http.post(f"/v2/rollouts/{path}", content=body, headers={"authorization": "Bearer secret"})
    assert (reply.status_code, words in reply.json()["error"]) == (status, True)


def test_ovms_checks_only_the_models_that_ask_for_it(tmp_path):
    for name in ("usual", "checked"):
        put(tmp_path / name, 1, good(1))
    entries = (
        {"name": "usual", "base_path": "usual"},
        {"name": "checked", "base_path": "checked", "rollout": True},
    )
    with ovms("--config_path", write_config(tmp_path / "config.json", *entries)) as server:
        for name in ("usual", "checked"):
            assert server.http.post(f"/v1/models/{name}:predict", json={"inputs": [5]}).is_success
            put(tmp_path / name, 2, nan_above_3())
        server.wait_for("'checked' version 2 is held back")
        eventually(lambda: state(server, "usual")["serving"] == [2])
        assert (state(server, "usual")["samples"], state(server, "checked")["serving"]) == (0, [1])


def test_a_models_keys_are_laid_over_the_flags(tmp_path):
    usual = read_rollout(make_parser().parse_args(["m", "--samples", "8", "--shadow"]))
    keys = ({}, {"rollout": {"shadow": False, "max_drift": 0}}, {"rollout": False})
    entries = ({"name": str(n), "base_path": "m"} | more for n, more in enumerate(keys))
    specs = ConfigFile(
        write_config(tmp_path / "config.json", *entries), ModelSpec(name="", rollout=usual)
    ).specs()
    expected = [RolloutSettings(samples=8, shadow=True), RolloutSettings(samples=8, max_drift=0), None]
    assert [spec.rollout for spec in specs] == expected
    assert read_rollout(make_parser().parse_args(["m", "--no-rollout-checks"])) is None
    with pytest.raises(ConfigError, match="give only one"):
        read_rollout(make_parser().parse_args(["m", "--no-rollout-checks", "--shadow"]))
