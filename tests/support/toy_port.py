"""The real transport in this process, with toy handlers and limits of a test's choosing."""

import asyncio
import socket
import threading
from collections import Counter
from concurrent.futures import Future
from contextlib import contextmanager

import uvloop

from tensorgate.config.server import ConnectionLimits, Keys, Listener, ServerSettings
from tensorgate.core.metrics.request_log import RequestLog
from tensorgate.errors import Unavailable
from tensorgate.protocols.endpoints import Response, Route, StreamMethod, UnaryMethod
from tensorgate.server.connection import Service
from tensorgate.server.grpc import GrpcBinding
from tensorgate.server.guard import Guard
from tensorgate.server.inbox import Budget
from tensorgate.server.port import Port
from tensorgate.server.rest import RestBinding
from tests.support.server import PATIENCE_S

MAX_REQUEST_BYTES = 2**23


class Toy:
    """`counts` has how many calls to `hold` have begun and ended, and how many pieces `Flood` has made."""

    def __init__(self, limits=None, received_bytes=2**31, heavy=True):
        self.counts = Counter()
        self.released = asyncio.Event()
        limits, guard = limits or ConnectionLimits(), Guard(Keys())
        routes = [
            Route("GET", "/", self.hello),
            Route("POST", "/", self.echo),
            Route("GET", "/headers", self.headers),
            Route("GET", rf"/bytes/(?P<size>[0-9]{{1,{8 if heavy else 5}}})", self.zeros),
            Route("GET", "/pieces(?P<broken>/broken)?", self.pieces),
            Route("GET", "/hold", self.hold_rest),
        ]
        methods = [
            UnaryMethod("/toy/Echo", self.echo_message),
            UnaryMethod("/toy/Hold", self.hold),
            UnaryMethod("/toy/Cling", self.cling),
            UnaryMethod("/toy/Flaky", self.flaky),
            StreamMethod("/toy/Chat", self.chat),
            StreamMethod("/toy/Flood", self.flood if heavy else self.chat),
        ]
        unread, requests = Budget(limits.unread_bytes), RequestLog()
        self.service = Service(
            RestBinding(
                routes, guard, unread, ServerSettings(None, max_request_bytes=MAX_REQUEST_BYTES), requests
            ),
            GrpcBinding(
                {each.path: each for each in methods}, guard, unread, MAX_REQUEST_BYTES, limits, requests
            ),
            limits,
            Budget(received_bytes),
            unread,
        )

    async def hello(self, request):
        return Response(b"hello, world")

    async def echo(self, request):
        return Response(bytes(request.body))

    async def headers(self, request):
        return Response(b"\n".join(b"%b=%b" % field for field in request.headers.items()))

    async def zeros(self, request):
        return Response(bytes(int(request.params["size"])))

    async def pieces(self, request):
        async def pieces():
            for piece in (b"one", b"", b"two"):
                yield piece
            if "broken" in request.params:
                raise RuntimeError("on purpose")

        return Response(pieces())

    async def hold_rest(self, request):
        return Response(*await self.hold(b"released", request.call))

    async def echo_message(self, message, call):
        await asyncio.sleep(0)
        return [message[:1], message[1:]]

    async def hold(self, message, call):
        self.counts["begun"] += 1
        try:
            await self.released.wait()
        finally:
            self.counts["ended"] += 1
        return [message]

    async def cling(self, message, call):
        """Its work goes on after a cancellation."""
        try:
            return await self.hold(message, call)
        finally:
            await self.released.wait()

    async def flaky(self, message, call):
        self.counts["tries"] += 1
        if self.counts["tries"] % 3:
            raise Unavailable("not yet")
        return [message]

    async def chat(self, messages, call):
        async for message in messages:
            if message == b"hold":
                await self.hold(message, call)
            yield await self.flaky(message, call) if message == b"flaky" else [message]

    async def flood(self, messages, call):
        while True:
            self.counts["pieces"] += 1
            yield [bytes(2**16)]


class ManualPort(Port):
    """Its time limits are counted in sweeps, and it sweeps only when it is told to."""

    def _sweep(self):
        super()._sweep()
        self._sweeping.cancel()

    async def sweep(self):
        self._sweep()


class Running:
    def __init__(self, toy, port, loop):
        self.counts, self.service, self.port = toy.counts, toy.service, port
        self.address = port.addresses[0]
        self._toy, self._loop = toy, loop

    def connect(self, receive_buffer=None):
        host, port = self.address.split(":")
        wire = socket.socket()
        wire.settimeout(PATIENCE_S)
        wire.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if receive_buffer:
            wire.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
        wire.connect((host, int(port)))
        return wire

    def release(self):
        self._loop.call_soon_threadsafe(self._toy.released.set)

    def sweep(self, times=1):
        """Moves a manual clock on, by the limits' `sweep_s` each time."""
        for _ in range(times):
            asyncio.run_coroutine_threadsafe(self.port.sweep(), self._loop).result(PATIENCE_S)

    def stop(self, drain_s=PATIENCE_S):
        """Returns a future."""
        return asyncio.run_coroutine_threadsafe(self.port.stop(drain_s), self._loop)


@contextmanager
def toy_port(tls=None, received_bytes=2**31, manual_clock=False, **limits):
    """At the end, no bytes may be left in either budget, and no error may have reached the loop."""
    ready, done, errors = Future(), Future(), []

    async def main():
        loop = asyncio.get_running_loop()
        loop.set_exception_handler(lambda _, context: errors.append(context))
        toy = Toy(ConnectionLimits(**limits), received_bytes)
        port = (ManualPort if manual_clock else Port)(Listener(("127.0.0.1:0",), tls), toy.service, [])
        port.start()
        ready.set_result(Running(toy, port, loop))
        await asyncio.wrap_future(done)
        toy.released.set()
        await port.stop(0)

    (thread := threading.Thread(target=lambda: uvloop.run(main()), daemon=True)).start()
    try:
        yield (running := ready.result(PATIENCE_S))
    finally:
        done.set_result(None)
        thread.join(PATIENCE_S)
    assert (errors, running.service.received.held, running.service.unread.held) == ([], 0, 0)
