"""A signal stops the process that it was sent to, whatever a model is doing."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.handlers import handler, ints
from tests.support.models import add, write
from tests.support.server import PATIENCE_S, infer, serve

FORKS = """
    import multiprocessing
    def predict(wait_s: int) -> int:
        helper = multiprocessing.get_context("fork").Process(target=time.sleep, args=[1000])
        helper.start()
        helper.terminate()
        helper.join(wait_s)
        code = helper.exitcode
        helper.kill()
        return code or 0
"""


@pytest.mark.parametrize("isolation", ["none", "process"])
def test_a_model_can_terminate_a_process_that_it_forked_and_the_server_goes_on(tmp_path, isolation):
    with serve(handler(tmp_path / "m.py", FORKS), "--isolation", isolation) as server:
        with server.client() as client:
            for _ in range(5):
                assert infer(client, "m", {"wait_s": ints(PATIENCE_S // 3)}).as_numpy("output") == -15
            assert client.is_server_ready()
        assert (server.stop(), server.output.count("stopping")) == (0, 1)


def test_sigterm_does_not_wait_for_a_load_that_a_call_asked_for(tmp_path):
    write(tmp_path / "add/1/model.onnx", add())
    with (
        ThreadPoolExecutor() as pool,
        serve(tmp_path, "--poll-seconds", 0, "--drain-seconds", 0.1) as server,
    ):
        handler(tmp_path / "slow/1/model.py", "print('begun', flush=True); time.sleep(1000)")
        pool.submit(server.http.post, "/v2/repository/models/slow/load")
        server.wait_for("begun")
        server.process.terminate()
        assert server.process.wait(PATIENCE_S) == 0
