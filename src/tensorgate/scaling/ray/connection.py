"""Joins a Ray cluster, or starts one that neither listens nor looks beyond this host."""

import logging
import os
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

from tensorgate.config.server import is_loopback
from tensorgate.errors import ConfigError
from tensorgate.repository.snapshots import private_folder

LOCAL = "local"
OBJECT_STORE_BYTES = 2**29
"""Of a local cluster. Tensors in transit beyond this spill to disk."""

LOOPBACK_VARIABLES = {
    # Despite its name it holds on Linux too: nodes bind to loopback, and do not find their own address
    # by connecting a socket towards a public DNS server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
}
NO_TPUS = {"TPU": 0}
"""A node that finds a TPU asks the cloud's metadata service about it."""


@contextmanager
def connected(address: str) -> Iterator[None]:
    """Enter it on the main thread, before anything has imported Ray."""
    if "://" in address:
        raise ConfigError(
            f"--ray {address}: replicas cannot reach a Ray Client; run on a cluster's node with --ray auto"
        )
    if find_spec("ray") is None:
        raise ConfigError("--ray needs Ray Serve; run: pip install 'tensorgate[ray]'")
    if address == LOCAL or is_loopback(address.rpartition(":")[0]):
        os.environ.update(LOOPBACK_VARIABLES)
    if address == LOCAL:  # whoever can reach a cluster can run code on it, and this host may have other users
        os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
        os.environ.setdefault("RAY_worker_niceness", "0")  # at Ray's 15, a busy neighbour starves the models

    import ray
    from ray.exceptions import RayError

    for name in ("ray", "ray.serve"):  # into our own log, in its format
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [], True
        logger.setLevel(logging.WARNING)
    options: dict[str, Any] = {"configure_logging": False, "log_to_driver": False}
    with ExitStack() as stack:
        try:
            if address == LOCAL:
                options |= {"resources": dict(NO_TPUS), "object_store_memory": OBJECT_STORE_BYTES}
                options["_temp_dir"] = stack.enter_context(_private_folder())
                # Its replicas are killed with it, and would leave their copies of models behind.
                os.environ["TMPDIR"] = str(stack.enter_context(private_folder()))
            with without_api_server():
                ray.init(address, **options)
        except (OSError, ValueError, RuntimeError, RayError) as error:
            raise ConfigError(f"cannot use the Ray cluster {address!r}: {error}") from None
        stack.callback(ray.shutdown)
        yield


@contextmanager
def _private_folder() -> Iterator[str]:
    """For sockets and logs. Ray opens the folder that it is given to all users, so its parent is the guard.

    The names are short because a socket's path has at most 107 bytes.
    """
    root = os.environ.get("RAY_TMPDIR") or None
    with TemporaryDirectory(prefix="ray-", dir=root, ignore_cleanup_errors=True) as parent:
        yield str(Path(parent, "r").absolute())


@contextmanager
def without_api_server() -> Iterator[None]:
    """Start a head node in this block.

    Even with the dashboard and usage statistics both off, the process that would serve them asks three
    clouds' metadata services where it is running. No setting stops that, and Serve does not need it.
    """
    with mock.patch("ray._private.services.start_api_server", return_value=("", None)):
        yield


def confine_replica() -> None:
    """Call while a replica starts. Serve gives each a port on every interface, even on a loopback node."""
    import ray
    from ray.serve._private import replica

    host: str = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
    if is_loopback(host):
        add_port, own = vars(replica)["add_port_to_grpc_server"], f"[{host}]" if ":" in host else host
        vars(replica)["add_port_to_grpc_server"] = lambda server, _: add_port(server, f"{own}:0")
