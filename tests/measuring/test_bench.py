"""`tensorgate bench` against a real server, behind TLS and a key."""

import asyncio
import json
from xml.etree import ElementTree

import numpy as np
import pytest
import trustme
from onnx import TensorProto

from tensorgate.cli import main
from tensorgate.cli.measuring.client import Client, Target
from tensorgate.core.tensors import DTYPES, from_strings
from tests.support import models
from tests.support.server import serve

KINDS = {"BOOL": "BOOL", "UINT64": "UINT64", "FP16": "FLOAT16", "FP32": "FLOAT", "BYTES": "STRING"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bench")
    for name, amount in (("a<d>d", 1), ("near", 1.00001), ("far", 1.5)):
        models.write(folder / f"models/{name}.onnx", models.add(amount))
    models.write(folder / "models/pair.onnx", models.add(shape=("rows", 2)))
    for datatype, kind in KINDS.items():
        models.write(folder / f"models/{datatype}.onnx", models.identity(getattr(TensorProto, kind)))
    ca = trustme.CA()
    ca.cert_pem.write_to_path(folder / "ca.crt")
    for name in ("server", "client"):
        ca.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / f"{name}.pem")
    (folder / "key").write_text("secret\n")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    tls = "--tls-cert", "server.pem", "--tls-key", "server.pem", "--tls-client-ca", "ca.crt"
    with serve("models", "--api-key-file", "key", "--max-request-bytes", 2**22, *tls, cwd=folder) as running:
        yield running


@pytest.fixture(params=["binary", "json", "grpc", "grpc-port"])
def way(request, server):
    """A URL, and the form of tensors over REST."""
    if request.param.startswith("grpc"):
        return f"grpcs://{server.address if request.param == 'grpc' else server.grpc_address}", "json"
    return f"https://{server.address}", request.param


@pytest.fixture
def bench(folder, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, key=("--api-key-file", folder / "key"), ca=("--tls-ca", folder / "ca.crt")):
        code = main(["bench", *map(str, [*arguments, *key, *ca, "--tls-cert", folder / "client.pem"])])
        return code, "".join(capsys.readouterr())

    return run


def test_a_sweep_gives_a_table_json_and_a_chart(bench, way, tmp_path):
    load = "--concurrency", "1,20", "--rate", "100,10%", "--seconds", 0.1
    code, output = bench(way[0], "a<d>d", "--tensors", way[1], *load, "--json", "r.json", "--chart", "c.svg")
    assert code == 0, output
    assert "'x' FP32 [1, 16]" in output
    assert "\n20 in flight " in output
    one, twenty, fixed, share = json.loads((tmp_path / "r.json").read_text())["levels"]
    assert (one["concurrency"], twenty["concurrency"], fixed["offered"], fixed["answered"]) == (
        1,
        20,
        100,
        10,
    )
    assert share["offered"] == pytest.approx(0.1 * max(each["rate"] for each in (one, twenty, fixed)))
    assert twenty["answered"] >= 20
    assert 0 < twenty["latency_ms"]["p50"] <= twenty["latency_ms"]["p99"]
    chart = ElementTree.parse(tmp_path / "c.svg")
    assert len(chart.findall("{*}circle")) == 8
    assert chart.find("{*}text").text.startswith("'a<d>d' at")


def test_tensors_of_every_kind_come_back_as_they_went(folder, way):
    samples = {
        "BOOL": np.array(True),
        "UINT64": np.array([[2**64 - 1, 0]], np.uint64),
        "FP16": np.array([0.1, np.inf], DTYPES["FP16"]),
        "FP32": np.random.default_rng(0).random((3, 100_000), np.float32),
        "BYTES": from_strings(["é".encode(), b""], [2]),
    }

    async def echo(model):
        headers, identity = {"Authorization": "Bearer secret"}, (folder / "client.pem", None)
        async with Client(
            Target(way[0], model, "1", way[1] == "binary", headers, folder / "ca.crt", identity)
        ) as client:
            return (await client.infer({"x": samples[model]}))["y"]

    for model, sample in samples.items():
        np.testing.assert_array_equal(asyncio.run(echo(model)), sample, strict=True)


def test_failures_under_load_are_counted_shown_and_set_the_exit_code(bench, way, tmp_path):
    (tmp_path / "in.json").write_text(json.dumps([{"x": [[1, 2]]}, {"x": [[1, 2, 3]]}]))
    code, output = bench(way[0], "pair", "--inputs", "in.json", "--rate", 100, "--seconds", 0.1)
    assert code == 3
    assert f"5 failed with {'INVALID_ARGUMENT' if 'grpc' in way[0] else 'HTTP 400'}" in output
    assert "expected [-1, 2]" in output


def test_what_keeps_a_run_from_starting_is_named(bench, way):
    for (code, output), causes in [
        (bench(way[0], "pair", key=()), ["HTTP 401", "UNAUTHENTICATED"]),
        (bench(way[0], "pair", ca=()), ["certificate verify failed"]),
        (bench(way[0], "absent"), ["no model named 'absent'"]),
        (bench(way[0], "pair", "--shape", "1x3"), ["use --shape or --inputs"]),
    ]:
        assert code == 1
        assert any(cause in output for cause in causes), output


@pytest.mark.parametrize(
    ("other", "tolerance", "agree"), [("near", (), True), ("far", (), False), ("far", ("--atol", 0.6), True)]
)
def test_comparing_reports_the_gap_and_sets_the_exit_code(
    bench, server, folder, tmp_path, other, tolerance, agree
):
    second = "--compare", f"grpcs://{server.address}", "--compare-model", other, "--compare-api-key-file"
    code, _ = bench(
        f"https://{server.address}", "a<d>d", *second, folder / "key", *tolerance, "--json", "r.json"
    )
    found = json.loads((tmp_path / "r.json").read_text())
    assert (code, found["agree"]) == (0 if agree else 3, agree)
    assert found["outputs"]["y"]["beyond"] == (0 if agree else 128)
    assert found["outputs"]["y"]["largest"] == pytest.approx(0.5 if other == "far" else 1e-5, rel=0.05)


def test_one_servers_key_is_not_sent_to_the_other(bench, server):
    code, output = bench(f"https://{server.address}", "pair", "--compare", f"grpcs://{server.address}")
    assert code == 1
    assert "UNAUTHENTICATED" in output


def test_an_earlier_result_is_not_overwritten(bench, server, tmp_path):
    (tmp_path / "r.json").write_text("mine")
    code, output = bench(f"https://{server.address}", "pair", "--json", "r.json")
    assert (code, (tmp_path / "r.json").read_text()) == (1, "mine")
    assert "--overwrite" in output
