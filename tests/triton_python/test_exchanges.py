"""The buffer between a decoupled model and its reader, with no server."""

import asyncio

import numpy as np
import pytest

from tensorgate.backends.triton_python import exchanges
from tensorgate.backends.triton_python.utils import InferenceResponse, Tensor
from tensorgate.core.scheduling.threads import on_own_thread
from tensorgate.core.servable import Call
from tensorgate.errors import Overloaded
from tests.support.server import PATIENCE_S

HALF = InferenceResponse([Tensor("y", np.zeros(exchanges.BUFFER_BYTES // 2, np.uint8))])


def test_a_reader_that_has_stopped_costs_its_own_request_and_frees_the_sender(monkeypatch):
    monkeypatch.setattr(exchanges, "READER_WAIT_S", 0.01)

    async def main():
        stream = exchanges.Stream({}, Call())
        for sent in range(5):
            assert stream.cancelled == (sent > 2)
            stream.send(HALF, final=False)
        assert await stream.take()
        assert await stream.take()
        with pytest.raises(Overloaded, match="no response was read"):
            await stream.take()

    asyncio.run(main())


def test_a_reader_that_leaves_frees_the_sender(monkeypatch):
    monkeypatch.setattr(exchanges, "READER_WAIT_S", 2 * PATIENCE_S)

    async def main():
        stream = exchanges.Stream({}, Call())
        sending = on_own_thread(lambda: [stream.send(HALF, final=False) for _ in range(9)])
        assert await stream.take()
        stream.leave()
        await asyncio.wait_for(sending, PATIENCE_S)
        assert stream.cancelled

    asyncio.run(main())
