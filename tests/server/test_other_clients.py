"""Clients and a proxy of other makers, each with its own HTTP/2. One that is absent is skipped."""

import base64
import json
import os
import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import tritonclient.grpc
import trustme
from playwright.sync_api import sync_playwright
from tritonclient.utils import InferenceServerException

import tensorgate.core.protos
from tests.console.conftest import QUIET
from tests.support import models
from tests.support.ports import reserved_port
from tests.support.server import PATIENCE_S, eventually, infer, serve

pytestmark = pytest.mark.system

X = np.arange(400_000, dtype=np.float32)
"""Larger than any first window."""
TENSOR = {"name": "x", "datatype": "FP32", "shape": [len(X)]}
BODY = json.dumps({"inputs": [TENSOR | {"data": X.tolist()}]})
INFER = "/v2/models/add/infer"
SERVICE = "inference.GRPCInferenceService"

NODE = """
const [grpc, loader] = [require("@grpc/grpc-js"), require("@grpc/proto-loader")];
const [schema, address, size] = process.argv.slice(1);
const { inference } = grpc.loadPackageDefinition(loader.loadSync(schema, { keepCase: true }));
const options = { "grpc.enable_http_proxy": 0 };
const client = new inference.GRPCInferenceService(address, grpc.credentials.createInsecure(), options);
const request = (model_name, count) => ({
  model_name,
  inputs: [{ name: "x", datatype: "FP32", shape: [count] }],
  raw_input_contents: [Buffer.from(Float32Array.from({ length: count }, (_, at) => at).buffer)],
});
const last = (reply) => reply.raw_output_contents[0].readFloatLE(reply.raw_output_contents[0].length - 4);
const unary = (message, cancel) => new Promise((done) => {
  const deadline = Date.now() + 60000;
  const call = client.ModelInfer(message, { deadline }, (error, reply) => done(error?.code ?? last(reply)));
  if (cancel) setImmediate(() => call.cancel());
});
(async () => {
  const stream = client.ModelStreamInfer(), streamed = [];
  const results = [await unary(request("add", +size)), await unary(request("absent", 1))];
  await Promise.all(Array.from({ length: 500 }, () => unary(request("add", 1), true)));
  for (const count of [1, +size, 2]) stream.write(request("add", count));
  for await (const reply of stream.end()) streamed.push(last(reply.infer_response));
  console.log(JSON.stringify([...results, streamed]));
  client.close();
})();
"""
NGINX = """
daemon off; master_process off; pid nginx.pid; events {}
http {
  access_log off; client_max_body_size 0;
  client_body_temp_path a; proxy_temp_path b; fastcgi_temp_path c; uwsgi_temp_path d; scgi_temp_path e;
  upstream tensorgate { server %s; keepalive 4; }
  server { listen 127.0.0.1:%d http2; location / { grpc_pass grpc://tensorgate; } }
}
"""


def installed(program):
    return shutil.which(program) or pytest.skip(f"{program} is not installed")


def run(program, *arguments, given=None, check=True):
    command = [installed(program), *map(str, arguments)]
    done = subprocess.run(command, input=given, capture_output=True, text=True, timeout=PATIENCE_S)
    assert not (check and done.returncode), done.stderr
    return done


def assert_added(text):
    assert json.loads(text)["outputs"][0]["data"] == (X + 1).tolist()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, ca = tmp_path_factory.mktemp("clients"), trustme.CA()
    models.write(folder / "add.onnx", models.add(shape=["n"]))
    ca.cert_pem.write_to_path(folder / "ca.crt")
    ca.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
    (folder / "body").write_text(BODY)
    return folder


@pytest.fixture(scope="module")
def plain(folder):
    with serve("add.onnx", cwd=folder) as server:
        yield server
    assert "Traceback" not in server.output


@pytest.fixture(scope="module")
def secure(folder):
    with serve("add.onnx", "--tls-cert", "server.pem", "--tls-key", "server.pem", cwd=folder) as server:
        yield server
    assert "Traceback" not in server.output


@pytest.mark.parametrize(
    ("scheme", "flags", "version"),
    [
        ("http", "--http1.0", "1.1"),
        ("http", "--http1.1 --compressed -H Transfer-Encoding:chunked", "1.1"),
        ("http", "--http2", "1.1"),
        ("http", "--http2-prior-knowledge", "2"),
        ("https", "--http1.1", "1.1"),
        ("https", "--http2 --compressed", "2"),
        ("https", "--http2 --tls-max 1.2", "2"),
    ],
)
def test_curl(folder, plain, secure, scheme, flags, version):
    def post(path):
        url = f"{scheme}://{(plain if scheme == 'http' else secure).address}{path}"
        options = [
            "-sS",
            "--noproxy",
            "*",
            "--cacert",
            folder / "ca.crt",
            "-w",
            "\n%{http_code} %{http_version}",
        ]
        return run("curl", *options, *flags.split(), "--data-binary", f"@{folder}/body", url).stdout.split(
            "\n"
        )

    text, outcome = post(INFER)
    assert_added(text)
    assert (outcome, post("/absent")[1]) == (f"200 {version}", f"404 {version}")


@pytest.mark.parametrize(
    "flags",
    ["", "--window-bits=10 --connection-window-bits=16 --padding=99 --continuation --header-table-size=0"],
)
def test_nghttp(folder, plain, flags):
    assert_added(
        run("nghttp", *flags.split(), "-d", folder / "body", f"http://{plain.address}{INFER}").stdout
    )


@pytest.mark.parametrize("port", ["address", "grpc_address"])
def test_grpcurl_by_reflection(folder, secure, port):
    def call(model, **options):
        raw = base64.b64encode(X).decode()
        message = json.dumps({"model_name": model, "inputs": [TENSOR], "raw_input_contents": [raw]})
        flags = ("-cacert", folder / "ca.crt", "-max-time", PATIENCE_S, "-d", "@")
        return run(
            "grpcurl", *flags, getattr(secure, port), f"{SERVICE}/ModelInfer", given=message, **options
        )

    assert base64.b64decode(json.loads(call("add").stdout)["rawOutputContents"][0]) == (X + 1).tobytes()
    assert "Code: NotFound" in call("absent", check=False).stderr


def test_grpc_js(plain):
    if run("node", "-e", "require('@grpc/grpc-js'); require('@grpc/proto-loader')", check=False).returncode:
        pytest.skip("@grpc/grpc-js and @grpc/proto-loader are not on NODE_PATH")
    schema = Path(tensorgate.core.protos.__file__).with_name("kserve.proto")
    printed = run("node", "-e", NODE, schema, plain.address, len(X)).stdout
    assert json.loads(printed) == [len(X), 5, [1, len(X), 2]]


def test_chromium_over_tls(secure):
    script = """async ([path, body]) => {
        const replies = await Promise.all([1, 2, 3].map(() => fetch(path, {method: "POST", body})));
        const texts = await Promise.all(replies.map((reply) => reply.text()));
        return [texts[2], performance.getEntriesByType("navigation")[0].nextHopProtocol];
    }"""
    program = installed("chromium")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=program, args=QUIET).new_page(
            ignore_https_errors=True
        )
        page.goto(f"https://{secure.address}/ui/")
        text, protocol = page.evaluate(script, [INFER, BODY])
    assert_added(text)
    assert protocol == "h2"


def test_nginx_in_front(plain, tmp_path):
    def is_listening():
        with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
            return True

    def last(size):
        return infer(client, "add", {"x": X[:size]}).as_numpy("y")[-1]

    (tmp_path / "nginx.conf").write_text(NGINX % (plain.address, port := reserved_port()))
    command = [installed("nginx"), "-p", f"{tmp_path}{os.sep}", "-c", "nginx.conf", "-e", "errors"]
    with subprocess.Popen(command) as nginx, ThreadPoolExecutor(8) as pool:
        try:
            eventually(is_listening)
            with tritonclient.grpc.InferenceServerClient(f"127.0.0.1:{port}") as client:
                sizes = [1, len(X), 5000] * 20
                assert list(pool.map(last, sizes)) == sizes
                with pytest.raises(InferenceServerException, match="no model named 'absent'"):
                    infer(client, "absent", {"x": X})
        finally:
            nginx.terminate()
    assert "[error]" not in (tmp_path / "errors").read_text()
