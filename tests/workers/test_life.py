"""How a server of several workers starts, refuses to, and ends."""

import json
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import httpx
import numpy as np
import psutil
import pytest
import tritonclient.grpc
import trustme

from tests.support import buckets
from tests.support.models import add, write
from tests.support.server import PATIENCE_S, eventually, infer, run
from tests.support.workers import WHO, call, is_gone, to_each, with_workers, workers

ENDS_ONCE_ANNOUNCED = """
import builtins

def print_and_end(*words, real=print, **options):
    real(*words, **options)
    if str(words).startswith("('Ready on") and not Path("ended").exists():
        Path("ended").touch()
        os._exit(3)

builtins.print = print_and_end
"""


def wait_for_successors(server, seen):
    """One that was quick may have joined a deadly load that was not over yet, and ended too."""

    def are_alive():
        with suppress(psutil.NoSuchProcess):
            return not any(is_gone(psutil.Process(pid)) for pid in workers(server))

    for number in (1, 2):
        server.wait_for(f"worker {number} is serving", seen)
    eventually(are_alive)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--shared-memory"], "--shared-memory cannot be used with --workers"),
        (["--threads", 1], "raise --threads or lower --workers"),
        ([], "nothing could be loaded; model 'm' version 1"),
    ],
)
def test_a_start_that_cannot_be_right_is_refused_once(tmp_path, flags, message):
    result = run("serve", write(tmp_path / "m.onnx", b"broken"), "--workers", 2, "--port", 0, *flags)
    assert (result.returncode, result.stderr.count(message)) == (1, 1), result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.system
def test_sigterm_refuses_new_connections_and_drains_every_worker(tmp_path):
    def refuses():
        try:
            httpx.get(server.http.base_url.join("/v2"), timeout=PATIENCE_S, trust_env=False)
        except (httpx.NetworkError, httpx.RemoteProtocolError):
            return True

    with (
        with_workers(write(tmp_path / "who.py", WHO), "--log-format", "json", cwd=tmp_path) as server,
        to_each(server) as clients,
        ThreadPoolExecutor() as pool,
    ):
        answers = [pool.submit(call, client, "who", 1, "INT64", [1]) for client in clients]
        eventually(lambda: len(list(tmp_path.glob("begun-*"))) == 2)
        server.process.terminate()
        eventually(lambda: all(refuses() for _ in range(12)))
        (tmp_path / "go").touch()
        assert [answer.result() for answer in answers] == workers(server)
        assert server.process.wait(PATIENCE_S) == 0
    assert not any(map(psutil.pid_exists, workers(server)))
    assert {json.loads(line)["level"] for line in server.lines} == {"INFO"}, server.output
    assert server.output.count("stopping") == 1


@pytest.mark.system
def test_tls_is_served_a_silent_worker_is_replaced_and_none_outlives_a_killed_parent(tmp_path):
    ca = trustme.CA()
    ca.cert_pem.write_to_path(tmp_path / "ca.pem")
    ca.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "server.pem")
    flags = "--tls-cert", pem, "--tls-key", pem, "--hang-seconds", 4
    with with_workers(write(tmp_path / "who.py", WHO), *flags) as server:
        os.kill(workers(server)[0], signal.SIGSTOP)
        seen = server.lines.index(server.wait_for("worker 1 gave no sign of life for 4 s"))
        server.wait_for("worker 1 is serving", seen)
        for address in (server.address, server.grpc_address):
            with tritonclient.grpc.InferenceServerClient(
                address, ssl=True, root_certificates=tmp_path / "ca.pem"
            ) as client:
                assert infer(client, "who", {"x": np.int64([0])}).as_numpy("y")[0] in workers(server)
        family = psutil.Process(server.process.pid).children(recursive=True)
        assert len(family) == 4  # with a runner each
        family[0].suspend()  # so that it cannot be its own code that ends it
        server.stop(signal.SIGKILL)
        eventually(lambda: all(map(is_gone, family)))


@pytest.mark.system
def test_a_worker_that_ends_as_it_announces_the_server_is_replaced(tmp_path):
    model = write(tmp_path / "who.py", WHO + ENDS_ONCE_ANNOUNCED)
    with with_workers(model, "--isolation", "none", cwd=tmp_path) as server:
        server.wait_for("is serving", server.lines.index(server.wait_for("restarting it")))
        with to_each(server) as clients:
            assert [call(client, "who", 0, "INT64", [1]) for client in clients] == workers(server)


@pytest.mark.system
def test_a_bucket_is_downloaded_once_and_its_copy_goes_with_the_last_user(tmp_path):
    def copies():
        return list(tmp_path.glob("tensorgate-model-*"))

    with buckets.moto() as port, closing(buckets.Relay(port)) as relay:
        buckets.S3(port, "models").put("m/1/model.onnx", add())
        keys = {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy"}
        env = buckets.environment(TMPDIR=tmp_path, S3_ENDPOINT=relay.address, **keys)
        with with_workers("s3://models/m", env=env) as server, to_each(server) as clients:
            assert [call(client, "m", 1) for client in clients] == [2, 2]
            assert sum(path.endswith("model.onnx") for path in relay.paths()) == len(copies()) == 1
        assert not copies()


def test_a_model_that_fits_in_only_one_worker_fails_the_start(tmp_path):
    write(tmp_path / "add/1/model.onnx", add())
    write(tmp_path / "who/1/model.py", f"{WHO}\nopen({str(tmp_path / '.device')!r}, 'x').close()")
    result = run("serve", tmp_path, "--workers", 2, "--port", 0)
    assert result.returncode == 1
    assert re.search("model 'who' version 1 loaded in another worker, but.*FileExistsError", result.stderr)
    assert "Ready on" not in result.stdout + result.stderr


@pytest.mark.system
def test_a_version_that_ends_every_worker_or_loads_in_only_one_serves_in_none(tmp_path):
    def reason(version):
        rows = server.http.post("/v2/repository/index", headers={"connection": "close"}).json()
        return next((row["reason"] for row in rows if row["version"] == version), "")

    write(tmp_path / "who/1/model.py", WHO)
    with with_workers(tmp_path, "--isolation", "none") as server:
        write(tmp_path / "who/2/model.py", f"{WHO}\nopen({str(tmp_path / '.device')!r}, 'x').close()")
        eventually(lambda: "loaded in another worker" in reason("2"))
        seen = len(server.lines)
        write(tmp_path / "who/3/model.py", "import os\nos._exit(3)")
        server.wait_for("every worker ended while it was loading", seen)
        wait_for_successors(server, seen)
        assert reason("3") == "every worker ended while it was loading"
        with to_each(server) as clients:
            assert [client.get("/v2/models/who").json()["versions"] for client in clients] == [["1"]] * 2


@pytest.mark.system
def test_files_overwritten_with_a_model_that_ends_every_worker_cost_only_that_model(tmp_path):
    write(tmp_path / "add/1/model.onnx", add())
    write(tmp_path / "who/1/model.py", WHO)
    with with_workers(tmp_path, "--isolation", "none") as server:
        seen = len(server.lines)
        write(tmp_path / "who/1/model.py", "import os\nos._exit(3)")
        server.wait_for("model 'who' version 1 was lost with the workers", seen)
        wait_for_successors(server, seen)
        with to_each(server) as clients:
            assert [call(client, "add", 1) for client in clients] == [2, 2]
            write(tmp_path / "who/1/model.py", WHO)
            eventually(lambda: [call(each, "who", 0, "INT64", [1]) for each in clients] == workers(server))
