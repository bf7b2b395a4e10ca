"""How to serve: ports, limits, keys and the spelling of replies."""

import ipaddress
import logging
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from pathlib import Path
from typing import Any, Literal, Self

from tensorgate.core.metrics.request_log import RequestLogSettings
from tensorgate.core.metrics.sampling import Traces
from tensorgate.errors import ConfigError, brief

log = logging.getLogger(__name__)


class Dialect(Enum):
    """Whose behaviour to follow where the servers that we replace conflict."""

    TENSORGATE = "tensorgate"
    OVMS = "ovms"
    TFSERVING = "tfserving"
    TRITON = "triton"


@dataclass(frozen=True, slots=True)
class Tls:
    """PEM contents, not paths."""

    certificate: bytes
    key: bytes = field(repr=False)
    client_ca: bytes | None = None
    """If given, clients must show a certificate that it signed."""


@dataclass(frozen=True, slots=True)
class Listener:
    addresses: tuple[str, ...]
    """Each is `HOST:PORT`, `[IPV6]:PORT` or `unix:PATH`."""
    tls: Tls | None = None


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host and not host.startswith("[") else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


@dataclass(frozen=True, slots=True)
class Keys:
    api: str | None = field(default=None, repr=False)
    admin: str | None = field(default=None, repr=False)
    api_guards: Literal["everything", "generation"] = "everything"
    open_admin: bool = False
    """With no admin key, whether any client that may infer may also change what is served."""


Api = Literal[
    "health",
    "metadata",
    "inference",
    "shared-memory",
    "model-config",
    "model-repository",
    "statistics",
    "trace",
    "logging",
]
"""The groups of calls that Triton can restrict."""


@dataclass(frozen=True, slots=True)
class HeaderRules:
    """What Triton's flags make of the headers of one transport."""

    restricted: Mapping[Api, tuple[str, str]] = field(default_factory=dict, repr=False)
    """The header, in lower case, that a group's calls need, and its value."""
    forwarded: re.Pattern[str] | None = None
    """A header whose name holds a match becomes a parameter of the request."""


@dataclass(frozen=True, slots=True)
class Cors:
    """The web pages, other than the server's own, that may call it, and what they may send."""

    origins: tuple[str, ...] = ()
    """As `parse_origins` gives them."""
    methods: str = "*"
    headers: str = "*"
    credentials: bool = False


def parse_origins(text: str) -> tuple[str, ...]:
    """A list with commas or spaces between, spelled as browsers do. `*` stands for every page."""
    origins = []
    for given in text.replace(",", " ").split():
        found = re.fullmatch(
            r"([a-z][a-z0-9+.-]*)://([\w.-]+|\[[0-9a-f:.]+\])(:\d+)?/?", given.lower(), re.ASCII
        )
        if given == "*":
            origins.append(given)
        elif found:
            scheme, host, port = found.groups("")
            is_usual = (scheme, port) in (("http", ":80"), ("https", ":443"))
            origins.append(f"{scheme}://{host}{'' if is_usual else port}")
        else:
            raise ConfigError(
                f"{brief(given)} is not an origin; expected * or SCHEME://HOST[:PORT], as in https://a.example"
            )
    return tuple(origins)


@dataclass(frozen=True, slots=True)
class Media:
    """Where a chat's pictures may come from, other than the request itself."""

    domains: tuple[str, ...] = ()
    """Hosts, as `parse_domains` gives them. `all` stands for every public one."""
    folder: Path | None = None


def parse_domains(text: str) -> tuple[str, ...]:
    """A list with commas or spaces between, spelled as in a URL that is sent."""
    domains = []
    for given in text.replace(",", " ").split():
        if re.fullmatch(r"[\w-]{1,63}(\.[\w-]{1,63})*", given):
            domains.append(given.lower().encode("idna").decode())
        elif re.fullmatch(r"\[?[0-9a-f.]*:[0-9a-f.]*:[0-9a-f:.]*\]?", given.lower()):
            domains.append(given.lower().strip("[]"))
        else:
            raise ConfigError(f"{brief(given)} is not a host; expected all, or a name such as img.example")
    return tuple(domains)


@dataclass(frozen=True, slots=True)
class TritonMetrics:
    counters: bool = True
    """The times as counters."""
    quantiles: tuple[float, ...] = ()
    """With any, the times as summaries."""
    host: bool = True
    """The host's processors and memory."""


@dataclass(frozen=True, slots=True)
class MetricsSettings:
    path: str | None = "/metrics"
    """None turns the page off."""
    own: bool = True
    """Export the `tensorgate_*` metrics."""
    ovms: tuple[str, ...] = ()
    """The `ovms_*` metrics to export."""
    tfserving: bool = False
    """Export the `:tensorflow:*` metrics."""
    triton: TritonMetrics | None = None
    """Export the `nv_*` metrics."""
    listener: Listener | None = None
    """A port for the page alone, which the REST port then lacks."""


@dataclass(frozen=True, slots=True)
class TFServingSettings:
    check_method_names: bool = False
    reply_with_tensor_content: bool = False
    rest_timeout_s: float | None = None


_CHANNEL_ARGUMENTS = {
    "grpc.max_receive_message_length": "receive_bytes",
    "grpc.max_send_message_length": "send_bytes",
    "grpc.max_metadata_size": "head_bytes",
    "grpc.absolute_max_metadata_size": "head_bytes",
    "grpc.max_concurrent_streams": "streams",
    "grpc.so_reuseport": "reuse_port",
    "grpc.server_handshake_timeout_ms": "greeting_s",
    "grpc.max_connection_idle_ms": "idle_s",
    "grpc.max_connection_age_ms": "age_s",
    "grpc.max_connection_age_grace_ms": "age_grace_s",
    "grpc.keepalive_time_ms": "keepalive_s",
    "grpc.keepalive_timeout_ms": "keepalive_timeout_s",
}


@dataclass(frozen=True, slots=True)
class ConnectionLimits:
    """What a port allows its clients."""

    streams: int = 4096
    """Open on one connection."""
    head_bytes: int = 2**15
    receive_bytes: int | None = None
    """Of a gRPC message. None follows `max_request_bytes`."""
    send_bytes: int = 2**32
    unread_bytes: int = 2**30
    """Of the replies that all clients together have not read."""
    stall_s: float = 5.0
    """How long a client may read nothing, once half of those bytes are held."""
    greeting_s: float = 5.0
    trickle_s: float = 60.0
    """For each 16 KiB of a request that has begun."""
    idle_s: float = 120.0
    """Longer than a proxy usually keeps an idle connection, or it would send on one that is being closed."""
    age_s: float = math.inf
    age_grace_s: float = math.inf
    keepalive_s: float = 7200.0
    keepalive_timeout_s: float = 20.0
    reuse_port: bool = False

    @property
    def sweep_s(self) -> float:
        """How often the times are checked."""
        shortest = min(
            self.stall_s, self.greeting_s, self.trickle_s, self.idle_s, self.age_s, self.keepalive_s
        )
        return min(1.0, max(0.05, shortest / 4))

    def with_arguments(self, arguments: Iterable[tuple[str, int | str]]) -> Self:
        """These limits, changed by gRPC's channel arguments."""
        changes: dict[str, Any] = {}
        for key, value in arguments:
            if (name := _CHANNEL_ARGUMENTS.get(key)) is None:
                log.warning("the channel argument %r has no effect here", key)
            elif isinstance(value, str) or value < -1:
                raise ConfigError(
                    f"the channel argument {key} is {value!r}; expected a number, or -1 for no limit"
                )
            else:
                number = 2**31 - 1 if value == -1 else value
                changes[name] = number / 1000 if name.endswith("_s") else number
        return replace(self, **changes)


@dataclass(frozen=True, slots=True)
class ServerSettings:
    http: Listener | None
    """REST, and gRPC on the same port."""
    grpc: Listener | None = None
    """A port for gRPC alone."""
    grpc_on_http: bool = True
    """False keeps gRPC to that port."""
    grpc_options: tuple[tuple[str, int | str], ...] = ()
    """Channel arguments for that port."""
    limits: ConnectionLimits = ConnectionLimits()
    dialect: Dialect = Dialect.TENSORGATE
    name: str = "tensorgate"
    """As the server's metadata gives it."""
    keys: Keys = Keys()
    rest_headers: HeaderRules = HeaderRules()
    grpc_headers: HeaderRules = HeaderRules()
    cors: Cors = Cors()
    media: Media = Media()
    metrics: MetricsSettings = MetricsSettings()
    traces: Traces | None = None
    """None traces every call, if the environment says where to."""
    request_log: RequestLogSettings = RequestLogSettings()
    tfserving: TFServingSettings = TFServingSettings()
    max_request_bytes: int = 2**30
    shared_memory: bool = False
    console: bool = False
    """Serve the pages at /ui and /docs."""
    drain_s: float = 30.0
    """How long accepted requests get to finish after SIGTERM."""
    unready_s: float = 0.0
    """How long to keep accepting requests after SIGTERM, while load balancers notice."""
    listen_before_ready: bool = True
    one_of_several: bool = False
    """Whether other processes answer on the same ports, so that no call can change the whole server."""
