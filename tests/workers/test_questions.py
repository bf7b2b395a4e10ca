"""An operator can see what is going on while the workers start, and while one of them is frozen."""

import os
import signal
from contextlib import suppress

import httpx
import pytest

from tests.support.handlers import handler
from tests.support.models import add, write
from tests.support.ports import reserved_port
from tests.support.server import PATIENCE_S, eventually
from tests.support.workers import freeze, to_each, with_workers, workers

GATED = """
    while not Path("go").exists(): time.sleep(0.01)
    def predict(x: int) -> int: return x
"""


def shown(client):
    servables = client.get("/ui/api/servables").json()["servables"]
    return {each["name"]: (each["state"], each["rollout"]["default"]) for each in servables}


@pytest.fixture
def root(tmp_path):
    write(tmp_path / "models/add/1/model.onnx", add())
    return tmp_path / "models"


def test_the_console_shows_a_start_that_is_slow(root):
    def is_shown():
        with suppress(httpx.ConnectError):
            return shown(client) == {"add": ("ready", "1"), "gated": ("loading", None)}

    handler(root / "gated/1/model.py", GATED)
    server = with_workers(root, "--port", port := reserved_port(), cwd=root.parent)
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=PATIENCE_S, trust_env=False) as client:
            eventually(is_shown)
    finally:
        (root.parent / "go").touch()
        assert server.stop() == 0


@pytest.mark.system
def test_a_worker_answers_for_a_frozen_one(root):
    with with_workers(root, "--hang-seconds", 1000) as server, to_each(server) as clients:
        for frozen, client in zip(workers(server), reversed(clients), strict=True):
            freeze(frozen)
            assert shown(client) == {"add": ("ready", "1")}
            os.kill(frozen, signal.SIGCONT)
