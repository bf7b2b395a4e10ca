"""How to serve: ports, limits, keys and the spelling of replies."""

import ipaddress
from dataclasses import dataclass, field
from enum import Enum
from typing import Literal


class Dialect(Enum):
    """Whose behaviour to follow where OVMS and TensorFlow Serving conflict."""

    TENSORGATE = "tensorgate"
    OVMS = "ovms"
    TFSERVING = "tfserving"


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
    open_admin: bool = True
    """With no admin key, whether any client that may infer may also change what is served."""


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


@dataclass(frozen=True, slots=True)
class TFServingSettings:
    check_method_names: bool = False
    reply_with_tensor_content: bool = False
    rest_timeout_s: float | None = None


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
    dialect: Dialect = Dialect.TENSORGATE
    keys: Keys = Keys()
    cors_headers: tuple[tuple[str, str], ...] = ()
    """Sent with every REST reply."""
    metrics: MetricsSettings = MetricsSettings()
    tfserving: TFServingSettings = TFServingSettings()
    max_request_bytes: int = 2**30
    shared_memory: bool = False
    console: bool = False
    """Serve the pages at /ui."""
    drain_s: float = 30.0
    """How long accepted requests get to finish after SIGTERM."""
    unready_s: float = 0.0
    """How long to keep accepting requests after SIGTERM, while load balancers notice."""
    listen_before_ready: bool = True
