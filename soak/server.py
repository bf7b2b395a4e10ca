"""The `tensorgate serve` process: its log, its repository index and what it holds."""

import asyncio
import os
import re
import subprocess
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

import orjson
import psutil

from soak.ledger import PATIENCE_S
from soak.site import Site
from soak.wire import HOST, Connection, head

POLL_S = 0.25
CACHE_MIB = 8

_CLOUD_VARIABLE = re.compile(r"(AWS|AZURE|GOOGLE|S3|STORAGE)_.*|.*_proxy", re.IGNORECASE)


class Usage(NamedTuple):
    """Of the server with all its children."""

    memory_mib: float
    descriptors: float
    threads: float


class Server:
    port: int
    grpc_port: int

    def __init__(self, process: asyncio.subprocess.Process, small_disk: Path | None, workers: int) -> None:
        self.process = process
        self.workers = workers
        self.small_disk = small_disk
        """The server's folder for downloads, if that is a disk of its own."""
        self.log: list[str] = []
        self.texts: list[str] = []
        """What its language model wrote for each prompt before the load began."""

    async def logged(self, pattern: str, after: int) -> re.Match[str]:
        """The first match from line number `after` on, once there is one."""
        async with asyncio.timeout(PATIENCE_S):
            while not (found := re.search(pattern, "".join(self.log[after:]))):
                if self.process.stdout and self.process.stdout.at_eof():
                    raise ConnectionError(f"the server has ended:\n{''.join(self.log[-20:])}")
                await asyncio.sleep(POLL_S / 4)
        return found

    async def index(self, model: str) -> dict[int, dict[str, str]]:
        """By version."""
        rows = await self.post("/v2/repository/index")
        return {int(row["version"] or 0): row for row in rows if row["name"] == model}

    async def post(self, path: str, **fields: object) -> Any:
        body = orjson.dumps(fields)
        with closing(await Connection.open(self.port)) as connection:
            return orjson.loads(await connection.ask(head(path) % len(body) + body))

    def children(self) -> list[psutil.Process]:
        return psutil.Process(self.process.pid).children(recursive=True)

    def usage(self) -> Usage | None:
        """None while a quarantine lives. Those come and go, and would hide or feign a process's growth."""
        each = []
        for process in [psutil.Process(self.process.pid), *self.children()]:
            with suppress(psutil.Error):  # a child that has just ended
                if "a quarantine" in process.cmdline():
                    return None
                each.append((process.memory_info().rss / 2**20, process.num_fds(), process.num_threads()))
        return Usage(*map(sum, zip(*each, strict=True)))


@asynccontextmanager
async def serving(site: Site, flags: Sequence[str]) -> AsyncIterator[Server]:
    (cache := site.folder / "cache").mkdir(exist_ok=True)
    prefix = _small_disk_prefix(cache, CACHE_MIB + site.language_model_mib)
    process = await asyncio.create_subprocess_exec(
        *prefix,
        *(sys.executable, "-m", "tensorgate", "serve", site.config, "--host", HOST),
        *("--port", "0", "--grpc-port", "0", "--poll-seconds", str(POLL_S), *flags),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=_environment(site, cache),
    )
    workers = re.search(r"--workers[ =](\d+)", " ".join(flags))
    small_disk = Path(f"/proc/{process.pid}/root{cache}") if prefix else None
    server = Server(process, small_disk, int(workers[1]) if workers else 1)

    async def read_log() -> None:
        async for line in process.stdout:
            server.log.append(line.decode(errors="replace"))

    reading = asyncio.create_task(read_log())
    try:
        ready = await server.logged(r"Ready on .*", 0)
        ports = dict(re.findall(r"(http|grpc)://[\d.]+:(\d+)", ready[0]))
        server.port, server.grpc_port = int(ports["http"]), int(ports["grpc"])
        yield server
    finally:
        for end in (process.terminate, process.kill):
            with suppress(ProcessLookupError, TimeoutError):
                end()
                await asyncio.wait_for(process.wait(), PATIENCE_S)
        reading.cancel()


def _small_disk_prefix(folder: Path, size_mib: int) -> list[str]:
    """Gives a command a small tmpfs that only it sees, so no mount is left behind. Empty if not allowed."""
    mount = f'mount -t tmpfs -o size={size_mib}m soak "$0" && exec "$@"'
    as_user = ["--map-root-user"] if os.geteuid() else []
    prefix = ["unshare", *as_user, "--mount", "sh", "-c", mount, str(folder)]
    with suppress(OSError, subprocess.CalledProcessError):
        subprocess.run([*prefix, "true"], check=True, capture_output=True)
        return prefix
    return []


def _environment(site: Site, cache: Path) -> dict[str, str]:
    """With no real account, proxy or metadata service in reach."""
    return {name: value for name, value in os.environ.items() if not _CLOUD_VARIABLE.fullmatch(name)} | {
        "XDG_STATE_HOME": str(site.folder / ".state"),
        "S3_ENDPOINT": f"{HOST}:{site.store.port}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "ORT_DISABLE_TELEMETRY": "1",
        "TMPDIR": str(cache),
    }
