"""The files that users write, saved as Windows editors and PowerShell save them."""

import json
import ssl

import httpx
import pytest
import trustme

from tensorgate.cli import main
from tests.support import models
from tests.support.server import serve
from tests.support.tfserving import tfserving

COMMENT = "# Grüße\n"
GRAPH = """
input_stream: "OVTENSOR:x"
output_stream: "OVTENSOR:y"
node {
  calculator: "OpenVINOModelServerSessionCalculator"
  output_side_packet: "SESSION:session"
  node_options { [type.googleapis.com/mediapipe.OpenVINOModelServerSessionCalculatorOptions] {
    servable_name: "inner"
  } }
}
node {
  calculator: "OpenVINOInferenceCalculator"
  input_side_packet: "SESSION:session"
  input_stream: "OVTENSOR:x"
  output_stream: "OVTENSOR:y"
  node_options { [type.googleapis.com/mediapipe.OpenVINOInferenceCalculatorOptions] {
    tag_to_input_tensor_names { key: "OVTENSOR" value: "x" }
    tag_to_output_tensor_names { key: "OVTENSOR" value: "y" }
  } }
}
"""
REQUEST = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 1], "data": [2]}]}


@pytest.fixture(params=["utf-8-sig", "utf-16", "cp1252"])
def save(request, tmp_path):
    def write(name, content):
        (file := tmp_path / name).parent.mkdir(exist_ok=True)
        file.write_text(
            content if isinstance(content, str) else json.dumps(content), request.param, newline="\r\n"
        )
        return file

    return write


def listing(name, base_path):
    return {"model_config_list": [{"config": {"name": name, "base_path": str(base_path)}}]}


def test_a_config_with_a_graph_is_served_with_a_key_and_tls_and_measured(save, tmp_path):
    models.write(tmp_path / "add/1/model.onnx", models.add(1))
    save("graph/graph.pbtxt", COMMENT + GRAPH)
    save("graph/config.json", listing("inner", tmp_path / "add"))
    authority = trustme.CA()
    identity = authority.issue_cert("127.0.0.1")
    ca, certificate, secret = (
        save(f"{number}.pem", f"Für den Test\n{pem.bytes().decode()}")
        for number, pem in enumerate(
            (authority.cert_pem, identity.cert_chain_pems[0], identity.private_key_pem)
        )
    )
    key = save("key.txt", "open-sesame\n")
    tls = ("--tls-cert", certificate, "--tls-key", secret)
    trust = ssl.create_default_context(cadata=authority.cert_pem.bytes().decode())
    with (
        serve(save("config.json", listing("graph", "graph")), "--api-key-file", key, *tls) as server,
        httpx.Client(
            verify=trust, trust_env=False, headers={"Authorization": "Bearer open-sesame"}
        ) as client,
    ):
        url = f"https://{server.address}"
        assert client.post(f"{url}/v2/models/graph/infer", json=REQUEST).json()["outputs"][0]["data"] == [3]
        bench = ["bench", url, "inner", "--inputs", save("inputs.json", REQUEST), "--api-key-file", key]
        assert main([*map(str, bench), "--tls-ca", str(ca), "--concurrency", "1", "--seconds", "0.05"]) == 0


def test_the_files_of_tensorflow_serving_are_obeyed(save, tmp_path):
    models.write(tmp_path / "add/1/model.onnx", models.add(1))
    model = f'name: "add"\nbase_path: "{tmp_path}/add"\nmodel_platform: "tensorflow"'
    files = {
        "model_config_file": f"model_config_list {{ config {{ {model} }} }}",
        "batching_parameters_file": "max_batch_size { value: 2 }",
        "monitoring_config_file": 'prometheus_config { enable: true path: "/numbers" }',
    }
    flags = [f"--{flag}={save(flag, COMMENT + text)}" for flag, text in files.items()]
    with tfserving("--enable_batching", *flags) as server:
        assert server.http.post("/v1/models/add:predict", json={"instances": [[2]]}).json() == {
            "predictions": [[3]]
        }
        assert server.http.post("/v1/models/add:predict", json={"instances": [[2]] * 3}).status_code == 400
        assert server.http.get("/numbers").is_success


def test_an_edit_keeps_the_encoding_and_the_line_ends(save):
    config = save("config.json", json.dumps(listing("old", "old"), indent=2))
    before = config.read_bytes()
    flags = ["--config_path", str(config), "--model_name", "new"]
    assert main(["ovms", "--add_to_config", *flags, "--model_path", "new"]) == 0
    assert [each["config"]["name"] for each in json.loads(config.read_bytes())["model_config_list"]] == [
        "old",
        "new",
    ]
    assert main(["ovms", "--remove_from_config", *flags]) == 0
    assert config.read_bytes() == before


def test_a_client_gets_the_labels_that_were_typed(save, tmp_path):
    models.write(tmp_path / "m/1/model.onnx", models.add(0, ("n", 3)))
    save(
        "m/config.pbtxt", COMMENT + 'max_batch_size: 4 output { name: "y" dims: 3 label_filename: "labels" }'
    )
    save("m/labels", "thé\ncrème brûlée\ncafé\n")
    request = {
        "inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 3], "data": [1, 3, 2]}],
        "outputs": [{"name": "y", "parameters": {"classification": 3}}],
    }
    with serve(tmp_path / "m") as server:
        [output] = server.http.post("/v2/models/m/infer", json=request).json()["outputs"]
    assert [each.rpartition(":")[2] for each in output["data"]] == ["crème brûlée", "café", "thé"]
