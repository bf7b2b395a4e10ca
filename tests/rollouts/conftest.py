import pytest

from tensorgate.repository import reconciler, repository
from tensorgate.repository.rollouts import state_file
from tests.support.rollouts import good, put
from tests.support.server import PATIENCE_S


@pytest.fixture(autouse=True)
def _whatever_the_host_is_doing(monkeypatch):
    """A reload outwaits the pass after a verdict, a store its rival's lock, and a watch needs little room."""
    monkeypatch.setattr(repository, "SLOW_LOAD_S", PATIENCE_S)
    monkeypatch.setattr(state_file, "LOCK_WAIT_S", PATIENCE_S)
    monkeypatch.setattr(reconciler, "SPARE_MEMORY", 1e-6)


@pytest.fixture
def folder(tmp_path):
    """That of the model "m", with a good version 1."""
    put(tmp_path / "m", 1, good(1))
    return tmp_path / "m"
