"""Runs the real `tensorgate` command, and talks to it."""

import os
import re
import signal
import subprocess
import sys
import threading
import time

import httpx
import numpy as np
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import np_to_triton_dtype

COMMAND = [os.environ.get("TEST_SERVER_PYTHON") or sys.executable, "-m", "tensorgate"]
PATIENCE_S = int(os.environ.get("TEST_PATIENCE_S", 90))


def run(*arguments, **options):
    """A command that exits by itself."""
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S, **options)


def eventually(condition):
    """For a state that only asking the server can reveal. Returns the condition's first true value."""
    give_up = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        assert time.monotonic() < give_up, "the condition never came true"
        time.sleep(0.01)
    return value


class Server:
    """Use in a `with` block, which waits until it is ready. Its output is kept in `lines`."""

    def __init__(self, *arguments, command=COMMAND, **options):
        self.process = subprocess.Popen(
            [*command, *map(str, arguments)],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            **options,
        )
        self.lines = []
        self._changed = threading.Condition()
        self._ended = False
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()
        self.http = None

    def __enter__(self):
        try:
            ready = self.wait_for("Ready on ")
        except BaseException:
            self.stop(signal.SIGKILL)
            raise
        places = dict(re.findall(r'(http|grpc)s?://([^\s"]+)', ready))
        self.address = places.get("http")
        """HOST:PORT of REST and gRPC together."""
        self.grpc_address = places.get("grpc")
        """HOST:PORT of the port for gRPC alone."""
        self.http = httpx.Client(base_url=f"http://{self.address}", timeout=PATIENCE_S, trust_env=False)
        return self

    def __exit__(self, kind, *_):
        self.stop(signal.SIGKILL if kind else signal.SIGTERM)

    @property
    def output(self):
        return "".join(self.lines)

    def wait_for(self, pattern, after=0):
        """The first line of output from number `after` on that matches, once there is one."""

        def found():
            return next((line for line in self.lines[after:] if re.search(pattern, line)), None)

        with self._changed:
            self._changed.wait_for(lambda: found() or self._ended, PATIENCE_S)
            assert found(), f"the server never printed {pattern!r}:\n{self.output}"
            return found()

    def stop(self, how=signal.SIGTERM):
        """Returns the exit code."""
        if self.http:
            self.http.close()
        self.process.send_signal(how)
        try:
            self.process.wait(PATIENCE_S)
        finally:
            self.process.kill()
        self._reader.join(PATIENCE_S)
        self.process.stdout.close()
        return self.process.returncode

    def client(self, transport="grpc"):
        """tritonclient over "http", "grpc" (the shared port) or "grpc-port". `triton` shares none."""
        if transport == "http":
            return tritonclient.http.InferenceServerClient(self.address, network_timeout=PATIENCE_S)
        return tritonclient.grpc.InferenceServerClient(
            self.address
            if transport == "grpc" and "triton" not in self.process.args[:4]
            else self.grpc_address
        )

    def _read(self):
        for line in self.process.stdout:
            with self._changed:
                self.lines.append(line)
                self._changed.notify_all()
        with self._changed:
            self._ended = True
            self._changed.notify_all()


def serve(*arguments, **options):
    """`tensorgate serve` on two free ports, polling quickly."""
    return Server("serve", "--port", 0, "--grpc-port", 0, "--poll-seconds", 0.05, *arguments, **options)


def triton_inputs(client, arrays):
    module = tritonclient.http if "http" in type(client).__module__ else tritonclient.grpc
    inputs = []
    for name, value in arrays.items():
        array = np.asarray(value)
        inputs.append(module.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)))
        inputs[-1].set_data_from_numpy(array)
    return inputs


def infer(client, model, arrays, **options):
    """Send arrays through tritonclient, and return its result."""
    return client.infer(model, triton_inputs(client, arrays), **options)
