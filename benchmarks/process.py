"""A server's process tree: started on first use, and frozen between its turns."""

import http.client
import os
import shutil
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from benchmarks import CACHE, BenchmarkError
from benchmarks.cases import PSS, RSS, Sample

HOST = "127.0.0.1"
START_TIMEOUT_S = 120
STOP_TIMEOUT_S = 10


@dataclass(frozen=True)
class Launch:
    """How to run a server. It binds to HOST only."""

    command: Sequence[str | int | Path]
    rest_port: int
    grpc_port: int
    env: Mapping[str, str] = field(default_factory=dict)


def free_ports(count: int) -> list[int]:
    with ExitStack() as held:
        return [held.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]


class Server:
    """`prepare` fills an empty working folder. The server is ready when each path in `ready` answers 200."""

    def __init__(self, name: str, prepare: Callable[[Path], Launch], ready: Sequence[str]) -> None:
        self.name = name
        self._prepare = prepare
        self._ready = ready
        self._log = CACHE / "logs" / f"{name}.log"
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> float:
        """Returns the seconds from spawning the process until it was ready."""
        folder = CACHE / "servers" / self.name
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        self._log.parent.mkdir(exist_ok=True)
        self.launch = self._prepare(folder)
        with self._log.open("ab") as log:
            began = time.perf_counter()
            self._process = subprocess.Popen(
                [str(word) for word in self.launch.command],
                cwd=folder,
                env={
                    **os.environ,
                    "PYTHONDONTWRITEBYTECODE": "",  # or a Python server would compile itself at every start
                    "XDG_STATE_HOME": str(folder / ".state"),
                    **self.launch.env,
                },
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Its own process group, so that one signal reaches its children.
            )
        while not all(self._answers(path) for path in self._ready):
            if self._process.poll() is not None or time.perf_counter() - began > START_TIMEOUT_S:
                self.stop()
                raise BenchmarkError(f"{self.name} did not become ready; see {self._log}")
            time.sleep(0.01)
        return time.perf_counter() - began

    @contextmanager
    def turn(self) -> Iterator[Launch]:
        """Lets the server run. Outside its turns it is frozen, so it takes no CPU from the others."""
        if self._process is None or self._process.poll() is not None:
            self.stop()  # A crash failed its own case, and need not fail the next.
            self.start()
        self._signal(signal.SIGCONT)
        try:
            yield self.launch
        finally:
            self._signal(signal.SIGSTOP)

    def memory(self) -> Sample:
        assert self._process is not None
        root = psutil.Process(self._process.pid)
        tree = [process.memory_full_info() for process in [root, *root.children(recursive=True)]]
        return {PSS: sum(part.pss for part in tree) / 1e6, RSS: sum(part.rss for part in tree) / 1e6}

    def stop(self) -> None:
        if self._process is None:
            return
        self._signal(signal.SIGCONT)
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(STOP_TIMEOUT_S)
        self._signal(signal.SIGKILL)
        self._process.wait()
        self._process = None

    def _signal(self, number: int) -> None:
        assert self._process is not None
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def _answers(self, path: str) -> bool:
        try:
            with closing(http.client.HTTPConnection(HOST, self.launch.rest_port, timeout=5)) as connection:
                connection.request("GET", path)
                return connection.getresponse().status == 200
        except (OSError, http.client.HTTPException):
            return False
