"""Models in S3, Google Cloud Storage and Azure, served by the real command."""

import itertools
import json
import os
import random
import re
import shutil
import ssl
import sys
import threading
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path
from types import SimpleNamespace

import boto3
import numpy as np
import onnx
import pytest
import trustme
from azure.storage.blob import generate_container_sas
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from hypothesis import given
from hypothesis import strategies as st

from tensorgate.errors import ConfigError, Error, NotFound, Unavailable
from tensorgate.repository.buckets import Buckets, bucket, listings
from tensorgate.repository.buckets.locations import parse
from tests.support import buckets, models
from tests.support.buckets import Relay, environment, reply
from tests.support.ovms import ovms, write_config
from tests.support.rollouts import ask, engine_for
from tests.support.server import PATIENCE_S, Server, eventually, run, serve
from tests.support.triton import stand_in

AWS_KEYS = {
    "AWS_ACCESS_KEY_ID": "key-id",
    "AWS_SECRET_ACCESS_KEY": "hush-key",
    "AWS_SESSION_TOKEN": "hush-token",
}
RUN_MAIN = "import runpy; runpy.run_module('tensorgate', run_name='__main__')"
_numbers = itertools.count()


@pytest.fixture(scope="module")
def moto():
    with buckets.moto() as port:
        yield port


@pytest.fixture(scope="module")
def azurite():
    if not shutil.which("azurite-blob"):
        pytest.skip("needs azurite-blob: npm install --global azurite")
    with buckets.azurite() as port:
        yield port


def _cloud(scheme, request):
    kind, service = (buckets.Azure, "azurite") if scheme == "az" else (buckets.S3, "moto")
    store = kind(request.getfixturevalue(service), f"bucket{next(_numbers)}")
    scratch = request.getfixturevalue("tmp_path") / "scratch"
    scratch.mkdir()
    with closing(Relay(store.port)) as relay:
        variables = {
            "s3": {"S3_ENDPOINT": relay.address, **AWS_KEYS},
            "gs": {"STORAGE_EMULATOR_HOST": relay.address},
            "az": {"AZURE_STORAGE_CONNECTION_STRING": buckets.connection_string(relay.port)},
        }[scheme]
        yield SimpleNamespace(
            store=store,
            put=store.put,
            relay=relay,
            url=f"{scheme}://{store.name}",
            env=environment(TMPDIR=scratch, **variables),
            copies=lambda: sorted(path.name for path in scratch.glob("tensorgate-model-*/*/*")),
        )


@pytest.fixture(params=["s3", "gs", pytest.param("az", marks=pytest.mark.system)])
def cloud(request):
    yield from _cloud(request.param, request)


@pytest.fixture
def s3(request):
    yield from _cloud("s3", request)


@pytest.fixture
def gs(request):
    yield from _cloud("gs", request)


@pytest.fixture
def az(request):
    yield from _cloud("az", request)


@pytest.fixture
def opened(monkeypatch):
    """Makes a store in this process, with exactly the given environment."""

    def open_with(env):
        for name in os.environ.keys() - env.keys():
            monkeypatch.delenv(name)
        for name, value in env.items():
            monkeypatch.setenv(name, value)
        return Buckets()

    return open_with


def added(server, model="m"):
    """What the model adds to its input, or None if it gives no answer."""
    inputs = [{"name": "x", "datatype": "FP32", "shape": [1, 1], "data": [0]}]
    answer = server.http.post(f"/v2/models/{model}/infer", json={"inputs": inputs})
    return answer.json()["outputs"][0]["data"][0] if answer.is_success else None


def test_only_the_selected_version_is_kept_and_a_reload_sees_the_next_at_once(cloud, tmp_path):
    cloud.put("models/m/1/old.onnx", models.add(1))
    cloud.put("models/m/2/current.onnx", models.add(2))
    cloud.put("models/m-other/9/other.onnx", models.add(9))
    config = write_config(tmp_path / "config.json", {"name": "m", "base_path": f"{cloud.url}/models/m/"})
    flags = ("--watch_seconds", 0, "--file_system_poll_wait_seconds", 0)
    with ovms("--config_path", config, *flags, env=cloud.env) as server:
        assert added(server) == 2
        assert cloud.copies() == ["current.onnx"]
        assert not any("old" in path for path in cloud.relay.paths())

        cloud.put("models/m/3/next.onnx", models.add(3))
        assert server.http.post("/v1/config/reload").is_success
        assert added(server) == 3
        eventually(lambda: cloud.copies() == ["next.onnx"])

        cloud.put("models/m/3/next.onnx", models.add(4))
        assert server.http.post("/v2/repository/models/m/load").is_success
        assert added(server) == 4
    assert cloud.copies() == []


@pytest.mark.system
def test_an_outage_unloads_nothing_and_polling_recovers(cloud):
    cloud.put("m/1/model.onnx", models.add(1))
    with serve(f"{cloud.url}/m", env=cloud.env) as server:
        cloud.relay.fault = "drop"
        server.wait_for("cannot reach")
        assert added(server) == 1
        cloud.put("m/2/model.onnx", models.add(2))
        cloud.relay.fault = None
        eventually(lambda: added(server) == 2)


@pytest.mark.system
def test_local_models_change_while_a_bucket_hangs(s3, tmp_path):
    s3.put("m/1/model.onnx", models.add(1))
    models.write(tmp_path / "local/1/model.onnx", models.add(10))
    no_timeout = "from tensorgate.repository.buckets import accounts; accounts.SILENCE_TIMEOUT *= 1000"
    command = [sys.executable, "-c", f"{no_timeout}; {RUN_MAIN}"]
    with serve(f"{s3.url}/m", tmp_path / "local", env=s3.env, command=command) as server:
        hangs = threading.Event()
        s3.relay.before = lambda _: (setattr(s3.relay, "fault", "hang"), hangs.set())
        assert hangs.wait(PATIENCE_S)
        models.write(tmp_path / "local/2/model.onnx", models.add(20))
        eventually(lambda: added(server, "local") == 20)
        assert added(server) == 1
    assert server.process.returncode == 0


def test_a_repository_is_served_and_its_code_is_never_run(s3, tmp_path):
    ran = tmp_path / "ran"
    for marker in ("all/", "all/m/", "all/m/1/", "all/m/1/assets/", "all/m/7/"):  # as a console makes folders
        s3.put(marker, b"")
    s3.put("all/m/1/model.onnx", models.add(1))
    s3.put("all/triton/config.pbtxt", b"version_policy { specific { versions: 1 } }")
    s3.put("all/triton/1/model.onnx", models.add(2))
    s3.put("all/triton/2/model.onnx", models.add(3))
    s3.put("all/single.onnx", models.add(4))
    s3.put("all/another.onnx", models.add(4))
    s3.put("all/.hidden/1/model.onnx", models.add(5))
    s3.put("all/code/1/model.py", f"open({str(ran)!r}, 'w')\ndef predict(x): return x".encode())
    with serve(f"{s3.url}/all", env=s3.env) as server:
        server.wait_for("is never run")
        names = ("m", "triton", "single", ".hidden", "code")
        assert [added(server, name) for name in names] == [1, 2, 4, None, None]
    assert not ran.exists()


@pytest.mark.parametrize("location", ["m.onnx_data", "weights/all"])
def test_a_file_is_served_with_the_weights_that_it_names_and_follows_them(s3, tmp_path, location):
    file = models.add_with_external_data(tmp_path / "m.onnx", location, 6)
    s3.put("a folder/m.onnx", file.read_bytes())
    s3.put(f"a folder/{location}", (tmp_path / location).read_bytes())
    s3.put("a folder/other.onnx", models.add(1))
    env = environment(TMPDIR=s3.env["TMPDIR"])
    with serve(f"s3://{s3.relay.address}/{s3.store.name}/a folder/m.onnx", env=env) as server:
        assert added(server) == 6
        assert s3.copies() == ["m.onnx", location.partition("/")[0]]
        s3.put("a folder/notes.txt", b"no part of it")
        assert server.http.post("/v2/repository/models/m/load").is_success
        assert sum(path.endswith("/m.onnx") for path in s3.relay.paths()) == 1
        for amount in (7, 6):
            s3.put(f"a folder/{location}", np.float32(amount).tobytes())
            assert server.http.post("/v2/repository/models/m/load").is_success
            assert added(server) == amount
    assert not any("authorization" in request.lower() for request in s3.relay.requests)


def test_a_file_is_served_under_the_names_of_the_mapping_beside_it(s3):
    s3.put("m.onnx", models.add(1))
    s3.put("mapping_config.json", b'{"inputs": {"x": "image"}}')
    with serve(f"{s3.url}/m.onnx", env=s3.env) as server:
        assert server.http.get("/v2/models/m").json()["inputs"][0]["name"] == "image"


def test_without_the_extra_the_error_gives_the_install_command(s3):
    command = [sys.executable, "-c", f"import sys; sys.modules['obstore'] = None; {RUN_MAIN}"]
    server = Server("serve", "--port", 0, "--grpc-port", 0, f"{s3.url}/m", command=command, env=s3.env)
    server.wait_for(r"pip install 'tensorgate\[cloud\]'")
    assert server.process.wait() == 1
    server.stop()


def test_a_missing_location_stops_the_start(cloud):
    done = run("serve", "--port", 0, "--grpc-port", 0, f"{cloud.url}typo/m", env=cloud.env)
    assert done.returncode == 1
    assert f"'{cloud.url}typo/m' does not exist" in done.stderr


def test_one_listing_answers_many_polls(s3, opened, monkeypatch):
    monkeypatch.setattr(listings, "MIN_INTERVAL_S", 1000)
    s3.put("all/m/1/model.onnx", b"model")
    s3.put("all/m/config.pbtxt", b"settings")
    store = opened(s3.env)
    for _ in range(50):
        assert store.list(f"{s3.url}/all").folders == ["m"]
        listing = store.list(f"{s3.url}/all/m")
        assert (listing.folders, listing.files) == (["1"], ["config.pbtxt"])
        assert store.stamp(f"{s3.url}/all/m/1")
        assert store.read(f"{s3.url}/all/m/config.pbtxt") == b"settings"
    assert len(s3.relay.requests) == 2
    s3.put("all/m/config.pbtxt", b"SETTINGS")
    store.refresh()
    assert store.read(f"{s3.url}/all/m/config.pbtxt") == b"SETTINGS"


def test_failed_listings_are_repeated_ever_more_slowly(s3, opened, monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(listings, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(listings, "wait", lambda futures, _, wait=listings.wait: wait(futures))
    s3.relay.fault, asked = reply(403), []
    s3.relay.before = lambda _: asked.append(clock.now)
    store = opened(s3.env)
    for clock.now in range(200):
        with pytest.raises(Unavailable, match="HTTP 403"):
            store.list(f"{s3.url}/m")
    assert asked == [0, 5, 15, 35, 75, 135, 195]


@pytest.mark.system
def test_the_models_of_a_silent_bucket_share_one_timeout(s3, opened, monkeypatch):
    monkeypatch.setattr(bucket, "OUTAGE_S", 1000)
    s3.relay.fault = "hang"
    store = opened(s3.env)
    for name in "abc":
        with pytest.raises(Unavailable, match="did not answer in time"):
            store.list(f"{s3.url}/{name}")
    assert len(s3.relay.requests) == 1


def test_files_arrive_whole_from_many_parts_despite_a_passing_fault(cloud, opened, monkeypatch):
    monkeypatch.setattr(bucket, "PART_BYTES", 1000)
    sizes = {"a.bin": 20_001, "deep/er/ü +#%41?.bin": 1000, "empty": 0}
    files = {name: random.Random(size).randbytes(size) for name, size in sizes.items()}
    for name, content in files.items():
        cloud.put(f"m/{name}", content)
    store = opened(cloud.env)
    store.list(f"{cloud.url}/m")
    faults = [reply(503)]
    cloud.relay.before = lambda _: setattr(cloud.relay, "fault", faults.pop() if faults else None)
    with store.fetch(f"{cloud.url}/m") as folder:
        found = {
            str(path.relative_to(folder)): path.read_bytes()
            for path in folder.rglob("[!.]*")
            if path.is_file()
        }
    assert found == files
    assert not folder.exists()


def test_a_download_that_is_cut_short_is_never_used(s3, opened):
    s3.put("m/model.onnx", b"0123456789")
    store = opened(s3.env)
    (listed,) = store.stamp(f"{s3.url}/m")
    headers = f'ETag: "{listed.etag}"\r\nContent-Range: bytes 0-9/10\r\nContent-Length: 10'
    s3.relay.fault = f"HTTP/1.1 206 Part\r\n{headers}\r\n\r\n01234".encode()
    with pytest.raises(Unavailable, match="cannot re"), store.fetch(f"{s3.url}/m"):
        pass


@pytest.mark.parametrize("change", ["replaced", "shortened", "deleted"])
def test_a_file_that_changes_after_its_listing_is_never_used(cloud, opened, monkeypatch, change):
    monkeypatch.setattr(listings, "MIN_INTERVAL_S", 1000)
    monkeypatch.setattr(bucket, "PART_BYTES", 4)
    cloud.put("m/model.xml", b"graph")
    cloud.put("m/model.bin", b"old weights")
    store = opened(cloud.env)
    before = store.stamp(f"{cloud.url}/m")
    if change == "deleted":
        cloud.store.delete("m/model.bin")
    else:
        cloud.put("m/model.bin", b"new weights" if change == "replaced" else b"new")
    with pytest.raises(Unavailable, match="changed while it was being read"), store.fetch(f"{cloud.url}/m"):
        pass
    assert store.stamp(f"{cloud.url}/m") != before


@pytest.mark.parametrize("key", ["m/1/../../../escaped", "m/1//etc/escaped", "m/1/./escaped"])
def test_an_object_that_would_leave_its_folder_is_refused_by_name(s3, opened, key):
    listed = f"<Key>{key}</Key><Size>1</Size><LastModified>2025-01-01T00:00:00Z</LastModified>"
    s3.relay.fault = reply(200, f"<ListBucketResult><Contents>{listed}</Contents></ListBucketResult>")
    with pytest.raises(ConfigError, match="cannot be a file") as refusal, opened(s3.env).fetch(f"{s3.url}/m"):
        pass
    assert key in str(refusal.value)


@given(st.lists(st.sampled_from(["a", ".", "..", "/", "//", "\\", "\0", "%2e", " "])).map("".join))
def test_no_location_leads_out_of_its_bucket(path):
    try:
        _, key = parse(f"s3://bucket/{path}")
    except ConfigError:
        return
    assert Path("/top", *key).resolve().parts == ("/", "top", *key)


def test_limits_are_named(s3, opened, monkeypatch):
    for name in "abc":
        s3.put(f"m/{name}", b"content")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=20))
    with pytest.raises(Unavailable, match="set TMPDIR"), opened(s3.env).fetch(f"{s3.url}/m"):
        pass
    monkeypatch.setattr(bucket, "MAX_OBJECTS", 2)
    with pytest.raises(ConfigError, match="over 2 objects"):
        opened(s3.env).list(f"{s3.url}/m")
    with pytest.raises(ConfigError, match="over 2 objects"):
        opened(s3.env).list(f"{s3.url}/m/model.onnx")


def test_a_listing_beside_a_file_that_never_ends_is_given_up(s3, opened, monkeypatch):
    endless = "<IsTruncated>true</IsTruncated><NextContinuationToken>more</NextContinuationToken>"
    s3.relay.fault = reply(200, f"<ListBucketResult>{endless}</ListBucketResult>")
    monkeypatch.setattr(bucket, "MAX_INSIDE_S", 0)
    opened(s3.env)
    with pytest.raises(Unavailable, match="a folder of its own"):
        bucket.Bucket(parse(s3.url)[0]).inside(("m",))


def test_an_overwritten_graph_waits_for_its_weights(s3, opened, tmp_path):
    def upload(name):
        s3.put(f"m/1/{name}", (tmp_path / name).read_bytes())
        engine.repository._stores.refresh()
        assert not engine.repository.sync()

    def export(*rows):
        """y = x + `used`. The order of the rows is that of the tensors in the file of weights."""
        model = onnx.parser.parse_model(
            '<ir_version: 9, opset_import: ["" : 17]> m (float[n] x) => (float[n] y)'
            "{ s = ReduceMax(used) y = Add(x, s) }"
        )
        model.graph.initializer.extend(
            onnx.numpy_helper.from_array(np.full(1024, value, np.float32), name) for name, value in rows
        )
        (tmp_path / "weights").unlink(missing_ok=True)
        onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="weights")

    opened(s3.env)
    export(("used", 1), ("other", 7))
    for name in ("weights", "model.onnx"):
        s3.put(f"m/1/{name}", (tmp_path / name).read_bytes())
    with engine_for(f"{s3.url}/m", settle_seconds=0) as engine:
        export(("other", 8), ("used", 2))
        upload("model.onnx")
        assert ask(engine, 0) == (1, 1)
        upload("weights")
        assert ask(engine, 0) == (1, 2)


@pytest.mark.parametrize(
    ("location", "advice"),
    [
        ("azfs://share/m", "'azfs://': Azure Files is not supported"),
        ("azure://container/m", "write az://container/path"),
        ("ftp://host/m", "'ftp://': use a local path"),
        ("s3://", "malformed"),
        ("gs://127.0.0.1:1/bucket", "expected gs://bucket/path"),
        ("s3://bucket/a/../b", "'..'"),
        ("s3://id:hush/hush@bucket/m", "credentials in the environment"),
        ("az://container/m?sig=hush", "credentials in the environment"),
    ],
)
def test_a_bad_location_is_refused_with_its_fix(location, advice):
    with pytest.raises(ConfigError, match=advice) as refusal:
        parse(location)
    assert "hush" not in str(refusal.value)


def test_keys_from_the_environment_sign_requests(s3, opened):
    s3.put("m/model.onnx", b"model", public=False)
    as_from_files = {name: f"{value}\n" for name, value in AWS_KEYS.items()}
    with opened(s3.env | as_from_files | {"AWS_REGION": "eu-west-3"}).fetch(f"{s3.url}/m") as folder:
        assert (folder / "model.onnx").read_bytes() == b"model"
    for request in s3.relay.requests:
        assert "Credential=key-id/" in request
        assert "/eu-west-3/s3/" in request
        assert "x-amz-security-token: hush-token\r\n" in request
    with (
        pytest.raises(Unavailable, match=r"HTTP 403.*AWS_ACCESS_KEY_ID"),
        opened(environment(S3_ENDPOINT=s3.relay.address)).fetch(f"{s3.url}/m"),
    ):
        pass


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    ("variables", "key"),
    [
        ({}, "default-id"),
        ({"AWS_PROFILE": "work"}, "work-id"),
        ({"AWS_DEFAULT_PROFILE": "work"}, "work-id"),
        ({"AWS_PROFILE": "work", **AWS_KEYS}, "key-id"),
        ({"AWS_DEFAULT_REGION": "eu-north-1", **AWS_KEYS}, "key-id"),
    ],
)
def test_keys_region_and_endpoint_are_those_of_the_sdk(s3, opened, tmp_path, variables, key, encoding):
    endpoint = f"http://{s3.relay.address}"
    texts = {
        "AWS_CONFIG_FILE": f"# José\n[default]\nregion = eu-west-1\nendpoint_url = {endpoint}\n"
        "[profile work]\nregion = ap-south-1\nservices = own\n"
        f"[services own]\ns3 =\n  endpoint_url = {endpoint}\n",
        "AWS_SHARED_CREDENTIALS_FILE": "".join(
            f"[{name}]\naws_access_key_id = {name}-id\naws_secret_access_key = hush\n"
            for name in ("default", "work")
        ),
    }
    store = opened(
        environment(**{name: models.write(tmp_path / name, texts[name]) for name in texts}, **variables)
    )
    sdk = boto3.Session().client("s3").meta
    assert (sdk.endpoint_url, boto3.Session().get_credentials().access_key) == (endpoint, key)
    for name, text in texts.items():
        (tmp_path / name).write_text(text, encoding, newline="\r\n")
    s3.put("m/model.onnx", b"model")
    assert store.list(f"{s3.url}/m").files == ["model.onnx"]
    assert f"Credential={key}/" in s3.relay.requests[-1]
    assert f"/{sdk.region_name}/s3/" in s3.relay.requests[-1]


def test_a_profile_may_address_buckets_by_host(s3, opened, tmp_path):
    config = "[default]\nendpoint_url = http://localhost:1\ns3 =\n  addressing_style = virtual\n"
    s3.relay.fault = reply(403)
    env = environment(
        AWS_CONFIG_FILE=models.write(tmp_path / "aws", config), http_proxy=f"http://{s3.relay.address}"
    )
    with pytest.raises(Unavailable, match="HTTP 403"):
        opened(env).list(f"{s3.url}/m")
    assert s3.relay.paths()[0].startswith(f"http://{s3.store.name}.localhost:1/?")


def test_a_private_certificate_authority_is_trusted_where_the_sdk_trusts_it(cloud, opened, tmp_path):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    bundle = str(models.write(tmp_path / "ca.pem", authority.cert_pem.bytes()))
    settings = [{"REQUESTS_CA_BUNDLE": bundle}, {"SSL_CERT_FILE": bundle}]
    if cloud.url.startswith("s3"):
        profile = models.write(tmp_path / "aws", f"[default]\nca_bundle = {bundle}")
        settings += [{"AWS_CA_BUNDLE": bundle}, {"AWS_CONFIG_FILE": str(profile)}]
    cloud.put("m/model.onnx", b"model")
    with closing(Relay(cloud.store.port, tls)) as secure:
        plain = re.compile(f"(http://)?{cloud.relay.address}")
        env = {name: plain.sub(f"https://{secure.address}", value) for name, value in cloud.env.items()}
        for setting in settings:
            assert opened(env | setting).list(f"{cloud.url}/m").files == ["model.onnx"]
        with pytest.raises(Unavailable, match="certificate is not trusted"):
            opened(env).list(f"{cloud.url}/m")


def test_a_profile_never_falls_back_to_a_metadata_service(s3, opened, tmp_path):
    s3.put("m/model.onnx", b"model")
    config = models.write(
        tmp_path / "aws",
        "[profile empty]\nregion = eu-west-1\n"
        "[profile work]\nregion = ap-south-1\naws_access_key_id = work-id\naws_secret_access_key = hush\n",
    )
    with closing(Relay(s3.store.port)) as metadata:
        metadata.fault = reply(404)
        env = environment(S3_ENDPOINT=s3.relay.address) | {
            "AWS_CONFIG_FILE": str(config),
            "AWS_EC2_METADATA_SERVICE_ENDPOINT": f"http://{metadata.address}",
        }
        assert opened(env | {"AWS_PROFILE": "work"}).list(f"{s3.url}/m").files == ["model.onnx"]
        assert "Credential=work-id/" in s3.relay.requests[-1]
        assert "/ap-south-1/s3/" in s3.relay.requests[-1]
        with pytest.raises(Unavailable, match=r"'typo' \(ProfileNotFound\)"):
            opened(env | {"AWS_PROFILE": "typo"}).list(f"{s3.url}/m")
        with pytest.raises(Unavailable, match="'empty' has no credentials"):
            opened(env | {"AWS_PROFILE": "empty"}).list(f"{s3.url}/m")
        assert not metadata.requests

        with pytest.raises(Unavailable, match="has no credentials"):
            opened(env | {"AWS_PROFILE": "empty", "AWS_EC2_METADATA_DISABLED": "false"}).list(f"{s3.url}/m")
        eventually(lambda: metadata.requests)  # the SDK waits only a second for it


def test_a_proxy_is_used_unless_the_host_is_excluded(s3, opened):
    s3.put("m/model.onnx", b"model")
    with closing(Relay(s3.store.port)) as proxy:
        proxy.fault = reply(403)
        env = s3.env | {"HTTPS_PROXY": f"http://{proxy.address}"}
        assert opened(env | {"no_proxy": "127.0.0.1"}).list(f"{s3.url}/m").files == ["model.onnx"]
        with pytest.raises(Unavailable, match="HTTP 403"):
            opened(env).list(f"{s3.url}/m")
        assert proxy.paths()[0].startswith(f"http://{s3.relay.address}/")


def test_a_google_service_account_signs_requests(gs, opened, tmp_path):
    gs.put("m/model.onnx", b"model")
    key = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    account = {"type": "service_account", "private_key_id": "1", "client_email": "tests@example.com"}
    file = models.write(
        tmp_path / "key.json", json.dumps(account | {"private_key": key.decode()}).encode("utf-16")
    )
    env = gs.env | {"GOOGLE_APPLICATION_CREDENTIALS": str(file)}
    assert opened(env).list(f"{gs.url}/m").files == ["model.onnx"]
    assert "authorization: Bearer ey" in gs.relay.requests[-1]
    file.write_text('{"type": "hush"}')
    with pytest.raises(ConfigError, match="GOOGLE_APPLICATION_CREDENTIALS") as refusal:
        opened(env).list(f"{gs.url}/m")
    assert "hush" not in str(refusal.value)


def test_the_login_of_gcloud_is_read_unless_there_is_an_emulator(gs, opened, tmp_path):
    gs.put("m/model.onnx", b"model")
    models.write(tmp_path / "application_default_credentials.json", '{"type": "unknown"}')
    assert opened(gs.env | {"CLOUDSDK_CONFIG": str(tmp_path)}).list(f"{gs.url}/m").files == ["model.onnx"]
    gs.relay.fault = reply(403)
    with pytest.raises(ConfigError, match="gcloud's login"):
        opened(environment(CLOUDSDK_CONFIG=tmp_path, https_proxy=f"http://{gs.relay.address}")).list(
            f"{gs.url}/m"
        )


@pytest.mark.system
def test_azure_takes_a_shared_access_signature_or_no_secret(az, opened):
    def listed(secret):
        text = buckets.connection_string(az.relay.port, secret)
        return opened(environment(AZURE_STORAGE_CONNECTION_STRING=text)).list(f"{az.url}/m")

    az.put("m/model.onnx", b"model")
    signature = generate_container_sas(
        buckets.AZURE_ACCOUNT,
        az.store.name,
        buckets.AZURE_KEY,
        permission="rl",
        expiry=datetime.now(UTC) + timedelta(hours=1),
    )
    assert listed(f"SharedAccessSignature={signature}").files == ["model.onnx"]
    for wrong in ("", "SharedAccessSignature=sv=1&sig=hush", "AccountName=tests;AccountKey=hush"):
        with pytest.raises(Unavailable, match=r"refused.*AZURE_STORAGE_CONNECTION_STRING") as refusal:
            listed(wrong)
        assert "hush" not in str(refusal.value)
    az.store.client.set_container_access_policy({}, public_access="container")
    assert listed("").files == ["model.onnx"]


@pytest.mark.parametrize(
    ("fault", "variables", "advice"),
    [
        (reply(403, "<Code>InvalidToken</Code><Token>hush-token</Token>"), {}, "HTTP 403 InvalidToken"),
        (reply(500, "hush-token"), {}, "answered HTTP 500"),
        (reply(301), {}, "set AWS_REGION"),
        (reply(200, "<html hush"), {}, "check the endpoint"),
        (None, {"AWS_SECRET_ACCESS_KEY": ""}, "set both"),
        (None, {"AWS_SESSION_TOKEN": "hush\nhush"}, "line break"),
        (None, {"S3_ENDPOINT": "http://me:hush@127.0.0.1:1"}, "endpoint is malformed"),
    ],
)
def test_a_failure_names_its_cause_and_no_secret(s3, opened, fault, variables, advice):
    s3.relay.fault = fault
    with pytest.raises(Error, match=advice) as failure:
        opened(s3.env | variables).list(f"{s3.url}/m")
    assert "hush" not in str(failure.value)


def test_a_folder_that_is_not_there_is_not_found(cloud, opened):
    cloud.put("models/model.onnx", b"model")
    store = opened(cloud.env)
    for missing in ("model", "models/other.onnx", "models/model.onnx/1"):
        with pytest.raises(NotFound, match="does not exist"):
            store.list(f"{cloud.url}/{missing}")
    assert store.list(cloud.url).folders == ["models"]


@pytest.mark.system
def test_triton_loads_from_a_bucket_what_it_is_asked_for(s3):
    s3.put("models/early/1/model.onnx", models.add())
    s3.put("models/early/configs/other.pbtxt", b"max_batch_size: 7")
    flags = "--model-control-mode=explicit", "--load-model=early", "--model-config-name=other"
    with stand_in(f"{s3.url}/models/", *flags, env=s3.env) as server, server.client() as client:
        assert client.get_model_config("early").config.max_batch_size == 7
        s3.put("models/late/1/model.onnx", models.add())
        client.load_model("late")
        assert client.is_model_ready("late")
