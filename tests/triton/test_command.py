"""`tensorgate triton`: its flags, its control modes, and who may change what."""

import json
import shutil

import httpx
import numpy as np
import pytest
import tritonclient.grpc
from tritonclient.utils import InferenceServerException

from tensorgate.cli import main
from tensorgate.cli.triton import flags as command_line
from tensorgate.cli.triton.settings import model_defaults, server_settings
from tensorgate.config.server import HeaderRules, Keys
from tensorgate.errors import ConfigError, PermissionDenied
from tensorgate.protocols.endpoints import Access
from tensorgate.server.guard import Guard
from tests.support import models
from tests.support.puppets import DECOUPLED, PUPPET, add_puppet, value
from tests.support.server import eventually, infer, run, serve
from tests.support.triton import ON_LOOPBACK, metrics_url, stand_in

X = {"x": np.float32([[1, 2]])}


def translated(*arguments):
    flags, idle = command_line.make_parser().parse_args(["--model-repo=models", *arguments]), []
    command_line.check(flags)
    return (
        server_settings(flags, idle),
        model_defaults(flags, idle),
        command_line.without_effect(flags) + idle,
    )


def added(client, name):
    return infer(client, name, X).as_numpy("y")[0, 0] - 1


def test_the_defaults_are_tritons_ports_and_our_limits():
    settings, defaults, idle = translated()
    listeners = settings.http, settings.grpc, settings.metrics.listener
    assert [each.addresses for each in listeners] == [(f"0.0.0.0:{port}",) for port in (8000, 8001, 8002)]
    assert (settings.keys.open_admin, settings.shared_memory, settings.cors.origins) == (False, False, ())
    assert (defaults.isolation, defaults.hang_s, defaults.triton.cache_bytes, idle) == ("auto", 600, 0, [])


def test_what_has_no_effect_is_named_without_its_value():
    _, defaults, idle = translated(
        *("--rate-limit", "execution_count", "--allow-gpu-metrics=ON", "--allow-sagemaker=false"),
        *("--cache-config=redis,password=hidden", "--backend-config", "python,shm-default-byte-size=1"),
        *("--backend-config=onnxruntime,default-max-batch-size=16", "--trace-count", "-1"),
    )
    assert idle == [
        "--rate-limit",
        "--allow-gpu-metrics",
        "--backend-config python,shm-default-byte-size",
        "--cache-config redis,password",
    ]
    assert defaults.triton.default_max_batch_sizes == {"onnxruntime": 16}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--allow-sagemaker=true", "--allow-sagemaker is not supported"),
        ("--load-model=a", "needs --model-control-mode=explicit"),
        ("--model-control-mode=explicit --load-model=* --load-model=a", "must be the only"),
        ("--exit-on-error=maybe", "expected true or false"),
        ("--model-config-name=../a", "no space or slash"),
        ("--grpc-use-ssl=1", "needs both"),
        ("--grpc-use-ssl-mutual=1 --grpc-server-cert=a --grpc-server-key=b", "needs --grpc-root-cert"),
        ("--http-restricted-api=everything:a=b", "expected API"),
        ("--http-restricted-api=trace:a=b --http-restricted-api=trace,health:c=d", "restricted twice"),
        ("--trace-config rate=0", "--trace-config rate is not valid"),
        ("--cache-config=local,size=big", "--cache-config local,size is not valid"),
        ("--no-such-flag", "unrecognized"),
    ],
)
def test_a_flag_that_cannot_be_obeyed_is_refused(arguments, words):
    with pytest.raises(ConfigError, match=words):
        translated(*arguments.split())


def test_an_operator_is_told_when_no_client_could_load(caplog):
    explicit = "--model-control-mode=explicit"
    for safe in ("--open-admin", "--grpc-restricted-protocol=model-repository:a=b"):
        translated(explicit, safe)
    translated(explicit, "--http-address=127.0.0.1", "--allow-grpc=false")
    assert not caplog.messages
    translated(explicit, "--http-address=127.0.0.1")
    assert "load and unload calls will be refused" in caplog.text


def test_a_restricted_groups_header_is_its_admin_key_and_no_other_route_gets_around_it():
    rules, shown = HeaderRules({"model-repository": ("key", "a")}), {b"key": b"a"}
    guard = Guard(Keys(), rules=rules)
    assert guard.admit(Access.ADMIN, shown, "model-repository").admin
    assert not guard.admit(Access.USE, shown, "logging").admin
    for access, headers, api in (
        (Access.ADMIN, {b"key": b"b"}, "model-repository"),
        (Access.USE, {}, None),
        (Access.ADMIN, shown, None),
    ):
        with pytest.raises(PermissionDenied):
            guard.admit(access, headers, api)
    assert not Guard(Keys(admin="real"), rules=rules).admit(Access.USE, shown, "model-repository").admin


def test_help_is_given(capsys):
    with pytest.raises(SystemExit):
        main(["triton", "--help"])
    assert "--model-control-mode" in capsys.readouterr().out


@pytest.fixture
def root(tmp_path):
    models.write(tmp_path / "a/one/1/model.onnx", models.add(1))
    models.write(tmp_path / "b/two/1/model.onnx", models.add(2))
    return tmp_path


@pytest.mark.system
@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--model-repository=c", "two or more repositories"),
        ("--model-repository=d", "has no version to load"),
        ("--disable-auto-complete-config", "has no config.pbtxt"),
    ],
)
def test_a_model_that_does_not_load_stops_the_start(root, flag, words):
    shutil.copytree(root / "a", root / "c")
    (root / "d/empty").mkdir(parents=True)
    done = run("triton", "--model-repository=a", *ON_LOOPBACK, flag, cwd=root)
    assert (done.returncode, words in done.stderr) == (1, True), done.stderr


@pytest.mark.system
def test_polling_follows_every_repository_and_readiness_is_strict(root):
    models.write(root / "b/broken/1/model.onnx", "not a model")
    flags = "--model-control-mode=poll", "--repository-poll-secs=0.05", "--exit-on-error=false"
    sizes = "--backend-config=default-max-batch-size=8"
    with (
        stand_in(root / "a", "--model-store", root / "b", *flags, sizes) as server,
        server.client() as client,
    ):
        assert (added(client, "one"), added(client, "two"), client.is_server_ready()) == (1, 2, False)
        assert client.get_model_config("one").config.max_batch_size == 8
        shutil.rmtree(root / "b/broken")
        eventually(client.is_server_ready)
        models.write(root / "a/one/2/model.onnx", models.add(5))
        eventually(lambda: added(client, "one") == 5)
        shutil.rmtree(root / "b/two")
        eventually(lambda: not client.is_model_ready("two"))
        with pytest.raises(InferenceServerException, match="explicit model load / unload is not allowed"):
            client.unload_model("one")
        assert server.http.get("/metrics").status_code == 404
        page = httpx.get(metrics_url(server), trust_env=False).text
        assert 'nv_inference_request_success{model="one",version="2"}' in page
        assert 'nv_inference_count{model="two"' not in page
        assert httpx.get(metrics_url(server).replace("metrics", "v2"), trust_env=False).status_code == 404


@pytest.mark.system
def test_explicit_calls_touch_only_their_model_and_need_the_admin_key(root):
    add_puppet(root / "a", "puppet", "response_cache { enable: true }")
    models.write(root / "admin.key", "secret")
    admin = {"headers": {"authorization": "Bearer secret"}}
    flags = "--model-control-mode=explicit", "--load-model=*", f"--admin-key-file={root}/admin.key"
    with stand_in(root / "a", *flags, "--cache-config=local,size=99999") as server, server.client() as client:
        shutil.copytree(root / "b/two", root / "a/two")
        models.write(root / "a/one/config.pbtxt", "nonsense")
        for call, arguments in (
            (client.load_model, ["two"]),
            (client.update_log_settings, [{"log_verbose_level": 1}]),
            (client.update_trace_settings, [None, {"trace_rate": "1"}]),
        ):
            with pytest.raises(InferenceServerException, match="admin key"):
                call(*arguments)
        client.load_model("two", **admin)
        assert (added(client, "one"), added(client, "two"), "nonsense" in server.output) == (1, 2, False)
        with pytest.raises(InferenceServerException, match="no request may upload"):
            client.load_model("two", config="{}", files={"file:1/model.py": b""}, **admin)
        with pytest.raises(InferenceServerException, match="nowhere to go"):
            client.update_trace_settings(None, {"trace_level": ["TIMESTAMPS"]}, **admin)

        for _ in range(2):
            value(client, "puppet", "pb.Logger.log_verbose('unheard')")
        client.update_log_settings({"log_verbose_level": 1, "log_warning": False}, **admin)
        value(client, "puppet", "pb.is_model_ready('one')")  # its answer follows the new levels on the link
        value(client, "puppet", "pb.Logger.log_warn('unheard'), pb.Logger.log_verbose('at length')")
        server.wait_for("at length")
        assert "unheard" not in server.output
        page = httpx.get(metrics_url(server), trust_env=False).text
        assert 'nv_cache_num_hits_per_model{model="puppet",version="1"} 1.0' in page


@pytest.mark.system
def test_waiting_requests_are_pending_and_a_models_own_calls_are_in_its_trace(root):
    add_puppet(root / "c", "puppet")
    traces = "--trace-level=TIMESTAMPS", "--trace-rate=1", f"--trace-file={root}/traces.json"
    with stand_in(root / "c", "--model-repository", root / "a", *traces) as server, server.client() as client:
        inner = "pb.InferenceRequest(model_name='one', requested_output_names=[], trace=r.trace(), "
        value(client, "puppet", inner + "inputs=[pb.Tensor('x', np.ones((1, 1), 'f'))]).exec().has_error()")
        heads = [each for each in json.loads((root / "traces.json").read_text()) if "model_name" in each]
        assert [(each["model_name"], each.get("parent_id")) for each in heads] == [
            ("one", 1),
            ("puppet", None),
        ]

        code = f"while not os.path.exists({str(root / 'go')!r}): time.sleep(0.01)\nout = [show(1)]"
        text = tritonclient.grpc.InferInput("code", [1], "BYTES").set_data_from_numpy(
            np.array([code], object)
        )
        for _ in range(3):
            client.async_infer("puppet", [text], lambda result, error: None)
        pending = 'nv_inference_pending_request_count{model="puppet",version="1"} 2.0'
        eventually(lambda: pending in httpx.get(metrics_url(server), trust_env=False).text)
        (root / "go").touch()


@pytest.mark.system
def test_serve_takes_a_config_too_until_the_models_own_changes(root):
    def most_rows():
        return client.get_model_config("one").config.max_batch_size

    with serve(root / "a") as server, server.client() as client:
        assert not client.is_model_ready("absent")
        client.load_model("one", config='{"max_batch_size": "16"}')
        with pytest.raises(InferenceServerException, match="TensorRT"):
            client.load_model("one", config='{"platform": "tensorrt_plan"}')
        assert (most_rows(), added(client, "one")) == (16, 1)
        models.write(root / "a/one/config.pbtxt", "max_batch_size: 3")
        eventually(lambda: most_rows() == 3)


@pytest.mark.system
def test_generate_takes_exactly_one_response_of_a_decoupled_model(tmp_path):
    add_puppet(tmp_path, "many", DECOUPLED)

    def generate(count):
        code = f"for n in range({count}): s.send(show(n))\ns.send(flags=LAST)"
        return server.http.post("/v2/models/many/generate", json={"code": code})

    with stand_in(tmp_path) as server:
        assert generate(1).json()["text"] == "0"
        assert [generate(count).status_code for count in (0, 2)] == [400, 400]


@pytest.mark.system
def test_without_auto_completion_a_python_model_keeps_its_config_as_written(tmp_path):
    completing = "\n    auto_complete_config = staticmethod(lambda config: 1 / 0)\n"
    add_puppet(tmp_path, "m", code=PUPPET + completing)
    with stand_in(tmp_path, "--disable-auto-complete-config") as server, server.client() as client:
        assert value(client, "m", "json.loads(self.args['model_config'])['max_batch_size']") == 0
