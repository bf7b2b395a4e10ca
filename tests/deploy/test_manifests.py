"""The image, the chart and the ServingRuntime. Their arguments go to a local server, never a cluster."""

import json
import re
import signal
import ssl
import subprocess
import sys
from pathlib import Path

import httpx
import kubernetes_validate
import pytest
import trustme
import yaml

import tensorgate
from tensorgate.server.lifecycle import CLOSE_WAIT_S
from tests.support.models import add, write
from tests.support.server import PATIENCE_S, Server, eventually

ROOT = Path(__file__).parents[2]
CHART = ROOT / "deploy/helm/tensorgate"
DOCKERFILE = (ROOT / "Dockerfile").read_text()
RUNTIME = yaml.safe_load((ROOT / "deploy/kserve/serving-runtime.yaml").read_text())

LEAST = {"image": {"repository": "registry.example.com/tensorgate"}}
MOST = LEAST | {
    "modelsClaim": "models",
    "stateClaim": "decisions",
    "keys": {"api": {"secret": "keys", "key": "api"}, "admin": {"secret": "keys", "key": "admin"}},
    "tlsSecret": "certificate",
    "extraArgs": ["--batching", "off"],
    "envFrom": [{"secretRef": {"name": "bucket"}}],
    "unreadySeconds": 120,
    "autoscaling": {"enabled": True},
    "service": {"headless": True},
    "serviceMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
    "serviceAccountName": "reader",
    "extraVolumes": [{"name": "more", "configMap": {"name": "more"}}],
    "extraVolumeMounts": [{"name": "more", "mountPath": "/more"}],
}
REQUEST = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 1], "data": [1]}]}


@pytest.fixture
def helm(program, tmp_path):
    def run(*arguments, values):
        file = write(tmp_path / "values.json", json.dumps(values))
        command = [program("helm"), *arguments, CHART, "--values", file]
        # A home of its own holds no kubeconfig, so helm knows of no cluster.
        return subprocess.run(command, capture_output=True, text=True, env={"HOME": str(tmp_path)})

    return run


@pytest.fixture
def render(helm):
    def by_kind(values):
        result = helm("template", "demo", values=values)
        assert result.returncode == 0, result.stderr
        return {each["kind"]: each for each in yaml.safe_load_all(result.stdout) if each}

    return by_kind


def start(arguments, root):
    """The container's arguments, with its files under `root`, on a free port of the loopback address."""
    moved = [re.sub(r"(^|=)/", rf"\g<1>{root}/", argument) for argument in arguments]
    return Server(*moved, "--host=127.0.0.1", "--port=0")


def probe_paths(container, port):
    probes = {name: probe["httpGet"] for name, probe in container.items() if name.endswith("Probe")}
    named = {each["name"]: each["containerPort"] for each in container.get("ports", ())}
    assert {named.get(probe["port"], probe["port"]) for probe in probes.values()} == {port}
    assert {f"--port={port}", "--host=0.0.0.0"} <= set(container["args"])
    return {name.removesuffix("Probe"): probe["path"] for name, probe in probes.items()}


@pytest.mark.system
def test_dockerfile_passes_its_linter(program):
    result = subprocess.run([program("hadolint"), ROOT / "Dockerfile"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def test_build_context_holds_all_that_the_dockerfile_copies():
    copied = {
        name for line in re.findall(r"^COPY (?!--)(.+) \S+$", DOCKERFILE, re.M) for name in line.split()
    }
    assert copied == set(re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.M))
    assert all((ROOT / name).exists() for name in copied)


def test_images_default_command_serves_the_models_folder(tmp_path):
    write(tmp_path / "models/add/1/model.onnx", add())
    with start(json.loads(re.search(r"^CMD (.+)", DOCKERFILE, re.M)[1]), tmp_path) as server:
        assert server.http.post("/v2/models/add/infer", json=REQUEST).json()["outputs"][0]["data"] == [2]


@pytest.mark.parametrize("values", [LEAST, MOST], ids=["least", "most"])
@pytest.mark.system
def test_chart_lints_and_fits_the_kubernetes_schemas(helm, render, values):
    linted = helm("lint", "--strict", values=values)
    assert linted.returncode == 0, linted.stdout
    objects = render(values)
    objects.pop("ServiceMonitor", None)  # the Prometheus Operator's schema is not at hand
    for each in objects.values():
        kubernetes_validate.validate(each, kubernetes_validate.latest_version(), strict=True)
    pod = objects["Deployment"]["spec"]["template"]
    [container] = pod["spec"]["containers"]
    assert objects["Service"]["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
    assert container["image"].endswith(f":{tensorgate.__version__}")
    assert container["securityContext"]["readOnlyRootFilesystem"]
    state = re.search(r"XDG_STATE_HOME=(\S+)", DOCKERFILE)[1]
    assert f"VOLUME {state}\n" in DOCKERFILE
    assert {"name": "state", "mountPath": state} in container["volumeMounts"]
    [volume] = (each for each in pod["spec"]["volumes"] if each["name"] == "state")
    assert volume.get("persistentVolumeClaim", {}).get("claimName") == values.get("stateClaim")
    assert f"USER {pod['spec']['securityContext']['runAsUser']}\n" in DOCKERFILE
    assert ("replicas" in objects["Deployment"]["spec"]) != ("HorizontalPodAutoscaler" in objects)
    waits = re.findall(r"--(?:unready|drain)-seconds=(\d+)", " ".join(container["args"]))
    assert len(waits) == 2
    assert pod["spec"]["terminationGracePeriodSeconds"] > sum(map(int, waits)) + CLOSE_WAIT_S


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"image": {"repository": ""}}, "set image.repository"),
        ({"replica": 3}, "replica"),
        ({"drainSeconds": 0}, "drainSeconds"),
        ({"sources": []}, "sources"),
        ({"keys": {"api": {"value": "hunter2"}}}, "value"),
        ({"autoscaling": {"enabled": True, "minReplicas": 20}}, "minReplicas is above"),
        ({"service": {"headless": True, "port": 80}}, "headless"),
    ],
)
@pytest.mark.system
def test_chart_refuses_bad_values_by_name(helm, values, cause):
    result = helm("template", "demo", values=LEAST | values)
    assert result.returncode != 0
    assert cause in result.stderr


@pytest.mark.system
def test_server_run_as_the_chart_says_is_probed_scraped_guarded_and_drained(render, tmp_path):
    objects = render(MOST)
    pod = objects["Deployment"]["spec"]["template"]["spec"]
    [container] = pod["containers"]
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    contents = {
        "models": {"add/1/model.onnx": add()},
        "keys": {"api": "for-clients", "admin": "for-operators"},
        "certificate": {
            "tls.crt": issued.cert_chain_pems[0].bytes(),
            "tls.key": issued.private_key_pem.bytes(),
        },
    }
    volumes = {volume["name"]: volume for volume in pod["volumes"]}
    for mount in container["volumeMounts"]:
        volume = volumes[mount["name"]]
        source = volume.get("secret") or volume.get("persistentVolumeClaim", {})
        files = contents.get(source.get("secretName") or source.get("claimName"), {})
        for item in source.get("items") or [{"key": key, "path": key} for key in files]:
            write(tmp_path / mount["mountPath"][1:] / item["path"], files[item["key"]])
    paths = probe_paths(container, 8000)
    monitor = objects["ServiceMonitor"]["spec"]
    [scrape] = monitor["endpoints"]
    assert monitor["selector"]["matchLabels"].items() <= objects["Service"]["metadata"]["labels"].items()
    assert scrape["port"] == objects["Service"]["spec"]["ports"][0]["name"]
    assert {container[f"{name}Probe"]["httpGet"]["scheme"] for name in paths} == {scrape["scheme"].upper()}
    secret = scrape["authorization"]["credentials"]
    as_client = {"authorization": f"Bearer {contents[secret['name']][secret['key']]}"}
    authority.configure_trust(trust := ssl.create_default_context())

    with start(container["args"], tmp_path) as server:
        url = f"{scrape['scheme']}://{server.address}"
        with httpx.Client(base_url=url, verify=trust, trust_env=False, timeout=PATIENCE_S) as http:
            statuses = {name: http.get(path).status_code for name, path in paths.items()}
            assert statuses == {"startup": 200, "readiness": 200, "liveness": 200}
            assert http.get(scrape["path"]).status_code == 401
            assert "tensorgate_model_available" in http.get(scrape["path"], headers=as_client).text
            load = "/v2/repository/models/add/load"
            assert http.post(load, headers=as_client).status_code == 403
            assert http.post(load, headers={"authorization": "Bearer for-operators"}).status_code == 200

            server.process.terminate()
            eventually(lambda: http.get(paths["readiness"]).status_code == 503)
            assert http.get(paths["liveness"]).status_code == 200
            assert http.post("/v2/models/add/infer", json=REQUEST, headers=as_client).status_code == 200
        server.stop(signal.SIGKILL)


@pytest.mark.system
def test_serving_runtime_has_only_fields_that_kserve_knows():
    # In a process of its own, because kserve and tritonclient register the same protobuf names.
    code = (
        "import json, sys, kserve.models as types;"
        "print(json.dumps([list(getattr(types, name).attribute_map.values()) for name in sys.argv[1:]]))"
    )
    kinds = ["V1alpha1ServingRuntime", "V1alpha1ServingRuntimeSpec", "V1alpha1SupportedModelFormat"]
    top, in_spec, in_format = map(
        set, json.loads(subprocess.check_output([sys.executable, "-c", code, *kinds]))
    )
    spec = RUNTIME["spec"]
    assert set(RUNTIME) <= top
    assert set(spec) <= in_spec
    assert all(set(each) <= in_format for each in spec["supportedModelFormats"])
    parts = {"containers": spec["containers"], "volumes": spec["volumes"]}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": RUNTIME["metadata"], "spec": parts}
    kubernetes_validate.validate(pod, kubernetes_validate.latest_version(), strict=True)


@pytest.mark.parametrize("stored", ["model.onnx", "3/model.onnx"])
def test_serving_runtime_serves_stored_files_under_the_services_name(tmp_path, stored):
    [container] = RUNTIME["spec"]["containers"]
    notes = RUNTIME["spec"]["annotations"]
    paths = probe_paths(container, int(notes["prometheus.kserve.io/port"]))
    write(tmp_path / "mnt/models" / stored, add())
    with start([each.replace("{{.Name}}", "iris") for each in container["args"]], tmp_path) as server:
        for path in (*paths.values(), notes["prometheus.kserve.io/path"]):
            assert server.http.get(path).status_code == 200
        assert server.http.post("/v2/models/iris/infer", json=REQUEST).json()["outputs"][0]["data"] == [2]
        assert server.http.post("/v1/models/iris:predict", json={"instances": [[1]]}).json() == {
            "predictions": [[2]]
        }
        with server.client("grpc") as client:
            assert client.is_model_ready("iris")
        server.stop(signal.SIGKILL)
