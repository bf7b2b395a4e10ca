"""`tensorgate tfserving`: its flags, its files, its start and its versions."""

import re
import shutil
import socket
from pathlib import Path

import grpc
import psutil
import pytest
import tensorflow as tf
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc
from tensorflow_serving.apis.inference_pb2 import MultiInferenceRequest
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

from tests.support.graphs import python_graph
from tests.support.models import add, write
from tests.support.ovms import ADD_TWICE, write_config
from tests.support.server import eventually, run, serve
from tests.support.tf_models import REGRESS
from tests.support.tfserving import (
    Api,
    config_text,
    connected,
    example_input,
    fails,
    model_spec,
    ports,
    predict_request,
    tfserving,
)

X = {"x": [[1.0]]}
METRICS = "/monitoring/prometheus/metrics"


@pytest.fixture
def base(tmp_path):
    write(tmp_path / "m/1/model.onnx", add(1))
    return tmp_path / "m"


def one_model(base, *flags):
    return tfserving("--model_name=m", f"--model_base_path={base}", *flags)


def failed_start(*flags, **options):
    result = run("tfserving", *ports(), "--max_num_load_retries=0", *flags, **options)
    assert (result.returncode, "Traceback" in result.stderr) == (255, False), result.stderr
    return result.stderr


def write_warmup(version, *logs):
    file = version / "assets.extra/tf_serving_warmup_requests"
    file.parent.mkdir()
    with tf.io.TFRecordWriter(str(file)) as writer:
        for log in logs:
            writer.write(PredictionLog(**log).SerializeToString())
    return file


def predict_log(inputs):
    return {"predict_log": {"request": predict_request("ignored", inputs, version=99)}}


def test_an_onnx_model_is_served_without_tensorflow(base):
    write_warmup(base / "1", predict_log(X))
    with connected(one_model(base)) as api:
        assert api.predict("m", X) == {"y": [[2]]}
        assert api.post("m:predict", instances=[[1]]) == {"predictions": [[2]]}
        libraries = {Path(each.path).name for each in psutil.Process(api.server.process.pid).memory_maps()}
        assert api.http.get(METRICS).status_code == 404
    assert any("onnxruntime" in name for name in libraries)
    assert not any("tensorflow" in name for name in libraries)
    assert api.server.process.returncode == 0


def test_serve_answers_this_api_on_its_one_port_for_every_kind_of_servable(base):
    config = write_config(
        base.parent / "config.json", {"name": "m", "base_path": "m"}, pipeline_config_list=[ADD_TWICE]
    )
    python_graph(base.parent / "graph", "return [Tensor('y', np.asarray(inputs[0]) * 5)]")
    with serve(config, base.parent / "graph") as server, grpc.insecure_channel(server.address) as channel:
        api = Api(server, channel)
        for name, y in {"m": 2, "twice": 3, "graph": 5}.items():
            assert api.predict(name, X) == {"y": [[y]]}
            assert api.post(f"{name}:predict", inputs=X) == {"outputs": [[y]]}
            assert api.states(name) == {1: "AVAILABLE"}
            assert '"x"' in api.http.get(f"/v1/models/{name}/metadata").text


@pytest.mark.system
def test_the_switches_take_effect(repository, tmp_path):
    flags = [
        *("--rest_api_enable_cors_support", "--enable_serialization_as_tensor_content=true"),
        *("--enable_signature_method_name_check", "--enable_grpc_healthcheck_service", "--ssl_config_file="),
        *("--tensorflow_intra_op_parallelism=1", "--num_load_threads=4", "--what=ever"),
        "--grpc_channel_arguments=grpc.max_receive_message_length=1000,grpc.primary_user_agent=x",
        f"--grpc_socket_path={tmp_path}/s",
    ]
    with (
        one_model(repository / "estimator", *flags) as server,
        grpc.insecure_channel(f"unix:{tmp_path}/s") as channel,
    ):
        api = Api(server, channel)
        assert api.prediction.Predict(predict_request("m", X)).outputs["y"].tensor_content == b"\0\0@@"
        with fails("INVALID_ARGUMENT", "method 'mine'"):
            api.predict("m", X, "mislabelled")
        with fails("RESOURCE_EXHAUSTED"):
            api.predict("m", {"x": [1.0] * 1000})
        health = health_pb2_grpc.HealthStub(channel).Check(
            health_pb2.HealthCheckRequest(service="ModelService")
        )
        assert health.status == health.SERVING
        assert api.http.get("/v1/models/m").headers["access-control-allow-origin"] == "*"
    assert "unknown argument '--what=ever'" in server.output
    assert "--num_load_threads has no effect" in server.output


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--model_base_path="], "nothing to serve"),
        (["--port=0"], "--grpc_socket_path"),
        (["--enable_batching=maybe"], "true or false"),
        (["--use_alts_credentials"], "--use_alts_credentials is not supported"),
        (["--batching_parameters_file=x"], "needs --enable_batching"),
        (["--model_config_file=absent"], "cannot read 'absent'"),
        (["--ssl_config_file=ssl"], "not its path"),
        (["--model_config_file=labelled"], "label 'next' names version 2"),
    ],
)
def test_a_bad_start_exits_with_255_and_the_cause(base, flags, cause):
    write(base.parent / "ssl", 'server_key: "key.pem"')
    write(base.parent / "labelled", config_text(m=(base, 'version_labels { key: "next" value: 2 }')))
    assert cause in failed_start(f"--model_base_path={base}", *flags, cwd=base.parent)


def test_the_ports_open_only_once_there_is_a_version(tmp_path):
    flags = ports()
    server = one_model(tmp_path / "m", *flags, "--file_system_poll_wait_seconds=0")
    try:
        server.wait_for("ports stay closed")
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", int(flags[1].partition("=")[2])))
    finally:
        write(tmp_path / "draft/3/model.onnx", add(3)).parents[1].rename(tmp_path / "m")
        with connected(server) as api:
            assert api.predict("m", X) == {"y": [[4]]}


def test_a_first_load_that_fails_for_good_ends_the_server(base):
    write(base / "1/model.onnx", b"broken")
    retries = ["--max_num_load_retries=2", "--load_retry_interval_micros=1000"]
    assert "tensorgate: model 'default' version 1" in failed_start(f"--model_base_path={base}", *retries)


def test_a_broken_version_is_retried_and_ends_while_the_old_one_serves(base):
    monitoring = write(base.parent / "monitoring", 'prometheus_config { enable: true, path: "/stats" }')
    flags = [
        "--max_num_load_retries=2",
        "--load_retry_interval_micros=1000",
        f"--monitoring_config_file={monitoring}",
    ]
    with connected(one_model(base, *flags)) as api:
        write(base / ".draft/model.onnx", b"broken").parent.rename(base / "2")
        eventually(lambda: api.states("m") == {2: "END", 1: "AVAILABLE"})
        assert "cannot load" in api.status("m", 2)[0].status.error_message
        assert f'load_attempt_count{{model_path="{base}/2",status="fail"}} 3.0' in api.http.get("/stats").text
        assert api.predict("m", X) == {"y": [[2]]}
        with fails("NOT_FOUND", "Specific(m, 2)", "failed to load"):
            api.predict("m", X, version=2)

        write(base / ".draft/model.onnx", add(3)).parent.rename(base / "3")
        eventually(lambda: api.predict("m", X) == {"y": [[4]]})
        eventually(lambda: api.states("m").get(1) == "END")


def test_the_config_file_is_followed_and_a_bad_edit_changes_nothing(base):
    write(base / "2/model.onnx", add(2))
    both = "model_version_policy { specific { versions: 1 versions: 2 } }"

    def labelled(version):
        return config_text(n=(base, f'{both} version_labels {{ key: "stable" value: {version} }}'))

    config = write(base.parent / "config", config_text(m=base).replace("\n", "\r\n").encode("utf-8-sig"))
    flags = [f"--model_config_file={config}", "--model_config_file_poll_wait_seconds=0.05"]
    with connected(tfserving(*flags, "--file_system_poll_wait_seconds=0")) as api:
        write(config, config_text(n=(base, both)))
        eventually(lambda: api.states("m") == {2: "END"})
        for version in (1, 2):
            write(config, labelled(version))
            url = "/v1/models/n/labels/stable:predict"
            eventually(
                lambda v=version, url=url: (
                    api.http.post(url, json={"inputs": [[0]]}).json() == {"outputs": [[v]]}
                )
            )
        for text, cause in [
            ("model_config_list { conf", "line 1"),
            ("", "no model_config"),
            (labelled(3), "version 3"),
        ]:
            write(config, text)
            api.server.wait_for(f"keeping the current models.*{cause}")
            assert api.predict("n", X, version="stable") == {"y": [[3]]}


def test_ssl_guards_grpc_and_leaves_no_way_round(base):
    ca = trustme.CA()
    own, client, root = ca.issue_cert("127.0.0.1"), ca.issue_cert("client.test"), ca.cert_pem.bytes()
    pems = {"server_key": own.private_key_pem.bytes(), "server_cert": own.cert_chain_pems[0].bytes()}
    fields = [f"{name}: {pem.decode()!r}" for name, pem in (pems | {"custom_ca": root}).items()]
    config = write(base.parent / "ssl", "\n".join([*fields, "client_verify: true"]))

    def predict(channel):
        with channel:
            return Api(server, channel).predict("m", X)

    with one_model(base, f"--ssl_config_file={config}") as server:
        known = grpc.ssl_channel_credentials(
            root, client.private_key_pem.bytes(), client.cert_chain_pems[0].bytes()
        )
        assert predict(grpc.secure_channel(server.grpc_address, known)) == {"y": [[2]]}
        with fails("UNAVAILABLE"):
            predict(grpc.secure_channel(server.grpc_address, grpc.ssl_channel_credentials(root)))
        with fails("UNIMPLEMENTED"):
            predict(grpc.insecure_channel(server.address))
        assert server.http.get("/v1/models/m").status_code == 200


@pytest.mark.system
def test_warm_up_records_run_before_the_first_request(repository, tmp_path):
    write_warmup(
        shutil.copytree(repository / "plus/0001", tmp_path / "m/1"), *[predict_log({"x": [1.0]})] * 2
    )
    given = {"input": example_input({"x": 1.0})}
    task = {"model_spec": model_spec("", "regress"), "method_name": REGRESS}
    write_warmup(
        shutil.copytree(repository / "estimator/7", tmp_path / "e/1"),
        {"regress_log": {"request": given | {"model_spec": model_spec("", "regress")}}},
        {"classify_log": {"request": given | {"model_spec": model_spec("", "classify")}}},
        {"multi_inference_log": {"request": given | {"tasks": [task]}}},
    )
    config = write(tmp_path / "config", config_text(m=tmp_path / "m", e=tmp_path / "e"))
    monitoring = write(tmp_path / "monitoring", "prometheus_config { enable: true }")
    flags = [f"--model_config_file={config}", f"--monitoring_config_file={monitoring}"]
    with connected(tfserving(*flags, "--num_request_iterations_for_warmup=3")) as api:
        assert api.predict("m", {}, "calls") == {"calls": 6}
        assert f'records_read{{model_path="{tmp_path}/e/1",status="OK"}} 3.0' in api.http.get(METRICS).text


@pytest.mark.parametrize(
    ("logs", "damage", "cause"),
    [
        ([predict_log(X), predict_log({"z": 1.0})], bytes, "record 2 of .* no input 'z'"),
        ([{"session_run_log": {}}], bytes, "expected a Predict"),
        ([predict_log(X)] * 1001, bytes, "limit is 1000"),
        ([predict_log(X)], lambda data: data[:-5], "cut short"),
        ([predict_log(X)], lambda data: data.replace(b"ignored", b"ignorez"), "damaged"),
        ([predict_log(X)], lambda data: b"\x1f\x8b" + data, "uncompressed"),
    ],
)
def test_a_bad_warm_up_file_fails_the_load(base, logs, damage, cause):
    file = write_warmup(base / "1", *logs)
    file.write_bytes(damage(file.read_bytes()))
    assert re.search(cause, failed_start(f"--model_base_path={base}"))


def test_warm_up_can_be_turned_off(base):
    write_warmup(base / "1", {"session_run_log": {}})
    with connected(one_model(base, "--enable_model_warmup=false")) as api:
        assert api.states("m") == {1: "AVAILABLE"}


def test_metrics_have_tensorflow_servings_names(api):
    def sample(start):
        lines = api.http.get(METRICS).text.splitlines()
        return sum(
            float(line.rpartition(" ")[2])
            for line in lines
            if line.startswith(f":tensorflow:serving:{start}")
        )

    growth = {
        'request_count{model_name="add",status="OK"}': 2,
        'request_count{model_name="add",status="INVALID_ARGUMENT"}': 1,
        'request_latency_count{API="GRPC",entrypoint="Predict",model_name="add"}': 1,
        'request_latency_bucket{API="REST",entrypoint="predict",le="+Inf",model_name="add"}': 1,
        'runtime_latency_count{API="Predict",model_name="add",runtime="TF1"}': 2,
        'request_example_count_total{model="estimator"}': 3,
        'request_example_counts_bucket{le="2",model="estimator"}': 0,
        'request_example_counts_bucket{le="4",model="estimator"}': 1,
        "batching_session:wrapped_run_count": 3,
    }
    before = {name: sample(name) for name in growth}
    api.predict("add", X)
    api.post("add:predict", inputs=[[1]])
    with fails("INVALID_ARGUMENT"):
        api.predict("add", {})
    task = {"model_spec": model_spec("estimator", "regress"), "method_name": REGRESS}
    api.prediction.MultiInference(MultiInferenceRequest(tasks=[task], input=example_input(*[{"x": 1.0}] * 3)))
    assert {name: sample(name) - before[name] for name in growth} == growth
    assert "# TYPE :tensorflow:serving:request_count counter\n" in api.http.get(METRICS).text
