import pytest

from tests.support.rollouts import good, put


@pytest.fixture
def folder(tmp_path):
    """That of the model "m", with a good version 1."""
    put(tmp_path / "m", 1, good(1))
    return tmp_path / "m"
