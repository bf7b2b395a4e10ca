"""A port: its listening sockets, the connections that they accept, and their end."""

import asyncio
import errno
import logging
import resource
import socket
import ssl
from collections.abc import Callable
from contextlib import ExitStack, suppress
from email.utils import formatdate
from functools import partial
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any, cast

from tensorgate.config.server import Listener, Tls
from tensorgate.errors import ConfigError
from tensorgate.http2.frames import PREFACE
from tensorgate.server.connection import Connection, Service
from tensorgate.server.http1 import Http1
from tensorgate.server.http2 import Http2

log = logging.getLogger(__name__)

_BACKLOG = 4096
_ACCEPTS_AT_ONCE = 128
_OUT_OF_RESOURCES = {errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM}
_LISTENER_IS_DEAD = {errno.EBADF, errno.EINVAL, errno.ENOTSOCK}


class Port:
    """Serves one listener's addresses from `start` to `stop`. If a socket dies, `failure` gets the error."""

    def __init__(
        self, listener: Listener, service: Service, others: list["Port"], shared: bool = False
    ) -> None:
        """`others` is the list of the ports that share one limit on connections, and this one joins it."""
        self.addresses: list[str] = []
        """With the real number in place of a port 0."""
        self.sockets: list[socket.socket] = []
        self._loop = asyncio.get_running_loop()
        self.failure: asyncio.Future[None] = self._loop.create_future()
        self._listener = listener
        self._service = service
        self._shared = shared
        self._ports = others
        others.append(self)
        self._opening: set[asyncio.Task[None]] = set()
        self._closers = ExitStack()
        self._refused = 0

    def start(self) -> None:
        with ExitStack() as closers:
            for address in self._listener.addresses:
                try:
                    self._tls = _tls_context(self._listener.tls, self._service.only_grpc)
                    self.addresses.append(self._listen(address, closers))
                except (OSError, UnicodeError) as error:
                    raise ConfigError(f"cannot listen on {address}: {error}") from None
            self._closers = closers.pop_all()
        self._sweep()

    async def stop(self, drain_s: float) -> None:
        """Stop listening, and give the calls that have been accepted `drain_s` to finish."""
        service = self._service
        for each in self.sockets:
            self._accept(each, _BACKLOG)  # closing the socket would reset those that wait in it
        self.sockets = []
        self._closers.close()
        service.draining = True
        for _ in range(5 if service.connections else 0):  # requests that were sent before now are read first
            await asyncio.sleep(0.01)
        for connection in list(service.connections):
            connection.retire()
        give_up = self._loop.time() + drain_s
        while (service.connections or self._opening) and self._loop.time() < give_up:
            await asyncio.sleep(0.01)
        self._sweeping.cancel()
        for task in self._opening:
            task.cancel()
        for connection in list(service.connections):
            connection.abort()
        await asyncio.sleep(0)

    def _listen(self, address: str, closers: ExitStack) -> str:
        """Returns the address with its real port."""
        listen = partial(socket.create_server, backlog=_BACKLOG)
        if address.startswith("unix:"):
            if (path := Path(address.removeprefix("unix:"))).is_socket():
                path.unlink()
            self._watch(listen(str(path), family=socket.AF_UNIX), closers)
            closers.callback(path.unlink, missing_ok=True)
            return address
        host, _, port = address.rpartition(":")
        name = host.strip("[]")
        is_alone = sum(not each.startswith("unix:") for each in self._listener.addresses) == 1
        if name == "0.0.0.0" and is_alone and self._service.only_grpc and socket.has_dualstack_ipv6():
            name = "::"  # gRPC's own servers take either wildcard to mean both
        listen = partial(listen, reuse_port=self._shared, dualstack_ipv6=name == "::" and is_alone)
        found = socket.getaddrinfo(name or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        places, errors = {place: family for family, _, _, _, place in found}, []
        for (ip, _, *scope), family in places.items():
            try:
                self._watch(listen((ip, int(port), *scope), family=family), closers)
                port = str(self.sockets[-1].getsockname()[1])
            except OSError as error:  # a name may also stand for an address of a kind that this host lacks
                errors.append(error)
                if error.errno == errno.EADDRINUSE or len(errors) == len(places):
                    raise
        return f"{host}:{port}"

    def _watch(self, listening: socket.socket, closers: ExitStack) -> None:
        closers.enter_context(listening).setblocking(False)
        self._loop.add_reader(listening.fileno(), self._accept, listening)
        closers.callback(self._loop.remove_reader, listening.fileno())
        self.sockets.append(listening)

    def _accept(self, listening: socket.socket, most: int = _ACCEPTS_AT_ONCE) -> None:
        room = max_connections() - sum(
            len(port._opening) + len(port._service.connections) for port in self._ports
        )
        for _ in range(most):
            try:
                accepted = listening.accept()[0]
            except BlockingIOError:
                return
            except OSError as error:
                if error.errno in _OUT_OF_RESOURCES | _LISTENER_IS_DEAD:
                    self._pause_or_fail(listening, error)
                    return
                continue  # that client has already gone
            if (room := room - 1) < 0:
                self._refused += 1
                accepted.close()
            else:
                self._opening.add(task := self._loop.create_task(self._open(accepted)))
                task.add_done_callback(self._opening.discard)

    def _pause_or_fail(self, listening: socket.socket, error: OSError) -> None:
        def resume() -> None:
            if listening in self.sockets:
                self._loop.add_reader(listening.fileno(), self._accept, listening)

        self._loop.remove_reader(listening.fileno())
        if error.errno in _OUT_OF_RESOURCES:
            self._loop.call_later(0.1, resume)
        elif not self.failure.done():
            log.error("can no longer listen on %s: %s", ", ".join(self.addresses), error)
            self.failure.set_exception(ConfigError("the server stopped because it lost a listening socket"))

    async def _open(self, accepted: socket.socket) -> None:
        patience_s = 2 * self._service.limits.greeting_s if self._tls else None
        opened = partial(self._opening.discard, cast(asyncio.Task[Any], asyncio.current_task()))
        with suppress(OSError):
            await self._loop.connect_accepted_socket(
                lambda: VersionDetector(self._service, opened),
                accepted,
                ssl=self._tls,
                ssl_handshake_timeout=patience_s,
            )

    def _sweep(self) -> None:
        service = self._service
        step = service.limits.sweep_s / (2 if service.draining else 1)
        self._sweeping = self._loop.call_later(step, self._sweep)
        service.date = formatdate(usegmt=True).encode()
        for connection in list(service.connections):
            connection.sweep(step)
        if self._refused:
            log.warning(
                "refused %d connections over the limit of %d; see ulimit -n", self._refused, max_connections()
            )
            self._refused = 0


class VersionDetector(Connection):
    """A connection until its first bytes, or TLS, show which version of HTTP it speaks."""

    _start = b""
    _silent_s = 0.0

    def __init__(self, service: Service, on_open: Callable[[], None] = lambda: None) -> None:
        """`on_open` is called as it joins the service's connections, so that a port never counts it twice."""
        super().__init__(service)
        self._on_open = on_open

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._on_open()

    def buffer_updated(self, nbytes: int) -> None:
        data = self._start + self.service.buffer[:nbytes]
        tls = self.transport.get_extra_info("ssl_object")
        chosen = "h2" if self.service.only_grpc else tls and tls.selected_alpn_protocol()
        if not chosen and len(data) < 4 and PREFACE.startswith(data):
            self._start = data
            return
        is_http2 = chosen == "h2" if chosen else data.startswith(PREFACE[:4])
        successor = (Http2 if is_http2 else Http1)(self.service)
        self.service.connections.discard(self)
        self.transport.set_protocol(successor)
        successor.connection_made(self.transport)
        successor.take(memoryview(data))
        if self.service.draining:
            successor.retire()

    def retire(self) -> None:
        """The request that it came for is on its way."""

    def sweep(self, step: float) -> None:
        if self._silent_s >= (step if self.service.draining else self.service.limits.greeting_s):
            self.abort()
        self._silent_s += step


def max_connections() -> int:
    """All but a quarter of the descriptors, or but 1,024, which are kept for models and files."""
    descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return descriptors - min(descriptors // 4, 1024)


def raise_descriptor_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # macOS has a ceiling below the hard limit that it shows
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 2**20)), hard))


def _tls_context(tls: Tls | None, only_grpc: bool) -> ssl.SSLContext | None:
    """As RFC 9113 asks in section 9.2."""
    if tls is None:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.options |= ssl.OP_NO_COMPRESSION | ssl.OP_NO_RENEGOTIATION
    context.set_ciphers("ECDHE+AESGCM:ECDHE+CHACHA20")
    context.set_alpn_protocols(["h2"] if only_grpc else ["h2", "http/1.1"])
    with NamedTemporaryFile(buffering=0) as file:  # which is all that `ssl` will read a key from
        file.write(tls.certificate + b"\n" + tls.key)
        context.load_cert_chain(file.name, password="")
    if tls.client_ca is not None:
        context.verify_mode = ssl.CERT_REQUIRED
        context.load_verify_locations(cadata=tls.client_ca.decode("ascii", "ignore"))
    return context
