"""The only module that knows h2corn."""

import asyncio
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import h2corn

from tensorgate.config.server import Listener, ServerSettings, Tls
from tensorgate.errors import ConfigError
from tensorgate.server.app import App

MAX_STREAMS = 4096
"""On one connection."""
IDLE_S = 120.0
"""Longer than a proxy usually keeps an idle connection, or it would send on one that is just being closed."""


class HttpPort:
    def __init__(self, listener: Listener, app: App, settings: ServerSettings, shared: bool = False) -> None:
        self._shared = shared
        self._listener = listener
        self._app: Any = app
        self._drain_s = settings.drain_s
        self.addresses: list[str] = []

    async def start(self) -> None:
        try:
            with _tls_files(self._listener.tls) as tls, _no_banner():
                self._server = h2corn.Server(self._app, self._config(tls))
                self._serving = asyncio.create_task(self._server.serve())
                self._serving.add_done_callback(lambda task: task.cancelled() or task.exception())
                await self._server.wait_started()
        except (OSError, ValueError) as error:
            raise ConfigError(f"cannot listen on {', '.join(self._listener.addresses)}: {error}") from None
        self.addresses = list(self._server.addresses)

    async def stop(self, drain_s: float) -> None:
        with _turning_away(self.addresses):
            self._server.shutdown()
            await asyncio.wait([self._serving], timeout=drain_s + 1)

    def _config(self, tls: dict[str, Any]) -> h2corn.Config:
        return h2corn.Config(
            bind=self._listener.addresses,
            reuse_port=self._shared,
            grpc=True,
            lifespan="off",
            access_log=False,
            runtime_threads=1,
            max_request_body_size=0,  # the app enforces the limit, and explains it
            max_concurrent_streams=MAX_STREAMS,
            # A stalled stream holds its window, so each must be a small part of the connection's.
            h2_initial_stream_window_size=2**20,
            h2_initial_connection_window_size=64 * 2**20,
            h2_max_inbound_frame_size=2**20,
            timeout_keep_alive=IDLE_S,
            timeout_request_header=IDLE_S,  # over HTTP/1.1 it also runs between requests
            timeout_graceful_shutdown=self._drain_s,
            **tls,
        )


@contextmanager
def _turning_away(addresses: list[str]) -> Iterator[None]:
    """While it drains, h2corn listens but does not accept, so a new client would hang until the end.

    Shutting the socket down instead would end the calls in progress, if h2corn were still accepting.
    """
    from tensorgate.server.listeners import listeners

    def turn_away(listener: socket.socket) -> None:
        with suppress(OSError):
            listener.accept()[0].close()

    loop = asyncio.get_running_loop()
    with ExitStack() as watching:
        for descriptor in {place: each for each, place in listeners().items() if place in addresses}.values():
            with suppress(OSError):
                listener = watching.enter_context(socket.socket(fileno=os.dup(descriptor)))
                loop.add_reader(listener.fileno(), turn_away, listener)
                watching.callback(loop.remove_reader, listener.fileno())
        yield


@contextmanager
def _tls_files(tls: Tls | None) -> Iterator[dict[str, Any]]:
    """h2corn reads files, once, as it starts."""
    if tls is None:
        yield {}
        return
    with TemporaryDirectory() as folder:
        options: dict[str, Any] = {"cert_reqs": "required"} if tls.client_ca else {}
        for option, pem in (("certfile", tls.certificate), ("keyfile", tls.key), ("ca_certs", tls.client_ca)):
            if pem is not None:
                options[option] = Path(folder, option)
                options[option].write_bytes(pem)
        yield options


@contextmanager
def _no_banner() -> Iterator[None]:
    """h2corn greets on descriptor 2, with no setting to stop it, which would spoil a JSON log."""
    saved = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)
