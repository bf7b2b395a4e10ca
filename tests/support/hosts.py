"""Network namespaces that stand for separate hosts. They reach each other, and nothing else."""

import ctypes
import os
import secrets
import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import pytest

CLONE_NEWNET = 0x40000000


class Host(NamedTuple):
    namespace: str
    address: str
    switch: str
    """The namespace of the bridge that it is plugged into."""
    port: str

    @property
    def file(self):
        return Path("/run/netns", self.namespace)

    @contextmanager
    def entered(self):
        """This thread is on the host in the block. Sockets, threads and processes made there stay on it."""
        with Path("/proc/thread-self/ns/net").open() as home, self.file.open() as there:
            _move_to(there)
            try:
                yield
            finally:
                _move_to(home)

    def cut_off(self):
        """Its packets vanish from now on, and nobody is told."""
        _ip(f"-n {self.switch} link set {self.port} nomaster")

    def plug_in(self):
        _ip(f"-n {self.switch} link set {self.port} master switch up")


@contextmanager
def network(count):
    """Yields that many hosts. It skips the test where they cannot be made."""
    if os.geteuid() or not shutil.which("ip"):
        pytest.skip("network namespaces need root and iproute2")
    switch, hosts = f"tensorgate-{secrets.token_hex(4)}", []
    with ExitStack() as namespaces:

        def add(name):
            _ip(f"netns add {name}")
            namespaces.callback(_ip, f"netns delete {name}")

        try:
            add(switch)
            _ip(f"-n {switch} link add switch up type bridge")
        except subprocess.CalledProcessError:
            pytest.skip("this system allows no network namespaces")
        for number in range(1, count + 1):
            hosts.append(host := Host(f"{switch}-{number}", f"10.77.0.{number}", switch, f"port{number}"))
            add(host.namespace)
            _ip(f"-n {switch} link add {host.port} type veth peer name eth0 netns {host.namespace}")
            _ip(f"-n {host.namespace} address add {host.address}/24 dev eth0")
            for device in ("lo", "eth0"):
                _ip(f"-n {host.namespace} link set {device} up")
            host.plug_in()
        yield hosts


def _ip(arguments):
    subprocess.run(["ip", *arguments.split()], check=True)


def _move_to(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "setns")
