"""`tensorgate serve` and `tensorgate check`, as typed."""

import json
import subprocess
import sys

import pytest

from tests.support import models
from tests.support.server import run, serve


@pytest.fixture
def root(tmp_path):
    models.write(tmp_path / "repository/versioned/007/anything.ONNX", models.add())
    models.write(tmp_path / "repository/plain/model.onnx", models.add())
    models.write(tmp_path / "repository/loose.onnx", models.add())
    models.write(tmp_path / "repository/.hidden/model.onnx", b"")
    return tmp_path


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("repository/loose.onnx", [("loose", "1")]),
        ("repository/plain/", [("plain", "1")]),
        ("repository/versioned", [("versioned", "7")]),
        ("other=repository/versioned", [("other", "7")]),
    ],
)
def test_a_source_is_named_and_versioned_by_its_layout(root, source, expected):
    done = run("check", source, cwd=root)
    assert done.returncode == 0, done.stderr
    assert [tuple(line.split()[:2]) for line in done.stdout.splitlines()[1:]] == expected
    assert "x FP32 [-1, -1]" in done.stdout
    assert "batching is on" in done.stdout


def test_a_repository_may_mix_folders_and_one_loose_file(root):
    lines = run("check", root / "repository").stdout.splitlines()[1:]
    assert [line.split()[0] for line in lines] == ["loose", "plain", "versioned"]


def test_check_names_every_problem_and_exits_with_one(root):
    models.write(root / "repository/broken/1/model.onnx", b"not a model")
    for name in "ab":
        models.write(root / f"repository/twins/1/{name}.onnx", models.add())
    (root / "repository/empty").mkdir()
    done = run("check", root / "repository")
    assert done.returncode == 1
    assert "model 'broken' version 1: ONNX Runtime cannot load 'model.onnx'" in done.stdout
    assert "model 'twins' version 1: found several models, ['a.onnx', 'b.onnx']" in done.stdout
    assert "model 'empty': no version found" in done.stdout
    assert "versioned" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent"], "does not exist"),
        (["repository/loose.onnx", "loose=repository/plain"], "both named 'loose'"),
        (["repository/plain", "--device", "cuda"], "pip install onnxruntime-gpu"),
        (["repository/plain", "--device", "npu"], "NPU"),
        (["repository/plain", "--tls-key", "key.pem"], "both --tls-cert and --tls-key"),
    ],
)
def test_a_start_that_cannot_work_says_why_and_exits_with_one(root, arguments, message):
    done = run("serve", "--port", 0, *arguments, cwd=root)
    assert done.returncode == 1
    assert message in done.stderr.splitlines()[-1]
    assert "Traceback" not in done.stderr


def test_the_printed_curl_line_works_and_the_ports_cannot_be_taken_twice(root):
    with serve(f"it's={root / 'repository/plain'}") as server:
        line = server.wait_for("^Try: ").removeprefix("Try: ")
        reply = subprocess.run(line, shell=True, capture_output=True, check=True).stdout
        assert json.loads(reply)["outputs"][0]["data"] == [2]
        for flag, address in (("--port", server.address), ("--grpc-port", server.grpc_address)):
            done = run("serve", root / "repository", "--port", 0, flag, address.split(":")[1])
            assert (done.returncode, "cannot listen" in done.stderr) == (1, True)


@pytest.mark.parametrize(
    "order", [("tritonclient.grpc", "tensorgate.server.app"), ("tensorgate.server.app", "kserve")]
)
def test_our_protobuf_names_collide_with_no_clients(order):
    subprocess.run([sys.executable, "-c", f"import {', '.join(order)}"], check=True)
