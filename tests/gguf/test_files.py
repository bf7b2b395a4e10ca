"""Finding, fetching and loading GGUF files."""

import struct

import pytest

from tensorgate.backends.llama_cpp import files
from tensorgate.backends.llama_cpp.model import Model
from tensorgate.errors import ConfigError
from tensorgate.repository.disk import Disk
from tensorgate.repository.pulling import PullOptions, pull
from tests.support import buckets
from tests.support.gguf_files import write_tiny
from tests.support.hub import stand_in_hub
from tests.support.ovms import ovms
from tests.support.server import serve

FIRST, SECOND = (f"tiny-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2))


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with stand_in_hub(monkeypatch, tmp_path) as server:
        yield server


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    write_tiny((folder := tmp_path_factory.mktemp("shards")) / "tiny-Q8_0.gguf", shard_tensors=12)
    return {name: (folder / name).read_bytes() for name in (FIRST, SECOND)}


def answer(server, model):
    body = {"model": model, "prompt": "Once", "max_tokens": 5, "temperature": 0}
    return server.http.post("/v1/completions", json=body).raise_for_status().json()["choices"][0]["text"]


@pytest.mark.parametrize(
    ("model", "others", "found"),
    [
        (
            "Vision-2B-Q8_0",
            "mmproj-Vision-2B-Q8_0 mmproj-Vision-2B-f16 mmproj-Vision-4B-f16",
            "mmproj-Vision-2B-f16",
        ),
        ("Vision.Q4_K_M", "Vision.mmproj-Q8_0 Text.Q4_K_M", "Vision.mmproj-Q8_0"),
        ("Vision-UD-Q4_K_XL", "Vision-IQ2_M mmproj-BF16 mmproj-F16", "mmproj-F16"),
        ("Vision-Q8_0-00001-of-00002", "Vision-Q8_0-00002-of-00002 mmproj-model-f32", "mmproj-model-f32"),
        ("model", "mmproj-Vision-f16", "mmproj-Vision-f16"),
        ("model", "mmproj-Vision-f16 mmproj-Other-f16", None),
        ("Text-Q8_0", "mmproj-Vision-f16", None),
        ("Text-Q8_0", "Vision-Q8_0 mmproj-F16", None),
    ],
)
def test_a_model_gets_only_a_projector_that_is_its_own(model, others, found):
    names = [f"{name}.gguf" for name in (model, *others.split())]
    assert files.projector(names[0], names) == (found and f"{found}.gguf")


def test_a_models_other_files_are_watched_and_copied_with_it(tmp_path):
    own = {FIRST, SECOND, "mmproj-tiny-f16.gguf", "chat_template.jinja"}
    for name in (*own, "tiny-F16.gguf", "mmproj-other-f16.gguf"):
        (tmp_path / name).touch()
    assert Disk().files(str(tmp_path / FIRST)).keys() == {str(tmp_path / name) for name in own}


def test_a_pull_fetches_the_parts_and_the_projector_and_no_other_precision(hub, shards, tmp_path):
    wanted = shards | {"mmproj-F16.gguf": b"projector"}
    hub.files = wanted | {"tiny-F16.gguf": b"wide", "mmproj-F32.gguf": b"wide", "README.md": b""}
    folder = pull(f"hf://org/repo/{FIRST}", PullOptions(), tmp_path / "tiny").path

    assert sorted(hub.fetched) == sorted(wanted)
    assert {file.name: file.read_bytes() for file in folder.glob("*.gguf")} == wanted
    with pytest.raises(ConfigError, match=f"several models: 'tiny-F16.gguf', '{FIRST}'; name one"):
        pull("hf://org/repo", PullOptions())


def test_a_pull_refuses_a_split_model_that_lacks_a_part(hub, shards):
    hub.files = {FIRST: shards[FIRST]}
    with pytest.raises(ConfigError, match=f"needs '{SECOND}', which is missing"):
        pull("hf://org/repo", PullOptions())


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("m.gguf", lambda data: b"", "cannot load 'm.gguf'"),
        ("m.gguf", lambda data: data[:-1000], "not within the file bounds"),
        ("m.gguf", lambda data: data[:-1000] + b"\xff" * 1000, "invalid data"),
        ("m.gguf", lambda data: data[:8] + struct.pack("<QQ", 2**60, 2**60) + data[24:], "cannot load"),
        ("m.gguf", lambda data: data.replace(b"\5\0\0\0\0\0\0\0llama", b"\5\0\0\0\0\0\0\0camel"), "'camel'"),
        (FIRST, bytes, f"{SECOND}' is missing"),
        (SECOND, bytes, f"serve '{FIRST}'"),
        ("mmproj.gguf", bytes, "is a projector"),
    ],
)
def test_a_damaged_or_misplaced_file_is_refused_with_the_cause(tmp_path, name, damage, message):
    (tmp_path / name).write_bytes(damage(write_tiny(tmp_path / "whole.gguf").read_bytes()))
    with pytest.raises(ConfigError, match=message):
        Model(tmp_path / name, on_gpu=False)


@pytest.mark.system
def test_files_from_every_source_serve_under_workers_beside_one_that_crashes(hub, shards, tmp_path):
    hub.files, whole = shards, write_tiny(tmp_path / "whole.gguf")
    hostile = write_tiny(tmp_path / "hostile.gguf", metadata={"llama.block_count": 100_000})
    with buckets.moto() as port:
        bucket = buckets.S3(port, "models")
        for name, content in shards.items():
            bucket.put(name, content)
        keys = {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy", "AWS_REGION": "us-east-1"}
        sources = whole, hostile, f"hf://org/repo/{FIRST}", f"bucket=s3://models/{FIRST}"
        environment = buckets.environment(S3_ENDPOINT=f"127.0.0.1:{port}", **keys)
        with serve(*sources, "--workers", 2, env=environment) as server:
            usual = answer(server, "whole")
            assert (answer(server, "org/repo"), answer(server, "bucket"), len(usual)) == (usual, usual, 5)
            assert not server.http.get("/v2/models/hostile/ready").is_success


@pytest.mark.system
def test_ovmss_flag_pulls_the_file_and_serves_it_from_a_graph(hub, shards, tmp_path):
    hub.files = shards | {"tiny-F16.gguf": b"wide"}
    flags = "--source_model", "org/repo", "--model_repository_path", tmp_path, "--gguf_filename", FIRST
    with ovms(*flags, "--cache_size", 1, "--kv_cache_precision", "u8") as server:
        assert len(answer(server, "org/repo")) == 5
        assert "no effect on a GGUF file: KV_CACHE_PRECISION" in server.output
    assert f'models_path: "./{FIRST}"' in (tmp_path / "org/repo/graph.pbtxt").read_text()
