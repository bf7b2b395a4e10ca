"""A real Ray cluster of several nodes, on loopback or each on one of `tests.support.hosts`.

Ray reads its settings when it is imported, so a process of its own does that, and owns the nodes.
"""

import multiprocessing
import os
import re
import secrets
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, nullcontext
from unittest import mock

import psutil

from tensorgate.scaling.ray import connection
from tests.support import server as support
from tests.support.ports import reserved_port

PATIENT = {
    "RAY_worker_niceness": "0",
    "RAY_health_check_timeout_ms": "60000",
    "RAY_health_check_period_ms": "500",
    "RAY_health_check_failure_threshold": "5",
    "RAY_worker_register_timeout_seconds": "180",
    "RAY_agent_register_timeout_ms": "180000",
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_SERVE_QUEUE_LENGTH_RESPONSE_DEADLINE_S": "1",
    "RAY_SERVE_MAX_QUEUE_LENGTH_RESPONSE_DEADLINE_S": "5",
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60",
    "RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S": "60",
}
"""For a busy machine. A node that has been killed still fails its checks at once."""
AGENT_PORTS = (
    "metrics_agent_port",
    "metrics_export_port",
    "dashboard_agent_listen_port",
    "runtime_env_agent_port",
)

_nodes = {}
_cluster = None


class Cluster:
    def __init__(self, owner, environment, head):
        self._owner = owner
        self.environment = environment
        """For the processes that join it."""
        self.proxy_port = reserved_port()
        self.address = self._ask(_start, environment, self.proxy_port, head)

    def add_node(self, name, host=None, **resources):
        self._ask(_add_node, name, resources, host)

    def kill_node(self, name):
        self._ask(_kill_node, name)

    def applications(self):
        """By name, the status and the running replicas, each as its node's name and its process id."""
        return self._ask(_applications)

    def replicas(self, model):
        prefix = f"tensorgate:{model}:"
        found = self.applications().items()
        return [replica for name, (_, replicas) in found if name.startswith(prefix) for replica in replicas]

    def listening_hosts(self):
        return listening_hosts(self._ask(os.getpid))

    def _ask(self, function, *arguments):
        return self._owner.submit(function, *arguments).result()


def eventually(condition):
    """Asks seldom, since asking takes the CPU from replicas that are starting."""
    return support.eventually(lambda: condition() or time.sleep(0.2))


def metric(server, name, model):
    found = re.findall(
        rf'^tensorgate_{name}{{model="{model}".*}} (.+)$', server.http.get("/metrics").text, re.M
    )
    return sum(map(float, found))


def listening_hosts(pid):
    """Of a process and all under it."""
    root = psutil.Process(pid)
    family = {process.pid for process in [root, *root.children(recursive=True)]}
    found = (each for each in psutil.net_connections("tcp") if each.pid in family and each.status == "LISTEN")
    return {each.laddr.ip.removeprefix("::ffff:") for each in found}


@contextmanager
def running(head=None, **variables):
    """With a host for the head, call it from there."""
    with (
        tempfile.TemporaryDirectory(prefix="ray", dir="/tmp") as folder,  # short, for its sockets' paths
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as owner,
    ):
        own = {"RAY_TMPDIR": folder, "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        try:
            yield Cluster(owner, os.environ | connection.LOOPBACK_VARIABLES | PATIENT | own | variables, head)
        finally:
            owner.submit(_stop).result()


def _start(environment, proxy_port, head):
    global _cluster
    os.environ.update(environment)
    threading.Thread(
        target=lambda: (multiprocessing.parent_process().join(), os._exit(1)), daemon=True
    ).start()

    import ray
    from ray import cluster_utils, serve

    _cluster = cluster_utils.Cluster()
    with connection.without_api_server():
        _add_node("head", {"head": 100}, head)
    ray.init(_cluster.address, log_to_driver=False)
    if not head:
        serve.start(proxy_location="HeadOnly", http_options={"host": "127.0.0.1", "port": proxy_port})
    return _cluster.address


def _add_node(name, resources, host):
    from ray._private.node import Node
    from ray._raylet import persist_port

    ports, start = {kind: reserved_port() for kind in AGENT_PORTS}, Node.start_ray_processes

    def without_waiting_for_agents(node):
        """A raylet gives its agents 15 s to write these down, with no setting, and then crashes."""
        for kind, port in ports.items():
            persist_port(node.get_session_dir_path(), node.node_id, kind, port)
        with host.entered() if host else nullcontext():
            start(node)

    with mock.patch.object(Node, "start_ray_processes", without_waiting_for_agents):
        _nodes[name] = _cluster.add_node(
            node_ip_address=host.address if host else "127.0.0.1",
            num_cpus=0,
            resources=connection.NO_TPUS | resources,
            object_store_memory=80 * 2**20,
            include_dashboard=False,
            include_log_monitor=False,
            no_monitor=True,
            **ports,
        )


def _kill_node(name):
    _cluster.remove_node(_nodes[name], allow_graceful=False)


def _applications():
    from ray.serve.context import _get_global_client

    names = {node.node_id: name for name, node in _nodes.items()}
    return {
        name: (
            application["status"].value,
            [
                (names[replica["node_id"]], replica["pid"])
                for deployment in application["deployments"].values()
                for replica in deployment["replicas"]
                if replica["state"] == "RUNNING"
            ],
        )
        for name, application in _get_global_client().get_serve_details()["applications"].items()
    }


def _stop():
    if _cluster:
        import ray

        ray.shutdown()
        _cluster.shutdown()
