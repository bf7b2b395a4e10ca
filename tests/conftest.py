import itertools
import os
import sys

import pytest
from hypothesis import HealthCheck, settings

# Before any test imports a runtime or the hub's client.
os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")
sys.modules["openvino_telemetry"] = None

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.support")


def _private_state(scope):
    """Servers keep their decisions under XDG_STATE_HOME. Each test, and each wider fixture, gets its own."""

    @pytest.fixture(scope=scope, autouse=True)
    def state_home(_state_homes):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("XDG_STATE_HOME", str(folder := next(_state_homes)))
            yield folder

    return state_home


@pytest.fixture(scope="session")
def _state_homes(tmp_path_factory):
    root = tmp_path_factory.mktemp("state")
    return (root / str(number) for number in itertools.count())


_session_state, _module_state, state_home = map(_private_state, ("session", "module", "function"))


@pytest.fixture(params=["http", "grpc", "grpc-port"])
def client(request, server):
    """tritonclient, over each transport, for the module's `server` fixture."""
    with server.client(request.param) as connected:
        yield connected


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """The tests of one folder share servers, so in a parallel run they stay in one process."""
    for item in items:
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(item.path.relative_to(config.rootpath).parts[1]))
    # These budget this process's own memory, and the heap that other tests leave behind would be extra room.
    items.sort(key=lambda item: item.path.parent.name != "memory")
