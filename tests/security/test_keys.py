"""The API key and the admin key, on REST and both gRPC bindings."""

import asyncio
import queue

import grpc
import httpx
import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tensorgate.cli.flags import read_key
from tensorgate.config.server import Keys, ServerSettings
from tensorgate.engine import ServerCore
from tensorgate.errors import ConfigError, Error
from tensorgate.protocols.endpoints import Access
from tensorgate.server.app import App
from tensorgate.server.guard import Guard
from tests.support import models
from tests.support.server import PATIENCE_S, infer, serve, triton_inputs

X = {"x": np.float32([[1]])}
USER, ADMIN = ({"authorization": f"Bearer {key}"} for key in ("user-secret", "admin-secret"))
NO_KEY, WRONG_KEY = r"\[(401|StatusCode.UNAUTHENTICATED)\]", r"\[(403|StatusCode.PERMISSION_DENIED)\]"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    models.write(folder / "m/1/model.onnx", models.add())
    models.write(folder / "api", "user-secret \r\nsecond line".encode("utf-8-sig"))
    models.write(folder / "admin", "admin-secret")
    keys = ("--api-key-file", "api", "--admin-key-file", "admin")
    with serve("m", *keys, "--log-level", "debug", cwd=folder) as running:
        yield running
    assert "secret" not in running.output


def test_either_key_may_infer(client):
    for headers in (USER, ADMIN, {"authorization": "bearer  user-secret"}):
        # A copy, since tritonclient adds its own headers to them.
        assert infer(client, "m", X, headers=dict(headers)).as_numpy("y") == 2


def test_anything_but_the_key_is_refused(client):
    near = (
        "Bearer user-secre",
        "Bearer user-secret1",
        "Bearer USER-SECRET",
        "Basic user-secret",
        "user-secret",
    )
    for headers in (None, *({"authorization": value} for value in (*near, "Bearer"))):
        for model in ("m", "absent"):  # so that names cannot be told from outside
            with pytest.raises(InferenceServerException, match=NO_KEY):
                infer(client, model, X, headers=headers)


def test_probes_need_no_key(client):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.is_model_ready("m")


def test_only_the_admin_key_changes_what_is_served(client):
    for change in (client.unload_model, client.load_model):
        with pytest.raises(InferenceServerException, match=NO_KEY):
            change("m")
        with pytest.raises(InferenceServerException, match=WRONG_KEY):
            change("m", headers=USER)
    assert client.is_model_ready("m")
    client.unload_model("m", headers=ADMIN)
    assert client.get_model_repository_index(headers=USER)
    with pytest.raises(InferenceServerException, match="no available version"):
        infer(client, "m", X, headers=dict(USER))
    client.load_model("m", headers=ADMIN)


def test_the_rest_of_rest_is_guarded(server):
    paths = [
        "/v2",
        "/v2/models/m",
        "/v2/models/m/config",
        "/v2/models/stats",
        "/v2/systemsharedmemory/status",
    ]
    for path in [*paths, "/metrics", "/openapi.json", "/v1/config", "/v1/models/m", "/v1/models/m/metadata"]:
        assert (path, server.http.get(path).status_code) == (path, 401)
        assert (path, server.http.get(path, headers=USER).status_code) == (path, 200)
    for path in ("/v1/models/m:predict", "/v2/repository/index", "/v2/systemsharedmemory/unregister"):
        assert (path, server.http.post(path, json={}).status_code) == (path, 401)
    statuses = [server.http.post("/v1/config/reload", headers=each).status_code for each in ({}, USER, ADMIN)]
    assert statuses == [401, 403, 200]


def test_a_refusal_says_how_to_authenticate(server):
    assert server.http.get("/v2").headers["www-authenticate"] == "Bearer"


@pytest.mark.parametrize("port", ["address", "grpc_address"])
def test_every_grpc_method_but_the_probes_is_guarded(server, port):
    probes = ("/ServerLive", "/ServerReady", "/ModelReady", "Health/Check", "Health/List", "Health/Watch")
    paths = [path for path in App(ServerCore(), ServerSettings(None)).methods if not path.endswith(probes)]
    assert len(paths) > 15
    with grpc.insecure_channel(getattr(server, port)) as channel:
        for path in paths:
            with pytest.raises(grpc.RpcError) as refusal:
                channel.unary_unary(path)(b"", timeout=PATIENCE_S)
            assert (path, refusal.value.code()) == (path, grpc.StatusCode.UNAUTHENTICATED)


@pytest.mark.parametrize("transport", ["grpc", "grpc-port"])
def test_a_stream_with_the_key_is_served(server, transport):
    answers = queue.Queue()
    with server.client(transport) as client:
        client.start_stream(lambda result, error: answers.put(error or result), headers=USER)
        client.async_stream_infer("m", triton_inputs(client, X))
        assert answers.get(timeout=PATIENCE_S).as_numpy("y") == 2


@pytest.mark.parametrize(
    ("keys", "with_no_key", "with_api_key"),
    [
        (Keys(open_admin=True), "OPEN USE GENERATE RELOAD ADMIN", "OPEN USE GENERATE RELOAD ADMIN"),
        (Keys(), "OPEN USE GENERATE RELOAD", "OPEN USE GENERATE RELOAD"),
        (Keys("api", open_admin=True), "OPEN", "OPEN USE GENERATE RELOAD ADMIN"),
        (Keys("api"), "OPEN", "OPEN USE GENERATE RELOAD"),
        (Keys(admin="admin"), "OPEN USE GENERATE", "OPEN USE GENERATE"),
        (Keys("api", "admin"), "OPEN", "OPEN USE GENERATE"),
        (Keys("api", None, "generation", True), "OPEN USE RELOAD", "OPEN USE GENERATE RELOAD ADMIN"),
        (Keys("api", "admin", "generation"), "OPEN USE", "OPEN USE GENERATE"),
    ],
)
def test_what_each_key_opens(keys, with_no_key, with_api_key):
    guard = Guard(keys)

    def allowed(access, authorization):
        try:
            guard.admit(access, {b"authorization": authorization} if authorization else {})
        except Error:
            return False
        return True

    for shown, expected in ((None, with_no_key), (b"Bearer ", with_no_key), (b"Bearer api", with_api_key)):
        assert " ".join(access.name for access in Access if allowed(access, shown)) == expected
    assert not keys.admin or all(allowed(access, b"Bearer admin") for access in Access)


def test_a_server_that_other_hosts_can_reach_takes_no_changes_without_an_admin_key():
    app = App(ServerCore(), ServerSettings(None))

    async def post(path):
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test") as client:
            return await client.post(path)

    for path in ("/v1/config/reload", "/v2/repository/models/m/load", "/v2/repository/models/m/unload"):
        reply = asyncio.run(post(path))
        assert reply.status_code == 403
        assert "--admin-key-file" in reply.json()["error"]


@pytest.mark.parametrize(
    ("content", "words"), [(b"", "is empty"), (b"\nkey", "is empty"), (b"cl\xe9", "UTF-8")]
)
def test_a_key_file_with_no_key_never_means_no_check(tmp_path, content, words):
    with pytest.raises(ConfigError, match=words):
        read_key(models.write(tmp_path / "key", content))
