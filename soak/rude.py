"""Clients that vanish, stall, trickle or kill a model. Those that do no harm must get the right answer."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress

import orjson
from tritonclient.grpc.aio import InferenceServerClient

from soak import clients
from soak.ledger import Answer, Ledger, Refused
from soak.models import DEADLY
from soak.rest import KServeBinary, KServeJson
from soak.server import Server
from soak.wire import HOST, Connection, head

STALL_S = 3.0
"""Several changes of version pass meanwhile."""
BYTE_S = 0.005
ABANDONED = 8
STORM = 200


class RudeClients:
    def __init__(self, server: Server, ledger: Ledger) -> None:
        self._server = server
        self._ledger = ledger
        self._numbers = itertools.count(1)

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

    async def cancel_in_a_storm(self) -> None:
        """Calls of every kind of model leave at once, from queues, batches and runner processes."""
        targets = ["heavy", "swapped", "pipeline", "graph", "isolated", *DEADLY]
        async with InferenceServerClient(
            f"{HOST}:{self._server.port}", channel_args=clients.NO_PROXY
        ) as client:
            await self._ledger.ask("KServe gRPC", "plain", clients.unary(client, "plain"))
            calls = [
                asyncio.create_task(clients.unary(client, targets[n % len(targets)])(0)) for n in range(STORM)
            ]
            await asyncio.wait(calls, return_when=asyncio.FIRST_COMPLETED)
            for call in calls:
                call.cancel()
            await asyncio.gather(*calls, return_exceptions=True)
        connections = [await Connection.open(self._server.port) for _ in range(ABANDONED)]
        body = orjson.dumps({"model": "writer", "prompt": "Once", "max_tokens": 1000, "stream": True})
        for connection in connections:
            connection.transport.write(head("/v1/completions") % len(body) + body)
        await asyncio.sleep(10 * BYTE_S)
        for connection in connections:
            connection.reset()

    async def send_a_request_that_traps(self) -> None:
        await self._deadly("trapping", 400)

    async def send_a_request_that_never_ends(self) -> None:
        await asyncio.gather(*(self._deadly("looping", 504, timeout_s=0.3) for _ in range(2)))

    async def send_a_request_that_takes_all_memory(self) -> None:
        await self._deadly("swelling", 413)

    async def send_a_request_that_crashes_code(self) -> None:
        await self._deadly("crashing", 503)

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

    async def _deadly(self, model: str, status: int, timeout_s: float | None = None) -> None:
        """No two are alike. It must fail with this status, and the model's other callers must not fail."""
        request = KServeJson(model, timeout_s, DEADLY[model]).encode(next(self._numbers))
        with closing(await Connection.open(self._server.port)) as connection:
            try:
                raise ValueError(f"it was answered: {await connection.ask(request)!r}")
            except Refused as refusal:
                if refusal.status != status:
                    raise

    async def _ask(self, how: str, deliver: Callable[[Connection, bytes], Awaitable[None]]) -> None:
        route = KServeBinary("swapped")

        async def send(number: int) -> Answer:
            with closing(await Connection.open(self._server.port)) as connection:
                reply = connection.ask(b"")
                await deliver(connection, route.encode(number))
                return route.decode(await reply)

        await self._ledger.ask(f"{route.label}, {how}", route.model, send)
