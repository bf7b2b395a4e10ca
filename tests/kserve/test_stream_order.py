"""The line of a gRPC stream's requests, with no server."""

import asyncio

import pytest

from tensorgate.protocols.kserve.grpc_stream import in_order
from tests.support.server import PATIENCE_S


@pytest.mark.parametrize("turns", [1, 2, 3])
def test_a_cancellation_while_a_stream_closes_still_ends_its_requests(turns):
    """A client that leaves fails a send, which closes the stream, and then cancels the call as well."""

    async def main():
        ended, kept = asyncio.Event(), []

        async def messages():
            yield b"request"

        async def responses():
            try:
                while True:
                    yield [b"response"]
            finally:
                ended.set()

        def answer(message, admitted):
            kept.append(responses())  # so that no garbage collection closes it for us
            return kept[-1]

        stream = in_order(messages(), answer)
        await anext(stream)
        closing = asyncio.ensure_future(stream.aclose())
        for _ in range(turns):
            await asyncio.sleep(0)
        closing.cancel()
        await asyncio.wait_for(ended.wait(), PATIENCE_S)

    asyncio.run(main())
