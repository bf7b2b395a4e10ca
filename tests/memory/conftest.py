import gc

import pytest

from tensorgate.core import footprint


@pytest.fixture(autouse=True)
def process_left_as_it_was(monkeypatch):
    """The allocator's settings would outlast a test. Freezing spares each eviction the test run's objects."""
    monkeypatch.setattr(footprint.allocator, "keep_buffers", lambda limit: None)
    gc.freeze()
    yield
    gc.unfreeze()
