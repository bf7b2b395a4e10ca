"""The steady load: callers that each send their next request when the last is answered."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

import grpc
import openai
from tritonclient.grpc.aio import InferenceServerClient

from soak import clients
from soak.ledger import PATIENCE_S, Ledger
from soak.models import DEADLY
from soak.rest import KServeBinary, KServeJson, Route, TFServing
from soak.server import Server
from soak.wire import HOST, Connection

CONNECTIONS = {"plain": 32, "swapped": 32, "remote": 4, "pipeline": 1, "isolated": 1}
"""By servable, for each of the three REST routes."""
CLIENT_PAUSE_S = 0.1
"""A real client's call costs many times a raw one's, so they rest between calls."""
FAILURE_PAUSE_S = 0.05
SLOW_PAUSE_S = {"writer": 10.0}
"""A few tokens take both cores for as long as thousands of other calls would."""
BYSTANDER_PAUSE_S = 0.05

Ask = Callable[[], Awaitable[bool]]


@asynccontextmanager
async def mixed_load(server: Server, ledger: Ledger) -> AsyncIterator[None]:
    """Runs for the length of the block. Every request that was sent is waited for."""
    running = True

    async def repeat(ask: Ask, pause_s: float = 0.0) -> None:
        while running:
            if not await ask():
                await asyncio.sleep(FAILURE_PAUSE_S)
            elif pause_s:
                await asyncio.sleep(pause_s)

    async with AsyncExitStack() as resources, asyncio.TaskGroup() as callers:
        for route in _routes():
            connection = await Connection.open(server.port)
            resources.callback(connection.close)
            pause_s = BYSTANDER_PAUSE_S if route.model in DEADLY else 0.0
            callers.create_task(repeat(partial(route.ask, connection, ledger), pause_s))
        for model, ask in await _real_clients(server, ledger, resources):
            callers.create_task(repeat(ask, SLOW_PAUSE_S.get(model, CLIENT_PAUSE_S)))
        try:
            yield
        finally:
            running = False


def _routes() -> list[Route]:
    kinds = (KServeJson, KServeBinary, TFServing)
    routes = [kind(model) for model, count in CONNECTIONS.items() for kind in kinds for _ in range(count)]
    bystanders = [kind(model) for model in DEADLY for kind in (KServeJson, KServeBinary)]
    return [*routes, *bystanders, KServeJson("graph")]


async def _real_clients(server: Server, ledger: Ledger, resources: AsyncExitStack) -> list[tuple[str, Ask]]:
    enter = resources.enter_async_context
    shared, own = f"{HOST}:{server.port}", f"{HOST}:{server.grpc_port}"
    triton, triton_own = [
        await enter(InferenceServerClient(at, channel_args=clients.NO_PROXY)) for at in (shared, own)
    ]
    channel = await enter(grpc.aio.insecure_channel(shared, clients.NO_PROXY))
    api = openai.AsyncOpenAI(
        base_url=f"http://{shared}/v1",
        api_key="unused",
        max_retries=0,
        timeout=PATIENCE_S,
        http_client=openai.DefaultAsyncHttpxClient(trust_env=False),
    )
    await enter(api)
    callers = [
        ("KServe gRPC", "swapped", partial(clients.unary, triton)),
        ("KServe gRPC", "graph", partial(clients.unary, triton)),
        ("KServe gRPC, own port", "pipeline", partial(clients.unary, triton_own)),
        ("KServe gRPC, own port", "isolated", partial(clients.unary, triton_own)),
        ("KServe gRPC stream", "swapped", partial(clients.stream, triton)),
        ("KServe gRPC sequences", "sum", partial(clients.sequences, triton)),
        ("KServe gRPC sequences", "sum", partial(clients.sequences, triton_own)),
        ("TensorFlow Serving gRPC", "swapped", partial(clients.predict, channel)),
        ("OpenAI embeddings", "embedder", partial(clients.embed, api)),
    ]
    if await server.index("writer"):
        if not server.texts:
            server.texts = [await clients.complete(api, "writer", prompt) for prompt in clients.PROMPTS]
            assert len(set(server.texts)) == len(server.texts), "the texts would not tell callers apart"
        callers += [("OpenAI completions", "writer", partial(clients.write, api, expected=server.texts))] * 2
    return [(model, partial(ledger.ask, route, model, sender(model))) for route, model, sender in callers]
