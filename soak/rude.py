"""Clients that vanish, stall or trickle. Those that stay to the end must get the right answer."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress

from tritonclient.grpc.aio import InferenceServerClient

from soak import clients
from soak.ledger import Answer, Ledger
from soak.rest import KServeBinary, KServeJson
from soak.server import Server
from soak.wire import HOST, Connection

STALL_S = 3.0
"""Several changes of version pass meanwhile."""
BYTE_S = 0.005
ABANDONED = 8


class RudeClients:
    def __init__(self, server: Server, ledger: Ledger) -> None:
        self._server = server
        self._ledger = ledger

    async def vanish_while_sending(self) -> None:
        request = KServeJson("swapped").encode(0)
        for cut in (20, len(request) - 20):
            for end in (Connection.close, Connection.reset):
                connection = await Connection.open(self._server.port)
                connection.transport.write(request[:cut])
                await asyncio.sleep(BYTE_S)
                end(connection)

    async def vanish_while_waiting(self) -> None:
        """More requests than the slow model can run at once, so some leave from its queue."""
        connections = [await Connection.open(self._server.port) for _ in range(ABANDONED)]
        for connection in connections:
            connection.transport.write(KServeJson("heavy").encode(0))
        await asyncio.sleep(BYTE_S)
        for connection in connections:
            connection.reset()

    async def cancel_grpc_calls(self) -> None:
        for port in (self._server.port, self._server.grpc_port):
            async with InferenceServerClient(f"{HOST}:{port}", channel_args=clients.NO_PROXY) as client:
                await self._ledger.ask("KServe gRPC", "plain", clients.unary(client, "plain"))
                send = clients.unary(client, "heavy")
                with suppress(TimeoutError):
                    await asyncio.wait_for(asyncio.gather(*map(send, range(ABANDONED))), 2 * BYTE_S)

    async def stall_while_sending(self) -> None:
        async def deliver(connection: Connection, request: bytes) -> None:
            connection.transport.write(request[:-4])
            await asyncio.sleep(STALL_S)
            connection.transport.write(request[-4:])

        await self._ask("stalled", deliver)

    async def stall_while_reading(self) -> None:
        async def deliver(connection: Connection, request: bytes) -> None:
            connection.transport.pause_reading()
            connection.transport.write(request)
            await asyncio.sleep(STALL_S)
            connection.transport.resume_reading()

        await self._ask("stalled", deliver)

    async def trickle_bytes(self) -> None:
        async def deliver(connection: Connection, request: bytes) -> None:
            for byte in request:
                connection.transport.write(bytes([byte]))
                await asyncio.sleep(BYTE_S)

        await self._ask("trickled", deliver)

    async def _ask(self, how: str, deliver: Callable[[Connection, bytes], Awaitable[None]]) -> None:
        route = KServeBinary("swapped")

        async def send(number: int) -> Answer:
            with closing(await Connection.open(self._server.port)) as connection:
                reply = connection.ask(b"")
                await deliver(connection, route.encode(number))
                return route.decode(await reply)

        await self._ledger.ask(f"{route.label}, {how}", route.model, send)
