"""A client for one model on any KServe v2 server, lean enough to saturate a fast one."""

import asyncio
import re
import ssl
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, TypeVar
from urllib.parse import quote, urlsplit

from tensorgate.cli.flags import client_tls
from tensorgate.cli.measuring.client.connection import Address, Pool, Reply, Request
from tensorgate.cli.measuring.client.dialects import Dialect, Grpc, Rest
from tensorgate.cli.measuring.load import Done, Failure, Send
from tensorgate.core.tensors import Tensors, TensorSpec
from tensorgate.errors import ConfigError, Error, InvalidArgument, Unavailable, brief

T = TypeVar("T")

SCHEMES = ("http", "https", "grpc", "grpcs")
MAX_HEADER_CHARACTERS = 15_000
"""Of all the caller's headers together, so that they fit one HTTP/2 frame."""
_HEADER = re.compile(r"[\w!#$%&'*+.^`|~-]+: [ -~]*", re.ASCII)


@dataclass(frozen=True, slots=True)
class Target:
    url: str
    model: str
    version: str | None = None
    binary: bool | None = None
    """Whether REST carries tensors in binary. None does so if the server says that it can."""
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    ca: Path | None = None
    identity: tuple[Path, Path | None] | None = None
    """The client's certificate and key."""
    patience_s: float = 30.0


class Client:
    """Use it in an `async with` block. Connections open as calls need them."""

    def __init__(self, target: Target) -> None:
        self.target = target
        address, self.dialect = _interpret(target)
        self._pool = Pool(address, self.dialect.connection)

    async def __aenter__(self) -> Self:
        if isinstance(rest := self.dialect, Rest) and self.target.binary is None:
            reply = await self._exchange(rest.extensions_request())
            with suppress(InvalidArgument):
                rest.binary = isinstance(reply, Reply) and rest.offers_binary(reply)
        return self

    async def __aexit__(self, *_: Any) -> None:
        self._pool.close()

    async def inputs(self) -> dict[str, TensorSpec]:
        """Empty if the server does not describe them."""
        return await self._ask(self.dialect.metadata_request(), self.dialect.inputs)

    async def infer(self, inputs: Tensors) -> Tensors:
        return await self._ask(self.dialect.infer_request(inputs), self.dialect.outputs)

    def sender(self, samples: Sequence[Tensors]) -> Send:
        """Sends the samples in turn. Their replies are not decoded."""
        requests, pool = [self.dialect.infer_request(sample) for sample in samples], self._pool

        def send(number: int, done: Done) -> None:
            pool.send(requests[number % len(requests)], done)

        return send

    async def _ask(self, request: Request, decode: Callable[[Reply], T]) -> T:
        reply = await self._exchange(request)
        if isinstance(reply, Failure):
            raise Unavailable(f"{self.target.url!r}, model {self.target.model!r}: {reply}")
        try:
            return decode(reply)
        except Error as error:
            raise Unavailable(f"the reply from {self.target.url!r} cannot be read: {error}") from None

    async def _exchange(self, request: Request) -> Reply | Failure:
        outcomes: asyncio.Queue[Any] = asyncio.Queue()
        self._pool.send(request, outcomes.put_nowait)
        try:
            outcome: Reply | Failure = await asyncio.wait_for(outcomes.get(), self.target.patience_s)
        except TimeoutError:
            self._pool.close()
            raise Unavailable(
                f"{self.target.url!r} did not answer in {self.target.patience_s:g} s; see --timeout"
            ) from None
        return outcome


def _interpret(target: Target) -> tuple[Address, Dialect]:
    try:
        url = urlsplit(target.url if "://" in target.url else f"http://{target.url}")
        if url.scheme not in SCHEMES or not url.hostname or url.query or "@" in url.netloc or url.port == 0:
            raise ValueError
    except ValueError:
        raise ConfigError(
            f"{brief(target.url)} is not a server's URL; expected SCHEME://HOST[:PORT], "
            f"where the scheme is one of {', '.join(SCHEMES)}"
        ) from None
    secure, grpc = url.scheme.endswith("s"), url.scheme.startswith("grpc")
    address = Address(
        url.hostname, url.port or (443 if secure else 80), _tls(target, grpc) if secure else None
    )
    headers = {"host": url.netloc} | {name.lower(): value for name, value in target.headers.items()}
    for name, value in headers.items():
        if not _HEADER.fullmatch(f"{name}: {value}"):  # the value may be a secret, so it is not shown
            raise ConfigError(f"header {brief(name)} has a character that HTTP does not allow")
    if sum(map(len, [*headers, *headers.values()])) > MAX_HEADER_CHARACTERS:
        raise ConfigError(f"the headers have more than {MAX_HEADER_CHARACTERS} characters")
    if grpc:
        return address, Grpc(target.model, target.version, headers, secure)
    prefix = quote(url.path.rstrip("/").removesuffix("/v2"), safe="/%")
    return address, Rest(target.model, target.version, headers, prefix, bool(target.binary))


def _tls(target: Target, grpc: bool) -> ssl.SSLContext:
    context = client_tls(target.ca, *(target.identity or ()))
    context.set_alpn_protocols(["h2" if grpc else "http/1.1"])
    return context
