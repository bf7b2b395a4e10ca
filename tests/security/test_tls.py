"""TLS and mutual TLS, on REST and on gRPC at both ports."""

import socket
import ssl

import httpx
import numpy as np
import pytest
import tritonclient.grpc
import trustme
from cryptography.hazmat.primitives import serialization
from tritonclient.utils import InferenceServerException

from tests.support import models
from tests.support.ovms import ovms
from tests.support.server import PATIENCE_S, infer, run, serve
from tests.support.triton import stand_in

TRANSPORTS = ["http", "grpc", "grpc-port"]
REFUSED = (httpx.TransportError, InferenceServerException)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Each of NAME.crt and NAME.key comes from `ca.crt`, except the stranger's."""
    folder = tmp_path_factory.mktemp("tls")
    models.write(folder / "m/1/model.onnx", models.add())
    ca, other = trustme.CA(), trustme.CA()
    ca.cert_pem.write_to_path(folder / "ca.crt")
    other.cert_pem.write_to_path(folder / "other-ca.crt")
    issued = {
        "server": ca.create_child_ca().issue_cert("127.0.0.1"),  # so the whole chain must be sent
        "rsa": ca.issue_cert("127.0.0.1", key_type=trustme.KeyType.RSA),
        "client": ca.issue_cert("client.test"),
        "stranger": other.issue_cert("client.test"),
    }
    for name, leaf in issued.items():
        models.write(folder / f"{name}.crt", b"".join(pem.bytes() for pem in leaf.cert_chain_pems))
        leaf.private_key_pem.write_to_path(folder / f"{name}.key")
    key = serialization.load_pem_private_key((folder / "server.key").read_bytes(), None)
    form = (serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8)
    models.write(folder / "locked.key", key.private_bytes(*form, serialization.BestAvailableEncryption(b"x")))
    models.write(folder / "empty", "")
    for name in ("rsa.crt", "rsa.key", "ca.crt"):
        text = (folder / name).read_text()
        models.write(folder / f"windows-{name}", text.replace("\n", "\r\n").encode("utf-8-sig"))
    return folder


@pytest.fixture(scope="module")
def plain_tls(folder):
    with serve("m", "--tls-cert", "server.crt", "--tls-key", "server.key", cwd=folder) as server:
        yield server


@pytest.fixture(scope="module")
def mutual_tls(folder):
    """Its files are as Notepad saves them."""
    files = ("--tls_cert=windows-rsa.crt", "--tls_key=windows-rsa.key", "--tls_client_ca=windows-ca.crt")
    with ovms("--model_name", "m", "--model_path", "m", *files, cwd=folder) as server:
        yield server


@pytest.fixture(params=TRANSPORTS)
def add_one(request, folder):
    """Calls the model over one transport, trusting one CA and showing one certificate or none."""

    def call(server, trust="ca", show=None):
        trusted = str(folder / f"{trust}.crt")
        chain, key = (show and str(folder / f"{show}.{suffix}") for suffix in ("crt", "key"))
        if request.param == "http":
            context = ssl.create_default_context(cafile=trusted)
            if show:
                context.load_cert_chain(chain, key)
            body = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 1], "data": [1]}]}
            url = f"https://{server.address}/v2/models/m/infer"
            reply = httpx.post(url, json=body, verify=context, trust_env=False, timeout=PATIENCE_S)
            return reply.json()["outputs"][0]["data"][0]
        address = server.address if request.param == "grpc" else server.grpc_address
        with tritonclient.grpc.InferenceServerClient(address, False, True, trusted, key, chain) as client:
            return infer(client, "m", {"x": np.float32([[1]])}).as_numpy("y").item()

    return call


def test_a_client_that_trusts_the_ca_is_served(plain_tls, add_one):
    assert add_one(plain_tls) == 2
    with pytest.raises(REFUSED):
        add_one(plain_tls, trust="other-ca")


@pytest.mark.filterwarnings("ignore:ssl.TLSVersion")
@pytest.mark.parametrize(
    ("version", "ciphers", "agreed"),
    [
        (ssl.TLSVersion.TLSv1_3, "DEFAULT", True),
        (ssl.TLSVersion.TLSv1_2, "ECDHE-RSA-AES128-GCM-SHA256", True),
        (ssl.TLSVersion.TLSv1_2, "ECDHE-RSA-AES128-SHA256:AES128-GCM-SHA256", False),
        (ssl.TLSVersion.TLSv1_1, "DEFAULT:@SECLEVEL=0", False),
    ],
)
def test_versions_and_ciphers_are_those_of_rfc_9113(folder, mutual_tls, version, ciphers, agreed):
    context = ssl.create_default_context(cafile=folder / "ca.crt")
    context.load_cert_chain(folder / "client.crt", folder / "client.key")
    context.minimum_version = context.maximum_version = version
    context.set_ciphers(ciphers)
    context.set_ecdh_curve("prime256v1")
    context.set_alpn_protocols(["h2c", "http/1.1", "h2"])
    host, port = mutual_tls.address.split(":")
    try:
        with context.wrap_socket(socket.create_connection((host, port)), server_hostname=host) as wire:
            outcome = wire.selected_alpn_protocol(), wire.compression()
    except OSError:
        outcome = None
    assert outcome == (("h2", None) if agreed else None)


def test_no_port_answers_in_the_clear(plain_tls):
    with pytest.raises(httpx.TransportError):
        plain_tls.http.get("/v2/health/live")
    for transport in TRANSPORTS[1:]:
        with plain_tls.client(transport) as client, pytest.raises(InferenceServerException):
            client.is_server_live()


def test_mutual_tls_serves_only_clients_that_the_ca_signed(mutual_tls, add_one):
    for certificate in (None, "stranger"):
        with pytest.raises(REFUSED):
            add_one(mutual_tls, show=certificate)
    assert add_one(mutual_tls, show="client") == 2


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--tls-cert server.crt", "needs both"),
        ("--tls-client-ca ca.crt", "needs both"),
        ("--tls-cert server.crt --tls-key absent", "cannot read 'absent'"),
        ("--tls-cert server.crt --tls-key client.key", "'client.key'"),
        ("--tls-cert server.key --tls-key server.crt", "'server.key'"),
        ("--tls-cert server.crt --tls-key locked.key", "passphrase"),
        ("--tls-cert server.crt --tls-key server.key --tls-client-ca empty", "'empty'"),
    ],
)
def test_files_that_cannot_work_stop_the_start_and_are_named(folder, arguments, words):
    result = run("serve", "absent.onnx", "--port", 0, *arguments.split(), cwd=folder)
    assert result.returncode == 1
    assert words in result.stderr


@pytest.mark.system
def test_tritons_flags_guard_grpc_and_the_http_port_is_no_way_round(folder, tmp_path):
    models.write(tmp_path / "m/1/model.onnx", models.add())
    files = "--grpc-server-cert=server.crt", "--grpc-server-key=server.key", "--grpc-root-cert=ca.crt"
    ca, key, chain = (str(folder / name) for name in ("ca.crt", "client.key", "client.crt"))
    connect = tritonclient.grpc.InferenceServerClient
    with stand_in(tmp_path, "--grpc-use-ssl-mutual=1", *files, cwd=folder) as server:
        with connect(server.grpc_address, False, True, ca, key, chain) as client:
            assert client.is_model_ready("m")
        for arguments in ((server.grpc_address, False, True, ca), (server.address,)):
            with connect(*arguments) as client, pytest.raises(InferenceServerException):
                client.is_model_ready("m")
